"""The hooks that `-p pytest_opverify` loads. The rest waits for a flag or a marked test."""

from __future__ import annotations

import os
import re
from collections.abc import Generator
from typing import Any

import pytest

from pytest_opverify import bytecode, hookspecs
from pytest_opverify.plugin import fixtures, flags
from pytest_opverify.plugin.marker import KEYWORDS, MARK, is_marked_unittest

_LEGACY_PLUGIN = "opverify-legacy"
_NO_HARNESS = r"No module named '(\w+\.)*(op_test|op_test_xpu|get_test_cover_info)'"


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    bytecode.import_plainly()
    pluginmanager.add_hookspecs(hookspecs)
    pluginmanager.register(fixtures.unclaimed(pluginmanager))


def pytest_addoption(parser: pytest.Parser) -> None:
    flags.add_flags(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if not config.getoption("op_list"):
        return None
    from pytest_opverify.plugin.listing import describe_machine

    print("\n".join(describe_machine(config)))
    return pytest.ExitCode.OK


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _outdate_reports(early_config)
    # Already now, since a conftest may import what the legacy plugin supplies.
    _start_legacy(early_config)
    if flags.is_catalog_run(early_config):
        from pytest_opverify.plugin import catalog_run

        early_config.pluginmanager.register(catalog_run)


def _outdate_reports(config: pytest.Config) -> None:
    options = config.known_args_namespace
    # A worker reads the same command line, before anything else tells it what it is.
    if getattr(options, "op_report", None) and "PYTEST_XDIST_WORKER" not in os.environ:
        from pytest_opverify.plugin.reporting import set_reports_aside
        from pytest_opverify.plugin.run_options import runs_tests

        if runs_tests(options):
            set_reports_aside(config, options)


def _start_legacy(config: pytest.Config) -> None:
    if flags.wants_legacy(config) and not config.pluginmanager.has_plugin(_LEGACY_PLUGIN):
        from pytest_opverify.legacy.plugin import Legacy

        config.pluginmanager.register(Legacy(config), _LEGACY_PLUGIN)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{MARK}(op=None, *, {', '.join(KEYWORDS[1:])}): run the test on every place and in every "
        "dtype. Import it from pytest_opverify.",
    )
    _start_legacy(config)
    # The controller of an xdist run never sees a test.
    is_distributed = config.getoption("dist", "no") != "no" or hasattr(config, "workerinput")
    has_listener = config.hook.pytest_opverify_results.get_hookimpls()
    if is_distributed or has_listener or flags.is_any_given(config) or flags.is_catalog_run(config):
        _assemble(config)
    else:
        config.pluginmanager.register(_Sentry())


def pytest_exception_interact(node: Any, report: pytest.CollectReport | pytest.TestReport) -> None:
    is_unexplained = report.when == "collect" and not flags.wants_legacy(node.config)
    if is_unexplained and re.search(_NO_HARNESS, report.longreprtext):
        report.sections.append(("opverify", "Pass --op-legacy, which supplies this module."))


def _assemble(config: pytest.Config) -> None:
    from pytest_opverify.plugin.assembly import assemble

    assemble(config)


class _Sentry:
    """Assembles the plugin at the first marked test, and passes on the call that it has missed."""

    def _make_way(self, config: pytest.Config) -> None:
        # These hooks nest, so an outer one may come here second.
        if config.pluginmanager.is_registered(self):
            config.pluginmanager.unregister(self)
            _assemble(config)

    @pytest.hookimpl(wrapper=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None, None, None]:
        if metafunc.definition.get_closest_marker(MARK) is None:
            return (yield)
        from pytest_opverify.plugin import collection

        self._make_way(metafunc.config)
        return (yield from collection.pytest_generate_tests(metafunc))

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str) -> Generator[None, Any, Any]:
        found = yield
        if not is_marked_unittest(found):
            return found
        from pytest_opverify.plugin import unittests

        self._make_way(collector.config)
        return unittests.variants_of(found, collector, name)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if item.get_closest_marker(MARK) is not None:
            from pytest_opverify.plugin.runner import refuse_unexpanded

            refuse_unexpanded(item)
