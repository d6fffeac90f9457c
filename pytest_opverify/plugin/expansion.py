"""Turns a marker into cases: backends, then places, then dtypes, then modes.

The selection flags are applied before a backend is loaded, so a framework that no selected case
needs is never imported.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_opverify.backends.installation import Installation
from pytest_opverify.core.case import Case, Obstacle
from pytest_opverify.core.dtypes import DType, in_order, matches, parse_dtype
from pytest_opverify.core.errors import UsageError, unknown
from pytest_opverify.core.names import ALL_MODES, STANDARD_KINDS, PlaceName, listed
from pytest_opverify.core.place import Place
from pytest_opverify.plugin.marker import Operator
from pytest_opverify.plugin.options import Selection
from pytest_opverify.plugin.spec import Spec, without_partial

_DEFAULT_BACKEND = "numpy"


@dataclass(frozen=True)
class Expander:
    spec: Spec
    selection: Selection
    installations: Mapping[str, Installation]
    dtypes_hook: Callable[..., Any]

    def cases(self) -> list[Case]:
        """The selected cases. One that cannot run is still there, with its obstacle."""
        spec = self.spec
        check_choices(self.installations.values(), spec.backends, spec.places, spec.modes)
        backends = self._backends()
        if not any(self.selection.names.allows(name) for name in spec.names):
            return []
        choices = {
            "backends": backends,
            "places": spec.places,
            "dtypes": spec.dtypes,
            "modes": spec.modes,
        }
        for keyword, values in choices.items():
            if values is not None and not values:
                case = Case(spec.labels[0], variant=spec.variant)
                return [_empty(case, f"its list of {keyword} is empty")]

        selected = [backend for backend in backends if self._is_selected(backend)]
        self._check_name(backends, selected)
        if self._is_open_name():
            # Nobody asked for a backend that lacks the operator or the mode, so it is no gap.
            selected = [backend for backend in selected if self._has_operator(backend)]
            selected = [backend for backend in selected if self._modes(backend)] or selected
        return [case for backend in selected for case in self._cases_on(backend)]

    def _is_open_name(self) -> bool:
        """A name without `backends`, which stands for every backend that has it."""
        return isinstance(self.spec.op, str) and self.spec.backends is None

    def _backends(self) -> list[Installation]:
        op, named = self.spec.op, self.spec.backends
        if isinstance(op, Mapping):
            check_choices(self.installations.values(), backends=op)
            for name in named or ():
                if name not in op:
                    raise UsageError(f"backends names {name!r}, but the operator dict does not.")
            return [self.installations[name] for name in (op if named is None else named)]
        if named is not None:
            return [self.installations[name] for name in named]
        if isinstance(op, str):
            wanted = self.selection.backends.values
            return [i for i in self.installations.values() if i.installed or i.name in wanted]
        return [self._owner(op)]

    def _owner(self, op: Operator | None) -> Installation:
        """The backend whose framework a callable comes from."""
        op = without_partial(op)
        module = f"{getattr(op, '__module__', None) or type(op).__module__}."
        for installation in self.installations.values():
            if module.startswith(f"{installation.backend.package}."):
                return installation
        return self.installations[_DEFAULT_BACKEND]

    def _is_selected(self, backend: Installation) -> bool:
        """Whether any case could pass the flags, as far as that shows without the framework."""
        dtypes = self.spec.dtypes
        return (
            self.selection.backends.allows(backend.name)
            and any(map(self.selection.allows_mode, self._modes(backend) or self.spec.modes or ()))
            and bool(self._selected_places(self._places(backend)))
            and (dtypes is None or any(isinstance(d, str) or self._allows(d) for d in dtypes))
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
        elif len(lacking) < len(asked if self._is_open_name() else backends):
            return
        if not lacking:
            return
        hint = f"Looked in: {', '.join(backend.name for backend in lacking)}."
        others = [i.name for i in self.installations.values() if i not in lacking]
        if self._is_open_name() and others:
            hint += (
                f" If it belongs to a backend that is not installed or not selected "
                f"({', '.join(others)}), name that with backends=."
            )
        names = [name for backend in lacking for name in backend.backend.operator_names()]
        raise unknown("operator", self.spec.op_on(lacking[0].name), names, hint)

    def _modes(self, backend: Installation) -> list[str]:
        wanted = self.spec.modes or backend.backend.modes[:1]
        return [mode for mode in backend.backend.modes if mode in wanted or ALL_MODES in wanted]

    def _places(self, backend: Installation) -> list[PlaceName]:
        if self.spec.places is not None:
            return list(self.spec.places)
        return [PlaceName(kind) for kind in backend.kinds]

    def _selected_places(self, places: list[PlaceName]) -> list[PlaceName]:
        if not self.selection.places:
            return places
        met = (place.meet(wanted) for place in places for wanted in self.selection.places.values)
        return list(dict.fromkeys(place for place in met if place is not None))

    def _allows(self, dtype: DType) -> bool:
        wanted = self.selection.dtypes
        return not wanted or any(matches(dtype, value) for value in wanted.values)

    def _cases_on(self, backend: Installation) -> Iterator[Case]:
        op = self.spec.op_on(backend.name)
        spec = self.spec
        base = Case(spec.label(op), backend.name, oracle=spec.oracle, variant=spec.variant)
        if not self._has_operator(backend):
            yield _empty(base, f"{backend.name} has no operator {op!r}")
        elif not self._modes(backend):
            modes = ", ".join(backend.backend.modes)
            yield _empty(base, f"{backend.name} has only these modes: {modes}")
        else:
            if op is not None and backend.obstacle is None:
                base = dataclasses.replace(base, kernel=backend.kernel(op))
            for name in self._selected_places(self._places(backend)):
                yield from self._cases_at(backend, name, base)

    def _cases_at(self, backend: Installation, name: PlaceName, base: Case) -> Iterator[Case]:
        redirect = self.selection.redirect_of(name)
        found = backend.place(redirect or name)
        place, obstacle = (found, None) if isinstance(found, Place) else (None, found)
        if obstacle and obstacle.kind == "absent" and redirect:
            obstacle = Obstacle("absent", f"it is redirected to {redirect}, but {obstacle.reason}")
        base = dataclasses.replace(
            base, place_name=str(name), redirect=str(redirect or ""), place=place, obstacle=obstacle
        )

        # An absent place cannot say what it supports, so the CPU answers for it.
        witness = place or backend.place(PlaceName("cpu"))
        declared, dtypes = self._dtypes(backend, witness if isinstance(witness, Place) else None)
        if not dtypes:
            has = ", ".join(map(str, declared or ())) or "none"
            reason = f"{backend.name} has none of its dtypes on {redirect or name} (it has: {has})"
            yield base if obstacle else _empty(base, reason)
        for dtype in filter(self._allows, dtypes):
            undeclared = declared is not None and dtype not in declared
            for mode in filter(self.selection.allows_mode, self._modes(backend)):
                yield dataclasses.replace(base, dtype=dtype, mode=mode, undeclared=undeclared)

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
                answer = backend.backend.operator_dtypes(op, place) if answer is None else answer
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


def check_choices(
    installations: Iterable[Installation],
    backends: Iterable[str] | None = None,
    places: Iterable[PlaceName] | None = None,
    modes: Iterable[str] | None = None,
) -> None:
    """Refuse a backend, a kind of place or a mode that no backend knows."""
    known = list(installations)
    names = [installation.name for installation in known]
    for name in backends or ():
        if name not in names:
            raise unknown("backend", name, names)
    for place in places or ():
        if place.kind not in STANDARD_KINDS:
            kinds = [kind for installation in known for kind in installation.kinds]
            if place.kind not in kinds:
                raise unknown("place", place.kind, kinds)
    known_modes = [mode for installation in known for mode in installation.backend.modes]
    for mode in modes or ():
        if mode not in (*known_modes, ALL_MODES):
            raise unknown("mode", mode, known_modes)


def _parsed(dtypes: Iterable[object]) -> tuple[DType, ...]:
    return in_order(map(parse_dtype, listed(dtypes)))


def _empty(case: Case, reason: str) -> Case:
    return dataclasses.replace(case, obstacle=Obstacle("empty", reason))
