"""`op(...)` and `op.check`, as cases on the numpy backend."""

import collections

import numpy as np
import pytest

from pytest_opverify import assert_close, op_case

pytestmark = op_case(places="cpu", dtypes="float32")


def identity(*args, **attrs):
    return args, attrs


def fails(message, kind=AssertionError):
    return pytest.raises(kind, match=message)


@op_case(identity)
def test_containers_pass_both_ways(op, gen):
    x = gen(2)
    Point = collections.namedtuple("Point", "x")
    args, attrs = op([x, (x,)], {"k": x}, Point(x), self=x, n=3, shape=(1, 2))
    assert_close(args, ([x, (x,)], {"k": x}, [x]))
    assert [type(arg) for arg in args] == [list, dict, Point]
    assert (attrs["n"], attrs["shape"]) == (3, (1, 2))


@op_case(identity, dtypes="float16")
def test_floating_arrays_are_rounded_unless_gen_was_asked_for_their_dtype(op, gen):
    args, _ = op(np.array([0.1]), gen(1, dtype="float32"), np.arange(1), np.array([1j]))
    assert [arg.dtype.name for arg in args] == ["float16", "float32", "int64", "complex64"]


def widened(x, n, *, weights):
    assert (x.dtype, n.dtype, weights[0].dtype) == ("float64", "int8", "float64")
    assert x[0] == float(np.float16(0.1))
    return x


@op_case(lambda x, n, weights: x, ref=widened, dtypes="float16")
def test_the_reference_gets_the_rounded_values_as_float64(op, gen):
    op.check(np.array([0.1]), np.ones(1, "int8"), weights=[gen(1)])


def negate_in_place(x):
    x *= -1
    return x


@op_case(negate_in_place, ref=negate_in_place, dtypes=["float64", "int8"], inplace="x")
def test_neither_side_sees_the_others_writes(op, gen):
    x = gen(3)
    before = x.copy()
    op.check(x)
    assert_close(x, before)


@op_case(np.negative, ref=np.positive)
def test_expect_comes_before_the_reference(op):
    op.check(np.ones(2), expect=-np.ones(2))
    op.check(np.zeros(()), expect=0)
    with fails("differs in 2 of 2"):
        op.check(np.ones(2))


@op_case(np.square, ref=np.square, dtypes="float16")
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_result_that_overflows_the_dtype_is_infinite(op):
    op.check(np.array([300.0, 1e-5]))


@op_case(lambda x: x.astype("float64"), ref=lambda x: x)
def test_a_floating_output_must_have_the_cases_dtype(op, gen):
    with fails(r"has dtype float64, expected float32.*out_dtype='float64'"):
        op.check(gen(2))
    with fails("has dtype float64, expected float32"):
        op.check(np.ones(1), expect=[1.0])


@op_case(lambda x: np.argmax(x).astype("int32"), ref=np.argmax)
def test_any_other_output_must_have_the_references_dtype(op, gen):
    with fails("has dtype int32, expected int64"):
        op.check(gen(4))


@op_case(np.abs, ref=np.abs, dtypes="complex64")
def test_a_real_output_of_a_complex_case_has_its_precision(op, gen):
    op.check(gen(4))


@op_case(
    lambda x: (x.max(), np.int32(x.argmax())),
    ref=lambda x: (x.max(), x.argmax()),
    out_dtype=[None, "int32"],
)
def test_out_dtype_by_output(op, gen):
    op.check(gen(4))


@op_case(lambda x: x.astype("int8"), ref=lambda x: x, out_dtype="int8")
def test_out_dtype_never_truncates_the_reference(op):
    op.check(np.array([2.0]))
    with fails("do not fit out_dtype='int8'", ValueError):
        op.check(np.array([2.5]))


@op_case(np.negative, ref=np.negative, out_dtype=["float32", "float32"])
def test_out_dtype_of_the_wrong_length(op, gen):
    with fails("lists 2 dtypes for 1 outputs", ValueError):
        op.check(gen(2))


@op_case(lambda x: x + 0.01, ref=lambda x: x, atol=0.02, dtypes="floating")
def test_a_stated_tolerance_is_used(op, gen):
    op.check(gen(5))


@op_case(lambda x: None, ref=lambda x: None)
@op_case(lambda x: [], ref=lambda x: ())
def test_no_output_is_no_pass(op, gen):
    with fails("nothing was compared"):
        op.check(gen(2))


@op_case(lambda x: [x], ref=lambda x: [x, x])
def test_a_missing_output(op, gen):
    with fails("output has 1 items, expected 2"):
        op.check(gen(2))
