"""Operators that read and write named variables through slots, as Paddle's and ONNX's do.

Such an operator can be called like a function: `SlotCall` puts the arguments into a scope. A plain
function can be run by slots: `run_function` takes its parameters for them.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import inspect
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import rounded
from pytest_opverify.core.backend import Offsets, Place
from pytest_opverify.core.dtypes import Array, DType, is_inexact, kind_of, parse_dtype
from pytest_opverify.core.errors import Mendable, Unsupported, Unwritten, UsageError, unknown
from pytest_opverify.core.scope import Scope, TensorArray
from pytest_opverify.core.trees import leaves, map_leaves

__tracebackhide__ = True


Binding = dict[str, str | list[str]]
"""For each slot in use, the name of its variable, or the names in a list slot."""


@dataclass(frozen=True)
class Slot:
    name: str
    required: bool
    many: bool = False
    family: str = ""
    """Slots of one family hold one dtype."""
    dtype: str = ""
    """If set, it takes plain numbers too: in this dtype, unless its family has an array.

    For an attribute, the floating dtype in which the framework holds it."""
    on_demand: bool = False
    """An optional or list output that a check asks for as far as its expected values have it."""
    has_gradient: bool = True
    """False for an output that only serves the backward, as a mask or a saved mean does."""

    def __str__(self) -> str:
        notes = (["list"] if self.many else []) + ([] if self.required else ["optional"])
        return f"{self.name} ({', '.join(notes)})" if notes else self.name


class SlotOperator(Protocol):
    """An operator in a framework's registry."""

    name: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    attrs: tuple[Slot, ...]

    def run(
        self, scope: Scope, mode: str, inputs: Binding, outputs: Binding, attrs: Mapping[str, Any]
    ) -> None:
        """Run on arguments that have been checked against the slots."""


@runtime_checkable
class Differentiable(Protocol):
    """A slot operator whose framework has a gradient operator for it."""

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
        """Run forward and backward.

        `incoming` and the result map a variable to the one that holds its gradient. A `wanted`
        input that gets no gradient is left out.
        """


@runtime_checkable
class SupportsSlots(Protocol):
    """A backend whose registry has operators with slots, for `op.run`."""

    @abc.abstractmethod
    def slot_operator(self, name: str) -> SlotOperator | None: ...


@runtime_checkable
class SupportsModels(Protocol):
    """A backend that takes the path of a model file as the operator."""

    @abc.abstractmethod
    def model_operator(self, path: Path) -> SlotOperator: ...


def parse_binding(side: str, given: Mapping[str, Any] | None) -> Binding:
    """`inputs=` or `outputs=` as the user wrote it. A slot set to None is left out."""
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"op.run: {side}s is a dict from slot to variable name, not {given!r}.")
    binding: Binding = {}
    for slot, names in (given or {}).items():
        if isinstance(names, str):
            binding[slot] = names
        elif isinstance(names, (list, tuple)) and all(isinstance(name, str) for name in names):
            binding[slot] = list(names)
        elif names is not None:
            raise UsageError(
                f"op.run: the {side} slot {slot!r} takes a variable's name or a list of names. "
                f"Put the data in the scope first, as in scope['x'] = array, and pass 'x'."
            )
    return binding


