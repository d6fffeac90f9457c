"""What a recording keeps of a tensor.

Only what is needed for a valid input is kept. The ends of a range are rounded so coarsely that they
give away no value, unless the call's shapes or attributes show that number anyway.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from pytest_opverify.core.dtypes import Array, DType, is_inexact
from pytest_opverify.core.trees import atom

_SAMPLED = 1024
# An attention mask lies this far below all that it leaves visible.
_FAR = 1024
_INTEGER_BITS = 4


@atom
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
    distinct: tuple[int, ...] = ()
    """The axes within which no value repeats."""
    shares: int | None = None
    """The axis along which its values add up to one."""
    total: int | None = None
    """The sum of its counts or booleans, where that is the length of another argument."""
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
        return dataclasses.replace(tensor, total=count if count in shown else None)
    if not is_inexact(tensor.dtype):
        return _of_integers(tensor, values, shown)
    # An odd step, so that it does not keep to one column.
    sample = (values if values.ndim else values[None]).flat[:: values.size // _SAMPLED | 1]
    with np.errstate(all="ignore"):  # Memory that nobody has written may hold anything.
        tensor = _of_floats(tensor, sample.real.astype(np.float64))
        if not (tensor.range and tensor.range[0] >= 0 and tensor.range[1] <= 1):
            return tensor
        axes = (axis for axis in reversed(range(values.ndim)) if _adds_up_to_one(values, axis))
        return dataclasses.replace(tensor, shares=next(axes, None))


def _adds_up_to_one(values: Array, axis: int) -> bool:
    """By its first and its last line."""
    lines = np.moveaxis(values, axis, -1)
    ends = (lines[(end,) * (values.ndim - 1)].real.astype(np.float64) for end in (0, -1))
    error = max(float(ml_dtypes.finfo(values.dtype).eps), 1e-5)
    return lines.shape[-1] > 1 and all(abs(line.sum() - 1) < error for line in ends)


def _of_floats(tensor: Tensor, sample: Array) -> Tensor:
    is_sorted = 2 < sample.size == tensor.shape[-1] if len(tensor.shape) == 1 else False
    is_sorted = is_sorted and bool(sample[0] < sample[-1] and (sample[1:] >= sample[:-1]).all())
    sample, marker = np.sort(sample[sample < np.inf]), None
    if sample.size and (sample[0] == -np.inf or sample[0] < -_FAR * (1 + abs(sample[-1]))):
        count = max(int(sample.searchsorted(-_FAR * (1 + abs(sample[-1])), "right")), 1)
        sample, marker = sample[count:], -_power(-sample[count - 1], math.floor)
    if not sample.size:
        return dataclasses.replace(tensor, marker=marker)
    # The bulk, since uniform values up to an outlier would overflow where the model did not.
    low, high = float(sample[sample.size // 200]), float(sample[-1 - sample.size // 200])
    low, high = (low, high) if low < high else (float(sample[0]), float(sample[-1]))
    # Outwards to a power of two, which never crosses 0, 1 or -1, where domains end.
    ends = (
        _power(low, math.floor) if low >= 0 else -_power(-low, math.ceil),
        _power(high, math.ceil) if high >= 0 else -_power(-high, math.floor),
    )
    return dataclasses.replace(tensor, range=ends, marker=marker, sorted=is_sorted)


def _power(value: float, whole: Any) -> float:
    if not 0 < value < math.inf:
        return float(value)
    return float(2.0 ** min(whole(math.log2(value)), 1022))


def _of_integers(tensor: Tensor, values: Array, shown: Collection[int]) -> Tensor:
    low, high, marker = int(values.min()), int(values.max()), None
    is_sorted = values.shape[-1:] > (1,) and bool((values[..., 1:] >= values[..., :-1]).all())
    is_sorted, distinct = is_sorted and low < high, tuple[int, ...]()
    for end in () if is_sorted and low == 0 else (low, high):
        if low < high and marker is None and (end == -1 or (end in shown and end not in (0, 1))):
            rest = values[values != end]
            least, most = int(rest.min()), int(rest.max())
            if end < 0 <= least or end > 2 * most + 1:
                low, high, marker = least, most, end
    is_sorted &= marker is None
    if marker is None and values.size > 1:
        every = tuple(range(values.ndim))
        groups = [*(every[axis:] for axis in every), *((axis,) for axis in every[:-1])]
        distinct = next((axes for axes in groups if _is_distinct(values, axes, high - low)), ())

    total = int(values.sum()) if values.ndim == 1 and low >= 0 and marker is None else None
    if total in shown and not (is_sorted and low == 0):
        is_sorted, distinct = False, ()
    else:
        total = None

    def coarse(end: int) -> int:
        if end in shown or end + 1 in shown:
            return end
        spare = max(end.bit_length() - _INTEGER_BITS, 0)
        return end >> spare << spare if end > 0 else -(-end >> spare << spare)

    # Towards zero, which stays inside a table. A divisor or a length stays above it.
    ends = min(coarse(low), 1), coarse(high)
    return dataclasses.replace(
        tensor, range=ends, marker=marker, sorted=is_sorted, distinct=distinct, total=total
    )


def _is_distinct(values: Array, axes: tuple[int, ...], span: int) -> bool:
    length = math.prod(values.shape[axis] for axis in axes)
    lines = np.moveaxis(values, axes, range(-len(axes), 0))
    return 1 < length <= span + 1 and bool(np.diff(np.sort(lines.reshape(-1, length))).all())
