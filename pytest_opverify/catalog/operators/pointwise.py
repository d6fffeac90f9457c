"""Operators that work on each element alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pytest_opverify.catalog.declaration import (
    ANY,
    BITS,
    FLOATING,
    INEXACT,
    INTEGER,
    NUMERIC,
    ORDERED,
    REAL,
    Call,
    Operator,
    Range,
    X,
    binary,
    special,
    unary,
)
from pytest_opverify.core.dtypes import Array, DType

_DIVISOR = {"low": 0.5, "high": 2, "ints": (1, 10)}
_SMALL = {"ints": (-11, 12)}
_SHIFT = {"ints": (0, 4)}


def _shifts(dtype: DType) -> dict[int, Range]:
    """C leaves a shift by the type's width or more undefined."""
    return {1: (0, 8 * dtype.itemsize - 1)}


def _lcm(x: Array, y: Array) -> Array:
    """It takes floats too, by which `op.explore` tells where the result overflows."""
    if x.dtype.kind != "f":
        return np.asarray(np.lcm(x, y))
    # A float has lost the factors of a larger integer, so there may be none in common.
    whole = (np.where(np.abs(value) < 2**53, value, 1).astype(np.int64) for value in (x, y))
    return np.asarray(np.abs(x * y) / np.maximum(np.gcd(*whole), 1))


def _nextafter(x: Array, y: Array, dtype: DType) -> Array:
    return np.asarray(np.nextafter(x.astype(dtype), y.astype(dtype)), np.float64)


# Arithmetic, rounding, bits, and the elementary functions.
ELEMENTWISE = [
    unary("abs", np.abs, NUMERIC, aliases="absolute"),
    unary("negative", np.negative, NUMERIC, aliases="neg"),
    unary("positive", np.positive, NUMERIC),
    unary("sign", np.sign, REAL, smooth=False),
    unary("square", np.square, NUMERIC),
    unary("reciprocal", np.reciprocal, INEXACT, low=0.25),
    unary("sqrt", np.sqrt, low=0.1),
    unary("rsqrt", lambda x: 1 / np.sqrt(x), low=0.1),
    binary("add", np.add, NUMERIC),
    binary("subtract", np.subtract, NUMERIC),
    binary("multiply", np.multiply, NUMERIC, _SMALL, _SMALL),
    binary("divide", np.divide, INEXACT, y=_DIVISOR),
    binary("floor_divide", np.floor_divide, REAL, y=_DIVISOR, smooth=False),
    binary("remainder", np.remainder, REAL, y=_DIVISOR, aliases="mod"),
    binary("fmod", np.fmod, REAL, y=_DIVISOR),
    binary("pow", np.power, REAL, {"low": 0.25, "ints": (-4, 5)}, _SHIFT, aliases="power"),
    Operator("pow_scalar", np.power, [Call(X(4, 37), 3), Call(X(4, 37, low=0.25), -1.5)]),
    binary("hypot", np.hypot),
    binary("copysign", np.copysign),
    binary("nextafter", _nextafter, smooth=False, steps=True),
    binary("maximum", np.maximum, REAL),
    binary("minimum", np.minimum, REAL),
    binary("fmax", np.fmax, REAL),
    binary("fmin", np.fmin, REAL),
    binary("gcd", np.gcd, INTEGER),
    binary("lcm", _lcm, INTEGER, _SMALL, _SMALL),
    Operator(
        "clip",
        lambda x, min, max: np.clip(x, min, max),
        [Call(X(3, 37, low=-2, high=4, ints=(-3, 6)), min=1, max=3)],
        REAL,
    ),
    unary("ceil", np.ceil, smooth=False),
    unary("floor", np.floor, smooth=False),
    unary("round", np.rint, smooth=False, aliases="rint"),
    unary("trunc", np.trunc, smooth=False),
    unary("exp", np.exp),
    unary("expm1", np.expm1),
    unary("log", np.log, low=0.1),
    unary("log1p", np.log1p, low=-0.9),
    unary("log2", np.log2, low=0.1),
    unary("log10", np.log10, low=0.1),
    binary("logaddexp", np.logaddexp),
    unary("sin", np.sin),
    unary("cos", np.cos),
    unary("tan", np.tan, low=-1.4, high=1.4),
    unary("asin", np.arcsin, low=-0.9, high=0.9, aliases="arcsin"),
    unary("acos", np.arccos, low=-0.9, high=0.9, aliases="arccos"),
    unary("atan", np.arctan, aliases="arctan"),
    binary("atan2", np.arctan2, aliases="arctan2"),
    unary("sinh", np.sinh),
    unary("cosh", np.cosh),
    unary("tanh", np.tanh),
    unary("asinh", np.arcsinh, aliases="arcsinh"),
    unary("acosh", np.arccosh, low=1.1, aliases="arccosh"),
    unary("atanh", np.arctanh, low=-0.9, high=0.9, aliases="arctanh"),
    unary("conj", np.conj, "complex", aliases="conjugate"),
    unary("real", np.real, "complex"),
    unary("imag", np.imag, "complex"),
    binary("bitwise_and", np.bitwise_and, BITS),
    binary("bitwise_or", np.bitwise_or, BITS),
    binary("bitwise_xor", np.bitwise_xor, BITS),
    unary("bitwise_invert", np.invert, BITS, aliases="invert bitwise_not"),
    binary(
        "bitwise_left_shift", np.left_shift, INTEGER, _SMALL, _SHIFT,
        domain=_shifts, aliases="left_shift",
    ),
    binary(
        "bitwise_right_shift", np.right_shift, INTEGER, y=_SHIFT,
        domain=_shifts, aliases="right_shift",
    ),
]  # fmt: skip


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


# Comparisons, tests of single values, and logic.
COMPARISON = [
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


_POSITIVE = {"low": 0.5, "high": 4}
# Below zero, the integral that defines them diverges.
_GAMMA: dict[str, Any] = {"domain": {0: (0, None), 1: (0, None)}, "no_grad": (0,)}


def _gammaln(x: Array) -> Array:
    """SciPy overflows at subnormal numbers, and departs from C at minus infinity."""
    finite = np.where(np.abs(x) < 1e-300, -np.log(np.abs(x)), special.gammaln(x))
    return np.where(np.isinf(x), np.inf, finite)


def _bessel(x: Array, scaled: Array) -> Array:
    """SciPy's `i0` and `i1` overflow before their results do, and are NaN at infinity."""
    half = np.exp(np.abs(x) / 2)
    return np.where(np.isinf(x), np.copysign(np.inf, scaled), scaled * half * half)


# Special functions.
SPECIAL = [
    unary("erf", special.erf),
    unary("erfinv", special.erfinv, low=-0.9, high=0.9),
    unary("gammaln", _gammaln, low=0.2, high=6, aliases="lgamma"),
    unary("digamma", special.digamma, low=0.2, high=6, aliases="psi"),
    binary("gammainc", special.gammainc, x=_POSITIVE, y=_POSITIVE, **_GAMMA),
    binary("gammaincc", special.gammaincc, x=_POSITIVE, y=_POSITIVE, **_GAMMA),
    unary("expit", special.expit, aliases="sigmoid"),
    unary("logit", special.logit, low=0.1, high=0.9),
    unary("i0", lambda x: _bessel(x, special.i0e(x))),
    unary("i0e", special.i0e),
    unary("i1", lambda x: _bessel(x, special.i1e(x))),
    unary("i1e", special.i1e),
    unary("sinc", np.sinc),
]
