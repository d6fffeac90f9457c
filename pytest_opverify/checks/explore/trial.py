"""Runs one sample, forward or backward, and decides whether it passed, failed, or shows nothing."""

from __future__ import annotations

import dataclasses
import time
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.checks.compare import Finding, Pair, ValueMismatch
from pytest_opverify.checks.explore import excuses
from pytest_opverify.checks.explore.example import MOST_ELEMENTS, Example, arrays_of
from pytest_opverify.checks.explore.options import GROUPS
from pytest_opverify.checks.explore.samples import (
    BEYOND,
    CHECKED,
    OVER_BUDGET,
    REFUSED,
    Sample,
    SampleResult,
    raising,
)
from pytest_opverify.checks.failure import Exhibit, exhibits_of, explain
from pytest_opverify.checks.forward import Subject
from pytest_opverify.checks.gradient.backward import Backward
from pytest_opverify.checks.gradient.check import against_reference
from pytest_opverify.checks.outputs import OutOfRange, changed_input
from pytest_opverify.checks.reference import Probe, quietly, widen, written
from pytest_opverify.checks.tolerance.precision import has_wide_range, precision_of
from pytest_opverify.core.arguments import Arguments, Key
from pytest_opverify.core.arrays import lay_out, poison, same_bits
from pytest_opverify.core.dtypes import Array, in_precision_of, is_inexact, kind_of
from pytest_opverify.core.errors import ReferenceFault, Unsupported
from pytest_opverify.core.evidence import Match, is_disagreement
from pytest_opverify.core.invoke import Observation
from pytest_opverify.core.trees import map_leaves

__tracebackhide__ = True


NO_GRADIENT = "dropped, as the gradient cannot be checked there"

# Right backwards cancel badly at ties and large values, and the faults there are gross.
_LENIENCE, _GROSS = 8, 1e-3


class _Raised(Exception):
    """Its cause came from the backward, and not from the forward or the reference."""


class _Watched(Backward):
    gives_none = False

    def run(self, incoming: Sequence[Array], layout: str) -> list[Array | None]:
        try:
            gradients = super().run(incoming, layout)
        except Exception as error:
            if isinstance(error, Unsupported) or is_disagreement(error):
                raise
            raise _Raised from error
        self.gives_none = all(gradient is None for gradient in gradients)
        return gradients


@dataclass(frozen=True)
class GradientTrial:
    """Checks the gradient on a sample, for an operator whose gradient is right on the example."""

    subject: Subject
    own: Callable[..., Any] | None
    no_grad: Sequence[Key] = ()

    def __call__(self, sample: Sample) -> SampleResult:
        arguments, backward = sample.arguments, None
        views = {index: lay_out(arguments.arrays[index], sample.layout) for index in sample.viewed}
        fallbacks = self.subject.run.fallbacks
        before = list(fallbacks)
        try:
            with quietly():
                backward = _Watched(self.subject, arguments, self.no_grad, self.own, views)
                call = Exhibit(arguments, backward.result)
                if explain(self.subject.against_reference(call)[0]):
                    return SampleResult(NO_GRADIENT)
                precision = backward.precision
                noise = max(_LENIENCE * precision.gradient_noise, _GROSS / precision.roundoff)
                backward.precision = dataclasses.replace(precision, gradient_noise=noise)
                matches = against_reference(backward, call.expected, smooth_only=True)
            verdict = SampleResult(matches=tuple(matches))
        except _Raised as error:
            verdict = raising("the backward", error.__cause__ or error)
        except AssertionError as error:
            problem = str(error).removeprefix(f"{self.subject.title}: ")
            exhibit = next(iter(exhibits_of(error)), None)
            is_absent = backward is not None and backward.gives_none
            verdict = SampleResult(problem=problem, raised=is_absent, exhibit=exhibit)
        except Exception:  # The other families report what goes wrong in the forward.
            verdict = SampleResult(NO_GRADIENT)
        if fallbacks != before:
            # Nobody asked for this backward, so where it runs is not held against the case.
            fallbacks[:] = before
            return SampleResult(NO_GRADIENT)
        return verdict


