"""Writes the reports and the saved failures."""

from __future__ import annotations

import dataclasses
import datetime
import importlib.metadata
import json
import platform
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.files import replace_file, require_writable
from pytest_opverify.core.text import counted
from pytest_opverify.plugin.gathering import Gathering
from pytest_opverify.plugin.options import SELECTION
from pytest_opverify.plugin.relay import Relay, Worker
from pytest_opverify.plugin.run_options import RUN_OPTIONS
from pytest_opverify.report.document import dumps, to_document
from pytest_opverify.report.keeper import Keeper
from pytest_opverify.report.model import Progress, Report, Run
from pytest_opverify.report.output import check_target, write_report
from pytest_opverify.report.record import Result
from pytest_opverify.report.terminal import Line


class Reporting:
    def __init__(self, config: pytest.Config, gathering: Gathering, relay: Relay) -> None:
        self._config, self._gathering = config, gathering
        self._options = options = config.stash[RUN_OPTIONS]
        self._saved: set[str] = set()
        self._unsaved: list[str] = []
        self._is_written = False
        self._refuse_bad_paths()
        self._start = time.monotonic()
        self._run = Run(
            state="running",
            started=datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
            seed=config.stash[SELECTION].seed,
            command=shlex.join(["pytest", *map(str, config.invocation_params.args)]),
            host=platform.node(),
            versions=_versions(),
        )
        self._keeper = keeper = Keeper(self._run, options.reports) if options.reports else None
        if keeper is not None:
            gathering.followers.append(keeper.tell)
            config.add_cleanup(keeper.dismiss)
        relay.listen("failure", self._save)
        relay.listen("unsaved", lambda _, problem: self._note_unsaved(problem))

    def _refuse_bad_paths(self) -> None:
        flag, folder = "--op-report", self._options.failures
        try:
            for path in self._options.reports:
                check_target(path)
            if folder is not None:
                flag = "--op-save-failures"
                require_writable(folder / "failure.npz")
        except UsageError as error:
            raise pytest.UsageError(f"{flag}: {error}") from None

    def _save(self, worker: Worker, message: tuple[str, bytes]) -> None:
        assert self._options.failures is not None
        path = self._options.failures / Path(message[0]).name
        try:
            replace_file(path, message[1])
            self._saved.add(path.name)
        except OSError as error:
            self._note_unsaved(f"cannot write {path}: {error.strerror}.")

    def _note_unsaved(self, problem: str) -> None:
        self._unsaved.append(problem)
        self._gathering.note(Progress(errors={problem}))

    def conclude(
        self, results: Sequence[Result], finished: bool, status: int, stale: Sequence[str]
    ) -> list[str]:
        """What went wrong."""
        progress, paths = self._gathering.progress, self._options.reports
        run = dataclasses.replace(
            self._run,
            state="finished" if finished else "interrupted",
            seconds=round(time.monotonic() - self._start, 2),
            exit_status=status,
            errors=tuple(sorted(progress.errors)),
            stale=tuple(stale),
        )
        report = Report([run], results, progress.registries)
        is_kept = self._keeper is None or self._keeper.finish(run)
        problems = [] if is_kept else write_report(report, paths)
        self._is_written = not problems
        hook = self._config.hook.pytest_opverify_results
        if hook.get_hookimpls():
            hook(config=self._config, report=json.loads(dumps(to_document(report))))
        return problems

    def lines(self) -> list[Line]:
        lines = [Line(problem, "red") for problem in self._unsaved]
        if self._saved:
            files = counted(len(self._saved), "failure")
            lines.append(Line(f"saved {files} in {self._options.failures}"))
        return (
            lines + [Line(f"report: {path}") for path in self._options.reports] * self._is_written
        )


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "pytest": pytest.__version__}
    for package in ("pytest-opverify", "numpy"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = "unknown"
    return versions
