"""Reads a file of known failures, and names the line of whatever is wrong in it."""

from __future__ import annotations

import itertools
import json
import re
import reprlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_opverify.core.errors import UsageError, unknown
from pytest_opverify.core.files import MEGABYTE, read_file
from pytest_opverify.core.text import printable
from pytest_opverify.report.expectations.entries import PARSERS, SKIP, XFAIL, Entry

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest needs it too.

VERSION = 1
LARGEST = 16 * MEGABYTE

_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.|[^\\])*?"{3,5}|\'\'\'.*?\'{3,5}|"(?:\\.|[^"\\])*"|\'[^\']*\'|#[^\n]*', re.DOTALL
)
# No file of ours has a dotted key, and tomllib takes quadratic time and memory for a long one.
_PART = r"""(?:[\w-]+|"(?:\\.|[^"\\\n])*"|'[^'\n]*')"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])[ \t]*(?:{_PART}[ \t]*\.[ \t]*){{32}}", re.MULTILINE)
_LONGEST_PROBLEM = 800
_HEADER = re.compile(r"[ \t]*\[\[.*\]\][ \t]*")


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    """With plain line ends."""
    encoding: str = "utf-8"
    line_end: str = "\n"


def read_source(path: Path, name: str) -> Source:
    data = read_file(path, LARGEST)
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}:{line}: this is not UTF-8. Save the file as UTF-8.") from None
    return Source(name, re.sub("\r\n?", "\n", text), encoding, "\r\n" if "\r\n" in text else "\n")


def comments_in(text: str) -> list[re.Match[str]]:
    return [token for token in _STRING_OR_COMMENT.finditer(text) if token[0][0] == "#"]


def split(text: str) -> dict[int, str]:
    """What precedes the first entry, and then each entry, by the number of its first line."""
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    starts = [i for i, line in enumerate(_code(text)) if _HEADER.fullmatch(line)]
    parts = {start + 1: "".join(lines[start:end]) for start, end in _spans(starts, len(lines))}
    return {0: "".join(lines[: starts[0] if starts else None]), **parts}


def _spans(starts: list[int], end: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise([*starts, end]))


def _code(text: str) -> list[str]:
    """The lines without comments, and without what a string of several lines holds."""

    def blank(token: re.Match[str]) -> str:
        return "\n" * token[0].count("\n") if token[0][0] == "#" or "\n" in token[0] else token[0]

    return _STRING_OR_COMMENT.sub(blank, text).split("\n")


def parse(source: Source) -> list[Entry]:
    try:
        return _parse(source)
    except MemoryError:
        raise UsageError(f"{source.name}: there is not enough memory to read it.") from None


def _parse(source: Source) -> list[Entry]:
    if long_key := _LONG_KEY.search(source.text):
        line = source.text.count("\n", 0, long_key.start()) + 1
        raise UsageError(f"{source.name}:{line}: this key has too many dots. Keys here have none.")
    whole = _Part(source.name, source.text, 1)
    # A later version may have keys that this one would call misspelt.
    versions = {key: value for key, value in whole.load().items() if key.lower() == "version"}
    for name, version in versions.items():
        if type(version) is not int or version < 1:
            raise whole.fault(name, f"the version is {VERSION}, not {_shown(version)}.")
        if version > VERSION:
            problem = (
                f"the file has version {_shown(version)}, and this release reads up to {VERSION}."
            )
            raise whole.fault(name, f"{problem} Upgrade pytest-opverify.")
    parts = split(source.text)
    head = _Part(source.name, parts.pop(0), 1)
    for key in (key for key in head.load() if key not in versions):
        raise head.stray(key)
    return [_Part(source.name, text, line).entry() for line, text in parts.items()]


@dataclass(frozen=True)
class _Part:
    file: str
    text: str
    line: int

    def load(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self.text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            problem, _, where = str(error).rpartition(" (at ")
            number = re.match(r"line (\d+)", where)
            offset = int(number[1]) - 1 if number else self.text.rstrip().count("\n")
            problem = f"this is not valid TOML: {problem or error}."
            raise self._at(offset, problem) from None
        except ValueError:  # Python refuses to read an integer of thousands of digits.
            digits = max(re.finditer(r"[\d_]+", self.text), key=lambda found: len(found[0]))
            offset = self.text.count("\n", 0, digits.start())
            raise self._at(offset, "this number is too long.") from None

    def _at(self, offset: int, problem: object) -> UsageError:
        text = printable(str(problem))
        if len(text) > _LONGEST_PROBLEM:
            text = f"{text[: _LONGEST_PROBLEM // 4]} [...] {text[-3 * _LONGEST_PROBLEM // 4 :]}"
        return UsageError(f"{self.file}:{self.line + offset}: {text}")

    def fault(self, key: str, problem: object) -> UsageError:
        name = re.escape(key) if len(key) <= _LONGEST_PROBLEM else r"[\w-]{100,}"
        start = re.compile(rf"""[ \t\[]*["']?{name}["']?[ \t]*[=.\]]""")
        offset = next((i for i, line in enumerate(_code(self.text)) if start.match(line)), 0)
        return self._at(offset, problem)

    def stray(self, key: str) -> UsageError:
        hint = f"Begin each entry with a line [[{XFAIL}]] or [[{SKIP}]]."
        if key.lower() in (XFAIL, SKIP, "reason", *PARSERS):
            return self.fault(key, f"{key!r} stands outside an entry. {hint}")
        return self.fault(key, unknown("key", key, (XFAIL, SKIP, "version"), hint))

    def entry(self) -> Entry:
        (action, tables), *others = self.load().items()
        if action.lower() not in (XFAIL, SKIP) or not isinstance(tables, list):
            raise self.stray(action)
        for key, _ in others:
            raise self.stray(key)
        written: dict[str, tuple[str, ...]] = {}
        values: dict[str, tuple[Any, ...]] = {}
        for key, value in tables[0].items():
            name = key.lower()
            try:
                if name in written:
                    raise UsageError(f"the entry has {name!r} twice. Give it one list.")
                written[name] = _texts(name, value)
                if name != "reason":
                    values[name] = tuple(map(PARSERS[name], written[name]))
            except UsageError as error:
                raise self.fault(key, str(error).removeprefix("op.explore: ")) from None
        if "reason" not in written:
            raise self.fault(action, 'the entry has no reason. Add reason = "...".')
        if not values:
            keys = ", ".join(PARSERS)
            raise self.fault(action, f"the entry would match every case. Add one of: {keys}.")
        reason = " ".join(written.pop("reason")[0].split())
        return Entry(action.lower(), reason, written, values, self.file, self.line)


def _texts(name: str, value: object) -> tuple[str, ...]:
    if name not in (*PARSERS, "reason"):
        raise unknown("key", name, (*PARSERS, "reason"))
    items: list[Any] = value if isinstance(value, list) and name != "reason" else [value]
    if not items or not all(isinstance(item, str) and item.strip() for item in items):
        forms = "text in quotes" + (", or a list of such" if name != "reason" else "")
        raise UsageError(f"{name} takes {forms}, not {_shown(value)}.")
    return tuple(items)


def _shown(value: object) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:
        return "a number of thousands of digits"
