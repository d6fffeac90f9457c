"""The errors of one output, beside the bounds that have been granted to them so far."""

from __future__ import annotations

import functools

import numpy as np

from pytest_opverify.checks.compare import (
    WORST_KEPT,
    ValueMismatch,
    distance,
    element_at,
    identical,
)
from pytest_opverify.checks.pairing import Pair
from pytest_opverify.checks.precision import Precision, digits_of, limits_of, step_at
from pytest_opverify.core.agreement import Match, constant_in
from pytest_opverify.core.dtypes import Array, is_inexact, kind_of, rounded

# With fewer different values than this, all may be rounded alike.
_CROWD = 16
# A spread beyond this many times the rest of a bound comes from one rounding that many share.
_WELL_CONDITIONED = 2


class Deviation:
    """The elements of one output that are not the correctly rounded truth."""

    def __init__(self, pair: Pair, truth: Array, precision: Precision, size: int) -> None:
        """`size` is that of the output, of which `pair` may be a part."""
        self.pair, self.dtype, self._size = pair, pair.actual.dtype, size
        self.positions = np.flatnonzero(~identical(pair.actual, pair.expected))
        self.actual, self.truth = self.pick(pair.actual), self.pick(truth)
        self.is_exact = not is_inexact(self.dtype)
        self.bound = np.zeros(self.positions.size)
        self.spread = np.zeros(self.positions.size)
        self.explained = np.zeros(self.positions.size, bool)
        # In TF32 the inputs may be cut off, which is an error of all elements in one direction.
        is_own = is_inexact(self.dtype) and digits_of(self.dtype) == precision.digits
        self._mean_share = precision.mean_share if is_own else 1
        self.error = np.ones(self.positions.size)
        if not self.is_exact:
            self.error = self._error()
            least = int(limits_of(self.dtype).minexp)
            self.bound = precision.result_steps * precision.step(self.truth, least)
            if digits_of(self.dtype) < precision.digits:
                self.bound += step_at(self.truth, digits_of(self.dtype), least) / 2
            else:
                self.bound = np.maximum(self.bound, float(limits_of(self.dtype).smallest_subnormal))

    def pick(self, array: Array) -> Array:
        return array.reshape(-1)[self.positions]

    def _error(self) -> Array:
        error = distance(self.actual, self.truth)
        if kind_of(self.dtype) == "floating":
            # Infinity is the number after the largest one, for a truth that is nearly that large.
            largest = float(limits_of(self.dtype).max)
            short = largest - self.truth * np.sign(self.actual.astype(np.float64))
            half_step = largest * 2.0 ** -digits_of(self.dtype)
            error = np.where(np.isinf(self.actual) & (short >= 0), short + half_step, error)
        return error

    def make_exact(self) -> None:
        self.is_exact = True
        self.bound = np.zeros(self.positions.size)
        # Most frameworks cast from float64 to a half type through float32.
        if self.dtype.itemsize < 4:
            self.accept(rounded(self.truth, np.dtype("float32")))

    def accept(self, values: Array, where: Array | bool = True) -> None:
        self.explained |= identical(self.actual, rounded(values, self.dtype)) & where

    def widen_to(self, change: Array) -> None:
        if not self.is_exact:
            self.spread = np.maximum(self.spread, np.where(np.isfinite(change), change, 0))

    def _shares(self, limits: Array) -> Array:
        shares = self.error / limits
        shares = np.where(np.isnan(shares), np.inf, shares)
        return np.where(self.explained & (shares > 1), 0, shares)

    @functools.cached_property
    def _is_varied(self) -> bool:
        return (
            np.unique(self.pick(self.pair.expected)[:4096].real.astype(np.float64)).size >= _CROWD
        )

    def _limits(self) -> tuple[Array, str]:
        """What each element is held to, and the name of that rule."""
        limits = self.bound + self.spread
        if self.is_exact:
            return limits, "compared exactly" + ", as it only moves or selects" * is_inexact(
                self.dtype
            )
        if self._mean_share < 1 and self.error.size >= _CROWD and (self._shares(limits) <= 1).all():
            local = self.bound + np.minimum(self.spread, _WELL_CONDITIONED * self.bound)
            # Among subnormal numbers, every rounding is a whole step of the result's.
            local[np.abs(self.truth) < float(limits_of(self.dtype).smallest_normal)] = 0
            usual = limits - (1 - self._mean_share) * local
            if (self._shares(usual) ** 2).sum() > self._size and self._is_varied:
                return usual, "automatic tolerance: too many errors are this large to be rounding"
        return limits, "automatic tolerance"

    @property
    def failing(self) -> int:
        return int(np.count_nonzero(self._shares(self._limits()[0]) > 1))

    def finding(self) -> Match | ValueMismatch:
        pair, (bound, rule) = self.pair, self._limits()
        shares = self._shares(bound)
        if count := int(np.count_nonzero(shares > 1)):
            ranks = np.lexsort((-self.error, -shares))[: min(count, WORST_KEPT)]
            worst = tuple(
                element_at(pair, int(self.positions[i]), None if self.is_exact else bound[i])
                for i in ranks
            )
            return ValueMismatch(pair, count, rule, worst, lambda: [self.positions[shares > 1]])
        hidden = np.count_nonzero((np.abs(self.truth) <= bound) & (self.pick(pair.expected) != 0))
        telling = np.count_nonzero(pair.expected != 0) > hidden
        return Match(
            float(shares.max(initial=0)), pair.actual.size, constant_in(pair.actual, not telling)
        )
