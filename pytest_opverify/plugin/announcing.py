"""Says what will run before it runs, since after a crash there is nobody left to ask."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify.core.names import listed
from pytest_opverify.plugin import health
from pytest_opverify.plugin.collection import BEGUN, RUNS, case_before_run, case_of, hooks_of
from pytest_opverify.plugin.relay import briefing, post
from pytest_opverify.plugin.rerun import rerun_command
from pytest_opverify.plugin.results import result_of
from pytest_opverify.plugin.run_options import RUN_OPTIONS

if TYPE_CHECKING:
    from pytest_opverify.core.case import Case
    from pytest_opverify.core.place import Place

_DECLARED = pytest.StashKey[set[tuple[str, str]]]()
_DESELECTED = pytest.StashKey[int]()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    # Counted, since a plugin that splits a run into shards need not say what it leaves out.
    counts = bool(config.stash[RUN_OPTIONS].expect)
    before = sum(case_before_run(item) is not None for item in items) if counts else 0
    yield
    after = sum(case_before_run(item) is not None for item in items) if counts else 0
    config.stash[_DESELECTED] = before - after


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    if not briefing(config).get("wants_plan", True):
        return
    kinds: dict[int, int] = {}
    results: list[dict[str, Any]] = []
    tests, cases = [], []
    for item in session.items:
        if (case := case_before_run(item)) is None:
            continue
        if id(case) not in kinds:
            kinds[id(case)] = len(results)
            cases.append(case)  # Kept alive, so that no other gets its `id`.
            obstacle = (case.obstacle.kind, case.obstacle.reason) if case.obstacle else ("not run",)
            results.append(vars(result_of(case, *obstacle)))
        tests.append((item.nodeid, kinds[id(case)]))
    post(config, "plan", (results, tests, config.stash.get(_DESELECTED, 0)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    case = case_before_run(item)
    if case is not None and case.obstacle is None:
        announce(item, case, is_guess=case_of(item) is None)
    try:
        return (yield)
    finally:
        if BEGUN in item.stash:
            del item.stash[BEGUN]
        if RUNS in item.stash:
            del item.stash[RUNS]


def announce(item: pytest.Item, case: Case, is_guess: bool = False) -> None:
    """An OpTest calls this for each of its checks."""
    config, place = item.config, case.place
    item.stash[BEGUN] = case
    wants_kernels = config.stash[RUN_OPTIONS].wants_details and not is_guess
    if hasattr(config, "workerinput"):
        kernel = kernel_of(case) if wants_kernels else ""
        fields = vars(result_of(case, "crashed", ran=True)) | {
            "id": item.nodeid,
            "kernels": (kernel,) if kernel else (),
            "rerun": rerun_command(item, case, is_shared=True),
        }
        post(config, "case", fields)
    if place is not None:
        health.will_use(item, place)
    if place is not None and wants_kernels and not case.redirect:
        declared = config.stash.setdefault(_DECLARED, set())
        if (place.backend, place.kind) not in declared:
            declared.add((place.backend, place.kind))
            post(config, "registry", (place.backend, place.kind, *_registry(item, place)))


def kernel_of(case: Case) -> str:
    """The one that a crash is blamed on."""
    if case.place is None or case.op is None:
        return ""
    with contextlib.suppress(Exception):  # The case itself will meet the same fault.
        return case.kernel_name()
    return ""


def _registry(item: pytest.Item, place: Place) -> tuple[dict[str, list[str]], str]:
    """The dtypes by kernel, and what went wrong."""
    from pytest_opverify.core.dtypes import parse_dtype
    from pytest_opverify.core.errors import describe

    def declared(name: str, own: Any) -> list[str]:
        if own is None or listed(own):
            # The hook was written for the operators that have tests, and may know no others.
            with contextlib.suppress(Exception):
                answer = hooks_of(item).pytest_opverify_dtypes(op=name, place=place)
                own = own if answer is None else answer
        return sorted({parse_dtype(dtype).name for dtype in listed(() if own is None else own)})

    try:
        table = place._backend._registry_of(place)
        found = {
            name: declared(name, None if own is None else listed(own))
            for name, own in table.items()
            if name
        }
    except Exception as error:
        return {}, f"asking {place.backend} for its kernels on {place} raised {describe(error)}"
    return {name: dtypes for name, dtypes in found.items() if dtypes}, ""
