"""The hooks behind `--op-expect`, `--op-expect-write` and `--op-expect-prune`."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import importlib.util
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_opverify import _compat
from pytest_opverify.core.case import Case, KnownFamilies
from pytest_opverify.core.errors import UsageError, counted
from pytest_opverify.core.files import locked, require_writable
from pytest_opverify.known_failures import upkeep
from pytest_opverify.known_failures.file import KnownFile, parse, read_source
from pytest_opverify.known_failures.matching import SKIP, XFAIL, Entry, Expectations
from pytest_opverify.known_failures.upkeep import Extent, Stale, TestsOnDisk, find_stale
from pytest_opverify.plugin.collection import (
    BEGUN,
    KNOWN_FAMILIES,
    KNOWN_PLUGIN,
    RUNS,
    case_of,
)
from pytest_opverify.plugin.fixtures import running_case
from pytest_opverify.plugin.options import RUN_OPTIONS, SELECTION, Filter, privacy_of
from pytest_opverify.plugin.results import faults_of, message_of, result_of
from pytest_opverify.plugin.runtest import may_be_the_kernels
from pytest_opverify.plugin.session import Ending, Gathering
from pytest_opverify.plugin.workers.channel import brief, briefing, post
from pytest_opverify.report.record import KNOWN_SKIP, Result
from pytest_opverify.report.terminal import Line

__tracebackhide__ = True


def read_sources(config: pytest.Config) -> list[KnownFile]:
    options, start = config.stash[RUN_OPTIONS], config.invocation_params.dir
    sources = []
    for path in options.expect:
        name = str(path.relative_to(start) if path.is_relative_to(start) else path)
        is_new = options.writes_entries and path == options.expect[-1] and not path.exists()
        sources.append(KnownFile(name, "") if is_new else read_source(path, name))
    return sources


def expectations_of(sources: Iterable[KnownFile], config: pytest.Config) -> Expectations:
    return Expectations((entry for source in sources for entry in parse(source)), config.rootpath)


class Known:
    """Skips the known failures, or expects them."""

    def __init__(self, config: pytest.Config) -> None:
        # A worker gets the text, since it may lack the file, and that may change during the run.
        texts = briefing(config).get("expect")
        try:
            self.sources = [KnownFile(*text) for text in texts] if texts else read_sources(config)
            self.known = expectations_of(self.sources, config)
        except UsageError as error:
            raise pytest.UsageError(f"--op-expect: {error}") from None
        self._collected: set[str] = set()
        self._last: tuple[Any, ...] = ()
        """The test and the case that were last asked about, and their entries."""
        self._expects_failures = not config.getoption("runxfail", False)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        brief(node, expect=[(source.name, source.text) for source in self.sources])

    # Innermost, to see also the tests that `--lf` or an id on the command line leaves out.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, Any]:
        report = yield
        tests = [node.nodeid for node in report.result if isinstance(node, pytest.Item)]
        self.known.note_tests(tests)
        self._collected.update(test.partition("[")[0] for test in (report.nodeid, *tests))
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        post(session.config, "collected", sorted(self._collected))

    def _entries(self, item: pytest.Item, case: Case, action: str) -> list[Entry]:
        if action == XFAIL and not self._expects_failures:
            return []
        if self._last[:2] != (item, id(case)):
            found = self.known.matching(result_of(case, "not run", id=item.nodeid))
            self._last = (item, id(case), list(found), case)
        return [entry for entry in self._last[2] if entry.action == action]

    def skip_reason(self, item: pytest.Item, case: Case, by_id: bool = False) -> str:
        entries = [entry for entry in self._entries(item, case, SKIP) if not entry.families]
        return _reason(KNOWN_SKIP, [e for e in entries if "id" in e.values or not by_id])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        case = item.stash.get(BEGUN, None)
        if case is None:
            return
        # So far the case of an OpTest is a guess, and each of its checks asks again.
        if reason := self.skip_reason(item, case, by_id=case_of(item) is None):
            raise _compat.skip_at_test(reason)
        expected = self._entries(item, case, XFAIL)
        failing = [entry for entry in expected if entry.families]
        skipped = frozenset().union(*(entry.families for entry in self._entries(item, case, SKIP)))
        if failing or skipped:
            item.stash[KNOWN_FAMILIES] = KnownFamilies(
                lambda *fault: any(entry.covers(*fault) for entry in failing), skipped
            )

    def is_flaky(self, item: pytest.Item, case: Case) -> bool:
        return any(entry.is_flaky for entry in self._entries(item, case, XFAIL))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        case = item.stash.get(BEGUN, None)
        entries = []
        if case is not None and report.failed:
            if call.excinfo and may_be_the_kernels(item, call):
                entries = self._covering(item, case, call.excinfo.value, report)
        elif case is not None and call.when == "call" and KNOWN_FAMILIES in item.stash:
            failed = running_case(item).run.failed_families if case_of(item) else set()
            entries = [e for e in self._entries(item, case, XFAIL) if e.families & failed]
        if entries:
            report.outcome, report.wasxfail = "skipped", _reason("", entries)
        return report

    def _covering(
        self, item: pytest.Item, case: Case, error: BaseException, report: pytest.TestReport
    ) -> list[Entry]:
        """Each way in which the case has failed must be known."""
        entries, message = self._entries(item, case, XFAIL), message_of(error)
        faults = faults_of(error, item.stash.get(RUNS, [])) if entries else []
        whole = [entry for entry in entries if not entry.families]
        found = [[e for e in whole if e.covers(*fault, message)] for fault in faults]
        if all(found):
            return [entry for entry in whole if any(entry in own for own in found)]
        if others := [entry for entry in entries if "error" in entry.values]:
            kinds = ", ".join(
                sorted({f[1] for f, own in zip(faults, found, strict=True) if not own})
            )
            lines = (f"{e} is for {' or '.join(map(repr, e.written['error']))}" for e in others)
            report.sections.append(
                ("known failures", f"This error is {kinds!r}, and {'; '.join(lines)}.")
            )
        return []


def _reason(start: str, entries: list[Entry]) -> str:
    return start + "; ".join(dict.fromkeys(entry.reason for entry in entries)) if entries else ""


_MOST_LISTED = 20


class Upkeep:
    """After the run: says which entries are out of date, and updates their file on request."""

    def __init__(self, config: pytest.Config, gathering: Gathering) -> None:
        self._gathering = gathering
        self._config, self._options = config, config.stash[RUN_OPTIONS]
        self._edits = self._options.writes_entries or self._options.prunes_entries
        self._stale: list[Stale] = []
        self._pruned: list[Stale] = []
        self._added = 0
        first: Any = config.pluginmanager.get_plugin(KNOWN_PLUGIN)
        self._first: Known = first
        self._at_the_start = set(map(_identity, self._first.known.entries))
        if self._edits:
            if importlib.util.find_spec("tomlkit") is None:
                raise pytest.UsageError(
                    "changing a file of known failures needs tomlkit. Install it with: "
                    'pip install "pytest-opverify[expect]"'
                )
            try:
                require_writable(self._options.expect[-1])
            except UsageError as error:
                raise pytest.UsageError(f"--op-expect: {error}") from None

    def close(self, ending: Ending) -> list[str]:
        path, results = self._options.expect[-1], self._gathering.progress.results
        try:
            # Another run may be at the same file, or have changed it since this one began.
            with locked(path) if self._edits else contextlib.nullcontext():
                sources = read_sources(self._config)
                is_same = sources == self._first.sources
                known = self._first.known if is_same else expectations_of(sources, self._config)
                found = find_stale(known, results, _extent(self._config, ending.gaps))
                on_disk = _sources(self._config, self._gathering.collected)
                self._stale = [self._with_doubt(stale, on_disk) for stale in found]
                ending.stale = list(map(str, self._stale))
                if self._edits:
                    self._edit(sources[-1], known, results)
        except UsageError as error:
            return [f"--op-expect: {error}"]
        except OSError as error:
            return [f"cannot write {self._options.expect[-1]}: {error.strerror}."]
        return []

    def _with_doubt(self, stale: Stale, on_disk: TestsOnDisk) -> Stale:
        """What the run alone cannot tell."""
        if stale.doubt or not self._options.prunes_entries:
            return stale
        ids = stale.entry.written.get("id", ())
        if stale.value and stale.value[0] == "id":
            ids = (ids[stale.value[1]],)
        is_new = _identity(stale.entry) not in self._at_the_start
        doubt = "it was added during the run" if is_new else on_disk.doubt(ids)
        return dataclasses.replace(stale, doubt=doubt)

    def _edit(self, source: KnownFile, known: Expectations, results: Sequence[Result]) -> None:
        options, path = self._options, self._options.expect[-1]
        certain = [s for s in self._stale if s.entry.file == source.name and not s.doubt]
        pruned = certain if options.prunes_entries else []
        added = (
            upkeep.new_entries(known, results, privacy_of(self._config))
            if options.writes_entries
            else []
        )
        if pruned or added:
            upkeep.write(path, upkeep.edited(source, pruned, added))
        self._pruned, self._added = pruned, len(added)

    def lines(self) -> list[Line]:
        lines, pruned = [], set(self._pruned)
        for stale in self._stale:
            kept = (
                f"; kept, as {stale.doubt}" if self._options.prunes_entries and stale.doubt else ""
            )
            fate = "; removed" if stale in pruned else kept
            lines.append(Line(f"known failure {stale}{fate}", "yellow"))
        if len(lines) > _MOST_LISTED and self._config.getoption("verbose", 0) < 1:
            more = f"and {len(lines) - _MOST_LISTED} more stale known failures, which -v lists"
            lines[_MOST_LISTED:] = [Line(more, "yellow")]
        if self._options.writes_entries:
            entries = counted(self._added, "entry", "entries")
            lines.append(Line(f"added {entries} to {self._options.expect[-1]}"))
        return lines


def _identity(entry: Entry) -> tuple[object, ...]:
    return (entry.action, *entry.written.items())


def _sources(config: pytest.Config, collected: Collection[str]) -> TestsOnDisk:
    root, ini = config.rootpath, config.getini
    folders = [
        folder
        for pattern in ini("testpaths")
        for folder in glob.glob(pattern, root_dir=root, recursive=True)
    ]
    return TestsOnDisk(
        root,
        [root / folder for folder in folders] or [root],
        ini("python_files"),
        ini("norecursedirs"),
        collected,
    )


def _extent(config: pytest.Config, gaps: Sequence[str]) -> Extent:
    selection = config.stash[SELECTION]

    def allows_dtype(value: Any) -> bool:
        wanted = selection.dtypes.values
        if isinstance(value, str):
            return any(isinstance(group, str) and group in (value, "all") for group in wanted)
        return selection.allows_dtype(value)

    filters: dict[str, tuple[Filter[Any], Callable[[Any], bool]]] = {
        "backend": (selection.backends, selection.backends.allows),
        "operator": (selection.names, selection.names.allows),
        "place": (selection.places, lambda p: any(map(p.meet, selection.places.values))),
        "dtype": (selection.dtypes, allows_dtype),
        "mode": (selection.modes, selection.allows_mode),
    }
    flags = ("--lf", "--stepwise", "--ignore", "--ignore-glob", "--op-redirect")
    reasons = [*gaps, *(f"the run had {flag}" for flag in flags if config.getoption(flag, None))]
    return Extent(
        next(iter(reasons), ""),
        _roots(config),
        {key: (str(chosen), allows) for key, (chosen, allows) in filters.items() if chosen},
    )


def _roots(config: pytest.Config) -> list[str] | None:
    """None where the run covers the project."""
    if config.args and config.args_source == pytest.Config.ArgsSource.TESTPATHS:
        return None
    root = config.rootpath.resolve()
    given = [Path(config.invocation_params.dir, argument).resolve() for argument in config.args]
    whole = [root / path for path in config.getini("testpaths")] or [root]
    if all(any(map(path.is_relative_to, given)) for path in whole):
        return None
    inside = [path for path in given if path.is_relative_to(root) and path.exists()]
    return [
        path.relative_to(root).as_posix().lower() + ("/" if path.is_dir() else "")
        for path in inside
    ]
