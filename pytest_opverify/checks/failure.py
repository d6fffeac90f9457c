"""A failed check: its message, and the data that its exception carries to the report."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_opverify.checks.compare import Element, Finding, FormMismatch, Mismatch, ValueMismatch
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.errors import WrongPlaceError, table
from pytest_opverify.core.evidence import Match, is_disagreement
from pytest_opverify.core.names import RAISED

__tracebackhide__ = True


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
    in_place: Collection[int] | None = None
    """The arrays that the operator may write to."""
    wanted: Sequence[int] | None = None
    """In a check of the gradient, the arrays that it is taken by."""
    layout: str | None = None
    """That of `grad_output`."""
    backward: Callable[..., Any] | None = None
    kinds: Sequence[str] | None = None
    """Of error, where the exception that carries it does not tell."""
    setting: str | None = None
    """What the failure needs that one plain call does not have."""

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


def kinds_of(exhibit: Exhibit | None, error: BaseException | None = None) -> list[str]:
    """The kinds of error of one failure, as a known failure names them."""
    if exhibit and exhibit.kinds:
        return list(exhibit.kinds)
    if isinstance(error, WrongPlaceError):
        return ["fallback"]
    found = [f for f in (exhibit.findings if exhibit else None) or () if not isinstance(f, Match)]
    if not found:
        is_ours = error is None or is_disagreement(error)
        return ["behaviour" if is_ours else RAISED + type(error).__name__]
    if exhibit and exhibit.grad_output is not None:
        return ["gradient"]
    return sorted(set(map(_kind_of, found)))


def _kind_of(found: Mismatch) -> str:
    if isinstance(found, ValueMismatch):
        return "values"
    return "dtype" if found.problem.startswith("has dtype") else "shape"


_MOST_OUTPUTS_SHOWN = 5


def require_agreement(findings: Sequence[Finding], title: str) -> list[Match]:
    """Raise unless every finding is a match."""
    matches = [found for found in findings if isinstance(found, Match)]
    if len(matches) < len(findings):
        text = explain(findings)
        raise failure(f"{title}: {text}" if title else text, Exhibit(findings=findings))
    return matches


def explain(findings: Sequence[Finding]) -> str:
    """What is wrong, if anything is."""
    mismatches = [found for found in findings if not isinstance(found, Match)]
    lines = [line for found in mismatches[:_MOST_OUTPUTS_SHOWN] for line in _explain(found)]
    if len(mismatches) > _MOST_OUTPUTS_SHOWN:
        lines.append(f"... and {len(mismatches) - _MOST_OUTPUTS_SHOWN} more outputs differ")
    return "\n".join(lines)


def _explain(found: Mismatch) -> list[str]:
    if isinstance(found, FormMismatch):
        return [f"{found.name} {found.problem}"]
    name, size = found.pair.name, found.pair.actual.size
    share = f"{100 * found.count / size:.3g}%"
    return [
        f"{name} differs in {found.count} of {size} elements ({share}; {found.rule})",
        *tabulate(found.worst),
    ]


def tabulate(elements: Sequence[Element]) -> list[str]:
    rows = [["index", "actual", "expected", "ulp"]] + [
        [str(item.index), _value(item.actual), _value(item.expected), _distance(item.ulps)]
        for item in elements
    ]
    if all(item.bound is not None for item in elements):
        # NaN and infinity have no distance, and must match.
        cells = ["allowed error", *("-" if e.ulps is None else f"{e.bound:.2g}" for e in elements)]
        rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
    return [f"  {line}" for line in table(rows)]


def _value(value: Any) -> str:
    return repr(str(value)) if isinstance(value, str) else str(value)


def _distance(ulps: float | None) -> str:
    if ulps is None:
        return "-"
    return f"{ulps:.3g}" if ulps < 100 or ulps >= 1e9 else f"{ulps:.0f}"
