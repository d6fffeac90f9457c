"""What one backend amounts to on this machine, and which operators belong to it."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pytest_opverify.backends.lookup import function_of, modules_of
from pytest_opverify.core.arrays import same_bits
from pytest_opverify.core.backend import Backend, Place
from pytest_opverify.core.case import Case, Kernel, Obstacle
from pytest_opverify.core.dtypes import parse_dtype
from pytest_opverify.core.errors import BackendFault, PlaceUnavailable, describe
from pytest_opverify.core.names import STANDARD_KINDS, Device, PlaceName, listed, parse_place
from pytest_opverify.core.run import CaseRun
from pytest_opverify.core.slots import SupportsModels, SupportsSlots


class Installation:
    """A backend on this machine. It asks the backend once, and turns its errors into reasons."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.name = backend.name
        self._places: dict[tuple[str, int], Place | Obstacle] = {}
        self._counts: dict[str, int] = {}
        self._devices: dict[Place, Device | Obstacle] = {}
        self._kernels: dict[str | Path, Kernel] = {}

    @functools.cached_property
    def _missing(self) -> list[str]:
        packages = filter(None, (self.backend.package, *self.backend.other_needed_packages))
        return [package for package in packages if not _can_be_found(package)]

    @property
    def installed(self) -> bool:
        """Answered without importing the framework."""
        return not self._missing

    @functools.cached_property
    def _loaded(self) -> str | Obstacle:
        if not self.installed:
            return Obstacle("not installed", f"{self._missing[0]} is not installed")
        try:
            with warnings.catch_warnings():
                # Frameworks warn on import, which `-W error` would make a broken installation.
                warnings.simplefilter("ignore")
                return str(self.backend.load() or "")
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
        return "" if isinstance(self._loaded, Obstacle) else self._loaded

    def kinds(self) -> tuple[str, ...]:
        """Those that a case expands to. Not cached: any test module may load a device plugin."""
        if self.backend.kinds_need_load and self.obstacle:
            return STANDARD_KINDS
        extra = []
        with self.asking("extra_kinds") if self.installed else contextlib.suppress(Exception):
            extra = [parse_place(kind).kind for kind in listed(self.backend.extra_kinds())]
        return tuple(dict.fromkeys((*STANDARD_KINDS, *extra)))

    @property
    def possible_kinds(self) -> tuple[str, ...]:
        """Those that it could have on some machine."""
        return (*STANDARD_KINDS, *self.backend.listed_kinds, *self.backend.plugin_kinds)

    def has_kind(self, kind: str) -> bool:
        return kind in self.possible_kinds or kind in self.kinds()

    def place(self, name: PlaceName) -> Place | Obstacle:
        if self.obstacle is not None:
            return self.obstacle
        key = (name.kind, name.index or 0)
        if key not in self._places:
            if not self.has_kind(name.kind):
                return Obstacle("absent", f"{self.name} has no place of the kind {name.kind}")
            self._places[key] = self._probe(*key)
        return self._places[key]

    def _probe(self, kind: str, index: int) -> Place | Obstacle:
        try:
            native = self.backend.device(kind, index)
        except PlaceUnavailable as reason:
            return Obstacle("absent", " ".join(str(reason).split()))
        except Exception as error:
            return Obstacle("absent", f"looking for the device raised {describe(error)}")
        return Place(self.name, kind, index, native, self.backend)

    def device_count(self, kind: str) -> int:
        if kind not in self._counts:
            with self.asking("device_count"):
                self._counts[kind] = max(1, int(self.backend.device_count(kind)))
        return self._counts[kind]

    def device(self, place: Place) -> Device | Obstacle:
        """The hardware behind a place that is about to be used, or why it does not work."""
        if place not in self._devices:
            try:
                # A driver can list a device that it cannot use, which would fail every case alike.
                # A vendor's may refuse the trial's dtype or shape, and still run its own cases.
                if is_builtin(self.backend) and place.kind != "cpu":
                    try_out(place)
                name = " ".join(str(self.backend.device_name(place)).split())
                self._devices[place] = Device(str(place), name, self.name, self.version)
            except Exception as error:
                reason = f"{self.name} finds {place}, but using it raised {describe(error)}"
                self._devices[place] = Obstacle("broken", reason)
        return self._devices[place]

    def kernel(self, op: Any) -> Kernel | None:
        """How to reach `op`, a name, a model or a callable; None if the backend cannot."""
        if not isinstance(op, (str, Path)):
            return Kernel(function=function_of(op))
        # A miss is not kept: a later test module may register the operator.
        if op not in self._kernels:
            found = self._look_up(op)
            if found.function is None and found.slots is None:
                return None
            self._kernels[op] = found
        return self._kernels[op]

    def _look_up(self, op: str | Path) -> Kernel:
        backend = self.backend
        if isinstance(op, Path):
            model = backend.model_operator(op) if isinstance(backend, SupportsModels) else None
            return Kernel(slots=model)
        with self.asking("operator"):
            slots = backend.slot_operator(op) if isinstance(backend, SupportsSlots) else None
            return Kernel(backend.operator(op), slots)

    @contextlib.contextmanager
    def asking(self, topic: str) -> Iterator[None]:
        """Blame the backend, not the test, for what its methods and hooks raise."""
        try:
            yield
        except Exception as error:
            raise BackendFault(
                f"asking the backend {self.name!r} for its {topic} raised {describe(error)}"
            ) from error


def is_builtin(backend: Backend) -> bool:
    return type(backend).__module__.startswith(f"{__package__}.")


def try_out(place: Place) -> bool:
    """Whether data comes back from the device as it went there."""
    backend = place._backend
    data = np.arange(2).astype(parse_dtype(listed(backend.usual_dtypes)[0]))
    spare = CaseRun(Case("a trial", place.backend, str(place), dtype=data.dtype, place=place))
    with spare.in_force(), backend.activate(place, backend.modes[0]):
        return same_bits(place.numpy(place.tensor(data)), data)


def _can_be_found(package: str) -> bool:
    if sys.modules.get(package) is not None:
        return True
    try:
        spec = importlib.util.find_spec(package)
    except ModuleNotFoundError:
        return False
    except Exception:
        return True  # `load` will meet the same error, and report it.
    return spec is not None


DEFAULT_BACKEND = "numpy"


def owner_of(op: object, installations: Iterable[Installation]) -> str:
    # A plugin that claims a package means to have it, also where one of ours would.
    backends = sorted((i.backend for i in installations), key=is_builtin)
    if isinstance(op, Path):
        readers = (backend.name for backend in backends if isinstance(backend, SupportsModels))
        return next(readers, DEFAULT_BACKEND)
    for module in modules_of(op):
        for backend in backends:
            packages = filter(None, (backend.package, *backend.other_owned_packages))
            if any(f"{module}.".startswith(f"{package}.") for package in packages):
                return backend.name
    return DEFAULT_BACKEND
