"""Writes a report in the forms that its file names ask for."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.files import replace_file, require_writable
from pytest_opverify.report import document, page
from pytest_opverify.report.changes import Change
from pytest_opverify.report.model import Report

_SUFFIXES = (".json", ".html", ".htm")


def check_target(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"cannot tell the format of {path}. End the name in .json or .html.")
    require_writable(path)


def write_report(
    report: Report, paths: Sequence[Path], changes: Sequence[Change] | None = None
) -> list[str]:
    """What went wrong. One file's fault does not cost the others."""
    content, problems = document.to_document(report), []
    for path in paths:
        is_json = path.suffix.lower() == ".json"
        text = document.dumps(content) if is_json else page.render(content, changes)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, text.encode())
        except OSError as error:
            problems.append(f"cannot write {path}: {error.strerror}.")
    return problems
