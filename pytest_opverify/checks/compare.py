"""Finds where two arrays disagree. Turning that into text is `verdict`'s job."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from pytest_opverify.checks.pairing import FormMismatch, Pair
from pytest_opverify.checks.tolerance import Tolerance, tolerance_for
from pytest_opverify.core.dtypes import Array, is_inexact, kind_of, widened

# Small enough that a chunk's temporaries stay in the cache, whatever the array's size.
_CHUNK = 32_768
_WORST_KEPT = 5


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    actual: Any
    expected: Any
    ulps: float | None
    """Steps of the dtype between the two values; None where no such distance exists."""


@dataclass(frozen=True)
class ValueMismatch:
    name: str
    count: int
    size: int
    tolerance: Tolerance | None
    """None where the dtype is compared exactly."""
    worst: tuple[Element, ...]


Mismatch = FormMismatch | ValueMismatch


def compare(pair: Pair, rtol: float | None, atol: float | None) -> Iterator[Mismatch]:
    name, actual, expected = pair.name, pair.actual, pair.expected
    # The width of a string dtype is only that of its longest value.
    both_text = actual.dtype.kind == expected.dtype.kind and actual.dtype.kind in "SU"
    problems = []
    if actual.shape != expected.shape:
        problems.append(f"has shape {actual.shape}, expected {expected.shape}")
    if actual.dtype != expected.dtype and not both_text:
        problems.append(f"has dtype {actual.dtype}, expected {expected.dtype}")
    if problems:
        yield FormMismatch(name, "; it ".join(problems))
    elif actual.dtype.names:
        for field in actual.dtype.names:
            part = Pair(f"{name}[{field!r}]", actual[field], expected[field])
            yield from compare(part, rtol, atol)
    else:
        tolerance = tolerance_for(actual.dtype, rtol, atol) if is_inexact(actual.dtype) else None
        count, worst = _scan(actual, expected, tolerance)
        if count:
            elements = tuple(_element(actual, expected, position) for position in worst)
            yield ValueMismatch(name, count, actual.size, tolerance, elements)


def _scan(actual: Array, expected: Array, tolerance: Tolerance | None) -> tuple[int, list[int]]:
    """How many elements disagree, and the flat positions of the worst."""
    count = 0
    worst: list[tuple[float, int]] = []
    left, right = actual.reshape(-1), expected.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, left.size, _CHUNK):
            a, e = left[start : start + _CHUNK], right[start : start + _CHUNK]
            positions, badness = _exact(a, e) if tolerance is None else _inexact(a, e, tolerance)
            count += positions.size
            for i in np.argsort(-badness, kind="stable")[:_WORST_KEPT]:
                worst.append((-float(badness[i]), start + int(positions[i])))
    return count, [position for _, position in sorted(worst)[:_WORST_KEPT]]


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


def _inexact(actual: Array, expected: Array, tolerance: Tolerance) -> tuple[Array, Array]:
    """The positions beyond the tolerance, and the share of it that each one used."""
    wide = widened(actual.dtype)
    actual, expected = actual.astype(wide, copy=False), expected.astype(wide, copy=False)
    special: Any = False
    if wide.kind == "c":
        actual, expected, special = _without_specials(actual, expected)
        # Halved, since the modulus of two finite parts can overflow.
        bound = tolerance.atol + 2 * tolerance.rtol * np.abs(expected / 2)
    else:
        bound = tolerance.atol + tolerance.rtol * np.abs(expected)
    error = np.abs(actual - expected)
    positions = np.flatnonzero(~((error <= bound) & np.isfinite(error)) | special)
    if wide.kind != "c":
        positions = positions[~_identical(actual[positions], expected[positions])]
    # Where the bound is zero every miss is infinitely bad, so the error itself ranks them.
    error, bound = error[positions], bound[positions]
    share = np.where(bound > 0, error / bound, error)
    return positions, np.where(share > 0, share, np.inf)


def _identical(actual: Array, expected: Array) -> Array:
    return np.asarray((actual == expected) | (np.isnan(actual) & np.isnan(expected)))


def _without_specials(actual: Array, expected: Array) -> tuple[Array, Array, Array]:
    """Complex values with NaN and infinite parts zeroed, and where those parts did not match."""
    actual, expected = actual.copy(), expected.copy()
    unmatched = np.zeros(actual.shape, bool)
    for a, e in ((actual.real, expected.real), (actual.imag, expected.imag)):
        special = ~(np.isfinite(a) & np.isfinite(e))
        unmatched |= special & ~_identical(a, e)
        a[special] = e[special] = 0
    return actual, expected, unmatched


def _element(actual: Array, expected: Array, position: int) -> Element:
    index = tuple(int(i) for i in np.unravel_index(position, actual.shape))
    a, e = actual[index], expected[index]
    kind = kind_of(actual.dtype)
    if kind in ("bool", "integer"):
        return Element(index, a, e, abs(int(a) - int(e)))
    return Element(index, a, e, None if kind == "other" else _ulps(a, e))


def _ulps(actual: Any, expected: Any) -> float | None:
    """The error in units of the dtype's step at the expected value."""
    info = ml_dtypes.finfo(actual.dtype)
    a, e = (np.asarray(x).astype(widened(actual.dtype)) for x in (actual, expected))
    if not (np.isfinite(a) and np.isfinite(e)):
        return None
    with np.errstate(all="ignore"):
        size = np.maximum(np.abs(e.real), np.abs(e.imag))
        exponent = max(int(np.frexp(size)[1]) - 1, info.minexp) if size else info.minexp
        return float(np.ldexp(np.abs(a - e), int(info.nmant - exponent)))
