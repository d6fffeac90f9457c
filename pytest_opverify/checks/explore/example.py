"""What the example call shows about an operator, learned from its reference alone.

A derived call may be held against the kernel only if it is valid. So the reference is asked: which
arguments it ignores, which axes must keep one length, and which values it accepts.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from pytest_opverify.checks.explore.options import Options
from pytest_opverify.checks.reference import Reference, quietly, widen
from pytest_opverify.core.arguments import Arguments, Key
from pytest_opverify.core.arrays import rounded
from pytest_opverify.core.dtypes import Array, DType, is_inexact, kind_of, widened
from pytest_opverify.core.trees import leaves

Test = Callable[[Arguments], bool]

_NAMES_NO_SIZE = re.compile(r"block|tile|warp|stage|thread|seed", re.IGNORECASE)


@dataclass(frozen=True)
class Ignored:
    """The arguments that the kernel takes and the reference ignores.

    The reference accepts any size of those, so it cannot vouch for a call in which they change.
    """

    results: Mapping[int, int]
    """The output buffers, each with the position of the output that it holds."""
    arrays: Sequence[int]
    """The other arrays, such as a workspace."""
    numbers: Mapping[Key, list[int]]


class _Untouchable:
    """Any use of it raises. A result may stay the same for several mere values by chance."""

    is_touched = False
    """For code that swallows the error, as `==` does before NumPy 1.25."""

    def __bool__(self) -> NoReturn:
        self.is_touched = True
        raise TypeError

    def __eq__(self, other: object) -> bool:
        return bool(self)


def find_ignored(
    example: Arguments,
    outputs: Sequence[Array],
    unused: Sequence[int],
    in_place: Collection[int],
    stays: Test,
) -> Ignored:
    """`unused` are the arrays whose values do not matter. `stays` says whether the result does."""

    def is_ignored(index: int) -> bool:
        old, probe = example.arrays[index], _Untouchable()
        others = [np.zeros([n + step for n in old.shape], old.dtype) for step in (1, -1)]
        others += [np.full(old.shape, probe)] if index not in in_place else []
        all_stay = all(stays(example.replacing(index, other)) for other in others)
        return all_stay and not probe.is_touched

    def is_ignored_number(key: Key) -> bool:
        probe = _Untouchable()
        return stays(with_argument(example, key, probe)) and not probe.is_touched

    arrays = list(filter(is_ignored, unused))
    results = _results(example, [index for index in arrays if index in in_place], outputs)
    numbers = {
        key: np.ravel(value).tolist()
        for key, value in example.items
        if _may_be_sizes(parameter(example, key), value) and is_ignored_number(key)
    }
    return Ignored(results, [index for index in arrays if index not in results], numbers)


def _results(example: Arguments, buffers: list[int], outputs: Sequence[Array]) -> dict[int, int]:
    """Buffers and outputs of one shape pair up in order, if there are as many of each."""
    results: dict[int, int] = {}
    for shape in {example.arrays[index].shape for index in buffers}:
        own = [index for index in buffers if example.arrays[index].shape == shape]
        alike = [position for position, output in enumerate(outputs) if output.shape == shape]
        flat = [position for position, output in enumerate(outputs) if (output.size,) == shape]
        if len(own) == len(alike or flat):
            results.update(zip(own, alike or flat, strict=True))
    return results


def _may_be_sizes(name: str, value: Any) -> bool:
    items = value if type(value) in (list, tuple) else [value]
    is_integers = all(isinstance(item, (int, np.integer)) for item in items)
    return is_integers and max(items, default=0) > 1 and not _NAMES_NO_SIZE.search(name)


def parameter(arguments: Arguments, key: Key) -> str:
    """The name of an argument, if it is known."""
    return key if isinstance(key, str) else "".join(arguments.parameters[key : key + 1])


def with_argument(arguments: Arguments, key: Key, value: Any) -> Arguments:
    if isinstance(key, str):
        return dataclasses.replace(arguments, attrs={**arguments.attrs, key: value})
    args = (*arguments.args[:key], value, *arguments.args[key + 1 :])
    return dataclasses.replace(arguments, args=args)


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


MOST_ELEMENTS = 2**16
"""In one array of a sample."""
# What the other axes are cut to when one is long. Odd, and more than a first and a last.
_FEW = 3
# A slope that falls to this share has lost three bits to cancellation.
_FLAT = 1 / 8


class Example:
    """The example call, and what its reference accepts in place of it."""

    def __init__(
        self, arguments: Arguments, reference: Reference, dtype: DType, options: Options
    ) -> None:
        self.arguments, self.reference, self.dtype, self.options = (
            arguments,
            reference,
            dtype,
            options,
        )
        # From the example, so that samples follow `--op-seed` and are the same on every place.
        seed = [zlib.crc32(array.reshape(-1)[:64].tobytes()) for array in arguments.arrays]
        self.rng = np.random.default_rng([0, *seed])
        self.outputs = self._evaluate(arguments) or []
        self.is_elementwise = self._is_elementwise()
        unused = [index for index in range(len(arguments.arrays)) if self._is_unused(index)]
        stays = self._has_same_outputs
        self._ignored = find_ignored(arguments, self.outputs, unused, reference.in_place, stays)
        self.axes = find_axes(arguments, self.outputs, self._ignored, self.accepts, stays)
        self.buffers = [index for index in unused if index in reference.in_place]
        """In-place arguments that the reference does not read."""
        # With no other input, the result depends on nothing but special values, as for `isnan`.
        idle = self.buffers if len(unused) == len(arguments.arrays) else unused
        self.data = [i for i in range(len(arguments.arrays)) if i not in idle and self._is_data(i)]
        """The arrays whose values are free, unlike those of indices, counts and masks."""

    def _evaluate(self, arguments: Arguments) -> list[Array] | None:
        try:
            with quietly():
                return arrays_of(self.reference.run(widen(arguments)))
        except Exception:
            return None

    def accepts(self, arguments: Arguments) -> bool:
        return self._evaluate(arguments) is not None

    def _has_same_outputs(
        self, arguments: Arguments, expected: Sequence[Array] | None = None
    ) -> bool:
        outputs, expected = (
            self._evaluate(arguments),
            self.outputs if expected is None else expected,
        )
        if outputs is None or [o.shape for o in outputs] != [e.shape for e in expected]:
            return False
        return all(
            # NumPy's own vector and scalar loops may differ in the last digit.
            np.allclose(o, e, 1e-12, 0, equal_nan=True) if o.dtype.kind in "fc" else (o == e).all()
            for o, e in zip(outputs, expected, strict=True)
        )

    def _is_elementwise(self) -> bool:
        shapes = {output.shape for output in self.outputs}
        if len(shapes) != 1 or not self.arguments.arrays:
            return False
        shape = shapes.pop()
        try:
            full = [np.broadcast_to(array, shape) for array in self.arguments.arrays]
        except ValueError:
            return False
        picks = self.rng.integers(0, max(math.prod(shape) // 2, 1), shape)
        if not picks.size:
            return False
        picked = [np.asarray(array.reshape(-1)[picks]) for array in (*full, *self.outputs)]
        return self._has_same_outputs(self.arguments.with_arrays(picked), picked[len(full) :])

    def _is_unused(self, index: int) -> bool:
        array = self.arguments.arrays[index]
        if kind_of(array.dtype) == "other" or not array.size:
            return False
        others = (np.full(array.shape, value).astype(array.dtype) for value in (0, 3, -100))
        return all(
            self._has_same_outputs(self.arguments.replacing(index, other)) for other in others
        )

    def _is_data(self, index: int) -> bool:
        array = self.arguments.arrays[index]
        if self.options.domains.get(index, ()) is None:
            return False
        if is_inexact(array.dtype):
            return not (_is_mask(array) and len(self.arguments.floating) > 1)
        if array.dtype != self.dtype:
            return False
        # An index is out of range, and a count makes the result grow.
        outputs = self._evaluate(
            self.arguments.replacing(index, np.full(array.shape, 127).astype(array.dtype))
        )
        room = 2 * sum(a.size for a in (*self.outputs, *self.arguments.arrays))
        return outputs is not None and sum(output.size for output in outputs) <= room

    @functools.cached_property
    def main_group(self) -> int | None:
        """That of the last axis of the largest array, along which kernels vectorize."""
        arrays, groups = self.arguments.arrays, self.axes.groups
        members = {(arrays[i].size, -i, axis): g for g, own in enumerate(groups) for i, axis in own}
        return members[max(members)] if members else None

    def sized(self, group: int, length: int, *, slim: bool = False) -> Arguments | None:
        """With one group at `length`, and if need be the others short. None if it is too large."""
        for most in (math.inf, _FEW)[slim:]:
            lengths = [
                length if own == group else int(min(old, max(most, self.axes.least[own])))
                for own, old in enumerate(self.axes.lengths(self.arguments))
            ]
            if call := self.with_lengths(lengths):
                return call
        return None

    def with_lengths(self, lengths: Sequence[int]) -> Arguments | None:
        """One for each group. None if the call is too large."""
        shapes = self.axes.shapes(self.arguments, lengths)
        resized = (own for index, own in enumerate(shapes) if index not in self._ignored.results)
        if max(map(math.prod, resized), default=0) > MOST_ELEMENTS:
            return None
        return self.shaped(shapes)

    def shaped(self, shapes: Sequence[tuple[int, ...]]) -> Arguments:
        arrays = [self._draw(index, shape) for index, shape in enumerate(shapes)]
        if all(
            len(shape) == old.ndim for shape, old in zip(shapes, self.arguments.arrays, strict=True)
        ):
            return self.fitted(self.axes.with_arrays(self.arguments, arrays))
        return self.fitted(self.arguments.with_arrays(arrays))

    def fitted(self, call: Arguments) -> Arguments:
        """With each output buffer in the shape of its result."""
        outputs = self._evaluate(call) if self._ignored.results else None
        if outputs is None or len(outputs) != len(self.outputs):
            return call
        for index, position in self._ignored.results.items():
            old, output = self.arguments.arrays[index], outputs[position]
            shape = output.shape if old.shape == self.outputs[position].shape else (output.size,)
            if call.arrays[index].shape != shape:
                call = call.replacing(index, np.resize(old, shape))
        return call

    def is_flat_at(self, call: Arguments) -> bool:
        """Whether an input moves the result far less than in the example."""
        return not self.is_elementwise and any(
            self._response(call, index) < _FLAT * self._response(self.arguments, index)
            for index in self.arguments.floating
        )

    def _response(self, call: Arguments, index: int) -> float:
        """By what share the first output typically moves when an input does by a small one."""
        array = widen(call).arrays[index]
        moved = array * (1 + np.random.default_rng(0).uniform(1e-4, 1e-3, array.shape))
        before, after = (
            self._evaluate(c) for c in (call, call.replacing(index, np.asarray(moved)))
        )
        for old, new in zip(before or (), after or (), strict=False):
            if is_inexact(old.dtype) and old.size and old.shape == new.shape:
                return float(np.median(np.abs(new - old) / np.maximum(np.abs(old), 1e-100)))
        return 0

    def _draw(self, index: int, shape: tuple[int, ...]) -> Array:
        """Values like the example's: in its range, and sorted or distinct if those are."""
        old, size = self.arguments.arrays[index], math.prod(shape)
        if old.shape == shape or not old.size:
            return old.copy() if old.shape == shape else np.ones(shape, old.dtype)
        values = old.reshape(-1).astype(widened(old.dtype))
        if index in self.data and is_inexact(old.dtype) and np.isfinite(values).all():
            new = self._between(values.real, size)
            new = new + 1j * self._between(values.imag, size) if values.dtype.kind == "c" else new
        elif index not in self.data and values.dtype.kind in "iu" and _is_distinct(values):
            # Where indices repeat, a scatter on a device has no one right answer.
            new = self.rng.permutation(values if size <= values.size else np.arange(size))[:size]
        else:
            new = self.rng.choice(values, size)
        new = rounded(new.reshape(shape), old.dtype)
        return np.sort(new) if new.ndim and _is_sorted(old) else new

    def _between(self, values: Array, size: int) -> Array:
        share = self.rng.random(size)
        return np.asarray(values.min() * (1 - share) + values.max() * share)


def arrays_of(result: Any) -> list[Array]:
    return [np.asarray(leaf) for leaf in leaves(result) if leaf is not None]


def _is_mask(array: Array) -> bool:
    return (
        array.size > 2 and bool(((array == 0) | (array == 1)).all()) and np.unique(array).size == 2
    )


def _is_distinct(values: Array) -> bool:
    return values.size > 1 and np.unique(values).size == values.size


def _is_sorted(array: Array) -> bool:
    if (
        array.ndim == 0
        or array.shape[-1] < 2
        or array.size < 6
        or kind_of(array.dtype) == "complex"
    ):
        return False
    return bool((array[..., 1:] >= array[..., :-1]).all())
