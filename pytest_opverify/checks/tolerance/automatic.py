"""The automatic tolerance: a bound for each element, widened only as far as the reference shows.

A fixed tolerance fails a right long sum and passes a wrong small value. So the bound starts at a
few steps of the dtype, and grows in stages: a floor and an allowance for sums, then the change of
the reference when its inputs and operations are disturbed by as much as rounding would. It stops as
soon as every element is within it. Most right results cost one call of the reference, and a failure
about a hundred. docs/comparing.md lists the stages.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_opverify.checks.compare import (
    WORST_KEPT,
    Pair,
    ValueMismatch,
    distance,
    element_at,
    identical,
)
from pytest_opverify.checks.reference import Probe, quietly
from pytest_opverify.checks.tolerance.conditioning import Conditioning, magnitudes
from pytest_opverify.checks.tolerance.precision import (
    Precision,
    digits_of,
    has_wide_range,
    limits_of,
    precision_of,
    step_at,
    typical,
)
from pytest_opverify.checks.tolerance.tracing import Trace
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import chunks, rounded
from pytest_opverify.core.dtypes import Array, DType, is_inexact, kind_of, widened
from pytest_opverify.core.errors import ReferenceFault
from pytest_opverify.core.evidence import Match, constant_in

__tracebackhide__ = True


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
            return limits, "compared exactly" + (
                ", as it only moves or selects" if is_inexact(self.dtype) else ""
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


# Trials so far, at each look. The last is so many that one element in millions is not unlucky.
_STAGES = (2, 6, 16, 32)
# This many elements that further trials have not explained are not going to be.
_HOPELESS = 32


@dataclass(frozen=True)
class Whole:
    """What a judgement of some elements must know about the call that they come from."""

    size: int
    typical: float
    input_size: float
    has_subnormals: Callable[[], bool]


@dataclass(frozen=True)
class Conditions:
    """What the bound depends on, besides the call."""

    dtype: DType
    reduced: bool = False
    """TF32 and its kin are allowed."""
    flushes: bool = False
    """The backend is documented to treat subnormal numbers as zero."""
    held: Callable[[DType], DType] = lambda dtype: dtype
    """The dtype in which the framework, as it is set up, holds values of another."""
    scales: Sequence[float] = ()
    """For a derived call, the size of each output in the example that it came from."""
    may_be_exact: bool = True
    whole: Whole | None = None


class Judgement:
    """Compares outputs of the right shapes and dtypes with the reference's."""

    def __init__(
        self, pairs: Sequence[Pair], truth: Sequence[Array], probe: Probe, conditions: Conditions
    ) -> None:
        """`truth` holds the pairs' expected values before rounding."""
        self._pairs, self._truth, self._probe, self._conditions = pairs, truth, probe, conditions
        dtypes = [conditions.dtype, *(pair.actual.dtype for pair in pairs)]
        self._precision = precision_of(dtypes, conditions.reduced)
        self._conditioning = Conditioning(probe, truth, self._precision)

    def findings(self, wanted: Sequence[int]) -> list[Match | ValueMismatch]:
        with quietly():
            self._outputs = {i: self._output(i) for i in wanted}
            if self._conditions.may_be_exact:
                self._tighten_moves()
            if self._failing():
                self._require_repeatable()
                self._add_margins()
                self._try_roundings()
            return [output.finding() for output in self._outputs.values()]

    def is_exact(self, index: int) -> bool:
        return self._outputs[index].is_exact

    def _output(self, index: int) -> Deviation:
        pair, conditions = self._pairs[index], self._conditions
        precision = precision_of([conditions.dtype, pair.actual.dtype], conditions.reduced)
        truth, size = self._truth[index], (conditions.whole or pair.actual).size
        return Deviation(pair, truth.astype(widened(truth.dtype), copy=False), precision, size)

    def _failing(self) -> int:
        return sum(output.failing for output in self._outputs.values())

    def _tighten_moves(self) -> None:
        suspects = [i for i, o in self._outputs.items() if not o.is_exact and self._looks_moved(o)]
        if suspects:
            only_moves = self._conditioning.only_moves()
            for index in suspects:
                if only_moves[index]:
                    self._outputs[index].make_exact()

    def _looks_moved(self, output: Deviation) -> bool:
        """Whether an inexact element should have been an input or a whole number. Costs no call."""
        inputs = [self._probe.arguments.arrays[i] for i in self._probe.arguments.floating]
        values = magnitudes(output.truth[:: output.truth.size // 1024 | 1])
        if not inputs or not values.size:
            return False
        if (values == np.rint(values)).any():
            return True
        for array in inputs:
            fitting = values[rounded(values, array.real.dtype) == values]
            if fitting.size:
                fitting = np.unique(fitting)
                if np.isin(magnitudes(array), fitting[:: fitting.size // 16 + 1]).any():
                    return True
        return False

    def _require_repeatable(self) -> None:
        """A reference that draws random numbers would seem to allow anything."""
        again, reference = self._probe(self._probe.inputs), self._probe.reference
        for first, second in zip(self._truth, again or (), strict=False):
            if is_inexact(first.dtype):
                allowed = 2.0**-40 * (np.abs(first) + typical(first))
                is_same = identical(first, second) | (distance(first, second) <= allowed)
            else:
                is_same = identical(first, second)
            if not is_same.all():
                raise ReferenceFault(
                    f"{reference.title}: {reference.name} gave two different results for the same "
                    "arguments. This is no verdict on the kernel. Pass whatever is random as an "
                    "argument."
                )

    def _add_margins(self) -> None:
        conditioning, whole = self._conditioning, self._conditions.whole
        for index, output in self._outputs.items():
            if not is_inexact(output.dtype):
                continue
            # Libraries flush results below float32's normal range. float16's lies far above.
            limits, sizes = limits_of(output.dtype), np.nan_to_num(np.abs(output.truth), posinf=0)
            smallest = float(limits.smallest_normal) if has_wide_range(output.dtype) else 0
            may_flush = self._conditions.flushes or not (output.is_exact or self._has_subnormals)
            output.bound += smallest * may_flush
            if output.is_exact:
                continue
            usual = whole.typical if whole else typical(self._truth[index])
            usual = max([usual, *self._conditions.scales[index : index + 1]])
            floor = self._precision.floor_at(usual, (whole or conditioning).input_size)
            # Subnormals lose digits at each step, but the floor must not cover their being flushed.
            output.bound += np.where(sizes < smallest, sizes / 64 + floor * may_flush, floor)
            output.bound += (conditioning.sum_error + conditioning.drift) * sizes

    @functools.cached_property
    def _has_subnormals(self) -> bool:
        whole = self._conditions.whole
        return whole.has_subnormals() if whole else has_subnormals(self._probe.arguments)

    def _try_roundings(self) -> None:
        done, before = 0, 0
        for stage in _STAGES if self._conditioning.floating else ():
            failing = self._failing()
            if not failing or (done > _STAGES[0] and failing >= max(_HOPELESS, 0.9 * before)):
                return
            for seed in range(done, stage):
                self._shake(may_jump=self._trace(seed))
            done, before = stage, failing

    def _trace(self, seed: int) -> bool:
        """Returns whether anything may have been rounded on the way to a jump."""
        trace = Trace(self._precision, seed, flushes=self._conditions.flushes and seed % 4 == 1)
        results, followed = self._probe.traced(self._probe.inputs, trace)
        for index, output in self._outputs.items() if results else ():
            assert results is not None
            values = output.pick(results[index])
            output.accept(values)
            if not output.is_exact:
                output.widen_to(np.abs(values - output.truth))
        return trace.rounded or not followed

    def _shake(self, may_jump: bool) -> None:
        if not may_jump and all(output.is_exact for output in self._outputs.values()):
            return
        shaken = self._conditioning.shake()
        for index, output in self._outputs.items() if shaken else ():
            assert shaken is not None
            near, far = (output.pick(results[index]) for results in shaken)
            if not output.is_exact:
                output.widen_to(np.abs(far - near))
            elif may_jump and is_inexact(output.dtype):
                # A moved value carries its own noise. Anything more is another value's.
                own = 1.5 * self._conditioning.noise
                jumped = np.abs(far - near) > own * np.abs(near)
                output.explained |= jumped & (distance(output.actual, far) <= own * np.abs(far))
            elif may_jump:
                output.accept(far, where=far != near)


def has_subnormals(arguments: Arguments) -> bool:
    for array in (arguments.arrays[index] for index in arguments.floating):
        smallest = float(limits_of(array.dtype).smallest_normal)
        for _, (piece,) in chunks(array):
            sizes = magnitudes(piece.astype(widened(piece.dtype)))
            if ((sizes > 0) & (sizes < smallest)).any():
                return True
    return False
