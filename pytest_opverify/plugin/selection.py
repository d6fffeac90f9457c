"""Holds a run to its selection flags.

After collection, a value that names nothing is refused. After the last case, a value for which no
case ran fails the run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import Any

import pytest

from pytest_opverify.core.errors import UsageError, counted, printable, unknown
from pytest_opverify.core.names import LACKING
from pytest_opverify.plugin.collection import OPERATOR_NAMES, case_of, is_stand_in
from pytest_opverify.plugin.options import SELECTION, Filter, Selection, has_harness
from pytest_opverify.plugin.results import result_of
from pytest_opverify.plugin.workers.channel import post
from pytest_opverify.report import terminal
from pytest_opverify.report.record import Result

_WORKER_ERROR = pytest.StashKey[str]()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(
    session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
) -> None:
    selection = config.stash[SELECTION]
    problem = _check_selection(session) if selection.filters or selection.redirects else None
    if problem and hasattr(config, "workeroutput"):
        # Raised in an xdist worker it would be an internal error, so the controller raises it.
        config.workeroutput["opverify_error"] = problem
        items.clear()
    elif problem:
        raise pytest.UsageError(problem)

    deselected = list(filter(is_stand_in, items))
    if selection.filters:
        _tell_what_is_met(config, items, bool(deselected))
    if deselected:
        items[:] = [item for item in items if not is_stand_in(item)]
        config.hook.pytest_deselected(items=deselected)


def _tell_what_is_met(config: pytest.Config, items: list[pytest.Item], is_narrowed: bool) -> None:
    """Before `-k` or a plugin that makes shards leaves cases out, which is no fault of a flag."""
    selection = config.stash[SELECTION]
    cases = {id(case): case for case in map(case_of, items) if case is not None}.values()
    if cases or is_narrowed:
        kinds = [result_of(case, "not run") for case in cases]
        met = [
            chosen.named(value)
            for chosen in selection.filters
            for value in chosen.values
            if any(selection.fits(chosen, value, kind) for kind in kinds)
        ]
        post(config, "met", met)


def _check_selection(session: pytest.Session) -> str | None:
    """Check the flags, now that every conftest has had its chance to add backends and places."""
    config = session.config
    selection, names = config.stash[SELECTION], config.stash.get(OPERATOR_NAMES, None)
    if names is None and not (selection.redirects or any(f.from_flag for f in selection.filters)):
        return None
    from pytest_opverify.plugin.backends import machine_of

    machine = machine_of(config, config.hook)
    wanted = [i for i in machine.installations if selection.backends.allows(i.name) and i.installed]
    check_places = functools.partial(machine.check_places, wanted=wanted)
    checks: list[tuple[str, Callable[[Any], None], object]] = [
        (selection.backends.source, machine.check_backends, selection.backends.values),
        (selection.places.source, check_places, selection.places.values),
        (selection.modes.source, machine.check_modes, selection.modes.values),
        ("--op-redirect", check_places, [*selection.redirects, *selection.redirects.values()]),
    ]
    for source, check, values in checks:
        try:
            check(values)
        except UsageError as error:
            return f"{source}: {error}"
    # An ini key, `--lf` or a collection error can leave a rightly named operator uncollected,
    # and an OpTest names its own only as it runs.
    is_partial = session.testsfailed or config.getoption("lf", False) or has_harness(config)
    if selection.names.from_flag and not is_partial:
        for name in selection.names.values:
            if name not in (names or ()):
                hint = "Only operators of the collected tests count."
                return f"--op-name: {unknown('operator', name, sorted(names or ()), hint)}"
    return None


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    problem = getattr(node, "workeroutput", {}).get("opverify_error")
    if problem:
        node.config.stash[_WORKER_ERROR] = problem


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    result = yield
    if _WORKER_ERROR in session.config.stash:
        raise pytest.UsageError(session.config.stash[_WORKER_ERROR])
    return result


_NO_CASE = "none of the collected tests has a case for it"


def find_shortfalls(
    selection: Selection,
    results: Sequence[Result],
    met: Collection[str] | None,
    faults: Sequence[str],
    is_shard: bool,
) -> Iterator[str]:
    """Why a run without a failure may still have verified too little.

    `met` has the choices that a collected case fits. It is None in a run without any marker.
    """
    # A shard may have drawn only operators that the device lacks. Its merge answers for it.
    ran = [result for result in results if result.ran or (is_shard and result.outcome == LACKING)]
    for chosen in selection.filters:
        is_of_hardware = chosen is selection.places or chosen is selection.backends
        unmet = unmatched(selection, chosen, results, met)
        for value in chosen.values if is_of_hardware else ():
            own = [r for r in results if selection.fits(chosen, value, r)]
            if own and all(result.outcome == "broken" for result in own):
                continue  # Its reason is already in the summary, and its line follows.
            if not any(selection.fits(chosen, value, r) for r in ran) and (own or chosen.from_flag):
                yield f"{chosen.named(value)}: no case ran there ({terminal.why_none_ran(own)})."
        if not chosen.from_flag:
            # An ini key holds for every run, also one of a file that has only some of its values.
            if len(unmet) == len(chosen.values):
                yield f"{chosen}: {_NO_CASE}."
        elif not is_of_hardware:
            yield from (f"{choice}: {_NO_CASE}." for choice in unmet)
            if not unmet and not ran:
                yield f"{chosen}: no case ran ({terminal.why_none_ran(results)})."
    for name in sorted({r.recording for r in results} - {r.recording for r in ran} - {""}):
        if not (is_shard or selection.places or selection.backends):  # Those have their own line.
            own = [result for result in results if result.recording == name]
            yield f"{printable(name)}: no call was judged ({terminal.why_none_ran(own[:3])})."
    for backend in sorted({r.backend for r in results if r.outcome == "broken"}):
        yield f"{backend} is broken, so cases of it did not run."
    # With a choice of backends, one that the plugin withheld has its own line above.
    if faults and not selection.backends:
        yield "a plugin failed, so the cases of its backends did not run."
    if left := sum(result.outcome in ("not run", "unfinished") for result in results):
        yield f"the run ended without a result for {counted(left, 'case')}."


def unmatched(
    selection: Selection,
    chosen: Filter[object],
    results: Sequence[Result],
    met: Collection[str] | None,
) -> list[str]:
    """The values of one flag or key that no case fits. An OpTest tells its own only as it runs."""
    if met is None and not (results or chosen.from_flag):
        return []
    return [
        chosen.named(value)
        for value in chosen.values
        if chosen.named(value) not in (met or ())
        and not any(selection.fits(chosen, value, result) for result in results)
    ]
