"""Shows the error model each operation of a reference that is written in NumPy.

The reference gets a subclass of `ndarray`, which passes itself on to every result. Where something
like `np.asarray` strips it, the run counts as unseen.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.references import ROUNDING, Kind, Operation, Rounding
from pytest_opverify.core.trees import leaves, map_leaves, with_leaves

__tracebackhide__ = True

_NAMES: dict[str, str] = {
    "move": """absolute fabs clip conjugate copysign fmax fmin isfinite isinf maximum minimum
        negative positive signbit append array_split atleast_1d atleast_2d block broadcast_arrays
        broadcast_to choose column_stack compress concatenate copy delete diag diagflat diagonal
        dstack extract full_like hstack insert meshgrid nan_to_num ones_like pad ravel resize select
        sliding_window_view stack take_along_axis tile tril triu vstack where zeros_like""",
    "addition": "add subtract",
    "arithmetic": "divide true_divide multiply reciprocal sqrt square ldexp",
    "jump": """argmax argmin argpartition argsort around ceil digitize equal floor frexp greater
        greater_equal heaviside isnan less less_equal lexsort modf not_equal rint round
        searchsorted sign trunc""",
    "function": """arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt cos cosh erf erfc exp
        expit expm1 float_power hypot log log10 log1p log2 power sin sinh tan tanh""",
    "sum": "bincount norm trace vector_norm",
    "product": "convolve correlate dot einsum inner kron matmul matvec outer tensordot vdot vecdot",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
# These jump at a quotient, which a kernel may have rounded.
_DIVIDING = ("divmod", "floor_divide", "fmod", "remainder")
# A position that comes from these is rounded in a kernel too.
_COUNTERS = ("arange", "linspace")


class _Sized(np.ndarray[Any, Any]):
    """Values that come from sizes, integers and wide inputs alone."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        role, terms, out = _ROLES.get(ufunc.__name__, "opaque"), 1, options.get("out")
        if method == "at" or ufunc.signature or ufunc.__name__ in _DIVIDING:
            role, terms = (
                ("product", np.shape(inputs[0])[-1]) if role == "product" else ("opaque", 0)
            )
        elif method in ("reduce", "accumulate", "reduceat") and role not in ("move", "jump"):
            shape, axis = np.shape(inputs[0]), options.get("axis", 0)
            lengths = shape if axis is None or not shape else [shape[a] for a in np.ravel(axis)]
            role, terms = "sum", max(math.prod(lengths), 1)
        if method == "at":
            out, role = inputs[:1], "sum" if ufunc is np.add else role

        def compute(*operands: Any) -> Any:
            if method == "at":
                ufunc.at(result := np.array(operands[0]), *operands[1:])
                return result
            own = map_leaves(options, _plain) | ({"out": tuple(map(np.array, out))} if out else {})
            return getattr(ufunc, method)(*operands, **own)

        result = _shown("at" if method == "at" else ufunc.__name__, role, terms, compute, inputs)
        for target, values in zip(out or (), leaves(result), strict=False):
            np.copyto(_plain(target), _plain(values))
        if not out or method == "at":
            return None if out else result
        kind = type(leaves(result)[0])
        return out[0].view(kind) if len(out) == 1 else tuple(target.view(kind) for target in out)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        name = function.__name__
        role = _ROLES.get(name, "opaque")
        is_compiled = function.__module__.startswith(("numpy.linalg", "numpy.fft"))
        if (
            role == "move"
            or options.get("out") is not None
            or (role == "opaque" and not is_compiled)
        ):
            result = super().__array_function__(function, types, args, options)
            # Most are written with ufuncs. One that returns a plain array has hidden its work.
            if role == "move" or not any(map(_has_escaped, leaves(result))):
                return _marked(result, _kind_of((args, options)))
        terms = np.shape(args[0])[-1] if name in ("dot", "inner") and np.ndim(args[0]) else 0
        return _shown(name, role, terms, lambda a, k: function(*a, **k), (args, options))

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:
        role = "jump" if np.dtype(dtype).kind in "iu" else "move"
        return _shown("astype", role, 1, lambda x: x.astype(dtype, *args, **options), (self,))


