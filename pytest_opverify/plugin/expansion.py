"""Turns a marker into cases: backends, then places, then dtypes, then modes.

The selection flags are applied before a backend is loaded, so a framework that no selected case
needs is never imported.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

from pytest_opverify.backends.installation import Installation
from pytest_opverify.backends.ownership import owner_of
from pytest_opverify.core.case import Case, Obstacle
from pytest_opverify.core.dtypes import DType, in_order, matches, parse_dtype
from pytest_opverify.core.errors import BackendFault, UsageError, unknown
from pytest_opverify.core.names import ALL_BACKENDS, ALL_MODES, STANDARD_KINDS, PlaceName, listed
from pytest_opverify.core.place import Place
from pytest_opverify.plugin.machine import Machine
from pytest_opverify.plugin.options import Selection
from pytest_opverify.plugin.spec import Spec

_LOST = "no backend has this name; it may belong to the plugin that failed"


@dataclass(frozen=True)
class Expander:
    spec: Spec
    selection: Selection
    machine: Machine
    dtypes_hook: Callable[..., Any]

    @functools.cached_property
    def _installations(self) -> dict[str, Installation]:
        return self.machine.by_name()

    def cases(self) -> list[Case]:
        """The selected cases. One that cannot run is still there, with its obstacle."""
        spec = self.spec
        known, names = self._installations, self._backend_names()
        backends = [known[name] for name in names if name in known]
        is_named = any(self.selection.names.allows(name) for name in spec.names)
        wanted = [i for i in backends if is_named and self.selection.backends.allows(i.name)]
        self.machine.check_modes(spec.modes or ())
        self.machine.check_places(
            spec.places or (), wanted, left_out=[i for i in backends if i not in wanted]
        )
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
                return [_empty(case, f"its list of {keyword} is empty")]

        lost = [name for name in names if name not in known]
        faults = dict.fromkeys(filter(self.selection.backends.allows, lost), _LOST)
        selected = self._answering(wanted, self._is_selected, faults)
        having = self._answering(selected, self._has_operator, faults)
        selected = [backend for backend in selected if backend.name not in faults]
        if not faults and not (self._is_open() and self.machine.faults):
            self._check_name(backends, selected)
        if self._is_open():
            # Nobody asked for a backend that lacks the operator or the mode, so it is no gap.
            selected = [backend for backend in having if self._modes(backend)] or having
        cases = []
        for backend in selected:
            with _noting_fault(backend, faults):
                cases += list(self._cases_on(backend))
        return cases + [
            dataclasses.replace(self._base(name), obstacle=Obstacle("broken", fault))
            for name, fault in faults.items()
        ]

    @staticmethod
    def _answering(
        backends: list[Installation], test: Callable[[Installation], bool], faults: dict[str, str]
    ) -> list[Installation]:
        passed = []
        for backend in backends:
            with _noting_fault(backend, faults):
                passed += [backend] * test(backend)
        return passed

    def _is_open(self) -> bool:
        """Whether the marker stands for every backend that can serve it."""
        named = self.spec.backends
        if named is None:
            return isinstance(self.spec.op, str)
        return ALL_BACKENDS in named and ALL_BACKENDS not in self._installations

    def _backend_names(self) -> list[str]:
        op, named = self.spec.op, self.spec.backends
        if isinstance(op, Mapping):
            self.machine.check_backends(op)
            if named is None or self._is_open():
                return list(op)
            self.machine.check_backends(named)
            for name in named:
                if name not in op:
                    raise UsageError(f"backends names {name!r}, but the operator dict does not.")
            return list(named)
        if self._is_open():
            asked = [*self.selection.backends.values, *(named or ())]
            self.machine.check_backends(name for name in named or () if name != ALL_BACKENDS)
            return [name for name, i in self._installations.items() if i.installed or name in asked]
        if named is not None:
            self.machine.check_backends(named)
            return list(named)
        return [owner_of(op, self._installations.values())]

    def _is_selected(self, backend: Installation) -> bool:
        """Whether any case could pass the flags, without the framework as far as possible."""
        dtypes = self.spec.dtypes
        return (
            any(map(self.selection.allows_mode, self._modes(backend) or self.spec.modes or ()))
            and (dtypes is None or any(isinstance(d, str) or self._allows(d) for d in dtypes))
            and bool(self._places(backend))
        )

    def _has_operator(self, backend: Installation) -> bool:
        """True also where the framework is not there to ask."""
        op = self.spec.op_on(backend.name)
        return op is None or backend.obstacle is not None or backend.kernel(op) is not None

    def _check_name(self, backends: list[Installation], asked: list[Installation]) -> None:
        """Refuse a name that an operator dict gives to the wrong backend, or that none knows."""
        lacking = [backend for backend in asked if not self._has_operator(backend)]
        if isinstance(self.spec.op, Mapping):
            lacking = lacking[:1]
        elif len(lacking) < len(asked if self._is_open() else backends):
            return
        if not lacking:
            return
        hint = f"Looked in: {', '.join(backend.name for backend in lacking)}."
        others = [i.name for i in self._installations.values() if i not in lacking]
        if self._is_open() and others:
            hint += (
                f" If it belongs to a backend that is not installed or not selected "
                f"({', '.join(others)}), name that with backends=."
            )
        names: list[str] = []
        for backend in lacking:
            with _noting_fault(backend, {}), backend.asking("operator_names"):
                names += backend.backend.operator_names()
        raise unknown("operator", str(self.spec.op_on(lacking[0].name)), names, hint)

    def _modes(self, backend: Installation) -> list[str]:
        wanted = self.spec.modes or backend.backend.modes[:1]
        return [mode for mode in backend.backend.modes if mode in wanted or ALL_MODES in wanted]

    def _places(self, backend: Installation) -> list[PlaceName]:
        places, wanted = self.spec.places, self.selection.places.values
        if places is not None and not wanted:
            return list(places)
        if places is not None:
            met = (place.meet(other) for place in places for other in wanted)
            return list(dict.fromkeys(filter(None, met)))
        # A kind that is asked for expands even where it is absent, so that the reason shows.
        asked = [place.kind for place in wanted or self.selection.redirects]
        kinds = dict.fromkeys([*(STANDARD_KINDS if wanted else backend.kinds()), *asked])
        order = [kind for kind in kinds if backend.has_kind(kind)]
        if not wanted:
            return [PlaceName(kind) for kind in order]
        return [place for kind in order for place in wanted if place.kind == kind]

    def _allows(self, dtype: DType) -> bool:
        wanted = self.selection.dtypes
        return not wanted or any(matches(dtype, value) for value in wanted.values)

    def _base(self, backend: str) -> Case:
        spec, allow_fallback = self.spec, self.spec.allow_fallback
        return Case(
            spec.label(spec.op_on(backend)),
            backend,
            oracle=spec.oracle,
            allow_fallback=self.selection.allow_fallback
            if allow_fallback is None
            else allow_fallback,
            allow_tf32=bool(spec.allow_tf32),
            variant=spec.variant,
        )

    def _cases_on(self, backend: Installation) -> Iterator[Case]:
        op, base = self.spec.op_on(backend.name), self._base(backend.name)
        if not self._has_operator(backend):
            yield _empty(base, f"{backend.name} has no operator {str(op)!r}")
        elif not self._modes(backend):
            modes = ", ".join(backend.backend.modes)
            yield _empty(base, f"{backend.name} has only these modes: {modes}")
        else:
            if op is not None and backend.obstacle is None:
                base = dataclasses.replace(base, kernel=backend.kernel(op))
            for name in self._places(backend):
                yield from self._cases_at(backend, name, base)

    def _cases_at(self, backend: Installation, name: PlaceName, base: Case) -> Iterator[Case]:
        redirect = self.selection.redirect_of(name)
        base = dataclasses.replace(base, place_name=str(name), redirect=str(redirect or ""))
        # Every xdist worker must collect the same cases, so the first device speaks for its kind.
        # An absent place cannot say what it supports, so the CPU answers for it.
        witness = backend.place(redirect or name)
        op = self.spec.op_on(backend.name)
        if isinstance(witness, Place) and (reason := backend.backend._lacks(op, witness)):
            yield _empty(base, reason)
            return
        if isinstance(witness, Obstacle):
            witness = backend.place(PlaceName("cpu"))
        base = self._placed(backend, redirect or name, base)
        declared, dtypes = self._dtypes(backend, witness if isinstance(witness, Place) else None)
        if not dtypes:
            has = ", ".join(map(str, declared or ())) or "none"
            reason = f"{backend.name} has none of its dtypes on {redirect or name} (it has: {has})"
            yield base if base.obstacle else _empty(base, reason)
        for dtype in filter(self._allows, dtypes):
            undeclared = declared is not None and dtype not in declared
            for mode in filter(self.selection.allows_mode, self._modes(backend)):
                yield dataclasses.replace(base, dtype=dtype, mode=mode, undeclared=undeclared)

    def _placed(self, backend: Installation, name: PlaceName, case: Case) -> Case:
        """The case on its device. Where it names none, xdist workers take one each in turn."""
        place, worker = backend.place(name), self.selection.worker
        if isinstance(place, Place) and name.index is None and worker:
            place = backend.place(PlaceName(name.kind, worker % backend.device_count(name.kind)))
        found = backend.device(place) if isinstance(place, Place) else place
        if not isinstance(found, Obstacle):
            assert isinstance(place, Place)
            return dataclasses.replace(case, place=place, device=found)
        if found.kind == "absent" and case.redirect:
            found = Obstacle("absent", f"it is redirected to {name}, but {found.reason}")
        return dataclasses.replace(case, obstacle=found)

    def _dtypes(
        self, backend: Installation, place: Place | None
    ) -> tuple[tuple[DType, ...] | None, list[DType]]:
        """What the backend declares for the operator, if anything, and what the case runs in."""
        op = self.spec.op_on(backend.name)
        with backend.asking("dtypes"):
            pool = usual = _parsed(backend.backend.usual_dtypes)
            declared = None
            if place is not None and op is not None:
                answer = self.dtypes_hook(op=op, place=place)
                if answer is None:
                    answer = backend.backend.operator_dtypes(cast(Any, op), place)
                declared = None if answer is None else _parsed(answer)
            if declared is not None:
                pool = usual = declared
            elif place is not None:
                pool = _parsed(backend.backend.place_dtypes(place))
        if self.spec.dtypes is None:
            return declared, [dtype for dtype in usual if dtype in pool]
        # A dtype that the test names runs even if undeclared: a missing kernel must fail.
        chosen = [
            dtype
            for wanted in self.spec.dtypes
            for dtype in (pool if isinstance(wanted, str) else [wanted])
            if matches(dtype, wanted)
        ]
        return declared, list(dict.fromkeys(chosen))


@contextlib.contextmanager
def _noting_fault(backend: Installation, faults: dict[str, str]) -> Iterator[None]:
    """One backend's fault must not cost the others their cases."""
    try:
        yield
    except BackendFault as fault:
        faults[backend.name] = str(fault)


def _parsed(dtypes: Iterable[object]) -> tuple[DType, ...]:
    return in_order(map(parse_dtype, listed(dtypes)))


def _empty(case: Case, reason: str) -> Case:
    return dataclasses.replace(case, obstacle=Obstacle("empty", reason))
