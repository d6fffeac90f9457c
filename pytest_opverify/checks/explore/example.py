"""What the example call shows about an operator, and calls like it at other sizes.

A derived call may be held against the kernel only if it is valid. So whatever holds in the example
is kept, and the reference is asked which arguments it ignores and which calls it accepts. No
argument's name plays a part.
"""

from __future__ import annotations

import math
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from pytest_opverify.checks.explore import structure
from pytest_opverify.checks.explore.axes import (
    Meaning,
    Shape,
    equal_axes,
    equal_to,
    extents,
    integers_of,
    measures,
    restated,
    with_integers,
    with_ratios,
)
from pytest_opverify.checks.explore.options import Options
from pytest_opverify.checks.explore.structure import Indices, Mask, Pool, Segments
from pytest_opverify.checks.reference import Reference, quietly, widen
from pytest_opverify.core.arguments import Arguments, Key, arrays_of
from pytest_opverify.core.arrays import rounded, same_bits
from pytest_opverify.core.dtypes import Array, DType, is_inexact, kind_of, widened

# A slope that falls to this share has lost three bits to cancellation.
_FLAT = 1 / 8


class TooLarge(Exception):
    """A call would have more elements than it may."""


class Example:
    """The example call, and what its reference accepts in place of it."""

    def __init__(
        self,
        arguments: Arguments,
        reference: Reference,
        dtype: DType,
        options: Options,
        aside: Callable[[], AbstractContextManager[object]],
    ) -> None:
        """Inside `aside`, work on the CPU is no fallback."""
        self._aside = aside
        self.arguments, self.reference = arguments, reference
        self.dtype, self.options = dtype, options
        self.reseed("")
        self.outputs = self.evaluate(arguments) or []
        self.is_elementwise = self._is_elementwise()
        every = range(len(arguments.arrays))
        unused = [index for index in every if self._is_unused(index)]
        self.buffers = [index for index in unused if index in reference.in_place]
        """In-place arguments that the reference does not read."""
        # With no other input, the result depends on nothing but special values, as for `isnan`.
        idle = self.buffers if len(unused) == len(every) else unused
        ignored = list(filter(self._is_ignored, idle))
        self.results = _results(arguments, [i for i in ignored if i in self.buffers], self.outputs)
        """The output buffers, each with the position of the output that it holds."""
        self._extents = self._of_inputs(extents(arguments.arrays))
        self.data = [index for index in every if index not in idle and self._is_data(index)]
        """The arrays whose values are free, unlike those of indices, counts and masks."""
        self.pools = {i: self._pool(i, i in idle) for i in every if i not in self.data}
        """What the others may hold."""
        self._repairs = {
            index: structure.repair_of(arguments.arrays[index], keeps_order=len(every) > 1)
            for index in self.data
            if index in arguments.floating and not self.is_elementwise
        }
        self.followers: dict[Key, Meaning] = {}
        """The arguments that restate sizes, as `normalized_shape` does."""
        self.pinned_by: list[Key] = []
        """Arguments that may depend on lengths in an unknown way. Those lengths stay."""
        self._find_axes([index for index in ignored if index not in self.results])

    def reseed(self, purpose: str) -> None:
        """From the example, so that samples follow `--op-seed` and are the same on every place."""
        starts = (array.reshape(-1)[:64].tobytes() for array in self.arguments.arrays)
        self.rng = np.random.default_rng(list(map(zlib.crc32, (purpose.encode(), *starts))))

    # Questions to the reference.

    def evaluate(self, call: Arguments) -> list[Array] | None:
        try:
            with self._aside(), quietly():
                return arrays_of(self.reference.run(widen(call)))
        except Exception:
            return None

    def accepts(self, call: Arguments | None) -> bool:
        return call is not None and self.evaluate(call) is not None

    def cost(self, call: Arguments) -> tuple[float, int]:
        """The reference's processor time, and the size of its largest output."""
        start = time.thread_time()
        outputs = self.evaluate(call) or ()
        return time.thread_time() - start, max((output.size for output in outputs), default=0)

    def gives(self, call: Arguments, expected: Sequence[Array] | None = None) -> bool:
        """Whether the result is `expected`, by default the example's."""
        return are_alike(self.evaluate(call), self.outputs if expected is None else expected)

    def ignores(self, key: Key) -> bool:
        items = integers_of(dict(self.arguments.items)[key])
        others = ([item + step for item in items] for step in (1, -1))
        return all(self.gives(with_integers(self.arguments, key, other)) for other in others)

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
        return self.gives(self.arguments.with_arrays(picked), picked[len(full) :])

    def _is_unused(self, index: int) -> bool:
        array = self.arguments.arrays[index]
        if kind_of(array.dtype) == "other" or not array.size:
            return False
        # Another array's values too, for a reference that looks one array up in the other.
        alike = (a for a in self.arguments.arrays[:2] if a.dtype == array.dtype and a.size)
        others = (np.resize(values, array.shape) for values in (*np.array([0, 3, -100]), *alike))
        return all(
            self.gives(self.arguments.replacing(index, o.astype(array.dtype))) for o in others
        )

    def _is_ignored(self, index: int) -> bool:
        """Then the reference accepts any size of it, and cannot vouch for one."""
        old = self.arguments.arrays[index]
        others = (np.zeros([n + step for n in old.shape], old.dtype) for step in (1, -1))
        return all(self.gives(self.arguments.replacing(index, other)) for other in others)

    def _is_data(self, index: int) -> bool:
        given, array = self.arguments, self.arguments.arrays[index]
        if self.options.keeps(index):
            return False
        if is_inexact(array.dtype):
            return not (structure.is_mask(array) and len(given.floating) > 1)
        if array.dtype != self.dtype or structure.segments_of(array, index, self._extents):
            return False
        return self.takes_any_integer(index)

    def takes_any_integer(self, index: int) -> bool:
        """An index is out of range, and a count makes the result grow."""
        given, array = self.arguments, self.arguments.arrays[index]
        outputs = self.evaluate(
            given.replacing(index, np.full(array.shape, 127).astype(array.dtype))
        )
        room = 2 * sum(a.size for a in (*self.outputs, *given.arrays))
        return outputs is not None and sum(output.size for output in outputs) <= room

    def _pool(self, index: int, is_idle: bool) -> Pool:
        array = self.arguments.arrays[index]
        if is_idle or self.is_elementwise or not array.size:
            return Pool(array)
        is_mask = array.dtype == bool or structure.is_mask(array)
        if array.dtype.kind not in "iu":
            return Mask(array) if is_mask else Pool(array)
        pool = structure.integers_in(self.arguments, index, self._extents, self.accepts)
        if not isinstance(pool, Indices):
            return pool
        if pool.is_known:
            return replace(pool, is_known=not self.options.keeps(index))
        # Quantised weights, say. Indices have one negative value at most, which means "none".
        has_signs = np.unique(array[array < 0]).size > 1
        return Mask(array) if is_mask else Pool(array) if has_signs else pool

    # Which lengths may change.

    def _find_axes(self, ignored: Sequence[int]) -> None:
        given = self.arguments
        offsets = [i for i, p in self.pools.items() if isinstance(p, Segments) and p.has_zero]
        self.axes = equal_axes(given, self.results, offsets)
        read = {n for i, a in enumerate(given.arrays) if i not in ignored for n in a.shape}
        self.pinned_by = [given.keys[i] for i in ignored if set(given.arrays[i].shape) - {*read, 1}]
        if self.pinned_by:
            self.axes = equal_axes(given, range(len(given.arrays)), ())
        self.lengths = self.axes.lengths(given)
        self.least = [0] * len(self.lengths)
        """For each group, the shortest length that an argument such as `k=5` leaves room for."""

    def settle(self, verdict_on: Callable[[Arguments], str]) -> None:
        """Find the numbers that restate sizes, and the lengths that can then change.

        Where the reference takes a number both as it is and as a size has become, the kernel is
        asked. It gets longer arrays and the same number, which makes no count too large.
        `verdict_on` says "right", "wrong" or "raised", or nothing if the call shows nothing.
        """
        given, sizes = self.arguments, self.sizes_of(self.arguments.arrays, self.outputs)
        numbers = {key: items for key, value in given.items if (items := integers_of(value))}
        ignored = set(filter(self.ignores, numbers))
        meanings = {
            key: [equal_to(item, sizes if key in ignored else self._extents) for item in items]
            for key, items in numbers.items()
        }
        meanings = {key: meaning for key, meaning in meanings.items() if any(meaning)}
        self.followers = {key: meaning for key, meaning in meanings.items() if key in ignored}
        undecided = list(self.followers)
        for key in (key for key in meanings if key not in ignored):
            stays, follows = (self._grown(meanings[key], key, it) for it in (False, True))
            if follows is None or not self.accepts(follows):
                continue
            if (
                stays is None
                or not self.accepts(stays)
                or (verdict_on(stays) in ("wrong", "raised") and verdict_on(follows) == "right")
            ):
                self.followers[key] = meanings[key]
        for key in undecided:
            if (stays := self._grown(meanings[key], key, False)) and verdict_on(stays) == "right":
                del self.followers[key]
            elif all(n & (n - 1) == 0 for n in numbers[key]):
                # It may be the width of a block that holds a whole row, and a power of two.
                odd = self._grown(meanings[key], key, True, lambda length: length + 1)
                if odd and verdict_on(odd) == "raised":
                    self._pin(key, self.followers.pop(key))
        for key, items in numbers.items():  # The sizes of the parts of a split.
            whole = [equal_to(sum(items), self._extents)] if items[1:] else []
            longer = self._grown(whole, key, False) if any(whole) else None
            if longer and verdict_on(longer) == "raised":
                self._pin(key, whole)
        self.axes = with_ratios(self.axes, self.lengths, self._can_double)
        self.lengths = self.axes.lengths(given)
        fixed = {k: v for k, v in numbers.items() if k not in {*ignored, *self.followers}}
        self.least = [self._least(length, fixed) for length in self.lengths]
        for key, meaning in self.followers.items():
            if numbers[key] == sorted(numbers[key]) and numbers[key][0] == 0:  # A list of offsets.
                for group in self._groups_of(meaning[-1:]):
                    self.least[group] = max(self.least[group], numbers[key][-2] + 1)

    @property
    def is_free(self) -> bool:
        """The kernel is told nothing about the shapes that the reference is not."""
        return not (self.pinned_by or any(map(self.ignores, self.followers)))

    def sizes_of(self, arrays: Sequence[Array], outputs: Sequence[Array] = ()) -> structure.Sizes:
        integers = [i for i, pool in self.pools.items() if isinstance(pool, (Indices, Segments))]
        return self._of_inputs(measures(arrays, outputs, integers))

    def _of_inputs(self, sizes: structure.Sizes) -> structure.Sizes:
        """Without those of the output buffers, which follow the results."""
        return {m: n for m, n in sizes.items() if m.what == "result" or m.array not in self.results}

    def _groups_of(self, meaning: Meaning) -> list[int]:
        """Those on which a number of this meaning depends."""
        return [
            group
            for group, members in enumerate(self.axes.groups)
            if any(
                m.what != "input" or (m.array == index and m.start <= axis < m.end)
                for own in meaning
                for m in own
                for index, axis, *_ in members
            )
        ]

    def _grown(
        self, meaning: Meaning, key: Key, follows: bool, grow: Callable[[int], int] = (2).__mul__
    ) -> Arguments | None:
        groups = self._groups_of(meaning)
        lengths = [grow(n) if group in groups else n for group, n in enumerate(self.lengths)]
        followers = {
            k: m for k, m in {**self.followers, key: meaning}.items() if follows or k != key
        }
        return self.shaped(self.axes.shapes(self.arguments, lengths), followers)

    def _pin(self, key: Key, meaning: Meaning) -> None:
        for group in reversed(self._groups_of(meaning)):
            self.axes = self.axes.without(group)
        self.lengths = self.axes.lengths(self.arguments)
        self.pinned_by.append(key)

    def _can_double(self, *groups: int) -> bool:
        lengths = [2 * n if group in groups else n for group, n in enumerate(self.lengths)]
        return self.accepts(self.with_lengths(lengths))

    def _least(self, length: int, numbers: Mapping[Key, list[int]]) -> int:
        """A reference that takes a `k` beyond the length would not refuse a length below `k`."""
        least = 0
        for key, items in () if self.is_elementwise else numbers.items():
            beyond = [length + 1 if 1 < item <= length else item for item in items]
            if beyond != items and self.accepts(with_integers(self.arguments, key, beyond)):
                least = max(least, *(item for item in items if item <= length))
        return least

    # Calls like the example.

    def with_lengths(self, lengths: Sequence[int], most: float = math.inf) -> Arguments | None:
        """One for each group. None if no call of these lengths is valid."""
        shapes = self.axes.shapes(self.arguments, lengths)
        if any(math.prod(s) > most for i, s in enumerate(shapes) if i not in self.results):
            raise TooLarge
        return self.shaped(shapes)

    def shaped(
        self, shapes: Sequence[Shape], followers: Mapping[Key, Meaning] | None = None
    ) -> Arguments | None:
        olds = self.arguments.arrays
        arrays: list[Array] = []
        sizes = extents([np.broadcast_to(0, shape) for shape in shapes])
        for index, shape in enumerate(shapes):
            # The offsets of the queries and those of the keys, say.
            twins = [
                arrays[other]
                for other in (range(index) if index in self.pools else ())
                if shapes[other] == shape and same_bits(olds[other], olds[index])
            ]
            if (new := twins[0].copy() if twins else self._draw(index, shape, sizes)) is None:
                return None
            arrays.append(new)
        return self.completed(self.arguments.with_arrays(arrays), followers)

    def cut(self, call: Arguments, group: int, start: int, length: int) -> Arguments | None:
        """A part of `call` that is valid if `call` is."""
        arrays = self.axes.cut(call, group, start, length)
        sizes = extents(arrays)
        for index, pool in self.pools.items():
            new = pool.fitted(arrays[index], sizes)
            if new is None or pool.traits(new) - pool.traits(call.arrays[index]):
                return None
            arrays[index] = new
        return self.repaired(call.with_arrays(arrays))

    def repaired(self, call: Arguments) -> Arguments | None:
        """With its matrices symmetric again, say, and complete. None if they cannot be."""
        arrays = [
            self._repairs[i](a) if i in self._repairs else a for i, a in enumerate(call.arrays)
        ]
        return None if any(a is None for a in arrays) else self.completed(call.with_arrays(arrays))

    def keeps_form(self, call: Arguments) -> bool:
        found = ((repair(call.arrays[i]), call.arrays[i]) for i, repair in self._repairs.items())
        return all(new is not None and same_bits(new, old) for new, old in found)

    def completed(
        self, call: Arguments, followers: Mapping[Key, Meaning] | None = None
    ) -> Arguments | None:
        """With the numbers that restate sizes, and each output buffer in its result's shape."""
        followers = self.followers if followers is None else followers
        of_results = {
            key: meaning
            for key, meaning in followers.items()
            if any(m.what == "result" for own in meaning for m in own)
        }
        early = {key: meaning for key, meaning in followers.items() if key not in of_results}
        made = restated(call, early, self.sizes_of(call.arrays)) if early else call
        outputs = self.evaluate(made) if made and (self.results or of_results) else None
        if made is None or outputs is None or len(outputs) != len(self.outputs):
            return made
        for index, position in self.results.items():
            old, output = self.arguments.arrays[index], outputs[position]
            shape = output.shape if old.shape == self.outputs[position].shape else (output.size,)
            if made.arrays[index].shape != shape:
                made = made.replacing(index, np.resize(old, shape))
        return restated(made, of_results, self.sizes_of(made.arrays, outputs))

    def _draw(self, index: int, shape: Shape, sizes: structure.Sizes) -> Array | None:
        """Values like the example's: in its range, and of its structure."""
        old = self.arguments.arrays[index]
        if old.size and (pool := self.pools.get(index)):
            is_kept = old.shape == shape and not isinstance(pool, (Indices, Segments))
            return old.copy() if is_kept else pool.drawn(shape, sizes, self.rng)
        return old.copy() if old.shape == shape else self.fresh(index, shape)

    def fresh(self, index: int, shape: Shape) -> Array:
        """Other values for an array of `data`."""
        old, size = self.arguments.arrays[index], math.prod(shape)
        if not old.size:
            return np.ones(shape, old.dtype)
        values = old.reshape(-1).astype(widened(old.dtype))
        if is_inexact(old.dtype) and np.isfinite(values).all():
            new = self._between(values.real, size)
            new = new + 1j * self._between(values.imag, size) if values.dtype.kind == "c" else new
        else:
            new = self.rng.choice(values, size)
        new = rounded(new.reshape(shape), old.dtype)
        new = np.sort(new) if new.ndim and structure.is_sorted(old) else new
        repaired = self._repairs[index](new) if index in self._repairs else None
        return new if repaired is None else repaired

    def _between(self, values: Array, size: int) -> Array:
        share = self.rng.random(size)
        return np.asarray(values.min() * (1 - share) + values.max() * share)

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
        before, after = (self.evaluate(c) for c in (call, call.replacing(index, np.asarray(moved))))
        for old, new in zip(before or (), after or (), strict=False):
            if is_inexact(old.dtype) and old.size and old.shape == new.shape:
                return float(np.median(np.abs(new - old) / np.maximum(np.abs(old), 1e-100)))
        return 0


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


def are_alike(outputs: Sequence[Array] | None, expected: Sequence[Array]) -> bool:
    """Of two results of the reference."""
    if outputs is None or [o.shape for o in outputs] != [e.shape for e in expected]:
        return False
    return all(
        # NumPy's own vector and scalar loops may differ in the last digit.
        np.allclose(o, e, 1e-12, 0, equal_nan=True) if o.dtype.kind in "fc" else (o == e).all()
        for o, e in zip(outputs, expected, strict=True)
    )
