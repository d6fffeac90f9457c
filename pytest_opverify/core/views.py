"""An array as a strided view into a flat buffer, which a backend can rebuild on its device."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pytest_opverify.core.dtypes import Array, DType, is_inexact, poison, rounded, same_bits

TRANSPOSED, SLICED, OFFSET, STRIDE_0 = LAYOUTS = ("transposed", "sliced", "offset", "stride-0")

# Odd, so that a view which starts there is aligned for no vector load.
_MARGIN = 3


@dataclass(frozen=True)
class View:
    buffer: Array
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements, like the offset."""
    offset: int

    def within(self, buffer: Array) -> Array:
        strides = [stride * buffer.itemsize for stride in self.strides]
        return np.ndarray(self.shape, buffer.dtype, buffer, self.offset * buffer.itemsize, strides)

    def is_intact_outside(self, buffer: Array) -> bool:
        """Whether `buffer` differs from ours only in the elements that the view shows."""
        restored = buffer.copy()
        self.within(restored)[...] = self.within(self.buffer)
        return same_bits(restored, self.buffer)


def can_lay_out(array: Array, layout: str) -> bool:
    long_axes = sum(size > 1 for size in array.shape)
    return array.size > 0 and long_axes >= {TRANSPOSED: 2, OFFSET: 0}.get(layout, 1)


def lay_out(array: Array, layout: str, mark: int | None = None) -> View:
    """The gaps hold poison, or else a value that differs for each `mark`.

    A stride-0 view has stride 0 on each axis where the values repeat.
    """
    shape = array.shape
    if layout == TRANSPOSED:
        strides = _packed(shape[::-1])[::-1]
    elif layout == SLICED:
        strides = tuple(2 * stride for stride in _packed((*shape[:-1], shape[-1] + 1)))
    elif layout == STRIDE_0:
        stored = [1 if _repeats(array, axis) else size for axis, size in enumerate(shape)]
        packed = zip(_packed(tuple(stored)), stored, strict=True)
        strides = tuple(stride * (size > 1) for stride, size in packed)
    else:
        strides = _packed(shape)
    offset = _MARGIN if layout == OFFSET else 0
    extent = 1 + sum(stride * (size - 1) for stride, size in zip(strides, shape, strict=True))
    # At least the array's size, so a kernel that ignores the strides reads poison and survives.
    size = offset + max(extent, array.size) + _MARGIN
    buffer = poison((size,), array.dtype) if mark is None else _marked(size, array.dtype, mark)
    view = View(buffer, shape, strides, offset)
    view.within(buffer)[...] = array
    return view


def _marked(size: int, dtype: DType, mark: int) -> Array:
    """Finite, since a NaN's payload need not survive a transfer or a kernel's arithmetic."""
    # Negative and fractional, so that abs, relu and rounding change it. A boolean poison is true.
    value = -7.3 - mark if is_inexact(dtype) else 0 if dtype == np.bool_ else 90 - mark
    return rounded(np.full(size, value), dtype)


def repeated(array: Array, axes: tuple[int, ...]) -> Array:
    """`array` with its first slice repeated along `axes`."""
    first = tuple(slice(0, 1) if axis in axes else slice(None) for axis in range(array.ndim))
    return np.broadcast_to(array[first], array.shape).copy()


def _repeats(array: Array, axis: int) -> bool:
    return same_bits(array, repeated(array, (axis,)))


def _packed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
