"""Makes sure that outputs which agreed were written by the kernel, and not found in memory.

On the host, the first run of a check has had its new memory filled, and that mostly settles it.
The kernel runs again where that fill cannot have reached an output, or where an output holds the
very bits of the fill, as the integer -1 does. An element that then turns into what we put in memory
is a suspect, and that run is judged as the first was. So no right kernel can fail here.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pytest_opverify.core.arguments import Arguments, arrays_in
from pytest_opverify.core.arrays import poison
from pytest_opverify.core.dtypes import Array, is_inexact, kind_of
from pytest_opverify.core.invoke import Invoker
from pytest_opverify.core.memory import ONES, SMALL, bits_of, reaches, small_sizes

__tracebackhide__ = True

HINT = "We had put this value in new memory: it was probably never written."


def suspect_results(
    invoker: Invoker, given: Arguments, function: Callable[..., Any] | None, first: Any
) -> Iterator[Any]:
    """Results of further runs, in which what we put in memory has replaced a part of `first`."""
    outputs = [array for array in arrays_in(first) if _has_numbers(array)]
    place, backend = invoker.place, invoker.place._backend
    if backend.has_immutable_tensors or not outputs:
        return
    is_eager = function is not None and invoker.is_eager
    smallest = min(array.nbytes for array in outputs)
    poisoned = backend.poison_new_tensors(place, smallest) if is_eager else None
    sizes = small_sizes(given.arrays)
    is_reached = place.kind == "cpu" and poisoned is None and reaches()
    is_settled = is_reached and all(a.nbytes > SMALL or a.nbytes in sizes for a in outputs)
    fills = ([] if is_settled else [ONES]) + ([0] if any(map(holds_ones, outputs)) else [])
    # A kernel may keep a buffer, and write the next result over the first.
    outputs = [array.copy() for array in outputs] if fills else []

    def with_poison(*args: Any, **attrs: Any) -> Any:
        assert function is not None and poisoned is not None
        # The framework may lack a kernel to fill with, or one that runs in that state.
        with contextlib.suppress(Exception), poisoned:
            return function(*args, **attrs)
        return function(*args, **attrs)

    for fill in fills:
        run = with_poison if fill and poisoned else function
        with place._unwatched():
            again = invoker.observe(given, run, stale=outputs, expected=first, fill=fill).result
        now = (array for array in arrays_in(again) if _has_numbers(array))
        if any(_follows(fill, *pair) for pair in zip(outputs, now, strict=False)):
            yield again


def _has_numbers(array: Array) -> bool:
    return array.size > 0 and kind_of(array.dtype) != "other"


def holds_ones(array: Array) -> bool:
    """Whether any element has the bits of the first run's fill."""
    if not _has_numbers(array):
        return False
    bits = bits_of(array)
    return bool(bits.max() == np.iinfo(bits.dtype).max)


def _follows(fill: int, before: Array, now: Array) -> bool:
    """Not any change will do, since a random operator may be checked with a seed and `expect=`."""
    if before.shape != now.shape or before.dtype != now.dtype:
        return False
    changed = (bits_of(before) != bits_of(now)).any(-1)
    if not changed.any():
        return False
    before, now = before[changed], now[changed]
    if not fill:
        return holds_ones(before)
    if is_inexact(now.dtype):
        return bool(np.isnan(now).any())
    if now.dtype == np.bool_:
        return bool(now.all())
    largest = np.iinfo(now.dtype).max if now.dtype.kind in "iu" else -1
    return holds_ones(now) or bool(((now == poison((), now.dtype)) | (now == largest)).any())
