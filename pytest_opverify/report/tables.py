"""The support table as Markdown and as CSV, for a vendor's documentation."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator

from pytest_opverify.core.errors import encodable
from pytest_opverify.core.names import ASPECTS
from pytest_opverify.report.changes import KINDS, Comparison, describe
from pytest_opverify.report.record import Report
from pytest_opverify.report.support import MEANINGS, Cell, Column, support_of
from pytest_opverify.report.terminal import grouped
from pytest_opverify.report.verdict import verdict_of

MARKDOWN_OPENING = "<!-- pytest-opverify support table -->\n"
CSV_OPENING = ",".join(("operator", "dtype", *Column._fields, *ASPECTS, "ulp")) + "\r\n"

_MOST_CHANGES = 50
# An underscore inside a word is no mark-up, and most operators have one.
_MARK_UP = re.compile(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])")
# What a renderer would take for HTML, or make a link, a mention or an emoji of.
_AS_ENTITY = re.compile(r"[&<>@{]|:(?=//|[\w+-]+:)|(?<=www)\.", re.IGNORECASE)


def to_markdown(report: Report, comparison: Comparison | None) -> str:
    support = support_of(report.results)
    lines = [MARKDOWN_OPENING, "# Operator support", "", _text(verdict_of(report).text), ""]
    lines += _changes(comparison) if comparison else ()
    if not support.rows:
        return "\n".join([*lines, "No case has tried an operator on a device.", ""])
    lines += [f"- **{word}**: {meaning}" for word, meaning in MEANINGS.items()]
    lines += ["- An empty cell: no case has tried it"]
    lines += ["- **ulp**: the largest error of a verified result, in units in the last place", ""]
    names = [f"{_text(c.title)}: {what}" for c in support.columns for what in (*ASPECTS, "ulp")]
    lines += [_row(["operator", "dtype", *names]), _row(["---"] * (2 + len(names)))]
    for row, cells in support.rows.items():
        values = (value for column in support.columns for value in _values(cells.get(column)))
        lines.append(_row([*map(_text, row), *map(_text, values)]))
    return "\n".join([*lines, ""])


def _changes(comparison: Comparison) -> Iterator[str]:
    yield from ("## Changes", "", _text(comparison.summary), "")
    notes = [f"- Note: {_text(text)}" for text in (*comparison.gaps, *comparison.circumstances)]
    yield from (*notes, "") if notes else ()
    for rank, own in grouped(comparison.changes, lambda change: KINDS.index(change.kind)):
        yield from (f"- **{KINDS[rank]}**: {_text(describe(c))}" for c in own[:_MOST_CHANGES])
        if len(own) > _MOST_CHANGES:
            yield f"- **{KINDS[rank]}**: and {len(own) - _MOST_CHANGES} more"
    yield from ("", "## Operators", "")


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _text(text: str) -> str:
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text).replace(
        " -> ", " \u2192 "
    )
    return _AS_ENTITY.sub(lambda found: f"&#{ord(found[0])};", _MARK_UP.sub(r"\\\g<0>", text))


def _values(cell: Cell | None) -> list[str]:
    if cell is None:
        return [""] * (len(ASPECTS) + 1)
    return [*cell.standings, "" if cell.ulp is None else f"{cell.ulp:g}"]


def to_csv(report: Report, comparison: Comparison | None) -> str:
    file = io.StringIO(CSV_OPENING, newline="")
    file.seek(0, io.SEEK_END)
    for row, cells in support_of(report.results).rows.items():
        for column, cell in cells.items():
            csv.writer(file).writerow(map(_no_formula, (*row, *column, *_values(cell))))
    return file.getvalue()


def _no_formula(text: str) -> str:
    """A spreadsheet may also split a line at a semicolon or a tab, whatever the quotes say."""
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+@-])", r"\1'", encodable(text).replace("\0", r"\x00"))
