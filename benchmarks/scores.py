"""Which kernels the gate runs through each check, and how it counts the verdicts."""

from __future__ import annotations

import dataclasses
import gc
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import explore
from backwards import NUMPY_BACKWARDS, WRONG_AT_EDGES, WRONG_GRADIENTS
from baseline import RIGHT, WRONG, Key, Score
from gradient import FLAT, LONG_WRONG, long_failures
from harness import Run, failure_of, inputs, run_each
from kernels import Kernel
from parts import CALIBRATION, SCORING
from parts import RIGHT as RIGHT_KERNELS
from parts import WRONG as WRONG_KERNELS

from pytest_opverify import Gen, Op

# The number of inputs for each case. A failure is slower than a pass, since it is explained.
RIGHT_INPUTS, WRONG_INPUTS, SMALL_GRADIENT_INPUTS = 8, 3, 2

# JAX compiles each primitive for each shape. So only these operators get more shapes there than
# that of their example: in `op.explore`, and in `op.check_grad`.
JAX_RESIZED, JAX_LARGE_GRADIENTS = ("bmm", "flip"), ("bmm", "softmax_3d")
# This gradient takes as long to compile as all of JAX's others together.
JAX_NO_GRADIENT = ("cummax",)

# It is not in docs/defects.md, which lists what the catalog finds.
SOFTMAX_DEFECT = "the gradient of a long softmax loses the term from the sum"


@dataclass(frozen=True)
class Result:
    failures: list[str]
    """For each input, the check's message. It is empty for a pass."""
    defect: str = ""
    """A known defect that showed. The failure that it explains is not in `failures`."""


@dataclass(frozen=True)
class Batch:
    check: str
    label: str
    kernels: list[Kernel]
    work: Callable[[Kernel, Op, Gen], Result]


def check_right(kernel: Kernel, op: Op, gen: Gen) -> Result:
    return _check(kernel, op, gen, RIGHT_INPUTS)


def check_wrong(kernel: Kernel, op: Op, gen: Gen) -> Result:
    return _check(kernel, op, gen, WRONG_INPUTS)


def _check(kernel: Kernel, op: Op, gen: Gen, count: int) -> Result:
    return Result([failure_of(op.check, *inputs(kernel, gen, "large")) for _ in range(count)])


def check_right_gradient(kernel: Kernel, op: Op, gen: Gen) -> Result:
    backward = NUMPY_BACKWARDS[kernel.operator] if kernel.backend == "numpy" else None

    def failure(size: str) -> str:
        return failure_of(op.check_grad, *inputs(kernel, gen, size), backward=backward)

    small = [failure("small") for _ in range(SMALL_GRADIENT_INPUTS)]
    if kernel.backend == "jax" and kernel.operator not in JAX_LARGE_GRADIENTS:
        return Result(small)
    large = failure("large")
    is_known = (kernel.backend, kernel.operator, op.dtype.name) == ("jax", "softmax_3d", "float16")
    if is_known and "the gradient of" in large:
        return Result([*small, ""], SOFTMAX_DEFECT)
    return Result([*small, large])


def check_wrong_gradient(kernel: Kernel, op: Op, gen: Gen) -> Result:
    examples = (inputs(kernel, gen, "small") for _ in range(WRONG_INPUTS))
    return Result([failure_of(op.check_grad, *example) for example in examples])


def check_long_gradient(kernel: Kernel, op: Op, gen: Gen) -> Result:
    by_call = long_failures(kernel, op, gen, WRONG_INPUTS)
    return Result([failure for failures in by_call for failure in failures])


def explore_kernel(kernel: Kernel, op: Op, gen: Gen) -> Result:
    is_costly = kernel.backend == "jax" and kernel.operator not in JAX_RESIZED
    skip = ["sizes"] if is_costly else []
    if kernel.backend == "jax" and kernel.operator in JAX_NO_GRADIENT:
        skip.append("gradients")
    # Its reproducer is not asked, since leftover memory may show there and not here, or the
    # other way round. The kernel must still pass every family but those of the defect.
    found = explore.explore(kernel, op, gen, skip, confirm=lambda backend, name: True)
    if found.is_defect:
        return Result([""], ", ".join(explore.DEFECTS[kernel.backend, kernel.operator]))
    return Result([found.failure])


