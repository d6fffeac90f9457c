"""torch's devices, and copies of NumPy arrays to and from them, bit for bit.

Each type of device has a module in the image of `torch.cuda`, with gaps.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pytest_opverify.backends.host import check_index, read_joined
from pytest_opverify.core.arrays import plain_copy
from pytest_opverify.core.backend import cpu_name
from pytest_opverify.core.dtypes import NUMPY_NAMES, Array, DType, parse_dtype
from pytest_opverify.core.errors import PlaceUnavailable, UsageError, describe, type_name

__tracebackhide__ = True


# uint16, uint32, uint64 and float8 have few kernels, so they run only where a case names them.
_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)


def _type_of(kind: str) -> str:
    return "cuda" if kind == "gpu" else kind


def extra_kinds() -> list[str]:
    # torch has modules for these in every build. Any other is there because a plugin put it there.
    built_in = [kind for kind in ("mps", "mtia") if hasattr(torch, kind) and _is_available(kind)]
    plugins = (torch._C._get_privateuse1_backend_name(), "hpu", "xla")
    return [*built_in, *(kind for kind in plugins if hasattr(torch, kind))]


def _is_available(device_type: str) -> bool:
    with warnings.catch_warnings():
        # A driver that fails only warns here. `count` asks again for the reason.
        warnings.simplefilter("ignore")
        return bool(getattr(getattr(torch, device_type), "is_available", lambda: True)())


def count(kind: str) -> int:
    device_type = _type_of(kind)
    if device_type == "cpu":
        return 1
    built = {"cuda": torch._C._has_cuda, "xpu": torch._C._has_xpu, "mps": torch._C._has_mps}
    if not built.get(device_type, True):
        raise PlaceUnavailable(f"this torch build has no {device_type.upper()} support")
    module = getattr(torch, device_type, None)
    if module is None:
        raise PlaceUnavailable(f"no plugin has registered the device {kind} with torch")
    if _is_available(device_type):
        return int(module.device_count()) if hasattr(module, "device_count") else 1
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            getattr(module, "init", lambda: None)()
    except Exception as error:
        raise PlaceUnavailable(f"torch cannot start its {kind} driver: {describe(error)}") from None
    return 0


def find_device(kind: str, index: int) -> Any:
    check_index("torch", kind, index, count(kind))
    return torch.device("cpu") if kind == "cpu" else torch.device(_type_of(kind), index)


def is_same(found: Any, device: Any) -> bool:
    return bool((found.type, found.index or 0) == (device.type, device.index or 0))


def name_of(device: Any) -> str:
    if device.type == "cpu":
        return cpu_name()
    if device.type == "mps":
        return str(getattr(torch.backends.mps, "get_name", lambda: "an Apple GPU")())
    module = getattr(torch, device.type)
    if hasattr(module, "get_device_name"):
        return str(module.get_device_name(device.index))
    return f"the out-of-tree device {device}"


def dtypes(device: Any) -> list[str]:
    lacks_double = device.type == "mps" or (
        device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    )
    return [name for name in _DTYPES if not (lacks_double and name in ("float64", "complex128"))]


def plugin_of(device: Any) -> str:
    """The module that has registered an out-of-tree device."""
    own = getattr(torch, device.type, None)
    name = str(getattr(own, "__name__", type(own).__module__)).partition(".")[0]
    return "" if name in ("torch", "builtins") else name


def strides_of(tensor: Any) -> tuple[tuple[int, ...], int] | None:
    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    is_packed = tensor.is_contiguous() and not tensor.storage_offset()
    return None if is_packed else (tuple(tensor.stride()), int(tensor.storage_offset()))


def has_views(device: Any) -> bool:
    key = torch._C._dispatch_key_for_device(device.type)
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key("aten::as_strided", key))


@contextlib.contextmanager
def selected(device: Any) -> Iterator[None]:
    """Make `device` the current one of its type."""
    module: Any = getattr(torch, device.type, None)
    if device.type == "cpu" or not all(
        hasattr(module, f) for f in ("current_device", "set_device")
    ):
        yield
        return
    before = module.current_device()
    module.set_device(device.index or 0)
    try:
        yield
    finally:
        module.set_device(before)


def seed(value: int, device: Any) -> None:
    # Not `torch.manual_seed`, which leaves a call waiting for each driver that has not started.
    torch.default_generator.manual_seed(value)
    if device.type != "cpu" and hasattr(module := getattr(torch, device.type), "manual_seed"):
        with selected(device):
            module.manual_seed(value)


def random_tensor(size: int, device: Any) -> Any:
    """A device without a generator of its own uses the CPU's."""
    has_own = hasattr(getattr(torch, device.type), "manual_seed")
    return torch.rand(size, device=device if has_own else "cpu").to(device)


