"""A case from its set-up to its teardown, and what its pass is worth."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping

import pytest

from pytest_opverify.assertion import reporting_to
from pytest_opverify.backends.foreign import to_host
from pytest_opverify.core.data import Gen
from pytest_opverify.core.dtypes import parse_dtype
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.evidence import Evidence
from pytest_opverify.core.kernel_log import KernelLog
from pytest_opverify.core.scope import Scope
from pytest_opverify.core.tolerance import Tolerance, stated_tolerance
from pytest_opverify.op import Op
from pytest_opverify.plugin.collection import KNOWN_FAMILIES, case_of, hooks_of, own_id
from pytest_opverify.plugin.options import SELECTION
from pytest_opverify.plugin.run_options import RUN_OPTIONS

__tracebackhide__ = True


def new_evidence(config: pytest.Config) -> Evidence:
    options = config.stash[RUN_OPTIONS]
    return Evidence(kernels=KernelLog(options.wants_details), keeps_calls=bool(options.failures))


class RunningCase:
    def __init__(self, item: pytest.Function, cleanup: contextlib.ExitStack) -> None:
        case = case_of(item)
        assert case is not None
        if KNOWN_FAMILIES in item.stash:
            case = dataclasses.replace(case, known=item.stash[KNOWN_FAMILIES])
        self.case = case
        assert case.dtype is not None
        self.dtype = case.dtype
        self.evidence = new_evidence(item.config)
        self.place = case.place_with(self.evidence)
        self._item = item
        self._cleanup = cleanup
        cleanup.enter_context(self.place._backend.activate(self.place, case.mode))
        cleanup.enter_context(reporting_to(self.place, case.title))

    @functools.cached_property
    def gen(self) -> Gen:
        # Nothing here depends on the backend, place, mode, root directory or run order.
        item = self._item
        test = item.getmodpath().partition("[")[0]
        key = f"{item.path.name}::{test}{own_id(item)}"
        return Gen(self.dtype, item.config.stash[SELECTION].seed, key)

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
        return Op(self.case, self.place, self.gen, reader, tolerance)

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

    @property
    def weaknesses(self) -> list[str]:
        """Why the test, though it passed, would pass for a wrong kernel too."""
        found = [
            f"the stated tolerance ({tolerance}) is as large as the values. Tighten it, or leave "
            "it out."
            for tolerance in sorted(self.evidence.loose)
        ]
        is_generated = "gen" in vars(self) and self.gen._was_called
        if is_generated and not found:
            found += [
                f"a {kind} of all zeros would have passed. Choose data on which it would not, as "
                "with gen(low=, high=)."
                for kind, passes in self.evidence.zeros_pass.items()
                if passes
            ]
        if vars(self).get("op") is not None and not vars(self)["op"]._was_called:
            found.append("the test asks for `op` and never runs it. Call op.check.")
        return found + self.evidence.weaknesses

    @property
    def used_its_dtype(self) -> bool:
        return self.dtype in self.evidence.dtypes

    @property
    def is_verified(self) -> bool:
        """Whether what the test did, had it passed, shows that the kernel is right."""
        ignored_op = vars(self).get("op") is not None and not self.evidence.calls
        compared = self.evidence.comparisons > 0 and self.used_its_dtype
        return compared and not (ignored_op or self.evidence.doubts)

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
