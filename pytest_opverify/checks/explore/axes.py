"""Which axes of an example's arrays must have one length, and calls with other lengths."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.checks.explore.ignored import Ignored, parameter, with_argument
from pytest_opverify.core.arguments import Arguments, Key
from pytest_opverify.core.dtypes import Array

Member = tuple[int, int]
"""An array's index, and one of its axes."""
Accepts = Callable[[Arguments], bool]

_NAMES_AN_AXIS = re.compile(r"ax[ie]s|dim|perm|order|source|destination", re.IGNORECASE)
# A smaller number that happens to equal a length is more likely an axis or an option.
_LEAST_LENGTH = 5
# Trying every subset of more axes than this would take longer than the samples do.
_MOST_TIED = 8


@dataclass(frozen=True)
class Axes:
    """An axis of length one belongs to no group: it may be there to be broadcast.

    Nor does one of an output buffer, which follows the result.
    """

    groups: tuple[tuple[Member, ...], ...]
    followers: Mapping[Key, tuple[int | None, ...]]
    """Arguments that restate lengths, as `normalized_shape` does, with the group of each."""
    least: tuple[int, ...]
    """For each group, the shortest length that an argument such as `k=5` leaves room for."""
    pinned_by: tuple[Key, ...]
    """Ignored arguments that may depend on lengths in an unknown way. Those lengths stay."""

    def lengths(self, arguments: Arguments) -> list[int]:
        return [arguments.arrays[index].shape[axis] for (index, axis), *_ in self.groups]

    def shapes(self, arguments: Arguments, lengths: Sequence[int]) -> list[tuple[int, ...]]:
        shapes = [list(array.shape) for array in arguments.arrays]
        for members, length in zip(self.groups, lengths, strict=True):
            for index, axis in members:
                shapes[index][axis] = length
        return [tuple(shape) for shape in shapes]

    def with_arrays(self, arguments: Arguments, arrays: Sequence[Array]) -> Arguments:
        """The call on arrays of other lengths."""
        changed = arguments.with_arrays(arrays)
        lengths = self.lengths(changed)
        for key, groups in self.followers.items():
            old = _get(changed, key)
            new = [
                n if g is None else lengths[g]
                for g, n in zip(groups, np.ravel(old).tolist(), strict=True)
            ]
            changed = with_argument(changed, key, type(old)(new if np.ndim(old) else new[0]))
        return changed

    def cut(self, arguments: Arguments, group: int, window: slice) -> Arguments:
        arrays = list(arguments.arrays)
        for index, axis in self.groups[group]:
            arrays[index] = arrays[index][(slice(None),) * axis + (window,)].copy()
        return self.with_arrays(arguments, arrays)


def find_axes(
    example: Arguments,
    outputs: Sequence[Array],
    ignored: Ignored,
    accepts: Accepts,
    ignores: Accepts,
) -> Axes:
    """`accepts` says whether the reference takes a call, `ignores` whether its result stays."""
    by_length: dict[int, list[Member]] = {}
    for index, array in enumerate(example.arrays):
        for axis, length in enumerate(array.shape):
            if length > 1 and index not in ignored.results:
                by_length.setdefault(length, []).append((index, axis))
    numbers = {key: value for key, value in example.items if _may_be_lengths(example, key, value)}
    restating = {
        key: value
        for key, value in numbers.items()
        if _restates(example, key, value, set(by_length), accepts, ignores)
    }
    restating |= {
        key: items
        for key, items in ignored.numbers.items()
        if max(items) >= _LEAST_LENGTH and set(items) <= {*by_length, 1, -1}
    }
    pins = dict(_pins(example, outputs, ignored, by_length, restating))
    fixed = [n for key, value in numbers.items() if key not in restating for n in np.ravel(value)]
    tied = {int(n) for value in restating.values() for n in np.ravel(value)}
    tied.update(length for index in ignored.arrays for length in example.arrays[index].shape)
    groups = [
        (length, group)
        for length, members in by_length.items()
        if not any(length in pinned for pinned in pins.values())
        for group in ([tuple(members)] if length in tied else _untied(example, members, accepts))
    ]
    lengths = [length for length, _ in groups]
    return Axes(
        tuple(group for _, group in groups),
        {
            key: tuple(lengths.index(n) if n in lengths else None for n in np.ravel(value))
            for key, value in restating.items()
        },
        tuple(int(max((n for n in fixed if 1 < n <= length), default=0)) for length in lengths),
        tuple(key for key, pinned in pins.items() if pinned),
    )


def _pins(
    example: Arguments,
    outputs: Sequence[Array],
    ignored: Ignored,
    by_length: Mapping[int, list[Member]],
    restating: Collection[Key],
) -> Iterator[tuple[Key, set[int]]]:
    """Each ignored argument that can follow no axis, with the lengths that it may depend on."""
    read = {n for n, members in by_length.items() for i, _ in members if i not in ignored.arrays}
    for index in ignored.arrays:
        if not set(example.arrays[index].shape) <= {*read, 1}:
            yield example.keys[index], set(by_length)
    products = {
        math.prod(array.shape[start:end])
        for array in (*example.arrays, *outputs)
        for start, end in itertools.combinations(range(array.ndim + 1), 2)
    }
    for key, items in ignored.numbers.items():
        if key not in restating:
            is_derived = products.intersection(items) - {*by_length, 1}
            yield key, set(by_length) if is_derived else set(by_length).intersection(items)


def _untied(
    example: Arguments, members: list[Member], accepts: Accepts
) -> Iterator[tuple[Member, ...]]:
    """Equal lengths may be chance, as in a product of square matrices. The reference knows."""

    def can_grow(some: Sequence[Member]) -> bool:
        arrays = list(example.arrays)
        for index, axis in some:
            arrays[index] = arrays[index].take([*range(arrays[index].shape[axis]), 0], axis)
        return accepts(example.with_arrays(arrays))

    left = list(members)
    for count in (1, 2, 3) if len(members) <= _MOST_TIED else ():
        for some in itertools.combinations(members, count):
            rest = [member for member in left if member not in some]
            # Both ways, since a reference may just ignore the end of a longer array.
            if rest and len(rest) == len(left) - count and can_grow(some) and can_grow(rest):
                left = rest
                yield some
    yield tuple(left)


def _may_be_lengths(example: Arguments, key: Key, value: Any) -> bool:
    items = value if type(value) in (list, tuple) else [value]
    is_integers = bool(items) and all(type(item) is int for item in items)
    return is_integers and not _NAMES_AN_AXIS.search(parameter(example, key))


def _restates(
    example: Arguments, key: Key, value: Any, lengths: set[int], accepts: Accepts, ignores: Accepts
) -> bool:
    """Whether the argument names lengths, and the reference has no use for other values of it."""
    items = np.ravel(value).tolist()
    is_telling = max(items) >= _LEAST_LENGTH or "shape" in parameter(example, key)
    if not (is_telling and set(items) <= {*lengths, 1, -1} and lengths.intersection(items)):
        return False
    other = with_argument(
        example, key, value + 1 if isinstance(value, int) else [n + 1 for n in value]
    )
    return ignores(other) or not accepts(other)


def _get(arguments: Arguments, key: Key) -> Any:
    return arguments.attrs[key] if isinstance(key, str) else arguments.args[key]
