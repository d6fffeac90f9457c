"""Finds out which kernels a function of Paddle's API really runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core

from pytest_opverify.backends.paddle import state
from pytest_opverify.core.kernel_log import KernelLog

__tracebackhide__ = True

# Despite its name, it counts the eager calls of every kernel in every dtype.
_COUNTING = "FLAGS_low_precision_op_list"
# A program turns each number among the arguments into one of these.
_CONSTANTS = ("full", "full_int_array")


def traced(function: Callable[..., Any], log: KernelLog) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with state.flags_set({_COUNTING: 1}):
            before = _calls()
            result = function(*args, **kwargs)
            names = {_kernel(name) for name in _calls() - before}
        log.really_ran(names - set(_CONSTANTS) if log.current not in names else names)
        return result

    return run


def _calls() -> Counter[str]:
    if paddle.in_dynamic_mode():
        counts = core.get_low_precision_op_list().items()
        return Counter({name: sum(map(int, by_dtype.split(","))) for name, by_dtype in counts})
    block = paddle.static.default_main_program().global_block()
    return Counter(op.name() if paddle.framework.in_pir_mode() else op.type for op in block.ops)


def _kernel(operator: str) -> str:
    name = operator.removeprefix("pd_op.")
    is_old_name = paddle.in_dynamic_mode() or not paddle.framework.in_pir_mode()
    return str(core._get_phi_kernel_name(name)) if is_old_name else name.removesuffix("_")
