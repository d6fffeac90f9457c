"""Operators that only move values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pytest_opverify.catalog.declaration import ANY, Call, Operator, X
from pytest_opverify.core.dtypes import Array


def _move(name: str, ref: Callable[..., Any], *calls: Call, aliases: str = "") -> Operator:
    return Operator(name, ref, list(calls), ANY, aliases=aliases)


def _broadcast_to(x: Array, copies: int) -> Array:
    return np.broadcast_to(x, (copies, *x.shape[:-1], 5))


def _unstack(x: Array, axis: int) -> list[Array]:
    if x.shape[axis] > 40:
        raise ValueError("each output is a tensor of its own")
    return list(np.moveaxis(x, axis, 0))


OPERATORS = [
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
