"""Finishes the selection flags' work, once every test and conftest has been collected."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import Any

import pytest

from pytest_opverify.core.errors import UsageError, unknown
from pytest_opverify.plugin.collection import OPERATOR_NAMES, case_of, is_stand_in
from pytest_opverify.plugin.options import SELECTION
from pytest_opverify.plugin.relay import post
from pytest_opverify.plugin.results import result_of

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
    from pytest_opverify.plugin.machine import machine_of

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
    is_partial = session.testsfailed or config.getoption("lf", False) or selection.legacy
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
