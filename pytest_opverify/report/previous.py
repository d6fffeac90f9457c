"""Puts an earlier run's report out of the way, so that it cannot pass for this run's.

It waits beside its file as `NAME.previous` until this run has cases to show.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.files import MEGABYTE, copy_access
from pytest_opverify.report.model import Report, Run
from pytest_opverify.report.output import check_target, is_report, write_report

_NO_CASES = re.compile(rb'[\n,]"cases": ?\[\]')


class Previous:
    def __init__(self, paths: Sequence[Path], run: Run) -> None:
        """A report of `run` without any case takes the place of each. It raises nothing."""
        self._moved: dict[Path, Path] = {}
        for path in paths:
            with contextlib.suppress(OSError, UsageError):  # The run will refuse it in time.
                if is_report(path):
                    check_target(path)
                    self._set_aside(path, run)

    def _set_aside(self, path: Path, run: Run) -> None:
        target, aside = Path(os.path.realpath(path)), _aside(path)
        # A run that has died before its first case must not push out the report before it.
        is_empty = target.stat().st_size < MEGABYTE and _NO_CASES.search(target.read_bytes())
        if not is_empty and (is_report(aside) or not aside.exists()):
            os.replace(target, aside)
            self._moved[path] = aside
        write_report(Report([run], [], {}), [path])
        if path in self._moved:
            copy_access(aside, target)

    def restore(self) -> list[Path]:
        """Returns the paths that hold the earlier report again."""
        restored = []
        for path, aside in self._moved.items():
            with contextlib.suppress(OSError):
                os.replace(aside, os.path.realpath(path))
                restored.append(path)
        return restored

    def discard(self, paths: Sequence[Path]) -> None:
        for aside in filter(is_report, map(_aside, paths)):
            with contextlib.suppress(OSError):
                aside.unlink()


def _aside(path: Path) -> Path:
    return Path(f"{os.path.realpath(path)}.previous")
