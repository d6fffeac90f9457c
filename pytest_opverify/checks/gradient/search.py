"""Finds the wrong elements of one input's gradient.

A few random directions screen all elements at once. They only raise suspicions: an element is
wrong only once a difference along that element alone has said so.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.checks.compare import WORST_KEPT
from pytest_opverify.checks.gradient.differences import SATURATES, Groups, Screen, Slopes, inner
from pytest_opverify.checks.tolerance.precision import SINGLE, element_bounds, sample_of, typical
from pytest_opverify.core.dtypes import Array, widened

# A bound is several times the usual error, so a sum of many errors stays far below that of bounds.
_IN_A_CROWD = 0.5
# Of the error model, for a screen and for one element.
_SCREEN_TRIALS, _ELEMENT_TRIALS = 4, 16
_MOST_SEARCHES = 8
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
        if smooth_only and not screen.differences.is_seen:
            self._resolution += self._weight * self._inner_rounding()
        self._is_finite = np.isfinite(self._gradient)
        self._finite = np.where(self._is_finite, self._gradient, 0)
        sizes = screen.groups.means(self._finite)
        if not screen.differences.is_seen:  # Nothing shows what cancels inside.
            sizes = np.maximum(sizes, np.quantile(np.abs(sample_of(self._finite)), 0.75))
        screen.usual_size = np.maximum(screen.usual_size, sizes)
        self._floor = np.maximum(screen.usual_size, self._saturation())
        self._full = self._allowed(self._finite, self._floor)
        # A suspicion costs only calls, so the screen allows nothing for long sums.
        tight = element_bounds(
            self._finite, self._floor, self._dtype, screen.differences.precision, 0
        )
        self._tight = np.minimum(tight, self._full)
        self._open = np.ones(screen.size, bool)
        """The elements that have not been judged singly."""
        self._slopes = screen.slopes
        # Where a few elements are far larger than all others, their errors would drown the rest.
        is_small = self._tight < np.sqrt(np.mean(self._tight**2)) / 4
        if not screen.is_elementwise and is_small.mean() > 0.75:
            direction = screen.slopes[0].direction
            only = direction * is_small.reshape(direction.shape)
            self._slopes = [*screen.slopes, self._differences.along(screen.index, only)]

    def _inner_rounding(self) -> float:
        """Products of large inputs saturate what follows, as in attention. Their rounding stays."""
        differences = self._differences
        inputs = (differences.probe.inputs[i] for i in differences.probe.arguments.floating)
        sizes = sorted(typical(array) for array in inputs)[-2:]
        if len(sizes) < 2 or sizes[0] < SATURATES:
            return 0
        roundoff = min(differences.precision.roundoff, SINGLE.roundoff)
        rounding = roundoff * typical(differences.center)
        # Where no output moves at all, any operator looks elementwise.
        is_flat = (np.abs(self._screen.slopes[0].value) <= rounding).all()
        if self._screen.is_elementwise and not is_flat:
            return 0
        return _INNER_ROUNDOFFS * rounding * sizes[0] * sizes[1]

    def _saturation(self) -> Array:
        """An operator that is nowhere steep, such as `1 + x / 1000`, has not saturated."""
        screen = self._screen
        sizes = self._differences.saturation(screen.index, screen.groups, np.abs(self._incoming))
        return np.minimum(sizes, 2 * screen.unsaturated * self._weight)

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
        errors, sizes, doubts = np.swapaxes([self._measure(s, groups) for s in self._slopes], 0, 1)

        def shares_of(limits: Array) -> Array:
            return np.where(judged, np.where(has_nan, np.inf, _shares(errors, limits)), 0)

        crowd = 1 if screen.is_elementwise else _IN_A_CROWD
        tight = np.array([crowd * _noise(self._tight, s, groups) for s in self._slopes])
        if screen.tolerance is None and (shares_of(doubts + tight)[~has_nan] > 1).any():
            doubts = doubts + [self._spread(s, groups, _SCREEN_TRIALS) for s in self._slopes]
        suspicion = shares_of(doubts + tight)
        limits = doubts + [_noise(self._full, s, groups) for s in self._slopes]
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
        return bool((excess <= [_noise(bounds, s, screen.groups) for s in self._slopes]).all())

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

    def _spread(self, slopes: Slopes, groups: Groups, trials: int) -> Array:
        """By group, how far a right gradient may lie from the true slope."""
        screen, spread = self._screen, np.zeros(groups.count)
        # Among many elements, a drift would drown the wrong one.
        drift = screen.drift * (screen.is_elementwise or groups is screen.whole)
        for errors in self._differences.errors(
            screen.index, slopes.direction, trials, screen.terms, drift
        ):
            errors = inner(self._incoming, errors)
            # Their sum may be small by chance, where that of another order of work is not.
            sizes = np.abs(groups.sum_outputs(errors)), np.sqrt(groups.sum_outputs(errors**2))
            spread = np.max([spread, *sizes], axis=0)
        return 1.25 * spread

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
        trials = [(self._suspicion(positions, s.direction), s) for s in self._slopes]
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
        again = found and self._judge_at(position, 0.77 * max(own, length / 256), found.bound)
        if not (found and again):
            return None
        # Across jumps that lie closer than a step, every length of step gives another slope.
        is_rough = abs(found.expected - again.expected) > abs(found.expected) / 64
        if is_rough and own and not self._judge_at(position, own / 4096, found.bound):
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

    def _judge_at(self, position: int, length: float, least: float = 0) -> WrongElement | None:
        """`least` is a bound that trials have already shown."""
        screen, whole = self._screen, self._screen.whole
        parts = self._slopes_at(position, length)
        if parts is None:
            return None
        expected = self._element(parts, length)
        error = abs(self._gradient[position] - expected)
        bound = sum(self._measure(slopes, whole)[2][0] for slopes in parts.values()) / length
        terms = math.hypot(
            *(np.linalg.norm(inner(self._incoming, s.value)) for s in parts.values())
        )
        bound += self._allowed(
            np.array(expected), np.maximum(self._floor[position], terms / length)
        )
        fixed = bound = max(bound, least)
        for trials in () if least or screen.tolerance else (_SCREEN_TRIALS, _ELEMENT_TRIALS):
            if error > bound and (bound == fixed or error < 8 * bound):
                bound = (
                    fixed + sum(self._spread(s, whole, trials)[0] for s in parts.values()) / length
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
