"""The shell command that runs one case again."""

from __future__ import annotations

import dataclasses
import os
import re
import shlex
import unittest
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify.plugin.collection import KNOWN_FAMILIES
from pytest_opverify.plugin.options import RUN_OPTIONS, SELECTION
from pytest_opverify.report.ids import without_group

if TYPE_CHECKING:
    from pytest_opverify.core.case import Case

_PLUGIN = "pytest_opverify"


def rerun_command(
    item: pytest.Item, case: Case, is_xfailed: bool = False, is_shared: bool = False
) -> str:
    """To be run from the directory in which this run started.

    One that `is_shared` goes into a report, and so has the values of no ini keys but ours.
    """
    config = item.config
    selection = config.stash[SELECTION]
    words = ["pytest"]
    if _PLUGIN in config.getoption("plugins", []):
        words += ["-p", _PLUGIN]
    if config.getoption("inifilename", None):
        words += ["-c", str(config.getoption("inifilename"))]
    for override in config.getoption("override_ini", None) or ():
        # The others come from addopts, and will again.
        is_typed = any(str(arg).endswith(override) for arg in config.invocation_params.args)
        if is_typed and (override.startswith("op_") or not is_shared):
            words += ["-o", override]

    test, place = without_group(item.nodeid).partition("::")[2], case.place_name
    target = case.redirect
    if case.place is not None and case.place.index:
        # An xdist worker chose the device, and a run without one would take the first.
        if case.redirect:
            target = str(case.place)
        else:
            place = str(case.place)
        pinned = dataclasses.replace(case, place_name=place, redirect=target)
        test = test.replace(f"[{case.id}", f"[{pinned.id}", 1)
    if _needs_its_class(item):
        test = test.rpartition(f"::{item.name.partition('[')[0]}")[0]
    *flags, file = [f"--op-replay={case.replayed.source}"] if case.replayed else _file_of(item)
    words += [*flags, f"{file}::{test}"]

    # A flag may have overridden an ini key that would hide this case, so it is given again.
    # A place from the ini key may have put a device index into the id, and stays in force.
    for chosen, value in (
        (selection.places, place),
        (selection.dtypes, case.dtype),
        (selection.backends, case.backend),
        (selection.modes, case.mode),
    ):
        if chosen.from_flag and value is not None:
            words.append(f"{chosen.source}={value}")
    if place != case.place_name and not selection.places.from_flag:
        words.append(f"--op-place={place}")
    if config.getoption("op_sycl_device"):
        words.append(f"--op-sycl-device={config.getoption('op_sycl_device')}")
    if selection.names.from_flag and config.getini("op_name"):
        words.append(f"--op-name={case.operator}")
    if case.redirect:
        words.append(f"--op-redirect={place}={target}")
    words += [f"--op-{name}" for name in ("strict", "legacy") if config.getoption(f"op_{name}")]
    words += [f"--op-explore={value}" for value in config.getoption("op_explore") or ()]
    words += _about_known_failures(item, is_xfailed)
    if config.getoption("op_timeout") is not None:
        words.append(f"--op-timeout={config.getoption('op_timeout'):g}")
    if config.stash[RUN_OPTIONS].repeats > 1:
        words.append(f"--op-repeat={config.stash[RUN_OPTIONS].repeats}")
    # In one process, so that gdb and sanitizers see the kernel.
    standing = [*config.getini("addopts"), *os.environ.get("PYTEST_ADDOPTS", "").split()]
    if any(re.match("-[qvxsl]*n|--numprocesses|--tx", word) for word in standing):
        words.append("-n0")
    words.append(f"--op-seed={selection.seed}")
    return shlex.join(words)


def _file_of(item: pytest.Item) -> list[str]:
    config, path = item.config, item.path
    # By its path, a package's test would lose the conftest and the ini file of this directory.
    if config.getoption("pyargs") and isinstance(item, pytest.Function):
        module = item.module.__name__
        if f"{module}.".startswith(tuple(f"{arg.partition('::')[0]}." for arg in config.args)):
            return ["--pyargs", module]
    here = config.invocation_params.dir
    text = str(path.relative_to(here) if path.is_relative_to(here) else path)
    # pytest reads a leading "-" as a flag, and a leading "@" as a file of arguments.
    return [f"./{text}" if text[0] in "-@" else text]


def _about_known_failures(item: pytest.Item, is_xfailed: bool) -> list[str]:
    """The failure must show also once it is known, but a family that crashes stays skipped."""
    config = item.config
    known = item.stash.get(KNOWN_FAMILIES, None)
    runxfail = ["--runxfail"] if is_xfailed else []
    if known is not None and (known.skipped or not is_xfailed):
        words = [f"--op-expect={path}" for path in config.getoption("op_expect") or ()]
        return words + runxfail
    return ["-o", "op_expect="] if config.getini("op_expect") else runxfail


def _needs_its_class(item: Any) -> bool:
    """An OpTest is seeded once for each class, so a later test alone would get other data."""
    if not getattr(getattr(item, "cls", None), "_shares_its_data_stream", False):
        return False
    return [item.originalname] != unittest.TestLoader().getTestCaseNames(item.cls)[:1]
