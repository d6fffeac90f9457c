"""By default, `op.explore` derives only calls that any kernel which takes the example must take.

The kernels here assert what a real one would crash on, and their references assert nothing.
"""

import re
from itertools import pairwise

import numpy as np
import pytest

from pytest_opverify import op_case

pytestmark = op_case(places="cpu", dtypes="float32")
SEEN = []


def explored(op, *args, **attrs):
    """The shapes of the first argument that the kernel was given."""
    SEEN.clear()
    op.explore(*args, **attrs)
    return set(SEEN)


def strict(ref, is_valid, **options):
    def kernel(*args, **attrs):
        assert is_valid(*args, **attrs), "an invalid call"
        SEEN.append(args[0].shape)
        return ref(*args, **attrs)

    return op_case(kernel, ref=ref, **options)


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


@strict(lambda q, k, v: softmax(q @ k.T) @ v, lambda q, k, v: k.shape == v.shape)
def test_equal_axes_stay_equal(op, gen):
    assert len(explored(op, gen((2, 16)), gen((8, 16)), gen((8, 16)), only="sizes")) > 20


def segment_sums(x, offsets):
    return np.stack([x[a:b].sum(0) for a, b in pairwise(offsets)])


def are_offsets(x, offsets):
    return offsets[0] == 0 and offsets[-1] == len(x) and (np.diff(offsets) > 0).all()


@strict(segment_sums, are_offsets, dtypes="float32, int32")
@pytest.mark.parametrize("offsets", [[0, 3, 7, 12], [0, 12], [0, 1, 2, 5, 6, 12]])
def test_offsets_still_divide_their_axis(op, gen, offsets):
    shapes = explored(op, gen((12, 5)), np.int32(offsets), skip="gradients")
    assert {17, 129, 1025} <= {rows for rows, _ in shapes}


def weighted(x, offsets, weights):
    return np.stack(
        [w * x[a:b].sum(0) for w, a, b in zip(weights, offsets, offsets[1:], strict=False)]
    )


@strict(weighted, lambda x, o, w: are_offsets(x, o) and len(o) == len(w) + 1)
def test_offsets_stay_one_longer_than_what_they_belong_to(op, gen):
    assert len(explored(op, gen((12, 5)), np.array([0, 3, 7, 12]), gen(3), only="sizes")) > 20


def by_counts(x, counts):
    return segment_sums(x, np.concatenate([[0], np.cumsum(counts)]))


@strict(by_counts, lambda x, counts: counts.sum() == len(x) and counts.all())
def test_counts_still_add_up(op, gen):
    assert (1025, 6) in explored(op, gen((12, 6)), np.array([3, 4, 5]), only="sizes")


@strict(lambda x, ends: segment_sums(x, [0, *ends]), lambda x, e: are_offsets(x, np.append(0, e)))
def test_offsets_need_not_begin_at_zero(op, gen):
    assert (1025, 6) in explored(op, gen((12, 6)), np.array([3, 7, 12]), only="sizes")


@strict(segment_sums, lambda x, offsets: are_offsets(x, offsets) and not (offsets % 8).any())
def test_aligned_segments_stay_aligned(op, gen):
    assert len(explored(op, gen((48, 5)), np.array([0, 8, 32, 48]), only="sizes")) > 10


def masked_mean(x, lengths):
    return (x * (np.arange(x.shape[1]) < lengths[:, None])).sum(1) / lengths.astype(x.dtype)


@strict(masked_mean, lambda x, lengths: ((lengths > 0) & (lengths <= x.shape[1])).all())
@pytest.mark.parametrize("lengths", [[9, 4, 7], [8, 2, 2]])
def test_lengths_stay_within_their_axis(op, gen, lengths):
    shapes = explored(op, gen((3, 9)), np.array(lengths), only="sizes")
    assert {(3, 7), (3, 1025), (1025, 9)} <= shapes


def bags(x, starts):
    return segment_sums(x, [*starts, len(x)])


@strict(bags, lambda x, starts: are_offsets(x, np.append(starts, len(x))))
@pytest.mark.parametrize("starts", [[0, 3, 5], [0, 2, 7]])
def test_starts_stay_sorted_and_begin_at_zero(op, gen, starts):
    assert (1025, 6) in explored(op, gen((8, 6)), np.array(starts), only="sizes")


