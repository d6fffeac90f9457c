"""The hooks that `-p pytest_opverify` loads. They register the rest of the plugin."""

from __future__ import annotations

import pytest

from pytest_opverify import hookspecs
from pytest_opverify.backends import builtin
from pytest_opverify.plugin import (
    collection,
    faults,
    fixtures,
    options,
    results,
    runner,
    selection,
    unittests,
)
from pytest_opverify.plugin.header import Header
from pytest_opverify.plugin.marker import MARK
from pytest_opverify.plugin.summary import Summary


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)
    pluginmanager.register(builtin)
    pluginmanager.register(fixtures.unclaimed(pluginmanager))


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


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
    chosen = config.stash[options.SELECTION] = options.read_selection(config)
    for plugin in (collection, unittests, selection, runner, results, faults, Header(config)):
        config.pluginmanager.register(plugin)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Summary(chosen), "opverify-summary")
