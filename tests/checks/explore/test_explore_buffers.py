"""`op.explore` on kernels that take buffers and sizes which their references ignore."""

import numpy as np
import pytest

from pytest_opverify import op_case

pytestmark = op_case(places="cpu", dtypes="float32")


def failure(op, *args, **attrs):
    with pytest.raises(AssertionError) as error:
        op.explore(*args, **attrs)
    return str(error.value)


def longer(view, extra):
    """With what follows it in memory. Only an offset view has room there."""
    if isinstance(view, np.ndarray):
        has_room = view.base is not None and view.base.size > view.size
        return np.lib.stride_tricks.as_strided(view, (view.size + extra * has_room,))
    return view.as_strided((len(view) + extra * (view.storage_offset() > 0),), (1,))


def filling(function, calls=None):
    """A kernel with its output last, which is as strict about that as C is."""

    def kernel(*arrays, out=None):
        *inputs, out = arrays if out is None else (*arrays, out)
        result = function(*inputs)
        if calls is not None:
            calls.append((np.shape(result), out.shape))
        assert np.shape(result) == out.shape
        out[...] = result

    return kernel


def pad(x):
    return np.pad(x, 1)


def positive(x):
    return x[x > 0]


@op_case(np.add, ref=lambda x, y: x + y)
@op_case("add", ref=lambda x, y: x + y, backends="torch")
@op_case(filling(np.add), ref=lambda x, y: x + y)
def test_out_follows_the_result(op, gen):
    op.explore(gen(100), gen(100), out=gen(100))


@op_case(filling(np.matmul), ref=lambda a, b, c: a @ b, inplace=2)
@pytest.mark.parametrize("shapes", [((6, 6), (6, 6), (6, 6)), ((3, 5), (5, 4), (3, 4))])
def test_a_buffer_that_the_reference_takes_and_ignores(op, gen, shapes):
    op.explore(*map(gen, shapes))


@op_case(filling(pad), ref=pad)
def test_a_result_whose_length_no_input_has(op, gen):
    op.explore(gen(9), out=gen(11))


@op_case(filling(positive), ref=positive)
def test_a_result_whose_length_depends_on_the_values(op, gen):
    op.explore(gen(9, low=1, high=2), out=gen(9))


def flat_outer(x, y, out):
    assert out.shape == (x.size * y.size,)
    out[...] = np.outer(x, y).ravel()
    return out.reshape(x.size, y.size)


@op_case(flat_outer, ref=lambda x, y: np.outer(x, y))
def test_a_flat_buffer(op, gen):
    op.explore(gen(3), gen(5), out=gen(15), only="sizes")


def margins(x, rows, columns):
    assert (*rows.shape, *columns.shape) == x.shape
    rows[...], columns[...] = x.sum(1), x.sum(0)


@op_case(margins, ref=lambda x, rows, columns: (x.sum(1), x.sum(0)), inplace=(1, 2))
def test_buffers_of_one_shape_follow_their_own_results(op, gen):
    op.explore(gen((6, 6)), gen(6), gen(6), only="sizes")


CALLS = []


@op_case(filling(lambda x: pad(x) * (x.size < 40), CALLS), ref=pad)
def test_a_buffer_fits_while_a_failure_is_shrunk(op, gen):
    message = failure(op, gen(9), out=gen(11), only="blocks")
    assert "op.check(np.full((40,), 1.0, op.dtype), out=np.full((42,), 1.0, op.dtype))" in message
    assert all(result == buffer for result, buffer in CALLS)


def with_workspace(x, work, most):
    assert work.shape == x.shape
    return -x * (x.size < most)


@op_case(with_workspace, ref=lambda x, work, most: -x)
def test_an_ignored_array_changes_with_the_axes_of_its_length(op, gen):
    op.explore(gen(9), gen(9), np.inf)
    assert "failed: blocks" in failure(op, gen(9), gen(9), 2000.0)


def counted_sum(rows, hidden_dim, x, size=None):
    assert x.shape == (rows, hidden_dim) and size in (None, x.size)
    return x.sum(-1)


@op_case(counted_sum, ref=lambda rows, hidden_dim, x, size=None: x.sum(-1))
@pytest.mark.parametrize("number", [int, np.int32])
def test_ignored_numbers_agree_with_the_arrays(op, gen, number):
    op.explore(number(4), number(9), gen((4, 9)))
    op.explore(number(6), number(9), gen((6, 9)))
    op.explore(number(6), number(9), gen((6, 9)), size=number(54))


@op_case(lambda rows, x, BLOCK: x[:, :999].sum(-1), ref=lambda rows, x, BLOCK: x.sum(-1))
def test_a_length_that_stays_keeps_no_other_from_changing(op, gen):
    assert "failed: blocks" in failure(op, 4, gen((4, 64)), BLOCK=256)


