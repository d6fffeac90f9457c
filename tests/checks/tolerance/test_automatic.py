"""The automatic tolerance: each right kernel passes, and a wrong one beside it fails."""

import math

import ml_dtypes
import numpy as np
import pytest

from pytest_opverify import op_case

FLOATS = "float64, float32, float16, bfloat16"
HALVES = "float16, bfloat16"
pytestmark = op_case(places="cpu", dtypes=FLOATS)


def fails(message="differs"):
    return pytest.raises(AssertionError, match=message)


def either(right):
    """A kernel that computes in at least float32, by `right` unless it is given another way."""

    def kernel(*arrays, by=right, narrow=False):
        dtype = arrays[0].dtype
        wide = arrays if narrow or dtype.itemsize > 2 else [a.astype("float32") for a in arrays]
        with np.errstate(all="ignore"):
            return np.asarray(by(*wide)).astype(dtype)

    return kernel


def case(ref, right=None, **options):
    return op_case(either(right or ref), ref=lambda *arrays, **_: ref(*arrays), **options)


def one_by_one(x):
    return x.cumsum(-1, x.dtype)[..., -1]


def softmax(x, total=lambda x: x.sum(-1)):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / total(exponentials)[..., None]


def next_up(x):
    return np.where(x == 0, x, np.nextafter(x, x + x))


@case(lambda x: x.sum(-1), one_by_one)
def test_a_long_sum(op, gen):
    for x in (gen((8, 50_000)), gen((8, 50_000), low=0), np.full((1, 20_000), 0.1)):
        op.check(x)
        op.check(x, by=lambda x: x.sum(-1))
        with fails():
            op.check(x, by=lambda x: x[:, 2048:].sum(-1))


@case(lambda x: x.sum(-1), dtypes="float32, float64")
def test_one_term_missing_from_a_long_sum(op, gen):
    with fails():
        op.check(gen((4, 100_000)), by=lambda x: x[:, :-1].sum(-1))


@case(np.matmul, lambda a, b: one_by_one(a[:, None] * b.T))
def test_a_matmul_with_4096_terms(op, gen):
    a, b = gen((8, 4096)), gen((4096, 8))
    op.check(a, b)
    op.check(a, b, by=np.matmul)
    narrower = {8: "float32", 4: "float16", 2: op.dtype}[op.dtype.itemsize]
    with fails():
        op.check(a, b, by=lambda a, b: one_by_one((a[:, None] * b.T).astype(narrower)))


@case(softmax, lambda x: softmax(x, one_by_one))
def test_a_softmax_over_50000_classes(op, gen):
    x = gen((2, 50_000))
    op.check(x)
    for wrong in (np.zeros_like, lambda x: softmax(x) * 0.9, lambda x: softmax(x)[:, ::-1]):
        with fails():
            op.check(x, by=wrong)


@case(softmax, dtypes="float16")
def test_a_composite_may_round_after_each_step(op, gen):
    op.check(gen((50, 200), -8, 8), narrow=True)


@case(lambda x: x.var(-1), dtypes="float16")
def test_small_errors_in_all_elements_are_no_rounding(op, gen):
    x = gen((64, 700))
    op.check(x)
    with fails("too many errors are this large to be rounding"):
        op.check(x, by=lambda x: x.var(-1, ddof=1))


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(0.8 * x))


@case(tanh_gelu, dtypes="float16, float32")
def test_a_kernel_may_cancel_where_the_reference_does(op, gen):
    op.check(gen(5000, -9, -3), narrow=True)
    with fails():
        op.check(gen(5000, -3, -1), by=lambda x: tanh_gelu(x) * 1.05)


@case(np.expm1, dtypes="float32, float64")
def test_but_not_where_the_reference_does_not(op, gen):
    x = gen(100, -1e-9, 1e-9)
    op.check(x)
    with fails():
        op.check(x, by=lambda x: np.exp(x) - 1)


