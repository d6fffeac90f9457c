"""An operator of Paddle's registry, run by slots on a scope."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle
from paddle.base import core

from pytest_opverify.backends.paddle import state, tensors
from pytest_opverify.backends.paddle.attributes import set_attribute
from pytest_opverify.backends.paddle.fallback import UNHEARD
from pytest_opverify.core.names import EAGER
from pytest_opverify.core.scope import Scope
from pytest_opverify.core.slots import Binding, Slot, names_in
from pytest_opverify.core.store import Store

__tracebackhide__ = True

# Every operator has these for Paddle's own book-keeping.
_INTERNAL_ATTRS = frozenset(
    ("op_role", "op_role_var", "op_namescope", "op_callstack", "op_device", "with_quant_attr")
)

Names = dict[str, list[str]]


class RegistryOperator:
    def __init__(self, proto: Any) -> None:
        self.name: str = proto.type
        self.inputs = tuple(
            Slot(slot.name, not slot.dispensable, slot.duplicable) for slot in proto.inputs
        )
        self.outputs = tuple(
            Slot(slot.name, not (slot.dispensable or slot.intermediate), slot.duplicable)
            for slot in proto.outputs
        )
        # The kernel writes these whether or not the test wants them.
        self._scratch = [s.name for s in proto.outputs if s.intermediate and not s.dispensable]
        self._attr_kinds: dict[str, str | None] = {
            attr.name: core.AttrType(attr.type).name
            for attr in proto.attrs
            if attr.name not in _INTERNAL_ATTRS
        }
        for name in sorted(core.get_op_extra_attrs(self.name)):
            self._attr_kinds.setdefault(name, None)
        defaults = core.get_op_attrs_default_value(self.name.encode())
        self.attrs = tuple(
            Slot(name, required=kind is not None and name not in defaults)
            for name, kind in self._attr_kinds.items()
        )

    def run(
        self, scope: Scope, mode: str, inputs: Binding, outputs: Binding, attrs: Mapping[str, Any]
    ) -> None:
        scratch = {slot: f"{slot}@opverify" for slot in self._scratch if slot not in outputs}
        desc = core.OpDesc()
        desc.set_type(self.name)
        for slot in self.inputs:
            desc.set_input(slot.name, names_in(inputs.get(slot.name, [])))
        for slot in self.outputs:
            desc.set_output(slot.name, names_in({**scratch, **outputs}.get(slot.name, [])))
        for name, value in attrs.items():
            set_attribute(desc, name, self._attr_kinds[name], value)
        desc.check_attrs()

        created = [name for name in dict.fromkeys(desc.output_arg_names()) if name not in scope]
        for name in created:
            scope.native.var(name).get_tensor()
        try:
            with state.switched_to(scope.place, mode):
                (_run_at_once if mode == EAGER else _run_as_program)(desc, scope)
        except BaseException:
            scope.native.erase(created)
            raise
        scope.native.erase(list(scratch.values()))
        if scope.place.kind != "cpu":
            self._check_places(scope, [n for names in outputs.values() for n in names_in(names)])

    def _check_places(self, scope: Scope, outputs: list[str]) -> None:
        """On this route a kernel that fell back leaves its results on the CPU."""
        scope.place._evidence.doubts.discard(UNHEARD)
        stores = [(scope._home(name)._store, name) for name in outputs]
        found = [tensors.place_of(s.get(name)) for s, name in stores if not s.is_array(name)]
        # All of them, since a device's kernel may keep a seed or a counter on the CPU.
        on_cpu = [place.is_cpu_place() for place in found if place is not None]
        if on_cpu and all(on_cpu):
            scope.place.report_fallback(f"{self.name} ran on the CPU")


def _run_at_once(desc: Any, scope: Scope) -> None:
    core.Operator.create(desc.serialize_to_string()).run(scope.native, scope.place.native)


def _run_as_program(desc: Any, scope: Scope) -> None:
    """Only a program in the old IR can hold an operator by its registry name."""
    place = scope.place
    owners = {
        name: scope._home(name)._store
        for name in (*desc.input_arg_names(), *desc.output_arg_names())
    }
    # The executor puts variables in the root of a scope tree, so it gets a tree of its own.
    work = place._backend._new_store(place)
    try:
        with state.isolated(place), paddle.pir_utils.OldIrGuard():
            program = paddle.static.Program()
            block = program.global_block()
            for name, store in owners.items():
                _declare(block, name, store)
                _hand_over(name, store, work)
            added = block.desc.append_op()
            added.copy_from(desc)
            added.infer_var_type(block.desc)
            added.infer_shape(block.desc)
            block._sync_with_cpp()
            paddle.static.Executor(place.native).run(program, scope=work.native)
        for name in desc.output_arg_names():
            _hand_over(name, work, owners[name])
    finally:
        work.native.erase(work.names())


def _declare(block: Any, name: str, store: Store) -> None:
    kinds, value = core.VarDesc.VarType, store.get(name)
    is_array = store.is_array(name)
    sample = (value[0] if len(value) else None) if is_array else value
    form = {}
    if sample is not None and tensors.holds_data(sample):
        form = {"shape": sample.shape(), "dtype": sample._dtype()}
    kind = kinds.DENSE_TENSOR_ARRAY if is_array else kinds.DENSE_TENSOR
    block.create_var(name=name, type=kind, persistable=True, **form)


def _hand_over(name: str, source: Store, target: Store) -> None:
    value = source.get(name)
    if source.is_array(name):
        target.set_array(name, [tensors.shared(value[i]) for i in range(len(value))])
    else:
        target.set(name, value)
