"""Runs a kernel's backward: the incoming gradients that we send, and the ways to call it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from pytest_opverify.checks.compare import ValueMismatch
from pytest_opverify.checks.failure import Exhibit, failure, tabulate
from pytest_opverify.checks.forward import Subject
from pytest_opverify.checks.outputs import changed_input, describe_change
from pytest_opverify.checks.reference import Reference, written
from pytest_opverify.checks.tolerance.exact import random_signs
from pytest_opverify.checks.tolerance.precision import Precision, precision_of
from pytest_opverify.core.arguments import Arguments, Key, arrays_in
from pytest_opverify.core.arrays import (
    SLICED,
    STRIDE_0,
    TRANSPOSED,
    View,
    can_lay_out,
    lay_out,
    repeated,
    rounded,
    same_bits,
    same_dtype,
)
from pytest_opverify.core.backend import Place, SupportsGradients
from pytest_opverify.core.dtypes import Array, is_inexact, kind_of
from pytest_opverify.core.errors import Mendable, Unsupported, UsageError, counted
from pytest_opverify.core.invoke import Observation
from pytest_opverify.core.memory import ONES, filled
from pytest_opverify.core.oracle import INCOMING
from pytest_opverify.core.progress import doing
from pytest_opverify.core.slots import outputs_without_gradient, slot_call
from pytest_opverify.core.tolerance import Tolerance
from pytest_opverify.core.trees import leaves, map_leaves, with_leaves

__tracebackhide__ = True


@dataclass(frozen=True)
class Incoming:
    arrays: list[Array]
    """One for each floating output."""
    description: str
    layout: str = ""
    meets_kinks: bool = False
    otherwise: Incoming | None = None
    """What to send where the backend cannot make that layout."""

    def in_layouts(self, *layouts: str) -> list[Incoming]:
        """Itself, and the same values as views."""
        views = (
            dataclasses.replace(self, description=f"{self.description} as a {x} view", layout=x)
            for x in layouts or (TRANSPOSED, SLICED, STRIDE_0)
        )
        return [self, *views]


def stated_incoming(given: Any, outputs: Sequence[Array]) -> Incoming:
    is_literal = len(outputs) == 1 and not arrays_in(given)
    arrays = [np.asarray(x) for x in ([given] if is_literal else leaves(given)) if x is not None]
    shapes = [[array.shape for array in side] for side in (arrays, outputs)]
    if shapes[0] != shapes[1]:
        raise UsageError(
            f"op.check_grad: grad_output has the shapes {shapes[0]}, but the floating outputs "
            f"have {shapes[1]}. Give one array for each."
        )
    return Incoming(_like(arrays, outputs), "grad_output")


def random_incoming(
    outputs: Sequence[Array], kinked: Array, undefined: Array, rng: np.random.Generator
) -> list[Incoming]:
    """The masks cover all outputs together. The first of the result is zero at every kink."""
    is_complex = any(kind_of(output.dtype) == "complex" for output in outputs)
    # None is small, so that no element of the gradient is small for that reason.
    signs = random_signs(rng, np.empty(kinked.shape, complex if is_complex else float))
    weights = rng.uniform(0.5, 1, kinked.shape) * signs
    ends = np.cumsum([output.size for output in outputs])[:-1]

    def only(mask: Array) -> list[Array]:
        return _like(np.split(weights * (mask & ~undefined), ends), outputs)

    # A kink allows a range of gradients, in which an error elsewhere could hide.
    every = Incoming(only(~kinked), "a random incoming gradient").in_layouts(TRANSPOSED, SLICED)
    if kinked.any():
        every.append(Incoming(only(kinked), "the outputs that lie at a kink", meets_kinks=True))
    if undefined.any():
        return every
    # As after a sum over the first axis, and over all.
    by_row, uniform = (
        Incoming(
            [repeated(array, tuple(range(array.ndim))[:count]) for array in only(~undefined)],
            f"an incoming gradient with stride 0 on {what}",
            STRIDE_0,
            bool(kinked.any()),
        )
        for what, count in (("its first axis", 1), ("every axis", None))
    )
    # Under random signs, a term such as softmax's sum over the row nearly vanishes.
    packed = dataclasses.replace(uniform, description="a uniform incoming gradient", layout="")
    return [*every, by_row, dataclasses.replace(uniform, otherwise=packed)]


def smooth_incoming(outputs: Sequence[Array], seed: int = 0) -> list[Incoming]:
    """For a check that need not keep kinks apart."""
    nowhere = np.zeros(sum(output.size for output in outputs), bool)
    return random_incoming(outputs, nowhere, nowhere, np.random.default_rng(seed))


def _like(arrays: Sequence[Array], outputs: Sequence[Array]) -> list[Array]:
    return [
        rounded(array if kind_of(o.dtype) == "complex" else array.real, o.dtype).reshape(o.shape)
        for array, o in zip(arrays, outputs, strict=True)
    ]


class Gradients(Protocol):
    """One call's gradients, and all that a check against differences must know about it."""

    title: str
    place: Place
    tolerance: Tolerance | None
    arguments: Arguments
    reference: Reference
    wanted: list[int]
    """The indices of the arrays whose gradients are checked."""
    result: Any
    outputs: list[Array]
    """Those of the result's arrays that have a gradient."""
    precision: Precision
    silent: Collection[int]
    """The outputs that turned out to be marked as having no gradient."""

    def run(self, incoming: Sequence[Array], layout: str) -> list[Array | None]:
        """For each wanted array. Raises `Unsupported` for a layout that cannot be made."""


