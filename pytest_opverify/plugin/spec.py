"""Reads the `op_case` marks of a test and of its class and module."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
import unittest
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pytest

from pytest_opverify.backends.lookup import own_name, without_partial
from pytest_opverify.core.arguments import Key, parse_keys
from pytest_opverify.core.case import Oracle
from pytest_opverify.core.dtypes import DType, parse_dtype, parse_dtype_or_group
from pytest_opverify.core.errors import UsageError, unknown
from pytest_opverify.core.names import (
    ALL_BACKENDS,
    PlaceName,
    listed,
    operator_names,
    parse_mode,
    parse_place,
    parse_word,
)
from pytest_opverify.core.tolerance import stated_tolerance
from pytest_opverify.plugin.marker import KEYWORDS, MARK, Operator

T = TypeVar("T")
Options = dict[str, Any]

_LENT = ("op", "ref", "backends", "out_dtype", "inplace")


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

    def aliases_of(self, op: Operator | None) -> tuple[str, ...]:
        """The other names that `--op-name` and known failures have for it."""
        return (*self.aliases, self.plain_label(op)) if own_name(op) else self.aliases

    @property
    def ops(self) -> list[Operator | None]:
        return ([*self.op.values()] or [None]) if isinstance(self.op, Mapping) else [self.op]

    @property
    def labels(self) -> list[str]:
        return [self.label(op) for op in self.ops]

    @property
    def names(self) -> set[str]:
        return operator_names([*self.labels, *map(self.plain_label, self.ops), *self.aliases])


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

    ref = options.get("ref")
    if ref is not None and not callable(ref):
        raise UsageError(
            f"ref is a function of NumPy arrays, not {ref!r}. "
            "Pass a fixed result to op.check(..., expect=...)."
        )
    oracle = Oracle(
        ref,
        parse_out_dtype(options.get("out_dtype")),
        stated_tolerance(options.get("rtol"), options.get("atol")),
        _parse_in_place(options.get("inplace")),
    )
    return Spec(
        op=_parse_op(options.get("op"), test.path.parent),
        test_name=test.originalname,
        oracle=oracle,
        dtypes=each("dtypes", parse_dtype_or_group),
        places=each("places", parse_place),
        backends=each("backends", parse_word),
        modes=each("modes", parse_mode),
        allow_fallback=_parse_switch("allow_fallback", options),
        allow_tf32=_parse_switch("allow_tf32", options),
    )


def _parse_in_place(value: Any) -> tuple[Key, ...] | None:
    if isinstance(value, bool):
        return (0,) if value else ()
    return None if value is None else parse_keys("inplace", value)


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


def parse_out_dtype(value: Any) -> tuple[str | None, ...] | str | None:
    if isinstance(value, (list, tuple)):
        return tuple(None if item is None else parse_dtype(item).name for item in value)
    return None if value is None else parse_dtype(value).name
