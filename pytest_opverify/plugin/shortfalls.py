"""Why a run without a failure may still have verified too little."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from pytest_opverify.core.text import counted
from pytest_opverify.plugin.options import Filter, Selection
from pytest_opverify.report import terminal
from pytest_opverify.report.record import Result

_NO_CASE = "none of the collected tests has a case for it"


def find_shortfalls(
    selection: Selection,
    results: Sequence[Result],
    met: Collection[str] | None,
    faults: Sequence[str],
) -> Iterator[str]:
    """`met` has the choices that a collected case fits. It is None in a run without any marker."""
    for chosen in selection.filters:
        is_of_hardware = chosen is selection.places or chosen is selection.backends
        unmet = unmatched(selection, chosen, results, met)
        for value in chosen.values if is_of_hardware else ():
            own = [r for r in results if selection.fits(chosen, value, r)]
            if own and all(result.outcome == "broken" for result in own):
                continue  # Its reason is already in the summary, and its line follows.
            if not any(result.ran for result in own) and (own or chosen.from_flag):
                yield f"{chosen.named(value)}: no case ran there ({terminal.why_none_ran(own)})."
        if not chosen.from_flag:
            # An ini key holds for every run, also one of a file that has only some of its values.
            if len(unmet) == len(chosen.values):
                yield f"{chosen}: {_NO_CASE}."
        elif not is_of_hardware:
            yield from (f"{choice}: {_NO_CASE}." for choice in unmet)
            if not unmet and not any(result.ran for result in results):
                yield f"{chosen}: no case ran ({terminal.why_none_ran(results)})."
    for backend in sorted({r.backend for r in results if r.outcome == "broken"}):
        yield f"{backend} is broken, so cases of it did not run."
    # With a choice of backends, one that the plugin withheld has its own line above.
    if faults and not selection.backends:
        yield "a plugin failed, so the cases of its backends did not run."
    if left := sum(result.outcome in ("not run", "unfinished") for result in results):
        yield f"the run ended without a result for {counted(left, 'case')}."


def unmatched(
    selection: Selection,
    chosen: Filter[object],
    results: Sequence[Result],
    met: Collection[str] | None,
) -> list[str]:
    """The values of one flag or key that no case fits. An OpTest tells its own only as it runs."""
    if met is None and not (results or chosen.from_flag):
        return []
    return [
        chosen.named(value)
        for value in chosen.values
        if chosen.named(value) not in (met or ())
        and not any(selection.fits(chosen, value, result) for result in results)
    ]