def _as_function(name: str) -> Callable[..., Any]:
    return lambda self, *args, **options: getattr(np, name)(self, *args, **options)


for _name in ("argmax", "argmin", "argpartition", "argsort", "dot", "round", "trace"):
    setattr(_Sized, _name, _as_function(_name))


class _Data(_Sized):
    """Values that come from inputs in the case's dtype."""


class _Watch:
    """A rounding, and what the run has shown about the reference."""

    def __init__(self, rounding: Rounding) -> None:
        self.wide, self.apply, self.cast = rounding.wide, rounding.apply, rounding.cast
        self.has_escaped = False


def _shown(name: str, role: Any, terms: int, compute: Callable[..., Any], inputs: Any) -> Any:
    watch, kind = ROUNDING.get(), _kind_of(inputs)
    values = leaves(inputs)
    is_attribute = role in ("sum", "product") or terms != 1 or name in ("power", "float_power")
    floating = [
        index
        for index, value in enumerate(values)
        if (isinstance(value, np.ndarray) and value.dtype in (float, complex))
        or (isinstance(value, float) and not is_attribute)
    ]
    if isinstance(watch, _Watch):  # Else the reference has kept an array of an earlier call.
        watch.has_escaped |= any(
            type(values[i]) is np.ndarray and _is_long(values[i]) for i in floating
        )
    values = list(map(_plain, values))
    form: list[Any] = []

    def function(operands: list[Array]) -> list[Array]:
        given = dict(zip(floating, operands, strict=True))
        form[:] = [compute(*with_leaves(inputs, (given.get(i, v) for i, v in enumerate(values))))]
        return [np.asarray(leaf) for leaf in leaves(form[0])]

    if watch is None or role == "move" or not floating:
        return _marked(compute(*with_leaves(inputs, values)), kind)
    step: Kind = role
    operands = [np.asarray(values[index]) for index in floating]
    results = watch.apply(Operation(step, terms, kind is _Sized, name), function, operands)
    return _marked(with_leaves(form[0], results), kind)


def _is_long(values: Array) -> bool:
    """Whether a plain array holds more than a mask or a table of short numbers."""
    return values.size > 1 and not np.array_equal(values.real.astype(np.float32), values.real)


def _kind_of(inputs: Any) -> type[_Sized]:
    def is_data(value: Any) -> bool:
        return isinstance(value, _Data) and value.dtype.kind in "fc"

    return _Data if any(map(is_data, leaves(inputs))) else _Sized


def _has_escaped(value: Any) -> bool:
    return isinstance(value, (float, complex)) or (
        type(value) is np.ndarray and value.dtype.kind in "fc"
    )


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, _Sized) else value


def _marked(result: Any, kind: type[_Sized]) -> Any:
    def mark(value: Any) -> Any:
        return (
            np.asarray(value).view(kind) if isinstance(value, (np.ndarray, np.generic)) else value
        )

    return map_leaves(result, mark)


@contextlib.contextmanager
def _watching(watch: _Watch) -> Iterator[None]:
    def counting(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        result = function(*args, **options)
        return _marked(result, _kind_of(args)) if ROUNDING.get() is watch else result

    with contextlib.ExitStack() as undo:
        undo.callback(ROUNDING.reset, ROUNDING.set(watch))
        for name in _COUNTERS:
            undo.callback(setattr, np, name, getattr(np, name))
            setattr(np, name, functools.partial(counting, getattr(np, name)))
        yield


def run(
    function: Callable[..., Any], arrays: Sequence[Array], rounding: Rounding | None
) -> tuple[Any, bool]:
    if rounding is None:
        return function(*arrays), False
    watch = _Watch(rounding)
    given = [a.view(_Sized if i in rounding.wide else _Data) for i, a in enumerate(arrays)]
    with _watching(watch):
        result = function(*given)
    is_seen = all(isinstance(leaf, _Sized) or leaf is None for leaf in leaves(result))
    return map_leaves(result, _plain), is_seen and not watch.has_escaped
