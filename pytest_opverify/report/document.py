"""A report as JSON, and back. docs/reports.md describes the format.

What is read is held to the type annotations of our own records, so a damaged file is refused with
the place of its fault.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import sys
import types
import typing
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.files import MEGABYTE, read_file
from pytest_opverify.core.names import Device
from pytest_opverify.report.coverage import Coverage, measure
from pytest_opverify.report.ids import current_id
from pytest_opverify.report.record import OUTCOMES, Report, Result, Run
from pytest_opverify.report.recordings import answers


@dataclass(frozen=True)
class Stamp:
    """The name and version that begin each stored format."""

    noun: str
    version: int
    source: str
    """The flag that writes such a file."""

    @property
    def fields(self) -> dict[str, Any]:
        return {"format": f"pytest-opverify {self.noun}", "version": self.version}

    def foreign(self, path: Path) -> UsageError:
        return UsageError(
            f"{path}: it is no pytest-opverify {self.noun}. Name a file that {self.source} wrote."
        )

    def damaged(self, path: Path, detail: object) -> UsageError:
        return UsageError(
            f"{path}: the {self.noun} is cut off or damaged ({detail}). Copy it again, or make a "
            f"new one with {self.source}."
        )

    def unreadable(self, path: Path, detail: object) -> UsageError:
        return UsageError(
            f"{path}: it is no pytest-opverify {self.noun}, or it is cut off or damaged "
            f"({detail}). Copy it again, or name a file that {self.source} wrote."
        )

    def check(self, path: Path, document: Any) -> None:
        if not isinstance(document, dict) or document.get("format") != self.fields["format"]:
            raise self.foreign(path)
        version = document.get("version")
        if type(version) is not int or version < 1:
            raise self.damaged(path, f"its version is {version!r}")
        if version > self.version:
            raise UsageError(
                f"{path}: the {self.noun} has version {version}, and this release reads up to "
                f"{self.version}. Upgrade pytest-opverify."
            )


STAMP = Stamp("report", 2, "--op-report=FILE.json")
# About two million cases.
LARGEST = 512 * MEGABYTE

_ALWAYS = ("id", "run", "operator", "backend", "place", "dtype", "mode", "outcome", "ran")
_NUMBERS = ("share", "ulp", "scaled_ulp", "seconds")
_IF_SET = [f.name for f in dataclasses.fields(Result) if f.name not in (*_ALWAYS, *_NUMBERS)]
_OBJECTS = ("samples", "aspects")


def to_document(report: Report) -> dict[str, Any]:
    devices = sorted({result.device for result in report.results if result.device})
    numbers = {device: number for number, device in enumerate(devices)}
    totals = Counter(result.outcome for result in report.results)
    recordings = [dataclasses.asdict(answer) for answer in answers(report.results)]
    return {
        **STAMP.fields,
        "runs": [dict(vars(run)) for run in report.runs],
        "devices": [Device(*device)._asdict() for device in devices],
        "totals": {outcome: totals[outcome] for outcome in OUTCOMES if totals[outcome]},
        "coverage": [_coverage(coverage) for coverage in measure(report)],
        **({"recordings": recordings} if recordings else {}),
        "cases": [_case(result, numbers) for result in report.results],
    }


def _coverage(coverage: Coverage) -> dict[str, Any]:
    return {
        "backend": coverage.backend,
        "place": coverage.place,
        "device": coverage.model,
        "percent": coverage.count().percent,
        "forward": vars(coverage.count(gradient=False)),
        "gradient": vars(coverage.count(gradient=True)),
        "kernels": coverage.kernels,
    }


def _case(result: Result, devices: dict[tuple[str, ...], int]) -> dict[str, Any]:
    fields = vars(result)
    case = {name: fields[name] for name in _ALWAYS}
    case.update((name, fields[name]) for name in _IF_SET if fields[name])
    if result.device:
        case["device"] = devices[result.device]
    case.update((name, fields[name]) for name in _NUMBERS if fields[name] is not None)
    case.update((name, dict(fields[name])) for name in _OBJECTS if fields[name])
    return case


def dumps(document: dict[str, Any]) -> str:
    """One line for each case, so that `grep` and `diff` work on it."""

    def value(item: Any) -> str:
        if not (isinstance(item, list) and item):
            return json.dumps(item)
        return "[\n" + ",\n".join(map(json.dumps, item)) + "\n]"

    return "{\n" + ",\n".join(f'"{key}": {value(item)}' for key, item in document.items()) + "\n}\n"


def read_report(path: Path) -> Report:
    data = read_file(path, LARGEST)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        hint = "If it is a page, name the run's .json report."
        raise UsageError(f"{STAMP.unreadable(path, error)} {hint}") from None
    STAMP.check(path, document)
    try:
        return _from_document(document)
    except Misshapen as fault:
        raise STAMP.damaged(path, fault) from None


@dataclass(frozen=True)
class _Declared:
    backend: str
    place: str
    kernels: dict[str, dict[str, str]]
    device: str = ""


@dataclass(frozen=True)
class _Device:
    place: str
    name: str
    backend: str
    version: str


@dataclass(frozen=True)
class _Head:
    runs: tuple[Run, ...]
    devices: tuple[_Device, ...]
    coverage: tuple[_Declared, ...]


def _from_document(document: dict[str, Any]) -> Report:
    head = read_as(_Head, document, "")
    cases = document.get("cases")
    if not (isinstance(cases, list) and head.runs):
        raise Misshapen("it lacks its runs or its cases")
    devices = [list(vars(device).values()) for device in head.devices]
    results = [_result(case, f"cases[{i}]", devices, head) for i, case in enumerate(cases)]
    registries = {
        (found.backend, found.place, found.device): {k: [*own] for k, own in found.kernels.items()}
        for found in head.coverage
    }
    report = Report(head.runs, results, registries)
    return _from_version_1(report) if document["version"] == 1 else report


def _from_version_1(report: Report) -> Report:
    """It has one registry for all the cards of a place, and several ids for a case of ours."""
    sites = {result.site for result in report.results if result.device and not result.redirect}
    registries = {
        site: registry
        for where, registry in report.registries.items()
        for site in [site for site in sites if site[:2] == where[:2]] or [where]
    }
    results = [dataclasses.replace(r, id=current_id(r.id, r.operator)) for r in report.results]
    return Report(report.runs, results, registries)


def _result(case: Any, where: str, devices: list[list[str]], head: _Head) -> Result:
    if isinstance(case, dict):
        case = {"redirect": "", "reason": "", **case}
        if "device" in case:
            if type(case["device"]) is not int or case["device"] not in range(len(devices)):
                raise Misshapen("names no device of the report", where)
            case["device"] = devices[case["device"]]
        for name in (name for name in _OBJECTS if isinstance(case.get(name), dict)):
            case[name] = list(map(list, case[name].items()))
    result = read_as(Result, case, where)
    if not all(run in range(len(head.runs)) for run, *_ in ((result.run,), *result.tries)):
        raise Misshapen("names no run of the report", where)
    return result


T = TypeVar("T")
Reader = Callable[[Any], Any]


class Misshapen(ValueError):
    def __init__(self, problem: str, where: str = "") -> None:
        super().__init__(f"{where.lstrip('.')} {problem}".strip())
        self.problem, self.where = problem, where


def read_as(kind: type[T], value: Any, where: str) -> T:
    """Lists become tuples, and keys that `kind` does not have are dropped."""
    result: T = _at(where, _reader(kind), value)  # type: ignore[arg-type]
    return result


def _at(where: str, read: Reader, value: Any) -> Any:
    try:
        return read(value)
    except Misshapen as fault:
        raise Misshapen(fault.problem, where + fault.where) from None


def _require(holds: bool, value: Any, what: str) -> Any:
    if not holds:
        raise Misshapen(f"should be {what}, not {repr(value)[:60]}")
    return value


@functools.cache
def _reader(kind: Any) -> Reader:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return lambda value: _require(value in parts, value, f"one of {', '.join(parts)}")
    if origin is types.UnionType:  # Only ever with None.
        return lambda value: None if value is None else _reader(parts[0])(value)
    if origin is dict:
        return functools.partial(_read_dict, _reader(parts[1]))
    if origin is tuple:
        return functools.partial(_read_tuple, parts)
    if kind is float:
        return lambda value: _require(_is_number(value), value, "a number")
    if kind in (str, int, bool):
        word = {str: "text", int: "a whole number", bool: "true or false"}[kind]
        return lambda value: value if type(value) is kind else _require(False, value, word)
    fields = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}
    required = [name for name in fields if typing.is_typeddict(kind) or not hasattr(kind, name)]
    return functools.partial(_read_record, kind, fields, required)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _read_dict(read: Reader, value: Any) -> dict[str, Any]:
    _require(type(value) is dict, value, "an object")
    return {key: _at(f"[{key!r}]", read, item) for key, item in value.items()}


def _read_tuple(parts: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
    _require(type(value) is list, value, "a list")
    kinds = parts[:1] * len(value) if parts[-1] is ... else parts
    _require(len(value) == len(kinds), value, f"a list of {len(kinds)}")
    return tuple(_at(f"[{i}]", _reader(kinds[i]), item) for i, item in enumerate(value))


def _read_record(kind: Any, fields: dict[str, Reader], required: list[str], value: Any) -> Any:
    _require(type(value) is dict, value, "an object")
    for name in (name for name in required if name not in value):
        raise Misshapen(f"lacks {name!r}")
    known = (name for name in value if name in fields)
    return kind(**{name: _at(f".{name}", fields[name], value[name]) for name in known})
