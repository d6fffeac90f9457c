"""`assert_close`: the comparison alone, inside a case or outside pytest."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from pytest_opverify.backends.foreign import to_host
from pytest_opverify.checks.compare import compare
from pytest_opverify.checks.exhibit import Exhibit
from pytest_opverify.checks.pairing import pair_up
from pytest_opverify.checks.verdict import require_agreement, take_note
from pytest_opverify.core.place import Place
from pytest_opverify.core.tolerance import stated_tolerance
from pytest_opverify.core.trees import map_leaves

__tracebackhide__ = True

# `assert_close` takes no fixture, so this is the only way for it to find the running case.
_running: ContextVar[tuple[Place, str] | None] = ContextVar("opverify_case", default=None)


@contextlib.contextmanager
def reporting_to(place: Place, title: str) -> Iterator[None]:
    outer = _running.get()
    _running.set((place, title))
    try:
        yield
    finally:
        _running.set(outer)


def assert_close(
    actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Assert that two arrays or tensors, or lists, tuples and dicts of them, agree.

    Count, shape and dtype must be the same; nothing is broadcast. Integers and booleans are
    exact, and NaN and infinity must match by position. Other floating values must satisfy
    `abs(actual - expected) <= atol + rtol * abs(expected)`. Both bounds default by dtype; if you
    state one, the other is zero.
    """
    stated = stated_tolerance(rtol, atol)
    place, title = _running.get() or (None, "")
    name = "output"
    if place is not None:
        name = place._evidence.variable_name(actual) or name
        # Through the place, which refuses a result that lies on another device.
        actual = map_leaves(actual, functools.partial(_read, place))
    actual, expected = to_host(actual, place, False), to_host(expected, place, False)
    if actual is None and expected is None:
        raise AssertionError("both values are None, so nothing was compared.")
    pairs = list(pair_up(actual, expected, name))
    findings = [found for pair in pairs for found in compare(pair, stated)]
    with Exhibit(None, actual, expected):
        matches = require_agreement(findings, title)
    if place is not None:
        take_note(place._evidence, matches)


def _read(place: Place, leaf: Any) -> Any:
    # Beside a device, a NumPy array is what `op` or `scope` has already read from there.
    is_read = place.kind != "cpu" and (type(leaf) is np.ndarray or isinstance(leaf, np.generic))
    return place._look_at(leaf) if place._backend.is_tensor(leaf) and not is_read else leaf
