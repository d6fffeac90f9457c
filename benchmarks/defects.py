"""Runs the reproducers of `docs/defects.md`, in processes that never import the plugin."""

from __future__ import annotations

import argparse
import functools
import json
import math
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parent.parent / "docs" / "defects.md"
_ROW = re.compile(r"^\| `([\w-]+)`( †)? \| .* \| `(.*)` \| (.*) \| (.*) \|$", re.MULTILINE)
CRASHES, HANGS, GARBAGE = "crashes", "hangs", "garbage"
_HANG_SECONDS = 5
_RUNNER = """
import json, signal, sys
setup, seconds, *calls = sys.argv[1:]
names = {}
exec(setup, names)
assert "pytest_opverify" not in sys.modules
for call in calls:
    signal.alarm(int(seconds))
    try:
        value = eval(call, names)
        value = value.item() if hasattr(value, "item") else value
    except Exception as error:
        value = f"raises {type(error).__name__}"
    print("\\nobserved", json.dumps(value), flush=True)
"""


@dataclass(frozen=True)
class Defect:
    backend: str
    name: str
    depends_on_machine: bool
    setup: str
    call: str
    gives: str
    right: str

    @property
    def is_fatal(self) -> bool:
        return self.gives in (CRASHES, HANGS)

    def is_shown_by(self, observed: Any) -> bool:
        """A number must be the page's to two digits, and nearer to that than to the right one."""
        if isinstance(observed, str):
            return observed == self.gives
        if self.gives == GARBAGE:
            return _distance(observed, self.right) > 0
        if self.is_fatal or self.gives.startswith("raises"):
            return False
        off = _distance(observed, self.gives)
        is_near = off == 0 or off <= abs(observed) / 20 < math.inf
        return is_near and off < _distance(observed, self.right)


def value_of(text: str) -> Any:
    return json.loads(text.lower().replace("nan", "NaN").replace("inf", "Infinity"))


def _distance(observed: float, text: str) -> float:
    value = value_of(text)
    if observed == value or (math.isnan(observed) and math.isnan(value)):
        return 0
    return abs(observed - value) if math.isfinite(observed - value) else math.inf


def read_page() -> list[Defect]:
    """A section's first import names its backend."""
    defects = []
    for section in PAGE.read_text("utf-8").split("\n## ")[1:]:
        if found := re.search(r"```py\n(import (\w+).*?)```", section, re.DOTALL):
            setup, backend = found.groups()
            defects += [
                Defect(backend, name, bool(dagger), setup, *rest)
                for name, dagger, *rest in _ROW.findall(section)
            ]
    return defects


def _observe(defects: list[Defect], seconds: int) -> list[Any]:
    calls = [defect.call for defect in defects]
    command = [sys.executable, "-W", "ignore", "-c", _RUNNER, defects[0].setup, str(seconds)]
    run = subprocess.run([*command, *calls], capture_output=True, text=True)
    values = [json.loads(text) for text in re.findall(r"^observed (.*)", run.stdout, re.MULTILINE)]
    if run.returncode > 0:
        raise RuntimeError(run.stderr)
    if len(values) == len(defects):
        return values
    values.append(HANGS if run.returncode == -signal.SIGALRM else CRASHES)
    return values + (_observe(defects[len(values) :], seconds) if defects[len(values) :] else [])


@functools.cache
def observations(backend: str) -> dict[Defect, Any]:
    """What each reproducer gives here. One that may damage its process has one of its own."""
    own = [defect for defect in read_page() if defect.backend == backend]
    safe = [defect for defect in own if not defect.is_fatal]
    found = dict(zip(safe, _observe(safe, 120), strict=True))
    return {d: _observe([d], _HANG_SECONDS)[0] if d.is_fatal else found[d] for d in own}


def is_present(backend: str, name: str) -> bool:
    return any(d.name == name and d.is_shown_by(seen) for d, seen in observations(backend).items())


def main() -> int:
    backends = list(dict.fromkeys(defect.backend for defect in read_page()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=backends, default=backends)
    absent = []
    for backend in parser.parse_args().backends:
        for defect, observed in observations(backend).items():
            is_shown = defect.is_shown_by(observed)
            absent += [defect] * (not is_shown and not defect.depends_on_machine)
            state = "confirmed" if is_shown else f"NOT SHOWN (the page says {defect.gives})"
            print(f"{backend} {defect.name}: {observed}, where {defect.right} is right: {state}")
    return 1 if absent else 0


if __name__ == "__main__":
    sys.exit(main())
