"""An operator of Paddle's registry, run by slots on a scope."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from pytest_opverify.backends.paddle import state, tensors
from pytest_opverify.backends.paddle.fallback import HOST_RESULTS, UNHEARD
from pytest_opverify.core.backend import Store
from pytest_opverify.core.dtypes import Array, is_dtype, parse_dtype
from pytest_opverify.core.errors import Unsupported, UsageError
from pytest_opverify.core.names import EAGER
from pytest_opverify.core.scope import Scope
from pytest_opverify.core.slots import Binding, Slot, names_in
from pytest_opverify.core.trees import leaves

__tracebackhide__ = True


# Every operator has these for Paddle's own book-keeping.
INTERNAL_ATTRS = frozenset(
    ("op_role", "op_role_var", "op_namescope", "op_callstack", "op_device", "with_quant_attr")
)

_GRAD = core.grad_var_suffix()
# Ends the name of an output that the test has not asked for.
_SPARE = "@opverify"
_KINDS = core.VarDesc.VarType
# An output starts out with these, which no operator declares, to show whether it declares any.
_NO_SHAPE, _NO_DTYPE = [-1] * 9, _KINDS.RAW

Declared = dict[str, tuple[list[int] | None, Any, Array]]
"""For each output of a program: its declared shape and dtype, and an array like the real one."""


class RegistryOperator:
    def __init__(self, proto: Any) -> None:
        self.name: str = proto.type
        self.inputs = tuple(
            Slot(slot.name, not slot.dispensable, slot.duplicable) for slot in proto.inputs
        )
        self.outputs = tuple(map(_output_slot, proto.outputs))
        # The kernel writes these whether or not the test wants them.
        self._scratch = [s.name for s in proto.outputs if s.intermediate and not s.dispensable]
        # The gradient may read any of these.
        self.intermediates = [slot.name for slot in proto.outputs if slot.intermediate]
        self._attr_kinds: dict[str, str | None] = {
            attr.name: core.AttrType(attr.type).name
            for attr in proto.attrs
            if attr.name not in INTERNAL_ATTRS
        }
        self.extra_attrs = sorted(core.get_op_extra_attrs(self.name))
        for name in self.extra_attrs:
            self._attr_kinds.setdefault(name, None)
        defaults = core.get_op_attrs_default_value(self.name.encode())
        self.attrs = tuple(
            Slot(
                name,
                required=kind is not None and name not in defaults,
                dtype="float32" if kind in ("FLOAT", "FLOATS") else "",
            )
            for name, kind in self._attr_kinds.items()
        )

    def run(
        self, scope: Scope, mode: str, inputs: Binding, outputs: Binding, attrs: Mapping[str, Any]
    ) -> None:
        scratch = spare_names(self._scratch, outputs)
        declared = _execute(self._describe(inputs, {**scratch, **outputs}, attrs), scope, mode)
        scope.native.erase(list(scratch.values()))
        _check_places(self.name, scope, [n for names in outputs.values() for n in names_in(names)])
        self._check_declared(declared, scope, inputs)

    def _check_declared(self, declared: Declared, scope: Scope, inputs: Binding) -> None:
        if not declared:
            return
        # A tensor such as `OutSize` overrules the attribute by which a program declares shapes.
        optional = leaves([inputs.get(slot.name, []) for slot in self.inputs if not slot.required])
        is_overruled = any(_may_be_sizes(scope.store_of(name).get(name)) for name in optional)
        for name, (shape, dtype, like) in declared.items():
            title = f"{name!r} of {self.name}"
            tensors.check_declared(title, None if is_overruled else shape, dtype, like)

    def prepared(self, inputs: Binding, outputs: Binding, attrs: Mapping[str, Any]) -> Any:
        """Paddle's own operator object, which runs again at next to no cost."""
        desc = self._describe(inputs, outputs, attrs)
        return core.Operator.create(desc.serialize_to_string())

    def run_backward(
        self,
        scope: Scope,
        mode: str,
        inputs: Binding,
        outputs: Binding,
        attrs: Mapping[str, Any],
        incoming: Mapping[str, str],
        wanted: Sequence[str],
    ) -> dict[str, str]:
        if not core.has_non_empty_grad_op_maker(self.name):
            raise Unsupported(f"Paddle's registry has no gradient operator for {self.name}")
        forward = self._describe(
            inputs, {**spare_names(self.intermediates, outputs), **outputs}, attrs
        )
        self._check_declared(_execute(forward, scope, mode), scope, inputs)
        unwanted = {name + _GRAD for name in forward.input_arg_names() if name not in wanted}
        steps = core.get_grad_op_desc(forward, unwanted, [])[0]
        for name, source in incoming.items():
            scope.store_of(name + _GRAD).set(name + _GRAD, scope.store_of(source).get(source))
        for step in steps:
            for name in step.input_arg_names():
                origin = name.removesuffix(_GRAD)
                if name not in scope and origin in scope and _holds_data(scope, origin):
                    scope[name] = np.zeros_like(scope[origin])  # An output that feeds nothing.
            step.check_attrs()
            # What it declares is void: a program declares each gradient like its variable.
            _execute(step, scope, mode)
            _check_places(step.type(), scope, [n for n in step.output_arg_names() if n in scope])
        found = {name: name + _GRAD for name in wanted if name + _GRAD in scope}
        return {name: gradient for name, gradient in found.items() if _holds_data(scope, gradient)}

    def _describe(self, inputs: Binding, outputs: Binding, attrs: Mapping[str, Any]) -> Any:
        desc = core.OpDesc()
        desc.set_type(self.name)
        for slot in self.inputs:
            desc.set_input(slot.name, names_in(inputs.get(slot.name, [])))
        for slot in self.outputs:
            desc.set_output(slot.name, names_in(outputs.get(slot.name, [])))
        for name, value in attrs.items():
            set_attribute(desc, name, self._attr_kinds[name], value)
        desc.check_attrs()
        return desc


