"""The evidence from which a case's outcome follows.

A test that ends without an error has not always verified its kernel. Three records tell.
`Agreements` has the comparisons that agreed, and whether they could have failed. `Origins` says
whether a compared array was a result of the kernel. `Escapes` has the errors that a check raised
and the test never showed.
"""

from __future__ import annotations

import cmath
import mmap
import os
import threading
import traceback
import weakref
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from pytest_opverify.core.arrays import chunks
from pytest_opverify.core.dtypes import Array, is_inexact, kind_of
from pytest_opverify.core.tolerance import Tolerance
from pytest_opverify.core.trees import leaves

RESULT, GRADIENT = "result", "gradient"
ZEROS = "zeros"

# `relu` of this many values from `gen` is all zeros once in 65,536 seeds. Of fewer, too often.
_BEYOND_CHANCE = 16
# A test's threads may check at once.
_LOCK = threading.Lock()


@dataclass(frozen=True)
class Match:
    """One output that agreed."""

    share: float
    """The largest share of its bound that an element used."""
    size: int
    constant: str
    """What every element might have been, and passed: zeros, NaN, infinity or true. Or empty."""
    loose: Tolerance | None = None
    """The stated tolerance, if it is as large as most of the values."""
    is_stated: bool = False
    """The test gave the expected value as `expect=`, so even an empty one says something."""


def constant_in(actual: Array, zeros_pass: bool) -> str:
    """For `Match.constant`. NaN, infinity and true agree only with themselves."""
    if zeros_pass or not actual.size:
        return ZEROS
    if actual.dtype == np.bool_:
        return "true" if actual.all() else ""
    if not is_inexact(actual.dtype) or cmath.isfinite(first := actual.item(0)):
        return ""
    name, fits = ("NaN", np.isnan) if first != first else ("infinity", lambda x: x == first)
    return name if all(fits(piece).all() for _, (piece,) in chunks(actual)) else ""


@dataclass(frozen=True)
class Weakness:
    text: str
    """The cause in its first sentence, and then the way out."""
    spoils: bool = True
    """Nothing else in the case makes up for it."""
    is_fatal: bool = False
    """Nor can it be chance."""

    @property
    def cause(self) -> str:
        return self.text.split(". ")[0]


class Agreements:
    """Those of one case's results, or those of its gradients."""

    def __init__(self) -> None:
        self.count = 0
        """The checks that met elements, or an empty result that the test had stated."""
        self.share: float | None = None
        self._elements = 0
        self._constants: set[str] = set()
        self._loose: set[str] = set()
        self._has_tight = False

    def add(self, matches: Sequence[Match], is_derived: bool) -> bool:
        """Returns whether the check counts. A tolerance is not judged by data that we derived."""
        filled = [match for match in matches if match.size]
        counts = bool(filled) or any(match.is_stated for match in matches)
        with _LOCK:
            self.count += counts
            for match in matches:
                self.share = max(self.share or 0, match.share)
            for match in filled:
                self._elements += match.size
                self._constants.add(match.constant)
            if not is_derived:
                loose = {str(match.loose) for match in filled if match.loose}
                self._loose |= loose
                self._has_tight |= bool(filled) and not loose
        return counts

    @property
    def is_loose(self) -> bool:
        """Whether each check had a tolerance that nothing could have failed."""
        return bool(self._loose) and not self._has_tight

    @property
    def constant(self) -> str:
        """What a kernel could have written everywhere, and passed each check. Or empty."""
        return min(self._constants) if len(self._constants) == 1 else ""

    def weaknesses(self, kind: str, is_generated: bool, is_old: bool) -> Iterator[Weakness]:
        for tolerance in sorted(self._loose):
            text = (
                f"the stated tolerance ({tolerance}) is as large as the values. Tighten it, or "
                "leave it out."
            )
            yield Weakness(text, self.is_loose, self.is_loose)
        if is_generated and self.constant and not self.is_loose:
            text = f"a {kind} of all {self.constant} would have passed. " + (
                "Choose data or a tolerance with which it would not."
                if is_old
                else "Choose data on which it would not, as with gen(low=, high=)."
            )
            yield Weakness(text, is_fatal=self._elements >= _BEYOND_CHANCE)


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
    """Tells whether an array that the test passes to `assert_close` is a result of the kernel.

    A view of a result is known by its memory, and a copy or a cast by a checksum of its values.
    What the test has computed from a result is neither, and does not count: `y * 0` or `y.shape`
    would agree for any kernel. No array is kept alive.
    """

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


_RUNNERS = ("threading", "concurrent", "multiprocessing", "asyncio")
_LONGEST_WORD = 1024


def is_disagreement(error: BaseException) -> bool:
    """Whether one of our checks raised it. A kernel's own `assert` only refuses its input."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_ours = bool(frames) and _package(frames[-1].f_globals) == _package(globals())
    return isinstance(error, AssertionError) and is_ours


class Escapes:
    """What became of the errors that checks raised, where the test still ended without one.

    An exception's traceback begins at the outermost frame that it has reached. That frame tells
    whether the test caught it, or a thread, a future or a task swallowed it. A forked process has
    its own copy of the run, so it leaves word in shared memory.
    """

    def __init__(self, outer: Escapes | None = None) -> None:
        self._outer = outer
        self._errors: list[Exception] = []
        self._disagreement = ""
        self._shared: tuple[int, mmap.mmap] | None = None
        """After a fork: the process that runs the test, and where the others write."""

    def before_fork(self) -> None:
        self._shared = self._shared or (os.getpid(), mmap.mmap(-1, _LONGEST_WORD))

    def __bool__(self) -> bool:
        return bool(self._errors)

    def add(self, error: Exception, may_disagree: bool) -> None:
        if self._errors:
            # An error keeps its frames and their arrays alive, and a loop may catch thousands.
            running = {frame for frame, _ in traceback.walk_stack(None)}
            last = self._errors[-1].__traceback__
            if last is not None and last.tb_frame in running and not _is_runner(last.tb_frame):
                self._errors.pop()
        self._errors.append(error)
        if may_disagree and not self._disagreement and is_disagreement(error):
            self._disagreement = str(error).partition("\n")[0] or type(error).__name__
            shared = self._shared if self._outer is None else self._outer._shared
            if shared and shared[0] != os.getpid():
                word = self._disagreement.encode(errors="replace")[:_LONGEST_WORD]
                shared[1][: len(word)] = word

    @property
    def lost(self) -> Exception | None:
        """The first error that never reached the test."""
        found = next((error for error in self._errors if _is_lost(error)), None)
        if self._shared and (word := self._shared[1][:].rstrip(b"\0")):
            found = found or AssertionError(word.decode(errors="replace"))
        return self._outer.lost if found is None and self._outer is not None else found

    @property
    def caught(self) -> str:
        """The first line of the first disagreement."""
        return self._disagreement or ("" if self._outer is None else self._outer.caught)


def _is_lost(error: Exception) -> bool:
    outermost = error.__traceback__
    if outermost is None:  # unittest's assertRaises takes it away.
        return False
    # A frame that never ran on has let the error through to C code, such as asyncio's Task.
    has_run_on = outermost.tb_frame.f_lasti != outermost.tb_lasti
    return _is_runner(outermost.tb_frame) or not has_run_on


def _is_runner(frame: FrameType) -> bool:
    return _package(frame.f_globals) in _RUNNERS


def _package(names: dict[str, object]) -> str:
    return str(names.get("__name__")).partition(".")[0]
