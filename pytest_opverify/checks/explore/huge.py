"""`explore="huge"`: one call with more than 2**31 elements, where a 32-bit offset overflows.

No reference could run at that size. So the call is a small one, repeated along an axis on which
the reference works slice by slice, and its result must be the small result repeated.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pytest_opverify.checks.explore.axes import extents, restated
from pytest_opverify.checks.explore.example import Example
from pytest_opverify.checks.explore.samples import Sample, SampleResult, raising
from pytest_opverify.checks.explore.sizes import Sizes
from pytest_opverify.checks.explore.trial import Trial, lacks_memory
from pytest_opverify.checks.forward import Subject
from pytest_opverify.checks.reference import written
from pytest_opverify.core.arguments import Arguments, arrays_of
from pytest_opverify.core.arrays import same_bits
from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.memory import free_memory, limited_to
from pytest_opverify.core.names import HUGE
from pytest_opverify.core.progress import doing
from pytest_opverify.core.trees import leaves, with_leaves

__tracebackhide__ = True

ELEMENTS = 2**31
_BLOCK = 2**15
_NO_AXIS = "huge, and dropped, as the reference works along no axis slice by slice"


def check_huge(subject: Subject, sizes: Sizes, trial: Trial) -> SampleResult:
    example = sizes.example
    for group in reversed(range(len(sizes.lengths))):
        row = max(array.size for array in example.arguments.arrays) // sizes.lengths[group]
        # Odd, so that an offset which has wrapped around lands elsewhere in the block.
        block = sizes.along(group, max(_BLOCK // max(row, 1), sizes.least[group], 3) | 1)
        axes = {index: axis for index, axis, *_ in example.axes.groups[group]}
        if block and not block.dropped and (ends := _repeated_in(example, block.arguments, axes)):
            sample = Sample(HUGE, block.arguments)
            verdict = trial(sample)
            axes |= {index: ends[position] for index, position in example.results.items()}
            return _run(subject, trial, sample, axes, ends) if verdict.is_right else verdict
    return SampleResult(_NO_AXIS)


def _repeated_in(example: Example, call: Arguments, axes: Mapping[int, int]) -> list[int] | None:
    """The axis of each output along which it repeats if the inputs do, or None."""
    doubled = (
        np.concatenate([a, a], axes[i]) if i in axes else a for i, a in enumerate(call.arrays)
    )
    twice, once = example.completed(call.with_arrays(doubled)), example.evaluate(call)
    outputs = example.evaluate(twice) if twice else None
    if not (once and outputs and twice and len(once) == len(outputs)):
        return None
    has_flat_buffer = any(call.arrays[i].shape != once[p].shape for i, p in example.results.items())
    pairs = list(zip(outputs, once, strict=True))
    if has_flat_buffer or not all(long.ndim == short.ndim > 0 for long, short in pairs):
        return None
    ends = [int(np.argmax(np.subtract(long.shape, short.shape))) for long, short in pairs]
    expected = [np.concatenate([o, o], axis) for o, axis in zip(once, ends, strict=True)]
    return ends if example.gives(twice, expected) else None


def _run(
    subject: Subject, trial: Trial, sample: Sample, axes: Mapping[int, int], ends: Sequence[int]
) -> SampleResult:
    example, call, invoker = trial.example, sample.arguments, subject.invoker
    small = arrays_of(subject.result_of(trial.bound, call, call))
    # Well beyond, since a kernel may compute only where each large chunk begins.
    largest = max(array.size for array in (*(call.arrays[index] for index in axes), *small))
    count = (ELEMENTS + ELEMENTS // 32) // largest + 2

    def shape_of(array: Array, axis: int | None) -> tuple[int, ...]:
        return tuple(n * count if own == axis else n for own, n in enumerate(array.shape))

    shapes = [shape_of(array, axes.get(index)) for index, array in enumerate(call.arrays)]
    results = list(map(shape_of, small, ends))
    needed = sum(count * a.nbytes for a in (*(call.arrays[index] for index in axes), *small))
    free = free_memory()
    lack = f"huge, and dropped, as it needs more than the {free / 2**30:.0f} GiB of free memory"
    sizes = extents([np.broadcast_to(0, shape) for shape in shapes])
    sizes |= extents([np.broadcast_to(0, shape) for shape in results], "result")
    given = restated(call, example.followers, {**example.sizes_of(call.arrays), **sizes})
    if needed > free or given is None:
        return SampleResult(lack if given else _NO_AXIS)

    stacked = [_stacked(a, axes[i], count) if i in axes else a for i, a in enumerate(call.arrays)]
    doing(f"running the operator on {max(map(math.prod, (*shapes, *results))):,} elements")
    try:
        with limited_to(free) if invoker.place.kind == "cpu" else contextlib.nullcontext():
            if trial.function is None:
                whole = given.with_arrays(map(np.reshape, stacked, shapes))
                seen = invoker.observe(whole, copies=False)
            else:
                merging = _merging(trial.function, given.positions, shapes)
                seen = invoker.observe(given.with_arrays(stacked), merging, copies=False)
    except Exception as error:
        return SampleResult(lack) if lacks_memory(error) else raising("the operator", error)
    after = [a.reshape(shape) for a, shape in zip(seen.after, shapes, strict=True)]
    result = written(after, example.reference.in_place) if seen.result is None else seen.result
    if (found := [output.shape for output in arrays_of(result)]) != results:
        return SampleResult(problem=f"the result has the shapes {found}, expected {results}")

    blocks = [
        np.moveaxis(output.reshape(_stacked(own, axis, count).shape), axis, 0)
        for output, own, axis in zip(arrays_of(result), small, ends, strict=True)
    ]
    # A right kernel may round each block another way, so those that differ are judged.
    odd = (n for n in range(count) if not all(same_bits(own[n], own[0]) for own in blocks))
    for number in dict.fromkeys((next(odd, 0), count - 1, count - 2, 0)):
        parts = (own[number] for own in blocks)
        copies = (x if x is None else np.array(next(parts)) for x in leaves(result))
        verdict = trial.judged(sample, with_leaves(result, copies))
        if verdict.problem:
            where = (
                f"in repeat {number + 1} of {count}, with the shapes {', '.join(map(str, shapes))}"
            )
            return dataclasses.replace(verdict, problem=f"{where}, {verdict.problem}")
    return verdict


def _stacked(array: Array, axis: int, count: int) -> Array:
    """The repeats take no memory until they are on the place, where their axis is merged."""
    shape = (*array.shape[:axis], count, *array.shape[axis:])
    return np.broadcast_to(np.expand_dims(array, axis), shape)


def _merging(
    function: Callable[..., Any], positions: Sequence[int], shapes: Sequence[tuple[int, ...]]
) -> Callable[..., Any]:
    def run(*args: Any, **attrs: Any) -> Any:
        values = leaves((args, attrs))
        for position, shape in zip(positions, shapes, strict=True):
            values[position] = values[position].reshape(shape)
        args, attrs = with_leaves((args, attrs), values)
        return function(*args, **attrs)

    return run
