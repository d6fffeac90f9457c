"""Runs a reference that is written in torch in float64, and shows the error model its operations.

A dispatch mode sees each operator below autograd, so the backward passes through it too. A fused
operator, such as `layer_norm`, is run as torch's own decomposition of it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_opverify.backends.torch import devices
from pytest_opverify.core.dtypes import Array, parse_dtype
from pytest_opverify.core.references import Operation, Rounding
from pytest_opverify.core.trees import leaves, map_leaves, with_leaves

__tracebackhide__ = True

_NAMES: dict[str, str] = {
    "move": """abs amax amin aminmax cat clamp clamp_max clamp_min clone complex conj_physical
        constant_pad_nd copy copysign diagonal_backward diagonal_scatter embedding empty
        empty_like empty_permuted empty_strided eye fill flip fmax fmin full full_like gather
        hardtanh index index_copy index_fill index_select isinf lift_fresh masked_fill
        masked_scatter masked_select maximum minimum nan_to_num neg new_empty new_empty_strided
        new_full new_ones new_zeros nonzero ones ones_like reflection_pad1d reflection_pad2d relu
        repeat replication_pad1d replication_pad2d resize roll scalar_tensor
        select_backward select_scatter set signbit slice_backward slice_scatter stack take tril
        triu where zero zeros zeros_like _local_scalar_dense _unsafe_index _unsafe_view
        as_strided_scatter im2col""",
    "addition": "add rsub sub",
    "arithmetic": "div mul reciprocal sqrt",
    "jump": """_to_copy convert_element_type adaptive_max_pool2d argmax argmin bucketize ceil cummax
        cummin eq floor ge gt isnan kthvalue le lt max median min mode
        max_pool2d_with_indices max_pool3d_with_indices nanmedian ne round searchsorted
        sgn sign sort topk trunc""",
    "function": """acos acosh asin asinh atan atan2 atanh cos cosh erf erfc erfinv exp exp2 expm1
        hypot log log10 log1p log2 pow rsqrt sigmoid sin sinh tan tanh digamma i0 lgamma
        special_erfcx special_i0e special_i1 special_i1e special_ndtri""",
    "sum": """_adaptive_avg_pool2d avg_pool2d avg_pool2d_backward avg_pool3d col2im cumprod cumsum
        embedding_dense_backward index_add max_pool2d_with_indices_backward mean nansum prod
        scatter_add sum trace""",
    "product": "addbmm addmm addmv baddbmm bmm convolution convolution_backward dot mm mv vdot",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
_WIDER |= dict.fromkeys((torch.complex32, torch.complex64), torch.complex128)
_WIDE = (torch.float64, torch.complex128)

# Where a value comes from: sizes and wide inputs alone, data in the case's dtype, data in float32.
_SIZES, _DATA, _UPCAST = range(3)


class _InFloat64(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's hook for a mode that must not import the compiler, for seconds.

    def __init__(self, rounding: Rounding | None, usual: int = _SIZES) -> None:
        super().__init__()
        self._rounding, self._usual = rounding, usual
        self.origins: Any = weakref.WeakKeyDictionary()
        self._open: set[Any] = set()
        self.is_seen = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, asked = op.overloadpacket.__name__, (kwargs or {}).get("dtype")
        if op is torch.ops.aten.view.dtype and args[0].dtype != args[1]:
            return _reinterpreted(*args)
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs or {})
        is_in_place = name.endswith("_") and op._schema.is_mutable
        target, name = args[0] if is_in_place else None, name.removesuffix("_")
        call = map_leaves((args, kwargs or {}), lambda x: x if x is target else _widened(x))
        if self._rounding is None:
            return op(*call[0], **call[1])
        tensors = [leaf for leaf in leaves(call) if _is_wide(leaf)]
        origin = max(
            (self.origins.get(t.untyped_storage(), self._usual) for t in tensors), default=_SIZES
        )
        if name == "grid_sampler_3d":  # It has no decomposition to show that it shifts the grid.
            with self:
                call = (call[0][0], (call[0][1] + 1) * 1 - 1, *call[0][2:]), call[1]
        if name.startswith("special_shifted_") and _is_wide(call[0][0]):  # Nor have these.
            with self:
                call = ((call[0][0] * 2 - 1 + 1) / 2, *call[0][1:]), call[1]
        role = _role(op, name, call)
        if role == "cast":
            result = op(*call[0], **call[1])
            # As the reference is written, what it widens has been stored in the case's dtype.
            if asked in _WIDER and (asked != torch.float32 or origin == _DATA):
                narrow = None if asked == torch.float32 else parse_dtype(asked)
                result.copy_(_tensor(self._rounding.cast(result.numpy(force=True), narrow)))
                origin = _DATA if narrow else _UPCAST
        elif role == "move" or (op._schema.is_mutable and not _is_wide(target)):
            self.is_seen &= role == "move" or not tensors
            result = op(*call[0], **call[1])
        elif role or (result := self._decomposed(op, call)) is NotImplemented:
            is_pointwise = torch.Tag.pointwise in op.tags
            kind: Any = role or ("function" if is_pointwise else "opaque")
            terms = (
                1
                if (is_pointwise and kind != "opaque") or role == "jump"
                else _terms(name, call[0])
            )
            operation = Operation(kind, terms, origin == _SIZES, name)
            result = self._shown(op, operation, call, target, is_pointwise and name != "pow")
        for leaf in filter(_is_wide, leaves(result)):
            self.origins[leaf.untyped_storage()] = origin
        return result

    def _decomposed(self, op: Any, call: Any) -> Any:
        if op in self._open or op not in decomposition_table or op._schema.is_mutable:
            return NotImplemented
        self._open.add(op)
        try:
            with self:
                return decomposition_table[op](*call[0], **call[1])
        except Exception:  # Some cover only a part of their operator.
            return NotImplemented
        finally:
            self._open.remove(op)

    def _shown(self, op: Any, operation: Operation, call: Any, target: Any, numbers: bool) -> Any:
        assert self._rounding is not None
        values = leaves(call)
        form: list[Any] = []
        places = [i for i, v in enumerate(values) if _is_wide(v) or (numbers and type(v) is float)]

        def function(operands: list[Array]) -> list[Array]:
            given = list(values)
            for index, array in zip(places, operands, strict=True):
                old = values[index]
                given[index] = _tensor(array) if devices.is_tensor(old) else float(array.real)
            if target is not None:
                given[0] = given[0].clone()
            args, kwargs = with_leaves(call, given)
            form[:] = [op(*args, **kwargs)]
            return [
                devices.to_array(x, copies=False) for x in leaves(form[0]) if devices.is_tensor(x)
            ]

        operands = [
            values[i].numpy(force=True) if devices.is_tensor(values[i]) else np.asarray(values[i])
            for i in places
        ]
        results = iter(self._rounding.apply(operation, function, operands))

        def filled(leaf: Any) -> Any:
            if not devices.is_tensor(leaf):
                return leaf
            array, into = next(results), leaf if target is None else target
            is_own = _is_wide(into) and array.ctypes.data == into.data_ptr()
            return into if is_own else into.copy_(_tensor(array))

        return map_leaves(form[0], filled)


def _role(op: Any, name: str, call: Any) -> Any:
    """Nothing for an operator that we do not know."""
    args, kwargs = call
    if op.namespace not in ("aten", "prims"):
        return ""
    if name in ("_to_copy", "convert_element_type"):
        if kwargs.get("dtype", args[-1] if len(args) > 1 else args[0].dtype) in _WIDE:
            return "cast"
    elif name in ("index_put", "_unsafe_index_put", "scatter"):
        is_sum = args[-1] is True or kwargs.get("accumulate") or kwargs.get("reduce")
        return "sum" if is_sum else "move"
    elif kwargs.get("rounding_mode") or name in ("floor_divide", "fmod", "remainder"):
        return "opaque" if any(map(_is_wide, args)) else "move"  # A kernel rounds the quotient.
    elif name == "pow" and type(args[1]) in (int, float) and args[1] in (1, 2, 3, 0.5, -1):
        return "arithmetic"
    role = _ROLES.get(name, "")
    return (
        "move" if role and not any(_is_wide(x) or type(x) is float for x in leaves(call)) else role
    )


def _terms(name: str, args: Sequence[Any]) -> int:
    if name in ("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"):
        return max(int(args[-2].shape[-1]) if len(args) < 4 else 0, 1)
    if name in ("cumprod", "cumsum", "mean", "prod", "sum") and args[0].ndim:
        axes = np.ravel(args[1]) if args[1:] and args[1] not in (None, []) else range(args[0].ndim)
        return max(math.prod(args[0].shape[axis] for axis in axes), 1)
    if name == "avg_pool2d_backward":
        return int(np.broadcast_to(args[2], 2).prod())
    return 0


def _is_wide(value: Any) -> bool:
    return devices.is_tensor(value) and value.dtype in _WIDE and value.layout == torch.strided


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return _WIDER.get(value, value)
    is_narrow = devices.is_tensor(value) and value.dtype in _WIDER
    return value.to(_WIDER[value.dtype]) if is_narrow else value


def _reinterpreted(tensor: Any, dtype: Any) -> Any:
    """The bits that are meant are those of float32, not those of the float64 that stands for it."""
    if tensor.dtype == torch.float64 and dtype.itemsize != 8:
        if dtype.itemsize != 4:
            raise TypeError(f"float64 cannot be viewed as {dtype}")
        tensor = tensor.float()
    return _widened(tensor.view(dtype))


def _tensor(array: Array) -> Any:
    """It shares the array's memory where torch can."""
    is_plain = (
        array.dtype.kind in "biufc" and array.flags.writeable and min(array.strides, default=0) >= 0
    )
    return torch.from_numpy(array) if is_plain else devices.from_array(array)