def paged_sums(cache, table, lengths):
    return np.stack([cache[own].ravel()[:n].sum() for own, n in zip(table, lengths, strict=True)])


@strict(paged_sums, lambda cache, table, n: (n <= table.shape[1] * cache.shape[1]).all())
def test_a_length_stays_within_its_pages(op, gen):
    table = np.array([[7, 1, 0], [3, 8, 2]])
    assert (9, 2) in explored(op, gen((9, 4)), table, np.array([10, 5]), only="sizes")


@strict(lambda x, sizes: by_counts(x, np.array(sizes)), lambda x, sizes: sum(sizes) == len(x))
def test_a_list_of_sizes_still_adds_up(op, gen):
    assert (12, 129) in explored(op, gen((12, 5)), [3, 4, 5], only="blocks")


@strict(segment_sums, are_offsets)
def test_a_list_of_offsets_still_divides_its_axis(op, gen):
    assert (129, 5) in explored(op, gen((12, 5)), [0, 3, 7, 12], only="blocks")


@strict(np.linalg.solve, lambda a, b: not a.size or np.linalg.cond(a) < 100)
def test_a_triangular_matrix_stays_well_conditioned(op, gen):
    example = np.tril(gen((4, 4))) + 3 * np.eye(4), gen((4, 2))
    assert (65, 65) in explored(op, *example, only="sizes")


def one_hot_loss(x, labels):
    return (x * (np.arange(x.shape[1]) == labels[:, None])).sum(1)


@strict(one_hot_loss, lambda x, y: (((y >= 0) & (y < x.shape[1])) | (y == -100)).all())
def test_labels_that_the_reference_does_not_check_stay_in_range(op, gen):
    assert (4, 7) in explored(op, gen((4, 20)), np.array([3, -100, 19, 3]), only="sizes")


def written(values, cache, slots):
    cache = cache.copy()
    cache[slots] = values
    return cache


@strict(written, lambda values, cache, slots: len(set(slots)) == len(slots))
def test_distinct_indices_stay_distinct_and_get_room(op, gen):
    shapes = explored(op, gen((5, 4)), gen((9, 4)), np.array([7, 1, 0, 8, 2]), only="sizes")
    assert (1025, 3) in shapes


def attention(scores, mask):
    return softmax(scores + mask if mask.dtype != bool else np.where(mask, scores, -1e30))


@strict(attention, lambda scores, mask: (mask if mask.dtype == bool else mask == 0).any(-1).all())
@pytest.mark.parametrize("is_additive", [False, True])
def test_no_row_is_wholly_masked(op, gen, is_additive):
    mask = np.tri(5, 7, 2, dtype=bool)
    mask = np.where(mask, 0, -np.inf) if is_additive else mask
    assert (5, 1) in explored(op, gen((5, 7)), mask, skip="layouts")


def rotary(x, cos):
    return x * np.concatenate([cos, cos], -1)


@strict(rotary, lambda x, cos: x.shape[1] == 2 * cos.shape[1])
def test_a_half_stays_a_half(op, gen):
    assert (3, 2050) in explored(op, gen((3, 16)), gen((3, 8)), only="blocks")


@strict(np.linalg.eigvalsh, lambda x: (x == x.T).all())
@strict(np.linalg.cholesky, lambda x: (x == x.T).all())
def test_a_symmetric_matrix_stays_so(op, gen):
    root = gen((4, 4))
    matrix = (root @ root.T + root.T @ root) / 2 + np.eye(4)
    assert (33, 33) in explored(op, (matrix + matrix.T) / 2, skip="extremes, subnormals")


@strict(lambda x, p: (x * p).sum(-1), lambda x, p: np.allclose(p.sum(-1), 1) and (p >= 0).all())
def test_probabilities_still_sum_to_one(op, gen):
    assert (3, 1025) in explored(op, gen((3, 9)), softmax(gen((3, 9))), skip="empty")


@strict(np.searchsorted, lambda edges, x: not (edges[1:] < edges[:-1]).any())
def test_sorted_values_stay_sorted(op, gen):
    assert (1025,) in explored(op, np.sort(gen(21)), gen(13))


def with_numbers(name, role):
    """The same kernel under any name for its number."""
    source = f"""
def kernel(x, {name}):
    SEEN.append(x.shape)
    {role.format(name)}
    return x.sum(-1)

ref = lambda x, {name}: x.sum(-1)
"""
    scope = {"SEEN": SEEN}
    exec(source, scope)
    return op_case(scope["kernel"], ref=scope["ref"])


