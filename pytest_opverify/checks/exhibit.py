"""The data behind a failure, which rides on its exception to whoever reports it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pytest_opverify.checks.compare import Finding, ValueMismatch
from pytest_opverify.core.arguments import Arguments

_ATTRIBUTE = "_opverify_exhibits"


@dataclass
class Exhibit:
    """As a context manager, it adds what it knows to an exception that passes through."""

    arguments: Arguments | None = None
    actual: Any = None
    expected: Any = None
    """A function, where it is too costly to compute unasked."""
    findings: Sequence[Finding] | None = None
    grad_output: Any = None
    family: str | None = None

    def __enter__(self) -> Exhibit:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            for inner in vars(error).setdefault(_ATTRIBUTE, [Exhibit()]):
                for field in dataclasses.fields(self):
                    if getattr(inner, field.name) is None:
                        setattr(inner, field.name, getattr(self, field.name))

    @property
    def mismatches(self) -> list[ValueMismatch]:
        return [found for found in self.findings or () if isinstance(found, ValueMismatch)]

    def outputs(self) -> tuple[Any, Any]:
        """The actual and the expected ones. Failing that, those that differ, by name."""
        if self.actual is None and self.mismatches:
            pairs = [found.pair for found in self.mismatches]
            return {p.name: p.actual for p in pairs}, {p.name: p.expected for p in pairs}
        return self.actual, self.expected() if callable(self.expected) else self.expected


def failure(message: str, *exhibits: Exhibit) -> AssertionError:
    # No subclass, since pytest would print its whole name before every message.
    error = AssertionError(message)
    vars(error)[_ATTRIBUTE] = list(exhibits)
    return error


def exhibits_of(error: BaseException) -> list[Exhibit]:
    return list(vars(error).get(_ATTRIBUTE, ()))