@case(np.exp, dtypes="float64")
def test_float32_inside_a_float64_kernel(op, gen):
    with fails():
        op.check(gen(9), by=lambda x: np.exp(x.astype("float32")))


@pytest.mark.parametrize(
    "move",
    [
        lambda x: np.maximum(x, 0),
        lambda x: x * (x > 0),
        lambda x: np.asarray(x).T[::-1],
        lambda x: np.sort(x, axis=-1),
        lambda x: x.max(-1),
        lambda x: np.clip(x, -0.3, 0.3),
        lambda x: -np.pad(x, 1, constant_values=0.1),
        lambda x: x[x > 0],
        lambda x: np.floor(x) if x.size else x,
    ],
)
@op_case(
    lambda x, move, spoil: spoil(np.asarray(move(x)).astype(x.dtype)),
    ref=lambda x, move, spoil: move(x),
)
def test_what_only_moves_or_selects_is_exact(op, gen, move):
    x = gen((6, 7), -2, 2)
    op.check(x, move, lambda y: y)
    with fails("compared exactly, as it only moves or selects"):
        op.check(x, move, next_up)


@case(lambda x: np.logaddexp(x, 0), dtypes="float32")
@case(np.tanh, dtypes="float32")
def test_arithmetic_that_happens_to_give_its_input_or_a_constant_is_not_exact(op, gen):
    x = gen(9, 50, 60)
    exact = op(x)
    op.check(x, by=lambda _: next_up(exact))


@case(np.floor)
def test_an_input_on_a_jump_hides_nothing(op, gen):
    whole = np.arange(1.0, 40)
    below = np.nextafter(whole.astype(op.dtype), np.zeros((), op.dtype))
    op.check(whole)
    with fails("differs in 39 of 39"):
        op.check(whole, by=lambda x: np.ceil(x) - 1)
    with fails("differs in 39 of 39"):
        op.check(below, by=np.round)


@case(lambda x, y: np.floor(x * y), dtypes=HALVES)
@case(lambda x, y: np.floor(np.asarray(x) * np.asarray(y)), dtypes=HALVES)
def test_a_rounded_value_near_a_jump_may_land_on_either_side(op, gen):
    x, y = gen(20_000, 1, 4), gen(20_000, 1, 4)
    assert (np.floor(x * y) != np.floor(x.astype("float64") * y.astype("float64"))).any()
    op.check(x, y, narrow=True)
    with fails():
        op.check(np.array([2.0]), np.array([3.0]), by=lambda x, y: np.ceil(x * y) - 1)


@op_case(
    lambda x, shift=0: np.round(x / x.dtype.type(0.03)).astype("int8") + np.int8(shift),
    ref=lambda x, shift=0: np.round(x / 0.03).astype("int8"),
    dtypes="float16",
)
def test_an_integer_output_too(op, gen):
    x = gen(5000)
    assert (op(x) != np.round(x.astype("float64") / 0.03)).any()
    op.check(x)
    with fails("compared exactly"):
        op.check(x, shift=1)


@op_case(lambda x: x.size - 1 - x[::-1].argmax(), ref=lambda x: x.argmax())
@op_case(lambda x: np.int64(2), ref=np.argmax, dtypes="float32")
def test_an_index_gets_no_allowance_for_ties_or_near_ties(op):
    with fails():
        op.check(np.array([0, 1 + 2**-23, 1 + 2**-23 * (op(np.ones(1)) == 0)]))


@op_case(lambda x: np.where(x > x.dtype.type(0.3), x, x - x), ref=lambda x: np.where(x > 0.3, x, 0))
def test_a_threshold_may_be_rounded_to_the_dtype(op):
    op.check(np.array([0.1, 0.3, 0.5]))


@case(lambda x: 256 * x, dtypes="float16")
def test_the_edge_of_overflow(op):
    op.check(np.array([255.9]), by=lambda x: x * np.inf)
    with fails():
        op.check(np.array([250.0]), by=lambda x: x * np.inf)
    with fails():
        op.check(np.array([300.0]), by=lambda x: x * 0 + 65504)


