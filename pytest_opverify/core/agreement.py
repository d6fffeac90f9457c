"""Comparisons that agreed, and whether they could have failed."""

from __future__ import annotations

import cmath
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_opverify.core.chunks import chunks
from pytest_opverify.core.dtypes import Array, is_inexact
from pytest_opverify.core.tolerance import Tolerance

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

    def weaknesses(self, kind: str, is_generated: bool, is_old: bool) -> Iterator[Weakness]:
        for tolerance in sorted(self._loose):
            text = (
                f"the stated tolerance ({tolerance}) is as large as the values. Tighten it, or "
                "leave it out."
            )
            yield Weakness(text, self.is_loose, self.is_loose)
        if (
            is_generated
            and len(self._constants) == 1
            and all(self._constants)
            and not self.is_loose
        ):
            text = f"a {kind} of all {min(self._constants)} would have passed. " + (
                "Choose data or a tolerance with which it would not."
                if is_old
                else "Choose data on which it would not, as with gen(low=, high=)."
            )
            yield Weakness(text, is_fatal=self._elements >= _BEYOND_CHANCE)
