"""Each kind of fault that gets reported against kernels is found from an ordinary example."""

import itertools
import re

import numpy as np
import pytest

from pytest_opverify import op_case

pytestmark = op_case(places="cpu", dtypes="float32")


def found_in(family, op, *args, **attrs):
    with pytest.raises(AssertionError) as error:
        op.explore(*args, **attrs)
    assert re.search(rf"failed: .*\b{family}\b", str(error.value)), error.value
    return str(error.value)


def leftover_matmul(a, b):
    out = np.empty((len(a), b.shape[1]), a.dtype)
    return np.matmul(a, b, out=out) if len(b) else out


@op_case(leftover_matmul, ref=np.matmul)
def test_an_empty_axis_leaves_memory_as_it_was(op, gen):
    found_in("empty", op, gen((4, 3)), gen((3, 4)))


def ignoring_offset(x, y):
    from_the_start = y if y.base is None else np.ndarray(y.shape, y.dtype, y.base, 0, y.strides)
    return x * from_the_start


@op_case(ignoring_offset, ref=np.multiply)
def test_a_view_with_an_offset(op, gen):
    found_in("offset", op, gen(4), gen(4))


def step_on_a_copy(weight, grad):
    packed = np.asarray(weight, order="C")
    packed -= grad
    return packed


def step_in_storage_order(weight, grad):
    weight.ravel("K")[:] -= grad.ravel()


@op_case(step_on_a_copy, ref=lambda weight, grad: weight - grad, inplace="weight")
@op_case(step_in_storage_order, ref=lambda weight, grad: weight - grad, inplace="weight")
def test_a_transposed_in_place_operand(op, gen):
    found_in("transposed", op, gen((3, 4)), gen((3, 4)))


def in_the_body(vector, scalar):
    def kernel(*arrays):
        result = np.array(scalar(*arrays))
        end = result.size // 8 * 8
        result.reshape(-1)[:end] = np.reshape(vector(*arrays), -1)[:end]
        return result

    return kernel


def quotient_fmod(x, y):
    return np.where(np.isinf(x / y) & np.isfinite(x) & (y != 0), np.nan, np.fmod(x, y))


@op_case(in_the_body(quotient_fmod, np.fmod), ref=np.fmod, dtypes="float64")
def test_a_vector_body_against_the_scalar_tail(op, gen):
    assert "(8,)" in found_in("extremes", op, gen(3), gen(3))


@op_case(in_the_body(lambda x: np.where(np.isinf(x), np.nan, np.sqrt(x)), np.sqrt), ref=np.sqrt)
def test_infinity_in_the_vector_body(op, gen):
    assert "op.check(np.full((8,), np.inf, op.dtype))" in found_in("inf", op, gen(3, low=0))


@op_case(lambda y, x: np.arctan2(y + 0, x), ref=np.arctan2)
def test_negative_zero(op, gen):
    assert "-0.0" in found_in("signed-zeros", op, gen(5), gen(5))


