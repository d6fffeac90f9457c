"""Records real models, times that beside the plain step, and replays the recordings on the CPU."""

from __future__ import annotations

import argparse
import gc
import json
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from models import MODELS, Step
from timing import best

from pytest_opverify import record

VERDICTS = ("verified", "failed", "crashed", "timed out")


def cost(step: Step, path: Path, rounds: int) -> tuple[float, float, float]:
    """The seconds of a plain step, of a recording of one step, and of a later step in one."""

    def one_recorded() -> None:
        with record(path):
            step()

    times = []
    for _ in range(rounds):  # In turns, so that a slow spell of the machine falls on all alike.
        plain, first = best(step, 2), best(one_recorded, 2)
        with record(path):
            step()
            times.append((plain, first, best(step, 2)))
    return tuple(map(min, zip(*times, strict=True)))


def growth(step: Step, path: Path, steps: int) -> tuple[int, int]:
    """In bytes: of Python's memory and of the file, over so many steps after the first 16."""
    sizes = []
    tracemalloc.start()
    with record(path):
        for count in (16, steps):
            for _ in range(count):
                step()
            gc.collect()
            sys._clear_type_cache()  # It keeps up to 4,096 names of attributes.
            sizes.append((tracemalloc.get_traced_memory()[0], path.stat().st_size))
    tracemalloc.stop()
    return sizes[1][0] - sizes[0][0], sizes[1][1] - sizes[0][1]


def replayed(path: Path) -> tuple[Counter[str], float]:
    command = [sys.executable, "-m", "pytest", f"--op-replay={path}", "--op-place=cpu"]
    start = time.perf_counter()
    subprocess.run([*command, "--op-report=run.json"], cwd=path.parent, stdout=subprocess.DEVNULL)
    cases = json.loads((path.parent / "run.json").read_text("utf-8"))["cases"]
    return Counter(case["outcome"] for case in cases), time.perf_counter() - start


def row(name: str, path: Path, options: argparse.Namespace) -> bool:
    """Whether the results stayed the same, and the replay raised no alarm."""
    expected, step = MODELS[name]()().numpy(), MODELS[name]()
    with record(path):
        is_same = np.array_equal(step().numpy(), expected)
    outcomes, seconds = replayed(path)
    judged = sum(outcomes[outcome] for outcome in VERDICTS)
    plain, first, later = cost(step, path, options.rounds)
    memory, size = growth(step, path, options.steps)
    print(
        f"| {name} | {plain * 1000:.0f} ms | {first / plain:.2f} | {later / plain:.2f} "
        f"| {memory / 1024:+.0f} KB, {size:+} B | {judged} of {outcomes.total()} "
        f"| {judged - outcomes['verified']} | {seconds:.0f} s |",
        flush=True,
    )
    return is_same and judged == outcomes["verified"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=30, help="over which growth is measured")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Model | Step | First recorded | Later | Growth | Verdicts | False alarms | Replay |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        right = [row(name, Path(folder, f"{name}.jsonl"), options) for name in options.models]
    return 0 if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())
