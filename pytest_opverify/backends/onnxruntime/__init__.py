"""ONNX Runtime. The submodules import it, so this module imports them only when called."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from pytest_opverify.backends.protocol import Backend
from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.place import Place
from pytest_opverify.core.run import NO_SESSION, current_run
from pytest_opverify.core.slots import SlotOperator

__tracebackhide__ = True


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    package = "onnxruntime"
    _builtin = True
    _also_needs = ("onnx",)
    _kinds_need_framework = True
    _plugin_kinds = (
        *("tensorrt", "migraphx", "openvino", "dnnl", "vitisai", "qnn", "nnapi", "coreml"),
        *("dml", "webgpu", "xnnpack", "cann", "azure"),
    )
    _sees_fallback = True
    _reads_models = True

    def load(self) -> str:
        version = super().load()
        from pytest_opverify.backends.onnxruntime import model, providers, registry, tensors

        self._providers, self._tensors = providers, tensors
        self._model_file = functools.cache(model.ModelFile)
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

    def is_tensor(self, value: object) -> bool:
        return self._tensors.is_tensor(value)

    def to_tensor(self, array: Array, place: Place) -> Any:
        return self._tensors.from_array(array)

    def to_numpy(self, tensor: Any, place: Place) -> Array:
        return self._tensors.to_array(tensor)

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
            current_run().doubts.add(NO_SESSION)
        return contextlib.nullcontext()

    def _kernel_name(self, op: Any) -> str:
        return self._registry.kernel_name(op)

    def _registry_of(self, place: Place) -> Mapping[str, Iterable[object] | None]:
        return self._registry.table(place.native[0])

    def _slot_operator(self, name: str) -> SlotOperator | None:
        return self._registry.operator(name)

    def _model(self, path: Path) -> SlotOperator | None:
        return self._model_file(path)
