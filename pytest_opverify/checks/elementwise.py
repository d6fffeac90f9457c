"""Finds out whether a reference is elementwise, by calling it on stand-ins that hold no values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from pytest_opverify.core.arguments import Arguments

Shape = tuple[int, ...]


def elementwise_shape(ref: Callable[..., Any], arguments: Arguments) -> Shape | None:
    """That of the one result, if each of its elements comes from the arguments' at its position.

    Such a reference has never seen a length or an address, so it is safe to call on a part.
    """
    given = arguments.with_arrays(_StandIn(array.shape) for array in arguments.arrays)
    try:
        result = ref(*given.args, **given.attrs)
    except Exception:
        return None
    return result._shape if isinstance(result, _StandIn) else None


class _StandIn(NDArrayOperatorsMixin):
    """Allows ufuncs, `where` and `clip`, with its like and with numbers. All else raises."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        is_plain = method == "__call__" and ufunc.signature is None and ufunc.nout == 1
        return _combined(inputs) if is_plain and not options else NotImplemented

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        is_plain = function in (np.where, np.clip) and len(args) == 3
        return _combined(args) if is_plain and not options else NotImplemented

    def __array__(self, *args: Any, **options: Any) -> Any:
        raise TypeError("a stand-in has no values")

    def __bool__(self) -> bool:
        raise TypeError("a stand-in has no values")


def _combined(inputs: tuple[Any, ...]) -> Any:
    shapes = [value._shape for value in inputs if isinstance(value, _StandIn)]
    numbers = sum(value is None or np.isscalar(value) for value in inputs)
    is_plain = len(shapes) + numbers == len(inputs)
    return _StandIn(np.broadcast_shapes(*shapes)) if is_plain else NotImplemented
