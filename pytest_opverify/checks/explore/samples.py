"""A sample, what came of it, and the families that keep the example's sizes and values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pytest_opverify.checks.explore.example import Example
from pytest_opverify.checks.explore.options import FAMILIES, GROUPS
from pytest_opverify.checks.failure import Exhibit, exhibits_of, kinds_of
from pytest_opverify.core.arguments import Arguments, Key
from pytest_opverify.core.arrays import (
    CHANNELS_LAST,
    LAYOUTS,
    PITCHED,
    REVERSED,
    SLICED,
    STRIDE_0,
    TRANSPOSED,
    can_lay_out,
    laid_out,
    poison,
    repeated,
)
from pytest_opverify.core.errors import describe, lack_behind
from pytest_opverify.core.evidence import Match
from pytest_opverify.core.names import GRADIENT_FAMILIES, HUGE, WIDE

CHECKED = "checked"
REFUSED = "refused by the reference"
DECLINED = "of a kind that the operator refuses"
BEYOND = "beyond the reference in the case's precision"
OVER_BUDGET = "over the budget"
TOO_LARGE = "too large"

MOST_SINGLED_OUT = 4
"""How many inputs each get samples in which only they change."""
_KINDS_OF_LAYOUTS = {CHANNELS_LAST: TRANSPOSED, PITCHED: SLICED, REVERSED: SLICED}
_FAMILY_OF_LAYOUT = {layout: layout for layout in LAYOUTS} | _KINDS_OF_LAYOUTS
_REPEATS = 8
# Only the start of a framework's error says what is wrong. The rest is its own stack.
_LONGEST_ERROR = 400


class Shared(NamedTuple):
    """Two arrays in one memory."""

    first: int
    second: int
    shift: int = 0
    """How many elements later the second begins."""


class Recipe(NamedTuple):
    """How a builder of `op.explore_from` made a call."""

    parameters: Mapping[str, Any]
    draw: int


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
    shared: Shared | None = None
    earlier: Arguments | None = None
    """Another call of the same shapes, which the kernel must not remember."""
    frozen: tuple[Key, ...] = ()
    """The arguments that need no gradient."""
    order: int = 1
    """Of a gradient."""
    kind: str = ""
    """A kernel may refuse the samples of a kind, if it refuses them all."""
    origin: str = ""
    """For a gradient, the family whose sample it is taken at."""
    changed: tuple[int, ...] = ()
    """The arrays whose values make it what it is."""
    grows: tuple[int, int] | None = None
    """The group of axes that later samples make longer still, and its length."""
    recipe: Recipe | None = None
    dropped: str = ""
    """Why it could not be made."""

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arguments.arrays)

    @property
    def is_gradient(self) -> bool:
        return self.family in GRADIENT_FAMILIES

    @property
    def is_wide(self) -> bool:
        return self.family in GROUPS[WIDE] or self.origin in GROUPS[WIDE]

    def with_poison(self) -> Arguments:
        call = self.arguments
        for index in self.poisoned:
            call = call.replacing(index, poison(call.arrays[index].shape, call.arrays[index].dtype))
        return call

    def exhibit(self, example: Example) -> Exhibit:
        """The call as the kernel gets it."""
        call, options = self.arguments if self.is_gradient else self.with_poison(), example.options
        for index in self.viewed:
            call = call.replacing(index, laid_out(call.arrays[index], self.layout))
        is_plain = not (self.shared or self.earlier or self.family in ("second-backward", HUGE))
        exhibit = Exhibit(call, family=self.family if self.family in FAMILIES else None)
        exhibit.in_place = example.reference.in_place
        exhibit.setting = "" if is_plain else f"the whole of a sample of the family {self.family}"
        if self.is_gradient:
            exhibit.wanted = call.floating_but((*options.no_grad, *self.frozen))
            exhibit.backward = options.backward
        return exhibit

    @property
    def setting(self) -> str:
        """What its arguments do not tell."""
        name = self.arguments.name
        if self.shared:
            verb = "overlapping" if self.shared.shift else "the same tensor"
            return f"with {name(self.shared.first)} and {name(self.shared.second)} {verb}"
        if self.viewed:
            return f"with {' and '.join(map(name, self.viewed))} {self.layout}"
        is_twice = self.family == "second-backward" and self.order == 1
        return "in a second backward through one graph" if is_twice else ""


@dataclass(frozen=True)
class SampleResult:
    fate: str = CHECKED
    problem: str = ""
    raised: type[BaseException] | None = None
    """Of a backward that gave no gradient at all, `AssertionError`."""
    matches: tuple[Match, ...] = ()
    seconds: float = 0
    """Of processor time, for one call of the reference."""
    exhibit: Exhibit | None = None
    """Of a problem."""
    error: tuple[str, ...] = ()
    """Its kind, where an exception tells."""
    lack: str = ""
    """What the place has no kernel for."""

    @property
    def kinds(self) -> Sequence[str]:
        return self.error or kinds_of(self.exhibit)

    @property
    def is_right(self) -> bool:
        return self.fate == CHECKED and not self.problem


def raising(who: str, error: BaseException) -> SampleResult:
    problem = f"{who} raised {describe(error)[:_LONGEST_ERROR]}"
    return failing(problem, error, type(error))


def failing(problem: str, error: BaseException, raised: type[BaseException] | None) -> SampleResult:
    exhibit = next(iter(exhibits_of(error)), None)
    kinds, lack = tuple(kinds_of(exhibit, error)), lack_behind(error)
    return SampleResult(problem=problem, raised=raised, exhibit=exhibit, error=kinds, lack=lack)


def layouts(example: Example, base: Sample) -> Iterator[Sample]:
    call = base.arguments
    for layout, family in _FAMILY_OF_LAYOUT.items():
        fitting = [i for i, array in enumerate(call.arrays) if can_lay_out(array, layout)]
        if layout == STRIDE_0:
            # No kernel can write to such a view, and it changes the values.
            free = () if base.recipe else example.data
            fitting = [i for i in fitting if i in free and i not in example.reference.in_place]
        singles = [[index] for index in fitting[:MOST_SINGLED_OUT]] if len(fitting) > 1 else []
        for viewed in filter(None, (*singles, fitting)):
            sample = replace(base, family=family, viewed=tuple(viewed), layout=layout, grows=None)
            if layout != STRIDE_0:
                yield sample
                continue
            for end in (0, -1)[: 1 + any(call.arrays[index].ndim > 1 for index in viewed)]:
                if (made := repeating(call, viewed, end)) and example.keeps_form(made):
                    yield replace(sample, arguments=example.completed(made) or made)


def repeating(call: Arguments, indices: Sequence[int], end: int) -> Arguments:
    """With the values of those arrays repeated along their first or last long axis."""
    for index in indices:
        array = call.arrays[index]
        long_axes = [axis for axis, length in enumerate(array.shape) if length > 1]
        call = call.replacing(index, repeated(array, (long_axes[end],)))
    return call


def gradient_layouts(example: Example, base: Sample) -> Iterator[Sample]:
    for layout, family in _FAMILY_OF_LAYOUT.items():
        arrays = enumerate(base.arguments.arrays)
        viewed = tuple(index for index, array in arrays if can_lay_out(array, layout))
        if viewed and layout != STRIDE_0 and family in example.options.promised:
            yield replace(base, family="gradients", viewed=viewed, layout=layout, origin=family)


def partial_gradients(example: Example, base: Sample) -> Iterator[Sample]:
    """A backward takes another path, or none, where only some inputs need a gradient."""
    call, options = base.arguments, example.options
    wanted = call.floating_but((*options.no_grad, "out"))
    keys = list(dict.fromkeys(call.keys[index] for index in wanted))
    for key in keys[:MOST_SINGLED_OUT] if len(keys) > 1 and options.backward is None else ():
        yield replace(base, family="gradients", frozen=tuple(k for k in keys if k != key))


def reruns(example: Example, base: Sample) -> Iterator[Sample]:
    yield replace(base, family="repeats", runs=_REPEATS, grows=None)
    if example.buffers:
        yield replace(base, family="poison", poisoned=tuple(example.buffers), grows=None)


def scalars(example: Example) -> Iterator[Sample]:
    """Unlike a length, a rank is part of what a kernel accepts, so it may refuse these."""
    given = example.arguments
    is_whole_reduction = all(output.ndim == 0 for output in example.outputs)
    has_rank = any(array.ndim for array in given.arrays)
    is_free = not (example.followers or example.pinned_by)
    is_possible = has_rank and is_free and (example.is_elementwise or is_whole_reduction)
    if is_possible and (call := example.shaped([()] * len(given.arrays))):
        yield Sample("0-d", call, kind="0-d")
