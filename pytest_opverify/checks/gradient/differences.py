"""The true slopes of the float64 reference, from finite differences.

A difference along each input element would cost two calls for each. Instead, a `Screen` measures
how all outputs change along three random directions, which a right gradient must reproduce whatever
gradient comes in. The operator is first split into parts that do not touch, and each part is judged
on its own. That takes about 14 calls of the reference for each input, however large it is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_opverify.checks.compare import identical
from pytest_opverify.checks.reference import Probe
from pytest_opverify.checks.tolerance.exact import random_signs
from pytest_opverify.checks.tolerance.precision import SINGLE, Precision, limits_of, typical
from pytest_opverify.checks.tolerance.rounding import Model, Tangents, Trial
from pytest_opverify.core.dtypes import Array, DType
from pytest_opverify.core.progress import doing
from pytest_opverify.core.references import Operation
from pytest_opverify.core.tolerance import Tolerance

# A slope that is less certain than this share of its size lies at a kink.
_KINK = 1e-3
# Where tanh, erf and their like reach their limits. Far beyond, slopes shrink with the scale.
SATURATES = 8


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
    """Measures how fast each output of the reference changes along a direction of one input."""

    def __init__(self, probe: Probe, outputs: Sequence[int] | None, precision: Precision) -> None:
        """`outputs` are the positions of those of the probe's outputs that have a gradient."""
        self.probe, self.precision, self._outputs = probe, precision, outputs
        self._scales: dict[int, Array] = {}
        self._nudges: dict[int, Array] = {}
        self.rng = np.random.default_rng(0)
        # The longer step loses fewer digits, which float64 needs. The shorter meets fewer kinks.
        self.step = 2.0**-17 if precision.digits > SINGLE.digits else 2.0**-20
        center = self.outputs_at(probe.inputs)
        assert center is not None
        self.outputs, self.center = center, flat(center)

    @functools.cached_property
    def _rounding(self) -> Array:
        return 2.0**-51 * (np.abs(self.center) + typical(self.center)) / self.step

    @functools.cached_property
    def resolution(self) -> float:
        """A slope below this may not move the reference at all."""
        return typical(self._rounding)

    def outputs_at(self, inputs: Sequence[Array]) -> list[Array] | None:
        return self._chosen(self.probe(inputs))

    def _chosen(self, outputs: list[Array] | None) -> list[Array] | None:
        return outputs and [outputs[i] for i in self._outputs or range(len(outputs))]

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

    def nudge(self, index: int) -> Array:
        """A short step, the same at each call."""
        if index not in self._nudges:
            self._nudges = {index: self.direction(index) / 4096}
        return self._nudges[index]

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

    @functools.cached_property
    def is_seen(self) -> bool:
        """Whether the error model is shown every operation of the reference."""
        trial = Trial(Model(self.precision, self.precision), 0)
        return self.probe.rounded(self.probe.inputs, trial)[1] and "opaque" not in trial.kinds

    def errors(
        self, index: int, direction: Array, trials: int, terms: int, drift: float
    ) -> Iterator[Array]:
        """How far from the true slopes those of a right backward lie, in trials of the model."""
        probe, inputs = self.probe, self.probe.inputs
        ahead = [
            *inputs[:index],
            np.asarray(inputs[index] + self.step * direction),
            *inputs[index + 1 :],
        ]
        true = self._at(inputs, index, direction, 1) - self.center
        whole = Operation("sum", terms)
        for seed in range(trials):
            doing(f"estimating the rounding error of a gradient, trial {seed + 1} of {trials}")
            rounding, ends = Tangents(self.precision, seed, drift), []
            for arrays in (inputs, ahead, ahead):
                results = (
                    probe.rounded(arrays, rounding)[0]
                    if self.is_seen
                    else probe.as_one(arrays, rounding, whole)
                )
                if not (results := self._chosen(results)):
                    break
                ends.append(flat(results))
                rounding.is_second = True
            for end in ends[1:]:
                yield np.nan_to_num((end - ends[0] - true) / self.step, posinf=0, neginf=0)

    def saturation(self, index: int, groups: Groups, weights: Array | float) -> Array:
        """A backward that starts from the output, as `1 - y * y` does, rounds at this size."""
        outputs = np.nan_to_num(np.abs(self.center), posinf=0)
        inputs = np.fmax(np.abs(self.probe.inputs[index]) / SATURATES, 1)
        squares = groups.sum_outputs((weights * np.minimum(outputs, 1)) ** 2)
        return np.asarray((np.sqrt(squares) / groups.sum_inputs(inputs))[groups.of_input])

    def roughly(self, inputs: Sequence[Array], index: int, direction: Array) -> Array:
        """From two points, around other inputs. NaN where the reference is not defined."""
        ahead, behind = (self._at(inputs, index, direction, steps) for steps in (1, -1))
        return np.asarray((ahead - behind) / (2 * self.step))

    def _at(self, inputs: Sequence[Array], index: int, direction: Array, steps: int) -> Array:
        moved = np.asarray(inputs[index] + steps * self.step * direction)
        outputs = self.outputs_at([*inputs[:index], moved, *inputs[index + 1 :]])
        return np.full(self.center.shape, np.nan) if outputs is None else flat(outputs)


