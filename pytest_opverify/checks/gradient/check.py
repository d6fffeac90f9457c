"""Judges a kernel's gradients, against the reference's own, its differences, or stated values."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from pytest_opverify.checks.bitwise import differing_runs
from pytest_opverify.checks.compare import (
    Finding,
    FormMismatch,
    Pair,
    ValueMismatch,
    compare,
    element_at,
    pair_up,
)
from pytest_opverify.checks.failure import Exhibit, failure, require_agreement
from pytest_opverify.checks.forward import Subject
from pytest_opverify.checks.gradient.autodiff import NoAutodiff, autodiff_of
from pytest_opverify.checks.gradient.backward import (
    Backward,
    Gradients,
    Incoming,
    by_input,
    each_gradient,
    random_incoming,
    smooth_incoming,
    stated_incoming,
    wrong_gradient,
)
from pytest_opverify.checks.gradient.blocks import in_blocks
from pytest_opverify.checks.gradient.differences import Differences, Screen, flat
from pytest_opverify.checks.gradient.search import Search, SearchResult
from pytest_opverify.checks.gradient.second import second_order
from pytest_opverify.checks.reference import Probe, quietly
from pytest_opverify.checks.tolerance.precision import SINGLE, element_bounds, typical
from pytest_opverify.core.arguments import Arguments, Key, arrays_in
from pytest_opverify.core.arrays import rounded, same_bits
from pytest_opverify.core.dtypes import Array, widened
from pytest_opverify.core.errors import Mendable, Unsupported, UsageError
from pytest_opverify.core.evidence import GRADIENT, ZEROS, Match
from pytest_opverify.core.oracle import REPEATS
from pytest_opverify.core.tolerance import Tolerance

__tracebackhide__ = True


# More kinks than this may be no kinks at all, but noise in the reference.
_ROUGH = 0.25
# Over so short a step true jumps are rare, while float32 still rounds and noise is still noise.
_FLOAT32_STEP = 2.0**-24
# Each element of a true gradient costs several calls of the reference.
_MOST_ELEMENTS_SAVED = 4096
_INTO_THE_DOMAIN = "Choose data inside its domain, as with gen(low=, high=)"


def check_gradient(
    subject: Subject,
    given: Arguments,
    no_grad: Sequence[Key],
    own: Callable[..., Any] | None,
    grad_output: Any,
    expect: Any,
) -> None:
    """Raises `Unsupported` where no verdict is possible."""
    run, state, oracle = subject.run, subject.state, subject.invoker.case.oracle
    if own is None and expect is None:
        given = subject.with_state(given)
        no_grad = [*no_grad, *(name for name in state.arrays if name not in state.trainable)]
    # A function as the reference has no parameters, so the module in float64 judges theirs.
    keys = {given.keys[index] for index in given.floating_but(no_grad)}
    is_apart = oracle.ref and not state.is_shared and keys & set(state.trainable)
    has_inputs = not is_apart or keys - set(state.trainable)
    left_out = [*no_grad, *(state.trainable if is_apart and has_inputs else ())]
    backward = Backward(subject, given, left_out, own)
    with Exhibit(given, backward.result) as call:
        subject.require_right_registration(given)
        if oracle.ref is not None:
            matches = subject.require_agreement(subject.against_reference(call)[0])
            subject.require_own_result(call, backward.forward, is_by_reference=True)
            subject.agreed(call, matches)
        else:
            subject.require_same_bits(given, backward.forward)
    stated = None if grad_output is None else stated_incoming(grad_output, backward.outputs)
    with run.kernels.differentiating(backward.tests_the_gradient_kernel):
        if expect is not None:
            matches = against_expected(backward, stated, expect)
        else:
            matches = against_reference(backward, call.expected, stated) if has_inputs else []
        if is_apart:
            backward = Backward(
                subject.derived(subject.invoker.kernel, ref=None), given, no_grad, None
            )
            matches += against_differences(backward, stated)
        if REPEATS in oracle.bitwise:
            _require_same_bits(backward, stated or smooth_incoming(backward.outputs)[0])
        if oracle.grad_order == 2:
            second = second_order(backward, None if is_apart else call.expected, stated)
            # That of a linear operator is zero.
            matches += (
                dataclasses.replace(m, constant="")
                for m in against_reference(second, None)
                if m.constant != ZEROS
            )
        if run.is_in_dtype(given.arrays, backward.outputs):
            run.agreed(matches, GRADIENT)


def _require_same_bits(backward: Backward, incoming: Incoming) -> None:
    def run() -> list[Array]:
        return [np.empty(0) if x is None else x for x in backward.run(incoming.arrays, "")]

    names = [f"the gradient of {backward.arguments.name(index)}" for index in backward.wanted]
    if problem := differing_runs(run, names.__getitem__):
        shown = Exhibit(backward.arguments, grad_output=incoming.arrays)
        raise failure(f"{backward.title}: {problem}", shown)


def against_reference(
    backward: Backward, expected: Any, stated: Incoming | None = None, *, smooth_only: bool = False
) -> list[Match]:
    """By the reference's own backward if it has one, and else by differences."""
    if autodiff := autodiff_of(backward, expected):
        every = stated.in_layouts() if stated else smooth_incoming(backward.outputs)
        with contextlib.suppress(NoAutodiff):
            matches = autodiff.judge(every[: 1 if smooth_only else None])
            if autodiff.is_under_test():
                # The kernel agrees with that backward, and in float64 differences can verify it.
                wide = copy.copy(backward)
                wide.precision, wide.tolerance = (
                    SINGLE if wide.precision.is_half else wide.precision,
                    None,
                )
                wide.run = autodiff.run  # type: ignore[method-assign]
                with backward.place._unwatched():
                    against_differences(wide, stated, smooth_only=True)
            return matches
    return against_differences(backward, stated, smooth_only=smooth_only)


