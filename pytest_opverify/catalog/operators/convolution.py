"""Operators that slide a window over arrays of (batch, channels, *space)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pytest_opverify.catalog.declaration import FINITE, Call, Operator, Range, X, plain, sized
from pytest_opverify.core.dtypes import Array

# The references hold a copy of every window.
_LARGEST_FILTER = 40


def _windows(
    x: Array, size: tuple[int, ...], stride: int, padding: int, dilation: int = 1, fill: float = 0
) -> Array:
    """Of (batch, channels, *positions, taps)."""
    rank = len(size)
    if x.ndim != 2 + rank or min(stride, dilation) < 1:
        raise ValueError("the input or the steps do not fit the window")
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


def _spread(terms: Array, stride: int) -> Array:
    """Adds up overlapping windows, given as (batch, *positions, channels, *taps)."""
    rank = terms.ndim // 2 - 1
    spans, taps = [(n - 1) * stride + 1 for n in terms.shape[1 : 1 + rank]], terms.shape[-rank:]
    space = (span + length - 1 for span, length in zip(spans, taps, strict=True))
    result = np.zeros((len(terms), *space, terms.shape[1 + rank]), terms.dtype)
    for tap in np.ndindex(taps):
        where = (slice(i, i + span, stride) for i, span in zip(tap, spans, strict=True))
        result[(slice(None), *where)] += terms[(..., *tap)]
    return np.moveaxis(result, -1, 1)


def _conv_transpose(x: Array, weight: Array, stride: int) -> Array:
    if not all(0 < length <= _LARGEST_FILTER for length in weight.shape[2:]) or 0 in x.shape[2:]:
        raise ValueError("there is no window, or no end of them")
    return _spread(np.tensordot(x, weight, ([1], [0])), stride)


def _conv_transpose2d(x: Array, weight: Array, stride: int) -> Array:
    if not x.ndim == weight.ndim == 4:
        raise ValueError("it takes images")
    return _conv_transpose(x, weight, stride)


def _pool(rank: int, reduce: Callable[..., Any], fill: float) -> Callable[..., Array]:
    """The padding counts in a mean."""

    def pool(x: Array, size: int, stride: int, padding: int) -> Array:
        if 2 * padding > size:
            raise ValueError("a window may hold nothing but padding")
        return np.asarray(reduce(_windows(x, (size,) * rank, stride, padding, fill=fill), -1))

    return pool


def _global_avg_pool(x: Array) -> Array:
    if x.ndim != 4:
        raise ValueError("it takes images")
    return np.asarray(x.mean((2, 3), keepdims=True))


# Whether the zeros of a padding or a stride are multiplied is left open, and 0 * inf would show it.
_FINITE_FILTER: dict[int, Range] = {1: FINITE}
_IMAGES = X(2, 4, 6, 9)
_POOLS = [Call(_IMAGES, size=3, stride=2, padding=1), Call(_IMAGES, size=2, stride=2, padding=0)]

CONVOLUTION = [
    Operator(
        "conv1d", _conv, [Call(X(2, 4, 13), X(5, 4, 3), stride=2, padding=1)], domain=_FINITE_FILTER
    ),
    Operator(
        "conv2d", _conv,
        [
            Call(_IMAGES, X(5, 4, 3, 3), stride=1, padding=1),
            Call(_IMAGES, X(6, 2, 2, 3), stride=2, dilation=2, groups=2),
            Call(_IMAGES, X(4, 1, 3, 3), padding=1, groups=4),
        ],
        domain=_FINITE_FILTER,
    ),
    Operator("conv3d", _conv, [Call(X(1, 4, 5, 6, 7), X(3, 4, 2, 2, 2), stride=1, padding=0)]),
    Operator(
        "conv_transpose2d", _conv_transpose2d, [Call(_IMAGES, X(4, 5, 3, 3), stride=2)],
        domain=_FINITE_FILTER,
    ),
    Operator(
        "max_pool1d", _pool(1, np.max, -np.inf), [Call(X(2, 4, 13), size=3, stride=2, padding=1)]
    ),
    Operator("max_pool2d", _pool(2, np.max, -np.inf), _POOLS),
    Operator("avg_pool2d", _pool(2, np.mean, 0), _POOLS),
    Operator(
        "global_avg_pool2d", _global_avg_pool, [Call(_IMAGES)], aliases="adaptive_avg_pool2d",
    ),
]  # fmt: skip


def _depthwise_transpose(x: Array, weight: Array, stride: int) -> Array:
    return _spread(np.moveaxis(x, 1, -1)[..., None, None] * weight[:, 0], stride)


def _unfold(x: Array, size: int, stride: int, padding: int) -> Array:
    columns = np.moveaxis(_windows(x, (size, size), stride, padding), -1, 2)
    return columns.reshape(len(x), x.shape[1] * size**2, np.prod(columns.shape[3:]))


def _fold(x: Array, shape: tuple[int, int], size: int, stride: int) -> Array:
    positions = ((length - size) // stride + 1 for length in shape)
    return _spread(
        np.moveaxis(x.reshape(len(x), -1, size, size, *positions), (4, 5), (1, 2)), stride
    )


def _max_with_index(x: Array, size: int) -> tuple[Array, Array]:
    """The index is into the flattened space. Of equal values, it is the first."""
    sizes, places = (size,) * (x.ndim - 2), np.arange(np.prod(x.shape[2:])).reshape(x.shape[2:])
    values, index = (_windows(a, sizes, size, 0) for a in (x, np.broadcast_to(places, x.shape)))
    return values.max(-1), np.take_along_axis(index, values.argmax(-1)[..., None], -1)[..., 0]


def _unpool(x: Array, index: Array) -> Array:
    """Of windows of 2."""
    shape = (*x.shape[:2], *(2 * length for length in x.shape[2:]))
    result = np.zeros(shape, x.dtype).reshape(*shape[:2], -1)
    np.put_along_axis(result, index.reshape(*shape[:2], -1), x.reshape(*shape[:2], -1), -1)
    return result.reshape(shape)


def _pooled(*shape: int) -> Call:
    def places(keys: Array) -> Array:
        for axis in range(2, len(shape)):
            keys = keys.repeat(2, axis)
        return _max_with_index(np.sin(keys * np.arange(keys.size).reshape(keys.shape)), 2)[1]

    return Call(X(*shape), X(*shape, ints=(1, 999), dtype="int64", then=places))


def _adaptive_mean(x: Array, size: tuple[int, int]) -> Array:
    for axis, count in zip((2, 3), size, strict=True):
        ends = [
            (i * x.shape[axis] // count, -(-(i + 1) * x.shape[axis] // count)) for i in range(count)
        ]
        x = np.stack([x.take(range(*pair), axis).mean(axis) for pair in ends], axis)
    return x


def _local_response_norm(x: Array, size: int, alpha: float, beta: float, k: float) -> Any:
    squares = np.pad(x * x, [(0, 0), (size // 2, size // 2), (0, 0), (0, 0)])
    return x / (k + alpha * sliding_window_view(squares, size, 1).mean(-1)) ** beta


_VOLUMES = X(2, 3, 4, 5, 7)

WINDOWS = [
    plain("unfold", _unfold, Call(_IMAGES, size=3, stride=2, padding=1), aliases="im2col"),
    sized("fold", _fold, lambda n: Call(X(2, 18, 2 * n), (5, 2 * n + 1), 3, 2), aliases="col2im"),
    sized(
        "conv_transpose3d", _conv_transpose, lambda n: Call(X(2, 3, 2, 4, n), X(3, 4, 2, 2, 3), 2),
        longest=130,
    ),
    sized(
        "depthwise_conv_transpose2d", _depthwise_transpose,
        lambda n: Call(X(2, 4, 6, n), X(4, 1, 3, 3), 2),
    ),
    plain("max_pool3d", _pool(3, np.max, -np.inf), Call(_VOLUMES, size=3, stride=2, padding=1)),
    plain("avg_pool3d", _pool(3, np.mean, 0), Call(_VOLUMES, size=3, stride=2, padding=1)),
    sized("max_pool2d_with_index", _max_with_index, lambda n: Call(X(2, 4, 6, n + 2), 3)),
    sized("max_pool3d_with_index", _max_with_index, lambda n: Call(X(2, 3, 4, 5, n + 1), 2)),
    sized("max_unpool2d", _unpool, lambda n: _pooled(2, 4, 3, n)),
    sized("max_unpool3d", _unpool, lambda n: _pooled(2, 3, 2, 3, n)),
    sized(
        "local_response_norm", _local_response_norm,
        lambda n: Call(X(2, 7, 3, n), 5, 2.5, 0.75, 2.0), aliases="lrn",
    ),
    sized("adaptive_mean_pool2d", _adaptive_mean, lambda n: Call(X(2, 4, 7, n), (3, 4))),
    sized(
        "lp_pool2d",
        lambda x, power, size: (_windows(x, (size, size), size, 0) ** power).sum(-1) ** (1 / power),
        lambda n: Call(X(2, 4, 6, n + 1, low=0.1), 3.0, 2),
    ),
]  # fmt: skip
