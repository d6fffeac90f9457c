"""One known failure, and the cases that it matches."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_opverify.checks.explore.options import parse_families
from pytest_opverify.core.dtypes import matches, parse_dtype, parse_dtype_or_group
from pytest_opverify.core.errors import printable
from pytest_opverify.core.names import operator_names, parse_mode, parse_place, parse_word
from pytest_opverify.report.record import Result

XFAIL, SKIP = "xfail", "skip"


class IdPattern:
    """`*` stands for any text. Brackets do not stand for anything, since ids are full of them."""

    def __init__(self, text: str) -> None:
        pieces = [piece.replace(r"\*", "*") for piece in re.split(r"(?<!\\)\*+", text.strip())]
        self.pieces = [piece.lower() for piece in pieces]
        self._longest = max(self.pieces, key=len)
        self.literal = None if pieces[1:] else pieces[0]
        self.is_a_test = False
        """A test has this very id, so one that differs from it in letter case is another."""

    @functools.cached_property
    def _regex(self) -> re.Pattern[str]:
        # The file and the class may be left out, and a folder, file or test stands for all in it.
        body = ".*".join(map(re.escape, self.pieces))
        return re.compile(rf"(?:^|::){body}(?:\Z|\[|::|/|(?<=/))", re.DOTALL)

    def fits(self, test: str) -> bool:
        if self.is_a_test:
            return test == self.literal
        test = test.lower()
        return self._longest in test and self._regex.search(test) is not None


def pattern_for(test: str) -> str:
    return test.replace("*", r"\*")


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
}
_FITS: dict[str, Callable[[Any, Result], Any]] = {
    "id": lambda pattern, case: pattern.fits(case.id),
    "backend": lambda name, case: name == case.backend,
    "operator": lambda name, case: name in _names(case.operator, *case.aliases),
    "place": lambda place, case: case.place and _is_at(place, case.real_place),
    "dtype": lambda wanted, case: case.dtype and matches(parse_dtype(case.dtype), wanted),
    "mode": lambda mode, case: mode == case.mode,
    # A case tells only as it runs whether it explores.
    "family": lambda families, case: True,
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

    def __str__(self) -> str:
        return printable(f"{self.file}:{self.line}")

    @property
    def families(self) -> frozenset[str]:
        return frozenset().union(*self.values.get("family", ()))

    def fitting(self, key: str, case: Result) -> list[int]:
        """The positions of those values of one selector that the case fits."""
        return [i for i, value in enumerate(self.values[key]) if _FITS[key](value, case)]


class Expectations:
    """All the entries, indexed so that a case is tried only against those that may match it."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = list(entries)
        self._by_operator: dict[str | None, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            for name in set(entry.values.get("operator", [None])):
                self._by_operator[name].append(entry)
        self._but_for_the_id: dict[object, list[Entry]] = {}
        self._by_id: dict[str | None, list[IdPattern]] = defaultdict(list)
        for pattern in (pattern for e in self.entries for pattern in e.values.get("id", ())):
            self._by_id[pattern.literal].append(pattern)

    def note_tests(self, ids: Iterable[str]) -> None:
        """From now on, a pattern that spells one of these ids exactly matches no other."""
        for test in ids:
            for pattern in self._by_id.get(test, ()):
                pattern.is_a_test = True

    def matching(self, case: Result) -> list[Entry]:
        kind = (case.operator, case.aliases, case.backend, case.real_place, case.dtype, case.mode)
        if kind not in self._but_for_the_id:
            names = (*sorted(_names(case.operator, *case.aliases)), None)
            named = dict.fromkeys(e for name in names for e in self._by_operator.get(name, ()))
            self._but_for_the_id[kind] = [
                e for e in named if all(key == "id" or e.fitting(key, case) for key in e.values)
            ]
        found = self._but_for_the_id[kind]
        return [entry for entry in found if "id" not in entry.values or entry.fitting("id", case)]