def against_differences(
    backward: Gradients, stated: Incoming | None = None, *, smooth_only: bool = False
) -> list[Match]:
    """With `smooth_only`, there is one run of the backward, and kinks are not judged."""
    with backward.place._unwatched(), quietly():
        parts = [backward] if stated else in_blocks(backward)
    return [match for part in parts for match in _by_differences(part, stated, smooth_only)]


def _by_differences(backward: Gradients, stated: Incoming | None, smooth_only: bool) -> list[Match]:
    arrays, place, tolerance = backward.arguments.arrays, backward.place, backward.tolerance
    with place._unwatched():
        differences = _differences(backward)
        with quietly():
            filled = (index for index in backward.wanted if arrays[index].size)
            screens = {index: Screen(differences, index, tolerance) for index in filled}
            every = _incoming(backward, differences, screens.values(), stated)
    outcomes: dict[int, list[SearchResult]] = {index: [] for index in screens}
    judged: dict[int, tuple[Array, Array]] = {}
    has_gradient = False
    for incoming, gradients in each_gradient(backward, every[: 1 if smooth_only else None]):
        weights = flat([array.astype(widened(array.dtype)) for array in incoming.arrays])
        for index, screen in screens.items():
            given = gradients[index]
            gradient = np.zeros_like(arrays[index]) if given is None else given
            earlier = judged.get(index)
            if earlier and same_bits(earlier[0], weights) and same_bits(earlier[1], gradient):
                continue  # Another layout of the same values, with the same result.
            judged[index] = weights, gradient
            with place._unwatched(), quietly():
                search = Search(screen, weights, gradient, smooth_only)
                outcome = search.run()
                if outcome.unexplained and not outcome.wrong and screen.regroup():
                    search = Search(screen, weights, gradient, smooth_only)
                    outcome = search.run()
            name = f"the gradient of {backward.arguments.name(index)}"
            if outcome.wrong:
                truth = functools.partial(_true_gradient, search, outcome, gradient)
                found = _mismatch(name, outcome, gradient)
                raise wrong_gradient(backward, found, incoming, truth, given is None)
            if not outcome.covered:
                raise Mendable(f"{name} is nowhere finite. {_INTO_THE_DOMAIN}")
            if outcome.unexplained and not incoming.meets_kinks:
                raise Unsupported(
                    f"{name} disagrees with the reference as a whole, but in no single element. "
                    "Move the inputs away from kinks and poles"
                )
            outcomes[index].append(outcome)
            has_gradient |= given is not None
    if not has_gradient:
        raise Unsupported("the operator gives none, and the reference is flat")
    return [
        Match(
            max(o.share for o in own),
            screens[index].size,
            ZEROS if all(o.zeros_pass for o in own) else "",
        )
        for index, own in outcomes.items()
    ]


def _differences(backward: Gradients) -> Differences:
    reference = backward.reference
    expected = reference(backward.arguments)
    probe = Probe(reference, backward.arguments, backward.result)
    truth = probe.flatten(expected)
    if truth is None:
        raise Mendable(
            f"{reference.name} gives outputs of other shapes. Give the case a `ref` that does not"
        )
    paired = [p.actual for p in pair_up(backward.result, expected, "") if isinstance(p, Pair)]
    order = [[actual is output for actual in paired].index(True) for output in backward.outputs]
    for dtype in (truth[position].dtype for position in order):
        if dtype != widened(dtype):
            raise Mendable(
                f"{reference.name} returns {dtype}, and differences need float64. Give the case a "
                "`ref` that computes in float64"
            )
    return Differences(probe, order, backward.precision)


