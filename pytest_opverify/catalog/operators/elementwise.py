"""Arithmetic, rounding, bits, and the elementary functions."""

from __future__ import annotations

import numpy as np

from pytest_opverify.catalog.declaration import (
    BITS,
    INEXACT,
    INTEGER,
    NUMERIC,
    REAL,
    Call,
    Operator,
    Range,
    X,
    binary,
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


OPERATORS = [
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
