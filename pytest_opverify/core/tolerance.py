"""Tolerances that are stated, or fixed by the dtype and the size of the expected values."""

from __future__ import annotations

import functools
import math
import numbers
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from pytest_opverify.core.arrays import chunks
from pytest_opverify.core.dtypes import Array, DType, real_part, widened
from pytest_opverify.core.errors import UsageError

__tracebackhide__ = True


@dataclass(frozen=True)
class Tolerance:
    """An element agrees when `abs(actual - expected) <= atol + rtol * abs(expected)`."""

    rtol: float
    atol: float

    def __str__(self) -> str:
        return f"rtol={self.rtol:g}, atol={self.atol:g}"


# `atol` covers cancellation in a float32 accumulator on data of size one. It stays that small for
# the half types, whose own step at one would let zeros pass for a softmax over 1,000 classes.
_DEFAULTS = {
    # Four steps of the type: room for a few roundings in a row.
    "bfloat16": Tolerance(rtol=4 * 2**-7, atol=1e-5),
    "float16": Tolerance(rtol=4 * 2**-10, atol=1e-5),
    # About 100 steps: fast-math functions and short sums pass, half precision inside does not.
    "float32": Tolerance(rtol=1e-5, atol=1e-5),
    # Well below float32's step, so a kernel that computes in float32 fails.
    "float64": Tolerance(rtol=1e-10, atol=1e-12),
}
# In a type of eight bits or fewer, a single step is an error of several percent.
_EXACT = Tolerance(rtol=0, atol=0)
# Once in this many draws, the largest of n random values is too small by its nth root.
_RARELY = 1000


def fixed_tolerance(expected: Array) -> Tolerance:
    """For an inexact output, where there is no reference from which to derive a bound.

    `atol` allows for cancellation among terms that are as large as the output, and of size one
    at most. An output of zeros tells nothing about its terms, so they count as one too.
    """
    dtype, size = expected.dtype, 0.0
    for value in expected.flat[:8].tolist():  # Most outputs tell at once.
        if 0.5 < abs(value.real) < math.inf:
            return _at_scale(dtype, 0)
    # A sum that lands near zero by chance is still off by as much as its terms explain.
    luck = _RARELY ** (1 / max(expected.size, 1))
    for _, (piece,) in chunks(expected):
        with np.errstate(all="ignore"):
            sizes = np.abs(piece if dtype.char in "fdFD" else piece.astype(widened(dtype)))
        largest = sizes.max()
        if not largest < math.inf:
            largest = sizes.max(initial=0, where=sizes < math.inf)
        size = max(size, float(largest) * luck)
        if size > 0.5:
            break
    return _at_scale(dtype, math.ceil(math.log2(size)) if 0 < size < 1 else 0)


@functools.cache
def _at_scale(dtype: DType, exponent: int) -> Tolerance:
    part = real_part(dtype)
    usual = _DEFAULTS["float64"] if part.itemsize > 8 else _DEFAULTS.get(part.name, _EXACT)
    limits = ml_dtypes.finfo(part)
    # Libraries flush results below float32's normal range. Below float16's, steps stop shrinking.
    least = 4 * limits.smallest_subnormal if part.name == "float16" else limits.smallest_normal
    return Tolerance(usual.rtol, min(usual.atol, max(usual.atol * 2.0**exponent, float(least))))


def stated_tolerance(rtol: object, atol: object) -> Tolerance | None:
    """If only one bound is stated, the other is zero."""
    if rtol is None and atol is None:
        return None
    return Tolerance(_parse_bound("rtol", rtol), _parse_bound("atol", atol))


def _parse_bound(name: str, value: object) -> float:
    if value is None:
        return 0
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise UsageError(f"{name} is a number, not {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise UsageError(f"{name} must be finite and not negative, but it is {value!r}.")
    return float(value)
