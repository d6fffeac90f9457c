"""Loads the plugin from this checkout, and lets CI refuse skips for a missing framework."""

import os
import re

import pytest

pytest_plugins = ["pytest_opverify", "pytester"]

# The wording of our own skips and of pytest.importorskip.
MISSING_FRAMEWORK = re.compile("is not installed|failed to load|could not import")
# A place may be absent for want of a library, as CuPy is on a machine without a GPU.
ABSENT_PLACE = re.compile(r"has no [gx]pu here")


def refuse_missing_framework(report):
    required = os.environ.get("OPVERIFY_REQUIRE_FRAMEWORKS") == "1"
    if required and report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2]
        if MISSING_FRAMEWORK.search(reason) and not ABSENT_PLACE.search(reason):
            report.outcome = "failed"
            report.longrepr = f"OPVERIFY_REQUIRE_FRAMEWORKS=1 allows no such skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return refuse_missing_framework((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return refuse_missing_framework((yield))
