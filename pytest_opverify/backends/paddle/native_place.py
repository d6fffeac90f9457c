"""A Paddle place that carries more than Paddle's own can."""

from __future__ import annotations

import functools
from typing import Any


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
