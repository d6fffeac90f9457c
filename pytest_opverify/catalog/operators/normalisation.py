"""Normalisations. Channels are the second axis, except for `layer_norm` and `rms_norm`."""

from __future__ import annotations

import numpy as np

from pytest_opverify.catalog.declaration import Call, Operator, X
from pytest_opverify.core.dtypes import Array

# Exact in float32, which is all that many frameworks keep of an attribute.
_EPS = 2.0**-16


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

OPERATORS = [
    Operator("layer_norm", _layer_norm, [Call(X(4, 13), X(13), X(13), eps=_EPS)]),
    Operator("rms_norm", _rms_norm, [Call(X(4, 13), X(13), eps=_EPS)]),
    Operator("batch_norm", _batch_norm, [Call(_SIGNALS, _PER_CHANNEL, _PER_CHANNEL, eps=_EPS)]),
    Operator(
        "batch_norm_inference",
        _batch_norm_inference,
        [Call(_SIGNALS, _PER_CHANNEL, X(4, low=0.5, high=2), _PER_CHANNEL, _PER_CHANNEL, eps=_EPS)],
        domain={2: (0, None)},
        no_grad=(1, 2),
    ),
    Operator(
        "instance_norm", _instance_norm, [Call(_SIGNALS, _PER_CHANNEL, _PER_CHANNEL, eps=_EPS)]
    ),
    Operator(
        "group_norm", _group_norm, [Call(_SIGNALS, _PER_CHANNEL, _PER_CHANNEL, groups=2, eps=_EPS)]
    ),
]
