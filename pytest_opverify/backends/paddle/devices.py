"""Paddle's places."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.base import core

from pytest_opverify.core.errors import PlaceUnavailable, WrongPlaceError
from pytest_opverify.core.place import Place
from pytest_opverify.core.text import counted

__tracebackhide__ = True


def find_device(kind: str, index: int) -> Any:
    # Counted first: constructing an absent place logs to stderr, or aborts the process.
    if kind == "cpu":
        _check_index("CPU", index, 1)
        return paddle.CPUPlace()
    if kind == "gpu":
        if not core.is_compiled_with_cuda():
            raise PlaceUnavailable("this Paddle build has no CUDA support")
        _check_index("GPU", index, core.get_cuda_device_count())
        return paddle.CUDAPlace(index)
    if not core.is_compiled_with_xpu():
        raise PlaceUnavailable("this Paddle build has no XPU support")
    _check_index("XPU", index, core.get_xpu_device_count())
    return paddle.XPUPlace(index)


def _check_index(label: str, index: int, count: int) -> None:
    if count == 0:
        raise PlaceUnavailable(f"Paddle finds no {label}")
    if index >= count:
        raise PlaceUnavailable(f"Paddle finds {counted(count, label)}, so none with index {index}")


def require_on(place: Place, found: Any) -> None:
    """Refuse a tensor that lies on `found` when the case runs on `place`."""
    if not found._equals(place.native):
        raise WrongPlaceError(
            f"the result lies on {found}, but the case runs on {place.native}. "
            "Create tensors with place.tensor, and do not move them."
        )
