"""The hooks behind `--op-legacy`. Without the flag, nothing in this package is imported."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_opverify.legacy import collecting, isolation, renames
from pytest_opverify.legacy.imports import Finder
from pytest_opverify.legacy.suite import SUITES, Suite
from pytest_opverify.legacy.verdicts import Verdicts
from pytest_opverify.plugin.header import NOTES

if TYPE_CHECKING:
    from pytest_opverify.legacy.settings import Importing, Modes

__tracebackhide__ = True


class Legacy:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._suite = Suite(config)
        self._finder = Finder(self._suite.require_paddle, self._patch_paddle)
        self._patch = pytest.MonkeyPatch()
        self._modes: Modes | None = None
        """Set once Paddle has been imported, which we leave to the tests."""
        self._file: Path | None = None
        self._importing: Importing | None = None
        self._files = config.stash.setdefault(isolation.FILES, {})

        undo = contextlib.ExitStack()
        config.add_cleanup(undo.close)
        SUITES.append(self._suite)
        undo.callback(SUITES.remove, self._suite)
        undo.callback(self._patch.undo)
        undo.callback(self._finder.remove)
        sys.meta_path.insert(0, self._finder)
        if sys.modules.get("paddle") is not None:
            self._patch_paddle()

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        # Last, so that its wrappers lie outside those of the cases.
        config.pluginmanager.register(Verdicts(self._suite))
        config.pluginmanager.register(isolation)
        config.pluginmanager.register(collecting)

    def _patch_paddle(self) -> None:
        import paddle

        if self._modes is not None or paddle.__version__.startswith(("1.", "2.")):
            return
        from pytest_opverify.legacy import places, settings

        places.patch_places(self._patch)
        for old, new in renames.MODULES.items():
            self._patch.setitem(vars(paddle), old.removeprefix("paddle."), sys.modules[new])
        self._modes = settings.Modes(self._patch)
        self._begin_file()

    def _begin_file(self) -> None:
        if self._modes is not None and self._file is not None:
            from pytest_opverify.legacy import settings

            is_old = renames.OLD_IR.search(self._file.read_bytes())
            self._importing = settings.Importing(settings.OLD_IR if is_old else {})

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        if not isinstance(collector, pytest.Module):
            return (yield)
        self._finder.withdraw()
        self._file, self._suite.hooks = collector.path, collector.ihook
        self._begin_file()
        module = None
        try:
            report = yield
            module = collector.obj if report.passed else None
            if report.failed and self._finder.notes:
                # A name may be missing only because our module has replaced a broken one.
                report.sections.append(("modules of the harness", "\n".join(self._finder.notes)))
            return report
        finally:
            importing, self._importing, self._file = self._importing, None, None
            if importing is not None and self._modes is not None:
                eager = self._modes.of(module) if module else None
                self._files[collector.path] = importing.finish(eager)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        self._config.stash.setdefault(NOTES, []).extend(self._finder.notes)
