"""Runs the whole catalog on the CPU with the shipped expectations, and times each backend."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

BACKENDS = ("numpy", "onnxruntime", "paddle", "torch", "jax")


def reach(kernels: dict[str, dict[str, str]]) -> str:
    """A kernel is reached if it is verified or found wrong in some dtype."""
    forward = [set(own.values()) for name, own in kernels.items() if not name.endswith("_grad")]
    reached = sum(standings != {"never"} for standings in forward)
    verified = sum("verified" in standings for standings in forward)
    return (
        f"{reached} of {len(forward)} forward kernels reached ({reached / len(forward):.1%}), "
        f"{verified} verified in some dtype ({verified / len(forward):.1%})"
    )


def run(backend: str, seed: int) -> bool:
    """Whether it is green."""
    find = [sys.executable, "-m", "pytest_opverify", "catalog", "--expectations", backend]
    known = subprocess.run(find, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    command = [
        *(sys.executable, "-m", "pytest", "--pyargs", "pytest_opverify.catalog", "-n2"),
        *(f"--op-backend={backend}", "--op-place=cpu", f"--op-seed={seed}"),
        *(f"--op-expect={known}", "--op-report=run.json"),
    ]
    # Two workers fill two cores, and further threads would double the time.
    env = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        code = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.DEVNULL).returncode
        seconds = time.perf_counter() - start
        report = json.loads((Path(folder) / "run.json").read_text("utf-8"))
    cases = report["cases"]
    operators = {case["operator"] for case in cases if case["outcome"] != "empty"}
    outcomes = Counter(case["outcome"] for case in cases if case["outcome"] != "empty")
    print(f"{backend}, seed {seed}: {seconds:.0f} s, {len(operators)} operators, {dict(outcomes)}")
    if backend == "paddle":
        print(reach(report["coverage"][0]["kernels"]))
    for case in (case for case in cases if "message" in case and case["outcome"] != "xfailed"):
        print(case["message"], case.get("rerun", ""), sep="\n")
    sys.stdout.flush()
    return code == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    results = [run(backend, seed) for seed in options.seeds for backend in options.backends]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
