"""The rules for references: what they receive, and which dtype each output is due."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from pytest_opverify.checks.pairing import FormMismatch, Pair, pair_up
from pytest_opverify.checks.verdict import require_agreement
from pytest_opverify.core.case import Case
from pytest_opverify.core.dtypes import (
    in_precision_of,
    is_inexact,
    kind_of,
    rounded,
    widened,
)
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.trees import map_leaves

__tracebackhide__ = True


def reference_arguments(arguments: Any) -> Any:
    """Copies of the kernel's arguments, the floating ones widened to float64."""

    def widen(leaf: Any) -> Any:
        is_numpy = isinstance(leaf, (np.ndarray, np.generic))
        return leaf.astype(widened(leaf.dtype)) if is_numpy else leaf

    return map_leaves(arguments, widen)


def check_outputs(actual: Any, expected: Any, case: Case, name: str) -> int:
    """Raise unless a kernel's outputs are right. Returns the number of arrays compared."""
    pairs = list(pair_up(actual, expected, name))
    if not pairs:
        raise AssertionError(
            f"{case.title}: neither the operator nor its reference gave an array, so nothing was "
            "compared. Return the result; for a kernel that fills a buffer, use op.run."
        )
    whole = [pair for pair in pairs if isinstance(pair, Pair)]
    if len(whole) < len(pairs):
        broken = [pair for pair in pairs if isinstance(pair, FormMismatch)]
        require_agreement(broken, None, None, case.title)

    oracle = case.oracle
    stated = oracle.out_dtypes
    if not isinstance(stated, tuple):
        stated = (stated,) * len(whole)
    elif len(stated) != len(whole):
        raise UsageError(
            f"{case.title}: out_dtype lists {len(stated)} dtypes for {len(whole)} outputs. "
            "Give one for each output, or None to keep the default."
        )
    due = [_in_due_dtype(pair, case, dtype) for pair, dtype in zip(whole, stated, strict=True)]
    return require_agreement(due, oracle.rtol, oracle.atol, case.title)


def _in_due_dtype(pair: Pair, case: Case, stated: str | None) -> Pair | FormMismatch:
    assert case.dtype is not None
    given = pair.expected
    due = in_precision_of(given.dtype, case.dtype) if stated is None else np.dtype(stated)
    if pair.actual.dtype != due and pair.actual.shape == given.shape and kind_of(due) != "other":
        return FormMismatch(
            pair.name,
            f"has dtype {pair.actual.dtype}, expected {due}. If the operator is meant to return "
            f"that, say so with op_case(out_dtype={pair.actual.dtype.name!r}).",
        )
    if due == given.dtype:
        return pair
    # Rounding is fair, but a cast that drops a fraction or an imaginary part would hide errors.
    drops_imaginary = kind_of(given.dtype) == "complex" and kind_of(due) != "complex"
    expected = None if drops_imaginary else rounded(given, due)
    if expected is None or (not is_inexact(due) and expected.tolist() != given.tolist()):
        raise UsageError(
            f"{case.title}: the expected values of {pair.name} ({given.dtype}) do not fit "
            f"out_dtype={due.name!r}. Correct the reference or out_dtype."
        )
    return dataclasses.replace(pair, expected=expected)
