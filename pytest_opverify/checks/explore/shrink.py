"""Makes a failing sample as small and as plain as it can be, and writes it as code to paste.

Each step tries a simpler sample: shorter axes, values from a one-line formula, a builder's smaller
parameters. It is kept if it is still valid and shows the same bug. That is, it fails in the same
way, and only for what makes it a sample of its family. Every try runs the kernel, so their number
is capped.
"""

from __future__ import annotations

import contextlib
import functools
import keyword
import math
import re
import textwrap
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_opverify.checks.explore.builder import DRAWS, Builder
from pytest_opverify.checks.explore.example import Example, TooLarge
from pytest_opverify.checks.explore.options import GROUPS
from pytest_opverify.checks.explore.samples import Sample, SampleResult
from pytest_opverify.checks.explore.state import moved_to
from pytest_opverify.checks.explore.trial import Trial
from pytest_opverify.core.arguments import arrays_in
from pytest_opverify.core.arrays import can_lay_out, rounded, same_bits
from pytest_opverify.core.dtypes import Array, DType, is_dtype, is_inexact, kind_of, widened
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.names import HUGE
from pytest_opverify.core.trees import is_record, members_of

# Enough to halve a few thousand down to one, with a search for the exact length, on two axes.
_MOST_CUTS = 60
_LISTED_IN_FULL = 16


class Shrinker:
    def __init__(
        self,
        trial: Trial,
        builder: Builder | None,
        found: tuple[Sample, SampleResult],
        shortest: int,
    ) -> None:
        """`shortest` is above any length at which another bug is known to show."""
        self._example, self._trial, self._builder = trial.example, trial, builder
        self.sample, self.verdict = found
        self._shortest, self._symptoms = shortest, _symptoms(self.verdict)
        self._cuts_left = _MOST_CUTS

    def run(self) -> None:
        example = self._example
        if self.sample.poisoned and self.sample.is_wide:
            self._fails(replace(self.sample, poisoned=()))
        if self._builder:
            self._shrink_parameters(self._builder)
        elif self.sample.family != HUGE:
            self._shorten_axes()
            before = self.sample
            for index in (*example.data, *example.buffers):
                self._simplify(index)
            if self.sample is not before and self.sample.changed:
                self._shorten_axes()  # The value that matters may have lain in the middle.

    def _fails(self, sample: Sample | None) -> bool:
        """Keeps `sample` if it fails in the same way."""
        if sample is None:
            return False
        if not all(can_lay_out(sample.arguments.arrays[i], sample.layout) for i in sample.viewed):
            return False
        verdict = self._trial(sample)
        if not verdict.problem or not _symptoms(verdict) <= self._symptoms:
            return False
        self.sample, self.verdict = sample, verdict
        return True

    def _shorten_axes(self) -> None:
        example, sample = self._example, self.sample
        if example.options.may_resize and example.axes.fit(sample.arguments, example.arguments):
            lengths = example.axes.lengths(sample.arguments)
            for group in sorted(range(len(lengths)), key=lambda group: lengths[group]):
                # The code to paste needs a range of values, from which to draw another call's.
                least = max(example.least[group], self._shortest, 2 if sample.earlier else 1)
                self._shorten(least, lengths[group], functools.partial(self._cut, group))

    def _shorten(self, least: int, failing: int, fails_at: Callable[[int], bool]) -> None:
        """Halve while that fails, then search between the last two lengths."""
        passing = least - 1
        while self._cuts_left > 0 and failing - passing > 1:
            length = (passing + failing + 1) // 2
            self._cuts_left -= 1
            passing, failing = (passing, length) if fails_at(length) else (length, failing)
        # The search misses a path that only a tile's multiples take.
        any(fails_at(length) for length in (8, 16, 64) if least <= length < failing)

    def _cut(self, group: int, length: int) -> bool:
        example, sample = self._example, self.sample
        lengths = example.axes.lengths(sample.arguments)
        starts = (0, lengths[group] - length)
        lengths[group] = length
        if sample.changed or sample.viewed or sample.poisoned or sample.frozen:
            plain = example.with_lengths(lengths)
            family = "gradients" if sample.is_gradient else "blocks"
            if plain and self._trial(Sample(family, plain)).problem:
                return False
        calls = (example.cut(sample.arguments, group, start, length) for start in starts)
        return any(call and self._fails(moved_to(example, sample, call)) for call in calls)

    def _simplify(self, index: int) -> None:
        example, array = self._example, self.sample.arguments.arrays[index]
        for plainer in _plainer(array, index in self.sample.changed) if array.size else ():
            plainer = rounded(np.asarray(plainer), array.dtype)
            if same_bits(plainer, array):
                return
            call = example.completed(self.sample.arguments.replacing(index, plainer))
            is_valid = call and example.keeps_form(call) and example.options.holds_for(call)
            if self.sample.earlier and (plainer == plainer.flat[0]).all():
                continue
            if call and is_valid and self._fails(moved_to(example, self.sample, call)):
                return

    def _shrink_parameters(self, builder: Builder) -> None:
        def fails_with(name: str, value: Any) -> bool:
            assert self.sample.recipe is not None
            value = builder.nearest(name, value) if name in builder.lengths else value
            parameters = {**self.sample.recipe.parameters, name: value}
            # Only the first draw is made for the families that do not change the sizes.
            for draw in range(DRAWS if self.sample.family in GROUPS["sizes"] else 1):
                with contextlib.suppress(UsageError, TooLarge):
                    if self._fails(builder.like(self.sample, parameters, draw)):
                        return True
            return False

        assert self.sample.recipe is not None
        given = self.sample.recipe.parameters
        for name, own in builder.choices.items():
            for value in own:
                if value is given[name] or fails_with(name, value):
                    break
        for name in sorted(builder.lengths, key=lambda name: given[name]):
            least = max(builder.nearest(name, 1), self._shortest)
            self._shorten(least, given[name], functools.partial(fails_with, name))


