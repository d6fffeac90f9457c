"""`check_grad`, by the gradient check that `op.check_grad` uses.

OpTest differentiates the mean of the outputs, and allows a fixed error in small gradients. So for a
large or a normalised output, nearly any gradient passes there. Here the core's check comes first. A
gradient that is off by more than the test allows fails. Only one that may be a convention, or that
the core cannot judge, gets the old method and its verdict.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.checks.compare import Finding, Pair, compare
from pytest_opverify.checks.failure import explain, require_agreement
from pytest_opverify.checks.gradient.check import against_differences
from pytest_opverify.checks.gradient.differences import inner
from pytest_opverify.checks.reference import Reference
from pytest_opverify.checks.tolerance.precision import limits_of, precision_of, typical
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import rounded, same_bits
from pytest_opverify.core.backend import Place
from pytest_opverify.core.dtypes import Array, is_half, is_inexact, widened
from pytest_opverify.core.errors import ReferenceFault, Unsupported
from pytest_opverify.core.evidence import GRADIENT, Match
from pytest_opverify.core.names import parse_place
from pytest_opverify.core.tolerance import Tolerance
from pytest_opverify.legacy.call import Call, as_array, as_like
from pytest_opverify.legacy.ledger import SAME_KERNEL, OpTestRun
from pytest_opverify.legacy.outputs import GradientRule, wide_pair
from pytest_opverify.legacy.routes import Route, results
from pytest_opverify.legacy.switches import taking

__tracebackhide__ = True


# Beyond twice the test's own rate, and this share of its size, a stated gradient is another one.
_FAR = 0.025
# With more elements, a search by differences can take minutes, where the CPU answers at once.
_LARGE = 2**17
# Paddle clamps a sigmoid where its slope falls below about this.
_SATURATED = 1e-5
# An operator with such an attribute reads half of a symmetric matrix. Its gradient is by convention
# shared between the halves, which differences know nothing of.
_ONE_TRIANGLE = {"UPLO"}


@dataclass(frozen=True)
class Request:
    """What a test asks to have differentiated."""

    call: Call
    route: Route
    witness: Route
    """The route on which the CPU serves as the reference."""
    inputs: list[str]
    outputs: list[str]
    no_grad: Collection[str] = ()
    incoming: Sequence[Any] | None = None
    """By default, the gradient of the mean of the outputs' means."""

    def results(self, place: Place) -> list[Array]:
        return results(self.route, self.call, place, self.outputs)

    def seeds(self, results: Sequence[Array]) -> list[Array]:
        if self.incoming is None:
            shares = (np.full(r.shape, 1 / max(r.size * len(results), 1)) for r in results)
            return [rounded(share, r.dtype) for share, r in zip(shares, results, strict=True)]
        return [as_like(*both) for both in zip(self.incoming, results, strict=False)]

    def gradients(self, place: Place, seeds: Sequence[Array]) -> list[Array]:
        incoming = dict(zip(self.outputs, seeds, strict=False))
        found = self.route.gradients(self.call, place, self.inputs, incoming, self.no_grad)
        sources = (self.call.inputs.values[name] for name in self.inputs)
        return [np.zeros_like(a) if g is None else g for g, a in zip(found, sources, strict=True)]

    def own_gradients(self, place: Place) -> list[Array]:
        return self.gradients(place, self.seeds(self.results(place)))

    def in_float32(self) -> Request:
        """On the witness's route."""
        return dataclasses.replace(self, call=self.call.in_float32(), route=self.witness)

    def by(self, route: Route) -> Request:
        return dataclasses.replace(self, route=route)


class _Source:
    """A request, as the core's gradient check takes it."""

    def __init__(
        self,
        request: Request,
        entry: OpTestRun,
        results: list[Array],
        varied: list[str],
        reference: Callable[..., Any],
        tolerance: Tolerance | None,
    ) -> None:
        self._request, self._entry = request, entry
        self.title, self.place, self.tolerance = entry.case.title, entry.place, tolerance
        self.arguments = Arguments((), {name: request.call.inputs.values[name] for name in varied})
        self.reference = Reference(reference, self.title, name="the operator in float64 on the CPU")
        self.wanted = [varied.index(name) for name in request.inputs]
        self.result: Any = results
        self.outputs = results
        self.silent: Collection[int] = ()
        dtypes = [array.dtype for array in (*self.arguments.arrays, *results)]
        self.precision = precision_of(dtypes, entry.case.allow_tf32)

    def run(self, incoming: Sequence[Array], layout: str) -> list[Array | None]:
        if layout:
            raise Unsupported("an operator that runs by slots takes no views")
        request = self._request
        found = request.gradients(self.place, incoming)
        return [self._checked(*both) for both in zip(request.inputs, found, strict=True)]

    def _checked(self, name: str, gradient: Array) -> Array:
        source = self.arguments.attrs[name]
        if gradient.shape != source.shape and not gradient.size == source.size == 1:
            raise AssertionError(
                f"{self.title}: the gradient of {name} has shape {gradient.shape}, expected "
                f"{source.shape}."
            )
        if gradient.dtype != source.dtype:
            self._entry.overlook(f"the gradient of {name} is {gradient.dtype}, not {source.dtype}.")
        return as_like(gradient, source).reshape(source.shape)


