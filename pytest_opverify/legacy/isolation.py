"""Runs each test in the settings of its own file, and undoes what a class or a test changes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify.legacy.suite import BACKEND
from pytest_opverify.plugin.collection import UNITTEST_CASE
from pytest_opverify.plugin.marker import MARK

if TYPE_CHECKING:
    from pytest_opverify.legacy.settings import FileSettings

FILES = pytest.StashKey[dict[Path, "FileSettings"]]()
"""Those that were imported with Paddle loaded."""
_WAS_STATIC = pytest.StashKey[bool]()


@pytest.fixture(scope="module", autouse=True)
def _opverify_file_settings(request: pytest.FixtureRequest) -> Iterator[None]:
    found = request.config.stash[FILES].get(request.path)
    with found.in_force() if found else _restored(request):
        yield


@pytest.fixture(scope="class", autouse=True)
def _opverify_class_settings(request: pytest.FixtureRequest) -> Iterator[None]:
    with _restored(request):
        yield


@pytest.fixture(autouse=True)
def _opverify_test_settings(request: pytest.FixtureRequest) -> Iterator[None]:
    with _restored(request):
        if request.config.stash[FILES]:
            request.node.stash[_WAS_STATIC] = not sys.modules["paddle"].in_dynamic_mode()
        yield


def _restored(request: pytest.FixtureRequest) -> contextlib.AbstractContextManager[None]:
    if not request.config.stash[FILES]:
        return contextlib.nullcontext()
    from pytest_opverify.legacy import settings

    return settings.restored()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: Any) -> None:
    """A marked class keeps its file's static mode, unless its marker names a mode."""
    case = item.stash.get(UNITTEST_CASE, None)
    has_modes = any("modes" in mark.kwargs for mark in item.iter_markers(MARK))
    if case and case.backend == BACKEND and item.stash.get(_WAS_STATIC, False) and not has_modes:
        from pytest_opverify.backends.paddle import state

        state.switch(False, case.place.native)
