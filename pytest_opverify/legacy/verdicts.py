"""Turns what an old test has checked into its outcome, and into results for the summary."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify.legacy.suite import BACKEND, AbsentPlace, Suite
from pytest_opverify.plugin.collection import KNOWN_SKIP, case_of
from pytest_opverify.plugin.relay import post
from pytest_opverify.plugin.results import (
    add_rerun_command,
    judged,
    result_of,
    skip_reason,
    went_wrong,
)
from pytest_opverify.plugin.runner import has_ended
from pytest_opverify.plugin.verdicts import enforce
from pytest_opverify.report.record import Result, attach

if TYPE_CHECKING:
    from pytest_opverify.legacy.ledger import Ledger

__tracebackhide__ = True

_IDLE = "nothing was compared: the test made no check"


class Verdicts:
    def __init__(self, suite: Suite) -> None:
        self._suite = suite

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self._suite.ledger = None

    # Once for each attempt, since a plugin may run a failed test again.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        from pytest_opverify.legacy.ledger import Ledger

        case = case_of(item)
        declared = case if case and case.backend == BACKEND else None
        self._suite.ledger = Ledger(self._suite, item, declared)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: Any) -> Generator[None, None, None]:
        from pytest_opverify.core.case import Case
        from pytest_opverify.core.current import in_every_thread
        from pytest_opverify.core.run import CaseRun

        # A test without a marker has no case, but may still compare outside of its checks.
        with contextlib.nullcontext() if case_of(item) else in_every_thread(CaseRun(Case(""))):
            result = yield
        ledger = self._suite.ledger
        if ledger is None or has_ended(item):
            return result
        entries, reason = ledger.conclude(), ledger.skip_reason
        if not (reason or entries):
            if not ledger.idle and _is_op_test(item) and item.cls._relies_on_its_checks(item):
                ledger.idle = _IDLE
            reason = ledger.idle
        if ledger.left_out:
            post(item.config, "met", [])
        enforce(item, entries, [reason])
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
        # Also where the test has raised: what its other cases did still counts.
        entries = ledger.conclude()
        culprits = [e for e in entries if e.has_failed] or entries
        has_device = any(entry.case.place_name != "cpu" for entry in entries)
        for entry in entries:
            # The CPU has only served as the reference for another place.
            is_aid = has_device and entry.case.place_name == "cpu"
            if not is_aid or entry.share is not None or entry.gap or entry.has_failed:
                result = judged(item, call, report, entry.case, entry, entry in culprits)
                yield _explained(result, report)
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
        return [judged(item, call, report, case, None)]


def _is_own(item: pytest.Item, reason: str) -> bool:
    case = case_of(item)
    return case is not None and case.obstacle is not None and case.skip_reason == reason


def _is_op_test(item: Any) -> bool:
    return hasattr(getattr(item, "cls", None), "_case_so_far")


def _explained(result: Result, report: pytest.TestReport) -> Result:
    """A case that has compared nothing was either cut short, or is judged by the test itself."""
    if result.outcome != "unchecked" or result.reason:
        return result
    if report.skipped:
        return dataclasses.replace(result, outcome="skipped", reason=skip_reason(report), ran=False)
    return dataclasses.replace(result, reason="the test itself judges the result")
