"""An old test's `inputs`, `attrs` and `outputs`, as a call of a registry operator."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from paddle.base import core

from pytest_opverify.backends.paddle import tensors
from pytest_opverify.backends.paddle.operator import INTERNAL_ATTRS, RegistryOperator
from pytest_opverify.core.arrays import rounded
from pytest_opverify.core.backend import Place
from pytest_opverify.core.dtypes import Array, DType, is_inexact
from pytest_opverify.core.errors import Unsupported, UsageError, unknown
from pytest_opverify.core.scope import Scope
from pytest_opverify.core.slots import Binding, Slot, names_in
from pytest_opverify.legacy import imports
from pytest_opverify.legacy.ledger import NoKernel
from pytest_opverify.legacy.suite import current_suite

__tracebackhide__ = True


BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


@dataclass
class Variables:
    """The inputs or the outputs."""

    binding: Binding = field(default_factory=dict)
    values: dict[str, Array] = field(default_factory=dict)
    lods: dict[str, Any] = field(default_factory=dict)
    """The lengths of the sequences, for the variables that have them."""

    def named(self, names: Collection[str] | str) -> list[str]:
        """The variables that a test means by names of variables or of slots."""
        if isinstance(names, str):
            known = names in self.values or names in self.binding
            names = [names] if known or not set(names) <= self.values.keys() else list(names)
        # A set's order would differ from run to run.
        names = sorted(names) if isinstance(names, (set, frozenset)) else names
        found = ([n] if n in self.values else names_in(self.binding.get(n, n)) for n in names)
        return [variable for variables in found for variable in variables]


@dataclass(frozen=True)
class RegistryCall:
    operator: RegistryOperator
    inputs: Variables
    outputs: Variables
    attrs: dict[str, Any]
    overlooked: list[str]

    def with_inputs(self, values: Mapping[str, Array]) -> RegistryCall:
        inputs = dataclasses.replace(self.inputs, values={**self.inputs.values, **values})
        return dataclasses.replace(self, inputs=inputs)

    @property
    def halves(self) -> dict[str, Array]:
        return {name: a for name, a in self.inputs.values.items() if is_half(a.dtype)}

    def in_float32(self) -> RegistryCall:
        return self.with_inputs({name: a.astype("float32") for name, a in self.halves.items()})

    @property
    def _bindings(self) -> tuple[Binding, Binding, dict[str, Any]]:
        # A kernel writes these whether or not the test looks at them.
        due = {s.name for s in self.operator.outputs if s.required and not s.many}
        spare = {slot: f"{slot}@opverify" for slot in (*due, *self.operator.intermediates)}
        return self.inputs.binding, spare | self.outputs.binding, self.attrs

    @contextlib.contextmanager
    def _scope(self, place: Place) -> Iterator[Scope]:
        scope = Scope(place)
        try:
            for name, array in self.inputs.values.items():
                scope[name] = array
            for name, lod in self.inputs.lods.items():
                _tensor(scope, name).set_recursive_sequence_lengths(lod)
            yield scope
        finally:
            scope._clear()

    def run(self, place: Place, mode: str, names: Sequence[str]) -> dict[str, Any]:
        """Paddle's tensors of those outputs."""
        with self._scope(place) as scope:
            self.operator.run(scope, mode, *self._bindings)
            return {name: _kept(_tensor(scope, name)) for name in names}

    def results(self, place: Place, mode: str, names: Sequence[str]) -> list[Array]:
        found = self.run(place, mode, names)
        return [self.read(found[name], name) for name in names]

    def read(self, tensor: Any, name: str) -> Array:
        if not tensors.holds_data(tensor):
            raise AssertionError(f"{self.operator.name} has not written its output {name!r}.")
        return tensors.to_array(tensor)

    def gradients(
        self,
        place: Place,
        mode: str,
        wanted: Sequence[str],
        incoming: Mapping[str, Array],
        no_grad: Collection[str],
    ) -> list[Array | None]:
        # Not the wanted ones alone: some kernels cannot leave out one gradient of several.
        every = [name for name in self.inputs.values if name in wanted or name not in no_grad]
        with self._scope(place) as scope:
            seeds = {name: f"{name}@incoming" for name in incoming}
            for name, array in incoming.items():
                scope[seeds[name]] = array
            try:
                found = self.operator.run_backward(scope, mode, *self._bindings, seeds, every)
            except Unsupported as lack:
                raise NoKernel(str(lack)) from None
            return [_dense(scope, found[name]) if name in found else None for name in wanted]

    @contextlib.contextmanager
    def repeated(self, place: Place, names: Sequence[str]) -> Iterator[Callable[..., list[Array]]]:
        """A quick function from new values of some inputs to the outputs `names`."""
        inputs, outputs, attrs = self._bindings
        with self._scope(place) as scope:
            operator, native = self.operator.prepared(inputs, outputs, attrs), scope.native
            written = [name for value in outputs.values() for name in names_in(value)]
            held = {name: native.var(name).get_tensor() for name in (*self.inputs.values, *written)}

            def run(**values: Array) -> list[Array]:
                for name, array in values.items():
                    held[name].set(as_paddle_holds(array), place.native)
                operator.run(native, place.native)
                return [np.array(held[name]) for name in names]

            yield run