def synchronize(device: Any) -> None:
    """Wait for every stream. A copy to the host waits only for the current one."""
    wait = getattr(getattr(torch, device.type, None), "synchronize", None)
    if wait is not None:
        # Without an argument, which `torch.mps.synchronize` does not take.
        with selected(device):
            wait()


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


# Cached, since NumPy works out a dtype's name anew each time.
@functools.cache
def _known_dtype(dtype: object) -> tuple[DType, Any, bool]:
    """NumPy's and torch's, and whether torch's NumPy bridge knows it."""
    ours = parse_dtype(dtype)
    theirs = getattr(torch, ours.name, None)
    if not isinstance(theirs, torch.dtype):
        raise UsageError(f"torch has no dtype {ours.name}. Leave it out of the case's dtypes.")
    return ours, theirs, ours.name in NUMPY_NAMES


def torch_dtype(dtype: object) -> Any:
    return _known_dtype(dtype)[1]


def from_array(array: Array) -> Any:
    """A copy on the CPU."""
    _, dtype, is_bridged = _known_dtype(array.dtype)
    flags = array.flags
    if not (flags.c_contiguous and flags.writeable and flags.aligned and array.dtype.isnative):
        array = plain_copy(array)
    # torch's NumPy bridge knows no ml_dtypes type, so those cross it as integers.
    if is_bridged:
        shared = torch.from_numpy(array)
    else:
        shared = torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(dtype)
    # Cloned into torch's own memory, which an `out=` argument may resize.
    return shared.clone(memory_format=torch.contiguous_format)


def plain(tensor: Any) -> Any:
    """The tensor's memory as other kernels see it, without what a subclass adds to reading it."""
    if type(tensor) is torch.Tensor and not vars(tensor):
        return tensor
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise AssertionError(
            f"a result is a {type_name(tensor)}, whose __torch_dispatch__ may compute its values "
            "only when they are read. Test a function that returns the plain tensors inside it."
        )
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor.detach(tensor)


def empty_bytes(size: int) -> Any:
    return torch.empty(size, dtype=torch.uint8, device="cpu").numpy()


def to_array(tensor: Any, copies: bool = True) -> Array:
    """The finished values on the host."""
    if tensor.is_cpu:
        return _from_cpu(tensor, copies)
    return from_device([tensor], tensor.device)[0]


def from_device(tensors: list[Any], device: Any) -> list[Array]:
    """All at once, since the wait for one would hide that another was not finished."""

    def read() -> list[Array]:
        return [_from_cpu(tensor.cpu(), copies=True) for tensor in tensors]

    current_stream = getattr(getattr(torch, device.type, None), "current_stream", None)
    if current_stream is None:
        synchronize(device)
        return read()
    with selected(device):
        current_stream().synchronize()
    return read_joined(read, lambda: synchronize(device))


def _from_cpu(tensor: Any, copies: bool) -> Array:
    if tensor.layout != torch.strided:
        tensor = tensor.detach().to_dense()
    dtype, _, is_bridged = _known_dtype(tensor.dtype)
    if is_bridged:
        array: Array = tensor.numpy(force=True)
    else:
        bits = getattr(torch, f"int{8 * dtype.itemsize}")
        array = tensor.detach().resolve_conj().resolve_neg().view(bits).numpy().view(dtype)
    return np.array(array) if copies else array
