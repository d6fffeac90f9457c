"""One ONNX operator, run as a model of a single node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, helper, numpy_helper

from pytest_opverify.backends.onnxruntime import tensors
from pytest_opverify.backends.onnxruntime.session import run_model, stored
from pytest_opverify.core.dtypes import is_dtype
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.scope import Scope
from pytest_opverify.core.slots import Binding, Slot, names_in

__tracebackhide__ = True

# ONNX Runtime loads nothing older without a warning.
_OLDEST_OPSET = 7
# Other domains' operators may expand into standard ones. This opset also admits float8 tensors.
_COMPANION_OPSET = 19


class Node:
    def __init__(self, schema: Any, opset: int | None = None) -> None:
        self.name: str = schema.name
        self.schema = schema
        self.inputs = tuple(map(_slot, schema.inputs))
        self.outputs = tuple(map(_slot, schema.outputs))
        self.attrs = tuple(Slot(name, a.required) for name, a in sorted(schema.attributes.items()))
        least = 1 if schema.domain else _OLDEST_OPSET
        self._opsets = {
            "": _COMPANION_OPSET,
            schema.domain: opset or max(schema.since_version, least),
        }

    def run(
        self, scope: Scope, mode: str, inputs: Binding, outputs: Binding, attrs: Mapping[str, Any]
    ) -> None:
        # The graph has names of its own, since a variable may be both an input and an output.
        sources, feed = _connect("in", self.inputs, inputs)
        targets, fetch = _connect("out", self.outputs, outputs)
        node = helper.make_node(self.name, sources, targets, domain=self.schema.domain)
        node.attribute.extend(
            self._attribute(name, value) for name, value in attrs.items() if value is not None
        )
        graph = helper.make_graph(
            [node],
            self.name,
            [_declare(name, variable, scope) for name, variable in feed.items()],
            [helper.make_empty_tensor_value_info(name) for name in fetch],
        )
        opsets = [helper.make_opsetid(*pair) for pair in self._opsets.items()]
        ir_version = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)
        # Not optimized, so that the kernel of this name is what runs.
        run_model(model.SerializeToString(), self.name, scope, feed, fetch, optimize=False)

    def _attribute(self, name: str, value: Any) -> Any:
        kind = int(self.schema.attributes[name].type)
        try:
            return helper.make_attribute(name, _convert(value, kind), attr_type=kind)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"{self.name}: the attribute {name!r} is of ONNX's type "
                f"{AttributeProto.AttributeType.Name(kind)}, which cannot hold {value!r}."
            ) from (error if isinstance(error, UsageError) else None)


def _slot(parameter: Any) -> Slot:
    option = parameter.option.name
    many = option == "Variadic"
    # Plain numbers stand for one tensor, so not in a list slot or for a sequence.
    types = [] if many else [kind for kind in parameter.types if kind.startswith("tensor")]
    dtypes = sorted(filter(None, map(tensors.dtype_name, types)))
    dtype = next((d for d in ("float32", "int64", *dtypes) if d in dtypes), "")
    return Slot(parameter.name, option != "Optional", many, parameter.typeStr, dtype)


def _connect(
    prefix: str, slots: Sequence[Slot], binding: Binding
) -> tuple[list[str], dict[str, str]]:
    """The node's edges in order, with "" for one left out, and the variable of each."""
    variables = [name for slot in slots for name in names_in(binding.get(slot.name) or "")]
    while variables and not variables[-1]:
        variables.pop()
    edges = [f"{prefix}{i}" if variable else "" for i, variable in enumerate(variables)]
    return edges, {edge: name for edge, name in zip(edges, variables, strict=True) if edge}


def _declare(name: str, variable: str, scope: Scope) -> Any:
    value = stored(scope, variable)
    if not isinstance(value, list):
        return helper.make_tensor_value_info(name, value.element_type(), value.shape())
    if not value:
        raise UsageError(f"the tensor array {variable!r} is empty, so ONNX cannot tell its dtype.")
    return helper.make_tensor_sequence_value_info(name, value[0].element_type(), None)


def _convert(value: Any, kind: int) -> Any:
    if kind == AttributeProto.TENSOR and isinstance(value, (np.ndarray, np.generic)):
        return numpy_helper.from_array(np.asarray(value))
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if kind == AttributeProto.INT and is_dtype(value):
        return tensors.element_type(value)
    if kind in (AttributeProto.INTS, AttributeProto.FLOATS, AttributeProto.STRINGS):
        items = value if isinstance(value, (list, tuple, range)) else [value]
        single = AttributeProto.AttributeType.Name(kind).removesuffix("S")
        return [_convert(item, getattr(AttributeProto, single)) for item in items]
    if kind == AttributeProto.INT and not isinstance(value, int):
        raise TypeError
    return float(value) if kind == AttributeProto.FLOAT and isinstance(value, int) else value
