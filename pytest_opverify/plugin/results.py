"""Puts each case's result, and the command that reruns a failure, on its test report."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify.core.errors import ReferenceFault
from pytest_opverify.core.values import replaced
from pytest_opverify.plugin.collection import case_of
from pytest_opverify.plugin.health import as_it_stands
from pytest_opverify.plugin.rerun import rerun_command
from pytest_opverify.plugin.runner import running_case
from pytest_opverify.plugin.verdicts import may_be_the_kernels
from pytest_opverify.report.record import (
    BLANK,
    FAILING,
    NOT_THE_KERNELS,
    RETRIED,
    WRONG,
    Outcome,
    Result,
    attach,
)

if TYPE_CHECKING:
    from pytest_opverify.core.case import Case
    from pytest_opverify.core.run import CaseRun

__tracebackhide__ = True

RERUN_TITLE = "rerun this case"
_FAILED = pytest.StashKey[dict[tuple[str, ...], tuple[Result, Any]]]()


# Outermost, so that the report has already been through pytest's xfail handling.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if (report.when == "teardown" and not went_wrong(report)) or (case := case_of(item)) is None:
        return report
    if report.when == "setup":
        case = as_it_stands(item.config, case)
    run = running_case(item).run if report.when == "call" else None
    if run is not None and run.verdict is None and report.passed:
        return report  # That of a subtest. The case goes on.
    attach(report, [judged(item, call, report, case, run)])
    if report.failed:
        add_rerun_command(report, item, case)
    return report


def went_wrong(report: pytest.TestReport) -> bool:
    return report.failed or (report.skipped and hasattr(report, "wasxfail"))


def judged(
    item: pytest.Item,
    call: pytest.CallInfo[None],
    report: pytest.TestReport,
    case: Case,
    run: CaseRun | None,
    is_culprit: bool = True,
) -> Result:
    """A case's result: its verdict, unless pytest has ended the test in another way.

    Of the several cases of an OpTest, a failure belongs to the culprits.
    """
    outcome: Outcome
    verdict = run.verdict if run else None
    if is_culprit and report.failed:
        is_reference = call.excinfo and call.excinfo.errisinstance(ReferenceFault)
        outcome, reason = "bad reference" if is_reference else "failed", ""
    elif case.obstacle is not None:
        outcome, reason = case.obstacle.kind, case.obstacle.reason
    elif is_culprit and went_wrong(report):
        outcome, reason = "xfailed", str(report.wasxfail)
    elif verdict is not None:
        outcome, reason = verdict.outcome, verdict.reason
    else:
        outcome, reason = ("skipped", skip_reason(report)) if report.skipped else ("unfinished", "")
    ran = run is not None and outcome not in ("skipped", "uncompared", "no kernel")
    result = result_of(case, outcome, reason, ran)
    if run is not None:
        result = replaced(
            result,
            share=run.share,
            weaknesses=verdict.weaknesses if verdict else (),
            samples=tuple(sorted(run.samples.items())),
            families=tuple(sorted(run.checked_families)),
            kernels=tuple(sorted(run.kernels.verified)) if outcome == "verified" else (),
            # The summary groups them, so it gets the kind of each and not its figures.
            overlooked=() if report.failed else tuple(t.split("\n")[0] for t in run.overlooked),
        )
    if outcome == "failed" and not may_be_the_kernels(item, call):
        result = replaced(result, reason=NOT_THE_KERNELS)
    return _despite_retries(item, _explained(result, item, call, case, run), run)


def _despite_retries(item: pytest.Item, result: Result, run: CaseRun | None) -> Result:
    """A plugin may run a failed test again. A kernel that was wrong once has still failed."""
    where = (result.operator, result.place, result.dtype)
    if result.outcome in FAILING:
        item.stash.setdefault(_FAILED, {})[where] = (result, run and weakref.ref(run))
    elif run is not None and where in item.stash.get(_FAILED, ()):
        failure, its_run = item.stash[_FAILED][where]
        if its_run is None or its_run() is not run:  # Or else it was that of a subtest.
            return replaced(failure, reason=RETRIED)
    return result


def _explained(
    result: Result,
    item: pytest.Item,
    call: pytest.CallInfo[None],
    case: Case,
    run: CaseRun | None,
) -> Result:
    """With what is known about its failure, if it is one."""
    if result.outcome not in WRONG:
        return result
    # Imported here, since it brings in NumPy.
    from pytest_opverify.plugin.details import detailed

    rerun = rerun_command(item, case, result.outcome == "xfailed", is_shared=True)
    return detailed(dataclasses.replace(result, rerun=rerun), item, call, run)


def result_of(case: Case, outcome: Outcome, reason: str = "", ran: bool = False) -> Result:
    return replaced(
        BLANK,
        operator=case.operator,
        backend=case.backend,
        place=case.place_name,
        redirect=case.redirect,
        dtype=case.dtype_name,
        mode=case.mode,
        outcome=outcome,
        reason=reason,
        ran=ran,
        device=tuple(case.device or ()),
        aliases=case.aliases,
        differences=case.differences,
    )


def skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
    return reason.removeprefix("Skipped: ")


def add_rerun_command(report: pytest.TestReport, item: pytest.Item, case: Case) -> None:
    title, text = RERUN_TITLE, f"{case.title}\n{rerun_command(item, case)}"
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection(title, text)  # type: ignore[union-attr]
    else:
        report.sections.append((title, text))
