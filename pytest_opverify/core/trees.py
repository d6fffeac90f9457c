"""Containers of arrays, nested to any depth: lists, tuples, dicts, deques and records.

A record is a dataclass, an attrs class or a SimpleNamespace. One that holds no array is a leaf, so
a configuration object reaches the kernel as it is.
"""

from __future__ import annotations

import contextlib
import copy
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MappingView, Set
from typing import Any, TypeVar

import numpy as np

from pytest_opverify.core.current import current
from pytest_opverify.core.errors import UsageError, type_name

__tracebackhide__ = True

T = TypeVar("T", bound=type)

_SEQUENCES = (list, tuple, deque)
_ATOMS: set[type] = {np.ndarray, bool, int, float, complex, str, type(None)}
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


def atom(kind: T) -> T:
    """For a dataclass of ours that never holds an array, which spares the slow search for one."""
    _ATOMS.add(kind)
    return kind


def map_leaves(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """A tree of the same form, with each leaf converted."""
    if type(tree) in _ATOMS:  # By far the most usual, and the test for a Mapping is slow.
        return convert(tree)
    if isinstance(tree, _SEQUENCES):
        items = [map_leaves(item, convert) for item in tree]
        if hasattr(tree, "_fields"):
            return type(tree)(*items)
        if isinstance(tree, deque):
            return deque(items, tree.maxlen)
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, (dict, Mapping)):
        return {key: map_leaves(value, convert) for key, value in tree.items()} if tree else {}
    if not _is_branch(tree):
        return convert(tree)
    # Not through its constructor, which may convert or refuse what it is given.
    twin = copy.copy(tree)
    for name, value in members_of(tree).items():
        object.__setattr__(twin, name, map_leaves(value, convert))
    return twin


def leaves(tree: Any) -> list[Any]:
    items: Iterable[Any]
    if type(tree) in _ATOMS:
        return [tree]
    if isinstance(tree, _SEQUENCES):
        items = tree
    elif isinstance(tree, (dict, Mapping)):
        items = tree.values()
    elif _is_branch(tree):
        items = members_of(tree).values()
    else:
        return [tree]
    found = []
    for item in items:
        if type(item) in _ATOMS:
            found.append(item)
        else:
            found += leaves(item)
    return found


def with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    """A tree of the same form, with `values` as its leaves."""
    supply = iter(values)
    return map_leaves(tree, lambda _: next(supply))


def is_record(value: object) -> bool:
    kind = type(value)
    is_declared = hasattr(kind, "__dataclass_fields__") or hasattr(kind, "__attrs_attrs__")
    # A vendor's tensor may be a dataclass too.
    return (is_declared or isinstance(value, types.SimpleNamespace)) and not _is_tensor(value)


def members_of(value: object) -> dict[str, Any]:
    """An object's attributes, whether they lie in its slots or in its dict."""
    found = {}
    for owner in reversed(type(value).__mro__):
        for name, slot in vars(owner).items() if "__slots__" in vars(owner) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # It is not set.
                    found[name] = slot.__get__(value)
    return found | dict(getattr(value, "__dict__", {}))


def refuse_hidden_arrays(leaf: Any) -> None:
    """For a leaf among a call's arguments. Arrays inside it would stay on the host, unwatched."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
        inner: Iterable[Any] = leaf.flat
    elif type(leaf) in _ATOMS or _is_tensor(leaf):
        return
    else:
        inner = _within(leaf, _parts_of_any)
    if isinstance(leaf, Iterator) or any(isinstance(item, np.ndarray) for item in inner):
        raise UsageError(
            f"an argument is a {type_name(leaf)}, whose arrays cannot be moved to the place, "
            "copied or watched. Pass them alone, or in a list, tuple, dict or dataclass, and "
            "build the object in a wrapper around the kernel."
        )


def _is_tensor(value: object) -> bool:
    if hasattr(type(value), "__array__") or hasattr(type(value), "__dlpack__"):
        return True
    run = current()
    return run is not None and run.is_tensor(value)


def _is_branch(value: object) -> bool:
    return is_record(value) and any(map(_is_tensor, _within(value, _parts_of_tree)))


def _within(value: Any, parts: Callable[[Any], Collection[Any]]) -> Iterator[Any]:
    """All that lies in `value`. Objects may refer to each other."""
    waiting, seen = [value], {id(value): value}
    while waiting:
        for item in parts(waiting.pop()):
            if id(item) not in seen:
                seen[id(item)] = item
                waiting.append(item)
                yield item


def _parts_of_tree(value: Any) -> Collection[Any]:
    if isinstance(value, _SEQUENCES):
        return value
    if isinstance(value, Mapping):
        return value.values()
    return members_of(value).values() if is_record(value) else ()


def _parts_of_any(value: Any) -> Collection[Any]:
    if type(value) in _ATOMS or isinstance(value, _CODE) or _is_tensor(value):
        return ()
    if isinstance(value, (Set, MappingView)):
        return list(value)  # type: ignore[arg-type]
    return _parts_of_tree(value) or members_of(value).values()
