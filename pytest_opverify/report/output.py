"""Writes a report's files, and never over a file that is no report.

An earlier report must not pass for this run's, so `Previous` puts it aside as `NAME.previous` until
this run has cases to show. A run may crash or be killed, so `Keeper` writes from a process of its
own.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.files import (
    MEGABYTE,
    copy_access,
    read_file,
    replace_file,
    require_writable,
)
from pytest_opverify.report import document, junit, page, tables
from pytest_opverify.report.changes import Comparison
from pytest_opverify.report.record import Progress, Report, Run, State

_FORMAT = document.STAMP.fields["format"]
# How a report begins as we write it, alone and in a page. A page's style comes before it.
_JSON_OPENING = f'{{\n"format": "{_FORMAT}"'
_DATA_TAG = '<script id="data" type="application/json">'
_PAGE_OPENING = f'{_DATA_TAG}{{"format":"{_FORMAT}"'
_OPENINGS = (_JSON_OPENING, tables.MARKDOWN_OPENING, tables.CSV_OPENING.rstrip(), junit.OPENING)
_HEAD = 2**16
_WRITERS: dict[str, Callable[[Report, Comparison | None], str]] = {
    ".json": lambda report, _: document.dumps(document.to_document(report)),
    ".html": page.render,
    ".htm": page.render,
    ".md": tables.to_markdown,
    ".csv": tables.to_csv,
    ".xml": junit.to_junit,
}


def check_target(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise UsageError(
            f"cannot tell the format of {path}. End the name in .json, .html, .md, .csv or .xml."
        )
    require_writable(path)
    _refuse_other_file(path)


def is_report(path: Path) -> bool:
    """Also one that is cut off, or that an editor or `jq` has saved."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            head = file.read(_HEAD)
        if head.startswith(_OPENINGS) or _PAGE_OPENING in head:
            return True
        return bool(json.loads(read_file(path, document.LARGEST))["format"] == _FORMAT)
    except (OSError, ValueError, LookupError, TypeError, RecursionError, MemoryError):
        return False


def _refuse_other_file(path: Path) -> None:
    if path.is_file() and path.stat().st_size and not is_report(path):
        raise UsageError(
            f"{path} exists and is no report of ours, so it is not overwritten. Choose another "
            "name, or delete it."
        )


def write_report(
    report: Report, paths: Sequence[Path], comparison: Comparison | None = None
) -> list[str]:
    """What went wrong. One file's fault does not cost the others."""
    problems = []
    for path in paths:
        try:
            text = _WRITERS[path.suffix.lower()](report, comparison)
            path.parent.mkdir(parents=True, exist_ok=True)
            _refuse_other_file(path)
            replace_file(path, text.encode())
        except OSError as error:
            problems.append(f"cannot write {path}: {error.strerror}.")
        except MemoryError:
            problems.append(f"cannot write {path}: there is not enough memory.")
        except UsageError as error:
            problems.append(str(error))
    return problems


def _has_no_cases(path: Path) -> bool:
    with contextlib.suppress(ValueError, LookupError):
        text = read_file(path, MEGABYTE).decode()
        if text.startswith(_OPENINGS[1:]):
            return not re.search(r"^\| |<properties>|\r\n.", text, re.MULTILINE)
        content, _ = json.JSONDecoder().raw_decode(text.rpartition(_DATA_TAG)[2])
        return not content["cases"]
    return False


class Previous:
    def __init__(self, paths: Sequence[Path], run: Run) -> None:
        """A report of `run` without any case takes the place of each. It raises nothing."""
        self._moved: dict[Path, Path] = {}
        for path in paths:
            with contextlib.suppress(OSError, UsageError):  # The run will refuse it in time.
                if is_report(path):
                    check_target(path)
                    self._set_aside(path, run)

    def _set_aside(self, path: Path, run: Run) -> None:
        target, aside = Path(os.path.realpath(path)), _aside(path)
        # A run that has died before its first case must not push out the report before it.
        if not _has_no_cases(target) and (is_report(aside) or not aside.exists()):
            os.replace(target, aside)
            self._moved[path] = aside
        write_report(Report([run], [], {}), [path])
        if path in self._moved:
            copy_access(aside, target)

    def restore(self) -> list[Path]:
        """Returns the paths that hold the earlier report again."""
        restored = []
        for path, aside in self._moved.items():
            with contextlib.suppress(OSError):
                os.replace(aside, os.path.realpath(path))
                restored.append(path)
        return restored

    def discard(self, paths: Sequence[Path]) -> None:
        for aside in filter(is_report, map(_aside, paths)):
            with contextlib.suppress(OSError):
                aside.unlink()


def _aside(path: Path) -> Path:
    return Path(f"{os.path.realpath(path)}.previous")


_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from pytest_opverify.report.output import serve; serve()"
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
