"""An old test's `inputs`, `attrs` and `outputs`, as one call of its operator."""

from __future__ import annotations

import dataclasses
import unittest
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from paddle.base import core

from pytest_opverify.backends.paddle.operator import INTERNAL_ATTRS, RegistryOperator
from pytest_opverify.core.arrays import rounded
from pytest_opverify.core.dtypes import Array, is_half
from pytest_opverify.core.errors import UsageError, unknown
from pytest_opverify.core.slots import Binding, Slot, names_in
from pytest_opverify.legacy import imports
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
class Call:
    name: str
    operator: RegistryOperator | None
    """None where the registry has no OpProto, so that only `python_api` reaches the kernel."""
    inputs: Variables
    outputs: Variables
    attrs: dict[str, Any]
    """Those that the registry knows, by today's names."""
    given: dict[str, Any]
    """All of the test's attributes, for `python_api`."""
    overlooked: list[str]

    def with_inputs(self, values: Mapping[str, Array]) -> Call:
        inputs = dataclasses.replace(self.inputs, values={**self.inputs.values, **values})
        return dataclasses.replace(self, inputs=inputs)

    @property
    def has_sizes(self) -> bool:
        """Whether an input such as `OutSize` may overrule the attributes that declare shapes."""
        optional = [s.name for s in self.operator.inputs if not s.required] if self.operator else []
        arrays = (self.inputs.values.get(name) for name in self.inputs.named(optional))
        return any(a is not None and a.dtype.kind == "i" and a.ndim <= 1 for a in arrays)

    @property
    def halves(self) -> dict[str, Array]:
        return {name: a for name, a in self.inputs.values.items() if is_half(a.dtype)}

    def layout(self) -> dict[str, Any] | None:
        """As `layout_of` gives it. Its results are those variables that turn out to be wrong."""
        if self.operator is None or self.inputs.lods:
            return None
        return {
            "name": self.name,
            "inputs": [[slot.name, slot.many, "", ""] for slot in self.operator.inputs],
            "variables": dict(self.inputs.binding),
            "outputs": {slot: names_in(names) for slot, names in self.outputs.binding.items()},
        }

    def in_float32(self) -> Call:
        return self.with_inputs({name: a.astype("float32") for name, a in self.halves.items()})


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
    operator = _registered(name, input_slots)
    if operator is None:
        hint = "This Paddle has no OpProto for it. Set self.python_api to reach it all the same."
        if current_suite().installation.kernel(str(name)) is not None:  # So it is not misspelt.
            raise unittest.SkipTest(f"{name}: {hint}")
        raise unknown("operator", str(name), current_suite().registry.registered_names(), hint)
    return operator


def _registered(name: object, input_slots: Collection[str]) -> RegistryOperator | None:
    if not isinstance(name, str):
        raise UsageError(f"self.op_type is the name of an operator, not {name!r}.")
    return current_suite().registry.registered(imports.operator_now(name, input_slots))


def read_call(name: Any, inputs: Any, outputs: Any, attrs: Any, has_api: bool = False) -> Call:
    for what, given in (("inputs", inputs), ("outputs", outputs), ("attrs", attrs)):
        if not isinstance(given, Mapping):
            raise UsageError(f"{name}: self.{what} is a dict, not {given!r}.")
    operator = (_registered if has_api else find_operator)(name, inputs)
    overlooked: list[str] = []
    attrs = {key: value for key, value in attrs.items() if value is not None}
    call = Call(
        operator.name if operator else name,
        operator,
        _read_variables("input", operator.inputs if operator else None, inputs, overlooked),
        _read_variables("output", operator.outputs if operator else None, outputs, overlooked),
        known_attributes(operator, attrs, overlooked) if operator else attrs,
        {imports.attribute_now(name, key): value for key, value in attrs.items()},
        overlooked,
    )
    for slot in (slots := operator.inputs if operator else ()):
        if slot.required and slot.name not in call.inputs.binding:
            known = ", ".join(map(str, slots))
            raise UsageError(f"{name}: self.inputs lacks {slot.name!r}. Its input slots: {known}.")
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
    side: str, slots: Sequence[Slot] | None, given: Mapping[str, Any], overlooked: list[str]
) -> Variables:
    slots = [Slot(name, required=False, many=True) for name in given] if slots is None else slots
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
