"""Works out how a worker died, from what it left behind."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from pytest_opverify.backends.tap import file_prefix
from pytest_opverify.plugin.relay import Worker
from pytest_opverify.plugin.watchdog import STACKS, STREAMS

_OUR_FRAME = re.compile(r'File "(<|.*[/\\](_pytest|pluggy|execnet|xdist|pytest_opverify)[/\\])')
_MOST_FRAMES = 12
_MOST_OUTPUT = 20_000
# Both ends of the interval are heard with some delay.
_NEARLY = 0.95
_LONGEST_WAIT = 2.0


@dataclass(frozen=True)
class Death:
    timed_out: bool
    cause: str
    frames: list[str]
    output: dict[str, str]
    """By stream."""


def examine(worker: Worker, stem: str | None, timeout: float) -> Death:
    """`stem` is None for a worker on another machine, whose files are out of reach."""
    pid, status, stacks, output = worker.latest.get("pid"), None, "", {}
    if stem is None:
        seconds = (worker.ended or time.monotonic()) - worker.heard
        timed_out = "timer" in worker.latest and seconds >= _NEARLY * timeout
    else:
        status, stacks = _exit_status(pid), _take(Path(f"{stem}-{STACKS}"))
        output = {stream: _take(Path(f"{stem}-{stream}")) for stream in STREAMS}
        # What a backend was holding back, to look for a fallback in it.
        held = Path(tempfile.gettempdir()).glob(f"{file_prefix(pid)}*")
        output["native output"] = "".join(map(_take, sorted(held)))
        timed_out = re.search(r"^Timeout \(", stacks, re.MULTILINE) is not None
    cause = f"timed out after {timeout:g} s" if timed_out else f"crashed{_cause(status, stacks)}"
    return Death(timed_out, cause, _frames(stacks), {k: v for k, v in output.items() if v.strip()})


def _take(path: Path) -> str:
    """The end of the file, which is then removed."""
    text = ""
    with contextlib.suppress(OSError):
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _MOST_OUTPUT))
            text = file.read().decode(errors="replace")
        path.unlink()
    return text


def _exit_status(pid: int | None) -> int | None:
    """A process closes its pipes a moment before it can be waited for."""
    deadline = time.monotonic() + _LONGEST_WAIT
    with contextlib.suppress(OSError, AttributeError):
        while pid and time.monotonic() < deadline:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
            time.sleep(0.005)
    return None


def _cause(status: int | None, stacks: str) -> str:
    if status is not None and status >= 0:
        return f": the process exited with status {status}"
    if status is not None:
        hint = ", as when memory runs out" * (-status == signal.SIGKILL)
        return f": {signal.strsignal(-status)} (signal {-status}){hint}"
    fatal = re.search(
        r"^(?:Fatal Python error|Windows fatal exception): (.*)", stacks, re.MULTILINE
    )
    return f": {fatal[1]}" if fatal else ": its worker ended"


def _frames(stacks: str) -> list[str]:
    """Those of the test's thread that belong to the test and its framework, innermost first."""
    threads = [block for block in stacks.split("\n\n") if "_pytest" in block]
    lines = re.findall(r"^  File .*", threads[-1], re.MULTILINE) if threads else []
    return [line for line in lines if not _OUR_FRAME.search(line)][:_MOST_FRAMES]
