"""Skips the known failures, or expects them."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterable
from typing import Any

import pytest

from pytest_opverify.core.case import Case, KnownFamilies
from pytest_opverify.core.errors import UsageError
from pytest_opverify.plugin.collection import BEGUN, KNOWN_FAMILIES, KNOWN_SKIP, case_of
from pytest_opverify.plugin.relay import brief, briefing, post
from pytest_opverify.plugin.results import result_of
from pytest_opverify.plugin.run_options import RUN_OPTIONS
from pytest_opverify.plugin.runner import running_case
from pytest_opverify.plugin.verdicts import may_be_the_kernels
from pytest_opverify.report.expectations.entries import SKIP, XFAIL, Entry, Expectations
from pytest_opverify.report.expectations.reading import Source, parse, read_source

__tracebackhide__ = True


def read_sources(config: pytest.Config) -> list[Source]:
    options, start = config.stash[RUN_OPTIONS], config.invocation_params.dir
    sources = []
    for path in options.expect:
        name = str(path.relative_to(start) if path.is_relative_to(start) else path)
        is_new = options.writes_entries and path == options.expect[-1] and not path.exists()
        sources.append(Source(name, "") if is_new else read_source(path, name))
    return sources


def expectations_of(sources: Iterable[Source]) -> Expectations:
    return Expectations(entry for source in sources for entry in parse(source))


class Known:
    def __init__(self, config: pytest.Config) -> None:
        # A worker gets the text, since it may lack the file, and that may change during the run.
        texts = briefing(config).get("expect")
        try:
            self._sources = [Source(*text) for text in texts] if texts else read_sources(config)
            self._known = expectations_of(self._sources)
        except UsageError as error:
            raise pytest.UsageError(f"--op-expect: {error}") from None
        self._collected: set[str] = set()
        self._expects_failures = not config.getoption("runxfail", False)

    @property
    def entries(self) -> list[Entry]:
        return self._known.entries

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        brief(node, expect=[(source.name, source.text) for source in self._sources])

    # Innermost, to see also the tests that `--lf` or an id on the command line leaves out.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, Any]:
        report = yield
        tests = [node.nodeid for node in report.result if isinstance(node, pytest.Item)]
        self._known.note_tests(tests)
        self._collected.update(test.partition("[")[0] for test in (report.nodeid, *tests))
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        post(session.config, "collected", sorted(self._collected))

    def _entries(self, item: pytest.Item, case: Case, action: str) -> list[Entry]:
        if action == XFAIL and not self._expects_failures:
            return []
        result = dataclasses.replace(result_of(case, "not run"), id=item.nodeid)
        return [entry for entry in self._known.matching(result) if entry.action == action]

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
            raise pytest.skip.Exception(reason, _use_item_location=True)
        failing, skipped = (
            frozenset().union(*(entry.families for entry in self._entries(item, case, action)))
            for action in (XFAIL, SKIP)
        )
        if failing or skipped:
            item.stash[KNOWN_FAMILIES] = KnownFamilies(failing, skipped)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        case = item.stash.get(BEGUN, None)
        entries = []
        if case is not None and report.failed:
            if call.excinfo and may_be_the_kernels(item, call):
                entries = [e for e in self._entries(item, case, XFAIL) if not e.families]
        elif case is not None and call.when == "call" and KNOWN_FAMILIES in item.stash:
            failed = running_case(item).run.failed_families if case_of(item) else set()
            entries = [e for e in self._entries(item, case, XFAIL) if e.families & failed]
        if entries:
            report.outcome, report.wasxfail = "skipped", _reason("", entries)
        return report


def _reason(start: str, entries: list[Entry]) -> str:
    return start + "; ".join(dict.fromkeys(entry.reason for entry in entries)) if entries else ""
