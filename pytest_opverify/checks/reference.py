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
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import CHUNK, chunks, same_bits, view_of
from pytest_opverify.core.backend import Place
from pytest_opverify.core.dtypes import Array, kind_of, widened
from pytest_opverify.core.errors import ReferenceFault, Unsupported, describe
from pytest_opverify.core.progress import doing
from pytest_opverify.core.references import Operation, Rounding
from pytest_opverify.core.trees import map_leaves

__tracebackhide__ = True

_FRAMEWORKS = ("numpy", "torch", "jax", "paddle")


@dataclass(frozen=True)
class Reference:
    function: Callable[..., Any]
    """It takes and returns the tensors of `place`, or else NumPy arrays."""
    title: str
    in_place: Collection[int] = ()
    """The arrays that it may write to. They are its result if it returns nothing."""
    name: str = "the reference"
    place: Place | None = None
    """The CPU of its framework, where that can show us its operations."""

    def __call__(self, arguments: Arguments) -> Any:
        doing("running the reference")
        given = widen(arguments)
        try:
            result = self.run(given)
        except ReferenceFault:
            raise
        except Exception as error:
            raise ReferenceFault(
                f"{self.title}: {self.name} raised {describe(error)}. This is no verdict on the "
                f"kernel. {self._way_out(arguments)}"
            ) from error
        for index, (before, after) in enumerate(zip(arguments.arrays, given.arrays, strict=True)):
            if index not in self.in_place and not _is_widened(before, after):
                raise ReferenceFault(
                    f"{self.title}: {self.name} changed {arguments.name(index)}. This is no "
                    "verdict on the kernel. Let it work on a copy, or if the operator is meant to "
                    f"write there, say so with op_case(inplace={arguments.keys[index]!r})."
                )
        return result

    def _way_out(self, arguments: Arguments) -> str:
        narrow = (
            a.astype(np.float32 if kind_of(a.dtype) == "floating" else a.dtype)
            for a in arguments.arrays
        )
        with contextlib.suppress(Exception), quietly():
            self.run(arguments.with_arrays(narrow))
            return (
                "It runs in float32, but a reference must run in float64. Let it follow the dtype "
                "of its inputs, or state the result with expect=."
            )
        name = self.place.backend if self.place else "numpy"
        given = "NumPy arrays" if name == "numpy" else f"{name} tensors"
        return (
            f"A reference takes the operator's arguments, here with {given} in float64 on the CPU. "
            "If it is written in another framework, name that: "
            f"op_case(ref_backend={' or '.join(repr(x) for x in _FRAMEWORKS if x != name)})."
        )

    def run(self, arguments: Arguments) -> Any:
        """On these very arrays, unguarded."""
        return self.rounded(self.bound(arguments), arguments.arrays, None)[0]

    def bound(self, arguments: Arguments) -> Callable[..., Any]:
        """As a function of its tensors alone."""

        def call(*tensors: Any) -> Any:
            given = arguments.with_arrays(tensors)
            result = self.function(*given.args, **given.attrs)
            return written(tensors, self.in_place) if result is None else result

        return call

    def rounded(
        self, bound: Callable[..., Any], arrays: Sequence[Array], rounding: Rounding | None
    ) -> tuple[Any, bool]:
        if self.place is None:
            return (None if rounding else bound(*arrays)), False
        backend: Any = self.place._backend
        return backend.run_reference(bound, arrays, rounding)  # type: ignore[no-any-return]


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
    return arguments.mapped(_widened)


def _widened(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and view_of(leaf):  # Strides are the kernel's trial alone.
        return leaf.astype(widened(leaf.dtype), order="C")
    return leaf.astype(widened(leaf.dtype)) if isinstance(leaf, (np.ndarray, np.generic)) else leaf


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

    def with_single_numbers(self) -> Probe:
        """Kernels take a Python float as a float32, which shows in `1 - beta`."""
        arguments = self.arguments.mapped(lambda x: float(np.float32(x)) if type(x) is float else x)
        return Probe(self.reference, arguments, self._form)

    @functools.cached_property
    def _bound(self) -> Callable[..., Any]:
        """Always the same object, so that a backend may keep its trace."""
        numbers = self.arguments.mapped(lambda x: _widened(x) if isinstance(x, np.generic) else x)
        return self.reference.bound(numbers)

    def __call__(self, arrays: Sequence[Array]) -> list[Array] | None:
        """None if the reference refuses the arrays, or answers in another form."""
        return self.rounded(arrays, None)[0]

    def rounded(
        self, arrays: Sequence[Array], rounding: Rounding | None
    ) -> tuple[list[Array] | None, bool]:
        """Also whether `rounding` was shown all operations on the way to the result."""
        try:
            result, is_seen = self.reference.rounded(
                self._bound, [a.copy() for a in arrays], rounding
            )
            return self.flatten(result), is_seen
        except Exception:
            return None, False

    def once(self) -> list[Array] | None:
        """At its own inputs, of which it keeps no wide copy."""
        with contextlib.suppress(Exception):
            return self.flatten(
                self.reference.rounded(self._bound, widen(self.arguments).arrays, None)[0]
            )
        return None

    def as_one(
        self, arrays: Sequence[Array], rounding: Rounding, operation: Operation
    ) -> list[Array] | None:
        """With the whole reference as one operation."""
        floating = self.arguments.floating

        def function(operands: list[Array]) -> list[Array]:
            given = dict(zip(floating, operands, strict=True))
            results = self([given.get(index, array) for index, array in enumerate(arrays)])
            if results is None:
                raise Unsupported("the reference refuses the inputs as they were moved")
            return results

        with contextlib.suppress(Unsupported):
            return rounding.apply(operation, function, [arrays[index] for index in floating])
        return None


def _placeholder(leaf: Any) -> Any:
    """Wide, so that a Python number which takes its dtype is not rounded."""
    if isinstance(leaf, float):
        return np.float64(0)
    if not isinstance(leaf, (np.ndarray, np.generic)):
        return leaf
    return np.broadcast_to(np.zeros((), widened(leaf.dtype)), leaf.shape)
