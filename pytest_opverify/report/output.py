"""Writes a report in the forms that its file names ask for, and over no file but a report."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path

from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.files import read_file, replace_file, require_writable
from pytest_opverify.report import document, page
from pytest_opverify.report.changes import Change
from pytest_opverify.report.model import Report

_SUFFIXES = (".json", ".html", ".htm")
_FORMAT = document.STAMP.fields["format"]
# How our JSON begins, alone or in a page. A page's style comes before it.
_OURS = re.compile(rf'(\A\s*|<script id="data"[^>]*>)\{{\s*"format":\s*"{_FORMAT}"'.encode())
_HEAD = 2**16


def check_target(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"cannot tell the format of {path}. End the name in .json or .html.")
    require_writable(path)
    _refuse_other_file(path)


def is_report(path: Path) -> bool:
    """Also one that is cut off, or that an editor or `jq` has saved."""
    try:
        with path.open("rb") as file:
            if _OURS.search(file.read(_HEAD)):
                return True
        return bool(json.loads(read_file(path, document.LARGEST))["format"] == _FORMAT)
    except (OSError, ValueError, LookupError, TypeError, RecursionError, MemoryError):
        return False


def _refuse_other_file(path: Path) -> None:
    if path.is_file() and path.stat().st_size and not is_report(path):
        raise UsageError(
            f"{path} exists and is no report of ours, so it is not overwritten. Choose another "
            "name, or delete it."
        )


def write_report(
    report: Report, paths: Sequence[Path], changes: Sequence[Change] | None = None
) -> list[str]:
    """What went wrong. One file's fault does not cost the others."""
    content, problems = None, []
    for path in paths:
        try:
            content = content or document.to_document(report)
            is_json = path.suffix.lower() == ".json"
            text = document.dumps(content) if is_json else page.render(content, changes)
            path.parent.mkdir(parents=True, exist_ok=True)
            _refuse_other_file(path)
            replace_file(path, text.encode())
        except OSError as error:
            problems.append(f"cannot write {path}: {error.strerror}.")
        except MemoryError:
            problems.append(f"cannot write {path}: there is not enough memory.")
        except UsageError as error:
            problems.append(str(error))
    return problems
