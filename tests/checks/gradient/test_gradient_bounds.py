"""Backwards that cancel are right, and small elements of a gradient still count."""

import tracemalloc

import numpy as np
import pytest

from pytest_opverify import op_case


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def on_torch(kernel, dtypes="float32", **options):
    return op_case(kernel, backends="torch", places="cpu", dtypes=dtypes, **options)


def wrong(text="is wrong in"):
    return pytest.raises(AssertionError, match=text)


def scaled_gradient(result, factor):
    return result.detach() + factor * (result - result.detach())


def fused_attention(q, k, v, factor=1):
    import torch.nn.functional as F

    return scaled_gradient(F.scaled_dot_product_attention(q, k, v, scale=1), factor)


def numpy_attention(q, k, v, factor=1):
    scores = q @ k.swapaxes(-1, -2)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def spelled_out_attention(q, k, v, factor=1):
    scores = q @ k.mT
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


ATTENTIONS = pytest.mark.parametrize(
    ("ref", "framework"),
    [
        (numpy_attention, "numpy"),
        (spelled_out_attention, "torch"),
        (lambda q, k, v, factor=1: (q @ k.mT).softmax(-1) @ v, "torch"),
    ],
)


@ATTENTIONS
@on_torch(fused_attention, "bfloat16, float16")
def test_flash_attentions_backward_is_right(op, gen, ref, framework):
    op = op.using(ref=ref, ref_backend=framework)
    q, k, v = (gen.normal((1, 1, 24, 32)) for _ in range(3))
    op.check_grad(q, k, v)
    with wrong():
        op.check_grad(q, k, v, 1.25)


@ATTENTIONS
@on_torch(fused_attention)
def test_attention_may_be_saturated_in_every_row(op, gen, ref, framework):
    op.using(ref=ref, ref_backend=framework).check_grad(*(gen((2, 3, 8), -9, 9) for _ in range(3)))


def normed(x):
    centered = x - x.mean(-1)[..., None]
    return centered / ((centered * centered).mean(-1)[..., None] + 1e-5) ** 0.5


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@on_torch("layer_norm", ref=lambda x, shape: normed(x))
def test_a_gradient_may_be_all_cancellation(op, gen, framework):
    op.using(ref_backend=framework).check_grad(gen((30, 2)), [2])


def log_loss(x):
    exp, log = (np.exp, np.log) if isinstance(x, np.ndarray) else (type(x).exp, type(x).log)
    return (log(exp(x).sum(-1)) - x[:, 0]).mean()


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@on_torch(lambda x: log_loss(x.float()).to(x.dtype), "bfloat16", ref=log_loss)
def test_many_small_elements_beside_a_few_large_ones(op, gen, torch, framework):
    def backward(grad, x, softmax=1):
        found = softmax * x.float().softmax(-1)
        found[:, 0] -= 1
        return (found * grad.float() / len(x)).to(x.dtype)

    op, x = op.using(ref_backend=framework), gen((2, 3000), -3, 3)
    op.check_grad(x, backward=backward)
    with wrong():
        op.check_grad(x, backward=lambda grad, x: backward(grad, x, softmax=0))


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@on_torch("exp", ref=lambda x: 2 ** (x / np.log(2)))
def test_a_small_gradient_is_not_excused_by_unrelated_ones(op, gen, framework):
    op, x = op.using(ref_backend=framework), gen(200, -30, 5)
    op.check_grad(x)
    with wrong():
        op.check_grad(x, backward=lambda grad, x: grad * x.exp() * (x > -18))


def decayed(x, gates):
    state, states = 0, []
    for step in range(x.shape[-1]):
        states.append(state := state * gates[:, step].exp() + x[:, step])
    return sum(s[:, None] * (x.new_tensor(range(x.shape[-1])) == i) for i, s in enumerate(states))


def decayed_at_once(x, gates):
    sums = gates.cumsum(-1)
    return sums.exp() * (x * (-sums).exp()).cumsum(-1)


@on_torch(decayed_at_once, ref=decayed, ref_backend="torch")
def test_a_backward_may_reach_a_zero_by_cancelling(op, gen):
    op.check_grad(gen((3, 12)), gen((3, 12), -0.3, 0))


@on_torch(lambda x: x.max(-1).values, ref=lambda x: x.amax(-1), ref_backend="torch")
def test_at_a_tie_the_reference_does_not_choose_the_winner(op, gen):
    x = gen((6, 40))
    x[:, ::2] = 1
    op.check_grad(x)
    with wrong():
        op.check_grad(x, backward=lambda grad, x: -grad[:, None] * (x == 1))


@on_torch("abs", ref=lambda x: x.where(x >= 0, -x), ref_backend="torch")
def test_at_a_kink_only_slopes_between_the_sides_pass(op, gen):
    x = gen(30)
    x[::3] = 0
    op.check_grad(x)
    with wrong("wrong in 10 of 30"):
        op.check_grad(x, backward=lambda grad, x: grad * x.sign().where(x != 0, 2))


@on_torch(lambda x, factor: scaled_gradient(x.sin(), factor), ref_backend="torch")
def test_a_backward_is_not_verified_by_itself(op, gen):
    op = op.using(ref=lambda x, factor: scaled_gradient(x.sin(), factor))
    op.check_grad(gen(20), 1)
    with wrong():
        op.check_grad(gen(20), 1.01)


@on_torch(lambda x: (x * x, x.exp().detach()), ref=lambda x: (x * x, x.exp()), ref_backend="torch")
def test_an_output_without_a_gradient_beside_a_shared_backward(op, gen):
    op.check_grad(gen(30))


@on_torch("remainder", ref=np.remainder)
@pytest.mark.parametrize("divisor", [3e-4, 3e-5, 3e-6])
def test_jumps_closer_than_a_step_convict_nobody(op, gen, divisor):
    x, y = gen(40, 1, 9), gen(40, 1, 9)
    y[7] = divisor
    op.check_grad(x, y)


def shares(x, weight):
    return x / x.sum(-1, keepdims=True) * weight


def shares_backward(grad, x, weight, row=None):
    total, inner = x.sum(-1, keepdims=True), grad * weight
    found = (inner - (inner * x).sum(-1, keepdims=True) / total) / total
    if row is not None:
        found[row] *= 1.01
    return found, (grad * x / total).sum(0)


@op_case(shares, ref=shares, places="cpu", dtypes="float32")
def test_differences_of_a_large_call_take_blocks_of_rows(op, gen):
    x, weight = gen((1100, 1000), 1, 2), gen(1000)
    tracemalloc.start()
    try:
        op.check_grad(x, weight, no_grad=1, backward=shares_backward)
        assert tracemalloc.get_traced_memory()[1] < 25 * x.nbytes
    finally:
        tracemalloc.stop()
    x = x[:300]
    with wrong(r"rows from row 150 on: the gradient of argument 0[^(]*\(x\)[\s\S]*\(149, "):
        op.check_grad(x, weight, backward=lambda *args: shares_backward(*args, row=299))
    with wrong("the gradient of argument 1"):
        op.check_grad(x, weight, backward=lambda *a: (shares_backward(*a)[0], a[0].sum(0)))