@op_case(lambda x, y: np.isin(x, y) | (y.size > 999), ref=np.isin)
def test_an_array_that_only_happens_not_to_matter_is_resized(op):
    assert "failed: blocks" in failure(op, np.arange(9, dtype="f") + 4, -np.arange(1, 8, dtype="f"))


def is_among(x, y):
    try:
        return (x[:, None] == y).any(1)
    except TypeError:
        return np.zeros(x.shape, bool)


@op_case(lambda x, y: np.isin(x, y) | (y.size > 999), ref=is_among)
def test_a_reference_that_swallows_errors_still_reads_its_arguments(op):
    assert "failed: blocks" in failure(op, np.arange(9, dtype="f") + 4, -np.arange(1, 8, dtype="f"))


def test_sizes_that_stay_are_counted(project):
    project.write(
        """
        def kernel(x, work):
            assert work.size == 2 * x.size
            return -x

        @op_case(kernel, ref=lambda x, work: -x, dtypes="float32", inplace="work")
        def test_it(op, gen): op.explore(gen(9), work=gen(18))
        """
    )
    run = project.run("--op-place=cpu")
    run.assert_green(1)
    assert "argument 'work' may depend on the sizes" in run.text


def copy(x, out, extra):
    x, out = longer(x, extra), longer(out, extra)
    out[: len(x)] = x[: len(out)]


@op_case(copy, ref=lambda x, extra: x, backends="numpy, torch", dtypes="all")
def test_a_write_past_the_end_of_what_was_read_past_the_end(op, gen):
    op.explore(gen(9), out=gen(9), extra=0, only="offset")
    message = failure(op, gen(9), out=gen(9), extra=1, only="offset")
    assert "wrote outside the view of argument 'out'" in message


def rectify(x, extra):
    x = longer(x, extra)
    x[x < 0] = 0


@op_case(rectify, ref=lambda x, extra: np.maximum(x, 0), backends="numpy, torch", inplace=0)
def test_a_write_past_the_end_in_place(op, gen):
    op.explore(gen(9), extra=0, only="offset")
    assert "wrote outside the view" in failure(op, gen(9), extra=1, only="offset")


def double(x, out, extra):
    np.multiply(x, 2, out=out)
    out += 0 * longer(out, extra)[-1]


@op_case(double, ref=lambda x, extra: 2 * x)
def test_a_read_past_the_end_of_an_output(op, gen):
    op.explore(gen(9), out=gen(9), extra=0, only="offset")
    assert "output differs" in failure(op, gen(9), out=gen(9), extra=1, only="offset")


@op_case("scale_", ref=lambda x, scale: x * scale, backends="paddle")
@op_case(lambda x, scale: x.mul_(scale), ref=np.multiply, backends="torch", inplace=0)
def test_a_frameworks_in_place_operator_leaves_the_gaps_alone(op, gen):
    op.explore(gen((3, 5)), 2.0, only="offset")


def negate(x, width, out=None):
    """It lacks the loop over the tail."""
    out = np.empty_like(x) if out is None else out
    end = x.shape[-1] // width * width
    np.negative(x[..., :end], out=out[..., :end])
    return out


@op_case(negate, ref=lambda x, width: -x)
def test_a_missing_tail_shows_in_the_lengths(op, gen):
    op.explore(gen((3, 64)), width=1, only="one, blocks")
    message = failure(op, gen((3, 64)), width=8, out=gen((3, 64)), only="one, blocks")
    assert "axis 1 of argument 0 (x) fails at length 1, 2, 7, 17, 31, 33, 65," in message
    assert "and passes at 8, 32, 256, 1024\n" in message and "axis 0" not in message
    assert "argument 'out' held this before the call: it was probably never written." in message


@op_case(lambda x, odd: -x if x.size % 2 == 0 else np.full_like(x, odd), ref=lambda x, odd: -x)
def test_only_the_poison_itself_is_taken_for_unwritten(op, gen):
    assert "probably never written" in failure(op, gen(8), np.nan, only="blocks")
    for other in (-np.nan, 0.0):
        assert "never written" not in failure(op, gen(8), other, only="blocks")


def three_outputs(x, unwritten):
    """NumPy keeps small freed blocks, as a device's caching allocator does."""
    outputs = [np.empty(x.shape, dtype) for dtype in (x.dtype, x.dtype, "int64")]
    for position, output in enumerate(outputs):
        if position != unwritten or x.size != 17:
            output[...] = 0
    return [*outputs, -x]


@op_case(three_outputs, ref=lambda x, unwritten: three_outputs(x, None))
def test_each_output_gets_poison_in_its_own_dtype(op, gen):
    op.explore(gen(8), None, only="blocks")
    for unwritten in range(3):
        assert "probably never written" in failure(op, gen(8), unwritten, only="blocks")
