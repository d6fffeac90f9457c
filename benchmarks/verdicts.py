"""Fails if a verdict of `op.check`, `op.check_grad` or `op.explore` is worse than its baseline.

Right and wrong kernels go through each check on fixed seeds. `verdicts.txt` records, for each
kernel, check and dtype, on how many inputs the verdict was correct, and no count may fall.

Some wrong kernels are off by about as much as the tolerance, so their last bit can decide the
verdict, and that bit depends on the instructions that a library picks for the processor. Slack in
the counts would also hide the small losses that the gate is for. So the counts are exact, and the
libraries are told to use the same instructions on every x86-64 processor.
"""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
import os
import platform
import sys
import textwrap
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from baseline import CHECKS, RIGHT, Key, Score, Scores, compare, parse, render

BASELINE = Path(__file__).with_name("verdicts.txt")
# The slowest come first, so that the processes end at about the same time.
BACKENDS = ("numpy", "jax", "torch", "paddle")

# The order of a sum may depend on the number of threads that share it.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
AVX2 = {
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    # MKL's only setting that gives the same results on Intel's processors and on AMD's.
    "MKL_CBWR": "COMPATIBLE",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def measure(checks: Collection[str], operators: Collection[str] | None, jobs: int) -> Scores:
    """In new processes, since the libraries read their settings as they load."""
    if missing := [name for name in (*BACKENDS, "scipy") if not importlib.util.find_spec(name)]:
        sys.exit(f'The gate needs {", ".join(missing)}. Run: pip install -e ".[benchmarks]"')
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    for name, value in (ONE_THREAD | (AVX2 if is_x86 else {})).items():
        if os.environ.setdefault(name, value) != value:
            print(f"{name} is {os.environ[name]!r}. The baseline is for {value!r}.")
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        parts = [pool.submit(_measure_backend, name, checks, operators) for name in BACKENDS]
        return {key: score for part in parts for key, score in part.result().items()}


def _measure_backend(
    backend: str, checks: Collection[str], operators: Collection[str] | None
) -> dict[Key, Score]:
    import scores  # It loads the frameworks, which the first process has no use for.

    return scores.measure(backend, checks, operators)


def print_totals(found: Scores) -> None:
    for check in (check for check in CHECKS if any(key.check == check for key in found)):
        own = {key: score for key, score in found.items() if key.check == check}
        right = [score for key, score in own.items() if key.label == RIGHT]
        wrong = [score for key, score in own.items() if key.label != RIGHT]
        print(f"op.{check}: false alarms {_errors(right)}, misses {_errors(wrong)}")


def _errors(scores: list[Score]) -> str:
    total = sum(score.inputs for score in scores)
    return f"{total - sum(score.correct for score in scores)} of {total}"


def print_section(title: str, lines: list[str]) -> None:
    if lines:
        print(f"\n{title}:", textwrap.indent("\n".join(lines), "  "), sep="\n")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--update", action="store_true", help="record this run as the baseline")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--operators", nargs="+", help="use only these")
    parser.add_argument("--jobs", type=int, default=2, help="the number of processes")
    options = parser.parse_args(arguments)

    def is_chosen(key: Key) -> bool:
        return key.check in options.checks and key.operator in (options.operators or [key.operator])

    recorded = parse(BASELINE.read_text("utf-8"))
    chosen = {key: score for key, score in recorded.items() if is_chosen(key)}
    found = measure(options.checks, options.operators, options.jobs)
    if unknown := set(options.operators or ()) - {key.operator for key in (*chosen, *found)}:
        parser.error(f"these checks have no case of {', '.join(sorted(unknown))}")
    changes = compare(chosen, found)

    print_totals(found)
    defects = [f"{key}: {score.defect}" for key, score in sorted(found.items()) if score.defect]
    print_section("Known defects of the frameworks, which are not false alarms", defects)
    print_section("Better than the baseline", changes.better)
    print_section("WORSE than the baseline", changes.worse)
    print_section("NOT COMPARABLE with the baseline", changes.unlike)
    print_section("FALSE ALARMS and cases without a verdict", changes.faults)
    print()
    if changes.faults:
        print("Failed. A false alarm or a case without a verdict cannot be recorded with --update.")
        return 1
    if options.update:
        others = {key: score for key, score in recorded.items() if key not in chosen}
        BASELINE.write_text(render({**others, **found}), "utf-8")
        print(f"Recorded in {BASELINE.name}.")
        return 0
    record = "python benchmarks/verdicts.py --update"
    if changes.fails:
        print(f"Failed. If these changes are meant, record them: {record}")
        return 1
    print(f"Passed. To keep the gains, record them: {record}" if changes.better else "Passed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