class Trial:
    """Runs one sample forward, and judges it."""

    def __init__(
        self, subject: Subject, example: Example, is_exact: bool, gradients: GradientTrial
    ) -> None:
        self._gradients = gradients
        self._subject, self._example = subject, example
        invoker, standard = subject.invoker, subject.standard
        self._function = invoker.bound() if invoker.kernel.function else None
        self._conditions = dataclasses.replace(standard.conditions, may_be_exact=is_exact)
        self._mirrors: dict[int, int] | None = None
        """The in-place arguments that hold an output afterwards, as the first run showed."""

    def __call__(self, sample: Sample) -> SampleResult:
        # A crash or a hang leaves only the stack, so one of its frames names the sample.
        shapes = ", ".join(str(array.shape) for array in sample.arguments.arrays[:4])
        name = f"family {sample.family} with shapes {shapes}"
        code = _call.__code__.replace(co_filename="op.explore", co_name=name)
        return types.FunctionType(code, globals())(self._try, sample)  # type: ignore[no-any-return]

    def _try(self, sample: Sample) -> SampleResult:
        if sample.family == "gradients":
            return self._gradient(sample)
        if sample.family == "subnormals" and self._flushes():
            return SampleResult(
                f"dropped, as {self._subject.invoker.place.backend} flushes subnormals"
            )
        start = time.thread_time()
        try:
            expected, flags = self._expect(sample)
        except Unsupported as reason:
            return SampleResult(str(reason))
        seconds = time.thread_time() - start
        for run in range(sample.runs):
            with quietly():
                verdict = self._run(sample, expected, flags)
            if verdict.problem and run:
                problem = f"run {run + 1} of the same call, after {run} right: {verdict.problem}"
                verdict = dataclasses.replace(verdict, problem=problem)
            if verdict.problem or verdict.fate != CHECKED:
                break
        is_written = any(index in self._example.reference.in_place for index in sample.viewed)
        if is_written and verdict.fate == CHECKED and not verdict.problem:
            # Poison shows a stray read, but a stray write may put poison where poison was.
            with quietly():
                verdict = self._run(sample, expected, flags, marked=True)
        if verdict.problem and verdict.exhibit is None:
            verdict = dataclasses.replace(verdict, exhibit=Exhibit(expected=expected))
        return dataclasses.replace(verdict, seconds=seconds)

    def _gradient(self, sample: Sample) -> SampleResult:
        """Only where the forward is right, since the other families report on that."""
        if not self._example.accepts(sample.arguments):
            return SampleResult(REFUSED)
        if sample.viewed:
            forward = self(dataclasses.replace(sample, family=sample.layout))
            if forward.problem or forward.fate != CHECKED:
                return SampleResult(NO_GRADIENT if forward.problem else forward.fate)
        return self._gradients(sample)

    def _flushes(self) -> bool:
        dtype = self._conditions.dtype
        # It computes float16 in float32, where those values are normal.
        return self._conditions.flushes and (not is_inexact(dtype) or has_wide_range(dtype))

    def _expect(self, sample: Sample) -> tuple[Any, set[str]]:
        with (
            self._subject.invoker.place._unwatched(),
            warnings.catch_warnings(record=True) as warned,
            excuses.floating_point_flags() as flags,
        ):
            warnings.simplefilter("always")
            try:
                expected = self._example.reference.run(widen(sample.arguments))
                outputs = arrays_of(expected)
            except Exception:
                raise Unsupported(REFUSED) from None
        # The mean of nothing is 0 / 0. An integer division by zero would crash the kernel.
        is_integers = not any(is_inexact(output.dtype) for output in outputs)
        is_undefined = (is_integers or sample.family == "empty") and flags - {excuses.UNDERFLOW}
        if not outputs or is_undefined or any(w.category is RuntimeWarning for w in warned):
            raise Unsupported(REFUSED)
        room = 16 * max(MOST_ELEMENTS, *(output.size for output in self._example.outputs))
        if any(output.size > room for output in outputs):
            raise Unsupported(OVER_BUDGET)
        return expected, flags

    def _run(
        self, sample: Sample, expected: Any, flags: set[str], marked: bool = False
    ) -> SampleResult:
        given, in_place = sample.arguments, self._example.reference.in_place
        for index in sample.poisoned:
            given = given.replacing(
                index, poison(given.arrays[index].shape, given.arrays[index].dtype)
            )
        marks = {index: rank for rank, index in enumerate(in_place) if marked}
        views = {i: lay_out(given.arrays[i], sample.layout, marks.get(i)) for i in sample.viewed}
        try:
            seen = self._subject.invoker.observe(
                given, self._function, views, self._stale(expected), expected=expected
            )
        except Unsupported as reason:
            return SampleResult(f"dropped, as {reason}")
        except Exception as error:
            if sample.family == "0-d":  # Unlike a length, a rank is part of what a kernel accepts.
                return SampleResult("refused by the operator for their rank")
            return raising("the operator", error)
        if problem := changed_input(given, seen.after, in_place):
            return SampleResult(problem=problem)
        for index in seen.overrun:
            return SampleResult(
                problem=f"the operator wrote outside the view of {given.name(index)}"
            )
        result = written(seen.after, in_place) if seen.result is None else seen.result
        try:
            with self._subject.invoker.place._unwatched():
                verdict = self._judge(sample, result, expected, flags)
        except (OutOfRange, ReferenceFault):
            return SampleResult(REFUSED)
        if verdict.exhibit is not None:
            verdict.exhibit.actual, verdict.exhibit.expected = result, expected
            hint = unwritten(self._example, sample, given, verdict.exhibit.mismatches)
            verdict = dataclasses.replace(verdict, problem=verdict.problem + hint)
        if not verdict.problem and (stale := self._stale_operand(seen)) is not None:
            return SampleResult(
                problem=f"the result is right, but {given.name(stale)} does not hold it"
            )
        if not self._subject.has_written(given, result):
            return dataclasses.replace(verdict, matches=())
        return verdict

    def _stale(self, expected: Any) -> list[Array]:
        """Arrays of the shapes and dtypes that the outputs will have."""
        stated, conditions, arrays = self._subject.standard.out_dtypes, self._conditions, []
        for position, output in enumerate(arrays_of(expected)[:4]):
            name = next(iter(stated[position:]), None) if isinstance(stated, tuple) else stated
            due = np.dtype(name) if name else in_precision_of(output.dtype, conditions.dtype)
            dtype = conditions.dtype if kind_of(due) == "other" else conditions.held(due)
            arrays.append(np.broadcast_to(np.zeros((), dtype), output.shape))
        return arrays

    def _stale_operand(self, seen: Observation) -> int | None:
        """A kernel that works on a contiguous copy returns the right values and updates nothing."""
        outputs = arrays_of(seen.result)
        if self._mirrors is None:
            self._mirrors = {
                index: position
                for index in self._example.reference.in_place
                for position, output in enumerate(outputs)
                if same_bits(seen.after[index], output)
            }
        stale = (i for i, p in self._mirrors.items() if not same_bits(seen.after[i], outputs[p]))
        return next(stale, None)

    def _judge(self, sample: Sample, result: Any, expected: Any, flags: set[str]) -> SampleResult:
        conditions = self._conditions
        standard = dataclasses.replace(self._subject.standard, conditions=conditions)
        probe = Probe(self._example.reference, sample.arguments, result)
        findings = standard.judge(result, expected, probe)
        if not explain(findings) or probe.flatten(expected) is None:
            return _verdict(findings)
        # Copies, in which the excused elements get their expected values.
        result = map_leaves(
            result, lambda x: np.array(x) if isinstance(x, (np.ndarray, np.generic)) else x
        )
        pairs = standard.pairs(result, expected)
        whole = [pair for pair in pairs if isinstance(pair, Pair)]
        if len(whole) < len(pairs):
            return _verdict(findings)
        masks = excuses.Excuses(
            probe, standard, precision_of([conditions.dtype], conditions.reduced), whole,
            expected, flags, self._example.is_elementwise, sample.family == "ties",
        ).masks()  # fmt: skip
        if all(mask.all() for mask in masks):
            return SampleResult(BEYOND)
        if not any(mask.any() for mask in masks):
            return _verdict(findings)
        for pair, mask in zip(whole, masks, strict=True):
            pair.actual[mask] = pair.expected[mask]
        return _verdict(standard.judge(result, expected, probe))