def _tensor(scope: Scope, name: str) -> Any:
    return scope.native.find_var(name).get_tensor()


def _kept(tensor: Any) -> Any:
    kept = tensors.shared(tensor)
    kept.set_lod(tensor.lod())
    return kept


def _dense(scope: Scope, name: str) -> Array:
    return tensors.to_array(_tensor(scope, name))


def is_half(dtype: DType) -> bool:
    return is_inexact(dtype) and dtype.itemsize == 2


def as_array(value: Any) -> Array:
    """The old tests hold bfloat16 as the uint16 of its bits."""
    array = np.asarray(value)
    return array.view(BFLOAT16) if array.dtype == np.uint16 else array


def as_paddle_holds(array: Array) -> Array:
    return array.view(np.uint16) if array.dtype == BFLOAT16 else array


def as_like(value: Any, like: Array) -> Array:
    array = as_array(value)
    return rounded(array if like.dtype.kind == "c" else array.real, like.dtype)


def find_operator(name: object, input_slots: Collection[str] = ()) -> RegistryOperator:
    registry = current_suite().registry
    if not isinstance(name, str):
        raise UsageError(f"self.op_type is the name of an operator, not {name!r}.")
    operator = registry.registered(imports.operator_now(name, input_slots))
    if operator is None:
        raise unknown("operator", name, registry.registered_names(), "This Paddle has no such one.")
    return operator


def read_call(name: object, inputs: Any, outputs: Any, attrs: Any) -> RegistryCall:
    for what, given in (("inputs", inputs), ("outputs", outputs), ("attrs", attrs)):
        if not isinstance(given, Mapping):
            raise UsageError(f"{name}: self.{what} is a dict, not {given!r}.")
    operator = find_operator(name, inputs)
    overlooked: list[str] = []
    call = RegistryCall(
        operator,
        _read_variables("input", operator.inputs, inputs, overlooked),
        _read_variables("output", operator.outputs, outputs, overlooked),
        known_attributes(operator, attrs, overlooked),
        overlooked,
    )
    for slot in operator.inputs:
        if slot.required and slot.name not in call.inputs.binding:
            slots = ", ".join(map(str, operator.inputs))
            raise UsageError(f"{name}: self.inputs lacks {slot.name!r}. Its input slots: {slots}.")
    return call


def known_attributes(
    operator: RegistryOperator, given: Mapping[str, Any], overlooked: list[str]
) -> dict[str, Any]:
    valid = [slot.name for slot in operator.attrs]
    attrs = {}
    for old, value in given.items():
        name = imports.attribute_now(operator.name, old)
        name = name if name in valid else old
        if name in valid and value is not None:
            attrs[name] = _plain(value)
        elif name not in (*valid, *INTERNAL_ATTRS, *imports.HARNESS_ATTRIBUTES):
            overlooked.append(_ignored("attribute", name, valid))
    return attrs


def _plain(value: Any) -> Any:
    return value.value() if isinstance(value, core.Scalar) else value


def _read_variables(
    side: str, slots: Sequence[Slot], given: Mapping[str, Any], overlooked: list[str]
) -> Variables:
    found, valid = Variables(), [slot.name for slot in slots]
    overlooked += [_ignored(f"{side} slot", name, valid) for name in given if name not in valid]
    for slot in (slot for slot in slots if given.get(slot.name) is not None):
        value = given[slot.name]
        is_named = isinstance(value, list) and all(_is_named(item) for item in value)
        items = [item[:2] for item in value] if is_named and slot.many else [(slot.name, value)]
        found.binding[slot.name] = [name for name, _ in items]
        for name, data in items:
            if isinstance(data, tuple):
                data, found.lods[name] = data
            found.values[name] = as_array(data)
    return found


def _is_named(item: Any) -> bool:
    return isinstance(item, (tuple, list)) and len(item) > 1 and isinstance(item[0], str)


def _ignored(what: str, name: str, valid: Sequence[str]) -> str:
    choices = str(unknown(what, name, valid)).partition("'. ")[2]
    return f"the operator has no {what} {name!r}, so it is ignored. {choices}"
