"""`op.run` on plain functions."""

import numpy as np
import pytest

from pytest_opverify import assert_close, op_case

pytestmark = op_case(places="cpu", dtypes="float32")


def affine(x, bias=None, *, scale=1.0):
    return x * scale if bias is None else x * scale + bias


@op_case(affine, backends=["numpy", "paddle"], modes="all")
def test_optional_input_and_attribute(op, scope, gen):
    scope["a"], scope["b"] = a, b = gen(3), gen(3)
    op.run(scope, inputs={"x": "a", "bias": None}, outputs={"Out": "y"}, attrs={"scale": 2.0})
    assert_close(scope["y"], 2 * a)
    op.run(scope, inputs={"bias": "b", "x": "y"}, outputs={"Out": "y"})
    assert_close(scope["y"], 2 * a + b)


@op_case(affine)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": {}}, r"missing the required input slot 'x'.*x, bias \(optional\)"),
        ({"inputs": {"X": "a"}}, "unknown input slot 'X'.*Valid choices: x, bias, scale"),
        ({"attrs": {"scal": 2}}, "unknown attribute 'scal'.*Valid choices: bias, scale"),
        ({"attrs": {"x": 2}}, "'x' is given both"),
        ({"attrs": ["x"]}, "attrs is a dict"),
        ({"inputs": {"x": "b"}}, "unknown variable 'b'.*Valid choices: a"),
        ({"inputs": {"x": np.ones(1)}}, "Put the data in the scope first"),
        ({"inputs": ["a"]}, "inputs is a dict"),
        ({"outputs": {}}, "needs an output slot"),
    ],
)
def test_bad_arguments(op, scope, gen, arguments, message):
    scope["a"] = gen(2)
    with pytest.raises(ValueError, match=message):
        op.run(scope, **{"inputs": {"x": "a"}, "outputs": {"Out": "y"}, **arguments})
    assert list(scope) == ["a"]


@op_case(np.meshgrid)
def test_list_slots(op, scope, gen):
    scope["a"], scope["b"] = a, b = gen(2), gen(3)
    op.run(scope, {"xi": ["a", "b"]}, {"Out": ["A", "B"]}, {"indexing": "ij"})
    assert_close([scope["A"], scope["B"]], np.meshgrid(a, b, indexing="ij"))
    with pytest.raises(AssertionError, match="2 outputs for the 1 variables"):
        op.run(scope, {"xi": ["a", "b"]}, {"Out": ["A"]})


@op_case(lambda items: items[::-1])
def test_tensor_arrays_go_in_and_out(op, scope, gen):
    items = [gen(1), gen(2)]
    scope.tensor_array("in", items)
    op.run(scope, {"items": "in"}, {"Out": "out"})
    assert_close(scope["out"], items[::-1])


@op_case(np.ones)
def test_no_input_and_a_stale_output_in_the_parent(op, scope, dtype):
    scope["y"] = np.zeros(5, "int8")
    op.run(scope.child(), outputs={"Out": "y"}, attrs={"shape": 2, "dtype": dtype})
    assert_close(scope["y"], np.ones(2, dtype))


def accumulate(x, total):
    total += x


@op_case(accumulate)
def test_a_prefilled_output_is_passed_as_the_buffer(op, scope, gen):
    scope["x"] = x = gen(3)
    with pytest.raises(ValueError, match="missing the required input slot 'total'"):
        op.run(scope, {"x": "x"}, {"total": "t"})
    scope["t"] = t = gen(3)
    op.run(scope, {"x": "x"}, {"total": "t"})
    assert_close(scope["t"], t + x)


@op_case(np.subtract)
def test_a_ufunc(op, scope, gen):
    scope["a"], scope["b"], scope["y"] = a, b, _ = gen(3), gen(3), gen(3)
    op.run(scope, {"x2": "b", "x1": "a"}, {"out": "y"})
    assert_close(scope["y"], a - b)


@op_case(lambda x: {"low": x.min(), "high": x.max()})
def test_a_dict_result_goes_by_key(op, scope, gen):
    scope["x"] = x = gen(3)
    op.run(scope, {"x": "x"}, {"high": "h"})
    assert_close(scope["h"], x.max())
    with pytest.raises(ValueError, match=r"unknown output slot 'hi'.*low, high"):
        op.run(scope, {"x": "x"}, {"hi": "h"})


@op_case(lambda x: (x.min(), x.max()))
def test_a_tuple_result_goes_in_order(op, scope, gen):
    scope["x"] = x = gen(3)
    op.run(scope, {"x": "x"}, {"Low": "l", "High": "h"})
    assert_close([scope["l"], scope["h"]], [x.min(), x.max()])
    with pytest.raises(AssertionError, match="returned 2 outputs for the output slots A, B, C"):
        op.run(scope, {"x": "x"}, {"A": "a", "B": "b", "C": "c"})


@op_case(lambda x: None)
def test_a_function_that_gives_nothing(op, scope, gen):
    scope["x"] = scope["y"] = gen(3)
    with pytest.raises(ValueError, match="returned nothing"):
        op.run(scope, {"x": "x"}, {"Out": "y"})
