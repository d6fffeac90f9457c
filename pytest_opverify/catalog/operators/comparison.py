"""Comparisons, tests of single values, and logic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pytest_opverify.catalog.declaration import (
    ANY,
    FLOATING,
    ORDERED,
    REAL,
    Call,
    Operator,
    X,
    binary,
    unary,
)
from pytest_opverify.core.dtypes import Array


def _coarse(x: Array) -> Array:
    """So that operands are often equal, and always at the first element."""
    rounded = np.round(x.astype(complex if x.dtype.kind == "c" else float))
    rounded.flat[0] = 1
    return np.asarray(rounded)


def _with_specials(x: Array) -> Array:
    x.flat[:3] = (np.nan, np.inf, -np.inf)
    return x


def _one_row_of(value: bool) -> Callable[[Array], Array]:
    """So that `all` and `any` have both answers."""
    return lambda x: np.vstack([np.full_like(x[:1], value), x[1:]])


def _relation(name: str, ref: Callable[..., Any], dtypes: str = REAL) -> Operator:
    operand = {"low": -1.4, "high": 1.4, "ints": (-1, 2), "then": _coarse}
    return binary(name, ref, dtypes, operand, operand, smooth=False)


def _class_test(name: str, ref: Callable[..., Any]) -> Operator:
    return Operator(name, ref, [Call(X(3, 37, then=_with_specials))], smooth=False)


def _quantifier(name: str, ref: Callable[..., Any], value: bool) -> Operator:
    x = X(5, 11, then=_one_row_of(value))
    return Operator(name, ref, [Call(x, axis=1), Call(x, axis=0), Call(x, axis=None)], "bool")


OPERATORS = [
    _relation("equal", np.equal, ANY),
    _relation("not_equal", np.not_equal, ANY),
    _relation("less", np.less, ORDERED),
    _relation("less_equal", np.less_equal, ORDERED),
    _relation("greater", np.greater, ORDERED),
    _relation("greater_equal", np.greater_equal, ORDERED),
    _relation("isclose", np.isclose, FLOATING),
    _class_test("isfinite", np.isfinite),
    _class_test("isinf", np.isinf),
    _class_test("isnan", np.isnan),
    unary("signbit", np.signbit, smooth=False),
    binary("logical_and", np.logical_and, "bool"),
    binary("logical_or", np.logical_or, "bool"),
    binary("logical_xor", np.logical_xor, "bool"),
    unary("logical_not", np.logical_not, "bool"),
    _quantifier("all", np.all, True),
    _quantifier("any", np.any, False),
]
