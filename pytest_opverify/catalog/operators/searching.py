"""Searching, sorting and sets."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pytest_opverify.catalog.declaration import ANY, ORDERED, REAL, Call, Operator, X, mask
from pytest_opverify.core.dtypes import Array


def _whole(x: Array) -> Array:
    return np.round(x.astype(np.float64))


def _sorted(x: Array) -> Array:
    return np.sort(x.astype(np.float64))


_ALONG = [Call(X(4, 13), axis=1), Call(X(4, 13), axis=0)]
_FEW_VALUES: dict[str, Any] = {"low": -2, "high": 2, "ints": (-2, 3), "then": _whole}


def _searchsorted(x: Array, values: Array, side: Any) -> Array:
    if not (x[:-1] <= x[1:]).all() or (x != x).any():
        raise ValueError("the first argument must be sorted")
    return np.asarray(np.searchsorted(x, values, side))


def _top_k(x: Array, k: int) -> Array:
    """Only the values: which of two equal elements is taken is left open."""
    if k > x.shape[-1]:
        raise ValueError("k exceeds the length")
    return np.sort(x)[..., : -k - 1 : -1]


def _unique(name: str, *extras: str, aliases: str = "") -> Operator:
    """The values are sorted, and as in the array API no NaN equals another."""
    wanted = {f"return_{extra}": True for extra in extras}
    ref = functools.partial(np.unique, equal_nan=False, **wanted)
    return Operator(name, ref, [Call(X(37, **_FEW_VALUES))], REAL, smooth=False, aliases=aliases)


OPERATORS = [
    Operator("argmax", np.argmax, _ALONG, REAL, smooth=False),
    Operator("argmin", np.argmin, _ALONG, REAL, smooth=False),
    Operator("nonzero", np.nonzero, [Call(X(4, 13, **_FEW_VALUES))], ORDERED, smooth=False),
    Operator(
        "count_nonzero",
        np.count_nonzero,
        [Call(X(4, 13, **_FEW_VALUES), axis=axis) for axis in (1, 0)],
        ORDERED,
        smooth=False,
    ),
    Operator(
        "searchsorted",
        _searchsorted,
        [Call(X(21, then=_sorted), X(13), side=side) for side in ("left", "right")],
        REAL,
        smooth=False,
    ),
    Operator(
        "where",
        np.where,
        [Call(mask(3, 37), X(3, 37), X(3, 37)), Call(mask(4, 1), X(3, 1, 5), X(4, 5))],
        ANY,
    ),
    Operator("sort", np.sort, _ALONG, REAL),
    Operator("argsort", lambda x, axis: np.argsort(x, axis, "stable"), _ALONG, REAL, smooth=False),
    Operator("top_k", _top_k, [Call(X(4, 13), k=3)], REAL, aliases="topk"),
    _unique("unique_values", aliases="unique"),
    _unique("unique_counts", "counts"),
    _unique("unique_inverse", "inverse"),
    _unique("unique_all", "index", "inverse", "counts"),
    Operator(
        "isin",
        np.isin,
        [
            Call(X(3, 37, **_FEW_VALUES), X(4, **_FEW_VALUES)),
            # 2 is never a member here, so the result has both answers.
            Call(X(3, 37, **_FEW_VALUES), X(4, ints=(0, 2), then=_whole)),
        ],
        REAL,
        smooth=False,
    ),
]
