"""One marker's cases on one backend: its places and their devices, then dtypes, then modes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pytest_opverify.backends.installation import Installation
from pytest_opverify.core.case import Case, Obstacle
from pytest_opverify.core.dtypes import DType, in_order, matches, parse_dtype
from pytest_opverify.core.names import ALL_MODES, STANDARD_KINDS, PlaceName, listed
from pytest_opverify.core.place import Place
from pytest_opverify.plugin.options import Selection
from pytest_opverify.plugin.spec import Spec


@dataclass(frozen=True)
class BackendCases:
    spec: Spec
    selection: Selection
    installation: Installation
    dtypes_hook: Callable[..., Any]

    @property
    def name(self) -> str:
        return self.installation.name

    @property
    def op(self) -> Any:
        return self.spec.op_on(self.name)

    def is_selected(self) -> bool:
        """Whether any case could pass the flags, without the framework as far as possible."""
        dtypes, allows = self.spec.dtypes, self.selection.allows_dtype
        return (
            any(map(self.selection.allows_mode, self.modes() or self.spec.modes or ()))
            and (dtypes is None or any(isinstance(d, str) or allows(d) for d in dtypes))
            and bool(self._places())
        )

    def has_operator(self) -> bool:
        """True also where the framework is not there to ask."""
        installation = self.installation
        return self.op is None or bool(installation.obstacle or installation.kernel(self.op))

    def modes(self) -> list[str]:
        modes = self.installation.backend.modes
        wanted = self.spec.modes or modes[:1]
        return [mode for mode in modes if mode in wanted or ALL_MODES in wanted]

    def cases(self) -> Iterator[Case]:
        spec, allow_fallback = self.spec, self.spec.allow_fallback
        if allow_fallback is None:
            allow_fallback = self.selection.allow_fallback
        base = Case(
            spec.label(self.op),
            self.name,
            op=self.op,
            oracle=spec.oracle,
            allow_fallback=allow_fallback,
            allow_tf32=bool(spec.allow_tf32),
            aliases=spec.aliases_of(self.op),
            has_device=spec.has_device,
            has_other_backends=spec.has_other_backends,
            variant=spec.variant,
        )
        if not self.has_operator():
            yield empty(base, f"{self.name} has no operator {str(self.op)!r}")
        elif not self.modes():
            modes = ", ".join(self.installation.backend.modes)
            yield empty(base, f"{self.name} has only these modes: {modes}")
        else:
            if self.op is not None and self.installation.obstacle is None:
                base = dataclasses.replace(base, kernel=self.installation.kernel(self.op))
            for name in self._places():
                yield from self._cases_at(name, base)

    def _places(self) -> list[PlaceName]:
        places, wanted = self.spec.places, self.selection.places.values
        if places is not None and not wanted:
            return list(places)
        if places is not None:
            met = (place.meet(other) for place in places for other in wanted)
            return list(dict.fromkeys(filter(None, met)))
        # A kind that is asked for expands even where it is absent, so that the reason shows.
        asked = [place.kind for place in wanted or self.selection.redirects]
        usual = STANDARD_KINDS if wanted else self.installation.kinds()
        kinds = filter(self.installation.has_kind, dict.fromkeys([*usual, *asked]))
        if not wanted:
            return [PlaceName(kind) for kind in kinds]
        return [place for kind in kinds for place in wanted if place.kind == kind]

    def _cases_at(self, name: PlaceName, base: Case) -> Iterator[Case]:
        redirect = self.selection.redirect_of(name)
        base = dataclasses.replace(base, place_name=str(name), redirect=str(redirect or ""))
        # Every xdist worker must collect the same cases, so the first device speaks for its kind.
        # An absent place cannot say what it supports, so the CPU answers for it.
        witness = self.installation.place(redirect or name)
        if isinstance(witness, Obstacle):
            witness = self.installation.place(PlaceName("cpu"))
        elif reason := self.installation.backend._lacks(self.op, witness):
            yield empty(base, reason)
            return
        base = placed(base, redirect or name, self.installation, self.selection.worker)
        declared, dtypes = self._dtypes(witness if isinstance(witness, Place) else None)
        if not dtypes:
            has = ", ".join(map(str, declared or ())) or "none"
            reason = f"{self.name} has none of its dtypes on {redirect or name} (it has: {has})"
            yield base if base.obstacle else empty(base, reason)
        for dtype in filter(self.selection.allows_dtype, dtypes):
            undeclared = declared is not None and dtype not in declared
            for mode in filter(self.selection.allows_mode, self.modes()):
                yield dataclasses.replace(base, dtype=dtype, mode=mode, undeclared=undeclared)

    def _dtypes(self, place: Place | None) -> tuple[tuple[DType, ...] | None, list[DType]]:
        """What the backend declares for the operator, if anything, and what the case runs in."""
        backend = self.installation.backend
        with self.installation.asking("dtypes"):
            pool = usual = _parsed(backend.usual_dtypes)
            declared = None
            if place is not None and self.op is not None:
                answer = self.dtypes_hook(op=self.op, place=place)
                answer = backend.operator_dtypes(self.op, place) if answer is None else answer
                declared = None if answer is None else _parsed(answer)
            if declared is not None:
                pool = usual = declared
            elif place is not None:
                pool = _parsed(backend.place_dtypes(place))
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


def placed(case: Case, name: PlaceName, installation: Installation, worker: int | None) -> Case:
    """The case on its device. Where it names none, xdist workers take one each in turn."""
    place = installation.place(name)
    if isinstance(place, Place) and name.index is None and worker:
        index = worker % installation.device_count(name.kind)
        place = installation.place(PlaceName(name.kind, index))
    found = installation.device(place) if isinstance(place, Place) else place
    if not isinstance(found, Obstacle):
        assert isinstance(place, Place)
        return dataclasses.replace(case, place=place, device=found)
    if found.kind == "absent" and case.redirect:
        found = Obstacle("absent", f"it is redirected to {name}, but {found.reason}")
    return dataclasses.replace(case, obstacle=found)


def _parsed(dtypes: Iterable[object]) -> tuple[DType, ...]:
    return in_order(map(parse_dtype, listed(dtypes)))


def empty(case: Case, reason: str) -> Case:
    return dataclasses.replace(case, obstacle=Obstacle("empty", reason))
