"""The embedded default: NumPy on the CPU, CuPy on a GPU, and dpnp on an XPU."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from pytest_opverify.backends.lookup import (
    find_function,
    function_names,
    modules_of,
    without_partial,
)
from pytest_opverify.backends.numpy.libraries import CuPy, Dpnp, Library, NumPy
from pytest_opverify.backends.protocol import Backend
from pytest_opverify.core.dtypes import NUMPY_NAMES, Array
from pytest_opverify.core.place import Place

__tracebackhide__ = True

_SUBMODULES = ("", "linalg.", "fft.")


class NumpyBackend(Backend):
    name = "numpy"
    package = "numpy"
    _builtin = True
    _sees_fallback = True

    def __init__(self, sycl_device: str = "") -> None:
        self._libraries: dict[str, Library] = {
            "cpu": NumPy(),
            "gpu": CuPy(),
            "xpu": Dpnp(sycl_device),
        }

    def device(self, kind: str, index: int) -> Any:
        return self._libraries[kind].device(index)

    def device_count(self, kind: str) -> int:
        return self._libraries[kind].count()

    def device_name(self, place: Place) -> str:
        return self._libraries[place.kind].device_name(place.native)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, (np.ndarray, np.generic)) or self._holder(value) is not None

    def to_tensor(self, array: Array, place: Place) -> Any:
        return self._libraries[place.kind].to_tensor(array, place.native)

    def to_numpy(self, tensor: Any, place: Place) -> Array:
        if type(tensor) is np.ndarray and place.kind == "cpu":
            return np.array(tensor)
        library = self._holder(tensor) or self._libraries["cpu"]
        if isinstance(library, NumPy):
            place._report_host_result()
        else:
            found = library.device_of(tensor)
            if library is not self._libraries[place.kind] or found != place.native:
                place._report_stray(found)
        return library.to_numpy(tensor)

    def _shared_array(self, tensor: Any, place: Place) -> Array | None:
        return tensor if place.kind == "cpu" and type(tensor) is np.ndarray else None

    def view(
        self,
        tensor: Any,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int,
        place: Place,
    ) -> Any:
        library = self._libraries[place.kind]
        return library.view(tensor, shape, tuple(s * tensor.itemsize for s in strides), offset)

    def _holder(self, value: object) -> Library | None:
        for library in self._libraries.values():
            if isinstance(value, getattr(sys.modules.get(library.package), "ndarray", ())):
                return library
        return None

    def operator(self, name: str) -> Callable[..., Any] | None:
        return find_function(_namespaces(), name.removeprefix("numpy.").removeprefix("np."))

    def operator_names(self) -> Iterable[str]:
        return function_names(_namespaces())

    def place_dtypes(self, place: Place) -> Iterable[object]:
        # No ml_dtypes types unless a case names them: many functions turn them into float32.
        lacking = self._libraries[place.kind].lacking_dtypes(place.native)
        return [name for name in NUMPY_NAMES if name not in lacking]

    def operator_dtypes(
        self, op: str | Callable[..., Any], place: Place
    ) -> Iterable[object] | None:
        function = self._counterpart(self.operator(op) if isinstance(op, str) else op, place)
        if not self._libraries[place.kind].is_ufunc(function):
            return None
        first_inputs = {
            np.dtype(loop[0]).name for loop in function.types if loop[0] in np.typecodes["All"]
        }
        return [name for name in self.place_dtypes(place) if name in first_inputs] or None

    @contextlib.contextmanager
    def activate(self, place: Place, mode: str) -> Iterator[None]:
        # The first undoes a case's np.seterr.
        with np.errstate(**np.geterr()), self._libraries[place.kind].activate(place):
            yield

    def _kernel_name(self, op: Any) -> str:
        # `abs` and `absolute` are one ufunc.
        function = self.operator(op) if isinstance(op, str) else without_partial(op)
        return function.__name__ if isinstance(function, np.ufunc) else _path_in_numpy(function)

    def _lacks(self, op: Any, place: Place) -> str:
        function = without_partial(self.operator(op) if isinstance(op, str) else op)
        if function is None:
            return ""
        packages = {module.partition(".")[0] for module in modules_of(function)}
        for kind, library in self._libraries.items():
            if kind not in ("cpu", place.kind) and packages.intersection(library.owns):
                return f"it is a {library.title} function, which runs on {kind} and not on {place}"
        if self._counterpart(function, place) is None:
            return f"{self._libraries[place.kind].title} has no {_path_in_numpy(function)}"
        return ""

    def _bind(self, function: Callable[..., Any], place: Place, mode: str) -> Callable[..., Any]:
        return self._libraries[place.kind].bind(self._counterpart(function, place), place)

    def _counterpart(self, function: Any, place: Place) -> Any:
        """For a function of NumPy, its namesake in the place's library, if there is one."""
        if place.kind == "cpu":
            return function
        if isinstance(function, functools.partial):
            inner = self._counterpart(function.func, place)
            return functools.partial(inner, *function.args, **function.keywords)
        path = _path_in_numpy(function)
        module = sys.modules[self._libraries[place.kind].package]
        return find_function([module], path) if path else function


def _namespaces() -> tuple[object, ...]:
    return (np, np.linalg, np.fft)


def _path_in_numpy(function: Any) -> str:
    paths = (f"{prefix}{getattr(function, '__name__', '')}" for prefix in _SUBMODULES)
    return next((path for path in paths if find_function([np], path) is function), "")
