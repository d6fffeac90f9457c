"""Reduces the positions of an output's wrong elements to a small grid."""

from __future__ import annotations

import math

import numpy as np

from pytest_opverify.checks.compare import ValueMismatch
from pytest_opverify.core.dtypes import Array
from pytest_opverify.report.record import Picture

_MOST_ROWS, _MOST_COLUMNS = 32, 128
_ALL_WRONG = 9


def picture_of(found: ValueMismatch, family: str | None) -> Picture:
    """The last axis runs across, and all others run down together."""
    shape = found.pair.actual.shape
    height, width = math.prod(shape[:-1]), math.prod(shape[-1:])
    rows, columns = min(height, _MOST_ROWS), min(width, _MOST_COLUMNS)
    wrong = np.zeros(rows * columns, np.int64)
    for positions in found.positions():
        down, across = np.divmod(positions.astype(np.int64), width)
        cells = down * rows // height * columns + across * columns // width
        wrong += np.bincount(cells, minlength=wrong.size)
    sizes = np.outer(_block_lengths(height, rows), _block_lengths(width, columns))
    grid = wrong.reshape(rows, columns)
    # One wrong element shows, however large its block, and so does one right element.
    digits = np.where(grid == sizes, _ALL_WRONG, -(-(_ALL_WRONG - 1) * grid // sizes))
    return Picture(
        output=found.pair.name,
        family=family or "",
        shape=tuple(map(int, shape)),
        wrong=int(found.count),
        complete=found.is_complete,
        rows=tuple("".join(map(str, row)) for row in digits.tolist()),
    )


def _block_lengths(length: int, blocks: int) -> Array:
    return np.diff(-(-np.arange(blocks + 1) * length // blocks))
