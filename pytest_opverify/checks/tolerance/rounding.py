"""The error model: one run of a reference as a right kernel might have computed it.

A backend shows a `Trial` each operation of the float64 reference. The trial moves the operands
that would not have fitted the kernel's dtype, and lets each sum accumulate badly. The inputs fit,
so they stay exact, but for float32's last digits where a kernel may have rearranged a formula or
reduced an argument. Each move is several times what one rounding does, so that a few trials cover a
kernel that takes other steps than its reference. docs/comparing.md gives the amounts.
"""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.checks.tolerance.precision import (
    HALF,
    SINGLE,
    Precision,
    precision_of,
    sample_of,
    typical,
)
from pytest_opverify.core.arrays import same_bits
from pytest_opverify.core.dtypes import Array, DType, is_inexact
from pytest_opverify.core.references import Operation

Function = Callable[[list[Array]], list[Array]]

# No move is small, so that each crosses a jump that lies near. Only the first is none.
_MOVES = np.append(0, np.linspace(0.5, 1, 255) * np.resize([1, -1], 255))
_COMPLEX_MOVES = _MOVES + 1j * _MOVES[np.arange(256) * 7 % 256]
# Even in float32 nothing is lost of a number so short, however a formula is rearranged.
_SHORT_DIGITS = 12
# A sum of at most this many terms may be kept in a half type. A longer one drifts in float32.
_SHORT_SUM = 32
# No real kernel adds more terms than this one by one into a truncating accumulator.
_LONGEST_RUN = 2048
# Winograd's convolution, of nine terms and more, errs like a product of this many.
_LEAST_PRODUCT = 256
# Tensor cores add products of 8-bit numbers in 14 bits.
_BYTE_ACCUMULATOR = 2.0**-14
# Above this size, three trials in four leave out what seldom matters.
_LARGE = 2**16
# Attention on half types takes a short polynomial for exp, also for its float32 statistic.
_QUICK_EXP = 2.0**-13
# A longer sum is shared among threads, and torch rounds the part of each to the half type.
_ONE_THREAD = 2**15
# Beyond this error, a sum that is kept in a half type has begun to lose whole terms.
_MOST_NARROW_DRIFT = 1 / 8
_HAIR = 2.0**-30
# Three points at even distances would often round alike, and look straight.
_UNEVEN = 0.382
_LARGEST_HALF = 65504
_SINGLE_ERROR = SINGLE.inner * SINGLE.roundoff
# These add into their result, atomically and so in its own dtype.
_SCATTERING = {"at", "col2im", "index_add", "index_put", "_unsafe_index_put"}
_SCATTERING |= {"scatter_add", "scatter-add"}
# Reductions whose steps are no additions, so that a kernel has no wide accumulator for them.
_MULTIPLYING = ("cumprod", "logaddexp", "multiply", "prod", "reduce_prod")


@dataclass(frozen=True)
class Model:
    """What is assumed of the kernel behind one output."""

    precision: Precision
    case: Precision
    """That of the case's dtype, in which products take their operands."""
    flushes: bool = False
    has_bytes: bool = False
    """An input has 8 bits or fewer."""
    has_data: bool = True
    wide: Collection[int] = ()


