"""Joins the reports of several machines or shards."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from pytest_opverify.report.model import Report, Run
from pytest_opverify.report.record import NOT_RUN, WORST_FIRST, Result

_ELSEWHERE = ("absent", "not installed")
_CUT_SHORT = ("unfinished", "not run", "broken")


def merge(reports: Sequence[Report]) -> Report:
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
