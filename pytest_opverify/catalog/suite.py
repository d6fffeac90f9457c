"""Makes a test class of an operator's declaration."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import pytest

from pytest_opverify import Gen, Op, op_case
from pytest_opverify.catalog.cases import SpelledCases, differences_in
from pytest_opverify.catalog.declaration import Operator
from pytest_opverify.catalog.spelling import Spelling, is_among
from pytest_opverify.catalog.tables import tables_of
from pytest_opverify.checks.explore.options import parse_families
from pytest_opverify.core.dtypes import parse_dtype
from pytest_opverify.core.names import ALL_BACKENDS, ALL_MODES
from pytest_opverify.plugin.options import SELECTION
from pytest_opverify.plugin.spec import Spec, read_specs

__tracebackhide__ = True


@op_case(backends=ALL_BACKENDS)
class _Forward:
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

    def test_check(self, op: Op, gen: Gen) -> None:
        for call in self.operator.calls:
            args, attrs = call.made(gen)
            op.check(*args, **attrs)

    def test_explore(self, op: Op, gen: Gen, pytestconfig: pytest.Config) -> None:
        skip = {"gradients", *self._unpromised(op, pytestconfig)}
        args, attrs = self.operator.calls[0].made(gen)
        op.explore(*args, **attrs, domain=self.operator.domain_of(op.dtype), skip=skip)

    def _spelling(self, op: Op, config: pytest.Config) -> Spelling:
        return tables_of(config).in_use(op.place.backend, self.operator.name)

    def _unpromised(self, op: Op, config: pytest.Config) -> set[str]:
        differences = differences_in(self._spelling(op, config), op.dtype)
        return parse_families([difference.skip for difference in differences])


class _Differentiable(_Forward):
    def test_check_grad(self, op: Op, gen: Gen, pytestconfig: pytest.Config) -> None:
        operator, backward = self.operator, self._spelling(op, pytestconfig).backward
        calls = [call.made(gen) for call in operator.calls]
        for args, attrs in calls:
            op.check_grad(*args, **attrs, no_grad=operator.no_grad, backward=backward)
        if "gradients" not in self._unpromised(op, pytestconfig):
            domain = operator.domain_of(op.dtype)
            op._explore_gradient(*calls[0], domain, operator.no_grad, backward)


def class_of(operator: Operator, module: str) -> type:
    is_inexact = any(is_among(parse_dtype(d), operator.dtypes) for d in ("float32", "complex64"))
    base = _Differentiable if operator.smooth and is_inexact else _Forward
    # `__test__` has pytest collect it, whatever its name.
    members = {"operator": operator, "__test__": True, "__module__": module}
    return type(operator.name, (base,), members)
