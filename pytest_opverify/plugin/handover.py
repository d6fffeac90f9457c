"""Hands a failure's data to a kernel's developer: as a file, and in the debugger."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify.core.errors import describe, encodable
from pytest_opverify.plugin.collection import RUNS
from pytest_opverify.plugin.options import SELECTION, privacy_of
from pytest_opverify.plugin.workers.channel import post
from pytest_opverify.report.ids import without_group
from pytest_opverify.report.record import Result

if TYPE_CHECKING:
    from pytest_opverify.checks.failure import Exhibit
    from pytest_opverify.core.run import CaseRun


def saved(result: Result, exhibits: list[Exhibit], run: CaseRun, item: pytest.Item) -> Result:
    names, config = [], item.config
    for exhibit in exhibits:
        try:
            name, data = packed(result, exhibit, run, item)
        except Exception as error:
            post(config, "unsaved", encodable(f"{result.id} was not saved: {describe(error)}"))
        else:
            names.append(name)
            post(config, "failure", (name, data))
    return dataclasses.replace(result, saved=tuple(names))


def packed(result: Result, exhibit: Exhibit, run: CaseRun, item: pytest.Item) -> tuple[str, bytes]:
    """The name and the content of a saved failure."""
    from pytest_opverify.report.failures import file_name, pack_failure
    from pytest_opverify.report.sources import access_to

    config = item.config
    result = dataclasses.replace(result, id=without_group(result.id))
    seed, privacy = config.stash[SELECTION].seed, privacy_of(config)
    share = functools.partial(privacy.usable, public=" ".join(result.key))
    access = access_to(run, exhibit, config.invocation_params.dir, share)
    if "monkeypatch" in getattr(item, "fixturenames", ()) and not exhibit.setting:
        exhibit = dataclasses.replace(exhibit, setting="what the test has set with monkeypatch")
    data = pack_failure(privacy.result(result), exhibit, seed, access, share)
    return file_name(result, exhibit.family, seed), data


@pytest.hookimpl(tryfirst=True)
def pytest_exception_interact(node: Any, call: pytest.CallInfo[None]) -> None:
    """`--pdb` opens the innermost frame, so a check that disagreed gets one with its data."""
    if not (node.config.getoption("usepdb", False) and call.excinfo and RUNS in node.stash):
        return
    from pytest_opverify.checks.calls import frame_for_debugger

    frame_for_debugger(call.excinfo.value)
