"""Finds the wrong elements of one input's gradient.

A few random directions screen all elements at once. They only raise suspicions: an element is
wrong only once a difference along that element alone has said so.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.checks.compare import WORST_KEPT
from pytest_opverify.checks.gradient.differences import Groups, Screen, Slopes, inner
from pytest_opverify.checks.tolerance.conditioning import random_signs, scaled
from pytest_opverify.checks.tolerance.precision import SINGLE, element_bounds, typical
from pytest_opverify.core.dtypes import Array, widened

# A bound is several times the usual error, so a sum of many errors stays far below that of bounds.
_IN_A_CROWD = 0.5
# Pairs of changes to the inputs, for a screen and for one element.
_SCREEN_SHAKES, _ELEMENT_SHAKES = 3, 12
_MOST_SEARCHES = 8
# Where tanh, erf and their like reach their limits. Far beyond, slopes shrink with the scale.
_SATURATES = 8
# A suspicion this many times its limit, with no element to blame, is no pass.
_UNEXPLAINED = 4
_INNER_ROUNDOFFS = 64


@dataclass(frozen=True)
class WrongElement:
    position: int
    expected: complex
    bound: float


@dataclass(frozen=True)
class SearchResult:
    wrong: list[WrongElement]
    flagged: Array | None
    """The positions of all wrong elements, where the screen could judge each on its own."""
    stopped: bool
    """The search ended with suspects left."""
    share: float
    zeros_pass: bool
    covered: bool
    """The reference has a slope for some element."""
    unexplained: bool


class Search:
    def __init__(self, screen: Screen, incoming: Array, gradient: Array, smooth_only: bool) -> None:
        self._smooth_only = smooth_only
        self._screen, self._differences, self._incoming = screen, screen.differences, incoming
        self._dtype = gradient.dtype
        self._gradient = gradient.astype(widened(gradient.dtype)).reshape(-1)
        self._weight = typical(incoming) or 1
        self._resolution = self._weight * screen.differences.resolution
        if smooth_only:
            self._resolution += self._weight * self._inner_rounding()
        self._is_finite = np.isfinite(self._gradient)
        self._finite = np.where(self._is_finite, self._gradient, 0)
        screen.usual_size = max(screen.usual_size, typical(self._finite))
        self._floor = np.maximum(screen.usual_size, self._saturation())
        self._full = self._allowed(self._finite, self._floor)
        # A suspicion costs only calls, so the screen allows nothing for long sums.
        tight = element_bounds(
            self._finite, self._floor, self._dtype, screen.differences.precision, 0
        )
        self._tight = np.minimum(tight, self._full)
        self._open = np.ones(screen.size, bool)
        """The elements that have not been judged singly."""

    def _inner_rounding(self) -> float:
        """Products of large inputs saturate what follows, as in attention. Their rounding stays."""
        differences = self._differences
        inputs = (differences.probe.inputs[i] for i in differences.probe.arguments.floating)
        sizes = sorted(typical(array) for array in inputs)[-2:]
        if len(sizes) < 2 or sizes[0] < _SATURATES:
            return 0
        roundoff = min(differences.precision.roundoff, SINGLE.roundoff)
        rounding = roundoff * typical(differences.center)
        # Where no output moves at all, any operator looks elementwise.
        is_flat = (np.abs(self._screen.slopes[0].value) <= rounding).all()
        if self._screen.is_elementwise and not is_flat:
            return 0
        return _INNER_ROUNDOFFS * rounding * sizes[0] * sizes[1]

    def _saturation(self) -> Array:
        """A backward that starts from the output, as `1 - y * y` does, inherits its rounding."""
        groups, weights = self._screen.groups, np.abs(self._incoming)
        outputs = np.nan_to_num(np.abs(self._differences.center), posinf=0)
        inputs = np.fmax(np.abs(self._differences.probe.inputs[self._screen.index]) / _SATURATES, 1)
        squares = groups.sum_outputs((weights * np.minimum(outputs, 1)) ** 2)
        # But an operator that is nowhere steep, such as `1 + x / 1000`, has not saturated.
        most = 2 * self._screen.unsaturated * self._weight
        return np.asarray(
            np.minimum(np.sqrt(squares) / groups.sum_inputs(inputs), most)[groups.of_input]
        )

    def _allowed(self, values: Array, floor: Array) -> Array:
        screen, precision = self._screen, self._differences.precision
        if screen.tolerance is not None:
            return np.asarray(screen.tolerance.atol + screen.tolerance.rtol * np.abs(values))
        return element_bounds(
            values, floor, self._dtype, precision, screen.sum_error + screen.drift
        )

    def run(self) -> SearchResult:
        screen, groups = self._screen, self._screen.groups
        has_nan = groups.sum_inputs(~self._is_finite) > 0
        judged = screen.has_slope
        if has_nan.any():
            judged = judged & ~(has_nan & screen.may_be_infinite(self._dtype))
        errors, sizes, doubts = np.swapaxes([self._measure(s, groups) for s in screen.slopes], 0, 1)

        def shares_of(limits: Array) -> Array:
            return np.where(judged, np.where(has_nan, np.inf, _shares(errors, limits)), 0)

        crowd = 1 if screen.is_elementwise else _IN_A_CROWD
        tight = np.array([crowd * _noise(self._tight, s, groups) for s in screen.slopes])
        if screen.tolerance is None and (shares_of(doubts + tight)[~has_nan] > 1).any():
            doubts = doubts + [self._spread(s, groups, _SCREEN_SHAKES) for s in screen.slopes]
        suspicion = shares_of(doubts + tight)
        limits = doubts + [_noise(self._full, s, groups) for s in screen.slopes]
        shares = shares_of(limits)

        suspects = [int(g) for g in np.argsort(-suspicion)[:_MOST_SEARCHES] if suspicion[g] > 1]
        wrong, cleared, waiting = self._search(suspects)
        shares[cleared] = 0
        return SearchResult(
            wrong,
            flagged=np.flatnonzero(shares[groups.of_input] > 1) if screen.is_elementwise else None,
            stopped=bool(waiting) or int((suspicion > 1).sum()) > len(suspects),
            share=float(shares[shares <= 1].max(initial=0)),
            zeros_pass=bool((sizes <= limits).all() and self._zeros_pass(sizes - doubts)),
            covered=bool(judged.any()),
            unexplained=bool((shares > _UNEXPLAINED).any()),
        )

    def _zeros_pass(self, excess: Array) -> bool:
        """The automatic bounds follow the gradient's size, so those of zeros are far tighter."""
        screen = self._screen
        if screen.tolerance is not None:
            return True
        bounds = self._allowed(np.zeros_like(self._finite), self._saturation())
        return bool((excess <= [_noise(bounds, s, screen.groups) for s in screen.slopes]).all())

    def _measure(self, slopes: Slopes, groups: Groups) -> tuple[Array, Array, Array]:
        """By group: the gradient's error along the direction, the true slope's size, its doubt."""
        true = groups.sum_outputs(inner(self._incoming, slopes.value))
        claimed = groups.sum_inputs(inner(self._finite, slopes.direction.reshape(-1)))
        doubts = np.abs(self._incoming) * slopes.doubt
        at_kinks: Array | float = 0
        if slopes.kinked.any():
            at_kinks, doubts = groups.sum_outputs(doubts * slopes.kinked), doubts * ~slopes.kinked
        smooth = np.sqrt(groups.sum_outputs(doubts**2))
        return (
            np.abs(claimed - true),
            np.abs(true),
            2 * smooth + at_kinks + self._resolution,
        )

    def _spread(self, slopes: Slopes, groups: Groups, pairs: int) -> Array:
        """How far the true slope moves when the inputs and the incoming gradient are rounded."""
        differences, precision = self._differences, self._differences.precision
        noise = precision.noise(self._screen.sum_error)
        arrays = [self._incoming, *differences.probe.inputs]
        spread = np.zeros(groups.count)
        for _ in range(pairs):
            signs = [random_signs(differences.rng, array) for array in arrays]
            for size in (noise, -noise):
                incoming, *inputs = (
                    scaled(a, s * size) for a, s in zip(arrays, signs, strict=True)
                )
                moved = differences.roughly(inputs, self._screen.index, slopes.direction)
                change = inner(incoming, moved) - inner(self._incoming, slopes.value)
                change = groups.sum_outputs(np.where(np.isfinite(change), change, 0))
                spread = np.maximum(spread, np.abs(change))
        return 2 * spread

    def _search(self, suspects: Sequence[int]) -> tuple[list[WrongElement], list[int], list[int]]:
        """The wrong elements, the groups that proved innocent, and those that are left."""
        wrong: list[WrongElement] = []
        waiting, cleared, guilty = list(suspects), [], set()
        for _ in range(_MOST_SEARCHES):
            if not waiting or len(wrong) >= WORST_KEPT:
                break
            group = waiting.pop(0)
            position = self._narrow(
                np.flatnonzero(self._open & (self._screen.groups.of_input == group))
            )
            if position is None:
                cleared += [] if group in guilty else [group]
                continue
            self._open[position] = False
            if found := self._judge(position):
                wrong.append(found)
                guilty.add(group)
            if not self._screen.is_elementwise:
                waiting.append(group)
            elif not found:
                cleared.append(group)
        return wrong, cleared, waiting

    def _narrow(self, positions: Array) -> int | None:
        """The most suspect of `positions`, by halving. None if together they seem right."""
        if not self._is_finite[positions].all():
            return int(positions[~self._is_finite[positions]][0])
        if positions.size <= 1:
            return int(positions[0]) if positions.size else None
        trials = [(self._suspicion(positions, s.direction), s) for s in self._screen.slopes]
        suspicion, slopes = max(trials, key=lambda trial: trial[0])
        if suspicion <= _IN_A_CROWD:
            return None
        while positions.size > 1:
            halves = np.array_split(positions, 2)
            positions = max(halves, key=lambda half: self._suspicion(half, slopes.direction))
        return int(positions[0])

    def _suspicion(self, positions: Array, direction: Array) -> float:
        only = np.zeros_like(direction)
        only.flat[positions] = direction.flat[positions]
        slopes, whole = (
            self._differences.along(self._screen.index, only),
            self._screen.whole,
        )
        error, _, doubt = self._measure(slopes, whole)
        return float(_shares(error[None], (doubt + _noise(self._tight, slopes, whole))[None])[0])

    def _judge(self, position: int) -> WrongElement | None:
        """Twice, since a reference that swings within one step can look smooth by chance."""
        index = self._screen.index
        length = float(self._differences.scale(index).flat[position])
        own = abs(self._differences.probe.inputs[index].flat[position])
        found = self._judge_at(position, length) if length else None
        if not (found and self._judge_at(position, 0.77 * max(own, length / 256))):
            return None
        return None if self._hides_a_kink(position, length) else found

    def _hides_a_kink(self, position: int, length: float) -> bool:
        """The median of three equal values has no slope along any one, but has along two."""
        differences, index = self._differences, self._screen.index
        values, labels = differences.probe.inputs[index], self._screen.groups.of_input
        tied = (values.reshape(-1) == values.flat[position]) & (labels == labels[position])
        if tied.sum() < 3:
            return False
        own = np.zeros_like(values)
        own.flat[position], tied[position] = length, False
        others = differences.direction(index) * tied.reshape(values.shape) / 2
        alone, rest = differences.along(index, own), differences.along(index, others)
        for sign in () if alone.kinked.any() else (1, -1):
            both = differences.along(index, others + sign * own)
            excess = np.abs(both.value - rest.value - sign * alone.value)
            doubt = 2 * (both.doubt + rest.doubt + alone.doubt)
            if (excess > doubt + 1e-3 * (np.abs(both.value) + np.abs(rest.value))).any():
                return True
        return False

    def true_element(self, position: int) -> complex:
        """NaN where the differences cannot tell."""
        length = float(self._differences.scale(self._screen.index).flat[position])
        parts = self._slopes_at(position, length) if length else None
        return np.nan if parts is None else self._element(parts, length)

    def _slopes_at(self, position: int, length: float) -> dict[complex, Slopes] | None:
        screen = self._screen
        shape = self._differences.probe.inputs[screen.index].shape
        parts: dict[complex, Slopes] = {}
        for unit in (1, 1j) if np.iscomplexobj(self._gradient) else (1,):
            direction = np.zeros(shape, self._gradient.dtype)
            direction.flat[position] = unit * length
            slopes = parts[unit] = self._differences.along(screen.index, direction)
            is_undefined = (slopes.undefined & ~screen.undefined).any()
            if is_undefined or (self._smooth_only and slopes.kinked.any()):
                return None
        return parts

    def _element(self, parts: dict[complex, Slopes], length: float) -> Any:
        return sum(u * inner(self._incoming, s.value).sum() for u, s in parts.items()) / length

    def _judge_at(self, position: int, length: float) -> WrongElement | None:
        screen, whole = self._screen, self._screen.whole
        parts = self._slopes_at(position, length)
        if parts is None:
            return None
        expected = self._element(parts, length)
        error = abs(self._gradient[position] - expected)
        bound = sum(self._measure(slopes, whole)[2][0] for slopes in parts.values()) / length
        bound += self._allowed(np.array(expected), self._floor[position])
        if error > bound and screen.tolerance is None:
            bound += (
                sum(self._spread(s, whole, _ELEMENT_SHAKES)[0] for s in parts.values()) / length
            )
        return None if error <= bound else WrongElement(position, expected, float(bound))


def _noise(bounds: Array, slopes: Slopes, groups: Groups) -> Array:
    """What errors of the size of `bounds` add up to along a random direction."""
    terms = bounds * np.abs(slopes.direction.reshape(-1))
    largest = terms.max(initial=0) or 1  # The squares of tiny terms would vanish.
    return np.asarray(largest * np.sqrt(groups.sum_inputs((terms / largest) ** 2)))


def _shares(errors: Array, limits: Array) -> Array:
    """For each group, the worst over the directions."""
    return np.asarray(np.where(errors > 0, errors / limits, 0).max(axis=0))
