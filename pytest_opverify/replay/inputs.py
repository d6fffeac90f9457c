"""New values for a recorded call, which fit what the recording says of its tensors."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import rounded, strided
from pytest_opverify.core.dtypes import Array, is_inexact, kind_of, real_part
from pytest_opverify.core.errors import Unsupported
from pytest_opverify.core.trees import leaves, map_leaves
from pytest_opverify.replay import traits
from pytest_opverify.replay.calls import Call
from pytest_opverify.replay.tensors import Tensor


@dataclass(frozen=True)
class Style:
    """A departure from the recorded values, for a call that refuses them or learns nothing."""

    floats: tuple[float, ...] = ()
    """Another range."""
    pool: Sequence[float] = ()
    """The only values, for floats, booleans and those integers that are no indices."""
    last: float | None = None
    """The value of each array's last element, as a multiple of the largest for floats."""
    is_definite: bool = False
    """Square matrices are symmetric and positive definite."""


VALID = (
    *(Style(), Style((0.1, 0.9)), Style((1.1, 2)), Style(is_definite=True)),
    *(Style(pool=[1]), Style(pool=[0])),
)
"""To try in turn, until the operator takes the values and gives no NaN."""


EXTREMES = (Style(last=2), Style(last=-2))
"""For an operator that picks few of many values, and so would hardly miss the last."""


def telling_styles(call: Call) -> list[Style]:
    """Those that may bring out another result than a constant or the input, as for `x == y`."""
    numbers = [x for x in leaves((call.args, call.attrs)) if type(x) in (int, float)]
    near = [0, 1, -1, 2, *numbers[:4], *(2 * number for number in numbers[:4])]
    pools = (near, [0], [1], [1, math.nan], [1, math.inf, -math.inf])
    return [Style(pool=[0], last=1), Style(pool=[1], last=0), *(Style(pool=p) for p in pools)]


