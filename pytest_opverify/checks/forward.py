"""The check of one call: run the kernel, get the expected values, compare."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_opverify.checks.compare import Finding
from pytest_opverify.checks.elementwise import Shape, elementwise_shape
from pytest_opverify.checks.exhibit import Exhibit
from pytest_opverify.checks.inputs import changed_input, in_place_arrays
from pytest_opverify.checks.outputs import Standard
from pytest_opverify.checks.pairing import FormMismatch
from pytest_opverify.checks.reference import Probe, Reference, written
from pytest_opverify.checks.sweep import LARGE, sweep
from pytest_opverify.checks.verdict import explain, require_agreement, take_note
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.errors import OutputCountFault, UsageError
from pytest_opverify.core.invoker import Invoker

__tracebackhide__ = True

NOTHING_TO_COMPARE = (
    "nothing to compare with: the case ran on the CPU, and has neither "
    "op_case(ref=...) nor op.check(expect=...)"
)


@dataclass(frozen=True)
class Subject:
    """The operator under test, with all that a check needs to know about its case."""

    invoker: Invoker
    standard: Standard
    to_host: Callable[[Any], Any]

    @property
    def title(self) -> str:
        return self.standard.title

    def on_host(self, arguments: Arguments) -> Arguments:
        """With the tensors that the test has made itself as arrays too."""
        return arguments if arguments.is_plain else arguments.mapped(self.to_host)

    def in_place(self, arguments: Arguments) -> set[int]:
        case = self.invoker.case
        return in_place_arrays(case.operator, case.oracle.in_place, arguments)

    def reference(self, arguments: Arguments) -> Reference:
        """The case's, else the operator itself in float64 on the CPU."""
        invoker, own = self.invoker, self.invoker.case.oracle.ref
        function = own or invoker.on_cpu(invoker.place._backend.modes[0])
        drops_out = own is not None and "out" in arguments.attrs and not _takes_out(own)

        def run(*args: Any, **attrs: Any) -> Any:
            if drops_out:
                del attrs["out"]
            return self.to_host(function(*args, **attrs))

        name = (
            "the reference" if own else "the operator in float64 on the CPU, for want of a `ref`,"
        )
        return Reference(run, self.title, self.in_place(arguments), name)

    def outputs(self, given: Arguments, host: Arguments, copies: bool = True) -> Any:
        """Run the kernel, and require that its inputs are unchanged."""
        in_place = self.in_place(host)
        seen = self.invoker.observe(given, copies=copies)
        after = seen.after if host is given else self.on_host(given.with_arrays(seen.after)).arrays
        if problem := changed_input(host, after, in_place):
            raise AssertionError(f"{self.title}: {problem}")
        return written(after, in_place) if seen.result is None else seen.result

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
        return findings, probe

    def check(self, given: Arguments, expect: Any) -> None:
        place = self.invoker.place
        # Read before the run, since a kernel may overwrite a tensor that the test passed in.
        host = self.on_host(given)
        shape = self._large_elementwise_shape(host) if expect is None else None
        with Exhibit(host) as call:
            # Such a reference calls only ufuncs, so it cannot write to a buffer of the kernel's.
            call.actual = self.outputs(given, host, copies=shape is None)
            swept = shape and sweep(self.standard, self.reference(host), host, call.actual, shape)
            if swept:
                findings: list[Finding] = [swept]
                call.expected = lambda: self.reference(host)(host)
            elif expect is None and self.invoker.case.oracle.ref is not None:
                findings, _ = self.against_reference(call)
            elif expect is None and place.kind == "cpu":
                place._evidence.gap = NOTHING_TO_COMPARE
                return
            else:
                call.expected = self._on_cpu(host) if expect is None else self.to_host(expect)
                findings = self.standard.judge(call.actual, call.expected)
            take_note(place._evidence, require_agreement(findings, self.title))

    def _large_elementwise_shape(self, host: Arguments) -> Shape | None:
        ref, is_large = self.invoker.case.oracle.ref, any(a.size >= LARGE for a in host.arrays)
        if ref is None or not is_large or self.standard.tolerance or self.in_place(host):
            return None
        return elementwise_shape(ref, host)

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


def _takes_out(function: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return True
    return "out" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
