"""`testsuite`, and `get_numeric_gradient`: an operator on a scope of the test's own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pytest_opverify.core.dtypes import Array, rounded, widened
from pytest_opverify.core.slots import names_in
from pytest_opverify.legacy.call import as_array, as_paddle_holds, read_call
from pytest_opverify.legacy.differences import by_element

__all__ = ["create_op", "get_numeric_gradient", "set_input"]
__tracebackhide__ = True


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
    return call.operator.prepared(call.inputs.binding, call.outputs.binding, call.attrs)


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