def _call(function: Any, argument: Any) -> Any:
    return function(argument)


def _verdict(findings: list[Finding]) -> SampleResult:
    matches = tuple(found for found in findings if isinstance(found, Match))
    problem = explain(findings)
    exhibit = Exhibit(findings=findings) if problem else None
    return SampleResult(problem=problem, matches=matches, exhibit=exhibit)


# With other values, a wrong NaN is more likely one that the kernel made.
_ORDINARY = ("example", *GROUPS["sizes"], "repeats")


def lengths(example: Example, failed: Sequence[Sample], passed: Sequence[Sample]) -> Iterator[str]:
    """For each group of axes along which a sample failed."""

    def listed(samples: Sequence[Sample], group: int) -> str:
        own = {example.axes.lengths(s.arguments)[group] for s in samples if s.grows == group}
        return ", ".join(map(str, sorted(own)))

    for group, ((index, axis), *_) in enumerate(example.axes.groups):
        if failing := listed(failed, group):
            yield f"axis {axis} of {example.arguments.name(index)} fails at length {failing}"
            yield f"  and passes at {listed(passed, group) or 'none that was tried'}"


def unwritten(
    example: Example, sample: Sample, given: Arguments, found: Sequence[ValueMismatch]
) -> str:
    """A line for wrong values that were in the output's memory before the call, if any."""
    for mismatch in found:
        actual = mismatch.pair.actual
        if kind_of(actual.dtype) in ("bool", "other"):  # Half of all wrong booleans would match.
            continue
        for index in example.buffers:
            if _holds(mismatch, given.arrays[index]):
                fault = "never written" + (", or read first" if index in sample.poisoned else "")
                return f"\n{given.name(index)} held this before the call: it was probably {fault}."
        is_fresh = sample.family in _ORDINARY and not example.reference.in_place
        if is_fresh and _holds(mismatch, poison(actual.shape, actual.dtype)):
            return "\nop.explore puts this value in free memory: it was probably never written."
    return ""


def _holds(mismatch: ValueMismatch, before: Array) -> bool:
    """Bit for bit, since the NaN that arithmetic makes often has another sign than ours."""
    actual = mismatch.pair.actual
    return before.shape == actual.shape and all(
        actual[element.index].tobytes() == before[element.index].tobytes()
        for element in mismatch.worst
    )
