"""`op` and `testsuite`: an operator on a scope of the test's own."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pytest_opverify.core.arrays import rounded
from pytest_opverify.core.dtypes import Array, parse_dtype, widened
from pytest_opverify.core.errors import WeakTestWarning
from pytest_opverify.core.slots import Binding, Slot, names_in
from pytest_opverify.legacy.call import (
    as_array,
    as_paddle_holds,
    find_operator,
    known_attributes,
    read_call,
)
from pytest_opverify.legacy.gradients import by_element
from pytest_opverify.legacy.ledger import OpTestRun, open_ledger
from pytest_opverify.legacy.suite import current_suite

__tracebackhide__ = True


__all__ = ["Operator", "create_op", "get_numeric_gradient", "set_input"]


class _Created:
    """Paddle's operator object, whose runs obey the selection flags and reach the summary."""

    def __init__(self, native: Any, names: Sequence[str], overlooked: list[str]) -> None:
        self._native, self._names, self._overlooked = native, names, overlooked

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def __str__(self) -> str:
        return str(self._native)

    def run(self, scope: Any, place: Any) -> None:
        def run(entry: OpTestRun) -> None:
            self._native.run(scope, entry.place.native)
            for problem in self._overlooked:
                entry.overlook(problem)

        ledger = open_ledger()
        if ledger is not None:
            ledger.compute(place, self._names, self._dtype(scope), run)
            return
        self._native.run(scope, place)
        for problem in self._overlooked:
            warnings.warn(problem, WeakTestWarning, stacklevel=2)

    def _dtype(self, scope: Any) -> Any:
        for variable in filter(None, map(scope.find_var, self._native.input_vars())):
            with contextlib.suppress(ValueError):  # It holds no plain tensor.
                return parse_dtype(variable.get_tensor()._dtype())
        return parse_dtype("float32")


class _Factory:
    def __call__(self, type: str, **arguments: Any) -> Any:
        # Which operator an old name means depends on its inputs.
        known = find_operator(type)
        outputs = {slot.name for slot in known.outputs}
        operator = find_operator(type, [name for name in arguments if name not in outputs])
        inputs, written = (_take(slots, arguments) for slots in (operator.inputs, operator.outputs))
        overlooked: list[str] = []
        attrs = known_attributes(operator, arguments, overlooked)
        native = operator.prepared(inputs, written, attrs)
        return _Created(native, [operator.name, type], overlooked)

    def types(self) -> list[str]:
        return current_suite().registry.registered_names()

    def get_op_inputs(self, type: str) -> list[tuple[str, bool]]:
        return [(slot.name, slot.many) for slot in find_operator(type).inputs]

    def get_op_outputs(self, type: str) -> list[tuple[str, bool]]:
        return [(slot.name, slot.many) for slot in find_operator(type).outputs]

    def get_op_input_names(self, type: str) -> list[str]:
        return [slot.name for slot in find_operator(type).inputs]

    def get_op_output_names(self, type: str) -> list[str]:
        return [slot.name for slot in find_operator(type).outputs]

    def get_op_attr_names(self, type: str) -> list[str]:
        operator = find_operator(type)
        return [slot.name for slot in operator.attrs if slot.name not in operator.extra_attrs]

    def get_op_extra_attr_names(self, type: str) -> list[str]:
        return list(find_operator(type).extra_attrs)


def _take(slots: Sequence[Slot], arguments: dict[str, Any]) -> Binding:
    given = {slot.name: arguments.pop(slot.name) for slot in slots if slot.name in arguments}
    return {slot: names for slot, names in given.items() if names and names != "@EMPTY@"}


Operator = _Factory()


def create_op(
    scope: Any,
    op_type: str,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    attrs: Mapping[str, Any],
    cache_list: object = None,
) -> Any:
    call = read_call(op_type, inputs, outputs, attrs)
    for names in (*call.inputs.binding.values(), *call.outputs.binding.values()):
        for name in names_in(names):
            scope.var(name).get_tensor()
    return find_operator(op_type, inputs).prepared(
        call.inputs.binding, call.outputs.binding, call.attrs
    )


def set_input(scope: Any, op: Any, inputs: Mapping[str, Any], place: Any) -> None:
    variables = read_call(op.type(), inputs, {}, {}).inputs
    for name, array in variables.values.items():
        tensor = scope.var(name).get_tensor()
        tensor.set(as_paddle_holds(array), place)
        if name in variables.lods:
            tensor.set_recursive_sequence_lengths(variables.lods[name])


def get_numeric_gradient(
    place: Any,
    scope: Any,
    op: Any,
    inputs: Mapping[str, Any],
    input_to_check: str,
    output_names: Sequence[str],
    delta: float = 0.005,
    in_place: bool = False,
) -> Array:
    """That of the mean of the outputs' means."""

    def read(name: str) -> Array:
        return as_array(np.array(scope.find_var(name).get_tensor()))

    def loss(array: Array) -> float:
        if in_place:
            set_input(scope, op, inputs, place)
        scope.find_var(input_to_check).get_tensor().set(as_paddle_holds(array), place)
        op.run(scope, place)
        outputs = map(read, output_names)
        return float(np.mean([array.astype(widened(array.dtype)).mean().real for array in outputs]))

    set_input(scope, op, inputs, place)
    start = read(input_to_check)
    gradient = by_element(loss, start, delta)
    set_input(scope, op, inputs, place)
    return rounded(gradient, np.dtype("float32") if start.dtype.name == "bfloat16" else start.dtype)
