"""A report as one HTML file that loads nothing. Its scripts build the page from the JSON in it."""

from __future__ import annotations

import base64
import hashlib
import importlib.resources
import json
import string
from collections.abc import Sequence
from typing import Any

from pytest_opverify.core.names import EAGER
from pytest_opverify.report.changes import KINDS, Change
from pytest_opverify.report.record import FAILING, NOT_RUN, WORST_FIRST
from pytest_opverify.report.terminal import dtype_order

_SCRIPTS = ("dom.js", "outcomes.js", "runs.js", "cases.js", "matrix.js", "tables.js", "main.js")


def render(document: dict[str, Any], changes: Sequence[Change] | None) -> str:
    dtypes = {case["dtype"] for case in document["cases"]}
    for coverage in document["coverage"]:
        dtypes.update(*coverage["kernels"].values())
    data = {
        **document,
        # JavaScript would round a large number.
        "runs": [{**run, "seed": str(run["seed"])} for run in document["runs"]],
        "changes": None if changes is None else _changes(changes),
        "terms": {
            "worstFirst": WORST_FIRST,
            "failing": FAILING,
            "notRun": NOT_RUN,
            "dtypes": sorted(dtypes, key=dtype_order),
            "eager": EAGER,
        },
    }
    style, script = _asset("page.css"), "\n".join(['"use strict";', *map(_asset, _SCRIPTS)])
    return string.Template(_asset("page.html")).substitute(
        style=style,
        style_hash=_digest(style),
        script=script,
        script_hash=_digest(script),
        # Without "<", no text of a user's can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _changes(changes: Sequence[Change]) -> list[dict[str, str]]:
    fields = ("id", "operator", "backend", "place", "dtype", "mode")
    return [
        {
            **{name: getattr(change.case, name) for name in fields},
            "kind": change.kind,
            "model": change.model,
            "before": change.before.outcome if change.before else "",
            "outcome": change.after.outcome if change.after else "",
        }
        for change in sorted(changes, key=lambda change: KINDS.index(change.kind))
    ]


def _asset(name: str) -> str:
    return (importlib.resources.files(__name__) / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
