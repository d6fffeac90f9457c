"""The arguments of one call, seen as a flat list of arrays."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.core.dtypes import Array, is_inexact
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.trees import leaves, map_leaves

__tracebackhide__ = True

Key = int | str
"""An argument's position, or its name."""

_PLAIN = frozenset((np.ndarray, bool, int, float, complex, str, type(None)))


@dataclass(frozen=True)
class Arguments:
    """Positional arguments and attributes. An array is known by its index among all of theirs."""

    args: tuple[Any, ...]
    attrs: dict[str, Any]
    parameters: tuple[str, ...] = ()
    """The names of the positional parameters, as far as they are known."""

    @functools.cached_property
    def arrays(self) -> list[Array]:
        return arrays_in((self.args, self.attrs))

    @property
    def items(self) -> list[tuple[Key, Any]]:
        return [*enumerate(self.args), *self.attrs.items()]

    @functools.cached_property
    def keys(self) -> list[Key]:
        """For each array, the argument that it is or lies in."""
        return [key for key, value in self.items for _ in arrays_in(value)]

    @functools.cached_property
    def _indices(self) -> dict[Key, list[int]]:
        indices: dict[Key, list[int]] = {}
        for index, key in enumerate(self.keys):
            indices.setdefault(key, []).append(index)
        return indices

    @functools.cached_property
    def positions(self) -> list[int]:
        """For each array, its place among the leaves of `(args, attrs)`."""
        values = enumerate(leaves((self.args, self.attrs)))
        return [position for position, leaf in values if isinstance(leaf, np.ndarray)]

    @functools.cached_property
    def floating(self) -> list[int]:
        """The indices of the floating and complex arrays."""
        return [index for index, array in enumerate(self.arrays) if is_inexact(array.dtype)]

    def floating_but(self, keys: Iterable[Key]) -> list[int]:
        """Those of `floating` that lie in none of these arguments."""
        return sorted(set(self.floating).difference(*map(self.find, keys)))

    def with_arrays(self, arrays: Iterable[Any]) -> Arguments:
        supply = iter(arrays)
        return self.mapped(lambda leaf: next(supply) if isinstance(leaf, np.ndarray) else leaf)

    def mapped(self, convert: Callable[[Any], Any]) -> Arguments:
        """With each leaf converted."""
        args, attrs = map_leaves(self.args, convert), map_leaves(self.attrs, convert)
        return Arguments(args, attrs, self.parameters)

    @property
    def is_plain(self) -> bool:
        """Whether each argument is an array, a Python number or text, and so surely no tensor."""
        return _PLAIN.issuperset(map(type, (*self.args, *self.attrs.values())))

    def replacing(self, index: int, array: Array) -> Arguments:
        return self.with_arrays([*self.arrays[:index], array, *self.arrays[index + 1 :]])

    def name(self, index: int) -> str:
        """What a message calls one of the arrays."""
        key = self.keys[index]
        name = f"argument {key!r}"
        if isinstance(key, int) and key < len(self.parameters):
            name += f" ({self.parameters[key]})"
        if (own := self._indices[key])[1:]:
            name = f"item {index - own[0]} of {name}"
        return name

    def find(self, key: Key) -> list[int]:
        """The indices of the arrays in an argument, whether it was passed by position or name."""
        if isinstance(key, str) and key not in self.attrs and key not in self.parameters:
            return []
        spellings = {key}
        if isinstance(key, int):
            spellings.update(self.parameters[key : key + 1])
        elif key in self.parameters:
            spellings.add(self.parameters.index(key))
        return [index for index, own in enumerate(self.keys) if own in spellings]

    def require(self, option: str, keys: Sequence[Key]) -> set[int]:
        """Like `find`, for what a user wrote: a key that names no array is an error."""
        for key in keys:
            if not self.find(key):
                known = ", ".join(map(self.name, range(len(self.arrays)))) or "none"
                raise UsageError(
                    f"{option} names {key!r}, which is no array of this call. Its arrays: {known}."
                )
        return {index for key in keys for index in self.find(key)}


def arrays_in(tree: Any) -> list[Array]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, np.ndarray)]


def arrays_of(result: Any) -> list[Array]:
    """Unlike `arrays_in`, with each number as an array too."""
    return [np.asarray(leaf) for leaf in leaves(result) if leaf is not None]


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter] | None:
    """Of a module, those of its `forward`. None if the function does not tell."""
    try:
        return inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):
        return None


def positional_names(function: Any) -> tuple[str, ...]:
    parameters = (parameters_of(function) or {}).values()
    return tuple(
        p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    )


def parse_keys(option: str, value: object) -> tuple[Key, ...]:
    items: Any = value if isinstance(value, (list, tuple, set, frozenset, range)) else [value]
    for item in items:
        is_position = isinstance(item, int) and not isinstance(item, bool) and item >= 0
        if not (is_position or isinstance(item, str)):
            raise UsageError(
                f"{option} takes the positions or names of arguments, as in 0 or 'x', not {item!r}."
            )
    return tuple(sorted(items, key=str))
