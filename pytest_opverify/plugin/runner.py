"""Starts each case, and holds it to its id."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify.plugin.collection import RUNS, case_of
from pytest_opverify.plugin.marker import MARK
from pytest_opverify.plugin.verdicts import enforce

if TYPE_CHECKING:
    from pytest_opverify.plugin.running import RunningCase

__tracebackhide__ = True


_RUNNING = pytest.StashKey["RunningCase"]()
_WAYS_OUT = {
    "dtype": "choose dtypes with op_case(dtypes=...), and read the case's from gen.dtype",
    "place": "choose places with op_case(places=...), and read the case's from op.place",
    "scope": "build yours on ours, as in `def scope(scope): ...; return scope`",
}


def running_case(item: Any) -> RunningCase:
    """Starts the item's case, unless a fixture already has."""
    stash: pytest.Stash = item.stash
    if _RUNNING not in stash:
        # Imported here, since it brings in NumPy.
        from pytest_opverify.plugin.running import RunningCase

        cleanup = contextlib.ExitStack()
        item.addfinalizer(cleanup.close)
        stash[_RUNNING] = RunningCase(item, cleanup)
        cleanup.callback(stash.__delitem__, _RUNNING)
    return stash[_RUNNING]


def has_ended(item: pytest.Item) -> bool:
    """Whether a unittest test has failed or skipped, which raises nothing through our hooks."""
    return bool(getattr(item, "_excinfo", None))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    if RUNS in item.stash:  # Of an earlier attempt, which a plugin retries.
        del item.stash[RUNS]
    result = yield
    if case_of(item) is not None:
        _refuse_other_fixtures(item, running_case(item))
    else:
        refuse_unexpanded(item)
    return result


def refuse_unexpanded(item: pytest.Item) -> None:
    if isinstance(item, pytest.Function) and item.get_closest_marker(MARK) is not None:
        pytest.fail(
            "this test has the op_case mark but was not expanded, so it would verify one place "
            "at most. op_case works on functions, classes and modules; not in "
            "pytest.param(marks=...) or when added after collection.",
            pytrace=False,
        )


def _refuse_other_fixtures(item: Any, running: RunningCase) -> None:
    request = item._request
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


# This hook lies inside pytest's output capture, which a watch may have to redirect in turn.
@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    case = case_of(pyfuncitem)
    if case is None or case.place is None or case.place.kind == "cpu":
        return (yield)
    with running_case(pyfuncitem).place._watched():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    if case_of(item) is None:
        return (yield)
    running = running_case(item)
    try:
        result = yield
    except pytest.skip.Exception:
        # A skip does not make up for a failure that another thread has swallowed.
        if running.run.escapes.lost is None:
            raise
        result = None
    if not has_ended(item):
        # Again, since the test may have asked for a fixture while it ran.
        _refuse_other_fixtures(item, running)
        # Only now, so that a later check in the same test still had its chance to fail.
        running.conclude()
        enforce(item, [running.run])
    return result
