"""In the process that runs the cases: the time limit, and a record of how the process dies."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import time
from collections.abc import Generator
from pathlib import Path

import pytest

from pytest_opverify import _compat
from pytest_opverify.plugin.collection import BEGUN, TRAIL
from pytest_opverify.plugin.options import RUN_OPTIONS, has_harness
from pytest_opverify.plugin.workers.channel import briefing, post

__tracebackhide__ = True


STACKS = "stacks"
STREAMS = {"stdout": "out", "stderr": "err"}


def _is_debugged() -> bool:
    """By gdb or its like, on Linux. The limit would end the process at a breakpoint."""
    with contextlib.suppress(OSError):
        tracer = re.findall(
            r"^TracerPid:\s*([1-9]\d*)", Path("/proc/self/status").read_text(errors="replace"), re.M
        )
        return bool(tracer and re.search("gdb|lldb", Path(f"/proc/{tracer[0]}/comm").read_text()))
    return False


class Watchdog:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._timeout = config.stash[RUN_OPTIONS].timeout
        self._stem: str | None = briefing(config).get("remains")
        """How the files begin that the controller reads if we die. None on another machine."""
        self._is_recording = False
        # Now, while it is not captured.
        self._stacks = os.dup(2)
        config.add_cleanup(lambda: os.close(self._stacks))

    def _record(self) -> None:
        self._is_recording = True
        if self._stem is None:
            return
        post(self._config, "pid", os.getpid())
        with contextlib.suppress(OSError), Path(f"{self._stem}-{STACKS}").open("wb") as file:
            os.dup2(file.fileno(), self._stacks, inheritable=False)
            if faulthandler.is_enabled():
                faulthandler.enable(self._stacks)
        # pytest captures into files without a name, which would vanish with this process.
        for stream, attribute in STREAMS.items():
            with contextlib.suppress(AttributeError, OSError, ValueError):
                captured = _compat.capture_descriptor(self._config, attribute)
                with Path(f"{self._stem}-{stream}").open("w+b") as named:
                    os.dup2(named.fileno(), captured, inheritable=False)

    def _guard(self, item: pytest.Item) -> Generator[None, None, None]:
        if BEGUN not in item.stash and not has_harness(self._config):
            return (yield)
        if not self._is_recording:
            self._record()
        if not self._timeout or _is_debugged():
            return (yield)
        if self._stem is None:
            post(self._config, "timer", item.nodeid)
        if trail := self._config.stash.get(TRAIL, None):
            trail.update(deadline=time.time() + self._timeout, limit=self._timeout)
        # It has a native thread of its own, so it fires even where a kernel holds the GIL.
        faulthandler.dump_traceback_later(self._timeout, exit=True, file=self._stacks)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()

    # One limit for each phase, since pytest cancels the timer after a failure.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        return (yield from self._guard(item))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        return (yield from self._guard(item))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        return (yield from self._guard(item))
