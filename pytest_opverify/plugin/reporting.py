"""`--op-report` and `--op-save-failures`: has the reports and the saved failures written."""

from __future__ import annotations

import dataclasses
import datetime
import importlib.metadata
import json
import os
import platform
import shlex
import time
from argparse import Namespace
from pathlib import Path

import pytest

from pytest_opverify.core.errors import UsageError, counted
from pytest_opverify.core.files import replace_file, require_writable
from pytest_opverify.plugin.options import _CHOICES, RUN_OPTIONS, privacy_of, shard_of
from pytest_opverify.plugin.session import Ending, Gathering
from pytest_opverify.plugin.workers.channel import Relay, Worker
from pytest_opverify.report.document import dumps, to_document
from pytest_opverify.report.output import Keeper, Previous, check_target, write_report
from pytest_opverify.report.privacy import Privacy
from pytest_opverify.report.record import Progress, Report, Run
from pytest_opverify.report.terminal import Line

_PREVIOUS = pytest.StashKey[Previous]()


class Reporting:
    def __init__(self, config: pytest.Config, gathering: Gathering, relay: Relay) -> None:
        self._config, self._gathering = config, gathering
        self._options = options = config.stash[RUN_OPTIONS]
        self._saved: set[str] = set()
        self._unsaved: list[str] = []
        self._is_written = False
        self._refuse_bad_paths()
        self._start = time.monotonic()
        self._privacy = privacy = privacy_of(config)
        self._run = new_run(config, config.option, privacy)
        self._previous = set_reports_aside(config, config.option)
        self._kept: list[Path] = []
        self._keeper = keeper = Keeper(self._run, options.reports) if options.reports else None
        if keeper is not None:
            gathering.followers.append(lambda news: keeper.tell(self._shared(news)))
            config.add_cleanup(keeper.dismiss)
        relay.listen("failure", self._save)
        relay.listen("unsaved", lambda _, problem: self._note_unsaved(problem))

    def _shared(self, news: Progress) -> Progress:
        """As it may go into a file."""
        private = self._privacy
        shared = Progress({}, news.registries, set(map(private.text, news.errors)))
        shared.by_test.update(
            (k, list(map(private.result, own))) for k, own in news.by_test.items()
        )
        return shared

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

    def close(self, ending: Ending) -> list[str]:
        self._gathering.note(Progress(errors=set(ending.errors)))
        progress, paths = self._shared(self._gathering.progress), self._options.reports
        run = dataclasses.replace(
            self._run,
            state="finished" if ending.is_finished else "interrupted",
            seconds=round(time.monotonic() - self._start, 2),
            exit_status=ending.status,
            errors=tuple(sorted(progress.errors)),
            stale=tuple(map(self._privacy.text, ending.stale)),
        )
        report = Report([run], progress.results, progress.registries)
        is_kept = self._keeper is None or self._keeper.finish(run)
        problems = [] if is_kept else write_report(report, paths)
        self._is_written = not problems
        if report.results and self._is_written:
            self._previous.discard(paths)
        elif ending.is_finished and not (report.results or run.errors):
            self._kept = self._previous.restore()  # As after a `-k` that fits no test.
        hook = self._config.hook.pytest_opverify_results
        if hook.get_hookimpls():
            hook(config=self._config, report=json.loads(dumps(to_document(report))))
        return problems

    def lines(self) -> list[Line]:
        lines = [Line(problem, "red") for problem in self._unsaved]
        if self._saved:
            files = counted(len(self._saved), "failure")
            lines.append(Line(f"saved {files} in {self._options.failures}"))
        for path in self._options.reports if self._is_written else ():
            note = " is the earlier one, since this run had no case" if path in self._kept else ""
            lines.append(Line(f"report: {path}{note}"))
        return lines


def set_reports_aside(config: pytest.Config, options: Namespace) -> Previous:
    """As early as can be, since a `conftest.py` may end the run. Later calls change nothing."""
    if _PREVIOUS not in config.stash:
        start, run = config.invocation_params.dir, new_run(config, options, privacy_of(config))
        paths = [start / os.path.expanduser(text) for text in options.op_report or ()]
        config.stash[_PREVIOUS] = Previous(paths, run)
    return config.stash[_PREVIOUS]


def new_run(config: pytest.Config, options: Namespace, privacy: Privacy) -> Run:
    """Its command has the paths of the tests, the flags that choose among them, and ours."""
    # Not from `options`: before a conftest has declared a flag, its value passes for a path.
    words = ["pytest", *map(str, getattr(config.option, "file_or_dir", None) or ())]
    for name, value in vars(options).items():
        flag = _CHOICES.get(name) or (
            f"--{name.replace('_', '-')}" if name.startswith("op_") else ""
        )
        for one in (value if isinstance(value, list) else [value]) if flag else ():
            if one is True:
                words.append(flag)
            elif one or isinstance(one, float):
                words += [flag, str(one)] if name in _CHOICES else [f"{flag}={one}"]
    return Run(
        state="running",
        started=datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        seed=options.op_seed,
        command=shlex.join(map(privacy.text, words)),
        host=platform.node(),
        versions=_versions(),
        shard=shard_of(options),
    )


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "pytest": pytest.__version__}
    for package in ("pytest-opverify", "numpy"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = "unknown"
    return versions
