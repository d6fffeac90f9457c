"""What differs between two reports. Each model of device is compared with itself."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from pytest_opverify.core.errors import counted, printable
from pytest_opverify.core.names import LACKING, PARTIAL, SUPPORTED, Device
from pytest_opverify.report.coverage import measure
from pytest_opverify.report.ids import spellings
from pytest_opverify.report.record import (
    ELSEWHERE,
    FAILING,
    PASSING,
    UNCOLLECTED,
    WRONG,
    Report,
    Result,
    Run,
    worst,
)
from pytest_opverify.report.terminal import Line, describe_devices, grouped
from pytest_opverify.report.verdict import missing_shards

Kind = Literal[
    "broke",
    "no longer implemented",
    "no longer verified",
    "new and failing",
    "less accurate",
    "fixed",
    "changed",
    "new",
    "gone",
]
KINDS: tuple[Kind, ...] = get_args(Kind)
REGRESSIONS = ("broke", "no longer implemented", "no longer verified")
_FATAL_KINDS = (*REGRESSIONS, "new and failing")

_COLOURS = {**dict.fromkeys(_FATAL_KINDS, "red"), "fixed": "green"}
# What got worse is always listed in full.
_MOST_OTHERS_LISTED = 20
# Another seed, or another order of a sum, moves the largest error by less than this factor.
_CLEARLY = 4

Key = tuple[str, ...]


@dataclass(frozen=True)
class Change:
    kind: Kind
    before: Result | None
    after: Result | None

    @property
    def case(self) -> Result:
        found = self.after or self.before
        assert found is not None
        return found

    @property
    def model(self) -> str:
        return self.case.model or (self.before.model if self.before else "")

    @property
    def states(self) -> tuple[str, str]:
        """Before and now, in words."""
        return _state(self.before, self.kind), _state(self.after, self.kind)


@dataclass(frozen=True)
class Comparison:
    earlier: Sequence[Run]
    changes: Sequence[Change]
    """The worst first."""
    circumstances: Sequence[str]
    """The differences that may explain those of the cases."""
    gaps: Sequence[str]
    """Why the new report cannot show that nothing broke."""

    @property
    def is_worse(self) -> bool:
        return bool(self.gaps) or any(change.kind in _FATAL_KINDS for change in self.changes)

    @property
    def title(self) -> str:
        first, *others = self.earlier
        return first.title + (f" and {counted(len(others), 'other')}" if others else "")

    @property
    def summary(self) -> str:
        kinds = grouped(self.changes, lambda change: KINDS.index(change.kind))
        counts = (f"{len(own)} {KINDS[rank]} ({_models(own)})" for rank, own in kinds)
        text = ", ".join(count.removesuffix(" ()") for count in counts) or "no case changed"
        return f"Since {self.title}: {text}."


def _models(changes: Sequence[Change]) -> str:
    return ", ".join(sorted({printable(change.model) for change in changes} - {""}))


def compare(old: Report, new: Report) -> Comparison:
    after = _by_key(new)
    before = _renamed(_by_key(old), after)
    changes = []
    for key in sorted({*before, *after}):
        sides = before.get(key, {}), after.get(key, {})
        # A case that had no device, as where that was absent, stands for each of the other side's.
        for model in sorted({*sides[0], *sides[1]} - {""}) or [""]:
            was, now = (side.get(model) or side.get("") for side in sides)
            if was and now and _is_less_accurate(was, now, old, new):
                changes.append(Change("less accurate", was, now))
            elif kind := _kind(was, now):
                changes.append(Change(kind, was, now))
    changes.sort(
        key=lambda c: (KINDS.index(c.kind), not c.before or c.before.outcome != "verified")
    )
    return Comparison(old.runs, changes, [*_circumstances(old, new)], [*gaps_of(old, new)])


def _by_key(report: Report) -> dict[Key, dict[str, Result]]:
    """And then by model."""
    found: dict[Key, dict[str, Result]] = defaultdict(dict)
    for (key, model), results in grouped(report.results, lambda r: (r.key, r.model)):
        found[key][model] = worst(results)
    return found


def _renamed(
    before: dict[Key, dict[str, Result]], after: dict[Key, dict[str, Result]]
) -> dict[Key, dict[str, Result]]:
    """A case that is gone is the one new case whose id only has more or fewer leading folders."""
    twins: dict[Key, list[Key]] = defaultdict(list)
    gone, new = before.keys() - after.keys(), after.keys() - before.keys()
    for keys, others in ((gone, new), (new, gone)):
        for key in keys:
            for other in ((test, *key[1:]) for test in spellings(key[0])):
                if other in others:
                    twins[key].append(other)
                    twins[other].append(key)
    pairs = {key: own[0] for key, own in twins.items() if not own[1:] and not twins[own[0]][1:]}
    return {pairs.get(key, key): results for key, results in before.items()}


def gaps_of(old: Report, new: Report) -> Iterator[str]:
    present = {result.model for result in new.results}
    for model in sorted({result.model for result in old.results if result.ran} - {"", *present}):
        yield f"there are no results from {printable(model)}, which the earlier report has."
    yield from missing_shards(new)
    known = {error for run in old.runs for error in run.errors}
    for run in new.runs:
        if run.state != "finished":
            yield f"{run.title} is not complete."
        elif any(error.endswith(UNCOLLECTED) or error not in known for error in run.errors):
            yield f"{run.title} had an error outside its cases."


def _is_less_accurate(before: Result, after: Result, old: Report, new: Report) -> bool:
    def grew(was: float | None, now: float | None) -> bool:
        return was is not None and now is not None and now >= _CLEARLY * max(was, 1)

    if not before.outcome == after.outcome == "verified":
        return False
    # Where values cancel, the error in steps of each is a matter of chance.
    is_steady = old.runs[before.run].seed == new.runs[after.run].seed and not (
        before.tries
        or after.tries
        or (before.scaled_ulp is not None and (before.ulp or 0) > _CLEARLY)
    )
    return grew(before.scaled_ulp, after.scaled_ulp) or (is_steady and grew(before.ulp, after.ulp))


def _kind(before: Result | None, after: Result | None) -> Kind | None:
    was, now = (result.outcome if result else "" for result in (before, after))
    if before and after and was == now:
        is_narrower = after.is_gradient_only and not before.is_gradient_only
        lost = [
            a
            for a, standing in before.aspects
            if standing == SUPPORTED and (a, PARTIAL) in after.aspects
        ]
        if is_narrower or (lost and now == "verified"):
            return "no longer verified"
        return "changed" if _families(before) != _families(after) else None
    if {was, now} <= {"", *ELSEWHERE}:
        return None
    if now in FAILING and was not in FAILING:
        return "new and failing" if was in ("", "empty", *ELSEWHERE) else "broke"
    if now == LACKING and was in ("verified", "unchecked", *WRONG):
        return "no longer implemented"
    if after and after.is_known_flaky and {was, now} <= {"xfailed", *PASSING}:
        return "changed"
    if was == "verified":
        return "no longer verified"
    if now == "verified" and was in WRONG:
        return "fixed"
    return "changed" if was and now else "new" if now else "gone"


def _families(result: Result) -> str:
    if result.is_gradient_only:
        return " (gradient only)"
    partial = [aspect for aspect, standing in result.aspects if standing == PARTIAL]
    if partial and result.outcome == "verified":
        return f" ({', '.join(partial)} in part)"
    return f" ({', '.join(result.failed_families)})" if result.failed_families else ""


def _state(result: Result | None, kind: Kind) -> str:
    if result is None:
        return "none"
    if kind == "less accurate":
        is_apart = result.scaled_ulp is not None and (result.ulp or 0) > 2 * result.scaled_ulp + 1
        return f"{result.ulp or 0:g} ulp" + f" ({result.scaled_ulp or 0:g} scaled)" * is_apart
    return result.outcome + _families(result) + (result.tally and f" (failed {result.tally})")


def render(comparison: Comparison, in_full: bool) -> Iterator[Line]:
    yield from (Line(printable(text)) for text in comparison.circumstances)
    for rank, own in grouped(comparison.changes, lambda change: KINDS.index(change.kind)):
        kind = KINDS[rank]
        shown = own if in_full or rank < KINDS.index("fixed") else own[:_MOST_OTHERS_LISTED]
        yield Line(f"{kind}: {counted(len(own), 'case')}", _COLOURS.get(kind, "yellow"))
        yield from (Line(f"  {describe(change)}") for change in shown)
        if len(shown) < len(own):
            yield Line(f"  and {len(own) - len(shown)} more, which -v lists")
    if not comparison.changes:
        yield Line("no case changed", "green")


def describe(change: Change) -> str:
    case = change.case
    # The id of an OpTest does not tell.
    where = "" if f"[{case.backend}" in case.id else f" ({case.operator} {case.place} {case.dtype})"
    device = f" on {change.model}" if change.model else ""
    return printable(f"{case.id}{where}: {' -> '.join(change.states)}{device}")


def _circumstances(old: Report, new: Report) -> Iterator[str]:
    def facts(report: Report) -> dict[str, str]:
        found: dict[str, set[str]] = defaultdict(set)
        for run in report.runs:
            for name, value in {"seed": str(run.seed), **run.versions}.items():
                found[name].add(value)
        return {name: ", ".join(sorted(values)) for name, values in found.items()}

    were, are = facts(old), facts(new)
    yield from (f"{k}: {were[k]} -> {are[k]}" for k in are if were.get(k, are[k]) != are[k])
    before, after = ({Device(*r.device) for r in side.results if r.device} for side in (old, new))
    yield from (f"before: {line}" for line in describe_devices(before - after))
    yield from (f"now: {line}" for line in describe_devices(after - before))
    earlier = {coverage.site: coverage.count() for coverage in measure(old)}
    for coverage in measure(new):
        was, now = earlier.get(coverage.site), coverage.count()
        if was not in (None, now):
            yield f"kernel coverage of {coverage.title}: {was} -> {now}"
