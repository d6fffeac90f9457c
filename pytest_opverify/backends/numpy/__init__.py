"""The embedded default: NumPy on the CPU, CuPy on a GPU, and dpnp on an XPU.

CuPy and dpnp are imported only when their place is looked for.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pytest_opverify.backends.host import check_index, read_joined, script_of
from pytest_opverify.backends.lookup import (
    find_function,
    function_names,
    modules_of,
    without_partial,
)
from pytest_opverify.backends.numpy import reference
from pytest_opverify.core.arrays import plain_copy
from pytest_opverify.core.backend import (
    Backend,
    Place,
    SupportsKernelRegistry,
    SupportsSeeding,
    cpu_name,
)
from pytest_opverify.core.dtypes import NUMPY_NAMES, Array
from pytest_opverify.core.errors import PlaceUnavailable, describe
from pytest_opverify.core.references import Rounding, SupportsReferences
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
        # Else a broadcast axis would become the innermost.
        return np.array(array, order="C" if 0 in array.strides else "K")

    def to_numpy(self, tensor: Any) -> Array:
        return np.array(tensor)

    def view(self, flat: Any, shape: Sizes, byte_strides: Sizes, offset: int) -> Any:
        return np.ndarray(shape, flat.dtype, flat, offset * flat.itemsize, byte_strides)

    def activate(self, place: Place) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def bind(self, function: Callable[..., Any], place: Place) -> Callable[..., Any]:
        return function

    def seed(self, seed: int, native: Any) -> None:
        np.random.seed(seed)

    def random(self, size: int, native: Any) -> Any:
        return np.random.random(size).astype("float32")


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
        return read_joined(lambda: np.asarray(tensor.get()), tensor.device.synchronize)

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

    def seed(self, seed: int, native: Any) -> None:
        # Each device has its own generator. Without cuRAND there is none, and the rest still works.
        with native, contextlib.suppress(ImportError, OSError, RuntimeError):
            self.module.random.seed(seed)

    def random(self, size: int, native: Any) -> Any:
        with native:
            return self.module.random.random(size, dtype="float32")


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

    def seed(self, seed: int, native: Any) -> None:
        self.module.random.seed(seed, device=native)

    def random(self, size: int, native: Any) -> Any:
        return self.module.random.random(size, device=native).astype("float32")


def _matches(filter_string: str, words: list[str]) -> bool:
    """Whether "opencl:cpu:0" fits a filter such as "cpu", "opencl:cpu" or "opencl:cpu:0"."""
    parts = iter(filter_string.split(":"))
    return all(word in parts for word in words)


def _takes_device(function: Callable[..., Any]) -> bool:
    try:
        return "device" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


_SUBMODULES = ("", "linalg.", "fft.")


class NumpyBackend(Backend, SupportsKernelRegistry, SupportsReferences, SupportsSeeding):
    name = "numpy"
    has_negative_strides = True
    package = "numpy"
    reports_every_fallback = True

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
            if place.kind != "cpu":
                place.report_fallback(f"a result is a NumPy array on the host, not on {place}")
        else:
            found = library.device_of(tensor)
            if library is not self._libraries[place.kind] or found != place.native:
                place.report_stray(found)
        return library.to_numpy(tensor)

    def shared_array(self, tensor: Any, place: Place) -> Array | None:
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

    def strides_of(self, value: Any, place: Place) -> tuple[tuple[int, ...], int] | None:
        if not isinstance(value, np.ndarray) or value.flags.c_contiguous or place.kind != "cpu":
            return None
        return tuple(s // value.itemsize for s in self.to_tensor(value, place).strides), 0

    def script(self, place: Place) -> str:
        return script_of("numpy")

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

    def flushes_on(self, place: Place) -> bool:
        # CuPy compiles every kernel with -ftz=true (cupy/cuda/compiler.py), which spares float64.
        is_double = str(place.case_dtype) in ("float64", "complex128")
        return isinstance(self._libraries[place.kind], CuPy) and not is_double

    def run_reference(
        self, function: Callable[..., Any], arrays: Sequence[Array], rounding: Rounding | None
    ) -> tuple[Any, bool]:
        return reference.run(function, arrays, rounding)

    def backward_steps(self, forward: Callable[..., list[Any]], inputs: list[Any]) -> set[str]:
        return set()

    def seed_generator(self, seed: int, place: Place) -> None:
        self._libraries[place.kind].seed(seed, place.native)

    def random_tensor(self, size: int, place: Place) -> Any:
        return self._libraries[place.kind].random(size, place.native)

    def registered_kernels(self, place: Place) -> Mapping[str, Iterable[object] | None]:
        names = self.operator_names()
        return {self.kernel_name(name): self.operator_dtypes(name, place) for name in names}

    def kernel_name(self, op: Any) -> str:
        # `abs` and `absolute` are one ufunc.
        function = self.operator(op) if isinstance(op, str) else without_partial(op)
        return function.__name__ if isinstance(function, np.ufunc) else _path_in_numpy(function)

    def why_unsupported(self, op: Any, place: Place) -> str:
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

    def bind_function(
        self, function: Callable[..., Any], place: Place, mode: str
    ) -> Callable[..., Any]:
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
