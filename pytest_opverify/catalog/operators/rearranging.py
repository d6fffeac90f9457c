"""Operators that reduce, search, move or create values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pytest_opverify.catalog.declaration import (
    ANY,
    FLOATING,
    NUMERIC,
    ORDERED,
    REAL,
    Call,
    Operator,
    X,
    distinct_indices,
    indices,
    mask,
    special,
)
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


# Reductions and scans.
STATISTICS = [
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

    def ref(x: Array) -> Any:
        if "inverse" in extras and x.ndim > 1:
            raise ValueError("whether the inverse is flat is left open")
        return np.unique(x, equal_nan=False, **wanted)  # type: ignore[call-overload]

    return Operator(name, ref, [Call(X(37, **_FEW_VALUES))], REAL, smooth=False, aliases=aliases)


# Searching, sorting and sets.
SEARCHING = [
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


def _move(name: str, ref: Callable[..., Any], *calls: Call, aliases: str = "") -> Operator:
    return Operator(name, ref, list(calls), ANY, aliases=aliases)


def _broadcast_to(x: Array, copies: int) -> Array:
    return np.broadcast_to(x, (copies, *x.shape[:-1], 5))


def _unstack(x: Array, axis: int) -> list[Array]:
    if x.shape[axis] > 40:
        raise ValueError("each output is a tensor of its own")
    return list(np.moveaxis(x, axis, 0))


# Operators that only move values.
MANIPULATION = [
    _move("broadcast_arrays", np.broadcast_arrays, Call(X(3, 1, 7), X(4, 1))),
    _move("broadcast_to", _broadcast_to, Call(X(3, 7, 1), copies=2), aliases="expand"),
    _move(
        "concat",
        np.concatenate,
        Call([X(3, 7), X(3, 4)], axis=1),
        Call([X(2, 7), X(1, 7), X(4, 7)], axis=0),
        aliases="concatenate",
    ),
    _move("stack", np.stack, Call([X(3, 7), X(3, 7)], axis=1)),
    _move("unstack", _unstack, Call(X(3, 7), axis=0)),
    _move("expand_dims", np.expand_dims, Call(X(3, 7), axis=1), aliases="unsqueeze"),
    _move("squeeze", np.squeeze, Call(X(3, 1, 7), axis=1)),
    _move("reshape", lambda x, shape: x.reshape(shape), Call(X(3, 4, 7), shape=(2, -1))),
    _move("flip", np.flip, Call(X(3, 7), axis=1), Call(X(3, 7), axis=0)),
    _move("roll", np.roll, Call(X(3, 7), shift=-2, axis=1), Call(X(3, 7), shift=4, axis=0)),
    _move("moveaxis", np.moveaxis, Call(X(3, 4, 7), source=0, destination=2)),
    _move("permute_dims", np.transpose, Call(X(3, 4, 7), axes=(2, 0, 1)), aliases="transpose"),
    _move("repeat", np.repeat, Call(X(3, 7), repeats=2, axis=1), aliases="repeat_interleave"),
    _move("tile", np.tile, Call(X(3, 7), reps=(2, 3))),
    _move("tril", np.tril, Call(X(5, 7), k=1)),
    _move("triu", np.triu, Call(X(5, 7), k=-1)),
    _move("diagonal", np.diagonal, Call(X(5, 7), offset=1), Call(X(37, 33), offset=-1)),
    _move("pad", np.pad, Call(X(3, 7), pad_width=((1, 0), (1, 2)))),
]


_TERMS: dict[str, Any] = {"ints": (-9, 10)}


def _require_lines(x: Array, index: Array, axis: int) -> None:
    """NumPy would broadcast these, and other frameworks would not."""
    if np.delete(x.shape, axis).tolist() != np.delete(index.shape, axis).tolist():
        raise ValueError("the indices need one line for each of the input's")


def _take(x: Array, index: Array, axis: int) -> Array:
    if (index >= x.shape[axis]).any():  # NumPy does not look where the result is empty.
        raise IndexError("an index is out of range")
    return np.take(x, index, axis)


def _take_along_axis(x: Array, index: Array, axis: int) -> Array:
    _require_lines(x, index, axis)
    return np.take_along_axis(x, index, axis)


def _gather_nd(x: Array, index: Array) -> Array:
    if index.shape[-1] != 2 or (index >= x.shape[:2]).any():
        raise IndexError("each row must name an element of the first two axes")
    return np.asarray(x[index[:, 0], index[:, 1]])


def _targets(x: Array, index: Array, values: Array, axis: int) -> tuple[Array, ...]:
    _require_lines(x, index, axis)
    if index.shape != values.shape:
        raise ValueError("each value needs an index")
    grid: list[Array] = list(np.indices(index.shape))
    grid[axis] = index
    return tuple(grid)


def _put_along_axis(x: Array, index: Array, values: Array, axis: int) -> Array:
    if (np.diff(np.sort(index, axis), axis=axis) == 0).any():
        raise ValueError("which of two values for one element wins is left open")
    result = x.copy()
    result[_targets(x, index, values, axis)] = values
    return result


def _scatter_add(x: Array, index: Array, values: Array, axis: int) -> Array:
    result = x.copy()
    np.add.at(result, _targets(x, index, values, axis), values)
    return result


def _index_add(x: Array, index: Array, values: Array) -> Array:
    if values.shape != (*index.shape, *x.shape[1:]) or (index >= len(x)).any():
        raise IndexError("each row of values needs the index of a row")
    result = x.copy()
    np.add.at(result, index, values)
    return result


def _extract(condition: Array, x: Array) -> Array:
    if condition.shape != x.shape:
        raise ValueError("the mask needs the input's shape")
    return np.asarray(x[condition])


_PUT = Call(X(3, 9), distinct_indices(3, 5), X(3, 5), axis=1)
_ADD = Call(X(3, 9, **_TERMS), indices(3, 7, below=9), X(3, 7, **_TERMS), axis=1)

# Gather and scatter. Every index is in range, and none is negative.
INDEXING = [
    Operator(
        "take",
        _take,
        [Call(X(5, 9), indices(7, below=5), axis=axis) for axis in (0, 1)],
        ANY,
        aliases="index_select",
    ),
    Operator(
        "take_along_axis",
        _take_along_axis,
        [Call(X(3, 9), indices(3, 7, below=9), axis=1)],
        ANY,
        aliases="gather",
    ),
    Operator("gather_nd", _gather_nd, [Call(X(4, 5, 9), indices(7, 2, below=4))], ANY),
    Operator("put_along_axis", _put_along_axis, [_PUT], ANY, aliases="scatter"),
    Operator("scatter_add", _scatter_add, [_ADD], NUMERIC),
    Operator(
        "index_add",
        _index_add,
        [Call(X(5, 9, **_TERMS), indices(7, below=5), X(7, 9, **_TERMS))],
        NUMERIC,
    ),
    Operator(
        "extract",
        _extract,
        [Call(mask(3, 9), X(3, 9)), Call(mask(9, 17), X(9, 17))],
        ANY,
        aliases="masked_select",
    ),
    Operator(
        "embedding",
        lambda index, table: _take(table, index, 0),
        [Call(indices(2, 7, below=5), X(5, 9))],
    ),
]


# Operators that make a tensor from values, coordinates or a tensor array.
CREATION = [
    Operator("assign", np.copy, [Call(X(3, 7))], ANY, aliases="copy"),
    # The values reach the kernel as an attribute, or as Python numbers.
    Operator("assign_value", np.copy, [Call(X(2, 5))], ANY, smooth=False),
    Operator("meshgrid", lambda x, y: np.meshgrid(x, y, indexing="ij"), [Call(X(5), X(7))], ANY),
    Operator("argwhere", np.argwhere, [Call(X(4, 13))], "bool", aliases="where_index"),
    Operator(
        "tensor_array_to_tensor",
        np.concatenate,
        [Call([X(3, 7), X(2, 7)], axis=0)],
        ANY,
        smooth=False,
    ),
]
