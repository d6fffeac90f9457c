"""The operators of neural networks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pytest_opverify.catalog.declaration import (
    EPS,
    NUMERIC,
    REAL,
    Call,
    Operator,
    Range,
    X,
    indices,
    special,
    unary,
)
from pytest_opverify.core.dtypes import Array


def _terms(*shape: int) -> X:
    """Sums of their products fit in eight bits."""
    return X(*shape, ints=(-3, 4))


def _einsum(subscripts: str, x: Array, y: Array) -> Array:
    return np.asarray(np.einsum(subscripts, x, y))


def _vecdot(x: Array, y: Array) -> Array:
    if x.shape[-1] != y.shape[-1]:
        raise ValueError("the last axis is not broadcast")
    return np.asarray((np.conj(x) * y).sum(-1))


def _linear(x: Array, weight: Array, bias: Array) -> Array:
    if bias.shape != weight.shape[1:]:
        raise ValueError("each column needs a bias")
    return np.asarray(x @ weight + bias)


# Matrix products and their kin.
PRODUCTS = [
    Operator(
        "matmul",
        np.matmul,
        [
            Call(_terms(5, 9), _terms(9, 7)),
            Call(_terms(2, 1, 3, 9), _terms(4, 9, 7)),
            Call(_terms(5, 9), _terms(9)),
        ],
        NUMERIC,
    ),
    Operator("bmm", np.matmul, [Call(X(2, 5, 9), X(2, 9, 7))]),
    Operator(
        "einsum",
        _einsum,
        [Call("bij,bkj->bik", X(2, 5, 9), X(2, 7, 9)), Call("ii,ij->j", X(4, 4), X(4, 7))],
    ),
    Operator("tensordot", np.tensordot, [Call(X(5, 3, 9), X(9, 7), axes=1)]),
    Operator("vecdot", _vecdot, [Call(X(3, 9), X(3, 9))], "floating complex"),
    Operator("outer", np.outer, [Call(_terms(5), _terms(9))], REAL),
    Operator("kron", np.kron, [Call(X(2, 3), X(4, 5))]),
    Operator("linear", _linear, [Call(X(5, 9), X(9, 7), X(7))]),
    Operator("trace", np.trace, [Call(X(5, 7))]),
]


_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _elu(x: Array, alpha: float = 1) -> Array:
    return np.asarray(np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0)))


def _gelu_tanh(x: Array) -> Array:
    return np.asarray(x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))))


def _softplus(x: Array) -> Array:
    """With the textbook's logarithm, so that a kernel may lose small results as that does."""
    return np.asarray(np.maximum(x, 0) + np.log(1 + np.exp(-np.abs(x))))


def _hardsigmoid(x: Array) -> Array:
    return np.asarray(np.clip(x + 3, 0, 6) / 6)


def _softmax(x: Array, axis: int) -> Any:
    """Not SciPy's, which would hide from the error model that the difference is rounded."""
    exponentials = np.exp(x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def _glu(x: Array) -> Array:
    values, gates = np.split(x, 2, -1)
    return np.asarray(values * special.expit(gates))


def _prelu(x: Array, slope: Array) -> Array:
    if slope.shape != x.shape[1:]:
        raise ValueError("each channel needs a slope")
    return np.asarray(np.where(np.isnan(x) | (x > 0), x, slope * x))


def _attention(query: Array, key: Array, value: Array, causal: bool) -> Array:
    """On arrays of (batch, length, heads, width)."""
    if not (query.shape[::2] == key.shape[::2] and key.shape == value.shape):
        raise ValueError("nothing is broadcast")
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    scores = query @ key.swapaxes(2, 3) / np.sqrt(query.shape[-1])
    if causal:
        scores = np.where(np.tril(np.ones(scores.shape[2:], bool)), scores, -np.inf)
    return np.asarray(special.softmax(scores, -1) @ value).swapaxes(1, 2)


_ROWS = [Call(X(4, 13, low=-3, high=3), axis=axis) for axis in (1, 0)]
_KEYS = X(2, 7, 3, 8)

# Activations, softmax and attention. Each reference keeps NaN, as IEEE 754 has it.
ACTIVATIONS = [
    unary("relu", lambda x: np.maximum(x, 0)),
    unary("relu6", lambda x: np.clip(x, 0, 6), high=9),
    unary("leaky_relu", lambda x: np.maximum(x, 0.01 * x)),
    Operator("prelu", _prelu, [Call(X(3, 37), X(37))]),
    unary("elu", _elu),
    unary("selu", lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA)),
    unary("celu", lambda x: _elu(x)),
    unary("gelu", lambda x: x * special.ndtr(x)),
    unary("gelu_tanh", _gelu_tanh),
    unary("silu", lambda x: x * special.expit(x), aliases="swish"),
    unary("mish", lambda x: x * np.tanh(_softplus(x))),
    unary("softplus", _softplus),
    unary("softsign", lambda x: x / (1 + np.abs(x))),
    unary("log_sigmoid", lambda x: -_softplus(-x), aliases="log_expit"),
    unary("hardsigmoid", _hardsigmoid, low=-5, high=5),
    unary("hardswish", lambda x: x * _hardsigmoid(x), low=-5, high=5),
    unary("hardtanh", lambda x: np.clip(x, -1, 1)),
    Operator("glu", _glu, [Call(X(3, 14, low=-3, high=3))]),
    Operator("softmax", _softmax, _ROWS),
    Operator("log_softmax", special.log_softmax, _ROWS),
    Operator(
        "attention",
        _attention,
        [Call(X(2, 5, 3, 8), _KEYS, _KEYS, causal=False), Call(_KEYS, _KEYS, _KEYS, causal=True)],
        aliases="scaled_dot_product_attention",
    ),
]


