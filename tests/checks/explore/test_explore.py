"""`op.explore`: what it derives, what it excuses, and what it prints."""

import re
import textwrap

import numpy as np
import pytest

from pytest_opverify import op_case

FLOATS = "float64, float32, float16, bfloat16"
pytestmark = op_case(places="cpu", dtypes="float32")


def failure(op, *args, **attrs):
    with pytest.raises(AssertionError) as error:
        op.explore(*args, **attrs)
    return str(error.value)


def families(message):
    return message.splitlines()[0].rpartition("failed: ")[2].split(", ")


def snippets(message):
    """The code of each family: the first lines under its heading that are indented by four."""
    found = re.findall(r"^\S.*\n((?:    .*\n)+)", message, re.M)
    return [textwrap.dedent(code) for code in found]


def assert_reproduces(op, message, **names):
    assert snippets(message)
    for code in snippets(message):
        with pytest.raises(AssertionError):
            exec(code, {"op": op, "np": np, **names})


class Spy:
    """A right kernel that remembers its calls."""

    __name__ = "spy"

    def __init__(self, function):
        self.function, self.calls = function, []

    def __call__(self, *args, **attrs):
        self.calls.append((args, attrs))
        return self.function(*args, **attrs)

    def explore(self, op, *args, **attrs):
        self.calls.clear()
        op.explore(*args, **attrs)
        return [args for args, _ in self.calls]


def spying(function, **options):
    spy = Spy(function)

    def decorate(test):
        return op_case(spy, ref=function, **options)(pytest.mark.parametrize("spy", [spy])(test))

    return decorate


