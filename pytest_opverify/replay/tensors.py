"""What a recording keeps of a tensor, and new values that fit it.

Only what is needed for a valid input is kept. The ends of a range are rounded so coarsely that they
give away no value, unless the call's shapes or attributes show that number anyway.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from pytest_opverify.core.arrays import rounded, strided
from pytest_opverify.core.dtypes import Array, DType, is_inexact, kind_of, real_part

_SAMPLED = 2048
# An attention mask lies this far below all that it leaves visible.
_FAR = 1024
_INTEGER_BITS = 4


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...] = ()
    """In elements. Empty for a packed tensor."""
    offset: int = 0
    range: tuple[float, ...] = ()
    """The least and the largest value. Empty if nothing is known."""
    marker: float | None = None
    """A value outside the range that marks elements, such as -inf, or a label to ignore."""
    sorted: bool = False
    """Along its last axis."""
    distinct: int | None = None
    """The axis along which no value repeats, or -1 if none does anywhere."""
    true: int | None = None
    """How many elements are true, where another tensor's size depends on it."""
    gradient: bool = False
    """The call's gradient reaches it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def described(tensor: Tensor, values: Array, shown: Collection[int]) -> Tensor:
    """With the properties of its values. `shown` has the call's lengths and whole numbers."""
    if not values.size:
        return tensor
    if tensor.dtype == np.bool_:
        count = int(np.count_nonzero(values))
        return dataclasses.replace(tensor, true=count if count in shown else None)
    if not is_inexact(tensor.dtype):
        return _of_integers(tensor, values, shown)
    # An odd step, so that it does not keep to one column.
    sample = np.atleast_1d(values).flat[:: values.size // _SAMPLED | 1].real.astype(np.float64)
    with np.errstate(all="ignore"):
        return _of_floats(tensor, sample)


def _of_floats(tensor: Tensor, sample: Array) -> Tensor:
    finite, marker = sample[np.isfinite(sample)], None
    top = abs(finite.max()) if finite.size else 0
    if (masked := sample[sample < -_FAR * (1 + top)]).size:
        marker = -_power(-masked.max(), math.floor)
        finite = finite[finite > masked.max()]
    if not finite.size:
        return dataclasses.replace(tensor, marker=marker)
    # The bulk, since uniform values up to an outlier would overflow where the model did not.
    mean, reach = finite.mean(), 3 * finite.std()
    low, high = np.fmax(finite.min(), mean - reach), np.fmin(finite.max(), mean + reach)
    # Outwards to a power of two, which never crosses 0, 1 or -1, where domains end.
    ends = (
        _power(low, math.floor) if low >= 0 else -_power(-low, math.ceil),
        _power(high, math.ceil) if high >= 0 else -_power(-high, math.floor),
    )
    is_sorted = len(tensor.shape) == 1 and 2 < sample.size == tensor.size and low < high
    is_sorted = is_sorted and bool((np.diff(sample) >= 0).all())
    return dataclasses.replace(tensor, range=ends, marker=marker, sorted=bool(is_sorted))


def _power(value: float, whole: Any) -> float:
    if not 0 < value < math.inf:
        return float(value)
    return float(2.0 ** min(whole(math.log2(value)), 1022))


def _of_integers(tensor: Tensor, values: Array, shown: Collection[int]) -> Tensor:
    low, high, marker = int(values.min()), int(values.max()), None
    for end in (low, high):
        if low < high and marker is None and (end == -1 or (end in shown and end not in (0, 1))):
            rest = values[values != end]
            least, most = int(rest.min()), int(rest.max())
            if end < 0 <= least or end > 2 * most + 1:
                low, high, marker = least, most, end
    is_sorted, distinct = False, None
    if marker is None and values.size > 1:
        is_sorted = values.shape[-1] > 1 and bool((values[..., 1:] >= values[..., :-1]).all())
        is_sorted = is_sorted and low < high
        axes = (axis for axis in (-1, *reversed(range(values.ndim))) if axis < 0 or values.ndim > 1)
        distinct = next((axis for axis in axes if _is_distinct(values, axis, high - low)), None)

    def coarse(end: int) -> int:
        if end in shown or end + 1 in shown:
            return end
        spare = max(end.bit_length() - _INTEGER_BITS, 0)
        return end >> spare << spare if end > 0 else -(-end >> spare << spare)

    # Towards zero, which stays inside a table. A divisor or a length stays above it.
    ends = min(coarse(low), 1), coarse(high)
    return dataclasses.replace(
        tensor, range=ends, marker=marker, sorted=is_sorted, distinct=distinct
    )


def _is_distinct(values: Array, axis: int, span: int) -> bool:
    lines = values.reshape(1, -1) if axis < 0 else np.moveaxis(values, axis, -1)
    return 1 < lines.shape[-1] <= span + 1 and bool(np.diff(np.sort(lines)).all())


@dataclass(frozen=True)
class Style:
    """A departure from the recorded values, for a call that refuses them or learns nothing."""

    floats: tuple[float, ...] = ()
    """Another range."""
    pool: Sequence[float] = ()
    """The only values, for floats, booleans and those integers that are no indices."""
    is_definite: bool = False
    """Square matrices are symmetric and positive definite."""


def drawn(tensor: Tensor, rng: np.random.Generator, style: Style, is_index: bool) -> Array:
    """Values with the tensor's properties and strides."""
    shape, dtype = tensor.shape, tensor.dtype
    if style.pool and (is_inexact(dtype) or not is_index):
        pool = [x for x in style.pool if is_inexact(dtype) or (abs(x) < 2**31 and x == int(x))]
        values = rng.choice(pool, shape)
    elif dtype == np.bool_:
        values = _booleans(tensor, rng)
    else:
        values = _floats(tensor, rng, style) if is_inexact(dtype) else _integers(tensor, rng)
        values = np.array(np.sort(values) if tensor.sorted and shape else values)
        if tensor.marker is not None and shape:
            is_marked = rng.random(shape) < 0.25
            is_marked[..., :1] = False  # A softmax of nothing is undefined.
            values[is_marked] = tensor.marker
    array = rounded(np.array(values), dtype)
    if array.size and (tensor.strides or tensor.offset):
        packed = [stride // array.itemsize for stride in array.strides]
        return strided(array, tensor.strides or packed, tensor.offset)
    return array


def _floats(tensor: Tensor, rng: np.random.Generator, style: Style) -> Array:
    low, high = style.floats or tensor.range or (-1, 1)
    if low == high:  # Fresh weights and moments are constant, and a kernel could ignore them.
        low, high = sorted((low / 2, low)) if low else (0, 1)
    largest = float(ml_dtypes.finfo(real_part(tensor.dtype)).max)
    low, high = max(low, -largest), min(high, largest)

    def part() -> Array:
        share = rng.random(tensor.shape)
        return np.asarray(low * (1 - share) + high * share)

    values = part() + 1j * part() if kind_of(tensor.dtype) == "complex" else part()
    if style.is_definite and values.ndim > 1 and values.shape[-1] == values.shape[-2]:
        length = values.shape[-1]
        return np.asarray(values + values.conj().swapaxes(-1, -2) + 3 * length * np.eye(length))
    return values


def _integers(tensor: Tensor, rng: np.random.Generator) -> Array:
    shape, axis, limits = tensor.shape, tensor.distinct, ml_dtypes.iinfo(tensor.dtype)
    low, high = (int(min(max(end, limits.min), limits.max)) for end in tensor.range or (1, 9))
    if axis is None or not tensor.size:
        wide: Any = np.int64 if low < 0 else np.uint64
        values = rng.integers(low, high, shape, wide, endpoint=True).astype(tensor.dtype)
    else:
        lines = np.empty(tensor.size if axis < 0 else shape)
        lines = np.moveaxis(lines, axis, -1)
        length = lines.shape[-1]
        high = max(high, low + length - 1)
        steps = np.sort(rng.integers(low, high - length + 1, lines.shape, endpoint=True))
        values = np.moveaxis(rng.permuted(steps + np.arange(length), axis=-1), -1, axis)
        values = values.reshape(shape)
    if tensor.sorted and tensor.size:  # Offsets begin and end where they did.
        values = np.sort(values)
        values[..., 0], values[..., -1] = low, high
    return np.asarray(values)


def _booleans(tensor: Tensor, rng: np.random.Generator) -> Array:
    if tensor.true is not None and 0 < tensor.true < tensor.size:
        return (rng.permutation(tensor.size) < tensor.true).reshape(tensor.shape)
    values = np.array(rng.random(tensor.shape) < 0.5)
    if tensor.shape[-1:] > (1,):
        values[..., 0] = True  # Each row of an attention mask keeps something.
    return values
