"""The flags and ini keys: declaring them, and reading them into plain values.

`Selection` says which cases run and how. `RunOptions` has those for long runs: the time limit,
known failures, coverage and reports.
"""

from __future__ import annotations

import copy
import os
import re
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import pytest

from pytest_opverify.core.errors import UsageError, argument_type
from pytest_opverify.core.names import (
    ALL_MODES,
    PlaceName,
    listed,
    operator_names,
    parse_count,
    parse_explore,
    parse_mode,
    parse_percent,
    parse_place,
    parse_seconds,
    parse_seed,
    parse_word,
)
from pytest_opverify.plugin.workers.channel import briefing

if TYPE_CHECKING:
    from pytest_opverify.core.dtypes import DType
    from pytest_opverify.report.privacy import Privacy
    from pytest_opverify.report.record import Result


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
    "op_legacy_keep": ("linelist", []),
    "op_explore": ("linelist", []),
    "op_sycl_device": (None, ""),
    "op_timeout": (None, None),
    "op_expect": ("paths", []),
}
"""The type and the default of each ini key."""
_KEYS_WITHOUT_A_FLAG = {
    "op_allow_fallback": (
        "Let a case pass, as `fell back`, when its work happens on the CPU instead of its place."
    ),
    "op_legacy_keep": "The project's own harness modules that --op-legacy must not replace.",
}
LEGACY_PLUGIN = "opverify-legacy"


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
    value(
        "--op-seed",
        "N",
        "The seed of `gen` and of the frameworks' generators. Default: 0.",
        0,
        type=argument_type(parse_seed),
    )
    value(
        "--op-repeat",
        "N",
        "Run each case at N seeds. One that both passes and fails is flaky, and fails.",
        type=argument_type(parse_count),
    )
    values("--op-explore", "MORE", "Add samples to every op.explore: wide, huge, or both.")
    values(
        "--op-redirect",
        "FROM=TO",
        "Run one place's cases on another, as in xpu=cpu. They do not count as verified.",
    )
    values(
        "--op-replay",
        "FILE",
        "Make a case of each call in a recording, a file of PaddleAPITest, or opinfo. Repeatable.",
    )
    switch("--op-allow-missing", "Do not fail the run when a selection matches or runs no case.")
    switch("--op-strict", "Fail a sloppy OpTest, and a case that may prove nothing by chance.")
    switch(
        "--op-legacy",
        "Run Paddle's OpTest files on our harness, in place of op_test and op_test_xpu.",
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
        type=argument_type(parse_seconds),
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
        type=argument_type(parse_percent),
    )
    values("--op-report", "FILE", "Write a .json, .html, .md, .csv or .xml file. Repeatable.")
    value(
        "--op-save-failures",
        "DIR",
        "Save each failure's inputs and outputs there, for pytest_opverify.load_failure.",
    )
    for key, (kind, default) in _KEYS.items():
        text = _KEYS_WITHOUT_A_FLAG.get(key, f"The default for --{key.replace('_', '-')}.")
        parser.addini(key, text, type=kind, default=copy.copy(default))


def wants_legacy(config: pytest.Config) -> bool:
    """It can be asked before the first conftest is loaded."""
    given = (getattr(n, "op_legacy", False) for n in (config.option, config.known_args_namespace))
    return any(given) or read_switch(config, "op_legacy")


def has_harness(config: pytest.Config) -> bool:
    """Whether the run may have an `OpTest`: by the flag, or since a file has imported one."""
    return config.pluginmanager.has_plugin(LEGACY_PLUGIN)


def read_switch(config: pytest.Config, key: str) -> bool:
    try:
        return bool(config.getini(key))
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(f"{key}: write true or false ({error}).") from None


def redirects_a_suite(config: pytest.Config) -> bool:
    """Whether whole folders of old tests are to run on a place that stands in for theirs."""
    given = config.known_args_namespace
    if not (getattr(given, "op_redirect", None) and wants_legacy(config)):
        return False
    # Not `Path.is_dir`, which raises for a test id that is longer than a file name may be.
    return any(map(os.path.isdir, given.file_or_dir))


