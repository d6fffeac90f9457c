"""Turns what an old test has checked into its outcome, and into results for the summary."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify.legacy.inspection import relies_on_harness
from pytest_opverify.legacy.suite import BACKEND, AbsentPlace, Suite
from pytest_opverify.plugin.collection import KNOWN_SKIP, case_of
from pytest_opverify.plugin.results import (
    add_rerun_command,
    explained,
    result_of,
    skip_reason,
    went_wrong,
    with_evidence,
    worth_of_pass,
)
from pytest_opverify.plugin.runner import has_ended
from pytest_opverify.plugin.weakness import name_weaknesses
from pytest_opverify.report.record import Outcome, Result, attach

if TYPE_CHECKING:
    from pytest_opverify.legacy.ledger import Entry, Ledger

__tracebackhide__ = True

_IDLE = "nothing was compared: the test made no check"


class Verdicts:
    def __init__(self, suite: Suite) -> None:
        self._suite = suite

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        from pytest_opverify.legacy.ledger import Ledger

        case = case_of(item)
        declared = case if case and case.backend == BACKEND else None
        self._suite.ledger = Ledger(self._suite, item, declared)
        try:
            return (yield)
        finally:
            self._suite.ledger = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: Any) -> Generator[None, None, None]:
        result = yield
        ledger = self._suite.ledger
        if ledger is None or has_ended(item):
            return result
        entries = ledger.entries.values()
        found = ((e.case.title, text) for e in entries for text in (*e.overlooked, *e.weaknesses))
        name_weaknesses(item, [f"{title}: {text}" for title, text in found])
        reason = ledger.skip_reason
        if not (reason or entries):
            if not ledger.idle and _is_op_test(item) and relies_on_harness(item.obj, item.cls):
                ledger.idle = _IDLE
            reason = ledger.idle
        if reason:
            raise pytest.skip.Exception(reason, _use_item_location=True)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        ledger = self._suite.ledger
        if ledger is None or (report.when != "call" and report.passed):
            return report
        if results := [*self._results(item, call, ledger, report)]:
            attach(report, results)
        failed = [entry for entry in ledger.entries.values() if entry.has_failed]
        if report.failed and failed and case_of(item) is None:
            add_rerun_command(report, item, failed[0].case)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(report.longrepr, tuple):
            # Here pytest puts the exception's class before the reason.
            reason = skip_reason(report).removeprefix(f"{AbsentPlace.__module__}.AbsentPlace: ")
            if results := self._obstructed(reason):
                report.longrepr = (str(collector.path), 1, f"Skipped: {reason}")
                attach(report, results)
        return report

    def _obstructed(self, reason: str) -> list[Result]:
        case = self._suite.obstructed.get(reason)
        if case is None or case.obstacle is None:
            return []
        return [result_of(case, case.obstacle.kind, case.obstacle.reason)]

    def _results(
        self, item: Any, call: pytest.CallInfo[None], ledger: Ledger, report: pytest.TestReport
    ) -> Iterator[Result]:
        entries = list(ledger.entries.values())
        culprits = [entry for entry in entries if entry.has_failed] or entries
        has_device = any(entry.case.place_name != "cpu" for entry in entries)
        for entry in entries:
            # The CPU has only served as the reference for another place.
            is_aid = has_device and entry.case.place_name == "cpu"
            if not is_aid or entry.evidence.comparisons or entry.gap or entry.has_failed:
                result = _result(entry, report, any(entry is culprit for culprit in culprits))
                yield explained(result, item, call, entry.case, entry.evidence)
        for case in ledger.absent:
            yield from self._obstructed(self._suite.note_obstacle(case))
        reason = skip_reason(report) if report.skipped else ""
        if not ledger.absent and (found := self._obstructed(reason)) and not _is_own(item, reason):
            yield from found
        elif not (entries or ledger.absent or ledger.left_out):
            yield from self._without_a_check(item, call, ledger, report)

    def _without_a_check(
        self, item: Any, call: pytest.CallInfo[None], ledger: Ledger, report: pytest.TestReport
    ) -> list[Result]:
        if report.skipped and ledger.idle:
            case = ledger.declared or item.cls._case_so_far(item.instance)
            is_selected = ledger.declared or ledger.is_selected(case)
            return [result_of(case, "uncompared", ledger.idle)] if is_selected else []
        if not _is_op_test(item) or ledger.declared is not None:
            return []
        if skip_reason(report).startswith(KNOWN_SKIP):
            return [result_of(item.cls._case_before_run(), "skipped", skip_reason(report))]
        if not went_wrong(report):
            return []
        case = item.cls._case_so_far(item.instance)
        reason = getattr(report, "wasxfail", "")
        result = result_of(case, "failed" if report.failed else "xfailed", reason)
        return [explained(result, item, call, case, None)]


def _is_own(item: pytest.Item, reason: str) -> bool:
    case = case_of(item)
    return case is not None and case.obstacle is not None and case.skip_reason == reason


def _is_op_test(item: Any) -> bool:
    return hasattr(getattr(item, "cls", None), "_case_so_far")


def _result(entry: Entry, report: pytest.TestReport, is_culprit: bool) -> Result:
    outcome, reason = _outcome(entry, report, is_culprit)
    ran = outcome not in ("skipped", "uncompared", "no kernel")
    result = result_of(entry.case, outcome, reason, ran)
    return dataclasses.replace(
        with_evidence(result, entry.evidence, () if report.failed else entry.weaknesses),
        # The summary groups them, so it gets the kind of each and not its figures.
        overlooked=() if report.failed else tuple(t.partition("\n")[0] for t in entry.overlooked),
    )


def _outcome(entry: Entry, report: pytest.TestReport, is_culprit: bool) -> tuple[Outcome, str]:
    evidence = entry.evidence
    if report.failed and is_culprit:
        return "failed", ""
    if report.skipped and hasattr(report, "wasxfail") and is_culprit:
        return "xfailed", str(report.wasxfail)
    if entry.gap:
        return entry.gap
    is_verified = evidence.comparisons > 0 and not (entry.has_failed or evidence.doubts)
    outcome, reason = worth_of_pass(entry.case, evidence, is_verified)
    if outcome != "unchecked":
        return outcome, reason
    if report.skipped:
        return "skipped", skip_reason(report)
    return outcome, reason or "the test itself judges the result"
