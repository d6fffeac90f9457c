"""ONNX Runtime. The submodules import it, so this module imports them only when called."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from pytest_opverify.backends.host import script_of
from pytest_opverify.core.backend import Backend, Place, SupportsKernelRegistry, SupportsSeeding
from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.slots import SlotOperator, SupportsModels, SupportsSlots

__tracebackhide__ = True


class OnnxRuntimeBackend(
    Backend, SupportsKernelRegistry, SupportsModels, SupportsSeeding, SupportsSlots
):
    name = "onnxruntime"
    package = "onnxruntime"
    other_needed_packages = ("onnx",)
    kinds_need_load = True
    plugin_kinds = (
        *("tensorrt", "migraphx", "openvino", "dnnl", "vitisai", "qnn", "nnapi", "coreml"),
        *("dml", "webgpu", "xnnpack", "cann", "azure"),
    )
    reports_every_fallback = True

    def load(self) -> str:
        version = super().load()
        from pytest_opverify.backends.onnxruntime import operators, providers, registry

        self._providers, self._operators = providers, operators
        self._model_file = functools.cache(operators.ModelFile)
        self._registry = registry.Registry()
        return version

    def extra_kinds(self) -> Iterable[str]:
        return self._providers.extra_kinds()

    def device(self, kind: str, index: int) -> Any:
        return self._providers.find_provider(kind, index)

    def device_count(self, kind: str) -> int:
        return self._providers.count(kind)

    def device_name(self, place: Place) -> str:
        return self._providers.name_of(place)

    def script(self, place: Place) -> str:
        return script_of("onnxruntime")

    def is_tensor(self, value: object) -> bool:
        return self._operators.is_tensor(value)

    def to_tensor(self, array: Array, place: Place) -> Any:
        return self._operators.from_array(array)

    def to_numpy(self, tensor: Any, place: Place) -> Array:
        return self._operators.to_array(tensor)

    def operator_names(self) -> Iterable[str]:
        return self._registry.names()

    def place_dtypes(self, place: Place) -> Iterable[object]:
        return self._registry.dtypes("Identity", place.native[0])

    def operator_dtypes(
        self, op: str | Path | Callable[..., Any], place: Place
    ) -> Iterable[object] | None:
        if isinstance(op, Path):
            return self._model_file(op).dtypes
        return self._registry.dtypes(op, place.native[0]) if isinstance(op, str) else None

    def activate(self, place: Place, mode: str) -> contextlib.AbstractContextManager[object]:
        if place.kind != "cpu":
            # Tensors stay on the host until a session takes them, so they show nothing.
            place.add_doubt(self._operators.NO_SESSION)
        return contextlib.nullcontext()

    def seed_generator(self, seed: int, place: Place) -> None:
        self._operators.seed_sessions(seed)

    def random_tensor(self, size: int, place: Place) -> Any:
        return self._operators.random_tensor(size)

    def kernel_name(self, op: Any) -> str:
        return self._registry.kernel_name(op)

    def registered_kernels(self, place: Place) -> Mapping[str, Iterable[object] | None]:
        return self._registry.table(place.native[0])

    def slot_operator(self, name: str) -> SlotOperator | None:
        return self._registry.operator(name)

    def model_operator(self, path: Path) -> SlotOperator:
        return self._model_file(path)