def each_gradient(
    source: Gradients, every: Sequence[Incoming]
) -> Iterator[tuple[Incoming, dict[int, Array | None]]]:
    """The gradients by array, for each incoming one that this backend can make."""
    for incoming in every:
        doing(f"running the backward, for {incoming.description}")
        try:
            with _exhibit(source, incoming):
                gradients = source.run(incoming.arrays, incoming.layout)
        except Unsupported:
            if not incoming.layout:
                raise
            # Where there is no such view, no kernel ever meets one.
            yield from each_gradient(source, [incoming.otherwise] if incoming.otherwise else [])
            continue
        if source.silent:
            incoming = dataclasses.replace(incoming, arrays=heeded(source, incoming.arrays))
        yield incoming, dict(zip(source.wanted, gradients, strict=True))


def heeded(source: Gradients, incoming: Sequence[Array]) -> list[Array]:
    """With zeros for the outputs that have no gradient."""
    return [np.zeros_like(a) if i in source.silent else a for i, a in enumerate(incoming)]


def wrong_gradient(
    source: Gradients, found: ValueMismatch, incoming: Incoming, truth: Any, is_absent: bool
) -> AssertionError:
    count = found.count if found.is_complete else f"at least {found.count}"
    size = counted(found.pair.actual.size, "element")
    heading = f"{found.pair.name} is wrong in {count} of {size}, for {incoming.description}"
    lines = [
        f"{source.title}: {heading}{found.rule and f' ({found.rule})'}",
        *tabulate(found.worst),
    ]
    lines += ["The operator gives it none. If it should not, use no_grad=."] * is_absent
    shown = _exhibit(source, incoming)
    shown.actual, shown.expected, shown.findings = found.pair.actual, truth, [found]
    return failure("\n".join(lines), shown)


def _exhibit(source: Gradients, incoming: Incoming) -> Exhibit:
    return Exhibit(
        source.arguments, grad_output=incoming.arrays, layout=incoming.layout, wanted=source.wanted
    )


