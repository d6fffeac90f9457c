"""Ends the run: settles its exit status, has its files written, and prints the summary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify.plugin.faults import plugin_faults
from pytest_opverify.plugin.gathering import Gathering
from pytest_opverify.plugin.options import SELECTION
from pytest_opverify.plugin.relay import Relay
from pytest_opverify.plugin.run_options import RUN_OPTIONS
from pytest_opverify.plugin.shortfalls import find_shortfalls, unmatched
from pytest_opverify.report import terminal
from pytest_opverify.report.model import Progress, Report
from pytest_opverify.report.record import Result
from pytest_opverify.report.terminal import Line

if TYPE_CHECKING:
    from pytest_opverify.plugin.reporting import Reporting
    from pytest_opverify.plugin.upkeep import Upkeep


class Summary:
    def __init__(self, config: pytest.Config, gathering: Gathering, relay: Relay) -> None:
        self._gathering, self._relay = gathering, relay
        self._selection, self._options = config.stash[SELECTION], config.stash[RUN_OPTIONS]
        self._results: Sequence[Result] | None = None
        self._faults: list[str] = []
        self._shortfalls: list[str] = []
        self._unmatched: list[str] = []
        self._errors: list[str] = []
        self._coverage: list[Line] = []
        self._upkeep: Upkeep | None = None
        self._reporting: Reporting | None = None
        # Imported only where a flag asks for them.
        if self._options.expect:
            from pytest_opverify.plugin.upkeep import Upkeep

            self._upkeep = Upkeep(config)
        if self._options.wants_details or self._options.failures:
            from pytest_opverify.plugin.reporting import Reporting

            self._reporting = Reporting(config, gathering, relay)

    # First, since xdist may wait a while for a worker that hangs.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        code = pytest.ExitCode
        if exitstatus == code.USAGE_ERROR:
            return
        self._relay.catch_up()
        results = self._results = self._gathering.progress.results
        self._faults = plugin_faults(session.config)
        ended = exitstatus in (code.OK, code.TESTS_FAILED, code.NO_TESTS_COLLECTED)
        ended = ended and not session.shouldfail
        finished = ended and not any(r.outcome in ("not run", "unfinished") for r in results)
        selection, met = self._selection, self._gathering.met
        if ended and not selection.allow_missing:
            self._shortfalls = list(find_shortfalls(selection, results, met, self._faults))
        if ended and results:
            keys = (chosen for chosen in selection.filters if not chosen.from_flag)
            self._unmatched = [v for key in keys for v in unmatched(selection, key, results, met)]
        self._measure_coverage(results)
        if self._upkeep is not None:
            gaps = [*self._faults, *["the run ended early"] * (not finished), *self._gathering.gaps]
            self._errors += self._upkeep.conclude(results, gaps, self._gathering.collected)
        self._fail_for_errors(session)
        if self._reporting is not None:
            self._gathering.note(Progress(errors={*self._faults, *self._shortfalls, *self._errors}))
            stale = list(map(str, self._upkeep.stale if self._upkeep else ()))
            self._errors += self._reporting.conclude(finished, int(session.exitstatus), stale)
            self._fail_for_errors(session)

    def _fail_for_errors(self, session: pytest.Session) -> None:
        if (self._shortfalls or self._errors) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _measure_coverage(self, results: Sequence[Result]) -> None:
        least, in_full = self._options.least_coverage, self._options.lists_coverage
        if in_full or least is not None:
            from pytest_opverify.report import coverage

            found = coverage.measure(Report([], results, self._gathering.progress.registries))
            self._coverage = list(coverage.render(found, in_full))
            self._errors += coverage.shortfalls(found, least) if least is not None else ()

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._results is None:
            return

        def show(title: str, lines: Sequence[Line]) -> None:
            terminalreporter.section(title)
            for line in lines:
                terminalreporter.line(line.text, **{line.colour: True} if line.colour else {})

        if self._coverage:
            show("kernel coverage", self._coverage)
        flags = " ".join(str(chosen) for chosen in self._selection.filters if chosen.from_flag)
        notes = [Line(fault, "red") for fault in self._faults]
        notes += [Line(f"{choice} matches no case", "yellow") for choice in self._unmatched]
        notes += [line for part in (self._upkeep, self._reporting) if part for line in part.lines()]
        notes += [Line(f"ERROR: {error}", "red") for error in (*self._errors, *self._shortfalls)]
        if self._shortfalls:
            notes.append(Line("Pass --op-allow-missing to accept that.", "red"))
        if self._results or notes or flags:
            nothing = Line(f"no case ran for {flags}" if flags else "no case ran", "yellow")
            lines = terminal.render(self._results) or [nothing]
            show(f"operator verification (seed {self._selection.seed})", [*lines, *notes])
