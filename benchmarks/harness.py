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


def run_each(kernels: Iterable[Kernel], work: Work) -> list[Run]:
    runs: list[Run] = []

    def make_test(kernel: Kernel) -> Any:
        operator = OPERATORS[kernel.operator]

        @op_case(
            kernel.function, ref=operator.ref, backends=kernel.backend, places="cpu",
            dtypes=kernel.dtypes, **operator.options,
        )  # fmt: skip
        def test(op: Op, gen: Gen) -> None:
            runs.append(Run(kernel, op.dtype.name, work(kernel, op, gen)))

        return test

    run_tests({f"test {kernel}".replace(":", ""): make_test(kernel) for kernel in kernels})
    return runs


def run_tests(tests: dict[str, Any]) -> None:
    # pytest collects this very module, and a test's name seeds its data.
    globals().update(tests)
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            code = pytest.main([__file__, "-q", "-Wignore", "-oaddopts=", "-pno:cacheprovider"])
    finally:
        for name in tests:
            del globals()[name]
    if code != pytest.ExitCode.OK:
        sys.exit(output.getvalue())


def failure_of(check: Callable[..., Any], *args: Any, **attrs: Any) -> str:
    try:
        check(*args, **attrs)
    except AssertionError as error:
        return str(error) or "failed"
    return ""


def inputs(kernel: Kernel, gen: Gen, size: str) -> list[Any]:
    operator = OPERATORS[kernel.operator]
    return [gen(shape, *operator.span) for shape in getattr(operator, size)]
