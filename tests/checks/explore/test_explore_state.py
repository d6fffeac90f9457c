"""The family `state`: kernels that remember a call, and results that share their memory."""

import numpy as np
import pytest

from pytest_opverify import op_case

pytestmark = op_case(places="cpu", dtypes="float32", backends="numpy, torch, paddle")
KEPT = {}


@pytest.fixture(autouse=True)
def forget():
    KEPT.clear()


def by_identity(x, w):
    return x * KEPT.setdefault(id(w), (w, w * 2))[1]


def one_buffer(x, w):
    result = KEPT.setdefault(tuple(x.shape), x * 0)
    result[...] = x * w * 2
    return result


@op_case(by_identity, ref=lambda x, w: x * w * 2)
def test_a_cache_by_address(op, gen, failing):
    op.check(gen((3, 5)), gen((3, 5)))
    found = failing(op.explore, gen((3, 5)), gen((3, 5)), only="state").reproduces()
    assert "after a call with other values in the same tensors" in found.text


@op_case(one_buffer, ref=lambda x, w: x * w * 2)
def test_a_result_that_a_later_call_overwrites(op, gen, failing):
    found = failing(op.explore, gen((4, 64)), gen((4, 64)), only="state").reproduces()
    assert "a later call has overwritten the result" in found.text and len(found.snippets[0]) < 200


def by_rounded(digits):
    return lambda x, scale: x * KEPT.setdefault(round(scale, digits), scale)


@op_case(by_rounded(0), ref=np.multiply, dtypes="float32, float16", backends="numpy")
@op_case(by_rounded(3), ref=np.multiply, backends="numpy")
@pytest.mark.parametrize("scale", [0.3, 2.0])
def test_a_cache_by_a_rounded_attribute(op, gen, failing, scale):
    assert "nearly this attribute" in failing(op.explore, gen(9), scale).text


def two_norms(x, p):
    if p not in (1, 2):
        raise ValueError("only 1 and 2")
    return (abs(x) ** p).sum()


@op_case(two_norms, ref=lambda x, p: (abs(x) ** p).sum())
def test_a_kernel_may_refuse_a_nearby_attribute(op, gen):
    op.explore(gen(9), 2.0, only="state")


@op_case(lambda x: x, ref=np.copy)
def test_a_copy_that_is_its_input(op, gen, failing):
    assert "is an input itself" in failing(op.explore, gen(9), only="state").reproduces().text
    op.using(ref=lambda x: x).explore(gen(9), only="state")


@op_case(lambda x: x if (x >= 0).all() else abs(x), ref=np.abs)
def test_a_shortcut_that_returns_its_input(op, gen, failing):
    assert "is an input itself" in failing(op.explore, gen(9), only="state, shifted").text


@op_case(lambda x: x.T, ref=lambda x: x.T.copy())
@op_case("conj", ref=np.conj, backends="torch")
def test_a_view_is_no_fault_of_an_operator_that_only_moves(op, gen):
    op.explore(gen((4, 4)), only="state, values")


def clobbering(x, y):
    """It uses `x` as scratch space, and puts its values back."""
    saved = x * 1
    x[...] = x * 2
    result = x + y
    x[...] = saved
    return result


@op_case(clobbering, ref=lambda x, y: 2 * x + y)
def test_one_tensor_for_two_inputs(op, gen, failing):
    found = failing(op.explore, gen(9), gen(9), only="state").reproduces()
    assert "with argument 0 (x) and argument 1 (y) the same tensor" in found.text


def by_version(x, w):
    key = id(w), w._version
    return x * KEPT.setdefault(key, (w, w * 2))[1]


@op_case(by_version, ref=lambda x, w: x * w * 2, backends="torch")
def test_a_cache_that_notices_an_update_is_right(op, gen):
    op.explore(gen((3, 5)), gen(5), only="state")


def split_sum(x):
    """Long rows are summed in another order when there are few of them."""
    return x[:, ::-1].sum(-1) if x.shape[1] > 512 and len(x) < 4 else x.sum(-1)


@op_case(split_sum, ref=lambda x: x.sum(-1), backends="numpy")
def test_equal_bits_are_demanded_of_long_rows_too(op, gen, failing):
    op.explore(gen((3, 33)), only="repeats")
    exact = op.using(bitwise="batch")
    exact.check(gen((3, 33)))
    assert "bitwise='batch'" in failing(exact.explore, gen((3, 33)), only="repeats").text
