"""torch's operators by name, and how a function runs in each mode."""

from __future__ import annotations

import contextlib
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from pytest_opverify.backends.lookup import find_function, function_names
from pytest_opverify.backends.torch.tensors import is_tensor, torch_dtype
from pytest_opverify.core.dtypes import is_dtype
from pytest_opverify.core.errors import WrongPlaceError
from pytest_opverify.core.evidence import NOT_COMPILED
from pytest_opverify.core.names import EAGER
from pytest_opverify.core.place import Place
from pytest_opverify.core.trees import leaves, map_leaves

__tracebackhide__ = True

# Where both have a name, the first is the documented one; `torch.layer_norm` is internal.
_API = (torch.nn.functional, torch, torch.linalg, torch.fft, torch.special)


def find_operator(name: str) -> Callable[..., Any] | None:
    """A function of the API, or a dispatcher's operator as "lib::op", "lib.op" or in full."""
    path = name.removeprefix("torch.")
    found = None if "::" in name else find_function(_API if path == name else [torch], path)
    if found is None and ("::" in name or "." in name):
        return find_function([torch.ops], name.replace("::", "."))
    return found


def operator_names() -> Iterator[str]:
    yield from function_names(_API)
    yield from torch._C._dispatch_get_all_op_names()


def bind(function: Callable[..., Any], place: Place, mode: str) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves((args, kwargs), _for_torch)
        # Only `arange` and its like get a default device. For a kernel with inputs it would hide
        # a tensor that the kernel makes on the CPU by mistake.
        is_factory = not any(map(is_tensor, leaves((args, kwargs))))
        with place.native if is_factory else contextlib.nullcontext():
            if mode == EAGER:
                return function(*args, **kwargs)
            return _run_compiled(function, args, kwargs, place)

    return run


def _for_torch(leaf: Any) -> Any:
    if isinstance(leaf, np.generic):
        return leaf.item()
    return torch_dtype(leaf) if is_dtype(leaf) else leaf


@contextlib.contextmanager
def _quiet_compiler() -> Iterator[None]:
    def is_wanted(record: logging.LogRecord) -> bool:
        return "TORCH_TRACE" in os.environ

    # pytest 9 captures this log too: hundreds of blank lines under each failure.
    trace_log = logging.getLogger("torch.__trace")
    trace_log.addFilter(is_wanted)
    try:
        with warnings.catch_warnings():
            # Under `-W error` these would fail a right kernel. The second is our own doing.
            warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"torch\.")
            warnings.filterwarnings("ignore", message="TensorFloat32 tensor cores")
            yield
    finally:
        trace_log.removeFilter(is_wanted)


def _run_compiled(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], place: Place
) -> Any:
    def traced(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs), torch.compiler.is_compiling()

    try:
        with _quiet_compiler():
            # As one graph, since the code around a graph break runs eagerly.
            compiled = torch.compile(traced, fullgraph=True, dynamic=False)
            result, was_compiled = compiled(*args, **kwargs)
    finally:
        # Every case shares this code object, and torch compiles one only eight times.
        torch._dynamo.reset_code(traced.__code__)
    if not was_compiled:
        raise WrongPlaceError(
            f"{place._title}: torch.compile ran the operator eagerly. It is switched off, as by "
            "TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE, or its errors are suppressed."
        )
    place._evidence.doubts.discard(NOT_COMPILED)
    return result
