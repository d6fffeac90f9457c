"""Chooses the samples within the budget, runs them, and reports the failures by family.

The example is checked first, and shows what the reference accepts. Samples are derived from it by
family, and each costs one call of the kernel and one check. Many samples fail for one cause, so
only one for each of a few families is shrunk and shown.
"""

from __future__ import annotations

import dataclasses
import itertools
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pytest_opverify.checks.compare import Finding
from pytest_opverify.checks.explore import samples as derive
from pytest_opverify.checks.explore import trial
from pytest_opverify.checks.explore.example import MOST_ELEMENTS, Example
from pytest_opverify.checks.explore.options import FAMILIES, Options
from pytest_opverify.checks.explore.samples import (
    CHECKED,
    OVER_BUDGET,
    Sample,
    SampleResult,
    Values,
)
from pytest_opverify.checks.explore.shrink import Shrinker, as_code
from pytest_opverify.checks.explore.trial import GradientTrial, Trial
from pytest_opverify.checks.failure import Exhibit, exhibits_of, failure, require_agreement
from pytest_opverify.checks.forward import Subject
from pytest_opverify.checks.gradient.check import check_gradient
from pytest_opverify.checks.reference import Probe, quietly
from pytest_opverify.checks.tolerance.exact import only_moves
from pytest_opverify.core.arguments import Arguments, Key
from pytest_opverify.core.errors import ReferenceFault, Unsupported, UsageError, counted
from pytest_opverify.core.evidence import GRADIENT, RESULT
from pytest_opverify.core.names import COMPILED

__tracebackhide__ = True

# Several warps, and past where a bfloat16 sum of equal terms stops growing.
_LONG = 1031
# A reference this slow is quadratic or worse, so longer samples would take seconds each.
_SLOW_SECONDS = 0.05
_MOST_FAMILIES_SHRUNK = 6
_OWN_GRADIENT = 'If its gradient is meant to differ from the reference\'s, pass skip="gradients".'

Failure = tuple[Sample, SampleResult]


def explore(
    subject: Subject,
    arguments: Arguments,
    options: Options,
    backward: Callable[..., Any] | None,
    no_grad: Sequence[Key] = (),
) -> None:
    place = subject.invoker.place
    if not arguments.arrays:
        raise UsageError("op.explore derives samples from the arrays of a call, and this has none.")
    if subject.invoker.case.oracle.ref is None and place.kind == "cpu":
        subject.lacks_a_reference("Pass op_case(ref=...)")
        return
    options = options.without(subject.invoker.case.known.skipped)
    call = Exhibit(arguments, subject.outputs(arguments, arguments))
    findings, probe = subject.against_reference(call)
    with place._unwatched(), quietly():
        example = Example(arguments, probe.reference, subject.standard.conditions.dtype, options)
        is_exact = _only_moves(probe)
    gradients = GradientTrial(subject, backward, no_grad)
    trial = Trial(subject, example, is_exact, gradients)
    _Exploration(gradients, example, trial).run(call, findings)


def _only_moves(probe: Probe) -> bool:
    """Asked of the example, since a sum of one element only moves it too."""
    truth = probe(probe.inputs)
    if truth is None or not probe.arguments.floating:
        return False
    return any(only_moves(probe, len(truth)))


