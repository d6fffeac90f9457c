"""Turns a test's markers into its cases.

`read_specs` reads and checks the markers, with what the test inherits from its class and module.
`Expander` chooses the backends that one stands for, and `BackendCases` multiplies each backend's
places, dtypes and modes. The selection flags are applied before a backend is loaded, so a framework
that no selected case needs is never imported.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import re
import unittest
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pytest

from pytest_opverify.backends.installation import DEFAULT_BACKEND, Installation, owner_of
from pytest_opverify.backends.lookup import own_name, without_partial
from pytest_opverify.core.backend import Place
from pytest_opverify.core.case import Case, Obstacle
from pytest_opverify.core.dtypes import DType, in_order, matches, parse_dtype, parse_dtype_or_group
from pytest_opverify.core.errors import BackendFault, UsageError, unknown
from pytest_opverify.core.names import (
    ALL_BACKENDS,
    ALL_MODES,
    STANDARD_KINDS,
    PlaceName,
    listed,
    operator_names,
    parse_mode,
    parse_place,
    parse_word,
)
from pytest_opverify.core.oracle import JUDGING, Oracle, parse_oracle
from pytest_opverify.plugin.backends import Machine
from pytest_opverify.plugin.marker import KEYWORDS, MARK, Operator
from pytest_opverify.plugin.options import Selection

T = TypeVar("T")
Options = dict[str, Any]

_LENT = ("op", "backends", *(name for name in JUDGING if name not in ("rtol", "atol")))


@dataclass(frozen=True)
class Spec:
    """One marker with what it inherits. None means that the test leaves the choice to us."""

    op: Operator | Mapping[str, Operator] | None
    test_name: str
    oracle: Oracle
    dtypes: tuple[DType | str, ...] | None
    places: tuple[PlaceName, ...] | None
    backends: tuple[str, ...] | None
    modes: tuple[str, ...] | None
    allow_fallback: bool | None
    allow_tf32: bool | None
    variant: str = ""
    aliases: tuple[str, ...] = ()
    has_device: bool = False
    """This marker, or another of the test, has a place other than the CPU."""
    has_other_backends: bool = False
    """They stand for several backends, installed or not."""

    def op_on(self, backend: str) -> Operator | None:
        return self.op[backend] if isinstance(self.op, Mapping) else self.op

    def label(self, op: Operator | None) -> str:
        """What the summary and failures call the operator."""
        return own_name(op) or self.plain_label(op)

    def plain_label(self, op: Operator | None) -> str:
        """What test ids call it. Different operators may share this, as they do `apply`."""
        op = without_partial(op)
        if isinstance(op, str):
            return op
        if isinstance(op, Path):
            return op.stem
        name = "" if op is None else str(getattr(op, "__name__", type(op).__name__))
        if not name or name.startswith("<"):
            return self.test_name.removeprefix("test_") or self.test_name
        return name

    @property
    def ops(self) -> list[Operator | None]:
        return ([*self.op.values()] or [None]) if isinstance(self.op, Mapping) else [self.op]

    @property
    def labels(self) -> list[str]:
        return [self.label(op) for op in self.ops]

    @property
    def names(self) -> set[str]:
        return operator_names([*self.labels, *self.aliases])


def read_specs(test: pytest.Function) -> list[Spec]:
    """Markers stacked on one test add up; a class's or module's give defaults to those inside."""
    levels = [_share_operator([_options(mark) for mark in stack]) for stack in _stacks(test)]
    # A base class that knows its framework, as OpTest does, fills in what the markers leave out.
    complete = getattr(test.cls, "_complete_op_case", dict)
    specs = [
        _parse(complete({k: v for options in chain for k, v in options.items()}), test)
        for chain in itertools.product(*reversed(levels))
    ]
    return _with_variants(_with_company(specs))


def _with_company(specs: list[Spec]) -> list[Spec]:
    """By the markers alone, so that a case ends alike on every machine and under every flag."""
    places = [spec.places for spec in specs]
    has_device = any(own is None or any(p.kind != "cpu" for p in own) for own in places)
    backends: set[object] = set()
    for spec in specs:
        implied = spec.op if isinstance(spec.op, Mapping) else [None]
        backends.update(spec.backends or ([ALL_BACKENDS] if isinstance(spec.op, str) else implied))
    has_others = len(backends) > 1 or ALL_BACKENDS in backends
    return [
        dataclasses.replace(spec, has_device=has_device, has_other_backends=has_others)
        for spec in specs
    ]


def _stacks(test: pytest.Function) -> Iterator[list[pytest.Mark]]:
    """The marks of each level, from the test outwards."""
    marks = test.iter_markers_with_node(MARK)
    for node, stack in itertools.groupby(marks, key=lambda found: found[0]):
        if isinstance(node, pytest.Class) and issubclass(node.obj, unittest.TestCase):
            # These are built by inheritance, so a base class gives defaults too.
            for owner in node.obj.__mro__:
                own = listed(vars(owner).get("pytestmark", ()))
                found = [getattr(mark, "mark", mark) for mark in own]
                if ours := [mark for mark in found if mark.name == MARK]:
                    yield ours
        else:
            yield [mark for _, mark in stack]


def _with_variants(specs: list[Spec]) -> list[Spec]:
    """Where a test has several operators, each one's name goes into its ids."""
    ops: list[object] = []
    for spec in specs:
        if spec.op not in ops:
            ops.append(spec.op)
    if len(ops) == 1:
        return specs
    words = {
        ops.index(spec.op): re.sub(r"[^\w.]", "_", spec.plain_label(spec.ops[0]), flags=re.ASCII)
        for spec in specs
    }
    # Two lambdas, or two partials of one function, share a name.
    alike = len(set(words.values())) < len(words)
    variants = [f"{words[i]}{i + 1}" if alike else words[i] for i in range(len(ops))]
    return [dataclasses.replace(spec, variant=variants[ops.index(spec.op)]) for spec in specs]


