"""Lists, tuples and dicts of values, nested to any depth."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from pytest_opverify.core.dtypes import Array

__tracebackhide__ = True


def map_leaves(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """A tree of the same form, with each leaf converted."""
    if type(tree) is np.ndarray:  # By far the most usual, and the test for a Mapping is slow.
        return convert(tree)
    if isinstance(tree, (list, tuple)):
        items = [map_leaves(item, convert) for item in tree]
        if hasattr(tree, "_fields"):
            return type(tree)(*items)
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, (dict, Mapping)):
        return {key: map_leaves(value, convert) for key, value in tree.items()} if tree else {}
    return convert(tree)


def map_arrays(tree: Any, convert: Callable[[Array], Any]) -> Any:
    return map_leaves(tree, lambda leaf: convert(leaf) if isinstance(leaf, np.ndarray) else leaf)


def leaves(tree: Any) -> list[Any]:
    if type(tree) is np.ndarray or not isinstance(tree, (tuple, dict, list, Mapping)):
        return [tree]
    found = []
    for item in tree if isinstance(tree, (tuple, list)) else tree.values():
        if type(item) is np.ndarray:
            found.append(item)
        else:
            found += leaves(item)
    return found


def with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    """A tree of the same form, with `values` as its leaves."""
    supply = iter(values)
    return map_leaves(tree, lambda _: next(supply))