def arguments_of(call: Call, rng: np.random.Generator, style: Style) -> Arguments:
    name = call.plain_name
    numbers = [x for x in leaves((call.args, call.attrs)) if type(x) is int]

    def made(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if traits.OF_STORAGE.fullmatch(name) and (leaf.strides or leaf.offset or name == "set_"):
            raise Unsupported("it reads memory that is not its arguments' own")
        if traits.RESAMPLING.search(name) and leaf is call.tensors[0]:
            largest = max(map(abs, leaf.range), default=0) or 1
            leaf = dataclasses.replace(leaf, range=(largest / 4, largest))
        is_index = leaf.dtype.kind in "iu" and bool(traits.INDEXING.search(name))
        if leaf.dtype.kind in "iu" and leaf.size and not leaf.range:
            leaf = _guessed(leaf, call, is_index)
        # Any other integers of a recording may be sizes, or point somewhere too.
        array = _drawn(leaf, rng, style, is_index or (bool(leaf.range) and style in VALID))
        if is_index and leaf.size > 2 and not (leaf.sorted or leaf.distinct or leaf.total):
            _plant(array, [n for n in numbers if 0 <= n <= leaf.range[1]], rng)
        if traits.BOXES.search(name) and traits.is_box(leaf.shape):
            array[...] = np.sort(abs(array).reshape(*leaf.shape[:-1], 2, 2), -2).reshape(leaf.shape)
        return array

    given = Arguments(*map_leaves((call.args, call.attrs), made))
    if traits.OVERWRITING.fullmatch(name) and not any(t.distinct for t in call.tensors):
        indices = (array for array in given.arrays[1:] if array.dtype.kind in "iu")
        if any(np.unique(array).size < array.size for array in indices):
            # Where all values are alike, it does not matter which of them wins.
            for source in (given.arrays[index] for index in given.floating[-1:]):
                source[...] = source.flat[0] if source.size else 0
    return given


def restyled(given: Arguments, rng: np.random.Generator, style: Style) -> Arguments:
    """For a sample that has brought its own values. Its integers stay."""
    return given.with_arrays(
        _drawn(Tensor(a.shape, a.dtype), rng, style, False) if a.dtype.kind not in "iu" else a
        for a in given.arrays
    )


def _plant(indices: Array, named: Sequence[int], rng: np.random.Generator) -> None:
    """A repeat, and each index that an attribute names, as `padding_idx` does."""
    first, second, *others = rng.choice(indices.size, min(indices.size, 2 + len(named)), False)
    indices.flat[second] = indices.flat[first]
    indices.flat[others] = named[: len(others)]


def _guessed(tensor: Tensor, call: Call, is_index: bool) -> Tensor:
    """A trace has no ranges. Below the shortest axis, an index fits any of them."""
    if traits.STRUCTURED.search(call.plain_name):
        raise Unsupported("its line does not say what its integers hold")
    if not is_index:
        return tensor
    data = [t for t in call.tensors if is_inexact(t.dtype)] or call.tensors
    lengths = [length for t in data for length in t.shape]
    if call.plain_name == "one_hot":
        lengths = [x for x in leaves((call.args, call.attrs)) if type(x) is int and x > 0]
    below, is_sorted = max(min(lengths, default=1), 1), "segment" in call.plain_name
    distinct = tuple(range(len(tensor.shape))) * (1 < tensor.size <= below and not is_sorted)
    is_sorted = is_sorted and bool(tensor.shape)
    return dataclasses.replace(tensor, range=(0, below - 1), distinct=distinct, sorted=is_sorted)


def _drawn(tensor: Tensor, rng: np.random.Generator, style: Style, is_index: bool) -> Array:
    """Values with the tensor's properties and strides."""
    shape, dtype = tensor.shape, tensor.dtype
    if style.pool and (is_inexact(dtype) or not is_index):
        pool = [x for x in style.pool if is_inexact(dtype) or (abs(x) < 2**31 and x == int(x))]
        values = rng.choice(pool, shape)
    elif dtype == np.bool_:
        values = _booleans(tensor, rng)
    else:
        values = _floats(tensor, rng, style) if is_inexact(dtype) else _integers(tensor, rng)
        values = np.array(np.sort(values) if tensor.sorted and shape else values)
        if tensor.marker is not None and shape:
            is_marked = rng.random(shape) < 0.25
            is_marked[..., :1] = False  # A softmax of nothing is undefined.
            values[is_marked] = tensor.marker
    values = np.array(values)
    if style.last is not None and values.size and (is_inexact(dtype) or not is_index):
        values.flat[-1] = style.last * (1 if style.pool else abs(values).max())
    array = rounded(values, dtype)
    if array.size and (tensor.strides or tensor.offset):
        packed = [stride // array.itemsize for stride in array.strides]
        return strided(array, tensor.strides or packed, tensor.offset)
    return array


def _floats(tensor: Tensor, rng: np.random.Generator, style: Style) -> Array:
    low, high = style.floats or tensor.range or (-1, 1)
    if low == high:  # Fresh weights and moments are constant, and a kernel could ignore them.
        low, high = sorted((low / 2, low)) if low else (0, 1)
    largest = float(ml_dtypes.finfo(real_part(tensor.dtype)).max)
    low, high = max(low, -largest), min(high, largest)

    def part() -> Array:
        share = rng.random(tensor.shape)
        return np.asarray(low * (1 - share) + high * share)

    values = part() + 1j * part() if kind_of(tensor.dtype) == "complex" else part()
    if tensor.shares is not None and not style.floats:
        return np.asarray(values / values.sum(tensor.shares, keepdims=True))
    if style.is_definite and values.ndim > 1 and values.shape[-1] == values.shape[-2]:
        length = values.shape[-1]
        return np.asarray(values + values.conj().swapaxes(-1, -2) + 3 * length * np.eye(length))
    return values


def _integers(tensor: Tensor, rng: np.random.Generator) -> Array:
    shape, axes, limits = tensor.shape, tensor.distinct, ml_dtypes.iinfo(tensor.dtype)
    low, high = (int(min(max(end, limits.min), limits.max)) for end in tensor.range or (1, 9))
    if tensor.total is not None and tensor.size:
        spare = max(tensor.total - low * tensor.size, 0)
        room = np.full(tensor.size, max(high - low, -(-spare // tensor.size)))
        values = low + rng.multivariate_hypergeometric(room, spare).reshape(shape)
    elif not axes or not tensor.size:
        wide: Any = np.int64 if low < 0 else np.uint64
        values = rng.integers(low, high, shape, wide, endpoint=True).astype(tensor.dtype)
    else:
        length, last = math.prod(shape[axis] for axis in axes), range(-len(axes), 0)
        high = max(high, low + length - 1)
        lines = (tensor.size // length, length)
        steps = np.sort(rng.integers(low, high - length + 1, lines, endpoint=True))
        values = np.empty(shape, tensor.dtype)
        turned = np.moveaxis(values, axes, last)
        turned[...] = rng.permuted(steps + np.arange(length), axis=-1).reshape(turned.shape)
    if tensor.sorted and tensor.size:  # Offsets begin and end where they did.
        values = np.sort(values)
        values[..., 0], values[..., -1] = low, high
    return np.asarray(values)


def _booleans(tensor: Tensor, rng: np.random.Generator) -> Array:
    if tensor.total is not None and 0 < tensor.total < tensor.size:
        return (rng.permutation(tensor.size) < tensor.total).reshape(tensor.shape)
    values = np.array(rng.random(tensor.shape) < 0.5)
    if tensor.shape[-1:] > (1,):
        values[..., 0] = True  # Each row of an attention mask keeps something.
    return values
