"""PyTorch. The submodules import it, so this module imports them only when called."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pytest_opverify.backends.host import NOT_COMPILED, script_of
from pytest_opverify.backends.lookup import without_partial
from pytest_opverify.core.backend import (
    Backend,
    Place,
    SupportsFallbackWatch,
    SupportsGradients,
    SupportsKernelRegistry,
    SupportsSeeding,
)
from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.memory import SMALL, reaches
from pytest_opverify.core.names import ANY_DTYPE, COMPILED, EAGER
from pytest_opverify.core.recording import Observer, Recipe, SupportsRecording
from pytest_opverify.core.references import (
    ROUNDING,
    ModuleState,
    Rounding,
    SupportsModules,
    SupportsReferences,
)
from pytest_opverify.core.trees import leaves, map_leaves

__tracebackhide__ = True


class TorchBackend(
    Backend,
    SupportsFallbackWatch,
    SupportsGradients,
    SupportsKernelRegistry,
    SupportsModules,
    SupportsRecording,
    SupportsReferences,
    SupportsSeeding,
):
    name = "torch"
    package = "torch"
    modes = (EAGER, COMPILED)
    kinds_need_load = True
    listed_kinds = ("mps",)
    plugin_kinds = ("npu", "mlu", "hpu", "musa", "gcu", "sdaa", "mtia", "xla")
    reports_every_fallback = True

    def load(self) -> str:
        version = super().load()
        from pytest_opverify.backends.torch import (
            calls,
            devices,
            fallback,
            reference,
            registry,
            settings,
        )

        self._calls, self._devices, self._settings = calls, devices, settings
        self._reference, self._watcher = reference, fallback.Watcher()
        self._registry = registry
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
        return self._devices.is_tensor(value)

    def to_tensor(self, array: Array, place: Place) -> Any:
        tensor = self._devices.from_array(array)
        return tensor if place.kind == "cpu" else tensor.to(place.native)

    def to_numpy(self, tensor: Any, place: Place) -> Array:
        return self._devices.to_array(self._to_read(tensor, place))

    def _to_read(self, tensor: Any, place: Place) -> Any:
        tensor = self._devices.plain(tensor)
        if not self._devices.is_same(tensor.device, place.native):
            place.report_stray(tensor.device)
        if place.kind != "cpu":
            self._watcher.sees_this_thread(place)
        return tensor

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        place: Place,
        mode: str,
    ) -> Any:
        def read_together(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            tensors = [self._to_read(x, place) for x in leaves(result) if self.is_tensor(x)]
            arrays = iter(self._devices.from_device(tensors, place.native))
            return map_leaves(result, lambda x: next(arrays) if self.is_tensor(x) else x)

        run = function if place.kind == "cpu" else read_together
        return super().call(run, args, kwargs, place, mode)

    def shared_array(self, tensor: Any, place: Place) -> Array | None:
        tensor = self._devices.plain(tensor)
        is_here = place.kind == "cpu" and tensor.is_cpu
        return self._devices.to_array(tensor, copies=False) if is_here else None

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

    def strides_of(self, value: Any, place: Place) -> tuple[tuple[int, ...], int] | None:
        return self._devices.strides_of(value) if self.is_tensor(value) else None

    def script(self, place: Place) -> str:
        plugin = self._devices.plugin_of(place.native)
        return (plugin and f"__import__({plugin!r})\n") + script_of("torch")

    def operator(self, name: str) -> Callable[..., Any] | None:
        return self._calls.find_operator(name)

    def operator_names(self) -> Iterable[str]:
        return self._calls.operator_names()

    def place_dtypes(self, place: Place) -> Iterable[object]:
        return self._devices.dtypes(place.native)

    @contextlib.contextmanager
    def activate(self, place: Place, mode: str) -> Iterator[None]:
        if mode == COMPILED:
            place.add_doubt(NOT_COMPILED)
        with (
            self._devices.selected(place.native),
            self._settings.isolated(place.native, place.allow_tf32),
            # Not for a reference on the CPU, which would be compiled anew for each call.
            contextlib.nullcontext() if place.is_inside_check else self._calls.fresh_compiler(),
        ):
            yield

    def bind_function(
        self, function: Callable[..., Any], place: Place, mode: str
    ) -> Callable[..., Any]:
        bound = self._calls.bind(function, place, mode)
        if not (place.measures_coverage and self.kernel_name(function)):
            return bound
        return self._watcher.traced(bound, place, is_compiled=mode == COMPILED)

    def kernel_name(self, op: Any) -> str:
        return self._registry.name_of(without_partial(op))

    def registered_kernels(self, place: Place) -> Mapping[str, Iterable[object] | None]:
        return dict.fromkeys(self._registry.table(place.native), ANY_DTYPE)

    def poison_new_tensors(
        self, place: Place, size: int
    ) -> contextlib.AbstractContextManager[object] | None:
        # A small block may escape the host's fill, and some builds bring their own allocator.
        is_filled = place.kind == "cpu" and size > SMALL and reaches(self._devices.empty_bytes)
        return None if is_filled else self._settings.poisoning()

    def registration_check(
        self, function: Callable[..., Any], place: Place
    ) -> Callable[..., str] | None:
        from pytest_opverify.backends.torch.registration import checker

        return checker(function, place)

    def differentiate(
        self,
        forward: Callable[..., list[Any]],
        inputs: list[Any],
        incoming: list[Any],
        place: Place,
    ) -> list[Any]:
        return self._calls.differentiate(forward, inputs, incoming)

    def carries_gradient(self, output: Any) -> bool:
        return bool(output.requires_grad)

    def in_full_width(self) -> contextlib.AbstractContextManager[object]:
        return self._reference.in_full_width(ROUNDING.get())

    def run_reference(
        self, function: Callable[..., Any], arrays: Sequence[Array], rounding: Rounding | None
    ) -> tuple[Any, bool]:
        return self._reference.run(function, arrays, rounding)

    def backward_steps(self, forward: Callable[..., list[Any]], inputs: list[Any]) -> set[str]:
        return self._reference.backward_steps(forward, inputs)

    def module_state(self, module: object) -> ModuleState | None:
        return self._calls.module_state(module)

    def call_module(
        self, module: Any, tensors: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return self._calls.call_module(module, tensors, args, kwargs)

    def observer(self) -> Observer:
        from pytest_opverify.backends.torch.recording import TorchObserver

        return TorchObserver()

    def rebuild(
        self, name: str, args: tuple[Any, ...], attrs: dict[str, Any], place: Place
    ) -> Recipe:
        from pytest_opverify.backends.torch.replaying import rebuild

        return rebuild(name, args, attrs, place)

    def seed_generator(self, seed: int, place: Place) -> None:
        self._devices.seed(seed, place.native)

    def random_tensor(self, size: int, place: Place) -> Any:
        return self._devices.random_tensor(size, place.native)

    def watch_fallback(self, place: Place) -> contextlib.AbstractContextManager[object]:
        return self._watcher.watch(place)
