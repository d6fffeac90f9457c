"""Judges gradients by the reference's own backward, as outputs are judged by its forward."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pytest_opverify.checks.compare import Pair, ValueMismatch, compare, pair_up
from pytest_opverify.checks.gradient.backward import (
    Backward,
    Incoming,
    each_gradient,
    heeded,
    wrong_gradient,
)
from pytest_opverify.checks.gradient.differences import Differences, find_groups, shrunk
from pytest_opverify.checks.reference import Probe, Reference, quietly
from pytest_opverify.checks.tolerance.automatic import TRIALS, Deviation, Judgement
from pytest_opverify.checks.tolerance.precision import Precision, typical
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import rounded, same_bits
from pytest_opverify.core.backend import SupportsGradients
from pytest_opverify.core.dtypes import Array, widened
from pytest_opverify.core.errors import Unsupported
from pytest_opverify.core.evidence import Match
from pytest_opverify.core.progress import doing
from pytest_opverify.core.trees import leaves


class NoAutodiff(Unsupported):
    """The reference has no backward, or none that is finite and not flat. Differences decide."""


class Autodiff:
    """The gradients of the float64 reference."""

    def __init__(self, backward: Backward, sources: Sequence[int]) -> None:
        """`sources` are the positions, among the reference's results, of the backward's outputs."""
        self._backward, self._sources = backward, sources
        own = backward.reference
        assert own.place is not None
        self._place = own.place
        self._spreads: list[Array] = []
        self._floors: dict[int, Array] = {}
        self._plain: dict[int, Array | None] = {}
        """The kernel's gradients that were judged last."""
        self._reference = Reference(self.gradients, own.title, (), own.name, own.place)

    def gradients(self, args: tuple[Any, ...], attrs: dict[str, Any], incoming: list[Any]) -> Any:
        """On tensors. As in torch, if they are complex."""
        backward, conjugates = self._backward, self._place._backend.conjugates_gradients
        forward, inputs = backward.forward_of(
            backward.reference.function, args, attrs, self._sources
        )
        incoming = [tensor.conj() if conjugates else tensor for tensor in incoming]
        found = self._place._backend.differentiate(forward, inputs, incoming, self._place)  # type: ignore[attr-defined]
        return [
            t * 0 if g is None else g.conj() if conjugates else g
            for g, t in zip(found, inputs, strict=True)
        ]

    def probe(self, incoming: Sequence[Array]) -> Probe:
        given, wanted = self._backward.arguments, self._backward.wanted
        everything = Arguments((given.args, given.attrs, list(incoming)), {})
        return Probe(self._reference, everything, [given.arrays[index] for index in wanted])

    def truth(self, probe: Probe) -> list[Array]:
        doing("running the backward of the reference")
        truth = probe.once()
        if truth is None or not all(np.isfinite(array).all() for array in truth):
            raise NoAutodiff("the reference has no finite gradient of its own")
        return truth

    def run(self, incoming: Sequence[Array], layout: str) -> list[Array | None]:
        """In place of the kernel's backward."""
        truth = self.truth(self.probe(heeded(self._backward, incoming)))
        pairs = zip(self._plain.values(), truth, strict=True)
        return [None if own is None and not true.any() else true for own, true in pairs]

    def is_under_test(self) -> bool:
        """Whether the kernel is differentiated by the same rules, so that agreeing shows little."""
        backward, backend = self._backward, self._place._backend
        if backward.own is not None or backward.place._backend is not backend:
            return False
        steps: list[set[str]] = []

        def noting(function: Any, sources: Any, args: Any, attrs: Any) -> list[Any]:
            forward, inputs = backward.forward_of(function, args, attrs, sources)
            steps.append(backend.backward_steps(forward, inputs))  # type: ignore[attr-defined]
            return inputs[:1]

        invoker, given = backward.subject.invoker, backward.arguments
        call = Arguments((given.args, given.attrs), {})
        theirs = functools.partial(noting, backward.reference.function, self._sources)
        if invoker.kernel.function is None or not invoker.is_eager:
            return True
        invoker.observe(
            call, functools.partial(noting, invoker.bound(), backward.sources), copies=False
        )
        with backward.place._unwatched():
            Probe(dataclasses.replace(self._reference, function=theirs), call, None).once()
        return steps[0] <= steps[-1] or any(step[0] == "*" for step in steps[0] & steps[-1])

    def judge(self, every: Sequence[Incoming]) -> list[Match]:
        backward = self._backward
        with backward.place._unwatched(), quietly():
            truth = self.truth(probe := self.probe(every[0].arrays))
        if not any(array.any() for array in truth):
            raise NoAutodiff("the reference's own gradient is zero")
        matches: list[Match] = []
        for incoming, gradients in each_gradient(backward, every):
            is_known = all(map(same_bits, incoming.arrays, probe.arguments.args[-1]))
            if is_known and self._plain and _is_same(gradients, self._plain):
                continue  # Another layout of the same values, with the same result.
            self._plain = gradients
            with backward.place._unwatched(), quietly():
                if not is_known:
                    truth = self.truth(probe := self.probe(incoming.arrays))
                for (index, found), true in zip(
                    self._findings(probe, truth, gradients), truth, strict=True
                ):
                    if isinstance(found, ValueMismatch):
                        raise wrong_gradient(
                            backward, found, incoming, true, gradients[index] is None
                        )
                    matches.append(found)
        return matches

    def _findings(
        self, probe: Probe, truth: list[Array], gradients: dict[int, Array | None]
    ) -> Iterator[tuple[int, Any]]:
        backward, given = self._backward, self._backward.arguments
        pairs = []
        for (index, gradient), true in zip(gradients.items(), truth, strict=True):
            actual = np.zeros_like(given.arrays[index]) if gradient is None else gradient
            pairs.append(
                Pair(f"the gradient of {given.name(index)}", actual, rounded(true, actual.dtype))
            )
        if backward.tolerance is not None:
            for index, pair in zip(gradients, pairs, strict=True):
                yield from ((index, found) for found in compare(pair, backward.tolerance))
            return
        conditions = backward.subject.standard.conditions
        judgement = Judgement(probe, truth, conditions, len(backward.outputs))
        if not self._spreads:  # Those of a random incoming gradient hold for the others too.
            judgement.spreads = self._spreads = [np.zeros(()) for _ in truth]
        # A backward may start from an output, and then has only its digits.
        dtypes = {output.dtype for output in backward.outputs}
        model = functools.cache(functools.partial(conditions.model, probe.arguments, *dtypes))

        def settled(allowed: Sequence[Array], trials: range) -> list[Deviation]:
            outputs = [
                Deviation(i, p, allowed[i], model(p.actual.dtype), plain=truth[i])
                for i, p in enumerate(pairs)
            ]
            for i, output in enumerate(outputs):
                if self._spreads[i].shape == output.pair.actual.shape:
                    output.spread += output.pick(self._spreads[i])
                if i in self._floors:
                    output.floor = output.pick(self._floors[i])
            judgement.settle(outputs, trials)
            return outputs

        outputs = settled(truth, range(1))
        for floor_of, trials in ((self._cancelling, range(1, 4)), (self._saturated, range(4, 8))):
            if not (failing := [output for output in outputs if output.is_failing]):
                break
            for output in failing:
                floor = floor_of(probe, output, truth[output.index])
                floor = np.maximum(floor, self._floors.get(output.index, 0), out=floor)
                self._floors[output.index], output.floor = floor, output.pick(floor)
            judgement.settle(failing, trials)
        if any(output.is_failing for output in failing):
            outputs = settled(self._at_kinks(probe, truth, pairs), range(1, TRIALS))
        yield from zip(gradients, (output.finding() for output in outputs), strict=True)

    def _forward(self, precision: Precision) -> Differences:
        backward = self._backward
        probe = Probe(backward.reference, backward.arguments, backward.result)
        return Differences(probe, None, precision)

    def _cancelling(self, probe: Probe, output: Deviation, truth: Array) -> Array:
        """A backward may take another way, and subtract what it has summed for other elements."""
        forward = self._forward(precision := output.model.precision)
        is_seen = forward.is_seen
        groups = find_groups(forward, self._backward.wanted[output.index])
        sizes = groups.means(truth.reshape(-1))
        if groups.count < truth.size and not is_seen:  # Nothing shows what cancels.
            np.maximum(sizes, typical(truth), out=sizes)
        sizes *= (2 if precision.is_half else 256) * precision.roundoff
        return sizes

    def _saturated(self, probe: Probe, output: Deviation, truth: Array) -> Array:
        """It may start from an output, unless it is nowhere steep, like `1 + x / 1000`."""
        forward = self._forward(precision := output.model.precision)
        index = self._backward.wanted[output.index]
        near_zero = probe(shrunk(probe.inputs, index)[0])
        most = 2 * typical(near_zero[output.index] if near_zero else truth)
        weight = max(map(typical, probe.arguments.args[-1]))
        sizes = np.minimum(forward.saturation(index, find_groups(forward, index), weight), most)
        return np.asarray((4 if precision.is_half else 16) * precision.roundoff * sizes)

    def _at_kinks(self, probe: Probe, truth: list[Array], pairs: Sequence[Pair]) -> list[Array]:
        """At a kink any gradient between those of its sides is right, so take the nearest."""
        backward, rng = self._backward, np.random.default_rng(0)
        actual = [pair.actual.astype(widened(pair.actual.dtype)) for pair in pairs]
        # Of several that tie for a maximum, the one that got more than its share is to win.
        pulls = {
            i: np.sign(np.abs(a) - np.abs(t))
            for i, a, t in zip(backward.wanted, actual, truth, strict=True)
        }
        low, high = [t.real.copy() for t in truth], [t.real.copy() for t in truth]
        for turn in range(12):
            inputs = list(probe.inputs)
            for index in backward.arguments.floating:
                array = inputs[index]
                way = rng.uniform(-1 if turn % 2 else 0.5, 1, array.shape)
                way = (way + 2 * pulls.get(index, 0) * (turn < 8)) * (-1) ** (turn // 2)
                inputs[index] = np.asarray(
                    array + 2.0**-44 * way * (np.abs(array) + (array == 0) * (typical(array) or 1))
                )
            for least, most, side in zip(low, high, probe(inputs) or (), strict=False):
                np.fmin(least, side.real, out=least)
                np.fmax(most, side.real, out=most)
        return [
            np.where(
                most - least > 2.0**-20 * (np.abs(most) + typical(t)),
                t + np.clip(np.nan_to_num(a.real), least, most) - t.real,
                t,
            )
            for a, t, least, most in zip(actual, truth, low, high, strict=True)
        ]


def autodiff_of(backward: Backward, expected: Any) -> Autodiff | None:
    """`expected` is the reference's result, if that is known."""
    place = backward.reference.place
    if place is None or not isinstance(place._backend, SupportsGradients):
        return None
    if expected is None:
        with backward.place._unwatched():
            expected = backward.reference(backward.arguments)
    positions = {id(leaf): position for position, leaf in enumerate(leaves(expected))}
    pairs = (pair for pair in pair_up(backward.result, expected, "") if isinstance(pair, Pair))
    sources = {id(pair.actual): positions.get(id(pair.expected), -1) for pair in pairs}
    order = [sources.get(id(output), -1) for output in backward.outputs]
    return None if -1 in order else Autodiff(backward, order)


def _is_same(left: dict[int, Array | None], right: dict[int, Array | None]) -> bool:
    pairs = zip(leaves(left), leaves(right), strict=True)
    return all(a is b or (a is not None and b is not None and same_bits(a, b)) for a, b in pairs)
