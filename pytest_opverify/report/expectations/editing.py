"""Adds entries for a run's failures and removes stale ones. No comment is ever dropped."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from pytest_opverify.core.files import replace_file
from pytest_opverify.core.text import encodable
from pytest_opverify.report.expectations.entries import SKIP, XFAIL, Expectations, pattern_for
from pytest_opverify.report.expectations.reading import VERSION, Source, comments_in, parse, split
from pytest_opverify.report.expectations.staleness import Stale, Value
from pytest_opverify.report.privacy import Privacy
from pytest_opverify.report.record import FATAL, NOT_THE_KERNELS, Result

_LONGEST_REASON = 160


def new_entries(known: Expectations, results: Sequence[Result], privacy: Privacy) -> list[str]:
    """By whole ids, so that an entry never hides a failure that nobody has seen."""
    groups: dict[Any, list[Result]] = defaultdict(list)
    for result in (result for result in results if result.outcome in ("failed", *FATAL)):
        action = SKIP if result.outcome in FATAL else XFAIL
        matching = [entry for entry in known.matching(result) if entry.action == action]
        families = set(result.failed_families).difference(*(entry.families for entry in matching))
        # Another run may have added it meanwhile. And no entry would excuse a faulty test.
        is_listed = any(not entry.families for entry in matching)
        if (
            is_listed
            or (result.failed_families and not families)
            or result.reason == NOT_THE_KERNELS
        ):
            continue
        result = dataclasses.replace(result, message=privacy.result(result).message)
        place = result.real_place.partition(":")[0]
        selectors = (result.backend, result.operator, place, tuple(sorted(families)))
        groups[(result.id.partition("[")[0], result.outcome, *selectors)].append(result)
    return [_entry(*key[2:], cases=cases) for key, cases in sorted(groups.items())]


def _entry(*selectors: Any, cases: list[Result]) -> str:
    ids = list(dict.fromkeys(pattern_for(case.id) for case in cases))
    table = tomlkit.table()
    table["id"] = tomlkit.item(ids).multiline(True) if ids[1:] else ids[0]
    for key, value in zip(("backend", "operator", "place", "family"), selectors, strict=True):
        if value:
            table[key] = list(value) if isinstance(value, tuple) else value
    table["reason"] = _reason(cases[0])
    entries = tomlkit.aot()
    entries.append(table)
    text = tomlkit.dumps({SKIP if cases[0].outcome in FATAL else XFAIL: entries})
    # tomlkit writes this one character in the way of TOML 1.1, which Python cannot read yet.
    return encodable(re.sub(r"\\(.)", lambda m: r"\u001b" if m[1] == "e" else m[0], text))


def _reason(case: Result) -> str:
    line = case.message.strip().partition("\n")[0]
    line = re.sub(rf"^{re.escape(case.operator)} on {case.backend} .*?: ", "", line)
    return line[:_LONGEST_REASON].strip() or case.outcome


def edited(source: Source, stale: Sequence[Stale], additions: Sequence[str]) -> Source:
    by_line: dict[int, list[Value | None]] = defaultdict(list)
    for found in stale:
        by_line[found.entry.line].append(found.value)
    text = ""
    for line, part in split(source.text).items():
        part = _pruned(part, by_line[line]) if line in by_line else part
        text += part.lstrip("\n") if line in by_line and (text[-2:] in ("", "\n\n")) else part
    if additions:
        text = text.rstrip("\n") if text.strip() else f"version = {VERSION}"
        text = "\n".join([f"{text}\n", *additions])
    result = dataclasses.replace(source, text=text)
    parse(result)  # Never replace a good file with one that we would refuse.
    return result


def write(path: Path, source: Source) -> None:
    replace_file(path, source.text.replace("\n", source.line_end).encode(source.encoding))


def _pruned(part: str, values: list[Value | None]) -> str:
    document = tomlkit.parse(part)
    (table,) = next(iter(document.values()))
    lists = {key.lower(): table[key] for key in table}
    for key, position in sorted(filter(None, values), reverse=True):
        del lists[key][position]
    if None in values or not all(lists.values()):
        return "".join(_comments_alone(part))
    text = tomlkit.dumps(document)
    lost = Counter(c[0] for c in comments_in(part)) - Counter(c[0] for c in comments_in(text))
    return "".join(f"{comment}\n" for comment in lost.elements()) + text


def _comments_alone(part: str) -> Iterator[str]:
    """With the blank lines that set them apart. The last ones are about the next entry."""
    end = 0
    for comment in comments_in(part):
        yield "\n" * part[end : comment.start()].rstrip(" \t").endswith("\n\n") + comment[0] + "\n"
        end = comment.end()
    yield "\n" * part[end:].endswith("\n\n")
