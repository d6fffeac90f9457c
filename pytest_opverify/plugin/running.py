"""A case from its set-up to its teardown: its run, and the values of its fixtures."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping

import pytest

from pytest_opverify.backends.foreign import to_host
from pytest_opverify.core.current import in_every_thread
from pytest_opverify.core.data import Gen
from pytest_opverify.core.dtypes import parse_dtype
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.run import CaseRun, Test
from pytest_opverify.core.scope import Scope
from pytest_opverify.core.tolerance import Tolerance, stated_tolerance
from pytest_opverify.op import Op
from pytest_opverify.plugin.collection import KNOWN_FAMILIES, RUNS, case_of, hooks_of, own_id
from pytest_opverify.plugin.hypotheses import current_example
from pytest_opverify.plugin.inspection import may_assert
from pytest_opverify.plugin.options import SELECTION
from pytest_opverify.plugin.run_options import RUN_OPTIONS
from pytest_opverify.plugin.verdicts import is_accepted

__tracebackhide__ = True


def begin(item: pytest.Item, run: CaseRun) -> None:
    """Put the run among those of the test."""
    options = item.config.stash[RUN_OPTIONS]
    run.kernels.is_on, run.keeps_calls = options.wants_details, bool(options.failures)
    item.stash.setdefault(RUNS, []).append(run)


class RunningCase:
    def __init__(self, item: pytest.Function, cleanup: contextlib.ExitStack) -> None:
        case = case_of(item)
        assert case is not None
        if KNOWN_FAMILIES in item.stash:
            case = dataclasses.replace(case, known=item.stash[KNOWN_FAMILIES])
        self.case = case
        assert case.dtype is not None
        self.dtype = case.dtype
        self.run = run = CaseRun(case)
        begin(item, run)
        self.place = run.place
        self._item = item
        self._cleanup = cleanup
        self._was_clean = False
        cleanup.callback(self._end)
        cleanup.enter_context(in_every_thread(run))
        cleanup.enter_context(self.place._backend.activate(self.place, case.mode))

    @functools.cached_property
    def gen(self) -> Gen:
        # Nothing here depends on the backend, place, mode, root directory or run order.
        item = self._item
        test = item.getmodpath().partition("[")[0]
        key = f"{item.path.name}::{test}{own_id(item)}"
        return Gen(self.dtype, item.config.stash[SELECTION].seed, key, current_example)

    @functools.cached_property
    def scope(self) -> Scope:
        scope = Scope(self.place, self.place._backend._new_store(self.place))
        self._cleanup.callback(scope._clear)
        return scope

    @functools.cached_property
    def op(self) -> Op | None:
        if self.case.kernel is None:
            return None
        reader = functools.partial(to_host, place=self.place)
        tolerance = self.case.oracle.tolerance or self._vendor_tolerance()
        return Op(self.run, self.gen, reader, tolerance)

    def _vendor_tolerance(self) -> Tolerance | None:
        if not self._item.config.hook.pytest_opverify_tolerance.get_hookimpls():
            return None  # Finding the hooks of one test is slow.
        hook = hooks_of(self._item).pytest_opverify_tolerance
        answer = hook(op=self.case.op, place=self.place, dtype=self.dtype)
        if answer is None:
            return None
        try:
            if not isinstance(answer, Mapping) or not answer.keys() <= {"rtol", "atol"}:
                raise UsageError("Return None, or a dict with the keys 'rtol' and 'atol'.")
            return stated_tolerance(answer.get("rtol"), answer.get("atol"))
        except UsageError as error:
            raise UsageError(f"pytest_opverify_tolerance returned {answer!r}. {error}") from None

    def conclude(self) -> None:
        item = self._item
        test = Test(
            is_generated="gen" in vars(self) and self.gen._was_called,
            may_assert=lambda: may_assert(item, self.place._backend.package),
            accepts=functools.partial(is_accepted, item, title=self.case.title),
        )
        self.run.verdict = self.run.outcome(test)
        self._was_clean = not (self.run.escapes.lost or self.run.escapes.caught)

    def _end(self) -> None:
        """pytest has already reported the pass, so only an error can take it back."""
        self.run.has_ended = True
        if self._was_clean and (problem := self.run.escapes.caught):
            text = f"a check disagreed after the test had returned: {problem}"
            pytest.fail(text, pytrace=False)

    def agrees_with(self, fixture: str, value: object) -> bool:
        """Whether a value that the test gets under one of our fixtures' names fits the id."""
        if fixture == "place":
            return value is self.place or value is self.place.native
        if fixture == "scope":
            ours = isinstance(value, Scope) and value.place is self.place
            return ours or value is self.scope.native
        try:
            return bool(parse_dtype(value) == self.dtype)
        except UsageError:
            return False
