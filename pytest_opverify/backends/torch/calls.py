"""torch's operators by name, and how a function runs in each mode."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from pytest_opverify.backends.host import NOT_COMPILED
from pytest_opverify.backends.lookup import find_function, function_names
from pytest_opverify.backends.torch.devices import is_tensor, to_array, torch_dtype
from pytest_opverify.core.backend import Place
from pytest_opverify.core.dtypes import is_dtype
from pytest_opverify.core.errors import Unsupported, WrongPlaceError
from pytest_opverify.core.names import EAGER
from pytest_opverify.core.references import ModuleState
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
    target = function if mode == EAGER else _Compiled(function, place)

    def run(*args: Any, **kwargs: Any) -> Any:
        with without_limit():
            return call(args, kwargs)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and not kwargs and all(map(is_tensor, args)):
            return target(*args)
        args, kwargs = map_leaves((args, kwargs), _for_torch)
        # Only `arange` and its like get a default device. For a kernel with inputs it would hide
        # a tensor that the kernel makes on the CPU by mistake.
        is_factory = not any(map(is_tensor, leaves((args, kwargs))))
        with place.native if is_factory else contextlib.nullcontext():
            return target(*args, **kwargs)

    return run


def differentiate(
    forward: Callable[..., list[Any]], inputs: list[Any], incoming: list[Any]
) -> list[Any]:
    with torch.enable_grad():
        # Inside another call, whose gradient is that of this backward.
        is_nested = any(tensor.requires_grad for tensor in (*inputs, *incoming))
        sources = [t if t.requires_grad else t.detach().requires_grad_() for t in inputs]
        pairs = [p for p in zip(forward(*sources), incoming, strict=True) if p[0].requires_grad]
        if not pairs:
            return [None] * len(inputs)
        outputs, seeds = zip(*pairs, strict=True)
        # A compiled function's backward is compiled here.
        try:
            with _quiet_compiler():
                found = torch.autograd.grad(
                    outputs, sources, seeds, allow_unused=True, create_graph=is_nested
                )
        except RuntimeError as error:
            if re.search("aot_autograd does not .*double backward|non-empty donated", str(error)):
                raise Unsupported("torch.compile has no second gradient") from error
            raise
        return list(found)


def module_state(module: Any) -> ModuleState | None:
    if not isinstance(module, torch.nn.Module):
        return None
    parameters = dict(module.named_parameters())
    tensors = {**parameters, **dict(module.named_buffers())}
    trainable = [name for name, tensor in parameters.items() if tensor.requires_grad]
    return ModuleState({n: to_array(t) for n, t in tensors.items()}, [*parameters], trainable)


def call_module(
    module: Any, tensors: Mapping[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    return torch.func.functional_call(module, dict(tensors), args, kwargs)


def _for_torch(leaf: Any) -> Any:
    if isinstance(leaf, np.generic):
        return leaf.item()
    return torch_dtype(leaf) if is_dtype(leaf) else leaf


@contextlib.contextmanager
def _quiet_compiler() -> Iterator[None]:
    with warnings.catch_warnings():
        # Under `-W error` these would fail a right kernel. The second is our own doing.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"torch\.")
        warnings.filterwarnings("ignore", message="TensorFloat32 tensor cores")
        yield


class _Compiled:
    """Compiles anew when the arguments differ from the last call's in more than their values."""

    def __init__(self, function: Callable[..., Any], place: Place) -> None:
        def traced(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs), torch.compiler.is_compiling()

        self._traced, self._place = traced, place
        self._signature = ""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        form = map_leaves((args, kwargs), _signature)
        # The leaves too, since a dataclass may leave fields out of its repr.
        signature = repr((form, leaves(form)))
        with _quiet_compiler():
            if signature != self._signature:
                # Every case shares this code object, and torch compiles one only eight times.
                torch._dynamo.reset_code(self._traced.__code__)
                # As one graph, since the code around a graph break runs eagerly.
                # The cache on disk would outlive an edit to a custom operator's backward or fake.
                self._compiled = torch.compile(
                    self._traced, fullgraph=True, dynamic=False, options={"fx_graph_cache": False}
                )
                self._signature = signature
            result, was_compiled = self._compiled(*args, **kwargs)
        if not was_compiled:
            raise WrongPlaceError(
                "torch.compile ran the operator eagerly. It is switched off, as by "
                "TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE, or its errors are suppressed."
            )
        self._place.remove_doubt(NOT_COMPILED)
        return result


def _signature(leaf: Any) -> Any:
    if not is_tensor(leaf):
        return leaf
    is_dense = leaf.layout == torch.strided
    return (
        leaf.dtype,
        leaf.shape,
        leaf.requires_grad,
        is_dense and (leaf.stride(), leaf.storage_offset()),
    )


# Keeps a kernel that the user compiles with `torch.compile` compiled, whatever ran before it.
#
# After eight recompilations of a function, torch runs it eagerly for the rest of the process,
# with one line in a log. So each case starts with nothing compiled, as it would alone, and has no
# limit. Importing the compiler takes seconds, so all this waits until someone else has.


_DYNAMO = "torch._dynamo.config"
_CONFIGS = (_DYNAMO, "torch._inductor.config")
_NO_LIMIT = 2**30
# pytest 9 captures this log too: hundreds of blank lines under each failure.
_TRACE_LOG = logging.getLogger("torch.__trace")


def _is_wanted(record: logging.LogRecord) -> bool:
    return "TORCH_TRACE" in os.environ


def _is_loaded() -> bool:
    return _DYNAMO in sys.modules


def without_limit() -> contextlib.AbstractContextManager[object]:
    """Also around each call: the limit is the thread's own, and a test may import the compiler."""
    if not _is_loaded():
        return contextlib.nullcontext()
    config = sys.modules[_DYNAMO]
    name = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"
    if getattr(config, name) >= _NO_LIMIT:
        return contextlib.nullcontext()
    return config.patch(dict.fromkeys((name, f"accumulated_{name}"), _NO_LIMIT))  # type: ignore[no-any-return]


@contextlib.contextmanager
def fresh_compiler() -> Iterator[None]:
    """For a whole case. What it changes in the compiler's settings ends with it."""
    before, stance = {name: _changed(name) for name in _CONFIGS}, None
    if _is_loaded():
        torch.compiler.reset()
        # There is no getter. Each time that this context ends, it puts the earlier stance back.
        with (stance := torch.compiler.set_stance("default")):
            pass
    _TRACE_LOG.addFilter(_is_wanted)
    try:
        with without_limit():
            yield
    finally:
        _TRACE_LOG.removeFilter(_is_wanted)
        if stance is not None:
            stance.__exit__(None, None, None)
        elif _is_loaded():
            torch.compiler.set_stance("default")
        for name, values in before.items():
            for key in _changed(name).keys() | values.keys():
                config = sys.modules[name]
                setattr(config, key, values[key] if key in values else config._config[key].default)


def _changed(name: str) -> dict[str, Any]:
    """The settings that are not at their defaults. To copy all would take ten times as long."""
    config: Any = sys.modules.get(name)
    if config is None:
        return {}
    keys = re.findall(rf"^{re.escape(name)}\.([\w.]+) = ", config.codegen_config(), re.MULTILINE)
    return {key: getattr(config, key) for key in keys}
