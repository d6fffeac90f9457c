"""Chooses the samples within the budget, runs them, and reports the failures by family.

The example is checked first, and shows what the reference accepts. Samples are derived from it by
family, and each costs one call of the kernel and one check. Many samples fail for one cause, so
only one for each of a few families is shrunk and shown.
"""

from __future__ import annotations

import functools
import itertools
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from pytest_opverify.checks.compare import Finding
from pytest_opverify.checks.explore import samples as derive
from pytest_opverify.checks.explore import state
from pytest_opverify.checks.explore.builder import Builder
from pytest_opverify.checks.explore.example import Example
from pytest_opverify.checks.explore.huge import check_huge
from pytest_opverify.checks.explore.options import FAMILIES, GROUPS, Options, parse_families
from pytest_opverify.checks.explore.samples import (
    CHECKED,
    DECLINED,
    OVER_BUDGET,
    REFUSED,
    Recipe,
    Sample,
    SampleResult,
)
from pytest_opverify.checks.explore.shrink import Shrinker, as_code
from pytest_opverify.checks.explore.sizes import (
    BODY_AND_TAIL,
    MOST_ELEMENTS,
    SLOW_SECONDS,
    Sizes,
    sizes_of,
)
from pytest_opverify.checks.explore.trial import NO_GRADIENT, Trial, failed_with
from pytest_opverify.checks.explore.values import Values
from pytest_opverify.checks.explore.wide import wide_samples
from pytest_opverify.checks.failure import Exhibit, failure, require_agreement
from pytest_opverify.checks.forward import Subject
from pytest_opverify.checks.gradient.check import check_gradient
from pytest_opverify.checks.reference import Probe, quietly, widen
from pytest_opverify.checks.tolerance.exact import only_moves
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import OFFSET, REVERSED
from pytest_opverify.core.errors import ReferenceFault, Unsupported, UsageError, counted, describe
from pytest_opverify.core.evidence import GRADIENT, RESULT
from pytest_opverify.core.names import COMPILED, HUGE, WIDE

__tracebackhide__ = True

# Several warps, and past where a bfloat16 sum of equal terms stops growing.
_LONG = 1031
_MOST_FAMILIES_SHRUNK = 6
# Of each wide family: where each sample is a compilation, and for the gradient.
_FEW_COMPILED, _FEW_GRADIENTS = 2, 12
_WITH_GRADIENTS = ("attributes", "ranks", "broadcast", "unequal-axes", "indices", "masks")
_OWN_GRADIENT = 'If its gradient is meant to differ from the reference\'s, pass skip="gradients".'

Failure = tuple[Sample, SampleResult]


def explore(
    subject: Subject, arguments: Arguments, options: Options, builder: Builder | None = None
) -> None:
    place = subject.invoker.place
    if not arguments.arrays:
        raise UsageError("op.explore derives samples from the arrays of a call, and this has none.")
    if subject.invoker.case.oracle.ref is None and place.kind == "cpu":
        subject.lacks_a_reference("Pass op_case(ref=...)")
        return
    options = options.without(subject.invoker.case.known.skipped)
    first = Sample("example", arguments, recipe=Recipe(builder.base, 0) if builder else None)
    if builder:
        _require_accepted(subject, builder, first)
    call = Exhibit(arguments, subject.outputs(arguments, arguments))
    findings, probe = subject.against_reference(call)
    dtype = subject.standard.conditions.dtype
    with place._unwatched(), quietly():
        example = Example(arguments, probe.reference, dtype, options, place._unwatched)
        is_exact = _only_moves(probe)
    _Exploration(subject, Trial(subject, example, is_exact), builder, first).run(call, findings)


def _only_moves(probe: Probe) -> bool:
    """Asked of the example, since a sum of one element only moves it too."""
    truth = probe(probe.inputs)
    if truth is None or not probe.arguments.floating:
        return False
    return any(only_moves(probe, len(truth)))


def _require_accepted(subject: Subject, builder: Builder, sample: Sample) -> None:
    assert sample.recipe is not None
    try:
        with subject.invoker.place._unwatched(), quietly():
            subject.reference(sample.arguments).run(widen(sample.arguments))
    except Exception as error:
        what = f"made arguments at which the reference raised {describe(error)}"
        raise ReferenceFault(builder.fault(sample.recipe, what)) from error