def has_gradient(kernel: Kernel) -> bool:
    if kernel.backend == "numpy":
        return kernel.operator in NUMPY_BACKWARDS
    is_too_slow = kernel.backend == "jax" and kernel.operator in JAX_NO_GRADIENT
    return kernel.operator not in FLAT and not is_too_slow


def batches() -> Iterator[Batch]:
    """All of the scoring set, and the cheaper parts of the calibration set."""
    scored = [kernel for kernel in RIGHT_KERNELS if kernel.operator in SCORING]
    cheap = [k for k in RIGHT_KERNELS if k.operator in SCORING or k.backend != "jax"]
    yield Batch("check", RIGHT, cheap, check_right)
    yield Batch("check", WRONG, WRONG_KERNELS, check_wrong)
    yield Batch("check_grad", RIGHT, list(filter(has_gradient, scored)), check_right_gradient)
    yield Batch("check_grad", WRONG, WRONG_GRADIENTS, check_wrong_gradient)
    yield Batch("check_grad", WRONG, LONG_WRONG, check_long_gradient)
    yield Batch("explore", RIGHT, scored, explore_kernel)
    explored = [kernel for kernel in WRONG_KERNELS if kernel.operator in SCORING]
    # These are nearly all elementwise. So they shrink quickly, and their faults lie in the values.
    on_vectors = {name for name, operator in CALIBRATION.items() if len(operator.large[0]) == 1}
    in_one_dtype = [
        dataclasses.replace(kernel, dtypes=kernel.dtypes[:1])
        for kernel in WRONG_KERNELS
        if kernel.operator in on_vectors
    ]
    yield Batch("explore", WRONG, [*explored, *in_one_dtype, *WRONG_AT_EDGES], explore_kernel)


def score_of(run: Run, label: str) -> Score:
    failures, count = list(filter(None, run.result.failures)), len(run.result.failures)
    if label == WRONG:
        return Score(len(failures), count)
    fault = ""
    if failures:
        fault = f"false alarm on {len(failures)} of {count} inputs\n{failures[0]}"
    elif run.outcome != "verified" and not run.result.defect:
        fault = f"the case is {run.outcome}, and not verified: {run.reason}"
    return Score(count - len(failures), count, fault, run.result.defect)


def run_batch(batch: Batch) -> dict[Key, Score]:
    def key(kernel: Kernel, dtype: str) -> Key:
        return Key(kernel.operator, batch.label, kernel.name, batch.check, dtype)

    def work(kernel: Kernel, op: Op, gen: Gen) -> Result:
        gc.collect(1)
        return batch.work(kernel, op, gen)

    skipped = Score(0, 0, "the case was skipped, or never began")
    scores = {key(kernel, dtype): skipped for kernel in batch.kernels for dtype in kernel.dtypes}
    for run in run_each(batch.kernels, work, allow_gaps=True):
        scores[key(run.kernel, run.dtype)] = score_of(run, batch.label)
    return scores


def measure(
    backend: str, checks: Collection[str], operators: Collection[str] | None
) -> dict[Key, Score]:
    """The scores of one backend's kernels. It is meant for a process of its own."""
    # `op.explore` stops growing an axis once the reference is slow, and a garbage collection
    # inside the reference would make it look so. So they are made between the cases.
    gc.disable()
    gc.freeze()
    scores: dict[Key, Score] = {}
    for batch in (batch for batch in batches() if batch.check in checks):
        own = [k for k in batch.kernels if k.backend == backend]
        chosen = [k for k in own if operators is None or k.operator in operators]
        scores |= run_batch(dataclasses.replace(batch, kernels=chosen))
    return scores
