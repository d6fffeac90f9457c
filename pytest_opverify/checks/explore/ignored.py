"""The arguments that the kernel takes and the reference ignores.

The reference accepts any size of those, so it cannot vouch for a call in which they change.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from pytest_opverify.core.arguments import Arguments, Key
from pytest_opverify.core.dtypes import Array

Test = Callable[[Arguments], bool]

_NAMES_NO_SIZE = re.compile(r"block|tile|warp|stage|thread|seed", re.IGNORECASE)


@dataclass(frozen=True)
class Ignored:
    results: Mapping[int, int]
    """The output buffers, each with the position of the output that it holds."""
    arrays: Sequence[int]
    """The other arrays, such as a workspace."""
    numbers: Mapping[Key, list[int]]


class _Untouchable:
    """Any use of it raises. A result may stay the same for several mere values by chance."""

    is_touched = False
    """For code that swallows the error, as `==` does before NumPy 1.25."""

    def __bool__(self) -> NoReturn:
        self.is_touched = True
        raise TypeError

    def __eq__(self, other: object) -> bool:
        return bool(self)


def find_ignored(
    example: Arguments,
    outputs: Sequence[Array],
    unused: Sequence[int],
    in_place: Collection[int],
    stays: Test,
) -> Ignored:
    """`unused` are the arrays whose values do not matter. `stays` says whether the result does."""

    def is_ignored(index: int) -> bool:
        old, probe = example.arrays[index], _Untouchable()
        others = [np.zeros([n + step for n in old.shape], old.dtype) for step in (1, -1)]
        others += [np.full(old.shape, probe)] * (index not in in_place)
        all_stay = all(stays(example.replacing(index, other)) for other in others)
        return all_stay and not probe.is_touched

    def is_ignored_number(key: Key) -> bool:
        probe = _Untouchable()
        return stays(with_argument(example, key, probe)) and not probe.is_touched

    arrays = list(filter(is_ignored, unused))
    results = _results(example, [index for index in arrays if index in in_place], outputs)
    numbers = {
        key: np.ravel(value).tolist()
        for key, value in example.items
        if _may_be_sizes(parameter(example, key), value) and is_ignored_number(key)
    }
    return Ignored(results, [index for index in arrays if index not in results], numbers)


def _results(example: Arguments, buffers: list[int], outputs: Sequence[Array]) -> dict[int, int]:
    """Buffers and outputs of one shape pair up in order, if there are as many of each."""
    results: dict[int, int] = {}
    for shape in {example.arrays[index].shape for index in buffers}:
        own = [index for index in buffers if example.arrays[index].shape == shape]
        alike = [position for position, output in enumerate(outputs) if output.shape == shape]
        flat = [position for position, output in enumerate(outputs) if (output.size,) == shape]
        if len(own) == len(alike or flat):
            results.update(zip(own, alike or flat, strict=True))
    return results


def _may_be_sizes(name: str, value: Any) -> bool:
    items = value if type(value) in (list, tuple) else [value]
    is_integers = all(isinstance(item, (int, np.integer)) for item in items)
    return is_integers and max(items, default=0) > 1 and not _NAMES_NO_SIZE.search(name)


def parameter(arguments: Arguments, key: Key) -> str:
    """The name of an argument, if it is known."""
    return key if isinstance(key, str) else "".join(arguments.parameters[key : key + 1])


def with_argument(arguments: Arguments, key: Key, value: Any) -> Arguments:
    if isinstance(key, str):
        return dataclasses.replace(arguments, attrs={**arguments.attrs, key: value})
    args = (*arguments.args[:key], value, *arguments.args[key + 1 :])
    return dataclasses.replace(arguments, args=args)
