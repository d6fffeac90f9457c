"""Reads any framework's tensor into NumPy, without importing a framework that is not in use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pytest_opverify.core.backend import Place
from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.scope import TensorArray
from pytest_opverify.core.trees import map_leaves

__tracebackhide__ = True


def to_host(tree: Any, place: Place | None = None, copies: bool = True) -> Any:
    """`tree` with each tensor as a NumPy array. `place` reads those that only its backend can.

    Without `copies`, an array may share the memory of its tensor.
    """
    if type(tree) is np.ndarray:
        return tree

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, (np.ndarray, np.generic, str, bytes, type)):
            return leaf
        if isinstance(leaf, TensorArray):
            return list(leaf)
        array = _read_known(leaf, copies)
        if array is not None:
            return array
        if place is not None and place._backend.is_tensor(leaf):
            return place.numpy(leaf)
        if hasattr(leaf, "__array__"):
            return np.array(leaf)
        return np.from_dlpack(leaf) if hasattr(leaf, "__dlpack__") else leaf

    return map_leaves(tree, convert)


def _read_known(value: Any, copies: bool) -> Array | None:
    for base in type(value).__mro__:
        reader = _READERS.get((base.__module__.partition(".")[0], base.__name__))
        if reader is not None:
            return reader(value, copies)
    return None


def _from_torch(tensor: Any, copies: bool) -> Array:
    from pytest_opverify.backends.torch import devices

    return devices.to_array(tensor, copies)


def _from_paddle(tensor: Any, copies: bool) -> Array:
    from pytest_opverify.backends.paddle import tensors

    return tensors.to_array(tensor)


# By package and class name. `np.array` refuses these, or misreads their bfloat16 as uint16.
_READERS: dict[tuple[str, str], Callable[[Any, bool], Array]] = {
    ("torch", "Tensor"): _from_torch,
    ("paddle", "Tensor"): _from_paddle,
    ("paddle", "DenseTensor"): _from_paddle,
    ("cupy", "ndarray"): lambda array, _: np.asarray(array.get()),
    ("dpnp", "dpnp_array"): lambda array, _: np.array(array.asnumpy()),
}