def shrunk(inputs: Sequence[Array], index: int) -> tuple[list[Array], float]:
    """The inputs with one of them scaled down to where nothing saturates, and its divisor."""
    divisor = max(2 * typical(inputs[index]), 1)
    return [*inputs[:index], np.asarray(inputs[index] / divisor), *inputs[index + 1 :]], divisor


def flat(arrays: Sequence[Array]) -> Array:
    return arrays[0].reshape(-1) if len(arrays) == 1 else np.concatenate(arrays, axis=None)


def inner(left: Array, right: Array) -> Array:
    """The terms of an inner product, in which a complex number counts as a pair of real ones."""
    return np.asarray((left.conj() * right).real)


@dataclass(frozen=True)
class Groups:
    """Splits an operator into parts that do not touch, such as the rows of a softmax.

    One difference then checks every part on its own, so a wrong element has few others to hide
    among. A wrong split can only raise a suspicion, which the search then clears.
    """

    count: int
    of_input: Array
    """The group of each element of the input, flat."""
    of_output: Array
    """The same for all outputs together."""

    @functools.cached_property
    def sum_inputs(self) -> Callable[[Array], Array]:
        return _summing(self.of_input, self.count)

    @functools.cached_property
    def sum_outputs(self) -> Callable[[Array], Array]:
        return _summing(self.of_output, self.count)

    def means(self, values: Array) -> Array:
        """For each element of the input, the mean magnitude of `values` in its group."""
        return np.asarray(self.sum_inputs(np.abs(values)) * (self.count / values.size))[
            self.of_input
        ]

    def as_one(self) -> Groups:
        return Groups(1, np.zeros_like(self.of_input), np.zeros_like(self.of_output))


def _summing(labels: Array, count: int) -> Callable[[Array], Array]:
    """A function from one value for each label to the sum of each group."""
    length = labels.size // count
    if labels.size == count * length and (np.arange(count) == labels.reshape(count, -1).T).all():
        return lambda values: values.reshape(count, length).sum(1, np.float64)  # Much faster.
    return lambda values: np.bincount(labels, values.reshape(-1), count)


def find_groups(differences: Differences, index: int, thorough: bool = False) -> Groups:
    """Two calls for each axis of the input, or if `thorough`, for each bit of its length.

    On a short axis, a random half may happen to keep slices together that belong together.
    """
    shape = differences.probe.inputs[index].shape
    base = differences.outputs
    axes: list[int] = []
    # For each output, which of its axes runs along which of the input's.
    partners: list[dict[int, int]] = [{} for _ in base]
    for axis in (axis for axis, size in enumerate(shape) if size > 1):
        ranks = differences.rng.permutation(shape[axis])
        bits = range((shape[axis] - 1).bit_length() if thorough else 1)
        found, *others = (
            _partners(differences, index, axis, (ranks >> bit) % 2 == 0, partners) for bit in bits
        )
        if None not in found and all(other == found for other in others):
            axes.append(axis)
            for taken, partner in zip(partners, found, strict=True):
                taken.update({axis: partner} if partner is not None and partner >= 0 else {})
    sizes = {axis: shape[axis] for axis in axes}
    of_output = [_labels(o.shape, sizes, own) for o, own in zip(base, partners, strict=True)]
    of_input = _labels(shape, sizes, {axis: axis for axis in axes})
    return Groups(math.prod(sizes.values()), of_input, np.concatenate(of_output))


def _partners(
    differences: Differences, index: int, axis: int, half: Array, taken: list[dict[int, int]]
) -> list[int | None]:
    changes = [_changes(differences, index, axis, part) for part in (half, ~half)]
    depth = differences.probe.inputs[index].ndim - axis
    return [_partner(both, half, own, depth) for *both, own in zip(*changes, taken, strict=True)]


