"""`check_prim` and `check_prim_pir`: a decomposed operator gives what its kernel gives."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pytest_opverify.checks.compare import Finding, compare
from pytest_opverify.checks.failure import explain, require_agreement
from pytest_opverify.core.dtypes import Array, DType
from pytest_opverify.core.evidence import GRADIENT
from pytest_opverify.core.names import EAGER
from pytest_opverify.core.tolerance import Tolerance
from pytest_opverify.legacy.call import Call
from pytest_opverify.legacy.gradients import Request, in_proportion, random_seeds
from pytest_opverify.legacy.ledger import OpTestRun
from pytest_opverify.legacy.outputs import wide_pair
from pytest_opverify.legacy.python_api import ByFunction
from pytest_opverify.legacy.switches import taking

__tracebackhide__ = True

# Those of the old harness, both relative and absolute.
_USUAL = {"float64": 1e-15, "float32": 1e-6, "float16": 1e-3, "bfloat16": 1e-2}
_PARTS = {"complex128": "float64", "complex64": "float32"}


def tolerance(test: Any, dtype: DType, half: str) -> Tolerance:
    """`half` is "fw" or "rev", as in the test's `fw_comp_rtol`."""
    usual = _USUAL.get(_PARTS.get(dtype.name, dtype.name), 0)
    return Tolerance(*(getattr(test, f"{half}_comp_{kind}", usual) for kind in ("rtol", "atol")))


def _whole(route: ByFunction) -> ByFunction:
    return dataclasses.replace(route, mode=EAGER, is_old_ir=False, decomposition=None)


def _findings(
    names: Iterable[str], actual: Sequence[Array], expected: Sequence[Array], bound: Tolerance
) -> list[Finding]:
    pairs = map(wide_pair, names, actual, expected)
    return [found for pair in pairs for found in compare(pair, bound)]


def check_outputs(call: Call, route: ByFunction, bound: Tolerance, entry: OpTestRun) -> None:
    with taking(route, entry):
        whole, parts = (way.run(call, entry.place, []) for way in (_whole(route), route))
        names = [name for name, output in whole.items() if output.array is not None]
        expected, actual = ([found[n].written(call, n) for n in names] for found in (whole, parts))
        entry.agreed(require_agreement(_findings(names, actual, expected, bound), entry.case.title))


def check_gradients(request: Request, bound: Tolerance, rate: float, entry: OpTestRun) -> None:
    """`bound` was chosen for the test's incoming gradient, which hides much if it is all ones."""
    assert isinstance(request.route, ByFunction)
    place, whole, title = entry.place, request.by(_whole(request.route)), entry.case.title
    names = [f"the gradient of {name}" for name in request.inputs]
    with taking(request.route, entry):
        results = whole.results(place)
        seeds = random_seeds(results)
        actual, expected = request.gradients(place, seeds), whole.gradients(place, seeds)
        findings = _findings(names, actual, expected, bound)
        if explain(findings):
            findings = in_proportion(request.inputs, actual, expected, max(rate, 4 * bound.rtol))
            ones = [np.ones_like(result) for result in results]
            seeds = ones if request.incoming is None else request.seeds(results)
            actual, expected = request.gradients(place, seeds), whole.gradients(place, seeds)
            findings += _findings(names, actual, expected, bound)
        entry.agreed(require_agreement(findings, title), GRADIENT)
