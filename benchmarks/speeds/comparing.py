"""`assert_close` beside NumPy's and torch's, all with our tolerances."""

from __future__ import annotations

import functools
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
import torch
from timing import best_in_turn

from pytest_opverify import assert_close
from pytest_opverify.core.tolerance import fixed_tolerance
from speeds.rows import Row


def rows(scale: float) -> Iterator[Row]:
    size = int(1e7 * scale) // 2500 * 2500
    many = f"`assert_close`, {size:,} elements"
    actual, expected = _close_arrays(size, np.float32)
    yield _row(f"{many}, float32", actual, expected, 1 / 8, 4)
    yield _row("The same as torch tensors", actual, expected, 1 / 8, 4, as_tensors=True)
    yield _row("The same in float16", *_close_arrays(size, np.float16), 1 / 3, 4)
    yield _row("The same in bfloat16", *_close_arrays(size, ml_dtypes.bfloat16), 1 / 3, 4)
    spaced = (array[::2] for array in _close_arrays(2 * size, np.float32))
    yield _row("float32, every second element", *spaced, 1, 16)
    turned = [array.reshape(2500, -1).T for array in (actual, expected)]
    yield _row("float32, both transposed", *turned, 1, 16)
    yield _row("float32, one transposed", turned[0], turned[1].copy(), 1, 16)
    holes = np.random.default_rng(1).random(size) < 0.1
    holed = (np.where(holes, np.float32("nan"), array) for array in (actual, expected))
    yield _row("float32, a tenth NaN", *holed, 1, 16)
    yield _row("float32, failing everywhere", actual + 1, expected, 1, 16, fails=True)
    yield _row("`assert_close`, 100 elements", *_close_arrays(100, np.float32), 1 / 3, None)


def _close_arrays(size: int, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """Every element is one step off."""
    expected = np.random.default_rng(0).standard_normal(size).astype(dtype)
    return (expected.view(f"u{expected.itemsize}") ^ 1).view(dtype), expected


def _tensor(array: np.ndarray) -> torch.Tensor:
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def _row(
    work: str,
    actual: np.ndarray,
    expected: np.ndarray,
    most: float,
    most_extra_mb: float | None,
    fails: bool = False,
    as_tensors: bool = False,
) -> Row:
    bounds = {**vars(fixed_tolerance(expected)), "equal_nan": True}
    arrays, tensors = (actual, expected), (_tensor(actual), _tensor(expected))
    calls = {
        "ours": functools.partial(assert_close, *(tensors if as_tensors else arrays)),
        "NumPy": functools.partial(np.testing.assert_allclose, *arrays, **bounds),
        "torch": functools.partial(torch.testing.assert_close, *tensors, **bounds),
    }
    for name, call in list(calls.items()):
        try:
            assert _fails(call) == fails, f"{name} gives the wrong verdict on: {work}"
        except TypeError:
            assert name == "NumPy"  # Some releases cannot take bfloat16.
            del calls[name]
    if fails:
        calls = {name: functools.partial(_fails, call) for name, call in calls.items()}
    times = best_in_turn(calls, *((40, 200) if most_extra_mb is None else (7, 1)))
    ours, peer = times.pop("ours"), min(times, key=times.__getitem__)
    if most_extra_mb is None:
        return Row(work, peer, ours, times[peer], most)
    return Row(work, peer, ours, times[peer], most, "s", _peak_mb(calls["ours"]), most_extra_mb)


def _fails(call: Callable[[], object]) -> bool:
    try:
        call()
    except AssertionError:
        return True
    return False


def _peak_mb(call: Callable[[], object]) -> float:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()