def softmax(x, axis=-1):
    exponentials = np.exp(x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def wide(function):
    def kernel(*arrays, **attrs):
        inputs = [a.astype("float32") if a.itemsize == 2 else a for a in arrays]
        return np.asarray(function(*inputs, **attrs)).astype(arrays[0].dtype)

    return kernel


@spying(np.matmul)
def test_axes_that_must_agree_are_kept_together_and_others_are_not(op, gen, spy):
    seen = {(a.shape, b.shape) for a, b in spy.explore(op, gen((3, 5)), gen((5, 4)), only="sizes")}
    assert all(a[1] == b[0] for a, b in seen)
    assert {0, 1, 31, 32, 33, 1023, 1024, 1025, 4099, 50_257} <= {a[1] for a, _ in seen}
    assert ((3, 0), (0, 4)) in seen
    assert {0, 1, 1025} <= {a[0] for a, _ in seen} & {b[1] for _, b in seen}
    lengths = [(*a, b[1]) for a, b in seen]
    for unit in (8, 16, 64):
        assert any(all(n and n % unit == 0 for n in own) for own in lengths)
    assert any(all(n > 128 and n % 2 for n in own) for own in lengths)


@spying(np.add)
def test_broadcast_axes_stay_and_scalars_come(op, gen, spy):
    seen = {(a.shape, b.shape) for a, b in spy.explore(op, gen((3, 1)), gen(4), only="sizes")}
    assert ((), ()) in seen and ((3, 1), (4099,)) in seen and ((0, 1), (4,)) in seen


def normalized(x, shape, n):
    assert (n, *shape) == x.shape
    return x / x.shape[-1]


@spying(normalized)
def test_arguments_that_restate_a_length_follow_it(op, gen, spy):
    calls = spy.explore(op, gen((6, 9)), (9,), 6)
    assert len({x.shape for x, _, _ in calls}) > 20


@spying(lambda x, k: np.sort(x)[..., :k])
def test_no_axis_gets_shorter_than_an_argument_needs(op, gen, spy):
    assert min(x.shape[-1] for x, _ in spy.explore(op, gen((2, 9)), 4)) > 2


@spying(lambda x, index: x[index], dtypes="float32, int64")
def test_indices_stay_indices(op, gen, spy):
    calls = spy.explore(op, gen(20), np.array([3, 3, 0, 19]))
    assert all(((index >= 0) & (index < len(x))).all() for x, index in calls)
    assert max(np.nanmax(abs(x)) for x, _ in calls) > 2**53


@spying(np.negative, dtypes=FLOATS)
def test_special_values_lie_in_the_body_and_in_the_tail(op, gen, spy):
    from ml_dtypes import finfo

    arrays = [x.astype("float64").ravel() for (x,) in spy.explore(op, gen((2, 16)), only="values")]
    limits = finfo(op.dtype)
    for value in (np.nan, np.inf, -np.inf, -0.0, limits.max, limits.smallest_subnormal):
        bits = np.float64(value).tobytes()
        spots = {
            i for x in arrays for i in range(x.size) if x[i].tobytes() == bits and x.size < 999
        }
        assert min(spots) < 8 and max(spots) >= 2 * 71 // 8 * 8, value
    assert any((x == 0).all() for x in arrays) and any((x < 0).all() for x in arrays)
    assert any(2.5 in x for x in arrays)
    assert any(x.min() / 5 > np.ptp(x) > 0 for x in arrays if x.min() > 0)


@spying(np.negative, dtypes="int64")
def test_integers(op, gen, spy):
    values = {int(v) for (x,) in spy.explore(op, gen(9, low=1)) for v in x.flat}
    assert {2**24 + 1, 2**53 + 1, -(2**53) - 1, 2**63 - 1, 0} <= values


def strides_of(x):
    strides = x.stride() if hasattr(x, "stride") else x.strides
    return tuple(s // x.itemsize for s in strides) if isinstance(x, np.ndarray) else tuple(strides)


@spying(lambda x: x + x, backends="numpy, torch, paddle")
def test_views_are_views_on_the_device(op, gen, spy):
    calls = spy.explore(op, gen((4, 6)), only="layouts")
    strides = {strides_of(x) for (x,) in calls if tuple(x.shape) == (4, 6)}
    assert strides - {(-6, -1)} == {(6, 1), (1, 4), (14, 2), (9, 1), (0, 1), (1, 0)}
    assert ((-6, -1) in strides) == (op.place.backend == "numpy")


@op_case(lambda x: np.negative(x.ravel("K")).reshape(x.shape), ref=np.negative)
def test_a_layout_failure_is_shrunk_and_reproduces(op, gen):
    message = failure(op, gen((4, 6)))
    assert families(message) == ["transposed"]
    assert "with argument 0 (x) transposed, output differs in 2 of 4" in message
    assert_reproduces(op, message)


def fill_to_the_end(x, out):
    np.lib.stride_tricks.as_strided(out, (out.size,), (out.itemsize,))[:] = 0
    out[...] = x


@op_case(fill_to_the_end, ref=lambda x, out: x, inplace="out")
def test_a_write_beside_a_view(op, gen):
    assert "wrote outside the view of argument 1 (out)" in failure(op, gen(5), gen(5))


@op_case(wide(lambda x: x[..., :1000].sum(-1)), ref=lambda x: x.sum(-1), dtypes="float32, float64")
def test_a_size_failure_is_shrunk_to_the_first_size_that_fails(op, gen):
    message = failure(op, gen((4, 64)))
    assert snippets(message)[0] == "op.check(np.full((1, 1001), 1.0, op.dtype))\n"
    assert_reproduces(op, message)


@op_case(
    wide(lambda x, axis: np.exp(x) / np.exp(x).sum(axis, keepdims=True)), ref=softmax, dtypes=FLOATS
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_failures_are_grouped_by_family(op, gen):
    message = failure(op, gen((4, 64)), axis=-1)
    assert "large" in families(message) and "blocks" not in families(message)
    assert re.search(r"^large: \d of \d", message, re.M)
    assert re.fullmatch(
        r"op.check\(np.array\(\[\[\S+\]\], op.dtype\), axis=-1\)\n", snippets(message)[0]
    )
    assert_reproduces(op, message)
    op.explore(gen((4, 64)), axis=-1, domain=(-10, 10))
    op.explore(gen((4, 64)), axis=-1, skip=families(message))


@op_case(lambda xs, **attrs: xs[0] - xs[1], ref=lambda xs, **attrs: xs[0] + xs[1], dtypes="all")
def test_a_failing_example_is_shrunk_too_and_any_argument_can_be_pasted(op, gen):
    if op.dtype == bool:
        pytest.skip("NumPy does not subtract booleans")
    attrs = {"dtype": np.dtype("int8"), "a b": "it's\n", "lambda": (np.float32(0.1), np.inf)}
    message = failure(op, [gen((5, 5)), gen((5, 5))], **attrs)
    assert "the example fails" in message and "in 1 of 1 elements" in message
    assert_reproduces(op, message)


def needs_rows(x):
    rows, _ = x.shape
    assert rows, "no rows"
    return -x


@op_case(needs_rows, ref=np.negative)
def test_a_kernel_may_refuse_a_rank_but_not_a_size(op, gen):
    message = failure(op, gen((3, 4)))
    assert families(message) == ["empty"]
    assert "the operator raised AssertionError: no rows" in message


def naive_softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def logsumexp(x):
    return np.logaddexp.reduce(x, axis=-1)


@op_case(wide(softmax), ref=naive_softmax, dtypes=FLOATS)
@op_case(wide(naive_softmax), ref=naive_softmax, dtypes=FLOATS)
@op_case(wide(lambda x: np.logaddexp(x, 0)), ref=lambda x: np.log(1 + np.exp(x)), dtypes=FLOATS)
@op_case(
    wide(lambda x: np.hypot.reduce(x, -1)), ref=lambda x: np.sqrt((x * x).sum(-1)), dtypes=FLOATS
)
@op_case(
    wide(lambda x: np.sqrt((x * x).sum(-1))),
    ref=lambda x: np.linalg.norm(x, axis=-1),
    dtypes=FLOATS,
)
@op_case(wide(lambda x: np.maximum(x, 0)), ref=lambda x: np.where(x > 0, x, 0), dtypes=FLOATS)
def test_a_kernel_is_not_blamed_where_its_reference_fails(op, gen):
    op.explore(gen((4, 64)), skip="sizes")


@op_case(
    lambda x: x.shape[-1] - 1 - x[..., ::-1].argmax(-1), ref=lambda x: x.argmax(-1), dtypes=FLOATS
)
def test_ties_count_only_in_their_own_family(op):
    assert "ties" in families(failure(op, np.arange(12.0).reshape(2, 6)[:, ::-1], skip="nan"))
    op.explore(np.arange(12.0).reshape(2, 6)[:, ::-1], skip="ties, nan")


@op_case(
    lambda x, y: np.clip(x.astype("int64") * y, -128, 127).astype("int8"),
    ref=np.multiply,
    dtypes="int8",
)
@op_case(np.floor_divide, ref=np.floor_divide, dtypes="int32")
def test_integer_overflow_and_division_by_zero_have_no_right_answer(op, gen):
    op.explore(gen(9, 1, 9), gen(9, 1, 9))


@op_case(wide(lambda x: softmax(x) * (x.shape[-1] < 2000)), ref=softmax, dtypes="float16")
def test_a_reference_that_is_slightly_off_excuses_no_gross_error(op):
    assert families(failure(op, np.linspace(-4, 4, 8).reshape(2, 4), only="blocks")) == ["blocks"]


@op_case(lambda x: x * 0, ref=naive_softmax)
def test_the_example_itself_gets_no_excuse(op):
    assert "output differs" in failure(op, np.array([100.0, 101.0]))


@op_case(lambda x: np.expm1(x), ref=lambda x: np.exp(x) - 1, dtypes="float32, float64")
@op_case(lambda x: np.log1p(x), ref=lambda x: np.log(1 + x), dtypes="float32, float64")
@op_case(lambda x: x[..., ::-1].prod(-1), ref=lambda x: x.prod(-1))
def test_a_kernel_may_be_better_than_its_reference_or_take_another_order(op, gen):
    op.explore(gen((3, 9), 0.5, 1.5))


def by_parts(x, y):
    return (x.real * y.real - x.imag * y.imag) + 1j * (x.real * y.imag + x.imag * y.real)


@op_case(by_parts, ref=np.multiply, dtypes="complex")
def test_complex_overflow_may_show_in_either_part(op, gen):
    op.explore(gen(9), gen(9), skip="0-d")


@spying(np.power)
def test_a_domain_for_each_argument(op, gen, spy):
    exponents = np.array([2.0, 3.0, 0.5])
    calls = spy.explore(op, gen(3, low=0.1), exponents, domain={0: (0, None), 1: None})
    assert all((x >= 0).all() and set(y.flat) <= {2, 3, 0.5} for x, y in calls)
    assert any(np.isinf(x).any() for x, _ in calls)


@spying(np.negative)
def test_the_budget_is_kept_and_spread_over_the_families(op, gen, spy):
    calls = spy.explore(op, gen((3, 4)), budget=10, skip="blocks, gradients")
    assert len(calls) == 10 + 3  # The example runs twice, and a 0-d call before its view.
    assert any(not x.size for (x,) in calls) and any(np.isnan(x).any() for (x,) in calls)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": "nans"}, "unknown family 'nans'. Did you mean 'nan'"),
        ({"only": "nan", "skip": "values"}, "leave no family"),
        ({"budget": 0}, "budget is a number of samples"),
        ({"domain": (2, 1)}, r"a domain is \(low, high\)"),
        ({"domain": (5, 6)}, "argument 0 .*has values outside its domain"),
        ({"domain": {3: (0, 1)}}, "domain names 3, which is no array"),
    ],
)
@op_case(np.negative, ref=np.negative)
def test_bad_options(op, gen, options, message):
    with pytest.raises(ValueError, match=message):
        op.explore(gen(3), **options)


def quotient_backward(grad, x):
    return grad[..., None] * x.prod(-1, keepdims=True) / x


@op_case(lambda x: x.prod(-1), ref=lambda x: x.prod(-1))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gradients_at_edge_values(op, gen):
    message = failure(op, gen((2, 5), 0.5, 2), backward=quotient_backward)
    assert families(message) == ["gradients"]
    assert_reproduces(op, message, quotient_backward=quotient_backward)


def test_what_was_not_checked_is_counted(project):
    project.write(
        """
        @op_case(lambda x: x.max(-1), ref=lambda x: x.max(-1), dtypes="float32")
        def test_it(op, gen): op.explore(gen((2, 3)), only="empty, one", budget=3)
        """
    )
    run = project.run("--op-place=cpu")
    run.assert_green(1)
    counts = "explored samples: 3 checked; 1 over the budget; 1 refused by the reference"
    assert counts in run.summary


@pytest.mark.parametrize(
    ("marker", "options", "reason"),
    [
        ("np.negative", "", "has no reference. Pass op_case(ref=...)"),
        ("np.max, ref=np.max", "only='empty'", "checked no sample (1 refused by the reference)"),
    ],
)
def test_an_exploration_of_nothing_is_no_pass(project, marker, options, reason):
    project.write(
        f"""
        @op_case({marker}, dtypes="float32")
        def test_it(op, gen): op.explore(gen(3), {options})
        """
    )
    run = project.run("--op-place=cpu", "-rs")
    assert list(run.outcomes.values()) == ["skipped"] and reason in run.text


def test_a_device_without_views_or_a_reference_is_compared_with_its_cpu(project):
    project.conftest(acme=True).write(
        """
        @op_case("twice", backends="acme", places="npu", dtypes="float32")
        @op_case("skewed", backends="acme", places="npu", dtypes="float32")
        def test_it(op, gen): op.explore(gen((2, 3)), skip="0-d")
        """
    )
    run = project.run()
    assert run.rows == {"twice acme npu": "verified float32", "skewed acme npu": "FAILED float32"}
    assert "dropped, as acme on npu has no strided views" in run.text


@op_case("abs", ref=np.abs, backends="paddle, torch, jax", modes="all")
def test_a_frameworks_operator_in_every_mode(op, gen):
    op.explore(gen((2, 5)), only="empty, transposed, inf, subnormals, gradients")


@op_case("elementwise_sub", ref=np.subtract, backends="paddle", modes="all")
@op_case("Sub", ref=np.subtract, backends="onnxruntime")
def test_an_operator_by_slots(op, gen):
    op.explore(gen((2, 5)), gen(5), budget=40)


@op_case(
    lambda x, mean, weight: x * weight[:, None] - (mean * weight)[:, None],
    ref=lambda x, mean, weight: (x - mean[:, None]) * weight[:, None],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_where_the_result_overflows_a_factor_may_be_multiplied_out(op, gen):
    op.explore(gen((4, 13)), gen(4), gen(4), only="large")


def attend(query, keys):
    return softmax(query @ keys.T) @ keys


def attend_backward(grad, query, keys):
    weights = softmax(query @ keys.T)
    outer = grad @ keys.T
    # As a fused kernel has it: the two terms are rounded apart.
    inner = weights * (outer - (grad * (weights @ keys)).sum(-1, keepdims=True))
    return inner @ keys, inner.T @ query + weights.T @ grad


@op_case(attend, ref=attend)
@pytest.mark.parametrize("draw", range(3))
def test_a_saturated_attention_keeps_the_rounding_of_its_products(op, gen, draw):
    def lost(grad, query, keys):
        slopes = attend_backward(grad, query, keys)
        return [np.where(np.abs(query).max() > 20, np.nan, slope) for slope in slopes]

    example = gen((5, 8)), gen((7, 8))
    op.explore(*example, only="gradients", backward=attend_backward)
    assert families(failure(op, *example, only="gradients", backward=lost)) == ["gradients"]


def picked_median(grad, x, axis):
    middle = np.argsort(x, axis)[:, [(x.shape[1] - 1) // 2, x.shape[1] // 2]]
    slopes = np.zeros_like(x)
    np.add.at(slopes, (np.arange(len(x))[:, None], middle), grad[:, None] / 2)
    return slopes


@op_case(np.median, ref=np.median)
@pytest.mark.parametrize("draw", range(6))
def test_the_median_of_equal_values_may_pick_any_one(op, gen, draw):
    op.explore(gen((4, 6)), axis=1, only="gradients", backward=picked_median)


@op_case(lambda x, least: x.clip(least).astype(x.dtype), ref=lambda x, least: x, dtypes="int4")
def test_a_narrow_integer_gets_a_verdict(op, gen):
    op.explore(gen(9, 1, 3), least=-8)
    assert "negative" in families(failure(op, gen(9, 1, 3), least=0))