@contextlib.contextmanager
def _in_mode(mode: _InFloat64) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with mode:
            yield
    finally:
        torch.set_default_dtype(before)


def in_full_width(rounding: Rounding | None) -> contextlib.AbstractContextManager[object]:
    """For a NumPy reference that calls torch. Nothing tells where its tensors come from."""
    return _in_mode(_InFloat64(rounding, _DATA))


def run(
    function: Callable[..., Any], arrays: Sequence[Array], rounding: Rounding | None
) -> tuple[Any, bool]:
    mode, tensors = _InFloat64(rounding), list(map(_tensor, arrays))
    for index, tensor in enumerate(tensors if rounding else ()):
        mode.origins[tensor.untyped_storage()] = _SIZES if index in rounding.wide else _DATA  # type: ignore[union-attr]
    # `op.explore` also asks what goes wrong in a narrow type.
    is_narrow = any(tensor.dtype in _WIDER for tensor in tensors)
    # The fused attention can be neither seen into nor differentiated twice.
    with sdpa_kernel(SDPBackend.MATH), contextlib.nullcontext() if is_narrow else _in_mode(mode):
        result = function(*tensors)
    read = functools.partial(devices.to_array, copies=False)
    return map_leaves(result, lambda x: read(x) if devices.is_tensor(x) else x), mode.is_seen


_COPYING = re.compile(
    r"(Accumulate|Alias|Clone|CopyBackwards|Expand|Permute|Reshape|Squeeze|T|ToCopy|Transpose|"
    r"UnsafeView|Unsqueeze|View)(Backward\d*|Grad)?"
)


def backward_steps(forward: Callable[..., list[Any]], inputs: list[Any]) -> set[str]:
    with torch.enable_grad():
        outputs = forward(*(tensor.detach().requires_grad_() for tensor in inputs))
    waiting, nodes = [output.grad_fn for output in outputs], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += (following for following, _ in node.next_functions)
    kinds = {type(node) for node in nodes if not _COPYING.fullmatch(type(node).__name__)}
    custom = torch.autograd.function.BackwardCFunction
    return {f"*{id(kind)}" if issubclass(kind, custom) else kind.__name__ for kind in kinds}
