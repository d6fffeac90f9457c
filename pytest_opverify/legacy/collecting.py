"""Collects an old file as unittest would: the same tests, in the same order."""

from __future__ import annotations

import inspect
import itertools
import re
import unittest
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_opverify import _compat
from pytest_opverify.legacy.imports import SUPPLIED
from pytest_opverify.plugin.runtest import instructions

_HAS_TESTS = re.compile(rb"^(async def test|def test|class Test)", re.MULTILINE)
_OF_A_TEST_CASE = re.compile("assert[A-Z]|check_(output|grad)")


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    # The name of a project's own `op_test.py` makes it look like a test file.
    is_harness = collection_path.suffix == ".py" and collection_path.stem in SUPPLIED
    if is_harness and collection_path.stem.endswith("_test") and collection_path.is_file():
        return None if _HAS_TESTS.search(collection_path.read_bytes()) else True
    return None


# Outermost, since a marked class is expanded over the tests that it has by then.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, obj: Any
) -> Generator[None, Any, Any]:
    # Python 3 ignores this way of naming a metaclass, which would leave the class no test.
    meta: Any = getattr(obj, "__metaclass__", None) if isinstance(obj, type) else None
    if hasattr(meta, "_add_test"):
        meta._add_test(obj)
    found = yield
    if not found or not isinstance(collector, pytest.Module):
        return found
    if isinstance(found, list):
        return [node for node in found if not _is_helper(node)]
    lacking = _lacking_members(obj) if isinstance(found, pytest.Class) else set()
    if lacking and any(issubclass(derived, unittest.TestCase) for derived in _derived(obj)):
        return []
    if any(map(_OF_A_TEST_CASE.match, lacking)):
        reason = "it derives from no OpTest or TestCase, so its tests have never run"
        found.add_marker(pytest.mark.skip(reason=reason))
    return found


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    try:
        return (yield)
    except SystemExit as error:  # pytest would end the whole run.
        reason = f"the file called exit({error.code!r}) as it was imported"
        if error.code:
            return pytest.CollectReport(collector.nodeid, "failed", reason, [])
        where = (str(collector.path), 1, f"Skipped: {reason}")
        return pytest.CollectReport(collector.nodeid, "skipped", where, [])


def is_unittest(node: Any) -> bool:
    return issubclass(getattr(node, "cls", None) or object, unittest.TestCase)


def unittest_order(node: pytest.Item | pytest.Collector) -> str:
    """Classes by name, since one may count on the mode that another has left. Other tests first."""
    return node.name if is_unittest(node) else ""


def _is_helper(node: Any) -> bool:
    """A function `test_*` that the file calls by itself, with arguments that are no fixtures."""
    if not isinstance(node, pytest.Function) or hasattr(node, "callspec"):
        return False
    if not _compat.lacks_a_fixture(node):
        return False
    return len(re.findall(rb"\b%b\b" % re.escape(node.name.encode()), node.path.read_bytes())) > 1


def _lacking_members(cls: type) -> set[str]:
    """Those that the tests of a plain class use, and that only another class could give them."""
    if issubclass(cls, unittest.TestCase) or hasattr(cls, "setup_method"):
        return set()
    tests = (f for name, f in inspect.getmembers(cls, inspect.isfunction) if name[:4] == "test")
    steps = (itertools.pairwise(instructions(test.__code__)) for test in tests)
    used = (b for pairs in steps for a, b in pairs if a.argval == "self")
    read = {str(step.argval) for step in used if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    return {name for name in read if not hasattr(cls, name)}


def _derived(cls: type) -> list[type]:
    direct: list[type] = type.__subclasses__(cls)
    return [found for child in direct for found in (child, *_derived(child))]
