"""Runs each case, holds it to its id, and puts its result on the test report."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify.plugin.collection import case_of
from pytest_opverify.plugin.inspection import may_assert
from pytest_opverify.plugin.marker import MARK
from pytest_opverify.plugin.rerun import rerun_command
from pytest_opverify.report.record import REPORT_ATTRIBUTE, Outcome, Result

if TYPE_CHECKING:
    from pytest_opverify.core.case import Case
    from pytest_opverify.plugin.running import RunningCase

__tracebackhide__ = True


def _running(item: Any) -> RunningCase:
    from pytest_opverify.plugin.running import running_case

    return running_case(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    result = yield
    if case_of(item) is not None:
        _refuse_other_fixtures(item, _running(item))
    elif isinstance(item, pytest.Function) and item.get_closest_marker(MARK) is not None:
        pytest.fail(
            "this test has the op_case mark but was not expanded, so it would verify one place "
            "at most. op_case works on pytest functions, classes and modules; not on a "
            "unittest.TestCase, in pytest.param(marks=...) or when added after collection.",
            pytrace=False,
        )
    return result


def _refuse_other_fixtures(item: Any, running: RunningCase) -> None:
    ways_out = {
        "dtype": "choose dtypes with op_case(dtypes=...), and read the case's from gen.dtype",
        "place": "choose places with op_case(places=...), and read the case's from op.place",
        "scope": "build yours on ours, as in `def scope(scope): ...; return scope`",
    }
    request = item._request
    for name, way_out in ways_out.items():
        if name in request.fixturenames:
            value = request.getfixturevalue(name)
            if not running.agrees_with(name, value):
                pytest.fail(
                    f"the case is {running.case.id}, but the project's own fixture or parameter "
                    f"`{name}` gives the test {value!r}. Rename it, or {way_out}.",
                    pytrace=False,
                )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    result = yield
    if case_of(item) is None:
        return result
    running = _running(item)
    # Again, since the test may have asked for a fixture while it ran.
    _refuse_other_fixtures(item, running)
    evidence = running.evidence
    if evidence.calls and not running.used_its_dtype:
        seen = ", ".join(sorted(map(str, evidence.dtypes))) or "no array"
        pytest.fail(
            f"{running.case.title}: the operator saw {seen}, and never {running.dtype}. Make the "
            "data with `gen` or the `dtype` fixture, or narrow op_case(dtypes=...).",
            pytrace=False,
        )
    if evidence.calls and not (evidence.comparisons or evidence.gap or may_assert(item)):
        evidence.gap = "nothing was compared: call op.check, or assert_close on the result"
    if evidence.gap:
        # Only now, so that a later check in the same test still had its chance to fail.
        raise pytest.skip.Exception(evidence.gap, _use_item_location=True)
    return result


# Outermost, so that the report has already been through pytest's xfail handling.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    case = case_of(item)
    if case is None or (report.when == "teardown" and not report.failed):
        return report
    outcome, reason = _outcome(item, case, report)
    result = Result(
        operator=case.operator,
        backend=case.backend,
        place=case.place_name,
        redirect=case.redirect,
        dtype="" if case.dtype is None else case.dtype.name,
        mode=case.mode,
        outcome=outcome,
        reason=reason,
        ran=report.when == "call" and outcome not in ("skipped", "uncompared"),
    )
    # Plain values only: anything else aborts an xdist run.
    setattr(report, REPORT_ATTRIBUTE, dataclasses.asdict(result))
    if report.failed:
        _add_rerun_command(report, f"{case.title}\n{rerun_command(item, case)}")
    return report


def _outcome(item: pytest.Item, case: Case, report: pytest.TestReport) -> tuple[Outcome, str]:
    if report.failed:
        return "failed", ""
    if case.obstacle is not None:
        return case.obstacle.kind, case.obstacle.reason
    if report.skipped and hasattr(report, "wasxfail"):
        return "xfailed", str(report.wasxfail)
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
        reason = reason.removeprefix("Skipped: ")
        is_ours = report.when == "call" and reason and reason == _running(item).evidence.gap
        return ("uncompared" if is_ours else "skipped"), reason
    if report.when == "setup":
        return "unfinished", ""
    if not _running(item).is_verified:
        return "unchecked", ""
    return ("redirected" if case.redirect else "verified"), ""


def _add_rerun_command(report: pytest.TestReport, text: str) -> None:
    title = "rerun this case"
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection(title, text)  # type: ignore[union-attr]
    else:
        report.sections.append((title, text))
