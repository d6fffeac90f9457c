"""The five fixtures. Each is a view of the running case."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest
from _pytest.fixtures import getfixturemarker

if TYPE_CHECKING:
    from pytest_opverify.core.data import Gen
    from pytest_opverify.core.dtypes import DType
    from pytest_opverify.core.place import Place
    from pytest_opverify.core.scope import Scope
    from pytest_opverify.op import Op
    from pytest_opverify.plugin.running import RunningCase

__tracebackhide__ = True


@pytest.fixture
def place(request: pytest.FixtureRequest) -> Place:
    """Where this `@op_case` test runs: .backend, .kind, .index, .native, .tensor(), .numpy()."""
    return _running(request).place


@pytest.fixture
def dtype(request: pytest.FixtureRequest) -> DType:
    """The NumPy dtype of this `@op_case` test."""
    return _running(request).dtype


@pytest.fixture
def scope(request: pytest.FixtureRequest) -> Scope:
    """Named tensors and tensor arrays on the place, new for each case."""
    return _running(request).scope


@pytest.fixture
def gen(request: pytest.FixtureRequest) -> Gen:
    """Seeded data in the case's dtype: gen(shape, low=, high=, dtype=)."""
    return _running(request).gen


@pytest.fixture
def op(request: pytest.FixtureRequest) -> Op:
    """The operator that `@op_case` names: op(...), op.check(...), op.run(scope, ...)."""
    return value_of(_running(request), "op")  # type: ignore[no-any-return]


def value_of(running: RunningCase, fixture: str) -> Any:
    found = getattr(running, fixture)
    if found is None:
        pytest.fail(
            "the `op` fixture needs an operator. Name one, as in @op_case('add') or "
            "@op_case(my_kernel).",
            pytrace=False,
        )
    return found


def _running(request: pytest.FixtureRequest) -> RunningCase:
    from pytest_opverify.plugin.collection import case_of
    from pytest_opverify.plugin.runner import running_case

    if case_of(request.node) is None:
        pytest.fail(
            f"the `{request.fixturename}` fixture works only in a test marked with @op_case. "
            "Import the marker from pytest_opverify.",
            pytrace=False,
        )
    return running_case(request.node)


def unclaimed(pluginmanager: pytest.PytestPluginManager) -> ModuleType:
    """A plugin with those of our fixtures whose names no earlier plugin has taken.

    The last plugin's fixture wins, so ours would break the project's unmarked tests. A conftest's
    fixtures win anyway, and can build on ours.
    """
    taken = set()
    for name, plugin in pluginmanager.list_name_plugin():
        if plugin is None or name.endswith("conftest.py"):
            continue
        holder = plugin if isinstance(plugin, (ModuleType, type)) else type(plugin)
        if not getattr(holder, "__name__", "").startswith("_pytest."):
            markers = {key: getfixturemarker(value) for key, value in vars(holder).items()}
            taken |= {marker.name or key for key, marker in markers.items() if marker}
    ours = ModuleType(__name__)
    fixtures = {"place": place, "dtype": dtype, "scope": scope, "gen": gen, "op": op}
    vars(ours).update((name, fixture) for name, fixture in fixtures.items() if name not in taken)
    return ours
