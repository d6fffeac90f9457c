"""In the xdist controller: makes a worker's death cost only the case that it was running."""

from __future__ import annotations

import dataclasses
import os
import shutil
import tempfile
from collections.abc import Generator
from typing import Any

import pytest

from pytest_opverify.plugin import xdist_repairs
from pytest_opverify.plugin.autopsy import Death, examine
from pytest_opverify.plugin.relay import Relay, brief
from pytest_opverify.plugin.results import RERUN_TITLE
from pytest_opverify.plugin.run_options import RUN_OPTIONS
from pytest_opverify.report.record import Result, attach


class Crashes:
    def __init__(self, config: pytest.Config, relay: Relay) -> None:
        self._config, self._relay = config, relay
        self._folder: str | None = None
        self._phases: dict[str, tuple[str, Any]] = {}
        """By worker: its last test, and the phase that follows its last report."""

    def _stem(self, node: Any) -> str | None:
        spec = node.gateway.spec
        if not spec.popen or spec.via:
            return None
        if self._folder is None:
            folder = self._folder = tempfile.mkdtemp(prefix="opverify-workers-")
            self._config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        return os.path.join(self._folder, node.gateway.id)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        # A socket server runs its worker in its own process, and would end with it.
        brief(node, remains=self._stem(node), is_replaceable=not node.gateway.spec.socket)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if node := getattr(report, "node", None):
            is_set_up = report.when == "setup" and report.passed
            is_subtest = hasattr(report, "context")
            phase = "call" if is_set_up or is_subtest else "teardown"
            self._phases[node.gateway.id] = (report.nodeid, phase)

    # After other plugins, one of which may have the test run again.
    @pytest.hookimpl(optionalhook=True, wrapper=True)
    def pytest_handlecrashitem(self, report: Any) -> Generator[None, object, object]:
        answer = yield
        if xdist_repairs.has_ended_in_order(report):
            return answer
        config, node = self._config, report.node
        worker = self._relay.worker_of(node)
        case = worker.latest.get("case", {})
        is_ours = case.get("id") == report.nodeid
        if is_ours or "retired" in worker.latest:
            xdist_repairs.allow_another_restart(config)
        if "retired" in worker.latest:
            hook = config.hook.pytest_report_from_serializable
            _overwrite(report, hook(config=config, data=worker.latest["retired"]))
        elif report.failed and case:
            death = examine(worker, self._stem(node), config.stash[RUN_OPTIONS].timeout)
            report.sections += [(f"Captured {name}", text) for name, text in death.output.items()]
            if is_ours:
                self._blame(report, Result(**case), death)
            else:
                report.longrepr = "\n".join([f"{report.longrepr}. It {death.cause}", *death.frames])
        return answer

    def _blame(self, report: Any, result: Result, death: Death) -> None:
        test, phase = self._phases.get(report.node.gateway.id, ("", ""))
        when: Any = phase if test == report.nodeid else "setup"
        message = "\n".join([f"{result.title}: {death.cause}", *death.frames])
        # The report keeps the end of the output, where a library says why it aborts.
        last_words = [f"\n{name}:\n{text[-2000:].rstrip()}" for name, text in death.output.items()]
        result = dataclasses.replace(
            result,
            outcome="timed out" if death.timed_out else "crashed",
            message="\n".join([message, *last_words]),
        )
        location = (report.location[0], None, report.nodeid.partition("::")[2].replace("::", "."))
        sections = [*report.sections, (RERUN_TITLE, result.rerun)]
        failure: Any = pytest.TestReport(
            report.nodeid, location, {}, "failed", message, when, sections
        )
        attach(failure, [result])
        if when != "teardown":
            # Plugins, and pytest's JUnit writer, close a test only on its teardown.
            failure.node = report.node
            self._config.hook.pytest_runtest_logreport(report=failure)
            failure = pytest.TestReport(
                report.nodeid, location, {}, "passed", None, "teardown", report.sections
            )
        _overwrite(report, failure)


def _overwrite(report: Any, other: object) -> None:
    """xdist goes on to log the object that it has made."""
    vars(report).update(vars(other))
