"""Finding a framework's functions by name."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any


def find_function(namespaces: Iterable[object], path: str) -> Callable[..., Any] | None:
    """The function at the dotted `path` in the first namespace that has one."""
    with warnings.catch_warnings():
        # Merely asking for a retired name warns.
        warnings.simplefilter("ignore")
        for found in namespaces:
            for part in path.split("."):
                found = getattr(found, part, None) if found is not None else None
            if callable(found) and not isinstance(found, type):
                return found
    return None


def without_partial(op: Any) -> Any:
    """The function behind a `functools.partial`, which has neither its name nor its module."""
    while isinstance(op, functools.partial):
        op = op.func
    return op


def modules_of(op: Any) -> list[str]:
    """Where a callable comes from: its own module, then those of its class and the bases."""
    op = without_partial(op)
    classes = getattr(op, "__objclass__", type(op)).__mro__
    own = getattr(op, "__module__", None)
    return [str(module) for module in (own, *(base.__module__ for base in classes)) if module]


def function_names(namespaces: Iterable[object]) -> Iterator[str]:
    for namespace in namespaces:
        for name in dir(namespace):
            if not name.startswith("_") and find_function([namespace], name):
                yield name
