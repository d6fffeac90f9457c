"""Reductions and scans."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pytest_opverify.catalog.declaration import FLOATING, NUMERIC, REAL, Call, Operator, X
from pytest_opverify.catalog.operators.scipy_special import special
from pytest_opverify.core.dtypes import Array

# Products of these neither vanish nor overflow.
_FACTORS: dict[str, Any] = {"low": 0.7, "high": 1.3, "ints": (1, 3)}


def _reduction(
    name: str, ref: Callable[..., Any], dtypes: str = FLOATING, aliases: str = "", **data: Any
) -> Operator:
    """Along rows, along columns, and of everything: three kernels on most devices."""
    x, small = X(4, 6, **data), X(2, 3, **data)
    calls = [Call(x, axis=1), Call(x, axis=0), Call(small, axis=None)]
    return Operator(name, ref, calls, dtypes, aliases=aliases)


def _scan(
    name: str, ref: Callable[..., Any], dtypes: str = FLOATING, aliases: str = "", **data: Any
) -> Operator:
    x = X(4, 6, **data)
    return Operator(name, ref, [Call(x, axis=1), Call(x, axis=0)], dtypes, aliases=aliases)


def _logcumsumexp(x: Array, axis: int) -> Array:
    return np.logaddexp.accumulate(x, axis)


def _norm(x: Array, axis: int | None) -> Any:
    return np.sqrt((x * x).sum(axis))


OPERATORS = [
    _reduction("sum", np.sum, NUMERIC, ints=(-9, 10)),
    _reduction("prod", np.prod, REAL, **_FACTORS),
    _reduction("mean", np.mean),
    _reduction("max", np.max, REAL, "amax"),
    _reduction("min", np.min, REAL, "amin"),
    _reduction("var", np.var),
    _reduction("std", np.std),
    _reduction("nansum", np.nansum),
    _reduction("nanmean", np.nanmean),
    _reduction("logsumexp", special.logsumexp),
    _reduction("vector_norm", _norm, aliases="norm"),
    _scan("median", np.median),
    _scan("cumsum", np.cumsum, REAL, "cumulative_sum", ints=(-9, 10)),
    _scan("cumprod", np.cumprod, REAL, "cumulative_prod", **_FACTORS),
    _scan("cummax", np.maximum.accumulate, REAL),
    _scan("logcumsumexp", _logcumsumexp),
    _scan("diff", np.diff, REAL),
]
