"""Goes through large arrays in pieces, so that no temporary is as large as they are."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

CHUNK = 32_768
"""Small enough that a chunk's temporaries stay in the cache."""

_Array = np.ndarray[Any, np.dtype[Any]]


def chunks(*arrays: _Array, most: int = CHUNK) -> Iterator[tuple[int, list[_Array]]]:
    """The flat position of each piece, and that piece of each of the arrays, which have one shape.

    A piece is flat, in C order, and may be a view.
    """
    size = arrays[0].size
    if size <= most:
        if size:
            yield 0, [array.reshape(-1) for array in arrays]
        return
    if all(array.flags.c_contiguous for array in arrays):
        arrays = tuple(array.reshape(-1) for array in arrays)
    start = 0
    for block in _blocks(arrays[0].shape, most):
        pieces = [_flat(array[block]) for array in arrays]
        yield start, pieces
        start += pieces[0].size


def in_memory_order(*arrays: _Array) -> list[_Array] | None:
    """Large arrays that are all transposed alike, turned back. None for any others."""
    if arrays[0].size <= CHUNK or any(array.flags.c_contiguous for array in arrays):
        return None
    axes = np.argsort([-abs(stride) for stride in arrays[0].strides], kind="stable")
    return None if (np.diff(axes) > 0).all() else [array.transpose(axes) for array in arrays]


def _flat(block: _Array) -> _Array:
    # A transposed block is read from memory in its own order first, and turned in the cache.
    is_turned = block.ndim > 1 and abs(block.strides[-1]) > min(map(abs, block.strides))
    return (block.copy("K") if is_turned else block).ravel()


def _blocks(shape: tuple[int, ...], most: int) -> Iterator[tuple[int | slice, ...]]:
    inner = math.prod(shape[1:])
    if inner > most:
        for row in range(shape[0]):
            yield from ((row, *block) for block in _blocks(shape[1:], most))
    else:
        rows = most // inner
        yield from ((slice(row, row + rows),) for row in range(0, shape[0], rows))
