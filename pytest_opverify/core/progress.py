"""What the open checks are doing, for whoever tells the user about the slow ones.

A check only notes its step. Another thread looks now and then, so a long step shows too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic

__tracebackhide__ = True


@dataclass(eq=False)
class _Check:
    title: str
    began: float
    step: str = "still running"


_OPEN: list[_Check] = []
_OF_THREAD: ContextVar[_Check | None] = ContextVar("opverify_check", default=None)


def doing(step: str) -> None:
    """The running check has begun this step."""
    if check := _OF_THREAD.get():
        check.step = step


@contextlib.contextmanager
def timed(title: str) -> Iterator[None]:
    """Around a check. One inside another is a part of it."""
    check = _OF_THREAD.get() or _Check(title, monotonic())
    token = _OF_THREAD.set(check)
    _OPEN.append(check)
    try:
        yield
    finally:
        _OPEN.remove(check)
        _OF_THREAD.reset(token)


def slower_than(seconds: float) -> tuple[str, int] | None:
    """What the oldest check is doing and its age in seconds, if it is that old. From any thread."""
    for check in _OPEN[:1]:
        if (age := monotonic() - check.began) >= seconds:
            return f"{check.title}: {check.step}", int(age)
    return None
