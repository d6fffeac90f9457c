"""The result of one case, and a report: the results of one run or of several."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict, get_args

from pytest_opverify.core.errors import printable
from pytest_opverify.core.names import title_of

_ATTRIBUTE = "opverify_results"
# The version of the library through which a backend reaches a device, and SYCL's index.
_ONE_OF_MANY = re.compile(r"(?<=through CuPy) \S+$|(?<=through dpnp) \S+$|:\d+(?= through dpnp)")

Outcome = Literal[
    "crashed",
    "timed out",
    "failed",
    "flaky",  # failed, and also passed
    "bad reference",  # failed, through no fault of the kernel
    "unfinished",  # set up, and never heard of again
    "verified",
    "redirected",  # would be verified, had it run on the place that was asked for
    "fell back",  # passed, but some of the work happened on another device
    "unchecked",  # passed, but we saw no comparison of the place's results in the case's dtype
    "uncompared",  # ran, and then skipped since there was nothing to compare with
    "no kernel",  # skipped, in a test that does not say which kernels exist
    "not implemented",  # skipped, since the device lacks a kernel that the catalog asks for
    "xfailed",
    "skipped",
    "empty",  # the marker expands to nothing here
    "absent",  # the place is
    "not installed",  # the backend's framework is
    "broken",  # the backend, its framework or its device raises
    "not run",  # the run ended before it
]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
FATAL = ("crashed", "timed out")
FAILING = (*FATAL, "failed", "flaky", "bad reference")
WRONG = (*FAILING, "xfailed")
"""Failures, known or not."""
PASSING = ("verified", "redirected", "fell back", "unchecked")
NOT_RUN = ("empty", "absent", "not installed", "broken", "not run")
ELSEWHERE = ("absent", "not installed")
"""Another machine may run it."""
NOT_THE_KERNELS = "the test is at fault, or it failed before it called the kernel"
RETRIED = "it failed, and did not when it was run again"
"""Two reasons of a failure."""
KNOWN_SKIP = "known failure: "
"""Begins the reason of a skip that `--op-expect` asks for."""
FALLS_BACK = "it falls back to the CPU: "
"""Begins the reason of a replayed call that is not implemented, where the CPU stands in."""
NOT_REBUILT = "it cannot be replayed: "
"""Begins the reason of a replayed call that is skipped."""
WORST_FIRST: tuple[str, ...] = (
    *(*FAILING, "unfinished", "xfailed", "fell back", "unchecked", "uncompared", "no kernel"),
    *("not implemented", "skipped", "broken", "not run", "redirected", "empty", "absent"),
    *("not installed", "verified"),
)


class Picture(TypedDict):
    """Where in one output the wrong elements lie."""

    output: str
    family: str
    shape: tuple[int, ...]
    wrong: int
    complete: bool
    rows: tuple[str, ...]
    """A digit for each block of elements: 0 where all are right, up to 9 where all are wrong."""


@dataclass(frozen=True)
class Result:
    """Plain values only, since it travels from xdist workers on the test report."""

    operator: str
    backend: str
    place: str
    redirect: str
    dtype: str
    mode: str
    outcome: Outcome
    reason: str
    ran: bool
    """The test's body ran to a pass or a failure."""
    device: tuple[str, ...] = ()
    """The fields of a `Device`, for a case that had one."""
    share: float | None = None
    """The largest share of its bound that an element used, in the comparisons that agreed."""
    ulp: float | None = None
    """The largest error of a result that agreed, in steps of its dtype at the expected value."""
    scaled_ulp: float | None = None
    """In steps at the output's largest value, which hardly depends on the data."""
    seconds: float | None = None
    aspects: tuple[tuple[str, str], ...] = ()
    """What it has shown of the forward, the edge cases and the gradient."""
    faults: tuple[tuple[str, str], ...] = ()
    """How it failed: the family of `op.explore`, if any, and the kind of error."""
    tries: tuple[tuple[int, int, int], ...] = ()
    """If it ran more than once: for each run its position, the failures and the tries."""
    is_known_flaky: bool = False
    weaknesses: tuple[str, ...] = ()
    """Why its pass proves nothing."""
    samples: tuple[tuple[str, int], ...] = ()
    """How many of the calls that `op.explore` derived were checked, and why the others were not."""
    overlooked: tuple[str, ...] = ()
    """What is amiss in an OpTest, though the old harness lets it pass."""
    routes: tuple[str, ...] = ()
    """The ways to the kernel on which an OpTest's checks ran."""
    unhonoured: tuple[str, ...] = ()
    """The switches of an OpTest that asked for a route in vain, each with the reason."""
    aliases: tuple[str, ...] = ()
    """The other names by which `--op-name` selects it."""
    differences: tuple[str, ...] = ()
    """How the backend is documented to depart from the usual meaning, which the case allows for."""
    recording: str = ""
    """The name of the file or corpus whose call it replays."""
    calls: int = 0
    """How often the recorded program made that call."""
    recorded: int = 0
    """All of that program's calls on this backend, whether the run has selected them or not."""
    id: str = ""
    """The test's node id."""
    kernels: tuple[str, ...] = ()
    """Those of the place's registry that it verified, or that its failure is blamed on."""
    families: tuple[str, ...] = ()
    """Those that `op.explore` checked."""
    failed_families: tuple[str, ...] = ()
    """Set only where nothing else has failed."""
    skipped_families: tuple[str, ...] = ()
    """Those that a known failure has turned off."""
    message: str = ""
    rerun: str = ""
    pictures: tuple[Picture, ...] = ()
    saved: tuple[str, ...] = ()
    """The names of its files under `--op-save-failures`."""
    run: int = 0
    """Its run's position in a merged report."""

    @property
    def key(self) -> tuple[str, ...]:
        """The same for a case in every run."""
        return (self.id, self.operator, self.backend, self.place, self.dtype, self.mode)

    @property
    def title(self) -> str:
        return title_of(
            self.operator, self.backend, self.place, self.redirect, self.dtype, self.mode
        )

    @property
    def model(self) -> str:
        return model_of(*self.device[:2]) if self.device else ""

    @property
    def site(self) -> Site:
        return (self.backend, self.place.partition(":")[0], self.model)

    @property
    def tally(self) -> str:
        """How often it failed, if it ran more than once and did."""
        failed, total = (sum(run[i] for run in self.tries) for i in (1, 2))
        return f"{failed} of {total}" if failed else ""

    @property
    def is_gradient_only(self) -> bool:
        """That is the one reason which a verified case can have."""
        return self.outcome == "verified" and bool(self.reason)

    @property
    def real_place(self) -> str:
        """Where it runs, with the device's index if that is known."""
        return self.device[0] if self.device else self.redirect or self.place


