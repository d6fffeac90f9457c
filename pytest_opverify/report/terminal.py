"""Results as lines of text. The order in which they arrived leaves no trace."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pytest_opverify.core.errors import counted, printable, table
from pytest_opverify.core.names import EAGER, Device
from pytest_opverify.report.record import FAILING, FATAL, NOT_RUN, OUTCOMES, RETRIED, WRONG, Result

K = TypeVar("K", bound=Hashable)

_EXPLAINED = ("failed", "fell back", "uncompared", "unchecked", "no kernel")
_COLOURS = {
    **dict.fromkeys((*FAILING, "unfinished", "broken"), "red"),
    "verified": "green",
}


@dataclass(frozen=True)
class Line:
    text: str
    colour: str = ""


def render(results: Sequence[Result]) -> list[Line]:
    """Operator by place by dtype, then what did not run and why, then the totals."""
    if not results:
        return []
    matrix = list(_matrix([r for r in results if r.outcome not in NOT_RUN]))
    devices = describe_devices({Device(*r.device) for r in results if r.device and r.ran})
    notes = [*map(Line, devices), *_margins(results), *_could_not_run(results), *_caveats(results)]
    counts = Counter("not run" if r.outcome in NOT_RUN else r.outcome for r in results)
    others = [f"{counts[o]} {o}" for o in OUTCOMES if counts[o] and o != "verified"]
    partial = sum(result.is_gradient_only for result in results)
    verified = f"{counts['verified']} verified" + (f" ({partial} gradient only)" if partial else "")
    totals = ", ".join([verified, *others])
    return [*matrix, *([Line("")] if matrix else []), *notes, Line(f"cases: {totals}")]


def describe_devices(devices: Iterable[Device]) -> list[str]:
    users: dict[tuple[str, str], list[str]] = defaultdict(list)
    for device in sorted(devices):
        users[device.place, device.name].append(f"{device.backend} {device.version}".strip())
    return [
        f"{place} is {printable(name)} ({', '.join(backends)})"
        for (place, name), backends in users.items()
    ]


def why_none_ran(results: Sequence[Result]) -> str:
    usual = {"not run": "the run ended early", "unfinished": "the run ended early"}
    reasons = sorted({r.reason or usual.get(r.outcome, "set-up failed") for r in results})
    return "; ".join(reasons) or "none of the selected tests has a case for it"


def _row(result: Result) -> tuple[int, bool]:
    return OUTCOMES.index(result.outcome), result.is_gradient_only


def _matrix(results: Sequence[Result]) -> Iterator[Line]:
    if not results:
        return
    rows, colours = [("operator", "backend", "place", "result", "dtypes")], [""]
    for heading, cases in grouped(results, _heading):
        totals = Counter(case.dtype for case in cases)
        for (rank, is_partial), own in grouped(cases, _row):
            outcome, counts = OUTCOMES[rank], Counter(case.dtype for case in own)
            # A dtype whose cases ended in different ways shows its share on each of its rows.
            cells = [
                dtype
                if counts[dtype] == totals[dtype]
                else f"{dtype}({counts[dtype]}/{totals[dtype]})"
                for dtype in sorted(counts, key=dtype_order)
            ]
            word = outcome.upper() if outcome in ("failed", *FATAL) else outcome
            word += " (gradient only)" if is_partial else ""
            rows.append((*heading, word, " ".join(cells)))
            colours.append(_COLOURS.get(outcome, "yellow"))
    yield from map(Line, table(rows), colours)


def _heading(result: Result) -> tuple[str, str, str]:
    backend = result.backend + ("" if result.mode == EAGER else f" {result.mode}")
    place = f"{result.place} on {result.redirect}" if result.redirect else result.place
    return printable(result.operator), backend, place


def dtype_order(name: str) -> tuple[int, list[Any]]:
    families = ("bool", "int", "uint", "bfloat", "float")
    family = next((i for i, start in enumerate(families) if name.startswith(start)), len(families))
    return family, [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _could_not_run(results: Sequence[Result]) -> Iterator[Line]:
    def having(*outcomes: str) -> list[Result]:
        return [result for result in results if result.outcome in outcomes]

    for place, cases in grouped(having("absent"), lambda r: r.place):
        reasons = "; ".join(sorted({f"{case.backend}: {case.reason}" for case in cases}))
        yield Line(f"{place}: {counted(len(cases), 'case')} not run ({reasons})", "yellow")
    for backend, cases in grouped(having("not installed", "broken"), lambda r: r.backend):
        text = f"{backend}: {counted(len(cases), 'case')} not run ({why_none_ran(cases)})"
        yield Line(text, _COLOURS.get(cases[0].outcome, "yellow"))
    for reason, cases in grouped(having("empty"), lambda r: r.reason):
        names = sorted({printable(case.operator) for case in cases})
        verb = "expand" if names[1:] else "expands"
        yield Line(f"{', '.join(names)}: {verb} to nothing ({reason})", "yellow")
    if left := having("not run"):
        yield Line(f"{counted(len(left), 'case')} not run (the run ended early)", "yellow")


def _margins(results: Sequence[Result]) -> Iterator[Line]:
    passed = [r for r in results if r.share and r.outcome not in WRONG]
    if passed:
        closest = max(passed, key=lambda r: (r.share, _heading(r), r.dtype))
        operator, backend, place = _heading(closest)
        case = f"{operator} on {backend} {place}, {closest.dtype}"
        text = f"tolerance: at most {closest.share:.0%} of a bound was used ({case})"
        is_alarming = (closest.share or 0) > 0.5
        yield Line(
            text + ("; an automatic bound grows only as far as needed" if is_alarming else "")
        )
    samples: Counter[str] = Counter()
    for result in results:
        samples.update(dict(result.samples))
    if samples:
        counts = (
            f"{samples[fate]} {fate}" for fate in sorted(samples, key=lambda f: (f != "checked", f))
        )
        yield Line(f"explored samples: {'; '.join(counts)}")
    if routes := Counter(route for result in results for route in result.routes):
        ordered = sorted(routes, key=lambda route: (-routes[route], route))
        listing = ", ".join(f"{printable(route)} {routes[route]}" for route in ordered)
        yield Line(f"OpTest cases by route: {listing}")


def _remarks(heading: str, found: Iterable[tuple[str, Result]]) -> Iterator[Line]:
    """A line for each first sentence, with the operators that it is about."""
    operators: dict[str, set[str]] = defaultdict(set)
    for text, result in found:
        operators[text.split(". ")[0].removesuffix(".")].add(printable(result.operator))
    for text, names in sorted(operators.items()):
        yield Line(f"{heading}: {', '.join(sorted(names))} ({printable(text)})", "yellow")


def _caveats(results: Sequence[Result]) -> Iterator[Line]:
    yield from _remarks("proves nothing", [(t, r) for r in results for t in r.weaknesses])
    yield from _remarks("overlooked", [(t, r) for r in results for t in r.overlooked])
    yield from _remarks("not honoured", [(t, r) for r in results for t in r.unhonoured])
    allowed = [(text, r) for r in results if r.ran for text in r.differences]
    yield from _remarks("documented difference", allowed)
    moved = [r for r in results if r.redirect and r.outcome not in NOT_RUN]
    for (place, target), cases in grouped(moved, lambda r: (r.place, r.redirect)):
        count = counted(len(cases), "case")
        yield Line(f"{place}: not verified ({count} redirected to {target})", "yellow")
    yield from _remarks("gradient only", [(r.reason, r) for r in results if r.is_gradient_only])
    for result in (result for result in results if result.reason == RETRIED):
        problem = result.message.partition("\n")[0]
        yield Line(printable(f"failed before a retry: {result.id} ({problem})"), "red")
    explained = [r for r in results if r.outcome in _EXPLAINED and r.reason not in ("", RETRIED)]
    for (outcome, reason), cases in grouped(explained, lambda r: (r.outcome, r.reason)):
        yield Line(f"{outcome}: {counted(len(cases), 'case')} ({printable(reason)})", "yellow")
    unchecked = sum(result.outcome == "unchecked" and not result.reason for result in results)
    if unchecked:
        yield Line(
            f"unchecked: {counted(unchecked, 'case')} passed without op.check or assert_close on "
            "the place's data in the case's dtype",
            "yellow",
        )


def grouped(results: Iterable[Result], key: Callable[[Result], K]) -> list[tuple[K, list[Result]]]:
    groups: dict[Any, list[Result]] = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return [(name, groups[name]) for name in sorted(groups)]
