"""What Paddle has renamed since the old tests were written."""

from __future__ import annotations

import re
from collections.abc import Collection

MODULES = {"paddle.fluid": "paddle.base"}
"""With all that is in them."""
OPERATORS = {("where", frozenset({"Condition"})): "where_index"}
"""By name and input slots, since the old name now belongs to another operator."""
ATTRIBUTES = {
    ("assign_value", f"{kind}_values"): "values"
    for kind in ("fp32", "fp64", "int8", "int32", "int64", "bool")
}
HARNESS_ATTRIBUTES = ("use_xpu", "use_npu", "use_mlu", "use_mkldnn", "use_onednn", "use_cudnn")
"""Tests give these to any operator, to say where it should run."""
OLD_IR = re.compile(rb"^\s*(from|import)\s.*\b(fluid|eager_op_test)\b", re.MULTILINE)
"""A file that imports these was written before Paddle's present form of static programs."""


def operator_now(name: str, input_slots: Collection[str]) -> str:
    return OPERATORS.get((name, frozenset(input_slots)), name)


def attribute_now(operator: str, name: str) -> str:
    return ATTRIBUTES.get((operator, name), name)


def module_now(name: str) -> str | None:
    for old, new in MODULES.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return None
