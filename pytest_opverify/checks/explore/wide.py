"""The samples of `explore="wide"`: what the reference accepts beyond the example.

Here the reference alone says what is valid. A kernel need not take all of that, so each sample has
a kind, and a kernel that refuses every sample of a kind has only said what it is not for.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_opverify.checks.explore.axes import integers_of, with_argument, with_integers
from pytest_opverify.checks.explore.example import Example, are_alike
from pytest_opverify.checks.explore.samples import MOST_SINGLED_OUT, Sample, repeating
from pytest_opverify.checks.explore.sizes import Sizes
from pytest_opverify.checks.explore.state import aliases
from pytest_opverify.checks.explore.structure import Indices, Mask, Segments
from pytest_opverify.core.arguments import Arguments, Key
from pytest_opverify.core.arrays import OFFSET, STRIDE_0, can_lay_out
from pytest_opverify.core.dtypes import Array, DType, kind_of

# Beyond the range of float16 each way, and exact in float32.
_TINY, _HUGE = 2.0**-40, 2.0**20
_COMBINATIONS = 16
_LEADING = (2, 3, 1, 2, 2)
# Trying the subsets of more axes than this would take longer than the samples do.
_MOST_TIED = 8

Variants = Iterator[tuple[Any, str]]
"""Other values of an attribute, each with its kind."""


def defaults_of(ref: Any, kernel: Any, call: Arguments) -> dict[str, tuple[Any, bool]]:
    """The reference's defaults that the call leaves, and whether the kernel surely takes each."""

    def parameters(function: Any) -> Mapping[str, inspect.Parameter] | None:
        try:
            return inspect.signature(getattr(function, "forward", function)).parameters
        except (TypeError, ValueError):
            return None

    own, theirs = list((parameters(ref) or {}).values()), parameters(kernel)
    is_open = theirs is None or any(p.kind is p.VAR_KEYWORD for p in theirs.values())
    return {
        p.name: (p.default, p.name in (theirs or ()))
        for position, p in enumerate(own)
        if p.default is not p.empty
        and p.name not in call.attrs
        and (p.kind is p.KEYWORD_ONLY or position >= len(call.args))
        and (is_open or p.name in (theirs or ()))
    }


