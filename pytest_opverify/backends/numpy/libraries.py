"""The three array libraries. CuPy and dpnp are imported only when their place is looked for."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pytest_opverify.backends.devices import check_index
from pytest_opverify.backends.host import cpu_name
from pytest_opverify.core.dtypes import Array, plain_copy
from pytest_opverify.core.errors import PlaceUnavailable, describe
from pytest_opverify.core.place import Place
from pytest_opverify.core.trees import leaves

__tracebackhide__ = True

Sizes = tuple[int, ...]


class Library:
    """What the libraries differ in. The defaults are NumPy's."""

    title: str
    package: str
    owns: tuple[str, ...] = ()
    """The packages whose functions take its arrays only."""

    @functools.cached_property
    def module(self) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return importlib.import_module(self.package)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == self.package:
                raise PlaceUnavailable(f"{self.title} is not installed") from None
            raise PlaceUnavailable(f"{self.title} failed to import: {describe(error)}") from None

    def count(self) -> int:
        return 1

    def device(self, index: int) -> Any:
        check_index(self.title, "cpu", index, self.count())
        return "cpu"

    def device_name(self, native: Any) -> str:
        return cpu_name()

    def device_of(self, tensor: Any) -> Any:
        return "cpu"

    def lacking_dtypes(self, native: Any) -> list[str]:
        return []

    def is_ufunc(self, function: object) -> bool:
        return isinstance(function, self.module.ufunc)

    def to_tensor(self, array: Array, native: Any) -> Any:
        return np.array(array)

    def to_numpy(self, tensor: Any) -> Array:
        return np.array(tensor)

    def view(self, flat: Any, shape: Sizes, byte_strides: Sizes, offset: int) -> Any:
        return np.ndarray(shape, flat.dtype, flat, offset * flat.itemsize, byte_strides)

    def activate(self, place: Place) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def bind(self, function: Callable[..., Any], place: Place) -> Callable[..., Any]:
        return function


class NumPy(Library):
    title, package = "NumPy", "numpy"


class CuPy(Library):
    title, package, owns = "CuPy", "cupy", ("cupy", "cupyx")

    def count(self) -> int:
        runtime = self.module.cuda.runtime
        try:
            return int(runtime.getDeviceCount())
        except runtime.CUDARuntimeError as error:
            raise PlaceUnavailable(f"CuPy finds no gpu device: {error}") from None

    def device(self, index: int) -> Any:
        check_index(self.title, "gpu", index, self.count())
        return self.module.cuda.Device(index)

    def device_name(self, native: Any) -> str:
        name = self.module.cuda.runtime.getDeviceProperties(native.id)["name"]
        return f"{name.decode()} through CuPy {self.module.__version__}"

    def device_of(self, tensor: Any) -> Any:
        return tensor.device

    def to_tensor(self, array: Array, native: Any) -> Any:
        with native:
            return self.module.array(plain_copy(array))

    def to_numpy(self, tensor: Any) -> Array:
        # The whole device: `get` waits for the current stream only.
        tensor.device.synchronize()
        return np.asarray(tensor.get())

    def view(self, flat: Any, shape: Sizes, byte_strides: Sizes, offset: int) -> Any:
        return self.module.ndarray(shape, flat.dtype, flat[offset:].data, byte_strides)

    @contextlib.contextmanager
    def activate(self, place: Place) -> Iterator[None]:
        linalg = importlib.import_module("cupy._core._routines_linalg")
        before = {dtype: linalg.get_compute_type(dtype) for dtype in (np.float32, np.complex64)}
        wanted = linalg.COMPUTE_TYPE_TF32 if place.allow_tf32 else linalg.COMPUTE_TYPE_DEFAULT
        try:
            with place.native, self.module.cuda.get_current_stream():
                for dtype in before:
                    linalg.set_compute_type(dtype, wanted)
                yield
        finally:
            for dtype, compute_type in before.items():
                linalg.set_compute_type(dtype, compute_type)


