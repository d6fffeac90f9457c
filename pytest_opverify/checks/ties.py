"""Tells indices that list equal values in another order from indices that are wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from pytest_opverify.checks.compare import Pair, identical
from pytest_opverify.checks.reference import Probe, quietly
from pytest_opverify.checks.tolerance.rounding import Function
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.dtypes import Array, DType
from pytest_opverify.core.references import Operation


class _Sorted:
    """Rounds nothing, and keeps what the reference sorts, or takes the argmax of."""

    wide: Collection[int] = ()

    def __init__(self) -> None:
        self.arrays: list[Array] = []

    def apply(
        self, operation: Operation, function: Function, operands: Sequence[Array]
    ) -> list[Array]:
        results = function(list(operands))
        for result in results if operation.kind == "jump" else ():
            if result.dtype.kind in "iu":  # Indices, unless it is a cast.
                self.arrays += (
                    a.copy() for a in operands if not np.array_equal(np.trunc(a), result)
                )
        return results

    def cast(self, values: Array, dtype: DType | None) -> Array:
        return values


def differs_only_at_ties(pair: Pair, given: Arguments, probe: Probe | None) -> bool:
    """Whether both point to equal values of what the reference sorts, or else of the inputs."""
    if pair.actual.dtype.kind not in "iu" or pair.actual.min() < min(pair.expected.min(), 0):
        return False
    seen = _Sorted()
    if probe:
        with quietly():
            probe.rounded(probe.inputs, seen)
    if seen.arrays:
        return any(any(_ties_in(keys, pair)) for keys in seen.arrays)
    # Any input may be a mask or a weight, so each must tie. Integers count where all are such.
    inputs = [given.arrays[index] for index in given.floating] or given.arrays
    verdicts = [any(found) for keys in inputs if (found := [*_ties_in(keys, pair)])]
    return any(verdicts) and all(verdicts)


def _ties_in(keys: Array, pair: Pair) -> Iterator[bool]:
    """For each way in which the indices can point into `keys`."""
    for values, actual, expected, axis in _readings(keys, pair):
        with contextlib.suppress(IndexError, ValueError):
            left, right = (np.take_along_axis(values, side, axis) for side in (actual, expected))
            may_repeat = _repeats(expected, axis) or not _repeats(actual, axis)
            yield may_repeat and bool(identical(left, right).all())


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


def _repeats(indices: Array, axis: int) -> bool:
    return not np.diff(np.sort(indices, axis), axis=axis).all()
