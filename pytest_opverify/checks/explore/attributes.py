"""The family `attributes`: other numbers and flags, as far as the reference takes them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pytest_opverify.checks.explore.axes import integers_of, with_argument, with_integers
from pytest_opverify.checks.explore.example import Example
from pytest_opverify.checks.explore.samples import Sample
from pytest_opverify.core.arguments import Arguments, Key, parameters_of
from pytest_opverify.core.case import Case
from pytest_opverify.core.trees import leaves

# Beyond the range of float16 each way, and exact in float32.
_TINY, _HUGE = 2.0**-40, 2.0**20
_COMBINATIONS = 24


class Attributes:
    def __init__(self, example: Example, case: Case) -> None:
        assert case.kernel is not None
        self._example, self._given, self._ref = example, example.arguments, case.oracle.ref
        theirs = parameters_of(case.kernel.adapt or case.kernel.function)
        is_open = theirs is None or any(p.kind is p.VAR_KEYWORD for p in theirs.values())
        # Those of a ufunc, such as `where`, are NumPy's and not the operator's.
        own = None if isinstance(self._ref, np.ufunc) else parameters_of(self._ref)
        left = {
            p.name: p.default
            for position, p in enumerate((own or {}).values())
            if p.default is not p.empty
            and p.name not in self._given.attrs
            and (p.kind is p.KEYWORD_ONLY or position >= len(self._given.args))
            and (is_open or p.name in (theirs or ()))
        }
        self.values: dict[Key, Any] = dict([*self._given.items, *left.items()])
        """With the reference's defaults, where the kernel may have such a parameter too."""
        self._doubtful = left.keys() - (theirs or {}).keys()

    def samples(self, larger: Sequence[Arguments]) -> Iterator[Sample]:
        """Each value alone, and some together. An axis or a flag may choose another kernel, so
        those also meet the `larger` calls."""
        example, rng = self._example, self._example.rng
        taken: dict[Key, list[Any]] = {}
        for key, value in self.values.items():
            if key in example.followers or key in example.pinned_by:
                continue
            rank = self._rank_of(key)
            variants = [
                (new, kind, call)
                for new, kind in self._variants(key, rank)
                if example.accepts(call := with_argument(self._given, key, new))
            ]
            # The reference cannot vouch for a value that it has no use for.
            if not rank and all(example.gives(call) for *_, call in variants):
                variants = []
            for new, kind, call in variants:
                taken.setdefault(key, []).append(new)
                kind = f"{key} {kind}" if kind or key in self._doubtful else ""
                yield Sample("attributes", call, kind=kind)
                for other in larger if rank or isinstance(new, bool) else ():
                    yield Sample("attributes", with_argument(other, key, new), kind=kind)
            if type(value) is int and value > 0 and example.is_free:
                yield from self._with_room(with_argument(self._given, key, 2 * value))
        for number in range(min(_COMBINATIONS, 2 * sum(map(len, taken.values())))):
            call = (self._given, *larger)[number % (1 + len(larger))]
            for key, values in taken.items():
                if rng.random() * len(taken) < 2.5:
                    call = with_argument(call, key, values[rng.integers(len(values))])
            yield Sample("attributes", call, kind=f"combination {number}")

    def _variants(self, key: Key, rank: int) -> Iterator[tuple[Any, str]]:
        """Each with its kind. One without a kind is as valid as the example's own."""
        value = self.values[key]
        items = integers_of(value)
        others: list[Any] = []
        if isinstance(value, bool):
            yield not value, ""
        elif rank and not np.ndim(value):
            # A kernel may be for some axes only, but then for both ways to write them.
            for axis in (axis for axis in range(-rank, rank) if axis != value):
                is_same = value is not None and axis % rank == value % rank
                yield axis, "" if is_same else f"axis {axis % rank}"
        elif isinstance(value, float):
            others = [float(np.float32(x)) for x in (0, 1, -value, 0.5, 2, _TINY, _HUGE)]
        elif isinstance(value, str):
            others = self._words(key)
        elif items and not np.ndim(value):
            near = (0, 1, 2, 3, value - 1, value + 1, 2 * value, abs(value))
            lengths = () if self._example.is_elementwise else self._given.arrays[0].shape[-2:]
            others = [type(value)(n) for n in (*near, *lengths) if n >= 0 or value < 0]
        elif items:
            steps, old = np.eye(len(items), dtype=int), np.array(items)
            slope = np.arange(len(items))
            lists = [*(old + steps), *(old * (1 - steps)), old + slope, old + slope[::-1]]
            lists += [old[::-1], np.roll(old, 1), np.where(old < 0, old + rank, old - rank)]
            others = [type(value)(new.tolist()) for new in lists]
        for text, new in {repr(new): new for new in others if new != value}.items():
            yield new, text

    def _words(self, key: Key) -> list[str]:
        """The texts in the reference's own code that it tells from any other text."""
        example, code = self._example, getattr(self._ref, "__code__", None)
        found = {word for word in leaves(getattr(code, "co_consts", ())) if isinstance(word, str)}
        default = getattr((parameters_of(self._ref) or {}).get(str(key)), "default", None)
        otherwise = example.evaluate(with_argument(self._given, key, "?"))
        return [
            word
            for word in sorted({*found, default} if isinstance(default, str) else found)
            if word == default
            or not (otherwise and example.gives(with_argument(self._given, key, word), otherwise))
        ]

    def _rank_of(self, key: Key) -> int:
        """If the attribute names axes: by how much the other way to write them differs."""
        example, rank = self._example, self._given.arrays[0].ndim
        value = 0 if self.values[key] is None else self.values[key]
        call, items = with_argument(self._given, key, value), integers_of(value)
        beyond = [item + 2 * rank + 2 for item in items]
        if not items or example.accepts(with_integers(call, key, beyond)):
            return 0
        expected = example.evaluate(call)
        for step in (rank, rank + 1) if expected else ():
            other = with_integers(call, key, [n - step if n >= 0 else n + step for n in items])
            if example.gives(other, expected):
                return step
        return 0

    def _with_room(self, call: Arguments) -> Iterator[Sample]:
        """Twice the groups need twice the channels, and perhaps twice the filters."""
        example = self._example
        groups = () if example.accepts(call) else (None, *range(len(example.lengths)))
        for group, axis in itertools.product(groups, range(call.arrays[0].ndim)):
            lengths = [2 * n if own == group else n for own, n in enumerate(example.lengths)]
            shapes = example.axes.shapes(self._given, lengths)
            shapes[0] = tuple(2 * n if own == axis else n for own, n in enumerate(shapes[0]))
            made = example.shaped(shapes)
            if made and example.accepts(made := call.with_arrays(made.arrays)):
                yield Sample("attributes", made, kind=f"more room for {shapes}")
                return
