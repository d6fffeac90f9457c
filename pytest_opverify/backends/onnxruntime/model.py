"""A model file as an operator. Its graph's inputs and outputs are the slots."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from pytest_opverify.backends.onnxruntime import tensors
from pytest_opverify.backends.onnxruntime.session import run_model
from pytest_opverify.core.errors import UsageError, describe
from pytest_opverify.core.scope import Scope
from pytest_opverify.core.slots import Binding, Slot, names_in

__tracebackhide__ = True


class ModelFile:
    attrs: tuple[Slot, ...] = ()

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self._path = path
        graph = _read_graph(path)
        # An input that has an initializer may be fed, and need not be.
        weights = {tensor.name for tensor in graph.initializer}
        needed = [value for value in graph.input if value.name not in weights]
        self.inputs = (
            *(Slot(value.name, required=True) for value in needed),
            *(Slot(value.name, required=False) for value in graph.input if value.name in weights),
        )
        self.outputs = tuple(Slot(value.name, required=True) for value in graph.output)
        # A model's types are fixed, so it has one dtype: the first floating one, else the first.
        names = list(filter(None, map(_dtype_name, (*needed, *graph.output))))
        self.dtypes = [name for name in names if "float" in name][:1] or names[:1]

    def run(
        self, scope: Scope, mode: str, inputs: Binding, outputs: Binding, attrs: Mapping[str, Any]
    ) -> None:
        feed, fetch = (
            {slot: name for slot, names in binding.items() for name in names_in(names)}
            for binding in (inputs, outputs)
        )
        # Optimized, since the fused kernels are those that run when the model is in use.
        run_model(str(self._path), self.name, scope, feed, fetch, optimize=True)


def _read_graph(path: Path) -> Any:
    if not path.is_file():
        raise UsageError(f"there is no model file {path}. A relative path starts at the test file.")
    try:
        graph = onnx.load(path, load_external_data=False).graph
    except Exception as error:
        raise UsageError(f"{path} is not an ONNX model: {describe(error)}") from None
    if not graph.output:
        raise UsageError(f"{path} is not an ONNX model: it has no graph with an output.")
    return graph


def _dtype_name(value: Any) -> str | None:
    kind = (
        value.type.sequence_type.elem_type if value.type.HasField("sequence_type") else value.type
    )
    return tensors.dtype_name(
        f"tensor({onnx.TensorProto.DataType.Name(kind.tensor_type.elem_type)})"
    )
