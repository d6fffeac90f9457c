"""After the run: says which known failures are out of date, and updates their file on request."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import importlib.util
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.files import locked, require_writable
from pytest_opverify.core.text import counted
from pytest_opverify.plugin.collection import KNOWN_PLUGIN
from pytest_opverify.plugin.command_line import privacy_of
from pytest_opverify.plugin.known import expectations_of, read_sources
from pytest_opverify.plugin.options import SELECTION, Filter
from pytest_opverify.plugin.run_options import RUN_OPTIONS
from pytest_opverify.report.expectations.entries import Entry, Expectations
from pytest_opverify.report.expectations.reading import Source
from pytest_opverify.report.expectations.sources import Sources
from pytest_opverify.report.expectations.staleness import Extent, Stale, find_stale
from pytest_opverify.report.record import Result
from pytest_opverify.report.terminal import Line

_MOST_LISTED = 20


class Upkeep:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._options = config, config.stash[RUN_OPTIONS]
        self._edits = self._options.writes_entries or self._options.prunes_entries
        self.stale: list[Stale] = []
        self._pruned: list[Stale] = []
        self._added = 0
        known: Any = config.pluginmanager.get_plugin(KNOWN_PLUGIN)
        self._at_the_start = set(map(_identity, known.entries))
        if self._edits:
            if importlib.util.find_spec("tomlkit") is None:
                raise pytest.UsageError(
                    "changing a file of known failures needs tomlkit. Install it with: "
                    'pip install "pytest-opverify[expect]"'
                )
            try:
                require_writable(self._options.expect[-1])
            except UsageError as error:
                raise pytest.UsageError(f"--op-expect: {error}") from None

    def conclude(
        self, results: Sequence[Result], gaps: Sequence[str], collected: Collection[str]
    ) -> list[str]:
        """What went wrong."""
        path = self._options.expect[-1]
        try:
            # Another run may be at the same file, or have changed it since this one began.
            with locked(path) if self._edits else contextlib.nullcontext():
                sources = read_sources(self._config)
                known = expectations_of(sources)
                found = find_stale(known, results, _extent(self._config, gaps))
                on_disk = _sources(self._config, collected)
                self.stale = [self._with_doubt(stale, on_disk) for stale in found]
                if self._edits:
                    self._edit(sources[-1], known, results)
        except UsageError as error:
            return [f"--op-expect: {error}"]
        except OSError as error:
            return [f"cannot write {self._options.expect[-1]}: {error.strerror}."]
        return []

    def _with_doubt(self, stale: Stale, on_disk: Sources) -> Stale:
        """What the run alone cannot tell."""
        if stale.doubt or not self._options.prunes_entries:
            return stale
        ids = stale.entry.written.get("id", ())
        if stale.value and stale.value[0] == "id":
            ids = (ids[stale.value[1]],)
        is_new = _identity(stale.entry) not in self._at_the_start
        doubt = "it was added during the run" if is_new else on_disk.doubt(ids)
        return dataclasses.replace(stale, doubt=doubt)

    def _edit(self, source: Source, known: Expectations, results: Sequence[Result]) -> None:
        from pytest_opverify.report.expectations import editing

        options, path = self._options, self._options.expect[-1]
        certain = [s for s in self.stale if s.entry.file == source.name and not s.doubt]
        pruned = certain if options.prunes_entries else []
        added = (
            editing.new_entries(known, results, privacy_of(self._config))
            if options.writes_entries
            else []
        )
        if pruned or added:
            editing.write(path, editing.edited(source, pruned, added))
        self._pruned, self._added = pruned, len(added)

    def lines(self) -> list[Line]:
        lines, pruned = [], set(self._pruned)
        for stale in self.stale:
            kept = f"; kept, as {stale.doubt}" * bool(self._options.prunes_entries and stale.doubt)
            fate = "; removed" if stale in pruned else kept
            lines.append(Line(f"known failure {stale}{fate}", "yellow"))
        if len(lines) > _MOST_LISTED and self._config.getoption("verbose", 0) < 1:
            more = f"and {len(lines) - _MOST_LISTED} more stale known failures, which -v lists"
            lines[_MOST_LISTED:] = [Line(more, "yellow")]
        if self._options.writes_entries:
            entries = counted(self._added, "entry", "entries")
            lines.append(Line(f"added {entries} to {self._options.expect[-1]}"))
        return lines


def _identity(entry: Entry) -> tuple[object, ...]:
    return (entry.action, *entry.written.items())


def _sources(config: pytest.Config, collected: Collection[str]) -> Sources:
    root, ini = config.rootpath, config.getini
    folders = [
        folder
        for pattern in ini("testpaths")
        for folder in glob.glob(pattern, root_dir=root, recursive=True)
    ]
    return Sources(
        root,
        [root / folder for folder in folders] or [root],
        ini("python_files"),
        ini("norecursedirs"),
        collected,
    )


def _extent(config: pytest.Config, gaps: Sequence[str]) -> Extent:
    selection = config.stash[SELECTION]

    def allows_dtype(value: Any) -> bool:
        wanted = selection.dtypes.values
        if isinstance(value, str):
            return any(isinstance(group, str) and group in (value, "all") for group in wanted)
        return selection.allows_dtype(value)

    filters: dict[str, tuple[Filter[Any], Callable[[Any], bool]]] = {
        "backend": (selection.backends, selection.backends.allows),
        "operator": (selection.names, selection.names.allows),
        "place": (selection.places, lambda p: any(map(p.meet, selection.places.values))),
        "dtype": (selection.dtypes, allows_dtype),
        "mode": (selection.modes, selection.allows_mode),
    }
    flags = ("--lf", "--stepwise", "--ignore", "--ignore-glob", "--op-redirect")
    reasons = [*gaps, *(f"the run had {flag}" for flag in flags if config.getoption(flag, None))]
    return Extent(
        next(iter(reasons), ""),
        _roots(config),
        {key: (str(chosen), allows) for key, (chosen, allows) in filters.items() if chosen},
    )


def _roots(config: pytest.Config) -> list[str] | None:
    """None where the run covers the project."""
    if config.args_source == pytest.Config.ArgsSource.TESTPATHS:
        return None
    root = config.rootpath.resolve()
    given = [Path(config.invocation_params.dir, argument).resolve() for argument in config.args]
    whole = [root / path for path in config.getini("testpaths")] or [root]
    if all(any(map(path.is_relative_to, given)) for path in whole):
        return None
    inside = [path for path in given if path.is_relative_to(root) and path.exists()]
    return [path.relative_to(root).as_posix().lower() + "/" * path.is_dir() for path in inside]
