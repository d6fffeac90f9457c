"""What the example call shows about an operator, learned from its reference alone."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_opverify.checks.explore.axes import find_axes
from pytest_opverify.checks.explore.ignored import find_ignored
from pytest_opverify.checks.explore.options import Options
from pytest_opverify.checks.precision import typical
from pytest_opverify.checks.reference import Reference, quietly, widen
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.dtypes import Array, DType, is_inexact, kind_of, rounded, widened
from pytest_opverify.core.trees import leaves

MOST_ELEMENTS = 2**16
"""In one array of a sample."""
# What the other axes are cut to when one is long. Odd, and more than a first and a last.
_FEW = 3
# A slope that falls to this share has lost three bits to cancellation.
_FLAT = 1 / 8


class Example:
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
        self.scales = [
            typical(output) if is_inexact(output.dtype) else 0 for output in self.outputs
        ]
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
