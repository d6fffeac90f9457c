"""Runs a function as an `op_case` test for each kernel and dtype, and gathers what it returns."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pytest
from kernels import Kernel
from parts import OPERATORS

from pytest_opverify import Gen, Op, op_case

Work = Callable[[Kernel, Op, Gen], Any]


@dataclass(frozen=True)
class Run:
    kernel: Kernel
    dtype: str
    result: Any
    outcome: str
    """Of the case, in the words of a report."""
    reason: str

    @property
    def gap(self) -> str:
        """Why a check could give no verdict, if one could not."""
        return self.reason if self.outcome in ("uncompared", "failed") else ""


def run_each(kernels: Iterable[Kernel], work: Work, *, allow_gaps: bool = False) -> list[Run]:
    """Exits if a case fails. With `allow_gaps`, one may fail for having no verdict."""
    results: dict[str, tuple[Kernel, str, Any]] = {}

    def make_test(kernel: Kernel) -> Any:
        operator = OPERATORS[kernel.operator]

        @op_case(
            kernel.function, ref=operator.ref, backends=kernel.backend, places="cpu",
            dtypes=kernel.dtypes, **operator.options,
        )  # fmt: skip
        def test(op: Op, gen: Gen, request: pytest.FixtureRequest) -> None:
            results[request.node.nodeid] = kernel, op.dtype.name, work(kernel, op, gen)

        return test

    tests = {f"test {kernel}".replace(":", ""): make_test(kernel) for kernel in kernels}
    if not tests:
        return []
    listener = Listener()
    code, output = run_tests(tests, listener)
    failed = {name for name, case in listener.cases.items() if case["outcome"] == "failed"}
    has_only_gaps = code == pytest.ExitCode.TESTS_FAILED and failed and failed <= results.keys()
    if code != pytest.ExitCode.OK and not (allow_gaps and has_only_gaps):
        sys.exit(output)
    runs = []
    for name, found in results.items():
        case = listener.cases[name]
        runs.append(Run(*found, case["outcome"], case.get("message") or case.get("reason", "")))
    return runs


class Listener:
    """A plugin that keeps the cases of the run's report, by id."""

    def __init__(self) -> None:
        self.cases: dict[str, dict[str, Any]] = {}

    def pytest_opverify_results(self, report: dict[str, Any]) -> None:
        self.cases = {case["id"]: case for case in report["cases"]}


def run_tests(tests: dict[str, Any], *plugins: object) -> tuple[int, str]:
    """pytest's exit code and output."""
    flags = ["-q", "-Wignore", "-oaddopts=", "-pno:cacheprovider", "--op-seed=0"]
    # pytest collects this very module, and a test's name seeds its data.
    globals().update(tests)
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            code = pytest.main([__file__, *flags], list(plugins))
    finally:
        for name in tests:
            del globals()[name]
    return code, output.getvalue()


def failure_of(check: Callable[..., Any], *args: Any, **attrs: Any) -> str:
    try:
        check(*args, **attrs)
    except AssertionError as error:
        return str(error) or "failed"
    return ""


def inputs(kernel: Kernel, gen: Gen, size: str) -> list[Any]:
    operator = OPERATORS[kernel.operator]
    return [gen(shape, *operator.span) for shape in getattr(operator, size)]