class Backward:
    """Creating one runs the forward, and raises `Unsupported` if nothing can have a gradient."""

    def __init__(
        self,
        subject: Subject,
        arguments: Arguments,
        no_grad: Sequence[Key],
        own: Callable[..., Any] | None,
        views: Mapping[int, View] | None = None,
    ) -> None:
        """On the way back, the arrays in `views` are views on the device."""
        self._views = views or subject.invoker.saved_views(arguments)
        self.subject, self.arguments, self.own = subject, arguments, own
        left_out = {*arguments.require("op.check_grad: no_grad", no_grad), *arguments.find("out")}
        self.wanted = [index for index in arguments.floating if index not in left_out]
        inputs = [arguments.arrays[index] for index in self.wanted]
        if no_grad and not inputs and arguments.floating:
            raise Mendable("no_grad leaves out every floating input. Keep one, or use op.check")
        if not any(array.size for array in inputs):
            raise Unsupported("the call has no floating input with elements")
        self.forward = subject.bound()
        self.result = map_leaves(subject.result_of(self.forward, arguments, arguments), _own_array)
        values, slots = list(leaves(self.result)), subject.invoker.kernel.called_slots
        saved = {id(x) for x in outputs_without_gradient(slots, self.result)} if slots else ()
        self.sources = [
            position
            for position, value in enumerate(values)
            if isinstance(value, np.ndarray) and is_inexact(value.dtype) and id(value) not in saved
        ]
        """The positions, among the result's leaves, of the outputs that have a gradient."""
        self.outputs: list[Array] = [values[position] for position in self.sources]
        if not any(output.size for output in self.outputs):
            raise Unsupported("the operator has no floating output with elements")
        conditions, invoker = subject.standard.conditions, subject.invoker
        dtypes = [conditions.dtype, *(array.dtype for array in (*inputs, *self.outputs))]
        self.precision = precision_of(dtypes, conditions.reduced)
        self._function = invoker.bound(own) if own or invoker.kernel.function else None
        self._in_place = subject.in_place(arguments)
        self.title, self.place = subject.title, invoker.place
        self.reference, stated = subject.reference(arguments), subject.standard.tolerance
        self.tolerance = None if isinstance(stated, tuple) else stated
        self.silent: Collection[int] = ()
        self.may_be_silent = True

    @property
    def tests_the_gradient_kernel(self) -> bool:
        """Whether a pass vouches for the registry's gradient kernel in the case's dtype."""
        # A backend without gradients has no other way to its gradient kernels than `backward=`.
        is_registered = self.own is None or not isinstance(self.place._backend, SupportsGradients)
        dtypes = (self.arguments.arrays[index].dtype for index in self.wanted)
        return is_registered and self.subject.standard.conditions.dtype in dtypes

    def run(self, incoming: Sequence[Array], layout: str) -> list[Array | None]:
        """Complex gradients go both ways as in torch."""
        invoker, count = self.subject.invoker, len(self.arguments.arrays)
        conjugates = self.own is None and invoker.place._backend.conjugates_gradients
        incoming = [_conjugated(array, conjugates) for array in incoming]
        views = {
            count + position: lay_out(array, layout)
            for position, array in enumerate(incoming)
            if layout and can_lay_out(array, layout)
        }
        if layout and (not views or self._function is None):
            raise Unsupported(f"no incoming gradient can be {layout}")
        if self._function is None:
            with filled(ONES, self.arguments.arrays):
                seen = invoker.counted(self._by_slots, incoming)
        else:
            everything = Arguments((self.arguments.args, self.arguments.attrs, incoming), {})
            seen = invoker.observe(
                everything,
                functools.partial(self.on_tensors, self._function, self.place),
                {**self._views, **views},
                # The fill does not reach a device, but there we know the sizes of the gradients.
                [self.arguments.arrays[index] for index in self.wanted if self.place.kind != "cpu"],
                fill=ONES,
            )
        self._require_unchanged(seen, incoming)
        return [
            None if gradient is None else _conjugated(self._checked(index, gradient), conjugates)
            for index, gradient in zip(self.wanted, seen.result, strict=True)
        ]

    def _by_slots(self, incoming: Sequence[Array]) -> Observation:
        invoker = self.subject.invoker
        assert invoker.kernel.slots is not None
        if invoker.kernel.adapt is not None:
            raise Unsupported("the operator runs by slots, with other arguments than the call's")
        by_output = dict(zip(self.sources, incoming, strict=True))
        given = (self.arguments, self.result, invoker.offsets)
        with slot_call(invoker.kernel.slots, invoker.place, invoker.mode, *given) as call:
            gradients, incoming_after = call.differentiate(self.wanted, by_output)
            return Observation(gradients, [*call.inputs_now(), *incoming_after])

    def forward_of(
        self, function: Any, args: tuple[Any, ...], attrs: dict[str, Any], sources: Sequence[int]
    ) -> tuple[Callable[..., list[Any]], list[Any]]:
        """`function` from the wanted tensors to the outputs at `sources`, and those tensors."""
        values, positions = leaves((args, attrs)), self.arguments.positions

        def forward(*inputs: Any) -> list[Any]:
            current = list(values)
            for index, tensor in zip(self.wanted, inputs, strict=True):
                # No framework lets a kernel overwrite the tensor that it differentiates by.
                current[positions[index]] = tensor * 1 if index in self._in_place else tensor
            its_args, its_attrs = with_leaves((args, attrs), current)
            result = function(*its_args, **its_attrs)
            if result is None:
                result = written([current[position] for position in positions], self._in_place)
            outputs = leaves(result)
            return [outputs[position] for position in sources]

        return forward, [values[positions[index]] for index in self.wanted]

    def on_tensors(
        self,
        function: Any,
        place: Place,
        args: tuple[Any, ...],
        attrs: dict[str, Any],
        incoming: list[Any],
    ) -> Any:
        if self.own is not None:
            seeds = dict(zip(self.sources, incoming, strict=True))
            outer = with_leaves(self.result, map(seeds.get, range(len(leaves(self.result)))))
            returned = function(outer, *args, **attrs)
            return by_input("backward returned", returned, self.arguments, self.wanted)
        backend = place._backend
        forward, inputs = self.forward_of(function, args, attrs, self.sources)

        def noting(*inputs: Any) -> list[Any]:
            outputs = forward(*inputs)
            silent = {i for i, output in enumerate(outputs) if not backend.carries_gradient(output)}
            self.silent = silent if self.may_be_silent and len(silent) < len(outputs) else ()
            return outputs

        if isinstance(backend, SupportsGradients):
            return backend.differentiate(noting, inputs, incoming, place)
        # Where the test also runs on other backends, it is written for those that have some.
        lack = Unsupported if self.subject.invoker.case.has_other_backends else Mendable
        raise lack(
            f"the {backend.name} backend has no automatic gradients. Pass your own function as "
            "op.check_grad(..., backward=...)"
        )

    def _require_unchanged(self, seen: Observation, incoming: Sequence[Array]) -> None:
        title, count = self.subject.title, len(self.arguments.arrays)
        if problem := changed_input(self.arguments, seen.after[:count], self._in_place):
            raise AssertionError(f"{title}: on the way back, {problem}")
        may_overwrite = INCOMING in (self.subject.invoker.case.oracle.in_place or ())
        for before, after in zip(incoming, seen.after[count:], strict=True):
            if not may_overwrite and not same_bits(before, after):
                raise AssertionError(
                    f"{title}: the backward changed its incoming gradient, which other operators "
                    f"may still need: {describe_change(before, after)}. If it is meant to, "
                    f"say so with op_case(inplace={INCOMING!r})."
                )
        for index in seen.overrun:
            view = self.arguments.name(index) if index < count else "its incoming gradient"
            raise AssertionError(f"{title}: the backward wrote outside {view}.")

    def _checked(self, index: int, gradient: Any) -> Array:
        array, source = np.asarray(gradient), self.arguments.arrays[index]
        if array.shape != source.shape or not same_dtype(array, source):
            hint = " A broadcast input's gradient is summed." if array.size > source.size else ""
            raise AssertionError(
                f"{self.subject.title}: the gradient of {self.arguments.name(index)} is "
                f"{array.dtype} of shape {array.shape}, expected {source.dtype} of shape "
                f"{source.shape}.{hint}"
            )
        return array


