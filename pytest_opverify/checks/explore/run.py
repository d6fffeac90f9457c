"""Runs the samples within the budget, and reports the failures by family.

The example is checked first, and shows what the reference accepts. Samples are derived from it by
family, and each costs one call of the kernel and one check. Many samples fail for one cause, so
only one for each of a few families is shrunk and shown.
"""

from __future__ import annotations

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from pytest_opverify.checks.calls import describe_call
from pytest_opverify.checks.compare import Finding
from pytest_opverify.checks.explore.builder import Builder
from pytest_opverify.checks.explore.example import Example
from pytest_opverify.checks.explore.huge import check_huge
from pytest_opverify.checks.explore.options import FAMILIES, Options
from pytest_opverify.checks.explore.plan import Plan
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
    SLOW_SECONDS,
    sizes_of,
)
from pytest_opverify.checks.explore.trial import Trial
from pytest_opverify.checks.failure import Exhibit, failure, require_agreement
from pytest_opverify.checks.forward import Subject
from pytest_opverify.checks.reference import Probe, quietly, widen
from pytest_opverify.checks.tolerance.exact import only_moves
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.errors import ReferenceFault, UsageError, counted, describe
from pytest_opverify.core.evidence import GRADIENT, RESULT
from pytest_opverify.core.names import HUGE, LACKING

__tracebackhide__ = True

_MOST_FAMILIES_SHRUNK = 6
_OWN_GRADIENT = 'If its gradient is meant to differ from the reference\'s, pass skip="gradients".'

_SEEN = ("actual", "expected", "findings", "grad_output", "layout")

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
    call = Exhibit(arguments, subject.outputs(arguments))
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
        count, slow = 0, set()
        plan = Plan(self._subject, self._trial, self._builder, self._first, self._note)
        with quietly():
            samples = plan.samples()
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
                call_of_huge = replace(self._first, family=HUGE).exhibit(self._example)
                with quietly(), self._run.trail(self._run, call_of_huge):
                    verdict = check_huge(self._subject, sizes_of(self._example), self._trial)
            tried.append((replace(self._first, family=HUGE), verdict))
        taken = {(s.family, s.kind) for s, v in tried if v.fate == CHECKED and not v.raised}
        for sample, verdict in tried:
            # No kernel means to say what it is not for by dividing by zero.
            is_refusal = verdict.raised and not issubclass(verdict.raised, ArithmeticError)
            if sample.is_wide and self._options.is_of_catalog:
                is_refusal = is_refusal and self._run.place.kind == "cpu"  # The trial has asked it.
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
        if verdict.fate == LACKING:
            self._run.lacking_families.add(sample.family)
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
        if self._options.may_resize and not self._builder:
            for key in self._example.pinned_by:
                self._fates[f"dropped, as argument {key!r} may depend on the sizes"] += 1
        run.samples += self._fates
        run.checked_families.update(+self._checked)
        expects = self._subject.invoker.case.known.expects
        unknown: dict[str, dict[int, Failure]] = {}
        for family, failures in self._failures.items():
            for sample, verdict in failures:
                for kind in verdict.kinds:
                    is_known = expects(family, kind, verdict.problem)
                    run.faults[family, kind] = run.faults.get((family, kind), True) and is_known
                    if not is_known:
                        unknown.setdefault(family, {})[id(sample)] = (sample, verdict)
        self._failures.update((family, [*own.values()]) for family, own in unknown.items())
        if new := [family for family in FAMILIES if family in unknown]:
            message = "\n".join(self._report(new))
            raise failure(message, *self._exhibits)
        if not self._checked.total():
            fates = "; ".join(f"{count} {fate}" for fate, count in self._fates.items())
            run.gap = ("uncompared", f"op.explore checked no sample ({fates or 'it derived none'})")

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
            lines = self._shrunk(min(failures, key=lambda found: found[0].size))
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
        is_one_sound = "one" in self._options.promised and "one" not in self._failures
        shortest = 1 if is_one_sound or found[0].family == "one" else 2
        shrinker = Shrinker(self._trial, self._builder, found, shortest)
        with quietly():
            shrinker.run()
        sample, seen = shrinker.sample, shrinker.verdict.exhibit or Exhibit()
        exhibit = replace(
            sample.exhibit(self._example),
            **{name: getattr(seen, name) for name in _SEEN},
            kinds=shrinker.verdict.kinds,
        )
        self._exhibits.append(exhibit)
        assert exhibit.arguments is not None
        problem = ", ".join(filter(None, (sample.setting, shrinker.verdict.problem)))
        code = as_code(sample, self._example, self._builder)
        problem += f"\n{describe_call(self._run, exhibit.arguments)}"
        return [textwrap.indent(code, "    "), textwrap.indent(problem, "  ")]
