"""JAX. The submodules import it, so this module imports them only when called."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pytest_opverify.backends.host import NOT_COMPILED, environment, script_of
from pytest_opverify.core.backend import Backend, Place, SupportsGradients
from pytest_opverify.core.dtypes import NUMPY_NAMES, Array, DType
from pytest_opverify.core.names import COMPILED, EAGER
from pytest_opverify.core.references import Rounding, SupportsReferences

__tracebackhide__ = True

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


class JaxBackend(Backend, SupportsGradients, SupportsReferences):
    name = "jax"
    package = "jax"
    modes = (EAGER, COMPILED)
    other_owned_packages = ("jaxlib",)
    kinds_need_load = True
    listed_kinds = ("tpu",)
    reports_every_fallback = True
    has_immutable_tensors = True
    compiles_each_shape = True
    conjugates_gradients = True

    def load(self) -> str:
        version = super().load()
        from pytest_opverify.backends.jax import reference, runtime

        # Otherwise the first xdist worker takes three quarters of each GPU's memory.
        with environment({_PREALLOCATE: os.environ.get(_PREALLOCATE, "false")}):
            runtime.platforms()
        self._runtime, self._reference = runtime, reference
        return version

    def extra_kinds(self) -> Iterable[str]:
        return list(self._runtime.platforms())

    def device(self, kind: str, index: int) -> Any:
        return self._runtime.find_device(kind, index)

    def device_count(self, kind: str) -> int:
        return len(self._runtime.of_kind(kind))

    def device_name(self, place: Place) -> str:
        return super().device_name(place) if place.kind == "cpu" else place.native.device_kind

    def script(self, place: Place) -> str:
        return script_of("jax")

    def is_tensor(self, value: object) -> bool:
        return self._runtime.is_tensor(value)

    def to_tensor(self, array: Array, place: Place) -> Any:
        return self._runtime.to_tensor(array, place)

    def to_numpy(self, tensor: Any, place: Place) -> Array:
        return self._runtime.to_numpy(tensor, place)

    def operator(self, name: str) -> Callable[..., Any] | None:
        return self._runtime.find_operator(name)

    def operator_names(self) -> Iterable[str]:
        return self._runtime.operator_names()

    def place_dtypes(self, place: Place) -> Iterable[object]:
        # A TPU imitates these with pairs of float32, or not at all.
        lacking = ("float64", "complex128") if place.kind == "tpu" else ()
        return [name for name in (*NUMPY_NAMES, "bfloat16") if name not in lacking]

    def activate(self, place: Place, mode: str) -> contextlib.AbstractContextManager[object]:
        if mode == COMPILED:
            place.add_doubt(NOT_COMPILED)
        return self._runtime.activate(place)

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        place: Place,
        mode: str,
    ) -> Any:
        attempt = functools.partial(super().call, function, args, kwargs, place, mode)
        return self._runtime.despite_donation(attempt)

    def held_dtype(self, dtype: DType) -> DType:
        return self._runtime.held_dtype(dtype)

    def in_full_width(self) -> contextlib.AbstractContextManager[object]:
        return self._runtime.x64(True)  # type: ignore[no-any-return]

    def differentiate(
        self,
        forward: Callable[..., list[Any]],
        inputs: list[Any],
        incoming: list[Any],
        place: Place,
    ) -> list[Any]:
        return self._runtime.differentiate(forward, inputs, incoming)

    def flushes_on(self, place: Place) -> bool:
        return self._runtime.flushes(place.native)

    def carries_gradient(self, output: Any) -> bool:
        return self._runtime.carries_gradient(output)

    def run_reference(
        self, function: Callable[..., Any], arrays: Sequence[Array], rounding: Rounding | None
    ) -> tuple[Any, bool]:
        return self._reference.run(function, arrays, rounding)

    def backward_steps(self, forward: Callable[..., list[Any]], inputs: list[Any]) -> set[str]:
        return self._reference.backward_steps(forward, inputs)

    def bind_function(
        self, function: Callable[..., Any], place: Place, mode: str
    ) -> Callable[..., Any]:
        return function if mode == EAGER else self._runtime.compiled(function, place)
