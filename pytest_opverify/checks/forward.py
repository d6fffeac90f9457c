"""The check of one call: run the kernel, get the expected values, compare.

The expected values are `expect=`, else the reference's in float64, else those of the same operator
on the CPU. A disagreement raises, and an agreement is written to the case's run.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.checks.accuracy import measure
from pytest_opverify.checks.bitwise import differing_bits
from pytest_opverify.checks.compare import Finding, FormMismatch, Pair, identical, pair_up
from pytest_opverify.checks.failure import Exhibit, explain, failure, require_agreement
from pytest_opverify.checks.large.sweep import LARGE, Shape, elementwise_shape, sweep
from pytest_opverify.checks.outputs import Standard, changed_input, in_place_arrays
from pytest_opverify.checks.reference import Probe, Reference, quietly, written
from pytest_opverify.checks.tolerance.precision import digits_of
from pytest_opverify.checks.unwritten import HINT, holds_ones, suspect_results
from pytest_opverify.core.arguments import Arguments, arrays_in
from pytest_opverify.core.arrays import same_bits
from pytest_opverify.core.backend import Place
from pytest_opverify.core.case import Kernel
from pytest_opverify.core.dtypes import is_inexact, widened
from pytest_opverify.core.errors import Mendable, OutputCountFault, UsageError
from pytest_opverify.core.evidence import Match
from pytest_opverify.core.invoke import Invoker
from pytest_opverify.core.memory import ONES
from pytest_opverify.core.modules import State
from pytest_opverify.core.progress import doing
from pytest_opverify.core.run import CaseRun
from pytest_opverify.core.slots import SlotOperator, as_held, has_outputs_on_demand
from pytest_opverify.core.trees import leaves, map_leaves

__tracebackhide__ = True

_NOTHING_WRITTEN = (
    "neither the operator nor its reference changed the argument that holds the result"
)


@dataclass(frozen=True)
class Subject:
    """The operator under test, with all that a check needs to know about its case."""

    invoker: Invoker
    standard: Standard
    to_host: Callable[[Any], Any]
    home: Place | None
    """The CPU of the framework in which the `ref` is written."""
    state: State
    registered: set[str] = dataclasses.field(default_factory=set, compare=False)
    """The signatures of the calls on which the operator's registration was found right."""

    @property
    def title(self) -> str:
        return self.standard.title

    @property
    def run(self) -> CaseRun:
        return self.invoker.run

    def on_host(self, arguments: Arguments) -> Arguments:
        """With the tensors that the test has made itself as arrays too."""
        return arguments if arguments.is_plain else arguments.mapped(self.to_host)

    def in_place(self, arguments: Arguments) -> set[int]:
        case = self.invoker.case
        found = in_place_arrays(case.operator, case.oracle.in_place, arguments)
        return found.union(*map(arguments.find, self.state.buffers))

    def with_state(self, given: Arguments) -> Arguments:
        """With the tensors of a module."""
        state = self.state.arrays
        return dataclasses.replace(given, attrs={**given.attrs, **state}) if state else given

    def derived(self, kernel: Kernel, **options: Any) -> Subject:
        """Another kernel in the same case, with other fields of the oracle."""
        invoker, oracle = self.invoker, dataclasses.replace(self.invoker.case.oracle, **options)
        case = dataclasses.replace(invoker.case, kernel=kernel, oracle=oracle)
        other = Invoker(invoker.run, invoker.mode, case, invoker.offsets)
        return dataclasses.replace(self, invoker=other)

    def with_sequences(self, given: Arguments) -> tuple[Subject, Arguments]:
        """Tensors of sequences become arrays, and the invoker puts their offsets back on."""
        invoker, backend = self.invoker, self.invoker.place._backend
        values = [] if given.is_plain else leaves((given.args, given.attrs))
        found = {
            position: own
            for position, value in enumerate(values)
            if backend.is_tensor(value) and (own := backend.offsets_of(value))
        }
        if not found:
            return self, given
        supply = (self.to_host(x) if i in found else x for i, x in enumerate(values))
        given = given.mapped(lambda _: next(supply))
        offsets = {given.positions.index(position): own for position, own in found.items()}
        other = Invoker(invoker.run, invoker.mode, invoker.case, offsets)
        return dataclasses.replace(self, invoker=other), given

    def reference(self, arguments: Arguments) -> Reference:
        """The case's, else the operator itself in float64 on the CPU."""
        invoker, own = self.invoker, self.invoker.case.oracle.ref
        function = own or invoker.on_cpu(invoker.place._backend.modes[0])
        home = self.home if own else None
        is_numpy = home is None or home.backend == "numpy"
        if home and not is_numpy:
            function = home._backend.bind_function(function, home, home._backend.modes[0])
        drops_out = own is not None and "out" in arguments.attrs and not _takes_out(own)
        slots = invoker.kernel.called_slots
        defaults = _held_defaults(slots, own, len(arguments.args)) if slots and own else {}

        def run(*args: Any, **attrs: Any) -> Any:
            attrs = defaults | attrs
            if drops_out:
                del attrs["out"]
            if not is_numpy:
                return function(*args, **attrs)
            with invoker.place._backend.in_full_width():
                return self.to_host(function(*args, **attrs))

        name = (
            "the reference" if own else "the operator in float64 on the CPU, for want of a `ref`,"
        )
        return Reference(run, self.title, self.in_place(arguments), name, home)

    def outputs(self, host: Arguments) -> Any:
        """Run the kernel on a call that the test has written, and check its registration."""
        result = self.result_of(self.bound(), host, host)
        self.require_right_registration(host)
        return result

    def bound(self) -> Callable[..., Any] | None:
        """For several runs, which then compile only once. None for an operator of slots."""
        return self.invoker.bound() if self.invoker.kernel.function else None

    def result_of(
        self,
        function: Callable[..., Any] | None,
        given: Arguments,
        host: Arguments,
        copies: bool = True,
        expect: Any = None,
    ) -> Any:
        """Run the kernel, and require that it has finished and left its inputs unchanged."""
        in_place = self.in_place(host)
        kernel, ref = self.invoker.kernel, self.invoker.case.oracle.ref
        is_open = kernel.adapt is None and has_outputs_on_demand(kernel.slots)
        if is_open and expect is None and ref is not None:
            with self.invoker.place._unwatched():
                expect = self.reference(host)(host)  # Only it tells which outputs to ask for.
        doing("running the operator")
        views = self.invoker.saved_views(given)
        seen = self.invoker.observe(given, function, views, (), copies, expect, ONES)
        for index in seen.overrun:
            raise AssertionError(f"{self.title}: the operator wrote outside {given.name(index)}.")
        after = seen.after if host is given else self.on_host(given.with_arrays(seen.after)).arrays
        if problem := changed_input(host, after, in_place):
            raise AssertionError(f"{self.title}: {problem}")
        result = seen.result
        if result is None:
            result = map_leaves(written(after, in_place), lambda x: x if x is None else x.copy())
        seen.require_finished()  # Again, since we have read the kernel's own memory meanwhile.
        return result

    def require_right_registration(self, host: Arguments) -> None:
        """Once for each signature, since the framework's check runs the operator several times."""
        kernel, place = self.invoker.kernel, self.invoker.place
        if kernel.function is None or kernel.adapt is not None:
            return
        if (check := place._backend.registration_check(kernel.function, place)) is None:
            return
        form = host.mapped(lambda x: (x.dtype, x.shape) if isinstance(x, np.ndarray) else x)
        if (signature := repr(form)) in self.registered:
            return
        doing("checking the operator's registration")
        with place._unwatched(), quietly():
            problem = place._backend.call(
                check, host.args, host.attrs, place, place._backend.modes[0]
            )
        if problem:
            raise AssertionError(f"{self.title}: {problem}")
        self.registered.add(signature)

    def require_own_result(
        self, call: Exhibit, function: Callable[..., Any] | None, is_by_reference: bool
    ) -> None:
        """For outputs that agreed: the kernel wrote them, and keeps to the case's `bitwise`."""
        host = call.arguments
        assert host is not None
        for again in suspect_results(self.invoker, host, function, call.actual):
            probe = Probe(self.reference(host), host, again) if is_by_reference else None
            with self.invoker.place._unwatched():
                findings = self.standard.judge(again, call.outputs()[1], probe, host)
            if problem := explain(findings):
                message = f"{self.title}: on a second run, {problem}\n{HINT}"
                raise failure(message, Exhibit(actual=again, findings=findings))
        self.require_same_bits(host, function)

    def require_same_bits(self, host: Arguments, function: Callable[..., Any] | None) -> None:
        try:
            problem = differing_bits(self, host, function)
        except Mendable as reason:
            raise UsageError(f"{self.title}: {reason}.") from None
        if problem:
            raise AssertionError(f"{self.title}: {problem}")

    def require_agreement(self, findings: Sequence[Finding]) -> list[Match]:
        """For the outputs of `result_of`, whose new memory was filled."""
        shown = Exhibit(findings=findings)
        for found in shown.mismatches:
            worst = np.array([found.pair.actual[element.index] for element in found.worst])
            if is_inexact(worst.dtype) and holds_ones(worst):
                raise failure(f"{self.title}: {explain(findings)}\n{HINT}", shown)
        return require_agreement(findings, self.title)

    def against_reference(self, call: Exhibit) -> tuple[list[Finding], Probe]:
        """Judge the call's outputs, and enter the expected ones."""
        assert call.arguments is not None
        reference = self.reference(call.arguments)
        probe = Probe(reference, call.arguments, call.actual)
        with self.invoker.place._unwatched():
            call.expected = reference(call.arguments)
            findings = self.standard.judge(call.actual, call.expected, probe)
        if any(isinstance(found, FormMismatch) and found.is_count for found in findings):
            raise OutputCountFault(
                f"{self.title}: the reference returns another number of outputs than the operator: "
                f"{explain(findings)}. No values were compared. Correct the reference, unless the "
                "operator really lacks an output."
            )
        if not explain(findings):
            self._require_full_width(call)
        return findings, probe

    def _require_full_width(self, call: Exhibit) -> None:
        """Beside a narrower reference, only a kernel that loses the same digits agrees."""
        for pair in pair_up(call.actual, call.expected, ""):
            if isinstance(pair, Pair) and _is_too_narrow(pair):
                self.run.mendable.append(
                    f"the reference returns {pair.expected.dtype}, which is too narrow to judge a "
                    f"{pair.actual.dtype} result. Let it compute in float64."
                )

    def agreed(self, call: Exhibit, matches: Sequence[Match]) -> None:
        """Put a call on record whose outputs agreed with the reference's."""
        given = call.arguments
        assert given is not None
        if self.has_written(given, call.actual):
            self._agreed(call, matches)
        else:
            self.run.discount(_NOTHING_WRITTEN)

    def _agreed(self, call: Exhibit, matches: Sequence[Match]) -> None:
        assert call.arguments is not None
        if self.run.is_in_dtype(call.arguments.args, call.arguments.attrs, call.actual):
            self.run.agreed(matches)
            if not (call.expected is None or callable(call.expected)):
                measure(self.run, call.actual, call.expected)

    def has_written(self, given: Arguments, result: Any) -> bool:
        """False where the result is only what the arguments to write to held before the call."""
        buffers = [given.arrays[index] for index in sorted(self.in_place(given))]
        if not any(buffer.size for buffer in buffers):
            return True
        outputs = arrays_in(result)
        return len(outputs) != len(buffers) or not all(map(same_bits, outputs, buffers))

    def lacks_a_reference(self, way_out: str) -> None:
        """On the CPU there is no other place to compare with."""
        problem = "nothing to compare with: the case runs on the CPU, and has no reference"
        if self.invoker.case.has_device:
            self.run.gap = ("uncompared", f"{problem}. {way_out}")
        else:
            self.run.mendable.append(f"{problem}. {way_out}, or give the test a device to run on.")

    def check(self, given: Arguments, expect: Any) -> None:
        place = self.invoker.place
        # Read before the run, since a kernel may overwrite a tensor that the test passed in.
        host = self.on_host(given)
        shape = self._large_elementwise_shape(host) if expect is None else None
        function = self.bound()
        with Exhibit(host) as call:
            # For the saved failure of a kernel that raises.
            call.expected = functools.partial(self._expected_if_known, host, expect)
            # Such a reference calls only ufuncs, so it cannot write to a buffer of the kernel's.
            call.actual = self.result_of(function, given, host, shape is None, expect)
            self.require_right_registration(host)
            swept = shape and sweep(
                self.standard, self.reference(host), host, call.actual, shape, self.run
            )
            if swept:
                findings: list[Finding] = [swept]
                call.expected = lambda: self.reference(host)(host)
            elif expect is None and self.invoker.case.oracle.ref is not None:
                findings, _ = self.against_reference(call)
            elif expect is None and place.kind == "cpu":
                self.lacks_a_reference("Pass op_case(ref=...) or op.check(expect=...)")
                return
            else:
                call.expected = self._on_cpu(host) if expect is None else self.to_host(expect)
                findings = self.standard.judge(call.actual, call.expected, given=host)
            matches = self.require_agreement(findings)
            has_ref = self.invoker.case.oracle.ref is not None
            self.require_own_result(call, function, has_ref and expect is None)
        if expect is None:
            self.agreed(call, matches)
        elif (stated := arrays_in(expect)) and all(map(self.run.origins.is_result, stated)):
            self.run.discount("`expect` is a result of the operator itself")
        else:
            self._agreed(call, [dataclasses.replace(m, is_stated=True) for m in matches])

    def _expected_if_known(self, host: Arguments, expect: Any) -> Any:
        with contextlib.suppress(Exception), self.run.aside():
            if expect is not None:
                return self.to_host(expect)
            return self.reference(host)(host) if self.invoker.case.oracle.ref else None

    def _large_elementwise_shape(self, host: Arguments) -> Shape | None:
        ref, is_large = self.invoker.case.oracle.ref, any(a.size >= LARGE for a in host.arrays)
        if ref is None or not is_large or self.standard.tolerance or self.in_place(host):
            return None
        return elementwise_shape(ref, host) if self.home and self.home.backend == "numpy" else None

    def _on_cpu(self, host: Arguments) -> Any:
        reference = Reference(self.invoker.on_cpu(self.invoker.mode), "", self.in_place(host))
        try:
            with self.invoker.place._unwatched():
                return reference.run(host.with_arrays(array.copy() for array in host.arrays))
        except Exception as error:
            raise UsageError(
                f"{self.title}: without `ref` or `expect` the result is compared with the "
                f"same backend's CPU, which could not run it ({error}). Give the case a `ref`."
            ) from error


def _is_too_narrow(pair: Pair) -> bool:
    """Whole numbers, as in a mask, lose nothing."""
    actual, expected = pair.actual, pair.expected
    if actual.dtype == expected.dtype or not (
        is_inexact(actual.dtype) and is_inexact(expected.dtype)
    ):
        return False
    if digits_of(expected.dtype) >= min(digits_of(actual.dtype), 53):
        return False
    wide = expected.astype(widened(expected.dtype))
    return not identical(wide, np.rint(wide)).all()


def _held_defaults(slots: SlotOperator, ref: Callable[..., Any], skipped: int) -> dict[str, Any]:
    """The reference's defaults that the operator would hold as other numbers, as those."""
    try:
        parameters = list(inspect.signature(ref).parameters.values())[skipped:]
    except (TypeError, ValueError):
        return {}
    own = {p.name: p.default for p in parameters if type(p.default) is float}
    return {name: value for name, value in as_held(slots, own).items() if value != own[name]}


def _takes_out(function: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return True
    return "out" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
