"""Splits an operator into parts that do not touch, such as the rows of a softmax.

One difference then checks every part on its own, so a wrong element has few others to hide among.
A wrong split can only raise a suspicion, which the search then clears.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from pytest_opverify.checks.compare import identical
from pytest_opverify.checks.gradient.differences import Differences
from pytest_opverify.core.dtypes import Array


@dataclass(frozen=True)
class Groups:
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
    inputs[index] = inputs[index] + mask * differences.direction(index) / 4096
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
