"""Lets a case run under Hypothesis's `@given`, which calls its body many times."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify.plugin.collection import case_of

if TYPE_CHECKING:
    from pytest_opverify.core.data import Example

__tracebackhide__ = True

# Not `scope`: what one example leaves there, the next one finds.
_SAFE_TO_SHARE = {"op", "gen", "place", "dtype", "self"}
# Hypothesis's own pytest plugin changes a test's settings through this, for want of another way.
_SETTINGS = "_hypothesis_internal_use_settings"


def current_example() -> Example | None:
    """The choices that Hypothesis has made so far decide the data, so a replay gets the same."""
    control = sys.modules.get("hypothesis.control")
    if control is None or not control.currently_in_test_context():
        return None
    context = control.current_build_context()
    return context, lambda: repr(getattr(context.data, "choices", ""))


# Outermost, since Hypothesis's plugin makes its health check in this hook.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_call(item: Any) -> Generator[None, None, None]:
    test: Any = getattr(item, "function", None)
    if not hasattr(test, _SETTINGS) or case_of(item) is None:
        return (yield)
    from hypothesis import HealthCheck, settings

    own = getattr(test, _SETTINGS)
    # Each case has its own instance of the test's class.
    excused = {*own.suppress_health_check, HealthCheck.differing_executors}
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    if inspect.signature(test).parameters.keys() <= {*_SAFE_TO_SHARE, *parameters}:
        excused.add(HealthCheck.function_scoped_fixture)
    # A first call may compile, and a right kernel must not fail for that.
    is_default = own.deadline == settings.get_profile("default").deadline
    deadline = None if is_default else own.deadline
    setattr(test, _SETTINGS, settings(own, suppress_health_check=excused, deadline=deadline))
    try:
        return (yield)
    finally:
        setattr(test, _SETTINGS, own)
