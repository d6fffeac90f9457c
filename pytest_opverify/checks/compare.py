"""Finds where a result disagrees with what was expected. `failure` turns that into text.

`pair_up` first lines up the nested outputs with the expected values, array by array, and reports a
difference in count, shape or dtype. `compare` then holds each pair's values to a tolerance, chunk
by chunk.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from pytest_opverify.checks.large.sieve import sieve_for
from pytest_opverify.core.arrays import CHUNK, chunks, in_memory_order, rounded
from pytest_opverify.core.dtypes import Array, DType, is_inexact, kind_of, widened
from pytest_opverify.core.errors import type_name
from pytest_opverify.core.evidence import Match, constant_in
from pytest_opverify.core.tolerance import Tolerance, fixed_tolerance
from pytest_opverify.core.trees import is_record, leaves, members_of

__tracebackhide__ = True


_NUMBERS = (bool, int, float, complex)


@dataclass(frozen=True)
class Pair:
    name: str
    actual: Array
    expected: Array


@dataclass(frozen=True)
class FormMismatch:
    """A difference in count, structure, shape or dtype, which comes before any values."""

    name: str
    problem: str
    is_count: bool = False
    """The two sides hold different numbers of outputs."""


def in_order(actual: Any, expected: Any) -> list[Array]:
    """The arrays of `actual` as `expected` orders them. A dict may list them in any order."""
    return [pair.actual for pair in pair_up(actual, expected, "") if isinstance(pair, Pair)]


def pair_up(actual: Any, expected: Any, name: str) -> Iterator[Pair | FormMismatch]:
    if (
        type(actual) is type(expected) is np.ndarray
    ):  # The most usual, and the tests below are slow.
        yield Pair(name, _native(actual), _native(expected))
        return
    if is_record(actual) or is_record(expected):
        actual, expected = _opened(actual, expected), _opened(expected, actual)
    if isinstance(expected, Mapping) and hasattr(actual, "_asdict"):
        actual = actual._asdict()
    if actual is None and expected is None:
        return
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        if actual.keys() != expected.keys():
            yield FormMismatch(
                name, f"has the keys {list(actual)}, expected {list(expected)}", True
            )
            return
        for key in expected:
            yield from pair_up(actual[key], expected[key], f"{name}[{key!r}]")
    elif _is_sequence(actual) and _is_sequence(expected):
        if len(actual) != len(expected):
            yield FormMismatch(name, f"has {len(actual)} items, expected {len(expected)}", True)
            return
        fields = getattr(actual, "_fields", None)
        for position, items in enumerate(zip(actual, expected, strict=True)):
            yield from pair_up(
                *items, f"{name}.{fields[position]}" if fields else f"{name}[{position}]"
            )
    else:
        yield _pair_leaves(actual, expected, name)


def _opened(value: Any, other: Any) -> Any:
    """A record's members: in order beside a list or a tuple, else by name."""
    if not is_record(value):
        return value
    return tuple(members_of(value).values()) if _is_sequence(other) else members_of(value)


def _pair_leaves(actual: Any, expected: Any, name: str) -> Pair | FormMismatch:
    left, right = _as_array(actual), _as_array(expected)
    if left is None or right is None:
        problem = f"is {_describe(actual)}, expected {_describe(expected)}"
        return FormMismatch(name, problem, is_count=actual is not None)
    if not _has_dtype(expected):
        right = _adopt(right, left.dtype)
    elif not _has_dtype(actual):
        left = _adopt(left, right.dtype)
    return Pair(name, left, right)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def _has_dtype(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic))