def _output_slot(proto: Any) -> Slot:
    required, many = not (proto.dispensable or proto.intermediate), proto.duplicable
    return Slot(proto.name, required, many, on_demand=many or not required, has_gradient=required)


def spare_names(slots: Sequence[str], given: Binding) -> dict[str, str]:
    return {slot: slot + _SPARE for slot in slots if slot not in given}


def _holds_data(scope: Scope, name: str) -> bool:
    return tensors.holds_data(scope.store_of(name).get(name))


def _may_be_sizes(value: Any) -> bool:
    if not (isinstance(value, core.DenseTensor) and tensors.holds_data(value)):
        return False
    return len(value.shape()) <= 1 and tensors.dtype_name(value._dtype()) in ("int32", "int64")


def _variables(*names: str) -> list[str]:
    """Without the stand-in that a gradient operator has for a gradient that nobody wants."""
    return [name for name in dict.fromkeys(names) if name != core.empty_var_name()]


def _execute(desc: Any, scope: Scope, mode: str) -> Declared:
    created = [name for name in _variables(*desc.output_arg_names()) if name not in scope]
    try:
        program = _program_of(desc, scope)
        for name in set(_variables(*desc.output_arg_names())) - set(desc.input_arg_names()):
            _prepare(name, program.block(0).find_var(name.encode()).type(), scope.store_of(name))
        with state.switched_to(scope.place, mode):
            if mode != EAGER:
                return _run_as_program(program, scope)
            core.Operator.create(desc.serialize_to_string()).run(scope.native, scope.place.native)
            return {}
    except BaseException:
        scope.native.erase(created)
        raise


def _prepare(name: str, kind: Any, store: Store) -> None:
    """Make an output the kind of variable that its kernel writes. On another, Paddle crashes."""
    is_new, is_rows = name not in store.names(), kind == _KINDS.SELECTED_ROWS
    if is_new and kind == _KINDS.DENSE_TENSOR_ARRAY:
        store.set_array(name, [])
    elif is_new or isinstance(store.get(name), core.SelectedRows) != is_rows:
        store.erase(name)
        variable = store.native.var(name)
        (variable.get_selected_rows if is_rows else variable.get_tensor)()


def _program_of(desc: Any, scope: Scope) -> Any:
    """A program of that one operator, which has inferred the kinds of its outputs."""
    program, inputs = core.ProgramDesc(), _variables(*desc.input_arg_names())
    block = program.block(0)
    for name in _variables(*inputs, *desc.output_arg_names()):
        variable = block.var(name.encode())
        value = scope.store_of(name).get(name) if name in scope else core.DenseTensor()
        _declare(variable, value, name in inputs)
    # Operators such as `scale` infer nothing, and leave it to their caller to give `Out` X's kind.
    for source, out in zip(desc.inputs().get("X", ()), desc.outputs().get("Out", ()), strict=False):
        pair = [block.find_var(name.encode()) for name in _variables(source, out)]
        if out not in inputs and _KINDS.DENSE_TENSOR_ARRAY not in [v.type() for v in pair]:
            pair[-1].set_type(pair[0].type())
    added = block.append_op()
    added.copy_from(desc)
    added.infer_var_type(block)
    return program


def _check_places(operator: str, scope: Scope, outputs: list[str]) -> None:
    """On this route a kernel that fell back leaves its results on the CPU."""
    if scope.place.kind == "cpu":
        return
    scope.place.remove_doubt(UNHEARD)
    stores = [(scope.store_of(name), name) for name in outputs]
    if core._get_phi_kernel_name(operator) in HOST_RESULTS:
        # Right on the host, but a scope's variables are read from its place.
        for store, name in stores:
            store.set(name, tensors.moved(store.get(name), scope.place.native))
    found = [tensors.place_of(s.get(name)) for s, name in stores if not s.is_array(name)]
    # All of them, since a device's kernel may keep a seed or a counter on the CPU.
    on_cpu = [place.is_cpu_place() for place in found if place is not None]
    if on_cpu and all(on_cpu):
        scope.place.report_fallback(f"{operator} ran on the CPU")


