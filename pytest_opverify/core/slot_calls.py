"""Calls a slot operator like a function: arguments fill its input slots in order or by name."""

from __future__ import annotations

import contextlib
from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.dtypes import Array, is_inexact, parse_dtype, rounded
from pytest_opverify.core.errors import Mendable, Unsupported, Unwritten, UsageError
from pytest_opverify.core.place import Place
from pytest_opverify.core.scope import Scope, TensorArray
from pytest_opverify.core.slots import (
    Binding,
    Differentiable,
    Slot,
    SlotOperator,
    check_call,
    names_in,
)
from pytest_opverify.core.trees import leaves

__tracebackhide__ = True


@contextlib.contextmanager
def slot_call(
    operator: SlotOperator, place: Place, mode: str, arguments: Arguments
) -> Iterator[SlotCall]:
    scope = Scope(place, place._backend._new_store(place))
    try:
        yield SlotCall(operator, scope, mode, arguments)
    finally:
        scope._clear()


class SlotCall:
    def __init__(self, operator: SlotOperator, scope: Scope, mode: str, given: Arguments) -> None:
        self._operator, self._scope, self._mode = operator, scope, mode
        # An object for each array, so that one which is passed twice has two variables.
        self._arguments = given.with_arrays(array.view() for array in given.arrays)
        values, self._attrs = _by_slot(operator, self._arguments)
        results = [slot for slot in operator.outputs if slot.required]
        if not results or any(slot.many for slot in results):
            raise UsageError(
                f"{operator.name}: the number of its outputs is not fixed, so name them: call "
                f"op.run(scope, ...) with the output slots {', '.join(map(str, operator.outputs))}."
            )
        self._outputs: Binding = {slot.name: f"{slot.name}.out" for slot in results}
        self._variables: dict[int, str] = {}
        self._inputs: Binding = {
            slot.name: self._put(slot, _as_array(operator, slot, values))
            for slot in operator.inputs
            if values.get(slot.name) is not None
        }
        check_call(operator, scope, self._inputs, self._outputs, self._attrs)

    def run(self) -> Any:
        self._operator.run(self._scope, self._mode, self._inputs, self._outputs, self._attrs)
        first, *others = map(str, self._outputs.values())
        values = [self._scope[first], *map(self._side_output, others)]
        arrays = [list(value) if isinstance(value, TensorArray) else value for value in values]
        if len(arrays) == 1:
            return arrays[0]
        return namedtuple("Outputs", list(self._outputs), rename=True)(*arrays)

    def _side_output(self, name: str) -> Any:
        """None if the kernel left it empty, which passes only where the reference says None."""
        try:
            return self._scope[name]
        except Unwritten:
            return None

    def differentiate(
        self, wanted: Sequence[int], incoming: Mapping[int, Array]
    ) -> tuple[list[Array | None], list[Array]]:
        """The gradients of the `wanted` arrays, and the `incoming` ones, by output, afterwards."""
        operator, scope = self._operator, self._scope
        if not isinstance(operator, Differentiable):
            raise Unsupported(f"{scope.place.backend} has no gradients")
        sources = [self._variables.get(id(self._arguments.arrays[index])) for index in wanted]
        if None in sources:
            raise Mendable("an attribute or a tensor array has no gradient. Use no_grad=")
        outputs = [str(name) for name in self._outputs.values()]
        seeds = {outputs[position]: f"incoming.{position}" for position in incoming}
        for name, array in zip(seeds.values(), incoming.values(), strict=True):
            scope[name] = array
        call = (self._inputs, self._outputs, self._attrs)
        found = operator.run_backward(scope, self._mode, *call, seeds, list(filter(None, sources)))
        gradients = [scope[found[name]] if name in found else None for name in sources]
        return gradients, [scope[name] for name in seeds.values()]

    def inputs_now(self) -> list[Array]:
        return [
            self._scope[self._variables[id(array)]] if id(array) in self._variables else array
            for array in self._arguments.arrays
        ]

    def _put(self, slot: Slot, value: Any) -> str | list[str]:
        is_list = isinstance(value, (list, tuple))
        if is_list and not slot.many:
            self._scope.tensor_array(slot.name, value)
            return slot.name
        binding = [f"{slot.name}[{i}]" for i in range(len(value))] if is_list else slot.name
        for name, item in zip(names_in(binding), value if is_list else [value], strict=True):
            self._scope[name] = item
            if any(item is array for array in self._arguments.arrays):
                self._variables[id(item)] = name
        return binding


def _by_slot(operator: SlotOperator, given: Arguments) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values of the input slots, and the attributes."""
    slots, args = [slot.name for slot in operator.inputs], given.args
    if len(args) > len(slots) > 0 and operator.inputs[-1].many:
        args = (*args[: len(slots) - 1], list(args[len(slots) - 1 :]))
    if len(args) > len(slots):
        raise UsageError(
            f"{operator.name}: got {len(args)} inputs for the input slots "
            f"[{', '.join(map(str, operator.inputs))}]. Pass attributes by keyword."
        )
    values = dict(zip(slots, args, strict=False))
    for name in given.attrs.keys() & values.keys():
        raise UsageError(f"{operator.name}: the input slot {name!r} is given twice.")
    values.update((name, value) for name, value in given.attrs.items() if name in slots)
    return values, {name: value for name, value in given.attrs.items() if name not in slots}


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
