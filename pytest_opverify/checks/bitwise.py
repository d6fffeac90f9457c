"""`bitwise=`: the kernel gives the same bits on every run, and for a row in every batch.

Both hold the kernel to itself, so they are asked only once its values have agreed. Rows lie along
axis 0 of the first array. The reference tells which other arrays have them too: those that must be
reordered with it for the rows of an output to be reordered in the same way.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

import numpy as np

from pytest_opverify.checks.compare import in_order
from pytest_opverify.checks.reference import Reference, quietly, widen, written
from pytest_opverify.checks.tolerance.precision import typical
from pytest_opverify.core.arguments import Arguments, arrays_of
from pytest_opverify.core.arrays import rounded
from pytest_opverify.core.dtypes import Array, is_inexact, kind_of, widened
from pytest_opverify.core.errors import Mendable, counted
from pytest_opverify.core.evidence import is_disagreement
from pytest_opverify.core.invoke import Invoker
from pytest_opverify.core.memory import bits_of
from pytest_opverify.core.oracle import BATCH, REPEATS

__tracebackhide__ = True

# An order that comes once in 50 runs shows in 99% of the checks. A slow kernel gets fewer runs.
_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 10, 256, 1.0
# Two orders of a sum give the same bits for about half of all rows, so a few rows show little.
_ROWS = 32
# On both sides of the lengths at which libraries change to another kernel.
_LENGTHS = (2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 512, 513, 1025)
_COMPILED_LENGTHS = (17, 257)
_MOST_ELEMENTS = 2**22
_MOST_GUESSES = 256
# Far above what another order of its sums does to a reference, and far below a wrong row.
_CLOSE = 1e-5


class Subject(Protocol):
    """What this module needs of `forward.Subject`, whose module imports it."""

    @property
    def invoker(self) -> Invoker: ...

    def in_place(self, arguments: Arguments) -> set[int]: ...

    def reference(self, arguments: Arguments) -> Reference: ...


def differing_bits(
    subject: Subject, arguments: Arguments, function: Callable[..., Any] | None
) -> str:
    """How the kernel breaks the case's `bitwise`, if it does. `function` is the kernel, bound.

    Raises `Mendable` if "batch" is asked of a call that has no rows to move.
    """
    invoker = subject.invoker
    wanted = invoker.case.oracle.bitwise
    if not wanted:
        return ""
    in_place = subject.in_place(arguments)

    def run(given: Arguments, expected: Any = None) -> Any:
        seen = invoker.observe(given, function, expected=expected)
        return written(seen.after, in_place) if seen.result is None else seen.result

    with quietly():
        problem = differing_runs(lambda: run(arguments)) if REPEATS in wanted else ""
        return problem or (_differing_rows(subject, arguments, run) if BATCH in wanted else "")


def differing_runs(
    run: Callable[[], Any], name: Callable[[int], str] = lambda index: f"output {index}"
) -> str:
    first, end = arrays_of(run()), time.monotonic() + _SECONDS
    for count in range(2, _MOST_RUNS + 1):
        for index, pair in enumerate(itertools.zip_longest(first, arrays_of(run()))):
            if change := _change(*pair):
                return (
                    f"bitwise={REPEATS!r}, but run {count} of the same call gives other bits than "
                    f"the first: {name(index)} {change}"
                )
        if count >= _FEWEST_RUNS and time.monotonic() > end:
            break
    return ""


def _differing_rows(subject: Subject, given: Arguments, run: Callable[..., Any]) -> str:
    if not all(array.size for array in given.arrays[:1]):
        return ""
    if not given.arrays or given.arrays[0].shape[:1] < (2,) or subject.invoker.offsets:
        raise Mendable(
            f"bitwise={BATCH!r} needs at least two rows along axis 0 of the first array, and a "
            "call without sequences"
        )
    count, reference = len(given.arrays[0]), subject.reference(given)
    with subject.invoker.place._unwatched():
        expected = reference(given)
        inputs, outputs = _with_rows(reference, given, expected)
    own = in_order(run(given, expected), expected)
    arrays = (*(given.arrays[index] for index in inputs), *(own[index] for index in outputs))
    most = max(count, _MOST_ELEMENTS * count // sum(array.size for array in arrays))
    total = min(max(count, _ROWS), most)
    pool = _with_more_rows(given, inputs, total)
    lengths = _COMPILED_LENGTHS if subject.invoker.compiles_each_shape else _LENGTHS
    # For each row, the length of the first batch that it was in, its place there, and its results.
    known = {row: (count, row, own) for row in range(count)}
    has_compared = False
    for rows in _batches(count, total, most, lengths):
        try:
            results = in_order(run(_taking(pool, inputs, rows), expected), expected)
        except Exception as error:
            if is_disagreement(error):
                raise
            continue  # A kernel may refuse a length, and then gives no bits that could differ.
        has_compared |= len(rows) != count
        for position, row in enumerate(rows.tolist()):
            length, first, earlier = known.setdefault(row, (len(rows), position, results))
            for index in outputs:
                here = results[index][position : position + 1]
                if change := _change(
                    earlier[index][first, ...], here[0, ...] if len(here) else None
                ):
                    return (
                        f"bitwise={BATCH!r}, but a row gives other bits as row {position} of "
                        f"{counted(len(rows), 'row')} than as row {first} of {length}: its part of "
                        f"output {index} {change}"
                    )
    if not has_compared:
        raise Mendable(f"bitwise={BATCH!r}, but the operator ran on no batch of another length")
    return ""


def _batches(count: int, total: int, most: int, lengths: Collection[int]) -> Iterator[Array]:
    """The rows of each batch. The first `count` of the `total` are the call's own."""
    rng = np.random.default_rng(0)
    yield np.arange(count)[::-1]
    yield np.arange(total)
    yield np.roll(np.arange(total), 1)
    yield from np.linspace(0, total - 1, min(total, _ROWS)).astype(int)[:, None]
    for length in (length for length in lengths if length <= most):
        # Short ones several times, so that each length meets as many rows.
        yield from np.resize(rng.permutation(total), (-(-min(total, _ROWS) // length), length))


def _with_more_rows(given: Arguments, inputs: Collection[int], total: int) -> Arguments:
    """The further rows are the call's own, a little smaller, so they keep their signs and order."""
    count = len(given.arrays[0])
    arrays = list(_taking(given, inputs, np.arange(total) % count).arrays)
    factors = np.random.default_rng(0).uniform(0.9, 1, total - count)
    for array in (arrays[index] for index in inputs if total > count):
        if kind_of(array.dtype) == "floating":
            wide = array[count:].astype(widened(array.dtype))
            scaled = np.clip((wide.T * factors).T, array.min(), array.max())
            # A whole number may be an index, a count or a mask.
            array[count:] = rounded(np.where(wide == np.rint(wide), wide, scaled), array.dtype)
    return given.with_arrays(arrays)


def _with_rows(
    reference: Reference, given: Arguments, expected: Any
) -> tuple[list[int], list[int]]:
    """The arrays and the outputs that have rows."""
    count, whole = len(given.arrays[0]), in_order(expected, expected)
    others = [i for i, array in enumerate(given.arrays) if i and array.shape[:1] == (count,)]
    # The most first: a buffer that the reference ignores must still grow with the batch.
    guesses = (
        [0, *chosen]
        for size in range(len(others), -1, -1)
        for chosen in itertools.combinations(others, size)
    )
    best: tuple[list[int], list[int]] = ([], [])
    possible = [index for index, output in enumerate(whole) if output.shape[:1] == (count,)]
    for inputs in (*itertools.islice(guesses, _MOST_GUESSES), [0]):
        outputs = possible
        for rows in (np.array([count - 1]), np.arange(count, -1, -1) % count):
            try:
                found = in_order(reference.run(widen(_taking(given, inputs, rows))), expected)
                outputs = [
                    index for index in outputs if _is_close(found[index], whole[index][rows])
                ]
            except Exception:
                outputs = []
            if not outputs:
                break
        best = max(best, (inputs, outputs), key=lambda guess: len(guess[1]))
        if len(best[1]) == len(possible):
            break
    if not best[1]:
        raise Mendable(
            f"bitwise={BATCH!r}, but the operator has no batch axis: no output has a row for each "
            f"row of {given.name(0)} that depends on no other row. Test a function whose first "
            "array has the batch as its axis 0, or leave the option out"
        )
    return best


def _taking(given: Arguments, inputs: Collection[int], rows: Array) -> Arguments:
    return given.with_arrays(a[rows] if i in inputs else a for i, a in enumerate(given.arrays))


def _is_close(found: Array, expected: Array) -> bool:
    if found.shape != expected.shape or not is_inexact(expected.dtype):
        return np.array_equal(found, expected)
    return np.allclose(found, expected, _CLOSE, _CLOSE * typical(expected), equal_nan=True)


def _change(before: Array | None, now: Array | None) -> str:
    """Any NaN stands for any other, and the two zeros differ."""
    if before is None or now is None or (before.shape, before.dtype) != (now.shape, now.dtype):
        return "has another shape or dtype"
    if before.tobytes() == now.tobytes():
        return ""
    if kind_of(now.dtype) == "other":
        differs = np.asarray(before != now)
    else:
        differs = (bits_of(before) != bits_of(now)).any(-1) & ((before == before) | (now == now))
    if not differs.any():
        return ""
    at = tuple(np.argwhere(differs)[0].tolist())
    example = f"the first at {at} from {before[at]!s} to {now[at]!s}"
    return f"changes in {differs.sum()} of {counted(now.size, 'element')}, {example}"
