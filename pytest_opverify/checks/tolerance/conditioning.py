"""Learns about an operator by calling its reference on slightly changed inputs.

A reference is an opaque function, and the tolerance needs to know how long its sums are, how much
it magnifies a rounding, and whether it only moves values. Each is measured by changing inputs and
watching which outputs follow. Every trial is one call of the reference, so each is made only when a
bound needs it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_opverify.checks.compare import identical
from pytest_opverify.checks.reference import Probe
from pytest_opverify.checks.tolerance.precision import Precision, typical
from pytest_opverify.checks.tolerance.tracing import Trace
from pytest_opverify.core.dtypes import Array

# Of a long list of inputs, as for `concatenate`, the largest few speak for all.
_MOST_INPUTS_PROBED = 4
# Below this many terms, even a sum whose errors all point one way stays within the other margins.
_SHORT_SUM = 32


class Conditioning:
    def __init__(self, probe: Probe, truth: Sequence[Array], precision: Precision) -> None:
        self.probe = probe
        self.truth = truth
        self.precision = precision

    @functools.cached_property
    def _rng(self) -> np.random.Generator:
        # A fixed seed, so that a verdict depends on the call alone.
        return np.random.default_rng(0)

    @functools.cached_property
    def floating(self) -> list[Array]:
        return [self.probe.inputs[index] for index in self.probe.arguments.floating]

    @functools.cached_property
    def terms(self) -> float:
        """How many input elements one output element depends on, which bounds its longest sum."""
        inputs = self.probe.inputs
        largest = sorted(self.probe.arguments.floating, key=lambda index: -inputs[index].size)
        most = 1.0
        for index in largest[:_MOST_INPUTS_PROBED]:
            array = inputs[index]
            finite = np.flatnonzero(np.isfinite(array))
            if not finite.size:
                continue
            # The largest as well, since a relu or a softmax may silence any other.
            for position in {finite[finite.size // 2], finite[np.argmax(array.real.flat[finite])]}:
                moved = array.copy()
                moved.flat[position] -= (abs(array.flat[position]) or 1) / 64
                outputs = self.probe([*inputs[:index], moved, *inputs[index + 1 :]])
                for before, after in zip(self.truth, outputs or (), strict=False):
                    reached = np.count_nonzero(~identical(before, after))
                    most = max(most, reached * array.size / max(before.size, 1))
        return most

    @property
    def sum_error(self) -> float:
        return self.precision.sum_error(self.terms)

    @functools.cached_property
    def drift(self) -> float:
        """The relative error of a sum of like terms, whose roundings all go the same way."""
        if self.terms < _SHORT_SUM:
            return 0
        worst = self.precision.drift(self.terms)
        values = max(self.floating, key=np.size).real.reshape(-1)[:4096]
        values = values[np.isfinite(values)]
        if values.size and np.ptp(values) < 16 * worst * max(np.abs(values).max(), 1):
            return worst
        distinct = np.unique(values).size
        return worst / math.sqrt(distinct) if 0 < distinct < values.size / 2 else 0

    @property
    def noise(self) -> float:
        return self.precision.noise(self.sum_error)

    def shake(self) -> tuple[list[Array], list[Array]] | None:
        """The outputs with the inputs moved by a hair, and then by `noise`, in one direction.

        An input that lies exactly on a jump has crossed it in both, so their difference leaves
        that jump out: `floor(3.0)` is 3 in every precision.
        """
        signs = [random_signs(self._rng, array) for array in self.probe.inputs]
        near, far = (
            self.probe([scaled(a, s * size) for a, s in zip(self.probe.inputs, signs, strict=True)])
            for size in (max(self.noise / 4096, 2.0**-50), self.noise)
        )
        return None if near is None or far is None else (near, far)

    def only_moves(self) -> list[bool]:
        """For each output, whether it only holds input values and constants.

        Tried near the inputs and also on ordinary values, since softplus(100) is 100 too.
        """
        inputs, verdicts = self.probe.inputs, [True] * len(self.truth)
        ordinary = [self._ordinary(array) for array in inputs]
        trace = Trace(self.precision, seed=1)
        # Of what is constant in pieces, `floor` is exact, but `floor(x * y)` is not.
        is_plain = self.probe.traced(ordinary, trace)[1] and not trace.computed
        for start in (inputs, ordinary):
            moved = [scaled(a, self._rng.uniform(1e-10, 1e-9, a.shape)) for a in start]
            before, after = self.probe(start), self.probe(moved)
            if start is ordinary and (before is None or after is None):
                break  # The shape of the result depends on the values, as in `x[x > 0]`.
            if before is None or after is None:
                return [False] * len(verdicts)
            pool = np.concatenate(
                [magnitudes(array) for array in moved if array.dtype.kind in "fc"]
            )
            for index, (old, new) in enumerate(zip(before, after, strict=True)):
                changed = new[~identical(old, new)]
                verdicts[index] &= bool(np.isin(magnitudes(changed), np.append(pool, 0)).all())
                if start is ordinary and not changed.size:
                    verdicts[index] &= is_plain
        return verdicts

    def _ordinary(self, array: Array) -> Array:
        if array.dtype.kind not in "fc":
            return array
        values = self._rng.uniform(-2, 2, (2, *array.shape))
        return np.asarray(values[0] + 1j * values[1] if array.dtype.kind == "c" else values[0])

    @functools.cached_property
    def input_size(self) -> float:
        return max(map(typical, self.floating), default=math.inf)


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