def _run_as_program(described: Any, scope: Scope) -> Declared:
    """Only a program in the old IR can hold an operator by its registry name."""
    place, block = scope.place, described.block(0)
    desc = block.op(0)
    outputs = _variables(*desc.output_arg_names())
    owners = {name: scope.store_of(name) for name in _variables(*desc.input_arg_names(), *outputs)}
    # The executor puts variables in the root of a scope tree, so it gets a tree of its own.
    work = tensors.PaddleStore(place)
    try:
        with state.isolated(place), paddle.pir_utils.OldIrGuard():
            desc.infer_shape(block)
            declared = {name: _declared(block.find_var(name.encode())) for name in outputs}
            for name, store in owners.items():
                _hand_over(name, store, work)
            program = paddle.static.Program.parse_from_string(described.serialize_to_string())
            paddle.static.Executor(place.native).run(program, scope=work.native)
        found: Declared = {}
        for name in outputs:
            _hand_over(name, work, owners[name])
            value = work.get(name)
            is_dense = isinstance(value, core.DenseTensor) and tensors.holds_data(value)
            if is_dense and _SPARE not in name:
                like = np.broadcast_to(np.zeros((), parse_dtype(value._dtype())), value.shape())
                found[name] = (*declared[name], like)
        return found
    finally:
        work.native.erase(work.names())


def _declare(variable: Any, value: Any, is_input: bool) -> None:
    variable.set_persistable(True)
    sample = tensors.values_of(value)
    if isinstance(value, core.DenseTensor):
        variable.set_type(_KINDS.DENSE_TENSOR)
    elif isinstance(value, core.SelectedRows):
        variable.set_type(_KINDS.SELECTED_ROWS)
    else:
        variable.set_type(_KINDS.DENSE_TENSOR_ARRAY)
        sample = value[0] if len(value) else core.DenseTensor()
    if not (is_input and tensors.holds_data(sample)):
        variable.set_shape([] if is_input else _NO_SHAPE)
        variable.set_dtype(_KINDS.FP32 if is_input else _NO_DTYPE)
        return
    shape = sample.shape()
    if isinstance(value, core.SelectedRows):
        shape = [value.height(), *shape[1:]]
    elif levels := len(sample.lod()):
        # A program cannot know how many rows the sequences have, or how many there are.
        shape = [-1, *shape[1:]]
        variable.set_lod_level(levels)
    variable.set_shape(shape)
    variable.set_dtype(sample._dtype())


def _declared(variable: Any) -> tuple[list[int] | None, Any]:
    """Its shape and its dtype, each None if the operator has not set it."""
    if variable.type() != _KINDS.DENSE_TENSOR:
        return None, None
    shape, dtype = variable.shape(), variable.dtype()
    return None if shape == _NO_SHAPE else shape, None if dtype == _NO_DTYPE else dtype


def _hand_over(name: str, source: Store, target: Store) -> None:
    value = source.get(name)
    if source.is_array(name):
        target.set_array(name, [tensors.shared(value[i]) for i in range(len(value))])
    elif -1 not in tensors.values_of(value).shape():  # Or else it was declared, and never written.
        target.set(name, value)


def set_attribute(desc: Any, name: str, kind: str | None, value: Any) -> None:
    """Set it in its declared type. Paddle would infer one from the value, then fail to read it."""
    try:
        if isinstance(value, np.ndarray):
            value = value.ravel().tolist() if value.ndim else value.item()
        if kind is None or kind.removesuffix("S") not in _TYPES:
            desc._set_attr(name, value)
            return
        setter, convert = _TYPES[kind.removesuffix("S")]
        if kind.endswith("S"):
            items = value if isinstance(value, (list, tuple, range)) else [value]
            getattr(desc, f"_set_{setter}s_attr")(name, [convert(item) for item in items])
        else:
            getattr(desc, f"_set_{setter}_attr")(name, convert(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"{desc.type()}: the attribute {name!r} is of Paddle's type {kind}, "
            f"which cannot hold {value!r}."
        ) from (error if isinstance(error, UsageError) else None)


def _plain(value: Any, *allowed: type) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, allowed):
        raise TypeError
    return value


def _integer(value: Any) -> int:
    if isinstance(value, core.VarDesc.VarType):
        return int(value)
    # The registry stores a dtype as a VarType's number, which is not a DataType's.
    if is_dtype(value) or isinstance(value, (str, core.DataType)):
        return int(tensors.var_type(value))
    return int(_plain(value, numbers.Integral))


def _real(value: Any) -> float:
    return float(_plain(value, numbers.Real))


_TYPES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "BOOL": ("bool", lambda value: bool(_plain(value, numbers.Integral))),
    "INT": ("int32", _integer),
    "LONG": ("int64", _integer),
    "FLOAT": ("float32", _real),
    "FLOAT64": ("float64", _real),
    "STRING": ("str", lambda value: _plain(value, str)),
    "SCALAR": ("scalar", lambda value: core.Scalar(_plain(value, numbers.Number))),
}