COUNT, TUNING = "assert {0} == x.shape[-1]", "assert {0} in (16, 32, 64, 128)"
WHOLE_ROW = "assert {0} >= x.shape[-1] and {0} & ({0} - 1) == 0"


@with_numbers("block_size", COUNT)
@with_numbers("dim", COUNT)
@with_numbers("n", TUNING)
@with_numbers("shape", TUNING)
def test_no_name_decides_whether_a_number_follows_a_length(op, gen):
    assert (3, 1025) in explored(op, gen((3, 64)), 64, only="blocks")


@with_numbers("n", WHOLE_ROW)
def test_a_block_that_holds_a_row_keeps_the_row_as_it_is(op, gen):
    assert {(129, 64), (17, 64)} <= explored(op, gen((3, 64)), 64, only="blocks")


def into(x, offsets, n, out):
    assert n == len(x) and are_offsets(x, offsets)
    SEEN.append(x.shape)
    out[...] = x + x[offsets[1] - 1]


@op_case(into, ref=lambda x, offsets, n: x + x[: offsets[1]][-1])
def test_an_output_buffer_of_the_same_length_holds_nothing_back(op, gen):
    example = gen(12), np.array([0, 3, 12]), 12
    assert (1025,) in explored(op, *example, out=gen(12), only="blocks")


def longest_known(x, offsets, longest):
    assert longest == np.diff(offsets).max()
    return segment_sums(x, offsets)


@op_case(longest_known, ref=lambda x, offsets, longest: segment_sums(x, offsets))
def test_a_number_that_comes_from_the_offsets_follows_them(op, gen):
    op.explore(gen((20, 6)), np.array([0, 3, 12, 20]), 9, only="sizes")


@op_case(lambda x, n: x.reshape(-1, n).sum(-1) / n, ref=lambda x, n: x.sum(-1) / n)
def test_a_number_that_the_reference_reads_may_be_a_length_too(op, gen):
    op.explore(gen((3, 9)), 9, only="blocks")


