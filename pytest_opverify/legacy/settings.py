"""Keeps what a test file sets in Paddle to that file.

The old harness gave each file a process of its own, so files turn on static mode, choose a device
or patch `OpTest` as they are imported, and never undo it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle.base import core, framework

from pytest_opverify.backends.paddle import state
from pytest_opverify.legacy.checking import Streams, random_streams, set_random_streams
from pytest_opverify.legacy.python_api import prim_switches, set_prim_switches
from pytest_opverify.legacy.supplied.op_test_class import OpTest
from pytest_opverify.legacy.supplied.xpu import XPUOpTest

Settings = dict[Any, Any]
OLD_IR: Settings = {"FLAGS_enable_pir_api": False}
STATIC: Settings = {"eager": False}
_CLASSES = (OpTest, XPUOpTest)


def current() -> Settings:
    return {
        **state.current_flags(),
        **{owner: dict(vars(owner)) for owner in _CLASSES},
        "eager": paddle.in_dynamic_mode(),
        "place": paddle.base.framework._current_expected_place_(),
        "dtype": paddle.get_default_dtype(),
        "grad": paddle.is_grad_enabled(),
        "prim": prim_switches(),
        "program seeds": (paddle.pir.Program().random_seed, framework.global_prog_seed),
        "environment": sorted(_environment().items()),
    }


def _environment() -> dict[str, str]:
    """The variables that Paddle reads as it runs."""
    return {name: os.environ[name] for name in os.environ if name.startswith(("FLAGS_", "XPU"))}


def apply(wanted: Settings) -> None:
    """`wanted` is complete, as `current` gives it."""
    state.restore_flags(wanted)
    state.switch(wanted["eager"], wanted["place"])
    paddle.set_default_dtype(wanted["dtype"])
    paddle.set_grad_enabled(wanted["grad"])
    set_prim_switches(*wanted["prim"])
    paddle.pir.Program().global_seed(wanted["program seeds"][0])
    framework.global_prog_seed = wanted["program seeds"][1]
    for name in _environment():
        del os.environ[name]
    os.environ.update(wanted["environment"])
    for owner in _CLASSES:
        for name in vars(owner).keys() - wanted[owner].keys():
            delattr(owner, name)
        for name, value in wanted[owner].items():
            if vars(owner).get(name, owner) is not value:
                setattr(owner, name, value)


@contextlib.contextmanager
def restored() -> Iterator[None]:
    before = current()
    try:
        yield
    finally:
        apply(before)


class Defaults:
    """A file's own default programs, in both IRs, and its global scope.

    Its tests add to them, and another file would have to feed all that, and find its names taken.
    """

    def __init__(self) -> None:
        self._pir = (paddle.pir.Program(), paddle.pir.Program())
        self._old = (framework.Program(), framework.Program())
        self._scope = core.Scope()

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        with (
            paddle.pir.core.program_guard(*self._pir),
            framework.program_guard(*self._old),
            paddle.static.scope_guard(self._scope),
        ):
            yield


@dataclass
class FileSettings:
    changes: Settings
    defaults: Defaults
    streams: Streams

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        with restored(), self.defaults.in_force():
            apply(current() | self.changes)
            set_random_streams(self.streams)
            yield


class Importing:
    """The import of one test file."""

    def __init__(self, start: Settings) -> None:
        self._undo = contextlib.ExitStack()
        self._before = current()
        self._undo.callback(apply, self._before)
        apply(self._before | start)
        self._defaults = Defaults()
        self._undo.enter_context(self._defaults.in_force())

    def finish(self, eager: bool | None, is_static_as_script: bool) -> FileSettings:
        """`eager` is what a module that it imports from has chosen, perhaps for an earlier file."""
        with self._undo:
            before = self._before
            changes = {k: v for k, v in current().items() if not _same(v, before.get(k, v))}
            changes = changes if eager is None else {"eager": eager} | changes
            changes = changes | STATIC if is_static_as_script else changes
            return FileSettings(changes, self._defaults, random_streams())


def _same(left: Any, right: Any) -> bool:
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(left[key] is right[key] for key in left)
    return bool(repr(left) == repr(right))


@contextlib.contextmanager
def without_extra_dtypes() -> Iterator[None]:
    """Old tests expect NumPy to refuse a name such as "uint4", which ml_dtypes has taught it."""
    extra = (name for name in np.sctypeDict if hasattr(ml_dtypes, str(name)))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in extra if not hasattr(core.DataType, name.upper())]:
            patch.delitem(np.sctypeDict, name)
        yield


class Modes:
    """The mode that each module chose. It runs once, though several test files may import it."""

    def __init__(self, patch: pytest.MonkeyPatch) -> None:
        self._eager: dict[str | None, bool] = {}
        for name in ("enable_static", "disable_static"):
            patch.setattr(paddle, name, self._recording(getattr(paddle, name)))

    def _recording(self, switch: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(switch)
        def recorded(*args: Any, **kwargs: Any) -> None:
            switch(*args, **kwargs)
            if sys._getframe(1).f_code.co_name == "<module>":
                for frame, _ in traceback.walk_stack(sys._getframe(1)):
                    if frame.f_code.co_name == "<module>":
                        self._eager[frame.f_globals.get("__name__")] = paddle.in_dynamic_mode()

        return recorded

    def of(self, module: ModuleType) -> bool | None:
        """Whether it, or else a module that it imports from, chose eager mode."""
        imported = [
            value.__name__ if inspect.ismodule(value) else value.__module__
            for value in vars(module).values()
            if isinstance(value, (ModuleType, type)) or inspect.isfunction(value)
        ]
        return next(
            (self._eager[n] for n in (module.__name__, *imported) if n in self._eager), None
        )
