"""The hooks that a `conftest.py` or a plugin can implement.

A hook in a directory's `conftest.py` applies to the tests in that directory only.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_opverify.core.backend import Backend, Place
    from pytest_opverify.core.dtypes import DType


@pytest.hookspec
def pytest_opverify_backends(config: pytest.Config) -> Iterable[Backend] | None:
    """Return the backends that this plugin adds.

    Called once per process, when the first `@op_case` test is collected. Leave importing the
    framework to `Backend.load`.
    """


@pytest.hookspec
def pytest_opverify_results(config: pytest.Config, report: dict[str, Any]) -> None:
    """Receive what `--op-report=FILE.json` would hold, once, when the run has ended.

    Implement it in a plugin, or in a `conftest.py` that pytest loads at its start.
    """


@pytest.hookspec
def pytest_opverify_spellings(backend: str) -> Mapping[str, object] | None:
    """Return how the backend of that name spells the operators of the catalog.

    A value is a name, a function, a `pytest_opverify.catalog.Spelling`, or None for an operator
    that the backend lacks. These entries replace those of the built-in table. It is called once
    the backend is loaded. Return None for a backend that is not yours.
    """


@pytest.hookspec(firstresult=True)
def pytest_opverify_dtypes(op: str | Callable[..., Any], place: Place) -> Iterable[object] | None:
    """Return the dtypes in which `op` has a kernel on `place`, in place of the backend's answer.

    `op` is the name or the callable that the case gives. Return None to leave the answer to the
    next plugin, and in the end to the backend.
    """


@pytest.hookspec(firstresult=True)
def pytest_opverify_tolerance(
    op: str | Callable[..., Any], place: Place, dtype: DType
) -> Mapping[str, float] | None:
    """Return `{"rtol": ..., "atol": ...}` to replace the automatic tolerance of one case.

    A bound that is left out is zero. It is not asked where the marker states a tolerance. Return
    None to leave the answer to the next plugin, and in the end to the automatic tolerance.
    """
