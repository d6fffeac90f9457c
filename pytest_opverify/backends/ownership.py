"""Which backend an operator belongs to when its case names none."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from pytest_opverify.backends.installation import Installation
from pytest_opverify.backends.lookup import modules_of

DEFAULT_BACKEND = "numpy"


def owner_of(op: object, installations: Iterable[Installation]) -> str:
    # A plugin that claims a package means to have it, also where one of ours would.
    backends = sorted((i.backend for i in installations), key=lambda backend: backend._builtin)
    if isinstance(op, Path):
        return next(
            (backend.name for backend in backends if backend._reads_models), DEFAULT_BACKEND
        )
    for module in modules_of(op):
        for backend in backends:
            packages = filter(None, (backend.package, *backend._also_owns))
            if any(f"{module}.".startswith(f"{package}.") for package in packages):
                return backend.name
    return DEFAULT_BACKEND
