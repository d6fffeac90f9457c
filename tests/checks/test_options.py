"""The judging options, in the marker and in `op.using`."""

import sys

import numpy as np
import pytest

from pytest_opverify import op_case
from pytest_opverify.core.errors import UsageError

FRAMEWORKS = "torch, jax, paddle"
pytestmark = op_case(dtypes="float32", places="cpu")


def fails(message):
    return pytest.raises(AssertionError, match=message)


@op_case(lambda x: x * np.float32(1.001), ref=lambda x: x, rtol=0.01)
def test_using_holds_only_for_its_own_calls(op, gen):
    with fails("output differs"):
        op.using(rtol=None).check(gen(9))
    with fails("output differs"):
        op.using(ref=np.negative).using(atol=0).check(gen(9))
    op.check(gen(9))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtypes": "float16"}, "option of op.using"),
        ({"ties": True}, "ties is 'any'"),
        ({"grad_order": 3}, "grad_order is 1 or 2"),
        ({"grad_order": True}, "grad_order is 1 or 2"),
        ({"ref_backend": 3}, "3"),
        ({"rtol": [0.1], "atol": [0.1, 0.1]}, "one bound for each output"),
        ({"rtol": []}, "one bound for each output"),
        ({"rtol": [-1]}, "rtol"),
        ({"rtol": [0.1, 0.1]}, "2 bounds for 1 output"),
    ],
)
@op_case(np.tanh, ref=np.tanh)
def test_bad_options(op, gen, options, message):
    with pytest.raises(UsageError, match=message):
        op.using(**options).check(gen(9))


@op_case(lambda x, y: (x * 1.001, y * 1.001), ref=lambda x, y: (x, y), backends="numpy")
def test_a_tolerance_for_each_output(op, gen):
    x = gen(9)
    op.using(rtol=[0.01, 0.01]).check(x, x)
    op.using(rtol=[0.01, None], atol=[None, 0.01]).check(x, x)
    op.using(rtol=[0.01, None]).check(x, x * 0)
    with fails(r"output\[1\] differs"):
        op.using(rtol=[0.01, None]).check(x, x)
    with fails(r"output\[0\] differs"):
        op.using(atol=[1e-6, 0.01]).check(x, x)


TIED = np.float32([[1, 3, -3, 3, 0, 1], [2, 2, 5, -2, 5, 4]])


def descending(x, last=False):
    """Of equal values, the first comes first, or the last."""
    return np.argsort(x, kind="stable")[:, ::-1] if last else np.argsort(-x, kind="stable")


def top(x, last=False):
    indices = descending(x, last)[:, :3]
    return np.take_along_axis(x, indices, -1), indices


@pytest.mark.parametrize(
    ("kernel", "ref"),
    [
        (lambda x: top(x, True), top),
        (lambda x: descending(x, True), descending),
        (lambda x: descending(x, True)[:, 0], lambda x: x.argmax(-1)),
        (lambda x: descending(x * x, True), lambda x: descending(x * x)),
        (lambda x: np.int64(10), np.argmax),
    ],
    ids=["topk", "argsort", "argmax", "derived", "flat"],
)
@op_case(lambda x, kernel: kernel(x), backends="numpy")
def test_ties(op, kernel, ref):
    op = op.using(ref=lambda x, kernel: ref(x))
    with fails('only at ties.*ties="any"'):
        op.check(TIED, kernel=kernel)
    op.using(ties="any").check(TIED, kernel=kernel)


@pytest.mark.parametrize("row", [[1, 1, 0], [1, 3, 4], [0, 1, 3], [1, 3, 6], [1, 3, -1]])
@op_case(
    lambda x, row: np.array([row, [2, 4, 5]]),
    ref=lambda x, row: top(x)[1],
    ties="any",
    backends="numpy",
)
def test_wrong_indices_are_no_tie(op, row):
    op.check(TIED, row=[3, 1, 5])
    with fails("compared exactly"):
        op.check(TIED, row=row)


@op_case(lambda x: descending(x, True), backends="numpy")
def test_ties_without_a_reference(op):
    with fails("only at ties"):
        op.check(TIED, expect=descending(TIED))
    op.using(ties="any").check(TIED, expect=descending(TIED))
    with fails("compared exactly"):
        op.using(ties="any").check(TIED, expect=descending(-TIED))