def names_one_case(config: pytest.Config) -> bool:
    """As a rerun command does."""
    first, *others = map(str, [*config.known_args_namespace.file_or_dir, *replays(config)])
    return not others and "::" in first and first.endswith("]")


def replays(config: pytest.Config) -> list[str]:
    return getattr(config.known_args_namespace, "op_replay", None) or []


def is_catalog_run(config: pytest.Config) -> bool:
    paths = (str(arg) for arg in config.known_args_namespace.file_or_dir)
    return any("catalog" in p and re.search(r"pytest_opverify[./\\]catalog\b", p) for p in paths)


T = TypeVar("T")


@dataclass(frozen=True)
class Filter(Generic[T]):
    """The values of one selection flag, else of its ini key. Without any, everything passes."""

    source: str
    values: tuple[T, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.values)

    def __str__(self) -> str:
        return f"{self.source}={','.join(map(str, self.values))}"

    def named(self, value: T) -> str:
        return f"{self.source}={value}"

    def allows(self, value: T) -> bool:
        return not self.values or value in self.values

    @property
    def from_flag(self) -> bool:
        return self.source.startswith("--")


@dataclass(frozen=True)
class Selection:
    """The flags and ini keys that choose cases, and say how they run."""

    places: Filter[PlaceName]
    dtypes: Filter[DType | str]
    backends: Filter[str]
    modes: Filter[str]
    names: Filter[str]
    redirects: dict[PlaceName, PlaceName]
    seed: int
    explore: frozenset[str]
    allow_missing: bool
    allow_fallback: bool
    strict: bool
    worker: int | None
    """The slot of this xdist worker."""

    @property
    def filters(self) -> list[Filter[Any]]:
        """Those that are set."""
        every: list[Filter[Any]] = [self.places, self.dtypes, self.backends, self.modes, self.names]
        return list(filter(None, every))

    def allows_mode(self, mode: str) -> bool:
        return self.modes.allows(mode) or ALL_MODES in self.modes.values

    def allows_dtype(self, dtype: DType) -> bool:
        from pytest_opverify.core.dtypes import matches

        return not self.dtypes or any(matches(dtype, wanted) for wanted in self.dtypes.values)

    def fits(self, chosen: Filter[Any], value: Any, case: Result) -> bool:
        """Whether one value of one of the filters stands for this case."""
        if chosen is self.places:
            return bool(case.place and value.meet(parse_place(case.place)))
        if chosen is self.backends:
            return bool(value == case.backend)
        if chosen is self.names:
            return value in operator_names((case.operator, *case.aliases))
        if chosen is self.modes:
            return bool(case.dtype) and value in (case.mode, ALL_MODES)
        from pytest_opverify.core.dtypes import matches, parse_dtype

        return bool(case.dtype) and matches(parse_dtype(case.dtype), value)

    def redirect_of(self, place: PlaceName) -> PlaceName | None:
        for source in (place, PlaceName(place.kind, place.index or 0), PlaceName(place.kind)):
            if source in self.redirects:
                return self.redirects[source]
        return None


SELECTION = pytest.StashKey[Selection]()


def read_selection(config: pytest.Config) -> Selection:
    """Check what can be checked now. A conftest found later may still add backends and places."""
    return Selection(
        places=_read_filter(config, "place", parse_place),
        dtypes=_read_filter(config, "dtype", _parse_dtype),
        backends=_read_filter(config, "backend", parse_word),
        modes=_read_filter(config, "mode", parse_mode),
        names=_read_filter(config, "name", parse_word),
        redirects=_read_redirects(config.getoption("op_redirect") or []),
        seed=config.getoption("op_seed"),
        explore=frozenset().union(*_read_filter(config, "explore", _parse_explore).values),
        allow_missing=config.getoption("op_allow_missing"),
        allow_fallback=read_switch(config, "op_allow_fallback"),
        strict=config.getoption("op_strict") or read_switch(config, "op_strict"),
        worker=_worker_number(config),
    )


