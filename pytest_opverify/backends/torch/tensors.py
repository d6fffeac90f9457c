"""NumPy arrays to torch tensors and back, bit for bit."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from pytest_opverify.backends.torch.devices import synchronize
from pytest_opverify.core.dtypes import NUMPY_NAMES, Array, parse_dtype, plain_copy
from pytest_opverify.core.errors import UsageError

__tracebackhide__ = True


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def torch_dtype(dtype: object) -> Any:
    name = parse_dtype(dtype).name
    if not isinstance(getattr(torch, name, None), torch.dtype):
        raise UsageError(f"torch has no dtype {name}. Leave it out of the case's dtypes.")
    return getattr(torch, name)


def from_array(array: Array) -> Any:
    """A copy on the CPU."""
    dtype = torch_dtype(array.dtype)
    array = plain_copy(array)
    # torch's NumPy bridge knows no ml_dtypes type, so those cross it as integers.
    bits = array if array.dtype.name in NUMPY_NAMES else array.view(f"int{8 * array.itemsize}")
    # Cloned into torch's own memory, which an `out=` argument may resize.
    return torch.from_numpy(bits).view(dtype).clone()


def to_array(tensor: Any) -> Array:
    """A finished copy on the host."""
    synchronize(tensor.device)
    tensor = tensor.cpu().detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    tensor = tensor.resolve_conj().resolve_neg()
    dtype = parse_dtype(tensor.dtype)
    if dtype.name in NUMPY_NAMES:
        return np.array(tensor.numpy())
    bits = getattr(torch, f"int{8 * dtype.itemsize}")
    return np.array(tensor.view(bits).numpy()).view(dtype)
