"""What a failure adds to its result: the message, the pictures and the saved data."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import pytest

from pytest_opverify.checks.exhibit import Exhibit, exhibits_of
from pytest_opverify.core.errors import describe
from pytest_opverify.core.run import CaseRun
from pytest_opverify.core.text import encodable
from pytest_opverify.plugin.options import SELECTION
from pytest_opverify.plugin.relay import post
from pytest_opverify.plugin.run_options import RUN_OPTIONS
from pytest_opverify.report.picture import picture_of
from pytest_opverify.report.record import Result

_LONGEST_MESSAGE = 10_000
_MOST_PICTURES = 6


def detailed(
    result: Result, item: pytest.Item, call: pytest.CallInfo[None], run: CaseRun | None
) -> Result:
    """For a failure, known or not. Without an exception, only known families have failed."""
    error = call.excinfo.value if call.excinfo else None
    error = None if isinstance(error, pytest.skip.Exception) else error
    exhibits = exhibits_of(error) if error else []
    fields: dict[str, Any] = {"id": item.nodeid, "message": _message(error) if error else ""}
    if run is not None:
        failed = tuple(sorted(run.failed_families))
        if failed and (error is None or any(exhibit.family for exhibit in exhibits)):
            fields["failed_families"] = failed
        else:
            fields["families"], failed = (), ()
        suspect = run.kernels.suspect(is_gradient=failed == ("gradients",))
        fields["kernels"] = (suspect,) if suspect else ()
    options = item.config.stash[RUN_OPTIONS]
    if options.wants_details:
        found = [(wrong, exhibit.family) for exhibit in exhibits for wrong in exhibit.mismatches]
        with contextlib.suppress(MemoryError, ValueError):  # The test may have reshaped an array.
            fields["pictures"] = tuple(picture_of(*one) for one in found[:_MOST_PICTURES])
    result = dataclasses.replace(result, **fields)
    if options.failures is None or result.outcome == "xfailed" or run is None:
        return result
    exhibits = [
        dataclasses.replace(exhibit, arguments=exhibit.arguments or run.last_call)
        for exhibit in exhibits or [Exhibit()] * (run.last_call is not None)
    ]
    return _saved(result, exhibits, item.config)


def _message(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    if not (text and isinstance(error, (AssertionError, pytest.fail.Exception))):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    if len(text) > _LONGEST_MESSAGE:
        # Paddle says what is wrong at the end, and others at the start.
        text = f"{text[: _LONGEST_MESSAGE // 2]}\n[...]\n{text[-_LONGEST_MESSAGE // 2 :]}"
    return encodable(text)


def _saved(result: Result, exhibits: list[Exhibit], config: pytest.Config) -> Result:
    from pytest_opverify.plugin.command_line import privacy_of
    from pytest_opverify.report.failures import file_name, pack_failure

    names, seed, shared = [], config.stash[SELECTION].seed, privacy_of(config).result(result)
    for exhibit in exhibits:
        try:
            data = pack_failure(shared, exhibit, seed)
        except Exception as error:
            post(config, "unsaved", encodable(f"{result.id} was not saved: {describe(error)}"))
        else:
            names.append(file_name(result, exhibit.family, seed))
            post(config, "failure", (names[-1], data))
    return dataclasses.replace(result, saved=tuple(names))
