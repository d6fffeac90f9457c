"""Operators that read and write named variables through slots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from pytest_opverify.core.errors import UsageError, unknown
from pytest_opverify.core.scope import Scope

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
    """If set, it takes plain numbers too: in this dtype, unless its family has an array."""

    def __str__(self) -> str:
        notes = ["list"] * self.many + ["optional"] * (not self.required)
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
