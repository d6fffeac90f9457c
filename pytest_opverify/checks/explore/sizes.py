"""The samples at other sizes: each length alone, all at a tile's multiples, and one very long.

A reference may need time and memory far beyond its inputs' size, as attention does. So a large call
is approached in steps, and given up as soon as one shows that it would cost too much.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from pytest_opverify.checks.explore.example import Example, TooLarge
from pytest_opverify.checks.explore.samples import TOO_LARGE, Sample

MOST_ELEMENTS = 2**16
"""In one input. A tiled call and a long row may have twice that, and many rows eight times."""
BODY_AND_TAIL = 71
"""Past the widest vector body, with a tail that has room for each special value."""
SLOW_SECONDS = 0.05
"""A reference this slow is quadratic or worse, so longer samples would take seconds each."""

# At and beside the usual widths of a vector, a warp, a block and a tile.
_INNER = (2, 7, 8, 17, 31, 32, 33, 64, 65, 127, 129, 256, 257, 513, 1023, 1024, 1025, 2049, 4099)
_OUTER = (2, 17, 33, 129, 1025)
# The least length of each tiling, and those that the axes get if there is room, innermost first.
_TILINGS = (
    (16, (48, 32, 16, 16)),
    (8, (24, 40, 16, 8)),
    (64, (256, 128, 192, 64)),
    (17, (137, 259, 131, 35)),  # More than one block each way, and a part of one.
)
# GPT-2's vocabulary: more than a 16-bit integer counts, and than one block of a row holds.
_LONG_ROW = 50_257
# More than CUDA launches along the second and third axes of a grid.
_MANY_ROWS = 65_599
_WIDE_SECONDS = 2.0
# What the other axes are cut to when one is long. Odd, and more than a first and a last.
_FEW = 3
# One more than the narrowest vector, and short enough for every axis at once.
_SHORT_AND_ODD = 5
_STEP = 4


@dataclass(frozen=True)
class Sizes:
    """The lengths that may change, with the innermost first, and the samples that change them."""

    example: Example
    lengths: Sequence[int]
    least: Sequence[int]
    inner: Sequence[int]
    """The groups that get the most lengths."""
    make: Callable[[Sequence[int], float], Sample | None]
    """From lengths and the most elements. Raises `TooLarge`, and is None if no call is valid."""
    most: int = MOST_ELEMENTS

    @property
    def _fews(self) -> tuple[int, ...]:
        """What the other axes may be cut to. One comes last, since it has faults of its own."""
        return (_FEW, 2, 1) if "one" in self.example.options.promised else (_FEW, 2)

    def _others(self, group: int, length: int, most: float) -> list[int]:
        cut = (int(min(n, max(most, low))) for n, low in zip(self.lengths, self.least, strict=True))
        return [length if own == group else n for own, n in enumerate(cut)]

    def along(self, group: int, length: int, slim: bool = False, room: int = 1) -> Sample | None:
        """With one group at `length`, and if need be the others short, or one of them longer."""
        if length < self.least[group]:
            return None
        tries = [self._others(group, length, most) for most in (math.inf, *self._fews)[slim:]]
        found = self._first_of(tries, room)
        # Distinct indices need room in what they refer to.
        few = self._others(group, length, _FEW)
        for other in (own for own, n in enumerate(self.lengths) if own != group and n < length):
            roomy = [length + 2 if own == other else n for own, n in enumerate(few)]
            if found is None and (sample := self._first_of([roomy], room)) and not sample.dropped:
                found = sample
        return found and replace(found, grows=(group, length))

    def _first_of(self, tries: Sequence[Sequence[int]], room: int) -> Sample | None:
        found = None
        for lengths in tries:
            try:
                if sample := self.make(lengths, room * self.most):
                    return sample
            except TooLarge:
                found = Sample("blocks", self.example.arguments, dropped=TOO_LARGE)
        return found

    def samples(self, compiles: bool) -> Iterator[Sample]:
        """Where each shape is compiled, the values' samples add a middling and a long one."""
        groups, families = range(len(self.lengths)), self.example.options.families
        if "blocks" in families and groups:
            for tiling in _TILINGS[: 1 if compiles else None]:
                yield from self._tiled(*tiling, 2 * self.most)
            yield from () if compiles else self._skinny()
        for group in groups[: 1 if compiles else None]:
            usual = (0, 1, *(_INNER if group in self.inner else _OUTER))
            for length in (0, 7) if compiles else usual:
                family = {0: "empty", 1: "one"}.get(length, "blocks")
                if family in families and (sample := self.along(group, length)):
                    yield replace(sample, family=family)
                    if sample.dropped:
                        break
        for group in self.inner if "blocks" in families and not compiles else ():
            yield from self.long_row(group)
        if len(groups) > 1 - compiles and (sample := self._all_at(1)):
            yield replace(sample, family="one")

    def _skinny(self) -> Iterator[Sample]:
        """One axis short and the others tiled, as in decoding, for which there are own kernels."""
        groups = range(len(self.lengths))
        shorts = (1, 4) if "one" in self.example.options.families else (4,)
        for group, short in itertools.product(groups[:3] if groups[1:] else (), shorts):
            for unit in (64, 16) if short >= self.least[group] else ():
                lengths = [short if g == group else max(unit, self.least[g]) for g in groups]
                if sample := self._taken(lengths, self.most):
                    yield replace(sample, family="blocks" if short > 1 else "one")
                    break

    def long_row(self, group: int = 0) -> Iterator[Sample]:
        """A kernel that keeps a row in one block has a limit to it, and may say so."""
        for sample in self._far(group, _LONG_ROW, 2 * SLOW_SECONDS, 2):
            yield replace(sample, kind=f"a long row {group}")

    def _all_at(self, length: int) -> Sample | None:
        try:
            return self.make([max(length, least) for least in self.least], self.most)
        except TooLarge:
            return None

    def ragged(self) -> Iterator[Sample]:
        """Every axis past a warp, for other families to build on."""
        if self.lengths and self.example.options.may_resize:
            yield from itertools.islice(self._tiled(9, (37, 35, 11, 9), self.most // 8), 1)

    def many_rows(self) -> Iterator[Sample]:
        for group in reversed(range(len(self.lengths))) if self.example.options.may_resize else ():
            for sample in self._far(group, _MANY_ROWS, _WIDE_SECONDS, 8):
                is_row = not group and len(self.lengths) > 1
                yield replace(sample, family="many-rows", kind="long rows" if is_row else "")

    def for_gradients(self) -> Iterator[Sample]:
        example = self.example
        if not self.lengths or not example.options.may_resize:
            return
        found = [self.along(0, BODY_AND_TAIL, slim=True), self._all_at(_SHORT_AND_ODD)]
        if "one" in example.options.promised and (single := self.along(0, 1, slim=True)):
            # One element, once normalized, has no slope. A right backward leaves only rounding.
            found += [] if example.is_flat_at(single.arguments) else [single]
        found += self._tiled(8, (16, 24, 8, 8), self.most // 16)
        # A backward sums along the axes that its forward does not.
        for group in dict.fromkeys((0, len(self.lengths) - 1)):
            found += self._far(group, 1031, SLOW_SECONDS / 10, 1)
        yield from (
            replace(s, family="gradients", grows=None) for s in found if s and not s.dropped
        )

    def _far(self, group: int, length: int, seconds: float, room: int) -> Iterator[Sample]:
        found: Sample | None = Sample("blocks", self.example.arguments, dropped=TOO_LARGE)
        for lengths in (self._others(group, length, few) for few in self._fews):
            if found and found.dropped and self._affords(lengths, seconds, math.inf):
                found = self._first_of([lengths], room)
        if found:
            yield replace(found, grows=(group, length))

    def _affords(self, lengths: Sequence[int], seconds: float, most: float) -> bool:
        """Whether the reference is quick enough, and its result small, a step before `lengths`."""
        start = [min(old, new) for old, new in zip(self.lengths, lengths, strict=True)]
        ratios = [new / max(old, 1) for old, new in zip(start, lengths, strict=True)]
        steps = math.ceil(math.log(max(math.prod(ratios), 1), _STEP))
        for step in range(1, steps):
            way = [round(n * r ** (step / steps)) for n, r in zip(start, ratios, strict=True)]
            try:
                sample = self.make(way, min(most, 8 * self.most))
            except TooLarge:
                return False
            taken, size = self.example.cost(sample.arguments) if sample else (0, 0)
            if _STEP * taken > seconds or size > 4 * self.most:
                return False
        return True

    def _tiled(self, unit: int, wanted: Sequence[int], most: int) -> Iterator[Sample]:
        """All axes at once. If they do not fit, as many as do, until each has had its turn."""
        groups = range(len(self.lengths))
        best = [
            max(wanted[min(g, len(wanted) - 1)], -(-self.least[g] // unit) * unit) for g in groups
        ]
        plain = [-(-max(least, 1) // unit) * unit for least in self.least]
        if sample := self._taken(best, most):
            yield sample
            return
        left = list(groups)
        while left:
            lengths, found, first = self._others(-1, 0, _FEW), None, left[0]
            if not self._taken(lengths, most):
                lengths = list(self.lengths)
            grown: list[int] = []
            for goal, group in (
                *((plain, g) for g in dict.fromkeys((*left, *groups))),
                *((best, g) for g in groups),
            ):
                new = [goal[g] if g == group else n for g, n in enumerate(lengths)]
                is_due = new != lengths and (goal is plain or group in grown)
                if is_due and (sample := self._taken(new, most)):
                    lengths, found = new, sample
                    grown.append(group)
            if found and set(grown) & set(left):
                yield found
            left = [group for group in left if group not in (first, *grown)]

    def _taken(self, lengths: Sequence[int], most: int) -> Sample | None:
        """One that the reference accepts, and is quick at."""
        try:
            sample = (
                self.make(lengths, most) if self._affords(lengths, SLOW_SECONDS, most) else None
            )
        except TooLarge:
            return None
        outputs = self.example.evaluate(sample.arguments) if sample else None
        return sample if outputs and all(o.size <= most for o in outputs) else None


def sizes_of(example: Example) -> Sizes:
    def make(lengths: Sequence[int], most: float) -> Sample | None:
        call = example.with_lengths(lengths, most)
        return None if call is None else Sample("blocks", call)

    # The first array's last axis too, which in a product is the one that is summed over.
    last = (0, example.arguments.arrays[0].ndim - 1)
    groups = enumerate(example.axes.groups)
    inner = [group for group, own in groups if not group or last in (m[:2] for m in own)]
    return Sizes(example, example.lengths, example.least, inner, make)
