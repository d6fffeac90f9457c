"""A scope holds variables on the place, for one case."""

from __future__ import annotations

import pytest

from pytest_opverify import Gen, Scope, assert_close, op_case

pytestmark = op_case(backends="all")


def test_variables(scope: Scope, gen: Gen) -> None:
    first, second, nothing = gen((2, 3)), gen(()), gen((0, 2))
    scope["x"], scope["y"] = first, nothing
    assert_close([scope["x"], scope["y"]], [first, nothing], atol=0)
    scope["x"] = second
    assert_close(scope["x"], second, atol=0)
    del scope["y"]
    assert list(scope) == ["x"]


def test_child_scope(scope: Scope, gen: Gen) -> None:
    outer, inner = gen(3), gen(4)
    scope["x"] = scope["y"] = outer
    child = scope.child()
    child["y"] = child["z"] = inner
    assert_close([child["x"], child["y"], scope["y"]], [outer, inner, outer], atol=0)
    assert "z" not in scope


def test_tensor_array(scope: Scope, gen: Gen) -> None:
    items = [gen(2), gen((1, 3)), gen(5)]
    array = scope.tensor_array("steps", [gen(1), items[1]])
    array[0] = items[0]
    array.append(items[2])
    assert_close(scope["steps"], items, atol=0)


@pytest.mark.parametrize("turn", [1, 2])
def test_scope_starts_empty(scope: Scope, gen: Gen, turn: int) -> None:
    assert list(scope) == []
    scope["left_behind"] = value = gen(3)
    assert_close(scope["left_behind"], value, atol=0)
