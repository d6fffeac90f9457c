"""What a test file counts on when Paddle's CI, or `python FILE`, starts it.

Both start it in its own folder, so it imports its neighbours by bare names, and puts relative
folders on `sys.path`. Both may start it in static mode.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import re
import sys
from pathlib import Path

_STATIC_LIST = "tools/static_mode_white_list.py"
_XPU_LIST = "paddle/phi/backends/xpu/xpu3_op_list.cc"


def folders_of(file: Path) -> list[str]:
    """Where its imports would look, beyond today's `sys.path`."""
    relative = [file.parent / entry for entry in sys.path if not Path(entry).is_absolute()]
    # Paddle's own `op_test` adds its folder and the one above.
    homes = [up / "legacy_test" for up in file.parents if (up / "legacy_test/op_test.py").exists()]
    found = [file.parent, *relative, *homes[:1], *(home.parent for home in homes[:1])]
    return [str(folder.resolve()) for folder in found]


def is_listed_as_static(file: Path) -> bool:
    """Then it is in static mode before it is imported."""
    lists = (up / _STATIC_LIST for up in file.parents)
    return any(file.stem in names for p in lists if p.is_file() for names in lists_in(p).values())


def is_static_as_script(file: Path) -> bool:
    """Whether it calls `enable_static()` under `if __name__ == "__main__"`, before its tests."""
    for block in _parsed(file).body:
        if isinstance(block, ast.If) and "'__main__'" in ast.unparse(block.test):
            calls = [ast.unparse(n.func) for n in ast.walk(block) if isinstance(n, ast.Call)]
            switches = [name for name in calls if name.endswith("able_static")]
            return bool(switches) and switches[0].endswith("enable_static")
    return False


def xpu_dtypes(file: Path, operator: str) -> set[str] | None:
    """Those that the source tree lists for the newest XPU. None outside such a tree."""
    found = [up / _XPU_LIST for up in file.parents if (up / _XPU_LIST).is_file()]
    return _xpu_table(found[0]).get(operator, set()) if found else None


@functools.cache
def _xpu_table(path: Path) -> dict[str, set[str]]:
    rows = re.findall(r'\{\s*"(\w+)",\s*XPUKernelSet\(([^)]*)\)', path.read_text("utf-8"))
    return {name: set(re.findall(r"\w+", dtypes.lower())) for name, dtypes in rows[::-1]}


@functools.cache
def lists_in(path: Path) -> dict[str, set[object]]:
    """The constants in each list that a file assigns, read without running the file."""
    return {
        ast.unparse(line.targets[0]): {e.value for e in value.elts if isinstance(e, ast.Constant)}
        for line in _parsed(path).body
        if isinstance(line, ast.Assign) and isinstance(value := line.value, (ast.List, ast.Set))
    }


def _parsed(path: Path) -> ast.Module:
    with contextlib.suppress(SyntaxError, ValueError):  # Its import will say so.
        return ast.parse(path.read_bytes())
    return ast.Module([], [])
