"""Holds a custom operator to its schema and its fake kernel, by `torch.library.opcheck`."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from pytest_opverify.backends.lookup import own_name, without_partial
from pytest_opverify.backends.torch.calls import bind, find_operator
from pytest_opverify.core.backend import Place
from pytest_opverify.core.errors import describe
from pytest_opverify.core.names import EAGER

__tracebackhide__ = True

_BUILT_IN = ("aten", "prims", "prim")
# opcheck raises the same errors for a fault of the operator as for a gap of its own, such as a
# dtype without `allclose`. These are the faults (torch/_subclasses/schema_check_mode.py).
_WRONG_SCHEMA = re.compile("was aliasing|directly return inputs|was mutated|alias unexpectedly")
_NO_VERDICT_ON_FAKE = re.compile("no fake impl registered|not implemented for '|^Unsupported")


def checker(function: Callable[..., Any], place: Place) -> Callable[..., str] | None:
    inner = without_partial(function)
    op: Any = inner
    if isinstance(inner, torch.library.CustomOpDef):
        op = find_operator(own_name(inner))
    if not isinstance(op, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return None
    if str(op).partition(".")[0] in _BUILT_IN:
        return None
    check = functools.partial(_problem, op)
    if isinstance(function, functools.partial):
        check = functools.partial(check, *function.args, **function.keywords)
    return bind(check, place, EAGER)


def _problem(op: Any, /, *args: Any, **kwargs: Any) -> str:
    if isinstance(op, torch._ops.OpOverloadPacket):
        # opcheck refuses one with several overloads, so it gets the one that this call runs.
        name = str(op).replace(".", "::")
        op = getattr(op, torch._C._jit_resolve_packet(name, *args, **kwargs))
    # Without a fake of its own, opcheck would try a composite kernel on tensors that have no data.
    has_fake = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Meta")
    tests = ["test_schema", "test_faketensor"] if has_fake else ["test_schema"]
    found = torch.library.opcheck(op, args, kwargs, test_utils=tests, raise_exception=False)
    errors = {test: describe(x) for test, x in found.items() if isinstance(x, Exception)}
    if _WRONG_SCHEMA.search(schema := errors.get("test_schema", "")):
        return f"torch.library.opcheck finds that the operator breaks its schema: {schema}"
    if (fake := errors.get("test_faketensor")) and not _NO_VERDICT_ON_FAKE.search(fake):
        return f"torch.library.opcheck finds the operator's fake kernel wrong: {fake}"
    return ""
