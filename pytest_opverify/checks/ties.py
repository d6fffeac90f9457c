"""Tells indices that list equal values in another order from indices that are wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from pytest_opverify.checks.compare import Pair, identical
from pytest_opverify.checks.reference import Probe, quietly
from pytest_opverify.checks.tolerance.rounding import Function
from pytest_opverify.core.dtypes import Array, DType
from pytest_opverify.core.references import Operation


class _Compared:
    """Rounds nothing, and keeps what the reference sorts or compares."""

    wide: Collection[int] = ()

    def __init__(self) -> None:
        self.arrays: list[Array] = []

    def apply(
        self, operation: Operation, function: Function, operands: Sequence[Array]
    ) -> list[Array]:
        self.arrays += (array.copy() for array in operands if operation.kind == "jump")
        return function(list(operands))

    def cast(self, values: Array, dtype: DType | None) -> Array:
        return values


def differs_only_at_ties(pair: Pair, probe: Probe) -> bool:
    """Whether both point to equal values of an input, or of something that the reference sorts."""
    if pair.actual.dtype.kind not in "iu" or pair.actual.min() < min(pair.expected.min(), 0):
        return False
    with quietly():
        probe.rounded(probe.inputs, compared := _Compared())
    # An input of integers is only a key where nothing else is: it may be a mask or a list of ids.
    inputs = [probe.inputs[i] for i in probe.arguments.floating] or probe.inputs
    for keys in compared.arrays or inputs:
        for values, actual, expected, axis in _readings(keys, pair):
            with contextlib.suppress(IndexError, ValueError):
                left, right = (
                    np.take_along_axis(values, side, axis) for side in (actual, expected)
                )
                may_repeat = _repeats(expected, axis).any()
                if identical(left, right).all() and (
                    may_repeat or not _repeats(actual, axis).any()
                ):
                    return True
    return False


def _readings(keys: Array, pair: Pair) -> Iterator[tuple[Array, Array, Array, int]]:
    """Indices may run along one axis, which they keep or drop, or over the last axes at once."""
    actual, expected = pair.actual.astype(np.intp), pair.expected.astype(np.intp)
    for axis in range(keys.ndim):
        others = keys.shape[:axis] + keys.shape[axis + 1 :]
        if actual.shape[:axis] + actual.shape[axis + 1 :] == others and actual.ndim == keys.ndim:
            yield keys, actual, expected, axis
        elif actual.shape == others:
            yield keys, np.expand_dims(actual, axis), np.expand_dims(expected, axis), axis
        elif actual.shape[:axis] == keys.shape[:axis]:
            shape = (*keys.shape[:axis], -1)
            yield keys.reshape(shape), actual.reshape(shape), expected.reshape(shape), axis


def _repeats(indices: Array, axis: int) -> Array:
    return np.asarray(np.diff(np.sort(indices, axis), axis=axis) == 0)