class Trial:
    def __init__(self, model: Model, seed: int, inputs: Sequence[Array] = ()) -> None:
        self.model, self.seed, self.wide = model, seed, model.wide
        self._inputs = {array.flat[:4].tobytes(): array for array in inputs}
        self._rng = np.random.default_rng(seed)
        self._key = self._rng.integers(2**64, dtype=np.uint64) | np.uint64(1)
        self.truncates = False
        """Some sum has drifted towards zero, which says nothing about errors the other way."""
        self.may_cross = False
        """A jump has been given rounded values."""
        self.kinds: set[str] = set()
        self.names: set[str] = set()
        """Of the operations so far."""

    def apply(
        self, operation: Operation, function: Function, operands: Sequence[Array]
    ) -> list[Array]:
        """The last call of `function` is the one on the operands as they were moved."""
        kind, precision = operation.kind, self.model.precision
        self.kinds.add(kind)
        self.names.add(operation.name)
        if operation.is_wide and self.model.has_data and precision.is_half:
            precision = SINGLE
        if kind == "opaque" and operation.terms != 1:
            return self._opaque(function, list(operands), precision)
        if precision.digits > self.model.case.digits and not operation.is_wide:
            operands = self._narrowed(operation, operands)
        if kind in ("sum", "product"):
            return self._summed(operation, function, list(operands), precision)
        is_thorough = self.seed % 4 == 3 or all(array.size <= _LARGE for array in operands)
        if kind == "jump":  # In float64 and TF32, only its values tell an input from a result.
            moved = [a if self._is_input(a) else self._stored(a, precision) for a in operands]
            self.may_cross |= any(
                a.ndim and a is not b for a, b in zip(moved, operands, strict=True)
            )
            return function(moved)
        if kind == "opaque":  # A function that libraries compose, each in its own way.
            operands = [self._anyhow(a, precision.inner * precision.roundoff) for a in operands]
        if kind in ("function", "opaque") or any(array.dtype.kind == "c" for array in operands):
            results = function([self._stored(a, precision, _SHORT_DIGITS) for a in operands])
            return [self._approximated(operation, result, precision) for result in results]
        if kind == "arithmetic" and not (is_thorough or precision.is_half):
            return function(list(operands))  # It magnifies nothing, and the next step moves more.
        digits = _SHORT_DIGITS if kind == "addition" else precision.digits
        moved = [self._stored(array, precision, digits) for array in operands]
        if kind == "addition" and self._may_overflow(precision) and "exp" in self.names:
            moved = [np.where(a.real > _LARGEST_HALF, np.inf, a) for a in moved]
        results = function(moved)
        if kind == "addition" and is_thorough and moved and len(results) == 1:
            # 1 + 1e-20 only looks exact.
            least = np.minimum(np.abs(moved[0]), np.abs(moved[-1]))
            is_lost = (least > 0) & (least < 2.0**-52 * np.abs(results[0]))
            return [np.asarray(results[0] * (1 + is_lost * 2.0**-50))] if is_lost.any() else results
        return results

    def _approximated(self, operation: Operation, values: Array, precision: Precision) -> Array:
        """Libraries approximate, also where the true result is as plain as 1."""
        error = precision.inner * precision.roundoff * (0.75 if precision.is_half else 1)
        if operation.name == "ndtr":  # It is (1 + erf) / 2 in every library of kernels.
            return self._anyhow(values - 0.5, error) + 0.5
        if operation.name in ("expit", "logistic", "sigmoid") and self._may_overflow(precision):
            values = values * (np.abs(values) * _LARGEST_HALF > 1)
        if operation.name == "erf":  # Its usual approximation is 1 minus something.
            values = self._anyhow(values + 2, min(error, _SINGLE_ERROR) / 2) - 2
        if operation.name in ("exp", "exp2") and self.model.case.is_half and not operation.is_wide:
            error = max(error, _QUICK_EXP)
        return self._anyhow(values, error)

    def _may_overflow(self, precision: Precision) -> bool:
        """In float16, `1 + exp(-x)` is infinite where a sigmoid is still a subnormal number."""
        return precision.least_exponent == HALF.least_exponent and self.seed % 8 == 3

    def _narrowed(self, operation: Operation, operands: Sequence[Array]) -> Sequence[Array]:
        """Tensor cores take a product's operands in the case's dtype, also for a wider result."""
        case, is_product = self.model.case, operation.kind == "product"
        if operation.kind == "arithmetic" and len(operands) == 2:
            is_product = np.broadcast(*operands).size > max(array.size for array in operands)
        if is_product and operation.terms == 1 and "function" in self.kinds:
            # A recurrence over outer products. A kernel takes it in chunks, and rounds the decay.
            return [self.moved(array, case.inner * case.roundoff) for array in operands]
        return [self._stored(array, case) for array in operands] if is_product else operands

    def _is_input(self, values: Array) -> bool:
        found = self._inputs.get(values.flat[:4].tobytes())
        is_flushing = self.model.flushes and self.seed % 8 == 3
        return found is not None and not is_flushing and same_bits(found, values)

    def cast(self, values: Array, dtype: DType | None) -> Array:
        precision = self.model.case if dtype is None else precision_of([dtype])
        is_narrower = precision.digits < self.model.precision.digits
        return self._stored(values, precision) if is_narrower else values

    def moved(self, values: Array, share: float, drift: float = 0) -> Array:
        """Each element by up to `share` of itself, and all of them by `drift`."""
        if not is_inexact(values.dtype):
            return values
        choices = self._rng.integers(1, 256, values.shape, np.uint8)
        return self._scaled(values, choices, share, drift)

    def _anyhow(self, values: Array, share: float) -> Array:
        """Moves every element. Equal values move alike, as they do in hardware."""
        is_wide = values.dtype in (float, complex)
        return self._hashed(values, 64, share) if is_wide else values

    def _hashed(self, values: Array, last_bits: int, share: float) -> Array:
        bits = values.real.view(np.uint64)
        if values.dtype == complex:
            bits = bits + np.uint64(3) * values.imag.view(np.uint64)
        mixed = np.asarray(bits & np.uint64(2**last_bits - 1))
        if not mixed.any():
            return values
        if last_bits < 53:  # Of two values that each lie halfway, one may round up and one down.
            half = np.uint64(2**last_bits // 2)
            mixed = np.where(mixed == half, bits & np.uint64(2 ** (last_bits + 1) - 1), mixed)
        mixed *= self._key
        mixed >>= np.uint64(56)
        return self._scaled(values, mixed.view(np.int64), share)

    def _scaled(self, values: Array, choices: Array, share: float, drift: float = 0) -> Array:
        moves = _COMPLEX_MOVES if values.dtype == complex else _MOVES
        factors = np.asarray((1 + drift + share * moves).take(choices))
        factors *= values
        return factors

    def _stored(self, values: Array, precision: Precision, digits: int = 53) -> Array:
        """Moves what has more digits than fit, and in some trials what is subnormal."""
        dropped = 53 - min(digits, precision.digits)
        values = self._hashed(values, dropped, precision.inner * precision.roundoff)
        if self.seed % 4 == 3 and values.dtype == float:
            is_tiny = np.abs(values) < 2.0**precision.least_exponent
            if is_tiny.any():
                step = 2.0 ** max(precision.least_exponent + 1 - precision.digits, -1074)
                flushes = self.model.flushes and self.seed % 8 == 3 and step < 2.0**-100
                cut = np.rint if self.seed == 3 else np.floor if self.seed == 7 else np.ceil
                values = np.where(
                    is_tiny, values * 0 if flushes else cut(values / step) * step, values
                )
        return values

    def _summed(
        self, operation: Operation, function: Function, operands: list[Array], precision: Precision
    ) -> list[Array]:
        """An accumulator scatters by a share of the terms, and drifts by one of the result."""
        terms = operation.terms or _terms(function, operands, operation.name != "trace")
        unit = min(precision.roundoff, SINGLE.roundoff)
        either_way = max(2.5 * math.sqrt(terms), _alike(operands, terms, unit))
        run = max(min(terms, _LONGEST_RUN), either_way)
        scatter, drift = 1.2 * (run + 4) * unit, 0.6 * run * unit
        if operation.kind == "product":
            scatter = max(scatter, (terms >= 9) * 1.2 * _LEAST_PRODUCT * unit)
            if self.model.has_bytes:
                scatter, drift = _byte_errors(terms)
        scatters = operation.kind == "sum" and operation.name.endswith("_backward")
        scatters |= operation.name in _SCATTERING
        if precision.is_half:  # A short sum may be kept narrow, and a product's terms rounded.
            rounds_terms = operation.kind == "product" or operation.name in _MULTIPLYING
            rounds_terms |= terms > _ONE_THREAD
            narrow = math.sqrt(terms) * scatters
            roundoffs = 3 if terms <= _SHORT_SUM else 1.5 * rounds_terms
            scatter += max(roundoffs, narrow) * precision.roundoff
        if precision.is_half or self.seed % 4 == 3:
            operands = [self._stored(array, precision) for array in operands]
        if self.seed % 4 == 1:
            drift, self.truncates = -drift, True
        else:
            drift = (-1) ** self.seed * 0.6 * either_way * unit
        count, extra = math.sqrt(max(len(operands), 1)), np.zeros(())
        is_plain = operation.kind == "sum" and operation.name not in _MULTIPLYING
        if precision.is_half and is_plain and (scatters or 4 < terms <= _SHORT_SUM):
            extra = self._narrow_drift(function, operands, precision, operation.terms, scatters)
        results = function([self.moved(a, scatter / count, drift / count**2) for a in operands])
        return [np.asarray(results[0] + extra)] if extra.any() else results

    def _narrow_drift(
        self,
        function: Function,
        operands: list[Array],
        precision: Precision,
        least: int,
        is_long: bool,
    ) -> Array:
        """A narrow sum rounds at each step, and always the same way if its terms are equal."""
        terms, total, squares = (
            function([np.asarray(np.where(a == 0, 0, a**power)) for a in operands])[0]
            for power in (0, 1, 2)
        )
        value = total / terms
        is_one_value = np.abs(squares - total * value) < precision.roundoff * np.abs(squares)
        # Short numbers, such as ones, add up exactly.
        spare = min(int(np.nanmax(terms.real, initial=1)).bit_length(), precision.digits)
        sign = self._hashed(value, 53 - precision.digits + spare, 1) - value
        count = np.maximum(terms.real, least)  # Those of an average count for one.
        steps = np.where(is_one_value, count / 3, is_long * np.sqrt(count) / 2)
        drift = sign * terms * np.minimum(steps * precision.roundoff, _MOST_NARROW_DRIFT)
        return np.where(np.isfinite(drift), drift, 0)

    def _opaque(
        self, function: Function, operands: list[Array], precision: Precision
    ) -> list[Array]:
        """Where we cannot see inside, the inputs move, and the results show what may cancel."""
        exact, roundoff = function(operands), precision.roundoff
        longest = max((max(a.shape) for a in (*operands, *exact) if a.ndim), default=1)
        terms = _opaque_terms(function, operands, exact, longest)
        unit = min(roundoff, SINGLE.roundoff)
        scatter, drift = (
            (1 if precision.is_half else 16) * roundoff + terms * unit,
            0.6 * terms * unit,
        )
        if self.model.has_bytes and terms >= longest:
            scatter, drift = np.maximum((scatter, drift), _byte_errors(longest))
        signs = [self.moved(np.ones_like(array), 1) - 1 for array in operands]

        def along(ways: Sequence[Array], length: float) -> list[Array]:
            pairs = zip(operands, ways, strict=True)
            return function([np.asarray(a * (1 + length * way)) for a, way in pairs])

        # An input that lies exactly on a jump has crossed it after a hair: floor(3.0) is always 3.
        hair = _HAIR if precision.digits <= SINGLE.digits else 2.0**-50
        share = 1.33 * (precision.inner * roundoff + 2 * math.sqrt(terms) * unit)
        near, results = along(signs, hair), []
        if bends := self.seed % 4 == 3 and hair == _HAIR:  # Equal terms stay so, and may drift.
            alike = [np.nan_to_num(self._anyhow(a, 1) / a - 1) for a in operands]
            others = [along(alike, hair * (1 + 2 * part)) for part in (0, _UNEVEN, 1)]
        else:
            others = [along([np.sign(way.real) - 1 for way in signs], 1)]
        for own, first, last, *other in zip(exact, near, along(signs, share), *others, strict=True):
            if not is_inexact(own.dtype):
                results.append(np.where(first != last, last, own))
                continue
            usual = typical(own)
            if not operands:
                floor = scatter * np.fmax(np.abs(own), usual if own.size > 4 else 1)
            elif bends:  # What is not straight over so short a way is float64's rounding, inside.
                bend = 2 * np.abs(other[1] - other[0] - _UNEVEN * (other[2] - other[0]))
                floor = _scaled_up(bend, np.abs(other[0]), usual, longest, roundoff)
            else:  # With other signs nothing cancels but by chance, so that shows the terms' size.
                floor = scatter * np.fmin(np.abs(other[0]), usual if terms > 1 else min(usual, 1))
            change = (self.moved(np.ones(own.shape), 1) - 1) * (floor + drift * np.abs(own))
            change = change + (last - first)
            results.append(np.asarray(own + np.where(np.isfinite(change), change, 0)))
        return results


def _scaled_up(bend: Array, sizes: Array, usual: float, longest: int, roundoff: float) -> Array:
    """What float64's rounding inside an operation says about that of a narrower dtype."""
    steps = 2.0**53 * bend
    # Most of that may come from a long sum, which a kernel accumulates in float32.
    steps = np.maximum(steps / math.sqrt(max(longest / 32, 1)), np.minimum(steps, 2 * sizes))
    # More than this is a pole, or a step that the reference takes in float32.
    most = 2.0**-41 * np.maximum(np.maximum(sizes, usual), np.minimum(2**15 * sizes, 1))
    is_rounding = bend < np.where(sizes < 64 * bend, _HAIR, most)
    in_single = np.where(is_rounding, 16 * 2.0**53 * SINGLE.roundoff * bend, 0)
    return np.asarray(np.maximum(roundoff * np.minimum(steps, 64 * max(usual, 1)), in_single))


def _byte_errors(terms: int) -> tuple[float, float]:
    """The scatter and the drift of a product of 8-bit numbers."""
    scatter = max(terms / 12, 4 * math.sqrt(terms)) * _BYTE_ACCUMULATOR
    return scatter, min(0.6 * terms * _BYTE_ACCUMULATOR, 0.25)


def _terms(function: Function, operands: list[Array], reads_all: bool) -> int:
    counts = function([np.ones_like(array) for array in operands])
    most = max(np.abs(np.nan_to_num(count, posinf=0)).max(initial=0) for count in counts)
    largest = max((array.size for array in operands), default=1)
    return int(max(min(most, largest), reads_all * largest // max(counts[0].size, 1), 1))


def _opaque_terms(
    function: Function, operands: list[Array], results: list[Array], longest: int
) -> int:
    """What changes a shape may sum along any axis, or compute positions on it."""
    largest = max(operands, key=np.size, default=np.empty(0))
    if any(array.shape != largest.shape for array in results):
        return min(max(8 * longest, largest.size // max(results[0].size, 1)), 2 * _LONGEST_RUN)
    if not largest.size:
        return 1
    # The largest value, since a softmax may silence any other.
    moved = largest.copy()
    moved.flat[np.argmax(np.nan_to_num(moved.real, posinf=0))] *= 63 / 64
    others = function([moved if array is largest else array for array in operands])
    reached = max(np.count_nonzero(a != b) for a, b in zip(results, others, strict=True))
    return min(longest, max(3 * math.isqrt(int(reached)), 16)) if reached != 1 else 1


def _alike(operands: Sequence[Array], terms: int, unit: float) -> float:
    """For how many terms a long sum errs one way, because they are alike."""
    if terms <= _LONGEST_RUN:
        return 0
    values: Any = sample_of(max(operands, key=np.size)).real
    values = values[np.isfinite(values)]
    if values.size and np.ptp(values) < 8 * terms * unit * max(np.abs(values).max(), 1):
        return terms
    distinct = np.unique(values).size
    return terms / math.sqrt(distinct) if 0 < distinct < values.size / 2 else 0


class Crossed:
    """Two runs, of which the second adds its own terms to the other's.

    A backward may reach one value by two ways, as flash attention's does, so that their errors do
    not cancel. In the reference it is often one array.
    """

    def __init__(self, model: Model, seed: int) -> None:
        self._trials = [Trial(model, seed), Trial(model, seed)]
        self._tape: deque[Array] = deque()
        self.wide, self.cast, self.is_second = model.wide, self._trials[0].cast, False

    def apply(
        self, operation: Operation, function: Function, operands: Sequence[Array]
    ) -> list[Array]:
        if operation.kind == "addition" and len(operands) == 2:
            if self.is_second:
                operands = [operands[0], self._tape.popleft()]
            else:
                self._tape.append(operands[1].copy())
        return self._trials[self.is_second].apply(operation, function, operands)


class Tangents:
    """One run, and then others a small step away that round as it did, and also move that step.

    So their differences are slopes as a right backward might have computed them. The last operand
    takes its step from the run before, for the reason that `Crossed` gives.
    """

    def __init__(self, precision: Precision, seed: int, drift: float) -> None:
        """All steps of a long sum may move together by `drift`."""
        self._trial, self._precision = Trial(Model(precision, precision), seed), precision
        self._drift = drift * (-1) ** seed
        self._tape: deque[list[list[Array]]] = deque()
        self.wide, self.cast, self.is_second = self._trial.wide, self._trial.cast, False

    def apply(
        self, operation: Operation, function: Function, operands: Sequence[Array]
    ) -> list[Array]:
        if not self.is_second:
            call: list[list[Array]] = []

            def noting(moved: list[Array]) -> list[Array]:
                call[:] = moved, function(moved)
                return call[1]

            # A drift would drown one wrong element among many. Each has its own allowance for it.
            short = dataclasses.replace(
                operation, terms=operation.terms and 1 + 2 * math.isqrt(operation.terms)
            )
            final = self._trial.apply(
                short if operation.terms > _SHORT_SUM else operation, noting, operands
            )
            self._tape.append([[a.copy() for a in part] for part in (operands, *call, final, ())])
            return final
        before, moved, plain, final, earlier = self._tape[0]
        self._tape.rotate(-1)
        precision = self._precision
        share = precision.inner * precision.roundoff + precision.sum_error(operation.terms)
        drift = self._drift * (operation.terms > _SHORT_SUM)
        steps = [
            self._trial.moved(_step(*both), share, drift)
            for both in zip(before, operands, strict=True)
        ]
        if len(steps) > 1:
            steps[-1], earlier[:] = (earlier or steps)[-1], steps[-1:]
        results = function([np.asarray(a + step) for a, step in zip(moved, steps, strict=True)])
        return [
            np.asarray(last + _step(first, result)) if is_inexact(last.dtype) else last
            for first, last, result in zip(plain, final, results, strict=True)
        ]


def _step(start: Array, end: Array) -> Array:
    return np.where(np.isfinite(start), end - start, 0)
