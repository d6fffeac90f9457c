"""NumPy and ml_dtypes dtypes: their spellings, kinds and groups."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from pytest_opverify.core.errors import UsageError, unknown

__tracebackhide__ = True


DType: TypeAlias = "np.dtype[Any]"
Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"

GROUPS = ("floating", "integer", "complex", "all")

NUMPY_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_ML_SCALARS = {
    name: scalar
    for name, scalar in vars(ml_dtypes).items()
    if isinstance(scalar, type) and issubclass(scalar, np.generic)
}
_BY_NAME: dict[str, DType] = {
    **{name: np.dtype(name) for name in NUMPY_NAMES},
    **{name: np.dtype(scalar) for name, scalar in sorted(_ML_SCALARS.items())},
}
_ALIASES = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "single"), "float32"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    "bf16": "bfloat16",
    "bool_": "bool",
    "short": "int16",
    "long": "int64",
    "cfloat": "complex64",
    "cdouble": "complex128",
    "fp8_e4m3fn": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}
_WIDE = {"floating": _BY_NAME["float64"], "complex": _BY_NAME["complex128"]}
_AMBIGUOUS = {
    "float": "'float32', 'float64' or the group 'floating'",
    "int": "'int32', 'int64' or the group 'integer'",
}
_ABSTRACT_TYPES = {np.floating: "floating", np.integer: "integer", np.complexfloating: "complex"}


def parse_dtype(value: object) -> DType:
    """The dtype that a name, a NumPy type or a framework's own dtype object stands for."""
    if isinstance(value, (np.dtype, type)):
        text = _numpy_name(value)
    else:
        # Enums carry their name; other dtype objects print as "framework.name".
        text = str(getattr(value, "name", value))
    name = text.strip().lower().rpartition(".")[2]
    if name in _AMBIGUOUS:
        raise UsageError(
            f"the dtype {value!r} differs between frameworks. Write {_AMBIGUOUS[name]}."
        )
    dtype = _BY_NAME.get(_ALIASES.get(name, name))
    if dtype is None:
        raise unknown("dtype", value, _BY_NAME, f"Groups: {', '.join(GROUPS)}.")
    return dtype


def _numpy_name(value: Any) -> str:
    # NumPy 1 turns an abstract type, such as np.number, into float64.
    if is_dtype(value) and isinstance(value, type) and value not in np.sctypeDict.values():
        return ""
    try:
        return str(np.dtype(value).name)
    except TypeError:
        return ""


def parse_dtype_or_group(value: object) -> DType | str:
    if isinstance(value, str) and value.strip().lower() in GROUPS:
        return value.strip().lower()
    if isinstance(value, type) and value in _ABSTRACT_TYPES:
        return _ABSTRACT_TYPES[value]
    return parse_dtype(value)


def is_dtype(value: object) -> bool:
    """Whether `value` is a NumPy dtype or scalar type, such as `np.float32`."""
    return isinstance(value, np.dtype) or (
        isinstance(value, type) and issubclass(value, np.generic)
    )


@functools.cache
def kind_of(dtype: DType) -> str:
    """One of "bool", "integer", "floating", "complex" and "other"."""
    # NumPy files most ml_dtypes types under the kind "V", so their names have to tell.
    if dtype.name in _ML_SCALARS:
        if "complex" in dtype.name:
            return "complex"
        return "floating" if "float" in dtype.name else "integer"
    kinds = {"b": "bool", "i": "integer", "u": "integer", "f": "floating", "c": "complex"}
    return kinds.get(dtype.kind, "other")


@functools.cache
def is_half(dtype: DType) -> bool:
    return is_inexact(dtype) and dtype.itemsize == 2


@functools.cache
def spelled(dtype: DType) -> str:
    """NumPy is slow to spell one."""
    return str(dtype)


def is_inexact(dtype: DType) -> bool:
    return kind_of(dtype) in ("floating", "complex")


def matches(dtype: DType, wanted: DType | str) -> bool:
    """Whether `dtype` is `wanted`, or belongs to the group of that name."""
    if isinstance(wanted, str):
        return wanted in ("all", kind_of(dtype))
    return bool(dtype == wanted)


def in_order(dtypes: Iterable[DType]) -> tuple[DType, ...]:
    """Without repeats, and in an order that does not depend on where they came from."""
    names = list(_BY_NAME)
    return tuple(sorted(set(dtypes), key=lambda dtype: names.index(dtype.name)))


@functools.cache
def real_part(dtype: DType) -> DType:
    """The dtype of each half of a complex dtype; any other dtype as it is."""
    if kind_of(dtype) != "complex":
        return dtype
    halves = {"complex32": "float16", "bcomplex32": "bfloat16"}
    return np.dtype(halves.get(dtype.name) or np.finfo(dtype).dtype)


@functools.cache
def in_precision_of(dtype: DType, case: DType) -> DType:
    """What `dtype` becomes in a case: real stays real, and complex stays complex."""
    if not (is_inexact(dtype) and is_inexact(case)):
        return dtype
    if kind_of(dtype) == "floating":
        return real_part(case)
    if kind_of(case) == "complex":
        return case
    return np.dtype("complex128" if case.itemsize >= 8 else "complex64")


def widened(dtype: DType) -> DType:
    """float64 or complex128 for a narrower inexact dtype; any other dtype as it is."""
    wide = _WIDE.get(kind_of(dtype))
    return wide if wide is not None and dtype.itemsize <= wide.itemsize else dtype