def _options(mark: pytest.Mark) -> Options:
    if len(mark.args) + ("op" in mark.kwargs) > 1:
        raise UsageError("it takes one operator. Stack two markers to test two.")
    for keyword in mark.kwargs:
        if keyword not in KEYWORDS:
            raise unknown("keyword", keyword, KEYWORDS)
    options = {**dict(zip(["op"], mark.args, strict=False)), **mark.kwargs}
    return {keyword: value for keyword, value in options.items() if value is not None}


def _share_operator(stack: list[Options]) -> list[Options]:
    """Where only one marker of a stack names an operator, the others test that one too."""
    naming = [options for options in stack if "op" in options]
    if len(naming) == 1:
        lent = {k: v for k, v in naming[0].items() if k in _LENT}
        stack = [lent | options for options in stack]
    # Decorators apply from the bottom, and are read from the top.
    return stack[::-1]


def _parse(options: Options, test: pytest.Function) -> Spec:
    def each(keyword: str, parse: Callable[[Any], T]) -> tuple[T, ...] | None:
        if keyword not in options:
            return None
        return tuple(dict.fromkeys(map(parse, listed(options[keyword]))))

    return Spec(
        op=_parse_op(options.get("op"), test.path.parent),
        test_name=test.originalname,
        oracle=parse_oracle(options),
        dtypes=each("dtypes", parse_dtype_or_group),
        places=each("places", parse_place),
        backends=each("backends", parse_word),
        modes=each("modes", parse_mode),
        allow_fallback=_parse_switch("allow_fallback", options),
        allow_tf32=_parse_switch("allow_tf32", options),
    )


def _parse_switch(keyword: str, options: Options) -> bool | None:
    value = options.get(keyword)
    if value is not None and not isinstance(value, bool):
        raise UsageError(f"{keyword} is True or False, not {value!r}.")
    return value


def _parse_op(op: Any, folder: Path) -> Operator | Mapping[str, Operator] | None:
    if isinstance(op, Mapping):
        return {parse_word(name): _parse_operator(value, folder) for name, value in op.items()}
    return None if op is None else _parse_operator(op, folder)


def _parse_operator(op: Any, folder: Path) -> Operator:
    if isinstance(op, os.PathLike) or (isinstance(op, str) and op.lower().endswith(".onnx")):
        return folder / op
    if isinstance(op, str) and op.strip():
        return op.strip()
    if callable(op):
        return op  # type: ignore[no-any-return]
    raise UsageError(
        "the operator is a name, a callable, a model's path, or a dict from backend name to one "
        f"of these, not {op!r}."
    )


@dataclass(frozen=True)
class BackendCases:
    """One marker's cases on one backend: its places and their devices, then dtypes, then modes."""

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
            aliases=spec.aliases,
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
        elif reason := self.installation.backend.why_unsupported(self.op, witness):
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


_LOST = "no backend has this name; it may belong to the plugin that failed"


class Expander:
    """Chooses the backends that one marker stands for, and gathers their cases."""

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
        self._machine.check_backends(filter(None, [self._spec.oracle.ref_backend]))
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
