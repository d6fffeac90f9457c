"""Tells a test that is gone from one that this machine did not collect.

A `conftest.py` may ignore a file, and a module may define a test, only where some SDK is. Neither
leaves a trace in the run, so the files on disk are asked.
"""

from __future__ import annotations

import ast
import contextlib
import fnmatch
import functools
import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_opverify.report.expectations.entries import IdPattern


@dataclass
class Sources:
    root: Path
    folders: Sequence[Path]
    """Those that a run of the whole project searches."""
    file_patterns: Sequence[str]
    skipped_folders: Sequence[str]
    collected: Collection[str]
    """The ids of this run's files, and of its tests without their parameters."""

    def doubt(self, ids: Sequence[str]) -> str:
        """Why an entry with these ids, or with none, may be for a test that the run lacks."""
        for test in (text.strip().partition("[")[0] for text in ids or ["*"]):
            file, pattern = test.partition("::")[0], IdPattern(test)
            is_left_out = os.path.isfile(self.root / file) and file not in self.collected
            if found := file if is_left_out else next(filter(pattern.fits, self._unseen), ""):
                return f"{found} was not collected here"
        return ""

    @functools.cached_property
    def _unseen(self) -> list[str]:
        names: dict[str, set[str]] = defaultdict(set)
        for file, *inner in (test.split("::") for test in self.collected):
            names[file].update(inner)
        unseen = []
        for path in sorted(path for folder in self.folders for path in self._files_in(folder)):
            file = Path(os.path.relpath(path, self.root)).as_posix()
            unseen += [file] if file not in names else []
            for test in _tests_in(path):
                # A method may have run in a subclass, unless its own class is one of tests.
                is_seen = all(n in names[file] for n in test if n.lower().startswith("test"))
                unseen += [] if is_seen else ["::".join((file, *test))]
        return unseen

    def _files_in(self, top: Path) -> Iterator[Path]:
        for folder, inner, names in os.walk(top):
            inner[:] = [
                name
                for name in inner
                if not _is_among(name, self.skipped_folders)
                and not os.path.exists(os.path.join(folder, name, "pyvenv.cfg"))
            ]
            yield from (Path(folder, n) for n in names if _is_among(n, self.file_patterns))


def _is_among(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _tests_in(path: Path) -> list[tuple[str, ...]]:
    """Each as the names of its classes and its own, also where it stands under an `if`."""

    def walk(node: ast.AST, outer: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef)):
                yield from [(*outer, child.name)] if child.name.startswith("test") else []
            elif isinstance(child, ast.ClassDef):
                yield from walk(child, (*outer, child.name))
            elif not isinstance(child, ast.expr):
                yield from walk(child, outer)

    with contextlib.suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(walk(ast.parse(path.read_bytes()), ()))
    return []
