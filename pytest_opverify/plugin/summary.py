"""Gathers results from the test reports, prints them, and fails a run that verified too little."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_opverify.core.names import parse_place
from pytest_opverify.plugin.faults import plugin_faults
from pytest_opverify.plugin.options import Selection
from pytest_opverify.report import terminal
from pytest_opverify.report.record import REPORT_ATTRIBUTE, Result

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
        self._results: dict[tuple[str, int], Result] = {}
        self._shortfalls: list[str] = []
        self._faults: list[str] = []
        self._reportable = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # With `--dist=each` every worker runs every test.
        key = (report.nodeid, id(getattr(report, "node", None)))
        before = None if report.when == "setup" else self._results.get(key)
        fields = getattr(report, REPORT_ATTRIBUTE, None)
        has_failed = before is not None and before.outcome in ("failed", "bad reference")
        is_whole = report.when == "call" and fields is not None
        if before is not None and (has_failed or (report.failed and not is_whole)):
            # A crashed worker's report carries no result, and a failed subtest is not the last.
            ran = before.ran or report.when != "teardown"
            outcome = before.outcome if has_failed else "failed"
            self._results[key] = dataclasses.replace(before, outcome=outcome, reason="", ran=ran)
        elif fields is not None:
            self._results[key] = Result(**fields)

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
        results = list(self._results.values())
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
        for backend in sorted({r.backend for r in results if r.outcome == "broken"}):
            yield f"{backend} is broken, so cases of it did not run."
        # With a choice of backends, one that the plugin withheld has its own line above.
        if self._faults and not backends:
            yield "a plugin failed, so the cases of its backends did not run."

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        results = list(self._results.values())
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
