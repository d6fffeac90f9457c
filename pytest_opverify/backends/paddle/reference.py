"""References and layers that are written in Paddle.

Paddle has no hook that sees each operation, so a reference simply runs on float64 tensors. While
it does, the public functions that take a dtype are wrapped, and read each narrower one as float64.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.jit.dy2static.program_translator import ProgramTranslator

from pytest_opverify.backends.paddle import tensors
from pytest_opverify.backends.paddle.runtime import is_symbol
from pytest_opverify.core.dtypes import Array, is_dtype, parse_dtype, widened
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.references import ModuleState, Operation, Rounding
from pytest_opverify.core.trees import map_leaves

__tracebackhide__ = True

_OWNERS = (paddle, paddle.Tensor, paddle.tensor, paddle.nn.functional, paddle.linalg, paddle.fft)
_OTHER_MAKERS = ("to", "assign", "one_hot")
_NO_MAKERS = ("finfo", "view", "autocast")
_CASTS = ("float", "float32", "half", "float16", "bfloat16", "cfloat", "complex64")
_ARITHMETIC = re.compile(r"__r?(add|sub|mul|truediv|pow)__")
_MOVES = re.compile(
    r"(cast|assign|contiguous|data|reshape|flatten|(un)?squeeze|transpose|expand|(strided)?slice"
    r"|asstrided|viewshape|split(withnum)?|concat|combine|accumulation)?"
)
# Two threads that wrapped at once might leave each other's wrappers behind.
_WRAPPING = threading.RLock()


def run(function: Callable[..., Any], arrays: Sequence[Array], rounding: Rounding | None) -> Any:
    """For eager mode on the CPU, with float64 as the default dtype."""
    inputs = [tensors.to_eager(array, core.CPUPlace()) for array in arrays]
    with _WRAPPING, _uncompiled():
        angle = functools.partial(_rounded_angle, rounding)
        angles = [(owner, name, angle) for owner in _OWNERS[:2] for name in ("cos", "sin")]
        wrapped = [*_wrapped(), *(angles if rounding else ())]
        originals = [vars(owner)[name] for owner, name, _ in wrapped]
        try:
            for (owner, name, wrap), original in zip(wrapped, originals, strict=True):
                setattr(owner, name, wrap(original))
            result = function(*inputs)
        finally:
            for (owner, name, _), original in zip(wrapped, originals, strict=True):
                setattr(owner, name, original)
    return map_leaves(result, lambda x: tensors.to_array(x) if isinstance(x, paddle.Tensor) else x)


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """A `to_static` program hides its steps, and would keep the wrappers' dtypes for good."""
    before = ProgramTranslator().enable_to_static
    paddle.jit.enable_to_static(False)
    try:
        yield
    finally:
        paddle.jit.enable_to_static(before)


@functools.cache
def _wrapped() -> list[tuple[Any, str, Callable[[Any], Any]]]:
    found: list[tuple[Any, str, Callable[[Any], Any]]] = []
    for owner in _OWNERS:
        for name, value in vars(owner).items():
            if owner is paddle.Tensor and name in _CASTS:
                found.append((owner, name, _wide_cast))
            elif _ARITHMETIC.fullmatch(name):
                found.append((owner, name, _wide_arithmetic))
            elif inspect.isfunction(value) and not name.startswith(("_", "check_")):
                takes_dtype = "dtype" in inspect.signature(value).parameters
                if name in _OTHER_MAKERS or (takes_dtype and name not in _NO_MAKERS):
                    found.append((owner, name, _wide_maker))
    return found


def _wide(value: Any) -> Any:
    """float64 for a dtype of 16 or 32 bits. One of 8 is quantisation, which is meant."""
    if isinstance(value, (str, core.DataType, core.VarDesc.VarType)) or is_dtype(value):
        with contextlib.suppress(UsageError):
            if (dtype := parse_dtype(value)).itemsize > 1 and widened(dtype) != dtype:
                return tensors.data_type(widened(dtype))
    return value


