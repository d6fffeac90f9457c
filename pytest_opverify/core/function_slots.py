"""`op.run` on a plain function, whose parameters are its slots."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

import numpy as np

from pytest_opverify.core.errors import UsageError, unknown
from pytest_opverify.core.scope import Scope, TensorArray
from pytest_opverify.core.slots import Binding, Slot, check_names, check_variables, names_in

__tracebackhide__ = True

Call = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Runs a function on the place, from NumPy arguments to NumPy results."""


def run_function(
    name: str,
    function: Callable[..., Any],
    bound: Callable[..., Any],
    call: Call,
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
    results = filled if returned is None and buffers else _by_slot(name, returned, outputs, filled)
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


def _by_slot(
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
        scope._write(names, value)
        return
    items = value if isinstance(value, (list, tuple)) else [value]
    if len(items) != len(names):
        raise AssertionError(
            f"{name} gave {len(items)} outputs for the {len(names)} variables of the slot {slot!r}."
        )
    for variable, item in zip(names, items, strict=True):
        scope._write(variable, item)