class GradientCheck:
    def __init__(self, request: Request, rule: GradientRule, entry: OpTestRun) -> None:
        self._request, self._entry = request, entry
        self._place, self._title = entry.place, entry.case.title
        self._is_device = parse_place(entry.case.place_name).kind != "cpu"
        """As the test sees it, so also where the CPU stands in."""
        self._rule = rule.for_operator(request.call.name)
        self._allowed = max(rule.rate, self._rule.rate)
        self._results = request.results(self._place)
        if 2 * self._allowed >= 1:
            entry.overlook(f"max_relative_error={rule.rate:g} is so large that zeros could pass.")

    @functools.cached_property
    def seeds(self) -> list[Array]:
        return random_seeds(self._results)

    @functools.cached_property
    def sample(self) -> list[Array]:
        """The gradients for that random incoming one."""
        return self._request.gradients(self._place, self.seeds)

    def against_differences(self, against_cpu: bool) -> None:
        """`against_cpu` says that the old method compares with the CPU's gradient kernel."""
        is_large = max(gradient.size for gradient in self.sample) > _LARGE
        if against_cpu and is_large and (matches := self._like_the_cpus()):
            self._doubt_if_alone()
            self._entry.agreed(matches, GRADIENT)
            return
        try:
            fault = self._fault()
        except Unsupported as reason:
            self._the_old_way(against_cpu, str(reason))
            return
        if fault is None:
            return
        if finite := _finite_stand_ins(self._request.call):
            # NaN and infinity have no slope. So differences judge like data, and the old way these.
            call = self._request.call.with_inputs(finite)
            like = GradientCheck(
                dataclasses.replace(self._request, call=call), self._rule, self._entry
            )
            like.against_differences(against_cpu)
            self._the_old_way(against_cpu)
            return
        if self._is_plainly_wrong():
            raise fault
        try:
            self._the_old_way(against_cpu)
        except AssertionError:
            raise fault from None
        self._overlook("the gradient is off by more than max_relative_error", str(fault))

    def against_stated(self, stated: Sequence[Any]) -> None:
        request = self._request
        actual = request.gradients(self._place, request.seeds(self._results))
        expected = [as_array(value) for value in stated]
        if len(expected) < len(actual):
            self._entry.overlook("user_defined_grads has fewer gradients than inputs_to_check.")
        matches = self._by_old_rule(actual, expected)
        far = max(2 * self._allowed, _FAR)
        if problem := explain(in_proportion(self._request.inputs, actual, expected, far)):
            # Either side may be the wrong one, so differences decide.
            with contextlib.suppress(Unsupported):
                fault = self._fault()
                if fault and self._is_plainly_wrong():
                    raise fault
            self._overlook("the gradient is far from user_defined_grads", problem)
        elif any(np.any(array) for array in expected):
            matches = [dataclasses.replace(match, constant="") for match in matches]
        self._entry.agreed(matches, GRADIENT)

    def _overlook(self, what: str, details: str) -> None:
        self._entry.overlook(f"{what}, which OpTest misses in small values.\n{details}")
        self._entry.doubts.add(what)
        self._note_roughly_right()

    def _note_roughly_right(self) -> None:
        """Differences have shown that, and so that zeros would not have passed."""
        values = self._request.call.inputs.values
        self._entry.agreed([Match(0, values[n].size, "") for n in self._request.inputs], GRADIENT)

    def _fault(self) -> AssertionError | None:
        """What is wrong, unless rounding or the test's own rate allows it."""
        request, rate = self._request, self._rule.rate
        if not request.call.halves and rate <= _FAR:
            # First, since it is slow to search for errors that are allowed.
            with contextlib.suppress(AssertionError, Unsupported):
                tolerance = Tolerance(rate, rate * min(map(typical, self.sample)))
                self._entry.agreed(self._by_the_core(request, tolerance), GRADIENT)
                return None
        try:
            self._entry.agreed(self._by_the_core(request, None), GRADIENT)
        except AssertionError as fault:
            if not self._is_within(self._rule.rate):
                return fault
            self._note_roughly_right()
        return None

    def _is_plainly_wrong(self) -> bool:
        """Also at nearby inputs: at a tie or a bound, a gradient is a matter of convention."""
        if _ONE_TRIANGLE & self._request.call.attrs.keys() or self._like_the_cpus():
            return False
        rng, moved = np.random.default_rng(0), {}
        gradients = self.sample
        values = [self._request.call.inputs.values[name] for name in self._request.inputs]
        # Where an operator saturates, its forward may be clamped and its backward not. Go far then.
        least = _SATURATED * max(map(typical, self._results))
        is_flat = any(
            typical(g) * typical(x) < least for g, x in zip(gradients, values, strict=True)
        )
        share = 0.45 if is_flat else 1 / 128
        for name, array in zip(self._request.inputs, values, strict=True):
            # Towards zero, and zeros upwards, which keeps within the usual domains.
            steps = np.where(array == 0, typical(array) or 1, -array.astype(widened(array.dtype)))
            moved[name] = as_like(array + steps * rng.uniform(1, 2, array.shape) * share, array)
        nearby = dataclasses.replace(self._request, call=self._request.call.with_inputs(moved))
        check = GradientCheck(nearby, self._rule, self._entry)
        return check._is_within(self._allowed) is False

    def _is_within(self, rate: float) -> bool | None:
        """Whether no element is off by more than `rate` of its own and of the typical size.

        None if the differences cannot tell.
        """
        request, is_known = self._request, True
        for name, gradient in zip(request.inputs, self.sample, strict=True):
            one = dataclasses.replace(request, inputs=[name])
            try:
                self._by_the_core(one, Tolerance(rate, rate * typical(gradient)))
            except AssertionError:
                return False
            except Unsupported:
                is_known = False
        return is_known or None

    def _doubt_if_alone(self) -> None:
        """The CPU stands in for the device, and is also its reference."""
        request = self._request
        if (
            self._place.kind == "cpu"
            and request.route == request.witness
            and not request.call.halves
        ):
            self._entry.doubts.add(SAME_KERNEL)

    def _like_the_cpus(self) -> list[Match]:
        """If there are any, the device is not to blame, whatever the differences say."""
        if not self._is_device:
            return []
        seeds, actual, single = self.seeds, self.sample, self._request.in_float32()
        try:
            with self._place._unwatched():
                results = single.results(self._place._cpu())
                seeds = [as_like(*both) for both in zip(seeds, results, strict=True)]
                expected = single.gradients(self._place._cpu(), seeds)
        except (RuntimeError, ValueError):
            return []
        findings = in_proportion(self._request.inputs, actual, expected, self._allowed)
        return [] if explain(findings) else require_agreement(findings, self._title)

    def _by_the_core(self, request: Request, tolerance: Tolerance | None) -> list[Match]:
        values = request.call.inputs.values
        arrays = [*(values[name] for name in request.inputs), *self._results]
        if not all(is_inexact(array.dtype) and array.size for array in arrays):
            raise Unsupported("an input or an output is empty, or not floating")
        floating = [name for name, array in values.items() if is_inexact(array.dtype)]
        # Some inputs, such as a scale, are float32 in every kernel.
        for varied in dict.fromkeys((tuple(floating), tuple(dict.fromkeys(self._request.inputs)))):
            cpu = self._place._cpu()
            with request.witness.repeated(request.call, cpu, request.outputs) as reference:
                source = _Source(
                    request, self._entry, self._results, [*varied], reference, tolerance
                )
                with contextlib.suppress(ReferenceFault):
                    return against_differences(source)
        raise Unsupported("the operator does not run in float64 on the CPU")

    def _the_old_way(self, against_cpu: bool, why: str = "") -> None:
        request = self._request
        values = [request.call.inputs.values[name] for name in request.inputs]
        has_half = any(is_half(array.dtype) for array in values)
        is_floating = all(is_inexact(array.dtype) for array in (*values, *self._results))
        actual = request.gradients(self._place, request.seeds(self._results))
        if has_half or (against_cpu and self._is_device):
            self._doubt_if_alone()
            with self._witness() as place:
                expected = request.in_float32().own_gradients(place)
        elif is_floating:
            with self._witness() as place:
                expected = list(self._by_element(place))
            if not all(np.isfinite(result).all() for result in self._results):
                # Those outputs were left out, so the elements that feed them have no verdict.
                kept = (
                    np.isfinite(x) & np.isfinite(g) for x, g in zip(values, actual, strict=True)
                )
                expected = list(map(np.where, kept, expected, actual))
        else:
            self._entry.gap = ("uncompared", f"the gradient cannot be checked: {why}")
            return
        self._entry.agreed(self._by_old_rule(actual, expected), GRADIENT)

    @contextlib.contextmanager
    def _witness(self) -> Iterator[Place]:
        """The CPU, unless only the device has the operator."""
        with self._place._unwatched():
            try:
                self._request.in_float32().results(self._place._cpu())
            except (RuntimeError, ValueError):
                pass
            else:
                yield self._place._cpu()
                return
        yield self._place

    def _by_element(self, place: Place) -> Iterator[Array]:
        request = self._request
        weights = [seed.astype(widened(seed.dtype)) for seed in request.seeds(self._results)]
        undefined = [~np.isfinite(result) for result in self._results]
        for name in request.inputs:
            with request.witness.repeated(request.call, place, request.outputs) as run:

                def loss(array: Array, name: str = name) -> float:
                    # All of them, since an operator may work in place.
                    results = run(**{**request.call.inputs.values, name: array})
                    terms = (inner(*both) for both in zip(weights, results, strict=False))
                    return sum(
                        term[~lost].sum() for term, lost in zip(terms, undefined, strict=False)
                    )

                yield by_element(loss, request.call.inputs.values[name], self._rule.step)

    def _by_old_rule(self, actual: Sequence[Array], expected: Sequence[Array]) -> list[Match]:
        pairs = _pairs(self._request.inputs, actual, expected)
        findings = [f for p in pairs for f in self._rule.compare(p.name, p.actual, p.expected)]
        return require_agreement(findings, self._title)


