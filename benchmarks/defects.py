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
ABSENT = "it depends on the processor or on the state of memory, and the result is right here"
# The time after which a call hangs. It is short only where the page says that the call never ends.
_HANG_SECONDS, _MOST_SECONDS = 5, 120
_RUNNER = """
import json, signal, sys
setup, calls = json.loads(sys.argv[1])
names = {}
exec(setup, names)
assert "pytest_opverify" not in sys.modules
for call, seconds in calls:
    signal.alarm(seconds)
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

    @property
    def is_arbitrary(self) -> bool:
        """It uses memory that is not its own, so it may give any value or end the process."""
        return self.depends_on_machine and self.gives in (GARBAGE, CRASHES)

    def is_shown_by(self, observed: Any) -> bool:
        if isinstance(observed, str):
            return observed == self.gives or (self.is_arbitrary and observed == CRASHES)
        if self.gives == GARBAGE or self.is_arbitrary:
            return _distance(observed, self.right) > 0
        return self._gives_a_number and _matches(observed, self.gives, rather_than=self.right)

    def is_absent_with(self, observed: Any) -> bool:
        """Whether it is marked †, and its reproducer gave the right value."""
        if not self.depends_on_machine or isinstance(observed, str):
            return False
        if not self._gives_a_number:
            return _distance(observed, self.right) == 0
        return _matches(observed, self.right, rather_than=self.gives)

    @property
    def _gives_a_number(self) -> bool:
        return not (self.is_fatal or self.gives == GARBAGE or self.gives.startswith("raises"))


def _matches(observed: float, text: str, rather_than: str) -> bool:
    """A number must be the page's to two digits, and nearer to that than to the other one."""
    off = _distance(observed, text)
    is_near = off == 0 or off <= abs(observed) / 20 < math.inf
    return is_near and off < _distance(observed, rather_than)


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


def _observe(defects: list[Defect]) -> list[Any]:
    """In one process, and after a crash or a hang in a new one."""
    calls = [(d.call, _HANG_SECONDS if d.gives == HANGS else _MOST_SECONDS) for d in defects]
    command = [sys.executable, "-W", "ignore", "-c", _RUNNER, json.dumps([defects[0].setup, calls])]
    run = subprocess.run(command, capture_output=True, text=True)
    values = [json.loads(text) for text in re.findall(r"^observed (.*)", run.stdout, re.MULTILINE)]
    if run.returncode > 0:
        raise RuntimeError(run.stderr)
    if len(values) == len(defects):
        return values
    values.append(HANGS if run.returncode == -signal.SIGALRM else CRASHES)
    return values + (_observe(defects[len(values) :]) if defects[len(values) :] else [])


@functools.cache
def observations(backend: str) -> dict[Defect, Any]:
    """What each reproducer gives here, in the order of the page."""
    own = [defect for defect in read_page() if defect.backend == backend]
    # Those that end the process come last, and the very last is one that may only damage it.
    in_turn = sorted(own, key=lambda d: (d.is_fatal, d.is_fatal and d.is_arbitrary))
    found = dict(zip(in_turn, _observe(in_turn), strict=True))
    return {defect: found[defect] for defect in own}


def is_present(backend: str, name: str) -> bool:
    return any(d.name == name and d.is_shown_by(seen) for d, seen in observations(backend).items())


def main() -> int:
    backends = list(dict.fromkeys(defect.backend for defect in read_page()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=backends, default=backends)
    status = 0
    for backend in parser.parse_args().backends:
        for defect, observed in observations(backend).items():
            if defect.is_shown_by(observed):
                state = "confirmed"
            elif defect.is_absent_with(observed):
                state = f"not shown ({ABSENT})"
            else:
                state, status = f"NOT SHOWN (the page says {defect.gives})", 1
            print(f"{backend} {defect.name}: {observed}, where {defect.right} is right: {state}")
    return status


if __name__ == "__main__":
    sys.exit(main())
