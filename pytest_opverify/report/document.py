"""A report as JSON, and back. docs/reports.md describes the format."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.files import MEGABYTE, read_file
from pytest_opverify.core.names import Device
from pytest_opverify.report.coverage import Coverage, measure
from pytest_opverify.report.model import Report, Run
from pytest_opverify.report.record import OUTCOMES, Result
from pytest_opverify.report.shapes import Misshapen, read_as
from pytest_opverify.report.stamp import Stamp

STAMP = Stamp("report", 1, "--op-report=FILE.json")
# About two million cases.
LARGEST = 512 * MEGABYTE

_ALWAYS = ("id", "run", "operator", "backend", "place", "dtype", "mode", "outcome", "ran")
_IF_SET = [f.name for f in dataclasses.fields(Result) if f.name not in (*_ALWAYS, "share")]


def to_document(report: Report) -> dict[str, Any]:
    devices = sorted({result.device for result in report.results if result.device})
    numbers = {device: number for number, device in enumerate(devices)}
    totals = Counter(result.outcome for result in report.results)
    return {
        **STAMP.fields,
        "runs": [dict(vars(run)) for run in report.runs],
        "devices": [Device(*device)._asdict() for device in devices],
        "totals": {outcome: totals[outcome] for outcome in OUTCOMES if totals[outcome]},
        "coverage": [_coverage(coverage) for coverage in measure(report)],
        "cases": [_case(result, numbers) for result in report.results],
    }


def _coverage(coverage: Coverage) -> dict[str, Any]:
    return {
        "backend": coverage.backend,
        "place": coverage.place,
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
    if result.share is not None:
        case["share"] = result.share
    if result.samples:
        case["samples"] = dict(result.samples)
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
        start = data[:200].replace(b"\0", b"")
        if start.lstrip().startswith(b"<"):
            raise UsageError(f"{path}: it is a page. Name the run's .json report.") from None
        is_ours = STAMP.fields["format"].encode() in start or start.strip()[:1] in (b"", b"{")
        raise STAMP.damaged(path, error) if is_ours else STAMP.foreign(path) from None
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
        (found.backend, found.place): {name: list(dtypes) for name, dtypes in found.kernels.items()}
        for found in head.coverage
    }
    return Report(head.runs, results, registries)


def _result(case: Any, where: str, devices: list[list[str]], head: _Head) -> Result:
    if isinstance(case, dict):
        case = {"redirect": "", "reason": "", **case}
        if "device" in case:
            if type(case["device"]) is not int or case["device"] not in range(len(devices)):
                raise Misshapen("names no device of the report", where)
            case["device"] = devices[case["device"]]
        if isinstance(case.get("samples"), dict):
            case["samples"] = list(map(list, case["samples"].items()))
    result = read_as(Result, case, where)
    if result.run not in range(len(head.runs)):
        raise Misshapen("names no run of the report", where)
    return result
