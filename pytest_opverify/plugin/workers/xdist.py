"""What xdist needs in order to outlive any number of crashes. It still does all the scheduling.

Every use of a private name of xdist or execnet is here, with the source line, as of xdist 3.9, or
the upstream issue that forces it.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Generator
from typing import Any

import pytest


def allow_another_restart(config: pytest.Config) -> None:
    """xdist's default limit is there for a collection that crashes, and still holds for that."""
    # xdist/dsession.py:61 reads the limit once, and :267 counts every death against it.
    session: Any = config.pluginmanager.get_plugin("dsession")
    is_default = config.getoption("maxworkerrestart", None) is None
    if is_default and getattr(session, "_max_worker_restart", None) is not None:
        session._max_worker_restart += 1


def keep_pipe_from_children(channel: Any) -> None:
    """In a worker. xdist learns of its death by the pipe's end, which a forked pool would delay."""

    # execnet keeps the pipe to itself (`init_popen_io` in execnet/gateway_base.py).
    def let_go() -> None:
        with (
            contextlib.suppress(AttributeError, OSError, ValueError),
            open(os.devnull, "wb") as null,
        ):
            os.dup2(null.fileno(), channel.gateway._io.outfile.fileno(), inheritable=False)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=let_go)


def has_ended_in_order(report: pytest.TestReport) -> bool:
    """xdist reports a worker that was interrupted as one that crashed (dsession.py:464)."""
    return str(report.when) == "???" and hasattr(getattr(report, "node", None), "workeroutput")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    # xdist/workermanage.py:392 lets the error of a closed channel end the whole run.
    send = node.sendcommand

    def sendcommand(*args: Any, **kwargs: Any) -> None:
        # A worker may have died a moment ago. Its tests go to others once xdist has noticed.
        with contextlib.suppress(OSError):
            send(*args, **kwargs)

    node.sendcommand = sendcommand


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(ids: Any) -> None:
    # The scheduler keeps the ids of every worker that there has ever been.
    if isinstance(ids, list):
        ids[:] = map(sys.intern, ids)


@pytest.hookimpl(optionalhook=True, wrapper=True)
def pytest_xdist_make_scheduler() -> Generator[None, Any, Any]:
    scheduler = yield
    if hasattr(scheduler, "assigned_work"):
        _never_rerun_a_crash(scheduler)
    elif hasattr(scheduler, "_removed2pending"):
        _resume_each_worker(scheduler)
    return scheduler


def _never_rerun_a_crash(scheduler: Any) -> None:
    """With loadscope, loadfile and loadgroup, the next worker would begin with the same test."""
    # https://github.com/pytest-dev/pytest-xdist/pull/1371, and issue 1378 for the finished scopes.
    remove_node = scheduler.remove_node

    def without_the_crash(node: Any) -> Any:
        units = scheduler.assigned_work[node]
        pending = [(unit, test) for unit in units.values() for test in unit if not unit[test]]
        for unit, test in pending[:1]:
            unit[test] = True
        for scope in [scope for scope, unit in units.items() if all(unit.values())]:
            del units[scope]
        remove_node(node)
        return pending[0][1] if pending else None

    scheduler.remove_node = without_the_crash


def _resume_each_worker(scheduler: Any) -> None:
    """With `--dist=each`, a new worker gets the rest of the one it replaces, and no more."""
    # xdist/scheduler/each.py:96 takes any dead worker of an equal spec, and :147 gives a worker
    # that has not started the whole collection.
    add_node, add_collection = scheduler.add_node, scheduler.add_node_collection

    def held_back(node: Any) -> None:
        add_node(node)
        if scheduler.collection_is_completed:
            scheduler._started.append(node)

    def taking_over(node: Any, collection: Any, *rest: Any, **named: Any) -> None:
        left = scheduler._removed2pending
        own = {dead: left[dead] for dead in left if dead.gateway.spec is node.gateway.spec}
        if own or not scheduler.collection_is_completed:
            scheduler._removed2pending = own | left  # The first of an equal spec is taken.
            add_collection(node, collection, *rest, **named)
        if own and scheduler.node2pending[node]:
            scheduler.node2collection[node] = collection
            scheduler._started.remove(node)

    scheduler.add_node, scheduler.add_node_collection = held_back, taking_over
