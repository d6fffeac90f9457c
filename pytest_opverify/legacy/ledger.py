"""What one old test has checked, by operator, place and dtype.

Such a test names these only as it runs, so this is where the selection flags meet it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import threading
import unittest
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import pytest

from pytest_opverify.core.backend import Place
from pytest_opverify.core.case import Case
from pytest_opverify.core.dtypes import DType, parse_dtype
from pytest_opverify.core.errors import UsageError, WrongPlaceError
from pytest_opverify.core.evidence import GRADIENT, Match
from pytest_opverify.core.names import EAGER, PlaceName, parse_place
from pytest_opverify.core.run import CaseRun, Test, current_run
from pytest_opverify.legacy.suite import BACKEND, Suite, current_suite
from pytest_opverify.plugin.collection import KNOWN_PLUGIN, case_of
from pytest_opverify.plugin.fixtures import begin
from pytest_opverify.plugin.marker import MARK
from pytest_opverify.plugin.results import announce, kernel_of, result_of
from pytest_opverify.plugin.runtest import is_accepted

__tracebackhide__ = True

T = TypeVar("T")

LEDGER = pytest.StashKey["Ledger | None"]()
"""That of the running test."""
# The routes switch Paddle's IR and prim, which belong to the whole process.
_TURN = threading.RLock()
SAME_KERNEL = "both gradients came from the same kernel"


# Paddle has no one way to say that a place lacks a kernel.
_NAMED = re.compile(
    r"kernel `(\w+)` is not registered|Operator \((\w+)\) does not have kernel"
    r"|no kernels which are registered in the (\w+) operator"
)
_ON_THE_CPU = {
    "float16": re.compile("float16 can only be used on"),
    # oneDNN has these kernels, but only for some processors and ranks.
    "bfloat16": re.compile("could not (create a primitive|construct a memory) descriptor"),
}


class NoKernel(Exception):
    """The place lacks the operator or its gradient, for these dtypes."""


def lack_in(error: Exception, case: Case, place: Place) -> NoKernel | None:
    if found := _NAMED.search(str(error)):
        kernel = next(filter(None, found.groups()))
        return NoKernel(f"{kernel} has no {case.dtype} kernel on {place.kind}")
    for dtype, pattern in _ON_THE_CPU.items():
        is_at_issue = dtype in str(error) or dtype == str(case.dtype)
        if place.kind == "cpu" and is_at_issue and pattern.search(str(error)):
            return NoKernel(f"{case.operator} has no {dtype} kernel on this cpu")
    return None


class OpTestRun(CaseRun):
    """The run of one operator, place and dtype."""

    has_failed = False
    """One of its checks raised, so a failure of the test is this case's."""
    modes: tuple[str, ...] = ()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Raises `NoKernel` where Paddle has none, or takes the CPU's in its place."""
        place = self.place
        try:
            with self.checking(), _TURN, contextlib.ExitStack() as stack:
                stack.enter_context(place._backend.activate(place, EAGER))
                stack.enter_context(place._watched())
                yield
        except WrongPlaceError:
            raise NoKernel("; ".join(self.fallbacks)) from None
        except (RuntimeError, ValueError) as error:
            if lack := lack_in(error, self.case, place):
                raise lack from None
            raise


