"""Runs one sample, forward or backward, and decides whether it passed, failed, or shows nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pytest_opverify.checks.bitwise import differing_bits
from pytest_opverify.checks.compare import Finding, Pair, ValueMismatch
from pytest_opverify.checks.explore import excuses
from pytest_opverify.checks.explore.example import Example
from pytest_opverify.checks.explore.gradients import NO_GRADIENT, gradient_at
from pytest_opverify.checks.explore.options import GROUPS
from pytest_opverify.checks.explore.samples import (
    BEYOND,
    DECLINED,
    REFUSED,
    TOO_LARGE,
    Sample,
    SampleResult,
    raising,
)
from pytest_opverify.checks.explore.sizes import MOST_ELEMENTS
from pytest_opverify.checks.explore.state import Calls, refreshed
from pytest_opverify.checks.failure import Exhibit, explain
from pytest_opverify.checks.forward import Subject
from pytest_opverify.checks.outputs import OutOfRange, changed_input
from pytest_opverify.checks.reference import Probe, quietly, widen, written
from pytest_opverify.checks.tolerance.precision import has_wide_range, precision_of
from pytest_opverify.checks.unwritten import HINT, holds_ones
from pytest_opverify.core.arguments import Arguments, arrays_of
from pytest_opverify.core.arrays import lay_out, poison, rounded, same_bits
from pytest_opverify.core.dtypes import Array, DType, in_precision_of, is_inexact, kind_of
from pytest_opverify.core.errors import Mendable, ReferenceFault, Unsupported, describe
from pytest_opverify.core.evidence import Match
from pytest_opverify.core.invoke import Observation
from pytest_opverify.core.memory import ONES
from pytest_opverify.core.names import LACKING
from pytest_opverify.core.trees import map_leaves

__tracebackhide__ = True


# A kernel that an interpreter runs would take minutes beyond this length.
_FAR, _PATIENCE = 10_000, 5.0
_NO_MEMORY = re.compile(
    "MemoryError|out of memory|allocate memory|bad_alloc|resource.?exhausted", re.I
)


class _Expected(NamedTuple):
    result: Any
    flags: set[str]
    """The floating-point errors that the reference met."""
    is_view: bool
    """Of an input."""


def lacks_memory(error: BaseException) -> bool:
    """Each framework has an error of its own for that."""
    return _NO_MEMORY.search(describe(error)) is not None


class Trial:
    """Runs one sample, and judges it."""

    def __init__(self, subject: Subject, example: Example, is_exact: bool) -> None:
        self._subject, self.example = subject, example
        invoker, standard = subject.invoker, subject.standard
        self.bound = subject.bound()
        self.function = self.bound if invoker.is_eager else None
        """The kernel, if it is a function that works on the place's tensors at once."""
        self.calls: Calls | None = None
        """Where those tensors can be written to."""
        if self.function and not (invoker.place._backend.has_immutable_tensors or invoker.offsets):
            self.calls = Calls(self.function, invoker.place, sorted(example.reference.in_place))
        self._conditions = dataclasses.replace(standard.conditions, may_be_exact=is_exact)
        self._mirrors: dict[int, int] | None = None
        """The in-place arguments that hold an output afterwards, as the first run showed."""
        self._paces: dict[int, float] = {}
        """By group, the seconds for each unit of its length. The least, as a call may compile."""
        self._dtypes: list[DType] = []
        """Of the outputs, as the first run showed."""

    def __call__(self, sample: Sample) -> SampleResult:
        group, length = sample.grows or (-1, 0)
        if length > _FAR and self._paces.get(group, 0) * length > _PATIENCE:
            return SampleResult(TOO_LARGE)
        start = time.perf_counter()
        run = self._subject.run
        with run.trail(run, sample.exhibit(self.example)):
            verdict = self._try(sample)
        if length > _FAR // 16:
            pace = (time.perf_counter() - start) / length
            self._paces[group] = pace if length > _FAR else min(pace, self._paces.get(group, pace))
        if verdict.raised and self._is_beyond_it(sample, verdict):
            verdict = SampleResult(DECLINED)
        elif verdict.lack and run.case.may_lack:
            verdict = SampleResult(LACKING)
        if run.case.may_lack and not run.case.allow_fallback and not verdict.problem:
            run.fallbacks.clear()  # They were refused, and the case goes on without the sample.
        return verdict

    def _is_beyond_it(self, sample: Sample, verdict: SampleResult) -> bool:
        """Whether the operator has said that it is not for a sample beyond the example."""
        invoker = self._subject.invoker
        if not (sample.is_wide and self.example.options.is_of_catalog):
            return sample.is_wide and issubclass(verdict.raised or object, NotImplementedError)
        if invoker.place.kind == "cpu":
            return True
        if sample.is_gradient or sample.viewed or sample.shared:
            return not verdict.lack
        # A framework's CPU tells what its operator is for.
        call = sample.arguments.with_arrays(array.copy() for array in sample.arguments.arrays)
        with contextlib.suppress(Exception), invoker.place._unwatched(), quietly():
            invoker.on_cpu(invoker.mode)(*call.args, **call.attrs)
            return False
        return True

    def _try(self, sample: Sample) -> SampleResult:
        if sample.is_gradient:
            return self._gradient(sample)
        if sample.family == "subnormals" and self._flushes():
            return SampleResult(
                f"dropped, as {self._subject.invoker.place.backend} flushes subnormals"
            )
        start = time.thread_time()
        try:
            expected = self._expect(sample)
        except Unsupported as reason:
            return SampleResult(str(reason))
        seconds = time.thread_time() - start
        with quietly():
            for setting, function, marked in self._runs(sample, expected):
                verdict = self._run(sample, expected, function, marked)
                if not verdict.is_right:
                    problem = verdict.problem and setting + verdict.problem
                    verdict = dataclasses.replace(verdict, problem=problem)
                    break
        is_tiled = sample.family == "blocks" and not (sample.grows or sample.recipe)
        if verdict.is_right and (is_tiled or sample.family == "repeats"):
            with contextlib.suppress(Mendable):  # It has no rows, unlike the example.
                problem = differing_bits(self._subject, sample.arguments, self.bound)
                verdict = dataclasses.replace(verdict, problem=problem)
        if verdict.problem and not (verdict.exhibit and verdict.exhibit.findings):
            verdict = dataclasses.replace(verdict, exhibit=Exhibit(expected=expected.result))
        return dataclasses.replace(verdict, seconds=seconds)

    def _runs(self, sample: Sample, expected: _Expected) -> Iterator[tuple[str, Any, bool]]:
        """Each with what a failure of it is to say, and whether the gaps of views are marked."""
        call, calls, in_place = sample.arguments, self.calls, self.example.reference.in_place
        if sample.shared and calls:
            yield "", calls.sharing(call, sample.shared), False
            return
        is_update = sample.earlier is not None and not sample.kind
        if sample.earlier and is_update and calls:
            # First, so that a result which is cached by its inputs' values is not there yet.
            function = calls.after(sample.earlier, call)
            yield "after a call with other values in the same tensors, ", function, False
        is_nudge = sample.earlier is not None and not is_update
        yield "after a call with nearly this attribute, " if is_nudge else "", self.bound, False
        for run in range(1, sample.runs):
            yield f"run {run + 1} of the same call, after {run} right: ", self.bound, False
        if any(index in in_place for index in sample.viewed):
            # Poison shows a stray read, but a stray write may put poison where poison was.
            yield "", self.bound, True
        if calls is None or in_place or sample.viewed:
            return
        if sample.earlier:
            function = calls.before(call, sample.earlier, reuses=False)
            yield "a later call has overwritten the result: ", function, False
        if self._needs_own_memory(sample, expected):
            function = calls.before(call, refreshed(self.example, call), reuses=True)
            setting = "the result is an input itself, where the reference makes a copy. "
            yield f"{setting}Once that input has changed, ", function, False

    def _needs_own_memory(self, sample: Sample, expected: _Expected) -> bool:
        """An operator that only moves values may return a view, even if its reference copies."""
        case, outputs = self._subject.invoker.case, arrays_of(expected.result)
        if not (sample.earlier or sample.changed or sample.family == "attributes"):
            return False
        if expected.is_view or sample.recipe or self.example.options.is_of_catalog:
            return False
        inputs = widen(sample.arguments).arrays
        if not any(
            output.size and same_bits(output, array) for output in outputs for array in inputs
        ):
            return False
        return self._shows_views and not case.kernel_name() and bool(sample.earlier or self._copies)

    @functools.cached_property
    def _shows_views(self) -> bool:
        """Whether a reference that returns its input would be seen to."""
        array, reference = np.ones(2), self.example.reference
        is_own = self._subject.invoker.case.oracle.ref is not None
        return is_own and np.shares_memory(reference.rounded(lambda x: x, [array], None)[0], array)

    @functools.cached_property
    def _copies(self) -> bool:
        """Whether the result of the example has memory of its own."""
        assert self.calls is not None
        example, sample = self.example, Sample("example", self.example.arguments)
        later = refreshed(example, sample.arguments)
        function = self.calls.before(sample.arguments, later, True)
        return self._run(sample, self._expect(sample), function).is_right

    def _gradient(self, sample: Sample) -> SampleResult:
        """Only where the forward is right, since the other families report on that."""
        if not self.example.accepts(sample.arguments):
            return SampleResult(REFUSED)
        if sample.origin:
            forward = self(dataclasses.replace(sample, family=sample.origin, poisoned=()))
            if not forward.is_right:
                return SampleResult(NO_GRADIENT if forward.problem else forward.fate)
        return gradient_at(self._subject, self.example.options, sample)

    def _flushes(self) -> bool:
        dtype = self._conditions.dtype
        # It computes float16 in float32, where those values are normal.
        return self._conditions.flushes and (not is_inexact(dtype) or has_wide_range(dtype))

    def _expect(self, sample: Sample) -> _Expected:
        given = widen(sample.arguments)
        with (
            self._subject.invoker.place._unwatched(),
            warnings.catch_warnings(record=True) as warned,
            excuses.floating_point_flags() as flags,
        ):
            warnings.simplefilter("always")
            try:
                expected = self.example.reference.run(given)
                outputs = arrays_of(expected)
            except Exception as error:
                raise Unsupported(TOO_LARGE if lacks_memory(error) else REFUSED) from None
        # The mean of nothing is 0 / 0. An integer division by zero would crash the kernel.
        is_integers = not any(is_inexact(output.dtype) for output in outputs)
        is_undefined = bool(
            (is_integers or sample.family == "empty") and flags - {excuses.UNDERFLOW}
        )
        if sample.is_wide and not any(map(_has_nan, self.example.outputs)):
            is_undefined |= any(map(_has_nan, outputs))
        if sample.family == "attributes":  # One may ask for the work to be done in place.
            in_place = self.example.reference.in_place
            is_undefined |= bool(changed_input(widen(sample.arguments), given.arrays, in_place))
            is_undefined |= excuses.DIVIDE in flags
        if not outputs or is_undefined or any(w.category is RuntimeWarning for w in warned):
            raise Unsupported(REFUSED)
        room = 16 * max(MOST_ELEMENTS, *(output.size for output in self.example.outputs))
        if any(output.size > room for output in outputs):
            raise Unsupported(TOO_LARGE)
        is_view = any(np.may_share_memory(o, a) for o in outputs for a in given.arrays)
        return _Expected(expected, flags, is_view)

    def _run(
        self, sample: Sample, expected: _Expected, function: Any, marked: bool = False
    ) -> SampleResult:
        given, in_place = sample.with_poison(), self.example.reference.in_place
        marks = {index: rank for rank, index in enumerate(in_place) if marked}
        views = {i: lay_out(given.arrays[i], sample.layout, marks.get(i)) for i in sample.viewed}
        try:
            seen = self._subject.invoker.observe(
                given,
                function,
                views,
                self._stale(expected.result),
                expected=expected.result,
                fill=ONES,
            )
        except Unsupported as reason:
            return SampleResult(f"dropped, as {reason}")
        except Exception as error:
            is_large = sample.size > MOST_ELEMENTS // 16
            if is_large and lacks_memory(error):
                return SampleResult(TOO_LARGE)
            return raising("the operator", error)
        if problem := changed_input(given, seen.after, in_place):
            return SampleResult(problem=problem)
        for index in seen.overrun:
            return SampleResult(
                problem=f"the operator wrote outside the view of {given.name(index)}"
            )
        result = written(seen.after, in_place) if seen.result is None else seen.result
        verdict = self.judged(sample, result, expected)
        if verdict.exhibit is not None:
            hint = unwritten(self.example, sample, given, verdict.exhibit.mismatches)
            verdict = dataclasses.replace(verdict, problem=verdict.problem + hint)
        if sample.shared:
            return verdict
        if verdict.is_right and (stale := self._stale_operand(seen)) is not None:
            return SampleResult(
                problem=f"the result is right, but {given.name(stale)} does not hold it"
            )
        if not self._subject.has_written(given, result):
            return dataclasses.replace(verdict, matches=())
        return verdict

    def judged(
        self, sample: Sample, result: Any, expected: _Expected | None = None
    ) -> SampleResult:
        expected = expected or self._expect(sample)
        self._dtypes = self._dtypes or [output.dtype for output in arrays_of(result)]
        if sample.family == "mixed-dtypes":  # Whether the result is promoted is left open.
            dtypes = iter(self._dtypes)
            result = map_leaves(
                result, lambda x: x if x is None else _demoted(x, next(dtypes, None))
            )
        try:
            with self._subject.invoker.place._unwatched(), quietly():
                verdict = self._judge(sample, result, expected.result, expected.flags)
        except (OutOfRange, ReferenceFault):
            return SampleResult(REFUSED)
        if verdict.exhibit is not None:
            verdict.exhibit.actual, verdict.exhibit.expected = result, expected.result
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
                for index in self.example.reference.in_place
                for position, output in enumerate(outputs)
                if same_bits(seen.after[index], output)
            }
        stale = (i for i, p in self._mirrors.items() if not same_bits(seen.after[i], outputs[p]))
        return next(stale, None)

    def _judge(self, sample: Sample, result: Any, expected: Any, flags: set[str]) -> SampleResult:
        conditions = self._conditions
        standard = dataclasses.replace(self._subject.standard, conditions=conditions)
        probe = Probe(self.example.reference, sample.arguments, result)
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
            expected, flags, self.example.is_elementwise, sample.family == "ties",
        ).masks()  # fmt: skip
        if all(mask.all() for mask in masks):
            return SampleResult(BEYOND)
        if not any(mask.any() for mask in masks):
            return _verdict(findings)
        for pair, mask in zip(whole, masks, strict=True):
            pair.actual[mask] = pair.expected[mask]
        return _verdict(standard.judge(result, expected, probe))