def by_input(what: str, given: Any, arguments: Arguments, wanted: Sequence[int]) -> list[Any]:
    """The gradient of each wanted array, from the ways in which a user may list gradients."""
    found: dict[int, Any] = {}
    if isinstance(given, Mapping):
        for key, value in given.items():
            found.update(zip(sorted(arguments.require(what, [key])), leaves(value), strict=False))
        return [found.get(index) for index in wanted]
    items = list(leaves(given))
    for indices in (wanted, arguments.floating, range(len(arguments.arrays))):
        if len(items) == len(indices):
            found.update(zip(indices, items, strict=True))
            return [found[index] for index in wanted]
    # As for torch.autograd.Function: one item for each argument, with None for all the others.
    keys = [key for key, _ in arguments.items]
    if isinstance(given, (list, tuple)) and len(given) in (len(arguments.args), len(keys)):
        by_key = {k: v for k, v in zip(keys, given, strict=False) if k in arguments.keys}
        return by_input(what, by_key, arguments, wanted)
    raise UsageError(
        f"{what} {len(items)} gradients for {len(wanted)} inputs. Give one for each of these, in "
        f"order or as a dict: {', '.join(map(arguments.name, wanted))}."
    )


def _own_array(leaf: Any) -> Any:
    """An object for each output, by which it can be found again."""
    return np.asarray(leaf).view() if isinstance(leaf, (np.ndarray, np.generic)) else leaf


def _conjugated(array: Array, wanted: bool) -> Array:
    return np.asarray(np.conj(array)) if wanted and kind_of(array.dtype) == "complex" else array
