"""torch's process-wide settings: precision is set for a case, and all are put back afterwards."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

_C = torch._C

# Parents come first. A setting of "none" follows its parent.
_FP32_PARENTS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
_FP32_LEAVES = tuple((lib, op) for lib in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn"))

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
    with contextlib.ExitStack() as undo:
        _keep_general(undo)
        _set_float32(undo, allow_tf32)
        for name in (*_SHORTCUTS, *_DEEP_SHORTCUTS, *_OTHERS):
            before = getattr(_C, f"_get_{name}", lambda: None)()
            if before is None:  # This release or build lacks it.
                continue
            setter = getattr(_C, f"_set_{name}")
            undo.callback(setter, *(before if isinstance(before, tuple) else [before]))
            if name in _SHORTCUTS or (name in _DEEP_SHORTCUTS and not allow_tf32):
                setter(allow_tf32)
        yield


def _keep_general(undo: contextlib.ExitStack) -> None:
    def keep(read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        def restore(before: Any) -> None:
            if read() != before:
                write(before)

        undo.callback(restore, read())

    keep(torch.get_default_dtype, torch.set_default_dtype)
    keep(_default_device, torch.set_default_device)
    keep(torch.is_grad_enabled, torch.set_grad_enabled)
    keep(torch.get_num_threads, torch.set_num_threads)
    keep(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode)
    # It has no getter, and it holds for all of this thread's arithmetic, the reference's too.
    keep(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal)


def _default_device() -> Any:
    """None where the user has set none. `get_default_device` says "cpu" then."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return getattr(context, "device", None)


def _set_float32(undo: contextlib.ExitStack, allow_tf32: bool) -> None:
    """torch has two sets of switches, and reading the older raises when they disagree."""
    matmul = _read(torch.get_float32_matmul_precision, "highest")
    cudnn = _read(_C._get_cudnn_allow_tf32, True)
    newer = hasattr(_C, "_set_fp32_precision_setter")
    for key in (*_FP32_PARENTS, *_FP32_LEAVES) if newer else ():
        setter = functools.partial(_C._set_fp32_precision_setter, *key)
        undo.callback(setter, _C._get_fp32_precision_getter(*key))
        setter("none")
    # Undone first, since they also write to the newer ones.
    undo.callback(torch.set_float32_matmul_precision, matmul)
    undo.callback(_C._set_cudnn_allow_tf32, cudnn)
    torch.set_float32_matmul_precision("high" if allow_tf32 else "highest")
    _C._set_cudnn_allow_tf32(allow_tf32)


def _read(getter: Callable[[], Any], default: Any) -> Any:
    try:
        return getter()
    except RuntimeError:  # Only the newer switch was set, so the older has its default.
        return default
