"""Carries the failures of backend plugins to the summary, also from xdist workers."""

from __future__ import annotations

from typing import Any

import pytest

_FAULTS = pytest.StashKey[set[str]]()
_WORKER_KEY = "opverify_faults"


def note_fault(config: pytest.Config, fault: str) -> None:
    config.stash.setdefault(_FAULTS, set()).add(fault)
    if hasattr(config, "workeroutput"):
        config.workeroutput[_WORKER_KEY] = plugin_faults(config)


def plugin_faults(config: pytest.Config) -> list[str]:
    return sorted(config.stash.get(_FAULTS, ()))


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    for fault in getattr(node, "workeroutput", {}).get(_WORKER_KEY, ()):
        note_fault(node.config, fault)
