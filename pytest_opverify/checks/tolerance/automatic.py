"""The automatic tolerance: a bound for each element, widened only as far as the reference shows.

A fixed tolerance fails a right long sum and passes a wrong small value. So an element's bound is a
few steps of its dtype, plus the furthest that it strays in trials of the error model. The trials
stop as soon as every element is within its bound, or one is beyond all hope.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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
from pytest_opverify.checks.tolerance.exact import (
    looks_moved,
    magnitudes,
    only_moves,
    random_signs,
    scaled,
)
from pytest_opverify.checks.tolerance.precision import (
    Precision,
    digits_of,
    has_wide_range,
    limits_of,
    power_below,
    precision_of,
    step_at,
    typical,
)
from pytest_opverify.checks.tolerance.rounding import Crossed, Model, Trial
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import chunks, rounded
from pytest_opverify.core.dtypes import Array, DType, is_inexact, kind_of, widened
from pytest_opverify.core.errors import ReferenceFault
from pytest_opverify.core.evidence import Match, constant_in
from pytest_opverify.core.progress import doing
from pytest_opverify.core.references import Operation

__tracebackhide__ = True


# With fewer different values than this, all may be rounded alike.
_CROWD = 16
# On average, the errors in a half type may use this share of their steps, and of the trials' own.
_MEAN_STEPS, _MEAN_SPREAD = 0.25, 0.8
# So many that one element in millions is not unlucky.
TRIALS = 32
# The chance that we take, of failing a right kernel by stopping before that.
_RISK = 1e-9
# This many elements that further trials have not explained are not going to be.
_HOPELESS = 32


@dataclass(frozen=True)
class Conditions:
    """What the bound depends on, besides the call."""

    dtype: DType
    reduced: bool = False
    """TF32 and its kin are allowed."""
    flushes: bool = False
    """The place is documented to treat subnormal numbers as zero."""
    held: Callable[[DType], DType] = lambda dtype: dtype
    """The dtype in which the framework, as it is set up, holds values of another."""
    may_be_exact: bool = True
    whole: tuple[int, Arguments] | None = None
    """Where some elements are judged apart: the size of their output, and the whole call."""

    def model(self, arguments: Arguments, *dtypes: DType) -> Model:
        """For a result that is as exact as the coarsest of `dtypes`."""
        inputs = {index: arguments.arrays[index].dtype for index in arguments.floating}
        case = precision_of(
            [self.dtype] if is_inexact(self.dtype) else inputs.values(), self.reduced
        )
        own = [dtype for dtype in dtypes if is_inexact(dtype) and dtype.itemsize > 1]
        return Model(
            precision_of(own, self.reduced) if own else case,
            case,
            self.flushes,
            has_bytes=any(dtype.itemsize == 1 for dtype in inputs.values()),
            has_data=bool(inputs),
            wide=frozenset(
                i for i, dtype in inputs.items() if digits_of(dtype) > max(case.digits, 11)
            ),
        )


class Deviation:
    """The elements of one output that are in doubt."""

    def __init__(
        self,
        index: int,
        pair: Pair,
        truth: Array,
        model: Model,
        is_exact: bool = False,
        size: int = 0,
        plain: Array | None = None,
    ) -> None:
        """`size` is that of an output of which `pair` is a part. Trials start from `plain`."""
        self.index, self.pair, self.dtype, self._size = (
            index,
            pair,
            pair.actual.dtype,
            size or pair.actual.size,
        )
        self.model, precision = model, model.precision
        self.is_exact, self._share = is_exact or not is_inexact(self.dtype), 0.0
        # In TF32 the inputs may be cut off, which is an error of all elements in one direction.
        self.has_mean = (
            not self.is_exact and precision.is_half and digits_of(self.dtype) == precision.digits
        )
        self.positions = np.concatenate([np.empty(0, int), *self._doubted(truth, precision)])
        self.actual, self.truth = (
            self.pick(pair.actual),
            self.pick(truth).astype(widened(truth.dtype)),
        )
        self._plain = self.truth if plain is None else self.pick(plain)
        self.bound, self.spread, self._squares = np.zeros((3, self.positions.size))
        self.explained, self._trials = np.zeros(self.positions.size, bool), 0
        self.error = self._error() if is_inexact(self.dtype) else np.ones(self.positions.size)
        self.floor: Array | float = 0
        self._has_specials = bool(np.isinf(self.error).any())
        if not self.is_exact:
            least = int(limits_of(self.dtype).minexp)
            self.bound = precision.result_steps * step_at(self.truth, precision.digits, least)
            if digits_of(self.dtype) < precision.digits:
                self.bound += step_at(self.truth, digits_of(self.dtype), least) / 2
            else:
                self.bound = np.maximum(self.bound, float(limits_of(self.dtype).smallest_subnormal))
        elif is_exact and self.dtype.itemsize < 4:
            # Most frameworks cast from float64 to a half type through float32.
            self.accept(rounded(self.truth, np.dtype("float32")))

    def _doubted(self, truth: Array, precision: Precision) -> Iterator[Array]:
        is_quick = (
            not (self.is_exact or precision.is_half) and self.dtype.kind == truth.dtype.kind == "f"
        )
        for start, (actual, expected, true) in chunks(self.pair.actual, self.pair.expected, truth):
            if not is_quick:
                yield start + np.flatnonzero(~identical(actual, expected))
                continue
            shares = np.abs(actual - true) / power_below(true)
            shares /= 2 * precision.result_steps * precision.roundoff
            far = np.flatnonzero(~(shares <= 1))
            shares[far] = 0
            self._share = max(self._share, float(shares.max()))
            yield start + far[~identical(actual[far], expected[far])]

    def pick(self, array: Array) -> Array:
        return np.asarray(array.reshape(-1)[self.positions])

    def _error(self) -> Array:
        error = distance(self.actual, self.truth)
        if kind_of(self.dtype) == "floating" and np.isinf(error).any():
            # Infinity is the number after the largest one, for a truth that is nearly that large.
            largest = float(limits_of(self.dtype).max)
            short = largest - self.truth * np.sign(self.actual.astype(np.float64))
            half_step = largest * 2.0 ** -digits_of(self.dtype)
            error = np.where(np.isinf(self.actual) & (short >= 0), short + half_step, error)
        return np.asarray(np.maximum(error, self.is_exact * 5e-324))

    def accept(self, values: Array) -> None:
        self.explained |= identical(self.actual, rounded(values, self.dtype))

    def learn(self, values: Array, base: Array | None, trial: Trial) -> None:
        """From one trial. One that began with other inputs brings its own `base`."""
        values = self.pick(values)
        is_moved = self.is_exact and is_inexact(self.dtype)
        if base is None and self.is_exact and not (is_moved and "opaque" in trial.kinds):
            self.accept(values)
        elif base is None and self._has_specials:  # The edge of a domain, but no overflow.
            self.explained |= np.isnan(values) & np.isnan(self.actual) & (trial.seed % 8 != 3)
        if is_moved:
            # It may select by a rounded position. The trial's value then also carries some noise.
            least = max(8 * self.model.precision.inner * self.model.precision.roundoff, 2.0**-8)
            is_other = self.error > least * (np.abs(self.truth) + typical(self.pair.expected))
            self.explained |= is_other & (distance(self.actual, values) < self.error / 16)
        elif not self.is_exact:
            change = values - (self._plain if base is None else self.pick(base))
            if trial.truncates and not (self.has_mean or change.dtype.kind == "c"):
                change *= (change > 0) == (self.actual > self.truth)
            change = _finite_sizes(change)
            np.maximum(self.spread, change, out=self.spread)
            if self.has_mean:
                self._squares += change**2
                self._trials += 1

    def _shares(self, limits: Array) -> Array:
        shares: Array = self.error / limits
        shares[np.isnan(shares)] = np.inf
        shares[self.explained & (shares > 1)] = 0
        return shares

    def judged(self) -> tuple[Array, Array, str]:
        """Each element's share of its bound, that bound, and the name of the rule."""
        limits = self.bound + self.spread + self.floor
        shares = self._shares(limits)
        if self.is_exact:
            reason = ", as it only moves or selects" if is_inexact(self.dtype) else ""
            return shares, limits, f"compared exactly{reason}"
        if self.has_mean and self.error.size >= _CROWD and (shares <= 1).all():
            spread = np.sqrt(self._squares / max(self._trials, 1))
            usual = np.hypot(_MEAN_STEPS * (self.bound + self.floor), _MEAN_SPREAD * spread)
            # Among subnormal numbers, every rounding is a whole step of the result's.
            usual = np.where(
                np.abs(self.truth) < float(limits_of(self.dtype).smallest_normal), limits, usual
            )
            values = self.pick(self.pair.expected)[:4096].real.astype(np.float64)
            means = self._shares(usual)
            if (np.minimum(means, 4) ** 2).sum() > self._size and np.unique(values).size >= _CROWD:
                return (
                    means,
                    usual,
                    "automatic tolerance: too many errors are this large to be rounding",
                )
        return shares, limits, "automatic tolerance"

    @property
    def is_failing(self) -> bool:
        return bool((self.judged()[0] > 1).any())

    def finding(self) -> Match | ValueMismatch:
        pair, (shares, bound, rule) = self.pair, self.judged()
        wrong = np.flatnonzero(shares > 1)
        if wrong.size:
            ranks = wrong[np.lexsort((-self.error[wrong], -shares[wrong]))[:WORST_KEPT]]
            worst = tuple(
                element_at(pair, int(self.positions[i]), None if self.is_exact else bound[i])
                for i in ranks
            )
            positions = self.positions[wrong]
            return ValueMismatch(pair, wrong.size, rule, worst, lambda: [positions])
        hidden = np.count_nonzero((np.abs(self.truth) <= bound) & (self.pick(pair.expected) != 0))
        telling = np.count_nonzero(pair.expected != 0) > hidden
        share = float(shares.max(initial=self._share))
        return Match(share, pair.actual.size, constant_in(pair.actual, not telling))


