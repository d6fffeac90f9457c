"""Convolution and pooling, on arrays of (batch, channels, *space)."""

from __future__ import annotations

import sys

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pytest_opverify.catalog.declaration import Call, Operator, Range, X
from pytest_opverify.core.dtypes import Array

# The references hold a copy of every window.
_LARGEST_FILTER = 40


def _windows(
    x: Array, size: tuple[int, ...], stride: int, padding: int, dilation: int = 1, fill: float = 0
) -> Array:
    """Of (batch, channels, *positions, taps)."""
    rank = len(size)
    if not all(0 < length <= _LARGEST_FILTER for length in size) or not all(x.shape[2:]):
        raise ValueError("there is no window, or no end of them")
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * rank, constant_values=fill)
    spans = tuple((length - 1) * dilation + 1 for length in size)
    every = sliding_window_view(padded, spans, tuple(range(2, 2 + rank)))
    steps = [1, 1, *[stride] * rank, *[dilation] * rank]
    kept = every[tuple(slice(None, None, step) for step in steps)]
    return kept.reshape(*kept.shape[: 2 + rank], np.prod(size))


def _conv(
    x: Array, weight: Array, stride: int = 1, padding: int = 0, dilation: int = 1, groups: int = 1
) -> Array:
    if x.shape[1] != weight.shape[1] * groups or not len(weight):
        raise ValueError("the filters do not fit the channels")
    windows = _windows(x, weight.shape[2:], stride, padding, dilation)
    parts = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    outputs = [
        np.tensordot(part, own.reshape(*own.shape[:2], part.shape[-1]), ([1, -1], [1, 2]))
        for part, own in parts
    ]
    return np.moveaxis(np.concatenate(outputs, -1), -1, 1)


def _conv_transpose2d(x: Array, weight: Array, stride: int) -> Array:
    if not all(0 < length <= _LARGEST_FILTER for length in weight.shape[2:]) or 0 in x.shape[2:]:
        raise ValueError("there is no window, or no end of them")
    height, width = ((length - 1) * stride + 1 for length in x.shape[2:])
    rows, columns = weight.shape[2:]
    result = np.zeros((len(x), height + rows - 1, width + columns - 1, weight.shape[1]), x.dtype)
    terms = np.tensordot(x, weight, ([1], [0]))
    for i, j in np.ndindex(rows, columns):
        result[:, i : i + height : stride, j : j + width : stride] += terms[..., i, j]
    return np.moveaxis(result, -1, 1)


def _max_pool(x: Array, size: int, stride: int, padding: int) -> Array:
    return np.asarray(_windows(x, (size,) * (x.ndim - 2), stride, padding, fill=-np.inf).max(-1))


def _avg_pool(x: Array, size: int, stride: int, padding: int) -> Array:
    """The padding counts."""
    return np.asarray(_windows(x, (size,) * (x.ndim - 2), stride, padding).mean(-1))


# Whether the zeros of a padding or a stride are multiplied is left open, and 0 * inf would show it.
_FINITE_FILTER: dict[int, Range] = {1: (-sys.float_info.max, sys.float_info.max)}
_IMAGES = X(2, 4, 6, 9)
_POOLS = [Call(_IMAGES, size=3, stride=2, padding=1), Call(_IMAGES, size=2, stride=2, padding=0)]

OPERATORS = [
    Operator(
        "conv1d", _conv, [Call(X(2, 4, 13), X(5, 4, 3), stride=2, padding=1)], domain=_FINITE_FILTER
    ),
    Operator(
        "conv2d",
        _conv,
        [
            Call(_IMAGES, X(5, 4, 3, 3), stride=1, padding=1),
            Call(_IMAGES, X(6, 2, 2, 3), stride=2, dilation=2, groups=2),
            Call(_IMAGES, X(4, 1, 3, 3), padding=1, groups=4),
        ],
        domain=_FINITE_FILTER,
    ),
    Operator("conv3d", _conv, [Call(X(1, 4, 5, 6, 7), X(3, 4, 2, 2, 2), stride=1, padding=0)]),
    Operator(
        "conv_transpose2d",
        _conv_transpose2d,
        [Call(_IMAGES, X(4, 5, 3, 3), stride=2)],
        domain=_FINITE_FILTER,
    ),
    Operator("max_pool1d", _max_pool, [Call(X(2, 4, 13), size=3, stride=2, padding=1)]),
    Operator("max_pool2d", _max_pool, _POOLS),
    Operator("avg_pool2d", _avg_pool, _POOLS),
    Operator(
        "global_avg_pool2d",
        lambda x: x.mean((2, 3), keepdims=True),
        [Call(_IMAGES)],
        aliases="adaptive_avg_pool2d",
    ),
]
