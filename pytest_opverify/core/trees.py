"""Lists, tuples and dicts of values, nested to any depth."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pytest_opverify.core.dtypes import Array

__tracebackhide__ = True


def map_leaves(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """A tree of the same form, with each leaf converted."""
    if type(tree) is np.ndarray:  # By far the most usual, and the test for a Mapping is slow.
        return convert(tree)
    if isinstance(tree, Mapping):
        return {key: map_leaves(value, convert) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [map_leaves(item, convert) for item in tree]
        if hasattr(tree, "_fields"):
            return type(tree)(*items)
        return items if isinstance(tree, list) else tuple(items)
    return convert(tree)


def map_arrays(tree: Any, convert: Callable[[Array], Any]) -> Any:
    return map_leaves(tree, lambda leaf: convert(leaf) if isinstance(leaf, np.ndarray) else leaf)


def leaves(tree: Any) -> Iterator[Any]:
    if type(tree) is not np.ndarray and isinstance(tree, (list, tuple, Mapping)):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(item)
    else:
        yield tree


def with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    """A tree of the same form, with `values` as its leaves."""
    supply = iter(values)
    return map_leaves(tree, lambda _: next(supply))
