"""Judges a large elementwise result chunk by chunk, without holding its reference whole.

The elements that are more than a few steps off are judged
apart. Whatever is out of the ordinary is left to the comparison of whole arrays.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from pytest_opverify.checks.accuracy import Errors
from pytest_opverify.checks.compare import Pair, ValueMismatch, element_at, identical
from pytest_opverify.checks.outputs import Standard
from pytest_opverify.checks.reference import Probe, Reference, quietly, widen
from pytest_opverify.checks.tolerance.automatic import Judgement
from pytest_opverify.checks.tolerance.precision import limits_of, power_below
from pytest_opverify.checks.tolerance.rounding import Trial
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import CHUNK, chunks
from pytest_opverify.core.dtypes import Array, kind_of
from pytest_opverify.core.evidence import ZEROS, Match, constant_in
from pytest_opverify.core.run import CaseRun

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


LARGE = 8 * CHUNK
"""Below this many elements, the ordinary comparison is as fast."""

# This many inexact elements are always judged, since they show whether the operator only moves.
_WITNESSES = 1024


class _NoShortcut(Exception):
    pass


def sweep(
    standard: Standard,
    reference: Reference,
    arguments: Arguments,
    actual: Any,
    shape: Shape,
    run: CaseRun,
) -> Match | ValueMismatch | None:
    """For a reference that is elementwise, with a result of that shape."""
    if type(actual) is not np.ndarray or actual.shape != shape:
        return None
    if kind_of(actual.dtype) != "floating" or actual.itemsize > 8:
        return None
    try:
        errors = Errors(actual.dtype) if run.kernels.is_on else None
        found = _Sweep(standard, reference, arguments, actual).run(errors)
    except _NoShortcut:
        return None
    if errors and isinstance(found, Match):
        errors.tell(run)
    return found


class _Sweep:
    def __init__(
        self, standard: Standard, reference: Reference, arguments: Arguments, actual: Array
    ) -> None:
        self._standard, self._reference, self._arguments = standard, reference, arguments
        self._actual = actual
        try:
            self._inputs = [np.broadcast_to(a, actual.shape) for a in arguments.arrays if a.ndim]
        except ValueError:  # The reference ignores an argument of another shape.
            raise _NoShortcut from None
        self._model = standard.conditions.model(arguments, actual.dtype)
        self._precision = self._model.precision
        self._steps = self._precision.result_steps * 2 * self._precision.roundoff
        """The least bound, as a share of the power of two below a value."""
        self._share = 0.0

    def run(self, errors: Errors | None) -> Match | ValueMismatch:
        size = self._actual.size
        left: list[list[Array]] = []
        count, is_telling, has_settled = 0, False, False
        for start, (actual, *inputs) in chunks(self._actual, *self._inputs):
            truth = self._truth(inputs)
            if not start:
                self._pair(actual, truth)
            if errors:
                errors.add(actual, truth)
            # In a half type, the errors are also judged together.
            has_settled = is_telling and count >= _WITNESSES and not self._precision.is_half
            with np.errstate(all="ignore"):
                if has_settled and self._is_within_steps(actual, truth):
                    continue
                expected = truth.astype(actual.dtype)
                is_telling = is_telling or bool(np.count_nonzero(expected))
                differs = actual != expected
                if has_settled:
                    differs &= self._is_unsettled(actual, truth)
            if differs.any():
                kept = np.flatnonzero(differs)
                kept = kept[~identical(actual[kept], expected[kept])]
                if has_settled and kept.size:
                    kept = kept[
                        self._is_beyond_a_trial(*(a[kept] for a in (actual, truth, *inputs)))
                    ]
                left.append([start + kept, *(array[kept] for array in (actual, *inputs))])
                count += kept.size
                if count > size // 2:
                    raise _NoShortcut
        if count:
            positions, actual, *inputs = map(np.concatenate, zip(*left, strict=True))
            found = self._judge(actual, inputs, has_settled)
            if isinstance(found, ValueMismatch):
                return self._in_the_whole(found, positions)
            self._share = max(self._share, found.share)
        return Match(self._share, size, constant_in(self._actual, not is_telling))

    def _call_on(self, inputs: Sequence[Array]) -> Arguments:
        supply = iter(inputs)
        arrays = self._arguments.arrays
        return self._arguments.with_arrays(next(supply) if a.ndim else a for a in arrays)

    def _truth(self, inputs: Sequence[Array]) -> Array:
        try:
            truth = self._reference.run(widen(self._call_on(inputs)))
        except Exception:
            raise _NoShortcut from None
        if type(truth) is not np.ndarray or (truth.dtype, truth.shape) != (float, inputs[0].shape):
            raise _NoShortcut
        return truth

    def _pair(self, actual: Array, truth: Array) -> Pair:
        """Also requires that the result has the dtype that is due."""
        (pair,) = self._standard.pairs(actual, truth)
        if not isinstance(pair, Pair):
            raise _NoShortcut
        return pair

    def _is_within_steps(self, actual: Array, truth: Array) -> bool:
        """The usual case of `_is_unsettled`, in half of its operations."""
        shares = actual - truth
        shares /= power_below(truth)
        share = np.maximum(shares.max(), -shares.min()) / self._steps
        if share <= 1:
            self._share = max(self._share, float(share))
        return bool(share <= 1)

    def _is_unsettled(self, actual: Array, truth: Array) -> Array:
        """Where the error exceeds the steps of the last operation."""
        bound = power_below(truth)
        shares = np.abs(actual - truth) / (bound * self._steps)
        is_unsettled: Array = ~(shares <= 1) | (
            bound < float(limits_of(actual.dtype).smallest_normal)
        )
        shares[is_unsettled] = 0
        self._share = max(self._share, float(shares.max()))
        return is_unsettled

    def _is_beyond_a_trial(self, actual: Array, truth: Array, *inputs: Array) -> Array:
        """The first trial explains most of what cancels, while the chunk is still in the cache."""
        probe = Probe(self._reference, self._call_on(inputs), actual)
        with quietly():
            results = probe.rounded(probe.inputs, Trial(self._model, 0, probe.inputs))[0]
            change = np.abs((results or [truth])[0] - truth)
            return np.asarray(~((np.abs(actual - truth) <= change) & np.isfinite(change)))

    def _judge(
        self, actual: Array, inputs: Sequence[Array], has_settled: bool
    ) -> Match | ValueMismatch:
        truth = self._truth(inputs)
        probe = Probe(self._reference, self._call_on(inputs), actual)
        conditions = dataclasses.replace(
            self._standard.conditions, whole=(self._actual.size, self._arguments)
        )
        judgement = Judgement(probe, [truth], conditions)
        (found,) = judgement.findings([self._pair(actual, truth)], [0])
        # A part may seem to only move where the whole does not. If it does, nothing was settled.
        if judgement.outputs[0].is_exact and (has_settled or isinstance(found, ValueMismatch)):
            raise _NoShortcut
        is_hidden = isinstance(found, Match) and found.constant == ZEROS
        if is_hidden and np.count_nonzero(self._actual) <= actual.size:
            raise _NoShortcut  # Whether zeros would pass takes all of the bounds to tell.
        return found

    def _in_the_whole(self, found: ValueMismatch, positions: Array) -> ValueMismatch:
        pair = self._pair(self._actual, self._reference(self._arguments))
        worst = tuple(element_at(pair, positions[e.index], e.bound) for e in found.worst)
        wrong = [positions[batch] for batch in found.positions()]
        return dataclasses.replace(found, pair=pair, worst=worst, positions=lambda: wrong)
