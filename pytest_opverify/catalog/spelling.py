"""How one backend spells an operator of the catalog, and where it is documented to differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from pytest_opverify.checks.explore.options import parse_families
from pytest_opverify.core.dtypes import Array, DType, matches, parse_dtype, parse_dtype_or_group
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.names import listed
from pytest_opverify.core.tolerance import stated_tolerance

Function = Callable[..., Any]


@dataclass(frozen=True)
class Difference:
    """A documented departure from the reference. The case is held to what is documented."""

    what: str
    source: str
    """Where it is documented."""
    _: KW_ONLY
    ref: Function | None = None
    """In place of the catalog's."""
    out_dtype: object = None
    rtol: float | None = None
    atol: float | None = None
    skip: object = ()
    """The families of `op.explore` for which the documentation promises nothing."""
    dtypes: object = "all"
    """The dtypes or groups in which it holds."""

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) and text.strip() for text in (self.what, self.source)):
            raise UsageError("a Difference needs two texts: what differs, and its source.")
        if self.ref is not None and not callable(self.ref):
            raise UsageError(f"a Difference's ref is a function of arrays, not {self.ref!r}.")
        # So that a misspelt word is refused at the line that has it.
        parse_families(self.skip)
        stated_tolerance(self.rtol, self.atol)
        [parse_dtype_or_group(word) for word in listed(self.dtypes)]
        [parse_dtype(word) for word in listed(self.out_dtype) if word is not None]

    def __str__(self) -> str:
        return f"{self.what}; see {self.source}"


@dataclass(frozen=True)
class Spelling:
    operator: str | Function
    """The backend's own, as `op_case` takes it."""
    adapt: Function | None = None
    """`adapt(operator, *args, **attrs)` makes the catalog's call, if the signatures differ."""
    _: KW_ONLY
    kernel: str = ""
    """The registry's kernels that it needs, separated by spaces, if not that of its own name."""
    lacks: object = ()
    """The dtypes or groups that it refuses, where no registry tells."""
    eager_only: bool = False
    """The backend has it in no other mode."""
    backward: Function | None = None
    """As for `op.check_grad`, with the catalog's arguments."""
    differs: Difference | Sequence[Difference] = ()

    def __post_init__(self) -> None:
        if not (callable(self.operator) or (isinstance(self.operator, str) and self.operator)):
            raise UsageError(f"an operator is a name or a function, not {self.operator!r}.")
        for name, value in (("adapt", self.adapt), ("backward", self.backward)):
            if value is not None and not callable(value):
                raise UsageError(f"a Spelling's {name} is a function, not {value!r}.")
        if not all(isinstance(item, Difference) for item in listed(self.differs)):
            raise UsageError(f"differs takes one Difference or a list, not {self.differs!r}.")
        [parse_dtype_or_group(word) for word in listed(self.lacks)]

    @property
    def differences(self) -> list[Difference]:
        return listed(self.differs)


def is_among(dtype: DType, words: object) -> bool:
    return any(matches(dtype, parse_dtype_or_group(word)) for word in listed(words))


def renamed(**names: str) -> Function:
    """An `adapt` for an operator that has other names for some keywords."""

    def adapt(operator: Function, /, *args: Any, **attrs: Any) -> Any:
        return operator(*args, **{names.get(name, name): value for name, value in attrs.items()})

    return adapt


def having(**fixed: Any) -> Function:
    """An `adapt` for an operator that needs further keywords."""
    return lambda operator, /, *args, **attrs: operator(*args, **attrs, **fixed)


_NARROW_INTEGERS = "int8 int16 int32 uint8 uint16 uint32"


def keeps_dtype(source: str, dtypes: str = _NARROW_INTEGERS) -> list[Difference]:
    """For a sum or a product, which NumPy takes in 64 bits."""
    what = "an integer total has its input's dtype"
    return [Difference(what, source, out_dtype=name, dtypes=name) for name in dtypes.split()]


def signed_total(source: str) -> Difference:
    return Difference("the total of uint8 is int64", source, out_dtype="int64", dtypes="uint8")


def linear_softplus(source: str) -> Difference:
    def ref(x: Array) -> Array:
        return np.where(x > 20, x, np.log(1 + np.exp(np.minimum(x, 20))))

    # No narrower type shows it.
    return Difference("above 20 it is its input", source, ref=ref, dtypes="float64")


def in_order(*more: Any, result: int | slice | None = None) -> Function:
    """An `adapt` that passes the keywords by position, then `more`, and picks from the results."""

    def adapt(operator: Function, /, *args: Any, **attrs: Any) -> Any:
        found = operator(*args, *attrs.values(), *more)
        return found if result is None else found[result]

    return adapt
