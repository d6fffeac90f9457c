"""The hooks that `-p pytest_opverify` loads. They register the rest of the plugin."""

from __future__ import annotations

import pytest

from pytest_opverify import hookspecs
from pytest_opverify.backends import builtin
from pytest_opverify.plugin import (
    announcing,
    catalog_run,
    collection,
    faults,
    fixtures,
    health,
    options,
    results,
    run_options,
    runner,
    selection,
    unittests,
    xdist_repairs,
)
from pytest_opverify.plugin.gathering import Gathering
from pytest_opverify.plugin.header import Header
from pytest_opverify.plugin.marker import MARK
from pytest_opverify.plugin.relay import Relay, briefing
from pytest_opverify.plugin.summary import Summary


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)
    pluginmanager.register(builtin)
    pluginmanager.register(fixtures.unclaimed(pluginmanager))


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)
    run_options.add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if not config.getoption("op_list"):
        return None
    from pytest_opverify.plugin.listing import describe_machine

    print("\n".join(describe_machine(config)))
    return pytest.ExitCode.OK


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # Already now, since a conftest may import what the legacy plugin supplies.
    _start_legacy(early_config)
    if catalog_run.is_catalog_run(early_config):
        early_config.pluginmanager.register(catalog_run)


def _start_legacy(config: pytest.Config) -> None:
    if options.wants_legacy(config) and not config.pluginmanager.has_plugin("opverify-legacy"):
        from pytest_opverify.legacy.plugin import Legacy

        config.pluginmanager.register(Legacy(config), "opverify-legacy")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{MARK}(op=None, *, ref, dtypes, places, backends, modes, out_dtype, rtol, atol, "
        "inplace, allow_fallback, allow_tf32): run the test on every place and in every dtype. "
        "Import it from pytest_opverify.",
    )
    _start_legacy(config)
    config.stash[options.SELECTION] = options.read_selection(config)
    given = config.stash[run_options.RUN_OPTIONS] = run_options.read_run_options(config)
    register, is_worker = config.pluginmanager.register, hasattr(config, "workerinput")
    for plugin in (collection, unittests, selection, runner, results, faults, Header(config)):
        register(plugin)
    if given.expect:
        from pytest_opverify.plugin.known import Known

        register(Known(config), collection.KNOWN_PLUGIN)
    if not run_options.runs_tests(config):
        return
    register(announcing)
    register(health)
    if is_worker or given.timeout:
        from pytest_opverify.plugin.watchdog import Watchdog

        register(Watchdog(config))
    if is_worker:
        register(health.Retirement(config))
        if not config.getoption("forked", False):  # There the child runs the case, and reports.
            xdist_repairs.keep_pipe_from_children(briefing(config).get("channel"))
    else:
        _start_controller(config)


def _start_controller(config: pytest.Config) -> None:
    """Without xdist, that is the one process."""
    relay = Relay(config)
    gathering = Gathering(config, relay)
    plugins: list[object] = [relay, gathering, Summary(config, gathering, relay)]
    if config.getoption("dist", "no") != "no":
        from pytest_opverify.plugin.crashes import Crashes
        from pytest_opverify.plugin.termination import Termination

        plugins += [xdist_repairs, Crashes(config, relay), Termination(gathering)]
    for plugin in plugins:
        config.pluginmanager.register(plugin)
