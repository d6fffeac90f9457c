"""`op_case`, which only records what it was given. `expansion` reads and checks that."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import pytest

from pytest_opverify import _compat

__tracebackhide__ = True

MARK = "op_case"

Operator = str | Path | Callable[..., Any]


def op_case(
    op: Operator | Mapping[str, Operator] | None = None,
    *,
    ref: Callable[..., Any] | None = None,
    ref_backend: str | None = None,
    dtypes: object = None,
    places: object = None,
    backends: object = None,
    modes: object = None,
    out_dtype: object = None,
    rtol: float | Sequence[float | None] | None = None,
    atol: float | Sequence[float | None] | None = None,
    inplace: object = None,
    ties: str | None = None,
    grad_order: int | None = None,
    bitwise: str | Sequence[str] | None = None,
    explore: str | Sequence[str] | None = None,
    allow_fallback: bool | None = None,
    allow_tf32: bool | None = None,
    **unknown: object,
) -> Callable[..., Any]:
    """Run a test, or the tests of a class or module, on every place and in every dtype.

    Args:
        op: A framework's operator by name, a callable, the path of an ONNX model, or a dict from
            backend name to any of these.
        ref: The reference for `op.check`: a function or a module. Floating inputs come as float64.
        ref_backend: The framework whose tensors the reference takes. By default the one that it
            comes from, else "numpy".
        dtypes: Dtypes, or the groups "floating", "integer", "complex" and "all". By default,
            those in which the backend has the operator on each place.
        places: By default "cpu", "gpu", "xpu" and the backend's own kinds.
        backends: By default those that have the operator. "all" is every installed one.
        modes: By default "eager". "all" is every mode of the backend.
        out_dtype: The dtype of every output, or a list with one dtype or None per output.
        rtol: A relative tolerance, in place of the automatic one. With `atol` alone it is zero.
        atol: An absolute tolerance, in place of the automatic one. With `rtol` alone it is zero.
            Either may be a list, with a bound or None for each output.
        inplace: The arguments that the operator writes to, by position or name. True is the first.
            "grad_output" lets the backward overwrite its incoming gradient.
        ties: "any" lets indices list equal values in any order.
        grad_order: With 2, gradient checks also verify the gradient of the backward.
        bitwise: "repeats" demands the same bits from every run. "batch" demands the same bits
            for a row alone and in any batch.
        explore: "wide" adds samples to `op.explore` that go beyond the example's contract.
            "huge" adds one of more than 2**31 elements.
        allow_fallback: Pass, as "fell back", when work happens on the CPU instead of the place.
            By default the ini key `op_allow_fallback`, else False.
        allow_tf32: Turn TF32 and other reduced precision on. By default they are off.

    One value may stand for a list. Any other keyword is a collection error.
    """
    known = {
        "ref": ref,
        "ref_backend": ref_backend,
        "dtypes": dtypes,
        "places": places,
        "backends": backends,
        "modes": modes,
        "out_dtype": out_dtype,
        "rtol": rtol,
        "atol": atol,
        "inplace": inplace,
        "ties": ties,
        "grad_order": grad_order,
        "bitwise": bitwise,
        "explore": explore,
        "allow_fallback": allow_fallback,
        "allow_tf32": allow_tf32,
    }
    options = {
        # An iterator would be used up by the first test of a class.
        name: list(value) if isinstance(value, Iterator) else value
        for name, value in known.items()
        if value is not None
    } | unknown
    bare = getattr(pytest.mark, MARK)
    if op is None:
        return bare.with_args(**options)  # type: ignore[no-any-return]
    marker: pytest.MarkDecorator = bare.with_args(op=op, **options)
    if options or isinstance(op, (str, Mapping, Path)):
        return marker
    if _is_surely_a_test(op, sys._getframe(1)):
        return bare(op)  # type: ignore[no-any-return]
    if _is_function(op):
        return bare(_test_or_marker(op, marker))  # type: ignore[no-any-return]
    return marker


KEYWORDS = ("op", *(op_case.__kwdefaults__ or ()))

# pytest looks for this attribute in `pytestmark = op_case`.
op_case.mark = _compat.empty_mark(MARK)  # type: ignore[attr-defined]


def _is_function(value: Any) -> bool:
    return callable(value) and inspect.isfunction(inspect.unwrap(value))


def _is_surely_a_test(value: Any, caller: FrameType) -> bool:
    """Tells for what `_test_or_marker` cannot wrap: classes, class methods and coroutines."""
    if isinstance(value, (staticmethod, classmethod)):
        return True
    if inspect.isclass(value):
        return _is_being_defined(value, caller) or value.__name__.startswith("Test")
    return (
        inspect.isfunction(value)
        and _is_being_defined(value, caller)
        and (
            inspect.iscoroutinefunction(value)
            or inspect.isgeneratorfunction(value)
            or value.__code__.co_varnames[:1] == ("cls",)
        )
    )


def _is_being_defined(value: Any, caller: FrameType) -> bool:
    # While a definition is being decorated, its name is not yet bound to it.
    return (
        value.__module__ == caller.f_globals.get("__name__")
        and value.__name__.isidentifier()
        and all(
            names.get(value.__name__) is not value for names in (caller.f_locals, caller.f_globals)
        )
    )


def _test_or_marker(function: Callable[..., Any], marker: pytest.MarkDecorator) -> Any:
    """Serve both `@op_case` on a test and `@op_case(kernel)`, which look the same from here.

    Guessing by name would make a test vanish when the guess is wrong. So the result is the test
    when pytest calls it, and the marker when it is applied to a test or put in `pytestmark`.
    """

    @functools.wraps(function)
    def either(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            target = args[0]
            if isinstance(target, (type, staticmethod, classmethod)) or _is_function(target):
                return marker(target)
        return function(*args, **kwargs)

    either.mark = marker.mark  # type: ignore[attr-defined]
    # The mark is found by name, and a lambda's is refused.
    either.__name__ = function.__name__.strip("<>")
    return either
