"""The run as a whole: its header, its progress and results, the summary and the exit status."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import threading
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pytest

from pytest_opverify.core.names import Device
from pytest_opverify.core.progress import slower_than
from pytest_opverify.plugin.collection import case_of
from pytest_opverify.plugin.options import RUN_OPTIONS, SELECTION, has_harness, shard_of
from pytest_opverify.plugin.selection import find_shortfalls, unmatched
from pytest_opverify.plugin.workers.channel import Relay, Worker, brief, plugin_faults, post
from pytest_opverify.plugin.workers.xdist import has_ended_in_order
from pytest_opverify.report import terminal
from pytest_opverify.report.ids import without_group
from pytest_opverify.report.record import (
    FAILING,
    FATAL,
    RETRIED,
    UNCOLLECTED,
    Progress,
    Report,
    Result,
    results_on,
)
from pytest_opverify.report.terminal import Line, describe_devices


class Gathering:
    """Keeps the current result of every case. It hears the same with and without xdist."""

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
        self.note(Progress({(test, lane): _named(test, [planned[i]]) for test, i in tests}))

    def _take_met(self, worker: Worker, met: list[str]) -> None:
        self.met = {*(self.met or ()), *met}

    def _take_registry(self, worker: Worker, message: Any) -> None:
        site, registry, fault = message
        self.note(Progress(registries={site: registry}, errors={fault} - {""}))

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
            from pytest_opverify.report.junit import properties_of

            found = list(map(properties_of, after))
            for name in dict.fromkeys(name for own in found for name in own):
                values = dict.fromkeys(own[name] for own in found if name in own)
                report.user_properties.append((name, ",".join(values)))

    def _put(self, key: Hashable, test: str, results: Sequence[Result]) -> Sequence[Result]:
        results = _named(test, results)
        self.note(Progress({key: results}))
        return results


def _named(test: str, results: Sequence[Result]) -> list[Result]:
    test = without_group(test)
    return [r if r.id == test else dataclasses.replace(r, id=test) for r in results]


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


@dataclass
class Ending:
    """How the run has ended. Each `Closer` reads it, and adds what it finds."""

    status: int
    is_finished: bool
    gaps: list[str]
    """Why tests may be missing from the run."""
    errors: list[str] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    """The known failures that are out of date."""


class Closer(Protocol):
    """A feature that has work to do after the last case, such as writing a file."""

    def close(self, ending: Ending) -> list[str]:
        """What went wrong."""

    def lines(self) -> list[Line]:
        """For the summary."""


class Summary:
    """Ends the run: settles its exit status, has its files written, and prints the summary."""

    def __init__(
        self, config: pytest.Config, gathering: Gathering, relay: Relay, closers: Sequence[Closer]
    ) -> None:
        self._gathering, self._relay, self._closers = gathering, relay, closers
        self._selection, self._options = config.stash[SELECTION], config.stash[RUN_OPTIONS]
        self._results: Sequence[Result] | None = None
        self._faults: list[str] = []
        self._shortfalls: list[str] = []
        self._unmatched: list[str] = []
        self._errors: list[str] = []
        self._coverage: list[Line] = []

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
            is_shard = bool(shard_of(session.config.option))
            self._shortfalls = [*find_shortfalls(selection, results, met, self._faults, is_shard)]
        if ended and results:
            keys = (chosen for chosen in selection.filters if not chosen.from_flag)
            self._unmatched = [v for key in keys for v in unmatched(selection, key, results, met)]
        self._measure_coverage(results)
        gaps = [*self._faults, *([] if finished else ["the run ended early"])]
        ending = Ending(exitstatus, finished, [*gaps, *self._gathering.gaps])
        self._fail_for_errors(session)
        for closer in self._closers:
            ending.status = int(session.exitstatus)
            ending.errors = [*self._faults, *self._shortfalls, *self._errors]
            self._errors += closer.close(ending)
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
        notes += [line for closer in self._closers for line in closer.lines()]
        notes += [Line(f"ERROR: {error}", "red") for error in (*self._errors, *self._shortfalls)]
        if self._shortfalls:
            notes.append(Line("Pass --op-allow-missing to accept that.", "red"))
        if self._results or notes or flags:
            nothing = Line(f"no case ran for {flags}" if flags else "no case ran", "yellow")
            lines = terminal.render(self._results) or [nothing]
            show(f"operator verification (seed {self._selection.seed})", [*lines, *notes])


_ATTRIBUTE, _NOTES_ATTRIBUTE = "opverify_devices", "opverify_notes"
NOTES = pytest.StashKey[list[str]]()
"""Further lines for the header, which collection has brought to light."""


class Header:
    """Names the real device behind each place before the first case runs.

    That waits for collection, since only the frameworks that the cases need are imported.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._told: set[Device] = set()
        self._noted: set[str] = set()

    def pytest_report_collectionfinish(self, items: list[pytest.Item]) -> list[str]:
        return self._news(_devices(items), self._config.stash.get(NOTES, []))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, _ATTRIBUTE):
            terminal = self._config.pluginmanager.get_plugin("terminalreporter")
            devices = {Device(*fields) for fields in getattr(report, _ATTRIBUTE)}
            for line in self._news(devices, getattr(report, _NOTES_ATTRIBUTE)):
                if terminal is not None:
                    terminal.write_line(line)

    def _news(self, devices: set[Device], notes: list[str]) -> list[str]:
        option = self._config.getoption
        if option("verbose", 0) < 0 or option("no_header", False):
            return []
        new = devices - self._told
        self._told |= new
        lines = [*(note for note in notes if note not in self._noted), *describe_devices(new)]
        self._noted.update(notes)
        return [f"opverify: {line}" for line in lines]


