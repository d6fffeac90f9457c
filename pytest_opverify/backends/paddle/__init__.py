"""PaddlePaddle 3. The submodules import it, so this module imports them only when called."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pytest_opverify.backends.lookup import without_partial
from pytest_opverify.backends.protocol import Backend
from pytest_opverify.core.dtypes import Array, DType, parse_dtype
from pytest_opverify.core.names import EAGER
from pytest_opverify.core.place import Place
from pytest_opverify.core.run import current_run
from pytest_opverify.core.slots import SlotOperator
from pytest_opverify.core.store import Store

if TYPE_CHECKING:
    from pytest_opverify.backends.paddle.registry import Registry
    from pytest_opverify.backends.paddle.runtime import Runtime

__tracebackhide__ = True


class PaddleBackend(Backend):
    name = "paddle"
    package = "paddle"
    modes = (EAGER, "static")
    _builtin = True
    _kinds_need_framework = True
    _plugin_kinds = (
        *("npu", "mlu", "gcu", "sdaa", "mps", "custom_cpu"),
        *("intel_gpu", "intel_hpu", "metax_gpu", "iluvatar_gpu"),
    )

    _registry: Registry
    _runtime: Runtime

    def load(self) -> str:
        version = super().load()
        # A build from source calls itself 0.0.0.
        if version.partition(".")[0] in ("1", "2"):
            raise RuntimeError(f"this is Paddle {version}, and Paddle 3 is needed")
        from pytest_opverify.backends.paddle import devices, gradients
        from pytest_opverify.backends.paddle.registry import Registry
        from pytest_opverify.backends.paddle.runtime import Runtime

        self._devices, self._registry, self._runtime = devices, Registry(), Runtime()
        self._gradients = gradients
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
            if dtype not in (self._registry.dtypes(kernel, place) or ()):
                return None
        return self._runtime.view(tensor, shape, strides, offset)

    def operator(self, name: str) -> Callable[..., Any] | None:
        return self._registry.function(name)

    def operator_names(self) -> Iterable[str]:
        return self._registry.names()

    def place_dtypes(self, place: Place) -> Iterable[object]:
        # Every place has `add`, in the dtypes that it can compute in at all.
        return self._registry.dtypes("add", place) or self.usual_dtypes

    def operator_dtypes(
        self, op: str | Callable[..., Any], place: Place
    ) -> Iterable[object] | None:
        return self._registry.dtypes(op, place)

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

    def _kernel_name(self, op: Any) -> str:
        return self._registry.kernel_name(without_partial(op))

    def _registry_of(self, place: Place) -> Mapping[str, Iterable[object] | None]:
        return self._registry.table(place)

    def _bind(self, function: Callable[..., Any], place: Place, mode: str) -> Callable[..., Any]:
        from pytest_opverify.backends.paddle.trace import traced

        log = current_run().kernels
        return traced(function, log) if log.is_on else function

    def _differentiate(
        self, forward: Callable[..., list[Any]], inputs: list[Any], incoming: list[Any]
    ) -> list[Any]:
        return self._gradients.differentiate(forward, inputs, incoming)

    def _watch(self, place: Place) -> contextlib.AbstractContextManager[object]:
        return self._runtime.watcher.watch(place)

    def _as_both(self, place: Place) -> Any:
        from pytest_opverify.backends.paddle.native_place import native_with

        return native_with(place.native, place)

    def _scalar_type(self, dtype: DType) -> type:
        return parse_dtype("uint16" if dtype.name == "bfloat16" else dtype).type

    def _new_store(self, place: Place) -> Store:
        from pytest_opverify.backends.paddle.store import PaddleStore

        return PaddleStore(place)

    def _slot_operator(self, name: str) -> SlotOperator | None:
        return self._registry.slot_operator(name)
