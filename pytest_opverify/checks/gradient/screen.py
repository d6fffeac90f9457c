"""The reference's slopes around one input, along a few random directions."""

from __future__ import annotations

import math

import numpy as np

from pytest_opverify.checks.gradient.differences import Differences
from pytest_opverify.checks.gradient.groups import Groups, find_groups
from pytest_opverify.checks.precision import limits_of, typical
from pytest_opverify.core.dtypes import Array, DType
from pytest_opverify.core.tolerance import Tolerance

# Two wrong elements can cancel along one direction, but hardly along three.
_DIRECTIONS = 3
# No real kernel sums so many terms one by one that they drift further.
_MOST_DRIFT = 2.0**-11


class Screen:
    """It holds for any incoming gradient."""

    def __init__(self, differences: Differences, index: int, tolerance: Tolerance | None) -> None:
        self.differences, self.index, self.tolerance = differences, index, tolerance
        groups = find_groups(differences, index)
        self.whole = groups.as_one()
        self.size = groups.of_input.size
        self.slopes = [
            differences.along(index, differences.direction(index)) for _ in range(_DIRECTIONS)
        ]
        self.kinked = np.any([slopes.kinked for slopes in self.slopes], axis=0)
        self.undefined = np.any([slopes.undefined for slopes in self.slopes], axis=0)
        self.usual_size = 0.0
        """The largest typical size of a gradient so far. That of a sum's may be all rounding."""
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
        self.sum_error = differences.precision.sum_error(terms)
        self.drift = min(differences.precision.drift(terms), _MOST_DRIFT)
        """Gradients often sum equal terms, whose roundings all go one way."""
        self.unsaturated = self._slope_near_zero()

    def _slope_near_zero(self) -> float:
        """The typical size of the gradient with the input scaled down, for an incoming one of 1."""
        differences, inputs = self.differences, list(self.differences.probe.inputs)
        shrink = max(2 * typical(inputs[self.index]), 1)
        inputs[self.index] = np.asarray(inputs[self.index] / shrink)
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
