"""Holds a kernel to leaving its inputs alone."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

import numpy as np

from pytest_opverify.checks.compare import identical
from pytest_opverify.core.arguments import Arguments, Key
from pytest_opverify.core.dtypes import Array, same_bits, same_dtype

__tracebackhide__ = True

# An overload's name may follow, as in "aten::add_.Tensor".
_IN_PLACE_NAME = re.compile(r"(?<!_)_(\.|$)")


def in_place_arrays(operator: str, declared: Sequence[Key] | None, given: Arguments) -> set[int]:
    """Those that the case declares, and those that every framework's conventions do."""
    found = set(given.find("out"))
    if declared is not None:
        found |= given.require(f"{operator}: op_case(inplace=...)", declared)
    elif (_IN_PLACE_NAME.search(operator) or given.attrs.get("inplace") is True) and given.keys:
        found.update(given.find(given.keys[0]))
    return found


def changed_input(given: Arguments, after: Sequence[Array], in_place: Collection[int]) -> str:
    """What the kernel did to the first input that it should not have touched, if anything."""
    for index, (old, new) in enumerate(zip(given.arrays, after, strict=True)):
        if index not in in_place and not same_bits(old, new):
            return (
                f"the operator changed {given.name(index)}: {describe_change(old, new)}. If it is "
                f"meant to work in place, say so with op_case(inplace={given.keys[index]!r})."
            )
    return ""


def describe_change(old: Array, new: Array) -> str:
    if old.shape != new.shape or not same_dtype(old, new):
        return f"it was {old.dtype} of shape {old.shape}, and is {new.dtype} of shape {new.shape}"
    changed = np.argwhere(~identical(old, new))
    if not len(changed):
        return "a zero has changed its sign"
    first = tuple(int(i) for i in changed[0])
    example = f"the first at {first} from {old[first]!s} to {new[first]!s}"
    return f"{len(changed)} of {old.size} elements, {example}"
