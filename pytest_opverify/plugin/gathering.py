"""Keeps the current result of every case. It hears the same with and without xdist."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import pytest

from pytest_opverify.core.values import replaced
from pytest_opverify.plugin.relay import Relay, Worker, brief
from pytest_opverify.plugin.xdist_repairs import has_ended_in_order
from pytest_opverify.report.model import UNCOLLECTED, Progress
from pytest_opverify.report.record import FAILING, FATAL, RETRIED, Result, results_on

_PROPERTIES = ("operator", "backend", "place", "redirect", "dtype", "mode", "outcome")


class Gathering:
    def __init__(self, config: pytest.Config, relay: Relay) -> None:
        self.progress = Progress()
        self.followers: list[Callable[[Progress], None]] = []
        self.gaps: list[str] = []
        """Why tests may be missing from the run."""
        self.met: set[str] | None = None
        """The values of the selection that a collected case fits. None if it has met no test."""
        self.collected: set[str] = set()
        """With known failures: the ids of the files, and of the tests without parameters."""
        self._relay = relay
        self._has_lanes = config.getoption("dist", "") == "each"
        self._writes_junit = bool(config.getoption("xmlpath", None))
        self._planned: set[int] = set()
        relay.listen("plan", self._take_plan)
        relay.listen("registry", self._take_registry)
        relay.listen("met", self._take_met)
        relay.listen("collected", lambda _, ids: self.collected.update(ids))

    def note(self, news: Progress) -> None:
        self.progress.take_in(news)
        for follower in self.followers:
            follower(news)

    def _lane(self, worker: Worker) -> int:
        """With `--dist=each`, every worker runs every test."""
        return worker.slot if self._has_lanes else 0

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        brief(node, wants_plan=self._lane(self._relay.worker_of(node)) not in self._planned)

    def _take_plan(self, worker: Worker, message: Any) -> None:
        (kinds, tests, deselected), lane = message, self._lane(worker)
        if lane in self._planned:
            return
        self._planned.add(lane)
        if deselected:
            self.gaps.append("some cases were deselected")
        planned = [Result(**fields) for fields in kinds]
        self.note(Progress({(test, lane): [replaced(planned[i], id=test)] for test, i in tests}))

    def _take_met(self, worker: Worker, met: list[str]) -> None:
        self.met = {*(self.met or ()), *met}

    def _take_registry(self, worker: Worker, message: Any) -> None:
        backend, kind, registry, fault = message
        self.note(Progress(registries={(backend, kind): registry}, errors={fault} - {""}))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if results := results_on(report):
            self._put((report.nodeid, None), report.nodeid, results)
        if not report.passed:
            self.gaps.append(f"{report.nodeid} was not collected")
        if report.failed:
            self.note(Progress(errors={f"{report.nodeid or 'the tests'} {UNCOLLECTED}"}))

    # First, so that the JUnit writer finds the properties.
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._relay.catch_up()
        if has_ended_in_order(report):
            return
        test = report.nodeid
        node = getattr(report, "node", None)
        key = (test, self._lane(self._relay.worker_of(node)) if node else 0)
        before = self.progress.by_test.get(key, ())
        after = _updated(before, report)
        if after is not before:
            after = self._put(key, test, after)
        if report.failed and not after:
            self.note(Progress(errors={f"{test} failed, and is no case"}))
        if report.when == "teardown" and self._writes_junit:
            for name in _PROPERTIES:
                if values := dict.fromkeys(filter(None, (getattr(r, name) for r in after))):
                    report.user_properties.append((name, ",".join(values)))

    def _put(self, key: Hashable, test: str, results: Sequence[Result]) -> Sequence[Result]:
        results = [r if r.id == test else replaced(r, id=test) for r in results]
        self.note(Progress({key: results}))
        return results


def _has_failed(report: pytest.TestReport) -> bool:
    return report.failed or str(report.outcome) == "rerun"  # The word of pytest-rerunfailures.


def _updated(before: Sequence[Result], report: pytest.TestReport) -> Sequence[Result]:
    results = results_on(report)
    outcomes = {result.outcome for result in before}
    if outcomes.intersection(FATAL) and report.when == "setup":
        # It is run again by a worker that knows nothing of the crash.
        return [dataclasses.replace(result, reason=RETRIED) for result in before]
    if report.when == "setup" and results:
        return results
    if results:
        new = {result.outcome for result in results}
        # A failed subtest is not the last, and the first failure is the one that tells.
        is_settled = outcomes.intersection(FAILING) or (
            "xfailed" in outcomes and not new.intersection(FAILING)
        )
        return before if is_settled and not new.intersection(FATAL) else results
    if _has_failed(report) and before and not outcomes.intersection(FAILING):
        outcome: Any = "crashed" if report.when not in ("setup", "call", "teardown") else "failed"
        message = report.longreprtext.strip().rpartition("\n")[2]
        return [dataclasses.replace(r, outcome=outcome, reason="", message=message) for r in before]
    if report.when == "teardown":
        if damage := getattr(report, "opverify_damage", ""):
            return [
                dataclasses.replace(r, message=f"{r.message}\n{damage}".strip()) for r in before
            ]
        if outcomes == {"not run"}:
            return []  # An OpTest, whose case was a guess, has made no check.
    return before
