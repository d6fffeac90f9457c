"""Writes a run's reports from a process of its own, which outlives a crash or a kill of the run."""

from __future__ import annotations

import contextlib
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_opverify.report.model import Progress, Report, Run, State
from pytest_opverify.report.output import write_report

_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from pytest_opverify.report.keeper import serve; serve()"
)
# The files are brought up to date as the run goes, for when this process is killed along with it.
_SHORTEST_PAUSE = 1.0
_PAUSE_PER_SECOND_OF_WRITING = 20


class Keeper:
    """The run's end of the pipe. Should the process fail, the run writes the reports itself."""

    def __init__(self, run: Run, paths: Sequence[Path]) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._is_ready = False
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # A signal for the run's process group is not for it.
            )
        self._send(list(map(str, sys.path)))
        self._send((run, list(paths)))

    def tell(self, news: Progress) -> None:
        if not self._is_ready and self._process is not None and self._process.stdout is not None:
            # So that it can write at once, whatever the first case does.
            self._process.stdout.read(1)
            self._is_ready = True
        self._send(news)

    def dismiss(self) -> None:
        self.finish(None)

    def finish(self, run: Run | None) -> bool:
        """Whether it has written the final reports. Without a run it writes none."""
        self._send(run)
        process, self._process = self._process, None
        if process is None:
            return False
        with contextlib.suppress(OSError), process:
            process.communicate()
        return process.returncode == 0

    def _send(self, message: object) -> None:
        if self._process is not None and self._process.stdin is not None:
            with contextlib.suppress(OSError):
                self._process.stdin.write(pickle.dumps(message))
                self._process.stdin.flush()


def serve() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    start = time.monotonic()
    run, paths = pickle.load(sys.stdin.buffer)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(inbox,)).start()
    with contextlib.suppress(OSError), open(1, "wb", buffering=0) as ready:
        ready.write(b"\n")
    progress = Progress()

    def write(run: Run) -> list[str]:
        return write_report(Report([run], progress.results, progress.registries), paths)

    def so_far(state: State) -> Run:
        seconds, errors = round(time.monotonic() - start, 2), tuple(sorted(progress.errors))
        return Run(**vars(run) | {"state": state, "seconds": seconds, "errors": errors})

    due, has_news = 0.0, False
    while True:
        try:
            message = inbox.get(timeout=max(0, due - time.monotonic()) if has_news else None)
        except queue.Empty:
            before = time.monotonic()
            write(so_far("running"))
            after = time.monotonic()
            due = after + max(_SHORTEST_PAUSE, _PAUSE_PER_SECOND_OF_WRITING * (after - before))
            has_news = False
            continue
        if not isinstance(message, Progress):
            break
        progress.take_in(message)
        has_news = bool(progress.by_test)
    if message is not None and write(message if isinstance(message, Run) else so_far("killed")):
        sys.exit(1)


def _listen(inbox: queue.SimpleQueue[Any]) -> None:
    """In a thread, so that the run never waits for a write."""
    while True:
        try:
            message = pickle.load(sys.stdin.buffer)
        except Exception as end:
            message = end
        inbox.put(message)
        if not isinstance(message, Progress):
            return
