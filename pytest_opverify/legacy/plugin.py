"""The hooks behind `--op-legacy`. Without the flag, nothing in this package is imported.

They collect the old files as unittest would, and turn what each test has checked into its outcome
and into results for the summary.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import re
import sys
import unittest
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify import _compat
from pytest_opverify.legacy import imports, isolation
from pytest_opverify.legacy.imports import SUPPLIED, Finder
from pytest_opverify.legacy.suite import BACKEND, SUITES, AbsentPlace, Suite
from pytest_opverify.plugin.collection import KNOWN_SKIP, case_of
from pytest_opverify.plugin.results import (
    add_rerun_command,
    judged,
    result_of,
    skip_reason,
    went_wrong,
)
from pytest_opverify.plugin.runtest import enforce, instructions
from pytest_opverify.plugin.session import NOTES
from pytest_opverify.plugin.workers.channel import post
from pytest_opverify.report.record import Result, attach

if TYPE_CHECKING:
    from pytest_opverify.legacy.ledger import Ledger
    from pytest_opverify.legacy.settings import Importing, Modes

__tracebackhide__ = True


class Legacy:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._suite = Suite(config)
        self._finder = Finder(self._suite.require_paddle, self._patch_paddle)
        self._patch = pytest.MonkeyPatch()
        self._modes: Modes | None = None
        """Set once Paddle has been imported, which we leave to the tests."""
        self._file: Path | None = None
        self._importing: Importing | None = None
        self._files = config.stash.setdefault(isolation.FILES, {})

        undo = contextlib.ExitStack()
        config.add_cleanup(undo.close)
        SUITES.append(self._suite)
        undo.callback(SUITES.remove, self._suite)
        undo.callback(self._patch.undo)
        undo.callback(self._finder.remove)
        sys.meta_path.insert(0, self._finder)
        if sys.modules.get("paddle") is not None:
            self._patch_paddle()

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        # Last, so that its wrappers lie outside those of the cases.
        config.pluginmanager.register(Verdicts(self._suite))
        config.pluginmanager.register(isolation)
        config.pluginmanager.register(sys.modules[__name__])  # The hooks for collection.

    def _patch_paddle(self) -> None:
        import paddle

        if self._modes is not None or paddle.__version__.startswith(("1.", "2.")):
            return
        from pytest_opverify.legacy import places, settings

        places.patch_places(self._patch)
        for old, new in imports.MODULES.items():
            self._patch.setitem(vars(paddle), old.removeprefix("paddle."), sys.modules[new])
        self._modes = settings.Modes(self._patch)
        self._begin_file()

    def _begin_file(self) -> None:
        if self._modes is not None and self._file is not None:
            from pytest_opverify.legacy import settings

            is_old = imports.OLD_IR.search(self._file.read_bytes())
            self._importing = settings.Importing(settings.OLD_IR if is_old else {})

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        if not isinstance(collector, pytest.Module):
            return (yield)
        self._finder.withdraw()
        self._file, self._suite.hooks = collector.path, collector.ihook
        self._begin_file()
        module = None
        try:
            report = yield
            module = collector.obj if report.passed else None
            if report.failed and self._finder.notes:
                # A name may be missing only because our module has replaced a broken one.
                report.sections.append(("modules of the harness", "\n".join(self._finder.notes)))
            return report
        finally:
            importing, self._importing, self._file = self._importing, None, None
            if importing is not None and self._modes is not None:
                eager = self._modes.of(module) if module else None
                self._files[collector.path] = importing.finish(eager)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        self._config.stash.setdefault(NOTES, []).extend(self._finder.notes)


_IDLE = "nothing was compared: the test made no check"


class Verdicts:
    """Turns what an old test has checked into its outcome, and into results for the summary."""

    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._ledger: Ledger | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            if self._ledger is not None:
                self._ledger.close()
            self._ledger = None

    # Once for each attempt, since a plugin may run a failed test again.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        from pytest_opverify.legacy.ledger import Ledger

        case = case_of(item)
        declared = case if case and case.backend == BACKEND else None
        self._ledger = Ledger(self._suite, item, declared)
        self._ledger.open()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: Any) -> Generator[None, None, None]:
        from pytest_opverify.core.case import Case
        from pytest_opverify.core.current import in_every_thread
        from pytest_opverify.core.run import CaseRun

        # A test without a marker has no case, but may still compare outside of its checks.
        with contextlib.nullcontext() if case_of(item) else in_every_thread(CaseRun(Case(""))):
            result = yield
        ledger = self._ledger
        if ledger is None or _compat.unittest_has_ended(item):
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
        ledger = self._ledger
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


_HAS_TESTS = re.compile(rb"^(async def test|def test|class Test)", re.MULTILINE)
_OF_A_TEST_CASE = re.compile("assert[A-Z]|check_(output|grad)")


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    # The name of a project's own `op_test.py` makes it look like a test file.
    is_harness = collection_path.suffix == ".py" and collection_path.stem in SUPPLIED
    if is_harness and collection_path.stem.endswith("_test") and collection_path.is_file():
        return None if _HAS_TESTS.search(collection_path.read_bytes()) else True
    return None


# Outermost, since a marked class is expanded over the tests that it has by then.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, obj: Any
) -> Generator[None, Any, Any]:
    # Python 3 ignores this way of naming a metaclass, which would leave the class no test.
    meta: Any = getattr(obj, "__metaclass__", None) if isinstance(obj, type) else None
    if hasattr(meta, "_add_test"):
        meta._add_test(obj)
    found = yield
    if not found or not isinstance(collector, pytest.Module):
        return found
    if isinstance(found, list):
        return [node for node in found if not _is_helper(node)]
    if isinstance(found, pytest.Class) and _needs_a_test_case(obj):
        if any(issubclass(derived, unittest.TestCase) for derived in _derived(obj)):
            return []
        reason = "it derives from no OpTest or TestCase, so its tests have never run"
        found.add_marker(pytest.mark.skip(reason=reason))
    return found


def _is_helper(node: Any) -> bool:
    """A function `test_*` that the file calls by itself, with arguments that are no fixtures."""
    if not isinstance(node, pytest.Function) or hasattr(node, "callspec"):
        return False
    if not _compat.lacks_a_fixture(node):
        return False
    return len(re.findall(rb"\b%b\b" % re.escape(node.name.encode()), node.path.read_bytes())) > 1


def _needs_a_test_case(cls: type) -> bool:
    """A plain class whose tests call methods that only a base class could give them."""
    if issubclass(cls, unittest.TestCase):
        return False
    tests = (f for name, f in inspect.getmembers(cls, inspect.isfunction) if name[:4] == "test")
    steps = (itertools.pairwise(instructions(test.__code__)) for test in tests)
    used = {str(b.argval) for pairs in steps for a, b in pairs if a.argval == "self"}
    return any(_OF_A_TEST_CASE.match(name) and not hasattr(cls, name) for name in used)


def _derived(cls: type) -> list[type]:
    direct: list[type] = type.__subclasses__(cls)
    return [found for child in direct for found in (child, *_derived(child))]
