"""Carries what no test report can from the process that runs the cases to the one that reports.

Under xdist that is a second channel on each worker's gateway, so it reaches other machines too.
"""

from __future__ import annotations

import collections
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest

_INPUT = "opverify"
_RELAY = pytest.StashKey["Relay"]()


@dataclass
class Worker:
    slot: int = 0
    """Its position among the first workers. One that replaces another takes over its slot."""
    latest: dict[str, Any] = field(default_factory=dict)
    """Its last message of each kind that has no listener."""
    heard: float = 0
    """When the last message arrived, but for those that are delivered at once."""
    ended: float | None = None


Listener = Callable[[Worker, Any], None]


def briefing(config: pytest.Config) -> dict[str, Any]:
    """What the controller has told this worker. Empty in any other process."""
    return dict(getattr(config, "workerinput", {}).get(_INPUT, {}))


def brief(node: Any, **facts: Any) -> None:
    node.workerinput.setdefault(_INPUT, {}).update(facts)


def post(config: pytest.Config, kind: str, message: Any) -> None:
    """`message` holds plain values only."""
    if _RELAY in config.stash:
        config.stash[_RELAY].deliver(Worker(), kind, message)
    elif channel := briefing(config).get("channel"):
        channel.send((kind, message))


class Relay:
    """The controller's end. It hands each message to the listener for its kind."""

    def __init__(self, config: pytest.Config) -> None:
        config.stash[_RELAY] = self
        self._listeners: dict[str, Listener] = {}
        self._urgent: set[str] = set()
        self._workers: dict[str, Worker] = {}
        self._specs: Sequence[object] = ()
        self._inbox: collections.deque[tuple[Worker, str, Any]] = collections.deque()

    def listen(self, kind: str, listener: Listener, at_once: bool = False) -> None:
        """With `at_once`, in the thread that receives it, and not only with the next report."""
        self._listeners[kind] = listener
        if at_once:
            self._urgent.add(kind)

    def worker_of(self, node: Any) -> Worker:
        return self._workers.get(node.gateway.id, Worker()) if node else Worker()

    def deliver(self, worker: Worker, kind: str, message: Any) -> None:
        if kind in self._listeners:
            self._listeners[kind](worker, message)
        else:
            worker.latest[kind] = message

    def catch_up(self) -> None:
        while self._inbox:
            self.deliver(*self._inbox.popleft())

    def _receive(self, worker: Worker, message: tuple[str, Any] | None) -> None:
        """In the gateway's thread."""
        if message is None:
            worker.ended = time.monotonic()
        elif message[0] in self._urgent:
            self.deliver(worker, *message)
        else:
            worker.heard = time.monotonic()
            self._inbox.append((worker, *message))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[object]) -> None:
        self._specs = specs

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_configure_node(self, node: Any) -> None:
        slots = (slot for slot, spec in enumerate(self._specs) if spec is node.gateway.spec)
        worker = self._workers[node.gateway.id] = Worker(next(slots, len(self._workers)))
        channel = node.gateway.newchannel()
        channel.setcallback(functools.partial(self._receive, worker), endmarker=None)
        brief(node, channel=channel, slot=worker.slot)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_node_collection_finished(self) -> None:
        self.catch_up()

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_testnodedown(self) -> None:
        self.catch_up()


_FAULTS = pytest.StashKey[set[str]]()
_WORKER_KEY = "opverify_faults"


def note_fault(config: pytest.Config, fault: str) -> None:
    """A backend plugin has failed. The summary says so, also if only an xdist worker saw it."""
    config.stash.setdefault(_FAULTS, set()).add(fault)
    if hasattr(config, "workeroutput"):
        config.workeroutput[_WORKER_KEY] = plugin_faults(config)


def plugin_faults(config: pytest.Config) -> list[str]:
    return sorted(config.stash.get(_FAULTS, ()))


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    for fault in getattr(node, "workeroutput", {}).get(_WORKER_KEY, ()):
        note_fault(node.config, fault)
