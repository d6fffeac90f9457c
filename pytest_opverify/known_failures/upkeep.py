"""Finds the entries that a run shows to be out of date, and adds and removes entries.

An entry is removed only if the run has seen every case that it may match. No comment of the file is
ever dropped.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import fnmatch
import functools
import io
import json
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_opverify.core.backend import cpu_name
from pytest_opverify.core.errors import counted, encodable, printable
from pytest_opverify.core.files import replace_file
from pytest_opverify.known_failures.file import VERSION, KnownFile, parse, split
from pytest_opverify.known_failures.matching import SKIP, XFAIL, Entry, Expectations
from pytest_opverify.known_failures.patterns import IdPattern, pattern_for
from pytest_opverify.report.ids import OURS
from pytest_opverify.report.privacy import Privacy
from pytest_opverify.report.record import FATAL, NOT_RUN, NOT_THE_KERNELS, PASSING, WRONG, Result
from pytest_opverify.report.terminal import grouped

Value = tuple[str, int]
"""A selector, and a position in its list."""

_HOLDS, _PASSES, _UNTRIED, _PINNED = "holds", "passes", "untried", "pinned"
_OF_A_MACHINE = ("device", "versions")
_ONE = re.compile(r"\s*==[^,]*")
"""A specifier of one version."""


@dataclass(frozen=True)
class Extent:
    """How much of the suite the run has seen. What it has not may still need an entry."""

    narrowed: str
    """Why tests may be missing anywhere."""
    roots: Sequence[str] | None
    """The paths that it was confined to, as ids begin."""
    filters: Mapping[str, tuple[str, Callable[[Any], bool]]]
    """By selector: the flag, and whether it lets a value through."""

    def excludes(self, entry: Entry) -> bool:
        return any(
            key in entry.values and not any(map(allows, entry.values[key]))
            for key, (_, allows) in self.filters.items()
        )

    def flag_against(self, entry: Entry) -> str:
        for key, (flag, allows) in self.filters.items():
            if key not in entry.values or not all(map(allows, entry.values[key])):
                return f"the run had {flag}"
        return ""

    def doubt(self, entry: Entry) -> str:
        """Why the entry may match cases that the run has not seen."""
        starts = [pattern.pieces[0] for pattern in entry.values.get("id", ())] or [""]
        if self.roots is not None and not all(s.startswith(tuple(self.roots)) for s in starts):
            return self.narrowed or "the run was confined to some paths"
        return self.narrowed or self.flag_against(entry)


@dataclass(frozen=True)
class Stale:
    entry: Entry
    value: Value | None
    """None for the whole entry."""
    finding: str
    doubt: str
    """Why it is not pruned."""

    def __str__(self) -> str:
        entry = self.entry
        if self.value is None:
            return f"{entry}: {self.finding} ({printable(entry.reason)})"
        key, position = self.value
        return f"{entry}: {key} {printable(entry.written[key][position])} {self.finding}"


def find_stale(known: Expectations, results: Sequence[Result], extent: Extent) -> Iterator[Stale]:
    known.note_tests(result.id for result in results)
    tallies: dict[tuple[Entry, Value | None], Counter[str]] = defaultdict(Counter)
    for result in results:
        for entry, ids in known.matching(result).items():
            for value, verdict in _verdicts(entry, ids, result, known.spellings(result.id), extent):
                tallies[entry, value][verdict] += 1
    tried = [result for result in results if result.outcome not in NOT_RUN and not result.redirect]
    present = [*{(r.backend, r.real_place, r.device): r for r in tried}.values()]
    for entry in (entry for entry in known.entries if not extent.excludes(entry)):
        here = {key: _seen(entry, key, present) for key in _OF_A_MACHINE if key in entry.values}
        if not all(here.values()):
            continue  # It is about another card, or another version.
        doubt = extent.doubt(entry) or _absence(entry, present)
        whole = tallies[entry, None]
        values = [
            (key, position)
            for key, own in entry.values.items()
            if own[1:]
            for position in sorted(here.get(key, range(len(own))))
        ]
        parts = [
            _beyond(s, here)
            for value in values
            if (s := _judge(entry, value, tallies[entry, value], doubt))
        ]
        if stale := _judge(entry, None, whole, doubt):
            stale = _beyond(stale, here)
            # Some of its ids may be certain, where the entry as a whole is not.
            certain = [part for part in parts if not part.doubt] if stale.doubt else []
            yield from certain or [stale]
        elif parts:
            yield from parts
        elif whole[_PASSES]:
            cases = counted(whole[_PASSES] + whole[_HOLDS], "case")
            yield Stale(entry, None, f"passes in {whole[_PASSES]} of {cases}", "others still fail")


def _judge(entry: Entry, value: Value | None, tally: Counter[str], doubt: str) -> Stale | None:
    if tally[_HOLDS] or (tally[_UNTRIED] and not tally[_PASSES]):
        return None
    if not tally[_PASSES]:
        return Stale(entry, value, "matches nothing", doubt)
    if tally[_UNTRIED]:
        return Stale(entry, value, "now passes", f"{counted(tally[_UNTRIED], 'case')} did not run")
    ids = 1 if value and value[0] == "id" else len(entry.values.get("id", ()))
    return Stale(entry, value, "now passes", "" if 0 < ids == tally[_PINNED] else doubt)


def _seen(entry: Entry, key: str, present: Sequence[Result]) -> set[int]:
    return {position for result in present for position in entry.fitting(key, result)}


def _beyond(stale: Stale, here: Mapping[str, set[int]]) -> Stale:
    """With a doubt, if its removal would touch a card or a version that this run has not seen."""
    entry = stale.entry
    for key, seen in here.items():
        own = [stale.value[1]] if stale.value and stale.value[0] == key else None
        for position in own or range(len(entry.values[key])):
            text = entry.written[key][position]
            is_one = "*" not in text.replace(r"\*", "") and (
                key == "device" or _ONE.fullmatch(text)
            )
            if not (is_one and position in seen):
                doubt = f"it is also for other {key.removesuffix('s')}s than this run's"
                return dataclasses.replace(stale, doubt=stale.doubt or doubt)
    return stale


def _absence(entry: Entry, present: Sequence[Result]) -> str:
    """A backend or a vendor's place that this machine lacks gives no cases at all."""
    for key in (key for key in ("backend", "place") if key in entry.values):
        seen = _seen(entry, key, present)
        for position, name in enumerate(entry.written[key]):
            if position not in seen:
                return f"no case ran on {printable(name)}"
    return ""


