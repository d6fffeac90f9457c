"""Seeded test data."""

from __future__ import annotations

import functools
import hashlib
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import ml_dtypes
import numpy as np

from pytest_opverify.core.dtypes import Array, DType, is_inexact, kind_of, parse_dtype, real_part
from pytest_opverify.core.errors import UsageError

__tracebackhide__ = True

_FLOAT_RANGE = (-1.0, 1.0)
# Narrow enough that the sum of two values fits in int8.
_INTEGER_RANGE = (-50, 50)
# A draw from two values is dull at most half the time, so this many never all are.
_MOST_DRAWS = 64

Shape = tuple[int, ...]
BodyRun = tuple[object, Callable[[], str]]
"""An object for one run of a test's body, and a text that is the same for a run that repeats it."""


class Gen:
    """The `gen` fixture. Its values depend on the seed, the key and the calls before, only."""

    def __init__(
        self,
        dtype: DType,
        seed: int,
        key: str,
        example: Callable[[], BodyRun | None] = lambda: None,
    ) -> None:
        """A test's body may run many times, and `example` then tells which time this is."""
        self.dtype = dtype
        self._chosen: set[DType] = set()
        self._was_called = False
        self._seed, self._key, self._example_now = seed, key, example
        self._example: object = None
        self._rng = _generator(seed, key)

    def __repr__(self) -> str:
        return f"<gen {self.dtype}>"

    def __call__(
        self,
        shape: int | Iterable[int] = (),
        low: float | None = None,
        high: float | None = None,
        dtype: object = None,
    ) -> Array:
        """Uniform values from `low` up to but not including `high`, never all zero or all alike."""
        sizes = (shape,) if type(shape) is int and shape >= 0 else _parse_shape(shape)
        self._begin()
        for bound in (low, high):
            if bound is not None and not _is_finite(bound):
                raise UsageError(f"gen: `low` and `high` are finite real numbers, not {bound!r}.")
        target = self._target(dtype)

        exact = kind_of(target) in ("bool", "integer")
        low, high = _fill_range(low, high, _INTEGER_RANGE if exact else _FLOAT_RANGE)
        first, last = (_integer_span if exact else _float_span)(low, high, real_part(target))
        if not first <= last:
            raise UsageError(
                f"gen: no {target} value lies in [{low}, {high}). "
                "Widen the range, or narrow the case's dtypes."
            )
        if first == last == 0 and dtype is None:
            raise UsageError(
                f"gen: the only {target} value in [{low}, {high}) is zero, and a kernel that does "
                "nothing passes on zeros. Raise `high`, or narrow the case's dtypes."
            )

        draw: Callable[[Shape, Any, Any, DType], Array] = self._integers if exact else self._floats
        for _ in range(_MOST_DRAWS):
            array = draw(sizes, first, last, target)
            if first == last or _is_telling(array):
                break
        return array

    def normal(
        self,
        shape: int | Iterable[int] = (),
        mean: float = 0.0,
        std: float = 1.0,
        dtype: object = None,
    ) -> Array:
        """Normal values, rounded to the dtype and clipped to its finite range. Never all zero."""
        sizes, rng, target = _parse_shape(shape), self.rng, self._target(dtype)
        if not (_is_finite(mean) and _is_finite(std) and std > 0):
            raise UsageError(
                "gen.normal: `mean` and `std` are finite real numbers, and `std` is above zero. "
                f"Got mean={mean!r}, std={std!r}."
            )
        mean, std = float(mean), float(std)
        least, most = _limits(real_part(target))
        if not least - std <= mean <= most + std:
            raise UsageError(
                f"gen.normal: mean={mean:g} is outside the range of {target}, {least:g} to "
                f"{most:g}. Move it, or narrow the case's dtypes."
            )
        if float(most) > most:  # The largest 64-bit integers round up to one that does not fit.
            most = math.nextafter(most, 0)

        def part() -> Array:
            values = np.asarray(rng.normal(mean, std, sizes))
            np.clip(values, float(least), float(most), out=values)
            return values if is_inexact(target) else np.rint(values)

        for _ in range(_MOST_DRAWS):
            values = part() + 1j * part() if kind_of(target) == "complex" else part()
            array = np.asarray(values).astype(target)
            # So many values are alike only where the dtype is too coarse, and would be again.
            if _is_telling(array) or array.size >= _MOST_DRAWS:
                break
        if not _is_telling(array) and not array.item(0):
            raise UsageError(
                f"gen.normal: with mean={mean:g} and std={std:g} every {target} value is zero, and "
                "a kernel that does nothing passes on zeros. Raise `std`, or narrow the case's "
                "dtypes."
            )
        return array

    @property
    def rng(self) -> np.random.Generator:
        """The seeded NumPy generator that `gen` itself draws from."""
        self._begin()
        return self._rng

    def _for(self, key: str) -> Gen:
        """One whose values depend on `key`, and not on what has been drawn so far."""
        self._was_called = True
        other = Gen(self.dtype, self._seed, self._key + key)
        other._chosen = self._chosen
        return other

    def _target(self, dtype: object) -> DType:
        """The dtype to draw in. One that the test names is no longer rounded to the case's."""
        if dtype is None:
            return self.dtype
        self._chosen.add(target := parse_dtype(dtype))
        return target

    def _begin(self) -> None:
        """Each example has data of its own, and the same whenever it is replayed."""
        self._was_called = True
        example = self._example_now()
        if example is not None and example[0] is not self._example:
            self._example = example[0]
            self._rng = _generator(self._seed, self._key + example[1]())

    def _integers(self, shape: Shape, first: int, last: int, dtype: DType) -> Array:
        wide: Any = np.int64 if first < 0 else np.uint64
        values = self._rng.integers(first, last, shape, dtype=wide, endpoint=True)
        return np.asarray(values).astype(dtype)

    def _floats(self, shape: Shape, first: float, last: float, dtype: DType) -> Array:
        def part() -> Array:
            share = self._rng.random(shape)
            # Not `first + share * (last - first)`: that difference can overflow.
            values = first * (1 - share) + last * share
            return np.asarray(np.minimum(np.maximum(values, first), last))

        values = part() + 1j * part() if kind_of(dtype) == "complex" else part()
        return np.asarray(values).astype(dtype)


