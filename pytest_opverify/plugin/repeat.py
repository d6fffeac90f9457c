"""`--op-repeat`: runs each case at several seeds, and reports it once."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pytest

from pytest_opverify import _compat
from pytest_opverify.core.names import LACKING
from pytest_opverify.plugin.collection import case_before_run
from pytest_opverify.plugin.options import RUN_OPTIONS, SELECTION
from pytest_opverify.plugin.results import announce, forget_failures, went_wrong
from pytest_opverify.plugin.workers.health import as_it_stands
from pytest_opverify.report.record import WRONG, Result, attach, results_on, summed_up, tries_of

_SUBTESTS: list[pytest.TestReport] = []
"""Those of the running attempt that went wrong. pytest reports them at once."""


@dataclasses.dataclass(frozen=True)
class Attempt:
    reports: list[pytest.TestReport]
    subtests: list[pytest.TestReport]

    @property
    def judging(self) -> pytest.TestReport:
        """The report that has the case's outcome."""
        return next(filter(went_wrong, self.reports), self.reports[-2])

    @property
    def results(self) -> list[Result]:
        return results_on((self.subtests or [self.judging])[0])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    config, case = item.config, case_before_run(item)
    if case is None or case.obstacle is not None:
        return None
    selection, count = config.stash[SELECTION], config.stash[RUN_OPTIONS].repeats
    # An OpTest is seeded once for each class, and draws other data each time anyway.
    step = not getattr(getattr(item, "cls", None), "_shares_its_data_stream", False)
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    attempts: list[Attempt] = []
    try:
        for number in range(count):
            seed = selection.seed + number * step
            config.stash[SELECTION] = dataclasses.replace(selection, seed=seed)
            forget_failures(item)
            if number:
                _compat.forget_instance(item)
                announce(item, case, is_guess=not step)
            # Until the last time, only the test's own fixtures are torn down.
            following = nextitem if number == count - 1 else item.parent
            _SUBTESTS.clear()
            reports = _compat.run_unreported(item, following)
            attempts.append(Attempt(reports, list(_SUBTESTS)))
            is_lacking = any(r.outcome in (LACKING, "no kernel") for r in attempts[-1].results)
            if reports[0].skipped or is_lacking or as_it_stands(config, case).obstacle:
                _compat.tear_down_until(item, nextitem)
                break
    finally:
        config.stash[SELECTION] = selection
    for report in _telling(attempts, selection.seed if step else None):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if hasattr(report, "context") and went_wrong(report):
        _SUBTESTS.append(report)


def _telling(attempts: Sequence[Attempt], seed: int | None) -> list[pytest.TestReport]:
    """The reports of the first attempt that failed, else of the last, with what all have shown."""
    failed = [own for own in attempts if any(report.failed for report in own.reports)]
    known = [own for own in attempts if any(map(went_wrong, own.reports))]
    skipped = [own for own in attempts if any(report.skipped for report in own.reports)]
    chosen = (failed or known or skipped or attempts[-1:])[0]
    by_case: dict[Any, list[tuple[int, Result]]] = defaultdict(list)
    for number, attempt in enumerate(attempts):
        for result in attempt.results:
            by_case[result.key].append((number, result))
    report = chosen.judging
    results = [_together(own, seed) for own in by_case.values()]
    if results:
        attach(report, results)
    for result in (result for result in results if result.outcome == "flaky"):
        report.sections.append(("flaky", result.reason))
    report.duration = sum(attempt.judging.duration for attempt in attempts)
    last = attempts[-1].reports[-1]
    return [*chosen.reports[:-1], last] if hasattr(last, "opverify_damage") else chosen.reports


def _together(found: Sequence[tuple[int, Result]], seed: int | None) -> Result:
    results = [result for _, result in found]
    tries = [one for result in results for one in tries_of(result)]
    tally = (0, sum(failed for _, failed, _ in tries), len(tries))
    # The first failure speaks for the others, as it does in pytest's report.
    wrong = [result for result in results if result.outcome in WRONG]
    first = [result for result in wrong if result.outcome != "xfailed"][:1] or wrong[:1]
    result = summed_up([*first, *(one for one in results if one.outcome not in WRONG)], [tally])
    faults = {fault for one in wrong for fault in one.faults}
    result = dataclasses.replace(result, faults=tuple(sorted(faults)))
    if result.outcome != "flaky":
        return result
    seeds = [str((seed or 0) + number) for number, one in found if one.outcome in WRONG]
    at = "" if seed is None else f", at the seed{'s' * bool(seeds[1:])} {', '.join(seeds[:20])}"
    reason = f"it failed {result.tally} times{at}{', ...' * bool(at and seeds[20:])}"
    return dataclasses.replace(result, reason=reason)
