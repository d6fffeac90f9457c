"""The routes through a test's `python_api`: in dygraph, in a static program, and decomposed.

A test gives its data by the registry's slots, and the function takes parameters. The kernel's
signature lists the slots in the kernel's order, and the parameters take them in that order. Tests
have wrappers that are written to this rule, so it is kept with its quirks.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import paddle
from paddle.base import core, framework

from pytest_opverify.backends.paddle import tensors
from pytest_opverify.backends.paddle.registry import program_operators
from pytest_opverify.backends.paddle.runtime import differentiate, is_symbol
from pytest_opverify.core.backend import Place
from pytest_opverify.core.dtypes import Array, is_inexact
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.names import EAGER
from pytest_opverify.core.run import current_run
from pytest_opverify.core.slots import names_in
from pytest_opverify.core.trees import leaves
from pytest_opverify.legacy.call import Call
from pytest_opverify.legacy.routes import Output, Rerun, results

__tracebackhide__ = True


@dataclass(frozen=True)
class Signature:
    """The slots and attributes of a kernel, in its own order."""

    inputs: Sequence[str]
    attrs: Sequence[str]
    outputs: Sequence[str]


def signature_of(call: Call) -> Signature | None:
    """None for an operator of the registry that has a kernel of the oldest kind."""
    if call.operator is None:
        return Signature([*call.inputs.binding], [*call.given], [*call.outputs.binding])
    proto = framework.OpProtoHolder.instance().get_op_proto(call.name)
    with paddle.base.dygraph.guard(core.CPUPlace()), contextlib.suppress(RuntimeError):
        given = {name: _spelled(value) for name, value in call.given.items()}
        attrs = framework.canonicalize_attrs(given, proto)
        # Which slots are filled decides the signature, and their data does not.
        tensor = paddle.empty([1])
        inputs, outputs = (
            {slot: [tensor] * len(names_in(names)) for slot, names in side.binding.items()}
            for side in (call.inputs, call.outputs)
        )
        tracer = framework._dygraph_tracer()
        found = tracer._get_kernel_signature(call.name, inputs, outputs, attrs)
        return Signature(*found) if any(found) else None
    return None


def _spelled(value: Any) -> Any:
    """A dtype as the old harness passes it in the current mode. Anything else as it is."""
    if not isinstance(value, (core.DataType, core.VarDesc.VarType)):
        return value
    return (tensors.data_type if framework.in_pir_mode() else tensors.var_type)(value)


_ABSENT = Parameter.empty
# These use up one of the kernel's arguments, and take the attribute of their own name instead.
_BY_OWN_NAME = ("name", "dtype", "out", "output")


def arguments(
    function: Callable[..., Any], call: Call, signature: Signature, values: Mapping[str, Any]
) -> list[Any]:
    """`values` has a tensor for each input variable."""
    known = dict(call.given)
    for slot, names in call.inputs.binding.items():
        found = [values[name] for name in names_in(names)]
        known.setdefault(slot, found[0] if len(found) == 1 else found)
    waiting = [known.get(name, _ABSENT) for name in (*signature.inputs, *signature.attrs)]
    try:
        every = inspect.signature(function).parameters.values()
    except ValueError:  # A native function, which takes what its kernel takes.
        while waiting and waiting[-1] is _ABSENT:
            waiting.pop()
        return [None if value is _ABSENT else value for value in waiting]
    parameters = [p for p in every if p.kind <= p.POSITIONAL_OR_KEYWORD and p.name != "self"]
    if not parameters:
        return [value for value in waiting if value is not _ABSENT]
    if call.operator is None:
        given = _by_name(parameters, known)
    else:
        waiting += [known.get(p.name, _ABSENT) for p in parameters[len(waiting) :]]
        given = [
            known.get(p.name, _ABSENT) if p.name in _BY_OWN_NAME else value
            for p, value in zip(parameters, waiting, strict=False)
        ]
    for parameter, value in zip(parameters, given, strict=True):
        if value is _ABSENT and parameter.default is _ABSENT:
            raise UsageError(
                f"{call.name}: self.inputs and self.attrs have nothing for the parameter "
                f"{parameter.name!r} of python_api. The kernel takes "
                f"{', '.join([*signature.inputs, *signature.attrs])}, in this order."
            )
    return [p.default if v is _ABSENT else v for p, v in zip(parameters, given, strict=True)]


def _by_name(parameters: Sequence[Parameter], known: Mapping[str, Any]) -> list[Any]:
    """Without a kernel signature: by name, and the tensors that no name fits in their order."""

    def plain(name: str) -> str:
        return name.lower().replace("_", "")

    left = {plain(name): value for name, value in known.items()}
    given = [left.pop(plain(parameter.name), _ABSENT) for parameter in parameters]
    rest = iter(sorted(left.values(), key=lambda value: not any(map(_is_tensor, leaves(value)))))
    return [next(rest, _ABSENT) if value is _ABSENT else value for value in given]


def _is_tensor(value: object) -> bool:
    return is_symbol(value) or isinstance(value, paddle.Tensor)


def prim_switches() -> tuple[bool, ...]:
    """Those for the forward, a program's backward and dygraph's. They are no flags."""
    getters = (core._is_fwd_prim_enabled, core._is_bwd_prim_enabled, core._is_eager_prim_enabled)
    return tuple(bool(getter()) for getter in getters)


def set_prim_switches(forward: bool, backward: bool, eager: bool) -> None:
    core._set_prim_forward_enabled(forward)
    core._set_prim_backward_enabled(backward)
    core.set_prim_eager_enabled(eager)


@contextlib.contextmanager
def decomposing(forward: bool, backward: bool, eager: bool) -> Iterator[None]:
    before = prim_switches()
    set_prim_switches(forward, backward, eager)
    try:
        yield
    finally:
        set_prim_switches(*before)


@dataclass(frozen=True)
class Decomposition:
    """Which of an operator's halves Paddle is to replace with its primitive operators."""

    forward: bool
    backward: bool

    @contextlib.contextmanager
    def switched_on(self) -> Iterator[None]:
        is_eager = paddle.in_dynamic_mode()
        with decomposing(self.forward, self.backward and not is_eager, self.backward and is_eager):
            core._clear_prim_vjp_skip_default_ops()  # Paddle turns some rules off by default.
            try:
                yield
            finally:
                core._check_and_set_prim_vjp_skip_default_ops()

    def of_outputs(self, outputs: list[Any], is_due: bool) -> list[Any]:
        if not self.forward or paddle.in_dynamic_mode():
            return outputs
        program, before = paddle.static.default_main_program(), program_operators()
        if framework.in_pir_mode():
            outputs = paddle.decomposition.decompose(program, outputs)
        else:
            paddle.incubate.autograd.primapi.to_prim(program.blocks)
        # A function may return its input as it is, as dropout does at a rate of 0.
        if is_due and set(before) - {"pd_op.data"} and program_operators() == before:
            raise AssertionError(f"Paddle has decomposed none of {', '.join(before)}.")
        return outputs

    def check_backward(self, operator: str) -> None:
        if not self.backward or paddle.in_dynamic_mode():
            return
        left = [name for name in program_operators() if name.endswith("_grad")]
        # The old IR keeps the gradient operators of its primitives.
        if f"{operator}_grad" in left or (left and framework.in_pir_mode() and not self.forward):
            raise AssertionError(f"Paddle has not decomposed {', '.join(left)}.")


