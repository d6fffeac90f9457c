"""What `op.check_grad` catches, which right gradients it fails, and its time beside torch's."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import torch
from calibration.right import TORCH
from harness import failure_of, inputs, run_each
from kernels import SINGLE, Kernel
from parts import RIGHT, SCORING
from timing import best

from pytest_opverify import Gen, Op
from pytest_opverify.core.run import current_run

# Its gradient is zero wherever it exists.
FLAT = ("trunc",)


def spoiled(function: Callable[..., Any], spoil: Callable[[Any], Any]) -> Callable[..., Any]:
    """`function`, with the gradient of its first input passed through `spoil`."""

    def kernel(x: Any, *others: Any) -> Any:
        x = x.view_as(x)
        if x.requires_grad:
            x.register_hook(spoil)
        return function(x, *others)

    return kernel


def one_wrong_element(gradient: Any, position: int) -> Any:
    factors = torch.ones(gradient.numel())
    factors[position] = 1.01
    return gradient * factors.view_as(gradient)


def false_alarms(seeds: int, operators: list[str]) -> None:
    def work(kernel: Kernel, op: Op, gen: Gen) -> list[str]:
        sizes = ["small"] * (seeds // 5) + ["large"] * (1 + seeds // 100)
        failures = [failure_of(op.check_grad, *inputs(kernel, gen, size)) for size in sizes]
        run = current_run()
        gap = "; ".join([*run.mendable, *(run.gap or ())[1:]])
        run.gap, run.mendable = None, []
        return [gap or failure for failure in failures]

    runs = run_each([k for k in RIGHT if k.backend != "numpy" and k.operator in operators], work)
    for run in runs:
        if failures := list(filter(None, run.result)):
            print(f"{run.kernel}, {run.dtype}, {len(failures)} times: {failures[0]}")
    results = [result for run in runs for result in run.result]
    print(f"right gradients not passed: {sum(map(bool, results))} of {len(results)} runs")


def catches(seeds: int) -> None:
    position = [0]
    shapes = {
        "softmax": [[(100, 100)], [(10_000,)]],
        "tanh": [[(10_000,)]],
        "layer_norm": [[(10, 1000)]],
        "matmul": [[(100, 100), (100, 100)]],
    }

    def work(kernel: Kernel, op: Op, gen: Gen) -> list[str]:
        lines = []
        for call in shapes[kernel.operator]:
            caught = 0
            for _ in range(seeds):
                position[0] = int(gen((), 0, 10_000, "int64"))
                caught += bool(failure_of(op.check_grad, *map(gen, call)))
            lines.append(f"{kernel}, {op.dtype} {call[0]}: caught {caught} of {seeds}")
        return lines

    def spoil(gradient: Any) -> Any:
        return one_wrong_element(gradient, position[0])

    name = "one element in 10,000 wrong by 1%"
    kernels = [Kernel(o, name, spoiled(TORCH[o], spoil), "torch", SINGLE) for o in shapes]
    zero = spoiled(TORCH["softmax"], torch.zeros_like)
    for run in run_each([*kernels, Kernel("softmax", "all zero", zero, "torch")], work):
        print(*run.result, sep="\n")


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
