"""The backends that `pytest_opverify_backends` gives, and `--op-list`, which shows them."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pluggy
import pytest

from pytest_opverify.backends.installation import Installation, owner_of
from pytest_opverify.backends.jax import JaxBackend
from pytest_opverify.backends.numpy import NumpyBackend
from pytest_opverify.backends.onnxruntime import OnnxRuntimeBackend
from pytest_opverify.backends.paddle import PaddleBackend
from pytest_opverify.backends.torch import TorchBackend
from pytest_opverify.core.backend import Backend, Place
from pytest_opverify.core.case import Obstacle
from pytest_opverify.core.errors import (
    BackendFault,
    ReferenceFault,
    UsageError,
    describe,
    table,
    unknown,
)
from pytest_opverify.core.names import ALL_MODES, STANDARD_KINDS, PlaceName, listed
from pytest_opverify.core.oracle import Oracle
from pytest_opverify.core.references import SupportsReferences
from pytest_opverify.plugin.options import read_selection
from pytest_opverify.plugin.workers.channel import note_fault


# It puts them first among the answers, however late they are registered.
@pytest.hookimpl(trylast=True)
def pytest_opverify_backends(config: pytest.Config) -> list[Backend]:
    """The built-in ones come through the same hook as a vendor's."""

    sycl_device = config.getoption("op_sycl_device") or config.getini("op_sycl_device")
    return [
        NumpyBackend(str(sycl_device).strip()),
        PaddleBackend(),
        TorchBackend(),
        JaxBackend(),
        OnnxRuntimeBackend(),
    ]


_ANSWERS = pytest.StashKey[dict[pluggy.HookImpl, tuple[list[Installation], list[str]]]]()


@dataclass(frozen=True)
class Machine:
    """The backends that one test can see, and the checks of names against them."""

    installations: Sequence[Installation]
    """The built-in ones first."""
    faults: Sequence[str]
    """What went wrong in plugins. The backends that they would have given are unknown."""

    def by_name(self) -> dict[str, Installation]:
        found: dict[str, Installation] = {}
        for installation in self.installations:
            first = found.setdefault(installation.name, installation)
            if first is not installation:
                classes = " and ".join(type(i.backend).__qualname__ for i in (first, installation))
                raise UsageError(f"two backends are named {first.name!r}: {classes}. Rename one.")
        return found

    def check_backends(self, names: Iterable[str]) -> None:
        known = [installation.name for installation in self.installations]
        for name in names:
            if name not in known and not self.faults:
                raise unknown("backend", name, known)

    def home_of(self, oracle: Oracle) -> Place:
        """The CPU of the backend whose tensors the reference takes."""
        known = self.by_name()
        able = [i for i in known.values() if issubclass(type(i.backend), SupportsReferences)]
        name = oracle.ref_backend or owner_of(oracle.ref, able)
        if known.get(name) not in able:
            raise unknown("ref_backend", name, [installation.name for installation in able])
        place = known[name].place(PlaceName("cpu"))
        if isinstance(place, Obstacle):
            raise ReferenceFault(f"the reference needs {name} on the CPU, but {place.reason}")
        return place

    def check_modes(self, modes: Iterable[str]) -> None:
        known = [mode for i in self.installations for mode in i.backend.modes]
        for mode in modes:
            if mode not in (*known, ALL_MODES) and not self.faults:
                raise unknown("mode", mode, known)

    def check_places(
        self,
        places: Iterable[PlaceName],
        wanted: Sequence[Installation],
        left_out: Sequence[Installation] = (),
    ) -> None:
        """Refuse an unknown kind. Only the frameworks of `wanted` are imported to find it."""
        for kind in (place.kind for place in places):
            if self.faults or any(kind in i.possible_kinds for i in self.installations):
                continue
            at_hand = [i for i in self.installations if not i.backend.kinds_need_load]
            known = list(STANDARD_KINDS)
            # A backend that cannot answer may own the kind. Its cases will say what is wrong.
            with contextlib.suppress(BackendFault):
                for installation in (*at_hand, *wanted):
                    known += installation.kinds()
                    if kind in known:
                        break
                else:
                    unheard = [*left_out, *(i for i in wanted if i.obstacle)]
                    if not any(i.backend.kinds_need_load for i in unheard):
                        hint = "A vendor's device is a place once its plugin is loaded."
                        raise unknown("place", kind, known, hint)


def machine_of(config: pytest.Config, hooks: Any) -> Machine:
    """What `hooks` can see."""
    # Here, since a conftest that imports the legacy harness asks before the plugin is assembled.
    if not config.pluginmanager.has_plugin(__name__):
        config.pluginmanager.register(sys.modules[__name__])
    known = config.stash.setdefault(_ANSWERS, {})
    impls = hooks.pytest_opverify_backends.get_hookimpls()
    # Called one by one, so that an error can name its plugin and each is asked only once.
    for impl in impls:
        if impl not in known:
            known[impl] = _ask(impl, config)
            for fault in known[impl][1]:
                note_fault(config, fault)
    return Machine(
        [installation for impl in impls for installation in known[impl][0]],
        [fault for impl in impls for fault in known[impl][1]],
    )


def _ask(impl: pluggy.HookImpl, config: pytest.Config) -> tuple[list[Installation], list[str]]:
    where = f"pytest_opverify_backends in {impl.plugin_name}"
    try:
        found = listed(impl.function(*(config for _ in impl.argnames)) or [])
    except (Exception, SystemExit) as error:
        return [], [f"{where} raised {describe(error)}"]
    flaws = [_flaw(backend) for backend in found]
    return (
        [Installation(backend) for backend, flaw in zip(found, flaws, strict=True) if not flaw],
        [f"{where}: {flaw}" for flaw in flaws if flaw],
    )


def _flaw(backend: object) -> str:
    if not isinstance(backend, Backend):
        return f"it returned {backend!r}. Return instances of a subclass of pytest_opverify.Backend"
    title = type(backend).__qualname__
    if not re.fullmatch(r"[a-z][a-z0-9_]*", str(getattr(backend, "name", ""))):
        return f"{title} needs a `name` of lower-case letters, digits and underscores"
    if isinstance(backend.modes, str) or not backend.modes:
        return f"{title} needs `modes` to be a tuple of one name or more, as in ('eager',)"
    return ""


def describe_machine(config: pytest.Config) -> list[str]:
    """For `--op-list`: what this machine has, and why not the rest."""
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
        kinds = dict.fromkeys((*installation.kinds(), *installation.backend.listed_kinds))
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
