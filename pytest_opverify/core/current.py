"""Finds the run of the case that is going on, from any thread or task.

`assert_close` takes no fixture, and a `Place` is a value, so neither holds a run. pytest runs one
test at a time in a process, so the test's run is the whole process's. A thread may put another
before it for a while, as when a reference runs on the CPU.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

from pytest_opverify.core.dtypes import Array, DType

__tracebackhide__ = True


class Witness(Protocol):
    """What places, scopes and trees know of a `CaseRun`, which itself is made of them."""

    case: Any
    place: Any
    doubts: set[str]
    kernels: Any

    def is_tensor(self, value: object) -> bool: ...

    def sent(self, array: Array) -> None: ...

    def read(self, array: Array, name: str = "", is_shown: bool = True) -> None: ...

    def computed(self, result: object, dtypes: Iterable[DType]) -> None: ...

    def fell_back(self, what: str, is_stray: bool = False) -> None: ...

    def aside(self) -> contextlib.AbstractContextManager[object]: ...


_OF_TESTS: list[Witness] = []
_OF_THREAD: ContextVar[Witness | None] = ContextVar("opverify_run", default=None)


def current() -> Witness | None:
    return _OF_THREAD.get() or (_OF_TESTS[-1] if _OF_TESTS else None)


def of_the_test() -> Witness | None:
    """None also inside a check: what a kernel or a reference asserts is its own affair."""
    return None if _OF_THREAD.get() else current()


@contextlib.contextmanager
def in_every_thread(run: Witness) -> Iterator[None]:
    _OF_TESTS.append(run)
    try:
        yield
    finally:
        _OF_TESTS.remove(run)


@contextlib.contextmanager
def in_this_thread(run: Witness) -> Iterator[None]:
    token = _OF_THREAD.set(run)
    try:
        yield
    finally:
        _OF_THREAD.reset(token)
