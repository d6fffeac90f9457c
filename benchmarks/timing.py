"""Timing that a busy machine disturbs least."""

from __future__ import annotations

import timeit
from collections.abc import Callable, Mapping


def best(call: Callable[[], object], repeats: int) -> float:
    return min(timeit.repeat(call, "gc.enable()", number=1, repeat=repeats))


def best_in_turn(
    calls: Mapping[str, Callable[[], object]], rounds: int, number: int = 1
) -> dict[str, float]:
    """Taking turns, so that a slow spell of the machine falls on all alike."""
    times = [
        {name: timeit.timeit(call, "gc.enable()", number=number) for name, call in calls.items()}
        for _ in range(rounds)
    ]
    return {name: min(one[name] for one in times) / number for name in calls}
