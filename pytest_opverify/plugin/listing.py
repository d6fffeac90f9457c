"""`--op-list`: what this machine has, and why not the rest."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from pytest_opverify.backends.installation import Installation
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.names import PlaceName
from pytest_opverify.core.place import Place
from pytest_opverify.core.text import table
from pytest_opverify.plugin.expansion import check_choices
from pytest_opverify.plugin.machine import installations_by_name
from pytest_opverify.plugin.options import read_selection


def describe_machine(config: pytest.Config) -> list[str]:
    wanted = read_selection(config).backends
    try:
        installations = installations_by_name(config, config.hook).values()
        check_choices(installations, backends=wanted.values)
        return [line for i in installations if wanted.allows(i.name) for line in _describe(i)]
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


def _describe(installation: Installation) -> Iterator[str]:
    if installation.obstacle is not None:
        yield f"{installation.name}: {installation.obstacle.reason}"
        return
    title = f"{installation.name} {installation.version}".strip()
    yield f"{title} (modes: {', '.join(installation.backend.modes)})"
    rows = []
    for kind in installation.kinds:
        found = installation.place(PlaceName(kind))
        is_there = isinstance(found, Place)
        detail = str(found.native) if isinstance(found, Place) else found.reason
        rows.append((kind, "available" if is_there else "absent", detail))
    yield from (f"  {line}" for line in table(rows))
