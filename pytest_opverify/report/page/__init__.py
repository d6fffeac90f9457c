"""A report as one HTML file that loads nothing. Its scripts build the page from the JSON in it."""

from __future__ import annotations

import base64
import hashlib
import importlib.resources
import json
import string
from typing import Any

from pytest_opverify.core.names import ANY_DTYPE, ASPECTS, EAGER
from pytest_opverify.report.changes import KINDS, REGRESSIONS, Change, Comparison
from pytest_opverify.report.document import to_document
from pytest_opverify.report.record import FAILING, NOT_RUN, WORST_FIRST, Report, model_of
from pytest_opverify.report.recordings import standing_of
from pytest_opverify.report.support import MEANINGS, support_of
from pytest_opverify.report.terminal import dtype_order
from pytest_opverify.report.verdict import missing_shards, verdict_of

_SCRIPTS = (
    *("dom.js", "outcomes.js", "address.js", "filters.js", "runs.js", "cases.js"),
    *("matrix.js", "support.js", "coverage.js", "recordings.js", "changes.js", "main.js"),
)


def render(report: Report, comparison: Comparison | None) -> str:
    document = to_document(report)
    dtypes = {case["dtype"] for case in document["cases"]}
    for coverage in document["coverage"]:
        dtypes.update(*coverage["kernels"].values())
    for case, result in zip(document["cases"], report.results, strict=True):
        if result.recording and (standing := standing_of(result))[0] != "verified":
            case["gap"] = standing
    data = {
        **document,
        # JavaScript would round a large number.
        "runs": [{**run, "seed": str(run["seed"])} for run in document["runs"]],
        "devices": [
            {**one, "model": model_of(one["place"], one["name"])} for one in document["devices"]
        ],
        "verdict": verdict_of(report)._asdict(),
        "missing": list(missing_shards(report)),
        "support": _support(report),
        "comparison": comparison and _comparison(comparison),
        "terms": {
            "worstFirst": WORST_FIRST,
            "failing": FAILING,
            "notRun": NOT_RUN,
            "dtypes": sorted(dtypes, key=dtype_order),
            "anyDtype": ANY_DTYPE,
            "eager": EAGER,
            "aspects": ASPECTS,
            "meanings": MEANINGS,
            "kinds": KINDS,
            "regressions": REGRESSIONS,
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


def _support(report: Report) -> dict[str, Any]:
    support = support_of(report.results)
    return {
        "columns": [column._asdict() for column in support.columns],
        # The operator, the dtype, and for each column null or the standings and the ulp.
        "rows": [[*row, [*map(own.get, support.columns)]] for row, own in support.rows.items()],
    }


def _comparison(comparison: Comparison) -> dict[str, Any]:
    names = ("title", "summary", "is_worse", "circumstances", "gaps")
    return {
        **{name: getattr(comparison, name) for name in names},
        "changes": list(map(_change, comparison.changes)),
    }


def _change(change: Change) -> dict[str, Any]:
    fields = ("id", "operator", "backend", "place", "dtype", "mode")
    return {
        **{name: getattr(change.case, name) for name in fields},
        "kind": change.kind,
        "model": change.model,
        "before": change.before.outcome if change.before else "",
        "outcome": change.after.outcome if change.after else "",
        "states": change.states,
    }


def _asset(name: str) -> str:
    return (importlib.resources.files(__name__) / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
