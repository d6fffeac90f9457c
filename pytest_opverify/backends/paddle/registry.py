"""Paddle's operators by name, the dtypes of their kernels, and which kernels a call runs."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import paddle
from paddle.base import core, framework

from pytest_opverify.backends.lookup import find_function, function_names
from pytest_opverify.backends.paddle import state, tensors
from pytest_opverify.backends.paddle.operator import RegistryOperator
from pytest_opverify.core.backend import Place

__tracebackhide__ = True


# Picks the registry's operator where the API has another of that name, as with `sum`.
_REGISTRY_PREFIX = "registry."
# Left out: ONEDNN kernels, which do not run unless oneDNN is switched on.
_KERNEL_BACKENDS = {"cpu": ("CPU",), "gpu": ("GPU", "GPUDNN", "KPS"), "xpu": ("XPU", "KPS")}
# data_transform.cc and api_gen_utils.cc call these without asking an XPU's support list.
_CALLED_DIRECTLY = ("contiguous", "strided_copy")
_HIGHER_ORDER = re.compile("_(double|triple|grad)_grad")


class Registry:
    """A name is tried in the Python API, then in the operator registry, then in `_C_ops`."""

    def __init__(self) -> None:
        # Where both have a name, the first is the operator; `paddle.softmax` imitates torch's.
        self._api = (paddle.nn.functional, paddle, paddle.linalg, paddle.fft, paddle.tensor)
        self._xpu_support = functools.cache(_xpu_support)

    def function(self, name: str) -> Callable[..., Any] | None:
        found = self._api_function(name)
        if found is None and name not in self._protos:
            return find_function([paddle._C_ops], name)
        return found

    def slot_operator(self, name: str) -> RegistryOperator | None:
        name = name.removeprefix(_REGISTRY_PREFIX)
        if name not in self._protos:
            # `add` is `elementwise_add` there.
            name = next(iter(self._registry_names(self.kernel_name(name))), "")
        return RegistryOperator(self._protos[name]) if name else None

    def registered(self, name: str) -> RegistryOperator | None:
        """By its name in the operator registry, and by no other."""
        return RegistryOperator(self._protos[name]) if name in self._protos else None

    def registered_names(self) -> list[str]:
        return list(self._protos)

    def names(self) -> Iterator[str]:
        yield from function_names(self._api)
        yield from self._protos

    def dtypes(self, op: str | Callable[..., Any], place: Place) -> list[str] | None:
        kernel = self.kernel_name(op)
        return self._dtypes_of(kernel, place) if kernel in self._kernels else None

    def table(self, place: Place) -> dict[str, list[str]]:
        """The place's own, without the gradients of gradients, which no check reaches."""
        kernels = (name for name in self._kernels if not _HIGHER_ORDER.search(name))
        return {name: self._dtypes_of(name, place, shared=False) for name in kernels}

    def _dtypes_of(self, kernel: str, place: Place, shared: bool = True) -> list[str]:
        keys = [key for key in self._kernels[kernel] if shared or not key.startswith("(CUSTOM,")]
        names = kernel_dtypes(keys, place.kind)
        if place.kind != "xpu" or not core.is_compiled_with_xpu():
            return names
        # kernel_factory.cc hands out a STRIDED kernel before it looks at the support list.
        is_view = not kernel_dtypes((key for key in keys if "STRIDED" not in key), "xpu")
        if is_view or kernel in _CALLED_DIRECTLY:
            return names
        supported = self._xpu_support(core.get_xpu_device_version(place.index)).get(kernel, ())
        return [name for name in names if name in supported]

    def _api_function(self, name: str) -> Callable[..., Any] | None:
        path = name.removeprefix("paddle.")
        return find_function(self._api if path == name else [paddle], path)

    def kernel_name(self, op: str | Callable[..., Any] | RegistryOperator) -> str:
        if isinstance(op, RegistryOperator):
            return str(core._get_phi_kernel_name(op.name))
        if not isinstance(op, str):
            # A user's function that is called `add` need not be Paddle's.
            name = getattr(op, "__name__", "")
            own = (find_function([module], name) for module in (*self._api, paddle._C_ops))
            return name if any(op is function for function in own) else ""
        last = op.rpartition(".")[2]
        if self._api_function(op) is not None:
            return last
        if op.removeprefix(_REGISTRY_PREFIX) in self._protos:
            return str(core._get_phi_kernel_name(last))
        # Gradient operators have no entry in the registry, but old names too.
        name = op.removeprefix(_REGISTRY_PREFIX)
        return name if name in self._kernels else str(core._get_phi_kernel_name(name))

    def _registry_names(self, kernel: str) -> list[str]:
        return self._by_kernel.get(kernel, [])

    @functools.cached_property
    def _by_kernel(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in sorted(self._protos):
            names.setdefault(core._get_phi_kernel_name(name), []).append(name)
        return names

    @property
    def _protos(self) -> dict[str, Any]:
        protos: dict[str, Any] = framework.OpProtoHolder.instance().op_proto_map
        return protos

    @functools.cached_property
    def _kernels(self) -> dict[str, list[str]]:
        return dict(core._get_registered_phi_kernels("all"))


def _xpu_support(version: Any) -> dict[str, set[str]]:
    """Each XPU generation runs a part of the compiled kernels, listed by old names or new ones."""
    found: dict[str, set[str]] = {}
    for name, dtypes in core.get_xpu_device_op_list(version).items():
        for kernel in (name, core._get_phi_kernel_name(name)):
            found.setdefault(kernel, set()).update(map(tensors.dtype_name, dtypes))
    return found


def kernel_dtypes(keys: Iterable[str], kind: str) -> list[str]:
    """The dtypes on a kind of place, from keys such as "(CPU, Undefined(AnyLayout), float32)"."""
    parts = [key[1:-1].split(", ") for key in keys]
    # "CUSTOM" kernels, such as `reshape`, come with Paddle and serve every custom device.
    backends = _KERNEL_BACKENDS.get(kind, (kind.upper(), "CUSTOM"))
    names = {part[-1] for part in parts if part[0].upper() in backends}
    return sorted(names - {"pstring"})


# A program turns each number among the arguments into one of these.
_CONSTANTS = ("full", "full_int_array")
# Paddle has new names for these, but has registered their kernels under the old ones.
_RENAMED_IN_VAIN = ("determinant", "graph_reindex", "hard_shrink", "reshape")


def traced(function: Callable[..., Any], place: Place) -> Callable[..., Any]:
    """`function`, which now also tells the place which kernels it really runs."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with state.flags_set({state.COUNTING: 1}):
            before = _calls()
            result = function(*args, **kwargs)
            names = {_kernel(name) for name in _calls() - before}
        place.report_kernels(names, helpers=_CONSTANTS)
        return result

    return run


def _calls() -> Counter[str]:
    if paddle.in_dynamic_mode():
        counts = core.get_low_precision_op_list().items()
        return Counter({name: sum(map(int, by_dtype.split(","))) for name, by_dtype in counts})
    return Counter(program_operators())


def program_operators() -> list[str]:
    """Those of the program that is being built, in either IR."""
    block = paddle.static.default_main_program().global_block()
    return [op.name() if paddle.framework.in_pir_mode() else op.type for op in block.ops]


def _kernel(operator: str) -> str:
    name = operator.removeprefix("pd_op.")
    is_old_name = paddle.in_dynamic_mode() or not paddle.framework.in_pir_mode()
    name = name.removesuffix("_")  # In place, it is the same kernel.
    is_old_name = is_old_name and name not in _RENAMED_IN_VAIN
    return str(core._get_phi_kernel_name(name)) if is_old_name else name
