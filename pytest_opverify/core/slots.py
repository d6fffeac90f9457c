"""Operators that read and write named variables through slots."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from pytest_opverify.core.dtypes import is_inexact, parse_dtype, rounded
from pytest_opverify.core.errors import UsageError, unknown
from pytest_opverify.core.place import Place
from pytest_opverify.core.scope import Scope, TensorArray
from pytest_opverify.core.trees import leaves

__tracebackhide__ = True

Binding = dict[str, str | list[str]]
"""For each slot in use, the name of its variable, or the names in a list slot."""


@dataclass(frozen=True)
class Slot:
    name: str
    required: bool
    many: bool = False
    family: str = ""
    """Slots of one family hold one dtype."""
    dtype: str = ""
    """If set, it takes plain numbers too: in this dtype, unless its family has an array."""

    def __str__(self) -> str:
        notes = ["list"] * self.many + ["optional"] * (not self.required)
        return f"{self.name} ({', '.join(notes)})" if notes else self.name


class SlotOperator(Protocol):
    """An operator in a framework's registry."""

    name: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    attrs: tuple[Slot, ...]

    def run(
        self, scope: Scope, mode: str, inputs: Binding, outputs: Binding, attrs: Mapping[str, Any]
    ) -> None:
        """Run on arguments that have been checked against the slots."""


def parse_binding(side: str, given: Mapping[str, Any] | None) -> Binding:
    """`inputs=` or `outputs=` as the user wrote it. A slot set to None is left out."""
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"op.run: {side}s is a dict from slot to variable name, not {given!r}.")
    binding: Binding = {}
    for slot, names in (given or {}).items():
        if isinstance(names, str):
            binding[slot] = names
        elif isinstance(names, (list, tuple)) and all(isinstance(name, str) for name in names):
            binding[slot] = list(names)
        elif names is not None:
            raise UsageError(
                f"op.run: the {side} slot {slot!r} takes a variable's name or a list of names. "
                f"Put the data in the scope first, as in scope['x'] = array, and pass 'x'."
            )
    return binding


def names_in(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def check_names(operator: str, what: str, slots: Sequence[Slot], given: Mapping[str, Any]) -> None:
    """Refuse a name that is not among `slots`, and a required one that is not given."""
    valid = [slot.name for slot in slots]
    for name in given:
        if name not in valid:
            raise UsageError(f"{operator}: {unknown(what, name, valid)}")
    missing = [repr(slot.name) for slot in slots if slot.required and slot.name not in given]
    if missing:
        raise UsageError(
            f"{operator}: missing the required {what} {', '.join(missing)}. "
            f"Its {what}s: {', '.join(map(str, slots))}."
        )


def check_variables(operator: str, scope: Scope, inputs: Binding) -> None:
    for slot, names in inputs.items():
        for name in names_in(names):
            if name not in scope:
                raise UsageError(
                    f"{operator}: in the input slot {slot!r}, {unknown('variable', name, scope)}"
                )


def run_slots(
    operator: SlotOperator,
    scope: Scope,
    mode: str,
    inputs: Binding,
    outputs: Binding,
    attrs: Mapping[str, Any],
) -> None:
    for side, slots, binding in (
        ("input", operator.inputs, inputs),
        ("output", operator.outputs, outputs),
    ):
        check_names(operator.name, f"{side} slot", slots, binding)
        for slot in slots:
            if slot.name in binding:
                _check_count(operator.name, side, slot, len(names_in(binding[slot.name])))
    check_names(operator.name, "attribute", operator.attrs, attrs)
    check_variables(operator.name, scope, inputs)
    operator.run(scope, mode, inputs, outputs, attrs)


def _check_count(operator: str, side: str, slot: Slot, count: int) -> None:
    if (count > 1 and not slot.many) or (count == 0 and slot.required):
        takes = "one variable or more" if slot.many else "one variable"
        raise UsageError(f"{operator}: the {side} slot {slot.name!r} takes {takes}, not {count}.")


def call_slots(
    operator: SlotOperator, place: Place, mode: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call it like a function: arguments fill the input slots in order or by name."""
    slots = [slot.name for slot in operator.inputs]
    if len(args) > len(slots) > 0 and operator.inputs[-1].many:
        args = [*args[: len(slots) - 1], list(args[len(slots) - 1 :])]
    if len(args) > len(slots):
        raise UsageError(
            f"{operator.name}: got {len(args)} inputs for the input slots "
            f"[{', '.join(map(str, operator.inputs))}]. Pass attributes by keyword."
        )
    values = dict(zip(slots, args, strict=False))
    for name in kwargs.keys() & values.keys():
        raise UsageError(f"{operator.name}: the input slot {name!r} is given twice.")
    values.update((name, value) for name, value in kwargs.items() if name in slots)
    attrs = {name: value for name, value in kwargs.items() if name not in slots}

    results = [slot for slot in operator.outputs if slot.required]
    if not results or any(slot.many for slot in results):
        raise UsageError(
            f"{operator.name}: the number of its outputs is not fixed, so name them: call "
            f"op.run(scope, ...) with the output slots {', '.join(map(str, operator.outputs))}."
        )

    scope = Scope(place, place._backend._new_store(place))
    try:
        inputs: Binding = {
            slot.name: _put(scope, slot, _as_array(operator, slot, values))
            for slot in operator.inputs
            if values.get(slot.name) is not None
        }
        outputs: Binding = {slot.name: f"{slot.name}.out" for slot in results}
        run_slots(operator, scope, mode, inputs, outputs, attrs)
        values_out = (scope[str(name)] for name in outputs.values())
        arrays = [list(value) if isinstance(value, TensorArray) else value for value in values_out]
    finally:
        scope._clear()
    if len(arrays) == 1:
        return arrays[0]
    return namedtuple("Outputs", list(outputs), rename=True)(*arrays)


def _as_array(operator: SlotOperator, slot: Slot, values: Mapping[str, Any]) -> Any:
    value = values[slot.name]
    is_plain = all(type(leaf) in (bool, int, float) for leaf in leaves(value))
    if not (slot.dtype and is_plain):
        return value
    kin = [values.get(other.name) for other in operator.inputs if other.family == slot.family]
    dtype = next((x.dtype for x in leaves(kin) if hasattr(x, "dtype")), parse_dtype(slot.dtype))
    given = np.asarray(value)
    array = rounded(given, dtype)
    if not is_inexact(dtype) and array.tolist() != given.tolist():
        raise UsageError(f"{operator.name}: the input {slot.name!r} is {dtype}, so not {value!r}.")
    return array


def _put(scope: Scope, slot: Slot, value: Any) -> str | list[str]:
    if not isinstance(value, (list, tuple)):
        scope[slot.name] = value
    elif not slot.many:
        scope.tensor_array(slot.name, value)
    else:
        names = [f"{slot.name}[{position}]" for position in range(len(value))]
        for name, item in zip(names, value, strict=True):
            scope[name] = item
        return names
    return slot.name
