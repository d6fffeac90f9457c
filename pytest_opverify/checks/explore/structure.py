"""What an example's arrays must keep at other sizes and values, to stay valid for any kernel.

A reference cannot be trusted to refuse bad offsets: a slice past the end is no error in NumPy, and
the same input crashes a kernel. So the values themselves tell. Offsets still end at a length,
counts still add up to one, indices stay below each length that they might refer to, and nothing
gets a trait that the example lacks, such as a repeated index or a row that is wholly masked.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from pytest_opverify.checks.explore.axes import Measure, Shape, equal_to
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import rounded
from pytest_opverify.core.dtypes import Array, kind_of, widened

Sizes = Mapping[Measure, int]
Generator = np.random.Generator

# Fewer values than this may be in order by chance.
_LEAST_SORTED = 6
# What is added to a score to mask it is at least this far below zero.
_MASKING = -1e4


@dataclass(frozen=True)
class Pool:
    """An array that keeps to the example's values. The base of the others."""

    example: Array

    def drawn(self, shape: Shape, sizes: Sizes, rng: Generator) -> Array | None:
        """Another one, for a call of these sizes. None if there is no valid one."""
        return self._in_order(rng.choice(self.example.reshape(-1), shape))

    def fitted(self, array: Array, sizes: Sizes) -> Array | None:
        """One like `array`, for a call whose sizes have been cut."""
        return array

    def traits(self, array: Array) -> set[str]:
        """What a kernel need not accept, unless the example has it too."""
        return set()

    def _in_order(self, array: Array) -> Array:
        return np.sort(array) if array.ndim and is_sorted(self.example) else array


@dataclass(frozen=True)
class Mask(Pool):
    """Either of its two values may be the one that masks."""

    def drawn(self, shape: Shape, sizes: Sizes, rng: Generator) -> Array | None:
        old = self.example
        if not shape or not shape[-1]:
            return super().drawn(shape, sizes, rng)
        rows = rng.choice(old.reshape(-1), (math.prod(shape[:-1]), shape[-1]))
        needed = [value for value in np.unique(old) if (old == value).any(-1).all()]
        if len(needed) > shape[-1]:
            return None
        places = rng.integers(0, shape[-1], len(rows))
        for step, value in enumerate(needed):
            rows[np.arange(len(rows)), (places + step) % shape[-1]] = value
        if is_sorted(old[..., ::-1]):  # As that of padding is, and a causal one.
            return np.sort(rows)[:, ::-1].reshape(shape).copy()
        return self._in_order(rows.reshape(shape))

    def traits(self, array: Array) -> set[str]:
        rows = np.atleast_1d(array)
        values = np.unique(self.example) if rows.size else ()
        return {f"a row without {v}" for v in values if not (rows == v).any(-1).all()}


@dataclass(frozen=True)
class Segments(Pool):
    """Offsets that end at a length, or counts that add up to one."""

    totals: list[Measure]
    are_counts: bool

    def counts(self, array: Array) -> Array:
        wide = array.astype(np.int64)
        return wide if self.are_counts else np.diff(wide, prepend=0)[self.has_zero :]

    @property
    def has_zero(self) -> bool:
        return not self.are_counts and not self.example[0]

    def of_counts(self, counts: Array) -> Array | None:
        ends = np.concatenate([np.zeros(int(self.has_zero), np.int64), np.cumsum(counts)])
        values = counts if self.are_counts else ends
        array = values.astype(self.example.dtype)
        return array if (array == values).all() else None

    def _total(self, sizes: Sizes) -> int | None:
        totals = {sizes.get(measure) for measure in self.totals}
        return totals.pop() if len(totals) == 1 else None

    def drawn(self, shape: Shape, sizes: Sizes, rng: Generator) -> Array | None:
        old, total = self.counts(self.example), self._total(sizes)
        # Groups that are all aligned for a tile are not so by chance.
        unit = math.gcd(*old.tolist(), 128)
        unit, least = unit if unit >= 8 else 1, int(old.all())
        count = shape[0] - self.has_zero if len(shape) == 1 else 0
        if total is None or total % unit or count < 1 or total // unit < count * least:
            return None
        spare = total // unit - count * least
        cuts = np.sort(rng.integers(0, spare + 1, count - 1))
        return self.of_counts((np.diff(cuts, prepend=0, append=spare) + least) * unit)

    def fitted(self, array: Array, sizes: Sizes) -> Array | None:
        total = self._total(sizes)
        ends = np.cumsum(self.counts(array - array[:1] * self.has_zero))
        if total is None or not ends.size:
            return None
        return self.of_counts(np.diff(np.minimum(ends[:-1], total), prepend=0, append=total))

    def traits(self, array: Array) -> set[str]:
        return set() if self.counts(array).all() else {"an empty segment"}


