"""What the catalog knows about an operator, whatever the backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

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


try:
    from scipy import special as special
except ImportError as error:
    raise UsageError(
        f"the catalog takes references from SciPy ({error}). "
        'Run: pip install "pytest-opverify[catalog]"'
    ) from None
