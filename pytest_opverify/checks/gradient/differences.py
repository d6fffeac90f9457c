"""How fast each output of the float64 reference changes along a direction of one input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pytest_opverify.checks.conditioning import random_signs
from pytest_opverify.checks.precision import SINGLE, Precision, typical
from pytest_opverify.checks.reference import Probe
from pytest_opverify.core.dtypes import Array

# A slope that is less certain than this share of its size lies at a kink.
_KINK = 1e-3


@dataclass(frozen=True)
class Slopes:
    """One value for each element of all outputs together."""

    direction: Array
    value: Array
    doubt: Array
    """How far from `value` a true slope may lie. At a kink, that is as far as either side's."""
    kinked: Array
    undefined: Array
    """The reference is not finite on both sides."""


class Differences:
    def __init__(self, probe: Probe, outputs: Sequence[int], precision: Precision) -> None:
        """`outputs` are the positions of those of the probe's outputs that have a gradient."""
        self.probe, self.precision, self._outputs = probe, precision, outputs
        self._scales: dict[int, Array] = {}
        self.rng = np.random.default_rng(0)
        # The longer step loses fewer digits, which float64 needs. The shorter meets fewer kinks.
        self.step = 2.0**-17 if precision.digits > SINGLE.digits else 2.0**-20
        center = self.outputs_at(probe.inputs)
        assert center is not None
        self.outputs, self.center = center, flat(center)
        self._rounding = 2.0**-51 * (np.abs(self.center) + typical(self.center)) / self.step
        self.resolution = typical(self._rounding)
        """A slope below this may not move the reference at all."""

    def outputs_at(self, inputs: Sequence[Array]) -> list[Array] | None:
        outputs = self.probe(inputs)
        return None if outputs is None else [outputs[position] for position in self._outputs]

    def moved_to(self, inputs: Sequence[Array]) -> Differences | None:
        if self.outputs_at(inputs) is None:
            return None
        return Differences(self.probe.at(inputs), self._outputs, self.precision)

    def scale(self, index: int) -> Array:
        """A fitting length for each element's step."""
        if index not in self._scales:
            array = self.probe.inputs[index]
            sizes = np.maximum(np.abs(array), typical(array) or 1)
            self._scales[index] = np.where(np.isfinite(sizes), sizes, 0)
        return self._scales[index]

    def direction(self, index: int) -> Array:
        """Random, with no element so small that its error would not show."""
        array = self.probe.inputs[index]
        lengths = self.scale(index) * self.rng.uniform(0.5, 1, array.shape)
        return np.asarray(lengths * random_signs(self.rng, array))

    def along(self, index: int, direction: Array) -> Slopes:
        """From five points, which tell a kink from mere curvature."""
        ahead, behind, far_ahead, far_behind = (
            self._at(self.probe.inputs, index, direction, steps) - self.center
            for steps in (1, -1, 2, -2)
        )
        short, long = (
            (ahead - behind) / (2 * self.step),
            (far_ahead - far_behind) / (4 * self.step),
        )
        bend = np.abs(far_ahead + far_behind - 4 * (ahead + behind)) / (4 * self.step)
        value, unsure = (4 * short - long) / 3, bend + 3 * np.abs(short - long)
        undefined = ~np.isfinite(unsure)
        value, unsure = np.where(undefined, 0, value), np.where(undefined, 0, unsure)
        rounding = np.where(undefined | ((value == 0) & (unsure == 0)), 0, self._rounding)
        kinked = unsure > _KINK * (np.abs(value) + typical(value)) + 16 * rounding
        return Slopes(direction, value, unsure + rounding, kinked, undefined)

    def roughly(self, inputs: Sequence[Array], index: int, direction: Array) -> Array:
        """From two points, around other inputs. NaN where the reference is not defined."""
        ahead, behind = (self._at(inputs, index, direction, steps) for steps in (1, -1))
        return np.asarray((ahead - behind) / (2 * self.step))

    def _at(self, inputs: Sequence[Array], index: int, direction: Array, steps: int) -> Array:
        moved = np.asarray(inputs[index] + steps * self.step * direction)
        outputs = self.outputs_at([*inputs[:index], moved, *inputs[index + 1 :]])
        return np.full(self.center.shape, np.nan) if outputs is None else flat(outputs)


def flat(arrays: Sequence[Array]) -> Array:
    return arrays[0].reshape(-1) if len(arrays) == 1 else np.concatenate(arrays, axis=None)


def inner(left: Array, right: Array) -> Array:
    """The terms of an inner product, in which a complex number counts as a pair of real ones."""
    return np.asarray((left.conj() * right).real)
