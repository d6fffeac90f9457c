"""`op.check_random`: the operator and its reference draw from the same distribution.

Both are called many times. A pilot of further reference draws defines events, such as "this element
is above its median" or "more than 190 neighbours fall on the same side". Fisher's exact test then
asks whether the kernel meets an event in more draws than the reference. The unit is the whole draw,
so its elements may depend on each other, and Bonferroni's division bounds the false alarms of all
tests together. To allow for rounding, each value of the kernel is an interval, and meets an event
only if all of the interval does.
"""

from __future__ import annotations

import dataclasses
import importlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pytest_opverify.checks.compare import FormMismatch, Pair, identical, in_order
from pytest_opverify.checks.failure import Exhibit, explain, failure
from pytest_opverify.checks.forward import Subject
from pytest_opverify.checks.outputs import changed_input
from pytest_opverify.checks.reference import quietly, written
from pytest_opverify.checks.tolerance.precision import limits_of, precision_of, typical
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import rounded
from pytest_opverify.core.dtypes import Array, DType, is_inexact, kind_of, real_part
from pytest_opverify.core.errors import OutputCountFault, ReferenceFault, UsageError
from pytest_opverify.core.evidence import Match
from pytest_opverify.core.invoke import Invoker
from pytest_opverify.core.progress import doing
from pytest_opverify.core.tolerance import Tolerance

__tracebackhide__ = True

FALSE_ALARMS = 1e-6
# A difference must show in some 50 draws to pass that level, and 4096 calls take about a second.
_FEWEST_DRAWS, _MOST_DRAWS, _VALUES = 128, 4096, 2**19
_RUN, _RUNS = 128, 64
# Kernels hold `p` as a float32, also for float64 data. This covers 1 / (1 - p) up to p = 0.999.
_FINEST = 2.0**-14
# Enough coin flips to tell a repeat from chance, and few enough to fit in an integer.
_WINDOW = 48


class Draws(NamedTuple):
    """The ends of each value's interval, with a row for each call and a column for each element."""

    low: Array
    high: Array

    def magnitudes(self) -> Draws:
        return Draws(np.maximum(self.low, -self.high).clip(0), np.maximum(self.high, -self.low))


@dataclass(frozen=True)
class Series:
    """The draws of one output, or of the real or the imaginary part of one."""

    name: str
    element: Callable[[Any], str]
    pilot: Array
    """Sorted in each column."""
    kernel: Draws
    reference: Draws

    def magnitudes(self) -> Series:
        """In dropout, these tell kept from dropped whatever the sign of the input."""
        pilot, name = np.sort(abs(self.pilot), 0), f"abs({self.name})"
        sides = self.kernel.magnitudes(), self.reference.magnitudes()
        return Series(name, lambda column: f"abs({self.element(column)})", pilot, *sides)


class Clue(NamedTuple):
    """Of a batch of events, the one in which the kernel exceeds the reference most clearly."""

    family: str
    tests: int
    score: float
    """In standard deviations. It only chooses the events that are worth the exact test."""
    event: str
    seen: int
    due: int
    draws: int

    def is_beyond(self, level: float) -> bool:
        table = [[count, self.draws - count] for count in (self.seen, self.due)]
        return self.score > 4 and _scipy("stats").fisher_exact(table, "greater")[1] <= level

    def __str__(self) -> str:
        counts = f"in {self.seen} of {self.draws} draws, and in {self.due} of the reference's"
        return f"{self.event}: {counts}"


