"""The kernels that a device has in torch's dispatcher, which does not list their dtypes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from pytest_opverify.backends.torch.calls import find_operator
from pytest_opverify.core.names import GRADIENT_SUFFIX

# They allocate, copy or view, so every call has some, and none is for their sake.
_PLUMBING = re.compile(
    r"_?empty.*|_copy_from.*|copy|_to_copy|as_strided|view|_reshape_alias|resize|set|is_set_to"
    r"|_local_scalar_dense|record_stream|_?(is_)?pin.*|_test_.*|_foobar"
)
HELPERS = ("fill", "zero")
# `relu` has no backward of its own.
_GRADIENTS = {"threshold": "relu"}


def _plain(name: str) -> str:
    """One name for the overloads and the in-place form."""
    name = name.removeprefix("aten::").partition(".")[0]
    return name if name.startswith("__") else name.removesuffix("_")


@functools.cache
def _kernels(device_type: str) -> frozenset[str]:
    key = torch._C._dispatch_key_for_device(device_type)
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    own = (name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, key))
    return frozenset(name for name in map(_plain, own) if not _PLUMBING.fullmatch(name))


def table(device: Any) -> Iterator[str]:
    """The backward of a kernel goes by that one's name, as `tanh_grad`."""
    kernels = _kernels(device.type)
    for name in kernels:
        forward = re.sub("_backward(_data)?$", "", name)
        if forward == name:
            yield name
        else:
            forward += "_forward" * (f"{forward}_forward" in kernels)
            yield _GRADIENTS.get(forward, forward) + GRADIENT_SUFFIX


def name_of(op: str | Callable[..., Any]) -> str:
    """Nothing for a function of the user's, whatever it is called."""
    if isinstance(op, str):
        return _plain(op.rpartition("aten.")[2] if "aten" in op else op.rpartition(".")[2])
    name = str(getattr(op, "__name__", ""))
    own = (find_operator(name), getattr(torch, name, None), find_operator(f"aten::{name}"))
    return _plain(name) if name and any(op is function for function in own) else ""


def kernels_in(events: Iterable[Any], device: Any) -> set[str]:
    """Those in a profile that no other kernel has called."""
    kernels = _kernels(device.type)

    def outermost(event: Any) -> Iterator[str]:
        if event.name.startswith("aten::") and _plain(event.name) in kernels:
            yield _plain(event.name)
        else:
            yield from (name for child in event.cpu_children for name in outermost(child))

    return {name for event in events if event.cpu_parent is None for name in outermost(event)}