@pytest.mark.parametrize("keeps", [lambda mask: mask > 0, lambda mask: mask.astype(int) == 1])
@op_case(lambda x, mask: x.argmin(-1), backends="numpy", ties="any")
def test_the_equal_values_of_a_mask_are_no_tie(op, keeps):
    mask = np.ones_like(TIED)
    with fails("compared exactly"):
        op.using(ref=lambda x, mask: np.where(keeps(mask), x, -9).argmax(-1)).check(TIED, mask)
    with fails("compared exactly"):
        op.check(TIED, mask, expect=TIED.argmax(-1))


@pytest.mark.parametrize("home", ["torch", "jax", "paddle"])
@op_case(lambda x: descending(x * x, True), backends="numpy", out_dtype="int64", ties="any")
def test_ties_with_a_reference_in_a_framework(op, home, request):
    request.getfixturevalue(home)
    op = op.using(ref_backend=home)
    # Paddle does not show what a reference sorts, so there only equal inputs tie.
    x = np.abs(TIED) if home == "paddle" else TIED
    op.using(ref=lambda x: (-x * x).argsort(stable=True)).check(x)
    with fails("output differs"):
        op.using(ref=lambda x: (x * x).argsort(stable=True)).check(TIED)


def pool(x, shift=0):
    return sys.modules["torch"].nn.functional.max_pool2d(x, 2, return_indices=True)


def pool_backwards(x, shift=0):
    values, indices = pool(x.flip(-1, -2))
    return values.flip(-1, -2), (15 - indices.flip(-1, -2)).roll(shift, -1)


@op_case(pool_backwards, ref=pool, backends="torch", ref_backend="torch")
def test_ties_in_a_pool(op, gen):
    x = gen((2, 3, 4, 4), 0, 2).round()
    with fails("only at ties"):
        op.check(x)
    op.using(ties="any").check(x)
    with fails(r"output\[1\] differs"):
        op.using(ties="any").check(x, shift=1)


def overwriting(dy, x):
    dy = np.ascontiguousarray(dy)
    dy *= 2 * x
    return dy


@op_case(lambda x: x * x, ref=np.square, backends="numpy")
def test_a_backward_may_be_allowed_to_overwrite_its_incoming_gradient(op, gen):
    with fails("inplace='grad_output'"):
        op.check_grad(gen((3, 4)), backward=overwriting)
    op = op.using(inplace="grad_output")
    op.check_grad(gen((3, 4)), backward=overwriting)
    with fails("is wrong"):
        op.check_grad(gen((3, 4)), backward=lambda dy, x: overwriting(dy, -x))


@op_case(np.square, ref=np.square, inplace="grad_output")
def test_but_not_one_whose_elements_share_their_memory(op, gen):
    with fails("stride 0"):
        op.check_grad(gen((3, 4)), backward=lambda dy, x: np.multiply(dy, 2 * x, out=dy))


def detached(x):
    return x.detach() if hasattr(x, "detach") else sys.modules["jax"].lax.stop_gradient(x)


def centred(x, fault=False):
    mean = x.mean()
    return x * x - (detached(mean) if fault else mean), detached(mean)


@op_case(centred, ref=lambda x, fault: (x * x - x.mean(), x.mean()), backends=FRAMEWORKS)
def test_an_output_without_a_gradient(op, gen):
    op.check_grad(gen(7), fault=False)
    op.using(ref_backend=op.place.backend).check_grad(gen(7), fault=False)
    with fails("is wrong"):
        op.check_grad(gen(7), fault=True)


def cubic(x, y, fault=False):
    """The fault is zero, and so is its first derivative."""
    return x * x * x * y + fault * (x - detached(x)) * (x - detached(x))


def plain_cubic(x, y, fault):
    return x * x * x * y


def assert_second_order(op, x, y):
    op.check_grad(x, y, fault=True)
    op.using(grad_order=2).check_grad(x, y, fault=False)
    with fails("second order.* is wrong"):
        op.using(grad_order=2).check_grad(x, y, fault=True, no_grad=1)


@op_case(cubic, ref=plain_cubic, backends=FRAMEWORKS)
def test_second_order_by_a_reference_in_the_same_framework(op, gen):
    assert_second_order(op.using(ref_backend=op.place.backend), gen(7), gen(7))


@op_case(cubic, ref=plain_cubic, backends="jax, paddle")
def test_second_order_by_a_torch_reference(op, gen, torch):
    assert_second_order(op.using(ref_backend="torch"), gen(7), gen(7))


