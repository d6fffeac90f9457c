"""Judges what a call left behind: the form and values of its outputs, and its untouched inputs."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pytest_opverify.checks.compare import (
    Finding,
    FormMismatch,
    Pair,
    ValueMismatch,
    compare,
    identical,
    pair_up,
)
from pytest_opverify.checks.reference import Probe, quietly
from pytest_opverify.checks.ties import differs_only_at_ties
from pytest_opverify.checks.tolerance.automatic import Conditions, Judgement
from pytest_opverify.checks.tolerance.precision import typical
from pytest_opverify.core.arguments import Arguments, Key
from pytest_opverify.core.arrays import rounded, same_bits, same_dtype
from pytest_opverify.core.dtypes import Array, in_precision_of, is_inexact, kind_of
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.evidence import Match, constant_in
from pytest_opverify.core.oracle import INCOMING, Tolerances
from pytest_opverify.core.trees import leaves

__tracebackhide__ = True


@dataclass(frozen=True)
class Standard:
    """What the outputs of one case are held to."""

    title: str
    conditions: Conditions
    out_dtypes: tuple[str | None, ...] | str | None = None
    tolerance: Tolerances = None
    """The bounds that the marker or a hook states."""
    name: str = "output"
    any_ties: bool = False

    def judge(
        self, actual: Any, expected: Any, probe: Probe | None = None, given: Arguments | None = None
    ) -> list[Finding]:
        """With a probe of the reference, the tolerance is automatic unless one is stated."""
        given = probe.arguments if probe else given
        pairs = self.pairs(actual, expected)
        whole = [pair for pair in pairs if isinstance(pair, Pair)]
        if len(whole) < len(pairs):
            return [found for pair in pairs for found in compare(pair, None)]
        stated = self._for_each("rtol or atol", "bounds", self.tolerance, len(whole))
        if probe and not any(stated) and all(map(_is_same, whole)):
            return [_exact_match(pair.actual) for pair in whole]
        judged: dict[int, Finding] = {}
        if probe and not all(stated) and (truth := probe.flatten(expected)):
            # Integers that come from integers have no rounding to allow for.
            kinds = "biu" if probe.arguments.floating else ""
            automatic = [
                index
                for index, pair in enumerate(whole)
                if not stated[index]
                and (is_inexact(pair.actual.dtype) or pair.actual.dtype.kind in kinds)
            ]
            found = Judgement(probe, truth, self.conditions).findings(whole, automatic)
            judged.update(zip(automatic, found, strict=True))
        return [
            self._at_ties(_with_narrow_numbers(found, given, probe is None), given, probe)
            if given and isinstance(found, ValueMismatch)
            else found
            for index, pair in enumerate(whole)
            for found in ([judged[index]] if index in judged else compare(pair, stated[index]))
        ]

    def _at_ties(self, found: ValueMismatch, given: Arguments, probe: Probe | None) -> Finding:
        if not differs_only_at_ties(found.pair, given, probe):
            return found
        hint = 'only at ties: if equal values may come in any order, say ties="any"'
        return _exact_match(found.pair.actual) if self.any_ties else replace(found, rule=hint)

    def _for_each(self, option: str, items: str, stated: Any, count: int) -> Sequence[Any]:
        if isinstance(stated, tuple) and len(stated) != count:
            raise UsageError(
                f"{self.title}: {option} lists {len(stated)} {items} for {count} outputs. "
                "Give one for each output, or None to keep the default."
            )
        return stated if isinstance(stated, tuple) else (stated,) * count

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
        stated = self._for_each("out_dtype", "dtypes", self.out_dtypes, len(whole))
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


# An error of half a float32's step in one number, grown by a few operations.
_SINGLE_ERROR = 2.0**-20


def _with_narrow_numbers(found: ValueMismatch, given: Arguments, is_stated: bool) -> ValueMismatch:
    """With a hint, if a number among the arguments may have passed through float32."""
    actual, expected = found.pair.actual, found.pair.expected
    if actual.dtype.name not in ("float64", "complex128"):
        return found

    def loses_digits(x: Any) -> bool:
        # Stated values may stem from a number that has been rounded since.
        written = float(str(np.float32(x))) if is_stated else x
        return bool(float(np.float32(x)) != x or written != x)

    with quietly():
        numbers = [
            f"{key}={np.float32(x)!s}" if isinstance(key, str) else str(np.float32(x))
            for key, value in given.items
            for x in leaves(value)
            if isinstance(x, float) and loses_digits(x)
        ][:4]
        if not numbers or not np.allclose(
            actual, expected, _SINGLE_ERROR, _SINGLE_ERROR * typical(expected), equal_nan=True
        ):
            return found
    hint = (
        f"it agrees to float32's digits: if the operator is meant to hold {' or '.join(numbers)} "
        "as a float32, write that number as float(np.float32(...))"
    )
    return replace(found, rule="; ".join(filter(None, (found.rule, hint))))


def _exact_match(actual: Array) -> Match:
    return Match(0, actual.size, constant_in(actual, not np.count_nonzero(actual)))


def _is_same(pair: Pair) -> bool:
    """For a correctly rounded result there is no bound to derive."""
    is_real = kind_of(pair.actual.dtype) in ("bool", "integer", "floating")
    return is_real and same_bits(pair.actual, pair.expected)


class OutOfRange(UsageError):
    """The expected values do not fit the output's dtype."""


# An overload's name may follow, as in "aten::add_.Tensor".
_IN_PLACE_NAME = re.compile(r"(?<!_)_(\.|$)")


def in_place_arrays(operator: str, declared: Sequence[Key] | None, given: Arguments) -> set[int]:
    """Those that the case declares, and those that every framework's conventions do."""
    found = set(given.find("out"))
    if declared and INCOMING in declared and not given.find(INCOMING):
        declared = [key for key in declared if key != INCOMING] or None
    if declared is not None:
        found |= given.require(f"{operator}: op_case(inplace=...)", declared)
    elif (_IN_PLACE_NAME.search(operator) or given.attrs.get("inplace") is True) and given.keys:
        found.update(given.find(given.keys[0]))
    return found


def changed_input(given: Arguments, after: Sequence[Array], in_place: Collection[int]) -> str:
    """What the kernel did to the first input that it should not have touched, if anything."""
    for index, (old, new) in enumerate(zip(given.arrays, after, strict=True)):
        if index not in in_place and not same_bits(old, new):
            return (
                f"the operator changed {given.name(index)}: {describe_change(old, new)}. If it is "
                f"meant to work in place, say so with op_case(inplace={given.keys[index]!r})."
            )
    return ""


def describe_change(old: Array, new: Array) -> str:
    if old.shape != new.shape or not same_dtype(old, new):
        return f"it was {old.dtype} of shape {old.shape}, and is {new.dtype} of shape {new.shape}"
    changed = np.argwhere(~identical(old, new))
    if not len(changed):
        return "a zero has changed its sign"
    first = tuple(int(i) for i in changed[0])
    example = f"the first at {first} from {old[first]!s} to {new[first]!s}"
    return f"{len(changed)} of {old.size} elements, {example}"
