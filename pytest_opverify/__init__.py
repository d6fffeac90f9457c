"""Verifies tensor operators on every place and in every dtype.

PYTEST_DONT_REWRITE: a conftest may import this package before pytest loads it as a plugin.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from pytest_opverify.plugin.marker import op_case
from pytest_opverify.startup import (  # noqa: F401
    pytest_addhooks,
    pytest_addoption,
    pytest_cmdline_main,
    pytest_configure,
    pytest_exception_interact,
    pytest_load_initial_conftests,
    pytest_make_collect_report,
)

__all__ = [
    "Backend",
    "Gen",
    "Op",
    "Place",
    "PlaceUnavailable",
    "Scope",
    "TensorArray",
    "WeakTestWarning",
    "assert_close",
    "load_failure",
    "op_case",
    "record",
]

# A project without `@op_case` should pay for none of these, least of all for NumPy.
_LAZY = {
    "Backend": "core.backend",
    "Gen": "core.data",
    "Op": "op",
    "Place": "core.backend",
    "PlaceUnavailable": "core.errors",
    "Scope": "core.scope",
    "TensorArray": "core.scope",
    "WeakTestWarning": "core.errors",
    "assert_close": "assertion",
    "load_failure": "report.failures",
    "record": "replay.recorder",
}

if TYPE_CHECKING:
    from pytest_opverify.assertion import assert_close
    from pytest_opverify.core.backend import Backend, Place
    from pytest_opverify.core.data import Gen
    from pytest_opverify.core.errors import PlaceUnavailable, WeakTestWarning
    from pytest_opverify.core.scope import Scope, TensorArray
    from pytest_opverify.op import Op
    from pytest_opverify.replay.recorder import record
    from pytest_opverify.report.failures import load_failure
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
