"""The flags and ini keys for long runs: time limit, known failures, coverage and reports."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_opverify.core.errors import UsageError, argument_type
from pytest_opverify.core.names import parse_percent
from pytest_opverify.plugin.catalog_run import CATALOG_TIMEOUT, is_catalog_run

# faulthandler takes no longer one on every system.
_LONGEST_TIMEOUT = 2_000_000
_NO_RUN_OPTIONS = (
    *("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test"),
    *("help", "markers", "cacheshow"),
)


@dataclass(frozen=True)
class RunOptions:
    timeout: float
    """Zero for none."""
    expect: tuple[Path, ...]
    writes_entries: bool
    prunes_entries: bool
    reports: tuple[Path, ...]
    lists_coverage: bool
    least_coverage: float | None
    failures: Path | None
    """The folder to save them in."""
    wants_details: bool
    """Someone will read the coverage and the pictures, which cost a little."""


RUN_OPTIONS = pytest.StashKey[RunOptions]()


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("opverify").addoption

    def switch(flag: str, text: str) -> None:
        add(flag, action="store_true", default=False, help=text)

    def files(flag: str, text: str) -> None:
        add(flag, action="append", default=None, metavar="FILE", help=f"{text} Repeatable.")

    add(
        "--op-timeout",
        type=argument_type(_parse_seconds),
        default=None,
        metavar="SECONDS",
        help="Stop a case that takes longer, also in native code. Under xdist, the run goes on.",
    )
    parser.addini("op_timeout", "The default for --op-timeout.", default=None)
    files("--op-expect", "Expect or skip the known failures in this TOML file.")
    parser.addini("op_expect", "The default for --op-expect.", type="paths", default=[])
    switch("--op-expect-write", "Add this run's failures to the last file of --op-expect.")
    switch("--op-expect-prune", "Remove stale entries from the last file of --op-expect.")
    switch("--op-coverage", "List the kernels of each place's registry that are not verified.")
    add(
        "--op-coverage-fail-under",
        type=argument_type(parse_percent),
        default=None,
        metavar="PERCENT",
        help="Fail the run if less of a place's registry is verified.",
    )
    files("--op-report", "Write the results to a .json or .html file.")
    add(
        "--op-save-failures",
        default=None,
        metavar="DIR",
        help="Save each failure's inputs and outputs there, for pytest_opverify.load_failure.",
    )


def _parse_seconds(text: object) -> float:
    try:
        seconds = float(str(text))
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise UsageError(f"write a number of seconds, or 0 for no limit, not {text!r}")
    return min(seconds, _LONGEST_TIMEOUT)


def runs_tests(config: pytest.Config) -> bool:
    return not any(config.getoption(name, False) for name in _NO_RUN_OPTIONS)


def read_run_options(config: pytest.Config) -> RunOptions:
    option = config.getoption

    def paths(flag: str, given: list[str]) -> tuple[Path, ...]:
        if not all(text.strip() for text in given):
            raise pytest.UsageError(f"{flag}: no path is given.")
        start = config.invocation_params.dir
        return tuple(dict.fromkeys(start / os.path.expanduser(text) for text in given))

    timeout = option("op_timeout")
    try:
        if timeout is None:
            stated, usual = config.getini("op_timeout"), CATALOG_TIMEOUT * is_catalog_run(config)
            timeout = usual if stated is None else _parse_seconds(stated)
    except (TypeError, UsageError, pytest.UsageError) as error:
        raise pytest.UsageError(f"op_timeout: {error}.") from None
    expect = paths("--op-expect", option("op_expect") or []) or tuple(config.getini("op_expect"))
    for flag in ("--op-expect-write", "--op-expect-prune"):
        if option(flag) and not expect:
            raise pytest.UsageError(f"{flag} needs a file. Name it with --op-expect=FILE.")
    reports, folder = paths("--op-report", option("op_report") or []), option("op_save_failures")
    least = option("op_coverage_fail_under")
    is_read = reports or config.hook.pytest_opverify_results.get_hookimpls()
    return RunOptions(
        timeout=timeout,
        expect=expect,
        writes_entries=option("op_expect_write"),
        prunes_entries=option("op_expect_prune"),
        reports=reports,
        lists_coverage=option("op_coverage"),
        least_coverage=least,
        failures=None if folder is None else paths("--op-save-failures", [folder])[0],
        wants_details=bool(is_read or option("op_coverage") or least is not None),
    )
