"""Notes the running case and call in files, which outlive a crash.

Under xdist the controller reads them. Without it, `witness.py` does, in a process of its own.
"""

from __future__ import annotations

import contextlib
import marshal
import mmap
import os
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify.core.names import BACKWARD, EDGE_CASES, FORWARD
from pytest_opverify.plugin.collection import TRAIL, case_of
from pytest_opverify.plugin.handover import packed
from pytest_opverify.plugin.options import RUN_OPTIONS, has_harness
from pytest_opverify.plugin.rerun import rerun_command
from pytest_opverify.plugin.results import result_of
from pytest_opverify.plugin.workers import witness
from pytest_opverify.plugin.workers.channel import briefing

if TYPE_CHECKING:
    from pytest_opverify.checks.failure import Exhibit
    from pytest_opverify.core.case import Case
    from pytest_opverify.core.run import CaseRun

__tracebackhide__ = True

_LONGEST_TEXT = 2000
_SIZE = 32 * _LONGEST_TEXT


class Trail:
    def __init__(self, stem: str) -> None:
        self._stem, self._depth = stem, 0
        self._state: dict[str, Any] = {}
        with open(stem + witness.STATE, "w+b") as file:
            file.truncate(_SIZE)
            # Writing to it takes no call of the system, so it costs a check next to nothing.
            self._memory = mmap.mmap(file.fileno(), _SIZE)

    def update(self, **facts: Any) -> None:
        self._write(self._state | facts)

    def _write(self, state: dict[str, Any]) -> None:
        self._state, data = state, marshal.dumps(state)
        self._memory[: len(data)] = data

    def begin(self, item: pytest.Item, case: Case) -> None:
        self._item = item
        self.update(id=item.nodeid[:_LONGEST_TEXT], title=case.title[:_LONGEST_TEXT])

    def clear(self) -> None:
        self._write({})

    @contextlib.contextmanager
    def noting(self, run: CaseRun, call: Exhibit) -> Iterator[None]:
        from pytest_opverify.checks.calls import describe_call

        assert call.arguments is not None
        before, family = self._state, call.family or ""
        text = describe_call(run, call.arguments)
        text = f"in a sample of the family {family}\n{text}" if family else text
        aspect = BACKWARD if call.wanted else EDGE_CASES if family else FORWARD
        self._depth += 1
        saved = self._save(run, call, text) if run.keeps_calls else None
        self.update(call=text[:_LONGEST_TEXT], family=family, aspect=aspect, saved=saved)
        try:
            yield
        finally:
            self._depth -= 1
            self._write(before)

    def _save(self, run: CaseRun, call: Exhibit, text: str) -> tuple[str, str] | None:
        """Where the file lies for now, and its name as a saved failure."""
        path = f"{self._stem}-call{self._depth}.npz"
        with contextlib.suppress(Exception):  # The call may be too large, or the disk full.
            item, case = self._item, run.case
            message = f"{case.title}: the process ended during this call\n{text}"
            rerun = rerun_command(item, case, is_shared=True)
            result = result_of(case, "crashed", id=item.nodeid, message=message, rerun=rerun)
            name, data = packed(result, call, run, item)
            Path(path).write_bytes(data)
            return path, name
        return None


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    config = session.config
    stem = briefing(config).get("remains")
    with contextlib.ExitStack() as undo:
        if has_harness(config) or any(map(case_of, session.items)):
            with contextlib.suppress(OSError, ValueError):  # The run does not depend on it.
                if stem or not hasattr(config, "workerinput"):
                    config.stash[TRAIL] = Trail(stem or undo.enter_context(_witnessed(config)))
        return (yield)


_PIPES: list[Any] = []
if hasattr(os, "register_at_fork"):
    # The witness learns of our end by the pipe's, which a forked pool would delay.
    os.register_at_fork(after_in_child=lambda: [pipe.close() for pipe in _PIPES])


@contextlib.contextmanager
def _witnessed(config: pytest.Config) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="opverify-", ignore_cleanup_errors=True) as folder:
        stem, failures = os.path.join(folder, "run"), config.stash[RUN_OPTIONS].failures
        # Its standard error is the real one, since nothing is captured at this moment.
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", witness.__file__, stem, str(failures or "")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        _PIPES.append(process.stdin)
        with process:
            try:
                yield stem
            finally:
                _PIPES.remove(process.stdin)
                process.kill()
