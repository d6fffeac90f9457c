"""Makes a failing sample as small and as plain as it can be, and writes it as code to paste.

Each step tries a simpler sample and keeps it if it still fails: shorter axes, values from a one-
line formula, a plain layout. Every try runs the kernel, so their number is capped.
"""

from __future__ import annotations

import dataclasses
import keyword
import math
import textwrap
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pytest_opverify.checks.explore.example import Example
from pytest_opverify.checks.explore.samples import Sample, SampleResult
from pytest_opverify.core.arguments import Arguments, arrays_in
from pytest_opverify.core.arrays import can_lay_out, rounded, same_bits
from pytest_opverify.core.dtypes import Array, DType, is_dtype, is_inexact, kind_of, widened
from pytest_opverify.core.trees import is_record, members_of

# Enough to halve a few thousand down to one, with a search for the exact length, on two axes.
_MOST_CUTS = 60
_LISTED_IN_FULL = 16


class Shrinker:
    def __init__(
        self,
        example: Example,
        trial: Callable[[Sample], SampleResult],
        sample: Sample,
        verdict: SampleResult,
    ) -> None:
        self._example, self._trial = example, trial
        self.sample, self.verdict = sample, verdict
        self._cuts_left = _MOST_CUTS

    def run(self) -> None:
        if self.sample.family != "0-d" and self._example.options.may_resize:
            lengths = self._example.axes.lengths(self.sample.arguments)
            for group in sorted(range(len(lengths)), key=lambda group: lengths[group]):
                self._shorten(group)
        for index in (*self._example.data, *self._example.buffers):
            self._simplify(index)

    def _fails(self, arguments: Arguments) -> bool:
        """Keeps `arguments` if they fail in the same way."""
        sample = dataclasses.replace(self.sample, arguments=self._example.fitted(arguments))
        if not all(can_lay_out(sample.arguments.arrays[i], sample.layout) for i in sample.viewed):
            return False
        verdict = self._trial(sample)
        if not verdict.problem or verdict.raised != self.verdict.raised:
            return False
        self.sample, self.verdict = sample, verdict
        return True

    def _shorten(self, group: int) -> None:
        """Halve while either end fails alone, then search between the last two lengths."""
        axes = self._example.axes
        passing = max(axes.least[group], 1) - 1
        while self._cuts_left > 0:
            failing = axes.lengths(self.sample.arguments)[group]
            if failing - passing <= 1:
                return
            length = (passing + failing + 1) // 2
            self._cuts_left -= 1
            ends = (slice(0, length), slice(failing - length, failing))
            if not any(self._fails(axes.cut(self.sample.arguments, group, end)) for end in ends):
                passing = length

    def _simplify(self, index: int) -> None:
        array = self.sample.arguments.arrays[index]
        for plainer in _plainer(array) if array.size else ():
            plainer = rounded(np.asarray(plainer), array.dtype)
            if same_bits(plainer, array):
                return
            is_allowed = self._example.options.allows(index, plainer).all()
            if is_allowed and self._fails(self.sample.arguments.replacing(index, plainer)):
                return


def _plainer(array: Array) -> Iterator[Array]:
    """The plainest first."""
    wide = array.astype(widened(array.dtype))
    yield np.ones_like(array)
    sizes = np.abs(wide.reshape(-1).astype(np.complex128))
    # `argmax` finds a NaN before anything else.
    odd = dict.fromkeys(int(position) for position in (np.argmax(sizes), np.argmin(sizes), -1))
    for position in odd:
        yield np.full(array.shape, array.flat[position])
    if array.size > _LISTED_IN_FULL:
        yield from formulas(array.shape, array.dtype).values()
    for position in odd:
        lone = np.ones_like(array)
        lone.flat[position] = array.flat[position]
        yield lone
    if is_inexact(array.dtype):
        yield from (np.round(wide, digits) for digits in (0, 1, 2))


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
    parts += [f"only={sample.family!r}"] if needs_explore else []
    method = "explore" if needs_explore else "check"
    if sample.family == "gradients":
        name = getattr(backward, "__name__", "")
        method = "explore" if needs_explore else "check_grad"
        parts += (
            [f"backward={name if name.isidentifier() else '...'}"] if backward is not None else []
        )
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
                f"[{items}]"
                if isinstance(value, list)
                else f"({items}{(',' if len(value) == 1 else '')})"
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
