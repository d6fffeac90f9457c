"""Names a passing test that proves nothing."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import pytest

from pytest_opverify.core.errors import WeakTestWarning
from pytest_opverify.plugin.options import SELECTION

__tracebackhide__ = True


def name_weaknesses(item: pytest.Item, messages: Sequence[str]) -> None:
    if messages and item.config.stash[SELECTION].strict:
        pytest.fail("\n".join([*messages, "--op-strict makes this an error."]), pytrace=False)
    for message in messages:
        # At the test, since no line of ours tells the user anything.
        line = (item.location[1] or 0) + 1
        warnings.warn_explicit(message, WeakTestWarning, str(item.path), line)
