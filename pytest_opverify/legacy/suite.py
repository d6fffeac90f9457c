"""What the supplied modules know about the pytest run that imported them."""

from __future__ import annotations

import dataclasses
import functools
import unittest
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.names import PlaceName
from pytest_opverify.plugin.options import SELECTION, Selection
from pytest_opverify.plugin.workers.health import as_it_stands

if TYPE_CHECKING:
    from pytest_opverify.backends.installation import Installation
    from pytest_opverify.backends.paddle.registry import Registry
    from pytest_opverify.core.case import Case
    from pytest_opverify.legacy.imports import Replaced

__tracebackhide__ = True

BACKEND = "paddle"
# The old tests take no fixture, so this is the only way for their harness to find the run, from
# any thread. A run may start another inside itself.
SUITES: list[Suite] = []


class AbsentPlace(unittest.SkipTest, ValueError):
    """Also a ValueError, which is what Paddle raises and what a test may be ready for."""


class Suite:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.file: Path | None = None
        """The test file that is being imported or run."""
        self.hooks: Any = config.hook
        """Those of the file that is being imported."""
        self.operators: dict[type, str | None] = {}
        """Those of the marked classes whose markers name none."""
        self.obstructed: dict[str, Case] = {}
        """By the reason of their skip, which is all that unittest passes on."""
        self.replaced: Mapping[Path, Replaced] = {}
        """The project's own harness modules."""

    @property
    def selection(self) -> Selection:
        return self.config.stash[SELECTION]

    @functools.cached_property
    def installation(self) -> Installation:
        from pytest_opverify.plugin.backends import machine_of

        return machine_of(self.config, self.config.hook).by_name()[BACKEND]

    @property
    def registry(self) -> Registry:
        self.require_paddle()
        return self.installation.backend.registry  # type: ignore[attr-defined,no-any-return]

    def require_paddle(self) -> None:
        from pytest_opverify.core.case import Case

        if self.installation.obstacle is not None:
            self.skip(Case("", BACKEND, obstacle=self.installation.obstacle))

    def is_selected(self, name: PlaceName) -> bool:
        wanted = self.selection.places
        return not wanted or any(name.meet(other) for other in wanted.values)

    def case_at(self, name: PlaceName) -> Case:
        """A case of no operator yet, on the place that stands for `name` or with its obstacle."""
        from pytest_opverify.core.case import Case
        from pytest_opverify.plugin.expansion import placed

        selection = self.selection
        redirect = selection.redirect_of(name)
        case = Case("", BACKEND, str(dataclasses.replace(name, index=name.index or None)))
        case = dataclasses.replace(
            case, redirect=str(redirect or ""), allow_fallback=selection.allow_fallback
        )
        case = placed(case, redirect or name, self.installation, selection.worker)
        return as_it_stands(self.config, case)

    def note_obstacle(self, case: Case) -> str:
        self.obstructed[case.skip_reason] = case
        return case.skip_reason

    def skip(self, case: Case) -> NoReturn:
        raise AbsentPlace(self.note_obstacle(case))


def current_suite() -> Suite:
    if not SUITES:
        raise UsageError("this harness works only under pytest, with the plugin pytest_opverify.")
    return SUITES[-1]
