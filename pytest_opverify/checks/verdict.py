"""Turns a comparison into a pass or a readable AssertionError."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pytest_opverify.checks.compare import Mismatch, compare
from pytest_opverify.checks.pairing import FormMismatch, Pair
from pytest_opverify.core.text import table

__tracebackhide__ = True

_MOST_OUTPUTS_SHOWN = 5


def require_agreement(
    pairs: Sequence[Pair | FormMismatch], rtol: float | None, atol: float | None, title: str = ""
) -> int:
    """Raise unless every pair agrees. Returns the number of arrays compared."""
    mismatches: list[Mismatch] = []
    for pair in pairs:
        mismatches.extend(compare(pair, rtol, atol) if isinstance(pair, Pair) else [pair])
    if mismatches:
        lines = [line for found in mismatches[:_MOST_OUTPUTS_SHOWN] for line in _explain(found)]
        if len(mismatches) > _MOST_OUTPUTS_SHOWN:
            lines.append(f"... and {len(mismatches) - _MOST_OUTPUTS_SHOWN} more outputs differ")
        raise AssertionError((f"{title}: " if title else "") + "\n".join(lines))
    return len(pairs)


def _explain(found: Mismatch) -> list[str]:
    if isinstance(found, FormMismatch):
        return [f"{found.name} {found.problem}"]
    rows = [("index", "actual", "expected", "ulp")] + [
        (str(item.index), _value(item.actual), _value(item.expected), _distance(item.ulps))
        for item in found.worst
    ]
    share = f"{100 * found.count / found.size:.3g}%"
    return [
        f"{found.name} differs in {found.count} of {found.size} elements "
        f"({share}; {found.tolerance or 'compared exactly'})",
        *(f"  {line}" for line in table(rows)),
    ]


def _value(value: Any) -> str:
    return repr(str(value)) if isinstance(value, str) else str(value)


def _distance(ulps: float | None) -> str:
    if ulps is None:
        return "-"
    return f"{ulps:.3g}" if ulps < 100 or ulps >= 1e9 else f"{ulps:.0f}"
