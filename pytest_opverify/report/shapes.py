"""Holds values that came from JSON to the type annotations of our own records."""

from __future__ import annotations

import functools
import math
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Reader = Callable[[Any], Any]


class Misshapen(ValueError):
    def __init__(self, problem: str, where: str = "") -> None:
        super().__init__(f"{where.lstrip('.')} {problem}".strip())
        self.problem, self.where = problem, where


def read_as(kind: type[T], value: Any, where: str) -> T:
    """Lists become tuples, and keys that `kind` does not have are dropped."""
    result: T = _at(where, _reader(kind), value)  # type: ignore[arg-type]
    return result


def _at(where: str, read: Reader, value: Any) -> Any:
    try:
        return read(value)
    except Misshapen as fault:
        raise Misshapen(fault.problem, where + fault.where) from None


def _require(holds: bool, value: Any, what: str) -> Any:
    if not holds:
        raise Misshapen(f"should be {what}, not {repr(value)[:60]}")
    return value


@functools.cache
def _reader(kind: Any) -> Reader:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return lambda value: _require(value in parts, value, f"one of {', '.join(parts)}")
    if origin is types.UnionType:  # Only ever with None.
        return lambda value: None if value is None else _reader(parts[0])(value)
    if origin is dict:
        return functools.partial(_read_dict, _reader(parts[1]))
    if origin is tuple:
        return functools.partial(_read_tuple, parts)
    if kind is float:
        return lambda value: _require(_is_number(value), value, "a number")
    if kind in (str, int, bool):
        word = {str: "text", int: "a whole number", bool: "true or false"}[kind]
        return lambda value: value if type(value) is kind else _require(False, value, word)
    fields = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}
    required = [name for name in fields if typing.is_typeddict(kind) or not hasattr(kind, name)]
    return functools.partial(_read_record, kind, fields, required)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _read_dict(read: Reader, value: Any) -> dict[str, Any]:
    _require(type(value) is dict, value, "an object")
    return {key: _at(f"[{key!r}]", read, item) for key, item in value.items()}


def _read_tuple(parts: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
    _require(type(value) is list, value, "a list")
    kinds = parts[:1] * len(value) if parts[-1] is ... else parts
    _require(len(value) == len(kinds), value, f"a list of {len(kinds)}")
    return tuple(_at(f"[{i}]", _reader(kinds[i]), item) for i, item in enumerate(value))


def _read_record(kind: Any, fields: dict[str, Reader], required: list[str], value: Any) -> Any:
    _require(type(value) is dict, value, "an object")
    for name in (name for name in required if name not in value):
        raise Misshapen(f"lacks {name!r}")
    known = (name for name in value if name in fields)
    return kind(**{name: _at(f".{name}", fields[name], value[name]) for name in known})
