"""Finding a framework's functions by name."""

from __future__ import annotations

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


def function_names(namespaces: Iterable[object]) -> Iterator[str]:
    for namespace in namespaces:
        for name in dir(namespace):
            if not name.startswith("_") and find_function([namespace], name):
                yield name
