"""Parametrizes marked tests with their cases."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify.core.errors import UsageError, unknown
from pytest_opverify.plugin.marker import MARK
from pytest_opverify.plugin.options import SELECTION

if TYPE_CHECKING:
    from pytest_opverify.core.case import Case

# The one hidden parameter. The fixtures derive from it, so a test may use any of them or none.
_PARAMETER = "_op_case"
_OPERATOR_NAMES = pytest.StashKey[set[str]]()
_WORKER_ERROR = pytest.StashKey[str]()


def case_of(item: pytest.Item) -> Case | None:
    return _parameters(item).get(_PARAMETER)


def own_id(item: pytest.Item) -> str:
    """The part of a case's id that comes from the test's own parameters."""
    return item.name.partition("[")[2].removeprefix(_parameters(item)[_PARAMETER].id)


def _parameters(item: pytest.Item) -> dict[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


# A wrapper runs before every other implementation, which puts our part of the id first.
@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None, None, None]:
    if metafunc.definition.get_closest_marker(MARK) is not None:
        problem = None
        try:
            _parametrize(metafunc, _expand(metafunc.definition))
        except UsageError as error:
            problem = f"{metafunc.definition.nodeid}: op_case: {error}"
        if problem:
            raise pytest.Collector.CollectError(problem)
    return (yield)


def _expand(test: pytest.Function) -> list[Case]:
    from pytest_opverify.plugin.expansion import Expander
    from pytest_opverify.plugin.machine import installations_by_name
    from pytest_opverify.plugin.spec import read_specs

    config = test.config
    # `ihook` sees the conftest files above this test and no others.
    installations = installations_by_name(config, test.ihook)
    cases: dict[str, Case] = {}
    for number, spec in enumerate(read_specs(test), start=1):
        config.stash.setdefault(_OPERATOR_NAMES, set()).update(spec.names)
        hook = test.ihook.pytest_opverify_dtypes
        for case in Expander(spec, config.stash[SELECTION], installations, hook).cases():
            # Stacked markers may overlap. Where they then differ, as in tolerance, both run.
            if cases.setdefault(case.id, case).oracle != case.oracle:
                variant = "-".join(filter(None, (case.variant, f"marker{number}")))
                twin = dataclasses.replace(case, variant=variant)
                cases[twin.id] = twin
    return list(cases.values())


def _parametrize(metafunc: pytest.Metafunc, cases: list[Case]) -> None:
    params = [
        pytest.param(
            case,
            id=case.id,
            marks=[pytest.mark.skip(reason=case.skip_reason)] if case.obstacle else [],
        )
        for case in cases
    ]
    metafunc.fixturenames.append(_PARAMETER)
    # With no parameter at all pytest would report a skip; this stand-in is deselected instead.
    metafunc.parametrize(_PARAMETER, params or [pytest.param(None, id="deselected")])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(
    session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
) -> None:
    selection = config.stash[SELECTION]
    if not (selection.filters or selection.redirects):
        return
    problem = _check_selection(session)
    if problem and hasattr(config, "workeroutput"):
        # Raised in an xdist worker it would be an internal error, so the controller raises it.
        config.workeroutput["opverify_error"] = problem
        items.clear()
    elif problem:
        raise pytest.UsageError(problem)

    def is_stand_in(item: pytest.Item) -> bool:
        return _parameters(item).get(_PARAMETER, ()) is None

    deselected = list(filter(is_stand_in, items))
    if deselected:
        items[:] = [item for item in items if not is_stand_in(item)]
        config.hook.pytest_deselected(items=deselected)


def _check_selection(session: pytest.Session) -> str | None:
    """Check the flags, now that every conftest has had its chance to add backends and places."""
    config = session.config
    selection, names = config.stash[SELECTION], config.stash.get(_OPERATOR_NAMES, None)
    if names is None and not (selection.redirects or any(f.from_flag for f in selection.filters)):
        return None
    from pytest_opverify.plugin.expansion import check_choices
    from pytest_opverify.plugin.machine import all_installations

    checks: list[tuple[str, dict[str, Any]]] = [
        (selection.places.source, {"places": selection.places.values}),
        (selection.backends.source, {"backends": selection.backends.values}),
        (selection.modes.source, {"modes": selection.modes.values}),
        ("--op-redirect", {"places": [*selection.redirects, *selection.redirects.values()]}),
    ]
    for source, choices in checks:
        try:
            check_choices(all_installations(config, config.hook), **choices)
        except UsageError as error:
            return f"{source}: {error}"
    # An ini key, `--lf` or a collection error can leave a rightly named operator uncollected.
    if selection.names.from_flag and not (session.testsfailed or config.getoption("lf", False)):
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
