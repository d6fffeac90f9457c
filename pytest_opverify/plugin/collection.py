"""Parametrizes marked tests with their cases."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify.core.errors import UsageError
from pytest_opverify.plugin.marker import MARK
from pytest_opverify.plugin.options import SELECTION
from pytest_opverify.report.ids import from_package

if TYPE_CHECKING:
    from pytest_opverify.core.case import Case, KnownFamilies
    from pytest_opverify.core.run import CaseRun

# The one hidden parameter. The fixtures derive from it, so a test may use any of them or none.
_PARAMETER = "_op_case"
_PACKAGE = Path(__file__).parent.parent
_USES_US = re.compile(rb"op_case|pytest_opverify")
OPERATOR_NAMES = pytest.StashKey[set[str]]()
UNITTEST_CASE = pytest.StashKey["Case | None"]()
"""In place of the parameter, on the test of a `unittest.TestCase`."""
REPLAYED_CASE = pytest.StashKey["Case"]()
"""In place of the parameter, on the test of a replayed call."""
BEGUN = pytest.StashKey["Case"]()
"""On a running test: its case, or that of its latest check."""
RUNS: pytest.StashKey[list[CaseRun]] = pytest.StashKey()
"""On a running test: its case's run, and one for each case that an OpTest has checked."""
KNOWN_FAMILIES: pytest.StashKey[KnownFamilies] = pytest.StashKey()
TRAIL: pytest.StashKey[Any] = pytest.StashKey()
"""On the config of a process that runs cases: its `Trail`."""
KNOWN_PLUGIN = "opverify-known"


def case_of(item: pytest.Item) -> Case | None:
    return _parameters(item).get(_PARAMETER)


def case_before_run(item: pytest.Item) -> Case | None:
    """Also a guess at that of an OpTest, which tells only as it runs."""
    case = case_of(item)
    guess = None if case else getattr(getattr(item, "cls", None), "_case_before_run", None)
    return case if guess is None or is_stand_in(item) else guess()


def is_stand_in(item: pytest.Item) -> bool:
    """Whether the item only holds the place of a test whose cases the flags all left out."""
    return _parameters(item).get(_PARAMETER, ()) is None


def own_id(item: pytest.Item) -> str:
    """The part of a case's id that comes from the test's own parameters."""
    return item.name.partition("[")[2].removeprefix(_parameters(item)[_PARAMETER].id)


def hooks_of(test: pytest.Item) -> Any:
    # `ihook` sees the conftest files above this test and no others. Our own suites lie outside
    # the project, and serve all of it.
    is_ours = REPLAYED_CASE in test.stash or test.path.is_relative_to(_PACKAGE)
    return test.config.hook if is_ours else test.ihook


def _parameters(item: pytest.Item) -> dict[str, Any]:
    if hasattr(item, "callspec"):
        return item.callspec.params  # type: ignore[no-any-return]
    key: Any = REPLAYED_CASE if REPLAYED_CASE in item.stash else UNITTEST_CASE
    return {_PARAMETER: item.stash[key]} if key in item.stash else {}


def pytest_pycollect_makemodule(
    module_path: Path, parent: pytest.Collector
) -> pytest.Module | None:
    """A file of an installed package gets an id that says neither where it is nor who asked."""
    is_ours = module_path.is_relative_to(_PACKAGE)
    is_inside = module_path.is_relative_to(parent.config.rootpath)
    if not is_ours and is_inside and from_package(module_path.as_posix()) == module_path.as_posix():
        return None
    top = next(folder for folder in module_path.parents if not (folder / "__init__.py").is_file())
    if top == module_path.parent or not (is_ours or _USES_US.search(module_path.read_bytes())):
        return None
    nodeid = module_path.relative_to(top).as_posix()
    return pytest.Module.from_parent(parent, path=module_path, nodeid=nodeid)


# A wrapper runs before every other implementation, which puts our part of the id first.
@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None, None, None]:
    if metafunc.definition.get_closest_marker(MARK) is not None:
        _parametrize(metafunc, cases_for(metafunc.definition))
    return (yield)


def cases_for(test: pytest.Function) -> list[Case]:
    try:
        return _expand(test)
    except UsageError as error:
        raise pytest.Collector.CollectError(f"{test.nodeid}: op_case: {error}") from None


def id_of(case: Case | None) -> str:
    return "deselected" if case is None else case.id


def marks_of(case: Case | None) -> list[pytest.MarkDecorator]:
    return [pytest.mark.skip(reason=case.skip_reason)] if case and case.obstacle else []


def _expand(test: pytest.Function) -> list[Case]:
    from pytest_opverify.plugin.backends import machine_of
    from pytest_opverify.plugin.expansion import BackendCases, Expander, read_specs

    config = test.config
    hooks = hooks_of(test)
    machine = machine_of(config, hooks)
    cases: dict[str, Case] = {}
    # A class may know its operator on each backend only once that backend is loaded.
    own = getattr(test.cls, "_op_case_expansion", None)
    specs, on_backend = own(test) if own else (read_specs(test), BackendCases)
    selection = config.stash[SELECTION]
    for number, spec in enumerate(specs, start=1):
        config.stash.setdefault(OPERATOR_NAMES, set()).update(spec.names)
        expander = Expander(spec, selection, machine, hooks.pytest_opverify_dtypes, on_backend)
        for case in expander.cases():
            # Stacked markers may overlap. Where they then differ, as in tolerance, both run.
            if cases.setdefault(case.id, case).terms != case.terms:
                variant = "-".join(filter(None, (case.variant, f"marker{number}")))
                twin = dataclasses.replace(case, variant=variant)
                cases[twin.id] = twin
    return list(cases.values())


def _parametrize(metafunc: pytest.Metafunc, cases: list[Case]) -> None:
    # With no parameter at all pytest would report a skip; a stand-in is deselected instead.
    chosen: list[Case | None] = [*cases] or [None]
    metafunc.fixturenames.append(_PARAMETER)
    metafunc.parametrize(
        _PARAMETER, [pytest.param(case, id=id_of(case), marks=marks_of(case)) for case in chosen]
    )