def _finite_sizes(change: Array) -> Array:
    """Magnitudes, in a new array. A trial that overflows allows nothing."""
    sizes = np.asarray(np.abs(change))
    sizes[~np.isfinite(sizes)] = 0
    return sizes


class Judgement:
    """Holds outputs of the right shapes and dtypes to those of one call of the reference."""

    def __init__(
        self, probe: Probe, truth: Sequence[Array], conditions: Conditions, incoming: int = 0
    ) -> None:
        """For a backward, so many of the last inputs are `incoming` gradients."""
        self._probe, self._truth, self._conditions = probe, truth, conditions
        self._incoming, self._may_jump = incoming, False
        self.spreads: list[Array] = []
        """If it is given one for each output, it keeps them for all elements."""

    def findings(self, pairs: Sequence[Pair], wanted: Sequence[int]) -> list[Match | ValueMismatch]:
        with quietly():
            exact, size = self._exact(pairs, wanted), (self._conditions.whole or [0])[0]
            model_of = functools.partial(self._conditions.model, self._probe.arguments)
            model = functools.cache(model_of)
            self.outputs = [
                Deviation(i, pairs[i], self._truth[i], model(pairs[i].actual.dtype), exact[i], size)
                for i in wanted
            ]
            self.settle(self.outputs)
            return [output.finding() for output in self.outputs]

    def _exact(self, pairs: Sequence[Pair], wanted: Sequence[int]) -> list[bool]:
        arguments, inexact = self._probe.arguments, []
        for index in (i for i in wanted if is_inexact(pairs[i].actual.dtype)):
            differing = np.flatnonzero(~identical(pairs[index].actual, pairs[index].expected))
            inexact.append(self._truth[index].reshape(-1)[differing[:: differing.size // 1024 | 1]])
        inputs = [arguments.arrays[index] for index in arguments.floating]
        if self._conditions.may_be_exact and looks_moved(inexact, inputs):
            return only_moves(self._probe, len(pairs))
        return [False] * len(pairs)

    def settle(self, outputs: Sequence[Deviation], trials: range = range(TRIALS)) -> None:
        """Run trials for as long as any of `outputs` needs them."""
        failing = [output for output in outputs if output.is_failing]
        if failing and not self._incoming:
            self._require_repeatable()
        for output in failing:
            self._allow_flushing(output)
        for model in dict.fromkeys(output.model for output in failing):
            own, before = [output for output in failing if output.model == model], 0
            odds = sum(output.error.size for output in own) / _RISK
            for seed in trials:
                shares = np.concatenate([output.judged()[0] for output in own])
                count = int(np.count_nonzero(shares > 1))
                # At a jump, a trial that has explained nothing says little about the next.
                is_gross = (
                    seed >= 4
                    and not (self._may_jump or self._incoming)
                    and shares.max() > odds ** (1 / seed)
                )
                if not count or is_gross or (seed == 16 and count >= max(_HOPELESS, 0.9 * before)):
                    break
                before = count if seed == 6 else before
                doing(f"estimating the rounding error, trial {seed + 1} of at most {TRIALS}")
                trial = Trial(model, seed, self._probe.inputs)
                for results, base in self._try(trial, own):
                    if results and base:
                        self._learn(own, trial, results, base)

    def _learn(self, outputs: list[Deviation], trial: Trial, results: Any, base: Any) -> None:
        for i, spread in enumerate(() if trial.truncates else self.spreads):
            change = _finite_sizes(results[i] - base[i])
            self.spreads[i] = np.maximum(spread, change, out=change)
        for output in outputs:
            i = output.index
            # One value across a jump shifts many gradients at once, which no average allows for.
            output.has_mean &= not (self._incoming and trial.may_cross)
            output.learn(results[i], None if base is self._truth else base[i], trial)

    def _try(self, trial: Trial, outputs: list[Deviation]) -> Iterator[tuple[Any, Any]]:
        """Results with rounding, each beside those without."""
        probe, inputs, model, seed = self._probe, self._probe.inputs, trial.model, trial.seed
        base: Any = self._truth
        if self._incoming and seed >= 4 and seed % 2 == 0:
            # A backward subtracts sums over the incoming gradient, which may be small by chance.
            rng, given = np.random.default_rng(seed), inputs[: -self._incoming]
            incoming = [np.asarray(a * random_signs(rng, a.real)) for a in inputs[len(given) :]]
            base, crossed = probe(inputs := [*given, *incoming]), Crossed(model, seed)
            # With other last digits, all that comes from the incoming gradient rounds otherwise.
            probe.rounded([*given, *(scaled(array, 2.0**-48) for array in incoming)], crossed)
            crossed.is_second = True
            yield probe.rounded(inputs, crossed)[0], base
        if seed == 2 and model.precision.digits <= 24:
            probe = probe.with_single_numbers()
        results, is_seen = probe.rounded(inputs, trial)
        if trial.kinds:
            yield results, base
        if not (is_seen and trial.kinds):
            yield probe.as_one(inputs, trial, Operation("opaque", 0)), base
        self._may_jump |= bool(trial.kinds & {"jump", "opaque"})

    def _require_repeatable(self) -> None:
        """A reference that draws random numbers would seem to allow anything."""
        again, reference = self._probe(self._probe.inputs), self._probe.reference
        for first, second in zip(self._truth, again or (), strict=False):
            is_same = first == second
            if not is_same.all():
                allowed = is_inexact(first.dtype) and 2.0**-40 * (np.abs(first) + typical(first))
                is_same = identical(first, second) | (distance(first, second) <= allowed)
            if not is_same.all():
                raise ReferenceFault(
                    f"{reference.title}: {reference.name} gave two different results for the same "
                    "arguments. This is no verdict on the kernel. Pass whatever is random as an "
                    "argument."
                )

    def _allow_flushing(self, output: Deviation) -> None:
        """Libraries flush results below float32's normal range. float16's lies far above."""
        if is_inexact(output.dtype) and has_wide_range(output.dtype):
            smallest, sizes = float(limits_of(output.dtype).smallest_normal), np.abs(output.truth)
            if output.is_exact:
                output.bound += smallest * self._conditions.flushes
            elif sizes.min() < 2**32 * smallest:
                # A flushed intermediate may be scaled up. Subnormals lose digits at each step.
                may_flush = self._conditions.flushes or not self._has_subnormals
                output.bound += 256 * smallest if may_flush else np.fmin(sizes, smallest) / 64

    @functools.cached_property
    def _has_subnormals(self) -> bool:
        arguments = self._conditions.whole[1] if self._conditions.whole else self._probe.arguments
        for array in (arguments.arrays[index] for index in arguments.floating):
            smallest = float(limits_of(array.dtype).smallest_normal)
            for _, (piece,) in chunks(array):
                sizes = magnitudes(piece.astype(widened(piece.dtype)))
                if ((sizes > 0) & (sizes < smallest)).any():
                    return True
        return False
