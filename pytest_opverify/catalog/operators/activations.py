"""Activations, softmax and attention. Each reference keeps NaN, as IEEE 754 has it."""

from __future__ import annotations

import numpy as np

from pytest_opverify.catalog.declaration import Call, Operator, X, unary
from pytest_opverify.catalog.operators.scipy_special import special
from pytest_opverify.core.dtypes import Array

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _elu(x: Array, alpha: float = 1) -> Array:
    return np.asarray(np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0)))


def _gelu_tanh(x: Array) -> Array:
    return np.asarray(x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)))


def _hardsigmoid(x: Array) -> Array:
    return np.asarray(np.clip(x + 3, 0, 6) / 6)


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

OPERATORS = [
    unary("relu", lambda x: np.maximum(x, 0)),
    unary("relu6", lambda x: np.clip(x, 0, 6), high=9),
    unary("leaky_relu", lambda x: np.maximum(x, 0.01 * x)),
    Operator("prelu", _prelu, [Call(X(3, 37), X(37))]),
    unary("elu", _elu),
    unary("selu", lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA)),
    unary("celu", _elu),
    unary("gelu", lambda x: x * special.ndtr(x)),
    unary("gelu_tanh", _gelu_tanh),
    unary("silu", lambda x: x * special.expit(x), aliases="swish"),
    unary("mish", lambda x: x * np.tanh(np.logaddexp(x, 0))),
    unary("softplus", lambda x: np.logaddexp(x, 0)),
    unary("softsign", lambda x: x / (1 + np.abs(x))),
    unary("log_sigmoid", special.log_expit, aliases="log_expit"),
    unary("hardsigmoid", _hardsigmoid, low=-5, high=5),
    unary("hardswish", lambda x: x * _hardsigmoid(x), low=-5, high=5),
    unary("hardtanh", lambda x: np.clip(x, -1, 1)),
    Operator("glu", _glu, [Call(X(3, 14, low=-3, high=3))]),
    Operator("softmax", special.softmax, _ROWS),
    Operator("log_softmax", special.log_softmax, _ROWS),
    Operator(
        "attention",
        _attention,
        [Call(X(2, 5, 3, 8), _KEYS, _KEYS, causal=False), Call(_KEYS, _KEYS, _KEYS, causal=True)],
        aliases="scaled_dot_product_attention",
    ),
]
