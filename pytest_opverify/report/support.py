"""The support table: what each device does with each operator and dtype."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_opverify.core.names import (
    ASPECTS,
    BACKWARD,
    EAGER,
    EDGE_CASES,
    FORWARD,
    INCORRECT,
    LACKING,
    PARTIAL,
    SUPPORTED,
)
from pytest_opverify.report.record import KNOWN_SKIP, NOT_THE_KERNELS, WRONG, Result
from pytest_opverify.report.terminal import dtype_order

MEANINGS = {
    SUPPORTED: "every case was verified",
    PARTIAL: "some were verified, and others are wrong, flaky, not implemented or did not run",
    INCORRECT: "it fails or crashes, and nothing was verified",
    LACKING: "the device has no kernel for it",
}
_OPEN = "open"
"""A case that was to run and did not. Beside it, a pass is only a part."""


class Column(NamedTuple):
    backend: str
    place: str
    device: str
    mode: str

    @property
    def title(self) -> str:
        words = (self.backend, self.place, "" if self.mode == EAGER else self.mode)
        return f"{self.device} ({' '.join(filter(None, words))})"


class Cell(NamedTuple):
    standings: tuple[str, ...]
    """For each aspect. Empty where no case has tried it."""
    ulp: float | None


@dataclass(frozen=True)
class Support:
    columns: Sequence[Column]
    rows: dict[tuple[str, str], dict[Column, Cell]]
    """By operator and dtype."""


def support_of(results: Iterable[Result]) -> Support:
    groups: dict[tuple[str, str], dict[Column, list[Result]]] = defaultdict(dict)
    for result in results:
        if result.device and result.dtype and not result.redirect:
            column = Column(*result.site, result.mode)
            groups[result.operator, result.dtype].setdefault(column, []).append(result)
    rows = {}
    for row in sorted(groups, key=lambda row: (row[0], dtype_order(row[1]))):
        cells = {column: _cell(own) for column, own in sorted(groups[row].items())}
        if tried := {column: cell for column, cell in cells.items() if any(cell.standings)}:
            rows[row] = tried
    return Support(sorted({column for cells in rows.values() for column in cells}), rows)


def _cell(results: Sequence[Result]) -> Cell:
    found: dict[str, set[str]] = defaultdict(set)
    in_passing = set()
    for result in results:
        aspects = shown_by(result)
        # A case of the edges or the gradient tries the forward on one call, on its way there.
        if len(aspects) > 1 and aspects.get(FORWARD) == SUPPORTED:
            in_passing.add(aspects.pop(FORWARD))
        for aspect, standing in aspects.items():
            found[aspect].add(standing)
    found[FORWARD] = found[FORWARD] or in_passing
    errors = [result.ulp for result in results if result.ulp is not None]
    return Cell(tuple(_together(found[aspect]) for aspect in ASPECTS), max(errors, default=None))


def _together(standings: set[str]) -> str:
    if standings <= {_OPEN}:
        return ""
    if standings & {SUPPORTED, PARTIAL}:
        return SUPPORTED if standings == {SUPPORTED} else PARTIAL
    return INCORRECT if INCORRECT in standings else LACKING


def shown_by(result: Result) -> dict[str, str]:
    """The standing of each aspect that the case says something about."""
    outcome = result.outcome
    if outcome == "bad reference" or result.reason == NOT_THE_KERNELS:
        return {}
    aspects = dict(result.aspects) or _without_a_record(result)
    if outcome == LACKING:  # Without a forward there are no edge cases and no gradient.
        aspects = _without_a_record(result) | aspects
    is_unsteady = outcome == "flaky" or result.is_known_flaky
    is_unsteady |= outcome == "xfailed" and any(failed < total for _, failed, total in result.tries)
    if is_unsteady:
        blamed = [aspect for aspect in aspects if aspects[aspect] == INCORRECT] or [*aspects][-1:]
        aspects.update(dict.fromkeys(blamed, PARTIAL))
    return aspects


def _without_a_record(result: Result) -> dict[str, str]:
    """For a case that never ran, or one of an old report. Only its name tells what it is for."""
    outcome, test = result.outcome, result.id.partition("[")[0].rpartition("::")[2]
    aspect = FORWARD
    if test.startswith("test_check_grad") or result.is_gradient_only:
        aspect = BACKWARD
    elif test == "test_explore" or result.failed_families:
        aspect = EDGE_CASES
    if outcome == "verified":
        aspects = (*([] if result.is_gradient_only else [FORWARD]), aspect)
        return dict.fromkeys((*aspects, *[EDGE_CASES] * bool(result.families)), SUPPORTED)
    if outcome in WRONG or result.reason.startswith(KNOWN_SKIP):
        return {aspect: PARTIAL if {*result.families} - {*result.failed_families} else INCORRECT}
    if outcome in (LACKING, "fell back", "no kernel"):
        return {aspect: LACKING}
    return {aspect: _OPEN} if outcome in ("not run", "unfinished", "broken") else {}
