"""torch's devices. Each type has a module in the image of `torch.cuda`, with gaps."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from pytest_opverify.backends.devices import check_index
from pytest_opverify.backends.host import cpu_name
from pytest_opverify.core.errors import PlaceUnavailable, describe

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


def synchronize(device: Any) -> None:
    """Wait for every stream. A copy to the host waits only for the current one."""
    wait = getattr(getattr(torch, device.type, None), "synchronize", None)
    if wait is not None:
        # Without an argument, which `torch.mps.synchronize` does not take.
        with selected(device):
            wait()