def rms_norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def naive(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


UPCASTS = {
    "none": lambda x: x,
    "astype": lambda x: x.astype(np.float64),
    "asarray": lambda x: np.asarray(x, np.float64),
}


@op_case(rms_norm, dtypes="float32, float16")
@pytest.mark.parametrize("upcast", UPCASTS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_upcast_in_the_reference_changes_no_verdict(op, gen, upcast):
    op.using(ref=lambda x: rms_norm(UPCASTS[upcast](x))).explore(gen((2, 64)), only="values")


@op_case(lambda x: rms_norm(x) * (x.shape[1] < 2000), dtypes="float16")
@pytest.mark.parametrize("upcast", UPCASTS)
def test_a_few_tiny_values_excuse_nothing(op, gen, failing, upcast):
    other = op.using(ref=lambda x: rms_norm(UPCASTS[upcast](x)))
    assert "at length 2049, 4099\n" in failing(other.explore, gen((8, 64)), only="blocks").text


@op_case(naive)
@pytest.mark.parametrize("upcast", ["none", "astype"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nor_does_it_excuse_more(op, gen, failing, upcast):
    op.using(ref=lambda x: naive(UPCASTS[upcast](x))).explore(gen((2, 64)), only="values")
    stable = op.using(ref=lambda x: softmax(UPCASTS[upcast](x)))
    assert {"large", "negative"} <= set(failing(stable.explore, gen((2, 64))).families)


def capped_loss(x, labels, pad=0):
    """Its padding of minus infinity becomes -30, and is summed."""
    scores = 30 * np.tanh(np.pad(x, [(0, 0), (0, pad)], constant_values=-np.inf) / 30)
    kept = labels != -100
    losses = np.log(np.exp(scores).sum(1))[kept] - scores[kept, labels[kept]]
    return losses.sum() / (max(kept.sum(), 1) if pad else kept.sum())


@op_case(lambda x, labels: capped_loss(x, labels, 1).astype(x.dtype), ref=capped_loss)
@pytest.mark.parametrize("draw", range(4))
def test_shrinking_keeps_the_bug(op, gen, failing, draw):
    found = failing(op.explore, gen((4, 20)), np.array([3, -100, 19, 0]), only="negative")
    assert "nan" not in found.text and "-100" not in found.snippets[0]
    assert re.search(r"-(19|20)\d\.", found.reproduces().snippets[0])


def two_bugs(x):
    return np.where((x < -100) | (x.shape[-1] < 4), 0, x).astype(x.dtype)


@op_case(two_bugs, ref=lambda x: x + 0)
def test_shrinking_stops_before_a_size_at_which_any_values_fail(op, gen, failing):
    found = failing(op.explore, gen((3, 9)), only="negative")
    assert found.snippets[0].startswith("op.check(np.full((1, 4), -")


def tiled(x, w):
    is_tiled = len(x) and not len(x) % 8 and not len(w) % 16
    return x[:, -1:] @ w[:, -1:].T if is_tiled else x @ w.T


def first_blocks(x, w):
    result = x @ w.T
    result[128:, 128:] = 0
    return result


@op_case(tiled, ref=lambda x, w: x @ w.T)
@op_case(first_blocks, ref=lambda x, w: x @ w.T)
@op_case(lambda x, w: x[:, :32768] @ w[:, :32768].T, ref=lambda x, w: x @ w.T)
def test_the_paths_that_real_shapes_take(op, gen, failing):
    assert failing(op.explore, gen((3, 11)), gen((7, 11)), only="blocks").families == ["blocks"]


@strict(lambda x: x.sum(-1), lambda x: x.shape[1] <= 2**14)
def test_a_kernel_may_refuse_the_longest_row(op, gen):
    assert (3, 4099) in explored(op, gen((3, 11)), only="blocks")


@strict(lambda x: x.sum(-1), lambda x: 1 not in x.shape)
def test_a_kernel_that_is_not_meant_for_length_one_never_gets_it(op, gen):
    assert (2, 50_257) in explored(op, gen((3, 11)), skip="one, 0-d")


@op_case(lambda x, start: x.max(-1, initial=start), ref=lambda x, start: x.max(-1))
@pytest.mark.parametrize("start", [-1e4, -1e9, -1e30])
def test_values_below_a_finite_minus_infinity(op, gen, failing, start):
    failing(op.explore, gen((3, 11)), start=start, only="values").reproduces()


def loses_nan_in_a_tail(x, axis):
    last = (slice(None),) * axis + (-1,)
    is_inside = np.zeros(x.shape, bool)
    is_inside[last], is_inside[-1, -1, -1] = True, False
    return np.where(is_inside & np.isnan(x), 0, x).max((0, 1, 2))


@op_case(loses_nan_in_a_tail, ref=lambda x, axis: x.max())
@pytest.mark.parametrize("axis", range(3))
def test_special_values_lie_in_the_tail_of_every_axis(op, gen, failing, axis):
    assert failing(op.explore, gen((4, 5, 6)), axis=axis, only="nan").families == ["nan"]


def wrong_where(is_met):
    return op_case(lambda x: x.max(-1) + x.dtype.type(is_met(x)), ref=lambda x: x.max(-1))


@wrong_where(lambda x: x.shape == (4, 64))
@wrong_where(lambda x: min(x.shape) > 32 and not x.flags.c_contiguous)
@wrong_where(lambda x: min(x.shape) > 32 and (x < 0).all())
@wrong_where(lambda x: x.shape[1] > 10_000 and np.ptp(x) < 0.2)
@wrong_where(lambda x: x.shape[1] == 1 and x.size and not x.any())
def test_a_fault_that_needs_two_things_at_once(op, gen, failing):
    assert failing(op.explore, gen((3, 11)), skip="empty").snippets


@op_case(lambda x: x + (not x.ndim), ref=lambda x: x + 0, out_dtype="float32")
def test_a_fault_without_axes_is_not_blamed_on_the_offset(op, gen, failing):
    assert failing(op.explore, gen(9), only="0-d, offset").families == ["0-d"]


def test_what_is_too_large_is_dropped_and_counted(project):
    project.write(
        """
        def kernel(x):
            np.empty(2**50 if x.size == 4099 else 1)
            return np.subtract.outer(x, x).max(0)

        @op_case(kernel, ref=lambda x: np.subtract.outer(x, x).max(0), dtypes="float32")
        def test_it(op, gen): op.explore(gen(3), only="blocks")
        """
    )
    run = project.run("--op-place=cpu")
    run.assert_green(1)
    assert " too large" in run.text