def _finite_stand_ins(call: Call) -> dict[str, Array]:
    """For each input that has NaN or infinity, one with values of the usual size in their place."""
    rng, found = np.random.default_rng(0), {}
    for name, array in call.inputs.values.items():
        if is_inexact(array.dtype) and not (is_finite := np.isfinite(array)).all():
            usual = (typical(array[is_finite]) or 1) * rng.uniform(0.5, 1, array.shape)
            found[name] = np.where(is_finite, array, as_like(usual, array))
    return found


def on_every_route(
    request: Request,
    routes: Sequence[Route],
    entry: OpTestRun,
    judge: Callable[[Request], GradientCheck],
) -> None:
    """A route whose gradients are those of the first, up to rounding, shares its verdict."""
    first: GradientCheck | None = None
    for route in routes:
        with taking(route, entry):
            own = request.by(route)
            if first is None:
                first = judge(own)
            elif not _are_alike(own.gradients(entry.place, first.seeds), first.sample):
                judge(own)


def _are_alike(actual: Sequence[Array], judged: Sequence[Array]) -> bool:
    for left, right in zip(actual, judged, strict=True):
        if left.dtype != right.dtype or left.shape != right.shape:
            return False
        rate = 2 * float(limits_of(left.dtype).eps) if is_inexact(left.dtype) else 0
        if not same_bits(left, right) and explain(in_proportion([""], [left], [right], rate)):
            return False
    return True


