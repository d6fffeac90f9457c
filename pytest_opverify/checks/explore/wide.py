"""The samples of `explore="wide"`: what the reference accepts beyond the example.

Here the reference alone says what is valid. A kernel need not take all of that, so each sample has
a kind, and a kernel that refuses every sample of a kind has only said what it is not for.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_opverify.checks.explore.attributes import Attributes
from pytest_opverify.checks.explore.axes import Member, Shape
from pytest_opverify.checks.explore.example import Example, are_alike
from pytest_opverify.checks.explore.samples import MOST_SINGLED_OUT, Sample, repeating
from pytest_opverify.checks.explore.sizes import Sizes
from pytest_opverify.checks.explore.state import aliases
from pytest_opverify.checks.explore.structure import Indices, Mask, Segments
from pytest_opverify.checks.forward import Subject
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import CHANNELS_LAST, OFFSET, STRIDE_0, TRANSPOSED, can_lay_out
from pytest_opverify.core.dtypes import Array, kind_of

# A count of 3 then spans more than a block of 1024.
_TIMES = 401
_LEADING = (2, 3, 1, 2, 2)
# Trying the subsets of more axes than this would take longer than the samples do.
_MOST_TIED = 8


def wide_samples(family: str, subject: Subject, sizes: Sizes, plain: Arguments) -> Iterator[Sample]:
    """`plain` has longer rows than the example."""
    example = sizes.example
    attributes = Attributes(example, subject.invoker.case)
    makers: dict[str, Callable[[], Iterable[Sample]]] = {
        "attributes": lambda: attributes.samples([plain, *(s.arguments for s in sizes.ragged())]),
        "ranks": lambda: _ranks(example),
        "broadcast": lambda: _broadcast(example),
        "unequal-axes": lambda: _unequal_axes(example),
        "mixed-dtypes": lambda: _mixed_dtypes(example, subject.standard.conditions.held),
        "indices": lambda: _indices(example, attributes.values.values()),
        "masks": lambda: _masks(example),
        "saturation": lambda: _saturation(example, plain),
    }
    if family == "many-rows":
        yield from sizes.many_rows()
    elif family == "aliases":
        yield from _aliases(example)
    elif example.is_free or family not in ("ranks", "broadcast", "unequal-axes"):
        for sample in makers.get(family, list)():
            # Numbers that restate sizes still do, where the ranks are the example's.
            made = example.completed(sample.arguments, {} if family == "ranks" else None)
            fits = made and all(can_lay_out(made.arrays[i], sample.layout) for i in sample.viewed)
            if made and fits and example.accepts(made):
                yield replace(sample, arguments=made, poisoned=tuple(example.buffers))


def _ranks(example: Example) -> Iterator[Sample]:
    given, pools = example.arguments, example.pools.values()
    # These refer to an axis, and the reference would not notice that it has moved.
    if any(isinstance(p, Segments) or (isinstance(p, Indices) and not p.is_known) for p in pools):
        return
    inputs = tuple(index for index in range(len(given.arrays)) if index not in example.results)
    top = max((given.arrays[index].ndim for index in example.data), default=0)
    highest = tuple(index for index in inputs if given.arrays[index].ndim == top)
    for chosen in filter(None, dict.fromkeys((highest, highest[:1], inputs))):
        for count in sorted({1, 2, 5 - top, 6 - top} & {1, 2, 3, 4, 5}):
            made = given
            for index in chosen:
                shape = (*_LEADING[:count], *given.arrays[index].shape)
                made = made.replacing(index, _expanded(example, index, shape))
            yield (sample := Sample("ranks", made, kind=f"more axes for {chosen}"))
            # Frameworks have a memory format for four axes and for five.
            viewed = tuple(i for i in chosen if made.arrays[i].ndim in (4, 5))
            if viewed and TRANSPOSED in example.options.promised:
                yield replace(sample, viewed=viewed, layout=CHANNELS_LAST, kind="channels-last")
        for count in range(1, min(given.arrays[index].ndim for index in chosen)):
            arrays = enumerate(given.arrays)
            made = given.with_arrays(
                a[(0,) * count].copy() if i in chosen else a for i, a in arrays
            )
            yield Sample("ranks", made, kind=f"{count} fewer for {chosen}")


def _expanded(example: Example, index: int, shape: Shape) -> Array:
    if index in example.data:
        return example.fresh(index, shape)
    return np.broadcast_to(example.arguments.arrays[index], shape).copy()


def _broadcast(example: Example) -> Iterator[Sample]:
    given = example.arguments
    masks = (index for index, pool in example.pools.items() if isinstance(pool, Mask))
    free = sorted({*example.data, *masks}.difference(example.reference.in_place))
    shapes = {i: given.arrays[i].shape for i in free[:MOST_SINGLED_OUT] if given.arrays[1:]}
    tries: list[dict[int, Shape]] = []
    for index, shape in shapes.items():
        smaller = [_with_one(shape, axis) for axis in range(len(shape))]
        smaller += [*(shape[start:] for start in range(1, len(shape) + 1)), (1,) * len(shape)]
        tries += ({index: new} for new in dict.fromkeys(smaller) if new != shape)
    for first, second in itertools.permutations([i for i in shapes if shapes[i]][:2], 2):
        tries.append({first: _with_one(shapes[first], 0), second: _with_one(shapes[second], -1)})
    for new in tries:
        small = full = given
        for index, shape in new.items():
            old = given.arrays[index]
            part = old[tuple(map(slice, (1,) * (old.ndim - len(shape)) + shape))]
            small = small.replacing(index, np.array(part).reshape(shape))
            full = full.replacing(index, np.broadcast_to(part, old.shape).copy())
        # Else the reference takes the shorter axis in another sense.
        if (expected := example.evaluate(full)) and example.gives(small, expected):
            yield Sample("broadcast", small, kind=str(new))
            if list(new.values()) == [()] and OFFSET in example.options.promised:
                yield Sample("broadcast", small, tuple(new), OFFSET, kind=f"{new} view")
    for index, shape in shapes.items() if example.is_elementwise else ():
        if shape != example.outputs[0].shape:
            whole = _expanded(example, index, example.outputs[0].shape)
            yield Sample("broadcast", given.replacing(index, whole), kind=f"{index} whole")


def _with_one(shape: Shape, axis: int) -> Shape:
    return tuple(1 if own == axis % len(shape) else n for own, n in enumerate(shape))


def _unequal_axes(example: Example) -> Iterator[Sample]:
    """Equal lengths may be chance, as in a product of square matrices."""

    def grown(some: Iterable[Member]) -> Arguments | None:
        shapes = [list(array.shape) for array in example.arguments.arrays]
        for member in some:
            shapes[member.array][member.axis] += 3
        return example.shaped(list(map(tuple, shapes)))

    for members in example.axes.groups:
        if len(members) > _MOST_TIED or any(m.extra or m.factor > 1 for m in members):
            continue
        for count in range(1, min(len(members), 4)):
            for some in itertools.combinations(members, count):
                # Both ways, since a reference may just ignore the end of a longer array.
                if (call := grown(some)) and example.accepts(grown(set(members) - set(some))):
                    yield Sample("unequal-axes", call, kind=str(some))


def _mixed_dtypes(example: Example, held: Callable[[Any], Any]) -> Iterator[Sample]:
    """Some inputs in a wider dtype, with values that the case's holds too."""
    given, dtype = example.arguments, example.dtype
    wider = np.dtype("float32" if dtype.itemsize < 4 else "float64")
    inputs = [index for index in example.data if given.arrays[index].dtype == dtype]
    if kind_of(dtype) != "floating" or dtype == wider or held(wider) != wider or not inputs[1:]:
        return
    for chosen in dict.fromkeys((*((i,) for i in inputs[:MOST_SINGLED_OUT]), tuple(inputs[1:]))):
        if set(chosen).isdisjoint(example.reference.in_place):
            arrays = (a.astype(wider) if i in chosen else a for i, a in enumerate(given.arrays))
            yield Sample("mixed-dtypes", given.with_arrays(arrays), kind=str(chosen))


