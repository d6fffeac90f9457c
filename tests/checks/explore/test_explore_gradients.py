"""The family `gradients` of `op.explore`, at other sizes and layouts than the example's."""

import re
import textwrap

import numpy as np
import pytest

from pytest_opverify import op_case

pytestmark = op_case(places="cpu", dtypes="float32")


def failure(op, *args, **attrs):
    """Of this family alone, with code that fails again."""
    with pytest.raises(AssertionError, match="failed: gradients\n") as error:
        op.explore(*args, **attrs)
    code = textwrap.dedent(re.search(r"^gradients.*\n((?:    .*\n)+)", str(error.value), re.M)[1])
    with pytest.raises((AssertionError, ValueError)):
        exec(code, {"op": op, "np": np, "backward": attrs.get("backward")})
    return str(error.value)


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def summing(count):
    def backward(grad, x):
        y = softmax(x)
        return y * (grad - (y * grad)[..., : count(x.shape[-1])].sum(-1, keepdims=True))

    return backward


@op_case(softmax, ref=softmax)
@pytest.mark.parametrize("count", [lambda n: n // 8 * 8, lambda n: min(n, 64)])
def test_a_sum_that_misses_some_columns(op, gen, count):
    op.explore(gen((4, 16)), only="gradients", backward=summing(lambda n: n))
    op.check_grad(gen((4, 16)), backward=summing(count))
    failure(op, gen((4, 16)), only="gradients", backward=summing(count))
    op.explore(gen((4, 16)), only="gradients", skip="blocks", backward=summing(count))


@op_case(np.add, ref=np.add)
def test_a_tail_along_an_outer_axis(op, gen):
    def backward(grad, x, bias):
        return grad, grad[: len(grad) // 4 * 4 or None].sum(0)

    failure(op, gen((8, 16)), gen(16), only="gradients", backward=backward)


@op_case(np.matmul, ref=np.matmul)
def test_an_axis_of_length_one(op, gen):
    def backward(grad, a, b):
        return grad @ b.T * (min(b.shape) > 1), a.T @ grad

    failure(op, gen((4, 8)), gen((8, 3)), only="gradients", backward=backward)
    op.explore(gen((4, 8)), gen((8, 3)), only="gradients", skip="one", backward=backward)


def unit(x):
    return x / (x * x).sum(-1)[:, None] ** 0.5


@op_case(unit, ref=unit, backends="torch", dtypes="float32, bfloat16")
@op_case(lambda x: x.std(-1, unbiased=False), ref=lambda x: x.std(-1), backends="paddle")
def test_one_normalized_element_has_no_slope_to_get_right(op, gen):
    op.explore(gen((4, 16)), only="gradients")


def from_the_start(x):
    return x if x.base is None else np.ndarray(x.shape, x.dtype, x.base, 0, x.strides)


MISREADINGS = {
    "transposed": lambda x: x.ravel("K").reshape(x.shape),
    "sliced": lambda x: x if x.flags.forc else np.ndarray(x.shape, x.dtype, x.base),
    "offset": from_the_start,
}


@op_case(np.sin, ref=np.sin)
@pytest.mark.parametrize("layout", MISREADINGS)
def test_a_backward_that_misreads_a_saved_input(op, gen, layout):
    def backward(grad, x):
        return grad * np.cos(MISREADINGS[layout](x))

    op.explore(gen((4, 8)), only="gradients", backward=lambda grad, x: grad * np.cos(x))
    assert f"{layout}, the gradient" in failure(op, gen((4, 8)), backward=backward)
    op.explore(gen((4, 8)), skip=layout, backward=backward)


@op_case(np.sin, ref=np.sin)
def test_a_backward_that_raises(op, gen):
    def backward(grad, x):
        return grad * np.cos(x.reshape(-1, 4)).reshape(x.shape)

    assert "the backward raised ValueError" in failure(op, gen(8), backward=backward)
    assert "the backward raised ValueError" in failure(op, gen(7), backward=backward)


@op_case(lambda x: np.sin(MISREADINGS["transposed"](x)), ref=np.sin)
def test_a_wrong_forward_is_not_held_against_the_backward(op, gen):
    def backward(grad, x):
        return grad * np.cos(MISREADINGS["transposed"](x))

    op.explore(gen((4, 8)), only="gradients", backward=backward)


def torch_sine(x, fault):
    import torch

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(context, grad):
            (x,) = context.saved_tensors
            if fault == "strides":
                x = x.as_strided(x.shape, torch.empty(x.shape).stride())
            slopes = (grad * x.cos()).flatten()
            if fault == "tail":
                slopes[len(slopes) // 4 * 4 :] = 0
            return slopes.view(x.shape)

    return Sine.apply(x)


@op_case(torch_sine, ref=lambda x, fault: np.sin(x), backends="torch")
@pytest.mark.parametrize("fault", ["strides", "tail"])
def test_a_frameworks_own_backward(op, gen, fault):
    op.explore(gen((4, 8)), "", only="gradients")
    op.check_grad(gen((4, 8)), fault)
    failure(op, gen((4, 8)), fault, only="gradients")


SHAPES = set()


@op_case(lambda x: SHAPES.add(x.shape) or x * x, ref=np.square, backends="jax")
def test_no_shape_is_added_where_each_is_compiled(op, gen):
    op.explore(gen((2, 3)), only="gradients", budget=50)
    assert {(2, 3)} == SHAPES


STRAIGHT_THROUGH = """
    @op_case(lambda x: {kernel}, ref=np.round, backends="torch", dtypes="float32")
    def test_it(op, gen): op.explore(gen(8, -9, 9), only="halves, gradients", skip={skip!r})
"""


@pytest.mark.usefixtures("torch")
def test_a_gradient_that_is_not_the_references_fails(project):
    project.write(STRAIGHT_THROUGH.format(kernel="x.round().detach() + (x - x.detach())", skip=()))
    run = project.run("--op-place=cpu")
    assert list(run.outcomes.values()) == ["failed"]
    assert re.search(r'op.check_grad\(.*is wrong.*skip="gradients"', run.text, re.S)

    project.write(
        STRAIGHT_THROUGH.format(kernel="x.round().detach() + (x - x.detach())", skip="gradients")
    )
    project.run("--op-place=cpu", "--op-strict").assert_green(1)


@pytest.mark.usefixtures("torch")
def test_a_right_gradient_or_none_is_verified_and_a_missing_one_is_not(project):
    project.write(
        """
        import torch

        class Forward(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x, y: x * y)

            @staticmethod
            def backward(ctx, grad):
                assert False, "only for inference"

        pytestmark = op_case(ref=np.multiply, backends="torch", dtypes="float32", places="cpu")

        @op_case(lambda x, y: x * y)
        @op_case(lambda x, y: (x * y).detach())
        @op_case(Forward)
        @op_case(lambda x, y: x * y.detach())
        def test_it(op, gen): op.explore(gen(8), gen(8), only="one, gradients")
        """
    )
    run = project.run("--op-strict")
    assert list(run.outcomes.values()) == ["passed", "passed", "passed", "failed"]
    assert run.summary[-1] == "cases: 3 verified, 1 failed"