def _native(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _as_array(value: Any) -> Array | None:
    """An array as it is, or Python values spelled out as one. None for anything else."""
    if _has_dtype(value):
        return _native(np.asarray(value))
    if value is None or isinstance(value, Mapping):
        return None
    if not _is_sequence(value) and not isinstance(value, (*_NUMBERS, str, bytes)):
        raise TypeError(
            f"cannot compare a {type_name(value)}. Pass arrays, tensors or numbers, "
            "or lists, tuples, dicts and dataclasses of them."
        )
    # A list of arrays is several outputs, never one stacked array.
    items = list(value) if _is_sequence(value) else value
    if not all(isinstance(leaf, (*_NUMBERS, str, bytes, np.generic)) for leaf in leaves(items)):
        return None
    try:
        return np.array(items)
    except ValueError:  # ragged
        return None


def _adopt(literal: Array, dtype: DType) -> Array:
    """Python numbers have no dtype, so they take the other side's if they are of its kind."""
    written, other = kind_of(literal.dtype), kind_of(dtype)
    if literal.size == 0:
        return np.empty(literal.shape, dtype)
    if is_inexact(dtype) and written in ("integer", "floating", other):
        return rounded(literal, dtype)
    if written == other == "integer":
        fitted = literal.astype(dtype)
        return fitted if fitted.tolist() == literal.tolist() else literal
    return literal


def _describe(value: Any) -> str:
    if _has_dtype(value):
        return f"one array of shape {value.shape}"
    if _is_sequence(value) or isinstance(value, Mapping):
        return f"a {type_name(value)} of length {len(value)}"
    return repr(value)


WORST_KEPT = 5


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    actual: Any
    expected: Any
    ulps: float | None
    """Steps of the dtype between the two values; None where no such distance exists."""
    bound: float | None = None
    """The error that was allowed, where each element has its own."""


@dataclass(frozen=True)
class ValueMismatch:
    pair: Pair = field(repr=False)
    count: int
    rule: str
    worst: tuple[Element, ...]
    positions: Callable[[], Iterable[Array]] = field(repr=False)
    """The flat positions of the wrong elements, in batches. Found only when asked for."""
    is_complete: bool = True
    """False where further elements may be wrong."""
    tolerance: Tolerance | None = None


Mismatch = FormMismatch | ValueMismatch
Finding = Match | Mismatch


def compare(pair: Pair | FormMismatch, stated: Tolerance | None) -> Iterator[Finding]:
    if isinstance(pair, FormMismatch):
        yield pair
        return
    name, actual, expected = pair.name, pair.actual, pair.expected
    # The width of a string dtype is only that of its longest value.
    both_text = actual.dtype.kind in "SU" and actual.dtype.kind == expected.dtype.kind
    problems = []
    if actual.shape != expected.shape:
        problems.append(f"has shape {actual.shape}, expected {expected.shape}")
    if actual.dtype != expected.dtype and not both_text:
        problems.append(f"has dtype {actual.dtype}, expected {expected.dtype}")
    if problems:
        yield FormMismatch(name, "; it ".join(problems))
    elif actual.dtype.names:
        for part in actual.dtype.names:
            yield from compare(Pair(f"{name}[{part!r}]", actual[part], expected[part]), stated)
    else:
        turned = in_memory_order(actual, expected)
        found = _scan(Pair(name, *turned), stated) if turned else None
        yield found if isinstance(found, Match) else _scan(pair, stated)


def _scan(pair: Pair, stated: Tolerance | None) -> Match | ValueMismatch:
    dtype = pair.actual.dtype
    tolerance = stated or fixed_tolerance(pair.expected) if is_inexact(dtype) else None
    count, share, nonzero, telling = 0, 0.0, 0, 0
    worst: list[tuple[float, int]] = []
    # The sieve's temporaries are narrower than float64, so more of them fit in the cache.
    most = 3 * CHUNK // 2 if dtype.itemsize <= 4 else CHUNK
    with np.errstate(all="ignore"):
        for start, (a, e) in chunks(pair.actual, pair.expected, most=most):
            positions, badness, share = _wrong_in(a, e, tolerance, share)
            if positions.size:
                count += positions.size
                worst = _worst_of(worst, start, positions, badness)
            if stated is None or tolerance is None:
                telling = telling or _is_any_telling(e, tolerance)
            # Most arrays show in their first chunk that the tolerance is smaller than they are.
            elif 2 * telling <= nonzero:
                nonzero += _count_telling(e, None)
                telling += _count_telling(e, tolerance)
    if count:
        elements = tuple(element_at(pair, position) for _, position in worst)
        rule = str(tolerance or "compared exactly")
        wrong = functools.partial(_wrong, pair, tolerance)
        return ValueMismatch(pair, count, rule, elements, wrong, tolerance=tolerance)
    loose = stated if 2 * telling < nonzero else None
    return Match(share, pair.actual.size, constant_in(pair.actual, not telling), loose)


def _wrong_in(
    actual: Array, expected: Array, tolerance: Tolerance | None, share: float
) -> tuple[Array, Array, float]:
    """The wrong positions of one chunk, how bad each is, and the largest share so far."""
    if tolerance is None:
        return *_exact(actual, expected), share
    sieve = sieve_for(actual.dtype, tolerance)
    if sieve is not None:
        doubted, share = sieve.sift(actual, expected, share)
        if not doubted.size:
            return doubted, doubted, share
        if doubted.size < actual.size // 2:
            positions, badness, used = _inexact(actual[doubted], expected[doubted], tolerance)
            return doubted[positions], badness, max(share, used)
    positions, badness, used = _inexact(actual, expected, tolerance)
    return positions, badness, max(share, used)


def _worst_of(
    worst: list[tuple[float, int]], start: int, positions: Array, badness: Array
) -> list[tuple[float, int]]:
    """The worst so far, as negated badness and position. Among equals, the first stay."""
    ranks = np.flatnonzero(badness > (-worst[-1][0] if len(worst) == WORST_KEPT else -1))
    if ranks.size > WORST_KEPT:
        ranks = ranks[badness[ranks] >= np.partition(badness[ranks], -WORST_KEPT)[-WORST_KEPT]]
    ranks = ranks[np.argsort(-badness[ranks], kind="stable")[:WORST_KEPT]]
    new = ((-float(badness[i]), start + int(positions[i])) for i in ranks)
    return sorted([*worst, *new])[:WORST_KEPT]


def _wrong(pair: Pair, tolerance: Tolerance | None) -> Iterator[Array]:
    for start, (a, e) in chunks(pair.actual, pair.expected):
        with np.errstate(all="ignore"):
            positions = _wrong_in(a, e, tolerance, 0)[0]
        yield start + positions


def _is_any_telling(expected: Array, tolerance: Tolerance | None) -> bool:
    if tolerance is not None and expected.dtype.kind == "f":
        first = abs(expected.item(0))  # It nearly always is.
        if first > tolerance.atol + tolerance.rtol * first:
            return True
    return _count_telling(expected, tolerance) > 0


def _count_telling(expected: Array, tolerance: Tolerance | None) -> int:
    """How many elements a zero would not pass for."""
    if tolerance is None:
        return int(np.count_nonzero(expected != np.zeros((), expected.dtype)))
    sizes = np.abs(expected.astype(widened(expected.dtype), copy=False))
    return int(
        np.count_nonzero((sizes > tolerance.atol + tolerance.rtol * sizes) | ~(sizes < np.inf))
    )


def _exact(actual: Array, expected: Array) -> tuple[Array, Array]:
    """The positions that differ, and by how much."""
    positions = np.flatnonzero(actual != expected)
    actual, expected = actual[positions], expected[positions]
    if kind_of(actual.dtype) == "integer":
        # Subtracted as integers: float64 cannot tell neighbours apart beyond 2**53.
        high, low = np.maximum(actual, expected), np.minimum(actual, expected)
        return positions, (high.astype(np.uint64) - low.astype(np.uint64)).astype(np.float64)
    # NaT, and NaN in an object array, differ from themselves but match by position.
    positions = positions[(actual == actual) | (expected == expected)]
    return positions, np.ones(positions.size)


def _inexact(actual: Array, expected: Array, tolerance: Tolerance) -> tuple[Array, Array, float]:
    """The positions beyond the tolerance, the share of it that each used, and the most of any."""
    wide = widened(actual.dtype)
    actual, expected = actual.astype(wide, copy=False), expected.astype(wide, copy=False)
    if wide.kind == "c":
        actual, expected, unmatched = _without_specials(actual, expected)
        # Halved, since the modulus of two finite parts can overflow.
        bound = tolerance.atol + 2 * tolerance.rtol * np.abs(expected / 2)
    else:
        bound = tolerance.atol + tolerance.rtol * np.abs(expected)
    error = np.abs(actual - expected)
    shares = error / bound
    used = float(np.fmax.reduce(shares, initial=0))
    is_wrong = ~((error <= bound) & np.isfinite(error))
    if wide.kind == "c":
        is_wrong |= unmatched
    else:
        is_wrong &= ~identical(actual, expected)
    positions = np.flatnonzero(is_wrong)
    if not tolerance.atol:
        # Where the bound is zero every miss is infinitely bad, so the error itself ranks them.
        shares = np.where(bound > 0, shares, error)
    if positions.size < shares.size:
        shares = shares[positions]
    shares[~(shares > 0)] = np.inf
    return positions, shares, used


def identical(actual: Array, expected: Array) -> Array:
    """Where two arrays are equal or both NaN, in each part of a complex number."""
    if actual.dtype.kind == "c" or expected.dtype.kind == "c":
        return identical(actual.real, expected.real) & identical(actual.imag, expected.imag)
    return np.asarray((actual == expected) | ((actual != actual) & (expected != expected)))


def distance(actual: Array, expected: Array) -> Array:
    """The error of each element in float64: infinite where a NaN or an infinity does not match."""
    wide = np.result_type(widened(actual.dtype), widened(expected.dtype), np.float64)
    actual, expected = actual.astype(wide, copy=False), expected.astype(wide, copy=False)
    unmatched: Any = False
    if wide.kind == "c":
        actual, expected, unmatched = _without_specials(actual, expected)
    error = np.where(identical(actual, expected), 0, np.abs(actual - expected))
    return np.where(np.isnan(error) | unmatched, np.inf, error).astype(np.float64, copy=False)


def _without_specials(actual: Array, expected: Array) -> tuple[Array, Array, Array]:
    """Complex values with NaN and infinite parts zeroed, and where those parts did not match."""
    actual, expected = actual.copy(), expected.copy()
    unmatched = np.zeros(actual.shape, bool)
    for a, e in ((actual.real, expected.real), (actual.imag, expected.imag)):
        special = ~(np.isfinite(a) & np.isfinite(e))
        unmatched |= special & ~identical(a, e)
        a[special] = e[special] = 0
    return actual, expected, unmatched


def element_at(pair: Pair, position: int, bound: float | None = None) -> Element:
    actual, expected = pair.actual, pair.expected
    index = tuple(int(i) for i in np.unravel_index(position, actual.shape))
    a, e = actual[index], expected[index]
    kind = kind_of(actual.dtype)
    if kind in ("bool", "integer"):
        return Element(index, a, e, abs(int(a) - int(e)))
    return Element(index, a, e, None if kind == "other" else _ulps(a, e), bound)


def _ulps(actual: Any, expected: Any) -> float | None:
    """The error in units of the dtype's step at the expected value."""
    info = ml_dtypes.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        a, e = (np.asarray(x).astype(widened(actual.dtype)) for x in (actual, expected))
        if not (np.isfinite(a) and np.isfinite(e)):
            return None
        size = np.maximum(np.abs(e.real), np.abs(e.imag))
        exponent = max(int(np.frexp(size)[1]) - 1, info.minexp) if size else info.minexp
        return float(np.ldexp(np.abs(a - e), int(info.nmant - exponent)))
