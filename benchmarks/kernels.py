"""What the benchmark's kernels are, and the tools from which the NumPy ones are made."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

SINGLE = ("float32",)
HALVES = ("float16", "bfloat16")
DTYPES = (*SINGLE, *HALVES)


@dataclass(frozen=True)
class Kernel:
    operator: str
    name: str
    function: Callable[..., Any]
    backend: str = "numpy"
    dtypes: tuple[str, ...] = DTYPES
    """For a wrong kernel, those in which it is wrong."""

    def __str__(self) -> str:
        return f"{self.operator}: {self.name}"


def in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """As most kernels do: load, compute in float32, and round once to store."""

    @functools.wraps(function)
    def kernel(*arrays: Any) -> Any:
        result = function(*(array.astype("float32") for array in arrays))
        return np.asarray(result).astype(arrays[0].dtype)

    return kernel


def one_by_one(x: Any) -> Any:
    """The sum of the last axis, kept in the dtype of `x`."""
    return x.cumsum(-1, x.dtype)[..., -1] if x.shape[-1] else np.zeros(x.shape[:-1], x.dtype)


def in_lanes(x: Any, lanes: int) -> Any:
    """The sum of the last axis, as a vector unit or a warp takes it."""
    padded = np.zeros((*x.shape[:-1], lanes * -(-x.shape[-1] // lanes)), x.dtype)
    padded[..., : x.shape[-1]] = x
    rounds = padded.reshape(*x.shape[:-1], padded.shape[-1] // lanes, lanes)
    return one_by_one(one_by_one(rounds.swapaxes(-1, -2)))


def with_digits(x: Any, digits: int) -> Any:
    """float32 values cut to fewer digits, as TF32 or a truncating store does."""
    bits = np.array(x, "float32").view("uint32")
    return np.where(np.isnan(x), x, (bits & np.uint32(2**32 - 2 ** (24 - digits))).view("float32"))


def as_stored(x: Any) -> Any:
    """What a kernel reads that takes the pointer and ignores the strides."""
    packed = np.empty(x.shape, x.dtype).strides
    return np.lib.stride_tricks.as_strided(x, strides=packed).copy()
