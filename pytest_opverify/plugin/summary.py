"""Gathers results from the test reports, prints them, and fails a run that verified too little."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_opverify.core.names import operator_names, parse_place
from pytest_opverify.plugin.faults import plugin_faults
from pytest_opverify.plugin.options import Selection
from pytest_opverify.report import terminal
from pytest_opverify.report.record import Result, results_on

_FAILURES = ("failed", "bad reference")
_NO_RUN_OPTIONS = (
    "collectonly",
    "setuponly",
    "setupplan",
    "showfixtures",
    "show_fixtures_per_test",
)


class Summary:
    """Sees nothing but reports, so it says the same with and without xdist."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._by_test: dict[tuple[str, int], list[Result]] = {}
        self._shortfalls: list[str] = []
        self._faults: list[str] = []
        self._reportable = False

    @property
    def _results(self) -> list[Result]:
        return [result for results in self._by_test.values() for result in results]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if results := results_on(report):
            self._by_test[report.nodeid, 0] = results

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # With `--dist=each` every worker runs every test.
        key = (report.nodeid, id(getattr(report, "node", None)))
        before = [] if report.when == "setup" else self._by_test.get(key, [])
        results = results_on(report)
        has_failed = any(result.outcome in _FAILURES for result in before)
        is_whole = report.when == "call" and bool(results)
        if before and report.failed and not (is_whole or has_failed):
            # A crashed worker's report carries no result.
            self._by_test[key] = [
                dataclasses.replace(
                    r, outcome="failed", reason="", ran=r.ran or report.when != "teardown"
                )
                for r in before
            ]
        elif results and not has_failed:  # A failed subtest is not the last.
            self._by_test[key] = results

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        code = pytest.ExitCode
        if any(session.config.getoption(name, False) for name in _NO_RUN_OPTIONS):
            return
        self._reportable = exitstatus != code.USAGE_ERROR
        finished = exitstatus in (code.OK, code.TESTS_FAILED, code.NO_TESTS_COLLECTED)
        self._faults = plugin_faults(session.config)
        if finished and not (session.shouldfail or self._selection.allow_missing):
            self._shortfalls = list(self._find_shortfalls())
            if self._shortfalls and session.exitstatus == code.OK:
                session.exitstatus = code.TESTS_FAILED

    def _find_shortfalls(self) -> Iterator[str]:
        results = self._results
        places, backends = self._selection.places, self._selection.backends
        asked: list[tuple[Any, object, list[Result]]] = [
            (places, place, [r for r in results if r.place and place.meet(parse_place(r.place))])
            for place in places.values
        ]
        asked += [(backends, b, [r for r in results if r.backend == b]) for b in backends.values]
        for chosen, value, own in asked:
            # An ini key holds for every run, also one of a file that has no case for that place.
            if own and all(result.outcome == "broken" for result in own):
                continue  # Its reason is already in the summary, and its line follows.
            if not any(result.ran for result in own) and (own or chosen.from_flag):
                yield f"{chosen.source}={value}: no case ran there ({terminal.why_none_ran(own)})."
        names = self._selection.names
        if self._selection.legacy and names.from_flag:
            # An OpTest tells its operator only as it runs, so a misspelt name shows only now.
            seen = operator_names(name for r in results for name in (r.operator, *r.aliases))
            for name in (name for name in names.values if name not in seen):
                yield f"--op-name={name}: none of the selected tests has a case for it."
        for backend in sorted({r.backend for r in results if r.outcome == "broken"}):
            yield f"{backend} is broken, so cases of it did not run."
        # With a choice of backends, one that the plugin withheld has its own line above.
        if self._faults and not backends:
            yield "a plugin failed, so the cases of its backends did not run."

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        results = self._results
        flags = " ".join(str(chosen) for chosen in self._selection.filters if chosen.from_flag)
        if not self._reportable or not (results or self._shortfalls or self._faults or flags):
            return
        terminalreporter.section(f"operator verification (seed {self._selection.seed})")
        for line in terminal.render(results) or [
            terminal.Line(f"no case ran for {flags}" if flags else "no case ran", "yellow")
        ]:
            terminalreporter.line(line.text, **{line.colour: True} if line.colour else {})
        for fault in self._faults:
            terminalreporter.line(fault, red=True)
        for shortfall in self._shortfalls:
            terminalreporter.line(f"ERROR: {shortfall}", red=True, bold=True)
        if self._shortfalls:
            terminalreporter.line("Pass --op-allow-missing to accept that.", red=True)
