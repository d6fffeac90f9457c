"""`op.check` of a large elementwise operator, beside one call each of kernel and reference."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.special
import torch
from harness import run_tests
from timing import best_in_turn

from pytest_opverify import Gen, Op, op_case
from speeds.rows import Row


def gelu(x: np.ndarray) -> np.ndarray:
    return x * (1 + scipy.special.erf(x / math.sqrt(2))) / 2


# `add` is the cheapest that there is, `tanh` is inexact, and `gelu` cancels below zero.
OPERATORS = {
    "NumPy's `add`": (np.add, np.add, 2),
    "NumPy's `tanh`": (np.tanh, np.tanh, 1),
    "torch's `gelu`": (torch.nn.functional.gelu, gelu, 1),
}


def rows(scale: float) -> Iterator[Row]:
    size = int(1e7 * scale)
    found: list[Row] = []

    def make_test(name: str, kernel: Callable[..., Any], ref: Callable[..., Any], n: int) -> Any:
        @op_case(kernel, ref=ref, places="cpu", dtypes="float32")
        def test(op: Op, gen: Gen) -> None:
            arrays = [gen(size, -4, 4) for _ in range(n)]
            tensors = [op.place.tensor(array) for array in arrays]
            wide = [array.astype(np.float64) for array in arrays]
            calls = {
                "ours": lambda: op.check(*arrays),
                "bare": lambda: (kernel(*tensors), ref(*wide)),
                "converting": lambda: (op(*arrays), ref(*(a.astype(np.float64) for a in arrays))),
            }
            times = best_in_turn(calls, 7)
            work = f"`op.check` of {name}, {size:,} elements"
            found.append(Row(work, "kernel and reference", times["ours"], times["bare"], 2))
            found.append(
                Row("The same", "with their conversions", times["ours"], times["converting"], None)
            )

        return test

    tests = {f"test {name}": make_test(name, *parts) for name, parts in OPERATORS.items()}
    code, output = run_tests(tests)
    if code:
        sys.exit(output)
    yield from found
