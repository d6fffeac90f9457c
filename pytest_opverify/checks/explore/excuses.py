"""Finds the elements of a failed sample that no kernel can be blamed for.

Extreme inputs have results on which right kernels differ: an intermediate value overflows the
dtype, an integer wraps, a tie is broken another way. The reference is run again to find the
elements that such things reach, and the sample fails only if a wrong element is left. A sample that
passes costs nothing here.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from pytest_opverify.checks.compare import Pair, distance
from pytest_opverify.checks.outputs import Standard
from pytest_opverify.checks.reference import Probe, quietly
from pytest_opverify.checks.tolerance.exact import random_signs, scaled
from pytest_opverify.checks.tolerance.precision import (
    SINGLE,
    Precision,
    digits_of,
    has_wide_range,
    limits_of,
)
from pytest_opverify.checks.tolerance.rounding import Model, Trial
from pytest_opverify.core.arrays import rounded
from pytest_opverify.core.dtypes import Array, DType, is_inexact, kind_of, widened
from pytest_opverify.core.evidence import Match
from pytest_opverify.core.references import Operation
from pytest_opverify.core.trees import leaves, with_leaves

OVERFLOW, UNDERFLOW, INVALID, DIVIDE = "overflow", "underflow", "invalid value", "divide by zero"
_COMPARISONS = frozenset(("less", "less_equal", "greater", "greater_equal", "lt", "le", "gt", "ge"))
# A tie survives each try half the time.
_TIE_BREAKS = 24


@contextlib.contextmanager
def floating_point_flags() -> Iterator[set[str]]:
    flags: set[str] = set()
    with np.errstate(all="call", call=lambda kind, _: flags.add(kind)):
        yield flags


def _narrowed(array: Array, real: DType) -> Array:
    """Not `rounded`, which would hide the flags."""
    return array.astype({"f": real, "c": np.dtype("complex64")}.get(array.dtype.kind, array.dtype))


@dataclass
class _Narrow:
    """Runs each operation of a reference in a narrow type, whatever type its operands have."""

    real: DType
    wide: Collection[int] = ()

    def apply(
        self,
        operation: Operation,
        function: Callable[[list[Array]], list[Array]],
        operands: Sequence[Array],
    ) -> list[Array]:
        # Every library takes the mean of float16 in float32: the sum, and its division by a count.
        is_mean = operation.name in ("add", "sum", "mean") and operation.kind == "sum"
        is_mean |= operation.name in ("divide", "true_divide", "div") and len(operands) == 1
        real = np.dtype("float32") if is_mean else self.real
        narrow = [_narrowed(array, real) for array in operands]
        try:
            results = function(narrow)
        except Exception:  # It has no kernel in that type.
            results = function([array.astype(widened(array.dtype)) for array in narrow])
        return [_narrowed(r, real).astype(widened(r.dtype)) for r in results]

    def cast(self, values: Array, dtype: DType | None) -> Array:
        return values


@dataclass
class Excuses:
    probe: Probe
    standard: Standard
    precision: Precision
    pairs: Sequence[Pair]
    expected: Any
    flags: set[str]
    """Those that the float64 reference raised."""
    is_elementwise: bool
    ties_matter: bool

    def masks(self) -> list[Array]:
        """One for each output."""
        masks = [np.zeros(pair.actual.shape, bool) for pair in self.pairs]
        for found in (
            *map(self._spreading, (self._out_of_range(), self._integer_overflow())),
            *map(self._no_worse_than, self._wrong_in_narrow_types()),
            *(self._undefined(), self._reordered(), self._tied()),
        ):
            masks = [a | b for a, b in zip(masks, found, strict=True)] if found else masks
        return masks

    def _spreading(self, masks: list[Array]) -> list[Array]:
        """Unless the operator is elementwise, what spoils one element may spoil any."""
        if self.is_elementwise or not any(mask.any() for mask in masks):
            return masks
        return [np.ones(mask.shape, bool) for mask in masks]

    @functools.cached_property
    def _truth(self) -> list[Array]:
        return self.probe.flatten(self.expected) or []

    def _has_input(self, test: np.ufunc) -> bool:
        return any(test(self.probe.inputs[i]).any() for i in self.probe.arguments.floating)

    def _out_of_range(self) -> list[Array]:
        """Float64 itself overflowed inside the reference, as `exp(1000)` in a plain softmax."""
        if not self.is_elementwise and (OVERFLOW in self.flags or self._overflows_unseen()):
            return [np.ones(truth.shape, bool) for truth in self._truth]
        if not self.flags & {OVERFLOW, UNDERFLOW}:
            return []
        masks = []
        for pair, truth in zip(self.pairs, self._truth, strict=True):
            # A true infinity or zero looks the same, but NaN is never right for a real one.
            is_lost = ~np.isfinite(truth) | ((truth == 0) & (pair.actual != 0))
            may_be_nan = np.isnan(truth) | np.iscomplexobj(truth)
            masks.append(is_lost & (may_be_nan | ~np.isnan(pair.actual)))
        return masks if self.is_elementwise or not self._is_stable_underflow() else []

    def _overflows_unseen(self) -> bool:
        """LAPACK and other compiled code raise no flag."""
        sizes = [np.abs(self.probe.inputs[index]) for index in self.probe.arguments.floating]
        is_extreme = any((((s > 0) & (s < 1e-150)) | (s > 1e150)).any() for s in sizes)
        is_finite = all(np.isfinite(size).all() for size in sizes)
        return is_extreme and is_finite and not all(np.isfinite(t).all() for t in self._truth)

    def _is_stable_underflow(self) -> bool:
        """Some results vanish and others do not, as in a good softmax."""
        is_sound = all(np.isfinite(truth).all() for truth in self._truth)
        return is_sound and all(t.any() for t in self._truth)

    def _integer_overflow(self) -> list[Array]:
        """An integer result that wrapped around, which C leaves undefined."""
        inputs, case = self.probe.inputs, self.standard.conditions.dtype
        if kind_of(case) != "integer":
            return []
        floats = self.probe([a.astype(np.float64) if a.dtype == case else a for a in inputs])
        return [
            ~(distance(truth, wide) <= 2 + np.abs(wide) / 1024) | ~np.isfinite(wide)
            if kind_of(truth.dtype) == "integer" and self._exceeds(wide, truth)
            else np.zeros(truth.shape, bool)
            for truth, wide in zip(self._truth, floats or (), strict=False)
        ]

    def _exceeds(self, wide: Array, truth: Array) -> bool:
        limits = ml_dtypes.iinfo(truth.dtype)
        return not ((limits.min <= wide) & (wide < limits.max + 1.0)).all()

    def _wrong_in_narrow_types(self) -> Iterator[list[Array]]:
        """The reference's results on the kernel's dtype, where those go wrong.

        NumPy sums float16 in float16, so that type is asked only if it runs out of range.
        """
        case = self.standard.conditions.dtype
        if not is_inexact(case) or digits_of(case) > SINGLE.digits:
            return
        narrow = self._evaluate(np.dtype("float32"))[0]
        if narrow and not self._passes(narrow):
            yield narrow
        if not has_wide_range(case):
            narrow, flags = self._evaluate(np.dtype("float16"))
            if narrow and flags & {OVERFLOW, UNDERFLOW}:
                yield narrow

    def _no_worse_than(self, narrow: list[Array]) -> list[Array]:
        lost, mild = [], []
        for values, pair in zip(narrow, self.pairs, strict=True):
            due, is_float = pair.expected, is_inexact(pair.expected.dtype)
            errors = distance(rounded(values, due.dtype), due)
            sizes = np.nan_to_num(np.abs(due.astype(widened(due.dtype))), posinf=0)
            if self.is_elementwise or not is_float:
                lost.append(errors > is_float * 3 * self.precision.roundoff * sizes)
                mild.append(np.zeros(due.shape, bool))
            else:
                lost.append(errors > sizes.max(initial=0) / 4)
                # A kernel with the same formula errs about as much, but in other elements.
                mild.append(distance(pair.actual, due) <= 8 * errors.max(initial=0))
        return [a | b for a, b in zip(self._spreading(lost), mild, strict=True)]

    def _evaluate(self, real: DType) -> tuple[list[Array] | None, set[str]]:
        """One operation at a time, so that it makes no difference if the reference upcasts."""
        inputs, floating = self.probe.inputs, self.probe.arguments.floating
        with floating_point_flags() as flags:
            outputs, is_seen = self.probe.rounded(inputs, _Narrow(real))
        if outputs and is_seen:
            return outputs, flags
        with floating_point_flags() as flags:
            outputs = self.probe([_narrowed(array, real) for array in inputs])
        if self.is_elementwise or not any(o.dtype in (float, complex) for o in outputs or ()):
            return outputs, flags
        # It may upcast where we cannot see, and show no overflow. That of a square is the usual.
        sizes = [np.abs(inputs[i][np.isfinite(inputs[i])]).max(initial=0) for i in floating]
        with quietly():
            squares = _narrowed(np.array([size for size in sizes if size]), real) ** 2
        if ((limits_of(real).smallest_normal <= squares) & np.isfinite(squares)).all():
            return outputs, flags
        lost = [np.full_like(o, np.nan) if is_inexact(o.dtype) else o for o in outputs or ()]
        return lost, {OVERFLOW}

    def _passes(self, outputs: Sequence[Array]) -> bool:
        values = iter(rounded(o, p.actual.dtype) for o, p in zip(outputs, self.pairs, strict=True))
        result = with_leaves(
            self.expected, (x if x is None else next(values, x) for x in leaves(self.expected))
        )
        findings = self.standard.judge(result, self.expected, self.probe.like(result))
        return all(isinstance(found, Match) for found in findings)

    def _undefined(self) -> list[Array]:
        """NaN that depends on how a formula is written, and not on what it means."""
        made_from_infinity = INVALID in self.flags and self._has_input(np.isinf)
        # `where(x > 0, x, 0)` turns NaN into 0 by accident.
        trial = Trial(Model(self.precision, self.precision), seed=0)
        if self._has_input(np.isnan):
            self.probe.rounded(self.probe.inputs, trial)
        dropped_nan = bool(trial.names & _COMPARISONS) and "isnan" not in trial.names
        masks = []
        for pair in self.pairs:
            mask = np.zeros(pair.actual.shape, bool)
            if is_inexact(pair.actual.dtype):
                ours, theirs = np.isnan(pair.expected), np.isnan(pair.actual)
                if kind_of(pair.actual.dtype) == "complex":  # In either part, and for overflow too.
                    mask = ~np.isfinite(pair.expected) & ~np.isfinite(pair.actual)
                if made_from_infinity:
                    mask = mask | ours | (theirs & (not self.is_elementwise))
                if dropped_nan:
                    mask = mask | theirs | self._at_nan_inputs(mask.shape)
            masks.append(mask)
        return masks

    def _reordered(self) -> list[Array]:
        """Next to the largest number, whether something overflows depends on the order of work.

        So does `inf - inf`, once a factor that is infinite, or overflows, is multiplied out.
        """
        arguments = self.probe.arguments
        if self.is_elementwise or not all(is_inexact(pair.actual.dtype) for pair in self.pairs):
            return []
        for index in arguments.floating:
            sizes = np.abs(self.probe.inputs[index])
            largest = float(limits_of(arguments.arrays[index].dtype).max)
            if ((sizes > largest / 2) & (sizes <= largest)).any():
                return [~(np.isfinite(p.actual) & np.isfinite(p.expected)) for p in self.pairs]
        if len(arguments.floating) < 2:
            return []
        if self._has_input(np.isinf):
            return [np.isnan(pair.actual) & np.isinf(pair.expected) for pair in self.pairs]
        overflows = any(np.isinf(pair.expected).any() for pair in self.pairs)
        return [~np.isfinite(pair.actual) for pair in self.pairs] if overflows else []

    def _at_nan_inputs(self, shape: tuple[int, ...]) -> Array:
        mask = np.zeros(shape, bool)
        for index in self.probe.arguments.floating if self.is_elementwise else ():
            mask = mask | np.isnan(self.probe.inputs[index])
        return mask

    def _tied(self) -> list[Array]:
        """Indices that a tie leaves open, in a sample that has ties only by chance."""
        if self.ties_matter or self.is_elementwise or all(is_inexact(t.dtype) for t in self._truth):
            return []
        rng, masks = np.random.default_rng(0), [np.zeros(t.shape, bool) for t in self._truth]
        for _ in range(_TIE_BREAKS):
            outputs = self.probe([_untied(array, rng) for array in self.probe.inputs])
            for mask, truth, output in zip(masks, self._truth, outputs or (), strict=False):
                mask |= (output != truth) & (not is_inexact(truth.dtype))
        return masks


def _untied(array: Array, rng: np.random.Generator) -> Array:
    if array.dtype.kind != "f":
        return array
    nudges = random_signs(rng, array) * rng.random(array.shape)
    finite = np.clip(array, -1e300, 1e300)
    return np.asarray(scaled(finite, nudges * 2.0**-44) + nudges * 1e-300)
