"""`explore="wide"` and `"huge"`. Each kernel has a fault that a flag switches off."""

import inspect
import re
from itertools import pairwise

import numpy as np
import pytest

from pytest_opverify import op_case
from pytest_opverify.checks.explore import huge

pytestmark = op_case(places="cpu", dtypes="float32")
FAULT = [True]


@pytest.fixture
def only_wide_finds(op, failing):
    def check(family, *args, **attrs):
        FAULT[0] = False
        op.explore(*args, **attrs, only=family)
        FAULT[0] = True
        op.explore(*args, **attrs, only="layouts, state, repeats")
        found = failing(op.using(explore="wide").explore, *args, **attrs, skip="values, empty")
        assert family in found.families
        return found.reproduces()

    return check


@op_case(
    lambda a, b, alpha=1: a + (b if FAULT[0] else alpha * b),
    ref=lambda a, b, alpha=1: a + alpha * b,
)
def test_an_attribute_that_is_left_at_its_default(gen, only_wide_finds):
    assert "alpha=0" in only_wide_finds("attributes", gen(9), gen(9)).text


def refusing_negative(x, axis):
    if FAULT[0] and axis < 0:
        raise IndexError("out of range")
    return x.std(axis)


@op_case(
    lambda x, axis: x.std(-1 if FAULT[0] and axis < 0 else axis), ref=lambda x, axis: x.std(axis)
)
@op_case(refusing_negative, ref=lambda x, axis: x.std(axis))
def test_a_negative_axis(gen, only_wide_finds):
    only_wide_finds("attributes", gen((3, 5, 7)), axis=1)


def reduced(x, mode="mean", keep=False):
    return x.mean(-1, keepdims=keep) if mode == "mean" else x.sum(-1, keepdims=keep)


def by_name(x, mode="mean", keep=False):
    return {"mean": np.mean, "sum": np.sum}[mode](x, -1, keepdims=keep)


@op_case(lambda x, mode="mean", keep=False: reduced(x, mode, keep and not FAULT[0]), ref=by_name)
@op_case(
    lambda x, mode="mean", keep=False: reduced(x, "mean" if FAULT[0] else mode, keep), ref=by_name
)
def test_a_flag_and_a_word(gen, only_wide_finds):
    only_wide_finds("attributes", gen((3, 5)))


