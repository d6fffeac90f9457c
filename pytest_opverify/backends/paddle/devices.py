"""Paddle's places."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import paddle
from paddle.base import core

from pytest_opverify.backends.host import check_index
from pytest_opverify.core.backend import Place, cpu_name
from pytest_opverify.core.errors import PlaceUnavailable

__tracebackhide__ = True


def custom_types() -> dict[str, str]:
    """From kind to the name under which a device plugin has registered."""
    return {name.lower(): name for name in core.get_all_custom_device_type() or ()}


def count(kind: str) -> int:
    if kind == "cpu":
        return 1
    if kind in custom_types():
        return int(core.get_custom_device_count(custom_types()[kind]))
    if kind == "gpu":
        if not core.is_compiled_with_cuda():
            raise PlaceUnavailable("this Paddle build has no CUDA support")
        return int(core.get_cuda_device_count())
    if kind == "xpu":
        if not core.is_compiled_with_xpu():
            raise PlaceUnavailable("this Paddle build has no XPU support")
        return int(core.get_xpu_device_count())
    raise PlaceUnavailable(f"Paddle has loaded no device plugin for {kind}")


def find_device(kind: str, index: int) -> Any:
    # Counted first: constructing an absent place logs to stderr, or aborts the process.
    check_index("Paddle", kind, index, count(kind))
    if kind in custom_types():
        return paddle.CustomPlace(custom_types()[kind], index)
    if kind == "cpu":
        return paddle.CPUPlace()
    return (paddle.CUDAPlace if kind == "gpu" else paddle.XPUPlace)(index)


def name_of(place: Place) -> str:
    if place.kind == "cpu":
        return cpu_name()
    if place.kind in custom_types():
        device_type, name = custom_types()[place.kind], ""
        with contextlib.suppress(Exception):  # Older releases and plugins cannot say.
            name = core.get_device_properties(device_type, place.index).name
        return name or f"the custom device {device_type}:{place.index}"
    if place.kind == "gpu":
        return str(paddle.device.cuda.get_device_name(place.index))
    return f"Kunlunxin {core.XPUVersion(core.get_xpu_device_version(place.index)).name}"


def seed(value: int, place: Place) -> None:
    # Not `paddle.seed`, which starts every device of the machine.
    core.default_cpu_generator().manual_seed(value)
    if place.kind in custom_types():
        core.default_custom_device_generator(place.native).manual_seed(value)
    elif place.kind != "cpu":
        generator = getattr(core, f"default_{'cuda' if place.kind == 'gpu' else 'xpu'}_generator")
        generator(place.index).manual_seed(value)


def random_tensor(size: int) -> Any:
    return paddle.rand([size], "float32")


def check_result(place: Place, found: Any) -> None:
    """Before reading a tensor that lies on `found`: wait for the place, and hold it to that."""
    if place.kind != "cpu":
        paddle.device.synchronize(place.native)
    if not found._equals(place.native):
        place.report_stray(found)


def native_with(native: Any, extras: object) -> Any:
    """A copy of the place `native` that also has the attributes of `extras`."""
    arguments: tuple[Any, ...] = ()
    kind = type(native).__name__
    if kind == "CustomPlace":
        arguments = (native.get_device_type(), native.get_device_id())
    elif kind != "CPUPlace":
        arguments = (native.get_device_id(),)
    copy = _open_class(native.__class__)(*arguments)
    copy._extras = extras
    return copy


@functools.cache
def _open_class(closed: Any) -> Any:
    def fallback(self: Any, name: str) -> Any:
        return getattr(vars(self).get("_extras"), name)

    return type(closed.__name__, (closed,), {"__getattr__": fallback})
