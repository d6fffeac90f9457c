"""Paddle's process-wide settings: set for a case, and put back afterwards."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.base import core, framework

from pytest_opverify.backends.host import environment
from pytest_opverify.core.backend import Place
from pytest_opverify.core.dtypes import is_half
from pytest_opverify.core.names import EAGER

__tracebackhide__ = True

# Despite its name, it counts the eager calls of every kernel in every dtype.
COUNTING = "FLAGS_low_precision_op_list"


@contextlib.contextmanager
def switched_to(place: Place, mode: str) -> Iterator[None]:
    """Make `place` the default device and `mode` the current mode."""
    before = (paddle.in_dynamic_mode(), framework._current_expected_place_())
    switch(mode == EAGER, place.native)
    # `enable_static` does nothing in a thread that did not itself turn eager mode on.
    is_stuck = mode != EAGER and paddle.in_dynamic_mode()
    try:
        with framework._dygraph_guard(None) if is_stuck else contextlib.nullcontext():
            yield
    finally:
        switch(*before)


def switch(eager: bool, native: Any) -> None:
    if eager != paddle.in_dynamic_mode():
        (paddle.disable_static if eager else paddle.enable_static)()
    # After the mode: leaving eager mode resets the device.
    framework._set_expected_place(native)


@contextlib.contextmanager
def isolated(place: Place) -> Iterator[None]:
    """Set the precision, and undo changes to it, the flags, the default dtype and gradients."""
    flags, dtype, grad = current_flags(), paddle.get_default_dtype(), paddle.is_grad_enabled()
    try:
        with _precision(place):
            yield
    finally:
        restore_flags(flags)
        paddle.set_default_dtype(dtype)
        paddle.set_grad_enabled(grad)


@contextlib.contextmanager
def flags_set(values: dict[str, Any]) -> Iterator[None]:
    before = paddle.get_flags(list(values))
    paddle.set_flags(values)
    try:
        yield
    finally:
        paddle.set_flags(before)


@contextlib.contextmanager
def _precision(place: Place) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for library in ("cublas", "cudnn"):
            if hasattr(core, f"set_{library}_switch"):
                setter = getattr(core, f"set_{library}_switch")
                undo.callback(setter, getattr(core, f"get_{library}_switch")())
                setter(place.allow_tf32)
        flags = dict.fromkeys(
            ("FLAGS_cublas_allow_tf32", "FLAGS_cudnn_allow_tf32"), place.allow_tf32
        )
        if not place.allow_tf32:
            flags["FLAGS_gemm_use_half_precision_compute_type"] = False
        undo.enter_context(
            flags_set({k: v for k, v in flags.items() if core.globals().is_public(k)})
        )
        if place.kind == "xpu" and core.is_compiled_with_xpu():
            undo.enter_context(environment(_xpu_precision(place)))
        yield


def _xpu_precision(place: Place) -> dict[str, str | None]:
    """The variables by which an XPU's products choose their arithmetic, at each call.

    Without any, float32 is computed in TF32 or int16 (xpu_api_wrapper.h). Where several are set,
    Paddle's releases differ in which one wins, and one for convolutions (conv_utils_xpu.h) beats
    those for products. So all but ours are removed.
    """
    dtype = place.case_dtype
    if dtype is not None and is_half(dtype):
        return {}  # They would replace the half type's own kernel, which is the one to verify.
    kinds = ("FLOAT", "LOCAL_INT16", "TF32", "FLOAT16", "INT16", "INT32", "INT32_WITH_LL")
    # TF32 came with XPU3. Older sources know full precision only by the name LOCAL_INT16.
    has_tf32 = int(core.get_xpu_device_version(place.index)) >= int(core.XPUVersion.XPU3)
    chosen = ("TF32",) if place.allow_tf32 and has_tf32 else ("FLOAT", "LOCAL_INT16")
    return {
        f"XPU_PADDLE_{family}_{kind}": "1" if family == "FC" and kind in chosen else None
        for family in ("FC", "CONV")
        for kind in kinds
    }


def current_flags() -> dict[str, Any]:
    table = core.globals()
    return {name: table[name] for name in _public_flags()}


@functools.cache
def _public_flags() -> list[str]:
    table = core.globals()
    return [name for name in table.keys() if table.is_public(name)]  # noqa: SIM118


def restore_flags(flags: dict[str, Any]) -> None:
    changed = {name: flags[name] for name, value in current_flags().items() if value != flags[name]}
    if "FLAGS_enable_pir_api" in changed:
        # This one also rebinds paddle.static's classes, which the flag alone does not undo.
        paddle.set_flags({"FLAGS_enable_pir_api": flags["FLAGS_enable_pir_api"]})
        utils = paddle.pir_utils
        (utils._switch_to_pir_ if flags["FLAGS_enable_pir_api"] else utils._switch_to_old_ir_)()
        changed = {
            name: flags[name] for name, value in current_flags().items() if value != flags[name]
        }
    paddle.set_flags(changed)
