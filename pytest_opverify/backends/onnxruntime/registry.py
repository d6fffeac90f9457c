"""ONNX Runtime's operators by name, and their dtypes on each provider."""

from __future__ import annotations

import functools
import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from onnxruntime.capi import _pybind_state

from pytest_opverify.backends.onnxruntime.operators import Node, dtype_name

# ONNX Runtime's table of kernels, read in a process of its own.
#
# Asking for it starts every provider of the build. That crashes the OpenVINO build, and raises in
# a CUDA build without a driver.


_SCRIPT = """
import json, sys
sys.path[:] = json.load(sys.stdin)
from onnxruntime.capi._pybind_state import get_all_opkernel_def
rows = [
    (k.domain, k.op_name, k.provider, *k.version_range, k.type_constraints)
    for k in get_all_opkernel_def()
]
print()
print(json.dumps(rows), flush=True)
"""
_SECONDS = 120
_OPEN_END = 2**31 - 1


class KernelRow(NamedTuple):
    domain: str
    name: str
    provider: str
    first: int
    last: int
    types: dict[str, list[str]]

    def serves(self, version: int) -> bool:
        """A kernel with an open end serves only the version that it starts at."""
        return self.first == version or self.first < version <= self.last < _OPEN_END


def read_kernel_table() -> list[KernelRow]:
    """Empty where the build cannot give it."""
    try:
        child = subprocess.run(
            [sys.executable, "-c", _SCRIPT],
            input=json.dumps(list(map(str, sys.path))).encode(),
            capture_output=True,
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return []
    # A provider may print to the same stream.
    tables = [line for line in child.stdout.splitlines() if line.startswith(b'[["')]
    return [KernelRow(*row) for row in json.loads(tables[0])] if tables else []


# "Relu", "com.microsoft.Gelu" or "com.microsoft::Gelu", and then an opset, as in "Softmax-11".
_NAME = re.compile(r"(?:([\w.]+?)(?:\.|::))?(\w+)(?:-([0-9]+))?")
# For where the kernel table is silent: an opset that every release since 1.18 has kernels for,
# and the dtypes that a provider is likeliest to have, best first.
_SETTLED_OPSET = 21
_LIKELY_DTYPES = ("float32", "int32", "int64", "bool", "uint8")


class Registry:
    def __init__(self) -> None:
        self._schemas: dict[tuple[str, str], list[Any]] = defaultdict(list)
        for schema in _pybind_state.get_all_operator_schema():
            self._schemas[schema.domain, schema.name].append(schema)

    @functools.cached_property
    def _kernels(self) -> dict[tuple[str, str], list[KernelRow]]:
        kernels: dict[tuple[str, str], list[KernelRow]] = defaultdict(list)
        for kernel in read_kernel_table():
            kernels[kernel.domain, kernel.name].append(kernel)
        return kernels

    def names(self) -> list[str]:
        return [".".join(filter(None, key)) for key in self._schemas]

    def operator(self, name: str) -> Node | None:
        match = _NAME.fullmatch(name)
        if match is None:
            return None
        domain = "" if match[1] in (None, "ai.onnx") else match[1]
        schemas = self._schemas.get((domain, match[2]), [])
        opset = int(match[3]) if match[3] else None
        if opset is not None:
            schemas = [schema for schema in schemas if schema.since_version <= opset]
        else:
            # The newest version may be so new that no provider has it yet.
            settled = [schema for schema in schemas if schema.since_version <= _SETTLED_OPSET]
            schemas = list(filter(self._serving, schemas)) or settled or schemas
        if not schemas:
            return None
        newest, *others = sorted(schemas, key=lambda schema: -schema.since_version)
        return Node(newest, opset, None if opset else self._older(newest, others))

    def _older(self, newest: Any, others: list[Any]) -> dict[str, Any]:
        """Providers lag behind the CPU's, mostly by versions that only add dtypes."""
        found: dict[str, Any] = {}
        for schema in (newest, *others):
            if _slots(schema) == _slots(newest) and set(schema.attributes) <= set(
                newest.attributes
            ):
                for kernel in self._serving(schema):
                    found.setdefault(kernel.provider, schema)
        return found

    def kernel_name(self, op: object) -> str:
        """Empty for a model, and for an older version of an operator, which is another kernel."""
        if not isinstance(op, Node):
            return ""
        name = ".".join(filter(None, (op.schema.domain, op.name)))
        usual = self.operator(name)
        return name if usual and usual.schema.since_version == op.schema.since_version else ""

    def table(self, provider: str) -> dict[str, set[str]]:
        nodes = {name: self.operator(name) for name in self.names()}
        return {
            name: self.dtypes(name, provider)
            for name, node in nodes.items()
            if node
            and any(
                kernel.provider == provider for kernel in self._serving(node.schema_on(provider))
            )
        }

    def _serving(self, schema: Any) -> list[KernelRow]:
        kernels = self._kernels[schema.domain, schema.name]
        return [kernel for kernel in kernels if kernel.serves(schema.since_version)]

    def dtypes(self, name: str, provider: str) -> set[str]:
        node = self.operator(name)
        if node is None:
            return set()
        schema = node.schema_on(provider)
        parameter = _leading_parameter(schema)
        allowed, kernels = _names(parameter.types), self._serving(schema)
        # A provider that compiles whole graphs registers no more than copies.
        has_table = any(kernel.provider == provider for kernel in self._kernels["", "Relu"])
        # An operator that has no kernel anywhere runs as the operators of its function body.
        if not (has_table and kernels):
            return set([dtype for dtype in _LIKELY_DTYPES if dtype in allowed][:1]) or allowed
        return allowed.intersection(
            dtype
            for kernel in kernels
            if kernel.provider == provider
            for dtype in _names(kernel.types.get(parameter.typeStr, parameter.types))
        )


def _slots(schema: Any) -> list[str]:
    return [parameter.name for parameter in (*schema.inputs, *schema.outputs)]


def _leading_parameter(schema: Any) -> Any:
    """The one whose type is the case's dtype: the first that has a choice, as `X` of `Where`."""
    parameters = [*schema.inputs, *schema.outputs]
    return next((p for p in parameters if len(p.types) > 1), parameters[0])


def _names(onnx_types: Iterable[str]) -> set[str]:
    return set(filter(None, map(dtype_name, onnx_types)))
