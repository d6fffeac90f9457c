"""What one backend amounts to on this machine. Each question is put to the framework once."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

from pytest_opverify.backends.protocol import Backend
from pytest_opverify.core.case import Kernel, Obstacle
from pytest_opverify.core.errors import PlaceUnavailable, UsageError, describe
from pytest_opverify.core.names import STANDARD_KINDS, PlaceName, listed, parse_place
from pytest_opverify.core.place import Place


class Installation:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.name = backend.name
        self._places: dict[PlaceName, Place | Obstacle] = {}
        self._kernels: dict[str, Kernel | None] = {}

    @functools.cached_property
    def installed(self) -> bool:
        """Answered without importing the framework."""
        package = self.backend.package
        if package is None or sys.modules.get(package) is not None:
            return True
        try:
            spec = importlib.util.find_spec(package)
        except ModuleNotFoundError:
            return False
        except Exception:
            return True  # `load` will meet the same error, and report it.
        return spec is not None

    @functools.cached_property
    def _loaded(self) -> str | Obstacle:
        if not self.installed:
            return Obstacle("not installed", f"{self.backend.package} is not installed")
        try:
            return self.backend.load()
        except (Exception, SystemExit) as error:
            return Obstacle(
                "broken", f"{self.name} is installed but failed to load: {describe(error)}"
            )

    @property
    def obstacle(self) -> Obstacle | None:
        """Why nothing can run on this backend. Asking imports the framework."""
        return self._loaded if isinstance(self._loaded, Obstacle) else None

    @property
    def version(self) -> str:
        return "" if isinstance(self._loaded, Obstacle) else self._loaded or ""

    @functools.cached_property
    def kinds(self) -> tuple[str, ...]:
        with self.asking("extra_kinds"):
            extra = listed(self.backend.extra_kinds()) if self.installed else []
            return tuple(dict.fromkeys((*STANDARD_KINDS, *(parse_place(k).kind for k in extra))))

    def place(self, name: PlaceName) -> Place | Obstacle:
        if name not in self._places:
            self._places[name] = self.obstacle or self._probe(name.kind, name.index or 0)
        return self._places[name]

    def _probe(self, kind: str, index: int) -> Place | Obstacle:
        if kind not in self.kinds:
            return Obstacle("absent", f"{self.name} has no place of the kind {kind}")
        try:
            native = self.backend.device(kind, index)
        except PlaceUnavailable as reason:
            return Obstacle("absent", " ".join(str(reason).split()))
        except Exception as error:
            return Obstacle("absent", f"looking for the device raised {describe(error)}")
        return Place(self.name, kind, index, native, self.backend)

    def kernel(self, op: Any) -> Kernel | None:
        """How to reach `op`, a name or a callable; None if the backend has no such operator."""
        if not isinstance(op, str):
            return Kernel(function=op)
        if op not in self._kernels:
            with self.asking("operator"):
                found = Kernel(self.backend.operator(op), self.backend._slot_operator(op))
            self._kernels[op] = None if found.function is None and found.slots is None else found
        return self._kernels[op]

    @contextlib.contextmanager
    def asking(self, topic: str) -> Iterator[None]:
        """Blame the backend, not the test, for what its methods and hooks raise."""
        try:
            yield
        except Exception as error:
            raise UsageError(
                f"asking the backend {self.name!r} for its {topic} raised {describe(error)}"
            ) from error
