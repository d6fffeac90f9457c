"""Lines up nested outputs with nested expected values, array by array."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.core.dtypes import Array, DType, is_inexact, kind_of, rounded
from pytest_opverify.core.errors import type_name
from pytest_opverify.core.trees import is_record, leaves, members_of

__tracebackhide__ = True

_NUMBERS = (bool, int, float, complex)


@dataclass(frozen=True)
class Pair:
    name: str
    actual: Array
    expected: Array


@dataclass(frozen=True)
class FormMismatch:
    """A difference in count, structure, shape or dtype, which comes before any values."""

    name: str
    problem: str
    is_count: bool = False
    """The two sides hold different numbers of outputs."""


def pair_up(actual: Any, expected: Any, name: str) -> Iterator[Pair | FormMismatch]:
    if (
        type(actual) is type(expected) is np.ndarray
    ):  # The most usual, and the tests below are slow.
        yield Pair(name, _native(actual), _native(expected))
        return
    if is_record(actual) or is_record(expected):
        actual, expected = _opened(actual, expected), _opened(expected, actual)
    if isinstance(expected, Mapping) and hasattr(actual, "_asdict"):
        actual = actual._asdict()
    if actual is None and expected is None:
        return
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        if actual.keys() != expected.keys():
            yield FormMismatch(
                name, f"has the keys {list(actual)}, expected {list(expected)}", True
            )
            return
        for key in expected:
            yield from pair_up(actual[key], expected[key], f"{name}[{key!r}]")
    elif _is_sequence(actual) and _is_sequence(expected):
        if len(actual) != len(expected):
            yield FormMismatch(name, f"has {len(actual)} items, expected {len(expected)}", True)
            return
        fields = getattr(actual, "_fields", None)
        for position, items in enumerate(zip(actual, expected, strict=True)):
            yield from pair_up(
                *items, f"{name}.{fields[position]}" if fields else f"{name}[{position}]"
            )
    else:
        yield _pair_leaves(actual, expected, name)


def _opened(value: Any, other: Any) -> Any:
    """A record's members: in order beside a list or a tuple, else by name."""
    if not is_record(value):
        return value
    return tuple(members_of(value).values()) if _is_sequence(other) else members_of(value)


def _pair_leaves(actual: Any, expected: Any, name: str) -> Pair | FormMismatch:
    left, right = _as_array(actual), _as_array(expected)
    if left is None or right is None:
        problem = f"is {_describe(actual)}, expected {_describe(expected)}"
        return FormMismatch(name, problem, is_count=actual is not None)
    if not _has_dtype(expected):
        right = _adopt(right, left.dtype)
    elif not _has_dtype(actual):
        left = _adopt(left, right.dtype)
    return Pair(name, left, right)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def _has_dtype(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic))


def _native(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _as_array(value: Any) -> Array | None:
    """An array as it is, or Python values spelled out as one. None for anything else."""
    if _has_dtype(value):
        return _native(np.asarray(value))
    if value is None or isinstance(value, Mapping):
        return None
    if not _is_sequence(value) and not isinstance(value, (*_NUMBERS, str, bytes)):
        raise TypeError(
            f"cannot compare a {type_name(value)}. Pass arrays, tensors or numbers, "
            "or lists, tuples, dicts and dataclasses of them."
        )
    # A list of arrays is several outputs, never one stacked array.
    items = list(value) if _is_sequence(value) else value
    if not all(isinstance(leaf, (*_NUMBERS, str, bytes, np.generic)) for leaf in leaves(items)):
        return None
    try:
        return np.array(items)
    except ValueError:  # ragged
        return None


def _adopt(literal: Array, dtype: DType) -> Array:
    """Python numbers have no dtype, so they take the other side's if they are of its kind."""
    written, other = kind_of(literal.dtype), kind_of(dtype)
    if literal.size == 0:
        return np.empty(literal.shape, dtype)
    if is_inexact(dtype) and written in ("integer", "floating", other):
        return rounded(literal, dtype)
    if written == other == "integer":
        fitted = literal.astype(dtype)
        return fitted if fitted.tolist() == literal.tolist() else literal
    return literal


def _describe(value: Any) -> str:
    if _has_dtype(value):
        return f"one array of shape {value.shape}"
    if _is_sequence(value) or isinstance(value, Mapping):
        return f"a {type_name(value)} of length {len(value)}"
    return repr(value)