def _worker_number(config: pytest.Config) -> int | None:
    # A worker that replaces another has a new id, and must still take that one's device.
    digits = re.search("[0-9]+$", getattr(config, "workerinput", {}).get("workerid", ""))
    return briefing(config).get("slot", int(digits[0])) if digits else None


def _read_filter(config: pytest.Config, name: str, parse: Callable[[Any], T]) -> Filter[T]:
    given = config.getoption(f"op_{name}")
    source = f"op_{name}" if given is None else f"--op-{name}"
    try:
        # An ini file leaves a comment at the end of a line in the value.
        words = listed(given or [re.split("[#;]", str(line))[0] for line in config.getini(source)])
        if given is not None and not words:
            # An unset shell variable must not quietly select everything.
            raise UsageError(f"no value is given. Name one or more {FILTERS.get(name, 'words')}.")
        return Filter(source, tuple(dict.fromkeys(map(parse, words))))
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"{source}: {error}") from None


def _parse_explore(word: str) -> frozenset[str]:
    return parse_explore("it", word)


def _parse_dtype(word: str) -> DType | str:
    from pytest_opverify.core.dtypes import parse_dtype_or_group

    return parse_dtype_or_group(word)


def _read_redirects(given: list[str]) -> dict[PlaceName, PlaceName]:
    redirects: dict[PlaceName, PlaceName] = {}
    try:
        for rule in (rule for text in given for rule in text.split(",")):
            if rule.count("=") != 1:
                raise UsageError(f"write FROM=TO, as in --op-redirect=xpu=cpu, not {rule!r}.")
            source, target = map(parse_place, rule.split("="))
            if source == target:
                raise UsageError(f"{source} is redirected to itself.")
            if redirects.setdefault(source, target) != target:
                raise UsageError(f"{source} goes to both {redirects[source]} and {target}.")
    except UsageError as error:
        raise pytest.UsageError(f"--op-redirect: {error}") from None
    return redirects


# A model's calls are far larger than the catalog's.
_CATALOG_TIMEOUT, _REPLAY_TIMEOUT = 120, 900
_NO_RUN_OPTIONS = (
    *("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test"),
    *("help", "markers", "cacheshow", "version", "op_list"),
)


@dataclass(frozen=True)
class RunOptions:
    """The flags and ini keys for long runs."""

    timeout: float
    """Zero for none."""
    repeats: int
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


def shard_of(options: Namespace) -> tuple[int, ...]:
    """The group and the number of groups that pytest-split was given, if it was."""
    given = tuple(getattr(options, name, None) for name in ("group", "splits"))
    return given if all(type(number) is int for number in given) else ()  # type: ignore[return-value]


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
            stated = config.getini("op_timeout")
            usual = (
                _REPLAY_TIMEOUT if replays(config) else _CATALOG_TIMEOUT * is_catalog_run(config)
            )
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
        repeats=option("op_repeat") or 1,
        expect=expect,
        writes_entries=option("op_expect_write"),
        prunes_entries=option("op_expect_prune"),
        reports=reports,
        lists_coverage=option("op_coverage"),
        least_coverage=least,
        failures=None if folder is None else paths("--op-save-failures", [folder])[0],
        wants_details=bool(is_read or option("op_coverage") or least is not None),
    )


# pytest's own options that choose tests, by the names under which it keeps them.
_CHOICES = {"keyword": "-k", "markexpr": "-m"}
_SECRET = re.compile("TOKEN($|_)|SECRET|PASSW|CREDENTIAL|_KEY$|LICEN[CS]E", re.IGNORECASE)
_NO_SECRETS = (*_CHOICES, "file_or_dir", "plugins", "inifilename", "rootdir", "deselect")


def privacy_of(config: pytest.Config) -> Privacy:
    from pytest_opverify.report.privacy import Privacy

    return Privacy(config.invocation_params.dir, config.rootpath, _foreign_values(config))


def _foreign_values(config: pytest.Config) -> Iterator[str]:
    """The values of options other than ours, and the secrets of the environment."""
    yield from (value for name, value in os.environ.items() if _SECRET.search(name))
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