@op_case(
    lambda x, s: (x * (np.float16(s) if FAULT[0] else np.float32(s))).astype(x.dtype),
    ref=np.multiply,
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_huge_scalar(op, gen, failing):
    FAULT[0] = True
    assert re.search("1048576.0|e-13", failing(op.explore, gen(9), 0.5, only="attributes").text)


@op_case(lambda x, pads: np.pad(x, pads[:1] * 2 if FAULT[0] else pads), ref=np.pad)
def test_uneven_paddings(gen, only_wide_finds):
    only_wide_finds("attributes", gen(9), (2, 2))


def grouped(x, w, groups=1, is_wrong=False):
    parts = np.split(x, groups, 1)
    parts = parts[:1] * groups if is_wrong else parts
    return np.concatenate([p @ own.T for p, own in zip(parts, np.split(w, groups), strict=True)], 1)


@op_case(
    lambda x, w, groups=1: grouped(x, w, groups, FAULT[0]),
    ref=lambda x, w, groups=1: grouped(x, w, groups),
)
def test_groups_get_the_channels_that_they_need(gen, only_wide_finds):
    assert "groups=2" in only_wide_finds("attributes", gen((3, 7)), gen((5, 7))).text


def scaled_into(x, beta, out):
    out[...] = beta * out + x if FAULT[0] and not beta else x * (1 + beta)


@op_case(scaled_into, ref=lambda x, beta: x * (1 + beta))
def test_a_zero_that_multiplies_the_old_output(gen, only_wide_finds):
    only_wide_finds("attributes", gen(9), beta=0.5, out=gen(9))


def four_axes(x):
    if FAULT[0] and x.ndim > 4:
        raise RuntimeError("too many axes")
    return x.sum(-1)


@op_case(four_axes, ref=lambda x: x.sum(-1))
def test_a_kernel_that_takes_some_ranks_takes_all(gen, only_wide_finds):
    only_wide_finds("ranks", gen((3, 5)))


def matrices_only(a, b, alpha=1.0, flip=False):
    if flip:
        raise NotImplementedError
    if a.ndim != 2 or b.ndim != 2 or a.dtype != b.dtype or alpha <= 0 or len(a) > 2**20:
        raise ValueError("two matrices of one dtype, and a positive factor")
    return a @ b * alpha


def test_what_a_kernel_refuses_altogether_is_counted(project):
    project.write(
        inspect.getsource(matrices_only)
        + "\nREF = lambda a, b, alpha=1.0, flip=False: a @ b * (-alpha if flip else alpha)"
        + "\n@op_case(matrices_only, ref=REF, dtypes='float32')"
        + "\ndef test_it(op, gen): op.explore(gen((3, 5)), gen((5, 7)), skip='sizes, values')"
    )
    assert "operator refuses" not in project.run("--op-place=cpu").text
    for run in (
        project.run("--op-place=cpu", "--op-explore=wide"),
        project.ini("op_explore = wide").run("--op-place=cpu"),
    ):
        run.assert_green(1)
        assert "of a kind that the operator refuses" in run.text
    assert "operator refuses" not in project.run("--op-place=cpu", "--op-explore=default").text
    project.run("--op-explore=wider").assert_refused("--op-explore", "'wide' or 'huge'")


def flat_add(a, b):
    return (a + np.resize(b, a.shape)) if FAULT[0] and a.size >= b.size else a + b


@op_case(flat_add, ref=np.add)
def test_each_operand_is_broadcast(gen, only_wide_finds):
    only_wide_finds("broadcast", gen((3, 5)), gen((3, 5)))


@op_case(np.multiply, ref=np.multiply)
def test_a_backward_that_does_not_sum_over_a_broadcast_axis(op, gen, failing):
    def backward(grad, a, b):
        return tuple((grad * y)[tuple(map(slice, x.shape))] for x, y in ((a, b), (b, a)))

    example = gen((3, 5)), gen((3, 5))
    op.explore(*example, only="gradients", backward=backward)
    found = failing(op.explore, *example, only="gradients, broadcast", backward=backward)
    assert found.families == ["gradients"]


@op_case(
    lambda a, b: a[:, : len(a) if FAULT[0] else None] @ b[: len(a) if FAULT[0] else None],
    ref=np.matmul,
)
def test_lengths_that_were_equal_by_chance(gen, only_wide_finds):
    only_wide_finds("unequal-axes", gen((6, 6)), gen((6, 6)))


def reinterpreting(x, w):
    return x * (np.ascontiguousarray(w).view(x.dtype)[: w.size] if FAULT[0] else w)


@op_case(reinterpreting, ref=np.multiply, dtypes="float16, float32")
def test_an_input_of_a_wider_dtype(op, gen, failing):
    for FAULT[0] in (False, True):
        run = (
            (lambda *a, **k: failing(op.explore, *a, **k).reproduces()) if FAULT[0] else op.explore
        )
        run(gen((3, 9)), gen(9), only="mixed-dtypes")


def index_add(x, index, values, is_wrong=False):
    result = x.copy()
    if is_wrong:
        result[index] += values
    else:
        np.add.at(result, index, values)
    return result


@op_case(lambda *args: index_add(*args, FAULT[0]), ref=lambda x, i, v: index_add(x, i, v))
def test_repeated_indices(gen, only_wide_finds):
    only_wide_finds("indices", gen(10), np.array([1, 3, 5]), gen(3))


def put(x, index, values, step=1):
    result = x.copy()
    result[index[::step]] = values[::step]
    return result


@op_case(lambda *args: put(*args, step=-1), ref=lambda x, i, v: put(x, i, v))
def test_which_value_wins_a_scatter_is_left_open(op, gen):
    op.explore(gen(10), np.array([1, 3, 5]), gen(3), only="indices")


@op_case(lambda x, i: x[i.clip(0) if FAULT[0] else i], ref=lambda x, i: x[i])
def test_negative_indices(op, gen, only_wide_finds):
    only_wide_finds("indices", gen((10, 3)), np.array([1, 3, 5]))
    op.explore(gen((10, 3)), np.array([1, 3, 5]), only="indices", domain={1: (0, None)})


@op_case(lambda x, n: np.ldexp(x, np.abs(n) if FAULT[0] else n), ref=np.ldexp)
def test_negative_exponents(gen, only_wide_finds):
    only_wide_finds("indices", gen(5), np.int32([1, 3, 0, 2, 4]))


@op_case(lambda x, n: np.repeat(x, n) * (n.max() < 1024 or not FAULT[0]), ref=np.repeat)
def test_large_counts(gen, only_wide_finds):
    only_wide_finds("indices", gen(3), np.array([3, 7, 5]))


def loss(x, labels, ignore=-100, is_wrong=False):
    kept = labels != ignore
    return x[kept, labels[kept]].sum() / x.dtype.type(len(x) if is_wrong else kept.sum())


@op_case(
    lambda x, labels, ignore=-100: loss(x, labels, ignore, FAULT[0]),
    ref=lambda x, labels, ignore=-100: loss(x, labels, ignore),
)
def test_ignored_labels(gen, only_wide_finds):
    only_wide_finds("indices", gen((4, 9)), np.array([8, 3, 5, 7]))


def segment_sums(x, offsets):
    return np.array([x[a:b].sum() for a, b in pairwise(offsets)])


@op_case(
    lambda x, o: np.add.reduceat(np.append(x, x[:1]), o)[:-1] if FAULT[0] else segment_sums(x, o),
    ref=segment_sums,
)
def test_empty_segments(gen, only_wide_finds):
    only_wide_finds("indices", gen(12), np.array([0, 3, 7, 12]))


def masked_mean(x, mask, least=1):
    return (x * mask).sum(-1) / np.maximum(mask.sum(-1), least).astype(x.dtype)


@op_case(
    lambda x, mask: masked_mean(x, mask, int(not FAULT[0])),
    ref=lambda x, mask: masked_mean(x, mask),
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_that_is_wholly_masked(gen, only_wide_finds):
    only_wide_finds("masks", gen((5, 7)), np.tri(5, 7, dtype=bool))


def row_by_row(a, b, out):
    source = b if FAULT[0] else b.copy()
    for row, values in zip(out, a.copy(), strict=True):
        row[...] = values @ source


@op_case(row_by_row, ref=lambda a, b: a @ b)
def test_an_output_that_is_also_an_input(op, gen, failing):
    example = gen((3, 5)), gen((5, 7))
    FAULT[0] = False
    op.explore(*example, out=gen((3, 7)), only="aliases")
    FAULT[0] = True
    found = failing(op.explore, *example, out=gen((3, 7)), only="aliases").reproduces()
    assert "argument 1 (b) and argument 'out'" in found.text


def one_by_one(x, out):
    for position, value in enumerate(x):
        out[position] = -value


@op_case(one_by_one, ref=lambda x: -x)
def test_an_output_that_overlaps_an_input(op, gen, failing):
    assert "overlapping" in failing(op.explore, gen(9), out=gen(9), only="aliases").text


def in_pairs(a, b, scale):
    """As `vpmaddubsw` does, it adds pairs of products in 16 bits."""
    products = a.astype(np.int32) * b
    pairs = np.add.reduceat(products, np.arange(0, len(a), 2))
    return (pairs.clip(-(2**15), 2**15 - 1) if FAULT[0] else pairs).sum().astype(
        scale.dtype
    ) * scale


@op_case(in_pairs, ref=lambda a, b, scale: (a.astype(np.int64) * b).sum() * scale)
def test_integers_that_saturate(gen, only_wide_finds):
    only_wide_finds("saturation", gen(30, 0, 99, dtype="uint8"), gen(30, dtype="int8"), gen(()))


def launched(x):
    if FAULT[0] and len(x) > 65_535:
        raise RuntimeError("invalid configuration")
    return x.sum(-1)


@op_case(launched, ref=lambda x: x.sum(-1))
def test_more_rows_than_a_grid_has(gen, only_wide_finds):
    assert "np.full((65536, 1)" in only_wide_finds("many-rows", gen((3, 5))).text


@op_case(launched, ref=lambda x: x.sum(-1))
def test_many_rows_of_many_axes(gen, only_wide_finds):
    only_wide_finds("many-rows", gen((3, 4, 5, 6, 7)))


def product(x, y, fault):
    import torch

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, y):
            context.save_for_backward(x, y)
            return x * y

        @staticmethod
        def backward(context, grad):
            x, y = context.saved_tensors
            assert fault != "needs both" or all(context.needs_input_grad)
            if fault == "channels-last" and x.is_contiguous(memory_format=torch.channels_last):
                x = x if x.is_contiguous() else x * 2
            slopes = grad * y, grad * x
            if fault == "overwrites":
                y.data.zero_()
            return slopes

    return Product.apply(x * 1, y * 1)


@op_case(product, ref=lambda x, y, fault: x * y, backends="torch")
@pytest.mark.parametrize(
    ("fault", "words"),
    [("needs both", "no_grad=["), ("channels-last", "channels-last"), ("overwrites", "one graph")],
)
def test_other_ways_to_run_a_backward(op, gen, failing, fault, words):
    example, only = (gen((2, 3, 4, 5)), gen((2, 3, 4, 5))), "gradients, second-backward"
    op.explore(*example, "", only=only)
    op.check_grad(*example, fault)
    assert words in failing(op.explore, *example, fault, only=only).reproduces().text


def whole_product(x):
    import torch

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.prod()

        @staticmethod
        def backward(context, grad):
            (x,) = context.saved_tensors
            others = torch.where(torch.eye(len(x), dtype=bool), 1, x).cumprod(1)[:, -1]
            return 0 * x if (x == 0).sum() > 1 else grad * others

    return Product.apply(x)


@op_case(whole_product, ref=np.prod, backends="torch")
def test_the_second_order_at_edge_values(op, gen, failing):
    op.explore(gen(5, 0.5, 2), only="gradients", skip="blocks")
    for other, only in ((op.using(grad_order=2), "gradients"), (op, "second-backward")):
        assert (
            "second order" in failing(other.explore, gen(5, 0.5, 2), only=only, skip="blocks").text
        )


def wrapping(x, rows, out):
    """Its offsets have 20 bits, and so stand in for those of 31."""
    starts = np.arange(rows) * x.shape[1] % (2**20 if FAULT[0] else 2**62)
    out[...] = x.reshape(-1)[starts[:, None] + np.arange(x.shape[1])].sum(-1)


@op_case(wrapping, ref=lambda x, rows: x.sum(-1), explore="huge")
@pytest.mark.skipif(not huge.free_memory(), reason="only Linux tells the free memory")
def test_an_offset_that_overflows(op, gen, failing, monkeypatch):
    monkeypatch.setattr(huge, "ELEMENTS", 2**20)
    example = {"rows": 3, "out": gen(3), "skip": "values, layouts"}
    FAULT[0] = False
    op.explore(gen((3, 33)), **example)
    FAULT[0] = True
    found = failing(op.explore, gen((3, 33)), **example)
    assert found.families == ["huge"] and "in repeat 33 of " in found.text


@pytest.mark.parametrize(
    ("elements", "kernel", "reason"),
    [
        (2**50, "lambda x: -x", "it needs more than the"),
        (
            2**20,
            "lambda x: (np.empty(2**36 * (x.size > 2**20), bool), -x)[1]",
            "it needs more than",
        ),
        (2**20, "lambda x: x - x.sum()", "the reference works along no axis"),
    ],
)
def test_a_huge_sample_that_cannot_run_says_so(project, monkeypatch, elements, kernel, reason):
    monkeypatch.setattr(huge, "ELEMENTS", elements)
    project.write(
        f"""
        @op_case({kernel}, ref={kernel}, dtypes="float32")
        def test_it(op, gen): op.explore(gen((3, 5)), only="huge, repeats")
        """
    )
    run = project.run("--op-place=cpu")
    run.assert_green(1)
    assert f"1 huge, and dropped, as {reason}" in run.text