def _verdicts(
    entry: Entry, ids: Sequence[int], result: Result, names: Sequence[str], extent: Extent
) -> Iterator[tuple[Value | None, str]]:
    verdict = _verdict(entry, entry.families, result)
    if verdict is None:
        return
    yield None, verdict
    for key, values in entry.values.items():
        for position in ids if key == "id" else entry.fitting(key, result):
            own = _verdict(entry, values[position], result) if key == "family" else verdict
            yield (key, position), own or _UNTRIED
            # A whole id matches no other case. That of an OpTest may cover several places, though.
            is_whole = key == "id" and values[position].literal in names
            if is_whole and (f"[{result.backend}-" in result.id or not extent.flag_against(entry)):
                yield from ((None, _PINNED), ((key, position), _PINNED))


def _verdict(entry: Entry, families: frozenset[str], result: Result) -> str | None:
    if families and result.outcome in PASSING and not result.families:
        return None  # It does not explore.
    if entry.action == SKIP or entry.is_flaky:
        return _HOLDS
    if families:
        if families.intersection(result.failed_families):
            return _HOLDS
        return _PASSES if families.intersection(result.families) else _UNTRIED
    if result.outcome in WRONG:
        return _HOLDS
    return _PASSES if result.outcome in PASSING else _UNTRIED


@dataclass
class TestsOnDisk:
    """Tells a test that is gone from one that this machine did not collect.

    A `conftest.py` may ignore a file, and a module may define a test, only where some SDK is.
    Neither leaves a trace in the run, so the files on disk are asked.
    """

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
            # Neither a recording nor the catalog is among the files that a run searches.
            is_elsewhere = "::" in test and not file.endswith((".py", "*"))
            exists = is_elsewhere or file.startswith(OURS) or os.path.isfile(self.root / file)
            is_left_out = exists and file not in self.collected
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


_LONGEST_REASON = 160


