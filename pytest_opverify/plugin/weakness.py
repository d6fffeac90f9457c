"""Names a passing test that proves nothing."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import pytest

from pytest_opverify.core.errors import WeakTestWarning
from pytest_opverify.plugin.options import SELECTION

if TYPE_CHECKING:
    from pytest_opverify.plugin.running import RunningCase

__tracebackhide__ = True


def name_weaknesses(item: pytest.Item, running: RunningCase) -> None:
    messages = [f"{running.case.title}: {weakness}" for weakness in running.weaknesses]
    if messages and item.config.stash[SELECTION].strict:
        pytest.fail("\n".join([*messages, "--op-strict makes this an error."]), pytrace=False)
    for message in messages:
        # At the test, since no line of ours tells the user anything.
        line = (item.location[1] or 0) + 1
        warnings.warn_explicit(message, WeakTestWarning, str(item.path), line)
