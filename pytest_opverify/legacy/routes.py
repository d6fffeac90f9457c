"""The ways from an old test to its kernel, and those of them that go through the registry."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from paddle.base import core

from pytest_opverify.backends.paddle import state, tensors
from pytest_opverify.backends.paddle.operator import RegistryOperator, spare_names
from pytest_opverify.core.backend import Place
from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.errors import Unsupported
from pytest_opverify.core.names import EAGER
from pytest_opverify.core.scope import Scope
from pytest_opverify.core.slots import Binding, names_in
from pytest_opverify.legacy.call import Call, as_paddle_holds
from pytest_opverify.legacy.ledger import NoKernel

__tracebackhide__ = True

STATIC = "static"
Rerun = Callable[..., list[Array]]
"""From new values of some inputs, by name, to some outputs."""


@dataclass(frozen=True)
class Output:
    array: Array | None
    """None if nothing has written it."""
    lod: list[list[int]] | None = None
    """The lengths of its sequences, on a route that keeps them."""

    def written(self, call: Call, name: str) -> Array:
        if self.array is None:
            raise AssertionError(f"{call.name} has not written its output {name!r}.")
        return self.array

    def as_tensor(self) -> Any:
        """As the old harness returns it."""
        array = np.empty(0) if self.array is None else self.array
        tensor = tensors.to_dense(array, core.CPUPlace())
        with contextlib.suppress(ValueError, TypeError):  # A kernel may keep other numbers there.
            tensor.set_recursive_sequence_lengths(self.lod or [])
        return tensor


class Route(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def mode(self) -> str: ...

    def run(self, call: Call, place: Place, names: Sequence[str]) -> dict[str, Output]:
        """Those of the outputs `names` that this route gives."""

    def gradients(
        self,
        call: Call,
        place: Place,
        wanted: Sequence[str],
        incoming: Mapping[str, Array],
        no_grad: Collection[str],
    ) -> list[Array | None]: ...

    def repeated(
        self, call: Call, place: Place, names: Sequence[str]
    ) -> contextlib.AbstractContextManager[Rerun]:
        """For differences, which run the operator many times."""


def results(route: Route, call: Call, place: Place, names: Sequence[str]) -> list[Array]:
    found = route.run(call, place, names)
    return [found.get(name, Output(None)).written(call, name) for name in names]


@dataclass(frozen=True)
class BySlots:
    """The registry's operator: at once on a scope, or as a program in the old IR."""

    operator: RegistryOperator
    name: str = "scope"
    mode: str = EAGER
    is_translated: bool = False
    """The executor turns the program into PIR first, which is how oneDNN's kernels are reached."""

    def _bindings(self, call: Call) -> tuple[Binding, Binding, dict[str, Any]]:
        # A kernel writes these whether or not the test looks at them.
        due = {s.name for s in self.operator.outputs if s.required and not s.many}
        spare = spare_names([*due, *self.operator.intermediates], call.outputs.binding)
        return call.inputs.binding, spare | call.outputs.binding, call.attrs

    @contextlib.contextmanager
    def _scope(self, call: Call, place: Place) -> Iterator[Scope]:
        scope = Scope(place)
        try:
            for name, array in call.inputs.values.items():
                scope[name] = array
            for name, lod in call.inputs.lods.items():
                _tensor(scope, name).set_recursive_sequence_lengths(lod)
            with state.flags_set(_TRANSLATING if self.is_translated else {}):
                yield scope
        finally:
            scope._clear()

    def run(self, call: Call, place: Place, names: Sequence[str]) -> dict[str, Output]:
        with self._scope(call, place) as scope:
            self.operator.run(scope, self.mode, *self._bindings(call))
            return {name: _output(_tensor(scope, name)) for name in names}

    def gradients(
        self,
        call: Call,
        place: Place,
        wanted: Sequence[str],
        incoming: Mapping[str, Array],
        no_grad: Collection[str],
    ) -> list[Array | None]:
        if place.kind == "cpu" and call.name in _OVERRUN_IN_HALF and call.halves:
            raise NoKernel(f"the CPU's {call.name}_grad writes past its buffer in the half types")
        # Not the wanted ones alone: some kernels cannot leave out one gradient of several.
        every = [name for name in call.inputs.values if name in wanted or name not in no_grad]
        with self._scope(call, place) as scope:
            seeds = {name: f"{name}@incoming" for name in incoming}
            for name, array in incoming.items():
                scope[seeds[name]] = array
            try:
                found = self.operator.run_backward(
                    scope, self.mode, *self._bindings(call), seeds, every
                )
            except Unsupported as lack:
                raise NoKernel(str(lack)) from None
            return [_output(_tensor(scope, found[n])).array if n in found else None for n in wanted]

    @contextlib.contextmanager
    def repeated(self, call: Call, place: Place, names: Sequence[str]) -> Iterator[Rerun]:
        inputs, outputs, attrs = self._bindings(call)
        with self._scope(call, place) as scope:
            operator, native = self.operator.prepared(inputs, outputs, attrs), scope.native
            written = [name for value in outputs.values() for name in names_in(value)]
            held = {name: native.var(name).get_tensor() for name in (*call.inputs.values, *written)}

            def run(**values: Array) -> list[Array]:
                for name, array in values.items():
                    held[name].set(as_paddle_holds(array), place.native)
                operator.run(native, place.native)
                return [np.array(held[name]) for name in names]

            yield run


# Its memset takes four bytes for each element (phi/kernels/cpu/c_embedding_grad_kernel.cc). Only a
# redirect reaches that kernel, and the process would then hang, with all later files.
_OVERRUN_IN_HALF = ("c_embedding",)
_TRANSLATING = {"FLAGS_enable_pir_in_executor": True}


def _tensor(scope: Scope, name: str) -> Any:
    return scope.store_of(name).get(name)


def _output(tensor: Any) -> Output:
    array = tensors.to_array(tensor) if tensors.holds_data(tensor) else None
    return Output(array, [np.diff(offsets).tolist() for offsets in tensors.lod_of(tensor)])
