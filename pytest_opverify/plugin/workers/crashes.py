"""A kernel that ends its process.

Under xdist that costs only the case that was running. The controller knows the case from its
announcement, reads the cause from the files that the worker left, and reports it as the test's
failure. Without xdist the run ends, and must not end with status 0.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import dataclasses
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pytest_opverify import _compat
from pytest_opverify.core.names import INCORRECT
from pytest_opverify.plugin.collection import TRAIL
from pytest_opverify.plugin.options import RUN_OPTIONS
from pytest_opverify.plugin.results import RERUN_TITLE
from pytest_opverify.plugin.workers import witness, xdist
from pytest_opverify.plugin.workers.channel import Relay, Worker, brief
from pytest_opverify.plugin.workers.timeout import STACKS, STREAMS
from pytest_opverify.report.record import Result, attach


class Crashes:
    """In the xdist controller: makes a worker's death cost only the case that it was running."""

    def __init__(self, config: pytest.Config, relay: Relay) -> None:
        self._config, self._relay = config, relay
        self._folder: str | None = None
        self._phases: dict[str, tuple[str, Any]] = {}
        """By worker: its last test, and the phase that follows its last report."""

    def _stem(self, node: Any) -> str | None:
        spec = node.gateway.spec
        if not spec.popen or spec.via:
            return None
        if self._folder is None:
            folder = self._folder = tempfile.mkdtemp(prefix="opverify-workers-")
            self._config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        return os.path.join(self._folder, node.gateway.id)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        # A socket server runs its worker in its own process, and would end with it.
        brief(node, remains=self._stem(node), is_replaceable=not node.gateway.spec.socket)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if node := getattr(report, "node", None):
            is_set_up = report.when == "setup" and report.passed
            is_subtest = hasattr(report, "context")
            phase = "call" if is_set_up or is_subtest else "teardown"
            self._phases[node.gateway.id] = (report.nodeid, phase)

    # After other plugins, one of which may have the test run again.
    @pytest.hookimpl(optionalhook=True, wrapper=True)
    def pytest_handlecrashitem(self, report: Any) -> Generator[None, object, object]:
        answer = yield
        if xdist.has_ended_in_order(report):
            return answer
        config, node = self._config, report.node
        worker = self._relay.worker_of(node)
        case = worker.latest.get("case", {})
        is_ours = case.get("id") == report.nodeid
        if is_ours or "retired" in worker.latest:
            xdist.allow_another_restart(config)
        if "retired" in worker.latest:
            hook = config.hook.pytest_report_from_serializable
            _overwrite(report, hook(config=config, data=worker.latest["retired"]))
        elif report.failed and case:
            death = examine(worker, self._stem(node), config.stash[RUN_OPTIONS].timeout)
            report.sections += [(f"Captured {name}", text) for name, text in death.output.items()]
            if is_ours:
                self._blame(report, Result(**case), death)
            else:
                report.longrepr = "\n".join([f"{report.longrepr}. It {death.cause}", *death.frames])
        return answer

    def _blame(self, report: Any, result: Result, death: Death) -> None:
        test, phase = self._phases.get(report.node.gateway.id, ("", ""))
        when: Any = phase if test == report.nodeid else "setup"
        stem = self._stem(report.node)
        trail: Any = witness.last_state(stem) if stem else {}
        family, call = trail.get("family", ""), trail.get("call", "").splitlines()
        message = "\n".join([f"{result.title}: {death.cause}", *call, *death.frames])
        saved = trail.get("saved") or ()
        if saved:
            self._relay.deliver(Worker(), "failure", (saved[1], Path(saved[0]).read_bytes()))
        aspect = trail.get("aspect")
        # The report keeps the end of the output, where a library says why it aborts.
        last_words = [f"\n{name}:\n{text[-2000:].rstrip()}" for name, text in death.output.items()]
        result = dataclasses.replace(
            result,
            outcome="timed out" if death.timed_out else "crashed",
            message="\n".join([message, *last_words]),
            faults=((family, "timeout" if death.timed_out else "crash"),),
            failed_families=(family,) if family else (),
            aspects=((aspect, INCORRECT),) if aspect else (),
            saved=tuple(saved[1:]),
        )
        location = (report.location[0], None, report.nodeid.partition("::")[2].replace("::", "."))
        sections = [*report.sections, (RERUN_TITLE, result.rerun)]
        failure: Any = pytest.TestReport(
            report.nodeid, location, {}, "failed", message, when, sections
        )
        attach(failure, [result])
        if when != "teardown":
            # Plugins, and pytest's JUnit writer, close a test only on its teardown.
            failure.node = report.node
            self._config.hook.pytest_runtest_logreport(report=failure)
            failure = pytest.TestReport(
                report.nodeid, location, {}, "passed", None, "teardown", report.sections
            )
        _overwrite(report, failure)


def _overwrite(report: Any, other: object) -> None:
    """xdist goes on to log the object that it has made."""
    vars(report).update(vars(other))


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
    """How a worker died. `stem` is None for one on another machine, whose files are not here."""
    pid, status, stacks, output = worker.latest.get("pid"), None, "", {}
    if stem is None:
        seconds = (worker.ended or time.monotonic()) - worker.heard
        timed_out = "timer" in worker.latest and seconds >= _NEARLY * timeout
    else:
        from pytest_opverify.backends.host import file_prefix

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
        hint = ", as when memory runs out" if -status == signal.SIGKILL else ""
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


# Our handler needs the GIL. Should another thread keep that, an alarm ends the process.
_PATIENCE_SECONDS = 10


@contextlib.contextmanager
def guarded_against_exit(config: pytest.Config) -> Iterator[None]:
    """Without xdist: fails the run when a kernel calls C's `exit`, whose status would be pytest's.

    `exit` skips all of Python's clean-up, but runs the C library's handlers. `_exit` runs none, so
    only a worker's controller can see that.
    """
    library: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
    # Elsewhere, as in musl, a handler cannot be taken back, and would outlive the interpreter.
    if not hasattr(library, "gnu_get_libc_version"):
        yield
        return
    watched = [os.getpid()]

    def on_exit(_: object, status: int) -> None:
        if os.getpid() in watched:  # A forked child may exit as it likes.
            with contextlib.suppress(Exception):
                library.fflush(None)
                _explain(config, status)
            os._exit(status % 256 or pytest.ExitCode.TESTS_FAILED)

    def withdraw() -> None:
        """That runs the handlers, which now do nothing, and takes them off the list."""
        watched.clear()
        left = signal.alarm(0)
        library.__cxa_finalize(owner)
        signal.alarm(left)
        atexit.unregister(withdraw)

    owner = ctypes.c_void_p(id(watched))
    handler = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(on_exit)
    library.__cxa_atexit(handler, None, owner)
    library.__cxa_atexit(library.alarm, ctypes.c_void_p(_PATIENCE_SECONDS), owner)
    atexit.register(withdraw)
    try:
        yield
    finally:
        withdraw()


def _explain(config: pytest.Config, status: int) -> None:
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0] or "collection"
    output = _compat.stop_capturing(config)
    if trail := config.stash.get(TRAIL, None):
        trail.clear()  # Or the witness would say it again.
    sys.stdout.flush()
    print(
        f"\n{output}ERROR: native code called exit({status}) during {test}, so the run ends here "
        "and fails. With pytest-xdist and -n1, that costs only the one case.",
        file=sys.stderr,
        flush=True,
    )
