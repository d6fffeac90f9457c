"""Sets aside, in few and narrow operations, the elements that are surely within a tolerance.

It never finds an element wrong. What it leaves goes to the comparison proper, in float64.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from pytest_opverify.checks.tolerance.precision import limits_of
from pytest_opverify.core.dtypes import Array, DType, kind_of
from pytest_opverify.core.tolerance import Tolerance

# Far more room than the four roundings of a share in float32 need.
_SURE = 0.999
# Within this range no bound overflows in float32, and no subnormal error comes near one.
_LEAST, _MOST = 1e-30, 1e30
# In a half type, the share that is reported may be this much too large.
_SLACK = 1.02
# Few enough to cross at most one power of two, also in bfloat16.
_MOST_STEPS = 32
# Below this size, the further calls cost more than counting steps saves.
_FEW = 2048

_NONE = np.empty(0, np.intp)


@dataclass(frozen=True)
class Sieve:
    """A bound is `scale * (abs(expected) + offset)`, or without an offset just `scale`."""

    working: DType
    scale: float
    offset: Array | None
    step_share: float | None
    """For a half type, the most of a bound that one step of the dtype can be."""
    infinity: int
    """For a half type, the bits of infinity."""

    def sift(self, actual: Array, expected: Array, share: float) -> tuple[Array, float]:
        """The positions in doubt, and the most of a bound that the others used, or `share`."""
        if self.step_share is not None and actual.size > _FEW:
            steps = min(int(min(share * _SLACK, _SURE) / self.step_share), _MOST_STEPS)
            far = self._further_than(steps, actual, expected)
            if far is not None:
                doubted, used = self._by_value(actual[far], expected[far]) if far.size else (far, 0)
                return far[doubted], max(share, used, steps and steps * self.step_share)
        doubted, used = self._by_value(actual, expected)
        return doubted, max(share, used)

    def _by_value(self, actual: Array, expected: Array) -> tuple[Array, float]:
        if actual.dtype != self.working:
            actual, expected = actual.astype(self.working), expected.astype(self.working)
        errors = actual - expected
        np.abs(errors, errors)
        if self.offset is not None:
            sizes = np.abs(expected)
            sizes += self.offset
            errors /= sizes
        # `argmax` starts faster than `max`, and finds a NaN first.
        most, limit = errors.item(errors.argmax()), _SURE * self.scale
        if most <= limit:
            return _NONE, most / self.scale
        doubted = np.flatnonzero(~(errors <= limit))
        errors[doubted] = 0
        return doubted, float(errors.max()) / self.scale

    def _further_than(self, steps: int, actual: Array, expected: Array) -> Array | None:
        """By their bits, which is faster than widening float16. None where that does not help."""
        left, right = actual.view(np.uint16), expected.view(np.uint16)
        if max((left & 0x7FFF).max(), (right & 0x7FFF).max()) >= self.infinity:
            return None
        apart = left - right
        apart += steps
        is_far = apart > 2 * steps
        return np.flatnonzero(is_far) if np.count_nonzero(is_far) < is_far.size // 4 else None


@functools.lru_cache(maxsize=64)
def sieve_for(dtype: DType, tolerance: Tolerance) -> Sieve | None:
    rtol, atol = tolerance.rtol, tolerance.atol
    scale, offset = rtol or atol, atol / rtol if rtol else None
    is_ordinary = _LEAST <= scale <= _MOST and (not offset or _LEAST <= offset <= _MOST)
    if kind_of(dtype) != "floating" or dtype.itemsize > 8 or not is_ordinary:
        return None
    working = np.dtype("float32" if dtype.itemsize <= 4 and atol >= _LEAST else "float64")
    step_share, infinity = None, 0
    if dtype.itemsize == 2:
        limits = limits_of(dtype)
        shares = (float(limits.eps), rtol), (float(limits.smallest_subnormal), atol)
        step_share = max(step / bound if bound else np.inf for step, bound in shares)
        infinity = int(np.array(np.inf, dtype).view(np.uint16))
    typed = None if offset is None else np.array(offset, working)
    return Sieve(working, scale, typed, step_share, infinity)