class Wide:
    def __init__(
        self,
        example: Example,
        sizes: Sizes,
        defaults: Mapping[str, tuple[Any, bool]],
        held: Callable[[DType], DType],
    ) -> None:
        self._example, self._sizes, self._defaults, self._held = example, sizes, defaults, held
        self._given = example.arguments

    def samples(self, family: str, call: Arguments) -> Iterator[Sample]:
        """`call` has longer rows than the example."""
        example = self._example
        if family == "many-rows":
            yield from self._sizes.many_rows() if example.options.may_resize else ()
        elif family == "aliases":
            yield from self._aliases()
        elif family in ("ranks", "broadcast", "unequal-axes") and not example.is_free:
            return
        elif make := {
            "attributes": self._attributes,
            "ranks": self._ranks,
            "broadcast": self._broadcast,
            "unequal-axes": self._unequal_axes,
            "mixed-dtypes": self._mixed_dtypes,
            "indices": self._indices,
            "masks": self._masks,
            "saturation": lambda: self._saturation(call),
        }.get(family):
            for sample in make():
                # Numbers that restate sizes still do, where the ranks are the example's.
                made = example.completed(sample.arguments, {} if family == "ranks" else None)
                if made and example.accepts(made):
                    yield replace(
                        sample, family=family, arguments=made, poisoned=(*example.buffers,)
                    )

    def _attributes(self) -> Iterator[Sample]:
        example, given = self._example, self._given
        left = {name: value for name, (value, _) in self._defaults.items()}
        taken: dict[Key, list[Any]] = {}
        for key, value in (*given.items, *left.items()):
            if key in example.followers or key in example.pinned_by:
                continue
            call = with_argument(given, key, value)
            variants = [
                (with_argument(given, key, new), new, k) for new, k in self._variants(call, key)
            ]
            accepted = [variant for variant in variants if example.accepts(variant[0])]
            if all(example.gives(made) for made, _, _ in accepted) and not self._twin(call, key):
                accepted = []  # The reference has no use for it, and cannot vouch for it.
            is_taken = key not in left or self._defaults[str(key)][1]
            for made, new, kind in accepted:
                taken.setdefault(key, []).append(new)
                yield Sample("", made, kind=f"{key} {kind or new}" if kind or not is_taken else "")
            if type(value) is int and value > 0 and example.is_free:
                yield from self._with_room(with_argument(given, key, 2 * value), f"{key} doubled")
        for number in range(_COMBINATIONS if len(taken) > 1 else 0):
            call = given
            for key, values in taken.items():
                if example.rng.random() < 2.5 / len(taken):
                    call = with_argument(call, key, values[example.rng.integers(len(values))])
            yield Sample("", call, kind=f"combination {number}")

    def _variants(self, call: Arguments, key: Key) -> Variants:
        value, rank = dict(call.items)[key], self._given.arrays[0].ndim
        items, twin = integers_of(value), self._twin(call, key)
        if isinstance(value, bool):
            yield not value, ""
        elif isinstance(value, float):
            numbers = (0, 1, -value, 0.5, 2, _TINY, _HUGE) if np.isfinite(value) else (0, 1)
            others = dict.fromkeys(float(np.float32(number)) for number in numbers)
            yield from ((number, repr(number)) for number in others if number != value)
        elif twin and not np.ndim(value):
            # A kernel may be for some axes only, but then for both ways to write them.
            for axis in (axis for axis in range(-twin, twin) if axis != value):
                is_same = value is not None and axis % twin == value % twin
                yield axis, "" if is_same else f"axis {axis % twin}"
        elif items and not np.ndim(value):
            near = (0, 1, 2, 3, value - 1, value + 1, 2 * value, abs(value))
            lengths = self._given.arrays[0].shape[-2:] if rank else ()
            numbers = (n for n in dict.fromkeys((*near, *lengths)) if n >= 0 or value < 0)
            yield from ((type(value)(n), repr(n)) for n in numbers if n != value)
        elif items:
            places = range(len(items))
            lists = [
                *([n + (i == place) for i, n in enumerate(items)] for place in places),
                *([n * (i != place) for i, n in enumerate(items)] for place in places),
                *(
                    [n + step for n, step in zip(items, s, strict=True)]
                    for s in (places, places[::-1])
                ),
                *(items[::-1], items[1:] + items[:1]),
                *([[n - twin if n >= 0 else n + twin for n in items]] if twin else ()),
            ]
            others = dict.fromkeys(map(tuple, lists))
            yield from ((type(value)(new), repr(new)) for new in others if list(new) != items)

    def _twin(self, call: Arguments, key: Key) -> int:
        """If the attribute names axes: by how much the other way to write them differs."""
        example, value = self._example, dict(call.items)[key]
        if value is None:
            call = with_argument(call, key, 0)
        items = integers_of(dict(call.items)[key])
        rank = self._given.arrays[0].ndim
        if not items or example.accepts(
            with_integers(call, key, [n + 2 * rank + 2 for n in items])
        ):
            return 0
        expected = example.evaluate(call)
        for step in (rank, rank + 1) if expected else ():
            other = with_integers(call, key, [n - step if n >= 0 else n + step for n in items])
            if example.gives(other, expected):
                return step
        return 0

    def _with_room(self, call: Arguments, kind: str) -> Iterator[Sample]:
        """Twice the groups need twice the channels, and perhaps twice the filters."""
        example, first = self._example, self._given.arrays[0]
        groups = range(-1, len(example.lengths)) if not example.accepts(call) else ()
        for group, axis in itertools.product(groups, range(first.ndim)):
            lengths = [2 * n if own == group else n for own, n in enumerate(example.lengths)]
            shapes = example.axes.shapes(self._given, lengths)
            shapes[0] = tuple(2 * n if own == axis else n for own, n in enumerate(shapes[0]))
            made = example.shaped(shapes)
            if made and example.accepts(made := call.with_arrays(made.arrays)):
                yield Sample("", made, kind=kind)
                return

    def _ranks(self) -> Iterator[Sample]:
        example, arrays = self._example, self._given.arrays
        if any(isinstance(p, (Segments, Indices)) and not getattr(p, "is_known", False) for p in example.pools.values()):  # fmt: skip
            return  # They refer to an axis, and the reference would not notice that it has moved.
        inputs = [index for index in range(len(arrays)) if index not in example.results]
        top = max((arrays[index].ndim for index in example.data), default=0)
        highest = tuple(index for index in inputs if arrays[index].ndim == top)
        for chosen in filter(None, dict.fromkeys((highest, highest[:1], tuple(inputs)))):
            for count in sorted({1, 2, 5 - top, 6 - top} & {1, 2, 3, 4, 5}):
                made = [
                    self._resized(
                        index, (*_LEADING[:count], *array.shape) if index in chosen else None
                    )
                    for index, array in enumerate(arrays)
                ]
                yield Sample("", self._given.with_arrays(made), kind=f"more axes for {chosen}")
            for count in range(1, min(arrays[index].ndim for index in chosen)):
                made = [a[(0,) * count].copy() if i in chosen else a for i, a in enumerate(arrays)]
                yield Sample("", self._given.with_arrays(made), kind=f"{count} fewer for {chosen}")

    def _resized(self, index: int, shape: tuple[int, ...] | None) -> Array:
        old = self._given.arrays[index]
        if shape is None or index not in self._example.data:
            return np.broadcast_to(old, shape or old.shape).copy()
        return self._example.fresh(index, shape)

    def _broadcast(self) -> Iterator[Sample]:
        example, given = self._example, self._given
        masks = (index for index, pool in example.pools.items() if isinstance(pool, Mask))
        operands = [
            i for i in sorted({*example.data, *masks}) if i not in example.reference.in_place
        ]
        operands = operands[:MOST_SINGLED_OUT] if len(given.arrays) > 1 else []
        shapes = [array.shape for array in given.arrays]
        tries: list[dict[int, tuple[int, ...]]] = []
        for index in operands:
            shape = shapes[index]
            tries += ({index: _with_one(shape, axis)} for axis in range(len(shape)))
            tries += ({index: shape[start:]} for start in range(1, len(shape) + 1))
            tries += [{index: (1,)}]
        for pair in itertools.permutations(operands[:2], 2):
            tries.append({i: _with_one(shapes[i], -at) for at, i in enumerate(pair) if shapes[i]})
        for new in {
            str(new): new for new in tries if any(new[i] != shapes[i] for i in new)
        }.values():
            small = full = given
            for index, shape in new.items():
                old = given.arrays[index]
                ends = (*[1] * (old.ndim - len(shape)), *shape)[-old.ndim :] if old.ndim else ()
                part = old[tuple(map(slice, ends))]
                small = small.replacing(index, np.array(part).reshape(shape))
                full = full.replacing(index, np.broadcast_to(part, old.shape).copy())
            # Else the reference takes the shorter axis in another sense.
            if (expected := example.evaluate(full)) and example.gives(small, expected):
                yield Sample("", small, kind=str(new))
                if list(new.values()) == [()] and OFFSET in example.options.promised:
                    yield Sample("", small, tuple(new), OFFSET, kind=f"{new} view")
        for index in operands if example.is_elementwise else ():
            if shapes[index] != example.outputs[0].shape:
                whole = self._resized(index, example.outputs[0].shape)
                yield Sample("", given.replacing(index, whole), kind=f"{index} whole")

    def _unequal_axes(self) -> Iterator[Sample]:
        """Equal lengths may be chance, as in a product of square matrices."""
        example = self._example

        def grown(some: Sequence[Any]) -> Arguments | None:
            shapes = [list(array.shape) for array in self._given.arrays]
            for index, axis, *_ in some:
                shapes[index][axis] += 3
            return example.shaped(list(map(tuple, shapes)))

        for members in (own for own in example.axes.groups if len(own) <= _MOST_TIED):
            subsets = (itertools.combinations(members, n) for n in range(1, min(len(members), 4)))
            for some in itertools.chain(*subsets):
                # Both ways, since a reference may just ignore the end of a longer array.
                rest = [member for member in members if member not in some]
                is_plain = not any(m.extra or m.factor > 1 for m in members)
                if is_plain and (call := grown(some)) and example.accepts(grown(rest)):
                    yield Sample("", call, kind=str(some))

    def _mixed_dtypes(self) -> Iterator[Sample]:
        """One input in a wider dtype, with values that the case's holds too."""
        example, given = self._example, self._given
        wider = np.dtype("float32" if example.dtype.itemsize < 4 else "float64")
        inputs = [i for i in example.data if given.arrays[i].dtype == example.dtype]
        is_possible = (
            kind_of(example.dtype) == "floating" and self._held(wider) == wider != example.dtype
        )
        inputs = inputs if is_possible and len(inputs) > 1 else []
        for chosen in dict.fromkeys(
            (*((i,) for i in inputs[:MOST_SINGLED_OUT]), tuple(inputs[1:]))
        ):
            if chosen and not set(chosen) & set(example.reference.in_place):
                arrays = (a.astype(wider) if i in chosen else a for i, a in enumerate(given.arrays))
                yield Sample("", given.with_arrays(arrays), kind=str(chosen))

    def _indices(self) -> Iterator[Sample]:
        example, given = self._example, self._given
        for index, pool in example.pools.items():
            if example.options.domains.get(index, ()) is None:
                continue
            if isinstance(pool, Segments):
                counts = pool.counts(pool.example)
                for empty in ([0], [len(counts) // 2], [-1], slice(1, None)):
                    new = counts.copy()
                    new[empty] = 0
                    new[new.argmax()] += counts.sum() - new.sum()
                    if (array := pool.of_counts(new)) is not None:
                        yield Sample("", given.replacing(index, array))
            elif isinstance(pool, Indices):
                yield from self._index_values(index, pool)

    def _index_values(self, index: int, pool: Indices) -> Iterator[Sample]:
        example, given, old = self._example, self._given, pool.example

        def having(value: Any, where: Any) -> Arguments:
            new = old.copy()
            new.flat[where] = value
            return given.replacing(index, new)

        is_unordered = self._is_unordered(given, index)
        for call in (having(old.flat[0], -1), having(old.flat[0], slice(None))):
            # Which of two values for one element wins a scatter is left open.
            if not is_unordered or self._is_unordered(call, index):
                yield Sample("", call)
        if can_lay_out(old, STRIDE_0) and STRIDE_0 in example.options.promised:
            for call in (repeating(given, [index], end) for end in (0, -1)[: old.ndim]):
                if not is_unordered or self._is_unordered(call, index):
                    yield Sample("", call, (index,), STRIDE_0, kind="expanded")
        if pool.is_known and old.dtype.kind == "i":
            from_the_end = old - (pool.limit(example.sizes_of(given.arrays)) + 1)
            if example.gives(call := given.replacing(index, from_the_end.astype(old.dtype))):
                yield Sample("", call, kind="negative")
        # An attribute may name the value to ignore. A length may be zero.
        attributes = (*(v for _, v in given.items), *(v for v, _ in self._defaults.values()))
        limits = np.iinfo(old.dtype)
        for value in dict.fromkeys((0, -1, *(v for v in attributes if type(v) is int))):
            for where in (-1, slice(None, None, 2), slice(None)) if limits.min <= value <= limits.max else ():  # fmt: skip
                call = having(value, where)
                is_within = value <= pool.limit(example.sizes_of(given.arrays)) or pool.is_known
                if is_within and (not is_unordered or self._is_unordered(call, index)):
                    yield Sample("", call, kind=f"index {value}")

    def _is_unordered(self, call: Arguments, index: int) -> bool:
        """Whether the indices, with what lies beside them, may come in the opposite order."""
        example, arrays = self._example, list(call.arrays)
        for members in example.axes.groups:
            if any(member.array == index for member in members):
                for own, axis, *_ in members:
                    arrays[own] = np.flip(arrays[own], axis)
        outputs, others = (example.evaluate(c) for c in (call, call.with_arrays(arrays)))
        if outputs is None or others is None:
            return False
        values = ([np.sort(o, axis=None) for o in side] for side in (outputs, others))
        return are_alike(*values)

    def _masks(self) -> Iterator[Sample]:
        example = self._example
        for index, pool in example.pools.items():
            if isinstance(pool, Mask) and example.options.domains.get(index, ()) is not None:
                old = pool.example
                rows = np.arange(old.size).reshape(-1, *old.shape[-1:])
                for value, where in itertools.product(np.unique(old), (rows[0], rows[-1], rows)):
                    new = old.copy()
                    new.flat[where] = value
                    yield Sample("", self._given.replacing(index, new))

    def _saturation(self, call: Arguments) -> Iterator[Sample]:
        """Every integer at an end of its range, where a narrow sum of products stops or wraps."""
        example = self._example
        integers = [
            index
            for index, array in enumerate(call.arrays)
            if array.dtype.kind in "iu"
            and example.options.domains.get(index, ()) is not None
            and (
                index in example.data or (array.itemsize == 1 and example.takes_any_integer(index))
            )
        ][:3]
        for ends in itertools.product(("max", "min"), repeat=len(integers)) if integers else ():
            made = call
            for index, end in zip(integers, ends, strict=True):
                old = call.arrays[index]
                made = made.replacing(index, np.full_like(old, getattr(np.iinfo(old.dtype), end)))
            yield Sample("", made, changed=tuple(integers))

    def _aliases(self) -> Iterator[Sample]:
        """Also with all lengths equal, so that any input has the shape of the output."""
        example = self._example
        if example.reference.in_place:
            yield from aliases(example, self._given)
            length = max([*sorted(example.lengths)[:1], *example.least, 4])
            may_resize = example.options.may_resize and len(example.lengths) > 1
            if may_resize and (square := example.with_lengths([length] * len(example.lengths))):
                yield from aliases(example, square)


def _with_one(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return tuple(1 if own == axis % len(shape) else n for own, n in enumerate(shape))
