"""torch's process-wide settings: precision is set for a case, and all are put back afterwards."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

_C = torch._C

# Parents come first. A setting of "none" follows its parent.
_FP32_PARENTS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
_FP32_LEAVES = tuple((lib, op) for lib in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn"))
_FP32_KEYS = (*_FP32_PARENTS, *_FP32_LEAVES) if hasattr(_C, "_set_fp32_precision_setter") else ()

# By the names of their getter and setter in `torch._C`. Each lets a sum lose precision.
_SHORTCUTS = (
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
    "onednn_allow_tf32",
)
# These lose more than a default anywhere does, so asking for TF32 leaves them as they are.
_DEEP_SHORTCUTS = ("cublas_allow_fp16_accumulation", "math_sdp_allow_fp16_bf16_reduction")
_OTHERS = (
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
    *("mkldnn_enabled", "mkldnn_deterministic"),
)


@contextlib.contextmanager
def isolated(allow_tf32: bool) -> Iterator[None]:
    general = [read() for read, _ in _GENERAL]
    switches = [read() for read, _ in _SWITCHES.values()]
    older = _read(torch.get_float32_matmul_precision, "highest")
    cudnn = _read(_C._get_cudnn_allow_tf32, True)
    newer = [_C._get_fp32_precision_getter(*key) for key in _FP32_KEYS]
    try:
        _set_precision(allow_tf32)
        yield
    finally:
        for (_, write), before in zip(_SWITCHES.values(), switches, strict=True):
            write(*(before if isinstance(before, tuple) else [before]))
        # The older ones first, since they also write to the newer ones.
        _C._set_cudnn_allow_tf32(cudnn)
        torch.set_float32_matmul_precision(older)
        for key, before in zip(_FP32_KEYS[::-1], newer[::-1], strict=True):
            _C._set_fp32_precision_setter(*key, before)
        for (read, write), before in zip(_GENERAL, general, strict=True):
            if read() != before:
                write(before)


def _set_precision(allow_tf32: bool) -> None:
    """torch has two sets of switches, and reading the older raises when they disagree."""
    for key in _FP32_KEYS:
        _C._set_fp32_precision_setter(*key, "none")
    torch.set_float32_matmul_precision("high" if allow_tf32 else "highest")
    _C._set_cudnn_allow_tf32(allow_tf32)
    for name in _SHORTCUTS if allow_tf32 else (*_SHORTCUTS, *_DEEP_SHORTCUTS):
        if name in _SWITCHES:
            _SWITCHES[name][1](allow_tf32)


def _default_device() -> Any:
    """None where the user has set none. `get_default_device` says "cpu" then."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return getattr(context, "device", None)


def _read(getter: Callable[[], Any], default: Any) -> Any:
    try:
        return getter()
    except RuntimeError:  # Only the newer switch was set, so the older has its default.
        return default


# Each is a getter and a setter.
_GENERAL: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    # It has no getter, and it holds for all of this thread's arithmetic, the reference's too.
    (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (_default_device, torch.set_default_device),
    (torch.get_default_dtype, torch.set_default_dtype),
)
_SWITCHES = {
    name: (getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}"))
    for name in (*_SHORTCUTS, *_DEEP_SHORTCUTS, *_OTHERS)
    if getattr(_C, f"_get_{name}", lambda: None)() is not None  # A release or build may lack it.
}
