"""Splits nested values into JSON and plain arrays, so that they can be stored without pickle."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from pytest_opverify.core.arguments import arrays_in
from pytest_opverify.core.dtypes import Array, DType, is_dtype, parse_dtype
from pytest_opverify.core.text import encodable
from pytest_opverify.core.trees import is_record, members_of

_CLASS = "__class__"
"""The key that marks a dict as the members of a dataclass."""


class Packer:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.lost: list[str] = []
        """The values of which only the text is kept."""

    def pack(self, value: Any, name: str) -> Any:
        """Arrays are numbered after `name`. Whatever JSON lacks becomes {kind: content}."""
        if isinstance(value, (np.ndarray, np.generic)):
            return self._array(value, name)
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if type(value) is complex:
            return {"complex": self.pack([value.real, value.imag], name)}
        if isinstance(value, (list, deque)):
            return [self.pack(item, name) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self.pack(list(value), name)}
        if isinstance(value, Mapping):
            return {"dict": self.pack(list(map(list, value.items())), name)}
        if is_record(value) and arrays_in(value):
            return self.pack({_CLASS: type(value).__name__, **members_of(value)}, name)
        if isinstance(value, (slice, range)):
            return {type(value).__name__: self.pack([value.start, value.stop, value.step], name)}
        if value is ...:
            return {"ellipsis": None}
        if is_dtype(value) and not np.dtype(value).hasobject:
            return {"dtype": _name_of(np.dtype(value))}
        return self._as_text(value)

    def _array(self, value: Any, name: str) -> Any:
        array = np.asarray(value)
        if array.dtype.hasobject:
            return self._as_text(value)
        key = f"{name}_{sum(key.rpartition('_')[0] == name for key in self.arrays)}"
        entry = {"name": key}
        if _is_foreign(array.dtype):
            # NumPy's format cannot name bfloat16 and its like, so their bits are stored.
            entry["dtype"] = array.dtype.name
            array = array.view(f"u{array.dtype.itemsize}")
        self.arrays[key] = array
        return {"array" if isinstance(value, np.ndarray) else "scalar": entry}

    def _as_text(self, value: Any) -> Any:
        self.lost.append(encodable(repr(value)))
        return self.lost[-1]


def _is_foreign(dtype: DType) -> bool:
    return dtype.type.__module__.partition(".")[0] == "ml_dtypes"


def _name_of(dtype: DType) -> str:
    return dtype.name if _is_foreign(dtype) else dtype.str


def unpack(packed: Any, load: Callable[[str], Array]) -> Any:
    if isinstance(packed, list):
        return [unpack(item, load) for item in packed]
    if not isinstance(packed, dict):
        return packed
    ((kind, content),) = packed.items()
    if kind in ("array", "scalar"):
        array = load(content["name"])
        array = array.view(parse_dtype(content["dtype"])) if "dtype" in content else array
        return array if kind == "array" else array[()]
    return _MAKERS[kind](unpack(content, load))


def _dict_or_record(items: list[list[Any]]) -> Any:
    members = dict(items)
    return members if members.pop(_CLASS, None) is None else SimpleNamespace(**members)


_MAKERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": lambda parts: complex(*parts),
    "tuple": tuple,
    "dict": _dict_or_record,
    "slice": lambda parts: slice(*parts),
    "range": lambda parts: range(*parts),
    "ellipsis": lambda _: ...,
    "dtype": lambda name: parse_dtype(name) if name[0].isalpha() else np.dtype(name),
}
