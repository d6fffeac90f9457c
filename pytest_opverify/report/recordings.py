"""Whether a recorded program runs right on a device, weighted by how often it makes each call."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pytest_opverify.core.names import LACKING
from pytest_opverify.report.record import ELSEWHERE, FALLS_BACK, KNOWN_SKIP, WRONG, Result, worst

_STANDINGS = ("wrong", "missing", "falls back", "no verdict")
_KNOWN = "known"
_UNSAID = {
    "unchecked": "nothing was compared",
    "unfinished": "the run ended early",
    "not run": "the run ended early",
}


@dataclass(frozen=True)
class Affected:
    operator: str
    calls: int
    of: int
    """All of the operator's calls that have a result."""


@dataclass(frozen=True)
class Gap:
    """Calls that are not verified, for one cause."""

    standing: str
    reason: str
    calls: int
    operators: list[Affected]


@dataclass(frozen=True)
class Answer:
    recording: str
    backend: str
    mode: str
    place: str
    redirect: str
    device: str
    percent: float
    calls: int
    verified: int
    not_run: int
    cases: int
    verified_cases: int
    gaps: list[Gap]


def standing_of(result: Result) -> tuple[str, str]:
    """With the reason that sets its gap apart."""
    outcome, reason = result.outcome, result.reason
    if outcome == "xfailed" or (outcome == "skipped" and reason.startswith(KNOWN_SKIP)):
        return "wrong", _KNOWN
    if outcome in WRONG and outcome != "bad reference":
        return "wrong", ""
    if outcome == "fell back" or (outcome == LACKING and reason.startswith(FALLS_BACK)):
        return "falls back", ""
    if outcome == LACKING:
        return "missing", ""
    if outcome == "redirected" or (outcome == "verified" and result.redirect):
        return "no verdict", "redirected"
    if outcome == "verified":
        return outcome, ""
    reason = reason or "; ".join(result.weaknesses) or _UNSAID.get(outcome, "")
    if outcome == "skipped" or not reason:
        return "no verdict", reason or outcome
    return "no verdict", f"{outcome}: {reason}"


def answers(results: Iterable[Result]) -> list[Answer]:
    """One for each recording and device."""
    places: dict[tuple[tuple[str, ...], int], list[Result]] = defaultdict(list)
    for r in (result for result in results if result.recording):
        # A file that was recorded anew under its old name is another recording.
        places[(r.recording, r.backend, r.mode, r.place, r.redirect), r.recorded].append(r)
    found = []
    for (where, recorded), own in sorted(places.items()):
        here = [result for result in own if result.outcome not in ELSEWHERE]
        models = {result.model for result in here if result.device}
        is_absent = len(here) < len(own) and all(result.outcome == "skipped" for result in here)
        for model in sorted(models) or ([] if is_absent else [""]):
            # A result without a device, such as that of a damaged line, holds for every model.
            cases = list(_once(result for result in here if result.model in (model, "")))
            found.append(_answer((*where, model), recorded, cases))
    return found


def _once(results: Iterable[Result]) -> Iterator[Result]:
    """A merge has a case once for each version of the framework, and each path to its file."""
    cases: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    for result in results:
        cases[result.id.split("::", 1)[-1], result.operator, result.dtype].append(result)
    return map(worst, cases.values())


def _answer(where: tuple[str, ...], recorded: int, cases: Sequence[Result]) -> Answer:
    totals: Counter[str] = Counter()
    groups: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    standings = list(map(standing_of, cases))
    for case, standing in zip(cases, standings, strict=True):
        for counts in (totals, groups[standing]):
            counts[case.operator] += max(case.calls, 1)
    verified = groups.pop(("verified", ""), Counter()).total()
    gaps = []
    for standing, counts in groups.items():
        names = sorted(counts, key=lambda name: (-counts[name], name))
        operators = [Affected(name, counts[name], totals[name]) for name in names]
        gaps.append(Gap(*standing, counts.total(), operators))
    gaps.sort(key=lambda g: (_STANDINGS.index(g.standing), g.reason == _KNOWN, -g.calls, g.reason))
    calls = max(recorded, totals.total())
    recording, backend, mode, place, redirect, device = where
    return Answer(
        *(recording, backend, mode, place, redirect, device),
        percent=_percent(verified, calls),
        calls=calls,
        verified=verified,
        not_run=calls - totals.total(),
        cases=len(cases),
        verified_cases=standings.count(("verified", "")),
        gaps=gaps,
    )


def _percent(part: int, whole: int) -> float:
    """Rounded down, so that 100 means all, with as many decimals as it takes for 0 to mean none."""
    scale = 10
    while 0 < 100 * scale * part < whole:
        scale *= 10
    return 100 * scale * part // whole / scale
