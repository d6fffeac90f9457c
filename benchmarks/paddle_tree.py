"""CPU time for up to 40 files of a Paddle checkout, under its own harness and under ours.

    python benchmarks/paddle_tree.py PADDLE_CHECKOUT

The files are evenly spaced among those of `test/legacy_test` that check a gradient. One that fails
under Paddle's harness gives its turn to a neighbour. That harness needs a process for each file, as
its CI gives it. Ours is timed in that way too, and in one run of pytest, which is how it is used.
"""

from __future__ import annotations

import os
import resource
import subprocess
import sys
from pathlib import Path

FILES = 40
OURS = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "--op-legacy")


def timed(folder: Path, *arguments: object, path: str = "") -> tuple[float, bool]:
    """The CPU seconds of a Python process, and whether it passed."""

    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before, command = used(), [sys.executable, *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": path}
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, timeout=900, check=False
        )
    except subprocess.TimeoutExpired:
        return 0, False
    return used() - before, done.returncode == 0


def main(root: Path) -> None:
    folder = root / "test/legacy_test"
    every = [f for f in sorted(folder.glob("test_*.py")) if b"self.check_grad(" in f.read_bytes()]
    chosen: list[Path] = []
    theirs = apart = 0.0
    for turn in range(FILES):
        for file in every[turn * len(every) // FILES : (turn + 1) * len(every) // FILES]:
            runner = root / "tools/test_runner.py"
            seconds, passed = timed(folder, runner, file.stem, path=str(root / "test"))
            if passed:
                ours, passed = timed(root, *OURS, file)
                print(
                    f"{file.name}: {seconds:.1f} s, ours {ours:.1f} s", "" if passed else "FAILED"
                )
                chosen.append(file)
                theirs, apart = theirs + seconds, apart + ours
                break
    together, _ = timed(root, *OURS, *chosen)
    print(f"{len(chosen)} files under Paddle's harness: {theirs:.0f} s")
    print(f"ours, a process for each file: {apart:.0f} s ({theirs / apart:.2f}x as fast)")
    print(f"ours, in one run: {together:.0f} s ({theirs / together:.2f}x as fast)")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