@dataclass(frozen=True)
class Indices(Pool):
    """Indices, labels or lengths. A negative value may mean "none", and is kept as it is."""

    bounds: Mapping[tuple[Measure, ...], int]
    """Each product of sizes that they may refer to, with how far below it they must stay."""
    are_positions: bool
    """The reference has shown which size it is."""
    is_known: bool
    """And they may take any value below that size."""

    def limit(self, sizes: Sizes) -> int:
        own = np.iinfo(self.example.dtype).max if self.is_known else self.example.max()
        bounds = (math.prod(sizes.get(m, 0) for m in ms) - gap for ms, gap in self.bounds.items())
        return min([int(own), *bounds])

    @property
    def are_distinct(self) -> bool:
        """If the example's are. Lengths and labels may always repeat."""
        return self.are_positions or are_starts(self.example)

    def drawn(self, shape: Shape, sizes: Sizes, rng: Generator) -> Array | None:
        old, limit, size = self.example.reshape(-1), self.limit(sizes), math.prod(shape)
        plain = old[old >= 0]
        if not size or not plain.size:
            return super().drawn(shape, sizes, rng)
        # A length must not fall to zero.
        pool = np.arange(limit + 1) if self.is_known else np.minimum(plain, limit)
        if limit < (0 if self.is_known else min(plain.min(), 1)):
            return None
        traits = self.traits(self.example)
        if "repeats in a row" in traits or not self.are_distinct:
            new = rng.choice(pool, size)
        else:
            pool = np.unique(pool)
            run = shape[-1] if shape and "repeats" in traits else size
            if run > pool.size:
                return None
            new = np.concatenate([rng.choice(pool, run, False) for _ in range(size // run)])
        if pool.max() not in new:
            new[-1] = pool.max()
        if are_starts(self.example):
            new = np.sort(new)
            new[0] = 0
        others = rng.choice(old, size)
        new[1:] = np.where(others < 0, others, new)[1:]
        return self._in_order(new.astype(old.dtype).reshape(shape))

    def fitted(self, array: Array, sizes: Sizes) -> Array | None:
        limit = self.limit(sizes)
        if limit < 0 and array.size:
            return None
        return np.asarray(np.minimum(array, max(limit, 0))).astype(array.dtype)

    def traits(self, array: Array) -> set[str]:
        rows = np.sort(np.atleast_1d(array))
        plain, is_next = rows[rows >= 0], rows[..., 1:] == rows[..., :-1]
        found = {
            "repeats": self.are_distinct and np.unique(plain).size < plain.size,
            "repeats in a row": self.are_distinct and (is_next & (rows[..., 1:] >= 0)).any(),
            "nothing but negative values": rows.size and not plain.size,
            "another start": are_starts(self.example) and array.size and array.flat[0],
            "a zero": not self.is_known and not plain.all(),
        }
        return {trait for trait, is_found in found.items() if is_found}


def are_starts(array: Array) -> bool:
    """Those of segments, of which the last goes on to the end."""
    return array.ndim == 1 and is_sorted(array, 2) and not array[0]


def is_mask(array: Array) -> bool:
    if array.size <= 2 or kind_of(array.dtype) in ("complex", "other"):
        return False
    values = np.unique(array.astype(np.float64)).tolist()
    return values == [0, 1] or (len(values) == 2 and values[0] <= _MASKING and not values[1])


def is_sorted(array: Array, least: int = _LEAST_SORTED) -> bool:
    if array.shape[-1:] < (2,) or array.size < least or kind_of(array.dtype) == "complex":
        return False
    return bool((array[..., 1:] >= array[..., :-1]).all() and (array != array.flat[0]).any())


def segments_of(array: Array, index: int, sizes: Sizes) -> Segments | None:
    if array.dtype.kind not in "iu" or array.ndim != 1 or array.size < 2 or array.min() < 0:
        return None
    others = {m: size for m, size in sizes.items() if m.array != index}
    if is_sorted(array, 2) and (totals := equal_to(int(array[-1]), others)):
        return Segments(array, totals, are_counts=False)
    totals = [] if are_starts(array) else equal_to(int(array.sum()), others)
    return Segments(array, totals, are_counts=True) if totals else None


def integers_in(
    example: Arguments, index: int, sizes: Sizes, accepts: Callable[[Arguments], bool]
) -> Pool:
    array = example.arrays[index]
    segments, most = segments_of(array, index, sizes), int(array.max())

    def takes(value: int, where: int | slice) -> bool:
        other = array.copy()
        other.flat[where] = value
        return accepts(example.replacing(index, other))

    if segments and segments.has_zero:
        return segments
    # Counts that must add up are refused at one larger value too, but not as indices would be.
    largest, where = int(array.argmax()), slice(None) if segments else int(array.argmax())
    for size in sorted(
        {n for n in sizes.values() if max(most, 1) < n <= np.iinfo(array.dtype).max}
    ):
        if not takes(size, largest) and takes(size - 1, where):
            return Indices(array, {(m,): 1 for m in equal_to(size, sizes)}, True, is_known=True)
    products: dict[tuple[Measure, ...], int] = {
        (m,): n for m, n in sizes.items() if m.array != index
    }
    # A paged sequence is as long as the pages in its table times the size of one.
    short = [m for m, n in sizes.items() if m.array != index and m.end - m.start == 1 and n < most]
    products |= {(a, b): sizes[a] * sizes[b] for a, b in itertools.combinations(short, 2)}
    bounds = {own: int(size > most) for own, size in products.items() if size >= most}
    return segments or Indices(array, bounds, False, is_known=False)


def repair_of(example: Array, keeps_order: bool) -> Callable[[Array], Array | None]:
    """Gives new floating values the form of the example's: triangular, symmetric, with a heavy
    diagonal, sorted, or in rows that sum to one."""
    old = example.astype(widened(example.dtype))
    steps: list[Callable[[Array], Array]] = []
    is_varied = old.size > 1 and np.isfinite(old).all() and (old != old.flat[0]).any()
    if is_varied and old.ndim > 1 and min(old.shape[-2:]) > 1:
        steps += [cut for cut in (np.tril, np.triu) if (cut(old) == old).all()]
        if old.shape[-2] == old.shape[-1] and (old == _adjoint(old)).all():
            steps.append(lambda x: x / 2 + _adjoint(x) / 2)
            steps += [_definite] if (np.linalg.eigvalsh(old) > 0).all() else []
        elif steps and old.shape[-2] == old.shape[-1]:
            # A random triangular matrix is all but singular, unless its diagonal is the larger.
            is_diagonal, sizes = np.eye(old.shape[-1], dtype=bool), np.abs(old)
            is_heavy = sizes[..., is_diagonal].min() > sizes[..., ~is_diagonal].max()
            steps += [_dominant] if is_heavy else []
    if is_varied and old.dtype.kind == "f" and old.min() >= 0:
        slack = 2.0 ** (-6 if example.itemsize < 4 else -20)
        if old.size > 2 and np.allclose(old.sum(-1), 1, 0, slack):
            steps.append(lambda x: _normalized(x, slack))
    steps += [np.sort] if keeps_order and is_sorted(example) else []

    def repair(array: Array) -> Array | None:
        if not steps or array.ndim < min(old.ndim, 2):
            return array
        new = array.astype(old.dtype)
        for step in steps:
            new = step(new)
        new = rounded(new, example.dtype)
        # No such matrix or row has a NaN.
        return new if steps == [np.sort] or np.isfinite(new).all() else None

    return repair


def _normalized(rows: Array, slack: float) -> Array:
    sums = np.abs(rows).sum(-1, keepdims=True)
    return np.asarray(np.abs(rows) / np.where(np.abs(sums - 1) <= slack, 1, sums))


def _adjoint(matrices: Array) -> Array:
    return np.asarray(np.conj(matrices.swapaxes(-1, -2)))


def _definite(matrices: Array) -> Array:
    is_so = np.isfinite(matrices).all() and (np.linalg.eigvalsh(matrices) > 0).all()
    return matrices if is_so else _dominant(matrices)


def _dominant(matrices: Array) -> Array:
    """With a positive diagonal that outweighs the rest of any row."""
    is_diagonal = np.eye(matrices.shape[-2], matrices.shape[-1], dtype=bool)
    sums = np.abs(np.where(is_diagonal, 0, matrices)).sum(-1, keepdims=True)
    sums = sums.max(-2, keepdims=True, initial=0)
    return np.asarray(np.where(is_diagonal, np.maximum(np.abs(matrices), 2 * sums), matrices))
