"""`op.check_grad` with the user's own backward, on the numpy backend."""

import numpy as np
import pytest

from pytest_opverify import op_case
from pytest_opverify.core.run import current_run

FLOATS = "float64, float32, float16, bfloat16"
pytestmark = op_case(places="cpu", dtypes="float32")


def fails(message, kind=AssertionError):
    return pytest.raises(kind, match=message)


def rounded_once(function):
    """Computes in at least float32, as kernels do."""

    def kernel(*arrays, **attrs):
        dtype = arrays[0].dtype
        result = function(*(a if a.itemsize > 2 else a.astype("float32") for a in arrays), **attrs)
        if isinstance(result, tuple):
            return tuple(np.asarray(part).astype(dtype) for part in result)
        return np.asarray(result).astype(dtype)

    return kernel


def softmax(x, axis=-1):
    exponentials = np.exp(x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


@rounded_once
def softmax_backward(grad, x, axis=-1):
    y = softmax(x, axis)
    return y * (grad - (grad * y).sum(axis, keepdims=True))


def off_at(backward, position, factor):
    def wrong(*args, **attrs):
        result = backward(*args, **attrs)
        result.flat[position] *= factor
        return result

    return wrong


@op_case(rounded_once(softmax), ref=softmax, dtypes=FLOATS)
@pytest.mark.parametrize("axis", [0, -1])
def test_softmax(op, gen, axis):
    x = gen((64, 48))
    op.check_grad(x, axis=axis, backward=softmax_backward)
    with fails(r"the gradient of argument 0 \(x\) is wrong in at least 5 of 3072 .* stopped"):
        op.check_grad(x, axis=axis, backward=lambda grad, x, axis: np.zeros_like(x))
    with fails("is wrong"):
        op.check_grad(x, axis=axis, backward=rounded_once(lambda g, x, axis: softmax(x, axis) * g))


@op_case(softmax, ref=softmax)
@pytest.mark.parametrize("shape", [(100, 100), (10_000,), (4, 50, 50)])
def test_one_element_in_ten_thousand_is_named(op, gen, shape):
    for position in (0, 4321, 9999):
        index = tuple(int(i) for i in np.unravel_index(position, shape))
        with pytest.raises(AssertionError) as error:
            op.check_grad(gen(shape), backward=off_at(softmax_backward, position, 1.01))
        title, heading, row, call = str(error.value).splitlines()
        assert f"float32 {shape} strides" in call
        assert "stopped" not in title
        assert heading.split()[:3] == ["index", "actual", "expected"]
        assert row.strip().startswith(str(index))


@op_case(np.tanh, ref=np.tanh, dtypes=FLOATS)
def test_an_elementwise_gradient_is_judged_in_every_element(op, gen):
    def backward(grad, x):
        return (grad * (1 - np.tanh(x) * np.tanh(x))).astype(x.dtype)

    op.check_grad(gen(10_000, -6, 6), backward=backward)
    op.check_grad(gen(1000, 1.5, 6), backward=backward)
    with fails("wrong in 2 of 10000 elements"):
        op.check_grad(gen(10_000), backward=off_at(backward, [5, 77], 1.25))


def test_a_pass_costs_the_same_calls_at_any_size(project):
    project.write(
        """
        calls = []

        def ref(x):
            calls.append(x.size)
            return np.cumsum(np.sin(x), axis=-1)

        def backward(grad, x):
            calls.append(x.size)
            return np.cos(x) * np.cumsum(grad[:, ::-1], -1, "float64")[:, ::-1].astype(x.dtype)

        @op_case(lambda x: ref(x.astype("float64")).astype(x.dtype), ref=ref, dtypes="float32")
        def test_it(op, gen):
            for size in (4, 400):
                op.check_grad(gen((size, size)), backward=backward)
            assert calls.count(400 * 400) == calls.count(4 * 4) < 30
        """
    )
    project.run("--op-place=cpu").assert_green(1)


@op_case(rounded_once(lambda x, y: x + y / 1024), ref=lambda x, y: x + y / 1024, dtypes=FLOATS)
def test_a_small_gradient_beside_a_large_output(op, gen):
    x, y = gen(50, low=1), gen(50)
    op.check_grad(x, y, backward=rounded_once(lambda g, x, y: (g, g / 1024)))
    with fails("gradient of argument 1.* is wrong in 50 of 50"):
        op.check_grad(x, y, backward=rounded_once(lambda g, x, y: (g, g / 512)))


@op_case(lambda x: 1 + x * np.float32(1e-14), ref=lambda x: 1 + x * 1e-14)
def test_a_slope_too_small_for_differences_convicts_nobody(op):
    op.check_grad(np.linspace(1, 2, 30), backward=lambda grad, x: grad * np.float32(1e-14))


def unbroadcast(grad, x):
    axes = tuple(i for i, size in enumerate(x.shape) if size == 1)
    return grad.sum(axes, keepdims=True)


@op_case(rounded_once(np.multiply), ref=np.multiply, dtypes=FLOATS)
def test_broadcasting(op, gen):
    x, y = gen((3, 1, 2)), gen((3, 40, 2))
    op.check_grad(x, y, backward=rounded_once(lambda g, x, y: (unbroadcast(g * y, x), g * x)))
    with fails(r"argument 0.* of shape \(3, 40, 2\), expected .*\(3, 1, 2\).*is summed"):
        op.check_grad(x, y, backward=lambda g, x, y: (g * y, g * x))
    with fails("gradient of argument 0.* is wrong"):
        op.check_grad(x, y, backward=lambda g, x, y: ((g * y)[:, :1], g * x))


def moments(xs, *, weight):
    x = np.concatenate(xs)
    return {"square": (weight * x * x).sum(), "where": x.argmax(), "sine": np.sin(x)}


def moments_backward(grad, xs, *, weight):
    assert grad["where"] is None
    x = np.concatenate(xs)
    total = 2 * weight * x * grad["square"] + np.cos(x) * grad["sine"]
    return {"xs": np.split(total, [xs[0].size]), "weight": x * x * grad["square"]}


@op_case(moments, ref=lambda xs, weight: dict(reversed(moments(xs, weight=weight).items())))
def test_several_inputs_and_outputs(op, gen):
    xs, weight = [gen(3), gen(4)], gen(7)
    op.check_grad(xs, weight=weight, backward=moments_backward)

    def wrong(grad, xs, weight):
        found = moments_backward(grad, xs, weight=weight)
        return found | {"xs": [found["xs"][0], -found["xs"][1]]}

    with fails(r"item 1 of argument 0 \(xs\) is wrong"):
        op.check_grad(xs, weight=weight, backward=wrong)
    op.check_grad(xs, weight=weight, backward=wrong, no_grad="xs")


@op_case(lambda x, n, y: x * n + y, ref=lambda x, n, y: x * n + y)
def test_the_ways_to_return_gradients(op, gen):
    call = (gen(3), 2, gen(3))
    op.check_grad(*call, backward=lambda g, x, n, y: (g * n, g))
    op.check_grad(*call, backward=lambda g, x, n, y: (g * n, None, g))
    op.check_grad(*call, backward=lambda g, x, n, y: {"x": g * n, 2: g})
    op.check_grad(*call, backward=lambda g, x, n, y: g, no_grad=0)
    with fails(r"returned 1 gradients for 2 inputs.*argument 0 \(x\), argument 2", ValueError):
        op.check_grad(*call, backward=lambda g, x, n, y: g)
    with fails(r"(?s)argument 2 \(y\) is wrong.*gives it none.*no_grad"):
        op.check_grad(*call, backward=lambda g, x, n, y: (g * n, None))
    with fails("no_grad names 'z', which is no array of this call", ValueError):
        op.check_grad(*call, no_grad="z")
    with fails("backward is a function", ValueError):
        op.check_grad(*call, backward=1)


def relu(x):
    return np.maximum(x, np.zeros_like(x))


@op_case(relu, ref=relu, dtypes=FLOATS)
def test_any_slope_between_the_two_sides_of_a_kink_is_right(op, gen):
    x = gen(1000)
    x[::3] = 0

    def slope_at_zero(slope):
        return lambda grad, x: np.where(x == 0, slope * grad, grad * (x > 0)).astype(x.dtype)

    for slope in (0, 0.5, 1):
        op.check_grad(x, backward=slope_at_zero(slope))
    for slope in (-1, 2, np.nan):
        with fails("wrong in 334 of 1000"):
            op.check_grad(x, backward=slope_at_zero(slope))


def pooled(x):
    return x.reshape(-1, 4).max(-1).cumsum()


@op_case(rounded_once(pooled), ref=pooled)
def test_kinks_hide_no_error_elsewhere(op, gen):
    def backward(grad, x):
        first = x.reshape(-1, 4).argmax(-1)[:, None] == np.arange(4)
        return (first * grad[::-1].cumsum()[::-1, None]).reshape(-1)

    x = gen(400)
    x[200:] = 0.5
    op.check_grad(x, backward=backward)
    with fails("is wrong"):
        op.check_grad(x, backward=off_at(backward, x[:4].argmax(), 1.01))


@op_case(np.sqrt, ref=np.sqrt)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_edge_of_a_domain_is_left_out(op):
    x = np.array([0.0, 1e-3, 4.0])
    op.check_grad(x, backward=lambda grad, x: grad / (2 * np.sqrt(x)))
    with fails("wrong in 2 of 3"):
        op.check_grad(x, backward=lambda grad, x: grad / np.sqrt(x))


@op_case(np.reciprocal, ref=np.reciprocal, dtypes="float16")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_gradient_may_overflow_where_the_true_one_does(op):
    x = np.array([1e-5, 1e-4, 1e-3, 0.5, 1])
    op.check_grad(x, backward=lambda grad, x: -grad * np.square(1 / x))
    with fails("wrong in 2 of 5"):
        op.check_grad(x, backward=lambda grad, x: grad * np.inf)


@op_case(np.remainder, ref=np.remainder, dtypes="float64")
def test_many_jumps_within_one_step_convict_nobody(op, gen):
    x, y = gen(300, 1, 4), np.append(gen(100, 0.001, 0.01), gen(200, 2, 3))
    op.check_grad(x, y, backward=lambda grad, x, y: (grad, -grad * np.floor(x / y)))


def holomorphic_and_not(z):
    return z * z + np.abs(z)


@op_case(holomorphic_and_not, ref=holomorphic_and_not, dtypes="complex")
def test_complex_gradients_are_conjugated_as_in_torch(op, gen):
    z = gen(50)
    op.check_grad(z, backward=lambda g, z: g * np.conj(2 * z) + g.real * z / abs(z))
    with fails("is wrong"):
        op.check_grad(z, backward=lambda g, z: g * 2 * z + g.real * z / abs(z))


@op_case(np.round, ref=np.round, dtypes=FLOATS)
def test_an_expected_gradient(op, gen):
    x, grad = gen((3, 4), -5, 5), gen((3, 4))
    op.check_grad(x, backward=lambda g, x: g, expect=np.ones((3, 4)))
    op.check_grad(x, backward=lambda g, x: g, grad_output=grad, expect=grad)
    op.check_grad(x[0], backward=lambda g, x: g, grad_output=[1, 2, 3, 4], expect=[1, 2, 3, 4])
    with fails(r"for grad_output: the gradient of argument 0.* differs in 12 of 12"):
        op.check_grad(x, backward=lambda g, x: g + g, grad_output=grad, expect=grad)
    with fails("is wrong"):
        op.check_grad(x, backward=lambda g, x: g)
    with fails(r"grad_output has the shapes \[\(4,\)\]", ValueError):
        op.check_grad(x, backward=lambda g, x: g, grad_output=grad[0])


@op_case(np.sin, ref=np.sin, rtol=0.02)
def test_a_stated_tolerance_holds_for_each_element(op, gen):
    def backward(grad, x):
        return grad * np.cos(x)

    op.check_grad(gen(100), backward=off_at(backward, 7, 1.019))
    with fails("wrong in 1 of 100"):
        op.check_grad(gen(100), backward=off_at(backward, 7, 1.021))


@op_case(np.sin)
def test_without_a_reference_the_operator_runs_in_float64(op, gen):
    op.check_grad(gen(9), backward=lambda grad, x: grad * np.cos(x))
    with fails("is wrong"):
        op.check_grad(gen(9), backward=lambda grad, x: grad * np.cos(x) * np.float32(1.001))


@op_case(np.sin, ref=np.cos)
def test_the_forward_comes_first(op, gen):
    with fails("output differs"):
        op.check_grad(gen(9), backward=lambda grad, x: -grad * np.sin(x))


@op_case(np.sin, ref=np.sin)
def test_a_backward_must_not_change_an_input(op, gen):
    with fails(r"on the way back, the operator changed argument 0"):
        op.check_grad(gen(9), backward=lambda grad, x: grad * np.cos(x, out=x))


@pytest.mark.parametrize(
    ("marker", "call", "reason"),
    [
        ("np.sin, ref=np.sin", "gen(4)", "the numpy backend has no automatic gradients"),
        ("np.abs, ref=np.abs, dtypes='int32'", "gen(4)", "the call has no floating input"),
        ("np.sin, ref=np.sin", "gen(0)", "the call has no floating input with elements"),
        ("np.argmax, ref=np.argmax", "gen(4), backward=wrong", "the operator has no floating out"),
        ("np.log, ref=np.log", "gen(4, high=0), backward=wrong", "the reference is not finite"),
        (
            "np.sin, ref=lambda x: np.sin(x.astype('float32'))",
            "gen(40), backward=wrong",
            "the reference returns float32",
        ),
        (
            "lambda x: np.sin(x.astype('float32')).astype(x.dtype)",
            "gen(40), backward=wrong",
            "is not smooth",
        ),
        ("np.sin, ref=np.sin", "gen(4), backward=wrong, no_grad=0", "no_grad leaves out every"),
        ("np.floor, ref=np.floor", "gen(4, 1, 9), backward=lambda *a: None", "operator gives none"),
        ("'sin', ref=np.sin, backends='all'", "gen(4)", "has no automatic gradients"),
    ],
)
def test_a_gradient_that_cannot_be_checked_is_no_pass(project, marker, call, reason):
    project.write(
        f"""
        pytestmark = op_case(dtypes="float32")

        def wrong(grad, x): return np.ones_like(x)

        @op_case({marker})
        def test_it(op, gen): op.check_grad({call})
        """
    )
    run = project.run("--op-place=cpu", "--op-backend=numpy", "-rs")
    is_mendable = any(word in reason for word in ("backend", "reference", "smooth", "no_grad"))
    assert set(run.outcomes.values()) == {"failed" if is_mendable else "skipped"}, run.text
    assert "the gradient cannot be checked: " in run.text and reason in run.text
    assert f"cases: 0 verified, 1 {'failed' if is_mendable else 'uncompared'}" in run.summary


def grouped(x):
    halves = x.reshape(len(x), 2, -1)
    return (halves - halves.mean(-1, keepdims=True)).reshape(x.shape)


@op_case(grouped, ref=grouped)
@pytest.mark.parametrize("draw", range(3))
def test_slices_of_a_short_axis_that_belong_together_get_a_verdict(op, gen, draw):
    op.check_grad(gen((3, 4, 13)), backward=lambda grad, x: grouped(grad))
    assert current_run().agreements["gradient"].count == 1


@op_case(rounded_once(np.trace), ref=np.trace, dtypes="bfloat16")
@pytest.mark.parametrize("size", range(8, 40))
def test_a_sparse_half_gradient_is_not_said_to_prove_nothing(op, gen, size):
    x, ones = gen((2, size)), np.eye(2, size, dtype=op.dtype)
    op.check_grad(x, backward=lambda grad, x: grad * ones)
    assert not list(current_run().agreements["gradient"].weaknesses("gradient", True, False))
    with fails("is wrong"):
        op.check_grad(x, backward=lambda grad, x: np.zeros_like(x))