@dataclass(frozen=True)
class ByFunction:
    function: Callable[..., Any]
    signature: Signature
    """Its outputs name what the function returns, by slots or by variables."""
    name: str = "dygraph"
    mode: str = EAGER
    is_old_ir: bool = False
    infers_symbols: bool = False
    """Also hold the shapes that Paddle's compiler would infer against the real ones."""
    knows_shapes: bool = False
    """Then a wrong declaration is a failure."""
    decomposition: Decomposition | None = None
    is_public: bool = False
    """The function is Paddle's own and no wrapper, so it may return fewer outputs."""

    def run(self, call: Call, place: Place, names: Sequence[str]) -> dict[str, Output]:
        symbolic: dict[str, Any] = {}

        def forward(values: dict[str, Any]) -> dict[str, Any]:
            found = self._outputs(call, values, must_decompose=True)
            # What the public function returns is compared with itself, so all of it counts.
            found = found if self.is_public else {n: found[n] for n in names if n in found}
            found = {name: value if _is_written(value) else None for name, value in found.items()}
            if self.infers_symbols:
                symbolic.update(_symbolic_shapes(found))
            return found

        arrays = self._on(place, forward, call.inputs.values)
        for name, inferred in symbolic.items():
            array = arrays[name]
            data = array.ravel().tolist() if array.dtype.kind == "i" else []
            try:
                is_right = inferred.is_equal(list(array.shape), data)
            except ValueError:
                current_run().unhonoured.add("check_symbol_infer: the shape depends on the data")
                continue
            if not is_right:
                raise AssertionError(
                    f"the symbolic shape or data that Paddle infers for {name} is not that of the "
                    f"result, which has the shape {array.shape} (check_symbol_infer)."
                )
        return {name: Output(array) for name, array in arrays.items()}

    def gradients(
        self,
        call: Call,
        place: Place,
        wanted: Sequence[str],
        incoming: Mapping[str, Array],
        no_grad: Collection[str],
    ) -> list[Array | None]:
        # As in the old harness, `no_grad` is for the registry's routes alone. In dygraph, some
        # kernels crash unless every gradient is asked for.
        floating = [name for name, array in call.inputs.values.items() if is_inexact(array.dtype)]
        free = [*dict.fromkeys([*wanted, *floating])]
        asked = free if self.mode == EAGER else free[: len(set(wanted))]

        def backward(values: dict[str, Any], seeds: dict[str, Any]) -> list[Any]:
            for name in free:
                values[name].stop_gradient = False
            found = self._outputs(call, values, must_decompose=False)
            for name in (name for name in seeds if found.get(name) is None):
                raise AssertionError(f"it does not return the output {name!r}.")
            outputs = [found[name] for name in seeds]
            shapes = [list(output.shape) for output in outputs]
            if self.mode != EAGER and shapes != [list(seed.shape) for seed in seeds.values()]:
                shapes = [list(array.shape) for array in results(self, call, place, [*seeds])]
            fitted = list(map(_fitted, seeds.values(), outputs, shapes, seeds))
            if self.is_old_ir and shapes == [list(output.shape) for output in outputs]:
                # There some rules lose an incoming gradient that is fed.
                outputs = [output * seed for output, seed in zip(outputs, fitted, strict=True)]
                fitted = [None] * len(outputs)
            gradients = differentiate(lambda *_: outputs, [values[name] for name in asked], fitted)
            if self.decomposition:
                self.decomposition.check_backward(call.name)
            by_name = dict(zip(asked, gradients, strict=True))
            return [by_name[name] if _is_written(by_name[name]) else None for name in wanted]

        return list(self._on(place, backward, call.inputs.values, dict(incoming)))

    @contextlib.contextmanager
    def repeated(self, call: Call, place: Place, names: Sequence[str]) -> Iterator[Rerun]:
        yield lambda **values: results(self, call.with_inputs(values), place, names)

    def _on(self, place: Place, function: Callable[..., Any], *args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if self.mode != EAGER:
                guards = paddle.pir_utils
                stack.enter_context(guards.OldIrGuard() if self.is_old_ir else guards.IrGuard())

            def entered(*args: Any) -> Any:
                if self.decomposition:
                    stack.enter_context(self.decomposition.switched_on())
                return function(*args)

            return place._backend.call(entered, args, {}, place, self.mode)

    def _outputs(self, call: Call, values: dict[str, Any], must_decompose: bool) -> dict[str, Any]:
        """By the test's names for them."""
        for name, lod in call.inputs.lods.items() if self.mode == EAGER else ():
            values[name].get_tensor().set_recursive_sequence_lengths(lod)
        function, place = self.function, current_run().place
        if call.operator is None and place is not None:
            # Only its name says which kernel this is, so the coverage asks what has really run.
            function = place._backend.bind_function(function, place, self.mode)
        returned = function(*map(_spelled, arguments(self.function, call, self.signature, values)))
        parts = list(returned) if isinstance(returned, (list, tuple)) else [returned]
        slots = self.signature.outputs
        if len(slots) == 1 and len(parts) != 1:
            parts = [parts]
        found: dict[str, Any] = {}
        for position, part in enumerate(parts):
            slot = slots[position] if position < len(slots) else f"output {position}"
            names = names_in(call.outputs.binding.get(slot, slot))
            items = leaves(part) or [None]
            if len(items) != len(names) and slot in call.outputs.binding and len(names) > 1:
                raise AssertionError(f"it returns {len(items)} of {slot}, expected {len(names)}.")
            extra = (f"{slot}[{index}]" for index in range(len(names), len(items)))
            found.update(zip((*names, *extra), items, strict=False))
        for slot in () if self.is_public else slots[len(parts) :]:
            found.update(dict.fromkeys(names_in(call.outputs.binding.get(slot, slot))))
        if self.decomposition:
            live = [name for name, value in found.items() if _is_written(value)]
            outputs = self.decomposition.of_outputs([found[n] for n in live], must_decompose)
            found.update(zip(live, outputs, strict=True))
        return found


def _is_written(value: Any) -> bool:
    if isinstance(value, paddle.pir.Value):
        return bool(value.initialized())
    if not is_symbol(value) and isinstance(value, paddle.Tensor) and value.is_dense():
        return tensors.holds_data(value.get_tensor())
    return value is not None


def _fitted(seed: Any, output: Any, real: Sequence[int], name: str) -> Any:
    """`output` has the shape `real`, whatever a program declares for it."""
    if list(real) != list(seed.shape):
        # The function may give one element another shape than the registry does.
        if {*real, *seed.shape} != {1}:
            raise AssertionError(f"{name} has shape {tuple(real)}, expected {tuple(seed.shape)}.")
        seed = seed.reshape(list(real))
    seed = seed if seed.dtype == output.dtype else seed.astype(output.dtype)
    if list(output.shape) != list(real):
        seed = paddle.assign(seed)
        if isinstance(seed, paddle.pir.Value):
            seed.set_type(output.type())
        else:
            seed.desc.set_shape(output.shape)
    return seed


def _symbolic_shapes(outputs: Mapping[str, Any]) -> dict[str, Any]:
    pir, program = paddle.base.libpaddle.pir, paddle.static.default_main_program()
    run = current_run()
    if not pir.all_ops_defined_symbol_infer(program):
        run.unhonoured.add("check_symbol_infer: Paddle has no symbolic rule for the operator")
        return {}
    run.routes.add("symbolic shapes")
    analysis = pir.get_shape_constraint_ir_analysis(program)
    values = {name: v for name, v in outputs.items() if is_symbol(v) and v.is_dense_tensor_type()}
    return {name: analysis.get_shape_or_data_for_var(value) for name, value in values.items()}
