"""Times the HTML report of a large run in Chromium, beside pytest-html's of the same run."""

from __future__ import annotations

import argparse
import math
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Error, Page, sync_playwright

DTYPES = ["int8", "int32", "float16", "float32", "float64"]
CASES_PER_OPERATOR = 10 * len(DTYPES)
SUITE = f"""
import numpy as np
import pytest
from pytest_opverify import op_case

def make(number):
    def kernel(x):
        return -x + (number % 10 == 0 and x.size == 7)

    kernel.__name__ = f"op{{number}}"

    @op_case(kernel, ref=np.negative, places="cpu", dtypes={DTYPES})
    @pytest.mark.parametrize("size", range(1, 11))
    def test(op, gen, size):
        op.check(gen(size))

    return test

globals().update((f"test_op{{number}}", make(number)) for number in range(OPERATORS))
"""
# Each page's switch for showing the failures and not the passes.
FILTERS = {"ours.html": "#totals .failed", "peer.html": "[data-test-result=passed]"}
PATIENCE = 120
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def seconds(page: Page, action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    page.evaluate(PAINTED)
    return time.perf_counter() - start


def measure(page: Page, path: Path) -> tuple[float, float, float]:
    def toggle() -> None:
        page.evaluate("(switch_) => document.querySelector(switch_).click()", FILTERS[path.name])

    size = path.stat().st_size / 2**20
    try:
        opening = seconds(page, lambda: page.goto(path.as_uri(), timeout=1000 * PATIENCE))
    except Error:
        print(f"{path.name} did not open in {PATIENCE} s")
        return size, math.inf, math.inf
    return size, opening, seconds(page, toggle) + seconds(page, toggle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=50_000)
    operators = parser.parse_args().cases // CASES_PER_OPERATOR
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        Path(folder, "test_it.py").write_text(SUITE.replace("OPERATORS", str(operators)))
        flags = ["--op-report=ours.html", "--html=peer.html", "--self-contained-html"]
        command = [sys.executable, "-m", "pytest", "-q", *flags]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if not run.stdout:
            sys.exit(f"{run.stderr.strip()}\nIs pytest-html installed?")
        print(run.stdout.splitlines()[-1])
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        ours, peer = (measure(browser.new_page(), Path(folder, name)) for name in FILTERS)
    rows = ("size, MB", "opening, s", "a filter on and off, s")
    for row, own, other in zip(rows, ours, peer, strict=True):
        beside = f", pytest-html {other:.2f}: {other / own:.1f}x" if math.isfinite(other) else ""
        print(f"{row}: {own:.2f}{beside}")


if __name__ == "__main__":
    main()
