"""What `op.explore` catches, which right kernels it fails, and how long it takes."""

from __future__ import annotations

import argparse
import statistics
import time

from harness import failure_of, inputs, run_each
from kernels import Kernel
from parts import CALIBRATION, RIGHT, SCORING, WRONG

from pytest_opverify import Gen, Op


def explore(kernel: Kernel, op: Op, gen: Gen) -> tuple[str, float]:
    example = inputs(kernel, gen, "small")
    start = time.perf_counter()
    return failure_of(op.explore, *example), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calibration", action="store_true", help="use the other operators")
    operators = CALIBRATION if parser.parse_args().calibration else SCORING
    right, wrong = (
        run_each([kernel for kernel in kernels if kernel.operator in operators], explore)
        for kernels in (RIGHT, WRONG)
    )
    for run in right:
        if run.result[0]:
            print(f"false alarm: {run.kernel}\n{run.result[0]}\n")
    for run in wrong:
        if not run.result[0]:
            print(f"missed: {run.kernel}, {run.dtype}")
    print(f"wrong cases caught: {sum(bool(run.result[0]) for run in wrong)} of {len(wrong)}")
    print(f"right cases failed: {sum(bool(run.result[0]) for run in right)} of {len(right)}")
    times = {"wrong": [run.result[1] for run in wrong]}
    for run in right:
        times.setdefault(run.kernel.backend, []).append(run.result[1])
    for name, own in times.items():
        print(f"{name}: median {statistics.median(own):.2f} s, at most {max(own):.2f} s")


if __name__ == "__main__":
    main()
