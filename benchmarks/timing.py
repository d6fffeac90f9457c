"""Timing that a busy machine disturbs least."""

from __future__ import annotations

import timeit
from collections.abc import Callable


def best(call: Callable[[], object], repeats: int) -> float:
    return min(timeit.repeat(call, "gc.enable()", number=1, repeat=repeats))
