"""NumPy arrays as memory: their bits, their pieces, and strided views of them.

A large array is read in chunks, so that no temporary is as large as it is. A `View` describes an
array as strides into a flat buffer, which a backend can rebuild on its device.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.core.dtypes import Array, DType, is_inexact, kind_of

__tracebackhide__ = True


CHUNK = 32_768
"""Small enough that a chunk's temporaries stay in the cache."""

_Array = np.ndarray[Any, np.dtype[Any]]


def chunks(*arrays: _Array, most: int = CHUNK) -> Iterator[tuple[int, list[_Array]]]:
    """The flat position of each piece, and that piece of each of the arrays, which have one shape.

    A piece is flat, in C order, and may be a view.
    """
    size = arrays[0].size
    if size <= most:
        if size:
            yield 0, [array.reshape(-1) for array in arrays]
        return
    if all(array.flags.c_contiguous for array in arrays):
        arrays = tuple(array.reshape(-1) for array in arrays)
    start = 0
    for block in _blocks(arrays[0].shape, most):
        pieces = [_flat(array[block]) for array in arrays]
        yield start, pieces
        start += pieces[0].size


def in_memory_order(*arrays: _Array) -> list[_Array] | None:
    """Large arrays that are all transposed alike, turned back. None for any others."""
    if arrays[0].size <= CHUNK or any(array.flags.c_contiguous for array in arrays):
        return None
    axes = np.argsort([-abs(stride) for stride in arrays[0].strides], kind="stable")
    return None if (np.diff(axes) > 0).all() else [array.transpose(axes) for array in arrays]


def _flat(block: _Array) -> _Array:
    # A transposed block is read from memory in its own order first, and turned in the cache.
    is_turned = block.ndim > 1 and abs(block.strides[-1]) > min(map(abs, block.strides))
    return (block.copy("K") if is_turned else block).ravel()


def _blocks(shape: tuple[int, ...], most: int) -> Iterator[tuple[int | slice, ...]]:
    inner = math.prod(shape[1:])
    if inner > most:
        for row in range(shape[0]):
            yield from ((row, *block) for block in _blocks(shape[1:], most))
    else:
        rows = most // inner
        yield from ((slice(row, row + rows),) for row in range(0, shape[0], rows))


# Up to here, copying two arrays to compare their bytes is faster than a ufunc.
_FEW_BYTES = 16_384


def rounded(array: Array, dtype: DType) -> Array:
    """`array` in `dtype`. Overflow to infinity is the right result here, so it does not warn."""
    if array.dtype is dtype:
        return array
    with np.errstate(all="ignore"):
        return array.astype(dtype, copy=False)


def plain_copy(array: Array) -> Array:
    """A C-contiguous copy in the machine's byte order, which every framework can take."""
    return np.array(array, dtype=array.dtype.newbyteorder("="), order="C")


def same_dtype(left: Array, right: Array) -> bool:
    """But for the byte order."""
    return bool(left.dtype == right.dtype or left.dtype.name == right.dtype.name)


def same_bits(left: Array, right: Array) -> bool:
    """Whether two arrays hold the very same values. Any NaN stands for any other."""
    if left.shape != right.shape or not same_dtype(left, right):
        return False
    if left.size > 16 * CHUNK:  # Its temporaries are only booleans.
        return all(same_bits(*pieces) for _, pieces in chunks(left, right, most=16 * CHUNK))
    if left.dtype == right.dtype and left.itemsize in (1, 2, 4, 8) and not left.dtype.hasobject:
        if left.nbytes <= _FEW_BYTES and left.tobytes() == right.tobytes():
            return True
        differing = left.view(f"u{left.itemsize}") != right.view(f"u{left.itemsize}")
        if not differing.any():
            return True
        if left.dtype.isnative and kind_of(left.dtype) == "floating":
            return bool(np.isnan(left[differing]).all() and np.isnan(right[differing]).all())
    return bool(np.all((left == right) | ((left != left) & (right != right))))


def poison(shape: tuple[int, ...], dtype: DType) -> Array:
    """Values that spoil any result which reads them."""
    # The integer is small, in case a kernel takes it for an index.
    return np.full(shape, rounded(np.array(np.nan if is_inexact(dtype) else 91), dtype))


