"""References that are written in torch, JAX or Paddle."""

import functools
import sys

import numpy as np
import pytest

from pytest_opverify import op_case
from pytest_opverify.core.errors import ReferenceFault, UsageError

FRAMEWORKS = ("torch", "jax", "paddle")
pytestmark = op_case(dtypes="float32", places="cpu")


def fails(message):
    return pytest.raises(AssertionError, match=message)


def in_each(kernel, ref, **options):
    """In every framework, with a reference in the same one."""

    def mark(test):
        for name in FRAMEWORKS:
            test = op_case(kernel, ref=ref, backends=name, ref_backend=name, **options)(test)
        return test

    return mark


def cast(x, dtype):
    return x.to(dtype) if type(x).__module__ == "torch" else x.astype(dtype)


def single(x):
    return x.float() if type(x).__module__ == "torch" else x.astype("float32")


def detached(x):
    return x.detach() if hasattr(x, "detach") else sys.modules["jax"].lax.stop_gradient(x)


def norm(x, w):
    h = single(x)
    return cast(h / ((h * h).mean(-1)[:, None] + 1e-3) ** 0.5, x.dtype) * w


def spoilable(x, w, fault=""):
    y = norm(x, w)
    return {"": y, "result": y * 1.001, "gradient": y + (w - detached(w)) / 8}[fault]


def plain(x, w, fault=""):
    return norm(x, w)


@in_each(spoilable, plain)
@op_case(spoilable, ref=plain, backends="jax", ref_backend="jax", modes="compiled")
@op_case(spoilable, ref=plain, backends="paddle", ref_backend="paddle", modes="static")
def test_results_and_gradients(op, gen):
    x, w = gen((3, 17)), gen(17)
    op.check_grad(x, w)
    with fails("output differs"):
        op.check(x, w, fault="result")
    with fails("the gradient of .*(w|argument 1).* is wrong"):
        op.check_grad(x, w, fault="gradient")


@pytest.mark.parametrize("home", FRAMEWORKS)
@op_case(spoilable, backends="torch, jax")
@op_case(spoilable, backends="paddle", modes="static")
def test_a_reference_in_any_framework_judges_a_kernel_in_any(op, gen, home, request):
    request.getfixturevalue(home)
    op, x, w = op.using(ref=plain, ref_backend=home), gen((3, 17)), gen(17)
    op.check_grad(x, w)
    with fails("the gradient of .* is wrong"):
        op.check_grad(x, w, fault="gradient")


@pytest.mark.parametrize("home", FRAMEWORKS)
@op_case(np.tanh, backends="numpy")
def test_a_framework_s_own_function_needs_no_ref_backend(op, gen, home, request):
    framework = request.getfixturevalue(home)
    functions = getattr(framework, "numpy", framework)
    op.using(ref=functions.tanh).check(gen(9))
    op.using(ref=functools.partial(functions.tanh)).check_grad(
        gen(9), backward=lambda dy, x: dy / np.cosh(x) ** 2
    )
    with fails("output differs"):
        op.using(ref=functions.sin).check(gen(9))


def tripled(x, narrows=False):
    return cast(single(x), x.dtype) * 3 if narrows else x * 3


@in_each(tripled, lambda x, narrows: tripled(x, True), dtypes="float64")
def test_a_cast_inside_does_not_narrow_the_truth(op, gen):
    x, strict = gen(17), op.using(rtol=1e-14)
    strict.check_grad(x, narrows=False)
    with fails("output differs"):
        strict.check(x, narrows=True)


def row_sum(x, most=None):
    return x[..., :most].sum(-1)


@pytest.mark.parametrize("home", FRAMEWORKS)
@op_case(row_sum, backends="numpy")
def test_exploring(op, gen, home, request):
    request.getfixturevalue(home)
    op = op.using(ref=lambda x, most: row_sum(x), ref_backend=home)
    op.explore(gen((3, 5)), most=None, budget=12)
    with fails("samples failed: blocks"):
        op.explore(gen((3, 5)), most=16, only="blocks", budget=6)


def accumulate(total, x, factor=1):
    total.add_(x * factor)


@op_case(accumulate, backends="torch", ref_backend="torch", inplace=True)
@op_case(accumulate, backends="paddle", ref_backend="paddle", inplace=True)
def test_a_reference_may_work_in_place(op, gen):
    op = op.using(ref=lambda total, x, factor: accumulate(total, x))
    op.check_grad(gen(9), gen(9), factor=1)
    with fails("output differs"):
        op.check(gen(9), gen(9), factor=2)


@op_case(lambda x, y: x + y, ref=lambda x, y: x.add_(y), backends="torch", ref_backend="torch")
def test_but_only_where_the_kernel_does(op, gen):
    with pytest.raises(ReferenceFault, match=r"the reference changed .*no verdict on the kernel"):
        op.check(gen(9), gen(9))


def named(x, factor=1):
    return {"square": x * x, "cache": None, "total": (x * factor).sum()}


@in_each(named, lambda x, factor: dict(reversed(named(x).items())))
def test_outputs_by_name_and_absent_ones(op, gen):
    op.check_grad(gen(9), factor=1)
    with fails("total"):
        op.check(gen(9, 1, 2), factor=2)


@op_case(lambda x: x * x, backends="torch")
def test_a_reference_that_is_handed_another_framework_s_arrays(op, gen, torch):
    with pytest.raises(ReferenceFault, match=r"no verdict.*NumPy arrays.*ref_backend='torch'"):
        op.using(ref=lambda x: torch.square(x)).check(gen(9))
    with pytest.raises(ReferenceFault, match=r"no verdict.*torch tensors.*ref_backend='numpy'"):
        op.using(ref=lambda x: x.astype(float) ** 2, ref_backend="torch").check(gen(9))


