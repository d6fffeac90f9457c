"""Collects the backends from the `pytest_opverify_backends` hook."""

from __future__ import annotations

import re
from typing import Any

import pluggy
import pytest

from pytest_opverify.backends.installation import Installation
from pytest_opverify.backends.protocol import Backend
from pytest_opverify.core.errors import UsageError, describe
from pytest_opverify.core.names import listed

_INSTALLATIONS = pytest.StashKey[dict[pluggy.HookImpl, list[Installation]]]()


def all_installations(config: pytest.Config, hooks: Any) -> list[Installation]:
    """The backends that `hooks` can see, the built-in ones first."""
    known = config.stash.setdefault(_INSTALLATIONS, {})
    impls = hooks.pytest_opverify_backends.get_hookimpls()
    # Called one by one, so that an error can name its plugin and each is asked only once.
    for impl in impls:
        if impl not in known:
            known[impl] = [Installation(backend) for backend in _ask(impl, config)]
    return [installation for impl in impls for installation in known[impl]]


def installations_by_name(config: pytest.Config, hooks: Any) -> dict[str, Installation]:
    by_name: dict[str, Installation] = {}
    for installation in all_installations(config, hooks):
        first = by_name.setdefault(installation.name, installation)
        if first is not installation:
            classes = " and ".join(type(i.backend).__qualname__ for i in (first, installation))
            raise UsageError(f"two backends are named {first.name!r}: {classes}. Rename one.")
    return by_name


def _ask(impl: pluggy.HookImpl, config: pytest.Config) -> list[Backend]:
    where = f"pytest_opverify_backends in {impl.plugin_name}"
    try:
        found = listed(impl.function(*(config for _ in impl.argnames)) or [])
    except Exception as error:
        raise UsageError(f"{where} raised {describe(error)}") from error
    for backend in found:
        if not isinstance(backend, Backend):
            raise UsageError(
                f"{where} returned {backend!r}. Return instances of a subclass of "
                "pytest_opverify.Backend."
            )
        if not re.fullmatch(r"[a-z][a-z0-9_]*", str(getattr(backend, "name", ""))):
            raise UsageError(
                f"{where}: {type(backend).__qualname__} needs a `name` of lower-case letters, "
                "digits and underscores."
            )
    return found
