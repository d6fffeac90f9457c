"""The families of samples, and how a case chooses among them."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_opverify.core.arguments import Arguments, Key, parse_keys
from pytest_opverify.core.arrays import LAYOUTS
from pytest_opverify.core.dtypes import Array, kind_of, widened
from pytest_opverify.core.errors import UsageError, unknown
from pytest_opverify.core.names import HUGE, WIDE, listed, parse_word

__tracebackhide__ = True

_BUDGET, _WIDE_BUDGET = 300, 600
GROUPS = {
    "sizes": ("empty", "one", "0-d", "blocks"),
    "layouts": LAYOUTS,
    "values": (
        *("nan", "inf", "signed-zeros", "subnormals", "extremes", "small", "large", "shifted"),
        *("ties", "halves", "negative", "zeros", "large-integers"),
    ),
    WIDE: (
        *("attributes", "ranks", "broadcast", "unequal-axes", "mixed-dtypes", "indices", "masks"),
        *("aliases", "saturation", "many-rows", "second-backward"),
    ),
}
_DEFAULT = (
    *(*GROUPS["sizes"], *GROUPS["layouts"], *GROUPS["values"]),
    *("repeats", "poison", "state", "gradients"),
)
FAMILIES = (*_DEFAULT, *GROUPS[WIDE], HUGE)

Range = tuple[float, float]


@dataclass(frozen=True)
class Options:
    families: frozenset[str]
    """Those to run."""
    promised: frozenset[str]
    """Those that the kernel is meant for. The family `gradients` builds on them all."""
    named: frozenset[str]
    """Those that `only` names."""
    domains: Mapping[int, Range | None]
    """By array. None keeps it to the example's values."""
    budget: int
    is_hasty: bool
    """No budget is stated, so a backend that compiles each shape gets few of them."""
    backward: Callable[..., Any] | None = None
    no_grad: Sequence[Key] = ()
    is_of_catalog: bool = False
    """The operator is a framework's, so what it refuses on the CPU is outside its contract."""

    @property
    def may_resize(self) -> bool:
        """A kernel that is not meant for `blocks` takes the example's sizes and no others."""
        return "blocks" in self.promised

    def without(self, families: frozenset[str]) -> Options:
        return dataclasses.replace(
            self, families=self.families - families, promised=self.promised - families
        )

    def keeps(self, index: int) -> bool:
        """Whether the array is to have no other values than the example's."""
        return self.domains.get(index, ()) is None

    def holds_for(self, call: Arguments) -> bool:
        return all(self.allows(index, call.arrays[index]).all() for index in self.domains)

    def allows(self, index: int, array: Array) -> Array:
        """Which elements lie in the array's domain. NaN lies in none that is stated."""
        domain = self.domains.get(index)
        if domain is None:
            return np.ones(array.shape, bool)
        values = array.astype(widened(array.dtype))
        parts = (values.real, values.imag) if kind_of(array.dtype) == "complex" else (values,)
        with np.errstate(invalid="ignore"):
            return np.asarray(np.all([(domain[0] <= p) & (p <= domain[1]) for p in parts], axis=0))


def parse_options(
    example: Arguments,
    more: Collection[str],
    domain: object = None,
    skip: object = (),
    only: object = None,
    budget: object = None,
    backward: Callable[..., Any] | None = None,
) -> Options:
    """`more` is what `explore=` adds. A family that `only` names is added too."""
    named = parse_families(only)
    promised = frozenset({*_DEFAULT, *named, *parse_families(more)} - parse_families(skip))
    families = promised if only is None else promised & named
    is_hasty = budget is None
    if is_hasty:
        budget = _WIDE_BUDGET if promised.intersection(GROUPS[WIDE]) else _BUDGET
    if isinstance(budget, bool) or not isinstance(budget, numbers.Integral) or int(budget) < 1:
        raise UsageError(f"op.explore: budget is a number of samples, 1 or more, not {budget!r}.")
    if not families:
        raise UsageError(
            "op.explore: `skip` and `only` leave no family. For one call, use op.check."
        )
    domains = _parse_domains(example, domain)
    options = Options(
        families, promised, frozenset(named), domains, int(budget), is_hasty, backward
    )
    for index in options.domains:
        if not options.allows(index, example.arrays[index]).all():
            raise UsageError(
                f"op.explore: {example.name(index)} has values outside its domain "
                f"{options.domains[index]}. Make it with gen(low=, high=), or give each argument a "
                "domain of its own, as in domain={0: (0, None)}."
            )
    return options


def parse_families(value: object) -> set[str]:
    families: set[str] = set()
    for word in (
        parse_word(item).replace("_", "-") for item in listed(() if value is None else value)
    ):
        if word not in (*GROUPS, *FAMILIES):
            raise UsageError(f"op.explore: {unknown('family', word, (*GROUPS, *FAMILIES))}")
        families.update(GROUPS.get(word, [word]))
    return families


def _parse_domains(example: Arguments, domain: object) -> dict[int, Range | None]:
    if domain is None:
        return {}
    if not isinstance(domain, Mapping):
        # Where there are floating arrays, the others are indices and masks.
        indices = example.floating or range(len(example.arrays))
        return dict.fromkeys(indices, _parse_range(domain))
    option = "op.explore: domain"
    return {
        index: None if value is None else _parse_range(value)
        for key, value in domain.items()
        for index in example.require(option, parse_keys(option, key))
    }


def _parse_range(value: Any) -> Range:
    if isinstance(value, (tuple, list)) and len(value) == 2:
        low, high = (
            -math.inf if value[0] is None else value[0],
            math.inf if value[1] is None else value[1],
        )
        if isinstance(low, numbers.Real) and isinstance(high, numbers.Real) and low <= high:
            return float(low), float(high)
    raise UsageError(
        f"op.explore: a domain is (low, high), with None for an open end, not {value!r}."
    )