def random_seeds(results: Sequence[Array]) -> list[Array]:
    rng = np.random.default_rng(0)
    return [as_like(rng.uniform(-1, 1, result.shape), result) for result in results]


def _pairs(
    names: Sequence[str], actual: Sequence[Array], expected: Sequence[Array]
) -> Iterator[Pair]:
    for name, left, right in zip(names, actual, expected, strict=False):
        yield Pair(f"the gradient of {name}", left, right)


def in_proportion(
    names: Sequence[str], actual: Sequence[Array], expected: Sequence[Array], rate: float
) -> list[Finding]:
    """Each element may be off by `rate` of its own size and of the typical size."""
    return [
        found
        for p in _pairs(names, actual, expected)
        for found in compare(
            wide_pair(p.name, p.actual, p.expected), Tolerance(rate, rate * typical(p.expected))
        )
    ]


def by_element(loss: Callable[[Array], float], array: Array, step: float) -> Array:
    moved = array.copy()
    gradient = np.zeros(array.shape, widened(array.dtype))
    for position in range(array.size):
        origin = array.flat[position]
        for unit in (1, 1j) if array.dtype.kind == "c" else (1,):
            ends = []
            for sign in (1, -1):
                moved.flat[position] = origin + sign * unit * step
                ends.append(loss(moved))
            gradient.flat[position] += unit * (ends[0] - ends[1]) / (2 * step)
        moved.flat[position] = origin
    return gradient
