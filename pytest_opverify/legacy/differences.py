"""A gradient as OpTest estimates it, with two runs for each element."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pytest_opverify.core.dtypes import Array, widened


def by_element(loss: Callable[[Array], float], array: Array, step: float) -> Array:
    moved = array.copy()
    gradient = np.zeros(array.shape, widened(array.dtype))
    for position in range(array.size):
        origin = array.flat[position]
        for unit in (1, 1j) if array.dtype.kind == "c" else (1,):
            ends = []
            for sign in (1, -1):
                moved.flat[position] = origin + sign * unit * step
                ends.append(loss(moved))
            gradient.flat[position] += unit * (ends[0] - ends[1]) / (2 * step)
        moved.flat[position] = origin
    return gradient
