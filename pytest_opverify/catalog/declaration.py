"""What the catalog knows about an operator, whatever the backend."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from pytest_opverify.core.data import Gen
from pytest_opverify.core.dtypes import Array, DType, is_inexact
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.trees import map_leaves

FLOATING = "floating"
INEXACT = "floating complex"
INTEGER = "integer"
BITS = "bool integer"
REAL = "integer floating"
NUMERIC = "integer floating complex"
ORDERED = "bool integer floating"
ANY = "bool integer floating complex"

Range = tuple[float | None, float | None]
FINITE: Range = (-sys.float_info.max, sys.float_info.max)
# Exact in float32, which is all that many frameworks keep of an attribute.
EPS = 2.0**-16
USUAL_LENGTH = 5


class X:
    """An array of an example call. `gen` makes it in the case's dtype, unless it names another."""

    def __init__(
        self,
        *shape: int,
        low: float | None = None,
        high: float | None = None,
        ints: Range = (None, None),
        dtype: str | None = None,
        then: Callable[[Array], Array] | None = None,
    ) -> None:
        """`ints` takes the place of `low` and `high` in an integer dtype."""
        self._shape, self._floats, self._ints = shape, (low, high), ints
        self.dtype, self._then = dtype, then

    def made(self, gen: Gen) -> Array:
        is_exact = self.dtype is not None or not is_inexact(gen.dtype)
        array = gen(self._shape, *(self._ints if is_exact else self._floats), dtype=self.dtype)
        return array if self._then is None else self._then(array).astype(array.dtype)


def indices(*shape: int, below: int) -> X:
    return X(*shape, ints=(0, below), dtype="int64")


def distinct_indices(*shape: int) -> X:
    """Each row is a permutation. Where indices repeat, a scatter has no one right answer."""
    return X(*shape, ints=(0, 2**30), dtype="int64", then=lambda keys: keys.argsort())


def mask(*shape: int) -> X:
    return X(*shape, dtype="bool")


LIKE = X(1)
"""The first argument of an operator that takes no array. It gives the dtype and the device."""


class Call:
    def __init__(self, *args: Any, **attrs: Any) -> None:
        self.args, self.attrs = args, attrs

    def made(self, gen: Gen) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, attrs = map_leaves(
            (self.args, self.attrs), lambda leaf: leaf.made(gen) if isinstance(leaf, X) else leaf
        )
        return args, attrs


@dataclass(frozen=True)
class Operator:
    name: str
    ref: Callable[..., Any]
    calls: list[Call]
    """Each is checked. The first is explored too."""
    dtypes: str = FLOATING
    _: KW_ONLY
    aliases: str = ""
    domain: Callable[[DType], Mapping[int, Range]] | Mapping[int, Range] | None = None
    """By position. Only for a precondition: where IEEE 754 says NaN, the kernel must say NaN."""
    smooth: bool = True
    """It has a gradient."""
    no_grad: tuple[int, ...] = ()
    """The floating arguments that are no variables, such as running statistics."""
    steps: bool = False
    """Its result is a matter of the dtype's steps. The reference gets `dtype`, and it is exact."""
    in_place: tuple[int, ...] = ()
    """The arguments that it updates. They are its first results."""
    random: bool = False
    """The reference is another sampler, and only the distributions are compared."""
    explore: Literal["wide", "plain", "never"] | Callable[[int], Call] = "wide"
    """How far to go beyond the first call, or a function that gives the call of each length."""
    longest: int = 1100
    """Of the lengths that such a function gets."""

    def domain_of(self, dtype: DType) -> dict[int, Range | None]:
        """For the first call. No framework promises that an index may be negative."""
        stated = self.domain(dtype) if callable(self.domain) else self.domain or {}
        args = enumerate(self.calls[0].args)
        return {**{i: (0, None) for i, a in args if isinstance(a, X) and a.dtype}, **stated}


def unary(
    name: str,
    ref: Callable[..., Any],
    dtypes: str = FLOATING,
    low: float = -3,
    high: float = 3,
    **options: Any,
) -> Operator:
    """`low` and `high` are for the example alone. `op.explore` goes beyond them."""
    return Operator(name, ref, [Call(X(3, 37, low=low, high=high))], dtypes, **options)


def binary(
    name: str,
    ref: Callable[..., Any],
    dtypes: str = FLOATING,
    x: Mapping[str, Any] | None = None,
    y: Mapping[str, Any] | None = None,
    **options: Any,
) -> Operator:
    """`x` and `y` hold keywords of `X`. The second call broadcasts both operands."""
    x, y = ({"low": -3, "high": 3, **(given or {})} for given in (x, y))
    calls = [Call(X(3, 37, **x), X(3, 37, **y)), Call(X(3, 1, 5, **x), X(4, 5, **y))]
    return Operator(name, ref, calls, dtypes, **options)


def plain(name: str, ref: Callable[..., Any], *calls: Call, **options: Any) -> Operator:
    """For a reference that takes more than the operator does: ranks and attributes stay."""
    return Operator(name, ref, list(calls), explore="plain", **options)


def fixed(name: str, ref: Callable[..., Any], *calls: Call, **options: Any) -> Operator:
    """For calls that no other shapes or values would fit."""
    return Operator(name, ref, list(calls), explore="never", **options)


def sized(
    name: str, ref: Callable[..., Any], build: Callable[[int], Call], *more: Call, **options: Any
) -> Operator:
    """For values with a structure. `build` makes a call of any length, without keywords."""
    return Operator(name, ref, [build(USUAL_LENGTH), *more], explore=build, **options)


try:
    from scipy import linalg as linalg
    from scipy import special as special
except ImportError as error:
    raise UsageError(
        f"the catalog takes references from SciPy ({error}). "
        'Run: pip install "pytest-opverify[catalog]"'
    ) from None
