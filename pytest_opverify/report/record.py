"""The result of one case."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

_FIRST, _OTHERS = "opverify_result", "opverify_other_results"

Outcome = Literal[
    "failed",
    "bad reference",  # failed, through no fault of the kernel
    "unfinished",  # set up, and never heard of again
    "verified",
    "redirected",  # would be verified, had it run on the place that was asked for
    "fell back",  # passed, but some of the work happened on another device
    "unchecked",  # passed, but we saw no comparison of the place's results in the case's dtype
    "uncompared",  # ran, and then skipped since there was nothing to compare with
    "no kernel",  # skipped, in a test that does not say which kernels exist
    "xfailed",
    "skipped",
    "empty",  # the marker expands to nothing here
    "absent",  # the place is
    "not installed",  # the backend's framework is
    "broken",  # the backend, its framework or its device raises
]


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
    weaknesses: tuple[str, ...] = ()
    """Why its pass proves nothing."""
    samples: tuple[tuple[str, int], ...] = ()
    """How many of the calls that `op.explore` derived were checked, and why the others were not."""
    overlooked: tuple[str, ...] = ()
    """What is amiss in an OpTest, though the old harness lets it pass."""
    aliases: tuple[str, ...] = ()
    """The other names by which `--op-name` selects it."""


def attach(report: object, results: Sequence[Result]) -> None:
    """A test has several results where it goes through places or operators by itself."""
    # Plain values only: anything else aborts an xdist run.
    setattr(report, _FIRST, asdict(results[0]))
    setattr(report, _OTHERS, [asdict(result) for result in results[1:]])


def results_on(report: object) -> list[Result]:
    found = [getattr(report, _FIRST, None), *getattr(report, _OTHERS, ())]
    return [Result(**fields) for fields in found if fields]
