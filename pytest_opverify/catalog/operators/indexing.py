"""Gather and scatter. Every index is in range, and none is negative."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytest_opverify.catalog.declaration import (
    ANY,
    NUMERIC,
    Call,
    Operator,
    X,
    distinct_indices,
    indices,
    mask,
)
from pytest_opverify.core.dtypes import Array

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

OPERATORS = [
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
