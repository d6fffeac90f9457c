"""What one case did, and the outcome that follows from it.

The checks, the place and the backends write to a `CaseRun`, and `CaseRun.outcome` alone decides
what that is worth. A native test has one run. An old `OpTest` opens one for each operator, place
and dtype that it checks.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from pytest_opverify.core import current, progress
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.backend import Place
from pytest_opverify.core.case import Case
from pytest_opverify.core.dtypes import Array, DType
from pytest_opverify.core.errors import Unsupported, UsageError, WrongPlaceError, describe
from pytest_opverify.core.evidence import (
    GRADIENT,
    RESULT,
    Agreements,
    Escapes,
    Match,
    Origins,
    Weakness,
)
from pytest_opverify.core.names import (
    BACKWARD,
    EDGE_CASES,
    FORWARD,
    GRADIENT_FAMILIES,
    GRADIENT_SUFFIX,
    INCORRECT,
    LACKING,
    PARTIAL,
    SUPPORTED,
)
from pytest_opverify.core.trees import leaves

__tracebackhide__ = True


@dataclass
class KernelLog:
    """Which kernels of the place's registry a case has verified, or has found wrong."""

    is_on: bool = False
    """Coverage is measured. Otherwise nobody asks a backend for names."""
    current: str = ""
    """That of the last call, if it has a name in the registry."""
    verified: set[str] = field(default_factory=set)
    in_backward: bool = False
    _counts_gradient: bool = True

    def calling(self, name: str) -> None:
        if not self.in_backward:
            self.current = name

    def really_ran(self, names: Collection[str], helpers: Collection[str]) -> None:
        """A function need not run the kernel of its own name: `pow` has two."""
        if self.current and not self.in_backward and self.current not in names:
            others = set(names).difference(helpers)
            self.current = others.pop() if len(others) == 1 else ""

    def agreed(self, is_gradient: bool) -> None:
        if self.current and (self._counts_gradient or not is_gradient):
            self.verified.add(self.current + GRADIENT_SUFFIX if is_gradient else self.current)

    def suspect(self, is_gradient: bool = False) -> str:
        """The kernel to blame for a failure."""
        if not self.current or not self._counts_gradient:
            return ""
        return self.current + GRADIENT_SUFFIX if is_gradient or self.in_backward else self.current

    def differentiating(self, counts: bool = True) -> KernelLog:
        """A context for the backward. `counts` says that it is the registry's own."""
        self.in_backward, self._counts_gradient = True, counts
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # After a failure it stays as it is, and so points at the gradient's kernel.
        if error is None or isinstance(error, Unsupported):
            self.in_backward, self._counts_gradient = False, True


GRADIENT_ONLY = "only the gradient is verified, since no result was compared with a reference"
_ACCEPT = (
    "If that is meant, mark the test with "
    "@pytest.mark.filterwarnings('ignore::pytest_opverify.WeakTestWarning')."
)
_RANKS = (INCORRECT, PARTIAL, SUPPORTED)
_NEVER_RUN = "the test asks for `op` and never runs it. Call op.check."

Skip = Literal["uncompared", "no kernel", "not implemented", "skipped"]


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["verified", "redirected", "fell back", "unchecked", "failed"] | Skip
    reason: str = ""
    weaknesses: tuple[str, ...] = ()
    """Why some of a pass proves nothing."""
    cause: BaseException | None = None
    """The error behind a failure. Without one, the test is at fault and not the kernel."""

    @property
    def is_skip(self) -> bool:
        return self.outcome in get_args(Skip)


@dataclass(frozen=True)
class Test:
    """What is known of the test that makes a run."""

    is_generated: bool = False
    """Its data is random, and so was not chosen to give a constant."""
    is_old: bool = False
    """It was written for a harness that let a weak test pass, so that does not fail it here."""
    may_assert: Callable[[], bool] = lambda: True
    accepts: Callable[[str], bool] = lambda weakness: False