def only_single(x):
    if "float32" not in str(x.dtype).lower():
        raise TypeError("float32 only")
    return x * x


@op_case(lambda x: x * x, ref=only_single, backends="torch", ref_backend="torch")
@op_case(lambda x: x * x, ref=only_single, backends="paddle", ref_backend="paddle")
@op_case(lambda x: x * x, ref=only_single, backends="numpy")
def test_a_reference_that_cannot_run_in_float64(op, gen):
    with pytest.raises(ReferenceFault, match=r"no verdict.*must run in float64.*expect="):
        op.check(gen(9))


@op_case(np.tanh, ref=np.tanh)
def test_a_ref_backend_that_cannot_be(op):
    with pytest.raises(UsageError, match=r"'troch'.*torch"):
        op.using(ref_backend="troch")
    with pytest.raises(UsageError, match="ref_backend 'onnxruntime'"):
        op.using(ref_backend="onnxruntime")


def test_a_ref_backend_that_is_not_installed(project):
    project.without_frameworks().write("""
        @op_case(np.tanh, ref=lambda x: x.tanh(), ref_backend="torch", dtypes="float32")
        def test_it(op, gen):
            op.check(gen(9))
    """)
    run = project.spawn()
    assert list(run.rows.values()) == ["bad reference float32"], run.text
    assert "the reference needs torch on the CPU, but torch is not installed" in run.text


def capped(x, factor=1):
    y = 30 * (x / 30).tanh() if hasattr(x, "tanh") else 30 * sys.modules["jax"].nn.tanh(x / 30)
    return y + (factor - 1) * (y - detached(y))


@in_each(capped, lambda x, factor: capped(x))
def test_a_backward_may_start_from_a_saturated_output(op, gen):
    x = gen.normal((20, 100), std=150)
    op.check_grad(x, factor=1)
    with fails("the gradient of .* is wrong"):
        op.check_grad(x, factor=1.001)


def logistic(x, scale, factor=None):
    y = scale * (1 / (1 + (-x).exp()) if factor is None else x.sigmoid())
    return 1 + y + ((factor or 1) - 1) * (y - y.detach())


@op_case(
    logistic,
    ref=lambda x, scale, factor: logistic(x, scale),
    backends="torch",
    ref_backend="torch",
    dtypes="float32, bfloat16, float16",
)
@pytest.mark.parametrize("scale", [1, 2**-10])
def test_also_where_the_reference_s_backward_does_not(op, gen, scale):
    x = gen.normal(3000, std=4)
    op.check_grad(x, scale=scale, factor=1)
    with fails("the gradient of .* is wrong"):
        op.check_grad(x, scale=scale, factor=1.25)


def centred(x, bias):
    y = x + bias - (x + bias).mean(0)
    return y / (y * y).mean(0) ** 0.5


@in_each(lambda *args: centred(*args), centred)
def test_the_bias_before_a_norm_has_no_gradient_but_rounding(op, gen):
    op.check_grad(gen.normal((400, 8)), gen.normal(8))


def windows(x, name):
    return getattr(sys.modules["torch.nn.functional"], name)(x, 5, stride=1)


@pytest.mark.parametrize("name", ["avg_pool2d", "max_pool2d", "unfold"])
@op_case(windows, ref=windows, backends="torch", ref_backend="torch", dtypes="bfloat16, float16")
def test_a_backward_may_add_overlapping_windows_in_a_half_type(op, gen, name):
    op.check_grad(gen.normal((1, 2, 12, 12)), name=name)


def shifted_norm(x, bias):
    return sys.modules["torch.nn.functional"].layer_norm(x, bias.shape, None, bias)


@op_case(shifted_norm, ref=shifted_norm, backends="torch", ref_backend="torch", dtypes="bfloat16")
def test_and_so_may_it_add_a_few_rows(op, gen):
    op.check_grad(gen((30, 64)), gen(64))


def rectified(x, a, b, factor=1):
    y = (x @ a).relu() @ b
    return (y + (factor - 1) * (y - y.detach())).relu()


@op_case(
    rectified,
    ref=lambda *args, factor: rectified(*args),
    backends="torch",
    ref_backend="torch",
    dtypes="bfloat16",
)
def test_one_value_across_a_kink_may_shift_a_whole_gradient(op):
    rng = np.random.default_rng(34)  # One draw in dozens has such a value.
    arrays = [rng.normal(size=shape).astype(op.dtype) for shape in ((40, 16), (16, 32), (32, 8))]
    op.check_grad(*arrays, factor=1)
    with fails("the gradient of .* is wrong"):
        op.check_grad(*arrays, factor=1.25)


def weighted(x, w):
    return x * detached(w)


@in_each(weighted, weighted)
def test_a_gradient_that_both_lack_is_named(op, gen):
    hint = "" if op.place.backend == "jax" else "(?s:.*)gives it none"
    with fails(rf"argument 1 \(w\) is wrong{hint}"):
        op.check_grad(gen(9), gen(9))


@op_case(
    lambda x, y: x @ y,
    ref=lambda x, y: x @ y,
    ref_backend="torch",
    backends="torch",
    places="cpu",
    dtypes="float32",
)
def test_a_view_in_place_does_not_hide_a_torch_reference(op, gen):
    """torch multiplies a vector as a matrix, and then calls `squeeze_`."""
    for _ in range(1500):
        op.check(gen(10, -9, 9), gen((10, 5), -9, 9))