@functools.cache
def model_of(place: str, name: str) -> str:
    """A device's name, without what differs between two of a kind or after an upgrade."""
    index = re.escape(place.partition(":")[2] or "0")
    return re.sub(rf"(?<=[a-z]):{index}$", "", _ONE_OF_MANY.sub("", name))


def worst(results: Iterable[Result]) -> Result:
    return min(results, key=lambda r: (WORST_FIRST.index(r.outcome), -(r.share or 0), r.message))


def summed_up(results: Sequence[Result], tries: Iterable[tuple[int, int, int]]) -> Result:
    """One case's results on one device as one: the worst, which is flaky if another passed."""
    found, tries = worst(results), tuple(sorted(tries))
    failed, total = (sum(run[i] for run in tries) for i in (1, 2))
    if total < 2 and not results[1:]:
        return found
    errors: dict[str, Any] = {
        name: max((x for r in results if (x := getattr(r, name)) is not None), default=None)
        for name in ("ulp", "scaled_ulp")
    }
    is_flaky = found.outcome == "failed" and 0 < failed < total
    outcome = "flaky" if is_flaky else found.outcome
    return replace(found, outcome=outcome, tries=tries if total > 1 else (), **errors)


def tries_of(result: Result) -> tuple[tuple[int, int, int], ...]:
    is_try = result.outcome in (*WRONG, *PASSING)
    return result.tries or ((result.run, int(result.outcome in WRONG), 1),) * is_try


def attach(report: object, results: Sequence[Result]) -> None:
    """A test has several results where it goes through places or operators by itself."""
    # Plain values only: anything else aborts an xdist run.
    setattr(report, _ATTRIBUTE, [dict(vars(result)) for result in results])


def results_on(report: object) -> list[Result]:
    return [Result(**fields) for fields in getattr(report, _ATTRIBUTE, ())]


State = Literal["running", "finished", "interrupted", "killed"]
UNCOLLECTED = "could not be collected"
"""How the error of a run ends that has lost a file of tests."""
Registry = Mapping[str, Sequence[str]]
"""The dtypes that a place declares for each kernel."""
Site = tuple[str, str, str]
"""A backend, a kind of place, and a model of device."""
Registries = Mapping[Site, Registry]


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
    shard: tuple[int, ...] = ()
    """Under pytest-split: its group, and the number of groups."""

    @property
    def title(self) -> str:
        return printable(f"the run of {self.started.replace('T', ' ')} on {self.host}")


@dataclass(frozen=True)
class Report:
    runs: Sequence[Run]
    results: Sequence[Result]
    registries: Registries


@dataclass
class Progress:
    """What is known of one run so far."""

    by_test: dict[Hashable, Sequence[Result]] = field(default_factory=dict)
    registries: dict[Site, Registry] = field(default_factory=dict)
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
