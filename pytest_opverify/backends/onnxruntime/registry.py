"""ONNX Runtime's operators by name, and the dtypes in its kernel table."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from onnxruntime.capi import _pybind_state

from pytest_opverify.backends.onnxruntime.operator import Node
from pytest_opverify.backends.onnxruntime.tensors import dtype_name

# "Relu", "com.microsoft.Gelu" or "com.microsoft::Gelu", and then an opset, as in "Softmax-11".
_NAME = re.compile(r"(?:([\w.]+?)(?:\.|::))?(\w+)(?:-([0-9]+))?")
_OPEN_END = 2**31 - 1
# A provider that compiles whole graphs has no kernel table. They all compute in these.
_COMPILERS_DTYPES = ("float16", "float32")


class Registry:
    def __init__(self) -> None:
        self._schemas: dict[tuple[str, str], list[Any]] = defaultdict(list)
        self._kernels: dict[tuple[str, str], list[Any]] = defaultdict(list)
        for schema in _pybind_state.get_all_operator_schema():
            self._schemas[schema.domain, schema.name].append(schema)
        for kernel in _pybind_state.get_all_opkernel_def():
            self._kernels[kernel.domain, kernel.op_name].append(kernel)
        # The providers that have a table. The others register no more than copies.
        self._tabled = {kernel.provider for kernel in self._kernels["", "Relu"]}

    def names(self) -> list[str]:
        return [".".join(filter(None, key)) for key in self._schemas]

    def operator(self, name: str) -> Node | None:
        match = _NAME.fullmatch(name)
        if match is None:
            return None
        domain = "" if match[1] in (None, "ai.onnx") else match[1]
        opset = int(match[3]) if match[3] else None
        schemas = [
            schema
            for schema in self._schemas.get((domain, match[2]), ())
            if opset is None or schema.since_version <= opset
        ]
        if opset is None:
            # The newest version may be so new that no provider has it yet.
            schemas = list(filter(self._serving, schemas)) or schemas
        return Node(max(schemas, key=lambda s: s.since_version), opset) if schemas else None

    def _serving(self, schema: Any) -> list[Any]:
        """The kernels for this version. One with an open end serves only the one it starts at."""
        version = schema.since_version
        return [
            kernel
            for kernel in self._kernels.get((schema.domain, schema.name), ())
            for first, last in [kernel.version_range]
            if first == version or first < version <= last < _OPEN_END
        ]

    def dtypes(self, name: str, provider: str) -> set[str] | None:
        node = self.operator(name)
        kernels = self._serving(node.schema) if node else []
        # Without any kernel it is a function, which runs as the operators of its body.
        if node is None or not kernels or provider not in self._tabled:
            return None
        parameter = _leading_parameter(node.schema)
        return {
            dtype
            for kernel in kernels
            if kernel.provider == provider
            for dtype in _names(kernel.type_constraints.get(parameter.typeStr, parameter.types))
            if dtype in _names(parameter.types)
        }

    def provider_dtypes(self, provider: str) -> Iterable[str]:
        return self.dtypes("Identity", provider) or _COMPILERS_DTYPES


def _leading_parameter(schema: Any) -> Any:
    """The one whose type is the case's dtype: the first that has a choice, as `X` of `Where`."""
    parameters = [*schema.inputs, *schema.outputs]
    return next((p for p in parameters if len(p.types) > 1), parameters[0])


def _names(onnx_types: Iterable[str]) -> set[str]:
    return set(filter(None, map(dtype_name, onnx_types)))