def _standardized(x: Array, axis: int | tuple[int, ...], eps: float) -> Array:
    centred = x - x.mean(axis, keepdims=True)
    return np.asarray(centred / np.sqrt((centred * centred).mean(axis, keepdims=True) + eps))


def _along(axis: int, x: Array, vector: Array) -> Array:
    """Refuses a vector of one element, which NumPy would broadcast."""
    return vector.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis % x.ndim))


def _affine(x: Array, weight: Array, bias: Array, axis: int = 1) -> Array:
    return np.asarray(x * _along(axis, x, weight) + _along(axis, x, bias))


def _layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    return _affine(_standardized(x, -1, eps), weight, bias, -1)


def _rms_norm(x: Array, weight: Array, eps: float) -> Array:
    return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * _along(-1, x, weight))


def _batch_norm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    if x.size == x.shape[1]:
        raise ValueError("a channel of one value has no statistics")
    return _affine(_standardized(x, (0, 2), eps), weight, bias)


def _batch_norm_inference(
    x: Array, mean: Array, var: Array, weight: Array, bias: Array, eps: float
) -> Array:
    return _affine((x - _along(1, x, mean)) / np.sqrt(_along(1, x, var) + eps), weight, bias)


def _instance_norm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    if x.shape[2] == 1:
        raise ValueError("a channel of one value has no statistics")
    return _affine(_standardized(x, 2, eps), weight, bias)


def _group_norm(x: Array, weight: Array, bias: Array, groups: int, eps: float) -> Array:
    batch, channels, length = x.shape
    grouped = x.reshape(batch, groups, channels // groups, length)
    return _affine(_standardized(grouped, (2, 3), eps).reshape(x.shape), weight, bias)


_SIGNALS, _PER_CHANNEL = X(3, 4, 13), X(4)

# Normalisations. Channels are the second axis, except for `layer_norm` and `rms_norm`.
NORMALISATION = [
    Operator("layer_norm", _layer_norm, [Call(X(4, 13), X(13), X(13), eps=EPS)]),
    Operator("rms_norm", _rms_norm, [Call(X(4, 13), X(13), eps=EPS)]),
    Operator("batch_norm", _batch_norm, [Call(_SIGNALS, _PER_CHANNEL, _PER_CHANNEL, eps=EPS)]),
    Operator(
        "batch_norm_inference",
        _batch_norm_inference,
        [Call(_SIGNALS, _PER_CHANNEL, X(4, low=0.5, high=2), _PER_CHANNEL, _PER_CHANNEL, eps=EPS)],
        domain={2: (0, None)},
        no_grad=(1, 2),
    ),
    Operator(
        "instance_norm", _instance_norm, [Call(_SIGNALS, _PER_CHANNEL, _PER_CHANNEL, eps=EPS)]
    ),
    Operator(
        "group_norm", _group_norm, [Call(_SIGNALS, _PER_CHANNEL, _PER_CHANNEL, groups=2, eps=EPS)]
    ),
]


_SCORES, _PROBABILITIES = X(3, 37, low=-3, high=3), X(3, 37, low=0.1, high=0.9)
_CLASSES = [Call(X(5, 13, low=-3, high=3), indices(5, below=13))]


def _pointwise(
    name: str,
    ref: Callable[..., Any],
    x: X = _SCORES,
    target: X = _SCORES,
    domain: dict[int, Range] | None = None,
) -> Operator:
    def strict(x: Array, target: Array) -> Any:
        if x.shape != target.shape:
            raise ValueError("each element needs a target")
        return ref(x, target)

    return Operator(name, strict, [Call(x, target)], domain=domain, no_grad=(1,))


def _nll_loss(x: Array, target: Array) -> Array:
    if target.shape != x.shape[:1]:
        raise ValueError("each row needs a target")
    return np.asarray(-x[np.arange(len(x)), target])


def _cross_entropy(x: Array, target: Array) -> Array:
    return _nll_loss(special.log_softmax(x, 1), target)


def _binary_cross_entropy(x: Array, target: Array) -> Array:
    return np.asarray(-special.xlogy(target, x) - special.xlog1py(1 - target, -x))


def _with_logits(x: Array, target: Array) -> Array:
    return np.asarray((1 - target) * x - special.log_expit(x))


# Losses, without a reduction, which would hide a wrong element. Targets get no gradient.
LOSSES = [
    _pointwise("mse_loss", lambda x, target: (x - target) ** 2),
    _pointwise("l1_loss", lambda x, target: np.abs(x - target)),
    _pointwise("huber_loss", lambda x, target: special.huber(1, x - target)),
    _pointwise(
        "kl_div",
        lambda x, target: special.xlogy(target, target) - target * x,
        X(3, 37, low=-3, high=0),
        _PROBABILITIES,
        {1: (0, 1)},
    ),
    _pointwise(
        "binary_cross_entropy",
        _binary_cross_entropy,
        _PROBABILITIES,
        _PROBABILITIES,
        {0: (0, 1), 1: (0, 1)},
    ),
    _pointwise(
        "binary_cross_entropy_with_logits", _with_logits, _SCORES, _PROBABILITIES, {1: (0, 1)}
    ),
    Operator("nll_loss", _nll_loss, _CLASSES),
    Operator("cross_entropy", _cross_entropy, _CLASSES),
]
