"""Makes a failing sample as small and as plain as it can be while it still fails."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from pytest_opverify.checks.explore.code import formulas
from pytest_opverify.checks.explore.example import Example
from pytest_opverify.checks.explore.samples import Sample, Verdict
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.dtypes import Array, is_inexact, rounded, same_bits, widened
from pytest_opverify.core.views import can_lay_out

# Enough to halve a few thousand down to one, with a search for the exact length, on two axes.
_MOST_CUTS = 60
_LISTED_IN_FULL = 16


class Shrinker:
    def __init__(
        self, example: Example, trial: Callable[[Sample], Verdict], sample: Sample, verdict: Verdict
    ) -> None:
        self._example, self._trial = example, trial
        self.sample, self.verdict = sample, verdict
        self._cuts_left = _MOST_CUTS

    def run(self) -> None:
        if self.sample.family != "0-d" and self._example.options.may_resize:
            lengths = self._example.axes.lengths(self.sample.arguments)
            for group in sorted(range(len(lengths)), key=lambda group: lengths[group]):
                self._shorten(group)
        for index in (*self._example.data, *self._example.buffers):
            self._simplify(index)

    def _fails(self, arguments: Arguments) -> bool:
        """Keeps `arguments` if they fail in the same way."""
        sample = dataclasses.replace(self.sample, arguments=self._example.fitted(arguments))
        if not all(can_lay_out(sample.arguments.arrays[i], sample.layout) for i in sample.viewed):
            return False
        verdict = self._trial(sample)
        if not verdict.problem or verdict.raised != self.verdict.raised:
            return False
        self.sample, self.verdict = sample, verdict
        return True

    def _shorten(self, group: int) -> None:
        """Halve while either end fails alone, then search between the last two lengths."""
        axes = self._example.axes
        passing = max(axes.least[group], 1) - 1
        while self._cuts_left > 0:
            failing = axes.lengths(self.sample.arguments)[group]
            if failing - passing <= 1:
                return
            length = (passing + failing + 1) // 2
            self._cuts_left -= 1
            ends = (slice(0, length), slice(failing - length, failing))
            if not any(self._fails(axes.cut(self.sample.arguments, group, end)) for end in ends):
                passing = length

    def _simplify(self, index: int) -> None:
        array = self.sample.arguments.arrays[index]
        for plainer in _plainer(array) if array.size else ():
            plainer = rounded(np.asarray(plainer), array.dtype)
            if same_bits(plainer, array):
                return
            is_allowed = self._example.options.allows(index, plainer).all()
            if is_allowed and self._fails(self.sample.arguments.replacing(index, plainer)):
                return


def _plainer(array: Array) -> Iterator[Array]:
    """The plainest first."""
    wide = array.astype(widened(array.dtype))
    yield np.ones_like(array)
    sizes = np.abs(wide.reshape(-1).astype(np.complex128))
    # `argmax` finds a NaN before anything else.
    odd = dict.fromkeys(int(position) for position in (np.argmax(sizes), np.argmin(sizes), -1))
    for position in odd:
        yield np.full(array.shape, array.flat[position])
    if array.size > _LISTED_IN_FULL:
        yield from formulas(array.shape, array.dtype).values()
    for position in odd:
        lone = np.ones_like(array)
        lone.flat[position] = array.flat[position]
        yield lone
    if is_inexact(array.dtype):
        yield from (np.round(wide, digits) for digits in (0, 1, 2))
