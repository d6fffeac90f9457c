"""Turns a comparison into a pass or a readable AssertionError."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pytest_opverify.checks.compare import Element, Finding, Mismatch
from pytest_opverify.checks.exhibit import Exhibit, failure
from pytest_opverify.checks.pairing import FormMismatch
from pytest_opverify.core.agreement import Match
from pytest_opverify.core.text import table

__tracebackhide__ = True

_MOST_OUTPUTS_SHOWN = 5


def require_agreement(findings: Sequence[Finding], title: str) -> list[Match]:
    """Raise unless every finding is a match."""
    matches = [found for found in findings if isinstance(found, Match)]
    if len(matches) < len(findings):
        text = explain(findings)
        raise failure(f"{title}: {text}" if title else text, Exhibit(findings=findings))
    return matches


def explain(findings: Sequence[Finding]) -> str:
    """What is wrong, if anything is."""
    mismatches = [found for found in findings if not isinstance(found, Match)]
    lines = [line for found in mismatches[:_MOST_OUTPUTS_SHOWN] for line in _explain(found)]
    if len(mismatches) > _MOST_OUTPUTS_SHOWN:
        lines.append(f"... and {len(mismatches) - _MOST_OUTPUTS_SHOWN} more outputs differ")
    return "\n".join(lines)


def _explain(found: Mismatch) -> list[str]:
    if isinstance(found, FormMismatch):
        return [f"{found.name} {found.problem}"]
    name, size = found.pair.name, found.pair.actual.size
    share = f"{100 * found.count / size:.3g}%"
    return [
        f"{name} differs in {found.count} of {size} elements ({share}; {found.rule})",
        *tabulate(found.worst),
    ]


def tabulate(elements: Sequence[Element]) -> list[str]:
    rows = [["index", "actual", "expected", "ulp"]] + [
        [str(item.index), _value(item.actual), _value(item.expected), _distance(item.ulps)]
        for item in elements
    ]
    if all(item.bound is not None for item in elements):
        # NaN and infinity have no distance, and must match.
        cells = ["allowed error", *("-" if e.ulps is None else f"{e.bound:.2g}" for e in elements)]
        rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
    return [f"  {line}" for line in table(rows)]


def _value(value: Any) -> str:
    return repr(str(value)) if isinstance(value, str) else str(value)


def _distance(ulps: float | None) -> str:
    if ulps is None:
        return "-"
    return f"{ulps:.3g}" if ulps < 100 or ulps >= 1e9 else f"{ulps:.0f}"
