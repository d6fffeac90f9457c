"""NumPy arrays to torch tensors and back, bit for bit."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from pytest_opverify.backends.torch.devices import synchronize
from pytest_opverify.core.dtypes import NUMPY_NAMES, Array, DType, parse_dtype, plain_copy
from pytest_opverify.core.errors import UsageError

__tracebackhide__ = True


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


def to_array(tensor: Any, copies: bool = True) -> Array:
    """The finished values on the host."""
    if not tensor.is_cpu:
        synchronize(tensor.device)
        tensor = tensor.cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.detach().to_dense()
    dtype, _, is_bridged = _known_dtype(tensor.dtype)
    if is_bridged:
        array: Array = tensor.numpy(force=True)
    else:
        bits = getattr(torch, f"int{8 * dtype.itemsize}")
        array = tensor.detach().resolve_conj().resolve_neg().view(bits).numpy().view(dtype)
    return np.array(array) if copies else array