def _generator(seed: int, key: str) -> np.random.Generator:
    digest = hashlib.sha256(key.encode(errors="backslashreplace")).digest()
    return np.random.Generator(np.random.PCG64([seed, int.from_bytes(digest[:16], "little")]))


def _parse_shape(shape: Any) -> Shape:
    single = isinstance(shape, numbers.Number) or not isinstance(shape, Iterable)
    sizes = (shape,) if single else tuple(shape)
    if not all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in sizes):
        raise UsageError(
            f"gen: {shape!r} is not a shape. Pass a size or a tuple of sizes, as in gen((2, 3))."
        )
    return tuple(int(size) for size in sizes)


def _is_finite(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _fill_range(
    low: float | None, high: float | None, default: tuple[float, float]
) -> tuple[float, float]:
    width = default[1] - default[0]
    if low is None:
        low = default[0] if high is None or high > default[0] else high - width
    if high is None:
        high = default[1] if low < default[1] else low + width
    return low, high


def _limits(dtype: DType) -> tuple[float, float]:
    """The least and the largest finite value."""
    if kind_of(dtype) == "bool":
        return 0, 1
    if kind_of(dtype) == "integer":
        return int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
    return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)


def _integer_span(low: float, high: float, dtype: DType) -> tuple[float, float]:
    """The first and the last value of `dtype` in [low, high)."""
    least, most = _limits(dtype)
    # math.ceil would take a NumPy integer through float64 and lose its last digits.
    start, stop = (int(x) if isinstance(x, numbers.Integral) else math.ceil(x) for x in (low, high))
    return max(start, least), min(stop - 1, most)


@functools.lru_cache(maxsize=256)
def _float_span(low: float, high: float, dtype: DType) -> tuple[float, float]:
    """The first and the last value of `dtype` in [low, high), so rounding cannot leave it."""
    least, most = _limits(dtype)
    low, high = float(low), float(high)
    if low > most or high <= least:
        return math.inf, -math.inf
    first, last = (np.array(x).astype(dtype) for x in (max(low, least), min(high, most)))
    with np.errstate(all="ignore"):
        if float(first) < low:
            first = np.nextafter(first, np.array(most).astype(dtype))
        if float(last) >= high:
            last = np.nextafter(last, np.array(least).astype(dtype))
    return float(first), float(last)


def _is_telling(array: Array) -> bool:
    """Whether a kernel that writes zeros, or one value everywhere, would be caught on it."""
    if array.size == 0:
        return True
    if array.size == 1:
        return bool(array.item())
    return array.item(0) != array.item(1) or bool((array != array.flat[0]).any())
