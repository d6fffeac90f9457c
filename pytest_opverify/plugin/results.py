"""Tells the process that reports about each case.

A case's `Result` travels on its test report, with the message and the data of a failure. A worker
that crashes sends no report, so each case is also announced before it runs.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify.core.errors import ReferenceFault, describe, encodable
from pytest_opverify.core.names import ANY_DTYPE, INCORRECT, LACKING, listed
from pytest_opverify.plugin.collection import (
    BEGUN,
    KNOWN_PLUGIN,
    RUNS,
    TRAIL,
    case_before_run,
    case_of,
    hooks_of,
)
from pytest_opverify.plugin.fixtures import running_case
from pytest_opverify.plugin.handover import saved
from pytest_opverify.plugin.options import RUN_OPTIONS
from pytest_opverify.plugin.rerun import rerun_command
from pytest_opverify.plugin.runtest import may_be_the_kernels
from pytest_opverify.plugin.workers import health
from pytest_opverify.plugin.workers.channel import briefing, post
from pytest_opverify.plugin.workers.health import as_it_stands
from pytest_opverify.report.record import (
    FAILING,
    KNOWN_SKIP,
    NOT_THE_KERNELS,
    RETRIED,
    WRONG,
    Outcome,
    Result,
    Site,
    attach,
    model_of,
)

if TYPE_CHECKING:
    from pytest_opverify.core.backend import Place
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
    ran = ran and outcome != LACKING
    fields: dict[str, Any] = {"id": item.nodeid}
    if known := item.config.pluginmanager.get_plugin(KNOWN_PLUGIN):
        fields["is_known_flaky"] = known.is_flaky(item, case)
    if reason.startswith(KNOWN_SKIP) and item.config.stash[RUN_OPTIONS].wants_details and not run:
        fields["kernels"] = tuple(filter(None, [kernel_of(case)]))
    if run is not None:
        fields.update((name, float(f"{ulp:.3g}")) for name, ulp in run.errors.items())
        if run.samples:
            fields["skipped_families"] = tuple(sorted(run.case.known.skipped))
        if outcome in ("verified", LACKING):
            fields["aspects"] = tuple(run.aspects(LACKING if outcome == LACKING else "").items())
        fields.update(
            seconds=round(call.duration, 4),
            share=run.share,
            weaknesses=verdict.weaknesses if verdict else (),
            samples=tuple(sorted(run.samples.items())),
            families=tuple(sorted(run.checked_families)),
            routes=tuple(sorted(run.routes)),
            unhonoured=tuple(sorted(run.unhonoured)),
            kernels=tuple(sorted(run.kernels.verified)) if outcome == "verified" else (),
            # The summary groups them, so it gets the kind of each and not its figures.
            overlooked=() if report.failed else tuple(t.split("\n")[0] for t in run.overlooked),
        )
    if outcome == "failed" and not may_be_the_kernels(item, call):
        reason = NOT_THE_KERNELS
    result = result_of(case, outcome, reason, ran, **fields)
    return _despite_retries(item, _explained(result, item, call, case, run), run)


def forget_failures(item: pytest.Item) -> None:
    """Before a test runs again at our own request."""
    item.stash[_FAILED] = {}


def _despite_retries(item: pytest.Item, result: Result, run: CaseRun | None) -> Result:
    """A plugin may run a failed test again. A kernel that was wrong once has still failed."""
    where = (result.operator, result.place, result.dtype)
    if result.outcome in FAILING:
        item.stash.setdefault(_FAILED, {})[where] = (result, run and weakref.ref(run))
    elif run is not None and where in item.stash.get(_FAILED, ()):
        failure, its_run = item.stash[_FAILED][where]
        if its_run is None or its_run() is not run:  # Or else it was that of a subtest.
            return dataclasses.replace(failure, reason=RETRIED)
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
    rerun = rerun_command(item, case, result.outcome == "xfailed", is_shared=True)
    return _detailed(dataclasses.replace(result, rerun=rerun), item, call, run)


def result_of(
    case: Case, outcome: Outcome, reason: str = "", ran: bool = False, **more: Any
) -> Result:
    if own := case.replayed:
        more |= {"recording": own.recording, "calls": own.calls, "recorded": own.recorded}
    return Result(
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
        **more,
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


_LONGEST_MESSAGE = 10_000
_MOST_PICTURES = 6


def _detailed(
    result: Result, item: pytest.Item, call: pytest.CallInfo[None], run: CaseRun | None
) -> Result:
    """For a failure, known or not. Without an exception, only known families have failed."""
    from pytest_opverify.checks.failure import Exhibit, exhibits_of
    from pytest_opverify.report.failures import picture_of

    error = call.excinfo.value if call.excinfo else None
    error = None if isinstance(error, pytest.skip.Exception) else error
    exhibits = exhibits_of(error) if error else []
    fields: dict[str, Any] = {"message": message_of(error) if error else ""}
    fields["faults"] = tuple(faults_of(error, [run] if run else []) if error else ())
    if run is not None:
        failed = tuple(sorted(run.failed_families))
        is_of_samples = bool(failed) and (error is None or any(one.family for one in exhibits))
        fields["aspects"] = tuple(run.aspects("" if is_of_samples else INCORRECT).items())
        if is_of_samples:
            fields["failed_families"], fields["faults"] = failed, tuple(sorted(run.faults))
        else:
            fields["families"], failed = (), ()
        suspect = run.kernels.suspect(is_gradient=failed == ("gradients",))
        fields["kernels"] = (suspect,) if suspect else ()
    options = item.config.stash[RUN_OPTIONS]
    if options.wants_details:
        found = [(wrong, exhibit.family) for exhibit in exhibits for wrong in exhibit.mismatches]
        with contextlib.suppress(MemoryError, ValueError):  # The test may have reshaped an array.
            fields["pictures"] = tuple(picture_of(*one) for one in found[:_MOST_PICTURES])
    result = dataclasses.replace(result, **fields)
    if options.failures is None or result.outcome == "xfailed" or run is None:
        return result
    exhibits = [
        dataclasses.replace(exhibit, arguments=exhibit.arguments or run.last_call)
        for exhibit in exhibits or ([Exhibit()] if run.last_call is not None else [])
    ]
    return saved(result, exhibits, run, item)


def faults_of(error: BaseException, runs: Sequence[CaseRun]) -> list[tuple[str, str]]:
    """The families and kinds of error behind an exception."""
    from pytest_opverify.checks.failure import exhibits_of, kinds_of

    exhibits = exhibits_of(error)
    if any(exhibit.family for exhibit in exhibits):
        return sorted({fault for run in runs for fault, known in run.faults.items() if not known})
    return [("", kind) for kind in kinds_of(next(iter(exhibits), None), error)]


def message_of(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    if not (text and isinstance(error, (AssertionError, pytest.fail.Exception))):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    if len(text) > _LONGEST_MESSAGE:
        # Paddle says what is wrong at the end, and others at the start.
        text = f"{text[: _LONGEST_MESSAGE // 2]}\n[...]\n{text[-_LONGEST_MESSAGE // 2 :]}"
    notes = getattr(error, "__notes__", None)
    return encodable("\n".join([text, *map(str, notes if isinstance(notes, list) else ())]))


_DECLARED = pytest.StashKey[set[Site]]()
_DESELECTED = pytest.StashKey[int]()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    # Counted, since a plugin that splits a run into shards need not say what it leaves out.
    counts = bool(config.stash[RUN_OPTIONS].expect)
    before = sum(case_before_run(item) is not None for item in items) if counts else 0
    yield
    after = sum(case_before_run(item) is not None for item in items) if counts else 0
    config.stash[_DESELECTED] = before - after


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    if not briefing(config).get("wants_plan", True):
        return
    kinds: dict[int, int] = {}
    results: list[dict[str, Any]] = []
    tests, cases = [], []
    for item in session.items:
        if (case := case_before_run(item)) is None:
            continue
        if id(case) not in kinds:
            kinds[id(case)] = len(results)
            cases.append(case)  # Kept alive, so that no other gets its `id`.
            obstacle = (case.obstacle.kind, case.obstacle.reason) if case.obstacle else ("not run",)
            results.append(vars(result_of(case, *obstacle)))
        tests.append((item.nodeid, kinds[id(case)]))
    post(config, "plan", (results, tests, config.stash.get(_DESELECTED, 0)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    case = case_before_run(item)
    if case is not None and case.obstacle is None:
        announce(item, case, is_guess=case_of(item) is None)
    try:
        return (yield)
    finally:
        if BEGUN in item.stash:
            del item.stash[BEGUN]
            if trail := item.config.stash.get(TRAIL, None):
                trail.clear()
        if RUNS in item.stash:
            del item.stash[RUNS]


def announce(item: pytest.Item, case: Case, is_guess: bool = False) -> None:
    """Say what will run, since after a crash there is nobody left to ask.

    An OpTest calls this for each of its checks.
    """
    config, place = item.config, case.place
    item.stash[BEGUN] = case
    if trail := config.stash.get(TRAIL, None):
        trail.begin(item, case)
    wants_kernels = config.stash[RUN_OPTIONS].wants_details and not is_guess
    if hasattr(config, "workerinput"):
        kernel = kernel_of(case) if wants_kernels else ""
        fields = vars(result_of(case, "crashed", ran=True, id=item.nodeid)) | {
            "kernels": (kernel,) if kernel else (),
            "rerun": rerun_command(item, case, is_shared=True),
        }
        post(config, "case", fields)
    if place is not None:
        health.will_use(item, place)
    if place is not None and wants_kernels and not case.redirect:
        declared = config.stash.setdefault(_DECLARED, set())
        site = (place.backend, place.kind, model_of(*case.device[:2]) if case.device else "")
        if site not in declared:
            declared.add(site)
            post(config, "registry", (site, *_registry(item, place)))


def kernel_of(case: Case) -> str:
    """The one that a crash is blamed on."""
    if case.place is None or case.op is None:
        return ""
    with contextlib.suppress(Exception):  # The case itself will meet the same fault.
        return case.kernel_name()
    return ""


def _registry(item: pytest.Item, place: Place) -> tuple[dict[str, list[str]], str]:
    """The dtypes by kernel, and what went wrong."""
    from pytest_opverify.core.backend import kernels_on
    from pytest_opverify.core.dtypes import parse_dtype

    def declared(name: str, own: Any) -> list[str]:
        if own is None or listed(own):
            # The hook was written for the operators that have tests, and may know no others.
            with contextlib.suppress(Exception):
                answer = hooks_of(item).pytest_opverify_dtypes(op=name, place=place)
                own = own if answer is None else answer
        words = listed(() if own is None else own)
        return sorted({w if str(w) == ANY_DTYPE else parse_dtype(w).name for w in words})

    try:
        table = kernels_on(place)
        found = {
            name: declared(name, None if own is None else listed(own))
            for name, own in table.items()
            if name
        }
    except Exception as error:
        return {}, f"asking {place.backend} for its kernels on {place} raised {describe(error)}"
    return {name: dtypes for name, dtypes in found.items() if dtypes}, ""
