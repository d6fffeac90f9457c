"""The hooks behind `--op-legacy` and `pytest_opverify.optest`. Other runs never import them.

They import each old file as its own harness would, and turn what each test has checked into its
outcome and into results for the summary.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify import _compat
from pytest_opverify.core.case import Case
from pytest_opverify.core.current import in_every_thread
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.names import listed
from pytest_opverify.core.run import CaseRun
from pytest_opverify.legacy import collecting, imports, isolation, tree
from pytest_opverify.legacy.imports import Finder
from pytest_opverify.legacy.ledger import LEDGER, Ledger
from pytest_opverify.legacy.suite import SUITES, AbsentPlace, Suite
from pytest_opverify.plugin.collection import case_of
from pytest_opverify.plugin.options import wants_legacy
from pytest_opverify.plugin.results import (
    add_rerun_command,
    judged,
    result_of,
    skip_reason,
    went_wrong,
)
from pytest_opverify.plugin.runtest import enforce
from pytest_opverify.plugin.session import NOTES
from pytest_opverify.plugin.workers.channel import post
from pytest_opverify.report.record import KNOWN_SKIP, Result, attach

if TYPE_CHECKING:
    from pytest_opverify.legacy.settings import Importing, Modes

__tracebackhide__ = True


class Legacy:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._supplies = wants_legacy(config)
        self.suite = Suite(config)
        try:
            kept = imports.kept_modules(listed(config.getini("op_legacy_keep")))
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        self._finder = Finder(
            kept if self._supplies else None, self.suite.require_paddle, self._patch_paddle
        )
        self.suite.replaced = self._finder.replaced
        self._patch = pytest.MonkeyPatch()
        self._modes: Modes | None = None
        """Set once Paddle has been imported, which we leave to the tests."""
        self._file: Path | None = None
        self._importing: Importing | None = None
        self._files = config.stash.setdefault(isolation.FILES, {})

        undo = contextlib.ExitStack()
        config.add_cleanup(undo.close)
        SUITES.append(self.suite)
        undo.callback(SUITES.remove, self.suite)
        undo.callback(self._patch.undo)
        undo.enter_context(self._finder.installed())
        if sys.modules.get("paddle") is not None:
            self._patch_paddle()

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        # Each file had a process of its own, so one that cannot be imported stopped no other.
        config.option.continue_on_collection_errors = True
        # Last, so that its wrappers lie outside those of the cases.
        for part in (Verdicts(self.suite), isolation, collecting):
            config.pluginmanager.register(part)

    def _patch_paddle(self) -> None:
        import paddle

        if self._modes is not None or paddle.__version__.startswith(("1.", "2.")):
            return
        from pytest_opverify.legacy import places, settings

        places.patch_places(self._patch)
        for old, new in imports.MODULES.items() if self._supplies else ():
            self._patch.setitem(vars(paddle), old.removeprefix("paddle."), sys.modules[new])
        self._modes = settings.Modes(self._patch)
        self._watch_settings()

    def begin_file(self, collector: pytest.Module) -> None:
        self._finder.withdraw()
        self._file = self._finder.file = self.suite.file = collector.path
        self.suite.hooks = collector.ihook
        self._watch_settings()

    def _watch_settings(self) -> None:
        if self._modes is not None and self._file is not None:
            from pytest_opverify.legacy import settings

            is_old = self._supplies and imports.OLD_IR.search(self._file.read_bytes())
            mode = settings.STATIC if tree.is_listed_as_static(self._file) else {}
            self._importing = settings.Importing(mode | (settings.OLD_IR if is_old else {}))

    def end_file(self, collector: pytest.Module, report: pytest.CollectReport | None) -> None:
        importing, self._importing, self._file = self._importing, None, None
        if importing is not None and self._modes is not None:
            eager = self._modes.of(collector.obj) if report and report.passed else None
            found = importing.finish(eager, tree.is_static_as_script(collector.path))
            self._files[collector.path] = found
        if report is None:
            return
        if report.passed:
            report.result.sort(key=collecting.unittest_order)
        elif report.failed and self._finder.notes:
            # A name may be missing only because our module has replaced another.
            report.sections.append(("modules of the harness", "\n".join(self._finder.notes)))
        elif report.skipped:
            # Here pytest puts the exception's class before the reason.
            reason = skip_reason(report).removeprefix(f"{AbsentPlace.__module__}.AbsentPlace: ")
            if results := _obstructed(self.suite, reason):
                report.longrepr = (str(collector.path), 1, f"Skipped: {reason}")
                attach(report, results)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        self._config.stash.setdefault(NOTES, []).extend(self._finder.notes)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._finder.file = self.suite.file = item.path


def _obstructed(suite: Suite, reason: str) -> list[Result]:
    case = suite.obstructed.get(reason)
    if case is None or case.obstacle is None:
        return []
    return [result_of(case, case.obstacle.kind, case.obstacle.reason)]


_IDLE = "nothing was compared: the test made no check"


class Verdicts:
    """Turns what an old test has checked into its outcome, and into results for the summary."""

    def __init__(self, suite: Suite) -> None:
        self._suite = suite

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            item.config.stash[LEDGER] = None

    # Once for each attempt, since a plugin may run a failed test again.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        item.config.stash[LEDGER] = Ledger(self._suite, item)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: Any) -> Generator[None, None, None]:
        # A test without a marker has no case, but may still compare outside of its checks.
        with contextlib.nullcontext() if case_of(item) else in_every_thread(CaseRun(Case(""))):
            result = yield
        ledger = item.config.stash.get(LEDGER, None)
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
        ledger = item.config.stash.get(LEDGER, None)
        if ledger is None or (report.when != "call" and report.passed):
            return report
        if results := [*self._results(item, call, ledger, report)]:
            attach(report, results)
        failed = [entry for entry in ledger.entries.values() if entry.has_failed]
        if report.failed and failed and case_of(item) is None:
            add_rerun_command(report, item, failed[0].case)
        return report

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
            yield from _obstructed(self._suite, self._suite.note_obstacle(case))
        reason = skip_reason(report) if report.skipped else ""
        if (
            not ledger.absent
            and (found := _obstructed(self._suite, reason))
            and not _is_own(item, reason)
        ):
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
