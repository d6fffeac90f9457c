"""Makes the tests of an operator, and their cases on each backend from that one's spelling."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import pytest

from pytest_opverify import Gen, Op, op_case
from pytest_opverify.backends.installation import is_builtin
from pytest_opverify.catalog.declaration import USUAL_LENGTH, Operator
from pytest_opverify.catalog.spelling import Difference, Spelling, is_among
from pytest_opverify.catalog.tables import Tables, tables_of
from pytest_opverify.checks.explore.options import parse_families
from pytest_opverify.core.backend import Place, SupportsGradients
from pytest_opverify.core.case import Case, Obstacle
from pytest_opverify.core.dtypes import (
    NUMPY_NAMES,
    DType,
    is_inexact,
    parse_dtype,
    parse_dtype_or_group,
)
from pytest_opverify.core.names import (
    ALL_BACKENDS,
    ALL_MODES,
    EAGER,
    GRADIENT_FAMILIES,
    WIDE,
    PlaceName,
    listed,
    parse_place,
)
from pytest_opverify.core.oracle import Oracle, parse_out_dtype
from pytest_opverify.core.tolerance import stated_tolerance
from pytest_opverify.plugin.expansion import BackendCases, Spec, empty, read_specs
from pytest_opverify.plugin.options import SELECTION

__tracebackhide__ = True


# Eight-bit floats are storage for a few operators, and no operator's arithmetic.
_DTYPES = (*NUMPY_NAMES, "bfloat16")
# Where each dtype and shape is a compilation, these run unless `--op-dtype` chooses.
_FEW_DTYPES = ("bool", "int32", "bfloat16", "float32", "complex64")


@dataclass(frozen=True)
class SpelledCases(BackendCases):
    """Its spec names no operator: the backend's name for it is known only once that is loaded."""

    operator: Operator
    tables: Tables
    of_gradient: bool

    def cases(self) -> Iterator[Case]:
        if self.installation.obstacle is not None:
            yield from super().cases()
            return
        spelling = self.tables.spelling(self.installation, self.operator.name)
        if self.of_gradient and not (spelling and self._has_gradients(spelling)):
            return
        if spelling is None and not is_builtin(self.installation.backend):
            yield from self._lacking()
            return
        if spelling is None:
            case = Case(self.operator.name, self.name, aliases=self.spec.aliases)
            yield empty(case, f"{self.name} has no such operator")
            return
        spec = dataclasses.replace(self.spec, op=spelling.operator)
        own = functools.cache(functools.partial(self._dtypes_at, spelling))

        def asked(op: Any, place: Place) -> list[DType]:
            """A device also has a case for what only the CPU can do, to show that it cannot."""
            cpu = self.installation.place(PlaceName("cpu"))
            return own(place) + (own(cpu) if isinstance(cpu, Place) else [])

        for case in BackendCases(spec, self.selection, self.installation, asked).cases():
            case = self._spelled(case, spelling)
            # The first device speaks for its kind, as it did for the dtypes.
            first = self.installation.place(parse_place(case.redirect or case.place_name or "cpu"))
            if isinstance(first, Place) and not case.obstacle and case.dtype not in own(first):
                case = _not_implemented(case, f"{first.kind} has no kernel for this dtype")
            if spelling.eager_only and case.mode != EAGER and not case.obstacle:
                case = _not_implemented(case, f"{self.name} has it only in eager mode")
            yield case

    def _lacking(self) -> Iterator[Case]:
        """A vendor's backend without the operator, in the dtypes of each place."""
        words = tuple(map(parse_dtype_or_group, self.operator.dtypes.split()))
        spec = dataclasses.replace(self.spec, dtypes=words)
        for case in BackendCases(spec, self.selection, self.installation, self.dtypes_hook).cases():
            case = dataclasses.replace(case, operator=self.operator.name)
            yield (
                case
                if case.obstacle
                else _not_implemented(case, f"{self.name} has no such operator")
            )

    def _has_gradients(self, spelling: Spelling) -> bool:
        backend = self.installation.backend
        return spelling.backward is not None or isinstance(backend, SupportsGradients)

    def _dtypes_at(self, spelling: Spelling, place: Place) -> list[DType]:
        found = self.dtypes_hook(op=spelling.operator, place=place)
        if found is None:
            found = self._declared(spelling, place)
        return [
            dtype
            for dtype in map(parse_dtype, listed(found))
            if dtype.name in _DTYPES
            and is_among(dtype, self.operator.dtypes)
            and (is_inexact(dtype) or not self.of_gradient)
        ]

    def _declared(self, spelling: Spelling, place: Place) -> list[DType]:
        backend = self.installation.backend
        if spelling.kernel:
            answers = [backend.operator_dtypes(k, place) or () for k in spelling.kernel.split()]
        else:
            found = backend.operator_dtypes(spelling.operator, place)
            answers = [backend.place_dtypes(place) if found is None else found]
        first, *others = ([parse_dtype(word) for word in listed(words)] for words in answers)
        dtypes = [dtype for dtype in first if all(dtype in other for other in others)]
        is_hasty = backend.compiles_each_shape and not self.selection.dtypes
        return [
            dtype
            for dtype in dtypes
            if not is_among(dtype, spelling.lacks) and (dtype.name in _FEW_DTYPES or not is_hasty)
        ]

    def _spelled(self, case: Case, spelling: Spelling) -> Case:
        case = dataclasses.replace(case, operator=self.operator.name, aliases=self.spec.aliases)
        if case.dtype is None or case.kernel is None:
            return case
        differences = differences_in(spelling, case.dtype)
        return dataclasses.replace(
            case,
            kernel=dataclasses.replace(case.kernel, adapt=spelling.adapt),
            oracle=_oracle(self.operator, differences, case.dtype),
            differences=tuple(map(str, differences)),
            # On the CPU a framework's table says what it lacks, and any other refusal is a defect.
            may_lack=(case.redirect or case.place_name) != "cpu"
            or not is_builtin(self.installation.backend),
        )