def _changes(differences: Differences, index: int, axis: int, part: Array) -> list[Array]:
    """Which elements of each output change when `part` of the input's slices do."""
    inputs, base = list(differences.probe.inputs), differences.outputs
    mask = part.reshape([-1 if other == axis else 1 for other in range(inputs[index].ndim)])
    inputs[index] = inputs[index] + mask * differences.nudge(index)
    moved = differences.outputs_at(inputs)
    if moved is None:
        return [np.ones(output.shape, bool) for output in base]
    return [~identical(*both) for both in zip(base, moved, strict=True)]


def _partner(changes: list[Array], half: Array, taken: dict[int, int], depth: int) -> int | None:
    """The axis along which changes stay in their half: -1 if nothing changed, None if none is."""
    first, second = changes
    if not (first.any() or second.any()):
        return -1
    # As in broadcasting, the likeliest one lies equally far from the end.
    for axis in sorted(range(first.ndim), key=lambda axis: abs(first.ndim - axis - depth)):
        fits = first.shape[axis] == half.size and axis not in taken.values()
        if fits and not (first.compress(~half, axis).any() or second.compress(half, axis).any()):
            return axis
    return None


def _labels(shape: tuple[int, ...], sizes: Mapping[int, int], own: Mapping[int, int]) -> Array:
    indices = np.indices(shape, sparse=True)
    labels = np.zeros(shape, np.intp)
    for axis, size in sizes.items():
        labels = labels * size + (indices[own[axis]] if axis in own else 0)
    return labels.reshape(-1)


# Two wrong elements can cancel along one direction, but hardly along three.
_DIRECTIONS = 3
# No real kernel sums so many terms one by one that they drift further.
_MOST_DRIFT = 2.0**-11


class Screen:
    """The reference's slopes around one input, along a few random directions.

    They are measured once, and then serve to judge the gradient for each incoming one.
    """

    def __init__(self, differences: Differences, index: int, tolerance: Tolerance | None) -> None:
        doing(f"taking differences along {differences.probe.arguments.name(index)}")
        self.differences, self.index, self.tolerance = differences, index, tolerance
        groups = find_groups(differences, index)
        self.whole = groups.as_one()
        self.size = groups.of_input.size
        self.slopes = [
            differences.along(index, differences.direction(index)) for _ in range(_DIRECTIONS)
        ]
        self.kinked = np.any([slopes.kinked for slopes in self.slopes], axis=0)
        self.undefined = np.any([slopes.undefined for slopes in self.slopes], axis=0)
        self.usual_size: Array | float = 0.0
        """The largest usual size of a gradient so far. That of a sum's may be all rounding."""
        self._split_into(groups)

    def regroup(self) -> bool:
        """Whether a closer look joins some of the groups."""
        groups = find_groups(self.differences, self.index, thorough=True)
        is_coarser = groups.count < self.groups.count
        if is_coarser:
            self._split_into(groups)
        return is_coarser

    def _split_into(self, groups: Groups) -> None:
        differences, self.groups = self.differences, groups
        self.is_elementwise = groups.count == self.size
        self.has_slope = self.groups.sum_outputs(~self.undefined) > 0
        """For each group. One that no output depends on has the slope zero."""
        self.has_slope |= self.groups.sum_outputs(self.undefined) == 0
        terms = max(self.size, differences.center.size) / self.groups.count
        self.terms = int(terms)
        self.sum_error = differences.precision.sum_error(terms)
        self.drift = min(
            terms * min(differences.precision.roundoff, SINGLE.roundoff) / 2, _MOST_DRIFT
        )
        """Gradients often sum equal terms, whose roundings all go one way."""
        self.unsaturated = self._slope_near_zero()

    def _slope_near_zero(self) -> float:
        """The typical size of the gradient with the input scaled down, for an incoming one of 1."""
        differences = self.differences
        inputs, shrink = shrunk(differences.probe.inputs, self.index)
        direction = self.slopes[0].direction / shrink
        slopes = np.abs(differences.roughly(inputs, self.index, direction))
        if not np.isfinite(slopes).any():
            return math.inf
        lengths = self.groups.sum_inputs(np.abs(direction) ** 2)
        return typical(np.sqrt(self.groups.sum_outputs(slopes**2) / lengths))

    def may_be_infinite(self, dtype: DType) -> Array:
        """The groups at the edge of the domain, or so large that a right backward overflows.

        One infinite element there spoils the others, even where its incoming gradient is zero.
        """
        groups, slopes, largest = self.groups, self.slopes[0], float(limits_of(dtype).max) / 4
        steps = groups.sum_inputs(np.abs(slopes.direction)) / groups.sum_inputs(np.ones(self.size))
        is_steep = np.abs(slopes.value) > largest * steps[groups.of_output]
        is_huge = np.abs(self.differences.center) > largest
        return groups.sum_outputs(self.undefined | is_steep | is_huge) > 0
