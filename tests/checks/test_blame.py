"""A kernel must leave its inputs alone, and a reference answers for its own faults."""

import numpy as np
import pytest

from pytest_opverify import assert_close, op_case

pytestmark = op_case(places="cpu", dtypes="float32")
MUTABLE = "numpy, torch, paddle"


def fails(message, kind=AssertionError):
    return pytest.raises(kind, match=message)


def add_into(x, y, *, scale=None):
    y[0] = y[0] + x[0]
    return y


@op_case(add_into, ref=lambda x, y: np.append(x[0] + y[0], y[1:]), backends=MUTABLE)
def test_a_changed_input_fails_although_the_result_is_right(op, gen):
    message = r"changed argument 1 \(y\): 1 of 3 elements, the first at \(0,\).*inplace=1"
    for check in (op.check, op.explore, op.check_grad):
        with fails(message):
            check(gen(3), gen(3))
    with fails("changed argument 'y'"):
        op.check(gen(3), y=gen(3), expect=np.ones(3))
    with fails(message):
        op.check(gen(3), op.place.tensor(gen(3)))


@op_case(add_into, ref=add_into, backends=MUTABLE, inplace="y")
@op_case(inplace=[1])
def test_unless_the_case_declares_it(op, gen):
    op.check(gen(3), gen(3))
    op.check(gen(3), y=gen(3))


@op_case(add_into, ref=add_into, inplace=True)
def test_a_declaration_covers_only_its_own_argument(op, gen):
    with fails("changed argument 1"):
        op.check(gen(3), gen(3))


@op_case(add_into, ref=add_into, inplace="scale")
def test_a_declaration_must_name_an_array(op, gen):
    with fails(r"inplace.* names 'scale'.*argument 0 \(x\), argument 1 \(y\)", ValueError):
        op.check(gen(3), gen(3), scale=2)


@op_case("add_", ref=np.add, backends="paddle")
@op_case("aten::add_.Tensor", ref=np.add, backends="torch")
def test_a_trailing_underscore_declares_the_first(op, gen):
    op.check(gen(3), gen(3))


@op_case("relu", ref=lambda x, inplace: np.maximum(x, 0), backends="torch")
def test_and_so_does_an_inplace_attribute(op, gen):
    op.check(gen(9), inplace=True)


@op_case("add", ref=np.add, backends="numpy, torch")
@op_case(ref=lambda x, y: x + y)
def test_out_is_always_a_buffer(op, gen):
    op.check(gen(3), gen(3), out=gen(3))


def fill(x, target):
    target[...] = 2 * x


@op_case(fill, ref=fill, inplace="target")
@op_case(ref=lambda x, target: 2 * x)
def test_a_kernel_that_returns_nothing_is_judged_by_its_buffer(op, gen):
    op.check(gen(3), gen(3))
    with fails("differs"):
        op.check(gen(3), gen(3), expect=np.zeros(3))


@op_case(lambda x: np.abs(x, out=x), ref=np.abs)
def test_the_sign_of_a_zero_counts_and_a_nan_is_no_change(op):
    op.check(np.array([np.nan, 1]))
    with fails("a zero has changed its sign"):
        op.check(np.array([-0.0, 1]))


@op_case("increment", ref=lambda x: x + 1, backends="paddle", modes="all")
def test_a_static_program_is_watched_too(op, gen):
    with fails("changed argument 0"):
        op.check(gen(1))


@op_case(add_into)
def test_a_plain_call_is_no_check(op):
    assert_close(op(np.ones(1), np.ones(1)), [2])


@pytest.mark.parametrize(
    ("ref", "message"),
    [
        ("lambda x: x.nothing", "the reference raised AttributeError"),
        ("lambda: 1", "the reference raised TypeError"),
        ("lambda x: np.sin(x, out=x)", "the reference changed argument 0"),
        ("lambda x: (np.sin(x), x)", "the reference returns another number of outputs"),
        ("lambda x: None", "the reference returns another number of outputs"),
        ("lambda x: np.random.rand(*x.shape)", "the reference gave two different results"),
    ],
)
def test_a_reference_is_blamed_for_its_own_faults(project, ref, message):
    project.write(
        f"""
        @op_case(np.sin, ref={ref}, dtypes="float32")
        @pytest.mark.parametrize("method", ["check", "explore", "check_grad"])
        def test_it(op, gen, method): getattr(op, method)(gen(4))
        """
    )
    run = project.run("--op-place=cpu")
    assert (run.code, run.rows) == (1, {"sin numpy cpu": "bad reference float32"})
    assert run.text.count(f"Fault: sin on numpy cpu, float32: {message}") >= 3
