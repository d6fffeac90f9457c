"""`op.check_grad` on the frameworks' own gradients, in every mode."""

import numpy as np
import pytest

from pytest_opverify import op_case

FRAMEWORKS = "paddle, torch, jax"


def fails(message):
    return pytest.raises(AssertionError, match=message)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@op_case("matmul", ref=np.matmul, backends=FRAMEWORKS, modes="all", dtypes="float32")
def test_every_mode(op, gen):
    op.check_grad(gen((2, 5, 7)), gen((7, 3)))


def passed_on(x, y):
    return y, x


@op_case(passed_on, ref=passed_on, backends="paddle", modes="all", dtypes="float32")
def test_an_output_that_is_an_input(op, gen):
    op.check_grad(gen((3, 7)), gen(20))


@op_case("tanh", ref=np.tanh, backends=FRAMEWORKS, dtypes="floating")
@op_case("relu", ref=lambda x: np.maximum(x, 0), backends=FRAMEWORKS, dtypes="floating")
@op_case("tanh", backends=FRAMEWORKS, dtypes="float32")
def test_every_dtype(op, gen):
    x = gen((30, 40), -5, 5)
    x[0] = 0
    op.check_grad(x)


@op_case("multiply", ref=np.multiply, backends=FRAMEWORKS, dtypes="complex64")
def test_complex(op, gen):
    op.check_grad(gen((3, 1)), gen((3, 4)))


@op_case("abs", ref=np.abs, backends=FRAMEWORKS, dtypes="complex128")
def test_complex_to_real(op, gen):
    op.check_grad(gen(12))


def two_outputs(x, y, unused):
    return x * y, (x * x).sum(), x.argmax()


@op_case(two_outputs, ref=two_outputs, backends=FRAMEWORKS, dtypes="float32")
@op_case(backends="paddle", modes="static", dtypes="float32")
def test_several_outputs_and_an_unused_input(op, gen):
    op.check_grad(gen(6), gen(6), gen(2))


@op_case(lambda x: x + x, ref=lambda x: x + x, backends=FRAMEWORKS, dtypes="float32")
@op_case(lambda x: x, ref=lambda x: x, backends=FRAMEWORKS, dtypes="float32")
@op_case(lambda x: (x, x + x), ref=lambda x: (x, x + x), backends=FRAMEWORKS, dtypes="float32")
def test_a_backward_may_hand_its_incoming_gradient_on(op, gen):
    op.check_grad(gen((3, 4)))


@op_case("add_", ref=np.add, backends="paddle, torch", dtypes="float32")
def test_an_operator_that_works_in_place(op, gen):
    op.check_grad(gen(6), gen(6))


def half_detached(x):
    return x * x.detach()


def half_stopped(x):
    import jax

    return x * jax.lax.stop_gradient(x)


@op_case(
    {"paddle": half_detached, "torch": half_detached, "jax": half_stopped},
    ref=np.square,
    modes="all",
    dtypes="float32",
)
def test_a_wrong_gradient_in_every_mode(op, gen):
    with fails(r"the gradient of argument 0 \(x\) is wrong in 9 of 9 elements"):
        op.check_grad(gen(9, low=0.1))


@op_case(lambda x: x * x, ref=np.square, backends=FRAMEWORKS, dtypes="float32")
@op_case(backends="paddle", modes="static", dtypes="float32")
def test_the_users_own_backward_gets_tensors(op, gen):
    op.check_grad(gen((2, 3)), backward=lambda grad, x: 2 * grad * x)
    with fails("is wrong"):
        op.check_grad(gen((2, 3)), backward=lambda grad, x: grad * x)


def softmax_without_the_sums_gradient(x):
    import jax

    exponentials = jax.numpy.exp(x.astype("float32"))
    return (exponentials / jax.lax.stop_gradient(exponentials.sum())).astype(x.dtype)


@op_case(softmax_without_the_sums_gradient, ref=softmax, backends="jax", dtypes="bfloat16")
def test_a_backend_without_views_gets_a_uniform_incoming_gradient(op, gen):
    with fails("for a uniform incoming gradient"):
        op.check_grad(gen(200_000))


def doubling(framework, backward):
    """`2 * x`, with a backward of our own."""
    if framework == "torch":
        from torch.autograd import Function
    else:
        from paddle.autograd import PyLayer as Function

    methods = {"forward": lambda _, x: x * 2, "backward": lambda _, grad: backward(grad)}
    return type("Doubling", (Function,), {k: staticmethod(v) for k, v in methods.items()}).apply


def is_packed(grad):
    return grad.is_contiguous()


@op_case(
    lambda x, name: doubling(name, lambda g: g * (2 if is_packed(g) else 3))(x),
    ref=lambda x, name: 2 * x,
    backends="paddle, torch",
    dtypes="float32",
)
def test_a_strided_incoming_gradient_reaches_the_backward(op, gen):
    with fails("for a random incoming gradient as a transposed view"):
        op.check_grad(gen((3, 4)), op.place.backend)


@op_case(
    lambda x: doubling("torch", lambda g: g.mul_(2))(x),
    ref=lambda x: 2 * x,
    backends="torch",
    dtypes="float32",
)
def test_a_backward_that_reuses_the_incoming_gradient(op, gen):
    with fails("the backward changed its incoming gradient"):
        op.check_grad(gen(5))


@op_case(backends="paddle", modes="all", dtypes="float32, float64")
class TestPaddleSlots:
    @op_case("elementwise_mul", ref=lambda x, y: x * y)
    def test_broadcast(self, op, gen):
        op.check_grad(gen((3, 4)), gen(4))
        op.check_grad(gen((3, 4)), gen(4), no_grad="Y")

    @op_case("registry.softmax", ref=softmax)
    def test_a_gradient_that_reads_the_output(self, op, gen):
        op.check_grad(gen((4, 9)))

    @op_case("registry.layer_norm")
    def test_saved_statistics_and_no_reference(self, op, gen):
        op.check_grad(X=gen((4, 9)), Scale=gen(9), Bias=gen(9))

    @op_case("registry.sum", ref=lambda *xs: sum(xs))
    def test_a_list_slot_and_several_gradient_operators(self, op, gen):
        x = gen(4)
        op.check_grad(x, gen(4), x)

    @op_case("top_k_v2", ref=lambda x, k: (-np.sort(-x)[:k], np.argsort(-x)[:k]))
    def test_an_integer_output(self, op, gen):
        op.check_grad(gen(9), k=3)

    @op_case("reshape2", ref=lambda x, shape: x.reshape(shape))
    def test_an_expected_gradient(self, op, gen):
        op.check_grad(gen((2, 3)), shape=[6], expect=np.ones((2, 3)))
        with fails("differs in 6 of 6"):
            op.check_grad(gen((2, 3)), shape=[6], expect=np.zeros((2, 3)))


@pytest.mark.usefixtures("paddle", "onnxruntime")
def test_no_gradient_operator_is_a_skip_with_the_reason(project):
    project.write(
        """
        @op_case("Neg", ref=np.negative, backends="onnxruntime", dtypes="float32")
        @op_case("registry.fill_any_like", ref=np.zeros_like, backends="paddle", dtypes="float32")
        def test_it(op, gen): op.check_grad(gen(4))
        """
    )
    run = project.run("--op-place=cpu", "-rs")
    assert list(run.outcomes.values()) == ["skipped"] * 2
    assert "onnxruntime has no gradients" in run.text
    assert "no gradient operator for fill_any_like" in run.text