def _having(call: Arguments, index: int, where: Any, value: Any) -> Arguments:
    new = call.arrays[index].copy()
    new.flat[where] = value
    return call.replacing(index, new)


def _indices(example: Example, attributes: Iterable[Any]) -> Iterator[Sample]:
    # An attribute may name the value to ignore, and a length may be zero.
    special = dict.fromkeys((0, -1, *(value for value in attributes if type(value) is int)))
    for index, pool in example.pools.items():
        if example.options.keeps(index):
            continue
        if pool.example.dtype.kind in "iu" and not isinstance(pool, (Segments, Mask)):
            yield from _amounts(example, index)
        if isinstance(pool, Segments):
            yield from _empty_segments(example, index, pool)
        elif isinstance(pool, Indices):
            # Which of two values for one element wins a scatter is left open.
            must_commute = _commutes(example, example.arguments, index)
            for sample in _index_values(example, index, pool, list(special)):
                if not must_commute or _commutes(example, sample.arguments, index):
                    yield sample


def _amounts(example: Example, index: int) -> Iterator[Sample]:
    """Integers that refer to no axis: exponents and shifts, and counts that make a result grow."""
    given, old = example.arguments, example.arguments.arrays[index]
    if example.is_elementwise and old.dtype.kind == "i" and old.size:
        yield Sample("indices", given.replacing(index, np.asarray(-old)), kind="negative amounts")
    if old.size and 0 < int(old.max()) * _TIMES <= min(np.iinfo(old.dtype).max, 2**16):
        twice = example.evaluate(given.replacing(index, np.asarray(old * 2))) or ()
        sizes = [sum(output.size for output in own) for own in (example.outputs, twice)]
        if sizes[0] < sizes[1] <= 2 * sizes[0]:
            yield Sample("indices", given.replacing(index, np.asarray(old * _TIMES)), kind="counts")


