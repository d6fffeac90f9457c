"""Reads the flags and ini keys that choose cases, and say how they run."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import pytest

from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.names import (
    ALL_MODES,
    PlaceName,
    listed,
    operator_names,
    parse_mode,
    parse_place,
    parse_word,
)
from pytest_opverify.plugin.flags import FILTERS, read_switch, wants_legacy
from pytest_opverify.plugin.relay import briefing

if TYPE_CHECKING:
    from pytest_opverify.core.dtypes import DType
    from pytest_opverify.report.record import Result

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
    places: Filter[PlaceName]
    dtypes: Filter[DType | str]
    backends: Filter[str]
    modes: Filter[str]
    names: Filter[str]
    redirects: dict[PlaceName, PlaceName]
    seed: int
    allow_missing: bool
    allow_fallback: bool
    strict: bool
    legacy: bool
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
        allow_missing=config.getoption("op_allow_missing"),
        allow_fallback=read_switch(config, "op_allow_fallback"),
        strict=config.getoption("op_strict") or read_switch(config, "op_strict"),
        legacy=wants_legacy(config),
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
            raise UsageError(f"no value is given. Name one or more {FILTERS[name]}.")
        return Filter(source, tuple(dict.fromkeys(map(parse, words))))
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"{source}: {error}") from None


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
