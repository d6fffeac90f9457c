"""Tolerances that are stated, or fixed by dtype."""

from __future__ import annotations

import functools
import math
import numbers
from dataclasses import dataclass

from pytest_opverify.core.dtypes import DType, real_part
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


@functools.cache
def default_tolerance(dtype: DType) -> Tolerance:
    """For an inexact dtype, where there is no reference from which to derive a bound."""
    part = real_part(dtype)
    return _DEFAULTS["float64"] if part.itemsize > 8 else _DEFAULTS.get(part.name, _EXACT)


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