class Dpnp(Library):
    title, package, owns = "dpnp", "dpnp", ("dpnp",)

    # Off, dpnp runs what it lacks with NumPy. The spelling is dpnp's.
    _STRICT = "__DPNP_RAISE_EXCEPION_ON_NUMPY_FALLBACK__"

    def __init__(self, wanted: str) -> None:
        self._wanted = wanted

    def _devices(self) -> list[Any]:
        self.module  # noqa: B018  It is dpnp that the user has to install, and dpctl comes with it.
        every = importlib.import_module("dpctl").get_devices()
        words = (self._wanted or "gpu").lower().split(":")
        found = [device for device in every if _matches(device.filter_string, words)]
        if not found:
            present = ", ".join(f"{d.filter_string} ({d.name.strip()})" for d in every) or "none"
            problem = (
                f"no SYCL device matches {self._wanted!r}"
                if self._wanted
                else "dpnp finds no SYCL GPU. Name another device with --op-sycl-device"
            )
            raise PlaceUnavailable(f"{problem}. Present: {present}")
        # One card shows once for each driver, so keep to the first driver.
        return [device for device in found if device.backend == found[0].backend]

    def count(self) -> int:
        return len(self._devices())

    def device(self, index: int) -> Any:
        devices = self._devices()
        check_index(self.title, "xpu", index, len(devices))
        return devices[index]

    def device_name(self, native: Any) -> str:
        return (
            f"{native.name} as SYCL {native.filter_string} through dpnp {self.module.__version__}"
        )

    def device_of(self, tensor: Any) -> Any:
        return tensor.sycl_device

    def lacking_dtypes(self, native: Any) -> list[str]:
        half = [] if native.has_aspect_fp16 else ["float16"]
        return half if native.has_aspect_fp64 else [*half, "float64", "complex128"]

    def is_ufunc(self, function: object) -> bool:
        return type(function).__module__.startswith("dpnp.") and hasattr(function, "types")

    def to_tensor(self, array: Array, native: Any) -> Any:
        # Without the dtype, a device that lacks float64 gets float32 and no error.
        array = plain_copy(array)
        return self.module.array(array, dtype=array.dtype, device=native)

    def to_numpy(self, tensor: Any) -> Array:
        tensor.sycl_queue.wait()
        return np.array(tensor.asnumpy())

    def view(self, flat: Any, shape: Sizes, byte_strides: Sizes, offset: int) -> Any:
        # Through the array inside, since dpnp's own strides count bytes only in newer releases.
        inner, strides = flat.get_array(), tuple(s // flat.itemsize for s in byte_strides)
        made = type(inner)(shape, dtype=flat.dtype, buffer=inner, strides=strides, offset=offset)
        return self.module.asarray(made)

    def activate(self, place: Place) -> contextlib.AbstractContextManager[object]:
        return self._strictness(True)

    @contextlib.contextmanager
    def _strictness(self, strict: bool) -> Iterator[None]:
        config = importlib.import_module("dpnp.config")
        before = getattr(config, self._STRICT, 1)
        setattr(config, self._STRICT, int(strict))
        try:
            yield
        finally:
            setattr(config, self._STRICT, before)

    def bind(self, function: Callable[..., Any], place: Place) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            has_array = any(isinstance(x, self.module.ndarray) for x in leaves((args, kwargs)))
            if not has_array and _takes_device(function):
                # dpnp has no current device, so `arange` and its like must be told.
                kwargs = {"device": place.native, **kwargs}
            try:
                return function(*args, **kwargs)
            except NotImplementedError as error:
                refused = re.search(r"function=(\S+).*fall back on NumPy", str(error), re.DOTALL)
                if refused is None:
                    raise
            place.report_fallback(f"dpnp runs {refused[1]} with NumPy")
            with self._strictness(False):
                return function(*args, **kwargs)

        return run


def _matches(filter_string: str, words: list[str]) -> bool:
    """Whether "opencl:cpu:0" fits a filter such as "cpu", "opencl:cpu" or "opencl:cpu:0"."""
    parts = iter(filter_string.split(":"))
    return all(word in parts for word in words)


def _takes_device(function: Callable[..., Any]) -> bool:
    try:
        return "device" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
