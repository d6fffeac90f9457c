"""Finds the entries, and the values in their lists, that a run shows to be out of date."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_opverify.core.text import counted, printable
from pytest_opverify.report.expectations.entries import SKIP, Entry, Expectations
from pytest_opverify.report.record import NOT_RUN, PASSING, WRONG, Result

Value = tuple[str, int]
"""A selector, and a position in its list."""

_HOLDS, _PASSES, _UNTRIED, _PINNED = "holds", "passes", "untried", "pinned"


@dataclass(frozen=True)
class Extent:
    """How much of the suite the run has seen. What it has not may still need an entry."""

    narrowed: str
    """Why tests may be missing anywhere."""
    roots: Sequence[str] | None
    """The paths that it was confined to, as ids begin."""
    filters: Mapping[str, tuple[str, Callable[[Any], bool]]]
    """By selector: the flag, and whether it lets a value through."""

    def excludes(self, entry: Entry) -> bool:
        return any(
            key in entry.values and not any(map(allows, entry.values[key]))
            for key, (_, allows) in self.filters.items()
        )

    def flag_against(self, entry: Entry) -> str:
        for key, (flag, allows) in self.filters.items():
            if key not in entry.values or not all(map(allows, entry.values[key])):
                return f"the run had {flag}"
        return ""

    def doubt(self, entry: Entry) -> str:
        """Why the entry may match cases that the run has not seen."""
        starts = [pattern.pieces[0] for pattern in entry.values.get("id", ())] or [""]
        if self.roots is not None and not all(s.startswith(tuple(self.roots)) for s in starts):
            return self.narrowed or "the run was confined to some paths"
        return self.narrowed or self.flag_against(entry)


@dataclass(frozen=True)
class Stale:
    entry: Entry
    value: Value | None
    """None for the whole entry."""
    finding: str
    doubt: str
    """Why it is not pruned."""

    def __str__(self) -> str:
        entry = self.entry
        if self.value is None:
            return f"{entry}: {self.finding} ({printable(entry.reason)})"
        key, position = self.value
        return f"{entry}: {key} {printable(entry.written[key][position])} {self.finding}"


def find_stale(known: Expectations, results: Sequence[Result], extent: Extent) -> Iterator[Stale]:
    known.note_tests(result.id for result in results)
    tallies: dict[tuple[Entry, Value | None], Counter[str]] = defaultdict(Counter)
    for result in results:
        for entry in known.matching(result):
            for value, verdict in _verdicts(entry, result, extent):
                tallies[entry, value][verdict] += 1
    tried = [result for result in results if result.outcome not in NOT_RUN and not result.redirect]
    present = {(r.backend, r.real_place): r for r in tried}.values()
    for entry in (entry for entry in known.entries if not extent.excludes(entry)):
        doubt = extent.doubt(entry) or _absence(entry, list(present))
        whole = tallies[entry, None]
        values = [(k, i) for k, own in entry.values.items() if own[1:] for i in range(len(own))]
        parts = [s for value in values if (s := _judge(entry, value, tallies[entry, value], doubt))]
        if stale := _judge(entry, None, whole, doubt):
            # Some of its ids may be certain, where the entry as a whole is not.
            certain = [part for part in parts if not part.doubt] if stale.doubt else []
            yield from certain or [stale]
        elif parts:
            yield from parts
        elif whole[_PASSES]:
            cases = counted(whole[_PASSES] + whole[_HOLDS], "case")
            yield Stale(entry, None, f"passes in {whole[_PASSES]} of {cases}", "others still fail")


def _judge(entry: Entry, value: Value | None, tally: Counter[str], doubt: str) -> Stale | None:
    if tally[_HOLDS] or (tally[_UNTRIED] and not tally[_PASSES]):
        return None
    if not tally[_PASSES]:
        return Stale(entry, value, "matches nothing", doubt)
    if tally[_UNTRIED]:
        return Stale(entry, value, "now passes", f"{counted(tally[_UNTRIED], 'case')} did not run")
    ids = 1 if value and value[0] == "id" else len(entry.values.get("id", ()))
    return Stale(entry, value, "now passes", "" if 0 < ids == tally[_PINNED] else doubt)


def _absence(entry: Entry, present: Sequence[Result]) -> str:
    """A backend or a vendor's place that this machine lacks gives no cases at all."""
    for key in (key for key in ("backend", "place") if key in entry.values):
        seen = {position for result in present for position in entry.fitting(key, result)}
        for position, name in enumerate(entry.written[key]):
            if position not in seen:
                return f"no case ran on {printable(name)}"
    return ""


def _verdicts(entry: Entry, result: Result, extent: Extent) -> Iterator[tuple[Value | None, str]]:
    verdict = _verdict(entry, entry.families, result)
    if verdict is None:
        return
    yield None, verdict
    for key, values in entry.values.items():
        for position in entry.fitting(key, result):
            own = _verdict(entry, values[position], result) if key == "family" else verdict
            yield (key, position), own or _UNTRIED
            # A whole id matches no other case. That of an OpTest may cover several places, though.
            is_whole = key == "id" and values[position].literal == result.id
            if is_whole and (f"[{result.backend}-" in result.id or not extent.flag_against(entry)):
                yield from ((None, _PINNED), ((key, position), _PINNED))


def _verdict(entry: Entry, families: frozenset[str], result: Result) -> str | None:
    if families and result.outcome in PASSING and not result.families:
        return None  # It does not explore.
    if entry.action == SKIP:
        return _HOLDS
    if families:
        if families.intersection(result.failed_families):
            return _HOLDS
        return _PASSES if families.intersection(result.families) else _UNTRIED
    if result.outcome in WRONG:
        return _HOLDS
    return _PASSES if result.outcome in PASSING else _UNTRIED
