"""The hooks that `-p pytest_opverify` loads: they register the parts that this run needs.

NumPy is imported only once a test has the marker, and a framework only once a case needs it.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Generator
from typing import Any

import pytest

from pytest_opverify import hookspecs
from pytest_opverify.plugin import (
    collection,
    fixtures,
    handover,
    options,
    results,
    runtest,
    selection,
    unittests,
)
from pytest_opverify.plugin.marker import KEYWORDS, MARK
from pytest_opverify.plugin.session import (
    Closer,
    FirstReport,
    Gathering,
    Header,
    StepDisplay,
    StepWatch,
    Summary,
    Termination,
)
from pytest_opverify.plugin.workers import channel, health, trail, xdist

_CONFIGS: list[pytest.Config] = []
"""Those of the runs in this process. A run may start another inside itself."""
_FILE = pytest.StashKey["pytest.Module | None"]()
"""The one that is being imported."""
_NO_HARNESS = r"No module named '(\w+\.)*(op_test|op_test_xpu|get_test_cover_info)'"


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)
    pluginmanager.register(fixtures.unclaimed(pluginmanager))


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_flags(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if not config.getoption("op_list"):
        return None
    from pytest_opverify.plugin.backends import describe_machine

    print("\n".join(describe_machine(config)))
    return pytest.ExitCode.OK


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _outdate_reports(early_config)
    # A conftest or a test module may start JAX before its backend loads, and each worker would
    # then claim three quarters of the GPU's memory.
    is_chosen = any(name.startswith(("XLA_PYTHON_CLIENT_", "XLA_CLIENT_")) for name in os.environ)
    if "PYTEST_XDIST_WORKER" in os.environ and not is_chosen:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # Already now, since a conftest may import what the legacy plugin supplies.
    _begin(early_config)
    is_risky = options.is_catalog_run(early_config) or options.redirects_a_suite(early_config)
    if (is_risky or options.replays(early_config)) and not options.names_one_case(early_config):
        early_config.pluginmanager.register(_InAWorker())


def _outdate_reports(config: pytest.Config) -> None:
    given = config.known_args_namespace
    # A worker reads the same command line, before anything else tells it what it is.
    if getattr(given, "op_report", None) and "PYTEST_XDIST_WORKER" not in os.environ:
        from pytest_opverify.plugin.reporting import set_reports_aside

        if options.runs_tests(given):
            set_reports_aside(config, given)


def _begin(config: pytest.Config) -> None:
    if config not in _CONFIGS:
        _CONFIGS.append(config)
        config.add_cleanup(lambda: _CONFIGS.remove(config))
    if options.wants_legacy(config):
        _legacy(config)


def start_harness() -> None:
    """For a file that imports `OpTest` from us. It is skipped where Paddle is missing."""
    if _CONFIGS:
        _legacy(_CONFIGS[-1]).suite.require_paddle()


def _legacy(config: pytest.Config) -> Any:
    if not options.has_harness(config):
        from pytest_opverify.legacy.plugin import Legacy

        legacy = Legacy(config)
        config.pluginmanager.register(legacy, options.LEGACY_PLUGIN)
        if file := config.stash.get(_FILE, None):
            legacy.begin_file(file)
    return config.pluginmanager.get_plugin(options.LEGACY_PLUGIN)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Here and not in the harness, which may start halfway through a file's import."""
    if not isinstance(collector, pytest.Module):
        return (yield)
    config, report = collector.config, None
    config.stash[_FILE] = collector
    if options.has_harness(config):
        _legacy(config).begin_file(collector)
    try:
        report = yield
        return report
    finally:
        config.stash[_FILE] = None
        if options.has_harness(config):
            _legacy(config).end_file(collector, report)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{MARK}(op=None, *, {', '.join(KEYWORDS[1:])}): run the test on every place and in every "
        "dtype. Import it from pytest_opverify.",
    )
    _begin(config)
    config.stash[options.SELECTION] = options.read_selection(config)
    given = config.stash[options.RUN_OPTIONS] = options.read_run_options(config)
    register = config.pluginmanager.register
    for plugin in (collection, unittests, selection, runtest, results, channel, Header(config)):
        register(plugin)
    if config.getoption("op_replay"):
        from pytest_opverify.replay.plugin import Replays

        register(Replays(config))
    if given.expect:
        from pytest_opverify.known_failures.plugin import Known

        register(Known(config), collection.KNOWN_PLUGIN)
    if not options.runs_tests(config.option):
        return
    is_worker = hasattr(config, "workerinput")
    register(health)
    register(trail)
    register(handover)
    if given.repeats > 1:
        from pytest_opverify.plugin import repeat

        register(repeat)
    register(StepWatch(config))
    if is_worker or given.timeout:
        from pytest_opverify.plugin.workers.timeout import Watchdog

        register(Watchdog(config))
    for part in _worker_parts(config) if is_worker else _controller_parts(config):
        register(part)


def _worker_parts(config: pytest.Config) -> list[object]:
    if not config.getoption("forked", False):  # There the child runs the case, and reports.
        xdist.keep_pipe_from_children(channel.briefing(config).get("channel"))
    return [FirstReport(), health.Retirement(config)]


def _controller_parts(config: pytest.Config) -> list[object]:
    """Without xdist, that is the one process."""
    given, relay = config.stash[options.RUN_OPTIONS], channel.Relay(config)
    gathering = Gathering(config, relay)
    closers: list[Closer] = []
    if given.expect:
        from pytest_opverify.known_failures.plugin import Upkeep

        closers.append(Upkeep(config, gathering))
    if given.wants_details or given.failures:
        from pytest_opverify.plugin.reporting import Reporting

        closers.append(Reporting(config, gathering, relay))
    summary = Summary(config, gathering, relay, closers)
    parts: list[object] = [relay, gathering, summary, StepDisplay(config, relay)]
    if config.getoption("dist", "no") == "no":
        return [*parts, _ExitGuard(config)]
    from pytest_opverify.plugin.workers.crashes import Crashes

    return [*parts, xdist, Crashes(config, relay), Termination(gathering)]


def pytest_exception_interact(node: Any, report: pytest.CollectReport | pytest.TestReport) -> None:
    is_unexplained = report.when == "collect" and not options.wants_legacy(node.config)
    if is_unexplained and re.search(_NO_HARNESS, report.longreprtext):
        report.sections.append(("opverify", "Pass --op-legacy, which supplies this module."))


class _ExitGuard:
    """A native `exit` is our business only in a run that has a case, or a flag of ours."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._is_on = config, False
        chosen, given = config.stash[options.SELECTION], config.stash[options.RUN_OPTIONS]
        if chosen.filters or options.has_harness(config) or given.wants_details or given.expect:
            self._turn_on()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if not self._is_on and (collection.case_of(item) or options.has_harness(self._config)):
            self._turn_on()

    def _turn_on(self) -> None:
        from pytest_opverify.plugin.workers.crashes import guarded_against_exit

        self._is_on, undo = True, contextlib.ExitStack()
        self._config.add_cleanup(undo.close)
        undo.enter_context(guarded_against_exit(self._config))


class _InAWorker:
    """The catalog and replays crash released kernels, as do tests written for another place."""

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        """Before xdist reads its flags. What the user has chosen stays."""
        option = config.getoption
        may_choose = option("numprocesses", 0) is None and not option("tx", None)
        is_debugged = option("usepdb", False) or option("trace", False)
        is_watched = is_debugged or option("capture", "") == "no"
        if may_choose and not (is_watched or hasattr(config, "workerinput")):
            config.option.numprocesses = 1
        return (yield)
