"""Runs each test in the settings of its own file, and undoes what a file or a test changes.

Under unittest a test may count on the mode that an earlier one of its file has left. So what such a
test changes stays until the file ends, unless the test has failed or skipped halfway.
"""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify import _compat
from pytest_opverify.legacy.collecting import is_unittest
from pytest_opverify.legacy.ledger import names_its_modes
from pytest_opverify.legacy.suite import BACKEND
from pytest_opverify.plugin.collection import UNITTEST_CASE, case_of

if TYPE_CHECKING:
    from pytest_opverify.legacy.settings import FileSettings

FILES = pytest.StashKey[dict[Path, "FileSettings"]]()
"""Those that were imported with Paddle loaded."""
_WAS_STATIC = pytest.StashKey[bool]()
_RAN_THROUGH = pytest.StashKey[bool]()


@pytest.fixture(scope="module", autouse=True)
def _opverify_file_settings(request: pytest.FixtureRequest) -> Iterator[None]:
    found = request.config.stash[FILES].get(request.path)
    with found.in_force() if found else _restored(request):
        yield


@pytest.fixture(scope="class", autouse=True)
def _opverify_class_settings(request: pytest.FixtureRequest) -> Iterator[None]:
    with contextlib.nullcontext() if is_unittest(request.node) else _restored(request):
        yield


@pytest.fixture(autouse=True)
def _opverify_test_settings(request: pytest.FixtureRequest) -> Iterator[None]:
    if not request.config.stash[FILES]:
        yield
        return
    from pytest_opverify.legacy import settings

    item, before = request.node, settings.current()
    item.stash[_WAS_STATIC] = not before["eager"]
    children = multiprocessing.active_children()
    is_old = is_unittest(item) and not case_of(item) and "ml_dtypes" not in vars(item.module)
    with settings.without_extra_dtypes() if is_old else contextlib.nullcontext():
        yield
    if not (is_unittest(item) and item.stash.get(_RAN_THROUGH, False)):
        settings.apply(before)
        # Those of a test for several cards may wait for ever, and the run would wait for them.
        for child in set(multiprocessing.active_children()) - {*children} if is_old else ():
            child.kill()


def _restored(request: pytest.FixtureRequest) -> contextlib.AbstractContextManager[None]:
    if not request.config.stash[FILES]:
        return contextlib.nullcontext()
    from pytest_opverify.legacy import settings

    return settings.restored()


@pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_runtest_call")
def pytest_runtest_call_to_its_end(item: pytest.Item) -> Generator[None, None, None]:
    result = yield
    item.stash[_RAN_THROUGH] = not _compat.unittest_has_ended(item)
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: Any) -> None:
    """A marked class keeps its file's static mode, unless its marker names a mode."""
    case = item.stash.get(UNITTEST_CASE, None)
    is_kept = item.stash.get(_WAS_STATIC, False) and not names_its_modes(item)
    if case and case.backend == BACKEND and is_kept:
        from pytest_opverify.backends.paddle import state

        state.switch(False, case.place.native)
