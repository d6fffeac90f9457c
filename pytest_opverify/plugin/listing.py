"""`--op-list`: what this machine has, and why not the rest."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from pytest_opverify.backends.installation import Installation
from pytest_opverify.core.case import Obstacle
from pytest_opverify.core.errors import BackendFault, UsageError
from pytest_opverify.core.names import PlaceName
from pytest_opverify.core.text import table
from pytest_opverify.plugin.machine import machine_of
from pytest_opverify.plugin.options import read_selection


def describe_machine(config: pytest.Config) -> list[str]:
    wanted = read_selection(config).backends
    machine = machine_of(config, config.hook)
    try:
        installations = machine.by_name().values()
        machine.check_backends(wanted.values)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    lines = [line for i in installations if wanted.allows(i.name) for line in _describe(i)]
    return [*lines, *machine.faults]


def _describe(installation: Installation) -> Iterator[str]:
    if installation.obstacle is not None:
        yield f"{installation.name}: {installation.obstacle.reason}"
        return
    title = f"{installation.name} {installation.version}".strip()
    yield f"{title} (modes: {', '.join(installation.backend.modes)})"
    try:
        kinds = dict.fromkeys((*installation.kinds(), *installation.backend._own_kinds))
        rows = [_row(installation, name) for kind in kinds for name in _names(installation, kind)]
    except BackendFault as fault:
        yield f"  {fault}"
    else:
        yield from (f"  {line}" for line in table(rows))


def _names(installation: Installation, kind: str) -> list[PlaceName]:
    is_absent = isinstance(installation.place(PlaceName(kind)), Obstacle)
    count = 1 if is_absent else installation.device_count(kind)
    return [PlaceName(kind, index if count > 1 else None) for index in range(count)]


def _row(installation: Installation, name: PlaceName) -> tuple[str, str, str]:
    place = installation.place(name)
    found = place if isinstance(place, Obstacle) else installation.device(place)
    if isinstance(found, Obstacle):
        return str(name), found.kind, found.reason
    return str(name), "available", found.name
