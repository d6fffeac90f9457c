"""The benchmark's operators and kernels, and the tools from which the NumPy ones are made."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

SINGLE = ("float32",)
HALVES = ("float16", "bfloat16")
WIDE = ("float32", "bfloat16")
DTYPES = (*SINGLE, *HALVES)


Shape = tuple[int, ...]


@dataclass(frozen=True)
class Operator:
    ref: Callable[..., Any]
    large: tuple[Shape, ...]
    """The inputs for `op.check`."""
    small: tuple[Shape, ...]
    """The example for `op.explore` and `op.check_grad`."""
    span: tuple[float, float] = (-1, 1)
    options: dict[str, Any] = field(default_factory=dict)
    """For `op_case`."""


def elementwise(ref: Callable[..., Any], count: int = 1, **more: Any) -> Operator:
    return Operator(ref, ((4096,),) * count, ((4, 64),) * count, **{"span": (-4, 4), **more})


def by_row(ref: Callable[..., Any], shape: Shape, **more: Any) -> Operator:
    return Operator(ref, (shape,), ((4, 64),), **more)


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


class WrongKernels(list[Kernel]):
    def add(self, operator: str, name: str, function: Any, dtypes: Any = DTYPES) -> None:
        self.add_raw(operator, name, in_float32(function), dtypes)

    def add_raw(self, operator: str, name: str, function: Any, dtypes: Any = DTYPES) -> None:
        """For one that gets the arrays in the case's dtype and layout."""
        self.append(Kernel(operator, name, function, dtypes=dtypes))


def real_kernels(backend: str, functions: dict[str, Any]) -> list[Kernel]:
    # Paddle has few half-precision kernels for the CPU.
    dtypes = SINGLE if backend == "paddle" else DTYPES
    return [Kernel(name, backend, f, backend, dtypes) for name, f in functions.items()]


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


def body(x: Any, width: int) -> Any:
    return x[..., : x.shape[-1] // width * width]


def padded(x: Any, width: int) -> Any:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % width)])


def in_body(x: Any, vector: Callable[..., Any], scalar: Callable[..., Any]) -> Any:
    flat, end = x.reshape(-1), x.size // 8 * 8
    return np.concatenate([vector(flat[:end]), scalar(flat[end:])]).reshape(x.shape)


def rows(x: Any) -> Any:
    return x[..., None]


def f32(x: Any) -> Any:
    return x.astype("float32")