class CaseRun:
    """The record of one case's calls, comparisons, errors and fallbacks."""

    def __init__(
        self, case: Case, place: Place | None = None, *, outer: CaseRun | None = None
    ) -> None:
        """`place` stands in for the case's. `outer` is the run of a test that opens several."""
        self.case = case
        self.place: Place = place or case.place  # type: ignore[assignment]
        if place is None and case.allow_tf32:
            self.place = dataclasses.replace(self.place, allow_tf32=True)
        self.has_op = False
        self.has_ended = False
        self.verdict: Verdict | None = None
        """Set once the test has returned."""
        self.attempts = 0
        """Calls of the kernel that began."""
        self.calls = 0
        """Those that returned."""
        self.dtypes: set[DType] = set()
        """Every dtype that went to the place or came back from it."""
        self.origins = Origins()
        self.agreements = {RESULT: Agreements(), GRADIENT: Agreements()}
        self.escapes: Escapes = Escapes(outer.escapes if outer else None)
        self.uncounted: list[str] = []
        """Why comparisons that agreed say nothing about the kernel."""
        self.mendable: list[str] = []
        """Why checks gave no verdict, where the author can change that. With the way out."""
        self.gap: tuple[Skip, str] | None = None
        """Why a check has no verdict by nature."""
        self.fallbacks: list[str] = []
        self.doubts: set[str] = set()
        """Why nothing shows, so far, that the case ran on its place and in its mode."""
        self.overlooked: list[str] = []
        """What is amiss in an old test, though its own harness lets it pass."""
        self.routes: set[str] = set()
        """The ways to the kernel on which an old test's checks have run."""
        self.unhonoured: set[str] = set()
        """The switches of an old test that asked for a route in vain, each with the reason."""
        self.samples: Counter[str] = Counter()
        """What `op.explore` made of the calls that it derived."""
        self.checked_families: set[str] = set()
        self.faults: dict[tuple[str, str], bool] = {}
        """By family and kind of error: whether the failure of those samples is a known one."""
        self.lacking_families: set[str] = set()
        """Those with a sample for which the place lacks a kernel."""
        self.errors: dict[str, float] = {}
        """The largest of a result, as the `ulp` and the `scaled_ulp` of a `Result`."""
        self.trail: Callable[[CaseRun, Any], contextlib.AbstractContextManager[object]] = (
            lambda run, call: contextlib.nullcontext()
        )
        """Notes a call for as long as it runs, in case the process dies."""
        self.kernels = KernelLog()
        self.keeps_calls = False
        self.last_call: Arguments | None = None
        """With `keeps_calls`, the inputs to save beside a failure that does not know its own."""
        self.last_slots: dict[str, Any] | None = None
        """For an old test, how `last_call` fills the operator's slots."""
        self.used_a_scope = False
        self._open_checks: list[None] = []

    # What the place and the scope tell.

    def is_tensor(self, value: object) -> bool:
        return self.place is not None and self.place._backend.is_tensor(value)

    def sent(self, array: Array) -> None:
        self.dtypes.add(array.dtype)

    def read(self, array: Array, name: str = "", is_shown: bool = True) -> None:
        """This array came from the place, or its variable `name`. Unless shown, only we have it."""
        self.dtypes.add(array.dtype)
        self.origins.add_read(array, name, not self.has_op, is_shown)

    def computed(self, result: object, dtypes: Iterable[DType], inputs: object = ()) -> None:
        """The test has this result from the kernel, which was given data of these dtypes."""
        if self.case.dtype is not None and self.case.dtype in {*dtypes, *dtypes_in(result)}:
            self.origins.add_result(result, inputs)

    def fell_back(self, what: str, is_stray: bool = False) -> None:
        if what not in self.fallbacks:
            self.fallbacks.append(what)
        if not self.case.allow_fallback:
            error = WrongPlaceError(
                f"{self.case.title} fell back: {what}. To accept that, unverified, "
                "set op_case(allow_fallback=True) or the ini key op_allow_fallback."
            )
            error.lack = "" if is_stray else what
            raise error

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For work that counts for nothing, and may fall back."""
        with CaseRun(dataclasses.replace(self.case, allow_fallback=True), self.place).in_force():
            yield

    # What the checks tell.

    def in_force(self) -> contextlib.AbstractContextManager[None]:
        """Make this the current run of this thread."""
        return current.in_this_thread(self)

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Around whatever the test asks of us, so that no error of it goes unseen."""
        if self.has_ended:
            raise UsageError(
                f"{self.case.title}: the case has ended, so this check would count for nothing. "
                "Wait for your threads before the test returns."
            )
        self._open_checks.append(None)
        try:
            with self.in_force(), progress.timed(self.case.title):
                yield
        except Exception as error:
            is_fallback = isinstance(error, WrongPlaceError) and bool(self.fallbacks)
            self.escapes.add(error, may_disagree=not is_fallback)
            raise
        finally:
            self._open_checks.pop()

    def agreed(
        self, matches: Sequence[Match], kind: str = RESULT, *, is_derived: bool = False
    ) -> None:
        """A check of the kernel's results agreed. `is_derived` says that we chose its data."""
        if self.agreements[kind].add(matches, is_derived) and not is_derived:
            self.kernels.agreed(kind == GRADIENT)

    def is_in_dtype(self, *trees: Any) -> bool:
        """Whether a call with these arguments and results is one in the case's dtype."""
        if self.case.dtype in dtypes_in(trees):
            return True
        self.discount(f"the calls that were checked had no {self.case.dtype} data")
        return False

    def discount(self, reason: str) -> None:
        if reason not in self.uncounted:
            self.uncounted.append(reason)

    def overlook(self, problem: str) -> None:
        if problem not in self.overlooked:
            self.overlooked.append(problem)

    @property
    def share(self) -> float | None:
        """The largest share of its bound that any element used."""
        shares = [kind.share for kind in self.agreements.values() if kind.share is not None]
        return max(shares, default=None)

    @property
    def failed_families(self) -> set[str]:
        return {family for family, _ in self.faults}

    def aspects(self, ending: str) -> dict[str, str]:
        """For the support table. `ending` is the standing of a check that raised, if one did."""
        right, wrong = self.checked_families - self.failed_families, self.failed_families
        missing = self.lacking_families | (self.case.known.skipped if self.samples else set())
        has_result, has_gradient = (bool(self.agreements[k].count) for k in (RESULT, GRADIENT))
        backward = set(GRADIENT_FAMILIES)
        found = {FORWARD: SUPPORTED} if has_result else {}
        for aspect, is_right, own in (
            (EDGE_CASES, right - backward, (wrong | missing) - backward),
            (BACKWARD, has_gradient, (wrong | missing) & backward),
        ):
            if is_right:
                found[aspect] = PARTIAL if own else SUPPORTED
            elif own & wrong:
                found[aspect] = INCORRECT
        if self.doubts:
            found.clear()
        if ending:
            aspect = BACKWARD if self.kernels.in_backward else FORWARD
            is_begun = aspect in found
            if aspect == FORWARD:  # The test has ended before it had tried all the rest.
                found = {
                    name: min(standing, PARTIAL, key=_RANKS.index)
                    for name, standing in found.items()
                }
            found[aspect] = PARTIAL if ending == LACKING and is_begun else ending
        return found

    # The verdict.

    def outcome(self, test: Test) -> Verdict:
        """Of a case whose test raised nothing. docs/running.md has these rules as a table."""
        if lost := self.escapes.lost:
            problem = str(lost) if isinstance(lost, AssertionError) else describe(lost)
            text = "a check failed in another thread, task or process, and the test never saw it"
            return Verdict("failed", f"{text}: {problem}", cause=lost)
        if self.gap and self.gap[0] == LACKING:
            return Verdict(*self.gap)
        weak = [found for found in self._weaknesses(test) if not test.accepts(found.text)]
        weaknesses = tuple(found.text for found in weak)
        if faults := list(self._faults(test)):
            return Verdict("failed", "\n".join(faults))
        if not test.is_old and (fatal := [found.text for found in weak if found.is_fatal]):
            return Verdict("failed", "\n".join([*fatal, _ACCEPT]), weaknesses)

        if caught := self.escapes.caught:
            reason = f"a check disagreed, and the test caught the error: {caught}"
            return Verdict("unchecked", reason, weaknesses)
        if self.gap:
            return Verdict(*self.gap, weaknesses)
        if self.fallbacks:
            return Verdict("fell back", "; ".join(self.fallbacks), weaknesses)
        if (reasons := self._reservations(weak)) is not None:
            return Verdict("unchecked", "; ".join(reasons), weaknesses)
        reason = "" if self.agreements[RESULT].count else GRADIENT_ONLY
        return Verdict("redirected" if self.case.redirect else "verified", reason, weaknesses)

    def _faults(self, test: Test) -> Iterator[str]:
        """Why there is no verdict, where the author can mend that."""
        if self._open_checks:
            yield "a check was still running when the test returned. Wait for its thread."
            return
        yield from dict.fromkeys(self.mendable)
        if self.calls and self.case.dtype not in self.dtypes:
            seen = ", ".join(sorted(map(str, self.dtypes))) or "no array"
            yield (
                f"the operator saw {seen}, and never {self.case.dtype}. Make the data with `gen` "
                "or the `dtype` fixture, or narrow op_case(dtypes=...)."
            )
        elif (self.calls or self.origins.has_reads) and self._is_idle and not test.may_assert():
            yield "nothing was compared. Call op.check, or assert_close on the result."

    @property
    def _is_idle(self) -> bool:
        """Whether the test has made no check of ours."""
        has_agreed = any(kind.share is not None for kind in self.agreements.values())
        return not (has_agreed or self.uncounted or self.mendable or self.gap or self.escapes)

    def _weaknesses(self, test: Test) -> Iterator[Weakness]:
        if self.has_op and not self.attempts and not self.escapes:
            yield Weakness(_NEVER_RUN, is_fatal=self._is_idle and not test.may_assert())
        for kind, agreements in self.agreements.items():
            yield from agreements.weaknesses(kind, test.is_generated, test.is_old)

    def _reservations(self, weak: Sequence[Weakness]) -> list[str] | None:
        """Why a pass is not verified. None if it is, and empty if nothing was compared."""
        kinds = self.agreements.values()
        reasons = [*sorted(self.doubts), *(found.cause for found in weak if found.spoils)]
        if self.overlooked:
            reasons.append("the old harness overlooks a flaw of the test")
        if self.failed_families:
            reasons.append("op.explore found known failures")
        if any(kind.is_loose for kind in kinds) and not any(found.spoils for found in weak):
            reasons.append("its tolerance is as large as the values")
        if any(kind.count for kind in kinds) and self.case.dtype in self.dtypes:
            return reasons or None
        if any(kind.share is not None for kind in kinds) and self.case.dtype in self.dtypes:
            reasons.append("its results were empty, and none was stated with op.check(expect=...)")
        return [*reasons, *self.uncounted]


def current_run() -> CaseRun:
    """Outside a case, one that nobody reads."""
    run = current.current()
    return run if isinstance(run, CaseRun) else CaseRun(Case(""))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: current_run().escapes.before_fork())


def dtypes_in(tree: Any) -> set[DType]:
    return {leaf.dtype for leaf in leaves(tree) if isinstance(leaf, (np.ndarray, np.generic))}
