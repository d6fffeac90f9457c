"""Makes a test end as the verdicts of its cases say."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import pytest

from pytest_opverify.core.errors import ReferenceFault, UsageError, WeakTestWarning
from pytest_opverify.plugin.collection import RUNS
from pytest_opverify.plugin.options import SELECTION

if TYPE_CHECKING:
    from pytest_opverify.core.run import CaseRun

__tracebackhide__ = True

_SLIPS = (NameError, ImportError, UsageError)


def enforce(item: pytest.Item, runs: Sequence[CaseRun], skips: Sequence[str] = ()) -> None:
    """Fail, warn or skip. `skips` are further reasons why the test is no pass."""
    verdicts = [(run, run.verdict) for run in runs if run.verdict]
    for run, verdict in verdicts:
        if verdict.outcome == "failed":
            _fail(f"{run.case.title}: {verdict.reason}", verdict.cause)
    flaws = [
        f"{run.case.title}: {text}"
        for run, verdict in verdicts
        for text in (*run.overlooked, *verdict.weaknesses)
        if not is_accepted(item, text, run.case.title)
    ]
    if flaws and item.config.stash[SELECTION].strict:
        _fail("\n".join([*flaws, "--op-strict makes this an error."]), None)
    for text in flaws:
        # At the test, since no line of ours tells the user anything.
        warnings.warn_explicit(text, WeakTestWarning, str(item.path), (item.location[1] or 0) + 1)
    gaps = [found.reason for _, found in verdicts if found.is_skip]
    if reason := "; ".join(dict.fromkeys(filter(None, [*gaps, *skips]))):
        raise pytest.skip.Exception(reason, _use_item_location=True)


def _fail(text: str, cause: BaseException | None) -> None:
    __tracebackhide__ = cause is not None  # With no frame left, pytest would add a remark.
    if cause is None:
        pytest.fail(text, pytrace=False)
    # Imported here, since it brings in NumPy.
    from pytest_opverify.checks.exhibit import exhibits_of, failure

    raise failure(text, *exhibits_of(cause)).with_traceback(cause.__traceback__)


def may_be_the_kernels(item: pytest.Item, call: pytest.CallInfo[None]) -> bool:
    """Whether a failure can be a known one: the kernel was called, and the test is sound."""
    error, runs = call.excinfo.value if call.excinfo else None, item.stash.get(RUNS, [])
    if call.when == "setup" or isinstance(error, ReferenceFault):
        return False
    for verdict in (run.verdict for run in runs):
        if verdict and verdict.outcome == "failed" and call.when == "call":
            return verdict.cause is not None
    if any(run.attempts for run in runs):
        return True
    # An OpTest and a test with `op` call their kernels through us. Any other does so unseen.
    relies_on_us = getattr(getattr(item, "cls", None), "_relies_on_its_checks", None)
    if any(run.has_op for run in runs) or (relies_on_us and relies_on_us(item)):
        return False
    return not isinstance(error, _SLIPS)


def is_accepted(item: pytest.Item, weakness: str, title: str) -> bool:
    """By a mark that names our warning. A filter for the whole run says nothing of one test."""
    for mark in item.iter_markers("filterwarnings"):
        for spec in mark.args:
            action, message, category, *_ = (part.strip() for part in f"{spec}::".split(":"))
            is_ours = category.rpartition(".")[2] == WeakTestWarning.__name__
            if is_ours and re.match(message, f"{title}: {weakness}", re.IGNORECASE):
                return action == "ignore"
    return False
