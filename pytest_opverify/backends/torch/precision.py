"""Turns TF32 on or off for a case, and leaves no trace of that.

torch has two sets of switches. The older ones also write to the newer, and reading an older one
raises when they disagree. A newer one that is "none" follows its parent, and reading it gives the
parent's value. So the values are read with the parents out of the way.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

_C = torch._C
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
