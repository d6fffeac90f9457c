"""Plain-text layout."""

from __future__ import annotations

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """One line per row, with the columns lined up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def printable(text: str) -> str:
    """For one line of a terminal, which would obey an escape sequence."""
    return text if text.isprintable() else repr(text)


def encodable(text: str) -> str:
    """Without lone surrogates, which neither a file nor xdist can carry."""
    return text.encode(errors="backslashreplace").decode()