def check_random(subject: Subject, given: Arguments) -> None:
    _scipy("stats")
    given, invoker, title = subject.with_state(given), subject.invoker, subject.title
    with Exhibit(given) as call:
        if invoker.case.oracle.ref is None and invoker.place.kind == "cpu":
            subject.outputs(given)
            return subject.lacks_a_reference("Pass another sampler as op_case(ref=...)")
        reference = _reference(subject, given)
        with invoker.place._unwatched():
            first = reference()
        kernel = _kernel(subject, given, first)
        call.actual = kernel()
        pairs = _require_form(subject, call.actual, first)
        picks = [_looked_at(pair.actual.shape) for pair in pairs]
        count = int(np.clip(_VALUES // (sum(map(len, picks)) or 1), _FEWEST_DRAWS, _MOST_DRAWS))
        changes = "changes the shape or dtype of its result from call to call"
        # Not in turns, or a kernel that resets a shared generator would spoil the reference too.
        with invoker.place._unwatched():
            results = (in_order(reference(), first) for _ in range(count + count // 2))
            expected = _rows(
                in_order(first, first),
                results,
                picks,
                ReferenceFault(f"{title}: the reference {changes}."),
            )
        results = (in_order(kernel(), first) for _ in range(count))
        form = in_order(call.actual, first)
        actual = _rows(form, results, picks, AssertionError(f"{title}: the operator {changes}."))

        doing("comparing the distributions")
        standard = subject.standard
        stated = standard._for_each("rtol or atol", "bounds", standard.tolerance, len(pairs))
        dtypes = [array.dtype for array in given.arrays]
        with quietly():
            outputs = zip(pairs, picks, actual, expected, stated, strict=True)
            series = [part for output in outputs for part in _series(dtypes, *output)]
            problems, could_fail = judge(series, FALSE_ALARMS) if series else ([], True)
        if problems:
            if _never_vary(actual) and not _never_vary(expected):
                problems = [f"it gave the same values in each of {count} calls"]
            lines = "".join(f"\n  {problem}" for problem in problems)
            raise failure(f"{title}: the draws differ from the reference's{lines}")
    loose = None if could_fail else next(filter(None, stated), None)
    if series and _never_vary(expected):
        subject.run.mendable.append(
            "the reference gave the same values in every call, so nothing random was checked. Use "
            "op.check for such a call, or let the reference draw anew each time."
        )
    elif could_fail or loose:
        subject.agreed(call, [Match(0, pair.actual.size, "", loose) for pair in pairs])
    else:
        subject.run.discount("the draws vary so little that a constant would have passed")


def _scipy(module: str) -> Any:
    try:
        return importlib.import_module(f"scipy.{module}")
    except ImportError as error:
        raise UsageError(
            'op.check_random needs SciPy. Install it with: pip install "pytest-opverify[random]"'
        ) from error


def _reference(subject: Subject, given: Arguments) -> Callable[[], Any]:
    invoker, home = subject.invoker, subject.home
    if home is None:
        # In the first mode, since another would compile for each draw.
        eager = Invoker(subject.run, invoker.place._backend.modes[0], invoker.case, invoker.offsets)
        on_cpu = dataclasses.replace(subject, invoker=eager)._on_cpu
        return lambda: on_cpu(given)
    if home.backend not in ("numpy", invoker.place.backend):  # The case has seeded those two.
        home._seed(int(np.random.randint(2**31)))
    reference = subject.reference(given)
    return lambda: reference(given)


def _kernel(subject: Subject, given: Arguments, form: Any) -> Callable[[], Any]:
    """Like `Subject.outputs`, but compiled once for all calls."""
    invoker, in_place = subject.invoker, subject.in_place(given)
    function = subject.bound()

    def draw() -> Any:
        doing("running the operator")
        seen = invoker.observe(given, function, expected=form)
        if problem := changed_input(given, seen.after, in_place):
            raise AssertionError(f"{subject.title}: {problem}")
        return written(seen.after, in_place) if seen.result is None else seen.result

    return draw


def _require_form(subject: Subject, actual: Any, expected: Any) -> list[Pair]:
    found = subject.standard.pairs(actual, expected)
    pairs = [pair for pair in found if isinstance(pair, Pair)]
    wrong = [pair for pair in found if isinstance(pair, FormMismatch)] + [
        FormMismatch(p.name, f"has shape {p.actual.shape}, expected {p.expected.shape}")
        for p in pairs
        if p.actual.shape != p.expected.shape
    ]
    if wrong:
        error = OutputCountFault if wrong[0].is_count else AssertionError
        raise error(f"{subject.title}: {explain(wrong)}")
    if any(kind_of(pair.actual.dtype) == "other" for pair in pairs):
        raise UsageError(f"{subject.title}: op.check_random takes only outputs that are numbers.")
    return pairs


def _looked_at(shape: tuple[int, ...]) -> Array:
    """Flat positions. Of a large output, runs where kernels repeat themselves or stop short."""
    size = math.prod(shape)
    if size <= _RUN * _RUNS:
        return np.arange(size)
    strides = [math.prod(shape[axis:]) for axis in range(len(shape))]
    powers = [2**k for k in range(_RUN.bit_length() - 1, size.bit_length())]
    starts = [0, *strides, *(stride - _RUN for stride in strides), *powers]
    starts += np.linspace(0, size, max(_RUNS - len(starts), 0), dtype=int).tolist()
    return np.ravel(np.unique(np.clip(starts, 0, size - _RUN))[:, None] + np.arange(_RUN))


def _rows(
    first: list[Array], results: Iterable[list[Array]], picks: list[Array], change: Exception
) -> list[Array]:
    """For each output, the picked elements of each result."""
    rows, form = [], [(array.shape, array.dtype) for array in first]
    for arrays in results:
        if [(array.shape, array.dtype) for array in arrays] != form:
            raise change
        rows.append([array.reshape(-1)[pick] for array, pick in zip(arrays, picks, strict=True)])
    return [np.array(column) for column in zip(*rows, strict=True)]


def _never_vary(outputs: Iterable[Array]) -> bool:
    return all(identical(draws, draws[0]).all() for draws in outputs)


def _series(
    inputs: Sequence[DType],
    pair: Pair,
    picks: Array,
    actual: Array,
    expected: Array,
    stated: Tolerance | None,
) -> Iterator[Series]:
    dtype, count = actual.dtype, len(actual)
    parts = ("real", "imag") if kind_of(dtype) == "complex" else ("",)
    for part in parts if actual.size else ():
        suffix = f".{part}" if part else ""
        drawn, exact = (
            getattr(x.astype(complex), part) if part else x.astype(float)
            for x in (actual, expected)
        )
        held = rounded(exact, real_part(dtype)).astype(float) if is_inexact(dtype) else exact
        pilot, slack = np.sort(held[count:], 0), np.zeros(())
        if is_inexact(dtype):
            sizes = np.where(np.isfinite(drawn), abs(drawn), 0)
            slack = (
                stated.atol + stated.rtol * sizes if stated else _slack(sizes, pilot, dtype, inputs)
            )
            # Between two values that the dtype holds exactly, the rounding is what is under test.
            spread, is_exact = pilot[-1] - pilot[0], identical(exact, held)[count:].all()
            has_two = ((pilot == pilot[0]) | (pilot == pilot[-1])).all(0) & (spread > 0)
            if is_exact and not stated:
                slack = np.minimum(slack, np.where(has_two, spread / 4, np.inf))

        def element(column: int, suffix: str = suffix) -> str:
            index = [int(i) for i in np.unravel_index(picks[column], pair.actual.shape)]
            return f"{pair.name}{index or ''}{suffix}"

        sides = Draws(drawn - slack, drawn + slack), Draws(held[:count], held[:count])
        yield Series(pair.name + suffix, element, pilot, *sides)


def _slack(sizes: Array, pilot: Array, dtype: DType, inputs: Sequence[DType]) -> Array:
    """A generator's grid is as coarse near zero as it is at the typical value."""
    precision, limits = precision_of([dtype, *inputs]), limits_of(dtype)
    steps = precision.result_steps * 2 * precision.roundoff + float(limits.eps) / 2
    own = np.nan_to_num(np.quantile(abs(pilot), 0.75, axis=0, method="lower"), posinf=0)
    scale = np.maximum(sizes, np.maximum(own, typical(pilot)))
    return np.asarray(max(steps, _FINEST) * scale + float(limits.smallest_subnormal))


def judge(series: Sequence[Series], level: float) -> tuple[list[str], bool]:
    """The differences, and whether a kernel that always gives the median would have had one."""
    views = [series]
    if any((part.pilot < 0).any() for part in series):
        views.append([part.magnitudes() for part in series])
    clues = [clue for view in views for part in view for clue in _of_values(part)]
    clues += [clue for view in views for clue in _of_dependence(view)]
    level /= sum(clue.tests for clue in clues)
    clearest: dict[str, str] = {}
    for clue in sorted(clues, key=lambda clue: -clue.score):
        if clue.family not in clearest and clue.is_beyond(level):
            clearest[clue.family] = str(clue)

    def as_constant(part: Series) -> Series:
        (low, high), median = part.kernel, part.pilot[len(part.pilot) // 2]
        slack = np.nan_to_num(high - low) / 2
        return dataclasses.replace(part, kernel=Draws(median - slack, median + slack))

    constant = (clue for part in series for clue in _of_values(as_constant(part)))
    return list(clearest.values())[:3], any(clue.is_beyond(level) for clue in constant)


def _excess(family: str, seen: Array, due: Array, draws: int, event: Callable[..., str]) -> Clue:
    """`seen` and `due` count the draws with each event. `event` words the one at an index."""
    seen, due = np.atleast_1d(seen).astype(float), np.atleast_1d(due).astype(float)
    scores = (seen - due) / np.sqrt((seen + due) * (1 - (seen + due) / (2 * draws)) + 1e-9)
    index = np.unravel_index(np.argmax(scores), scores.shape)
    a, b = int(seen[index]), int(due[index])
    return Clue(family, seen.size, float(scores[index]), event(*index), a, b, draws)


def _larger(family: str, seen: Array, due: Array, event: Callable[[float, int], str]) -> Clue:
    """Whether a column of numbers, one for each draw, tends to be larger for the kernel."""
    draws = len(due)
    cuts = np.sort(due, 0)[(np.array([0, 0.1, 0.3, 0.5, 0.7, 0.9, 1]) * (draws - 1)).astype(int)]
    above = [np.array([(side > cut).sum(0) for cut in cuts]) for side in (seen, due)]
    clue = _excess(family, above[0], above[1], draws, lambda i, j: event(cuts[i, j], j))
    # The cuts come from the draws, so each rank that one might have had counts as a test.
    return clue._replace(tests=due.size)


def _events(part: Series) -> Iterator[tuple[str, Any, Callable[[Draws, Any], Array]]]:
    """Each has its words, a value for all elements or one for each, and its test."""
    pilot, pooled = part.pilot, np.sort(part.pilot, None)
    own = pilot[(np.array([0.5, 0.25, 0.75, 0.08, 0.92, 0, 1]) * (len(pilot) - 1)).astype(int)]
    tails = np.array([0, *(pooled.size // 4**k for k in range(3, 8))])
    for cut in (*np.unique(own, axis=0), *np.unique(pooled[[*tails, *(-1 - tails)]])):
        yield "above {}", cut, lambda draws, cut: draws.low > cut
        yield "below {}", cut, lambda draws, cut: draws.high < cut
    yield "NaN", 0, lambda draws, _: np.isnan(draws.low)
    values, counts = np.unique(pooled, return_counts=True)
    if values.size < pooled.size // 8:
        # Indices and counts have many values of note. Dropout has one, its zero.
        is_whole = (values == np.rint(values)).all()
        new = "a value that the reference seldom or never gives"
        yield new, 0, lambda draws, _: _is_new(draws, pilot)
        for value in values[np.argsort(-counts, kind="stable")[: 32 if is_whole else 4]]:
            yield "not {}", value, lambda draws, v: (draws.low > v) | (draws.high < v)
            yield "{}", value, lambda draws, v: (draws.low == v) & (draws.high == v)


def _is_new(draws: Draws, pilot: Array) -> Array:
    columns = zip(pilot.T, draws.low.T, draws.high.T, strict=True)
    return np.array([x.searchsorted(a) == x.searchsorted(b, "right") for x, a, b in columns]).T


def _of_values(part: Series) -> Iterator[Clue]:
    """Each element alone, all of them together, and those that the first half finds suspect."""
    draws, size = part.kernel.low.shape
    half = draws // 2
    scores, blame = np.zeros((2, draws - half, 1)), np.zeros(size)
    for words, cut, test in _events(part):
        met = np.array([test(part.kernel, cut), test(part.reference, cut)], np.float32)
        yield from _of_event(part, words, cut, met)
        early = met[:, :half].sum(1)
        both, gain = early.sum(0), (early[0] - early[1]).clip(0)
        # Whole numbers, so that equal draws get equal scores in any order of summation.
        weights = np.rint(256 * gain / (both * (1 - both / (2 * half)) + 8))
        scores += met[:, half:] @ weights[:, None]
        blame += weights * gain
    text = f"the values lean away from the reference's, most of all {part.element(blame.argmax())}"
    yield _larger("total", scores[0], scores[1], lambda *_: text)


def _of_event(part: Series, words: str, cut: Any, met: Array) -> Iterator[Clue]:
    def one(column: int) -> str:
        value = cut[column] if np.ndim(cut) else cut
        return f"{part.element(column)} is {words.format(f'{value:.7g}')}"

    def many(count: float, _: int) -> str:
        what = words.format("their own quantile" if np.ndim(cut) else f"{cut:.7g}")
        example = f" (as when {one(int(np.argmax(seen - due)))})" if np.ndim(cut) else ""
        return f"{count + 1:.0f} or more elements of {part.name} are {what}{example}"

    (seen, due), totals = met.sum(1), met.sum(2, keepdims=True)
    yield _excess("element", seen, due, met.shape[1], one)
    yield _larger("total", totals[0], totals[1], many)


def _sides(part: Series) -> Array:
    """For the kernel and the reference: 1 above each element's middle, -1 below, 0 if unsure."""
    pilot, ranks = part.pilot, np.arange(1, len(part.pilot))
    balance = np.minimum(ranks, ranks[::-1])[:, None] * (pilot[1:] > pilot[:-1])
    below, columns = balance.argmax(0), np.arange(pilot.shape[1])
    cut = pilot[below, columns] / 2 + pilot[below + 1, columns] / 2
    both = (part.kernel, part.reference)
    return np.array([(x.low > cut).astype(np.float32) - (x.high < cut) for x in both])


def _of_dependence(series: Sequence[Series]) -> Iterator[Clue]:
    """Whether elements are high and low together: in a call, in the next, and in any later one."""
    sides, fft = np.concatenate([_sides(part) for part in series], 2), _scipy("fft")
    _, draws, size = sides.shape
    owners = [(part, column) for part in series for column in range(part.pilot.shape[1])]
    length, stride = fft.next_fast_len(2 * size, real=True), 2 ** (size // 256).bit_length()
    some = np.union1d(np.arange(min(size, _RUN)), np.arange(0, size, stride))
    # Products of the sides count agreements less disagreements, and those of their sizes both.
    signed = np.array([sides, abs(sides)])
    spectra, few = fft.rfft(signed, length), signed[..., some]

    def between(a: slice, b: slice, lags: Array, when: str) -> Iterator[Clue]:
        lagged = np.rint(fft.irfft(spectra[:, :, a].conj() * spectra[:, :, b], length)[..., lags])
        paired = np.triu(few[:, :, a].swapaxes(2, 3) @ few[:, :, b], -size if when else 1)

        def pair(i: Any, j: Any) -> str:
            left, right = (part.element(column) for part, column in (owners[i], owners[j]))
            return f"{left} and {right}{when}"

        def picked(how: str, i: int, j: int) -> str:
            return f"{pair(some[i], some[j])} are {how}"

        def apart(how: str, count: float, i: int) -> str:
            example = pair(max(-lags[i], 0), max(lags[i], 0))
            return f"{count + 1:.0f} or more pairs as far apart as {example} are {how}"

        for sign, how in ((1, "both high or both low"), (-1, "one high and one low")):
            seen, due = (paired[1] + sign * paired[0]) / 2
            yield _excess("pair", seen, due, lagged.shape[2], partial(picked, how))
            seen, due = (lagged[1] + sign * lagged[0]) / 2
            yield _larger("pair", seen, due, partial(apart, how))

    if size > 1:
        yield from between(slice(None), slice(None), np.arange(1, size), "")
    # No call is in two pairs, so that the pairs are independent.
    even, odd = slice(0, draws - 1, 2), slice(1, draws, 2)
    yield from between(even, odd, np.arange(1 - size, size), " of the next call")
    yield _repeats(sides)


def _repeats(sides: Array) -> Clue:
    """Whether later draws begin with a stretch that the kernel's earlier ones had anywhere."""
    _, draws, size = sides.shape
    stream = (sides[0, : draws // 2].ravel() > 0).astype(np.int64)
    known = np.zeros(stream.size - _WINDOW + 1, np.int64)
    for bit in range(_WINDOW):
        known |= stream[bit : bit + known.size] << bit
    known.sort()
    calls = math.ceil(_WINDOW / size)
    count = draws // 2 // calls
    starts = sides[:, draws - count * calls :].reshape(2, count, -1)[..., :_WINDOW]
    codes = (starts > 0) @ (1 << np.arange(_WINDOW, dtype=np.int64))
    is_known = known.searchsorted(codes) < known.searchsorted(codes, "right")
    seen, due = (is_known & starts.all(2)).sum(1)
    text = f"a pattern of {_WINDOW} high and low values from an earlier call comes again"
    return _excess("repeat", seen, due, count, lambda _: text)
