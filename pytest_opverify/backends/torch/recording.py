"""Sees each call that reaches torch's dispatcher below autograd, so also those of the backward."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_opverify.backends.torch import devices
from pytest_opverify.core.dtypes import Array, DType, parse_dtype
from pytest_opverify.core.recording import DEVICE, Form, Runner, Word

# No kernel runs for these, and autograd calls the first only while a mode is watching.
_BOOKKEEPING = ("detach", "detach_", "alias", "lift_fresh", "record_stream", "set_", "_pin_memory")
_OWN_TYPES = (torch.Tensor, torch.nn.Parameter)


@functools.cache
def _name(op: Any) -> str:
    """Nothing for an operator that computes nothing."""
    if not isinstance(op, torch._ops.OpOverload):
        return f"higher_order::{op.name()}"
    schema = op._schema
    computes = schema.is_mutable or any(str(r.type) not in ("bool", "int") for r in schema.returns)
    is_idle = op.namespace in ("prim", "profiler") or op._opname in _BOOKKEEPING
    return "" if is_idle or not (computes or op._opname == "equal") else str(op.name())


class _Watch(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return "torch._dynamo" in sys.modules  # Else torch would import the compiler, for seconds.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Else compiled code would run eagerly, and give other results.

    def __init__(self, run: Runner) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind not in _OWN_TYPES for kind in types):
            return NotImplemented  # A subclass comes back here with the tensors inside it.
        if name := _name(op):
            return self._run(name, op, args, kwargs or {})
        return op(*args, **kwargs or {})


class TorchObserver:
    tensor = torch.Tensor

    def watching(self, run: Runner) -> contextlib.AbstractContextManager[object]:
        return _Watch(run)

    def unseen(self) -> tuple[str, str] | None:
        # Nothing tells whether compiled code has run inside the block, only whether there is any.
        codes = getattr(sys.modules.get("torch._dynamo.convert_frame"), "output_codes", None)
        stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
        if not getattr(codes, "seen", ()) or getattr(stance, "stance", "") == "force_eager":
            return None
        way_out = "Record it inside torch.compiler.set_stance('force_eager')"
        return "compiled code", f"the program has compiled code, whose calls are unseen. {way_out}"

    def form(self, tensor: Any) -> Form | None:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return None
        return None if tensor.is_meta else (tensor.shape, tensor.dtype, tensor.stride(), False)

    def values(self, tensor: Any) -> tuple[Array, int]:
        on_host = tensor if tensor.is_cpu else tensor.detach().cpu()
        return devices.to_array(on_host, copies=False), tensor.storage_offset()

    def constant(self, value: Any) -> DType | Word | None:
        if isinstance(value, torch.dtype):
            return parse_dtype(value)
        if isinstance(value, (torch.layout, torch.memory_format)):
            return Word(str(value))
        if isinstance(value, torch.Generator):
            return None
        if isinstance(value, torch.device):
            return DEVICE
        raise TypeError

    def on_backward(self, result: Any, note: Callable[[], None]) -> None:
        """The backward's calls are seen one by one."""
