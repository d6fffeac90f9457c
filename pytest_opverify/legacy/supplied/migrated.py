"""What `migrate` writes in place of `dynamic_create_class`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any


def add_subclasses(
    namespace: dict[str, Any],
    base: type,
    table: Iterable[Sequence[Any]],
    *decorators: Callable[[type], type],
) -> None:
    """Add a subclass of `base` to a module for each row of `table`.

    Args:
        namespace: The module's `globals()`.
        base: The subclasses inherit its `op_case` marker.
        table: Rows of a name and a dict of class attributes. Of rows with one name, the last
            counts. A name that the module already has gets underscores at its end.
        decorators: Applied to each subclass.
    """
    for name, members in {row[0]: row[1] for row in table}.items():
        # pytest cannot select a class that has brackets in its name, as one made from a shape has.
        name = name.replace("[", "(").replace("]", ")")
        while name in namespace:
            name += "_"
        cls = type(name, (base,), {**members, "__module__": namespace.get("__name__")})
        for decorator in decorators:
            cls = decorator(cls)
        namespace[name] = cls
