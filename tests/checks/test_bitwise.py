"""`bitwise=`: the same bits on every run, and for a row in every batch."""

import itertools

import numpy as np
import pytest

from pytest_opverify import op_case
from pytest_opverify.core.errors import UsageError

pytestmark = op_case(dtypes="float32", places="cpu")


def fails(message):
    return pytest.raises(AssertionError, match=message)


def total(x, backwards=False):
    return np.cumsum(x[:, ::-1] if backwards else x, -1)[:, -1]


def row_sums(x, **attrs):
    return x.sum(-1)


@pytest.mark.parametrize("period", [2, 100])
@op_case(lambda x, turn: total(x, turn()), ref=row_sums, bitwise="repeats")
def test_another_order_now_and_then(op, gen, period):
    x, calls = gen((20, 100)), itertools.count(1)
    op.check(x, turn=lambda: False)
    op.using(bitwise=None).check(x, turn=lambda: next(calls) % period == 0)
    with fails("run .* of the same call gives other bits than the first: output 0 changes"):
        op.check(x, turn=lambda: next(calls) % period == 0)


@pytest.mark.filterwarnings("ignore::pytest_opverify.WeakTestWarning")
@op_case(
    lambda x, turn: -x if turn() else x.copy(),
    ref=lambda x, turn: x,
    bitwise="repeats",
    dtypes=["float32", "bfloat16", "complex64"],
)
def test_nans_are_alike_and_zeros_are_not(op, dtype):
    zeros, calls = np.zeros(3, dtype), itertools.count()
    op.check(np.full_like(zeros, np.nan), turn=lambda: next(calls) % 2)
    with fails("other bits"):
        op.check(zeros, turn=lambda: next(calls) % 2)


@op_case(lambda x, w: x * w[:, None], ref=lambda x, w: x * w[:, None], bitwise="repeats")
def test_the_backward_repeats_too(op, gen):
    def backward(turn):
        return lambda grad, x, w: (grad * w[:, None], total(grad * x, turn()))

    x, w, calls = gen((20, 50)), gen(20), itertools.count()
    op.check_grad(x, w, backward=backward(lambda: False))
    with fails(r"other bits than the first: the gradient of argument 1 \(w\)"):
        op.check_grad(x, w, backward=backward(lambda: next(calls) % 2))


SWITCHES = {
    "alone": lambda rows: np.full(rows, rows == 1),
    "short": lambda rows: np.full(rows, rows == 2),
    "middle": lambda rows: np.full(rows, 16 < rows <= 32),
    "long": lambda rows: np.full(rows, rows > 256),
    "tail": lambda rows: np.arange(rows) >= rows // 4 * 4,
    "first": lambda rows: np.arange(rows) == 0,
}


def switching(x, switch):
    return np.where(switch(len(x)), total(x, backwards=True), total(x))


@pytest.mark.parametrize("name", SWITCHES)
@op_case(switching, ref=row_sums, bitwise="batch")
def test_another_order_in_some_batches(op, gen, name):
    for _ in range(5):
        op.check(gen((3, 33)), switch=lambda rows: False)
        with fails("a row gives other bits as row"):
            op.check(gen((3, 33)), switch=SWITCHES[name])


def layer(x, weight, bias, residual, out, wrong):
    assert residual.shape == out.shape == x.shape
    products = (x[:, None] * weight.T).reshape(-1, len(weight))
    out[...] = total(products, wrong and len(x) > 64).reshape(out.shape) + bias + residual


@op_case(
    layer,
    ref=lambda x, weight, bias, residual, wrong: x @ weight + bias + residual,
    bitwise=["batch", "repeats"],
)
def test_a_square_weight_is_no_batch_and_a_buffer_follows(op, gen):
    arrays = (gen((6, 6)), gen((6, 6)), gen(6), gen((6, 6)))
    op.check(*arrays, out=gen((6, 6)), wrong=False)
    with fails("other bits as row"):
        op.check(*arrays, out=gen((6, 6)), wrong=True)


def lookup(ids, table):
    return {"rows": table[ids], "sum": table[ids].sum(0)}


@op_case(lookup, ref=lambda ids, table: dict(reversed(lookup(ids, table).items())), bitwise="batch")
def test_a_table_and_an_output_without_rows(op, gen):
    op.check(np.array([2, 0, 3, 3]), gen((4, 4)))


def at_most_eight(x):
    assert len(x) <= 8
    return total(x)


@op_case(at_most_eight, ref=row_sums, bitwise="batch")
def test_a_kernel_may_refuse_a_length(op, gen):
    op.check(gen((3, 33)))


@op_case(lambda x: x - x.mean(0), ref=lambda x: x - x.mean(0), bitwise="batch")
def test_no_batch_axis(op, gen):
    with pytest.raises(UsageError, match="has no batch axis"):
        op.check(gen((5, 5)))
    with pytest.raises(UsageError, match="at least two rows"):
        op.check(gen((1, 5)))


@op_case(
    lambda x, y: 2 * x + y,
    ref=lambda x, y: 2 * x + y,
    backends=["torch", "paddle", "jax"],
    bitwise=["batch", "repeats"],
)
def test_right_on_each_framework(op, gen):
    op.check_grad(gen((3, 11)), gen((3, 11)))
