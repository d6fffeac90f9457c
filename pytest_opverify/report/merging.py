"""Joins the reports of several shards, machines or seeds. Each model of device keeps its own."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator

from pytest_opverify.report.record import (
    ELSEWHERE,
    NOT_RUN,
    Report,
    Result,
    Run,
    Site,
    summed_up,
    tries_of,
    worst,
)
from pytest_opverify.report.terminal import grouped

_NOT_TRIED = (*NOT_RUN, "unfinished", "skipped")


def merge(reports: Iterable[Report]) -> Report:
    """Of the reports that it has read, it keeps the results alone."""
    runs: dict[str, tuple[int, Run]] = {}
    by_key: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    registries: dict[Site, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for report in reports:
        # The same file may be named twice, or be part of another.
        numbers = [runs.setdefault(repr(run), (len(runs), run))[0] for run in report.runs]
        for result in report.results:
            tries = tuple((numbers[run], failed, total) for run, failed, total in result.tries)
            by_key[result.key].append(
                dataclasses.replace(result, run=numbers[result.run], tries=tries)
            )
        for site, registry in report.registries.items():
            known = registries[site]
            for name, dtypes in registry.items():
                known[name].update(dtypes)
    results = [result for key in sorted(by_key) for result in _telling(by_key[key])]
    if len(runs) > 1:
        # Where a place is absent, the CPU's dtypes stand in for its own.
        here = {_without_dtype(r) for r in results if not (r.outcome in ELSEWHERE or r.redirect)}
        results = [r for r in results if not (r.outcome in ELSEWHERE and _without_dtype(r) in here)]
    return Report(
        [run for _, run in runs.values()],
        results,
        {site: {k: sorted(own) for k, own in known.items()} for site, known in registries.items()},
    )


def _telling(results: list[Result]) -> Iterator[Result]:
    """One for each model and version. A skip or an absence takes nothing away from a result."""
    tried = {result.model for result in results if result.outcome not in _NOT_TRIED}
    # A run that ended early on one card is not made good by another card.
    kept = [
        result
        for result in results
        if result.outcome not in _NOT_TRIED or (result.device and result.model not in tried)
    ]
    if not kept:
        yield worst(results)
    for _, own in grouped(kept, lambda result: (result.model, *result.device[3:])):
        yield summed_up(own, {one for result in own for one in tries_of(result)})


def _without_dtype(result: Result) -> tuple[str, ...]:
    start = f"[{result.backend}-{result.place}"
    return (result.id.replace(f"{start}-{result.dtype}", start, 1), result.backend, result.place)
