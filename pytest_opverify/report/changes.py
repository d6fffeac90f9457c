"""Several runs: merging their reports, and what differs between two.

Each model of device keeps its own result in a merge, and is compared with itself.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from pytest_opverify.core.errors import counted, printable
from pytest_opverify.core.names import Device
from pytest_opverify.report.coverage import measure
from pytest_opverify.report.record import (
    FAILING,
    NOT_RUN,
    UNCOLLECTED,
    WORST_FIRST,
    WRONG,
    Report,
    Result,
    Run,
)
from pytest_opverify.report.terminal import Line, describe_devices, grouped

_ELSEWHERE = ("absent", "not installed")
_CUT_SHORT = ("unfinished", "not run", "broken")


def merge(reports: Sequence[Report]) -> Report:
    """Joins the reports of several machines or shards."""
    if len(reports) == 1:
        return reports[0]
    runs: list[Run] = []
    by_key: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    registries: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(dict)
    for report in reports:
        for run in report.runs:
            if run not in runs:  # The same file may be named twice, or be part of another.
                runs.append(run)
        numbers = [runs.index(run) for run in report.runs]
        for result in report.results:
            by_key[result.key].append(dataclasses.replace(result, run=numbers[result.run]))
        for where, registry in report.registries.items():
            known = registries[where]
            known.update(
                (name, sorted({*known.get(name, ()), *registry[name]})) for name in registry
            )
    results = [result for key in sorted(by_key) for result in _telling(by_key[key])]
    # Where a place is absent, the CPU's dtypes stand in for its own.
    present = {_without_dtype(r) for r in results if r.outcome not in _ELSEWHERE and not r.redirect}
    results = [
        r for r in results if r.outcome not in _ELSEWHERE or _without_dtype(r) not in present
    ]
    return Report(runs, results, dict(registries))


def worst(results: Iterable[Result]) -> Result:
    return min(results, key=lambda r: (WORST_FIRST.index(r.outcome), -(r.share or 0), r.message))


def _telling(results: list[Result]) -> Iterator[Result]:
    """Of one case, the worst on each device. A skip or an absence takes nothing away from that."""
    tried = [r for r in results if r.outcome not in (*NOT_RUN, "unfinished", "skipped")]
    # A run that ended early on one card is not made good by another card.
    models = {result.model for result in tried}
    tried += [r for r in results if r.outcome in _CUT_SHORT and r.model and r.model not in models]
    if not tried:
        yield worst(results)
    for device in sorted({result.device for result in tried}):
        yield worst(result for result in tried if result.device == device)


def _without_dtype(result: Result) -> tuple[str, ...]:
    start = f"[{result.backend}-{result.place}"
    return (result.id.replace(f"{start}-{result.dtype}", start, 1), result.backend, result.place)


Kind = Literal["broke", "no longer verified", "fixed", "changed", "new", "gone"]
KINDS: tuple[Kind, ...] = get_args(Kind)
REGRESSIONS = ("broke", "no longer verified")

_COLOURS = {"broke": "red", "no longer verified": "red", "fixed": "green"}
# What got worse is always listed in full.
_MOST_OTHERS_LISTED = 20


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


def find_changes(old: Report, new: Report) -> list[Change]:
    before, after = _by_key(old), _by_key(new)
    pairs = []
    for key in sorted({*before, *after}):
        sides = before.get(key, {}), after.get(key, {})
        # A case that had no device, as where that was absent, stands for each of the other side's.
        for model in sorted({*sides[0], *sides[1]} - {""}) or [""]:
            pairs.append([side.get(model) or side.get("") for side in sides])
    return [Change(kind, *pair) for pair in pairs if (kind := _kind(*pair))]


def _by_key(report: Report) -> dict[tuple[str, ...], dict[str, Result]]:
    """And then by model."""
    found: dict[tuple[str, ...], dict[str, Result]] = defaultdict(dict)
    for (key, model), results in grouped(report.results, lambda r: (r.key, r.model)):
        found[key][model] = worst(results)
    return found


def find_gaps(old: Report, new: Report) -> Iterator[str]:
    """Why the new report cannot show that nothing broke."""
    present = {result.model for result in new.results}
    for model in sorted({result.model for result in old.results if result.ran} - {"", *present}):
        yield f"there are no results from {printable(model)}, which the earlier report has."
    known = {error for run in old.runs for error in run.errors}
    for run in new.runs:
        if run.state != "finished":
            yield f"{run.title} is not complete."
        elif any(error.endswith(UNCOLLECTED) or error not in known for error in run.errors):
            yield f"{run.title} had an error outside its cases."


def _kind(before: Result | None, after: Result | None) -> Kind | None:
    was, now = (result.outcome if result else "" for result in (before, after))
    if before and after and was == now:
        if after.is_gradient_only and not before.is_gradient_only:
            return "no longer verified"
        return "changed" if _families(before) != _families(after) else None
    if now in FAILING and was not in FAILING:
        return "broke"
    if was == "verified":
        return "no longer verified"
    if now == "verified" and was in WRONG:
        return "fixed"
    return "changed" if was and now else "new" if now else "gone"


def _families(result: Result) -> str:
    if result.is_gradient_only:
        return " (gradient only)"
    return f" ({', '.join(result.failed_families)})" if result.failed_families else ""


def render(old: Report, new: Report, changes: Sequence[Change], in_full: bool) -> Iterator[Line]:
    yield from (Line(printable(text)) for text in _circumstances(old, new))
    for kind in KINDS:
        own = [change for change in changes if change.kind == kind]
        if not own:
            continue
        shown = own if in_full or kind in REGRESSIONS else own[:_MOST_OTHERS_LISTED]
        yield Line(f"{kind}: {counted(len(own), 'case')}", _COLOURS.get(kind, "yellow"))
        yield from (Line(f"  {_describe(change)}") for change in shown)
        if len(shown) < len(own):
            yield Line(f"  and {len(own) - len(shown)} more, which -v lists")
    if not changes:
        yield Line("no case changed", "green")


def _describe(change: Change) -> str:
    case = change.case
    was, now = (r.outcome + _families(r) if r else "none" for r in (change.before, change.after))
    # The id of an OpTest does not tell.
    where = "" if f"[{case.backend}" in case.id else f" ({case.operator} {case.place} {case.dtype})"
    device = f" on {change.model}" if change.model else ""
    return printable(f"{case.id}{where}: {was} -> {now}{device}")


def _circumstances(old: Report, new: Report) -> Iterator[str]:
    """The differences that may explain those of the cases."""
    seeds = [", ".join(sorted({str(run.seed) for run in side.runs})) for side in (old, new)]
    if seeds[0] != seeds[1]:
        yield f"seed: {seeds[0]} -> {seeds[1]}"
    before, after = ({Device(*r.device) for r in side.results if r.device} for side in (old, new))
    yield from (f"before: {line}" for line in describe_devices(before - after))
    yield from (f"now: {line}" for line in describe_devices(after - before))
    earlier = {(c.backend, c.place): c.count() for c in measure(old)}
    for coverage in measure(new):
        was, now = earlier.get((coverage.backend, coverage.place)), coverage.count()
        if was not in (None, now):
            yield f"kernel coverage of {coverage.backend} {coverage.place}: {was} -> {now}"
