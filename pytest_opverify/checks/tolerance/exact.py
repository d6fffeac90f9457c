"""Finds the outputs that must be exact, because the operator only moves or selects values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_opverify.checks.compare import identical
from pytest_opverify.checks.reference import Probe
from pytest_opverify.checks.tolerance.precision import SINGLE
from pytest_opverify.checks.tolerance.rounding import Model, Trial
from pytest_opverify.core.arrays import rounded
from pytest_opverify.core.dtypes import Array


def looks_moved(truth: Sequence[Array], inputs: Sequence[Array]) -> bool:
    """Whether any of these true values is an input or a whole number. It costs no call."""
    values = magnitudes(np.concatenate([[], *truth]))
    if not inputs or (values == np.rint(values)).any():
        return bool(inputs)
    for dtype in {array.dtype for array in inputs}:
        fitting = np.unique(values[rounded(values, np.zeros((), dtype).real.dtype) == values])
        pool = [magnitudes(array) for array in inputs if fitting.size and array.dtype == dtype]
        if pool and np.isin(np.concatenate(pool), fitting[:: fitting.size // 16 + 1]).any():
            return True
    return False


def only_moves(probe: Probe, count: int) -> list[bool]:
    """For each output, whether it only holds input values and constants.

    Tried near the inputs and also on ordinary values, since softplus(100) is 100 too.
    """
    # A fixed seed, so that a verdict depends on the call alone.
    rng, inputs, verdicts = np.random.default_rng(0), probe.inputs, [True] * count
    ordinary = [_ordinary(rng, array) for array in inputs]
    trial = Trial(Model(SINGLE, SINGLE), 0)
    # Of what is constant in pieces, `floor` is exact, but `floor(x * y)` is not.
    is_plain = probe.rounded(ordinary, trial)[1] and trial.kinds <= {"jump"}
    for start in (inputs, ordinary):
        moved = [scaled(array, rng.uniform(1e-10, 1e-9, array.shape)) for array in start]
        before, after = probe(start), probe(moved)
        if before is None or after is None:
            # The shape of the result may depend on the values, as in `x[x > 0]`.
            return verdicts if start is ordinary else [False] * count
        pool = np.sort(
            np.concatenate([[0], *(magnitudes(a) for a in moved if a.dtype.kind in "fc")])
        )
        for index, (old, new) in enumerate(zip(before, after, strict=True)):
            changed = magnitudes(new[~identical(old, new)])
            # A few first, since most operators are told by any one.
            for part in (changed[:64], changed):
                found = (
                    verdicts[index] and pool.take(np.searchsorted(pool, part), mode="clip") == part
                )
                verdicts[index] = bool(np.all(found))
            verdicts[index] &= bool(changed.size) or start is inputs or is_plain
        if not any(verdicts):
            break
    return verdicts


def _ordinary(rng: np.random.Generator, array: Array) -> Array:
    if array.dtype.kind not in "fc":
        return array
    values = rng.uniform(-2, 2, array.shape)
    return np.asarray(
        values + 1j * rng.uniform(-2, 2, array.shape) if array.dtype.kind == "c" else values
    )


def random_signs(rng: np.random.Generator, array: Array) -> Array:
    """1 or -1 for each element. For a complex one, in each part."""
    signs = rng.integers(0, 2, (1 + (array.dtype.kind == "c"), *array.shape), np.int8) * 2.0 - 1
    return np.asarray(signs[0] + 1j * signs[1] if array.dtype.kind == "c" else signs[0])


def scaled(array: Array, change: Any) -> Array:
    """Each floating element changed by a share of itself, so that zeros keep their sign."""
    if array.dtype.kind == "c":
        result = np.empty_like(array)
        result.real = array.real * (1 + np.real(change))
        result.imag = array.imag * (1 + np.imag(change if np.iscomplexobj(change) else 1j * change))
        return result
    return np.asarray(array * (1 + change)) if array.dtype.kind == "f" else array


def magnitudes(array: Array) -> Array:
    """Flat, with the parts of complex numbers taken singly."""
    parts = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
    return np.asarray(np.abs(np.concatenate([part.reshape(-1) for part in parts])))
