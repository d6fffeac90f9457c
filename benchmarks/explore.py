"""What `op.explore` catches, which right kernels it fails, and how long it takes."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from defects import is_present
from harness import failure_of, inputs, run_each
from kernels import Kernel
from parts import CALIBRATION, RIGHT, SCORING, WRONG

from pytest_opverify import Gen, Op

# Kernels that are right on ordinary data: their rows of docs/defects.md, and where each shows.
DEFECTS = {
    ("paddle", "bmm"): {"bmm-empty": "empty"},
    ("paddle", "cube"): {"pow-inf": "inf"},
    ("paddle", "softmax"): {"softmax-nan": "nan"},
    ("paddle", "relu"): {"relu-nan": "nan"},
    ("paddle", "logsumexp"): {"logsumexp-inf": "inf"},
    ("paddle", "log_sigmoid"): {"log_sigmoid-inf": "inf"},
    ("paddle", "logcumsumexp"): {"logcumsumexp-nan": "nan"},
    ("paddle", "silu"): {"silu-gradient": "gradients"},
    ("paddle", "prod"): {"prod-gradient": "gradients"},
    ("paddle", "conv1d"): {"conv-channels": "empty"},
    ("torch", "conv1d"): {"conv-channels": "empty", "bfloat16-subnormals": "subnormals"},
    ("torch", "gelu"): {"gelu-inf": "inf", "bfloat16-subnormals": "subnormals"},
    ("torch", "batch_norm"): {"norm-channels": "empty"},
    ("torch", "logcumsumexp"): {"logcumsumexp-gradient": "gradients"},
    ("torch", "erf"): {"erf-small": "small, subnormals"},
    ("torch", "sinh"): {"sinh-large": "large"},
    ("torch", "sign"): {"sign-nan": "nan"},
}


class Exploration(NamedTuple):
    failure: str
    seconds: float
    is_defect: bool
    """It fails only in the families of a known defect that is confirmed."""


def explore(
    kernel: Kernel,
    op: Op,
    gen: Gen,
    skip: Sequence[str] = (),
    confirm: Callable[[str, str], bool] = is_present,
) -> Exploration:
    """`confirm` says whether a backend has the defect of that name."""
    example = inputs(kernel, gen, "small")
    start = time.perf_counter()
    failure = failure_of(op.explore, *example, skip=skip)
    seconds = time.perf_counter() - start
    listed = DEFECTS.get((kernel.backend, kernel.operator), {}) if failure else {}
    if families := [own for name, own in listed.items() if confirm(kernel.backend, name)]:
        elsewhere = failure_of(op.explore, *example, skip=[*skip, *families])
        return Exploration(failure, seconds, not elsewhere)
    return Exploration(failure, seconds, False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calibration", action="store_true", help="use the other operators")
    parser.add_argument("--operators", nargs="+", help="use only these")
    options = parser.parse_args()
    operators = options.operators or (CALIBRATION if options.calibration else SCORING)
    right, wrong = (
        run_each([kernel for kernel in kernels if kernel.operator in operators], explore)
        for kernels in (RIGHT, WRONG)
    )
    alarms = [run for run in right if run.result.failure and not run.result.is_defect]
    missed = [run for run in wrong if not run.result.failure]
    for run in alarms:
        print(f"false alarm: {run.kernel}\n{run.result.failure}\n")
    for run in missed:
        print(f"missed: {run.kernel}, {run.dtype}")
    for run in (run for run in right if run.result.is_defect):
        print(f"real defect: {run.kernel}, {run.dtype}")
    print(f"wrong cases caught: {len(wrong) - len(missed)} of {len(wrong)}")
    print(f"right cases failed: {len(alarms)} of {len(right)}")
    times = {"wrong": [run.result.seconds for run in wrong]}
    for run in right:
        times.setdefault(run.kernel.backend, []).append(run.result.seconds)
    for name, own in times.items():
        print(f"{name}: median {statistics.median(own):.2f} s, at most {max(own):.2f} s")


if __name__ == "__main__":
    main()
