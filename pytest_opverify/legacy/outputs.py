"""`check_output`: the old verdict, and what it overlooks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.backends.paddle import tensors
from pytest_opverify.checks.compare import Finding, compare
from pytest_opverify.checks.pairing import FormMismatch, Pair
from pytest_opverify.checks.precision import limits_of
from pytest_opverify.checks.verdict import explain, require_agreement
from pytest_opverify.core.dtypes import Array, is_inexact
from pytest_opverify.core.names import EAGER
from pytest_opverify.core.tolerance import Tolerance
from pytest_opverify.legacy.call import BFLOAT16, Call, as_paddle_holds, is_half
from pytest_opverify.legacy.ledger import Entry
from pytest_opverify.legacy.thresholds import wide_pair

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
        found = self.call.run(entry.place, entry.case.mode, self.names)
        if not found:
            entry.gap = ("uncompared", "nothing was compared: self.outputs has no output to check")
        for name, tensor in found.items():
            if self.call.outputs.values[name].size or tensors.holds_data(tensor):
                self._check(name, tensor, entry)
            else:
                entry.overlook(f"the operator has not written its output {name!r}.")
        return list(found.values())

    def _check(self, name: str, tensor: Any, entry: Entry) -> None:
        outputs, actual = self.call.outputs, self.call.read(tensor, name)
        findings, overlooked = self._compare(name, actual, outputs.values[name], entry)
        has_half = self.call.halves or is_half(actual.dtype)
        if has_half and explain(findings):
            findings = self._against_float32(name, actual, findings, entry)
        lod = [np.diff(offsets).tolist() for offsets in tensor.lod()]
        if lod != (due := outputs.lods.get(name, lod)):
            findings.append(FormMismatch(name, f"has the sequence lengths {lod}, expected {due}"))
        entry.agreed(require_agreement(findings, entry.case.title))
        for problem in overlooked:
            entry.overlook(problem)

    def _compare(
        self, name: str, actual: Array, expected: Array, entry: Entry
    ) -> tuple[list[Finding], list[str]]:
        """Also what is amiss, should the old rules find nothing."""
        tolerance = entry.case.oracle.tolerance or self.tolerance(actual, expected)
        overlooked = []
        if actual.shape != expected.shape and self._lines_up(actual, expected):
            shapes = f"It has {actual.shape}, expected {expected.shape}."
            overlooked.append(f"{name} has another shape than its expected value.\n{shapes}")
            if actual.size == expected.size:
                expected = expected.reshape(actual.shape)
            actual, expected = np.broadcast_arrays(actual, expected)
        # NumPy has no bfloat16, so the harness takes a wider expected value for one.
        is_bfloat16 = actual.dtype == BFLOAT16 and expected.dtype.kind == "f"
        if actual.dtype != expected.dtype and not is_bfloat16:
            dtypes = f"It has {actual.dtype}, expected {expected.dtype}."
            overlooked.append(f"{name} has another dtype than its expected value.\n{dtypes}")
        if is_inexact(actual.dtype):
            is_alike = actual.dtype == expected.dtype
            pair = Pair(name, actual, expected) if is_alike else wide_pair(name, actual, expected)
            return list(compare(pair, tolerance)), overlooked
        expected = as_paddle_holds(expected)
        findings = _as_integers(name, actual, expected)
        # The old harness gives integers both tolerances. Only an `atol` of 1 or more can be meant.
        if explain(findings) and tolerance.atol >= 1:
            loosely = list(compare(wide_pair(name, actual, expected), Tolerance(0, tolerance.atol)))
            if not explain(loosely):
                problem = f"{name} holds integers that are only close.\n{explain(findings)}"
                return loosely, [*overlooked, problem]
        return findings, overlooked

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
                (single,) = self.call.in_float32().results(entry.place._cpu(), EAGER, [name])
        except (RuntimeError, ValueError):
            return findings
        second, _ = self._compare(name, actual, single, entry)
        if explain(second):
            return findings
        entry.overlook(
            f"{name} differs from its expected value, and agrees only with the operator in "
            f"float32 on the CPU. Correct self.outputs.\n{explain(findings)}"
        )
        if entry.place.kind == "cpu" and not self.call.halves:
            entry.gap = ("uncompared", f"{name} agrees with nothing but a second run")
        elif entry.place.kind == "cpu":
            entry.doubts.add("the operator agrees only with itself in float32")
        return second


def _as_integers(name: str, actual: Array, expected: Array) -> list[Finding]:
    """Exactly, or as exactly as a floating dtype of the expected values holds them."""
    if is_inexact(expected.dtype):
        steps = Tolerance(float(limits_of(expected.dtype).eps), 0)
        return list(compare(wide_pair(name, actual, expected), steps))
    fitted = expected.astype(actual.dtype)
    is_same = fitted.tolist() == expected.tolist() if actual.dtype != expected.dtype else True
    pair = Pair(name, actual, fitted) if is_same else wide_pair(name, actual, expected)
    return list(compare(pair, Tolerance(0, 0)))
