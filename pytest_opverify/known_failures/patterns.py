"""Texts with `*`, and an index that finds those which fit an id without trying them all."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from pytest_opverify.report.ids import from_package, without_group

# The file and the class may be left out, and a folder, file or test stands for all in it.
_ENDS = ("[", "::", "/")


def pattern_for(text: str) -> str:
    return text.replace("*", r"\*")


class Pattern:
    """`*` stands for any text. Brackets do not stand for anything, since ids are full of them."""

    def __init__(self, text: str) -> None:
        pieces = [piece.replace(r"\*", "*") for piece in re.split(r"(?<!\\)\*+", text.strip())]
        self.pieces = [piece.lower() for piece in pieces]
        self.literal = None if pieces[1:] else pieces[0]

    def ends_in(self, text: str, start: int) -> Iterator[int]:
        """Where a match that begins at `start` may end. `text` is in lower case."""
        first, *others = self.pieces
        if not text.startswith(first, start):
            return
        start += len(first)
        for piece in others[:-1]:
            if (start := text.find(piece, start)) < 0:
                return
            start += len(piece)
        if not others:
            yield start
        while others and (start := text.find(others[-1], start)) >= 0:
            yield start + len(others[-1])
            start += 1

    def is_all_of(self, text: str) -> bool:
        return len(text.lower()) in self.ends_in(text.lower(), 0)

    def is_in(self, text: str) -> bool:
        text, start = text.lower(), 0
        for piece in self.pieces:
            if (start := text.find(piece, start)) < 0:
                return False
            start += len(piece)
        return True


class IdPattern(Pattern):
    def __init__(self, text: str) -> None:
        super().__init__(from_package(without_group(text.strip())) or text)
        self.is_a_test = False
        """A test has this very id, so one that differs from it in letter case is another."""

    def fits(self, test: str) -> bool:
        if self.is_a_test:
            return test == self.literal
        test = test.lower()
        return any(
            end == len(test) or test.startswith(_ENDS, end) or test.endswith("/", 0, end)
            for start in _starts(test)
            for end in self.ends_in(test, start)
        )


def _starts(test: str) -> list[int]:
    return [0, *(found.end() for found in re.finditer("::", test))]


class Index:
    """Each pattern goes under its rarest piece, which an id must hold in order to fit."""

    def __init__(self, patterns: Iterable[IdPattern]) -> None:
        kinds = {tuple(pattern.pieces) for pattern in patterns}
        uses = Counter(piece for pieces in kinds for piece in set(pieces))
        self._keys = {
            p: min(p, key=lambda piece: (not piece, uses[piece], -len(piece))) for p in kinds
        }
        self._lengths: dict[bool, set[int]] = defaultdict(set)
        """Of the keys that begin their pattern, and of the others."""
        for pieces, key in self._keys.items():
            self._lengths[key == pieces[0]].add(len(key))
        self._known = set(self._keys.values())

    def key_of(self, pattern: IdPattern) -> str:
        return self._keys[tuple(pattern.pieces)]

    def keys_in(self, tests: Sequence[str]) -> set[str]:
        return self._known.intersection(
            test[start : start + length]
            for test in map(str.lower, tests)
            for is_first, lengths in self._lengths.items()
            for start in (_starts(test) if is_first else range(len(test)))
            for length in lengths
        )
