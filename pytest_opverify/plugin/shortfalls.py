"""Why a run without a failure may still have verified too little."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from pytest_opverify.core.names import operator_names, parse_place
from pytest_opverify.core.text import counted
from pytest_opverify.plugin.options import Selection
from pytest_opverify.report import terminal
from pytest_opverify.report.record import Result


def find_shortfalls(
    selection: Selection, results: Sequence[Result], faults: Sequence[str]
) -> Iterator[str]:
    places, backends = selection.places, selection.backends
    asked: list[tuple[Any, object, list[Result]]] = [
        (places, place, [r for r in results if r.place and place.meet(parse_place(r.place))])
        for place in places.values
    ]
    asked += [(backends, b, [r for r in results if r.backend == b]) for b in backends.values]
    for chosen, value, own in asked:
        if own and all(result.outcome == "broken" for result in own):
            continue  # Its reason is already in the summary, and its line follows.
        # An ini key holds for every run, also one of a file that has no case for that place.
        if not any(result.ran for result in own) and (own or chosen.from_flag):
            yield f"{chosen.source}={value}: no case ran there ({terminal.why_none_ran(own)})."
    names = selection.names
    if selection.legacy and names.from_flag:
        # An OpTest tells its operator only as it runs, so a misspelt name shows only now.
        seen = operator_names(name for r in results for name in (r.operator, *r.aliases))
        for name in (name for name in names.values if name not in seen):
            yield f"--op-name={name}: none of the selected tests has a case for it."
    for backend in sorted({r.backend for r in results if r.outcome == "broken"}):
        yield f"{backend} is broken, so cases of it did not run."
    # With a choice of backends, one that the plugin withheld has its own line above.
    if faults and not backends:
        yield "a plugin failed, so the cases of its backends did not run."
    if left := sum(result.outcome in ("not run", "unfinished") for result in results):
        yield f"the run ended without a result for {counted(left, 'case')}."
