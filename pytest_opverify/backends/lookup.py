"""Finding a framework's functions by name."""

from __future__ import annotations

import functools
import inspect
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


def _class_of_apply(op: Any) -> type | None:
    """`Cube` for `Cube.apply`, which is how a torch `Function` and a Paddle `PyLayer` run."""
    owner = getattr(op, "__self__", None)
    return owner if isinstance(owner, type) and getattr(op, "__name__", "") == "apply" else None


def function_of(op: Any) -> Any:
    """What to call for `op`. Calling a `Function` or a `PyLayer` only makes an instance."""
    is_layer = isinstance(op, type) and hasattr(op, "forward")
    return op.apply if is_layer and _class_of_apply(getattr(op, "apply", None)) else op


def own_name(op: Any) -> str:
    """The name of a callable that has no `__name__`, or one that it shares with all of its kind."""
    op = without_partial(op)
    if type(op).__name__ == "CustomOpDef":  # What `torch.library.custom_op` returns.
        return str(getattr(op, "_qualname", ""))
    return getattr(_class_of_apply(op), "__name__", "")


def modules_of(op: Any) -> list[str]:
    """Where a callable comes from: its own module, then those of its class and the bases."""
    op = without_partial(op)
    classes = (_class_of_apply(op) or getattr(op, "__objclass__", type(op))).__mro__
    modules = [getattr(source, "__module__", None) for source in (op, *classes)]
    # Paddle generates the function of a C++ operator into a module that the user names.
    if inspect.isfunction(op) and "_run_custom_op" in op.__code__.co_names:
        modules.append("paddle")
    return [str(module) for module in modules if module]


def function_names(namespaces: Iterable[object]) -> Iterator[str]:
    for namespace in namespaces:
        for name in dir(namespace):
            if not name.startswith("_") and find_function([namespace], name):
                yield name
