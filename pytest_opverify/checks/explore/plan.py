"""Which samples an exploration has, and in what order.

Some calls are run here already, since other samples build on them only if they pass: the example at
other sizes, and its gradient.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from pytest_opverify.checks.explore import samples as derive
from pytest_opverify.checks.explore import state
from pytest_opverify.checks.explore.builder import Builder
from pytest_opverify.checks.explore.gradients import NO_GRADIENT, failed_with
from pytest_opverify.checks.explore.options import FAMILIES, GROUPS, parse_families
from pytest_opverify.checks.explore.samples import (
    CHECKED,
    Sample,
    SampleResult,
)
from pytest_opverify.checks.explore.sizes import (
    BODY_AND_TAIL,
    MOST_ELEMENTS,
    SLOW_SECONDS,
    Sizes,
    sizes_of,
)
from pytest_opverify.checks.explore.trial import Trial
from pytest_opverify.checks.explore.values import Values
from pytest_opverify.checks.explore.wide import wide_samples
from pytest_opverify.checks.forward import Subject
from pytest_opverify.checks.gradient.check import check_gradient
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import OFFSET, REVERSED
from pytest_opverify.core.errors import ReferenceFault, Unsupported
from pytest_opverify.core.names import COMPILED, WIDE

__tracebackhide__ = True

# Several warps, and past where a bfloat16 sum of equal terms stops growing.
_LONG = 1031
# Of each wide family: where each sample is a compilation, and for the gradient.
_FEW_COMPILED, _FEW_GRADIENTS = 2, 12
_WITH_GRADIENTS = ("attributes", "ranks", "broadcast", "unequal-axes", "indices", "masks")


class Plan:
    def __init__(
        self,
        subject: Subject,
        trial: Trial,
        builder: Builder | None,
        first: Sample,
        note: Callable[[Sample, SampleResult], None],
    ) -> None:
        """`note` is told of a call that was run here, and failed or was dropped."""
        self._subject, self._trial, self._builder, self._first = subject, trial, builder, first
        self._example, self._options, self._note = trial.example, trial.example.options, note
        self._is_costly = subject.invoker.compiles_each_shape
        self._compiles = self._is_costly and self._options.is_hasty

    def samples(self) -> Iterable[Sample]:
        """One of each family in turn, so that a small budget still reaches all."""
        by_family: dict[str, list[Sample]] = {family: [] for family in self._options.families}
        backend = self._subject.invoker.place._backend
        reverses = backend.has_negative_strides and OFFSET in self._options.promised
        for sample in self._built(self._builder) if self._builder else self._derived():
            if sample.layout == REVERSED:
                if not reverses:
                    continue
                sample = replace(sample, kind=REVERSED)  # Few libraries have such views at all.
            if sample.family in by_family and self._options.holds_for(sample.arguments):
                by_family[sample.family].append(sample)
        return _in_turn(by_family[family] for family in FAMILIES if family in by_family)

    def _of(
        self, families: str, make: Callable[[], Iterable[Sample]], also: str = ""
    ) -> list[Sample]:
        """With a seed of their own, so that they are the same whichever other families run."""
        self._example.reseed(families)
        return list(make()) if parse_families([families, also]) & self._options.families else []

    def _derived(self) -> Iterator[Sample]:
        example, options, first, of = self._example, self._options, self._first, self._of
        sizes = sizes_of(example)
        is_small = max(array.size for array in first.arguments.arrays) <= MOST_ELEMENTS
        is_enough = is_small and options.families <= {"gradients", "second-backward"}
        example.reseed("plain")
        plain = (None if is_enough else self._plain(sizes, BODY_AND_TAIL)) or first
        long = (None if plain is first else self._plain(sizes, _LONG)) or plain
        small = first if is_small else plain
        viewed = _distinct(small, small if self._compiles else plain)

        def values() -> Values:
            return Values(example, plain.arguments, long.arguments)

        yield from of("sizes", lambda: sizes.samples(self._compiles))
        for scalar in of("0-d offset", lambda: derive.scalars(example)):
            yield scalar
            is_wanted = OFFSET in options.families and "0-d" in options.promised
            if is_wanted and self._trial(scalar).is_right:
                every = tuple(range(len(scalar.arguments.arrays)))
                yield replace(scalar, family=OFFSET, viewed=every, layout=OFFSET)
        yield from of("layouts", lambda: (s for v in viewed for s in derive.layouts(example, v)))
        yield from of("values", lambda: values().samples())
        if plain is not first and not self._compiles:
            yield from of(
                "nan ties negative zeros shifted layouts", lambda: self._crossed(sizes, values())
            )
        for base in _distinct(small, long):
            yield from derive.reruns(example, base)
        if self._trial.calls:
            yield from of("state", lambda: state.updates(example, small.arguments))
        if self._subject.invoker.mode != COMPILED:
            yield from of("state", lambda: state.nudges(example))

        has_gradient, beyond = self._has_gradient(small), []
        for family in (family for family in GROUPS[WIDE] if family in options.promised):
            takes = has_gradient and family in _WITH_GRADIENTS and not self._is_costly
            make = functools.partial(wide_samples, family, self._subject, sizes, plain.arguments)
            found = of(family, make, "gradients" if takes else "")
            found = [sample for sample in found if self._trial.calls or not sample.shared]
            yield from _spread(found, _FEW_COMPILED) if self._compiles else found
            small_ones = [s for s in found if takes and s.size <= 16 * small.size]
            beyond.append(_spread(small_ones, _FEW_GRADIENTS))
        if not has_gradient:
            return
        at_values = of(
            "gradients second-backward", lambda: values().for_gradients(small.arguments, 2)
        )
        for sample in self._gradients(small, sizes, at_values):
            yield sample
            is_single = sample.arguments is not small.arguments and not sample.changed
            if is_single and example.axes.lengths(sample.arguments)[:1] == [1]:
                yield from values().zero_for_gradients(sample.arguments)
        for sample in _in_turn(beyond):
            # A backward must sum over whatever its forward broadcasts.
            kind = "" if sample.family == "broadcast" else f"{sample.family} {sample.kind}"
            yield replace(sample, family="gradients", origin=sample.family, kind=kind, poisoned=())

    def _crossed(self, sizes: Sizes, values: Values) -> Iterator[Sample]:
        """Many faults need two things at once: some values or a layout, and a size."""

        def right(samples: Iterable[Sample | None]) -> Iterator[Sample]:
            return (s for s in samples if s and not s.dropped and self._trial(s).is_right)

        for base in right(sizes.ragged() if sizes.lengths[1:] else ()):
            yield from values.on_every_axis(base.arguments)
            # Only with all inputs as views, which come last of each layout.
            yield from {s.layout: s for s in derive.layouts(self._example, base)}.values()
        if not self._example.is_elementwise:
            for base in right(sizes.long_row()):
                found = values.on_a_long_row(base.arguments)
                yield from (replace(sample, grows=base.grows) for sample in found)
            for base in right([sizes.along(0, 1)] if "one" in self._options.promised else ()):
                yield from values.on_one_element(base.arguments)

    def _built(self, builder: Builder) -> Iterator[Sample]:
        example, first, of = self._example, self._first, self._of
        is_wide = "many-rows" in self._options.promised
        sizes = builder.sizes(example, 0 if is_wide or "empty" in self._options.named else 1)
        yield from of("blocks", builder.of_choices)
        yield from of("sizes", lambda: sizes.samples(self._compiles))
        yield from of("many-rows", sizes.many_rows)
        # Strides are no part of what a builder states.
        layouts = GROUPS["layouts"] if is_wide else self._options.named
        yield from (s for s in derive.layouts(example, first) if s.family in layouts)
        yield from derive.reruns(example, first)
        other = builder.sample("state", builder.base, 1).arguments
        if self._trial.calls and _form(other) == _form(first.arguments):
            yield replace(first, family="state", earlier=other)
        if self._has_gradient(first):
            chosen = (s for s in builder.of_choices() if s.recipe and not s.recipe.draw)
            own = [
                replace(s, family="gradients", order=2)
                for s in _spread(list(chosen), _FEW_GRADIENTS)
            ]
            found = self._gradients(first, builder.sizes(example, 1, is_random=False), own)
            yield from (s for s in found if not s.viewed or s.origin in layouts)

    def _gradients(self, base: Sample, sizes: Sizes, own: list[Sample]) -> Iterator[Sample]:
        """Each of `own` has the highest order that it is fit for."""
        example, order = self._example, self._subject.invoker.case.oracle.grad_order
        resized = [] if self._is_costly else self._of("gradients", sizes.for_gradients)
        yield from (replace(sample, order=min(sample.order, order)) for sample in own)
        yield from (replace(sample, order=order) for sample in resized)
        yield from derive.gradient_layouts(example, base)
        yield from () if self._is_costly else derive.partial_gradients(example, base)
        if "second-backward" not in self._options.families or self._is_costly:
            return
        again = replace(base, family="second-backward")
        if self._trial.calls and self._options.backward is None:
            yield again
        # A backward need not have a gradient. One that has it on the example has it everywhere.
        if (
            order == 1
            and example.dtype.itemsize > 2
            and self._trial(replace(again, order=2)).is_right
        ):
            yield from (replace(s, family="second-backward") for s in own if s.order == 2)

    def _has_gradient(self, base: Sample) -> bool:
        """Whether the operator has one, and that is right on the example."""
        options, sample = self._options, replace(base, family="gradients")
        is_wanted = "gradients" in options.promised and options.families & {
            "gradients",
            "second-backward",
        }
        if not is_wanted or (self._subject.invoker.mode == COMPILED and options.is_hasty):
            return False
        verdict = first = self._trial(sample)
        if first.is_right or not sample.arguments.floating:
            verdict = self._whole_gradient(sample.arguments)
        elif verdict.raised and options.backward is None:
            self._note(sample, SampleResult("dropped, as the operator has no gradient"))
            return False
        if verdict.problem or (verdict is not first and not verdict.is_right):
            self._note(sample, verdict)
        return first.is_right

    def _whole_gradient(self, call: Arguments) -> SampleResult:
        """Samples leave out a module's parameters, and are lenient, so the example gets more."""
        subject, options, oracle = self._subject, self._options, self._subject.invoker.case.oracle
        try:
            if subject.state.trainable or oracle.grad_order == 2 or oracle.bitwise:
                check_gradient(subject, call, options.no_grad, options.backward, None, None)
        except (Unsupported, ReferenceFault):
            return SampleResult(NO_GRADIENT)
        except AssertionError as error:
            return failed_with(subject, error)
        except Exception as error:
            return derive.raising("the backward", error)
        return SampleResult()

    def _plain(self, sizes: Sizes, length: int) -> Sample | None:
        """Ordinary values at another size, for the other families to build on, if they pass."""
        for slim in (True, False) if sizes.lengths and self._options.may_resize else ():
            sample = sizes.along(0, max(length, sizes.least[0]), slim=slim)
            if sample and not sample.dropped and (verdict := self._trial(sample)).fate == CHECKED:
                if verdict.problem and "blocks" in self._options.families:
                    self._note(replace(sample, grows=None), verdict)
                return None if verdict.problem or verdict.seconds > SLOW_SECONDS else sample
        return None


def _in_turn(lists: Iterable[list[Sample]]) -> Iterable[Sample]:
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*lists)))


def _spread(samples: list[Sample], most: int) -> list[Sample]:
    return samples[:: -(-len(samples) // most) or 1]


def _distinct(*samples: Sample) -> list[Sample]:
    return list({id(sample): sample for sample in samples}.values())


def _form(call: Arguments) -> list[object]:
    return [(array.shape, array.dtype) for array in call.arrays]
