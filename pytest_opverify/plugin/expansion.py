"""Turns a marker into cases, by choosing the backends that it stands for.

The selection flags are applied before a backend is loaded, so a framework that no selected case
needs is never imported.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pytest_opverify.backends.ownership import DEFAULT_BACKEND, owner_of
from pytest_opverify.core.case import Case, Obstacle
from pytest_opverify.core.errors import BackendFault, UsageError, unknown
from pytest_opverify.core.names import ALL_BACKENDS
from pytest_opverify.plugin.backend_cases import BackendCases, empty
from pytest_opverify.plugin.machine import Machine
from pytest_opverify.plugin.options import Selection
from pytest_opverify.plugin.spec import Spec

_LOST = "no backend has this name; it may belong to the plugin that failed"


class Expander:
    def __init__(
        self,
        spec: Spec,
        selection: Selection,
        machine: Machine,
        dtypes_hook: Callable[..., Any],
        on_backend: Callable[..., BackendCases] = BackendCases,
    ) -> None:
        self._spec = spec
        self._selection = selection
        self._machine = machine
        self._known = {
            name: on_backend(spec, selection, installation, dtypes_hook)
            for name, installation in machine.by_name().items()
        }
        self._faults: dict[str, str] = {}

    def cases(self) -> list[Case]:
        """The selected cases. One that cannot run is still there, with its obstacle."""
        spec, names = self._spec, self._backend_names()
        is_named = any(self._selection.names.allows(name) for name in spec.names)
        chosen = [name for name in names if is_named and self._selection.backends.allows(name)]
        self._check_choices(names, chosen)
        if not is_named:
            return []
        choices = {
            "backends": names,
            "places": spec.places,
            "dtypes": spec.dtypes,
            "modes": spec.modes,
        }
        for keyword, values in choices.items():
            if values is not None and not values:
                case = Case(spec.labels[0], variant=spec.variant)
                return [empty(case, f"its list of {keyword} is empty")]

        self._faults.update((name, _LOST) for name in chosen if name not in self._known)
        cases = []
        for backend in self._serving(names, chosen):
            with self._noting_fault(backend):
                cases += list(backend.cases())
        for name, fault in self._faults.items():
            label, obstacle = spec.label(spec.op_on(name)), Obstacle("broken", fault)
            cases.append(Case(label, name, obstacle=obstacle, variant=spec.variant))
        return cases

    @property
    def _is_open(self) -> bool:
        """Whether the marker stands for every backend that can serve it."""
        named = self._spec.backends
        if named is None:
            return isinstance(self._spec.op, str)
        return ALL_BACKENDS in named and ALL_BACKENDS not in self._known

    def _backend_names(self) -> list[str]:
        op, named = self._spec.op, self._spec.backends
        self._machine.check_backends(name for name in named or () if name != ALL_BACKENDS)
        if isinstance(op, Mapping):
            self._machine.check_backends(op)
            if named is None or self._is_open:
                return list(op)
            for name in named:
                if name not in op:
                    raise UsageError(f"backends names {name!r}, but the operator dict does not.")
        installations = [backend.installation for backend in self._known.values()]
        if self._is_open:
            asked = [*self._selection.backends.values, *(named or ())]
            return [i.name for i in installations if i.installed or i.name in asked]
        return [owner_of(op, installations)] if named is None else list(named)

    def _check_choices(self, names: list[str], chosen: list[str]) -> None:
        known = {name: self._known[name].installation for name in names if name in self._known}
        self._machine.check_modes(self._spec.modes or ())
        self._machine.check_places(
            self._spec.places or (),
            wanted=[i for name, i in known.items() if name in chosen],
            left_out=[i for name, i in known.items() if name not in chosen],
        )

    def _serving(self, names: list[str], chosen: list[str]) -> list[BackendCases]:
        having: list[BackendCases] = []
        lacking: list[BackendCases] = []
        for backend in (self._known[name] for name in chosen if name in self._known):
            with self._noting_fault(backend):
                if backend.is_selected():
                    (having if backend.has_operator() else lacking).append(backend)
        if isinstance(self._spec.op, Mapping) and lacking:
            raise self._unknown_operator(lacking[:1])
        if not self._is_open:
            if lacking and len(lacking) == len(names):
                raise self._unknown_operator(lacking)
            return sorted(having + lacking, key=lambda backend: chosen.index(backend.name))
        if lacking and not (having or self._is_surely_a_name() or self._is_unknowable()):
            raise self._unknown_operator(lacking)
        # Nobody asked for a backend that lacks the operator or the mode, so it is no gap.
        return [backend for backend in having if backend.modes()] or having

    def _is_surely_a_name(self) -> bool:
        """NumPy is loaded anyway, so it can vouch for a name even where a flag leaves it out."""
        return self._known[DEFAULT_BACKEND].has_operator()

    def _is_unknowable(self) -> bool:
        return bool(self._faults or (self._machine.faults and not self._selection.backends))

    def _unknown_operator(self, lacking: list[BackendCases]) -> UsageError:
        asked = [backend.name for backend in lacking]
        hint = f"Looked in: {', '.join(asked)}."
        others = [name for name in self._known if name not in asked]
        if self._is_open and others:
            hint += (
                f" If it belongs to a backend that is not installed or not selected "
                f"({', '.join(others)}), name that with backends=."
            )
        names: list[str] = []
        for backend in lacking:
            with contextlib.suppress(Exception):  # Near matches are only a courtesy.
                names += backend.installation.backend.operator_names()
        return unknown("operator", str(lacking[0].op), names, hint)

    @contextlib.contextmanager
    def _noting_fault(self, backend: BackendCases) -> Iterator[None]:
        """One backend's fault must not cost the others their cases."""
        try:
            yield
        except BackendFault as fault:
            self._faults[backend.name] = str(fault)