def _empty_segments(example: Example, index: int, pool: Segments) -> Iterator[Sample]:
    counts = pool.counts(pool.example)
    for empty in (0, len(counts) // 2, -1, slice(1, None)):
        new = counts.copy()
        new[empty] = 0
        new[new.argmax()] += counts.sum() - new.sum()
        if (array := pool.of_counts(new)) is not None:
            yield Sample("indices", example.arguments.replacing(index, array))


def _index_values(
    example: Example, index: int, pool: Indices, special: Sequence[int]
) -> Iterator[Sample]:
    given, old, every = example.arguments, pool.example, slice(None)
    limit = pool.limit(example.sizes_of(given.arrays))
    yield from (Sample("indices", _having(given, index, at, old.max())) for at in (0, -1, every))
    if can_lay_out(old, STRIDE_0) and STRIDE_0 in example.options.promised:
        for end in (0, -1)[: old.ndim]:
            call = repeating(given, [index], end)
            yield Sample("indices", call, (index,), STRIDE_0, kind="expanded")
    if pool.is_known and old.dtype.kind == "i":
        from_the_end = _having(given, index, every, old - limit - 1)
        if example.gives(from_the_end):
            yield Sample("indices", from_the_end, kind="negative")
    for value in (n for n in special if np.iinfo(old.dtype).min <= n <= limit):
        for at in (-1, slice(None, None, 2), every):
            yield Sample("indices", _having(given, index, at, value), kind=f"index {value}")


def _commutes(example: Example, call: Arguments, index: int) -> bool:
    """Whether the indices, with what lies beside them, may come in the opposite order."""
    arrays = list(call.arrays)
    for members in example.axes.groups:
        for member in members if any(own.array == index for own in members) else ():
            arrays[member.array] = np.flip(arrays[member.array], member.axis)
    sides = [example.evaluate(own) for own in (call, call.with_arrays(arrays))]
    return all(sides) and are_alike(*([np.sort(o, None) for o in side or ()] for side in sides))


def _masks(example: Example) -> Iterator[Sample]:
    for index, pool in example.pools.items():
        if isinstance(pool, Mask) and not example.options.keeps(index):
            old = pool.example
            rows = np.arange(old.size).reshape(-1, *old.shape[-1:])
            for value, at in itertools.product(np.unique(old), (rows[0], rows[-1], rows)):
                yield Sample("masks", _having(example.arguments, index, at, value))


def _saturation(example: Example, call: Arguments) -> Iterator[Sample]:
    """Every integer at an end of its range, where a narrow sum of products stops or wraps."""
    integers = [
        index
        for index, array in enumerate(call.arrays)
        if array.dtype.kind in "iu" and not example.options.keeps(index)
        if index in example.data or (array.itemsize == 1 and example.takes_any_integer(index))
    ][:3]
    if example.is_elementwise and set(integers) <= set(example.data):
        return  # The family `extremes` has all of those pairs.
    limits = [np.iinfo(call.arrays[index].dtype) for index in integers]
    for ends in itertools.product(*((own.max, own.min) for own in limits)) if integers else ():
        made = call
        for index, end in zip(integers, ends, strict=True):
            made = _having(made, index, slice(None), end)
        yield Sample("saturation", made, changed=tuple(integers))


def _aliases(example: Example) -> Iterator[Sample]:
    """Also with all lengths equal, so that any input has the shape of the output."""
    yield from aliases(example, example.arguments)
    if example.reference.in_place and example.options.may_resize and example.lengths[1:]:
        length = max(min(example.lengths), *example.least, 4)
        square = example.with_lengths([length] * len(example.lengths))
        yield from aliases(example, square) if square else ()
