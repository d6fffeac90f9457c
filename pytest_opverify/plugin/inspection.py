"""Tells when a test cannot have asserted anything of its own."""

from __future__ import annotations

import builtins
import dis
import inspect
import re
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

_OUR_FIXTURES = ("op", "gen", "place", "scope", "dtype", "self")
_ASSERTING_NAME = re.compile("assert|testing")
_DATA = (bool, int, float, complex, str, bytes, type(None))


def may_assert(item: Any, framework: str | None) -> bool:
    """False only where it is certain: no assert, no raise, and no call of an unknown function.

    The functions of NumPy and of the case's framework are known: they assert only if named so.
    """
    function = inspect.unwrap(item.function)
    if not inspect.isfunction(function) or function.__closure__:
        return True
    for name in inspect.signature(function).parameters:
        if name not in _OUR_FIXTURES and not _is_inert(item.funcargs.get(name, callable)):
            return True
    for step in instructions(function.__code__):
        name = str(step.argval)
        if step.opname in ("RAISE_VARARGS", "IMPORT_NAME") or _ASSERTING_NAME.search(name):
            return True
        if step.opname.startswith("LOAD") and re.search(r"\bself\b", name):
            return True
        if step.opname == "LOAD_GLOBAL":
            is_builtin = name not in function.__globals__ and hasattr(builtins, name)
            value = function.__globals__.get(name, callable)
            is_framework = (
                isinstance(value, ModuleType) and value.__name__.split(".")[0] == framework
            )
            if not (is_builtin or is_framework or _is_inert(value)):
                return True
    return False


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def _is_inert(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_inert, value))
    if isinstance(value, ModuleType):
        return value.__name__ in ("numpy", "math")
    return isinstance(value, _DATA) or hasattr(value, "__array_interface__")
