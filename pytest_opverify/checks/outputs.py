"""Judges a kernel's outputs: their structure and dtypes first, then their values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.checks.automatic import Conditions, Judgement
from pytest_opverify.checks.compare import Finding, compare
from pytest_opverify.checks.pairing import FormMismatch, Pair, pair_up
from pytest_opverify.checks.reference import Probe
from pytest_opverify.core.agreement import Match, constant_in
from pytest_opverify.core.dtypes import (
    Array,
    in_precision_of,
    is_inexact,
    kind_of,
    rounded,
    same_bits,
)
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.tolerance import Tolerance

__tracebackhide__ = True


@dataclass(frozen=True)
class Standard:
    """What the outputs of one case are held to."""

    title: str
    conditions: Conditions
    out_dtypes: tuple[str | None, ...] | str | None = None
    tolerance: Tolerance | None = None
    """The bounds that the marker or a hook states."""
    name: str = "output"

    def judge(self, actual: Any, expected: Any, probe: Probe | None = None) -> list[Finding]:
        """With a probe of the reference, the tolerance is automatic unless one is stated."""
        pairs = self.pairs(actual, expected)
        whole = [pair for pair in pairs if isinstance(pair, Pair)]
        if probe and not self.tolerance and len(whole) == len(pairs) and all(map(_is_same, whole)):
            return [_exact_match(pair.actual) for pair in whole]
        truth = probe.flatten(expected) if probe and not self.tolerance else None
        if probe is None or truth is None or len(whole) < len(pairs):
            return [found for pair in pairs for found in compare(pair, self.tolerance)]
        # Integers that come from integers have no rounding to allow for.
        is_rounded = bool(probe.arguments.floating)
        automatic = [
            index
            for index, pair in enumerate(whole)
            if is_inexact(pair.actual.dtype) or (is_rounded and pair.actual.dtype.kind in "biu")
        ]
        judged = Judgement(whole, truth, probe, self.conditions).findings(automatic)
        others = (pair for index, pair in enumerate(whole) if index not in automatic)
        return [*judged, *(found for pair in others for found in compare(pair, None))]

    def pairs(self, actual: Any, expected: Any) -> Sequence[Pair | FormMismatch]:
        """The outputs beside their expected values, rounded to the dtype that each is due."""
        pairs = list(pair_up(actual, expected, self.name))
        if not pairs:
            raise AssertionError(
                f"{self.title}: neither the operator nor its reference gave an array, so nothing "
                "was compared. Return the result; for a kernel that fills a buffer, name that "
                "argument with op_case(inplace=...)."
            )
        whole = [pair for pair in pairs if isinstance(pair, Pair)]
        if len(whole) < len(pairs):
            return [pair for pair in pairs if isinstance(pair, FormMismatch)]
        stated = self.out_dtypes
        if not isinstance(stated, tuple):
            stated = (stated,) * len(whole)
        elif len(stated) != len(whole):
            raise UsageError(
                f"{self.title}: out_dtype lists {len(stated)} dtypes for {len(whole)} outputs. "
                "Give one for each output, or None to keep the default."
            )
        return [self._in_due_dtype(*both) for both in zip(whole, stated, strict=True)]

    def _in_due_dtype(self, pair: Pair, stated: str | None) -> Pair | FormMismatch:
        actual, given = pair.actual, pair.expected
        due = np.dtype(stated) if stated else in_precision_of(given.dtype, self.conditions.dtype)
        if actual.dtype != due and actual.dtype == self.conditions.held(due):
            due = actual.dtype
        if actual.dtype != due and actual.shape == given.shape and kind_of(due) != "other":
            return FormMismatch(
                pair.name,
                f"has dtype {actual.dtype}, expected {due}. If the operator is meant to return "
                f"that, say so with op_case(out_dtype={actual.dtype.name!r}).",
            )
        if due == given.dtype:
            return pair
        # Rounding is fair, but a cast that drops a fraction or an imaginary part would hide errors.
        drops_imaginary = kind_of(given.dtype) == "complex" and kind_of(due) != "complex"
        expected = None if drops_imaginary else rounded(given, due)
        if expected is None or (not is_inexact(due) and expected.tolist() != given.tolist()):
            raise OutOfRange(
                f"{self.title}: the expected values of {pair.name} ({given.dtype}) do not fit "
                f"out_dtype={due.name!r}. Correct the reference or out_dtype."
            )
        return Pair(pair.name, actual, expected)


def _exact_match(actual: Array) -> Match:
    return Match(0, actual.size, constant_in(actual, not np.count_nonzero(actual)))


def _is_same(pair: Pair) -> bool:
    """For a correctly rounded result there is no bound to derive."""
    is_real = kind_of(pair.actual.dtype) in ("bool", "integer", "floating")
    return is_real and same_bits(pair.actual, pair.expected)


class OutOfRange(UsageError):
    """The expected values do not fit the output's dtype."""
