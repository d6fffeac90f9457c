"""Lets an xdist run end in order when it is told to terminate, as by a CI job's time limit."""

from __future__ import annotations

import signal
import threading
from collections.abc import Generator

import pytest

from pytest_opverify.plugin.gathering import Gathering


class Termination:
    """Not without xdist: no Python handler runs while a kernel hangs, so the run would live on."""

    def __init__(self, gathering: Gathering) -> None:
        self._gathering = gathering

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        is_free = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        is_main = threading.current_thread() is threading.main_thread()
        if not (is_free and is_main and session.config.pluginmanager.has_plugin("dsession")):
            return (yield)
        signal.signal(signal.SIGTERM, self._interrupt)
        try:
            return (yield)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _interrupt(self, number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        if not self._gathering.progress.by_test:  # A run without cases is none of our business.
            signal.raise_signal(number)
        raise KeyboardInterrupt("terminated")
