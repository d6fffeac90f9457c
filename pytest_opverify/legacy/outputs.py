"""`check_output`: the old verdict, and what it overlooks."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.backends.paddle import tensors
from pytest_opverify.checks.compare import Finding, compare
from pytest_opverify.checks.pairing import FormMismatch, Pair
from pytest_opverify.checks.tolerance import Tolerance
from pytest_opverify.checks.verdict import explain, require_agreement
from pytest_opverify.core.dtypes import Array, is_inexact, widened
from pytest_opverify.core.names import EAGER
from pytest_opverify.legacy.call import Call, as_paddle_holds, is_half
from pytest_opverify.legacy.ledger import Entry

__tracebackhide__ = True


@dataclass(frozen=True)
class OutputCheck:
    call: Call
    names: Sequence[str]
    tolerance: Callable[[Array, Array], Tolerance]
    """For an output and its expected value."""
    broadcasts: bool = False

    def __call__(self, entry: Entry) -> list[Any]:
        """Paddle's tensors of the outputs."""
        call, title = self.call, entry.case.title
        found = call.run(entry.place, entry.case.mode, self.names)
        if not self.names:
            entry.gap = ("uncompared", "nothing was compared: self.outputs has no output to check")
        for name, tensor in found.items():
            expected = call.outputs.values[name]
            if expected.size == 0 and not tensors.holds_data(tensor):
                entry.overlook(f"the operator has not written its output {name!r}.")
                continue
            actual = call.read(tensor, name)
            overlooked: list[str] = []
            findings = self._compare(name, actual, expected, overlooked, entry)
            if explain(findings) and is_half(entry.case.dtype or actual.dtype):
                findings = self._against_float32(name, actual, findings, entry)
            lod = [np.diff(offsets).tolist() for offsets in tensor.lod()]
            if name in call.outputs.lods and lod != (due := call.outputs.lods[name]):
                findings.append(
                    FormMismatch(name, f"has the sequence lengths {lod}, expected {due}")
                )
            entry.agreed(require_agreement(findings, title))
            for problem in overlooked:
                entry.overlook(problem)
        return list(found.values())

    def _compare(
        self, name: str, actual: Array, expected: Array, overlooked: list[str], entry: Entry
    ) -> list[Finding]:
        tolerance = entry.case.oracle.tolerance or self.tolerance(actual, expected)
        if actual.shape != expected.shape and self._lines_up(actual, expected):
            overlooked.append(f"{name} has another shape than its expected value.\n"
                              f"It has {actual.shape}, expected {expected.shape}.")  # fmt: skip
            is_whole = actual.size == expected.size
            actual, expected = (
                (actual, expected.reshape(actual.shape))
                if is_whole
                else np.broadcast_arrays(actual, expected)
            )
        if actual.dtype != expected.dtype:
            overlooked.append(f"{name} has dtype {actual.dtype}, but its expected value has "
                              f"{expected.dtype}.")  # fmt: skip
            if not is_inexact(actual.dtype):
                expected = as_paddle_holds(expected)
        elif is_inexact(actual.dtype):
            return list(compare(Pair(name, actual, expected), tolerance))
        elif not (
            differences := explain(exact := list(compare(Pair(name, actual, expected), None)))
        ):
            return exact
        else:
            overlooked.append(f"{name} holds integers that are only close.\n{differences}")
        findings = list(compare(Pair(name, *_widened(actual, expected)), tolerance))
        is_integer = actual.dtype == expected.dtype
        return exact if is_integer and explain(findings) else findings

    def _lines_up(self, actual: Array, expected: Array) -> bool:
        """A scalar once had the shape (1,), and `allclose` does not tell empty arrays apart."""
        if actual.size == expected.size <= 1:
            return True
        with contextlib.suppress(ValueError):
            return self.broadcasts and 0 not in np.broadcast_shapes(actual.shape, expected.shape)
        return False

    def _against_float32(
        self, name: str, actual: Array, findings: list[Finding], entry: Entry
    ) -> list[Finding]:
        """OpTest holds a half type to the operator in float32, and never reads `self.outputs`."""
        try:
            with entry.place._unwatched():
                (single,) = self.call.in_float32().results(entry.cpu, EAGER, [name])
        except Exception:
            return findings
        like = dataclasses.replace(self, broadcasts=False)
        second = like._compare(name, actual, single, [], entry)
        if explain(second):
            return findings
        entry.overlook(
            f"{name} differs from its expected value, and agrees only with the operator in "
            f"float32 on the CPU. Correct self.outputs.\n{explain(findings)}"
        )
        if entry.place.kind == "cpu":
            entry.evidence.doubts.add("the operator agrees only with itself in float32")
        return second


def _widened(*arrays: Array) -> list[Array]:
    wide = np.result_type(np.float64, *(widened(array.dtype) for array in arrays))
    return [array.astype(wide) for array in arrays]
