"""Hands a case its parameters and our fixtures directly.

pytest's way to a fixture costs more than a small check does. It is taken wherever the difference
could show: where another fixture is set up after one of ours, or a plugin watches the set-up.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pytest

from pytest_opverify.plugin import fixtures
from pytest_opverify.plugin.collection import case_of
from pytest_opverify.plugin.runner import running_case

__tracebackhide__ = True


@dataclass(frozen=True)
class _Plan:
    closure: object = None
    """What pytest knows about the fixtures of a test function. Its cases share that."""
    parameters: tuple[str, ...] = ()
    ours: tuple[str, ...] = ()


class Handover:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._plan = _Plan()

    @pytest.hookimpl(tryfirst=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_begins(self, item: Any) -> None:
        if not hasattr(item, "callspec") or case_of(item) is None:
            return
        if self._plan.closure is not item._fixtureinfo:
            self._plan = self._plan_for(item)
        # pytest leaves alone what is already there.
        for name in self._plan.parameters:
            item.funcargs[name] = item.callspec.params[name]
        if self._plan.ours:
            item.funcargs.update(dict.fromkeys(self._plan.ours), request=item._request)

    @pytest.hookimpl(trylast=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_ends(self, item: Any) -> None:
        if self._plan.closure is getattr(item, "_fixtureinfo", ()) and case_of(item) is not None:
            for name in self._plan.ours:
                item.funcargs[name] = fixtures.value_of(running_case(item), name)

    def _plan_for(self, item: Any) -> _Plan:
        closure, hooks = item._fixtureinfo, self._config.hook
        watchers = (hooks.pytest_fixture_setup, hooks.pytest_fixture_post_finalizer)
        functions = (impl.function for hook in watchers for impl in hook.get_hookimpls())
        is_watched = any(not function.__module__.startswith("_pytest.") for function in functions)
        if is_watched or self._config.getoption("setupshow", False):
            return _Plan(closure)
        parameters, ours, is_followed = [], [], False
        for name in item.fixturenames:
            function = getattr((closure.name2fixturedefs.get(name) or [None])[-1], "func", None)
            if getattr(function, "__name__", "") == "get_direct_param_fixture_func":
                parameters.append(name)
            elif getattr(function, "__module__", "") == fixtures.__name__:
                ours.append(name)
            elif ours and name != "request":
                is_followed = True
        return _Plan(closure, tuple(parameters), () if is_followed else tuple(ours))