def _wide_maker(function: Callable[..., Any]) -> Callable[..., Any]:
    def maker(*args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        result = function(*map(_wide, args), **{key: _wide(x) for key, x in kwargs.items()})
        if not isinstance(result, paddle.Tensor):
            return result
        if result is given[0] and any(_wide(value) is not value for value in given):
            return result.clone()  # The cast would have made a copy, which may be written to.
        dtype = _wide(result.dtype)
        return result if dtype == result.dtype else result.astype(dtype)

    return maker


def _rounded_angle(rounding: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """An angle that is made from positions is no input, so moving the inputs does not reach it."""

    def periodic(x: Any, *args: Any, **kwargs: Any) -> Any:
        if x.dtype == paddle.float64:
            angles = tensors.to_array(x)
            (moved,) = rounding.apply(Operation("addition", is_wide=True), list, [angles])
            x = x + tensors.to_eager(np.asarray(moved - angles), core.CPUPlace())
        return function(x, *args, **kwargs)

    return periodic


def _wide_cast(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensor: tensor.astype(method(tensor.detach()).dtype)


def _wide_arithmetic(method: Callable[..., Any]) -> Callable[..., Any]:
    """Integers that are divided, or meet a Python float, become float32 whatever the default."""

    def operator(*operands: Any) -> Any:
        result = method(*operands)
        if not isinstance(result, paddle.Tensor) or _wide(result.dtype) == result.dtype:
            return result
        return method(*(x.astype(result.dtype) if paddle.is_tensor(x) else x for x in operands))

    return operator


def backward_steps(forward: Callable[..., list[Any]], inputs: list[Any]) -> set[str]:
    """The names are the same in both modes: "layernorm" for `LayerNormGradNode`."""
    inputs = [tensor if is_symbol(tensor) else tensor.detach() for tensor in inputs]
    for tensor in inputs:
        tensor.stop_gradient = False
    with paddle.set_grad_enabled(True), _uncompiled():
        outputs = [output for output in forward(*inputs) if not output.stop_gradient]
    waiting = [x.get_defining_op() if is_symbol(x) else x.grad_fn for x in outputs]
    names: dict[int, str] = {}
    while waiting:
        if (step := waiting.pop()) is None:
            continue
        is_static = isinstance(step, paddle.pir.Operation)
        if (key := step.id() if is_static else step.node_ptr()) not in names:
            names[key] = _rule(step.name())
            if is_static:
                sources = [x for x in step.operands_source() if x.initialized()]
                waiting += [x.get_defining_op() for x in sources if not x.stop_gradient]
            else:
                waiting += step.next_functions
    return {name for name in names.values() if not _MOVES.fullmatch(name)}


def _rule(name: str) -> str:
    if own := re.fullmatch(
        r"(?:GradNodePyLayer_|CustomOpGradNode: |custom_op\.)(.+?)(_grad)?", name
    ):
        return f"*{own[1]}"
    return re.sub(r"^(pd_op|builtin)\.|gradnode|_", "", name.lower())


def module_state(layer: Any) -> ModuleState | None:
    if not isinstance(layer, paddle.nn.Layer):
        return None
    named = _tensors_of(layer)
    # BatchNorm keeps its running statistics as frozen parameters, `_mean` and `_variance`.
    parameters = [
        name
        for name, tensor in named.items()
        if hasattr(tensor, "trainable") and not (tensor.stop_gradient and "._" in f".{name}")
    ]
    trainable = [name for name in parameters if not named[name].stop_gradient]
    arrays = {name: tensors.to_array(tensor) for name, tensor in named.items()}
    return ModuleState(arrays, parameters, trainable)


def with_tensors(layer: Any, given: Mapping[str, Any]) -> Any:
    """A copy. Layers refuse a plain tensor for a parameter, but not from `deepcopy`'s memo."""
    named = _tensors_of(layer)
    return copy.deepcopy(layer, {id(named[name]): tensor for name, tensor in given.items()})


def _tensors_of(layer: Any) -> dict[str, Any]:
    # In static mode, a layer cannot list eager parameters.
    with paddle.base.dygraph.guard(core.CPUPlace()):
        named = [*layer.named_parameters(), *layer.named_buffers()]
    # An LSTM has a buffer without memory.
    return {name: tensor for name, tensor in named if tensors.place_of(tensor) is not None}
