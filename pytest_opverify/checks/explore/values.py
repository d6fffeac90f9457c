"""The samples that change an example's values: special ones, other scales, ties."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from pytest_opverify.checks.explore.example import Example
from pytest_opverify.checks.explore.samples import MOST_SINGLED_OUT, Sample
from pytest_opverify.checks.tolerance.precision import digits_of, limits_of
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import rounded, same_bits
from pytest_opverify.core.dtypes import Array, DType, is_inexact, kind_of, widened

Change = Callable[[Array], "Array | None"]
"""New values for an array, or None if the family has none for its dtype."""
Specials = Callable[[DType], Sequence[Any]]

_HALVES = (0.5, -0.5, 1.5, -1.5, 2.5, -2.5, 1, -1, 2, -2, 3, -3)
# 40 spans what `exp` can in float32, and 1000 overflows it in float64 too.
_LARGE = (8, 40, 1000)


class Values:
    """Makes the samples that change an example's values."""

    def __init__(self, example: Example, call: Arguments, long_call: Arguments) -> None:
        """`call` has both a vector body and a tail. `long_call` is long enough to stall a sum."""
        self._example, self._call, self._long_call = example, call, long_call
        self._rng = example.rng

    def samples(self) -> Iterator[Sample]:
        yield from self._special("nan", lambda dtype: [math.nan] if is_inexact(dtype) else [])
        # What complex arithmetic makes of infinities and overflow differs between right libraries.
        yield from self._special(
            "inf", lambda d: [math.inf, -math.inf] if kind_of(d) == "floating" else []
        )
        yield from self._special("extremes", _extremes)
        for family, specials in (
            ("signed-zeros", lambda dtype: [-0.0, 0.0] if is_inexact(dtype) else []),
            ("subnormals", _subnormals),
            ("halves", lambda dtype: _HALVES if is_inexact(dtype) else []),
            ("large-integers", _large_integers),
        ):
            yield from self._each_and_all(family, self._scattered(specials))
        yield from self._all(
            "subnormals", _scaled(lambda d: float(limits_of(d).smallest_normal) / 2)
        )
        yield from self._each_and_all("small", _scaled(lambda d: 1e-3))
        yield from self._all("small", _scaled(lambda d: _far_scale(d, -1)))
        for size in _LARGE:
            yield from self._all("large", _scaled(lambda d, size=size: size))  # type: ignore[misc]
        yield from self._all("large", _scaled(lambda d: _far_scale(d, 1)))
        yield from self._each_and_all("large", self._of_every_size)
        yield from self._each_and_all("shifted", _shifted)
        yield from self._each_and_all("ties", self._three_values)
        yield from self._all("ties", _constant, self._long_call)
        yield from self._each_and_all("negative", _negative)
        # Where `exp` vanishes, and below the numbers that kernels take for minus infinity.
        yield from self._all("negative", _far_negative(200))
        first = self._example.data[:1]  # A product of two such inputs would overflow.
        for family, depth in (("shifted", 6e4), ("extremes", 2e34)):
            yield from self._changed(family, _far_negative(depth), first, self._call)
        yield from self._all("negative", self._either_sign)
        yield from self._each_and_all("zeros", np.zeros_like)

    def on_every_axis(self, call: Arguments) -> Iterator[Sample]:
        """For a call whose outer axes are long too, where a kernel may skip or mask whole tiles."""
        for index in self._example.data[:MOST_SINGLED_OUT]:
            for position in (1, call.arrays[index].size // 2):
                yield from self._changed("nan", _placed(math.nan, position), [index], call)
        yield from self._all("ties", self._three_long_values, call)
        yield from self._all("negative", _negative, call)

    def on_a_long_row(self, call: Arguments) -> Iterator[Sample]:
        """Thousands of values in a narrow range fill one bucket of a histogram or a radix sort."""
        yield from self._changed("shifted", _crowded, self._example.data[:1], call)

    def on_one_element(self, call: Arguments) -> Iterator[Sample]:
        """A kernel's shortcut for an axis of length one has special cases of its own."""
        yield from self._changed("nan", _placed(math.nan, 0), self._example.data[:1], call)
        yield from self._all("zeros", np.zeros_like, call)
        yield from self._all("negative", _negative, call)

    def zero_for_gradients(self, call: Arguments) -> Iterator[Sample]:
        return self._changed(
            "gradients",
            _placed(0, 0),
            [i for i in self._example.data if i in call.floating][:1],
            call,
        )

    def for_gradients(self, call: Arguments, order: int) -> Iterator[Sample]:
        """Values at which a backward may divide by zero, overflow or take a wrong branch."""
        data = [index for index in self._example.data if index in call.floating]
        yield from (replace(sample, order=order) for sample in self._moderate(call, data))
        # Where an operator saturates, a right second gradient is little but rounding.
        yield from self._changed("gradients", _scaled(lambda _: 100), data, call)

    def _moderate(self, call: Arguments, data: Sequence[int]) -> Iterator[Sample]:
        for index in data[:MOST_SINGLED_OUT]:
            yield from self._changed("gradients", _placed(0, 1), [index], call)
        # A product has no slope at two zeros, but its slope has one.
        yield from self._changed("gradients", _placed(0, 0, -1), data, call)
        changes = (self._scattered(lambda _: [0.0]), self._scattered(lambda _: _HALVES))
        for change in (*changes, self._three_values, _negative):
            yield from self._changed("gradients", change, data, call)

    def _special(self, family: str, specials: Specials) -> Iterator[Sample]:
        if self._example.is_elementwise:
            yield from self._each_and_all(family, self._scattered(specials))
            return
        # One at a time: in a reduction, one in the body would hide what became of one in the tail.
        for rank, index in enumerate(self._example.data[:MOST_SINGLED_OUT]):
            array = self._call.arrays[index]
            for order, value in enumerate(specials(array.dtype)[:2] if array.size else ()):
                # The last of each axis in turn: a kernel may have a tail along any.
                tails = [
                    math.prod(array.shape[a + 1 :]) * (n - 1) for a, n in enumerate(array.shape)
                ]
                is_everywhere = family != "extremes" and not (rank and order)
                positions = (
                    *(1, -1)[bool(rank) :],
                    *(filter(None, tails) if is_everywhere else ()),
                )
                for position in dict.fromkeys(position % array.size for position in positions):
                    yield from self._changed(family, _placed(value, position), [index], self._call)

    def _each_and_all(self, family: str, change: Change) -> Iterator[Sample]:
        data = self._example.data
        for index in data[:MOST_SINGLED_OUT] if len(data) > 1 else ():
            yield from self._changed(family, change, [index], self._call)
        yield from self._all(family, change)

    def _all(self, family: str, change: Change, call: Arguments | None = None) -> Iterator[Sample]:
        return self._changed(family, change, self._example.data, call or self._call)

    def _changed(
        self, family: str, change: Change, indices: Sequence[int], call: Arguments
    ) -> Iterator[Sample]:
        arrays = list(call.arrays)
        for index in indices:
            old = arrays[index]
            new = change(old) if old.size else None
            if new is not None:
                new = rounded(np.asarray(new), old.dtype)
                arrays[index] = np.where(self._example.options.allows(index, new), new, old)
        changed = tuple(i for i in indices if not same_bits(arrays[i], call.arrays[i]))
        # The shape of a result may depend on the values too.
        if changed and (made := self._example.repaired(call.with_arrays(arrays))):
            yield Sample(family, made, changed=changed)

    def _scattered(self, specials: Specials) -> Change:
        def change(array: Array) -> Array | None:
            values = np.array(specials(array.dtype), widened(array.dtype)).astype(array.dtype)
            if not values.size:
                return None
            chosen = self._rng.random(array.size) < 0.5
            new = np.where(chosen, self._rng.choice(values, array.size), array.reshape(-1))
            # Each of them at the start, which is in a vector body, and in the tail.
            count = min(values.size, array.size)
            new[:count], new[-count:] = values[:count], values[:count][::-1]
            return new.reshape(array.shape)

        return change

    def _signs(self, array: Array) -> Array:
        is_unsigned = kind_of(array.dtype) == "bool" or array.dtype.name.startswith("u")
        return np.asarray(self._rng.choice([1, 1 if is_unsigned else -1], array.shape))

    def _of_every_size(self, array: Array) -> Array | None:
        if kind_of(array.dtype) == "integer":
            bits = self._rng.uniform(
                0, math.log2(ml_dtypes.iinfo(array.dtype).max) - 1, array.shape
            )
            return np.asarray(np.exp2(bits).astype(np.int64) | 1) * self._signs(array)  # type: ignore[no-any-return]
        if not (is_inexact(array.dtype) and self._example.is_elementwise):
            return None
        reach = min(int(limits_of(array.dtype).maxexp) // 2, 32)
        return np.asarray(_unit(array) * np.exp2(self._rng.uniform(-reach, reach, array.shape)))

    def _three_values(self, array: Array) -> Array:
        """The same three for every input of one range, so that inputs tie with each other too."""
        if not is_inexact(array.dtype):
            return np.asarray(self._rng.choice(np.array([1, 2, 3]), array.shape))
        return np.asarray(np.round(_unit(array) * 1.49) / 2 + 0.25)

    def _three_long_values(self, array: Array) -> Array | None:
        """In one of many rows, exact products cancel. A kernel that scales them first is then off
        by more than the reference's own rounding shows."""
        values = np.asarray(self._three_values(array) * (1.1 if is_inexact(array.dtype) else 1))
        # Equal rows all round alike, which would pass for a bias. Another sample is constant.
        return values if (values != values.flat[0]).any() else None

    def _either_sign(self, array: Array) -> Array:
        return np.asarray(array * self._signs(array).astype(array.dtype))


def _placed(value: Any, *positions: int) -> Change:
    def change(array: Array) -> Array | None:
        if value != value and not is_inexact(array.dtype):
            return None
        new = array.copy()
        new.flat[[position % array.size for position in positions]] = value
        return new

    return change


def _unit(array: Array) -> Array:
    """In float64, scaled so that the largest magnitude is one."""
    wide = np.nan_to_num(array.astype(widened(array.dtype)), posinf=1, neginf=-1)
    return np.asarray(wide / (np.abs(wide).max() or 1))


def _scaled(size: Callable[[DType], float]) -> Change:
    def change(array: Array) -> Array | None:
        if not is_inexact(array.dtype):
            return None
        return _unit(array) * min(size(array.dtype), float(limits_of(array.dtype).max))

    return change


def _far_scale(dtype: DType, sign: int) -> float:
    """So far out that squares leave the dtype's range altogether."""
    return float(2.0 ** (sign * 0.7 * limits_of(dtype).maxexp))


def _shifted(array: Array) -> Array | None:
    """An offset whose square leaves no digit for the variance."""
    return _unit(array) + 2 ** (digits_of(array.dtype) // 2) if is_inexact(array.dtype) else None


def _crowded(array: Array) -> Array | None:
    return _unit(array) / 16 + 1.125 if is_inexact(array.dtype) else None


def _constant(array: Array) -> Array:
    return np.full(array.shape, 0.75 if is_inexact(array.dtype) else 1)


def _negative(array: Array) -> Array | None:
    if is_inexact(array.dtype):
        return np.asarray(-np.abs(_unit(array)) - 0.125)
    is_signed = kind_of(array.dtype) == "integer" and not array.dtype.name.startswith("u")
    return -np.maximum(np.abs(array.astype(np.int64)), 1) if is_signed else None


def _far_negative(depth: float) -> Change:
    def change(array: Array) -> Array | None:
        if not is_inexact(array.dtype) or depth > float(limits_of(array.dtype).max):
            return None
        # Where a few units would be lost in float32, the values still have to differ.
        return np.asarray(_unit(array) * (8 if depth < 2**24 else depth / 16) - depth)

    return change


def _extremes(dtype: DType) -> list[Any]:
    if kind_of(dtype) == "integer":
        return [int(ml_dtypes.iinfo(dtype).max), int(ml_dtypes.iinfo(dtype).min)]
    if kind_of(dtype) != "floating":
        return []
    largest, smallest = float(limits_of(dtype).max), float(limits_of(dtype).smallest_normal)
    return [largest, -largest, smallest, -smallest]


def _subnormals(dtype: DType) -> list[float]:
    if not is_inexact(dtype):
        return []
    values = float(limits_of(dtype).smallest_subnormal), float(limits_of(dtype).smallest_normal) / 2
    return [*values, *(-value for value in values)]


def _large_integers(dtype: DType) -> list[int]:
    """The first that float32 and float64 cannot hold, and those beyond a narrower integer."""
    if kind_of(dtype) != "integer":
        return []
    limits = ml_dtypes.iinfo(dtype)
    values = [sign * (2**bits + 1) for bits in (53, 24, 31, 32, 15, 7) for sign in (1, -1)]
    return [value for value in values if limits.min <= value <= limits.max][:8]
