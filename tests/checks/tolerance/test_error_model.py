"""What accelerators do is right, and each output and element is held to its own precision."""

import numpy as np
import pytest

from pytest_opverify import op_case


def case(ref, **options):
    """The kernel is the call's `by`."""
    options = {"backends": "numpy", "places": "cpu", "dtypes": "float32", **options}
    return op_case(lambda *args, by: by(*args), ref=lambda *args, by: ref(*args), **options)


def fails(text="differs in"):
    return pytest.raises(AssertionError, match=text)


def chopped(values, digits):
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.trunc(fraction * 2.0**digits), exponent - digits)


def chopping_product(a, b, block=1, digits=24):
    a, b, total = a.astype(float), b.astype(float), 0
    for start in range(0, len(b), block):
        total = chopped(total + a[:, start : start + block] @ b[start : start + block], digits)
    return total.astype("float32")


@case(np.matmul, dtypes="float32, float16", out_dtype="float32")
@pytest.mark.parametrize("low", [-1, 0])
def test_an_accumulator_may_truncate(op, gen, low):
    a, b = gen((12, 1500), low, 1), gen((1500, 12), low, 1)
    op.check(a, b, by=chopping_product)
    with fails():
        op.check(a, b, by=lambda a, b: chopping_product(a, b, digits=18))


@case(np.matmul, dtypes="float8_e4m3fn", out_dtype="float32")
def test_products_of_bytes_may_be_added_in_fourteen_bits(op, gen):
    a, b = gen((12, 512)), gen((512, 12))
    op.check(a, b, by=lambda a, b: chopping_product(a, b, 32, 14))
    with fails():
        op.check(a, b, by=lambda a, b: chopping_product(a[:, 1:], b[1:]))


@case(lambda x: x.sum(-1))
def test_truncation_excuses_only_a_sum_that_is_too_small(op, gen):
    x = gen((20, 2000), 0, 1)
    op.check(x, by=lambda x: chopping_product(x, np.ones((2000, 1)))[:, 0])
    with fails():
        op.check(x, by=lambda x: x.sum(-1) * np.float32(1 + 3e-5))


def winograd(x, w):
    """Four outputs of a filter of three at a time, by interpolation at six points."""
    points = np.array([0.0, 1, -1, 2, -2])

    def powers(count):
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    tiles = np.lib.stride_tricks.sliding_window_view(x, 6, -1)[:, ::4]
    spread, filters = tiles @ np.float32(np.linalg.inv(powers(6))), w @ np.float32(powers(3).T)
    products = np.einsum("cti,kci->kti", spread, filters)
    return (products @ np.float32(powers(4))).reshape(len(w), -1)


def correlation(x, w):
    return np.einsum("cti,kci->kt", np.lib.stride_tricks.sliding_window_view(x, 3, -1), w)


@case(correlation)
@pytest.mark.parametrize("channels", [3, 64])
def test_a_convolution_may_be_winograds(op, gen, channels):
    x, w = gen((channels, 258)), gen((8, channels, 3))
    op.check(x, w, by=winograd)
    with fails():
        op.check(x, w, by=lambda x, w: correlation(np.float32(chopped(x, 11)), w))


def average(state, g):
    return 0.99 * state + 0.01 * g * g


@case(lambda state, g: (average(state, g), -g), dtypes="bfloat16", out_dtype=["float32", None])
def test_a_float32_state_beside_half_data_is_held_to_float32(op, gen):
    state, g = gen(500, 0, 1, dtype="float32"), gen(500)
    op.check(state, g, by=lambda state, g: (average(state, np.float32(g)), -g))
    with fails(r"output\[0\] differs"):
        op.check(state, g, by=lambda s, g: (0.99 * s + 0.01 * np.float32(g * g), -g))


@case(lambda s, v: np.exp(s) @ v, dtypes="bfloat16", out_dtype="float32")
def test_a_product_may_take_narrow_operands_but_not_narrow_its_result(op, gen):
    s, v = gen((16, 64)), gen((64, 16))
    op.check(s, v, by=lambda s, v: np.float32(np.exp(s)) @ np.float32(v))
    op, a = op.using(ref=lambda a, b, by: a @ b), gen((16, 64))
    with fails():
        op.check(a, v, by=lambda a, b: np.float32((np.float32(a) @ np.float32(b)).astype(a.dtype)))


@case(lambda state, beta: (1 - beta) * state)
def test_a_python_float_may_arrive_as_float32(op, gen):
    op.check(gen(100), 0.9999, by=lambda state, beta: (1 - np.float32(beta)) * state)


@case(np.exp, dtypes="float32, bfloat16")
def test_small_results_are_not_excused_by_large_ones(op, gen):
    x = gen(500, -40, 10)
    op.check(x, by=np.exp)
    with fails():
        op.check(x, by=lambda x: np.where(x < -25, x - x, np.exp(x)))


@case(np.matmul)
def test_a_small_row_is_not_excused_by_the_other_rows(op, gen):
    a, b = gen((8, 64)), gen((64, 8))
    a[3] *= 1e-9
    op.check(a, b, by=np.matmul)
    with fails("differs in 8 of 64"):
        op.check(a, b, by=lambda a, b: np.where(abs(a) < 1e-8, 0, a) @ b)


@case(np.sin, dtypes="bfloat16")
def test_inputs_are_exact(op, gen):
    x = gen(200, 500, 1000)
    op.check(x, by=np.sin)
    with fails():
        op.check(x, by=lambda x: np.sin(np.float32(x) + 0.5).astype(x.dtype))


