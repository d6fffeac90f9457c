"""PaddlePaddle 3. The submodules import it, so this module imports them only when called."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pytest_opverify.backends.host import script_of
from pytest_opverify.backends.lookup import without_partial
from pytest_opverify.core.backend import (
    Backend,
    Offsets,
    Place,
    Store,
    SupportsFallbackWatch,
    SupportsGradients,
    SupportsKernelRegistry,
    SupportsScopes,
    SupportsSeeding,
)
from pytest_opverify.core.dtypes import Array, DType, parse_dtype
from pytest_opverify.core.names import EAGER
from pytest_opverify.core.recording import Observer, Recipe, SupportsRecording
from pytest_opverify.core.references import (
    ModuleState,
    Rounding,
    SupportsModules,
    SupportsReferences,
)
from pytest_opverify.core.slots import SlotOperator, SupportsSlots

if TYPE_CHECKING:
    from pytest_opverify.backends.paddle.registry import Registry
    from pytest_opverify.backends.paddle.runtime import Runtime

__tracebackhide__ = True


class PaddleBackend(
    Backend,
    SupportsFallbackWatch,
    SupportsGradients,
    SupportsKernelRegistry,
    SupportsModules,
    SupportsRecording,
    SupportsReferences,
    SupportsScopes,
    SupportsSeeding,
    SupportsSlots,
):
    name = "paddle"
    package = "paddle"
    modes = (EAGER, "static")
    kinds_need_load = True
    plugin_kinds = (
        *("npu", "mlu", "gcu", "sdaa", "mps", "custom_cpu"),
        *("intel_gpu", "intel_hpu", "metax_gpu", "iluvatar_gpu"),
    )

    registry: Registry
    _runtime: Runtime

    def load(self) -> str:
        version = super().load()
        # A build from source calls itself 0.0.0.
        if version.partition(".")[0] in ("1", "2"):
            raise RuntimeError(f"this is Paddle {version}, and Paddle 3 is needed")
        from pytest_opverify.backends.paddle import devices, reference, tensors
        from pytest_opverify.backends.paddle.registry import Registry
        from pytest_opverify.backends.paddle.runtime import Runtime

        self._devices, self.registry, self._runtime = devices, Registry(), Runtime()
        self._reference, self._tensors = reference, tensors
        return version

    def extra_kinds(self) -> Iterable[str]:
        return list(self._devices.custom_types())

    def device(self, kind: str, index: int) -> Any:
        return self._devices.find_device(kind, index)

    def device_count(self, kind: str) -> int:
        return self._devices.count(kind)

    def device_name(self, place: Place) -> str:
        return self._devices.name_of(place)

    def is_tensor(self, value: object) -> bool:
        return self._runtime.is_tensor(value)

    def to_tensor(self, array: Array, place: Place) -> Any:
        return self._runtime.to_tensor(array, place)

    def to_numpy(self, tensor: Any, place: Place) -> Array:
        return self._runtime.to_numpy(tensor, place)

    def offsets_of(self, tensor: Any) -> Offsets:
        return self._tensors.lod_of(tensor)

    def set_offsets(self, tensor: Any, offsets: Offsets) -> None:
        self._runtime.set_lod(tensor, offsets)

    def view(
        self,
        tensor: Any,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int,
        place: Place,
    ) -> Any:
        # Paddle packs a view for each kernel that takes none, so a place must be able to.
        dtype = parse_dtype(tensor.dtype).name
        for kernel in ("as_strided", "contiguous"):
            if dtype not in (self.registry.dtypes(kernel, place) or ()):
                return None
        return self._runtime.view(tensor, shape, strides, offset)

    def strides_of(self, value: Any, place: Place) -> tuple[tuple[int, ...], int] | None:
        return self._tensors.strides_of(value)

    def script(self, place: Place) -> str:
        return script_of("paddle")

    def operator(self, name: str) -> Callable[..., Any] | None:
        return self.registry.function(name)

    def operator_names(self) -> Iterable[str]:
        return self.registry.names()

    def place_dtypes(self, place: Place) -> Iterable[object]:
        # Every place has `add`, in the dtypes that it can compute in at all.
        return self.registry.dtypes("add", place) or self.usual_dtypes

    def operator_dtypes(
        self, op: str | Callable[..., Any], place: Place
    ) -> Iterable[object] | None:
        return self.registry.dtypes(op, place)

    def activate(self, place: Place, mode: str) -> contextlib.AbstractContextManager[object]:
        return self._runtime.activate(place, mode)

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        place: Place,
        mode: str,
    ) -> Any:
        return self._runtime.call(function, args, kwargs, place, mode)

    def kernel_name(self, op: Any) -> str:
        return self.registry.kernel_name(without_partial(op))

    def registered_kernels(self, place: Place) -> Mapping[str, Iterable[object] | None]:
        return self.registry.table(place)

    def bind_function(
        self, function: Callable[..., Any], place: Place, mode: str
    ) -> Callable[..., Any]:
        from pytest_opverify.backends.paddle.registry import traced

        return traced(function, place) if place.measures_coverage else function

    def differentiate(
        self,
        forward: Callable[..., list[Any]],
        inputs: list[Any],
        incoming: list[Any],
        place: Place,
    ) -> list[Any]:
        from pytest_opverify.backends.paddle.runtime import differentiate

        return differentiate(forward, inputs, incoming)

    def carries_gradient(self, output: Any) -> bool:
        return not output.stop_gradient

    def run_reference(
        self, function: Callable[..., Any], arrays: Sequence[Array], rounding: Rounding | None
    ) -> tuple[Any, bool]:
        with self._runtime.in_float64(Place(self.name, "cpu", 0, self.device("cpu", 0), self)):
            return self._reference.run(function, arrays, rounding), False

    def backward_steps(self, forward: Callable[..., list[Any]], inputs: list[Any]) -> set[str]:
        return self._reference.backward_steps(forward, inputs)

    def module_state(self, module: object) -> ModuleState | None:
        return self._reference.module_state(module)

    def call_module(
        self,
        module: Any,
        tensors: Mapping[str, Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        return self._reference.with_tensors(module, tensors)(*args, **kwargs)

    def watch_fallback(self, place: Place) -> contextlib.AbstractContextManager[object]:
        return self._runtime.watcher.watch(place)

    def observer(self) -> Observer:
        from pytest_opverify.backends.paddle.recording import PaddleObserver

        return PaddleObserver()

    def rebuild(
        self, name: str, args: tuple[Any, ...], attrs: dict[str, Any], place: Place
    ) -> Recipe:
        from pytest_opverify.backends.paddle.recording import rebuild

        return rebuild(name, args, attrs)

    def seed_generator(self, seed: int, place: Place) -> None:
        self._devices.seed(seed, place)

    def random_tensor(self, size: int, place: Place) -> Any:
        return self._devices.random_tensor(size)

    def unittest_attributes(self, place: Place, dtype: DType) -> dict[str, Any]:
        # Paddle's own tests pass `self.place` to Paddle, and hold bfloat16 as uint16.
        return super().unittest_attributes(place, dtype) | {
            "place": self._devices.native_with(place.native, place),
            "in_type": parse_dtype("uint16" if dtype.name == "bfloat16" else dtype).type,
        }

    def new_store(self, place: Place) -> Store:
        return self._tensors.PaddleStore(place)

    def slot_operator(self, name: str) -> SlotOperator | None:
        return self.registry.slot_operator(name)