class _Exploration:
    def __init__(
        self, subject: Subject, trial: Trial, builder: Builder | None, first: Sample
    ) -> None:
        self._subject, self._trial, self._builder, self._first = subject, trial, builder, first
        self._example, self._options, self._run = trial.example, trial.example.options, subject.run
        invoker = subject.invoker
        self._is_costly = invoker.mode == COMPILED or invoker.place._backend.compiles_each_shape
        self._compiles = self._is_costly and self._options.is_hasty
        self._fates: Counter[str] = Counter()
        self._checked: Counter[str] = Counter()
        self._failures: dict[str, list[Failure]] = defaultdict(list)
        self._passed: list[Sample] = []
        """Of those that change one length."""
        self._exhibits: list[Exhibit] = []

    def run(self, call: Exhibit, findings: list[Finding]) -> None:
        """`findings` are those of `op.check` on the example, which gets no excuses."""
        verdict = self._trial(self._first)
        if self._builder is None:
            asks = verdict.is_right and self._options.may_resize
            with quietly():
                self._example.settle(self._verdict_on if asks else lambda call: "")
        if verdict.problem:
            lines = self._shrunk((self._first, verdict))
            heading = f"{self._subject.title}: the example fails"
            raise failure("\n".join([heading, *lines]), *self._exhibits)
        with call:
            matches = require_agreement(findings, self._subject.title)
            self._subject.require_own_result(call, self._trial.bound, is_by_reference=True)
            self._subject.agreed(call, matches)
        is_in_dtype = self._run.is_in_dtype(self._first.arguments.arrays, call.actual)

        tried: list[Failure] = []
        count, slow = self._checked.total(), set()
        with quietly():
            samples = self._samples()
        self._example.reseed("later calls")
        for sample in samples:
            group = sample.grows and (sample.family, sample.grows[0])
            if sample.dropped or count >= self._options.budget or group in slow:
                self._fates[sample.dropped or OVER_BUDGET] += 1
                continue
            verdict = self._trial(sample)
            if self._builder and verdict.fate == REFUSED:
                _require_accepted(self._subject, self._builder, sample)
            if group and verdict.seconds > SLOW_SECONDS:
                slow.add(group)
            count += verdict.fate == CHECKED
            tried.append((sample, verdict))
        if HUGE in self._options.families:
            verdict = SampleResult("huge, and dropped, as the sizes are the test's to choose")
            if self._options.may_resize and not self._builder:
                with quietly():
                    verdict = check_huge(self._subject, sizes_of(self._example), self._trial)
            tried.append((replace(self._first, family=HUGE), verdict))
        taken = {(s.family, s.kind) for s, v in tried if v.fate == CHECKED and not v.raised}
        for sample, verdict in tried:
            # No kernel means to say what it is not for by dividing by zero.
            is_refusal = verdict.raised and not issubclass(verdict.raised, ArithmeticError)
            if is_refusal and sample.kind and (sample.family, sample.kind) not in taken:
                verdict = SampleResult(DECLINED)
            self._note(sample, verdict, is_in_dtype)
        self._conclude()

    def _verdict_on(self, call: Arguments) -> str:
        verdict = self._trial(Sample("blocks", call))
        found = "raised" if verdict.raised else "wrong" if verdict.problem else "right"
        return found if verdict.fate == CHECKED else ""

    def _note(self, sample: Sample, verdict: SampleResult, is_in_dtype: bool = False) -> None:
        self._fates[verdict.fate] += 1
        self._checked[sample.family] += verdict.fate == CHECKED
        if sample.grows and verdict.is_right:
            self._passed.append(sample)
        # Nobody asked for the gradient of `floor`, so its being zero is no weakness.
        kind = GRADIENT if sample.is_gradient else RESULT
        if verdict.problem:
            self._failures[sample.family].append((sample, verdict))
        elif is_in_dtype and (kind == RESULT or self._run.agreements[kind].count):
            self._run.agreed(verdict.matches, kind, is_derived=True)

    def _conclude(self) -> None:
        run = self._run
        for key in (
            self._example.pinned_by if self._options.may_resize and not self._builder else ()
        ):
            reason = f"argument {key!r} may depend on the sizes"
            self._fates[f"dropped, as {reason}"] += 1
        run.samples += self._fates
        run.checked_families.update(+self._checked)
        run.failed_families.update(self._failures)
        expected = self._subject.invoker.case.known.failing
        if new := [f for f in FAMILIES if f in self._failures and f not in expected]:
            message = "\n".join(self._report(new))
            raise failure(message, *self._exhibits)
        if not self._checked.total():
            fates = "; ".join(f"{count} {fate}" for fate, count in self._fates.items())
            run.gap = ("uncompared", f"op.explore checked no sample ({fates or 'it derived none'})")

    # Which samples there are.

    def _samples(self) -> Iterable[Sample]:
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
        yield from of("0-d offset", lambda: derive.scalars(example))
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
            small_ones = [s for s in found if takes and _size(s) <= 16 * _size(small)]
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
            self._fates["dropped, as the operator has no gradient"] += 1
            return False
        if verdict.problem:
            self._note(sample, verdict)
        return first.is_right

    def _whole_gradient(self, call: Arguments) -> SampleResult:
        """Samples leave out a module's parameters, and are lenient, so the example gets more."""
        subject, options, oracle = self._subject, self._options, self._subject.invoker.case.oracle
        try:
            if subject.state.trainable or oracle.grad_order == 2 or oracle.bitwise:
                check_gradient(subject, call, options.no_grad, options.backward, None, None)
        except (Unsupported, ReferenceFault):
            self._fates[NO_GRADIENT] += 1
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

    # What a failure says.

    def _report(self, families: list[str]) -> Iterator[str]:
        failed = sum(len(self._failures[family]) for family in families)
        samples = counted(self._checked.total(), "sample")
        yield f"{self._subject.title}: {failed} of {samples} failed: {', '.join(families)}"
        if known := [f for f in FAMILIES if f in self._failures and f not in families]:
            yield f"Known failures, and not counted: {', '.join(known)}"
        shown: dict[str, str] = {}
        for rank, family in enumerate(families):
            failures = self._failures[family]
            heading = f"\n{family}: {len(failures)} of {self._checked[family]}"
            if rank >= _MOST_FAMILIES_SHRUNK:
                yield f"{heading}. To shrink one, pass only={family!r}"
                continue
            lines = self._shrunk(min(failures, key=lambda found: _size(found[0])))
            twin = shown.setdefault(lines[0], family)
            if twin != family:
                self._exhibits.pop()
            yield from [heading, *lines] if twin == family else [f"{heading}, as for {twin}"]
        failed_samples = [sample for family in families for sample, _ in self._failures[family]]
        if pattern := "\n".join(self._lengths(failed_samples)):
            yield f"\n{pattern}"
        way_out = "choices for the parameters" if self._builder else "domain=(low, high)"
        yield f"\nIf the operator is not meant for these, pass skip=[...] or {way_out}."
        if "gradients" in families:
            yield _OWN_GRADIENT
        yield "To track a known failure instead, list its family in a file for --op-expect."

    def _lengths(self, failed: list[Sample]) -> Iterator[str]:
        """For each group of axes along which a sample failed while the others stayed."""
        example = self._example

        def listed(samples: list[Sample], group: int) -> str:
            found = [example.axes.lengths(s.arguments) for s in samples if s.grows]
            others = [*example.lengths[:group], *example.lengths[group + 1 :]]
            own = {n[group] for n in found if [*n[:group], *n[group + 1 :]] == others}
            return ", ".join(map(str, sorted(own - {example.lengths[group]})))

        for group, members in enumerate(() if self._builder else example.axes.groups):
            index, axis, *_ = min(members, key=lambda m: (m.factor + m.extra, m.array, -m.axis))
            if failing := listed(failed, group):
                yield f"axis {axis} of {example.arguments.name(index)} fails at length {failing}"
                yield f"  and passes at {listed(self._passed, group) or 'none that was tried'}"

    def _shrunk(self, found: Failure) -> list[str]:
        shortest = 2 if "one" in self._failures and found[0].family != "one" else 1
        shrinker = Shrinker(self._trial, self._builder, found, shortest)
        with quietly():
            shrinker.run()
        sample, exhibit = shrinker.sample, shrinker.verdict.exhibit or Exhibit()
        family = sample.family if sample.family in FAMILIES else None
        self._exhibits.append(replace(exhibit, arguments=sample.arguments, family=family))
        problem = ", ".join(filter(None, (sample.setting, shrinker.verdict.problem)))
        code = as_code(sample, self._example, self._builder)
        return [textwrap.indent(code, "    "), textwrap.indent(problem, "  ")]


def _in_turn(lists: Iterable[list[Sample]]) -> Iterable[Sample]:
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*lists)))


def _spread(samples: list[Sample], most: int) -> list[Sample]:
    return samples[:: -(-len(samples) // most) or 1]


def _distinct(*samples: Sample) -> list[Sample]:
    return list({id(sample): sample for sample in samples}.values())


def _form(call: Arguments) -> list[object]:
    return [(array.shape, array.dtype) for array in call.arrays]


def _size(sample: Sample) -> int:
    return sum(array.size for array in sample.arguments.arrays)
