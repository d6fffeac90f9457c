"""Reads a file of known failures, and names the line of whatever is wrong in it.

tomllib does all the reading, but tells no line of what it has read. So it is asked about pieces
of the file: a line begins a statement, and lies in no string or list, if the text before it is
whole TOML.
"""

from __future__ import annotations

import functools
import io
import itertools
import json
import re
import reprlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_opverify.core.errors import UsageError, printable, unknown
from pytest_opverify.core.files import MEGABYTE, read_file
from pytest_opverify.known_failures.matching import PARSERS, SKIP, XFAIL, Entry

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest needs it too.

VERSION = 1
LARGEST = 16 * MEGABYTE

# No file of ours has a dotted key, and tomllib takes quadratic time and memory for a long one.
_MOST_DOTS = 32
_LONGEST_PROBLEM = 800
_MOST_LINES_TRIED = 20
_KEYS = (*PARSERS, "flaky", "reason")


@dataclass(frozen=True)
class KnownFile:
    name: str
    text: str
    """With plain line ends."""
    encoding: str = "utf-8"
    line_end: str = "\n"


def read_source(path: Path, name: str) -> KnownFile:
    data = read_file(path, LARGEST)
    stream = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data))
    try:
        text = stream.read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}:{line}: this is not UTF-8. Save the file as UTF-8.") from None
    line_end = "\r\n" if "\r\n" in (stream.newlines or "") else "\n"
    return KnownFile(name, text, stream.encoding, line_end)


def split(source: KnownFile) -> list[Part]:
    """What precedes the first entry, and then each entry. The file is valid TOML."""
    lines = io.StringIO(source.text).readlines()
    parts, start, wasted = [], 0, 0
    for end in (i for i, line in enumerate(lines) if line.lstrip().startswith("[[")):
        part = Part(source.name, "".join(lines[start:end]), start + 1)
        if part.is_whole:
            parts.append(part)
            start = end
        elif (wasted := wasted + len(part.text)) > MEGABYTE + len(source.text):
            raise part.at(0, "too many lines in this entry's texts begin with [[.")
    return [*parts, Part(source.name, "".join(lines[start:]), start + 1)]


def parse(source: KnownFile) -> list[Entry]:
    try:
        return _parse(source)
    except MemoryError:
        raise UsageError(f"{source.name}: there is not enough memory to read it.") from None


def _parse(source: KnownFile) -> list[Entry]:
    # In a string or a comment, one sign is as good as another. In a key, "!" is an error.
    lines = (
        line.replace(".", "!") if line.count(".") > _MOST_DOTS else line
        for line in source.text.split("\n")
    )
    whole = Part(source.name, "\n".join(lines), 1)
    # A later version may have keys that this one would call misspelt.
    versions = {key: value for key, value in whole.values.items() if key.lower() == "version"}
    for name, version in versions.items():
        if type(version) is not int or version < 1:
            raise whole.fault(name, f"the version is {VERSION}, not {_shown(version)}.")
        if version > VERSION:
            problem = (
                f"the file has version {_shown(version)}, and this release reads up to {VERSION}."
            )
            raise whole.fault(name, f"{problem} Upgrade pytest-opverify.")
    head, *parts = split(source)
    for key in (key for key in head.values if key not in versions):
        raise head.stray(key)
    return [part.entry() for part in parts]


@dataclass(frozen=True)
class Part:
    """Some lines of a file. `line` is the number of the first."""

    file: str
    text: str
    line: int

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self.text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            problem, _, where = str(error).rpartition(" (at ")
            found = re.match(r"line (\d+), column (\d+)", where)
            offset = int(found[1]) - 1 if found else self.text.rstrip().count("\n")
            rest = self.text.split("\n")[offset][int(found[2]) - 1 :] if found else ""
            if rest.startswith("!") and rest.count("!") > _MOST_DOTS:
                raise self.at(offset, "this key has too many dots. Keys here have none.") from None
            raise self.at(offset, f"this is not valid TOML: {problem or error}.") from None
        except ValueError:  # Python refuses to read an integer of thousands of digits.
            digits = [sum(map(str.isdigit, line)) for line in self.text.split("\n")]
            raise self.at(digits.index(max(digits)), "this number is too long.") from None

    @property
    def is_whole(self) -> bool:
        try:
            return self.values is not None
        except UsageError:
            return False

    def at(self, offset: int, problem: object) -> UsageError:
        text = printable(str(problem))
        if len(text) > _LONGEST_PROBLEM:
            text = f"{text[: _LONGEST_PROBLEM // 4]} [...] {text[-3 * _LONGEST_PROBLEM // 4 :]}"
        return UsageError(f"{self.file}:{self.line + offset}: {text}")

    def fault(self, key: str, problem: object) -> UsageError:
        """At the last line that begins like the key, and before which the key is not yet set."""
        lines, offset = io.StringIO(self.text).readlines(), 0
        alike = (i for i, line in enumerate(lines) if line.lstrip(" \t[\"'").startswith(key))
        for i in itertools.islice(alike, _MOST_LINES_TRIED):
            before = Part(self.file, "".join(lines[:i]), self.line)
            if before.is_whole:
                if before.has(key):
                    break
                offset = i
        return self.at(offset, problem)

    def has(self, key: str) -> bool:
        """At the top, or in an entry."""
        lists = (value for value in self.values.values() if isinstance(value, list))
        tables = (item for items in lists for item in items if isinstance(item, dict))
        return any(key in table for table in (self.values, *tables))

    def stray(self, key: str) -> UsageError:
        hint = f"Begin each entry with a line [[{XFAIL}]] or [[{SKIP}]]."
        if key.lower() in (XFAIL, SKIP, *_KEYS):
            return self.fault(key, f"{key!r} stands outside an entry. {hint}")
        return self.fault(key, unknown("key", key, (XFAIL, SKIP, "version"), hint))

    def entry(self) -> Entry:
        (action, tables), *others = self.values.items()
        if action.lower() not in (XFAIL, SKIP) or not isinstance(tables, list):
            raise self.stray(action)
        for key, _ in others:
            raise self.stray(key)
        written: dict[str, tuple[str, ...]] = {}
        values: dict[str, tuple[Any, ...]] = {}
        flaky: list[bool] = []
        for key, value in tables[0].items():
            name = key.lower()
            try:
                if name in written or (name == "flaky" and flaky):
                    raise UsageError(f"the entry has {name!r} twice. Give it one list.")
                if name == "flaky":
                    flaky.append(_switch(action, value))
                    continue
                written[name] = _texts(name, value)
                if name != "reason":
                    values[name] = tuple(map(PARSERS[name], written[name]))
            except UsageError as error:
                raise self.fault(key, str(error).removeprefix("op.explore: ")) from None
        if "reason" not in written:
            raise self.fault(action, 'the entry has no reason. Add reason = "...".')
        if not values or (action.lower() == SKIP and values.keys() == {"error"}):
            keys = ", ".join(key for key in PARSERS if key != "error")
            raise self.fault(action, f"the entry would match every case. Add one of: {keys}.")
        reason = " ".join(written.pop("reason")[0].split())
        return Entry(action.lower(), reason, written, values, self.file, self.line, any(flaky))


def _switch(action: str, value: object) -> bool:
    if action.lower() == SKIP:
        raise UsageError(f"a skipped case never passes, so only an [[{XFAIL}]] can be flaky.")
    if not isinstance(value, bool):
        raise UsageError(f"flaky is true or false, without quotes, not {_shown(value)}.")
    return value


def _texts(name: str, value: object) -> tuple[str, ...]:
    if name not in _KEYS:
        raise unknown("key", name, _KEYS)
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
