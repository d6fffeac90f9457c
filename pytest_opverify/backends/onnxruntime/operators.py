"""Runs an ONNX operator, as a model of one node, or a model file, on a scope's `OrtValue`s."""

from __future__ import annotations

import ctypes
import random
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from pytest_opverify.backends.onnxruntime.providers import CPU, CUDA
from pytest_opverify.core.arrays import plain_copy
from pytest_opverify.core.backend import Place
from pytest_opverify.core.dtypes import NUMPY_NAMES, Array, is_dtype, parse_dtype
from pytest_opverify.core.errors import UsageError, describe
from pytest_opverify.core.scope import Scope
from pytest_opverify.core.slots import Binding, Slot, check_names, names_in

__tracebackhide__ = True


# From our name to ONNX's. Left out: strings, complex, and types of less than a byte.
_ONNX_NAMES = {
    **{name: name for name in (*NUMPY_NAMES, "bfloat16") if "complex" not in name},
    "float32": "float",
    "float64": "double",
    **{f"float8_{form}": f"float8{form}" for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
}
_OUR_NAMES = {theirs: ours for ours, theirs in _ONNX_NAMES.items()}


def element_type(dtype: object) -> int:
    name = parse_dtype(dtype).name
    if name not in _ONNX_NAMES:
        raise UsageError(f"ONNX Runtime takes no {name} tensor. Leave it out of the case's dtypes.")
    return int(getattr(TensorProto, _ONNX_NAMES[name].upper()))


def dtype_name(onnx_type: str) -> str | None:
    """Our name for the elements of a type such as "tensor(float)" or "seq(tensor(float))"."""
    inner = re.search(r"tensor\((\w+)\)", onnx_type.lower())
    return _OUR_NAMES.get(inner[1]) if inner else None


def is_tensor(value: object) -> bool:
    return isinstance(value, onnxruntime.OrtValue)


def from_array(array: Array) -> Any:
    element = element_type(array.dtype)
    array = plain_copy(array)
    if array.dtype.name in NUMPY_NAMES:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    bits = array.view(f"uint{8 * array.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element)


def to_array(value: Any) -> Array:
    name = dtype_name(value.data_type())
    if name is None or name in NUMPY_NAMES:
        return np.array(value.numpy())
    # `numpy` refuses the ml_dtypes types.
    array = np.empty(value.shape(), parse_dtype(name))
    if value.device_name() != "cpu":
        raise UsageError(f"a {name} OrtValue can be read only from the host. Bind it to the CPU.")
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


NO_SESSION = "only an operator or a model that op_case names is known to run on the provider"


def stored(scope: Scope, name: str) -> Any:
    """The variable's `OrtValue`, or a list of them."""
    return scope.store_of(name).get(name)


def run_model(
    model: bytes | str,
    title: str,
    scope: Scope,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    optimize: bool,
) -> None:
    """`inputs` and `outputs` map the graph's names to those of variables."""
    session = _open(model, title, scope.place, optimize)
    feed = {name: stored(scope, variable) for name, variable in inputs.items()}
    types = [value.type for value in (*session.get_inputs(), *session.get_outputs())]
    if all(kind.startswith("tensor") for kind in types):
        results = session.run_with_ort_values(list(outputs), feed)
    else:
        # Sequences pass only as NumPy arrays, and then nothing can be in an ml_dtypes type.
        arrays = {name: scope[variable] for name, variable in inputs.items()}
        results = session.run(
            list(outputs),
            {name: list(x) if isinstance(feed[name], list) else x for name, x in arrays.items()},
        )
    for variable, result in zip(outputs.values(), results, strict=True):
        # A copy, since a result may lie in memory of the session or of an input.
        scope.write(variable, to_array(result) if is_tensor(result) else result)
    scope.place.remove_doubt(NO_SESSION)


# A session starts its generators from the global seed, and each of our calls opens a session. With
# one seed for all, RandomUniform would give the same values in every call.
_SESSION_SEEDS = random.Random()


def seed_sessions(seed: int) -> None:
    _SESSION_SEEDS.seed(seed)
    _next_seed()  # For a session that the test opens itself.


def _next_seed() -> None:
    onnxruntime.set_seed(_SESSION_SEEDS.getrandbits(31))


def random_tensor(size: int) -> Any:
    """Drawn on the CPU, since the seed is the same for all providers."""
    node = helper.make_node("RandomUniform", [], ["y"], shape=[size])
    graph = helper.make_graph([node], "draw", [], [helper.make_empty_tensor_value_info("y")])
    opsets = [helper.make_opsetid("", _COMPANION_OPSET)]
    ir_version = helper.find_min_ir_version_for(opsets)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[CPU])
    return from_array(session.run(None, {})[0])


def _open(model: bytes | str, title: str, place: Place, optimize: bool) -> Any:
    _next_seed()
    provider, options = place.native
    if provider == CUDA:
        options = {**options, "use_tf32": str(int(place.allow_tf32))}

    def start(strict: bool) -> Any:
        settings = onnxruntime.SessionOptions()
        if not optimize:
            settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(strict)))
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        # With `enable_fallback`, the Python layer answers an error by trying the CPU.
        session = onnxruntime.InferenceSession(
            model, settings, providers=[(provider, options)], enable_fallback=False
        )
        session.disable_fallback()
        return session

    if provider == CPU:
        return start(strict=False)
    try:
        session = start(strict=True)
    except Exception as error:
        if "fallback to CPU EP" not in str(error):
            raise
    else:
        if provider in session.get_providers():
            return session
    session = start(strict=False)
    place.report_fallback(f"{_left_to_the_cpu(session) or title} ran on the CPU, not on {provider}")
    return session