class Ledger:
    def __init__(self, suite: Suite, item: pytest.Item) -> None:
        self._suite, self._item = suite, item
        case = case_of(item)
        self.declared = case if case and case.backend == BACKEND else None
        """The case that the test's id names, if it has one."""
        self.entries: dict[tuple[str, str, str], OpTestRun] = {}
        self.left_out = ""
        """The flag that ruled out a check."""
        self.absent: list[Case] = []
        self.idle = ""
        """Why the harness had nothing to do."""

    def check(
        self, place: Any, names: Sequence[str], dtype: DType, check: Callable[[OpTestRun], T]
    ) -> T | None:
        """Make one check of the operator `names[0]`, unless it is not selected or cannot run."""
        entry = self._entry(place, names, dtype)
        if entry is None:
            return None
        known: Any = self._item.config.pluginmanager.get_plugin(KNOWN_PLUGIN)
        if known is not None and (reason := known.skip_reason(self._item, entry.case)):
            entry.gap = ("skipped", reason)
            return None
        announce(self._item, entry.case)
        entry.attempts += 1
        try:
            with entry.active():
                return check(entry)
        except NoKernel as lack:
            # The test goes on, since its other checks may still fail.
            entry.gap = ("no kernel", str(lack))
            return None
        except Exception:
            entry.has_failed = True
            raise

    def compute(
        self, place: Any, names: Sequence[str], dtype: DType, run: Callable[[OpTestRun], T]
    ) -> T:
        """For a result that the test needs in order to go on."""
        from pytest_opverify.legacy.places import name_of

        name = name_of(place)
        if name.kind == "cpu" and not self._wants(name, place):
            # It serves as the reference for another place.
            spare = self._new_entry(self._of_operator(self._suite.case_at(name), names, dtype))
            try:
                with spare.active():
                    return run(spare)
            except NoKernel as lack:
                raise unittest.SkipTest(str(lack)) from None
        result = self.check(place, names, dtype, lambda entry: (run(entry),))
        if result is None:
            raise unittest.SkipTest(self.skip_reason)
        return result[0]

    def compared(self, found: Sequence[Match]) -> None:
        """The test has compared gradients by itself, most likely a device's with the CPU's."""
        entries = list(self.entries.values())
        for entry in ([e for e in entries if e.case.place_name != "cpu"] or entries)[-1:]:
            entry.agreed(found, GRADIENT)
            if len(entries) > 1 and all(other.place == entry.place for other in entries):
                entry.doubts.add(SAME_KERNEL)

    def present(self, names: Iterable[PlaceName]) -> list[Any]:
        """Paddle's places for those that are selected and can run. The others are noted."""
        from pytest_opverify.legacy.places import native_for

        places = []
        for name in names:
            case = self._suite.case_at(name)
            if not self._suite.is_selected(name):
                self.left_out = str(self._suite.selection.places)
            elif case.obstacle is not None:
                self.absent.append(case)
            else:
                places.append(native_for(name))
        return places

    def _wants(self, name: PlaceName, place: Any) -> bool:
        if self.declared is not None:
            return self._is_declared(name, place)
        return self._suite.is_selected(name)

    def _is_declared(self, name: PlaceName, place: Any) -> bool:
        case = self.declared
        assert case is not None and case.place is not None
        if hasattr(place, "_backend"):  # It is `self.place`.
            return True
        return name.meet(parse_place(case.place_name)) is not None

    def _entry(self, place: Any, names: Sequence[str], dtype: DType) -> OpTestRun | None:
        from pytest_opverify.legacy.places import name_of

        name, declared = name_of(place), self.declared
        is_own = declared is not None and self._is_declared(name, place)
        case = declared if declared and is_own else self._suite.case_at(name)
        case = self._of_operator(case, [*names, *filter(None, [case.operator])], dtype)
        if not is_own and (flag := self._ruled_out_by(case)):
            self.left_out = flag
            return None
        if case.obstacle is not None:
            self.absent.append(case)
            return None
        key = (case.operator, case.place_name, dtype.name)
        if key not in self.entries:
            self.entries[key] = self._new_entry(case)
        return self.entries[key]

    def _of_operator(self, case: Case, names: Sequence[str], dtype: DType) -> Case:
        return dataclasses.replace(
            case,
            operator=names[0],
            op=f"registry.{names[0]}",
            aliases=tuple(names[1:]),
            kernel=None,
            dtype=dtype,
            mode=self._modes[0] if self._modes else "",
        )

    def is_selected(self, case: Case) -> bool:
        """For a test that made no check. One that never got as far as a dtype counts as float32."""
        dtype = case.dtype or parse_dtype("float32")
        return not self._ruled_out_by(self._of_operator(case, [case.operator], dtype))

    @functools.cached_property
    def _modes(self) -> tuple[str, ...]:
        """Those of the routes to take, with the case's first. All, unless the user has chosen."""
        selection, every = self._suite.selection, self._suite.installation.backend.modes
        if self.declared is None:
            return tuple(filter(selection.allows_mode, every))
        is_chosen = selection.modes or names_its_modes(self._item)
        return (self.declared.mode,) if is_chosen else tuple(every)

    def _ruled_out_by(self, case: Case) -> str:
        selection, result = self._suite.selection, result_of(case, "not run")
        # The flags for these have already met the case in the test's id.
        settled = (selection.dtypes, selection.names) if self.declared else ()
        for chosen in (chosen for chosen in selection.filters if chosen not in settled):
            if not any(selection.fits(chosen, value, result) for value in chosen.values):
                return str(chosen)
        return ""

    @property
    def skip_reason(self) -> str:
        """Why the test, though nothing in it failed, is no pass."""
        gaps = [entry.gap[1] for entry in self.entries.values() if entry.gap]
        reasons = [*gaps, *map(self._suite.note_obstacle, self.absent)]
        if self.left_out and not (reasons or self.entries):
            return f"left out by {self.left_out}"
        own = self.declared.place_name if self.declared else ""
        places = [entry.case.place_name for entry in self.entries.values()]
        if own and places and own not in places:
            reasons.append(f"its id says {own}, but it checks only {places[0]}. Use self.place")
        return "; ".join(dict.fromkeys(reasons))

    def _new_entry(self, case: Case) -> OpTestRun:
        entry = OpTestRun(case, outer=current_run())
        entry.modes = self._modes
        begin(self._item, entry)
        assert case.dtype is not None
        entry.dtypes.add(case.dtype)  # It was read from the test's data.
        if entry.kernels.is_on:
            entry.kernels.calling(kernel_of(case))
        return entry

    def conclude(self) -> list[OpTestRun]:
        """Give each case its verdict, as far as the test has come."""
        for entry in self.entries.values():
            accepts = functools.partial(is_accepted, self._item, title=entry.case.title)
            entry.verdict = entry.outcome(Test(is_generated=True, is_old=True, accepts=accepts))
        return list(self.entries.values())


def names_its_modes(item: pytest.Item) -> bool:
    return any("modes" in mark.kwargs for mark in item.iter_markers(MARK))


def open_ledger() -> Ledger | None:
    return current_suite().config.stash.get(LEDGER, None)


def current_ledger() -> Ledger:
    ledger = open_ledger()
    if ledger is None:
        raise UsageError("OpTest checks an operator only inside a test, and not on import.")
    return ledger
