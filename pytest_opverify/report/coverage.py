"""Which of the kernels that a place declares a check has verified."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_opverify.core.errors import printable, table
from pytest_opverify.core.names import ANY_DTYPE, BACKWARD, GRADIENT_FAMILIES, GRADIENT_SUFFIX
from pytest_opverify.report.record import KNOWN_SKIP, WRONG, Report, Result, Site
from pytest_opverify.report.support import shown_by
from pytest_opverify.report.terminal import Line, dtype_order

Standing = Literal["verified", "failing", "never"]

_NO_REGISTRY = "no case ran on a place that declares its kernels"


@dataclass(frozen=True)
class Count:
    verified: int
    declared: int

    @property
    def percent(self) -> float:
        """Rounded down, so that 100 means all."""
        return 1000 * self.verified // self.declared / 10 if self.declared else 0

    def __str__(self) -> str:
        return f"{self.verified}/{self.declared} ({self.percent:g}%)" if self.declared else "-"


@dataclass(frozen=True)
class Coverage:
    backend: str
    place: str
    model: str
    kernels: dict[str, dict[str, Standing]]
    """By name and dtype. Empty where the place has no registry."""
    is_one_of_several: bool
    """Its place has other models of device too."""

    @property
    def site(self) -> Site:
        return (self.backend, self.place, self.model)

    @property
    def title(self) -> str:
        return f"{self.backend} {self.where}"

    @property
    def where(self) -> str:
        return self.place + f" ({printable(self.model)})" * self.is_one_of_several

    def count(self, gradient: bool | None = None) -> Count:
        """Of the forward kernels, the gradients', or both."""
        standings = [
            standing
            for name, dtypes in self.kernels.items()
            if gradient in (None, name.endswith(GRADIENT_SUFFIX))
            for standing in dtypes.values()
        ]
        return Count(standings.count("verified"), len(standings))


def measure(report: Report) -> list[Coverage]:
    found: dict[Site, dict[tuple[str, str], Standing]] = defaultdict(dict)
    for result in (result for result in report.results if not result.redirect):
        own = found[result.site]
        dtypes = (result.dtype, ANY_DTYPE)
        for pair in itertools.product(result.kernels * (result.outcome == "verified"), dtypes):
            own.setdefault(pair, "verified")
        # One failure outweighs any number of passes.
        own.update(dict.fromkeys(itertools.product(_blamed(result), dtypes), "failing"))
    models = Counter(site[:2] for site in report.registries)
    return [
        Coverage(
            *where,
            {
                name: {
                    dtype: found[where].get((name, dtype), "never")
                    for dtype in sorted(dtypes, key=dtype_order)
                }
                for name, dtypes in sorted(registry.items())
            },
            models[where[:2]] > 1,
        )
        for where, registry in sorted(report.registries.items())
    ]


def _blamed(result: Result) -> Iterator[str]:
    """Also for a failure that is known, and is skipped."""
    if result.outcome in WRONG and result.outcome != "bad reference":
        yield from result.kernels
    elif result.reason.startswith(KNOWN_SKIP):
        yield from (k + GRADIENT_SUFFIX * (BACKWARD in shown_by(result)) for k in result.kernels)
    for is_gradient in {family in GRADIENT_FAMILIES for family in result.skipped_families}:
        yield from (
            k.removesuffix(GRADIENT_SUFFIX) + GRADIENT_SUFFIX * is_gradient for k in result.kernels
        )


def shortfalls(coverages: Sequence[Coverage], least: float) -> Iterator[str]:
    measured = [coverage for coverage in coverages if coverage.kernels]
    if not measured:
        yield f"kernel coverage cannot be held to {least:g}%: {_NO_REGISTRY}."
    for coverage in measured:
        count = coverage.count()
        if 100 * count.verified < round(least * count.declared, 6):
            yield f"kernel coverage of {coverage.title} is {count.percent:g}%, under {least:g}%."


def render(coverages: Sequence[Coverage], in_full: bool) -> Iterator[Line]:
    """`in_full` also names each pair that is not verified."""
    measured = [coverage for coverage in coverages if coverage.kernels]
    rows = [
        (c.backend, c.where, *(str(c.count(which)) for which in (False, True, None)))
        for c in measured
    ]
    if rows:
        heading = ("backend", "place", "forward", "gradient", "both")
        yield from map(Line, table([heading, *rows]))
    for coverage in coverages:
        where = coverage.title
        if not coverage.kernels:
            yield Line(f"{where} declares no kernels, so it has no coverage", "yellow")
        elif in_full:
            yield from _gaps(coverage, "failing", f"failing on {where}:", "red")
            yield from _gaps(coverage, "never", f"never verified on {where}:", "")
    if not coverages:
        yield Line(_NO_REGISTRY, "yellow")


def _gaps(coverage: Coverage, standing: Standing, heading: str, colour: str) -> Iterator[Line]:
    rows = [
        (f"  {printable(name)}", " ".join(lacking))
        for name, dtypes in coverage.kernels.items()
        if (lacking := [dtype for dtype, own in dtypes.items() if own == standing])
    ]
    if rows:
        yield from (Line(text, colour) for text in ("", heading, *table(rows)))
