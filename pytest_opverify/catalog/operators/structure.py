"""Operators that fill, slice, count, or pass values along the edges of a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pytest_opverify.catalog.declaration import (
    ANY,
    FLOATING,
    INEXACT,
    INTEGER,
    LIKE,
    NUMERIC,
    ORDERED,
    REAL,
    Call,
    Operator,
    X,
    fixed,
    indices,
    mask,
    plain,
    sized,
)
from pytest_opverify.core.dtypes import Array


def _made(
    name: str,
    make: Callable[..., Any],
    build: Callable[[int], tuple[Any, ...]],
    dtypes: str = REAL,
    **options: Any,
) -> Operator:
    """`build` gives the arguments of `make` for a length."""

    def ref(like: Array, *args: Any) -> Any:
        return np.asarray(make(*args)).astype(like.dtype)

    return sized(
        f"{name}_as",
        ref,
        lambda n: Call(LIKE, *build(n)),
        dtypes=dtypes,
        smooth=False,
        aliases=name,
        longest=100,
        **options,
    )


def _linspace(start: float, stop: float, count: int) -> Any:
    """Not NumPy's, which would hide from the error model that the sum cancels."""
    return start + np.arange(count) * ((stop - start) / (count - 1))


def _assigned(x: Array, where: Any, values: Any) -> Array:
    result = x.copy()
    result[where] = values
    return result


def _added(x: Array, where: Any, values: Array) -> Array:
    result = x.copy()
    np.add.at(result, where, values)
    return result


def _with_diagonal(x: Array, values: Any) -> Array:
    return _assigned(x, np.diag_indices(min(x.shape)), values)


def _move(
    name: str, ref: Callable[..., Any], build: Callable[[int], Call], **options: Any
) -> Operator:
    return sized(name, ref, build, **{"dtypes": ANY, **options})


_INDEX_TYPES = "int32 int64"

# Those named `_as` take a dtype and a device from their first argument.
FILLING = [
    _made("arange", np.arange, lambda n: (3, n + 4, 2)),
    _made("linspace", _linspace, lambda n: (-1.5, 4.0, n + 1), FLOATING),
    _made(
        "logspace", lambda *args: 10 ** _linspace(*args), lambda n: (-1.5, 2.0, n + 1), FLOATING,
    ),
    _made("eye", np.eye, lambda n: (7, n)),
    _made("full", np.full, lambda n: ((3, n), 7), NUMERIC),
    _made(
        "tril_indices", lambda rows, columns, k: np.tril_indices(rows, k, columns),
        lambda n: (7, n, -1), _INDEX_TYPES,
    ),
    _made(
        "triu_indices", lambda rows, columns, k: np.triu_indices(rows, k, columns),
        lambda n: (7, n + 1, 1), _INDEX_TYPES,
    ),
    _move("full_like", np.full_like, lambda n: Call(X(3, n), 7), dtypes=NUMERIC, smooth=False),
    _move(
        "fill", np.full_like, lambda n: Call(X(3, n), 7), dtypes=NUMERIC, smooth=False,
        in_place=(0,),
    ),
    _move(
        "fill_diagonal", _with_diagonal, lambda n: Call(X(n + 1, n + 3), 7), dtypes=REAL,
        smooth=False, in_place=(0,), longest=130,
    ),
    _move(
        "diagonal_scatter", _with_diagonal, lambda n: Call(X(n, n + 2), X(n)), no_grad=(1,),
        longest=130,
    ),
    _move("diag", np.diag, lambda n: Call(X(n), 1), longest=130),
    _move(
        "diag_embed", lambda x: np.stack([np.diag(row) for row in x]), lambda n: Call(X(3, n)),
        smooth=False, longest=130,
    ),
    _move(
        "one_hot", lambda x, classes: (x[:, None] == np.arange(classes)).astype(np.int64),
        lambda n: Call(X(7, ints=(0, n + 1)), n + 1), dtypes="int64",
    ),
    plain(
        "cast_from", lambda like, x: x.astype(like.dtype),
        Call(LIKE, X(3, 37, ints=(0, 100), dtype="int64")), dtypes=NUMERIC, smooth=False,
        domain={1: (0, 100)}, aliases="cast",
    ),
    _move(
        "cast_to_int32", lambda x: x.astype(np.int32), lambda n: Call(X(3, n, low=-99, high=99)),
        dtypes=ORDERED, smooth=False,
    ),
]  # fmt: skip


def _rows(count: int) -> X:
    return indices(count, below=4)


def _terms(*shape: int) -> X:
    return X(*shape, ints=(-9, 10))


_SOME_ROWS = np.array([3, 0, 2])

