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
from _pytest.unittest import UnitTestCase

from pytest_opverify.plugin.collection import UNITTEST_CASE, cases_for, id_of, marks_of
from pytest_opverify.plugin.marker import MARK, is_marked_unittest
from pytest_opverify.plugin.runner import running_case

if TYPE_CHECKING:
    from pytest_opverify.core.case import Case
    from pytest_opverify.core.dtypes import DType
    from pytest_opverify.core.place import Place

__tracebackhide__ = True


class _Variant(UnitTestCase):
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
                if hasattr(item, "_id"):
                    # pytest 9.2 compares ids by their parts, and `--lf` parses the stored ones.
                    item._id = item._id.parse(item.nodeid)
                item.stash[UNITTEST_CASE] = case
                for mark in marks_of(case):
                    item.add_marker(mark)
                yield item


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str
) -> Generator[None, Any, Any]:
    found = yield
    return variants_of(found, collector, name) if is_marked_unittest(found) else found


def variants_of(found: Any, collector: pytest.Collector, name: str) -> list[_Variant]:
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
        names |= case_attributes(case.place, case.dtype)
    return types.new_class(plain.__name__, (plain,), exec_body=lambda body: body.update(names))


def case_attributes(place: Place, dtype: DType) -> dict[str, Any]:
    backend = place._backend
    return {
        "place": backend._as_both(place),
        "dtype": dtype,
        "in_type": backend._scalar_type(dtype),
        "in_type_str": dtype.name,
    }


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: Any) -> Generator[None, None, None]:
    if item.stash.get(UNITTEST_CASE, None) is None:
        return (yield)
    running = running_case(item)
    vars(item.instance).update(case_attributes(running.place, running.dtype))
    # Innermost, and so inside pytest's output capture, which a watch may have to redirect in turn.
    with running.place._watched():
        return (yield)
