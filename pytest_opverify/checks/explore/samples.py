"""A sample and its verdict, and the samples that change sizes, layouts or how a call runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_opverify.checks.exhibit import Exhibit
from pytest_opverify.checks.explore.example import Example
from pytest_opverify.core.agreement import Match
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.errors import describe
from pytest_opverify.core.views import (
    LAYOUTS,
    OFFSET,
    SLICED,
    STRIDE_0,
    TRANSPOSED,
    can_lay_out,
    repeated,
)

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
class Verdict:
    fate: str = CHECKED
    problem: str = ""
    raised: bool = False
    """Or, of a backward, gave no gradient at all."""
    matches: tuple[Match, ...] = ()
    seconds: float = 0
    """Of processor time, for one call of the reference."""
    exhibit: Exhibit | None = None
    """Of a problem."""


def raising(who: str, error: BaseException) -> Verdict:
    return Verdict(problem=f"{who} raised {describe(error)[:_LONGEST_ERROR]}", raised=True)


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
