"""An array comes back from a place as it went there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import pytest

from pytest_opverify import Gen, Op, Place, assert_close, op_case
from pytest_opverify.core.arrays import LAYOUTS, STRIDE_0, lay_out, repeated
from pytest_opverify.core.dtypes import Array, DType, kind_of, real_part

pytestmark = op_case(backends="all", dtypes="all")

SHAPES = [(), (0,), (2, 0, 3), (1,), (257,), (2, 3, 1, 5)]
VIEWS: dict[str, Callable[[Array], Array]] = {
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[::2, 1::3],
    "offset": lambda x: x[1:],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[2], (3, *x[2].shape)),
}


def extremes(dtype: DType) -> Array:
    """The values that a detour through another dtype would change."""
    if kind_of(dtype) == "bool":
        return np.array([False, True])
    if kind_of(dtype) == "integer":
        whole = ml_dtypes.iinfo(dtype)
        return np.array([whole.min, whole.min + 1, 0, whole.max - 1, whole.max], dtype)
    part = real_part(dtype)
    info = ml_dtypes.finfo(part)
    finite = [info.min, info.max, info.smallest_subnormal, 1 + float(info.eps), 0.0, -0.0]
    with np.errstate(all="ignore"):
        values = np.array([*map(float, finite), np.inf, -np.inf]).astype(part)
    return values.view(dtype)


def test_extreme_values(place: Place, dtype: DType) -> None:
    sent = extremes(dtype)
    back = place.numpy(place.tensor(sent))
    assert_close(back, sent, atol=0)
    assert back.tobytes() == sent.tobytes(), "a zero has changed its sign"


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)) or "0d")
def test_round_trip(place: Place, gen: Gen, shape: tuple[int, ...]) -> None:
    # With a neighbour, since an empty array alone verifies nothing.
    for sent in (gen(shape), gen(3)):
        back = place.numpy(place.tensor(sent))
        assert type(back) is np.ndarray
        assert_close(back, sent, atol=0)


@pytest.mark.parametrize("view", VIEWS)
def test_strided_view(place: Place, gen: Gen, view: str) -> None:
    sent = VIEWS[view](gen((6, 8)))
    assert_close(place.numpy(place.tensor(sent)), sent, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_view_on_the_device(place: Place, gen: Gen, layout: str) -> None:
    sent = repeated(gen((3, 4)), (0,) if layout == STRIDE_0 else ())
    view = lay_out(sent, layout)
    made = place._backend.view(
        place.tensor(view.buffer), view.shape, view.strides, view.offset, place
    )
    if made is None:
        pytest.skip(f"{place.backend} has no strided views")
    assert_close(place.numpy(made), sent, atol=0)


def test_both_ways_are_copies(place: Place, gen: Gen) -> None:
    sent = gen(64)
    original = sent.copy()
    tensor = place.tensor(sent)
    sent[...] = 0
    place.numpy(tensor)[...] = 0
    assert_close(place.numpy(tensor), original, atol=0)


def rearrange(first: Any, *, rest: list[Any], which: int) -> dict[str, Any]:
    return {"first": first, "rest": [rest[which], rest[0]]}


@op_case(rearrange, modes="all", dtypes="floating")
def test_a_call_passes_tensors_and_attributes(op: Op, gen: Gen) -> None:
    x, y, z = gen((2, 3)), gen(()), gen(4)
    assert_close(op(x, rest=[y, z], which=1), {"first": x, "rest": [z, y]}, atol=0)