@case(np.sqrt)
@pytest.mark.filterwarnings("ignore:invalid")
def test_nan_and_infinity_match_by_position(op):
    x = np.array([-1, 4, np.inf])
    op.check(x)
    for wrong in (lambda x: np.sqrt(abs(x)), lambda x: x / np.sqrt(x), lambda x: x * np.nan):
        with fails():
            op.check(x, by=wrong)


@case(np.fft.fft, dtypes="complex")
def test_complex(op, gen):
    def by_matrix(x):
        return x @ np.fft.fft(np.eye(x.size)).astype(x.dtype)

    op.check(gen(500), by=by_matrix)
    with fails():
        op.check(gen(500), by=lambda x: by_matrix(x) * (1 + 1e-3j))


@op_case(lambda x: x.sum(), ref=lambda x: math.fsum(x.tolist()), dtypes="float32")
@op_case(lambda x: x.sum(), ref=lambda x: sum(float(value) for value in x), dtypes="float32")
def test_a_reference_in_plain_python(op, gen):
    x = gen(999)
    op.check(x)
    op.check(np.append(x, -x.sum()))


@op_case(
    lambda x, up: (x.astype("float32") * (1.07 if up else 1)).astype("float8_e4m3fn"),
    ref=lambda x, up: x,
    dtypes="float32, bfloat16",
    out_dtype="float8_e4m3fn",
)
def test_a_cast_must_round_to_nearest(op, gen):
    op.check(gen(100), False)
    with fails():
        op.check(gen(100), True)


@case(np.matmul, dtypes="float32", allow_tf32=True)
def test_tf32_gets_its_own_bound(op, gen):
    def cut_to(digits):
        mask = np.uint32(2**32 - 2 ** (24 - digits))
        return lambda *both: np.matmul(*((x.view("uint32") & mask).view("float32") for x in both))

    a, b = gen((16, 512), low=0), gen((512, 16), low=0)
    op.check(a, b, by=cut_to(11))
    with fails():
        op.check(a, b, by=cut_to(7))


@case(np.sin, dtypes="float32", rtol=1e-3)
def test_a_stated_tolerance_is_obeyed_exactly(op, gen):
    op.check(gen(99), by=lambda x: np.sin(x) * 1.00099)
    with fails("rtol=0.001, atol=0"):
        op.check(gen(99), by=lambda x: np.sin(x) * 1.00101)


@case(lambda x: x, dtypes="float32", rtol=0)
@case(np.sin, dtypes="float32", rtol=0)
def test_even_where_it_is_tighter(op, gen):
    with fails("rtol=0, atol=0"):
        op.check(gen(99), by=lambda x: next_up(op(x)))


def test_the_reference_is_called_again_only_when_the_tight_bound_fails(project):
    project.write(
        """
        calls = []

        def ref(x):
            calls.append(1)
            return np.sin(x).sum(-1)

        @op_case(lambda x: np.sin(x).sum(-1), ref=ref, dtypes="float32")
        def test_it(op, gen):
            op.check(gen((1000, 3), low=0))
            assert len(calls) == 1
            op.check(gen((1000, 300)))
            assert 2 < len(calls) < 30
        """
    )
    project.run("--op-place=cpu").assert_green(1)


@case(np.exp, dtypes="bfloat16")
def test_a_failure_shows_the_allowed_error(op):
    with pytest.raises(AssertionError) as error:
        op.check(np.array([0.0, 1.0]), by=lambda x: np.exp(x) + x)
    lines = [line.split() for line in str(error.value).splitlines()]
    assert lines[0][-3:] == ["(50%;", "automatic", "tolerance)"]
    assert lines[1] == ["index", "actual", "expected", "ulp", "allowed", "error"]
    step = 2 * float(ml_dtypes.finfo("bfloat16").eps)
    assert step < float(lines[2][-1]) < 6 * step
