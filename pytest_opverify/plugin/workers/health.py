"""Keeps a device that one case has left unusable from failing the cases after it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_opverify import _compat
from pytest_opverify.core.errors import describe
from pytest_opverify.plugin.collection import case_of
from pytest_opverify.plugin.options import has_harness
from pytest_opverify.plugin.workers.channel import briefing, post

if TYPE_CHECKING:
    from pytest_opverify.core.backend import Place
    from pytest_opverify.core.case import Case

__tracebackhide__ = True


Key = tuple[str, str]

_WORKING = pytest.StashKey["dict[Key, Place | None]"]()
"""None for a place that never passed the trial, which therefore shows nothing."""
_LOST = pytest.StashKey[dict[Key, str]]()
_USED = pytest.StashKey["dict[Key, Place]"]()
_WENT_WRONG = pytest.StashKey[bool]()
_DAMAGE = pytest.StashKey[str]()


def _can_be_lost(place: Place | None) -> bool:
    if place is None:
        return False
    from pytest_opverify.backends.installation import is_builtin

    return place.kind != "cpu" or not is_builtin(place._backend)


def pytest_collection_finish(session: pytest.Session) -> None:
    """The hooks below cost every test a little, so they leave a run that has no device."""
    config, cases = session.config, filter(None, map(case_of, session.items))
    if not (has_harness(config) or any(_can_be_lost(case.place) for case in cases)):
        config.pluginmanager.unregister(name=__name__)


def will_use(item: pytest.Item, place: Place) -> None:
    if _can_be_lost(place):
        item.stash.setdefault(_USED, {})[_key(place)] = place
        # The first time it is tried with the set-up, where a time limit holds.
        if _WENT_WRONG in item.stash:
            _meet(item)


def as_it_stands(config: pytest.Config, case: Case) -> Case:
    """The case, with an obstacle if its device has been lost since it was collected."""
    lost = config.stash.get(_LOST, None)
    if not (lost and case.place is not None and _key(case.place) in lost):
        return case
    from pytest_opverify.core.case import Obstacle

    return dataclasses.replace(case, obstacle=Obstacle("broken", lost[_key(case.place)]))


def _key(place: Place) -> Key:
    return place.backend, str(place)


def _meet(item: pytest.Item) -> None:
    working = item.config.stash.setdefault(_WORKING, {})
    for key, place in item.stash.get(_USED, {}).items():
        if key not in working:
            working[key] = None if _fault(place) else place


def _fault(place: Place) -> str:
    from pytest_opverify.backends.installation import try_out

    try:
        return "" if try_out(place) else "data came back changed"
    except Exception as error:
        return describe(error)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    case = case_of(item)
    if case is not None and not case.obstacle and (now := as_it_stands(item.config, case)).obstacle:
        raise _compat.skip_at_test(now.skip_reason)
    item.stash[_WENT_WRONG] = False
    _meet(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    try:
        yield
    finally:
        damage = _examine(item)
    if damage and not item.stash.get(_WENT_WRONG, False):
        pytest.fail(damage, pytrace=False)


def _examine(item: pytest.Item) -> str:
    if _USED not in item.stash:
        return ""
    working = item.config.stash.get(_WORKING, {})
    used = item.stash[_USED]
    del item.stash[_USED]
    faults = {
        key: fault for key in used if (place := working.get(key)) and (fault := _fault(place))
    }
    if not faults:
        return ""
    (_, name), fault = next(iter(faults.items()))
    # Frameworks share a device's context.
    faults |= {k: "lost" for k, p in working.items() if p and k not in faults and _fault(p)}
    for key in faults:
        working[key] = None
        item.config.stash.setdefault(_LOST, {})[key] = (
            f"{item.nodeid} left {key[1]} unusable. With -n1, a new process runs the other cases"
        )
    damage = item.stash[_DAMAGE] = f"the case left {name} unusable: {fault}"
    return damage


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.excinfo is not None and not call.excinfo.errisinstance(pytest.skip.Exception):
        item.stash[_WENT_WRONG] = True
    if call.when == "teardown" and (damage := item.stash.get(_DAMAGE, "")):
        vars(report)["opverify_damage"] = damage
    return report


class Retirement:
    """Ends a worker whose device is lost, so that xdist starts another."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "opverify_damage") and briefing(self._config).get("is_replaceable"):
            # xdist blames a worker's end on the test that it has not finished, so this report
            # goes the other way, and takes the place of that blame.
            hook = self._config.hook.pytest_report_to_serializable
            post(self._config, "retired", hook(config=self._config, report=report))
            os._exit(1)
