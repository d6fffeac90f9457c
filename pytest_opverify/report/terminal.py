"""Results as lines of text. The order in which they arrived leaves no trace."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pytest_opverify.core.errors import counted, printable, table
from pytest_opverify.core.names import EAGER, LACKING, Device
from pytest_opverify.report.record import (
    ELSEWHERE,
    FAILING,
    FATAL,
    NOT_RUN,
    OUTCOMES,
    RETRIED,
    WRONG,
    Result,
)
from pytest_opverify.report.recordings import Answer, Gap, answers, standing_of

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_EXPLAINED = ("failed", "fell back", "uncompared", "unchecked", "no kernel")
_COLOURS = {
    **dict.fromkeys((*FAILING, "unfinished", "broken"), "red"),
    "verified": "green",
}
# Of replayed calls, which may be tens of thousands.
_MOST_ROWS, _MOST_NAMES, _MOST_REASONS, _LONGEST_REASON = 20, 8, 6, 200
_THE_REST = "the HTML report has the full lists, and pytest -rs lists the skipped cases"


@dataclass(frozen=True)
class Line:
    text: str
    colour: str = ""


def render(results: Sequence[Result]) -> list[Line]:
    """Operator by place by dtype, what did not run and why, the recordings, and the totals."""
    if not results:
        return []
    # The device is named wherever one place stands for several models.
    sites = {result.site for result in results if result.device and not result.redirect}
    is_fleet = len({site[:2] for site in sites}) < len(sites)
    heading = functools.partial(_heading, is_fleet=is_fleet)
    written = [r for r in results if not r.recording]
    replayed = [r for r in results if r.recording]
    groups = grouped((r for r in written if r.outcome not in NOT_RUN), heading)
    lacking = {key for key, own in groups if all(result.outcome == LACKING for result in own)}
    wrong = [group for group in grouped(replayed, heading) if any(map(_is_wrong, group[1]))]
    wrong.sort(key=lambda group: -sum(r.calls for r in group[1] if r.outcome in FAILING))
    groups = [group for group in groups if group[0] not in lacking] + sorted(wrong[:_MOST_ROWS])
    matrix = list(_matrix(groups, is_fleet))
    if left := len(wrong[_MOST_ROWS:]):
        matrix.append(Line(f"and {left} more with wrong calls ({_THE_REST})"))
    devices = describe_devices({Device(*r.device) for r in results if r.device and r.ran})
    notes = [*map(Line, devices), *_margins(results, is_fleet)]
    notes += _could_not_run([*written, *(r for r in replayed if r.outcome in ELSEWHERE)])
    for where, keys in grouped(sorted(lacking), lambda key: " ".join(key[1:])):
        notes.append(Line(f"{LACKING} on {where}: {', '.join(key[0] for key in keys)}", "yellow"))
    notes += _caveats(written)
    notes += _recordings(replayed)
    for model, own in grouped(results, lambda result: result.model) if is_fleet else ():
        notes += [Line(f"on {printable(model)}: {_totals(own)}")] if model else []
    return [*matrix, *([Line("")] if matrix else []), *notes, Line(f"cases: {_totals(results)}")]


def _totals(results: Sequence[Result]) -> str:
    counts = Counter("not run" if r.outcome in NOT_RUN else r.outcome for r in results)
    others = [f"{counts[o]} {o}" for o in OUTCOMES if counts[o] and o != "verified"]
    partial = sum(result.is_gradient_only for result in results)
    verified = f"{counts['verified']} verified" + (f" ({partial} gradient only)" if partial else "")
    return ", ".join([verified, *others])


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
    reasons = sorted(
        {
            LACKING if r.outcome == LACKING else r.reason or usual.get(r.outcome, "set-up failed")
            for r in results
        }
    )
    return "; ".join(reasons) or "none of the selected tests has a case for it"


def _row(result: Result) -> tuple[int, bool]:
    return OUTCOMES.index(result.outcome), result.is_gradient_only


def _matrix(
    groups: Sequence[tuple[tuple[str, ...], list[Result]]], is_fleet: bool
) -> Iterator[Line]:
    if not groups:
        return
    names = ("operator", "backend", "place", *["device"] * is_fleet, "result", "dtypes")
    rows, colours = [names], [""]
    for heading, cases in groups:
        totals = Counter(case.dtype for case in cases)
        shown = (case for case in cases if not case.recording or _is_wrong(case))
        for (rank, is_partial), own in grouped(shown, _row):
            outcome, counts = OUTCOMES[rank], Counter(case.dtype for case in own)
            # A dtype whose cases ended in different ways shows its share on each of its rows.
            cells = [
                dtype
                if counts[dtype] == totals[dtype]
                else f"{dtype}({counts[dtype]}/{totals[dtype]})"
                for dtype in sorted(counts, key=dtype_order)
            ]
            word = outcome.upper() if outcome in ("failed", "flaky", *FATAL) else outcome
            word += " (gradient only)" if is_partial else ""
            rows.append((*heading, word, " ".join(cells)))
            colours.append(_COLOURS.get(outcome, "yellow"))
    yield from map(Line, table(rows), colours)


def _heading(result: Result, is_fleet: bool) -> tuple[str, ...]:
    backend = result.backend + ("" if result.mode == EAGER else f" {result.mode}")
    place = f"{result.place} on {result.redirect}" if result.redirect else result.place
    return printable(result.operator), backend, place, *[printable(result.model)] * is_fleet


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


def _margins(results: Sequence[Result], is_fleet: bool) -> Iterator[Line]:
    passed = [r for r in results if r.share and r.outcome not in WRONG]
    if passed:
        closest = max(passed, key=lambda r: (r.share, _heading(r, is_fleet), r.dtype))
        operator, *where = _heading(closest, is_fleet)
        case = f"{operator} on {' '.join(where)}, {closest.dtype}"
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


def _remarks(heading: str, found: Sequence[tuple[str, Result]]) -> Iterator[Line]:
    """A line for each first sentence, with the operators that it is about."""
    operators: dict[str, set[str]] = defaultdict(set)
    for text, result in found:
        operators[text.split(". ")[0].removesuffix(".")].add(printable(result.operator))
    for text, names in sorted(operators.items()):
        listing = _some(sorted(names)) if found[0][1].recording else ", ".join(sorted(names))
        yield Line(f"{heading}: {listing} ({printable(text)})", "yellow")


def _caveats(results: Sequence[Result]) -> Iterator[Line]:
    # A recording's own lines say why a call has no verdict.
    unsaid = [r for r in results if not r.recording or r.outcome in ("failed", "verified")]
    yield from _remarks("proves nothing", [(t, r) for r in unsaid for t in r.weaknesses])
    yield from _remarks("overlooked", [(t, r) for r in results for t in r.overlooked])
    yield from _remarks("not honoured", [(t, r) for r in results for t in r.unhonoured])
    left_out = [(", ".join(r.skipped_families), r) for r in results if r.skipped_families]
    yield from _remarks("skipped as a known failure", left_out)
    allowed = [(text, r) for r in results if r.ran for text in r.differences]
    yield from _remarks("documented difference", allowed)
    moved = [r for r in results if r.redirect and r.outcome not in NOT_RUN and not r.recording]
    for (place, target), cases in grouped(moved, lambda r: (r.place, r.redirect)):
        count = counted(len(cases), "case")
        yield Line(f"{place}: not verified ({count} redirected to {target})", "yellow")
    yield from _remarks("gradient only", [(r.reason, r) for r in results if r.is_gradient_only])
    for result in (result for result in results if result.reason == RETRIED):
        problem = result.message.partition("\n")[0]
        yield Line(printable(f"failed before a retry: {result.id} ({problem})"), "red")
    for result in (r for r in results if any(failed < total for _, failed, total in r.tries)):
        if result.tally:
            device = f" on {result.model}" if result.model else ""
            text = f"flaky: {result.id} failed {result.tally} times{device}"
            yield Line(printable(text), _COLOURS.get(result.outcome, "yellow"))
    explained = [r for r in unsaid if r.outcome in _EXPLAINED and r.reason not in ("", RETRIED)]
    for (outcome, reason), cases in grouped(explained, lambda r: (r.outcome, r.reason)):
        yield Line(f"{outcome}: {counted(len(cases), 'case')} ({printable(reason)})", "yellow")
    unchecked = sum(result.outcome == "unchecked" and not result.reason for result in unsaid)
    if unchecked:
        yield Line(
            f"unchecked: {counted(unchecked, 'case')} passed without op.check or assert_close on "
            "the place's data in the case's dtype",
            "yellow",
        )


def _is_wrong(result: Result) -> bool:
    return standing_of(result)[0] == "wrong"


def _some(names: Sequence[str]) -> str:
    left = len(names[_MOST_NAMES:])
    return ", ".join(names[:_MOST_NAMES]) + f" and {left} more" * bool(left)


def _recordings(results: Sequence[Result]) -> list[Line]:
    lines = list(_caveats(results))
    if left := len(lines[_MOST_ROWS:]):
        lines[_MOST_ROWS:] = [Line(f"and {left} more notes on replayed calls ({_THE_REST})")]
    found = answers(results)
    for answer in found:
        lines += [Line(""), *_answer(answer)]
    return lines + [Line("")] * bool(found)


def _answer(answer: Answer) -> Iterator[Line]:
    where = " ".join([answer.backend, *[answer.mode] * (answer.mode != EAGER), answer.place])
    where += f", redirected to {answer.redirect}" * bool(answer.redirect)
    where += f" ({printable(answer.device)})" * bool(answer.device)
    percent = f"{answer.percent:.12f}".rstrip("0").rstrip(".")
    share = f"{percent}% of {counted(answer.calls, 'call')} verified"
    share += f" ({answer.verified_cases} of {counted(answer.cases, 'distinct call')})"
    if answer.redirect:
        share = f"not verified, since none of its calls ran on {answer.place}"
    colours = [_colour(gap) for gap in answer.gaps]
    colour = "red" if "red" in colours else "yellow" if answer.percent < 100 else "green"
    yield Line(f"{printable(answer.recording)} on {where}: {share}", colour)
    left = [gap for gap in answer.gaps if gap.standing == "no verdict"][_MOST_REASONS:]
    shown = answer.gaps[: len(answer.gaps) - len(left)]
    for gap in shown:
        names = [
            f"{printable(one.operator)} "
            f"({f'{one.calls} of ' * (one.calls < one.of)}{counted(one.of, 'call')})"
            for one in gap.operators
        ]
        reason = gap.reason[:_LONGEST_REASON] + "..." * (len(gap.reason) > _LONGEST_REASON)
        reason = reason and f" ({printable(reason)})"
        yield Line(f"  {gap.standing}{reason}: {_some(names)}", _colour(gap))
    if left:
        calls = counted(sum(gap.calls for gap in left), "call")
        yield Line(f"  and {counted(len(left), 'more reason')} for no verdict ({calls})", "yellow")
    if answer.not_run:
        yield Line(f"  not run: {counted(answer.not_run, 'call')}", "yellow")
    if left or any(gap.operators[_MOST_NAMES:] for gap in shown):
        yield Line(f"  {_THE_REST}")


def _colour(gap: Gap) -> str:
    return "red" if gap.standing == "wrong" and not gap.reason else "yellow"


def grouped(items: Iterable[T], key: Callable[[T], K]) -> list[tuple[K, list[T]]]:
    groups: dict[Any, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return [(name, groups[name]) for name in sorted(groups)]
