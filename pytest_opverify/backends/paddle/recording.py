"""Sees the operator calls of an eager Paddle program, and makes a recorded or traced one again.

Paddle has no hook for its calls. So, as its own `api_tracer` does, we wrap the functions by which
Python reaches a kernel for as long as we record. The backward runs in C++, where a hook on a call's
result tells only that its gradient was taken.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from pytest_opverify.backends.lookup import find_function
from pytest_opverify.backends.paddle import tensors
from pytest_opverify.core.arrays import packed_strides
from pytest_opverify.core.dtypes import Array, DType, parse_dtype
from pytest_opverify.core.errors import Unsupported
from pytest_opverify.core.recording import DEVICE, Form, Recipe, Runner, Word
from pytest_opverify.core.trees import leaves

__tracebackhide__ = True

_KERNEL, _METHOD = "_C_ops.", "paddle.Tensor."
_SYMBOLS = "add sub mul div truediv floordiv pow mod matmul"
# Written in C++, and each by the name under which a program calls it.
_METHODS = {
    **{f"__{r}{word}__": f"__{r}{word}__" for word in _SYMBOLS.split() for r in ("", "r")},
    **{f"__{word}__": f"__{word}__" for word in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{"_getitem_dygraph": "__getitem__", "_setitem_dygraph": "__setitem__"},
    **{word: word for word in ("clone", "contiguous", "copy_")},
}
# They bring values from the host, which are the user's data.
_UNRECORDED = ("assign_value", "assign_value_", "full_int_array", "share_data", "share_data_")
# Under `auto_cast` their parameters stay as they are.
_NORMS = ("batch_norm", "layer_norm")


class PaddleObserver:
    tensor = paddle.Tensor

    def __init__(self) -> None:
        self._run: Runner | None = None
        self._busy: set[int] = set()
        self._has_second_order = False

    @contextlib.contextmanager
    def watching(self, run: Runner) -> Iterator[None]:
        kernels = {
            id(function): f"{module}.{name}"
            for module in ("_legacy_C_ops", "_C_ops")
            for name, function in vars(getattr(paddle, module)).items()
            if inspect.isbuiltin(function) and name not in _UNRECORDED and "core_ops" not in name
        }
        targets = [
            (paddle.Tensor, name, _METHOD + public)
            for name, public in _METHODS.items()
            if name in vars(paddle.Tensor)
        ]
        # Many modules hold such a function under a name of their own.
        for name, module in list(sys.modules.items()):
            if name.startswith("paddle") and isinstance(module, types.ModuleType):
                own = vars(module) if "libpaddle" not in name else {}
                targets += [(module, k, kernels[id(v)]) for k, v in own.items() if id(v) in kernels]
        targets.append((core.eager, "run_partial_grad", ""))
        originals = [vars(owner)[attribute] for owner, attribute, _ in targets]
        self._run = run
        try:
            for (owner, attribute, name), original in zip(targets, originals, strict=True):
                wrapper = self._watched(name, original) if name else self._noting_graphs(original)
                setattr(owner, attribute, wrapper)
            yield
        finally:
            self._run = None
            for (owner, attribute, _), original in zip(targets, originals, strict=True):
                setattr(owner, attribute, original)

    def _watched(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        cast = 1 if name.endswith(_NORMS) else sys.maxsize
        cast = 0 if re.fullmatch(r"_C_ops\.(cast|\w+_)", name) else cast
        busy, is_eager, level, off = (
            self._busy,
            paddle.in_dynamic_mode,
            core._get_amp_attrs,
            core.AmpLevel.O0,
        )

        def watched(*args: Any, **attrs: Any) -> Any:
            run, thread = self._run, threading.get_ident()
            if run is None or thread in busy or not is_eager():
                return function(*args, **attrs)
            busy.add(thread)
            try:
                return run(name, function, args, attrs, 0 if level()._amp_level == off else cast)
            finally:
                busy.discard(thread)

        watched.__name__ = name.rpartition(".")[2]
        return watched

    def _noting_graphs(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def gradient(*args: Any) -> Any:
            self._has_second_order |= args[4] is True  # The `create_graph` of `paddle.grad`.
            return function(*args)

        return gradient

    def unseen(self) -> tuple[str, str] | None:
        """A `to_static` program is one call of `run_program`, which a replay names."""
        reason = "the program takes gradients of gradients, whose kernels are unseen"
        return ("second gradients", reason) if self._has_second_order else None

    def form(self, tensor: Any) -> Form | None:
        if not tensor.is_dense():
            return None
        shape = tuple(tensor.shape)
        # Asking a tensor without memory for its strides would abort the process.
        strides = tuple(tensor.strides) if tensor._is_initialized() else packed_strides(shape)
        has_gradient = not tensor.stop_gradient and core._has_grad()
        return shape, tensor.dtype, strides, has_gradient

    def values(self, tensor: Any) -> tuple[Array, int]:
        if not tensor._is_initialized():  # As the result that an initializer fills.
            return np.empty(0), 0
        return tensors.to_array(tensor), tensor.offset // tensor.element_size()

    def constant(self, value: Any) -> DType | Word | None:
        if "Place" in type(value).__name__:
            return DEVICE
        if isinstance(value, (core.DataType, core.VarDesc.VarType, np.dtype, type)):
            return None if "UNDEFINED" in repr(value).upper() else parse_dtype(value)
        raise TypeError

    def on_backward(self, result: Any, note: Callable[[], None]) -> None:
        waiting = [note]

        def hook(gradient: Any) -> None:
            while waiting:
                waiting.pop()()

        for output in result if isinstance(result, (list, tuple)) else [result]:
            if isinstance(output, paddle.Tensor) and not (output.stop_gradient or output.is_leaf):
                output.register_hook(hook)


# The modules that hold operators, and what among those reaches a file or another process.
_MODULES = re.compile(
    r"paddle\.(tensor\.(?!to_string|array)|nn\.(functional|quant)\.|fft|signal|geometric\.|vision\.ops"
    r"|text\.viterbi|incubate\.(nn\.functional|operators|tensor)\."
    r"|base\.dygraph\.(generated_tensor_methods|math_op)_patch)"
)
_OUTSIDE = re.compile(
    r".*(file|save|load|print|program|engine|check_num|check_model|recv_v2|send_v2|p_recv|p_send).*"
    r"|(c_|mp_|ap_|dgc|dist_|distributed_|global_|partial_|sync_|create_|pull_|push_|all_).*"
    r"|(barrier|broadcast|reduce|reduce_scatter|class_center_sample|margin_cross_entropy|fetch"
    r"|pyramid_hash|parameter|data)_?|.*(dtensor|reshard|shard_tensor).*"
)
_OPERATOR_METHOD = re.compile(
    rf"clone|contiguous|copy_|__r?({_SYMBOLS.replace(' ', '|')}|and|or|xor|[lr]shift)__"
    r"|__(lt|le|gt|ge|eq|ne|neg|abs|invert|getitem|setitem)__"
)
_FIRST_ONLY = re.compile(r"_C_ops\.(dropout|batch_norm|sync_batch_norm|instance_norm|rnn|rrelu)_?")
_OF_DTYPE = re.compile(r".*\.(view|view_dtype|nextafter)")
# Where `_C_ops` takes a seed, with which each draw would be the same.
_SEEDS = {"dropout": 5, "gaussian": 3, "uniform": 4, "uniform_inplace_": 3, "gaussian_inplace_": 3}


def rebuild(name: str, args: tuple[Any, ...], attrs: dict[str, Any]) -> Recipe:
    function, last = _operator(name), name.rpartition(".")[2]
    if not paddle.in_dynamic_mode() and re.search(r"^_C_ops|[a-z\d]_$|setitem", name):
        raise Unsupported("only an eager program can make this call")
    for leaf in leaves((args, attrs)):
        if isinstance(leaf, Word):
            raise Unsupported(f"it needs {leaf.text[:60]}")
    if name.startswith(_KERNEL) and len(args) > (position := _SEEDS.get(last, len(args))):
        unfixed = (0, False) if last == "dropout" else (0,)
        args = (*args[:position], *unfixed, *args[position + len(unfixed) :])
    attrs = {key: value for key, value in attrs.items() if key != "seed"}

    # Beside its main result, a kernel returns what its backward needs, and takes no gradient for.
    main = int(last.startswith("cross_entropy_with_softmax")) if name.startswith(_KERNEL) else None
    call = functools.partial(_call, function, main)
    outputs = [0] if _FIRST_ONLY.fullmatch(name) else None
    counts_bytes = last == "as_strided" and any([*args[3:4], attrs.get("offset")])
    return Recipe(call, args, attrs, outputs, (), counts_bytes or bool(_OF_DTYPE.fullmatch(name)))


def _call(function: Any, main: Any, /, *args: Any, **attrs: Any) -> Any:
    # It uses nothing of ours, since `reproduce` copies it into a script.
    def native(value: Any) -> Any:
        return getattr(paddle, value.name) if isinstance(value, np.dtype) else value

    def finished(value: Any, has_gradient: bool) -> Any:
        if isinstance(value, (list, tuple)):
            is_mixed = main is not None and value is result and isinstance(value, tuple)
            return [
                finished(x, i == main if is_mixed else has_gradient) for i, x in enumerate(value)
            ]
        if type(value) is not paddle.Tensor:
            return value
        is_empty = value.is_dense() and 0 in value.shape and len(value.shape) > 1
        if not (value._is_initialized() or is_empty):
            return None  # An optional result that the kernel has left alone.
        return value if has_gradient or value.stop_gradient else value.detach()

    result = function(*map(native, args), **{key: native(x) for key, x in attrs.items()})
    return finished(result, True)


@functools.cache
def _operator(name: str) -> Callable[..., Any]:
    path, _, last = name.rpartition(".")
    is_method = f"{path}." == _METHOD
    if is_method and _OPERATOR_METHOD.fullmatch(last):
        return functools.partial(_call_method, last)
    if path == "_legacy_C_ops":
        raise Unsupported("it is an operator of Paddle's old registry")
    if last.startswith("_"):
        raise Unsupported(f"{name} is not among Paddle's operators")
    if _OUTSIDE.fullmatch(last):
        raise Unsupported(f"{name} may reach a file or another process")
    if f"{path}." == _KERNEL:
        found = find_function([paddle._C_ops], last) if hasattr(core.eager.ops, last) else None
    else:
        is_public = re.fullmatch(r"paddle(\.[A-Za-z]\w*)+", name)
        found = find_function([paddle], name.partition(".")[2]) if is_public else None
    if found is None:
        raise Unsupported(f"Paddle {paddle.__version__} has no operator {name}")
    if f"{path}." == _KERNEL:
        return found
    module = str(getattr(inspect.unwrap(found), "__module__", ""))
    if module.startswith("paddle.sparse"):
        raise Unsupported("it takes sparse tensors")
    is_listed = (
        is_method
        or path == "paddle.incubate.nn.functional"
        or last in getattr(sys.modules.get(path), "__all__", ())
    )
    if not (is_listed and _MODULES.match(module)):
        raise Unsupported(f"{name} is not among Paddle's operators")
    return functools.partial(_call_method, last) if is_method else found


def _call_method(name: str, /, *args: Any, **attrs: Any) -> Any:
    """A static program's tensors are of another class."""
    owner = paddle.pir.Value if args and isinstance(args[0], paddle.pir.Value) else paddle.Tensor
    return getattr(owner, name)(*args, **attrs)