def _left_to_the_cpu(session: Any) -> str:
    """Older releases do not tell."""
    parts: list[Any] = getattr(session, "get_provider_graph_assignment_info", list)()
    nodes = [node for part in parts if part.ep_name == CPU for node in part.get_nodes()]
    return ", ".join(sorted({node.op_type for node in nodes}))


# ONNX Runtime loads nothing older without a warning.
_OLDEST_OPSET = 7
# Other domains' operators may expand into standard ones. This opset also admits float8 tensors.
_COMPANION_OPSET = 19


class Node:
    """One ONNX operator, run as a model of a single node."""

    def __init__(
        self, schema: Any, opset: int | None = None, older: Mapping[str, Any] | None = None
    ) -> None:
        """`older` has the schema for each provider that lacks this version and has another."""
        self.name: str = schema.name
        self.schema, self._older = schema, older or {}
        self.inputs = tuple(map(_slot, schema.inputs))
        self.outputs = tuple(map(_slot, schema.outputs))
        self.attrs = tuple(Slot(name, a.required) for name, a in sorted(schema.attributes.items()))
        least = 1 if schema.domain else _OLDEST_OPSET
        self._opsets = {
            "": _COMPANION_OPSET,
            schema.domain: opset or max(schema.since_version, least),
        }

    def schema_on(self, provider: str) -> Any:
        return self._older.get(provider, self.schema)

    def run(
        self, scope: Scope, mode: str, inputs: Binding, outputs: Binding, attrs: Mapping[str, Any]
    ) -> None:
        provider = scope.place.native[0]
        if (schema := self.schema_on(provider)) is not self.schema:
            older, given = Node(schema), {k: v for k, v in attrs.items() if v is not None}
            title = f"{self.name}-{schema.since_version}, the newest on {provider}"
            check_names(title, "attribute", older.attrs, given)
            return older.run(scope, mode, inputs, outputs, given)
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

    def for_script(self, place: Place) -> dict[str, Any]:
        node = (
            Node(schema) if (schema := self.schema_on(place.native[0])) is not self.schema else self
        )
        kinds = {name: int(attribute.type) for name, attribute in schema.attributes.items()}
        return {
            "provider": place.native,
            "domain": schema.domain,
            "opsets": node._opsets,
            "kinds": kinds,
        }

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
    dtypes = sorted(filter(None, map(dtype_name, types)))
    dtype = next((d for d in ("float32", "int64", *dtypes) if d in dtypes), "")
    required, on_demand = option != "Optional", option != "Single"
    return Slot(parameter.name, required, many, parameter.typeStr, dtype, on_demand)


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
        return element_type(value)
    if kind in (AttributeProto.INTS, AttributeProto.FLOATS, AttributeProto.STRINGS):
        items = value if isinstance(value, (list, tuple, range)) else [value]
        single = AttributeProto.AttributeType.Name(kind).removesuffix("S")
        return [_convert(item, getattr(AttributeProto, single)) for item in items]
    if kind == AttributeProto.INT and not isinstance(value, int):
        raise TypeError
    return float(value) if kind == AttributeProto.FLOAT and isinstance(value, int) else value


class ModelFile:
    """A model file as an operator. Its graph's inputs and outputs are the slots."""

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
    return dtype_name(f"tensor({onnx.TensorProto.DataType.Name(kind.tensor_type.elem_type)})")
