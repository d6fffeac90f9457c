"""What `migrate` writes in place of `dynamic_create_class`."""

from __future__ import annotations

import copy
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
    rows = {row[0]: row[1] for row in table}
    copies: dict[str, dict[str, Any]] = {}

    def for_dtype(key: str, dtype: str) -> dict[str, Any]:
        # Some tests change a shape in place, which must not shrink the next dtype's data.
        if dtype not in copies:
            try:
                copies[dtype] = copy.deepcopy(rows)
            except (TypeError, copy.Error):
                copies[dtype] = rows
        return copies[dtype][key]  # type: ignore[no-any-return]

    def subclass(key: str, name: str) -> type:
        def prepare(case: type) -> None:
            """The marker derives a class for each case, with the dtype in its body."""
            super(made, case).__init_subclass__()
            if "in_type_str" in vars(case):
                for attribute, value in for_dtype(key, vars(case)["in_type_str"]).items():
                    if attribute not in vars(case):
                        setattr(case, attribute, value)

        own = {"__module__": namespace.get("__name__"), "__init_subclass__": prepare}
        made: Any = type(name, (base,), {**rows[key], **own})
        return made  # type: ignore[no-any-return]

    for key in rows:
        # pytest cannot select a class that has brackets in its name, as one made from a shape has.
        name = key.replace("[", "(").replace("]", ")")
        while name in namespace:
            name += "_"
        cls = subclass(key, name)
        for decorator in decorators:
            cls = decorator(cls)
        namespace[name] = cls
