"""Registers the parts of the plugin that a run needs."""

from __future__ import annotations

import contextlib

import pytest

from pytest_opverify.plugin import (
    announcing,
    collection,
    exits,
    faults,
    handover,
    health,
    hypotheses,
    options,
    results,
    run_options,
    runner,
    selection,
    unittests,
    xdist_repairs,
)
from pytest_opverify.plugin.gathering import Gathering
from pytest_opverify.plugin.header import FirstReport, Header
from pytest_opverify.plugin.relay import Relay, briefing
from pytest_opverify.plugin.summary import Summary


def assemble(config: pytest.Config) -> None:
    config.stash[options.SELECTION] = options.read_selection(config)
    given = config.stash[run_options.RUN_OPTIONS] = run_options.read_run_options(config)
    register, is_worker = config.pluginmanager.register, hasattr(config, "workerinput")
    for plugin in (collection, unittests, selection, runner, hypotheses, results, faults):
        register(plugin)
    register(Header(config))
    if given.expect:
        from pytest_opverify.plugin.known import Known

        register(Known(config), collection.KNOWN_PLUGIN)
    if not run_options.runs_tests(config.option):
        return
    for plugin in (announcing, health):
        register(plugin)
    register(handover.Handover(config))
    if is_worker or given.timeout:
        from pytest_opverify.plugin.watchdog import Watchdog

        register(Watchdog(config))
    if is_worker:
        register(FirstReport())
        register(health.Retirement(config))
        if not config.getoption("forked", False):  # There the child runs the case, and reports.
            xdist_repairs.keep_pipe_from_children(briefing(config).get("channel"))
    else:
        _assemble_controller(config)


def _assemble_controller(config: pytest.Config) -> None:
    """Without xdist, that is the one process."""
    relay = Relay(config)
    gathering = Gathering(config, relay)
    plugins: list[object] = [relay, gathering, Summary(config, gathering, relay)]
    if config.getoption("dist", "no") != "no":
        from pytest_opverify.plugin.crashes import Crashes
        from pytest_opverify.plugin.termination import Termination

        plugins += [xdist_repairs, Crashes(config, relay), Termination(gathering)]
    else:
        undo = contextlib.ExitStack()
        config.add_cleanup(undo.close)
        undo.enter_context(exits.guarded(config))
    for plugin in plugins:
        config.pluginmanager.register(plugin)
