"""Declares the flags and ini keys. `options` and `run_options` read them.

Every run of pytest loads this module, so it imports nothing else of ours until a flag is given.
"""

from __future__ import annotations

import copy
import re
from typing import Any

import pytest

FILTERS = {
    "place": "places, such as cpu, gpu, xpu or gpu:1",
    "dtype": "dtypes, or the groups floating, integer and complex",
    "backend": "backends",
    "mode": "modes, such as eager, static or compiled",
    "name": "operators",
}
_KEYS: dict[str, tuple[Any, Any]] = {
    **{f"op_{name}": ("linelist", []) for name in FILTERS},
    **dict.fromkeys(("op_allow_fallback", "op_strict", "op_legacy"), ("bool", False)),
    "op_sycl_device": (None, ""),
    "op_timeout": (None, None),
    "op_expect": ("paths", []),
}
"""The type and the default of each ini key."""
_FALLBACK_HELP = (
    "Let a case pass, as `fell back`, when its work happens on the CPU instead of its place."
)


def add_flags(parser: pytest.Parser) -> None:
    group = parser.getgroup("opverify", "operator verification")

    # Each default is spelled out: pytest 8 sets no others for a plugin that a test module loads.
    def value(flag: str, metavar: str, text: str, default: object = None, **more: Any) -> None:
        group.addoption(flag, default=default, metavar=metavar, help=text, **more)

    def values(flag: str, metavar: str, text: str) -> None:
        value(flag, metavar, text, action="append")

    def switch(flag: str, text: str) -> None:
        group.addoption(flag, action="store_true", default=False, help=text)

    for name, what in FILTERS.items():
        text = f"Run only the cases of these {what}. Repeatable or comma-separated."
        values(f"--op-{name}", name.upper(), text)
    value("--op-seed", "N", "The seed of `gen`. Default: 0.", 0, type=_parser("parse_seed"))
    values(
        "--op-redirect",
        "FROM=TO",
        "Run one place's cases on another, as in xpu=cpu. They do not count as verified.",
    )
    switch("--op-allow-missing", "Do not fail the run when a selection matches or runs no case.")
    switch("--op-strict", "Fail a sloppy OpTest, and a case that may prove nothing by chance.")
    switch(
        "--op-legacy",
        "Supply op_test, op_test_xpu and the other modules that Paddle's OpTest files import.",
    )
    value(
        "--op-sycl-device",
        "FILTER",
        "The SYCL devices behind the numpy backend's xpu, as in opencl:cpu. Default: GPUs.",
    )
    switch(
        "--op-list",
        "List this machine's backends and places, and why the others are absent, then exit.",
    )
    value(
        "--op-timeout",
        "SECONDS",
        "Stop a case that takes longer, also in native code. Under xdist, the run goes on.",
        type=_parser("parse_seconds"),
    )
    values(
        "--op-expect", "FILE", "Expect or skip the known failures in this TOML file. Repeatable."
    )
    switch("--op-expect-write", "Add this run's failures to the last file of --op-expect.")
    switch("--op-expect-prune", "Remove stale entries from the last file of --op-expect.")
    switch("--op-coverage", "List the kernels of each place's registry that are not verified.")
    value(
        "--op-coverage-fail-under",
        "PERCENT",
        "Fail the run if less of a place's registry is verified.",
        type=_parser("parse_percent"),
    )
    values("--op-report", "FILE", "Write the results to a .json or .html file. Repeatable.")
    value(
        "--op-save-failures",
        "DIR",
        "Save each failure's inputs and outputs there, for pytest_opverify.load_failure.",
    )
    for key, (kind, default) in _KEYS.items():
        usual = f"The default for --{key.replace('_', '-')}."
        text = _FALLBACK_HELP if key == "op_allow_fallback" else usual
        parser.addini(key, text, type=kind, default=copy.copy(default))


def _parser(name: str) -> Any:
    def parse(text: str) -> Any:
        from pytest_opverify.core import errors, names

        return errors.argument_type(getattr(names, name))(text)

    return parse


def is_any_given(config: pytest.Config) -> bool:
    """Whether a flag or an ini key of ours may have a value other than its default."""
    flags = (value for name, value in vars(config.option).items() if name.startswith("op_"))
    try:
        keys = [config.getini(key) for key in _KEYS]
    except (TypeError, ValueError, pytest.UsageError):
        return True  # Whoever reads it says what is wrong.
    return any(keys) or any(value or isinstance(value, (str, float)) for value in flags)


def wants_legacy(config: pytest.Config) -> bool:
    """It can be asked before the first conftest is loaded."""
    given = (getattr(n, "op_legacy", False) for n in (config.option, config.known_args_namespace))
    return any(given) or read_switch(config, "op_legacy")


def read_switch(config: pytest.Config, key: str) -> bool:
    try:
        return bool(config.getini(key))
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(f"{key}: write true or false ({error}).") from None


def is_catalog_run(config: pytest.Config) -> bool:
    paths = (str(arg) for arg in config.known_args_namespace.file_or_dir)
    return any("catalog" in p and re.search(r"pytest_opverify[./\\]catalog\b", p) for p in paths)