def stretched(x, dtype=float, shift=0):
    at = np.arange(700, dtype=dtype) * np.dtype(dtype).type((len(x) - 2) / 699) + shift
    left = at.astype(int)
    share = at - left.astype(dtype)
    return x[left] * (1 - share) + x[left + 1] * share


@case(stretched)
def test_positions_from_sizes_are_rounded_too(op, gen):
    x = gen(451)
    op.check(x, by=lambda x: stretched(x, "float32"))
    with fails():
        op.check(x, by=lambda x: stretched(x, "float32", 0.01))


@case(np.hanning)
def test_an_operator_without_tensors_rounds_too(op):
    def window(n, period):
        return 0.5 - 0.5 * np.cos(np.arange(n, dtype="float32") * np.float32(2 * np.pi / period))

    op.check(300, by=lambda n: window(n, n - 1))
    with fails():
        op.check(300, by=lambda n: window(n, n))


@case(lambda x: np.log(np.exp(x).sum(-1)), dtypes="float16", out_dtype="float32")
def test_a_float32_statistic_may_come_from_a_quick_exp(op, gen):
    x = gen((50, 64), -4, 4)
    op.check(x, by=lambda x: np.float32(np.log(chopped(np.exp(np.float64(x)), 15).sum(-1))))
    with fails():
        op.check(x, by=lambda x: np.float32(np.float16(np.log(np.exp(np.float32(x)).sum(-1)))))


@case(lambda x: np.exp(np.asarray(x)))
def test_a_reference_that_cannot_be_seen_into_gives_no_floor_from_large_results(op, gen):
    x = gen(500, -30, 30)
    op.check(x, by=np.exp)
    with fails():
        op.check(x, by=lambda x: np.exp(x) * (x > -12))


@case(lambda x: x / (1 + np.exp(-x)), dtypes="float16")
def test_a_sigmoid_may_vanish_where_float16_overflows(op, gen):
    x = gen(300, -16, 16)
    with np.errstate(over="ignore", invalid="ignore"):
        op.check(x, by=lambda x: x / (1 + np.exp(-x)))
        with fails():
            op.check(x, by=lambda x: x * (np.exp(x) / (1 + np.exp(x))))


@case(lambda x: np.asarray(x).T, dtypes="float16")
def test_moved_inputs_excuse_no_last_bit_of_a_copy(op, gen):
    def last_bit_lost(x):
        result = x.T.copy()
        result.view("uint16")[0, 0] ^= 1
        return result

    for _ in range(20):
        with fails("compared exactly"):
            op.check(gen((3, 4)), by=last_bit_lost)


def in_order(x):
    return np.cumsum(x, 0, x.dtype)[-1]


def normalized(x, bias):
    centred = x + bias - in_order(x + bias) / len(x)
    return centred / np.sqrt(in_order(centred**2) / len(x))


def normalized_backward(grad, x, bias):
    unit, scale = normalized(x, bias), 1 / (x + bias).std(0)
    own = scale * (grad - in_order(grad) / len(x) - unit * in_order(grad * unit) / len(x))
    return own, in_order(own)


@case(lambda x, bias: normalized(np.asarray(x), np.asarray(bias)))
def test_what_cancels_inside_an_opaque_reference_is_allowed_for(op, gen):
    x, bias = gen.normal((400, 8)), gen(8, 2, 4)
    op.check(x, bias, by=normalized)
    with fails():
        op.check(x, bias, by=lambda *args: normalized(*args) + np.float32(2e-4))


@op_case(lambda *args: normalized(*args), ref=normalized, places="cpu", dtypes="float32")
def test_a_gradient_may_be_nothing_but_rounding(op, gen):
    def leaking(*args):
        own, of_bias = normalized_backward(*args)
        return own, of_bias + np.float32(0.01)

    x, bias = gen.normal((400, 8)), gen.normal(8)
    op.check_grad(x, bias, backward=normalized_backward)
    with fails(r"argument 1 \(bias\) is wrong"):
        op.check_grad(x, bias, backward=leaking)


def scattered(index, values):
    np.add.at(total := np.zeros_like(values[:10]), index, values)
    return total


@case(scattered, dtypes="float16, bfloat16")
def test_a_scattered_sum_of_equal_terms_may_drift_in_a_half_type(op, gen):
    index = np.arange(400) % 10
    op.check(index, np.tile(gen(16, 0.5, 1), (400, 1)), by=scattered)
    for values in (gen((400, 16)), np.ones((400, 16), op.dtype)):
        with fails():
            op.check(index, values, by=lambda i, v: scattered(i[10:], v[10:]))


@case(np.trace, dtypes="float16")
def test_a_trace_has_only_the_terms_of_its_diagonal(op):
    x = np.ones((3, 11), "float16")
    x[range(3), range(3)] = 0.5, 0.1, -0.5
    op.check(x, by=lambda x: in_order(x.diagonal()))


def test_a_gross_error_ends_the_trials_early(project):
    run = project.write(
        """
        calls = []

        def ref(x):
            calls.append(x.size)
            return x / x.sum()

        @op_case(lambda x: x / x[1:].sum(), ref=ref, dtypes="float32", places="cpu")
        def test_it(op, gen):
            with pytest.raises(AssertionError, match="differs"):
                op.check(gen(4, 1, 2))
            assert len(calls) < 10
        """
    ).run()
    assert not run.having("failed"), run.text
