"""Runs the backward with several incoming gradients, and judges each result."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.checks.compare import Finding, Match, compare, element_at
from pytest_opverify.checks.conditioning import random_signs
from pytest_opverify.checks.forward import Subject
from pytest_opverify.checks.gradient.backward import Backward, by_input
from pytest_opverify.checks.gradient.bounds import element_bounds
from pytest_opverify.checks.gradient.differences import Differences, flat
from pytest_opverify.checks.gradient.search import Outcome, Screen, Search
from pytest_opverify.checks.pairing import FormMismatch, Pair, pair_up
from pytest_opverify.checks.precision import precision_of, typical
from pytest_opverify.checks.reference import Probe, quietly
from pytest_opverify.checks.tolerance import Tolerance
from pytest_opverify.checks.verdict import require_agreement, tabulate, take_note
from pytest_opverify.core.arguments import Arguments, Key
from pytest_opverify.core.dtypes import Array, is_inexact, rounded, widened
from pytest_opverify.core.errors import Unsupported, UsageError
from pytest_opverify.core.text import counted
from pytest_opverify.core.trees import leaves, map_leaves
from pytest_opverify.core.views import SLICED, STRIDE_0, TRANSPOSED, repeated

__tracebackhide__ = True


@dataclass(frozen=True)
class GradientOptions:
    no_grad: Sequence[Key] = ()
    backward: Callable[..., Any] | None = None
    grad_output: Any = None
    expect: Any = None


@dataclass(frozen=True)
class Incoming:
    arrays: list[Array]
    description: str
    layout: str = ""
    has_kinks: bool = False


def check_gradient(subject: Subject, arguments: Arguments, options: GradientOptions) -> None:
    evidence = subject.invoker.place._evidence
    try:
        matches = _GradientCheck(subject, arguments, options).run()
    except Unsupported as reason:
        evidence.gap = f"the gradient cannot be checked: {reason}"
    else:
        take_note(evidence, matches, "gradient")


class _GradientCheck:
    def __init__(self, subject: Subject, arguments: Arguments, options: GradientOptions) -> None:
        self._subject, self._arguments, self._options = subject, arguments, options
        left_out = arguments.require("op.check_grad: no_grad", options.no_grad)
        left_out.update(arguments.find("out"))
        self._wanted = [index for index in arguments.floating if index not in left_out]
        if not any(arguments.arrays[index].size for index in self._wanted):
            raise Unsupported("the call has no floating input with elements")
        result = subject.outputs(arguments, arguments)
        self._result = map_leaves(result, _own_array)
        values = list(leaves(self._result))
        self._sources = [
            position
            for position, value in enumerate(values)
            if isinstance(value, np.ndarray) and is_inexact(value.dtype)
        ]
        self._outputs: list[Array] = [values[position] for position in self._sources]
        if not any(output.size for output in self._outputs):
            raise Unsupported("the operator has no floating output with elements")
        self._backward = Backward(
            subject, arguments, self._wanted, self._result, self._sources, options.backward
        )
        conditions = subject.standard.conditions
        dtypes = [conditions.dtype, *(output.dtype for output in self._outputs)]
        dtypes += [arguments.arrays[index].dtype for index in self._wanted]
        self._precision = precision_of(dtypes, conditions.reduced)

    def run(self) -> list[Match]:
        subject = self._subject
        if subject.invoker.case.oracle.ref is not None:
            findings, _ = subject.against_reference(self._result, self._arguments)
            matches = require_agreement(findings, subject.title)
            take_note(subject.invoker.place._evidence, matches)
        if self._options.expect is not None:
            return self._against_expected()
        return self._against_differences()

    def _given_incoming(self) -> Incoming | None:
        given = self._subject.to_host(self._options.grad_output)
        if given is None:
            return None
        is_one = len(self._outputs) == 1 and not any(
            isinstance(x, np.ndarray) for x in leaves(given)
        )
        arrays = [np.asarray(x) for x in ([given] if is_one else leaves(given)) if x is not None]
        shapes = [output.shape for output in self._outputs]
        if [array.shape for array in arrays] != shapes:
            raise UsageError(
                f"op.check_grad: grad_output has the shapes {[array.shape for array in arrays]}, "
                f"but the floating outputs have {shapes}. Give one array for each."
            )
        return Incoming(self._as_outputs(arrays), "grad_output")

    def _as_outputs(self, arrays: Sequence[Array]) -> list[Array]:
        return [
            rounded(array if np.iscomplexobj(output) else array.real, output.dtype)
            for array, output in zip(arrays, self._outputs, strict=True)
        ]

    def _gradients(
        self, every: Sequence[Incoming]
    ) -> Iterator[tuple[Incoming, list[Array | None]]]:
        for incoming in every:
            # Where the backend has no views, no kernel ever meets one.
            with contextlib.suppress(Unsupported) if incoming.layout else contextlib.nullcontext():
                yield incoming, self._backward(incoming.arrays, incoming.layout)

    def _against_expected(self) -> list[Match]:
        ones = Incoming([np.ones_like(o) for o in self._outputs], "an incoming gradient of ones")
        plain = self._given_incoming() or ones
        given = self._subject.to_host(self._options.expect)
        if (
            not any(isinstance(leaf, np.ndarray) for leaf in leaves(given))
            and len(self._wanted) == 1
        ):
            given = np.asarray(given) if isinstance(given, (list, tuple, float, int)) else given
        expected = by_input("op.check_grad: expect has", given, self._arguments, self._wanted)
        if any(value is None for value in expected):
            raise UsageError("op.check_grad: expect lacks an input. Leave that out with no_grad=.")
        matches: list[Match] = []
        for incoming, gradients in self._gradients([plain, *_in_layouts(plain)]):
            findings = [
                found
                for index, gradient, value in zip(self._wanted, gradients, expected, strict=True)
                for found in self._compare(index, gradient, np.asarray(value))
            ]
            matches += require_agreement(
                findings, f"{self._subject.title}, for {incoming.description}"
            )
        return matches

    def _compare(self, index: int, gradient: Array | None, expected: Array) -> Iterator[Finding]:
        source, name = self._arguments.arrays[index], self._name(index)
        if gradient is None:
            yield FormMismatch(name, "is missing: the operator gives it none")
            return
        tolerance = self._subject.standard.tolerance
        if tolerance is None:
            terms = max(output.size for output in self._outputs) / max(source.size, 1)
            sum_error = self._precision.sum_error(max(terms, *source.shape, 1))
            usual = typical(expected)
            at_zero, at_one = element_bounds(
                np.array([0.0, 1.0]), 0, source.dtype, self._precision, sum_error
            )
            tolerance = Tolerance(rtol=float(at_one), atol=float(at_zero + at_one * usual))
        yield from compare(Pair(name, gradient, rounded(expected, source.dtype)), tolerance)

    def _name(self, index: int) -> str:
        return f"the gradient of {self._arguments.name(index)}"

    def _against_differences(self) -> list[Match]:
        place = self._subject.invoker.place
        with place._unwatched():
            differences = self._differences()
            with quietly():
                filled = [index for index in self._wanted if self._arguments.arrays[index].size]
                tolerance = self._subject.standard.tolerance
                screens = {index: Screen(differences, index, tolerance) for index in filled}
                every = self._incoming(differences, list(screens.values()))
        outcomes: dict[int, list[Outcome]] = {index: [] for index in screens}
        has_gradient = False
        for incoming, gradients in self._gradients(every):
            weights = flat([array.astype(widened(array.dtype)) for array in incoming.arrays])
            for index, given in zip(self._wanted, gradients, strict=True):
                if index in screens:
                    gradient = (
                        np.zeros_like(self._arguments.arrays[index]) if given is None else given
                    )
                    with place._unwatched(), quietly():
                        outcome = Search(screens[index], weights, gradient).run()
                    self._require_right(index, outcome, incoming, gradient, given is None)
                    outcomes[index].append(outcome)
                    has_gradient |= given is not None
        if not has_gradient:
            raise Unsupported("the operator gives none, and the reference is flat")
        return [
            Match(max(o.share for o in own), screens[index].size, all(o.zeros_pass for o in own))
            for index, own in outcomes.items()
        ]

    def _differences(self) -> Differences:
        subject, arguments = self._subject, self._arguments
        reference = subject.reference(arguments)
        expected = reference(arguments)
        probe = Probe(reference, arguments, self._result)
        truth = probe.flatten(expected)
        if truth is None:
            raise Unsupported(f"{reference.name} gives outputs of other shapes")
        paired = [
            pair.actual for pair in pair_up(self._result, expected, "") if isinstance(pair, Pair)
        ]
        order = [[actual is output for actual in paired].index(True) for output in self._outputs]
        for position in order:
            if truth[position].dtype != widened(truth[position].dtype):
                raise Unsupported(
                    f"{reference.name} returns {truth[position].dtype}; differences need float64"
                )
        return Differences(probe, order, self._precision)

    def _incoming(self, differences: Differences, screens: Sequence[Screen]) -> list[Incoming]:
        kinked = np.any([screen.kinked for screen in screens], axis=0)
        undefined = np.any([screen.undefined for screen in screens], axis=0)
        name = differences.probe.reference.name
        if undefined.all():
            raise Unsupported(f"{name} is not finite on both sides of these inputs")
        if kinked.mean() > 0.25 and _is_rough(differences, screens):
            raise Unsupported(
                f"{name} is not smooth in float64. Does it compute in a narrower type?"
            )
        if given := self._given_incoming():
            plain = Incoming(given.arrays, given.description, has_kinks=bool(kinked.any()))
            return [plain, *_in_layouts(plain)]

        # None is small, so that no element of the gradient is small for that reason.
        center, rng = differences.center, differences.rng
        weights = rng.uniform(0.5, 1, center.shape) * random_signs(rng, center)
        ends = np.cumsum([output.size for output in self._outputs])[:-1]

        def only(mask: Array) -> list[Array]:
            parts = zip(np.split(weights * mask, ends), self._outputs, strict=True)
            return self._as_outputs([part.reshape(output.shape) for part, output in parts])

        # A kink allows a range of gradients, in which an error elsewhere could hide.
        plain = Incoming(only(~kinked & ~undefined), "a random incoming gradient")
        every = [plain, *_in_layouts(plain)[:2]]
        if kinked.any():
            every.append(Incoming(only(kinked & ~undefined), "the outputs at a kink", "", True))
        if not undefined.any():
            for what, count in (("its first axis", 1), ("every axis", None)):
                arrays = [repeated(a, tuple(range(a.ndim))[:count]) for a in only(~undefined)]
                description = f"an incoming gradient with stride 0 on {what}"
                every.append(Incoming(arrays, description, STRIDE_0, bool(kinked.any())))
        return every

    def _require_right(
        self, index: int, outcome: Outcome, incoming: Incoming, gradient: Array, is_missing: bool
    ) -> None:
        if outcome.wrong:
            expected = gradient.copy()
            for wrong in outcome.wrong:
                expected.flat[wrong.position] = rounded(np.array(wrong.expected), gradient.dtype)
            pair = Pair("", gradient, expected)
            count = f"at least {len(outcome.wrong)}" if outcome.count is None else outcome.count
            lines = [
                f"{self._subject.title}: {self._name(index)} is wrong in {count} of "
                f"{counted(gradient.size, 'element')}, for {incoming.description}",
                *tabulate([element_at(pair, w.position, w.bound) for w in outcome.wrong]),
            ]
            if is_missing:
                lines.append("The operator gives it no gradient. If it should not, use no_grad=.")
            raise AssertionError("\n".join(lines))
        if not outcome.covered:
            raise Unsupported(
                f"the reference has no finite slope for {self._arguments.name(index)}"
            )
        if outcome.unexplained and not incoming.has_kinks:
            raise Unsupported(
                f"{self._name(index)} disagrees with the reference as a whole, but in no single "
                "element. Move the inputs away from kinks and poles"
            )


def _own_array(leaf: Any) -> Any:
    """An object for each output, by which it can be found again."""
    return np.asarray(leaf).view() if isinstance(leaf, (np.ndarray, np.generic)) else leaf


def _in_layouts(plain: Incoming) -> list[Incoming]:
    return [
        Incoming(plain.arrays, f"{plain.description} as a {layout} view", layout, plain.has_kinks)
        for layout in (TRANSPOSED, SLICED, STRIDE_0)
    ]


def _is_rough(differences: Differences, screens: Sequence[Screen]) -> bool:
    """Whether the kinks stay when the inputs move, as true kinks do not."""
    probe, rng = differences.probe, differences.rng
    moved = list(probe.inputs)
    for index in probe.arguments.floating:
        moved[index] = np.asarray(
            moved[index] + differences.direction(index) * rng.uniform() / 1024
        )
    elsewhere = differences.moved_to(moved)
    if elsewhere is None:
        return False
    kinked = [elsewhere.along(s.index, elsewhere.direction(s.index)).kinked for s in screens]
    return bool(np.any(kinked, axis=0).mean() > 0.25)