class _Exploration:
    def __init__(self, gradients: GradientTrial, example: Example, trial: Trial) -> None:
        self._subject, self._backward = gradients.subject, gradients.own
        self._example, self._trial, self._no_grad = example, trial, gradients.no_grad
        self._run = self._subject.run
        self._fates: Counter[str] = Counter()
        self._checked: Counter[str] = Counter()
        self._failures: dict[str, list[Failure]] = defaultdict(list)
        self._passed: list[Sample] = []
        """Of those that change one length."""
        self._exhibits: list[Exhibit] = []

    def run(self, call: Exhibit, findings: list[Finding]) -> None:
        """`findings` are those of `op.check` on the example, which gets no excuses."""
        first = Sample("example", self._example.arguments)
        verdict = self._trial(first)
        if verdict.problem:
            lines = self._shrunk((first, verdict))
            heading = f"{self._subject.title}: the example fails"
            raise failure("\n".join([heading, *lines]), *self._exhibits)
        with call:
            self._subject.agreed(call, require_agreement(findings, self._subject.title))
        is_in_dtype = self._run.is_in_dtype(first.arguments.arrays, call.actual)

        budget, slow = self._example.options.budget, set()
        for sample in self._samples():
            if self._checked.total() >= budget or sample.grows in slow:
                self._fates[OVER_BUDGET] += 1
                continue
            # The shape of a result may depend on the values too.
            sample = dataclasses.replace(sample, arguments=self._example.fitted(sample.arguments))
            verdict = self._trial(sample)
            self._fates[verdict.fate] += 1
            self._checked[sample.family] += verdict.fate == CHECKED
            if sample.grows is not None and verdict.fate == CHECKED and not verdict.problem:
                self._passed.append(sample)
            if sample.grows is not None and verdict.seconds > _SLOW_SECONDS:
                slow.add(sample.grows)
            if verdict.problem:
                self._failures[sample.family].append((sample, verdict))
            elif is_in_dtype:
                self._agreed(sample, verdict)
        self._conclude()

    def _agreed(self, sample: Sample, verdict: SampleResult) -> None:
        """Nobody asked for the gradient of `floor`, so its being zero is no weakness."""
        kind = GRADIENT if sample.family == "gradients" else RESULT
        if kind == RESULT or self._run.agreements[kind].count:
            self._run.agreed(verdict.matches, kind, is_derived=True)

    def _conclude(self) -> None:
        run, example = self._run, self._example
        for key in example.axes.pinned_by if example.options.may_resize else ():
            reason = f"argument {key!r}, which the reference ignores, may depend on the sizes"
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

    def _samples(self) -> Iterator[Sample]:
        """One of each family in turn, so that a small budget still reaches all."""
        example, invoker = self._example, self._subject.invoker
        is_costly = invoker.mode == COMPILED or invoker.place._backend.compiles_each_shape
        compiles = is_costly and example.options.is_hasty
        given = example.arguments
        is_small = max(array.size for array in given.arrays) <= MOST_ELEMENTS
        is_enough = is_small and example.options.families == {"gradients"}
        call = (None if is_enough else self._plain_call(derive.BODY_AND_TAIL)) or given
        long_call = (None if call is given else self._plain_call(_LONG)) or call
        own = [given] if is_small or call is given else []
        by_family: dict[str, list[Sample]] = {family: [] for family in FAMILIES}
        values = Values(example, call, long_call)
        small = own[0] if own else call
        with_gradients = self._has_gradient(small)
        with quietly():
            for sample in itertools.chain(
                derive.sizes(example, compiles),
                derive.layouts(
                    example, _distinct(*own, *([call] if not own or not compiles else []))
                ),
                values.samples(),
                values.for_gradients(small) if with_gradients else (),
                derive.gradient_sizes(example) if with_gradients and not is_costly else (),
                derive.gradient_layouts(example, small) if with_gradients else (),
                derive.reruns(example, _distinct(*own, long_call)),
            ):
                by_family[sample.family].append(sample)
        wanted = [own for family, own in by_family.items() if family in example.options.families]
        return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*wanted)))

    def _has_gradient(self, call: Arguments) -> bool:
        """Whether the operator has one, and that is right on the example."""
        options, is_compiled = self._example.options, self._subject.invoker.mode == COMPILED
        if "gradients" not in options.families or (is_compiled and options.is_hasty):
            return False
        verdict = self._trial(Sample("gradients", call))
        is_right = verdict.fate == CHECKED and not verdict.problem
        if is_right or not call.floating:
            verdict = self._whole_gradient(call)
        elif verdict.raised and self._backward is None:
            self._fates["dropped, as the operator has no gradient"] += 1
            return False
        if verdict.problem:
            self._checked["gradients"] += 1
            self._failures["gradients"].append((Sample("gradients", call), verdict))
        return is_right

    def _whole_gradient(self, call: Arguments) -> SampleResult:
        """Samples leave out a module's parameters and the second order, so those get one check."""
        subject = self._subject
        try:
            if subject.state.trainable or subject.invoker.case.oracle.grad_order == 2:
                check_gradient(subject, call, self._no_grad, self._backward, None, None)
        except (Unsupported, ReferenceFault):
            self._fates[trial.NO_GRADIENT] += 1
        except AssertionError as error:
            problem = str(error).removeprefix(subject.title).lstrip(",: ")
            return SampleResult(problem=problem, exhibit=next(iter(exhibits_of(error)), None))
        except Exception as error:
            return derive.raising("the backward", error)
        return SampleResult()

    def _plain_call(self, length: int) -> Arguments | None:
        """Ordinary values at another size, for the other families to build on, if they pass."""
        example, group = self._example, self._example.main_group
        if group is None or not example.options.may_resize:
            return None
        for slim in (True, False):
            call = example.sized(group, max(length, example.axes.least[group]), slim=slim)
            verdict = None if call is None else self._trial(Sample("blocks", call))
            if call is not None and verdict is not None and verdict.fate == CHECKED:
                if verdict.problem and "blocks" in example.options.families:
                    self._checked["blocks"] += 1
                    self._failures["blocks"].append((Sample("blocks", call), verdict))
                return None if verdict.problem or verdict.seconds > _SLOW_SECONDS else call
        return None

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
        if pattern := "\n".join(trial.lengths(self._example, failed_samples, self._passed)):
            yield f"\n{pattern}"
        yield "\nIf the operator is not meant for these, pass skip=[...] or domain=(low, high)."
        if "gradients" in families:
            yield _OWN_GRADIENT
        yield "To track a known failure instead, list its family in a file for --op-expect."

    def _shrunk(self, found: Failure) -> list[str]:
        shrinker = Shrinker(self._example, self._trial, *found)
        with quietly():
            shrinker.run()
        sample, problem = shrinker.sample, shrinker.verdict.problem
        exhibit = shrinker.verdict.exhibit or Exhibit()
        family = sample.family if sample.family in FAMILIES else None
        self._exhibits.append(
            dataclasses.replace(exhibit, arguments=sample.arguments, family=family)
        )
        if sample.viewed:
            names = " and ".join(map(sample.arguments.name, sample.viewed))
            problem = f"with {names} {sample.layout}, {problem}"
        code = as_code(sample, self._example.dtype, self._backward)
        return [textwrap.indent(code, "    "), textwrap.indent(problem, "  ")]


def _distinct(*calls: Arguments) -> list[Arguments]:
    return list({id(call): call for call in calls}.values())


def _size(sample: Sample) -> int:
    return sum(array.size for array in sample.arguments.arrays)
