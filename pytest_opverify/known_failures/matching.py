"""One known failure, and the cases that it matches."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet  # pytest needs it too.
from packaging.version import InvalidVersion, Version

from pytest_opverify.checks.explore.options import parse_families
from pytest_opverify.core.dtypes import matches, parse_dtype, parse_dtype_or_group
from pytest_opverify.core.errors import UsageError, printable
from pytest_opverify.core.names import (
    ERRORS,
    RAISED,
    operator_names,
    parse_mode,
    parse_place,
    parse_word,
)
from pytest_opverify.known_failures.patterns import IdPattern, Index, Pattern
from pytest_opverify.report.ids import OURS, from_package, spellings, without_group
from pytest_opverify.report.record import Result

XFAIL, SKIP = "xfail", "skip"


def _parse_versions(text: str) -> SpecifierSet:
    try:
        found = SpecifierSet(text, prereleases=True)
    except InvalidSpecifier:
        found = SpecifierSet()
    if not len(found):
        raise UsageError(
            f'versions takes a PEP 440 specifier, as in ">=3.1,<3.4" or "==3.3.*", not {text!r}.'
        )
    return found


def _is_among(version: str, versions: SpecifierSet) -> bool:
    try:
        return Version(version) in versions
    except InvalidVersion:
        return str(versions) == f"==={version}"


@functools.cache
def _names(*labels: str) -> set[str]:
    return operator_names(labels)


PARSERS: dict[str, Callable[[str], Any]] = {
    "id": IdPattern,
    "backend": parse_word,
    "operator": parse_word,
    "place": parse_place,
    "dtype": parse_dtype_or_group,
    "mode": parse_mode,
    "family": parse_families,
    "device": lambda name: Pattern(" ".join(name.split())),  # As a device's own name is.
    "versions": _parse_versions,
    "error": Pattern,
}
_FITS: dict[str, Callable[[Any, Result], Any]] = {
    "backend": lambda name, case: name == case.backend,
    "operator": lambda name, case: name in _names(case.operator, *case.aliases),
    "place": lambda place, case: case.place and _is_at(place, case.real_place),
    "dtype": lambda wanted, case: case.dtype and matches(parse_dtype(case.dtype), wanted),
    "mode": lambda mode, case: mode == case.mode,
    "device": lambda name, case: (
        case.device and any(map(name.is_all_of, (case.model, case.device[1])))
    ),
    "versions": lambda versions, case: case.device and _is_among(case.device[-1], versions),
    # A case tells only as it runs whether it explores, and how it fails.
    "family": lambda families, case: True,
    "error": lambda error, case: True,
}


def _is_at(wanted: Any, place: str) -> bool:
    found = parse_place(place)
    return bool(wanted.kind == found.kind and wanted.index in (None, found.index or 0))


@dataclass(frozen=True, eq=False)
class Entry:
    """One `[[xfail]]` or `[[skip]]` of a file."""

    action: str
    reason: str
    written: Mapping[str, tuple[str, ...]]
    """The values of each selector that it has. A case must fit one value of every selector."""
    values: Mapping[str, tuple[Any, ...]]
    """The same, parsed."""
    file: str
    line: int
    is_flaky: bool = False

    def __str__(self) -> str:
        return printable(f"{self.file}:{self.line}")

    @property
    def families(self) -> frozenset[str]:
        return frozenset().union(*self.values.get("family", ()))

    def fitting(self, key: str, case: Result) -> list[int]:
        """The positions of those values of one selector that the case fits. Not for `id`."""
        return [i for i, value in enumerate(self.values[key]) if _FITS[key](value, case)]

    def covers(self, family: str, kind: str, message: str) -> bool:
        """Whether it is for this failure of a case that it matches."""
        if self.families and family not in self.families:
            return False
        return any(_is_error(error, kind, message) for error in self.values.get("error", [None]))


def _is_error(error: Pattern | None, kind: str, message: str) -> bool:
    if error is None:
        return True
    if error.pieces[0].startswith(RAISED) or (error.literal or "").lower() in ERRORS:
        return error.is_all_of(kind)
    # pytest shows a disagreement under this name.
    name = kind.removeprefix(RAISED) if kind.startswith(RAISED) else "AssertionError"
    return error.is_in(f"{name}: {message}")


Matches = dict[Entry, list[int]]
"""For each entry, the positions of its ids that fit."""


class Expectations:
    """All the entries, indexed so that a case is tried only against those that may match it."""

    def __init__(self, entries: Iterable[Entry], root: Path = Path()) -> None:
        """`root` is pytest's root directory."""
        self.entries = list(entries)
        self._order = {entry: rank for rank, entry in enumerate(self.entries)}
        self._is_installed = functools.cache(
            lambda file: file.startswith(OURS) or not os.path.exists(root / file)
        )
        self._by_id: dict[str | None, list[IdPattern]] = defaultdict(list)
        patterns = [pattern for entry in self.entries for pattern in entry.values.get("id", ())]
        for pattern in patterns:
            self._by_id[pattern.literal].append(pattern)
        self._index = Index(patterns)
        self._shelves: dict[tuple[str | None, str | None], list[tuple[Entry, int]]] = {}
        """By operator and by the key of an id, where an entry has them."""
        self._but_for_the_id: dict[object, list[tuple[Entry, int]]] = {}
        """What is left of those for each kind of case."""
        for entry in self.entries:
            keys: list[str | None] = [*map(self._index.key_of, entry.values.get("id", ()))]
            for name in set(entry.values.get("operator", [None])):
                for position, key in enumerate(keys or [None]):
                    self._shelves.setdefault((name, key), []).append((entry, position))

    def note_tests(self, ids: Iterable[str]) -> None:
        """From now on, a pattern that spells one of these ids exactly matches no other."""
        for test in ids:
            for pattern in self._by_id.get(test, ()):
                pattern.is_a_test = True

    def spellings(self, test: str) -> list[str]:
        test = from_package(without_group(test))
        return spellings(test) if self._is_installed(test.partition("::")[0]) else [test]

    def matching(self, case: Result) -> Matches:
        """In the order of the files."""
        tests, found = self.spellings(case.id), defaultdict(list)
        kind = (
            case.operator,
            case.aliases,
            case.site,
            case.real_place,
            case.device,
            case.dtype,
            case.mode,
        )
        for key in (None, *self._index.keys_in(tests)):
            if (kind, key) not in self._but_for_the_id:
                names = (*_names(case.operator, *case.aliases), None)
                self._but_for_the_id[kind, key] = [
                    (entry, position)
                    for entry, position in {
                        e for n in names for e in self._shelves.get((n, key), ())
                    }
                    if all(name == "id" or entry.fitting(name, case) for name in entry.values)
                ]
            for entry, position in self._but_for_the_id[kind, key]:
                if key is None or any(map(entry.values["id"][position].fits, tests)):
                    found[entry].append(position)
        return {entry: sorted(found[entry]) for entry in sorted(found, key=self._order.__getitem__)}
