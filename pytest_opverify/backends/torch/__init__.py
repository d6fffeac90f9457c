"""PyTorch. The submodules import it, so this module imports them only when called."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pytest_opverify.backends.protocol import Backend
from pytest_opverify.core.current import of_the_test
from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.names import COMPILED, EAGER
from pytest_opverify.core.place import Place
from pytest_opverify.core.run import NOT_COMPILED, current_run

__tracebackhide__ = True


class TorchBackend(Backend):
    name = "torch"
    package = "torch"
    modes = (EAGER, COMPILED)
    _builtin = True
    _kinds_need_framework = True
    _own_kinds = ("mps",)
    _plugin_kinds = ("npu", "mlu", "hpu", "musa", "gcu", "sdaa", "mtia", "xla")
    _sees_fallback = True

    def load(self) -> str:
        version = super().load()
        from pytest_opverify.backends.torch import (
            calls,
            compiler,
            devices,
            fallback,
            settings,
            tensors,
        )

        self._calls, self._compiler, self._devices = calls, compiler, devices
        self._settings, self._tensors = settings, tensors
        self._watcher = fallback.Watcher()
        return version

    def extra_kinds(self) -> Iterable[str]:
        return self._devices.extra_kinds()

    def device(self, kind: str, index: int) -> Any:
        return self._devices.find_device(kind, index)

    def device_count(self, kind: str) -> int:
        return self._devices.count(kind)

    def device_name(self, place: Place) -> str:
        return self._devices.name_of(place.native)

    def is_tensor(self, value: object) -> bool:
        return self._tensors.is_tensor(value)

    def to_tensor(self, array: Array, place: Place) -> Any:
        tensor = self._tensors.from_array(array)
        return tensor if place.kind == "cpu" else tensor.to(place.native)

    def to_numpy(self, tensor: Any, place: Place) -> Array:
        if not self._devices.is_same(tensor.device, place.native):
            place._report_stray(tensor.device)
        if place.kind != "cpu":
            self._watcher.sees_this_thread()
        return self._tensors.to_array(tensor)

    def _shared_array(self, tensor: Any, place: Place) -> Array | None:
        is_here = place.kind == "cpu" and tensor.is_cpu
        return self._tensors.to_array(tensor, copies=False) if is_here else None

    def view(
        self,
        tensor: Any,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int,
        place: Place,
    ) -> Any:
        has_views = self._devices.has_views(place.native)
        return tensor.as_strided(shape, strides, offset) if has_views else None

    def operator(self, name: str) -> Callable[..., Any] | None:
        return self._calls.find_operator(name)

    def operator_names(self) -> Iterable[str]:
        return self._calls.operator_names()

    def place_dtypes(self, place: Place) -> Iterable[object]:
        return self._devices.dtypes(place.native)

    @contextlib.contextmanager
    def activate(self, place: Place, mode: str) -> Iterator[None]:
        if mode == COMPILED:
            current_run().doubts.add(NOT_COMPILED)
        with (
            self._devices.selected(place.native),
            self._settings.isolated(place.native, place.allow_tf32),
            # Not for a reference on the CPU, which would be compiled anew for each call.
            self._compiler.isolated() if of_the_test() else contextlib.nullcontext(),
        ):
            yield

    def _bind(self, function: Callable[..., Any], place: Place, mode: str) -> Callable[..., Any]:
        return self._calls.bind(function, place, mode)

    def _differentiate(
        self, forward: Callable[..., list[Any]], inputs: list[Any], incoming: list[Any]
    ) -> list[Any]:
        return self._calls.differentiate(forward, inputs, incoming)

    def _watch(self, place: Place) -> contextlib.AbstractContextManager[object]:
        return self._watcher.watch(place)