def new_entries(known: Expectations, results: Sequence[Result], privacy: Privacy) -> list[str]:
    """By whole ids, the card and the kind of error, so that none hides what nobody has seen."""
    groups: dict[Any, list[Result]] = defaultdict(list)
    for result in (result for result in results if result.outcome in ("failed", "flaky", *FATAL)):
        if result.reason == NOT_THE_KERNELS:
            continue  # No entry would excuse a faulty test.
        action = SKIP if result.outcome in FATAL else XFAIL
        # Another run may have added it meanwhile.
        listed = [entry for entry in known.matching(result) if entry.action == action]
        kinds: dict[str, list[str]] = defaultdict(list)
        for family, kind in result.faults or [("", "")]:
            if not any(entry.covers(family, kind, result.message) for entry in listed):
                kinds[family].append(kind)
        result = dataclasses.replace(result, message=privacy.result(result).message)
        place = result.real_place.partition(":")[0]
        # The processor is no card, and differs between any two machines.
        card = "" if place == "cpu" and result.model.startswith(cpu_name()) else result.model
        for errors, families in grouped(kinds, {k: tuple(v) for k, v in kinds.items()}.__getitem__):
            own = () if "" in families else tuple(sorted(families))
            selectors = (result.backend, result.operator, place, pattern_for(card), own, errors)
            groups[(result.id.partition("[")[0], result.outcome, *selectors)].append(result)
    return [_entry(*key[2:], cases=cases) for key, cases in sorted(groups.items())]


def _entry(*selectors: Any, cases: list[Result]) -> str:
    import tomlkit  # An extra, which only a run that edits needs.

    def string(text: str) -> Any:
        # tomlkit would write an escape in the way of TOML 1.1, which Python cannot read yet.
        literal = json.dumps(encodable(text), ensure_ascii=False)
        return tomlkit.value(literal.replace("\x7f", "\\u007f"))

    ids = [string(text) for text in dict.fromkeys(pattern_for(case.id) for case in cases)]
    table = tomlkit.table()
    table["id"] = tomlkit.item(ids).multiline(True) if ids[1:] else ids[0]
    keys = ("backend", "operator", "place", "device", "family", "error")
    for key, value in zip(keys, selectors, strict=True):
        texts = [string(text) for text in (value if isinstance(value, tuple) else [value]) if text]
        if texts:
            table[key] = texts if texts[1:] or key == "family" else texts[0]
    if cases[0].outcome == "flaky":
        table["flaky"] = True
    table["reason"] = string(_reason(cases[0]))
    entries = tomlkit.aot()
    entries.append(table)
    return tomlkit.dumps({SKIP if cases[0].outcome in FATAL else XFAIL: entries})


def _reason(case: Result) -> str:
    line = case.message.strip().partition("\n")[0]
    line = re.sub(rf"^{re.escape(case.operator)} on {case.backend} .*?: ", "", line)
    return line[:_LONGEST_REASON].strip() or case.outcome


def edited(source: KnownFile, stale: Sequence[Stale], additions: Sequence[str]) -> KnownFile:
    by_line: dict[int, list[Value | None]] = defaultdict(list)
    for found in stale:
        by_line[found.entry.line].append(found.value)
    head, *parts = split(source)
    text = head.text
    for part in parts:
        if part.line in by_line:
            rest = _pruned(part.text, by_line[part.line])
            text += rest.lstrip("\n") if text[-2:] in ("", "\n\n") else rest
        else:
            text += part.text
    if additions:
        text = text.rstrip("\n") if text.strip() else f"version = {VERSION}"
        text = "\n".join([f"{text}\n", *additions])
    result = dataclasses.replace(source, text=text)
    parse(result)  # Never replace a good file with one that we would refuse.
    return result


def write(path: Path, source: KnownFile) -> None:
    replace_file(path, source.text.replace("\n", source.line_end).encode(source.encoding))


def _pruned(part: str, values: list[Value | None]) -> str:
    import tomlkit

    document = tomlkit.parse(part)
    (table,) = next(iter(document.values()))
    lists = {key.lower(): table[key] for key in table}
    for key, position in sorted(filter(None, values), reverse=True):
        del lists[key][position]
    comments = _comments_in(part)
    if None in values or not all(lists.values()):
        return "".join(comments)
    text = tomlkit.dumps(document)
    lost = Counter(comments) - Counter(_comments_in(text))
    return "".join(filter(str.strip, lost.elements())) + text


def _comments_in(entry: str) -> list[str]:
    """As lines, with the blank ones that set them apart. The last are about the next entry."""
    import tomlkit

    # With every text emptied, whatever follows a "#" is a comment.
    document = tomlkit.parse(entry)
    (table,) = next(iter(document.values()))
    for key, value in list(table.items()):
        holder, places = (value, range(len(value))) if isinstance(value, list) else (table, [key])
        for place in places:
            holder[place] = ""
    comments, follows_a_blank = [], False
    for line in io.StringIO(tomlkit.dumps(document)):
        code, sign, comment = line.partition("#")
        if sign:
            comments += ["\n"] if follows_a_blank and not code.strip() else []
            comments.append(sign + comment.removesuffix("\n") + "\n")
        follows_a_blank = line == "\n"
    return [*comments, "\n"] if follows_a_blank else comments