def _not_implemented(case: Case, reason: str) -> Case:
    return dataclasses.replace(case, obstacle=Obstacle("not implemented", reason))


def differences_in(spelling: Spelling, dtype: DType) -> list[Difference]:
    return [found for found in spelling.differences if is_among(dtype, found.dtypes)]


def _oracle(operator: Operator, differences: list[Difference], dtype: DType) -> Oracle:
    ref, out_dtypes, tolerance = operator.ref, None, None
    for difference in differences:
        ref = difference.ref or ref
        out_dtypes = parse_out_dtype(difference.out_dtype) or out_dtypes
        tolerance = stated_tolerance(difference.rtol, difference.atol) or tolerance
    if operator.steps:
        ref, tolerance = functools.partial(ref, dtype=dtype), tolerance or stated_tolerance(0, 0)
    explore = frozenset([] if operator.explore == "plain" else [WIDE])
    return Oracle(ref, out_dtypes, tolerance, operator.in_place, explore=explore)


@op_case(backends=ALL_BACKENDS)
class _Tests:
    operator: ClassVar[Operator]

    @classmethod
    def _op_case_expansion(cls, test: pytest.Function) -> tuple[list[Spec], Callable[..., Any]]:
        spec = dataclasses.replace(
            read_specs(test)[0],
            test_name=cls.operator.name,
            aliases=tuple(cls.operator.aliases.split()),
            modes=(ALL_MODES,) if test.config.stash[SELECTION].modes else None,
        )
        on_backend = functools.partial(
            SpelledCases,
            operator=cls.operator,
            tables=tables_of(test.config),
            of_gradient=test.originalname == "test_check_grad",
        )
        return [spec], on_backend

    def _spelling(self, op: Op, config: pytest.Config) -> Spelling:
        return tables_of(config).in_use(op.place.backend, self.operator.name)

    def _unpromised(self, op: Op, config: pytest.Config) -> set[str]:
        differences = differences_in(self._spelling(op, config), op.dtype)
        # The steps of two dtypes have nothing in common.
        own = "mixed-dtypes" if self.operator.steps else ()
        return parse_families([own, *(difference.skip for difference in differences)])


class _Random(_Tests):
    def test_check_random(self, op: Op, gen: Gen) -> None:
        for call in self.operator.calls:
            args, attrs = call.made(gen)
            op.check_random(*args, **attrs)


class _Forward(_Tests):
    def test_check(self, op: Op, gen: Gen) -> None:
        for call in self.operator.calls:
            args, attrs = call.made(gen)
            op.check(*args, **attrs)


class _Explored(_Tests):
    def test_explore(self, op: Op, gen: Gen, pytestconfig: pytest.Config) -> None:
        operator, skip = self.operator, {"gradients", *self._unpromised(op, pytestconfig)}
        if callable(call_of := operator.explore):

            def build(gen: Gen, length: int = USUAL_LENGTH) -> tuple[Any, ...]:
                return call_of(length).made(gen)[0]

            op.explore_from(build, length=range(1, operator.longest + 1), skip=skip)
        else:
            args, attrs = operator.calls[0].made(gen)
            op._explore_in_catalog(args, attrs, (), domain=operator.domain_of(op.dtype), skip=skip)


class _Differentiable(_Tests):
    def test_check_grad(self, op: Op, gen: Gen, pytestconfig: pytest.Config) -> None:
        operator, backward = self.operator, self._spelling(op, pytestconfig).backward
        calls = [call.made(gen) for call in operator.calls]
        for args, attrs in calls:
            op.check_grad(*args, **attrs, no_grad=operator.no_grad, backward=backward)
        skip = self._unpromised(op, pytestconfig) | op._run.case.known.skipped
        if "gradients" not in skip and operator.explore in ("wide", "plain"):
            domain, only = operator.domain_of(op.dtype), GRADIENT_FAMILIES
            op._explore_in_catalog(
                *calls[0], operator.no_grad, domain=domain, skip=skip, only=only, backward=backward
            )


def class_of(operator: Operator, module: str) -> type:
    """Makes a test class of an operator's declaration."""
    is_inexact = any(is_among(parse_dtype(d), operator.dtypes) for d in ("float32", "complex64"))
    # pytest runs the tests of the last base first.
    wanted = {
        _Differentiable: operator.smooth and is_inexact,
        _Explored: operator.explore != "never",
        _Forward: True,
    }
    bases = (_Random,) if operator.random else tuple(base for base in wanted if wanted[base])
    # `__test__` has pytest collect it, whatever its name.
    members = {"operator": operator, "__test__": True, "__module__": module}
    return type(operator.name, bases, members)
