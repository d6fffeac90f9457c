"""`op_test`, `eager_op_test` and `op_test_util`."""

from __future__ import annotations

from pytest_opverify.legacy.supplied.guards import paddle_static_guard, static_guard
from pytest_opverify.legacy.supplied.helpers import (
    OpTestTool,
    _set_use_system_allocator,
    check_out_dtype,
    convert_float_to_uint16,
    convert_uint16_to_float,
    copy_bits_from_float_to_uint16,
    get_device,
    get_device_place,
    get_devices,
    get_places,
    is_custom_device,
    randomize_probability,
    skip_check_grad_ci,
    skip_check_inplace_ci,
)
from pytest_opverify.legacy.supplied.meta import OpTestMeta
from pytest_opverify.legacy.supplied.op_test_class import OpTest
from pytest_opverify.legacy.supplied.operator import Operator
from pytest_opverify.legacy.supplied.scopes import get_numeric_gradient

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
