"""Tells whether an array that the test passes to `assert_close` is a result of the kernel.

A view of a result is known by its memory, and a copy or a cast by a checksum of its values. What
the test has computed from a result is neither, and does not count: `y * 0` or `y.shape` would
agree for any kernel. No array is kept alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Container
from typing import Any

import numpy as np

from pytest_opverify.core.chunks import chunks
from pytest_opverify.core.dtypes import Array, kind_of
from pytest_opverify.core.trees import leaves

_SAMPLED = 64
_VALUES = (np.ndarray, np.generic, bool, int, float, complex, str, bytes)


class _Known:
    def __init__(self) -> None:
        self._owners: dict[int, tuple[weakref.ref[Array], int]] = {}
        """By id: the arrays that own the memory, each with its fingerprint at the time."""
        self._checksums: dict[int, set[int]] = {}
        """By fingerprint: those of the values whose copies count."""

    def __bool__(self) -> bool:
        return bool(self._owners or self._checksums)

    def add(self, value: Any, unlike: Container[int] = (), has_copies: bool = True) -> None:
        """A copy of a value with one of the fingerprints in `unlike` has another source too."""
        array = np.asarray(value)
        own, owner = _fingerprint(array), _owner(array)
        if has_copies and own not in unlike:
            self._checksums.setdefault(own, set()).add(_checksum(array))
        if array is value:
            whole = own if owner is array else _fingerprint(owner)
            self._owners[id(owner)] = (weakref.ref(owner), whole)

    def holds(self, array: Array) -> bool:
        """Whether it is one of them or a view of one, which the test has not overwritten."""
        owner = _owner(array)
        known = self._owners.get(id(owner))
        return known is not None and known[0]() is owner and known[1] == _fingerprint(owner)

    def has_copy(self, array: Array) -> bool:
        known = self._checksums.get(_fingerprint(array))
        return known is not None and _checksum(array) in known


class Origins:
    def __init__(self) -> None:
        self._results, self._reads = _Known(), _Known()
        self._names: dict[int, tuple[weakref.ref[Array], str]] = {}

    @property
    def has_reads(self) -> bool:
        """Whether a test without `op` has read anything from the place."""
        return bool(self._reads)

    def add_read(self, array: Array, name: str, by_hand: bool, is_shown: bool) -> None:
        if name:
            self._names[id(array)] = (weakref.ref(array), name)
        if by_hand:
            self._reads.add(array, has_copies=is_shown)

    def add_result(self, result: object, inputs: object) -> None:
        # Or else a test that finds its input unchanged would verify a kernel that does nothing.
        given = {_fingerprint(leaf) for leaf in leaves(inputs) if isinstance(leaf, np.ndarray)}
        for leaf in leaves(result):
            if isinstance(leaf, _VALUES):
                self._results.add(leaf, given)

    def name_of(self, value: object) -> str | None:
        """That of the scope's variable from which it was read."""
        known = self._names.get(id(value))
        return known[1] if known and known[0]() is value else None

    def is_result(self, array: Array) -> bool:
        return self._results.holds(array)

    def tests_the_kernel(self, actual: Array, expected: Array, by_hand: bool) -> bool:
        """Whether one side comes from the kernel, and the other is something to hold it to."""
        if actual is expected or np.may_share_memory(actual, expected):
            return False
        known = self._reads if by_hand else self._results
        held = known.holds(actual) + known.holds(expected)
        # By hand, both sides may come from the place: a fused call beside its parts.
        return held == 1 or (held == 2 and by_hand) or (held == 0 and known.has_copy(actual))


def _owner(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _fingerprint(array: Array) -> int:
    """Of a sample. It is the same for a cast that changes no value, and for another shape."""
    sample = np.asarray(array.flat[:: array.size // _SAMPLED | 1])
    if kind_of(array.dtype) == "other":
        return hash((array.size, repr(sample.tolist())))
    with np.errstate(all="ignore"):
        return hash((array.size, sample.astype(np.complex128).tobytes()))


def _checksum(array: Array) -> int:
    """Tells a copy from a right answer that the kernel misses only outside the sample."""
    if array.size < 2 * _SAMPLED or kind_of(array.dtype) == "other":
        return 0
    wide = np.complex128 if array.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        sums = (piece.astype(wide).view(np.uint64).sum() for _, (piece,) in chunks(array))
        return sum(map(int, sums)) % 2**64
