"""Execution providers as places. A place's `native` is a (provider, options) pair."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

import onnxruntime
from onnx import TensorProto, helper

from pytest_opverify.backends.host import check_index
from pytest_opverify.core.backend import Place, cpu_name
from pytest_opverify.core.errors import PlaceUnavailable, describe

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
_ON_NVIDIA = (CUDA, "TensorrtExecutionProvider")
# Those that take the option `device_id`.
_INDEXED = (*_ON_NVIDIA, *(f"{n}ExecutionProvider" for n in ("ROCM", "MIGraphX", "Dml", "CANN")))


def _available() -> dict[str, str]:
    """From kind to provider."""
    names = {
        p.removesuffix("ExecutionProvider").lower(): p
        for p in onnxruntime.get_available_providers()
    }
    return {"gpu" if name in ("cuda", "rocm") else name: p for name, p in names.items()}


def extra_kinds() -> list[str]:
    # The CPU build has the Azure provider, which has no kernels.
    return [kind for kind in _available() if kind != "azure" and kind.isidentifier()]


def count(kind: str) -> int:
    return max(1, len(nvidia_gpus())) if _available().get(kind) in _ON_NVIDIA else 1


def find_provider(kind: str, index: int) -> tuple[str, dict[str, str]]:
    provider = _available().get(kind)
    if provider is None:
        label = "CUDA" if kind == "gpu" else kind.upper() if kind == "xpu" else kind
        raise PlaceUnavailable(f"this ONNX Runtime build has no {label} provider")
    if provider in _ON_NVIDIA:
        check_index("ONNX Runtime", kind, index, len(nvidia_gpus()))
    elif provider not in _INDEXED:
        check_index("ONNX Runtime", kind, index, 1)
    native = (provider, {"device_id": str(index)} if provider in _INDEXED else {})
    if provider != CPU:
        _require_start(native)
    return native


def _require_start(native: tuple[str, dict[str, str]]) -> None:
    """A build lists a provider whose libraries are missing, and then quietly does without it."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), providers=[native], enable_fallback=False
        )
    except Exception as error:
        raise PlaceUnavailable(f"{native[0]} failed to start: {describe(error)}") from None
    if native[0] not in session.get_providers():
        raise PlaceUnavailable(f"{native[0]} failed to start; its driver or libraries are missing")


def name_of(place: Place) -> str:
    provider = place.native[0]
    if provider == CPU:
        return cpu_name()
    if provider in _ON_NVIDIA:
        return f"{nvidia_gpus()[place.index]} through {provider}"
    if provider == "OpenVINOExecutionProvider":
        # It is given no `device_type`, and then takes the one that it was built for.
        return f"{provider} on {onnxruntime.get_device().partition('-')[2] or 'its default device'}"
    return str(provider)


@functools.cache
def nvidia_gpus() -> list[str]:
    """Their names, from the driver. ONNX Runtime can neither count nor name them."""
    try:
        driver: Any = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise PlaceUnavailable(f"there is no NVIDIA driver: {error}") from None
    number, device, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(number)):
        raise PlaceUnavailable(f"the NVIDIA driver finds no device (CUDA error {status})")
    names = []
    for index in range(number.value):
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        names.append(name.value.decode())
    return names
