"""The judging options of the marker and of `op.using`: what a check holds the kernel to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_opverify.core.arguments import Key, parse_keys
from pytest_opverify.core.dtypes import parse_dtype
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.names import parse_explore, parse_word, parse_words
from pytest_opverify.core.tolerance import Tolerance, stated_tolerance

__tracebackhide__ = True

JUDGING = (
    *("ref", "ref_backend", "out_dtype", "rtol", "atol", "inplace", "ties", "grad_order"),
    *("bitwise", "explore"),
)
REPEATS, BATCH = "repeats", "batch"
INCOMING = "grad_output"
"""In `inplace`, it stands for the incoming gradient of the backward."""

Tolerances = Tolerance | tuple[Tolerance | None, ...] | None
"""One for all outputs, or one for each."""


@dataclass(frozen=True)
class Oracle:
    ref: Callable[..., Any] | None = None
    out_dtypes: tuple[str | None, ...] | str | None = None
    """By name, since NumPy holds float64 to be equal to None."""
    tolerance: Tolerances = None
    in_place: tuple[Key, ...] | None = None
    """The arguments that the kernel may write to."""
    ref_backend: str | None = None
    any_ties: bool = False
    grad_order: int = 1
    bitwise: frozenset[str] = frozenset()
    explore: frozenset[str] = frozenset()
    options: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """As the user wrote them."""


def parse_oracle(given: Mapping[str, Any]) -> Oracle:
    options = {name: given[name] for name in JUDGING if given.get(name) is not None}
    ref, ties, order = options.get("ref"), options.get("ties"), options.get("grad_order", 1)
    if ref is not None and not callable(ref):
        raise UsageError(
            f"ref is a function or a module, not {ref!r}. "
            "Pass a fixed result to op.check(..., expect=...)."
        )
    if ties is not None and not (isinstance(ties, str) and ties == "any"):
        raise UsageError(f"ties is 'any', or None for the reference's order, not {ties!r}.")
    if type(order) is not int or order not in (1, 2):
        raise UsageError(f"grad_order is 1 or 2, not {order!r}.")
    return Oracle(
        ref,
        parse_out_dtype(options.get("out_dtype")),
        _parse_tolerances(options.get("rtol"), options.get("atol")),
        _parse_in_place(options.get("inplace")),
        parse_word(options["ref_backend"]) if "ref_backend" in options else None,
        ties is not None,
        order,
        parse_words("bitwise", options.get("bitwise", ()), (REPEATS, BATCH)),
        parse_explore("explore", options.get("explore", ())),
        options,
    )


def parse_out_dtype(value: Any) -> tuple[str | None, ...] | str | None:
    if isinstance(value, (list, tuple)):
        return tuple(None if item is None else parse_dtype(item).name for item in value)
    return None if value is None else parse_dtype(value).name


def _parse_tolerances(*bounds: Any) -> Tolerances:
    lengths = {len(bound) for bound in bounds if isinstance(bound, (list, tuple))}
    if not lengths:
        return stated_tolerance(*bounds)
    if len(lengths) > 1 or 0 in lengths:
        raise UsageError(f"rtol and atol list one bound for each output, not {bounds!r}.")
    lists = (
        bound if isinstance(bound, (list, tuple)) else [bound] * max(lengths) for bound in bounds
    )
    return tuple(map(stated_tolerance, *lists))


def _parse_in_place(value: Any) -> tuple[Key, ...] | None:
    if isinstance(value, bool):
        return (0,) if value else ()
    return None if value is None else parse_keys("inplace", value)