@pytest.mark.parametrize("ref", [plain_cubic, None])
@op_case(cubic, backends="torch, paddle")
def test_second_order_by_differences(op, gen, ref):
    assert_second_order(op.using(ref=ref), gen(7), gen(7))


@op_case(cubic, ref=lambda x, y, fault: x**3 * y, backends="torch", grad_order=2)
def test_exploring_checks_the_second_order(op, gen):
    op.explore(gen(7), gen(7), fault=False, only="gradients", budget=4)
    with fails("second order.* is wrong"):
        op.explore(gen(7), gen(7), fault=True, only="gradients", budget=4)


@op_case(lambda x: 3 * x, ref=lambda x: 3 * x, backends=FRAMEWORKS, grad_order=2)
@op_case(lambda x: x, ref=lambda x: x, backends="torch", grad_order=2)
def test_second_order_of_a_linear_operator(op, gen):
    op.using(ref_backend=op.place.backend).check_grad(gen(7))


@op_case(lambda x: x * x, ref=np.square, backends="torch, paddle", grad_order=2)
def test_second_order_of_your_own_backward(op, gen):
    op.check_grad(gen(7), backward=lambda dy, x: 2 * x * dy)
    with fails("second order.* is wrong"):
        op.check_grad(gen(7), backward=lambda dy, x: 2 * detached(x) * dy)
    with fails("second order.*grad_output.* is wrong"):
        op.check_grad(gen(7), backward=lambda dy, x: 2 * x * detached(dy))


@pytest.mark.parametrize("ref_backend", ["numpy", "torch", None])
@op_case(lambda x, function: function.apply(x), backends="torch")
def test_a_backward_that_is_differentiable_once(op, gen, torch, ref_backend):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(context, dy):
            return 2 * context.saved_tensors[0] * dy

    op = op.using(ref=ref_backend and (lambda x, function: x * x), ref_backend=ref_backend)
    op.check_grad(gen(7), function=Square)
    with fails("second order"):
        op.using(grad_order=2).check_grad(gen(7), function=Square)


def test_a_backend_without_gradients_has_no_second_order(project):
    run = project.write("""
        @op_case(np.square, ref=np.square, dtypes="float32", grad_order=2)
        def test_it(op, gen):
            op.check_grad(gen(7), backward=lambda dy, x: 2 * x * dy)
    """).run()
    assert run.code == 1
    assert "numpy cannot differentiate a backward. Use grad_order=1" in run.text


@op_case(lambda x: x.signbit(), ref=np.signbit, backends="torch")
def test_a_tensor_of_the_test_s_own_counts_for_its_dtype(op, torch):
    op.check(torch.linspace(-1, 1, 10))


def test_markers_pass_the_options_on(project, torch):
    run = project.write("""
        import torch

        def square(x):
            return x * x + (x - x.detach()) * (x - x.detach())

        pytestmark = op_case(backends="torch", ref_backend="torch", dtypes="float32", places="cpu")

        @op_case(square, ref=lambda x: x.square(), grad_order=2)
        class TestOrder:
            def test_inherited(self, op, gen):
                op.check_grad(gen(7))

            @op_case(grad_order=1)
            def test_replaced(self, op, gen):
                op.check_grad(gen(7))

        @op_case(square, ref=lambda x: x.square(), grad_order=2)
        @op_case(dtypes="float64")
        def test_stacked(op, gen):
            op.check_grad(gen(7))

        @op_case(lambda x: x.argmax() + 1, ref=lambda x: x.argmax(), ties="any")
        class TestTies:
            @op_case(dtypes="float64")
            def test_inherited(self, op):
                op.check(np.array([0.0, 3, 3]))
    """).run()
    assert list(run.outcomes.values()) == ["failed", "passed", "failed", "failed", "passed"]
    assert run.text.count("second order: the gradient") >= 3, run.text


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("ties='first'", "ties is 'any'"),
        ("grad_order=0", "grad_order is 1 or 2"),
        ("atol=[]", "one bound for each output"),
        ("ref_backend='troch'", "'troch'"),
    ],
)
def test_a_bad_option_in_a_marker(project, option, message):
    project.write(f"@op_case(np.tanh, ref=np.tanh, {option})\ndef test_it(op): pass")
    project.run().assert_refused(message)
