"""Runs a float64 reference as if each of its NumPy operations rounded to a narrower precision.

That shows what no change to the inputs can: `1 + tanh(x)` cancels, and `floor(x * y)` may land on
either side. Sums stay exact inside, so a kernel gets no credit for a narrow accumulator.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pytest_opverify.checks.tolerance.precision import SINGLE, Precision
from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.trees import leaves, map_leaves

_NEVER_ROUND = frozenset(
    (
        *("maximum", "minimum", "fmax", "fmin", "clip", "negative", "positive", "absolute"),
        *("fabs", "copysign", "conjugate", "floor", "ceil", "trunc", "rint", "sign", "heaviside"),
    )
)

_NEAR_ONE = frozenset(("exp", "exp2", "cos", "cosh", "tanh", "erf", "erfc", "expit", "ndtr"))


@dataclass
class Trace:
    precision: Precision
    seed: int
    flushes: bool = False
    """Subnormal results become zero."""
    operations: set[str] = field(default_factory=set)
    """The names of the ufuncs that ran."""
    computed: bool = False
    """Some operation did arithmetic."""
    rounded: bool = False
    """Some result or constant did not fit the precision."""

    def disturb(self, values: Array, is_sum: bool, lost: Array | bool = False) -> Array:
        """Move each value that does not fit. Equal values move alike, as they do in hardware."""
        if values.dtype == np.complex128:
            result = np.empty(values.shape, values.dtype)
            result.real, result.imag = (self.disturb(v, is_sum) for v in (values.real, values.imag))
            return result
        inexact = self.inexact(values) | lost
        if values.dtype != np.float64 or not (is_sum or inexact.any()):
            return values
        factor = np.uint64((0x9E3779B97F4A7C15 * (2 * self.seed + 1)) % 2**64)
        mixed = values.view(np.uint64) * factor
        upward = ((mixed ^ (mixed >> np.uint64(29))) * factor) >> np.uint64(63)
        error = self.precision.inner_steps * self.precision.step(values, self._least_exponent)
        # Even a sum that is exact may be reached two ways in a kernel, as in `x * r - mean * r`.
        error = np.where(inexact, error, is_sum * 2 * self.precision.accumulator * np.abs(values))
        moved = values + np.where(upward, error, -error)
        if self.flushes:
            moved = np.where(np.abs(values) < 2.0**self._least_exponent, values * 0, moved)
        return np.where((error > 0) & np.isfinite(values), moved, values)

    @property
    def _least_exponent(self) -> int:
        """float32's or float64's, since few kernels keep intermediates in float16's range."""
        return -126 if self.precision.digits <= SINGLE.digits else -1022

    def inexact(self, values: Array) -> Array:
        if values.dtype != np.float64:
            return np.zeros(values.shape, bool)
        dropped = np.uint64(2 ** (53 - self.precision.digits) - 1)
        is_subnormal = (np.abs(values) < 2.0**self._least_exponent) & (values != 0)
        inexact = (values.view(np.uint64) & dropped != 0) & np.isfinite(values)
        inexact = np.asarray(inexact | is_subnormal)
        self.rounded |= bool(inexact.any())
        return inexact

    def constant(self, value: Any) -> Any:
        """Some kernels round a constant to their dtype and some do not, so traces take turns."""
        if not isinstance(value, float) or not self.inexact(np.array(value)) or self.seed % 2:
            return value
        step = float(self.precision.step(np.array(value)))
        return round(value / step) * step


_trace: ContextVar[Trace | None] = ContextVar("opverify_trace", default=None)


class Traced(np.ndarray[Any, Any]):
    """Passes itself on to every result, until something like `np.asarray` strips it."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        trace = _trace.get()
        inputs, options = map_leaves((inputs, options), untraced)
        if trace is None:  # The reference has kept an array of an earlier call.
            return getattr(ufunc, method)(*inputs, **options)
        trace.operations.add(ufunc.__name__)
        result = getattr(ufunc, method)(*map(trace.constant, inputs), **options)
        is_plain = method == "__call__" and "out" not in options
        if (
            ufunc.__name__ in _NEVER_ROUND
            or getattr(result, "dtype", np.dtype(bool)).kind not in "fc"
        ):
            return map_leaves(result, _traced)
        trace.computed = True
        lost = is_plain and _lost_in_float64(ufunc.__name__, inputs, result)
        disturbed = trace.disturb(np.asarray(result), method == "reduce", lost)
        if "out" in options:
            np.copyto(result, disturbed, where=options.get("where", True))
            return _traced(result)
        return _traced(disturbed)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        result = super().__array_function__(function, types, args, options)
        trace = _trace.get()
        if trace is None or not isinstance(result, (np.ndarray, np.generic, list, tuple)):
            return result
        for leaf in leaves(result):
            if isinstance(leaf, (np.ndarray, np.generic)):
                trace.inexact(np.asarray(leaf).real)  # einsum and its like use no ufunc.
        return map_leaves(result, _traced)

    def argmax(self, *args: Any, **options: Any) -> Any:
        return _traced(np.asarray(self).argmax(*args, **options))

    def argmin(self, *args: Any, **options: Any) -> Any:
        return _traced(np.asarray(self).argmin(*args, **options))


def _lost_in_float64(name: str, inputs: tuple[Any, ...], result: Any) -> Array | bool:
    """Results that only look exact, as `exp(1e-20)` and `1 + 1e-20` do."""
    if result.dtype != np.float64:
        return False
    if name in ("add", "subtract"):
        smaller = np.minimum(np.abs(inputs[0]), np.abs(inputs[1]))
        return np.asarray((smaller > 0) & (smaller < 2.0**-53 * np.abs(result)))
    return name in _NEAR_ONE and np.asarray((np.abs(result) == 1) & (inputs[0] != 0))


@contextlib.contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    token = _trace.set(trace)
    try:
        yield
    finally:
        _trace.reset(token)


def untraced(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, Traced) else value


def _traced(value: Any) -> Any:
    is_numpy = type(value) is np.ndarray or isinstance(value, np.generic)
    return np.asarray(value).view(Traced) if is_numpy else value
