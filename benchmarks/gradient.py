"""What `op.check_grad` catches, which right gradients it fails, and its time beside torch's."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from calibration.right import TORCH
from harness import failure_of, inputs, run_each
from kernels import SINGLE, Kernel, Shape
from parts import RIGHT, SCORING
from timing import best

from pytest_opverify import Gen, Op

# Its gradient is zero wherever it exists.
FLAT = ("trunc",)
# The shapes of calls whose first input has 10,000 elements.
LONG_CALLS: dict[str, list[list[Shape]]] = {
    "softmax": [[(100, 100)], [(10_000,)]],
    "tanh": [[(10_000,)]],
    "layer_norm": [[(10, 1000)]],
    "matmul": [[(100, 100), (100, 100)]],
}
# Of the wrong element. It is drawn anew for each input.
_position = [0]


def spoiled(function: Callable[..., Any], spoil: Callable[[Any], Any]) -> Callable[..., Any]:
    """`function`, with the gradient of its first input passed through `spoil`."""

    def kernel(x: Any, *others: Any) -> Any:
        x = x.view_as(x)
        if x.requires_grad:
            x.register_hook(spoil)
        return function(x, *others)

    return kernel


def one_wrong_element(gradient: Any) -> Any:
    factors = torch.ones(gradient.numel())
    factors[_position[0]] = 1.01
    return gradient * factors.view_as(gradient)


_ONE_WRONG = "one element in 10,000 wrong by 1%"
LONG_WRONG = [
    *(
        Kernel(operator, _ONE_WRONG, spoiled(TORCH[operator], one_wrong_element), "torch", SINGLE)
        for operator in LONG_CALLS
    ),
    Kernel("softmax", "all zero", spoiled(TORCH["softmax"], torch.zeros_like), "torch"),
]


def false_alarms(seeds: int, operators: list[str]) -> None:
    def work(kernel: Kernel, op: Op, gen: Gen) -> list[str]:
        sizes = ["small"] * (seeds // 5) + ["large"] * (1 + seeds // 100)
        return [failure_of(op.check_grad, *inputs(kernel, gen, size)) for size in sizes]

    kernels = [k for k in RIGHT if k.backend != "numpy" and k.operator in operators]
    results = []
    for run in run_each(kernels, work, allow_gaps=True):
        own = [run.gap or failure for failure in run.result]
        if failures := list(filter(None, own)):
            print(f"{run.kernel}, {run.dtype}, {len(failures)} times: {failures[0]}")
        results += own
    print(f"right gradients not passed: {sum(map(bool, results))} of {len(results)} runs")


def long_failures(kernel: Kernel, op: Op, gen: Gen, seeds: int) -> list[list[str]]:
    """Of one of `LONG_WRONG`: for each of its calls, the failure on each of `seeds` inputs."""

    def failure(call: list[Shape]) -> str:
        _position[0] = int(gen((), 0, 10_000, "int64"))
        return failure_of(op.check_grad, *map(gen, call))

    return [[failure(call) for _ in range(seeds)] for call in LONG_CALLS[kernel.operator]]


def catches(seeds: int) -> None:
    for run in run_each(LONG_WRONG, functools.partial(long_failures, seeds=seeds)):
        for call, failures in zip(LONG_CALLS[run.kernel.operator], run.result, strict=True):
            caught = sum(map(bool, failures))
            print(f"{run.kernel}, {run.dtype} {call[0]}: caught {caught} of {seeds}")


def speed() -> None:
    def work(kernel: Kernel, op: Op, gen: Gen) -> tuple[float, float]:
        x = gen((64, 64))
        wide = torch.tensor(x, dtype=torch.float64, requires_grad=True)
        theirs = best(lambda: torch.autograd.gradcheck(kernel.function, wide), 3)
        return best(lambda: op.check_grad(x), 10), theirs

    [run] = run_each([Kernel("softmax", "torch", TORCH["softmax"], "torch", SINGLE)], work)
    ours, theirs = run.result
    print(f"64x64 softmax: {ours * 1e3:.1f} ms, gradcheck {theirs:.2f} s: {theirs / ours:.0f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--operators", nargs="+", default=[o for o in SCORING if o not in FLAT])
    options = parser.parse_args()
    speed()
    catches(options.seeds)
    false_alarms(options.seeds, options.operators)


if __name__ == "__main__":
    main()
