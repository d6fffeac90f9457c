"""Names the real device behind each place before the first case runs.

That waits for collection, since only the frameworks that the cases need are imported.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable

import pytest

from pytest_opverify.core.names import Device
from pytest_opverify.plugin.collection import case_of
from pytest_opverify.report.terminal import describe_devices

_ATTRIBUTE, _NOTES_ATTRIBUTE = "opverify_devices", "opverify_notes"
NOTES = pytest.StashKey[list[str]]()
"""Further lines for the header, which collection has brought to light."""


class Header:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._told: set[Device] = set()
        self._noted: set[str] = set()

    def pytest_report_collectionfinish(self, items: list[pytest.Item]) -> list[str]:
        return self._news(_devices(items), self._config.stash.get(NOTES, []))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, _ATTRIBUTE):
            terminal = self._config.pluginmanager.get_plugin("terminalreporter")
            devices = {Device(*fields) for fields in getattr(report, _ATTRIBUTE)}
            for line in self._news(devices, getattr(report, _NOTES_ATTRIBUTE)):
                if terminal is not None:
                    terminal.write_line(line)

    def _news(self, devices: set[Device], notes: list[str]) -> list[str]:
        option = self._config.getoption
        if option("verbose", 0) < 0 or option("no_header", False):
            return []
        new = devices - self._told
        self._told |= new
        lines = [*(note for note in notes if note not in self._noted), *describe_devices(new)]
        self._noted.update(notes)
        return [f"opverify: {line}" for line in lines]


class FirstReport:
    """The xdist controller collects nothing, so a worker's first report brings its devices."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        item.config.pluginmanager.unregister(self)
        setattr(report, _ATTRIBUTE, [tuple(d) for d in _devices(item.session.items)])
        setattr(report, _NOTES_ATTRIBUTE, item.config.stash.get(NOTES, []))
        return report


def _devices(items: Iterable[pytest.Item]) -> set[Device]:
    cases = filter(None, map(case_of, items))
    return {case.device for case in cases if case.device and not case.obstacle}
