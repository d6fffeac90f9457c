"""`op_test`, `eager_op_test` and `op_test_util`: `OpTest`, `OpTestMeta` and their helpers."""

from __future__ import annotations

import os
import unittest
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from pytest_opverify.core.dtypes import Array, parse_dtype
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.names import STANDARD_KINDS, PlaceName
from pytest_opverify.core.tolerance import Tolerance
from pytest_opverify.legacy.checking import places_of, subject_of
from pytest_opverify.legacy.outputs import OutputCheck
from pytest_opverify.legacy.places import name_of, native_for
from pytest_opverify.legacy.suite import current_suite
from pytest_opverify.legacy.supplied.guards import paddle_static_guard, static_guard
from pytest_opverify.legacy.supplied.op_test_class import OpTest
from pytest_opverify.legacy.supplied.scopes import Operator, get_numeric_gradient

__tracebackhide__ = True


def convert_float_to_uint16(float_list: Any, data_format: str = "NCHW") -> Array:
    """The bits of bfloat16, cut off and not rounded. The layout makes no difference."""
    bits = np.array(float_list, np.float32).view(np.uint32)
    return np.asarray(bits >> np.uint32(16)).astype(np.uint16)


def copy_bits_from_float_to_uint16(f: float) -> int:
    return int(convert_float_to_uint16(f))


def convert_uint16_to_float(in_list: Any) -> Array:
    array = np.asarray(in_list)
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)


def randomize_probability(batch_size: int, class_num: int, dtype: Any = "float32") -> Array:
    weights = np.random.uniform(0.1, 1.0, (batch_size, class_num)).astype(dtype)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _class_flag(name: str) -> Callable[..., Callable[[type], type]]:
    def decorator(reason: str | None = None) -> Callable[[type], type]:
        if not isinstance(reason, str):
            raise AssertionError("give the reason for leaving the check out, as reason='...'.")

        def mark(cls: type) -> type:
            setattr(cls, name, True)
            return cls

        return mark

    return decorator


# These only excuse a class from Paddle's CI rules. Its tests still run.
skip_check_grad_ci = _class_flag("no_need_check_grad")
skip_check_inplace_ci = _class_flag("no_need_check_inplace")


class OpTestTool:
    skip_if = staticmethod(unittest.skipIf)

    @staticmethod
    def skip_if_not_cpu() -> Callable[[Any], Any]:
        is_cpu = paddle.device.get_device() == "cpu"
        return unittest.skipUnless(is_cpu, "the default device is not the CPU")

    @staticmethod
    def skip_if_not_cpu_bf16() -> Callable[[Any], Any]:
        is_able = paddle.device.get_device() == "cpu" and core.supports_bfloat16()
        return unittest.skipUnless(is_able, "the default device is not a CPU with bfloat16")


def _set_use_system_allocator(value: bool | None = None) -> bool:
    flag = "FLAGS_use_system_allocator"
    before = bool(core.globals()[flag])
    core.globals()[flag] = before if value is None else value
    return before


def check_out_dtype(
    api_fn: Callable[..., Any],
    in_specs: Sequence[Sequence[Any]],
    expect_dtypes: Sequence[str],
    target_index: int = 0,
    **configs: Any,
) -> None:
    """Each spec is `(shape,)` or `(shape, dtype)`. The output follows the input `target_index`."""
    for expected in expect_dtypes:
        with static_guard(), paddle.static.program_guard(paddle.static.Program()):
            inputs = []
            for index, (shape, *dtype) in enumerate(in_specs):
                usual = expected if index == target_index else "float32"
                inputs.append(paddle.static.data(f"data_{index}", shape, [*dtype, usual][0]))
            found = parse_dtype(api_fn(*inputs, **configs).dtype)
        if found != parse_dtype("bfloat16" if expected == "uint16" else expected):
            raise ValueError(f"{api_fn.__name__} gives {found}, expected {expected}.")


def _accelerator() -> PlaceName | None:
    suite = current_suite()
    own = [kind for kind in suite.installation.kinds() if kind not in STANDARD_KINDS]
    asked = [name.kind for name in suite.selection.redirects if name.kind not in STANDARD_KINDS]
    names = (PlaceName(kind, 0) for kind in ("gpu", *own, *asked))
    return next((name for name in names if suite.case_at(name).obstacle is None), None)


def is_custom_device() -> bool:
    name = _accelerator()
    return name is not None and name.kind != "gpu"


def get_device_place(device_id: int = 0) -> Any:
    """A GPU, else a custom device, else the CPU."""
    name = _accelerator()
    return native_for(PlaceName(name.kind, device_id) if name else PlaceName("cpu"))


def get_device() -> str:
    return name_of(get_device_place()).kind


def get_places() -> list[Any]:
    name = _accelerator()
    both = os.environ.get("FLAGS_CI_both_cpu_and_gpu", "").lower() in ("1", "true", "on")  # noqa: SIM112
    kinds = (["cpu"] if both or name is None else []) + ([name.kind] if name else [])
    return [native_for(PlaceName(kind, 0)) for kind in kinds]


def get_devices() -> list[str]:
    return [name_of(place).kind for place in get_places()]


# That of `numpy.allclose`.
_TOLERANCE = Tolerance(1e-5, 1e-8)


class OpTestMeta(type):
    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        OpTestMeta._add_test(cls)

    @staticmethod
    def _add_test(owner: Any) -> None:
        owner.test_all = test_all
        owner._complete_op_case = OpTest.__dict__["_complete_op_case"]


def test_all(self: Any) -> None:
    test = OpTest()
    test.op_type = self.type
    vars(test).update((name, getattr(self, name, {})) for name in ("inputs", "outputs", "attrs"))
    subject = subject_of(test)
    call = subject.call
    for slot in call.operator.outputs if call.operator else ():
        if slot.required and slot.name not in call.outputs.binding:
            raise UsageError(
                f"{self.type}: self.outputs lacks the expected value of {slot.name!r}."
            )
    check = OutputCheck(
        call, subject.switches, subject.outputs(), lambda *_: _TOLERANCE, broadcasts=True
    )
    for place in places_of(test):
        subject.check(place, check)


__all__ = [
    "OpTest",
    "OpTestMeta",
    "OpTestTool",
    "Operator",
    "_set_use_system_allocator",
    "check_out_dtype",
    "convert_float_to_uint16",
    "convert_uint16_to_float",
    "copy_bits_from_float_to_uint16",
    "get_device",
    "get_device_place",
    "get_devices",
    "get_numeric_gradient",
    "get_places",
    "is_custom_device",
    "paddle_static_guard",
    "randomize_probability",
    "skip_check_grad_ci",
    "skip_check_inplace_ci",
    "static_guard",
]
