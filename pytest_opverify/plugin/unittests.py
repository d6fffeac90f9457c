"""Expands marked `unittest.TestCase` classes, which pytest cannot parametrize.

Each case id gets a subclass of its own, so that `setUpClass` and what a test leaves on its class
belong to one case. The subclasses keep the class's name, and the id goes into the tests' names.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify import _compat
from pytest_opverify.plugin.collection import UNITTEST_CASE, cases_for, id_of, marks_of
from pytest_opverify.plugin.fixtures import running_case
from pytest_opverify.plugin.marker import MARK

if TYPE_CHECKING:
    from pytest_opverify.core.case import Case

__tracebackhide__ = True


class _Variant(_compat.UnitTestCase):
    """Some of a class's tests: those of one case id, or those without a marker."""

    tests: dict[str, Case | None]
    """By method. None stands in for cases that the flags have all left out."""
    is_marked = True

    def collect(self) -> Iterator[pytest.Item | pytest.Collector]:
        if not self.is_marked:
            yield from (item for item in super().collect() if item.name in self.tests)
            return
        for plain in super().collect():
            if plain.name in self.tests:
                case = self.tests[plain.name]
                name = f"{plain.name}[{id_of(case)}]"
                # unittest finds a test by its name.
                setattr(self.obj, name, inspect.getattr_static(self.obj, plain.name))
                item: Any = type(plain).from_parent(self, name=name)
                # Set afterwards, since pytest would build the node id from it.
                item.originalname = plain.name
                _compat.reparse_id(item)
                item.stash[UNITTEST_CASE] = case
                for mark in marks_of(case):
                    item.add_marker(mark)
                yield item


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str
) -> Generator[None, Any, Any]:
    found = yield
    return _variants_of(found, collector, name) if _is_marked_unittest(found) else found


def _is_marked_unittest(node: object) -> bool:
    if isinstance(node, list) and len(node) == 1:  # As pytest-asyncio passes it on.
        return _is_marked_unittest(node[0])
    if not isinstance(node, _compat.UnitTestCase):
        return False
    methods = (value for owner in node.obj.__mro__ for value in vars(owner).values())
    own = (getattr(method, "pytestmark", ()) for method in methods if callable(method))
    marks = (mark for found in own if isinstance(found, list) for mark in found)
    return node.get_closest_marker(MARK) is not None or any(mark.name == MARK for mark in marks)


def _variants_of(found: Any, collector: pytest.Collector, name: str) -> list[_Variant]:
    by_id: dict[str | None, dict[str, Case | None]] = {}
    for test in (found[0] if isinstance(found, list) else found).collect():
        assert isinstance(test, pytest.Function)
        if test.get_closest_marker(MARK) is None:
            by_id.setdefault(None, {})[test.name] = None
            continue
        cases: list[Case | None] = [*cases_for(test)]
        for case in cases or [None]:
            by_id.setdefault(id_of(case), {})[test.name] = case
    variants = []
    for case_id, tests in by_id.items():
        variant = _Variant.from_parent(collector, name=name)
        variant.tests, variant.is_marked = tests, case_id is not None
        # Read first, which gives the node the marks of the class.
        plain = variant.obj
        if variant.is_marked:
            variant.obj = _subclass(plain, next(iter(tests.values())))
        variants.append(variant)
    return variants


def _subclass(plain: type, case: Case | None) -> type:
    names = {key: getattr(plain, key) for key in ("__module__", "__qualname__", "__doc__")}
    if case is not None and case.place is not None and case.dtype is not None:
        names |= case.place._backend.unittest_attributes(case.place, case.dtype)
    return types.new_class(plain.__name__, (plain,), exec_body=lambda body: body.update(names))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: Any) -> Generator[None, None, None]:
    if item.stash.get(UNITTEST_CASE, None) is None:
        return (yield)
    running = running_case(item)
    place = running.place
    vars(item.instance).update(place._backend.unittest_attributes(place, running.dtype))
    # Innermost, and so inside pytest's output capture, which a watch may have to redirect in turn.
    with place._watched():
        return (yield)
