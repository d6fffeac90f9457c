"""`op`: `Operator("scale", X="x", Out="y", scale=2.0).run(scope, place)`."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

from pytest_opverify.core.dtypes import parse_dtype
from pytest_opverify.core.errors import WeakTestWarning
from pytest_opverify.core.slots import Binding, Slot
from pytest_opverify.legacy.call import find_operator, known_attributes
from pytest_opverify.legacy.ledger import Entry
from pytest_opverify.legacy.suite import current_suite

__all__ = ["Operator"]
__tracebackhide__ = True


class _Created:
    """Paddle's operator object, whose runs obey the selection flags and reach the summary."""

    def __init__(self, native: Any, names: Sequence[str], overlooked: list[str]) -> None:
        self._native, self._names, self._overlooked = native, names, overlooked

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def __str__(self) -> str:
        return str(self._native)

    def run(self, scope: Any, place: Any) -> None:
        def run(entry: Entry) -> None:
            self._native.run(scope, entry.place.native)
            for problem in self._overlooked:
                entry.overlook(problem)

        ledger = current_suite().ledger
        if ledger is not None:
            ledger.compute(place, self._names, self._dtype(scope), run)
            return
        self._native.run(scope, place)
        for problem in self._overlooked:
            warnings.warn(problem, WeakTestWarning, stacklevel=2)

    def _dtype(self, scope: Any) -> Any:
        for variable in filter(None, map(scope.find_var, self._native.input_vars())):
            with contextlib.suppress(ValueError):  # It holds no plain tensor.
                return parse_dtype(variable.get_tensor()._dtype())
        return parse_dtype("float32")


class _Factory:
    def __call__(self, type: str, **arguments: Any) -> Any:
        # Which operator an old name means depends on its inputs.
        known = find_operator(type)
        outputs = {slot.name for slot in known.outputs}
        operator = find_operator(type, [name for name in arguments if name not in outputs])
        inputs, written = (_take(slots, arguments) for slots in (operator.inputs, operator.outputs))
        overlooked: list[str] = []
        attrs = known_attributes(operator, arguments, overlooked)
        native = operator.prepared(inputs, written, attrs)
        return _Created(native, [operator.name, type], overlooked)

    def types(self) -> list[str]:
        return current_suite().registry.registered_names()

    def get_op_inputs(self, type: str) -> list[tuple[str, bool]]:
        return [(slot.name, slot.many) for slot in find_operator(type).inputs]

    def get_op_outputs(self, type: str) -> list[tuple[str, bool]]:
        return [(slot.name, slot.many) for slot in find_operator(type).outputs]

    def get_op_input_names(self, type: str) -> list[str]:
        return [slot.name for slot in find_operator(type).inputs]

    def get_op_output_names(self, type: str) -> list[str]:
        return [slot.name for slot in find_operator(type).outputs]

    def get_op_attr_names(self, type: str) -> list[str]:
        operator = find_operator(type)
        return [slot.name for slot in operator.attrs if slot.name not in operator.extra_attrs]

    def get_op_extra_attr_names(self, type: str) -> list[str]:
        return list(find_operator(type).extra_attrs)


def _take(slots: Sequence[Slot], arguments: dict[str, Any]) -> Binding:
    given = {slot.name: arguments.pop(slot.name) for slot in slots if slot.name in arguments}
    return {slot: names for slot, names in given.items() if names and names != "@EMPTY@"}


Operator = _Factory()
