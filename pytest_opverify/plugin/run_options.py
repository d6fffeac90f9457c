"""Reads the flags and ini keys for long runs: time limit, known failures, coverage, reports."""

from __future__ import annotations

import os
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.names import parse_seconds
from pytest_opverify.plugin.flags import is_catalog_run

_CATALOG_TIMEOUT = 120
_NO_RUN_OPTIONS = (
    *("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test"),
    *("help", "markers", "cacheshow", "version", "op_list"),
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


def runs_tests(options: Namespace) -> bool:
    return not any(getattr(options, name, False) for name in _NO_RUN_OPTIONS)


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
            stated, usual = config.getini("op_timeout"), _CATALOG_TIMEOUT * is_catalog_run(config)
            timeout = usual if stated is None else parse_seconds(stated)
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
