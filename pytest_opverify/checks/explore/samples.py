"""The calls that `op.explore` derives from the example: other sizes, layouts, values and reruns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from pytest_opverify.checks.explore.example import Example
from pytest_opverify.checks.failure import Exhibit
from pytest_opverify.checks.tolerance.precision import digits_of, limits_of
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import (
    LAYOUTS,
    OFFSET,
    SLICED,
    STRIDE_0,
    TRANSPOSED,
    can_lay_out,
    repeated,
    rounded,
    same_bits,
)
from pytest_opverify.core.dtypes import Array, DType, is_inexact, kind_of, widened
from pytest_opverify.core.errors import describe
from pytest_opverify.core.evidence import Match

CHECKED = "checked"
REFUSED = "refused by the reference"
BEYOND = "beyond the reference in the case's precision"
OVER_BUDGET = "over the budget"

# At and beside the usual widths of a vector, a warp, a block and a tile.
_MAIN_LENGTHS = (
    2,
    7,
    8,
    17,
    31,
    32,
    33,
    64,
    65,
    127,
    129,
    256,
    257,
    513,
    1023,
    1024,
    1025,
    2049,
    4099,
)
_OTHER_LENGTHS = (2, 17, 33, 129, 1025)
# Where each new shape is a compilation. The values' samples add a middling and a long one.
_FEW_LENGTHS = (7,)
BODY_AND_TAIL = 71
"""Past the widest vector body, with a tail that has room for each special value."""
# One more than the narrowest vector, and short enough for every axis at once.
_SHORT_AND_ODD = 5
_REPEATS = 8
# Only the start of a framework's error says what is wrong. The rest is its own stack.
_LONGEST_ERROR = 400
MOST_SINGLED_OUT = 4
"""How many inputs each get samples in which only they change."""


@dataclass(frozen=True)
class Sample:
    """One derived call, with the family that it belongs to and the way that it is to run."""

    family: str
    arguments: Arguments
    viewed: tuple[int, ...] = ()
    """The arrays that go to the device as views."""
    layout: str = ""
    poisoned: tuple[int, ...] = ()
    runs: int = 1
    grows: int | None = None
    """The group of axes that later samples make longer still."""


@dataclass(frozen=True)
class SampleResult:
    fate: str = CHECKED
    problem: str = ""
    raised: bool = False
    """Or, of a backward, gave no gradient at all."""
    matches: tuple[Match, ...] = ()
    seconds: float = 0
    """Of processor time, for one call of the reference."""
    exhibit: Exhibit | None = None
    """Of a problem."""


def raising(who: str, error: BaseException) -> SampleResult:
    return SampleResult(problem=f"{who} raised {describe(error)[:_LONGEST_ERROR]}", raised=True)


def sizes(example: Example, compiles: bool) -> Iterator[Sample]:
    axes = example.axes
    groups = sorted(range(len(axes.groups)), key=lambda group: group != example.main_group)
    for group in groups:
        is_main = group == example.main_group
        # The first array's last axis too, which in a product is the one that is summed over.
        is_inner = (0, example.arguments.arrays[0].ndim - 1) in axes.groups[group]
        lengths = (0, 1, *(_MAIN_LENGTHS if is_main or is_inner else _OTHER_LENGTHS))
        for length in ((0, *_FEW_LENGTHS) if is_main else ()) if compiles else lengths:
            if length >= axes.least[group] and (arguments := example.sized(group, length)):
                family = {0: "empty", 1: "one"}.get(length, "blocks")
                yield Sample(family, arguments, grows=group)
    if len(groups) > 1 - compiles and not any(axes.least):
        yield Sample("one", example.shaped(axes.shapes(example.arguments, [1] * len(groups))))
    is_whole_reduction = all(output.ndim == 0 for output in example.outputs)
    has_rank = any(array.ndim for array in example.arguments.arrays)
    is_free = not (axes.followers or axes.pinned_by)
    if has_rank and is_free and (example.is_elementwise or is_whole_reduction):
        yield Sample("0-d", example.shaped([()] * len(example.arguments.arrays)))


def layouts(example: Example, calls: list[Arguments]) -> Iterator[Sample]:
    for call in calls:
        for layout in LAYOUTS:
            fitting = [i for i, array in enumerate(call.arrays) if can_lay_out(array, layout)]
            if layout == STRIDE_0:
                # No kernel can write to such a view, and repeated indices are another question.
                fitting = [
                    i for i in fitting if i in example.data and i not in example.reference.in_place
                ]
            singles = [[index] for index in fitting[:MOST_SINGLED_OUT]] if len(fitting) > 1 else []
            for viewed in filter(None, (*singles, fitting)):
                if layout != STRIDE_0:
                    yield Sample(layout, call, tuple(viewed), layout)
                    continue
                for end in (0, -1)[: 1 + any(call.arrays[index].ndim > 1 for index in viewed)]:
                    yield Sample(layout, _repeating(call, viewed, end), tuple(viewed), layout)


def _repeating(call: Arguments, indices: list[int], end: int) -> Arguments:
    """With the values of those arrays repeated along their first or last long axis."""
    for index in indices:
        array = call.arrays[index]
        long_axes = [axis for axis, length in enumerate(array.shape) if length > 1]
        call = call.replacing(index, repeated(array, (long_axes[end],)))
    return call


def gradient_sizes(example: Example) -> Iterator[Sample]:
    main, least = example.main_group, example.axes.least
    if main is None or not example.options.may_resize:
        return
    calls = [
        example.sized(main, max(BODY_AND_TAIL, least[main]), slim=True),
        example.with_lengths([max(_SHORT_AND_ODD, length) for length in least]),
    ]
    if least[main] <= 1 and "one" not in example.options.skipped:
        single = example.sized(main, 1, slim=True)
        # One element, once normalized, has no slope. A right backward leaves only rounding there.
        calls.append(None if single is None or example.is_flat_at(single) else single)
    yield from (Sample("gradients", call) for call in calls if call is not None)


def gradient_layouts(example: Example, call: Arguments) -> Iterator[Sample]:
    for layout in (TRANSPOSED, SLICED, OFFSET):
        viewed = tuple(i for i, array in enumerate(call.arrays) if can_lay_out(array, layout))
        if viewed and layout not in example.options.skipped:
            yield Sample("gradients", call, viewed, layout)


def reruns(example: Example, calls: list[Arguments]) -> Iterator[Sample]:
    for call in calls:
        yield Sample("repeats", call, runs=_REPEATS)
        if example.buffers:
            yield Sample("poison", call, poisoned=tuple(example.buffers))


Change = Callable[[Array], "Array | None"]
"""New values for an array, or None if the family has none for its dtype."""
Specials = Callable[[DType], Sequence[Any]]

_HALVES = (0.5, -0.5, 1.5, -1.5, 2.5, -2.5, 1, -1, 2, -2, 3, -3)
# 40 spans what `exp` can in float32, and 1000 overflows it in float64 too.
_LARGE = (8, 40, 1000)


class Values:
    """Makes the samples that change an example's values."""

    def __init__(self, example: Example, call: Arguments, long_call: Arguments) -> None:
        """`call` has both a vector body and a tail. `long_call` is long enough to stall a sum."""
        self._example, self._call, self._long_call, self._rng = (
            example,
            call,
            long_call,
            example.rng,
        )

    def samples(self) -> Iterator[Sample]:
        yield from self._special("nan", lambda dtype: [math.nan] if is_inexact(dtype) else [])
        # What complex arithmetic makes of infinities and overflow differs between right libraries.
        yield from self._special(
            "inf", lambda d: [math.inf, -math.inf] if kind_of(d) == "floating" else []
        )
        yield from self._special("extremes", _extremes)
        for family, specials in (
            ("signed-zeros", lambda dtype: [-0.0, 0.0] if is_inexact(dtype) else []),
            ("subnormals", _subnormals),
            ("halves", lambda dtype: _HALVES if is_inexact(dtype) else []),
            ("large-integers", _large_integers),
        ):
            yield from self._each_and_all(family, self._scattered(specials))
        yield from self._all(
            "subnormals", _scaled(lambda d: float(limits_of(d).smallest_normal) / 2)
        )
        yield from self._each_and_all("small", _scaled(lambda d: 1e-3))
        yield from self._all("small", _scaled(lambda d: _far_scale(d, -1)))
        for size in _LARGE:
            yield from self._all("large", _scaled(lambda d, size=size: size))  # type: ignore[misc]
        yield from self._all("large", _scaled(lambda d: _far_scale(d, 1)))
        yield from self._each_and_all("large", self._of_every_size)
        yield from self._each_and_all("shifted", _shifted)
        yield from self._each_and_all("ties", self._three_values)
        yield from self._all("ties", _constant, self._long_call)
        yield from self._each_and_all("negative", _negative)
        yield from self._all("negative", _far_negative)
        yield from self._all("negative", self._either_sign)
        yield from self._each_and_all("zeros", np.zeros_like)

    def for_gradients(self, call: Arguments) -> Iterator[Sample]:
        """Values at which a backward may divide by zero, overflow or take a wrong branch."""
        data = [index for index in self._example.data if index in call.floating]
        for index in data[:MOST_SINGLED_OUT]:
            yield from self._changed("gradients", _placed(0, 1), [index], call)
        changes = (self._scattered(lambda _: [0.0]), self._scattered(lambda _: _HALVES))
        for change in (*changes, self._three_values, _negative, _scaled(lambda _: 100)):
            yield from self._changed("gradients", change, data, call)

    def _special(self, family: str, specials: Specials) -> Iterator[Sample]:
        if self._example.is_elementwise:
            yield from self._each_and_all(family, self._scattered(specials))
            return
        # One at a time: in a reduction, one in the body would hide what became of one in the tail.
        for rank, index in enumerate(self._example.data[:MOST_SINGLED_OUT]):
            for value in specials(self._call.arrays[index].dtype)[:2]:
                for position in (1, -1)[bool(rank) :]:
                    yield from self._changed(family, _placed(value, position), [index], self._call)

    def _each_and_all(self, family: str, change: Change) -> Iterator[Sample]:
        data = self._example.data
        for index in data[:MOST_SINGLED_OUT] if len(data) > 1 else ():
            yield from self._changed(family, change, [index], self._call)
        yield from self._all(family, change)

    def _all(self, family: str, change: Change, call: Arguments | None = None) -> Iterator[Sample]:
        return self._changed(family, change, self._example.data, call or self._call)

    def _changed(
        self, family: str, change: Change, indices: Sequence[int], call: Arguments
    ) -> Iterator[Sample]:
        arrays = list(call.arrays)
        for index in indices:
            old = arrays[index]
            new = change(old) if old.size else None
            if new is not None:
                new = rounded(np.asarray(new), old.dtype)
                arrays[index] = np.where(self._example.options.allows(index, new), new, old)
        if not all(map(same_bits, arrays, call.arrays)):
            yield Sample(family, call.with_arrays(arrays))

    def _scattered(self, specials: Specials) -> Change:
        def change(array: Array) -> Array | None:
            values = np.array(specials(array.dtype), widened(array.dtype)).astype(array.dtype)
            if not values.size:
                return None
            chosen = self._rng.random(array.size) < 0.5
            new = np.where(chosen, self._rng.choice(values, array.size), array.reshape(-1))
            # Each of them at the start, which is in a vector body, and in the tail.
            count = min(values.size, array.size)
            new[:count], new[-count:] = values[:count], values[:count][::-1]
            return new.reshape(array.shape)

        return change

    def _signs(self, array: Array) -> Array:
        is_unsigned = kind_of(array.dtype) == "bool" or array.dtype.name.startswith("u")
        return np.asarray(self._rng.choice([1, 1 if is_unsigned else -1], array.shape))

    def _of_every_size(self, array: Array) -> Array | None:
        if kind_of(array.dtype) == "integer":
            bits = self._rng.uniform(
                0, math.log2(ml_dtypes.iinfo(array.dtype).max) - 1, array.shape
            )
            return np.asarray(np.exp2(bits).astype(np.int64) | 1) * self._signs(array)  # type: ignore[no-any-return]
        if not (is_inexact(array.dtype) and self._example.is_elementwise):
            return None
        reach = min(int(limits_of(array.dtype).maxexp) // 2, 32)
        return np.asarray(_unit(array) * np.exp2(self._rng.uniform(-reach, reach, array.shape)))

    def _three_values(self, array: Array) -> Array:
        """The same three for every input of one range, so that inputs tie with each other too."""
        if not is_inexact(array.dtype):
            return np.asarray(self._rng.choice(np.array([1, 2, 3]), array.shape))
        return np.asarray(np.round(_unit(array) * 1.49) / 2 + 0.25)

    def _either_sign(self, array: Array) -> Array:
        return np.asarray(array * self._signs(array).astype(array.dtype))


def _placed(value: Any, position: int) -> Change:
    def change(array: Array) -> Array:
        new = array.copy()
        new.flat[position % array.size] = value
        return new

    return change


def _unit(array: Array) -> Array:
    """In float64, scaled so that the largest magnitude is one."""
    wide = np.nan_to_num(array.astype(widened(array.dtype)), posinf=1, neginf=-1)
    return np.asarray(wide / (np.abs(wide).max() or 1))


def _scaled(size: Callable[[DType], float]) -> Change:
    def change(array: Array) -> Array | None:
        if not is_inexact(array.dtype):
            return None
        return _unit(array) * min(size(array.dtype), float(limits_of(array.dtype).max))

    return change


def _far_scale(dtype: DType, sign: int) -> float:
    """So far out that squares leave the dtype's range altogether."""
    return float(2.0 ** (sign * 0.7 * limits_of(dtype).maxexp))


def _shifted(array: Array) -> Array | None:
    """An offset whose square leaves no digit for the variance."""
    return _unit(array) + 2 ** (digits_of(array.dtype) // 2) if is_inexact(array.dtype) else None


def _constant(array: Array) -> Array:
    return np.full(array.shape, 0.75 if is_inexact(array.dtype) else 1)


def _negative(array: Array) -> Array | None:
    if is_inexact(array.dtype):
        return np.asarray(-np.abs(_unit(array)) - 0.125)
    is_signed = kind_of(array.dtype) == "integer" and not array.dtype.name.startswith("u")
    return -np.maximum(np.abs(array.astype(np.int64)), 1) if is_signed else None


def _far_negative(array: Array) -> Array | None:
    """Where `exp` vanishes, unless the right maximum is subtracted first."""
    return _unit(array) * 8 - 200 if is_inexact(array.dtype) else None


def _extremes(dtype: DType) -> list[Any]:
    if kind_of(dtype) == "integer":
        return [int(ml_dtypes.iinfo(dtype).max), int(ml_dtypes.iinfo(dtype).min)]
    if kind_of(dtype) != "floating":
        return []
    largest, smallest = float(limits_of(dtype).max), float(limits_of(dtype).smallest_normal)
    return [largest, -largest, smallest, -smallest]


def _subnormals(dtype: DType) -> list[float]:
    if not is_inexact(dtype):
        return []
    values = float(limits_of(dtype).smallest_subnormal), float(limits_of(dtype).smallest_normal) / 2
    return [*values, *(-value for value in values)]


def _large_integers(dtype: DType) -> list[int]:
    """The first that float32 and float64 cannot hold, and those beyond a narrower integer."""
    if kind_of(dtype) != "integer":
        return []
    limits = ml_dtypes.iinfo(dtype)
    values = [sign * (2**bits + 1) for bits in (53, 24, 31, 32, 15, 7) for sign in (1, -1)]
    return [value for value in values if limits.min <= value <= limits.max][:8]
