"""torch's process-wide settings: precision is set for a case, and all are put back afterwards."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

_C = torch._C

# By the names of their getter and setter in `torch._C`. Each lets a sum lose precision.
_SHORTCUTS = (
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
    "onednn_allow_tf32",
)
# These lose more than a default anywhere does, so asking for TF32 leaves them as they are.
_DEEP_SHORTCUTS = ("cublas_allow_fp16_accumulation", "math_sdp_allow_fp16_bf16_reduction")
_OTHERS = (
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "cudnn_depthwise_kernel"),
    *("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled", "miopen_immediate", "qengine"),
    *("cpu_allow_fp16_reduced_precision_reduction", "deterministic_fill_uninitialized_memory"),
    *("linalg_preferred_backend", "sdp_priority_order", "warnAlways", "graph_executor_optimize"),
)
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn", "overrideable", "fa3")

Setting = tuple[Callable[[], Any], Callable[..., Any]]
"""A getter and a setter."""


@contextlib.contextmanager
def isolated(device: Any, allow_tf32: bool) -> Iterator[None]:
    settings = _settings(device.type)
    before = [read() for read, _ in settings]
    try:
        with set_for(device, allow_tf32), _triton_set_for(allow_tf32):
            for name in _SHORTCUTS if allow_tf32 else (*_SHORTCUTS, *_DEEP_SHORTCUTS):
                if name in _SWITCHES:
                    _SWITCHES[name][1](allow_tf32)
            yield
    finally:
        for (read, write), value in zip(settings, before, strict=True):
            if read() != value:
                write(*(value if isinstance(value, tuple) else [value]))


@contextlib.contextmanager
def poisoning() -> Iterator[None]:
    """torch fills new tensors only in its deterministic mode, which may choose other kernels."""
    options: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), options.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(mode or "warn")
    options.fill_uninitialized_memory = True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        options.fill_uninitialized_memory = fills


_TRITON_PRECISION = "TRITON_F32_DEFAULT"


@contextlib.contextmanager
def _triton_set_for(allow_tf32: bool) -> Iterator[None]:
    """`tl.dot` reads the variable as a kernel is compiled, and by default takes TF32.

    Triton's cache on disk has the variable in its key. A kernel's cache in memory does not
    (`JITFunction.run` in triton/runtime/jit.py), and has no public way to be emptied.
    """

    def put(value: str | None) -> None:
        os.environ.pop(_TRITON_PRECISION, None)
        if value is not None:
            os.environ[_TRITON_PRECISION] = value

    with contextlib.ExitStack() as undo:
        undo.callback(put, os.environ.get(_TRITON_PRECISION))
        # Not "tf32", which is an error on the GPUs that lack it.
        put(None if allow_tf32 else "ieee")
        if knobs := sys.modules.get("triton.knobs"):
            undo.enter_context(knobs.language.scope())
            knobs.language.fp32_default = knobs.env  # A value set in Python would win.
        yield


def _default_device() -> Any:
    """None where the user has set none. `get_default_device` says "cpu" then."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return getattr(context, "device", None)


def _in_c(getter: str, setter: str) -> Setting | None:
    """None where this release or build lacks it."""
    with contextlib.suppress(AttributeError, RuntimeError):
        if getattr(_C, getter)() is not None:
            return getattr(_C, getter), getattr(_C, setter)
    return None


_SWITCHES = {
    name: setting
    for name in (*_SHORTCUTS, *_DEEP_SHORTCUTS, *_OTHERS)
    if (setting := _in_c(f"_get_{name}", f"_set_{name}"))
}


@functools.cache
def _settings(device_type: str) -> list[Setting]:
    attention = (_in_c(f"_get_{k}_sdp_enabled", f"_set_sdp_use_{k}") for k in _ATTENTION_KERNELS)
    types = filter(torch.amp.is_autocast_available, dict.fromkeys(("cpu", "cuda", device_type)))
    autocast = [
        (functools.partial(read, kind), functools.partial(write, kind))
        for kind in types
        for read, write in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        )
    ]
    return [
        # It has no getter, and it holds for all of this thread's arithmetic, the reference's too.
        (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (_default_device, torch.set_default_device),
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        (
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            torch.set_anomaly_enabled,
        ),
        (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
        (_C._check_sparse_tensor_invariants, _C._set_check_sparse_tensor_invariants),
        *autocast,
        *filter(None, attention),
        *_SWITCHES.values(),
    ]


# Turns TF32 on or off for a case, and leaves no trace of that.
#
# torch has two sets of switches. The older ones also write to the newer, and reading an older one
# raises when they disagree. A newer one that is "none" follows its parent, and reading it gives
# the parent's value. So the values are read with the parents out of the way.

Key = tuple[str, str]

_HAS_NEWER = hasattr(_C, "_set_fp32_precision_setter")
_PARENTS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all")) if _HAS_NEWER else ()
_LEAVES = tuple((lib, op) for lib, _ in _PARENTS[1:] for op in ("matmul", "conv", "rnn"))
_CUDNN = tuple(key for key in _LEAVES if key[0] == "cuda" and key[1] != "matmul")
# cuDNN's start as "TF32 unless a parent says otherwise", which Python cannot set again
# (Float32Precision::DEFAULT in ATen/Context.h). So only a case that can use cuDNN touches them.
_UNSET = "default"


@contextlib.contextmanager
def set_for(device: Any, allow_tf32: bool) -> Iterator[None]:
    matmul = _older(torch.get_float32_matmul_precision, "highest")
    cudnn = _older(_C._get_cudnn_allow_tf32, True)
    before = _take_newer()
    try:
        for key in _LEAVES:
            if key not in _CUDNN:
                _C._set_fp32_precision_setter(*key, "none")
        torch.set_float32_matmul_precision("high" if allow_tf32 else "highest")
        if device.type == "cuda":
            _C._set_cudnn_allow_tf32(allow_tf32)
        yield
    finally:
        now = _take_newer()
        torch.set_float32_matmul_precision(matmul)
        if not _HAS_NEWER or any(now[key] != before[key] for key in _CUDNN):
            _C._set_cudnn_allow_tf32(cudnn)
        for key, value in before.items():
            if value != _UNSET:
                _C._set_fp32_precision_setter(*key, value)


def _take_newer() -> dict[Key, str]:
    """Each one's own value. The parents are "none" afterwards."""
    found = {}
    for key in _PARENTS:
        found[key] = _C._get_fp32_precision_getter(*key)
        _C._set_fp32_precision_setter(*key, "none")
    found |= {key: _C._get_fp32_precision_getter(*key) for key in _LEAVES}
    if _CUDNN:
        _C._set_fp32_precision_setter("cuda", "all", "ieee")
        for key in _CUDNN:
            if found[key] == "tf32" and _C._get_fp32_precision_getter(*key) == "ieee":
                found[key] = _UNSET
        _C._set_fp32_precision_setter("cuda", "all", "none")
    return found


def _older(getter: Callable[[], Any], default: Any) -> Any:
    try:
        return getter()
    except RuntimeError:  # Only the newer switch was set, so the older has its default.
        return default
