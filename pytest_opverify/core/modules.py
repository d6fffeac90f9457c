"""Modules as the kernel and as the reference. The kernel's tensors become arguments of the call.

So each is sent to the place, widened for the reference, watched and differentiated as any other.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pytest_opverify.core.arrays import rounded
from pytest_opverify.core.backend import Backend, Place
from pytest_opverify.core.case import Case, Kernel
from pytest_opverify.core.current import current
from pytest_opverify.core.dtypes import Array, DType, in_precision_of, is_inexact, widened
from pytest_opverify.core.errors import ReferenceFault, UsageError, describe
from pytest_opverify.core.references import ModuleState, SupportsModules

__tracebackhide__ = True

_PREFIX = "self."
_STATISTICS = ("running_mean", "running_var", "_mean", "_variance")


@dataclass(frozen=True)
class State:
    """The kernel's tensors, by the name of their argument."""

    arrays: dict[str, Array] = field(default_factory=dict)
    trainable: tuple[str, ...] = ()
    buffers: tuple[str, ...] = ()
    is_shared: bool = False
    """The reference is a module, and gets them too."""


def with_modules(case: Case, home: Place) -> tuple[Case, State]:
    """The case with functions in place of its modules. `home` is where the reference runs."""
    assert case.kernel and case.place and case.dtype is not None
    backend, function, ref = case.place._backend, case.kernel.function, case.oracle.ref
    ours, theirs = _state_of(function, backend), _state_of(ref, home._backend)
    if ours is None and theirs is None:
        return case, State()
    if ours and theirs:
        _require_match(ours, theirs, case.title)
    arrays = _prepared(ours, theirs, case.dtype) if ours else {}
    kernel, oracle = case.kernel, case.oracle
    if ours:
        # The place is not always the case's: the operator on the CPU can be a reference.
        def send(array: Array) -> Any:
            return backend.to_tensor(array, current().place)  # type: ignore[union-attr]

        kernel = Kernel(
            _caller(function, backend, case), None, functools.partial(_call, arrays, send)
        )
    if theirs:
        own = {name: arrays.get(name, array) for name, array in theirs.arrays.items()}

        def send_wide(array: Array) -> Any:
            return home._backend.to_tensor(array.astype(widened(array.dtype)), home)

        call = functools.partial(_call, own, send_wide, _caller(ref, home._backend, case))
        oracle = dataclasses.replace(oracle, ref=call)
    elif ref is not None:
        call = functools.partial(_call, {}, print, lambda _, args, attrs: ref(*args, **attrs))
        oracle = dataclasses.replace(oracle, ref=functools.update_wrapper(call, ref, (), ()))
    state = State(
        {_PREFIX + name: array for name, array in arrays.items()},
        tuple(_PREFIX + name for name in arrays if ours and name in ours.trainable),
        tuple(_PREFIX + name for name in arrays if ours and name not in ours.parameters),
        theirs is not None,
    )
    return dataclasses.replace(case, kernel=kernel, oracle=oracle), state


def _state_of(candidate: object, backend: Backend) -> ModuleState | None:
    if hasattr(candidate, "forward") and isinstance(backend, SupportsModules):
        return backend.module_state(candidate)
    return None


def _caller(module: Any, backend: Any, case: Case) -> Callable[..., Any]:
    """Of a copy, since a forward may also keep things in attributes."""
    with contextlib.ExitStack() as stack:
        # A static program cannot copy a parameter.
        if case.place and case.place._backend is backend and case.mode != backend.modes[0]:
            stack.enter_context(backend.activate(case.place, backend.modes[0]))
        try:
            return functools.partial(backend.call_module, copy.deepcopy(module))
        except Exception as error:
            raise UsageError(
                f"{case.title}: checks work on a copy of a module, and copy.deepcopy raised "
                f"{describe(error)}. Test a function that takes its tensors as arguments."
            ) from error


def _call(
    arrays: Mapping[str, Array],
    send: Callable[[Array], Any],
    caller: Callable[..., Any],
    /,
    *args: Any,
    **attrs: Any,
) -> Any:
    """A call that does not bring the module's tensors, as those of `op.explore`, gets `arrays`."""
    tensors = {
        n: attrs[_PREFIX + n] if _PREFIX + n in attrs else send(a) for n, a in arrays.items()
    }
    return caller(tensors, args, {k: v for k, v in attrs.items() if not k.startswith(_PREFIX)})


def _require_match(ours: ModuleState, theirs: ModuleState, title: str) -> None:
    """Each may have buffers of its own."""
    left, right = (
        {f"{name} {state.arrays[name].shape}" for name in state.parameters}
        for state in (ours, theirs)
    )
    if left != right:
        raise ReferenceFault(
            f"{title}: the parameters of the operator and of the reference do not match. Only the "
            f"operator has: {', '.join(sorted(left - right)) or 'none'}. Only the reference has: "
            f"{', '.join(sorted(right - left)) or 'none'}. This is no verdict on the kernel. Give "
            "them the same names and shapes, or test functions that take them as arguments."
        )


def _prepared(ours: ModuleState, theirs: ModuleState | None, case: DType) -> dict[str, Array]:
    """In the case's dtype, but for a tensor that the module keeps in one of its own."""
    sizes = Counter[DType]()
    for array in ours.arrays.values():
        sizes[array.dtype] += array.size * is_inexact(array.dtype)
    rng, arrays = np.random.default_rng(0), dict(ours.arrays)
    for name, array in arrays.items():
        if not is_inexact(array.dtype):
            continue
        is_usual = array.dtype == sizes.most_common(1)[0][0]
        dtype = in_precision_of(array.dtype, case) if is_usual else array.dtype
        # A weight of ones hides a missing product. But a function as the reference knows it.
        may_move = theirs and (name in ours.parameters or name.endswith(_STATISTICS))
        if may_move and array.size and (array == array.flat[0]).all():
            wide = array.astype(widened(array.dtype))
            array = np.asarray(
                wide + (abs(wide) + (wide == 0)) * rng.uniform(-0.5, 0.5, wide.shape)
            )
        arrays[name] = rounded(array, dtype)
    return arrays
