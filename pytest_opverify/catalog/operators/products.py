"""Matrix products and their kin."""

from __future__ import annotations

import numpy as np

from pytest_opverify.catalog.declaration import NUMERIC, REAL, Call, Operator, X
from pytest_opverify.core.dtypes import Array


def _terms(*shape: int) -> X:
    """Sums of their products fit in eight bits."""
    return X(*shape, ints=(-3, 4))


def _einsum(subscripts: str, x: Array, y: Array) -> Array:
    return np.asarray(np.einsum(subscripts, x, y))


def _vecdot(x: Array, y: Array) -> Array:
    if x.shape[-1] != y.shape[-1]:
        raise ValueError("the last axis is not broadcast")
    return np.asarray((np.conj(x) * y).sum(-1))


def _linear(x: Array, weight: Array, bias: Array) -> Array:
    if bias.shape != weight.shape[1:]:
        raise ValueError("each column needs a bias")
    return np.asarray(x @ weight + bias)


OPERATORS = [
    Operator(
        "matmul",
        np.matmul,
        [
            Call(_terms(5, 9), _terms(9, 7)),
            Call(_terms(2, 1, 3, 9), _terms(4, 9, 7)),
            Call(_terms(5, 9), _terms(9)),
        ],
        NUMERIC,
    ),
    Operator("bmm", np.matmul, [Call(X(2, 5, 9), X(2, 9, 7))]),
    Operator(
        "einsum",
        _einsum,
        [Call("bij,bkj->bik", X(2, 5, 9), X(2, 7, 9)), Call("ii,ij->j", X(4, 4), X(4, 7))],
    ),
    Operator("tensordot", np.tensordot, [Call(X(5, 3, 9), X(9, 7), axes=1)]),
    Operator("vecdot", _vecdot, [Call(X(3, 9), X(3, 9))], "floating complex"),
    Operator("outer", np.outer, [Call(_terms(5), _terms(9))], REAL),
    Operator("kron", np.kron, [Call(X(2, 3), X(4, 5))]),
    Operator("linear", _linear, [Call(X(5, 9), X(9, 7), X(7))]),
    Operator("trace", np.trace, [Call(X(5, 7))]),
]
