"""How far the results that agreed lie from the expected ones, in units in the last place."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytest_opverify.checks.compare import Pair, pair_up
from pytest_opverify.checks.tolerance.precision import digits_of, limits_of, step_at
from pytest_opverify.core.arrays import chunks
from pytest_opverify.core.dtypes import Array, DType, is_inexact, widened
from pytest_opverify.core.run import CaseRun

# Of fewer values, even the largest may be small by chance.
_CROWD = 16


class Errors:
    """Those of one output, which may come in pieces."""

    def __init__(self, dtype: DType) -> None:
        self._format = digits_of(dtype), int(limits_of(dtype).minexp)
        self._ulp = self._error = self._size = 0.0
        self._count = 0

    def add(self, actual: Array, expected: Array) -> None:
        with np.errstate(all="ignore"):
            actual, expected = (x.astype(widened(x.dtype), copy=False) for x in (actual, expected))
            errors, sizes = np.abs(actual - expected), np.abs(expected)
            is_finite = np.isfinite(errors) & np.isfinite(sizes)
            self._count += int(np.count_nonzero(is_finite))
            self._error = float(errors.max(initial=self._error, where=is_finite))
            self._size = float(sizes.max(initial=self._size, where=is_finite))
            ulps = errors / step_at(sizes, *self._format)
            # A zero has no last place.
            self._ulp = float(ulps.max(initial=self._ulp, where=np.isfinite(ulps) & (sizes > 0)))

    def tell(self, run: CaseRun) -> None:
        step = float(step_at(np.array(self._size), *self._format))
        scaled = min(self._error / step, 1e300) if self._size else 0
        run.errors["ulp"] = max(run.errors.get("ulp", 0), self._ulp, scaled)
        if self._count >= _CROWD:
            run.errors["scaled_ulp"] = max(run.errors.get("scaled_ulp", 0), scaled)


def measure(run: CaseRun, actual: Any, expected: Any) -> None:
    """Only where a report will show it."""
    for pair in pair_up(actual, expected, "") if run.kernels.is_on else ():
        if isinstance(pair, Pair) and _is_measurable(pair):
            errors = Errors(pair.actual.dtype)
            for _, pieces in chunks(pair.actual, pair.expected):
                errors.add(*pieces)
            errors.tell(run)


def _is_measurable(pair: Pair) -> bool:
    actual, expected = pair.actual, pair.expected
    is_numeric = is_inexact(expected.dtype) or expected.dtype.kind in "biu"
    return (
        is_inexact(actual.dtype)
        and is_numeric
        and actual.shape == expected.shape
        and actual.size > 0
    )