class FirstReport:
    """The xdist controller collects nothing, so a worker's first report brings its devices."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        item.config.pluginmanager.unregister(self)
        setattr(report, _ATTRIBUTE, [tuple(d) for d in _devices(item.session.items)])
        setattr(report, _NOTES_ATTRIBUTE, item.config.stash.get(NOTES, []))
        return report


def _devices(items: Iterable[pytest.Item]) -> set[Device]:
    cases = filter(None, map(case_of, items))
    return {case.device for case in cases if case.device and not case.obstacle}


_SLOW_SECONDS = 3
_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_BETWEEN_LINES = 10
_MOST_LINES = 8


class StepWatch:
    """In the process that runs the cases: a thread that posts the step of a slow check."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._stop = threading.Event()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if not (has_harness(self._config) or any(map(case_of, session.items))):
            return (yield)
        thread = threading.Thread(target=self._watch, name="opverify-steps", daemon=True)
        thread.start()
        try:
            return (yield)
        finally:
            self._stop.set()
            thread.join(timeout=1)  # It may be stuck on a pipe that nobody reads.

    def pytest_enter_pdb(self) -> None:
        self._stop.set()

    def _watch(self) -> None:
        last = None
        with contextlib.suppress(OSError):  # The controller is gone.
            while not self._stop.wait(_SECONDS_BETWEEN_LOOKS):
                if (step := slower_than(_SLOW_SECONDS)) != last:
                    post(self._config, "step", last := step)


class StepDisplay:
    """Shows each worker's slow check on standard error, so that pytest's report stays as it is.

    On a terminal the steps lie below pytest's cursor, and are wiped before pytest writes again.
    Anywhere else each is a line that stays, so those are few.
    """

    def __init__(self, config: pytest.Config, relay: Relay) -> None:
        self._config, self._relay = config, relay
        self._shown: dict[int, tuple[str, int]] = {}
        """By worker: the step, and the check's age in seconds."""
        self._descriptor: int | None = None
        self._redraws = self._is_mid_line = False
        self._lock = threading.RLock()
        relay.listen("step", self._take, at_once=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        config = self._config
        if config.pluginmanager.has_plugin("terminalreporter"):
            is_terminal = os.name == "posix" and os.isatty(1) and os.isatty(2)
            # What a test prints uncaptured would run into the steps.
            is_captured = config.getoption("capture", "no") in ("fd", "sys")
            self._redraws = is_terminal and is_captured and config.get_terminal_writer().hasmarkup
            if self._redraws or config.getoption("verbose", 0) >= 0:
                self._descriptor = os.dup(2)  # Now, while it is not captured.
        try:
            return (yield)
        finally:
            self._close()

    def pytest_enter_pdb(self) -> None:
        self._close()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logstart(self) -> Generator[None, None, None]:
        return (yield from self._make_way(None))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        worker = self._relay.worker_of(getattr(report, "node", None))
        return (yield from self._make_way(worker.slot))

    # First, since xdist then writes about the worker's end and its successor.
    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_testnodedown(self) -> None:
        with self._lock:
            self._wipe()
            if self._redraws:
                self._shown.clear()  # The other workers post theirs again within a second.

    def _make_way(self, finished: int | None) -> Generator[None, None, None]:
        """Around what pytest writes."""
        with self._lock:
            self._wipe()
            if finished is not None:
                self._shown.pop(finished, None)
            self._is_mid_line = True
            yield
            self._draw()

    def _take(self, worker: Worker, step: tuple[str, int] | None) -> None:
        with self._lock:
            self._wipe()
            last = self._shown.get(worker.slot)
            if step is None:
                self._shown.pop(worker.slot, None)
            elif self._redraws:
                self._shown[worker.slot] = step
            elif last is None or (
                step[0] != last[0] and step[1] >= last[1] + _SECONDS_BETWEEN_LINES
            ):
                self._shown[worker.slot] = step
                self._write(("\n" if self._is_mid_line else "") + f"{_step_line(*step)}\n")
                self._is_mid_line = False
            self._draw()

    def _draw(self) -> None:
        if self._redraws and self._shown:
            steps = [self._shown[slot] for slot in sorted(self._shown)][:_MOST_LINES]
            lines = "".join(f"\r\n{_step_line(*step)}" for step in steps)
            # Down and up first, since scrolling would make the saved position wrong.
            room = "\x1bD" * len(steps) + f"\x1b[{len(steps)}A"
            # Save the cursor, turn wrapping off, write, and undo both.
            self._write(f"{room}\x1b7\x1b[?7l{lines}\x1b[?7h\x1b8")

    def _wipe(self) -> None:
        if self._redraws and self._shown:
            self._write("\x1b[J")

    def _write(self, text: str) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.write(self._descriptor, text.encode(errors="replace"))

    def _close(self) -> None:
        with self._lock:
            self._wipe()
            if self._descriptor is not None:
                os.close(self._descriptor)
            self._descriptor = None


def _step_line(step: str, seconds: int) -> str:
    return f"[{seconds} s] {step}"


class Termination:
    """Lets an xdist run end in order when it is told to terminate, as by a CI job's time limit.

    Not without xdist: no Python handler runs while a kernel hangs, so the run would live on.
    """

    def __init__(self, gathering: Gathering) -> None:
        self._gathering = gathering

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        is_free = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        is_main = threading.current_thread() is threading.main_thread()
        if not (is_free and is_main and session.config.pluginmanager.has_plugin("dsession")):
            return (yield)
        signal.signal(signal.SIGTERM, self._interrupt)
        try:
            return (yield)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _interrupt(self, number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        if not self._gathering.progress.by_test:  # A run without cases is none of our business.
            signal.raise_signal(number)
        raise KeyboardInterrupt("terminated")
