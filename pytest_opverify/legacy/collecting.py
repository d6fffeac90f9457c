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
    if isinstance(found, pytest.Class) and _needs_a_test_case(obj):
        if any(issubclass(derived, unittest.TestCase) for derived in _derived(obj)):
            return []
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


def _needs_a_test_case(cls: type) -> bool:
    """A plain class whose tests call methods that only a base class could give them."""
    if issubclass(cls, unittest.TestCase):
        return False
    tests = (f for name, f in inspect.getmembers(cls, inspect.isfunction) if name[:4] == "test")
    steps = (itertools.pairwise(instructions(test.__code__)) for test in tests)
    used = {str(b.argval) for pairs in steps for a, b in pairs if a.argval == "self"}
    return any(_OF_A_TEST_CASE.match(name) and not hasattr(cls, name) for name in used)


def _derived(cls: type) -> list[type]:
    direct: list[type] = type.__subclasses__(cls)
    return [found for child in direct for found in (child, *_derived(child))]
