"""Tells when an OpTest method has no way to fail but through the harness's checks."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

from pytest_opverify.plugin.inspection import instructions

_ASSERTING = re.compile("assert|testing|raises|^fail$", re.IGNORECASE)
_LOOKUPS = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_OURS = "pytest_opverify."


def relies_on_harness(method: Any, owner: type) -> bool:
    """If so, and it made no check, it has done nothing: its body is `pass`, or an `if` failed."""
    mentions_a_check = calls = False
    waiting, seen = [getattr(method, "__func__", method)], set()
    while waiting:
        function = waiting.pop()
        if function in seen:
            continue
        seen.add(function)
        if (function.__module__ or "").startswith(_OURS):
            mentions_a_check |= function.__name__.startswith(("check_", "test_"))
            continue
        steps = list(instructions(function.__code__))
        names = {step.argval for step in steps if step.opname in _LOOKUPS}
        raises = any(step.opname == "RAISE_VARARGS" for step in steps)
        if raises or any(map(_ASSERTING.search, names)):
            return False
        calls |= any(step.opname.startswith("CALL") for step in steps)
        waiting += _functions(function, names, owner)
    return mentions_a_check or not calls


def _functions(function: Any, names: set[str], owner: type) -> Iterator[Any]:
    """The methods, globals and enclosed functions that `function` may call."""
    found = [vars(base).get(name) for base in owner.__mro__ for name in names]
    found += [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is empty.
            found.append(cell.cell_contents)
    functions = (getattr(value, "__func__", value) for value in found)
    return filter(inspect.isfunction, functions)
