"""Takes the differences of a large call in blocks of rows, which need far less memory."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence

import numpy as np

from pytest_opverify.checks.gradient.backward import Gradients
from pytest_opverify.checks.reference import Probe
from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.trees import map_leaves

# Differences hold about 35 float64 arrays. Each block costs the kernel's backward again.
_LEAST_SIZE, _MOST_BLOCKS = 2**17, 12


def in_blocks(whole: Gradients) -> list[Gradients]:
    """Where the rows of the inputs make the rows of the outputs. Else the call as it is."""
    arrays, outputs = whole.arguments.arrays, whole.outputs
    rows, size = len(np.atleast_1d(outputs[0])), max(array.size for array in arrays)
    count = min(size // _LEAST_SIZE, _MOST_BLOCKS, rows // 2)
    if count < 2 or any(output.shape[:1] != (rows,) for output in outputs):
        return [whole]
    cut = {i for i, a in enumerate(arrays) if a.shape[:1] == (rows,) and a.ndim >= outputs[0].ndim}
    truth = Probe(whole.reference, whole.arguments, whole.result).once()
    step, parts = math.ceil(rows / count), []
    for window in (slice(start, start + step) for start in range(0, rows, step)):
        part = _block(whole, cut, window)
        own = Probe(part.reference, part.arguments, part.result).once()
        if not (own and truth and part.wanted):
            return [whole]
        if not all(
            a.shape == b[window].shape and np.allclose(a, b[window], 1e-11, 0, True)
            for a, b in zip(own, truth, strict=True)
        ):
            return [whole]
        parts.append(part)
    shared = [index for index in whole.wanted if index not in cut]
    return [*parts, _only(whole, shared)] if shared else parts


def _only(whole: Gradients, wanted: list[int]) -> Gradients:
    part = copy.copy(whole)

    def run(incoming: Sequence[Array], layout: str) -> list[Array | None]:
        found = dict(zip(whole.wanted, whole.run(incoming, layout), strict=True))
        part.silent = whole.silent
        return [found[index] for index in wanted]

    part.wanted, part.run = wanted, run  # type: ignore[method-assign]
    return part


def _block(whole: Gradients, cut: set[int], window: slice) -> Gradients:
    """The kernel still runs on all rows, with the block's incoming gradient repeated."""
    part = _only(whole, [index for index in whole.wanted if index in cut])
    on_all, arrays = part.run, enumerate(whole.arguments.arrays)
    part.arguments = whole.arguments.with_arrays(a[window] if i in cut else a for i, a in arrays)
    views = {id(output): output[window] for output in whole.outputs}
    part.outputs = list(views.values())
    part.result = map_leaves(
        whole.result, lambda x: views.get(id(x), x[window] if np.ndim(x) else x)
    )
    part.title += f", in the {len(part.outputs[0])} rows from row {window.start} on"

    def run(incoming: Sequence[Array], layout: str) -> list[Array | None]:
        order = (np.arange(len(whole.outputs[0])) - window.start) % len(incoming[0])
        found = on_all([array[order] for array in incoming], layout)
        return [None if gradient is None else gradient[window].copy() for gradient in found]

    part.run = run  # type: ignore[method-assign]
    return part
