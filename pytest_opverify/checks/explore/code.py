"""A sample as Python code, to paste into the test."""

from __future__ import annotations

import keyword
import math
import textwrap
from collections import deque
from typing import Any

import numpy as np

from pytest_opverify.checks.explore.samples import Sample
from pytest_opverify.core.arguments import arrays_in
from pytest_opverify.core.dtypes import (
    Array,
    DType,
    is_dtype,
    is_inexact,
    kind_of,
    rounded,
    same_bits,
)
from pytest_opverify.core.trees import is_record, members_of

_LINE = 90
# With no more exceptions than this, an array reads best as a constant with some changes.
_FEW = 4


def as_code(sample: Sample, dtype: DType, backward: object = None) -> str:
    """`op.check` runs plain arrays once, so for anything else the code calls `op.explore`."""
    writer, arguments = _Writer(dtype), sample.arguments
    parts = [writer.value(value) for value in arguments.args]
    for name, value in arguments.attrs.items():
        is_plain = name.isidentifier() and not keyword.iskeyword(name)
        parts.append(
            f"{name}={writer.value(value)}" if is_plain else f"**{writer.value({name: value})}"
        )
    needs_explore = bool(sample.viewed or sample.poisoned or sample.runs > 1)
    parts += [f"only={sample.family!r}"] * needs_explore
    method = "explore" if needs_explore else "check"
    if sample.family == "gradients":
        name = getattr(backward, "__name__", "")
        method = "explore" if needs_explore else "check_grad"
        parts += [f"backward={name if name.isidentifier() else '...'}"] * (backward is not None)
    return "\n".join([*writer.lines, f"op.{method}({', '.join(parts)})"])


def formulas(shape: tuple[int, ...], dtype: DType) -> dict[str, Array]:
    """Varied values of any size that take one line to write."""
    size = math.prod(shape)
    if is_inexact(dtype):
        return {f"np.sin(np.arange({size}))": np.sin(np.arange(size)).reshape(shape)}
    return {f"(np.arange({size}) % 7)": (np.arange(size) % 7).reshape(shape)}


class _Writer:
    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype
        self.lines: list[str] = []
        self._names = 0

    def value(self, value: Any) -> str:
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, dict):
            return "{" + ", ".join(f"{k!r}: {self.value(v)}" for k, v in value.items()) + "}"
        if isinstance(value, (list, tuple)):
            items = ", ".join(map(self.value, value))
            return (
                f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            )
        if isinstance(value, deque):
            return f"collections.deque({self.value(list(value))})"
        if is_record(value) and arrays_in(value):
            members = ", ".join(f"{k}={self.value(v)}" for k, v in members_of(value).items())
            return f"{type(value).__name__}({members})"
        if is_dtype(value):
            return f"np.dtype({np.dtype(value).name!r})"
        if isinstance(value, np.generic):
            return f"np.dtype({value.dtype.name!r}).type({_number(value)})"
        return _number(np.float64(value)) if isinstance(value, float) else repr(value)

    def _array(self, array: Array) -> str:
        dtype = "op.dtype" if array.dtype == self._dtype else repr(array.dtype.name)
        if not array.size:
            return f"np.zeros({array.shape}, {dtype})"
        texts = [_number(value) for value in array.reshape(-1)]
        usual = max(dict.fromkeys(texts[: 2 * _FEW + 1]), key=texts.count)
        changes = [(position, text) for position, text in enumerate(texts) if text != usual]
        constant = f"np.full({array.shape}, {usual}, {dtype})"
        if array.size > 2 and not changes:
            return constant
        if array.size > 4 * _FEW and len(changes) <= _FEW:
            name = self._named(constant)
            self.lines += [f"{name}.flat[{position}] = {text}" for position, text in changes]
            return name
        for text, values in formulas(array.shape, array.dtype).items() if array.size > _FEW else ():
            if same_bits(rounded(values, array.dtype), array):
                return f"{text}.reshape({array.shape}).astype({dtype})"
        literal = f"np.array({_nested(texts, array.shape)}, {dtype})"
        return literal if len(literal) < _LINE else self._named(literal)

    def _named(self, expression: str) -> str:
        self._names += 1
        name = f"x{self._names}"
        wrapped = textwrap.wrap(
            f"{name} = {expression}",
            _LINE,
            subsequent_indent="    ",
            break_on_hyphens=False,
            break_long_words=False,
        )
        self.lines += wrapped
        return name


def _nested(texts: list[str], shape: tuple[int, ...]) -> str:
    if not shape:
        return texts[0]
    step = len(texts) // shape[0]
    rows = (_nested(texts[start : start + step], shape[1:]) for start in range(0, len(texts), step))
    return f"[{', '.join(rows)}]"


def _number(value: Any) -> str:
    """As short as it can be while it reads back as the same value of its dtype."""
    kind = kind_of(value.dtype)
    if kind == "complex":
        return f"complex({_number(value.real)}, {_number(value.imag)})"
    if kind != "floating":
        return repr(int(value) if kind == "integer" else value.item())
    number = float(value)
    if not math.isfinite(number):
        return "np.nan" if math.isnan(number) else "-np.inf" if number < 0 else "np.inf"
    shortened = (float(f"{number:.{digits}g}") for digits in range(1, 18))
    return repr(next(x for x in shortened if rounded(np.array(x), value.dtype) == value))
