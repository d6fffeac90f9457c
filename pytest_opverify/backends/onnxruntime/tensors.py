"""NumPy arrays to `OrtValue`s on the host and back, bit for bit."""

from __future__ import annotations

import ctypes
import re
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto

from pytest_opverify.core.dtypes import NUMPY_NAMES, Array, parse_dtype, plain_copy
from pytest_opverify.core.errors import UsageError

__tracebackhide__ = True

# From our name to ONNX's. Left out: strings, complex, and types of less than a byte.
_ONNX_NAMES = {
    **{name: name for name in (*NUMPY_NAMES, "bfloat16") if "complex" not in name},
    "float32": "float",
    "float64": "double",
    **{f"float8_{form}": f"float8{form}" for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
}
_OUR_NAMES = {theirs: ours for ours, theirs in _ONNX_NAMES.items()}


def element_type(dtype: object) -> int:
    name = parse_dtype(dtype).name
    if name not in _ONNX_NAMES:
        raise UsageError(f"ONNX Runtime takes no {name} tensor. Leave it out of the case's dtypes.")
    return int(getattr(TensorProto, _ONNX_NAMES[name].upper()))


def dtype_name(onnx_type: str) -> str | None:
    """Our name for the elements of a type such as "tensor(float)" or "seq(tensor(float))"."""
    inner = re.search(r"tensor\((\w+)\)", onnx_type.lower())
    return _OUR_NAMES.get(inner[1]) if inner else None


def is_tensor(value: object) -> bool:
    return isinstance(value, onnxruntime.OrtValue)


def from_array(array: Array) -> Any:
    element = element_type(array.dtype)
    array = plain_copy(array)
    if array.dtype.name in NUMPY_NAMES:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    bits = array.view(f"uint{8 * array.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, element)


def to_array(value: Any) -> Array:
    name = dtype_name(value.data_type())
    if name is None or name in NUMPY_NAMES:
        return np.array(value.numpy())
    # `numpy` refuses the ml_dtypes types.
    array = np.empty(value.shape(), parse_dtype(name))
    if value.device_name() != "cpu":
        raise UsageError(f"a {name} OrtValue can be read only from the host. Bind it to the CPU.")
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
