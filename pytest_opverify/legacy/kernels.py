"""Tells from Paddle's error that a place lacks a kernel. It has no one way to say so."""

from __future__ import annotations

import re

from pytest_opverify.core.case import Case
from pytest_opverify.core.place import Place

_NAMED = re.compile(
    r"kernel `(\w+)` is not registered|Operator \((\w+)\) does not have kernel"
    r"|no kernels which are registered in the (\w+) operator"
)
_ON_THE_CPU = {
    "float16": re.compile("float16 can only be used on"),
    # oneDNN has these kernels, but only for some processors and ranks.
    "bfloat16": re.compile("could not (create a primitive|construct a memory) descriptor"),
}


class NoKernel(Exception):
    """The place lacks the operator or its gradient, for these dtypes."""


def lack_in(error: Exception, case: Case, place: Place) -> NoKernel | None:
    if found := _NAMED.search(str(error)):
        kernel = next(filter(None, found.groups()))
        return NoKernel(f"{kernel} has no {case.dtype} kernel on {place.kind}")
    for dtype, pattern in _ON_THE_CPU.items():
        is_at_issue = dtype in str(error) or dtype == str(case.dtype)
        if place.kind == "cpu" and is_at_issue and pattern.search(str(error)):
            return NoKernel(f"{case.operator} has no {dtype} kernel on this cpu")
    return None
