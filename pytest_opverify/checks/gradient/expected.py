"""Compares gradients with those that the test states."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from pytest_opverify.checks.compare import Finding, compare
from pytest_opverify.checks.exhibit import Exhibit
from pytest_opverify.checks.gradient.backward import Backward, by_input, each_gradient
from pytest_opverify.checks.gradient.bounds import element_bounds
from pytest_opverify.checks.gradient.incoming import Incoming
from pytest_opverify.checks.pairing import FormMismatch, Pair
from pytest_opverify.checks.precision import typical
from pytest_opverify.checks.verdict import require_agreement
from pytest_opverify.core.agreement import Match
from pytest_opverify.core.arguments import arrays_in
from pytest_opverify.core.dtypes import Array, rounded
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.tolerance import Tolerance

__tracebackhide__ = True


def against_expected(backward: Backward, plain: Incoming | None, given: Any) -> list[Match]:
    ones = Incoming([np.ones_like(o) for o in backward.outputs], "an incoming gradient of ones")
    if len(backward.wanted) == 1 and isinstance(given, (list, tuple)) and not arrays_in(given):
        given = np.asarray(given)
    expected = by_input("op.check_grad: expect has", given, backward.arguments, backward.wanted)
    if any(value is None for value in expected):
        raise UsageError("op.check_grad: expect lacks an input. Leave that out with no_grad=.")
    matches: list[Match] = []
    for incoming, gradients in each_gradient(backward, (plain or ones).in_layouts()):
        findings = [
            found
            for index, value in zip(backward.wanted, expected, strict=True)
            for found in _compare(backward, index, gradients[index], np.asarray(value))
        ]
        title = f"{backward.subject.title}, for {incoming.description}"
        with Exhibit(backward.arguments, list(gradients.values()), expected) as call:
            call.grad_output = incoming.arrays
            matches += require_agreement(findings, title)
    return matches


def _compare(
    backward: Backward, index: int, gradient: Array | None, expected: Array
) -> Iterator[Finding]:
    name = f"the gradient of {backward.arguments.name(index)}"
    if gradient is None:
        yield FormMismatch(name, "is missing: the operator gives it none")
        return
    tolerance = backward.subject.standard.tolerance
    if tolerance is None:
        shared_by = max(output.size for output in backward.outputs) / max(gradient.size, 1)
        sum_error = backward.precision.sum_error(max(shared_by, *gradient.shape, 1))
        ends = np.array([0.0, 1.0])
        at_zero, at_one = element_bounds(ends, 0, gradient.dtype, backward.precision, sum_error)
        relative = float(at_one - at_zero)
        tolerance = Tolerance(relative, float(at_zero) + relative * typical(expected))
    yield from compare(Pair(name, gradient, rounded(expected, gradient.dtype)), tolerance)