SLICING = [
    _move("flatten", lambda x: x.reshape(len(x), -1), lambda n: Call(X(3, 4, n))),
    _move("view_as_rows", lambda x: x.reshape(-1, x.shape[-1]), lambda n: Call(X(3, 4, n))),
    _move("split", lambda x, count: np.split(x, count, 1), lambda n: Call(X(4, 3 * n), 3)),
    _move(
        "split_sizes", lambda x, sizes: np.split(x, np.cumsum(sizes)[:-1], 1),
        lambda n: Call(X(4, n + 3), (1, n, 2)),
    ),
    _move("unbind", list, lambda n: Call(X(3, n))),
    _move(
        "slice_columns", lambda x, start, stop: x[:, start:stop],
        lambda n: Call(X(4, n + 3), 1, -2), aliases="slice",
    ),
    _move(
        "stride_columns", lambda x, start, stop, step: x[:, start:stop:step],
        lambda n: Call(X(4, n + 3), 1, -1, 2), aliases="strided_slice",
    ),
    _move(
        "crop", lambda x, shape, at: x[at[0] :, at[1] :][: shape[0], : shape[1]],
        lambda n: Call(X(4, n + 3), (2, n), (1, 2)),
    ),
    _move(
        "sliding_windows", lambda x, size, step: sliding_window_view(x, size, 1)[:, ::step],
        lambda n: Call(X(4, n + 3), 3, 2), aliases="tensor_unfold",
    ),
    _move(
        "expand_as", lambda x, y: np.broadcast_to(x, y.shape), lambda n: Call(X(4, 1), X(3, 4, n)),
        no_grad=(1,),
    ),
    _move(
        "sum_as", lambda x, y: x.sum((0, 2))[:, None], lambda n: Call(X(3, 4, n), X(4, 1)),
        dtypes=INEXACT, no_grad=(1,), aliases="reduce_as",
    ),
    _move(
        "repeat_each", lambda x, counts: x.repeat(counts, 0),
        lambda n: Call(X(4, n), np.array([2, 0, 3, 1])),
    ),
    _move("gather_rows", lambda x, index: x[index], lambda n: Call(X(4, n), _rows(7))),
    _move(
        "index_sample", lambda x, index: np.take_along_axis(x, index, 1),
        lambda n: Call(X(3, n), indices(3, 7, below=n)),
    ),
    _move(
        "multiplex", lambda arrays, index: np.stack(arrays)[index, np.arange(len(index))],
        lambda n: Call([X(7, n)] * 4, _rows(7)),
    ),
    _move("scatter_rows", _assigned, lambda n: Call(X(4, n), _SOME_ROWS, X(3, n))),
    _move(
        "scatter_nd_add", lambda x, index, values: _added(x, tuple(index.T), values),
        lambda n: Call(_terms(4, 5, n), indices(7, 2, below=4), _terms(7, n)), dtypes=NUMERIC,
    ),
    _move(
        "index_put", _assigned,
        lambda n: Call(X(4, 5, n), (_SOME_ROWS, np.array([1, 4, 1])), X(3, n)),
    ),
    _move(
        "set_columns", lambda x, values: _assigned(x, np.s_[:, 1::2], values),
        lambda n: Call(X(4, 2 * n), X(4, n)), smooth=False, aliases="set_value_with_tensor",
    ),
    _move(
        "fill_columns", lambda x, value: _assigned(x, np.s_[:, 1::2], value),
        lambda n: Call(X(4, 2 * n), 1), smooth=False, aliases="set_value",
    ),
    plain(
        "masked_fill", lambda x, where, value: np.where(where, value, x),
        Call(X(3, 37), mask(3, 37), 7), dtypes=NUMERIC,
    ),
]  # fmt: skip


def _whole(*shape: int, low: int = -2) -> X:
    return X(
        *shape, low=low, high=low + 5, ints=(low, low + 5), then=lambda x: np.floor(x.astype(float))
    )


def _mode(x: Array) -> Any:
    """Only the value. In each row of the calls, one is the most frequent."""
    return np.take_along_axis(x, (x[:, None] == x[..., None]).sum(-1).argmax(-1)[:, None], 1)[:, 0]


def _runs(x: Array) -> Any:
    is_first = np.append(True, x[1:] != x[:-1])
    run = is_first.cumsum() - 1
    return x[is_first], run, np.bincount(run)