@op_case(lambda x, y: (x - np.fmod(x, y)) // y, ref=np.floor_divide, dtypes="int32")
def test_negative_integers(op, gen):
    found_in("negative", op, gen(5, low=1), gen(5, low=1))


@op_case(lambda x, y: (x.astype("float64") ** y).astype(x.dtype), ref=np.power, dtypes="int64")
def test_integers_through_floats(op, gen):
    found_in("large-integers", op, gen(5, 1, 5), gen(5, 1, 4))


@op_case(
    lambda x: x.view("int8").astype("float32"), ref=lambda x: x.astype("float32"), dtypes="uint8"
)
def test_unsigned_as_signed(op, gen):
    found_in("extremes", op, gen(5))


def gemm(a, b, c, beta):
    c[...] = a @ b + beta * c


@op_case(gemm, ref=lambda a, b, c, beta: a @ b + beta * c, inplace="c")
def test_a_stale_output(op, gen):
    found_in("poison", op, gen((2, 3)), gen((3, 4)), gen((2, 4)), beta=0)
    op.explore(gen((2, 3)), gen((3, 4)), gen((2, 4)), beta=0.5)


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.cumsum(-1)[..., -1:]


@op_case(softmax, ref=softmax, dtypes="bfloat16")
def test_a_half_precision_accumulator(op, gen):
    found_in("blocks", op, gen((2, 4)))


def log_softmax(x, least=-np.inf):
    shifted = np.maximum(x - x.max(-1, keepdims=True), least)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@op_case(lambda x: log_softmax(x, -64), ref=log_softmax)
@op_case(
    lambda x: log_softmax(x, -64), ref=lambda x: np.log(np.exp(x) / np.exp(x).sum(-1)[:, None])
)
def test_a_wide_range(op, gen):
    found_in("large", op, gen((2, 5)))


@op_case(np.sin, ref=np.sin)
def test_a_backward_that_overwrites_its_input(op, gen):
    with pytest.raises(AssertionError, match="the backward changed its incoming gradient"):
        op.check_grad(gen(5), backward=lambda grad, x: np.multiply(grad, np.cos(x), out=grad))


@op_case(np.prod, ref=np.prod)
def test_a_gradient_at_zero(op, gen):
    found_in("gradients", op, gen(3, 1, 2), backward=lambda grad, x: grad * x.prod() / x)


@op_case(np.add, ref=np.add)
def test_a_broadcast_gradient(op, gen):
    with pytest.raises(AssertionError, match=r"the gradient of argument 0.* is wrong"):
        op.check_grad(gen((3, 1, 2)), gen((3, 4, 2)), backward=lambda g, x, y: (g[:, :1], g))


@pytest.mark.parametrize(
    ("is_misread", "layout"),
    [(lambda g: 0 in g.strides, "stride 0"), (lambda g: g.strides[-1] == 8, "sliced view")],
)
@op_case(np.negative, ref=np.negative)
def test_a_strided_incoming_gradient(op, gen, is_misread, layout):
    def backward(grad, x):
        packed = np.lib.stride_tricks.as_strided(grad, strides=x.strides)
        return -(packed if is_misread(grad) else grad)

    with pytest.raises(AssertionError, match=f"is wrong in .* {layout}"):
        op.check_grad(gen((3, 4)), backward=backward)


RUNS = {}


def racy_sum(x):
    """Every third run on the same long rows loses a warp's share."""
    run = next(RUNS.setdefault(x.tobytes(), itertools.count(1)))
    return x[:, 32:].sum(-1) if x.shape[1] > 64 and run % 3 == 0 else x.sum(-1)


@op_case(racy_sum, ref=lambda x: x.sum(-1))
def test_a_race(op, gen):
    RUNS.clear()
    assert "of the same call" in found_in("repeats", op, gen((2, 8)), skip="layouts")


def agrees_with_its_reproducer(op, is_faulty, family, *args, **attrs):
    """The fault depends on the release and the CPU, so a direct call says whether it is there."""
    if not is_faulty:
        pytest.skip("this release has no such fault on this CPU")
    found_in(family, op, *args, **attrs)


class TestFaultsOfReleasedFrameworks:
    @op_case("fmod", ref=np.fmod, backends="torch", dtypes="float64")
    def test_torch_fmod(self, op, gen):
        is_faulty = np.isnan(op(np.full(16, 1e308), np.full(16, 0.5))).any()
        agrees_with_its_reproducer(op, is_faulty, "extremes", gen(4), gen(4))

    @op_case("sqrt", ref=np.sqrt, backends="paddle")
    def test_paddle_sqrt(self, op, gen):
        is_faulty = np.isnan(op(np.full(16, np.inf))).any()
        agrees_with_its_reproducer(op, is_faulty, "inf", gen(4, low=0))

    @op_case("pow", ref=np.power, backends="paddle", dtypes="int64")
    def test_paddle_pow(self, op, gen):
        is_faulty = op(np.array([3]), np.array([39])) != 3**39
        agrees_with_its_reproducer(op, is_faulty, "large-integers", gen(4, 1, 5), gen(4, 1, 4))

    @op_case("log_softmax", ref=log_softmax, backends="paddle")
    def test_paddle_log_softmax(self, op, gen):
        is_faulty = op(np.array([0.0, -100]))[1] > -99
        agrees_with_its_reproducer(op, is_faulty, "large", gen((2, 4)))

    @op_case("prod", ref=np.prod, backends="paddle")
    def test_paddle_prod(self, op, gen, paddle):
        x = paddle.to_tensor([0.0, 2, 3], stop_gradient=False)
        is_faulty = paddle.grad(paddle.prod(x), x)[0].isnan().any()
        agrees_with_its_reproducer(op, is_faulty, "gradients", gen(4, 1, 2))
