"""A report as JUnit XML, with a suite for each model of device."""

from __future__ import annotations

import re
from collections import Counter
from xml.etree import ElementTree as xml

from pytest_opverify.report.changes import REGRESSIONS, Comparison, describe
from pytest_opverify.report.record import FAILING, PASSING, Report, Result
from pytest_opverify.report.terminal import grouped
from pytest_opverify.report.verdict import flaws, missing_shards

OPENING = '<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="pytest-opverify"'
PROPERTIES = ("operator", "backend", "place", "redirect", "dtype", "mode", "outcome")
_ILLEGAL = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def properties_of(result: Result) -> dict[str, str]:
    values = {name: getattr(result, name) for name in PROPERTIES} | {"device": result.model}
    return {name: value for name, value in values.items() if value}


def to_junit(report: Report, comparison: Comparison | None) -> str:
    root = xml.Element("testsuites", name="pytest-opverify")
    for model, results in grouped(report.results, lambda result: result.model):
        suite = _add(root, "testsuite", name=model or "no device")
        uses = Counter(result.id for result in results)
        for result in results:
            _add_case(suite, result, is_alone=uses[result.id] == 1)
    problems = [*flaws(report), *(comparison.gaps if comparison else missing_shards(report))]
    for change in comparison.changes if comparison else ():
        if change.kind in REGRESSIONS and not (change.after and change.after.outcome in FAILING):
            problems.append(f"{change.kind}: {describe(change)}")
    if problems:
        suite = _add(root, "testsuite", name="the run")
        for problem in dict.fromkeys(problems):
            _add(_add(suite, "testcase", classname="the run", name=problem), "error", problem)
    for element in (root, *root):
        cases = list(element.iter("testcase"))
        element.set("tests", str(len(cases)))
        for attribute, tag in _COUNTS.items():
            element.set(attribute, str(sum(case.find(tag) is not None for case in cases)))
        element.set("time", f"{sum(float(case.get('time', 0)) for case in cases):.3f}")
    xml.indent(root)
    return OPENING.partition("\n")[0] + f"\n{xml.tostring(root, encoding='unicode')}\n"


def _add_case(suite: xml.Element, result: Result, is_alone: bool) -> None:
    test, bracket, parameters = result.id.partition("[")
    outer, _, name = test.rpartition("::")
    name += bracket + parameters
    # Most readers know a test by its class and name, and would fold two that share them.
    if not is_alone:
        name += f" {result.title} {''.join(result.device[3:])}".rstrip()
    name += f" on {result.model}" if result.model else ""
    classname = re.sub(r"\.py(?=::|$)", "", outer).replace("::", ".").replace("/", ".")
    case = _add(
        suite, "testcase", classname=classname, name=name, time=f"{result.seconds or 0:.3f}"
    )
    properties = _add(case, "properties")
    for key, value in properties_of(result).items():
        _add(properties, "property", name=key, value=value)
    why = result.message.partition("\n")[0] or result.reason
    message = ": ".join(filter(None, (result.outcome, result.tally, why)))
    if result.outcome in (*FAILING, "unfinished", "broken"):
        tag = "failure" if result.outcome in FAILING else "error"
        _add(case, tag, f"{result.message}\n\n{result.rerun}".strip(), message=message)
    elif result.outcome not in PASSING:
        _add(case, "skipped", result.reason, message=message)


def _add(parent: xml.Element, tag: str, text: str = "", /, **attributes: str) -> xml.Element:
    element = xml.SubElement(parent, tag, {k: _legal(value) for k, value in attributes.items()})
    element.text = _legal(text) or None
    return element


def _legal(text: str) -> str:
    return _ILLEGAL.sub(lambda found: ascii(found[0])[1:-1], text)
