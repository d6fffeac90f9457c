"""Each backend's spellings: a built-in table, and over it those of `pytest_opverify_spellings`.

A table lists only what departs from the catalog's own name and signature. The catalog's name
is tried for the operators in the table's `BY_NAME`, by default the basic ones. Beyond those, a
function of the same name too often means something else.
"""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

import pytest

from pytest_opverify.backends.installation import Installation, is_builtin
from pytest_opverify.catalog.operators import BASIC, OPERATORS
from pytest_opverify.catalog.spelling import Spelling
from pytest_opverify.core.errors import UsageError, unknown
from pytest_opverify.core.names import listed

_TABLES = pytest.StashKey["Tables"]()


def built_in_table(backend: str) -> dict[str, Spelling | None]:
    """With every operator. Reading it may import the framework."""
    module = importlib.import_module(f"{__name__}.{backend}")
    entries = {name: name for name in getattr(module, "BY_NAME", BASIC)} | module.SPELLINGS
    table = {name: _parse(entries.get(name)) for name in OPERATORS}
    shared = listed(getattr(module, "EVERYWHERE", ()))
    return {
        name: own and dataclasses.replace(own, differs=[*own.differences, *shared])
        for name, own in table.items()
    }


def _parse(entry: Any) -> Spelling | None:
    return entry if entry is None or isinstance(entry, Spelling) else Spelling(entry)


class Tables:
    def __init__(self, config: pytest.Config) -> None:
        self._hook = config.hook.pytest_opverify_spellings
        self._tables: dict[str, dict[str, Spelling | None]] = {}

    def spelling(self, installation: Installation, name: str) -> Spelling | None:
        """None where the backend lacks the operator, as an older release may."""
        if installation.name not in self._tables:
            with installation.asking("spellings"):
                self._tables[installation.name] = self._read(installation)
        found = self._tables[installation.name][name]
        return found if found and installation.kernel(found.operator) else None

    def in_use(self, backend: str, name: str) -> Spelling:
        found = self._tables[backend][name]
        assert found is not None
        return found

    def _read(self, installation: Installation) -> dict[str, Spelling | None]:
        if is_builtin(installation.backend):
            table = built_in_table(installation.name)
        else:
            table = {name: Spelling(name) for name in OPERATORS}
        # pluggy calls the last plugin first, and that one is to win.
        for answer in reversed(self._hook(backend=installation.name)):
            if not isinstance(answer, Mapping):
                raise UsageError(f"pytest_opverify_spellings returns a dict, not {answer!r}.")
            for name, entry in answer.items():
                if name not in OPERATORS:
                    raise unknown("operator of the catalog", name, OPERATORS)
                table[name] = spelling = _parse(entry)
                if spelling and not installation.kernel(spelling.operator):
                    known = installation.backend.operator_names()
                    hint = f"It is to spell {name}. If there is no such operator, write None."
                    raise unknown("operator", str(spelling.operator), known, hint)
        return table


def tables_of(config: pytest.Config) -> Tables:
    if _TABLES not in config.stash:
        config.stash[_TABLES] = Tables(config)
    return config.stash[_TABLES]