def _has_nan(array: Array) -> bool:
    return is_inexact(array.dtype) and bool(np.isnan(array).any())


def _demoted(output: Any, dtype: DType | None) -> Any:
    array = np.asarray(output)
    is_floating = dtype is not None and kind_of(dtype) == kind_of(array.dtype) == "floating"
    return rounded(array, dtype) if dtype is not None and is_floating else output


def _verdict(findings: list[Finding]) -> SampleResult:
    matches = tuple(found for found in findings if isinstance(found, Match))
    problem = explain(findings)
    exhibit = Exhibit(findings=findings) if problem else None
    return SampleResult(problem=problem, matches=matches, exhibit=exhibit)


# With other values, a wrong NaN is more likely one that the kernel made.
_ORDINARY = ("example", *GROUPS["sizes"], "repeats")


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
        worst = np.array([actual[element.index] for element in mismatch.worst])
        if is_fresh and (holds_ones(worst) or _holds(mismatch, poison(actual.shape, actual.dtype))):
            return f"\n{HINT}"
    return ""


def _holds(mismatch: ValueMismatch, before: Array) -> bool:
    """Bit for bit, since the NaN that arithmetic makes often has another sign than ours."""
    actual = mismatch.pair.actual
    return before.shape == actual.shape and all(
        actual[element.index].tobytes() == before[element.index].tobytes()
        for element in mismatch.worst
    )
