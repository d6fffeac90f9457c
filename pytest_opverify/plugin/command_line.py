"""What a report may tell of how pytest was started."""

from __future__ import annotations

import datetime
import importlib.metadata
import os
import platform
import shlex
from argparse import Namespace
from collections.abc import Iterator

import pytest

from pytest_opverify.report.model import Run
from pytest_opverify.report.privacy import Privacy

# pytest's own options that choose tests, by the names under which it keeps them.
_CHOICES = {"keyword": "-k", "markexpr": "-m"}
_NO_SECRETS = (*_CHOICES, "file_or_dir", "plugins", "inifilename", "rootdir", "deselect")


def new_run(config: pytest.Config, options: Namespace, privacy: Privacy) -> Run:
    """Its command has the paths of the tests, the flags that choose among them, and ours."""
    # Not from `options`: before a conftest has declared a flag, its value passes for a path.
    words = ["pytest", *map(str, getattr(config.option, "file_or_dir", None) or ())]
    for name, value in vars(options).items():
        flag = _CHOICES.get(name) or (f"--{name.replace('_', '-')}" * name.startswith("op_"))
        for one in (value if isinstance(value, list) else [value]) if flag else ():
            if one is True:
                words.append(flag)
            elif one or isinstance(one, float):
                words += [flag, str(one)] if name in _CHOICES else [f"{flag}={one}"]
    return Run(
        state="running",
        started=datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        seed=options.op_seed,
        command=shlex.join(map(privacy.text, words)),
        host=platform.node(),
        versions=_versions(),
    )


def privacy_of(config: pytest.Config) -> Privacy:
    return Privacy(config.invocation_params.dir, config.rootpath, _foreign_values(config))


def _foreign_values(config: pytest.Config) -> Iterator[str]:
    """The texts that the user has given to options other than ours."""
    given = [*config.invocation_params.args, *config.getini("addopts")]
    typed = " ".join([*map(str, given), os.environ.get("PYTEST_ADDOPTS", "")])
    for name, value in vars(config.option).items():
        for one in value if isinstance(value, (list, tuple)) else [value]:
            if name == "override_ini" and one:
                name_in_ini, _, one = one.partition("=")
                one = "" if name_in_ini.startswith("op_") else one
            is_foreign = not name.startswith("op_") and name not in _NO_SECRETS
            if is_foreign and isinstance(one, str) and one in typed:
                yield one


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "pytest": pytest.__version__}
    for package in ("pytest-opverify", "numpy"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = "unknown"
    return versions
