"""Reads the trail of a process that has died.

As a script it waits for the end of a run without xdist, and names the case. It must start in a few
milliseconds, so it imports nothing of ours.
"""

from __future__ import annotations

import marshal
import os
import sys
import time

STATE = "-trail"


def last_state(stem: str) -> dict[str, object]:
    try:
        with open(stem + STATE, "rb") as file:
            return dict(marshal.load(file))
    except (OSError, EOFError, TypeError, ValueError):
        return {}


def _testify(stem: str, failures: str) -> None:
    import shutil

    sys.stdin.buffer.read()
    state = last_state(stem)
    if "id" in state:
        deadline, limit = state.get("deadline"), state.get("limit")
        is_late = isinstance(deadline, float) and time.time() >= deadline
        cause = f"timed out after {limit:g} s" if is_late else "crashed, or was killed"
        lines = [f"ERROR: {state['title']}: {cause}", f"test: {state['id']}", state.get("call", "")]
        if isinstance(saved := state.get("saved"), tuple):
            lines.append(f"saved as {shutil.move(saved[0], os.path.join(failures, saved[1]))}")
        lines.append("The run ends here. With pytest-xdist and -n1, that costs only the one case.")
        text = "".join(
            c if c.isprintable() or c == "\n" else repr(c)[1:-1]
            for c in "\n".join(map(str, filter(None, lines)))
        )
        print(f"\n{text}", file=sys.stderr, flush=True)
    shutil.rmtree(os.path.dirname(stem), ignore_errors=True)


if __name__ == "__main__":
    _testify(*sys.argv[1:])
