"""Python values as the typed attributes of a registry operator."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from paddle.base import core

from pytest_opverify.backends.paddle import tensors
from pytest_opverify.core.dtypes import is_dtype
from pytest_opverify.core.errors import UsageError

__tracebackhide__ = True


def set_attribute(desc: Any, name: str, kind: str | None, value: Any) -> None:
    """Set it in its declared type. Paddle would infer one from the value, then fail to read it."""
    try:
        if isinstance(value, np.ndarray):
            value = value.ravel().tolist() if value.ndim else value.item()
        if kind is None or kind.removesuffix("S") not in _TYPES:
            desc._set_attr(name, value)
            return
        setter, convert = _TYPES[kind.removesuffix("S")]
        if kind.endswith("S"):
            items = value if isinstance(value, (list, tuple, range)) else [value]
            getattr(desc, f"_set_{setter}s_attr")(name, [convert(item) for item in items])
        else:
            getattr(desc, f"_set_{setter}_attr")(name, convert(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"{desc.type()}: the attribute {name!r} is of Paddle's type {kind}, "
            f"which cannot hold {value!r}."
        ) from (error if isinstance(error, UsageError) else None)


def _plain(value: Any, *allowed: type) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, allowed):
        raise TypeError
    return value


def _integer(value: Any) -> int:
    if isinstance(value, core.VarDesc.VarType):
        return int(value)
    # The registry stores a dtype as a VarType's number, which is not a DataType's.
    if is_dtype(value) or isinstance(value, (str, core.DataType)):
        return int(tensors.var_type(value))
    return int(_plain(value, numbers.Integral))


def _real(value: Any) -> float:
    return float(_plain(value, numbers.Real))


_TYPES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "BOOL": ("bool", lambda value: bool(_plain(value, numbers.Integral))),
    "INT": ("int32", _integer),
    "LONG": ("int64", _integer),
    "FLOAT": ("float32", _real),
    "FLOAT64": ("float64", _real),
    "STRING": ("str", lambda value: _plain(value, str)),
    "SCALAR": ("scalar", lambda value: core.Scalar(_plain(value, numbers.Number))),
}
