"""Puts each case's result, and the command that reruns a failure, on its test report."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

import pytest

from pytest_opverify.core.errors import ReferenceFault
from pytest_opverify.core.values import replaced
from pytest_opverify.plugin.collection import case_of
from pytest_opverify.plugin.health import as_it_stands
from pytest_opverify.plugin.rerun import rerun_command
from pytest_opverify.plugin.runner import running_case
from pytest_opverify.report.record import BLANK, WRONG, Outcome, Result, attach

if TYPE_CHECKING:
    from pytest_opverify.core.case import Case
    from pytest_opverify.core.evidence import Evidence

__tracebackhide__ = True

RERUN_TITLE = "rerun this case"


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
    outcome, reason = _outcome(item, case, report)
    if report.failed and call.excinfo and call.excinfo.errisinstance(ReferenceFault):
        outcome = "bad reference"
    ran = report.when == "call" and outcome not in ("skipped", "uncompared")
    result = result_of(case, outcome, reason, ran)
    evidence = None
    if report.when == "call":
        running = running_case(item)
        evidence = running.evidence
        result = with_evidence(result, evidence, running.weaknesses if report.passed else ())
    attach(report, [explained(result, item, call, case, evidence)])
    if report.failed:
        add_rerun_command(report, item, case)
    return report


def went_wrong(report: pytest.TestReport) -> bool:
    return report.failed or (report.skipped and hasattr(report, "wasxfail"))


def with_evidence(result: Result, evidence: Evidence, weaknesses: Sequence[str]) -> Result:
    return replaced(
        result,
        share=evidence.share,
        weaknesses=tuple(weaknesses),
        samples=tuple(sorted(evidence.samples.items())),
        families=tuple(sorted(evidence.checked_families)),
        kernels=tuple(sorted(evidence.kernels.verified)) if result.outcome == "verified" else (),
    )


def explained(
    result: Result,
    item: pytest.Item,
    call: pytest.CallInfo[None],
    case: Case,
    evidence: Evidence | None,
) -> Result:
    """With what is known about its failure, if it is one."""
    if result.outcome not in WRONG:
        return result
    # Imported here, since it brings in NumPy.
    from pytest_opverify.plugin.details import detailed

    rerun = rerun_command(item, case, result.outcome == "xfailed")
    return detailed(dataclasses.replace(result, rerun=rerun), item, call, evidence)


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


def _outcome(item: pytest.Item, case: Case, report: pytest.TestReport) -> tuple[Outcome, str]:
    if report.failed:
        return "failed", ""
    if case.obstacle is not None:
        return case.obstacle.kind, case.obstacle.reason
    if report.skipped and hasattr(report, "wasxfail"):
        return "xfailed", str(report.wasxfail)
    if report.skipped:
        reason = skip_reason(report)
        is_ours = report.when == "call" and reason and reason == running_case(item).evidence.gap
        return ("uncompared" if is_ours else "skipped"), reason
    if report.when == "setup":
        return "unfinished", ""
    running = running_case(item)
    return worth_of_pass(case, running.evidence, running.is_verified)


def worth_of_pass(case: Case, evidence: Evidence, is_verified: bool) -> tuple[Outcome, str]:
    if evidence.fallbacks:
        return "fell back", "; ".join(evidence.fallbacks)
    if not is_verified:
        return "unchecked", "; ".join(sorted(evidence.doubts))
    return ("redirected" if case.redirect else "verified"), ""


def add_rerun_command(report: pytest.TestReport, item: pytest.Item, case: Case) -> None:
    title, text = RERUN_TITLE, f"{case.title}\n{rerun_command(item, case)}"
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection(title, text)  # type: ignore[union-attr]
    else:
        report.sections.append((title, text))
