"""The five fixtures. Each is a view of the running case, which the first of them starts.

Every run of pytest loads this module, so what needs NumPy is imported where it is used.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify import _compat
from pytest_opverify.core.errors import UsageError
from pytest_opverify.plugin.collection import (
    KNOWN_FAMILIES,
    RUNS,
    TRAIL,
    case_of,
    hooks_of,
    own_id,
)
from pytest_opverify.plugin.options import RUN_OPTIONS, SELECTION

if TYPE_CHECKING:
    from pytest_opverify.core.backend import Place
    from pytest_opverify.core.data import BodyRun, Gen
    from pytest_opverify.core.dtypes import DType
    from pytest_opverify.core.oracle import Oracle
    from pytest_opverify.core.run import CaseRun
    from pytest_opverify.core.scope import Scope
    from pytest_opverify.core.tolerance import Tolerance
    from pytest_opverify.op import Op

__tracebackhide__ = True

_RUNNING = pytest.StashKey["RunningCase"]()
_DATA_KEY = pytest.StashKey[str]()
_WAYS_OUT = {
    "dtype": "choose dtypes with op_case(dtypes=...), and read the case's from gen.dtype",
    "place": "choose places with op_case(places=...), and read the case's from op.place",
    "scope": "build yours on ours, as in `def scope(scope): ...; return scope`",
}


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
    running = _running(request)
    if running.case.kernel is None:
        pytest.fail(
            "the `op` fixture needs an operator. Name one, as in @op_case('add') or "
            "@op_case(my_kernel).",
            pytrace=False,
        )
    return running.op


def _running(request: pytest.FixtureRequest) -> RunningCase:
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
        taken |= _compat.fixtures_in(holder)
    ours = ModuleType(__name__)
    fixtures = {"place": place, "dtype": dtype, "scope": scope, "gen": gen, "op": op}
    vars(ours).update((name, fixture) for name, fixture in fixtures.items() if name not in taken)
    return ours


def running_case(item: Any) -> RunningCase:
    """Starts the item's case, unless a fixture already has."""
    stash: pytest.Stash = item.stash
    if _RUNNING not in stash:
        cleanup = contextlib.ExitStack()
        item.addfinalizer(cleanup.close)
        stash[_RUNNING] = RunningCase(item, cleanup)
        cleanup.callback(stash.__delitem__, _RUNNING)
    return stash[_RUNNING]


def refuse_other_fixtures(item: Any, running: RunningCase) -> None:
    request = _compat.request_of(item)
    names = request.fixturenames
    for name, way_out in _WAYS_OUT.items():
        if name in names:
            value = item.funcargs[name] if name in item.funcargs else request.getfixturevalue(name)
            if not running.agrees_with(name, value):
                pytest.fail(
                    f"the case is {running.case.id}, but the project's own fixture or parameter "
                    f"`{name}` gives the test {value!r}. Rename it, or {way_out}.",
                    pytrace=False,
                )


def begin(item: pytest.Item, run: CaseRun) -> None:
    """Put the run among those of the test."""
    options = item.config.stash[RUN_OPTIONS]
    run.kernels.is_on, run.keeps_calls = options.wants_details, bool(options.failures)
    if trail := item.config.stash.get(TRAIL, None):
        run.trail = trail.noting
    item.stash.setdefault(RUNS, []).append(run)


def data_key(item: pytest.Function) -> str:
    """What seeds a test's data. It leaves out the backend, place, mode and root directory."""
    if _DATA_KEY not in item.stash:
        test = item.getmodpath().partition("[")[0]
        item.stash[_DATA_KEY] = f"{item.path.name}::{test}{own_id(item)}"
    return item.stash[_DATA_KEY]


class RunningCase:
    """A case from its set-up to its teardown: its run, and the values of its fixtures."""

    def __init__(self, item: pytest.Function, cleanup: contextlib.ExitStack) -> None:
        from pytest_opverify.core.current import in_every_thread
        from pytest_opverify.core.run import CaseRun

        case = case_of(item)
        assert case is not None
        if KNOWN_FAMILIES in item.stash:
            case = dataclasses.replace(case, known=item.stash[KNOWN_FAMILIES])
        self.case = case
        assert case.dtype is not None
        self.dtype = case.dtype
        self.run = run = CaseRun(case)
        begin(item, run)
        self.place = run.place
        self._item = item
        self._cleanup = cleanup
        self.was_clean = False
        cleanup.callback(self._end)
        cleanup.enter_context(in_every_thread(run))
        cleanup.enter_context(self.place._backend.activate(self.place, case.mode))

    @functools.cached_property
    def gen(self) -> Gen:
        from pytest_opverify.core.data import Gen

        seed = self._item.config.stash[SELECTION].seed
        return Gen(self.dtype, seed, data_key(self._item), current_example)

    @property
    def has_generated(self) -> bool:
        return "gen" in vars(self) and self.gen._was_called

    @functools.cached_property
    def scope(self) -> Scope:
        from pytest_opverify.core.scope import Scope

        scope = Scope(self.place)
        self._cleanup.callback(scope._clear)
        return scope

    @functools.cached_property
    def op(self) -> Op:
        from pytest_opverify.backends.foreign import to_host
        from pytest_opverify.op import Op

        reader = functools.partial(to_host, place=self.place)
        explore = self._item.config.stash[SELECTION].explore
        return Op(self.run, self.gen, reader, self._vendor_tolerance, self._home_of, explore)

    def _home_of(self, oracle: Oracle) -> Place:
        """The CPU of the reference's framework."""
        from pytest_opverify.plugin.backends import machine_of

        return machine_of(self._item.config, hooks_of(self._item)).home_of(oracle)

    def _vendor_tolerance(self) -> Tolerance | None:
        from pytest_opverify.core.tolerance import stated_tolerance

        if not self._item.config.hook.pytest_opverify_tolerance.get_hookimpls():
            return None  # Finding the hooks of one test is slow.
        hook = hooks_of(self._item).pytest_opverify_tolerance
        answer = hook(op=self.case.op, place=self.place, dtype=self.dtype)
        if answer is None:
            return None
        try:
            if not isinstance(answer, Mapping) or not answer.keys() <= {"rtol", "atol"}:
                raise UsageError("Return None, or a dict with the keys 'rtol' and 'atol'.")
            return stated_tolerance(answer.get("rtol"), answer.get("atol"))
        except UsageError as error:
            raise UsageError(f"pytest_opverify_tolerance returned {answer!r}. {error}") from None

    def _end(self) -> None:
        """pytest has already reported the pass, so only an error can take it back."""
        self.run.has_ended = True
        if self.was_clean and (problem := self.run.escapes.caught):
            text = f"a check disagreed after the test had returned: {problem}"
            pytest.fail(text, pytrace=False)

    def agrees_with(self, fixture: str, value: object) -> bool:
        """Whether a value that the test gets under one of our fixtures' names fits the id."""
        from pytest_opverify.core.dtypes import parse_dtype
        from pytest_opverify.core.scope import Scope

        if fixture == "place":
            return value is self.place or value is self.place.native
        if fixture == "scope":
            ours = isinstance(value, Scope) and value.place is self.place
            return ours or value is self.scope.native
        try:
            return bool(parse_dtype(value) == self.dtype)
        except UsageError:
            return False


def current_example() -> BodyRun | None:
    """The choices that Hypothesis has made so far decide the data, so a replay gets the same."""
    control = sys.modules.get("hypothesis.control")
    if control is None or not control.currently_in_test_context():
        return None
    context = control.current_build_context()
    return context, lambda: repr(getattr(context.data, "choices", ""))
