"""`utils`: guards for Paddle's two modes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import paddle

__all__ = ["dygraph_guard", "paddle_static_guard", "static_guard"]


def _enter(eager: bool) -> None:
    if eager != paddle.in_dynamic_mode():
        (paddle.disable_static if eager else paddle.enable_static)()


@contextlib.contextmanager
def _guard(inside: bool, after: bool | None = None) -> Iterator[None]:
    before = paddle.in_dynamic_mode()
    _enter(inside)
    try:
        yield
    finally:
        _enter(before if after is None else after)


def static_guard() -> contextlib._GeneratorContextManager[None]:
    return _guard(inside=False)


def dygraph_guard() -> contextlib._GeneratorContextManager[None]:
    return _guard(inside=True)


def paddle_static_guard() -> contextlib._GeneratorContextManager[None]:
    """It ends in eager mode, whichever it began in."""
    return _guard(inside=False, after=True)
