"""A report: the results of one run or of several, and what is known about each run."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pytest_opverify.core.text import printable
from pytest_opverify.report.record import Result

State = Literal["running", "finished", "interrupted", "killed"]
UNCOLLECTED = "could not be collected"
"""How the error of a run ends that has lost a file of tests."""
Registry = Mapping[str, Sequence[str]]
"""The dtypes that a place declares for each kernel."""
Registries = Mapping[tuple[str, str], Registry]
"""By backend and kind of place."""


@dataclass(frozen=True)
class Run:
    state: State
    started: str
    seed: int
    command: str
    host: str
    versions: dict[str, str]
    seconds: float = 0
    exit_status: int | None = None
    errors: tuple[str, ...] = ()
    """What went wrong outside the cases."""
    stale: tuple[str, ...] = ()
    """The known failures that are out of date."""

    @property
    def title(self) -> str:
        return printable(f"the run of {self.started} on {self.host}")


@dataclass(frozen=True)
class Report:
    runs: Sequence[Run]
    results: Sequence[Result]
    registries: Registries


@dataclass
class Progress:
    """What is known of one run so far."""

    by_test: dict[Hashable, Sequence[Result]] = field(default_factory=dict)
    registries: dict[tuple[str, str], Registry] = field(default_factory=dict)
    errors: set[str] = field(default_factory=set)

    def take_in(self, news: Progress) -> None:
        self.by_test.update(news.by_test)
        self.registries.update(news.registries)
        self.errors.update(news.errors)

    @property
    def results(self) -> list[Result]:
        """In an order that does not depend on the workers."""
        found = [result for results in self.by_test.values() for result in results]
        return sorted(found, key=lambda result: (result.key, result.device, result.outcome))