TRANSPOSED, SLICED, OFFSET, STRIDE_0 = LAYOUTS = ("transposed", "sliced", "offset", "stride-0")
CHANNELS_LAST, PITCHED, REVERSED = "channels-last", "pitched", "reversed"
"""A kind of `TRANSPOSED` and two of `SLICED`, for which kernels have paths of their own."""

# Odd, so that a view which starts there is aligned for no vector load.
_MARGIN = 3
_LARGEST_GAPS = 2**26
"""In bytes. A small view of a larger buffer loses its strides."""


@dataclass(frozen=True)
class View:
    """An array as a strided view into a flat buffer."""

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


class _Gaps(np.ndarray):
    """The buffer of an array whose strides are part of a failure."""


def strided(array: Array, strides: Sequence[int], offset: int = 0) -> Array:
    """A copy with these strides, and poison in its gaps, which `view_of` recognises."""
    reaches = [stride * (size - 1) for stride, size in zip(strides, array.shape, strict=True)]
    offset = max(offset, -sum(reach for reach in reaches if reach < 0))
    size = offset + max(1 + sum(reach for reach in reaches if reach > 0), array.size) + _MARGIN
    if size * array.itemsize > max(_LARGEST_GAPS, 4 * array.nbytes):
        return array
    view = View(_Gaps((size,), array.dtype), array.shape, tuple(strides), offset)
    view.buffer[...] = poison((), array.dtype)
    made = view.within(view.buffer)
    made[...] = array
    return made


def view_of(array: Array) -> View | None:
    """For an array from `strided`."""
    if not isinstance(array.base, _Gaps):
        return None
    start = array.ctypes.data - array.base.ctypes.data
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return View(np.asarray(array.base), array.shape, strides, start // array.itemsize)


def laid_out(array: Array, layout: str) -> Array:
    """As `lay_out` gives it to a kernel."""
    if not (layout and can_lay_out(array, layout)):
        return array
    view = lay_out(array, layout)
    return strided(array, view.strides, view.offset)


def can_lay_out(array: Array, layout: str) -> bool:
    long_axes = sum(size > 1 for size in array.shape)
    if layout == CHANNELS_LAST:
        return (
            array.size > 0
            and array.ndim > 2
            and array.shape[1] > 1
            and math.prod(array.shape[2:]) > 1
        )
    if layout == PITCHED:
        return array.size > 0 and math.prod(array.shape[:-1]) > 1
    return array.size > 0 and long_axes >= {TRANSPOSED: 2, OFFSET: 0}.get(layout, 1)


def lay_out(array: Array, layout: str, mark: int | None = None) -> View:
    """The gaps hold poison, or else a value that differs for each `mark`.

    A stride-0 view has stride 0 on each axis where the values repeat.
    """
    shape = array.shape
    if layout == TRANSPOSED:
        strides = packed_strides(shape[::-1])[::-1]
    elif layout == SLICED:
        strides = tuple(2 * stride for stride in packed_strides((*shape[:-1], shape[-1] + 1)))
    elif layout == CHANNELS_LAST:
        batch, *space, channel = packed_strides((shape[0], *shape[2:], shape[1]))
        strides = (batch, channel, *space)
    elif layout == PITCHED:
        strides = packed_strides((*shape[:-1], shape[-1] + _MARGIN))
    elif layout == STRIDE_0:
        stored = [1 if _repeats(array, axis) else size for axis, size in enumerate(shape)]
        packed = zip(packed_strides(tuple(stored)), stored, strict=True)
        strides = tuple(stride * (size > 1) for stride, size in packed)
    else:
        strides = packed_strides(shape)
    offset = _MARGIN if layout == OFFSET else 0
    extent = 1 + sum(stride * (size - 1) for stride, size in zip(strides, shape, strict=True))
    # At least the array's size, so a kernel that ignores the strides reads poison and survives.
    size = offset + max(extent, array.size) * (2 if layout == REVERSED else 1) + _MARGIN
    buffer = poison((size,), array.dtype) if mark is None else _marked(size, array.dtype, mark)
    if layout == REVERSED:
        strides, offset = tuple(-stride for stride in strides), extent - 1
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


def packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
