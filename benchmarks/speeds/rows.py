"""One measurement beside its peer, and its target."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    work: str
    peer: str
    ours: float
    theirs: float
    most: float | None
    """The target, as the largest share of the peer's figure. None for a row that has none."""
    unit: str = "s"
    extra_mb: float | None = None
    most_extra_mb: float = math.inf

    @property
    def verdict(self) -> str:
        if self.most is None:
            return ""
        is_met = self.ours <= self.most * self.theirs and (self.extra_mb or 0) < self.most_extra_mb
        memory = f", {self.most_extra_mb:g} MB" if self.extra_mb is not None else ""
        return f"{_ratio(self.most, 'g')}{memory}: {'met' if is_met else 'MISSED'}"

    def __str__(self) -> str:
        extra = "" if self.extra_mb is None else f", {self.extra_mb:.1f} MB extra"
        cells = (
            self.work,
            self._figure(self.ours) + extra,
            f"{self.peer}: {self._figure(self.theirs)}",
            _ratio(self.ours / self.theirs, ".3g"),
            self.verdict,
        )
        return f"| {' | '.join(cells)} |"

    def _figure(self, value: float) -> str:
        if self.unit != "s":
            return f"{value:.0f} {self.unit}"
        scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
        return f"{value * scale:.3g} {unit}"


HEADING = "| Work | Ours | Peer | Ratio | Target |\n|---|---|---|---|---|"


def _ratio(share: float, form: str) -> str:
    return f"1/{1 / share:{form}}" if share < 0.75 else f"{share:{form}}"