def names_in(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def check_names(operator: str, what: str, slots: Sequence[Slot], given: Mapping[str, Any]) -> None:
    """Refuse a name that is not among `slots`, and a required one that is not given."""
    valid = [slot.name for slot in slots]
    for name in given:
        if name not in valid:
            raise UsageError(f"{operator}: {unknown(what, name, valid)}")
    missing = [repr(slot.name) for slot in slots if slot.required and slot.name not in given]
    if missing:
        raise UsageError(
            f"{operator}: missing the required {what} {', '.join(missing)}. "
            f"Its {what}s: {', '.join(map(str, slots))}."
        )


def check_variables(operator: str, scope: Scope, inputs: Binding) -> None:
    for slot, names in inputs.items():
        for name in names_in(names):
            if name not in scope:
                raise UsageError(
                    f"{operator}: in the input slot {slot!r}, {unknown('variable', name, scope)}"
                )


def check_call(
    operator: SlotOperator,
    scope: Scope,
    inputs: Binding,
    outputs: Binding,
    attrs: Mapping[str, Any],
) -> None:
    for side, slots, binding in (
        ("input", operator.inputs, inputs),
        ("output", operator.outputs, outputs),
    ):
        check_names(operator.name, f"{side} slot", slots, binding)
        for slot in slots:
            if slot.name in binding:
                _check_count(operator.name, side, slot, len(names_in(binding[slot.name])))
    check_names(operator.name, "attribute", operator.attrs, attrs)
    check_variables(operator.name, scope, inputs)


def _check_count(operator: str, side: str, slot: Slot, count: int) -> None:
    if (count > 1 and not slot.many) or (count == 0 and slot.required):
        takes = "one variable or more" if slot.many else "one variable"
        raise UsageError(f"{operator}: the {side} slot {slot.name!r} takes {takes}, not {count}.")


@contextlib.contextmanager
def slot_call(
    operator: SlotOperator,
    place: Place,
    mode: str,
    arguments: Arguments,
    expected: Any,
    offsets: Mapping[int, Offsets],
) -> Iterator[SlotCall]:
    scope = Scope(place)
    try:
        call = SlotCall(operator, scope, mode, arguments, expected)
        call.set_offsets(offsets)
        yield call
    finally:
        scope._clear()


class SlotCall:
    """Calls a slot operator like a function: arguments fill its inputs in order or by name."""

    def __init__(
        self, operator: SlotOperator, scope: Scope, mode: str, given: Arguments, expected: Any
    ) -> None:
        self._operator, self._scope, self._mode = operator, scope, mode
        # An object for each array, so that one which is passed twice has two variables.
        self._arguments = given.with_arrays(array.view() for array in given.arrays)
        values, self._attrs = _by_slot(operator, self._arguments)
        self._outputs, self._form = _outputs_for(operator, expected)
        self._variables: dict[int, str] = {}
        self._inputs: Binding = {
            slot.name: self._put(slot, _as_array(operator, slot, values))
            for slot in operator.inputs
            if values.get(slot.name) is not None
        }
        check_call(operator, scope, self._inputs, self._outputs, self._attrs)

    def set_offsets(self, offsets: Mapping[int, Offsets]) -> None:
        """By the index of the array."""
        for index, own in offsets.items():
            if name := self._variables.get(id(self._arguments.arrays[index])):
                self._scope.place._backend.set_offsets(self._scope.store_of(name).get(name), own)

    def run(self) -> Any:
        self._operator.run(self._scope, self._mode, self._inputs, self._outputs, self._attrs)
        return map_leaves(self._form, lambda name: name and self._output(name))

    def _output(self, name: str) -> Any:
        """Any but the first may be left empty, which passes only where the reference says None."""
        try:
            return _read(self._scope, name)
        except Unwritten:
            if name == leaves(self._outputs)[0]:
                raise
            return None

    def differentiate(
        self, wanted: Sequence[int], incoming: Mapping[int, Array]
    ) -> tuple[list[Array | None], list[Array]]:
        """The gradients of the `wanted` arrays, and the `incoming` ones, by output, afterwards."""
        operator, scope = self._operator, self._scope
        if not isinstance(operator, Differentiable):
            raise Unsupported(f"{scope.place.backend} has no gradients")
        sources = [self._variables.get(id(self._arguments.arrays[index])) for index in wanted]
        if None in sources:
            raise Mendable("an attribute or a tensor array has no gradient. Use no_grad=")
        outputs = leaves(self._form)
        seeds = {outputs[position]: f"incoming.{position}" for position in incoming}
        for name, array in zip(seeds.values(), incoming.values(), strict=True):
            scope[name] = array
        call = (self._inputs, self._outputs, self._attrs)
        found = operator.run_backward(scope, self._mode, *call, seeds, list(filter(None, sources)))
        gradients = [scope[found[name]] if name in found else None for name in sources]
        return gradients, [scope[name] for name in seeds.values()]

    def inputs_now(self) -> list[Array]:
        return [
            self._scope[self._variables[id(array)]] if id(array) in self._variables else array
            for array in self._arguments.arrays
        ]

    def _put(self, slot: Slot, value: Any) -> str | list[str]:
        is_list = isinstance(value, (list, tuple))
        if is_list and not slot.many:
            self._scope.tensor_array(slot.name, value)
            return slot.name
        binding = [f"{slot.name}[{i}]" for i in range(len(value))] if is_list else slot.name
        for name, item in zip(names_in(binding), value if is_list else [value], strict=True):
            self._scope[name] = item
            if any(item is array for array in self._arguments.arrays):
                self._variables[id(item)] = name
        return binding


Outputs = tuple[Binding, Any]
"""The variables of a call's outputs: by slot, and arranged as the result will be."""


def layout_of(operator: SlotOperator, place: Place, expected: Any) -> dict[str, Any]:
    """What a script must know to call the operator as a `SlotCall` does, in plain values."""
    outputs, form = _outputs_for(operator, expected)
    return {
        "name": operator.name,
        "inputs": [[slot.name, slot.many, slot.family, slot.dtype] for slot in operator.inputs],
        "outputs": {s.name: names_in(outputs.get(s.name, [])) for s in operator.outputs},
        "results": list(filter(None, leaves(form))),
        "more": getattr(operator, "for_script", lambda place: None)(place),
    }


def has_outputs_on_demand(operator: SlotOperator | None) -> bool:
    return operator is not None and any(slot.on_demand for slot in operator.outputs)


def outputs_without_gradient(operator: SlotOperator, result: Any) -> list[Any]:
    """Those among the leaves of a call's result."""
    by_name = result._asdict() if hasattr(result, "_fields") else result
    names = [slot.name for slot in operator.outputs if not slot.has_gradient]
    return leaves([by_name.get(name) for name in names]) if isinstance(by_name, dict) else []


def as_held(operator: SlotOperator, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """With the numbers of each attribute rounded to the dtype that the framework holds it in."""

    def held(value: Any, dtype: DType) -> Any:
        if isinstance(value, (np.ndarray, np.floating)):
            is_wider = kind_of(value.dtype) == "floating" and value.itemsize > dtype.itemsize
            return rounded(value, dtype) if is_wider else value  # type: ignore[arg-type]
        return float(rounded(np.array(value), dtype)) if isinstance(value, float) else value

    found = dict(attrs)
    for slot in operator.attrs:
        if slot.dtype and slot.name in attrs:
            convert = functools.partial(held, dtype=parse_dtype(slot.dtype))
            found[slot.name] = map_leaves(attrs[slot.name], convert)
    return found


def _outputs_for(operator: SlotOperator, expected: Any) -> Outputs:
    is_open = expected is not None and has_outputs_on_demand(operator)
    return _outputs_like(operator, expected) if is_open else _required_outputs(operator)


def _required_outputs(operator: SlotOperator) -> Outputs:
    slots = [slot for slot in operator.outputs if slot.required]
    if not slots or any(slot.many for slot in slots):
        other_way = " Or call op.check with `expect` or a `ref`, which then tells the number."
        raise UsageError(
            f"{operator.name}: the number of its outputs is not fixed, so name them: call "
            f"op.run(scope, ...) with the output slots {', '.join(map(str, operator.outputs))}."
            + (other_way if has_outputs_on_demand(operator) else "")
        )
    binding: Binding = {slot.name: f"{slot.name}.out" for slot in slots}
    names = list(binding.values())
    return binding, names[0] if len(names) == 1 else _named(slots, names)


def _outputs_like(operator: SlotOperator, expected: Any) -> Outputs:
    """One for each expected value, in the order of the slots or by their names. None skips one."""
    slots, binding = operator.outputs, Binding()
    by_name, required = {s.name: s for s in slots}, [s for s in slots if s.required]
    fields = getattr(expected, "_fields", ())
    is_several = isinstance(expected, (list, tuple))

    def bind(slot: Slot, value: Any) -> Any:
        if slot.many and isinstance(value, (list, tuple)):
            binding[slot.name] = [f"{slot.name}.out{i}" for i in range(len(value))]
        elif value is not None or (slot in required[1:] and not slot.many):
            binding[slot.name] = f"{slot.name}.out"
        return binding.get(slot.name)

    if isinstance(expected, Mapping):
        check_names(operator.name, "output slot", slots, expected)
        form: Any = {s.name: bind(s, expected[s.name]) for s in slots if s.name in expected}
    elif fields and by_name.keys() >= set(fields):
        named = [by_name[field] for field in fields]
        form = _named(named, list(map(bind, named, expected)))
    elif is_several and len(expected) == len(required) > 1 and not any(s.many for s in required):
        return _required_outputs(operator)  # Optional ones may lie between them.
    elif not is_several or (_is_literal(expected) and not slots[0].many):
        form = bind((required or slots)[0], expected)
    elif slots[-1].many and len(expected) >= len(slots):
        fixed = len(slots) - 1
        form = (*map(bind, slots[:fixed], expected), *bind(slots[-1], expected[fixed:]))
    elif len(expected) <= len(slots):
        form = _named(slots[: len(expected)], list(map(bind, slots, expected)))
    else:
        raise UsageError(
            f"{operator.name}: {len(expected)} outputs are expected, but its output slots are "
            f"{', '.join(map(str, slots))}. Correct the reference or `expect`."
        )
    if not binding:
        raise UsageError(f"{operator.name}: no output is expected, so there is nothing to compare.")
    return binding, form


def _named(slots: Sequence[Slot], values: Sequence[Any]) -> Any:
    return namedtuple("Outputs", [slot.name for slot in slots], rename=True)(*values)


def _is_literal(value: Any) -> bool:
    """Whether it is one array, written as a list of numbers."""
    return isinstance(value, list) and _is_plain(value)


def _is_plain(value: Any) -> bool:
    return all(type(leaf) in (bool, int, float) for leaf in leaves(value))


def _by_slot(operator: SlotOperator, given: Arguments) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values of the input slots, and the attributes."""
    slots, args = [slot.name for slot in operator.inputs], given.args
    if len(args) > len(slots) > 0 and operator.inputs[-1].many:
        args = (*args[: len(slots) - 1], list(args[len(slots) - 1 :]))
    if len(args) > len(slots):
        raise UsageError(
            f"{operator.name}: got {len(args)} inputs for the input slots "
            f"[{', '.join(map(str, operator.inputs))}]. Pass attributes by keyword."
        )
    values = dict(zip(slots, args, strict=False))
    for name in given.attrs.keys() & values.keys():
        raise UsageError(f"{operator.name}: the input slot {name!r} is given twice.")
    values.update((name, value) for name, value in given.attrs.items() if name in slots)
    return values, {name: value for name, value in given.attrs.items() if name not in slots}


def _as_array(operator: SlotOperator, slot: Slot, values: Mapping[str, Any]) -> Any:
    value = values[slot.name]
    if not (slot.dtype and _is_plain(value)):
        return value
    kin = [values.get(other.name) for other in operator.inputs if other.family == slot.family]
    dtype = next((x.dtype for x in leaves(kin) if hasattr(x, "dtype")), parse_dtype(slot.dtype))
    given = np.asarray(value)
    array = rounded(given, dtype)
    if not is_inexact(dtype) and array.tolist() != given.tolist():
        raise UsageError(f"{operator.name}: the input {slot.name!r} is {dtype}, so not {value!r}.")
    return array


CallOnPlace = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Runs a function on the place, from NumPy arguments to NumPy results."""


def run_function(
    name: str,
    function: Callable[..., Any],
    bound: Callable[..., Any],
    call: CallOnPlace,
    scope: Scope,
    inputs: Binding,
    outputs: Binding,
    attrs: Mapping[str, Any],
) -> None:
    """`bound` is what runs: `function` as the backend has fitted it to the place and mode."""
    parameters = _parameters(name, function, bound)
    for slot in inputs.keys() & attrs.keys():
        raise UsageError(f"{name}: {slot!r} is given both as an input slot and as an attribute.")
    if not outputs:
        raise UsageError(f"{name}: op.run needs an output slot, as in outputs={{'Out': 'y'}}.")
    # An output slot that is also a parameter is a buffer for the function to fill.
    by_name = {parameter.name: parameter for parameter in parameters}
    buffers: Binding = {
        slot: names
        for slot, names in outputs.items()
        if slot in by_name and all(variable in scope for variable in names_in(names))
    }
    _check(name, parameters, {**buffers, **inputs}, attrs)
    check_variables(name, scope, inputs)

    def with_buffers(**values: Any) -> tuple[Any, dict[str, Any]]:
        args, kwargs = _arrange(parameters, values)
        return bound(*args, **kwargs), {slot: values[slot] for slot in buffers}

    values = {slot: _read(scope, names) for slot, names in {**buffers, **inputs}.items()}
    returned, filled = call(with_buffers, (), {**values, **attrs})
    results = (
        filled
        if returned is None and buffers
        else _results_by_slot(name, returned, outputs, filled)
    )
    for slot, names in outputs.items():
        if slot not in results:
            raise UsageError(f"{name}: {unknown('output slot', slot, map(str, results))}")
        _write(name, scope, slot, names, results[slot])


def _parameters(
    name: str, function: Callable[..., Any], bound: Callable[..., Any]
) -> list[Parameter]:
    if isinstance(function, np.ufunc):
        # NumPy's documentation names them so; only recent releases let us ask.
        inputs = ["x"] if function.nin == 1 else [f"x{i + 1}" for i in range(function.nin)]
        options = ("out", "where", "casting", "order", "dtype", "axes", "axis", "keepdims")
        return [Parameter(slot, Parameter.POSITIONAL_ONLY) for slot in inputs] + [
            Parameter(option, Parameter.KEYWORD_ONLY, default=None) for option in options
        ]
    # torch's built-in functions show no signature, but take every argument by keyword.
    for candidate in (function, bound):
        with contextlib.suppress(TypeError, ValueError):
            return list(inspect.signature(candidate).parameters.values())
    raise UsageError(
        f"{name}: Python cannot see its parameters, so it has no slots. "
        "Wrap it in a function of your own, or call op(...) instead."
    )


def _check(
    name: str, parameters: list[Parameter], inputs: Binding, attrs: Mapping[str, Any]
) -> None:
    slots = [
        Slot(
            parameter.name,
            required=parameter.default is Parameter.empty
            and parameter.kind is not Parameter.VAR_POSITIONAL,
            many=parameter.kind is Parameter.VAR_POSITIONAL,
        )
        for parameter in parameters
        if parameter.kind is not Parameter.VAR_KEYWORD
    ]
    if len(slots) < len(parameters):
        named = {slot.name for slot in slots}
        slots += [Slot(extra, required=False) for extra in (*inputs, *attrs) if extra not in named]
    optional = [Slot(slot.name, required=False) for slot in slots if slot.name not in inputs]
    check_names(name, "attribute", optional, attrs)
    check_names(name, "input slot", [slot for slot in slots if slot.name not in attrs], inputs)


def _arrange(
    parameters: list[Parameter], values: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Positional and keyword arguments from values by name."""
    kwargs = dict(values)
    args: list[Any] = []
    for position, parameter in enumerate(parameters):
        needs_position = any(
            later.kind in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL)
            and later.name in values
            for later in parameters[position:]
        )
        if not needs_position:
            break
        value = kwargs.pop(parameter.name, parameter.default)
        if parameter.kind is Parameter.VAR_POSITIONAL and isinstance(value, (list, tuple)):
            args.extend(value)
        else:
            args.append(value)
    return args, kwargs


def _read(scope: Scope, names: str | list[str]) -> Any:
    if not isinstance(names, str):
        return [_read(scope, name) for name in names]
    value = scope[names]
    return list(value) if isinstance(value, TensorArray) else value


def _results_by_slot(
    name: str, returned: Any, outputs: Binding, filled: dict[str, Any]
) -> Mapping[str, Any]:
    """Share out what the function returned: a dict by key, a tuple in order."""
    if returned is None:
        raise UsageError(
            f"{name} returned nothing, and no output slot names one of its parameters and a "
            "variable that exists. Return the result, or pre-fill the output variable."
        )
    if isinstance(returned, Mapping):
        return {**filled, **returned}
    fields = getattr(returned, "_fields", ())
    if all(slot in fields for slot in outputs):
        return dict(zip(fields, returned, strict=True))
    if len(outputs) == 1:
        return dict.fromkeys(outputs, returned)
    results = returned if isinstance(returned, (list, tuple)) else [returned]
    for slots in (list(outputs), [slot for slot in outputs if slot not in filled]):
        if len(slots) == len(results):
            return {**filled, **dict(zip(slots, results, strict=True))}
    raise AssertionError(
        f"{name} returned {len(results)} outputs for the output slots {', '.join(outputs)}."
    )


def _write(name: str, scope: Scope, slot: str, names: str | list[str], value: Any) -> None:
    if isinstance(names, str):
        scope.write(names, value)
        return
    items = value if isinstance(value, (list, tuple)) else [value]
    if len(items) != len(names):
        raise AssertionError(
            f"{name} gave {len(items)} outputs for the {len(names)} variables of the slot {slot!r}."
        )
    for variable, item in zip(names, items, strict=True):
        scope.write(variable, item)