def _symptoms(verdict: SampleResult) -> set[object]:
    """A NaN where a number is due is another bug than a number that is a little off."""

    def sort(value: Any) -> tuple[bool, ...]:
        is_number = is_inexact(np.asarray(value).dtype)
        return (bool(np.isnan(value)), bool(np.isinf(value))) if is_number else ()

    found = verdict.exhibit.mismatches if verdict.exhibit else ()
    values: set[object] = {
        (m.pair.name, sort(e.actual), sort(e.expected)) for m in found for e in m.worst
    }
    return values or {verdict.raised or re.sub("[^a-z]+", "", verdict.problem)[:20]}


def _plainer(array: Array, is_telling: bool) -> Iterator[Array]:
    """The plainest first. An array that `is_telling` keeps the values that its family is about."""
    wide = array.astype(widened(array.dtype))
    sizes = np.abs(wide.reshape(-1).astype(np.complex128))
    # `argmax` finds a NaN before anything else.
    odd = dict.fromkeys(int(position) for position in (np.argmax(sizes), np.argmin(sizes), -1))
    if not is_telling:
        yield np.ones_like(array)
    for position in odd:
        yield np.full(array.shape, array.flat[position])
    if array.size > _LISTED_IN_FULL and not is_telling:
        yield from formulas(array.shape, array.dtype).values()
    is_negative = is_telling and wide.dtype.kind in "if" and (wide < 0).all()
    for position in odd:
        lone = np.full(array.shape, -1 if is_negative else 1).astype(array.dtype)
        lone.flat[position] = array.flat[position]
        yield lone
    for digits in (0, 1, 2) if is_inexact(array.dtype) else ():
        short = np.round(wide, digits)
        if not is_telling or np.count_nonzero(short) == np.count_nonzero(wide):
            yield short


_LINE = 90
_MOST_WRITTEN = 1024
# With no more exceptions than this, an array reads best as a constant with some changes.
_FEW = 4


def as_code(sample: Sample, example: Example, builder: Builder | None) -> str:
    """`op.check` runs plain arrays once, so for anything else the code calls `op.explore`."""
    writer, arguments, backward = _Writer(example.dtype), sample.arguments, example.options.backward
    is_special = any(
        (sample.viewed, sample.poisoned, sample.runs > 1, sample.shared, sample.earlier)
    )
    is_special |= sample.family in ("mixed-dtypes", "second-backward", HUGE)
    if builder and sample.recipe:
        method, parts, attrs = "explore_from", [builder.name], dict(sample.recipe.parameters)
        attrs |= {name: [v] for name, v in attrs.items() if isinstance(v, (list, tuple, range))}
    else:
        method = "explore" if is_special else "check_grad" if sample.is_gradient else "check"
        parts, attrs = [writer.value(value) for value in arguments.args], dict(arguments.attrs)
        if sample.frozen and method == "check_grad":
            attrs["no_grad"] = list(sample.frozen)
    if is_special:
        families = dict.fromkeys(filter(None, (sample.family, sample.is_wide and sample.origin)))
        is_poison = sample.poisoned and not sample.viewed and sample.family != "mixed-dtypes"
        attrs["only"] = "poison" if is_poison else ", ".join(map(str, families))
    for name, value in attrs.items():
        is_plain = name.isidentifier() and not keyword.iskeyword(name)
        parts.append(
            f"{name}={writer.value(value)}" if is_plain else f"**{writer.value({name: value})}"
        )
    if sample.is_gradient and backward is not None:
        name = getattr(backward, "__name__", "")
        parts.append(f"backward={name if name.isidentifier() else '...'}")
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
        if array.size > _MOST_WRITTEN:
            finite = array[np.isfinite(array)].real.astype(float)
            ends = f"low={finite.min(initial=np.inf):.3g}, high={finite.max(initial=-np.inf):.3g}"
            name = self._named(f"gen({array.shape}, {ends}, dtype={dtype})")
            self.lines[-1] += "  # --op-save-failures keeps the true values"
            return name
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
