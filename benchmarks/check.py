"""False alarms and misses of `op.check`, beside torch's and NumPy's default tolerances."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Collection

import numpy as np
import torch
from harness import Run, failure_of, inputs, run_each
from kernels import DTYPES, Kernel
from parts import CALIBRATION, OPERATORS, RIGHT, SCORING, WRONG

from pytest_opverify import Gen, Op

RULES = ("op.check", "torch.testing.assert_close", "np.allclose")


def failures(kernels: list[Kernel], operators: Collection[str], draws: int) -> list[Run]:
    """For each kernel and dtype, how many of `draws` inputs each rule fails."""

    def work(kernel: Kernel, op: Op, gen: Gen) -> Counter[str]:
        failed: Counter[str] = Counter()
        for _ in range(draws):
            arrays = inputs(kernel, gen, "large")
            # The peers get the same float64 reference, rounded to the dtype.
            truth = OPERATORS[kernel.operator].ref(*(a.astype("float64") for a in arrays))
            pair = [np.asarray(a).astype("float64") for a in (op(*arrays), truth.astype(op.dtype))]
            tensors = [torch.tensor(array).to(getattr(torch, op.dtype.name)) for array in pair]
            failed[RULES[0]] += bool(failure_of(op.check, *arrays))
            failed[RULES[1]] += bool(failure_of(torch.testing.assert_close, *tensors))
            failed[RULES[2]] += not np.allclose(*pair)
        return failed

    return run_each([kernel for kernel in kernels if kernel.operator in operators], work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="inputs for each right kernel")
    parser.add_argument("--wrong-seeds", type=int, default=20, help="for each wrong one")
    parser.add_argument("--calibration", action="store_true", help="use the other operators")
    options = parser.parse_args()
    operators = CALIBRATION if options.calibration else SCORING
    right = failures(RIGHT, operators, options.seeds)
    wrong = failures(WRONG, operators, options.wrong_seeds)

    counts = [len({run.kernel for run in runs}) for runs in (right, wrong)]
    print(f"{len(operators)} operators, {counts[0]} right kernels, {counts[1]} wrong ones\n")
    print("| Rule | False alarms |", " | ".join(f"Misses, {d}" for d in DTYPES), "|")
    print("|---" * 5 + "|")
    for rule in RULES:
        alarms, total = sum(run.result[rule] for run in right), len(right) * options.seeds
        cells = [f"{alarms} of {total} ({alarms / total:.2%})"]
        for dtype in DTYPES:
            own = [run.result[rule] for run in wrong if run.dtype == dtype]
            total = len(own) * options.wrong_seeds
            cells.append(f"{total - sum(own)} of {total}")
        print(f"| `{rule}` |", " | ".join(cells), "|")
    print()
    for run in right:
        if run.result[RULES[0]]:
            print(f"false alarm: {run.kernel}, {run.dtype}: {run.result[RULES[0]]}")
    for run in wrong:
        ours, theirs = (run.result[rule] for rule in RULES[:2])
        if ours != theirs:
            print(f"{run.kernel}, {run.dtype}: caught {ours} times, and by torch {theirs}")


if __name__ == "__main__":
    main()
