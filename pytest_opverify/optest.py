"""`OpTest`, `XPUOpTest` and their helpers, for test files that run without `--op-legacy`.

Taking a name from here starts the harness in the current run of pytest. So the names are looked up
each time, and a run that takes none never loads Paddle.
"""

from __future__ import annotations

import importlib
from typing import Any

from pytest_opverify import startup

__tracebackhide__ = True

_NAMES = {
    "harness": """
        OpTest OpTestMeta OpTestTool Operator _set_use_system_allocator check_out_dtype
        convert_float_to_uint16 convert_uint16_to_float copy_bits_from_float_to_uint16 get_device
        get_device_place get_devices get_numeric_gradient get_places is_custom_device
        paddle_static_guard randomize_probability skip_check_grad_ci skip_check_inplace_ci
        static_guard
    """,
    "xpu": """
        XPUOpTest XPUOpTestWrapper check_run_big_shape_test create_test_class get_version_str
        get_xpu_op_support_types is_empty_grad_op_type type_dict_paddle_to_numpy
        type_dict_paddle_to_str type_dict_str_to_numpy type_dict_str_to_paddle xpu_version
    """,
    "migrated": "add_subclasses",
}
"""By their module in `legacy.supplied`."""
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    startup.start_harness()
    return getattr(importlib.import_module(f"{__package__}.legacy.supplied.{_HOMES[name]}"), name)