def _shard_index(x: Array, count: int, shards: int, shard: int) -> Any:
    size = -(-count // shards)
    return np.where(x // size == shard, x % size, -1)


def _with_gaps(x: Array) -> Array:
    """Each row keeps an odd number of values, and so has one median."""
    return _assigned(x, np.s_[:, 1:4:2], np.nan)


def _with_majority(x: Array) -> Array:
    return _assigned(x, np.s_[:, ::2], x[:, :1])


def _comparison(name: str, ref: Callable[..., Any], dtypes: str) -> Operator:
    ramp, other = X(37, then=lambda _: np.arange(37)), X(37, then=lambda _: np.arange(37) % 36)
    calls = Call(ramp, ramp), Call(ramp, other)
    return fixed(name, ref, *calls, dtypes=dtypes, smooth=False)


_ALONG = [Call(X(4, 13), axis=axis) for axis in (1, 0)]

COUNTING = [
    plain("cummin", np.minimum.accumulate, *_ALONG, dtypes=REAL),
    # Unlike `max` and `min`, these need not share a gradient among equal values.
    plain("reduce_max", np.max, *_ALONG, dtypes=REAL),
    plain("reduce_min", np.min, *_ALONG, dtypes=REAL),
    plain("mean_all", np.mean, Call(X(3, 37))),
    plain(
        "kth_value", lambda x, k: np.sort(x)[..., k - 1], Call(X(4, 13), k=3), dtypes=REAL,
        aliases="kthvalue",
    ),
    sized(
        "most_frequent", _mode, lambda n: Call(X(4, 2 * n + 1, then=_with_majority)), dtypes=REAL,
        smooth=False, longest=130, aliases="mode",
    ),
    sized(
        "nanmedian", np.nanmedian, lambda n: Call(X(4, 2 * n + 3, then=_with_gaps), 1), smooth=False
    ),
    sized(
        "histogram_counts", lambda x, bins, low, high: np.histogram(x, bins, (low, high))[0],
        lambda n: Call(X(7, n, low=-5, high=5, then=lambda x: x // 0.25 / 4), 8, -4, 4),
        longest=130, smooth=False, aliases="histogram",
    ),
    sized("bincount", np.bincount, lambda n: Call(_whole(7 * n, low=0)), dtypes=INTEGER),
    sized(
        "unique_consecutive", _runs, lambda n: Call(_whole(7 * n, low=0)), dtypes=REAL, smooth=False
    ),
    sized(
        "shard_index", _shard_index, lambda n: Call(X(7 * n, 1, ints=(0, 20)), 20, 3, 1),
        dtypes=_INDEX_TYPES,
    ),
    _comparison("allclose", np.allclose, FLOATING),
    _comparison("array_equal", np.array_equal, REAL),
    sized(
        "trunc_divide", lambda x, y: np.trunc(x / y).astype(x.dtype),
        lambda n: Call(X(7, n, low=-9, high=9), X(7, n, low=0.5, high=2, ints=(1, 10))),
        dtypes=REAL, smooth=False,
    ),
    sized(
        "top_k_accuracy", lambda scores, guesses, labels: (guesses == labels).any(1).mean(),
        lambda n: Call(X(n + 40, 2), indices(n + 40, 2, below=4), indices(n + 40, 1, below=4)),
        dtypes="float32", smooth=False, aliases="accuracy",
    ),
    fixed(
        "increment", np.add, Call(X(1, ints=(0, 9)), 2), dtypes=REAL, smooth=False, in_place=(0,)
    ),
    _move(
        "shape_of", lambda x: np.array(x.shape, np.int64), lambda n: Call(X(3, 4, n)), smooth=False
    ),
    _move("numel", lambda x: np.int64(x.size), lambda n: Call(X(3, n)), smooth=False),
]  # fmt: skip


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "mean": np.mean,
    "max": np.max,
    "min": np.min,
}


def _grouped(x: Array, groups: Array, reduce: str, count: int | None = None) -> Any:
    """An empty group gives zeros."""
    parts = [x[groups == group] for group in range(count or groups.max() + 1)]
    return np.stack(
        [_REDUCTIONS[reduce](part, 0) if len(part) else np.zeros_like(x[0]) for part in parts]
    )


def _graph(name: str, ref: Callable[..., Any], build: Callable[[int], tuple[Any, ...]]) -> Operator:
    others = (Call(*build(3), reduce) for reduce in ("mean", "max", "min"))
    return sized(name, ref, lambda n: Call(*build(n), "sum"), *others, dtypes="float32 float64")


# The first edge is there twice, and the last node gets none.
_EDGES = (np.array([1, 0, 2, 1, 4, 3, 2, 0, 4]), np.array([0, 1, 1, 0, 2, 2, 3, 3, 1]))

GRAPHS = [
    _graph("segment_reduce", _grouped, lambda n: (X(7, n), np.array([0, 0, 0, 1, 2, 2, 3]))),
    _graph(
        "send_u_recv",
        lambda x, source, target, reduce: _grouped(x[source], target, reduce, len(x)),
        lambda n: (X(5, n), *_EDGES),
    ),
    _graph(
        "send_ue_recv",
        lambda x, edges, source, target, reduce: _grouped(
            x[source] * edges, target, reduce, len(x)
        ),
        lambda n: (X(5, n), X(9, n), *_EDGES),
    ),
    sized(
        "send_uv",
        lambda x, y, source, target: x[source] * y[target],
        lambda n: Call(X(5, n), X(5, n), *_EDGES),
    ),
]