def _incoming(
    backward: Gradients,
    differences: Differences,
    screens: Collection[Screen],
    stated: Incoming | None,
) -> list[Incoming]:
    kinked = np.any([screen.kinked for screen in screens], axis=0)
    undefined = np.any([screen.undefined for screen in screens], axis=0)
    name = differences.probe.reference.name
    if undefined.all():
        raise Mendable(f"{name} is not finite on both sides of these inputs. {_INTO_THE_DOMAIN}")
    indices = [screen.index for screen in screens]
    if kinked.mean() > _ROUGH and _is_rough(differences, indices, 1):
        if not _is_rough(differences, indices, _FLOAT32_STEP / differences.step):
            raise Unsupported(f"{name} has too many jumps near these inputs")
        raise Mendable(
            f"{name} is not smooth, as when it is random or narrower than float64 inside. Give the "
            "case a `ref` that is neither, or state the gradient with expect="
        )
    if stated is not None:
        return dataclasses.replace(stated, meets_kinks=bool(kinked.any())).in_layouts()
    return random_incoming(backward.outputs, kinked, undefined, differences.rng)


def _is_rough(differences: Differences, indices: list[int], scale: float) -> bool:
    """Whether the kinks stay when the inputs move, as true kinks do not. The step is scaled."""
    moved = list(differences.probe.inputs)
    for index in indices:
        moved[index] = np.asarray(moved[index] + differences.direction(index) / 1024)
    elsewhere = differences.moved_to(moved)
    if elsewhere is None:
        return False
    kinked = [elsewhere.along(i, scale * elsewhere.direction(i)).kinked for i in indices]
    return bool(np.any(kinked, axis=0).mean() > _ROUGH)


def _mismatch(name: str, outcome: SearchResult, gradient: Array) -> ValueMismatch:
    expected = gradient.copy()
    for wrong in outcome.wrong:
        expected.flat[wrong.position] = rounded(np.array(wrong.expected), gradient.dtype)
    pair = Pair(name, gradient, expected)
    worst = tuple(element_at(pair, wrong.position, wrong.bound) for wrong in outcome.wrong)
    positions = np.array([wrong.position for wrong in outcome.wrong])
    if outcome.flagged is not None:
        positions = np.union1d(positions, outcome.flagged)
    is_complete = outcome.flagged is not None
    is_open = outcome.stopped and not is_complete and positions.size < gradient.size
    rule = "the search stopped there, so all the others may be wrong too" if is_open else ""
    return ValueMismatch(pair, positions.size, rule, worst, lambda: [positions], is_complete)


def _true_gradient(search: Search, outcome: SearchResult, like: Array) -> Array:
    """Of a large one, only the elements that were found wrong. The others are NaN."""
    truth = np.full(like.shape, np.nan, widened(like.dtype))
    with quietly():
        for position in range(like.size if like.size <= _MOST_ELEMENTS_SAVED else 0):
            truth.flat[position] = search.true_element(position)
    for wrong in outcome.wrong:
        truth.flat[wrong.position] = wrong.expected
    return truth


def against_expected(backward: Backward, plain: Incoming | None, given: Any) -> list[Match]:
    ones = Incoming([np.ones_like(o) for o in backward.outputs], "an incoming gradient of ones")
    if len(backward.wanted) == 1 and isinstance(given, (list, tuple)) and not arrays_in(given):
        given = np.asarray(given)
    expected = by_input("op.check_grad: expect has", given, backward.arguments, backward.wanted)
    if any(value is None for value in expected):
        raise UsageError("op.check_grad: expect lacks an input. Leave that out with no_grad=.")
    matches: list[Match] = []
    for incoming, gradients in each_gradient(backward, (plain or ones).in_layouts()):
        findings = [
            found
            for index, value in zip(backward.wanted, expected, strict=True)
            for found in _compare(backward, index, gradients[index], np.asarray(value))
        ]
        title = f"{backward.subject.title}, for {incoming.description}"
        with Exhibit(backward.arguments, list(gradients.values()), expected) as call:
            call.grad_output, call.layout = incoming.arrays, incoming.layout
            matches += require_agreement(findings, title)
    return matches


def _compare(
    backward: Backward, index: int, gradient: Array | None, expected: Array
) -> Iterator[Finding]:
    name = f"the gradient of {backward.arguments.name(index)}"
    if gradient is None:
        yield FormMismatch(name, "is missing: the operator gives it none")
        return
    tolerance = backward.tolerance
    if tolerance is None:
        shared_by = max(output.size for output in backward.outputs) / max(gradient.size, 1)
        sum_error = backward.precision.sum_error(max(shared_by, *gradient.shape, 1))
        ends = np.array([0.0, 1.0])
        at_zero, at_one = element_bounds(ends, 0, gradient.dtype, backward.precision, sum_error)
        relative = float(at_one - at_zero)
        tolerance = Tolerance(relative, float(at_zero) + relative * typical(expected))
    yield from compare(Pair(name, gradient, rounded(expected, gradient.dtype)), tolerance)
