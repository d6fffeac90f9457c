"""`assert_close`: the comparison alone, inside a case or outside pytest."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pytest_opverify.backends.foreign import to_host
from pytest_opverify.checks.accuracy import measure
from pytest_opverify.checks.compare import FormMismatch, Pair, compare, pair_up
from pytest_opverify.checks.failure import Exhibit, require_agreement
from pytest_opverify.core.backend import Place
from pytest_opverify.core.current import of_the_test
from pytest_opverify.core.dtypes import kind_of
from pytest_opverify.core.evidence import Match
from pytest_opverify.core.run import CaseRun
from pytest_opverify.core.tolerance import Tolerance, stated_tolerance
from pytest_opverify.core.trees import leaves, map_leaves

__tracebackhide__ = True

_NOT_THE_KERNELS = (
    "assert_close did not compare a result of {} in the case's dtype with anything else. A view, "
    "a copy or a cast of one counts, and nothing that is computed from it"
)


def assert_close(
    actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Assert that two arrays or tensors, or lists, tuples, dicts and dataclasses of them, agree.

    Count, shape and dtype must be the same; nothing is broadcast. Integers and booleans are
    exact, and NaN and infinity must match by position. Other floating values must satisfy
    `abs(actual - expected) <= atol + rtol * abs(expected)`. Both bounds default by dtype, and
    `atol` shrinks with small expected values. If you state one, the other is zero.
    """
    stated, run = stated_tolerance(rtol, atol), of_the_test()
    if not isinstance(run, CaseRun):
        _compare(actual, expected, stated, None, "output", "")
        return
    with run.checking():
        place, name = run.case.place and run.place, run.origins.name_of(actual) or "output"
        found = _compare(actual, expected, stated, place, name, run.case.title if place else "")
        by_hand = not run.has_op
        counted = [
            (pair, match)
            for pair, match in found
            if run.origins.tests_the_kernel(pair.actual, pair.expected, by_hand)
        ]
        if counted and not _is_itself(actual, expected):
            run.agreed([match for _, match in counted])
            for pair, _ in counted:
                measure(run, pair.actual, pair.expected)
        else:
            run.discount(_NOT_THE_KERNELS.format("the place" if by_hand else "`op`"))


def _compare(
    actual: Any, expected: Any, stated: Tolerance | None, place: Place | None, name: str, title: str
) -> list[tuple[Pair, Match]]:
    """Raises unless they agree."""
    if place is not None:
        # Through the place, which refuses a result that lies on another device.
        actual = map_leaves(actual, functools.partial(_read, place))
    actual, expected = to_host(actual, place, False), to_host(expected, place, False)
    if actual is None and expected is None:
        raise AssertionError("both values are None, so nothing was compared.")
    pairs = [_as_held(pair, place) for pair in pair_up(actual, expected, name)]
    found = [(pair, finding) for pair in pairs for finding in compare(pair, stated)]
    with Exhibit(None, actual, expected):
        require_agreement([finding for _, finding in found], title)
    return found  # type: ignore[return-value]


def _read(place: Place, leaf: Any) -> Any:
    # Beside a device, a NumPy array is what `op` or `scope` has already read from there.
    is_read = place.kind != "cpu" and (type(leaf) is np.ndarray or isinstance(leaf, np.generic))
    return place._read(leaf, False) if place._backend.is_tensor(leaf) and not is_read else leaf


def _as_held(pair: Pair | FormMismatch, place: Place | None) -> Pair | FormMismatch:
    """NumPy's indices are int64, which a framework may be set to hold in fewer bits."""
    if place is None or not isinstance(pair, Pair) or pair.actual.dtype == pair.expected.dtype:
        return pair
    given = pair.expected
    if kind_of(given.dtype) != "integer":
        return pair
    held = given.astype(place._backend.held_dtype(given.dtype))
    return Pair(pair.name, pair.actual, held) if (held == given).all() else pair


def _is_itself(actual: Any, expected: Any) -> bool:
    """Python has one object for each small integer, so those tell nothing."""
    both = zip(leaves(actual), leaves(expected), strict=False)
    return all(left is right and not isinstance(left, (int, np.bool_)) for left, right in both)
