"""Calls a reference, and blames it for its own faults."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.checks.compare import Pair, pair_up
from pytest_opverify.checks.tolerance.tracing import Trace, Traced, tracing, untraced
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import CHUNK, chunks, same_bits
from pytest_opverify.core.dtypes import Array, widened
from pytest_opverify.core.errors import ReferenceFault, describe
from pytest_opverify.core.trees import leaves, map_leaves

__tracebackhide__ = True


@dataclass(frozen=True)
class Reference:
    function: Callable[..., Any]
    """From NumPy arguments to NumPy results."""
    title: str
    in_place: Collection[int] = ()
    """The arrays that it may write to. They are its result if it returns nothing."""
    name: str = "the reference"

    def __call__(self, arguments: Arguments) -> Any:
        given = widen(arguments)
        try:
            result = self.run(given)
        except ReferenceFault:
            raise
        except Exception as error:
            raise ReferenceFault(
                f"{self.title}: {self.name} raised {describe(error)}. This is no verdict on the "
                "kernel. A reference takes the operator's arguments, with NumPy arrays for tensors."
            ) from error
        for index, (before, after) in enumerate(zip(arguments.arrays, given.arrays, strict=True)):
            if index not in self.in_place and not _is_widened(before, after):
                raise ReferenceFault(
                    f"{self.title}: {self.name} changed {arguments.name(index)}. This is no "
                    "verdict on the kernel. Let it work on a copy, or if the operator is meant to "
                    f"write there, say so with op_case(inplace={arguments.keys[index]!r})."
                )
        return result

    def run(self, arguments: Arguments) -> Any:
        """On these very arrays, unguarded."""
        result = self.function(*arguments.args, **arguments.attrs)
        return written(arguments.arrays, self.in_place) if result is None else result


def _is_widened(narrow: Array, wide: Array) -> bool:
    if narrow.size <= CHUNK or narrow.shape != wide.shape:
        return same_bits(narrow.astype(wide.dtype), wide)
    return all(_is_widened(*pieces) for _, pieces in chunks(narrow, wide))


def written(arrays: Sequence[Array], in_place: Collection[int]) -> Any:
    """The result of a function that returns nothing: what it wrote in place."""
    outputs = tuple(arrays[index] for index in sorted(in_place))
    return outputs[0] if len(outputs) == 1 else outputs or None


def widen(arguments: Arguments) -> Arguments:
    """Copies of the kernel's arguments, the floating ones widened to float64."""

    def convert(leaf: Any) -> Any:
        is_numpy = isinstance(leaf, (np.ndarray, np.generic))
        return leaf.astype(widened(leaf.dtype)) if is_numpy else leaf

    return arguments.mapped(convert)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For inputs of our own making, about which the user needs no warning."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


class Probe:
    """The reference near one call, as a function from a list of arrays to a list of arrays."""

    def __init__(self, reference: Reference, arguments: Arguments, form: Any) -> None:
        """`form` is a result, whose structure and shapes the others must have."""
        self.reference = reference
        self.arguments = arguments
        self._result = form

    @functools.cached_property
    def _form(self) -> Any:
        return map_leaves(self._result, _placeholder)

    @property
    def inputs(self) -> list[Array]:
        return self._wide.arrays

    @functools.cached_property
    def _wide(self) -> Arguments:
        return widen(self.arguments)

    def at(self, arrays: Sequence[Array]) -> Probe:
        return Probe(self.reference, self.arguments.with_arrays(arrays), self._form)

    def like(self, form: Any) -> Probe:
        return Probe(self.reference, self.arguments, form)

    def flatten(self, result: Any) -> list[Array] | None:
        outputs = []
        for pair in pair_up(self._form, result, ""):
            if not isinstance(pair, Pair) or pair.actual.shape != pair.expected.shape:
                return None
            outputs.append(pair.expected)
        return outputs

    def __call__(self, arrays: Sequence[Array]) -> list[Array] | None:
        """None if the reference refuses the arrays, or answers in another form."""
        try:
            copies = self._wide.with_arrays(array.copy() for array in arrays)
            return self.flatten(self.reference.run(copies))
        except Exception:
            return None

    def traced(self, arrays: Sequence[Array], trace: Trace) -> tuple[list[Array] | None, bool]:
        """Also whether the trace followed the values all the way to the result."""
        copies = [a.copy().view(Traced) if a.dtype.kind in "fc" else a.copy() for a in arrays]
        try:
            with tracing(trace):
                result = self.reference.run(self._wide.with_arrays(copies))
            followed = all(isinstance(leaf, Traced) for leaf in leaves(result))
            return self.flatten(map_leaves(result, untraced)), followed
        except Exception:
            return None, False


def _placeholder(leaf: Any) -> Any:
    """Wide, so that a Python number which takes its dtype is not rounded."""
    if isinstance(leaf, float):
        return np.float64(0)
    if not isinstance(leaf, (np.ndarray, np.generic)):
        return leaf
    return np.broadcast_to(np.zeros((), widened(leaf.dtype)), leaf.shape)
