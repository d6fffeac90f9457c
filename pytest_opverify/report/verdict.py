"""How the runs of a report have ended as a whole, in words."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pytest_opverify.core.errors import counted, printable
from pytest_opverify.core.names import LACKING
from pytest_opverify.report.record import ELSEWHERE, FAILING, Report

_STATUS = {2: "was interrupted", 3: "had an internal error", 4: "was refused", 5: "had no test"}
_MOST_REASONS = 3
_MOST_SHARDS = 10


class Verdict(NamedTuple):
    text: str
    is_green: bool


def flaws(report: Report) -> Iterator[str]:
    """What went wrong outside the cases."""
    running = {result.run: result.id for result in report.results if result.outcome == "unfinished"}
    failing = {
        run
        for result in report.results
        if result.outcome in FAILING
        for run, *_ in ((result.run,), *result.tries)
    }
    for number, run in enumerate(report.runs):
        if run.state != "finished":
            verb = "has not ended" if run.state == "running" else f"was {run.state}"
            during = f" during {running[number]}" if number in running else ""
            yield printable(f"{run.title} {verb}{during}")
        elif run.exit_status and not run.errors and number not in failing:
            status = _STATUS.get(run.exit_status, "failed")
            yield f"{run.title} {status} (exit status {run.exit_status})"
        yield from (printable(f"{run.title}: {error}") for error in run.errors)


def missing_shards(report: Report) -> Iterator[str]:
    """Of pytest-split. A card lacks a shard that nobody ran, or that only other cards ran."""
    groups: dict[int, set[int]] = defaultdict(set)
    for group, count in (run.shard for run in report.runs if len(run.shard) == 2):
        groups[count].add(group)
    by_card: dict[tuple[int, str], dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for result in (result for result in report.results if result.device):
        kind = result.real_place.partition(":")[0]
        for number, *_ in ((result.run,), *result.tries) if kind != "cpu" else ():
            if len(shard := report.runs[number].shard) == 2:
                by_card[shard[1], kind][result.model].add(shard[0])
    for count, seen in sorted(groups.items()):
        cards = [own for (its_count, _), own in sorted(by_card.items()) if its_count == count]
        unseen = set(range(1, min(count, len(seen) + _MOST_SHARDS + 1) + 1)) - seen
        lacking = {
            model: set().union(unseen, *own.values()) - own[model] for own in cards for model in own
        }
        for model, absent in sorted((lacking or {"": unseen}).items()):
            names = [
                *map(str, sorted(absent)[:_MOST_SHARDS]),
                *["..."] * (len(absent) > _MOST_SHARDS),
            ]
            which = f"shards {', '.join(names)} of {count} are" if names[1:] else ""
            card = f" for {printable(model)}" if model else ""
            if names:
                yield f"{which or f'shard {names[0]} of {count} is'} missing{card}."


def verdict_of(report: Report) -> Verdict:
    counts: Counter[str] = Counter(result.outcome for result in report.results)
    failed = [result for result in report.results if result.outcome in FAILING]
    reasons = [text.removesuffix(".") for text in (*missing_shards(report), *flaws(report))]
    if len(reasons) > _MOST_REASONS:
        reasons[_MOST_REASONS:] = [f"and {len(reasons) - _MOST_REASONS} more"]
    elsewhere = sum(counts[outcome] for outcome in ELSEWHERE)
    total = counted(len(report.results) - elsewhere, "case")
    verified = f"{counts['verified']} of {total} verified"
    verified += f", {counts[LACKING]} {LACKING}" * bool(counts[LACKING])
    verified += f", and {elsewhere} more need a place or framework that was absent" * bool(
        elsewhere
    )
    if failed:
        models = ", ".join(sorted({printable(result.model) for result in failed} - {""}))
        reasons.insert(0, f"{counted(len(failed), 'case')} failed{models and ' on '}{models}")
    if reasons:
        return Verdict(f"Failed: {'; '.join(reasons)}. {verified}.", False)
    if not counts["verified"]:
        return Verdict("Nothing was verified, and nothing failed.", False)
    known = f" with {counted(counts['xfailed'], 'known failure')}" * bool(counts["xfailed"])
    return Verdict(f"Passed{known}: {verified}.", True)
