"""Which lengths of an example change together, and which of its numbers restate them.

One example cannot show that a relation between its lengths is chance, so each is kept: axes of one
length stay equal, offsets stay one longer than what they divide, and a half stays a half.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pytest_opverify.core.arguments import Arguments, Key
from pytest_opverify.core.dtypes import Array

Shape = tuple[int, ...]


class Member(NamedTuple):
    """An axis, whose length is `factor` times that of its group, plus `extra`."""

    array: int
    axis: int
    factor: int = 1
    extra: int = 0


@dataclass(frozen=True)
class Axes:
    """An axis of length one belongs to no group: it may be there to be broadcast.

    Nor does one of an output buffer, which follows the result. The first group is that of the last
    axis of the largest array, along which kernels vectorize.
    """

    groups: tuple[tuple[Member, ...], ...]

    def lengths(self, call: Arguments) -> list[int]:
        firsts = (members[0] for members in self.groups)
        return [(call.arrays[m.array].shape[m.axis] - m.extra) // m.factor for m in firsts]

    def shapes(self, call: Arguments, lengths: Sequence[int]) -> list[Shape]:
        shapes = [list(array.shape) for array in call.arrays]
        for members, length in zip(self.groups, lengths, strict=True):
            for member in members:
                shapes[member.array][member.axis] = length * member.factor + member.extra
        return [tuple(shape) for shape in shapes]

    def fit(self, call: Arguments, example: Arguments) -> bool:
        """Whether `call` has the example's shapes, but for the lengths of the groups."""
        if [a.ndim for a in call.arrays] != [a.ndim for a in example.arrays]:
            return False
        shapes = self.shapes(call, self.lengths(call))
        return shapes == [array.shape for array in call.arrays]

    def cut(self, call: Arguments, group: int, start: int, length: int) -> list[Array]:
        arrays = list(call.arrays)
        for index, axis, factor, extra in self.groups[group]:
            window = slice(start * factor, (start + length) * factor + extra)
            arrays[index] = arrays[index][(slice(None),) * axis + (window,)].copy()
        return arrays

    def without(self, group: int) -> Axes:
        return Axes(self.groups[:group] + self.groups[group + 1 :])


def equal_axes(example: Arguments, buffers: Collection[int], offsets: Collection[int]) -> Axes:
    arrays = example.arrays
    by_length: dict[int, list[Member]] = {}
    for index in sorted(range(len(arrays)), key=lambda index: -arrays[index].size):
        for axis in reversed(range(arrays[index].ndim)):
            if arrays[index].shape[axis] > 1 and index not in buffers:
                by_length.setdefault(arrays[index].shape[axis], []).append(Member(index, axis))
    for length in sorted({len(arrays[index]) for index in offsets}, reverse=True):
        if length - 1 in by_length:
            longer = by_length.pop(length)
            by_length[length - 1] += (m._replace(extra=m.extra + 1) for m in longer)
    return Axes(tuple(map(tuple, by_length.values())))


def with_ratios(axes: Axes, lengths: Sequence[int], can_double: Callable[..., bool]) -> Axes:
    """Joins two groups of which neither can double alone, as the rows of a rotary table cannot."""
    groups = dict(enumerate(axes.groups))
    stuck = [group for group in groups if not can_double(group)]
    for pair in itertools.combinations(stuck, 2):
        short, long = sorted(pair, key=lambda group: lengths[group])
        factor, rest = divmod(lengths[long], lengths[short])
        if not rest and groups.keys() >= {*pair} and can_double(*pair):
            scaled = (m._replace(factor=m.factor * factor) for m in groups[long])
            groups[pair[0]] = (*groups[short], *scaled)
            del groups[pair[1]]
    return Axes(tuple(groups.values()))


class Measure(NamedTuple):
    """A size that a call has: the product of some neighbouring axes of an input or a result.

    Of an array of integers, also its largest value, its longest segment or their number.
    """

    what: str
    array: int
    start: int = 0
    end: int = 0


def extents(arrays: Sequence[Array], what: str = "input") -> dict[Measure, int]:
    return {
        Measure(what, index, start, end): math.prod(array.shape[start:end])
        for index, array in enumerate(arrays)
        for start, end in itertools.combinations(range(array.ndim + 1), 2)
    }


def measures(
    arrays: Sequence[Array], outputs: Sequence[Array], integers: Collection[int]
) -> dict[Measure, int]:
    found = extents(arrays) | extents(outputs, "result")
    for index in integers:
        values = arrays[index].reshape(-1).astype(np.int64)
        found[Measure("largest", index)] = int(values.max(initial=0))
        found[Measure("longest", index)] = int(np.diff(values).max(initial=0))
        found[Measure("segments", index)] = values.size - 1
    return found


def equal_to(number: int, sizes: Mapping[Measure, int]) -> list[Measure]:
    """Single axes of the inputs if there are any, since those are meant most often."""
    found = [measure for measure, size in sizes.items() if size == number > 1]
    return [m for m in found if m.what == "input" and m.end - m.start == 1] or found


Meaning = list[list[Measure]]
"""For each integer of an argument, the measures that it equals in the example."""


def integers_of(value: Any) -> list[int]:
    """Those of an argument that is an integer, or a list of integers."""
    items = value if type(value) in (list, tuple) else [value]
    is_integers = all(isinstance(x, (int, np.integer)) and not isinstance(x, bool) for x in items)
    return [int(item) for item in items] if is_integers else []


def with_integers(call: Arguments, key: Key, items: Sequence[int]) -> Arguments:
    old = dict(call.items)[key]
    return with_argument(call, key, type(old)(items if np.ndim(old) else items[0]))


def with_argument(call: Arguments, key: Key, value: Any) -> Arguments:
    if isinstance(key, str):
        return dataclasses.replace(call, attrs={**call.attrs, key: value})
    return dataclasses.replace(call, args=(*call.args[:key], value, *call.args[key + 1 :]))


def restated(
    call: Arguments, followers: Mapping[Key, Meaning], sizes: Mapping[Measure, int]
) -> Arguments | None:
    """None if a number has several meanings, which no longer agree."""
    for key, meaning in followers.items():
        olds = integers_of(dict(call.items)[key])
        news = [
            {sizes.get(m) for m in own} or {old} for own, old in zip(meaning, olds, strict=True)
        ]
        items = [new.pop() if len(new) == 1 else None for new in news]
        if None in items:
            return None
        if items != olds:
            call = with_integers(call, key, [item or 0 for item in items])
    return call
