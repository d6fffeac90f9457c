"""These are cases themselves: each runs on the dict store and on a real Paddle scope."""

import numpy as np
import pytest

from pytest_opverify import assert_close, op_case

pytestmark = op_case(backends=["numpy", "paddle"], places="cpu", dtypes="float32", modes="all")


@op_case(dtypes=["float32", "bfloat16", "bool", "complex64"])
@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (2, 3)], ids=str)
def test_round_trip(scope, gen, shape):
    assert list(scope) == []
    scope["x"] = x = gen(shape).T
    assert_close(scope["x"], x, atol=0)


def test_values_are_copied_both_ways(scope):
    scope["x"] = x = np.ones(2, "float32")
    x[0] = 5
    scope["x"][1] = 5
    assert_close(scope["x"], [1, 1])


def test_takes_a_tensor_of_the_place(scope, place, gen):
    x = gen(3)
    scope["x"] = place.tensor(x)
    assert_close(scope["x"], x)


def test_child_scopes(scope):
    scope["a"] = scope["b"] = np.float32(1)
    child = scope.child()
    child["b"] = child["c"] = np.float32(2)
    assert_close([child["a"], child["b"], scope["b"]], [1, 2, 1])
    assert (list(child), list(scope), len(child)) == (["a", "b", "c"], ["a", "b"], 3)
    assert child.parent is scope
    assert "c" not in scope and "c" not in scope.child()
    del child["b"]
    assert_close(child["b"], 1)
    with pytest.raises(KeyError, match="variable of this scope 'a'"):
        del child["a"]


def test_a_missing_variable_lists_the_others(scope):
    scope["Out"] = np.ones(1)
    with pytest.raises(KeyError, match=r"unknown variable 'out'.*Valid choices: Out"):
        scope["out"]


@pytest.mark.parametrize("value", ["text", [1.0], None, np.array(["a"])], ids=repr)
def test_a_variable_must_be_an_array(scope, value):
    with pytest.raises(TypeError, match="the variable 'x' must"):
        scope["x"] = value
    assert "x" not in scope


def test_a_failure_calls_a_variable_by_its_name(scope):
    scope["Out"] = np.ones(2)
    with pytest.raises(AssertionError, match=r"float32.*: Out has shape \(2,\), expected \(3,\)"):
        assert_close(scope["Out"], np.ones(3))


def test_tensor_array(scope, gen):
    a, b, c = gen(2), gen((3, 1)), gen(())
    array = scope.tensor_array("items")
    assert len(array) == 0
    array.append(a)
    array.append(b)
    array[-1] = c
    assert len(scope.child()["items"]) == 2
    assert_close([array[0], array[1]], [a, c])
    assert_close(array[::-1], [c, a])
    assert_close(scope.tensor_array("more", (b, a)), [b, a])
    for index in (2, -3):
        with pytest.raises(IndexError, match="has 2 items"):
            array[index]
        with pytest.raises(IndexError, match="has 2 items"):
            array[index] = a


@pytest.mark.parametrize(
    "items", ["text", "", ["text"], [np.ones(1), [np.ones(1)]], np.ones((2, 2)), 0], ids=repr
)
def test_a_tensor_array_starts_from_a_flat_list(scope, items):
    array = scope.tensor_array("items", [np.float32(1)])
    with pytest.raises(TypeError, match="the tensor array 'items'"):
        scope.tensor_array("items", items)
    with pytest.raises(TypeError, match="an item of the tensor array"):
        array.append([np.ones(1)])
    assert_close(array, [1])


def test_a_variable_can_change_its_kind(scope, gen):
    x = gen(2)
    array = scope.tensor_array("v", [x])
    scope["v"] = x
    assert_close(scope["v"], x)
    with pytest.raises(KeyError, match="deleted or replaced"):
        array.append(x)
    assert_close(scope.tensor_array("v", [x, x]), [x, x])
