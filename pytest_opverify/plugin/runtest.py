"""Runs a case's test, asks its `CaseRun` for the verdict, and makes the test end as that says."""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
import re
import warnings
import zlib
from collections.abc import Generator, Iterator, Sequence
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from pytest_opverify import _compat
from pytest_opverify.core.errors import ReferenceFault, UsageError, WeakTestWarning, lack_behind
from pytest_opverify.core.names import LACKING
from pytest_opverify.plugin.collection import RUNS, UNITTEST_CASE, case_of
from pytest_opverify.plugin.fixtures import (
    RunningCase,
    data_key,
    refuse_other_fixtures,
    running_case,
)
from pytest_opverify.plugin.marker import MARK
from pytest_opverify.plugin.options import SELECTION

if TYPE_CHECKING:
    from pytest_opverify.core.run import CaseRun

__tracebackhide__ = True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    if RUNS in item.stash:  # Of an earlier attempt, which a plugin retries.
        del item.stash[RUNS]
    result = yield
    if case_of(item) is not None:
        refuse_other_fixtures(item, running_case(item))
    else:
        _refuse_unexpanded(item)
    return result


# No wrapper, so it runs after the skips and before the fixtures, whose own seeds therefore win.
@pytest.hookimpl(specname="pytest_runtest_setup")
def pytest_runtest_setup_seeds(item: pytest.Function) -> None:
    case = case_of(item)
    # A unittest class seeds once for all its tests, in `setUpClass`.
    if case is None or case.place is None or UNITTEST_CASE in item.stash:
        return
    text = f"{item.config.stash[SELECTION].seed} {data_key(item)}"
    seed = zlib.crc32(text.encode(errors="backslashreplace"))
    import numpy as np

    # For references. With the same seed, NumPy's and torch's Mersenne Twisters give the same bits.
    np.random.seed(seed ^ 1)
    case.place._seed(seed)


def _refuse_unexpanded(item: pytest.Item) -> None:
    if isinstance(item, pytest.Function) and item.get_closest_marker(MARK) is not None:
        pytest.fail(
            "this test has the op_case mark but was not expanded, so it would verify one place "
            "at most. op_case works on functions, classes and modules; not in "
            "pytest.param(marks=...) or when added after collection.",
            pytrace=False,
        )


# This hook lies inside pytest's output capture, which a watch may have to redirect in turn.
@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    case = case_of(pyfuncitem)
    if case is None or case.place is None or case.place.kind == "cpu":
        return (yield)
    with running_case(pyfuncitem).place._watched():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Function) -> Generator[None, None, None]:
    """Once the test has returned, make it end as its verdict says."""
    if case_of(item) is None:
        return (yield)
    running = running_case(item)
    try:
        result = yield
    except pytest.skip.Exception:
        # A skip does not make up for a failure that another thread has swallowed.
        if running.run.escapes.lost is None:
            raise
        result = None
    except Exception as error:
        if not (running.case.may_lack and (lack := lack_behind(error))):
            raise
        running.run.gap, result = ("not implemented", lack), None
    if not _compat.unittest_has_ended(item):
        # Again, since the test may have asked for a fixture while it ran.
        refuse_other_fixtures(item, running)
        # Only now, so that a later check in the same test still had its chance to fail.
        _conclude(item, running)
        enforce(item, [running.run])
    return result


def _conclude(item: pytest.Function, running: RunningCase) -> None:
    from pytest_opverify.core.run import Test

    run = running.run
    test = Test(
        is_generated=running.has_generated,
        may_assert=lambda: may_assert(item, run.place._backend.package),
        accepts=functools.partial(is_accepted, item, title=run.case.title),
    )
    run.verdict = run.outcome(test)
    running.was_clean = not (run.escapes.lost or run.escapes.caught)


# Not `scope`: what one example leaves there, the next one finds.
_SAFE_TO_SHARE = {"op", "gen", "place", "dtype", "self"}
# Hypothesis's own pytest plugin changes a test's settings through this, for want of another way.
_SETTINGS = "_hypothesis_internal_use_settings"


# Outermost, since Hypothesis's plugin makes its health check in this hook.
@pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_call")
def pytest_runtest_call_under_hypothesis(item: Any) -> Generator[None, None, None]:
    """Lets a case run under `@given`, which calls its body many times."""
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


_SLIPS = (NameError, ImportError, UsageError)


def enforce(item: pytest.Item, runs: Sequence[CaseRun], skips: Sequence[str] = ()) -> None:
    """Fail, warn or skip. `skips` are further reasons why the test is no pass."""
    verdicts = [(run, run.verdict) for run in runs if run.verdict]
    for run, verdict in verdicts:
        if verdict.outcome == "failed":
            _fail(f"{run.case.title}: {verdict.reason}", verdict.cause)
    flaws = [
        f"{run.case.title}: {text}"
        for run, verdict in verdicts
        for text in (*run.overlooked, *verdict.weaknesses)
        if not is_accepted(item, text, run.case.title)
    ]
    if flaws and item.config.stash[SELECTION].strict:
        _fail("\n".join([*flaws, "--op-strict makes this an error."]), None)
    for text in flaws:
        # At the test, since no line of ours tells the user anything.
        warnings.warn_explicit(text, WeakTestWarning, str(item.path), (item.location[1] or 0) + 1)
    gaps = [
        f"{LACKING}: " * (found.outcome == LACKING) + found.reason
        for _, found in verdicts
        if found.is_skip
    ]
    if reason := "; ".join(dict.fromkeys(filter(None, [*gaps, *skips]))):
        raise _compat.skip_at_test(reason)


def _fail(text: str, cause: BaseException | None) -> None:
    __tracebackhide__ = cause is not None  # With no frame left, pytest would add a remark.
    if cause is None:
        pytest.fail(text, pytrace=False)
    # Imported here, since it brings in NumPy.
    from pytest_opverify.checks.failure import exhibits_of, failure

    raise failure(text, *exhibits_of(cause)).with_traceback(cause.__traceback__)


def may_be_the_kernels(item: pytest.Item, call: pytest.CallInfo[None]) -> bool:
    """Whether a failure can be a known one: the kernel was called, and the test is sound."""
    error, runs = call.excinfo.value if call.excinfo else None, item.stash.get(RUNS, [])
    if call.when == "setup" or isinstance(error, ReferenceFault):
        return False
    for verdict in (run.verdict for run in runs):
        if verdict and verdict.outcome == "failed" and call.when == "call":
            return verdict.cause is not None
    if any(run.attempts for run in runs):
        return True
    # An OpTest and a test with `op` call their kernels through us. Any other does so unseen.
    relies_on_us = getattr(getattr(item, "cls", None), "_relies_on_its_checks", None)
    if any(run.has_op for run in runs) or (relies_on_us and relies_on_us(item)):
        return False
    return not isinstance(error, _SLIPS)


def is_accepted(item: pytest.Item, weakness: str, title: str) -> bool:
    """By a mark that names our warning. A filter for the whole run says nothing of one test."""
    for mark in item.iter_markers("filterwarnings"):
        for spec in mark.args:
            action, message, category, *_ = (part.strip() for part in f"{spec}::".split(":"))
            is_ours = category.rpartition(".")[2] == WeakTestWarning.__name__
            if is_ours and re.match(message, f"{title}: {weakness}", re.IGNORECASE):
                return action == "ignore"
    return False


_OUR_FIXTURES = ("op", "gen", "place", "scope", "dtype", "self")
_ASSERTING_NAME = re.compile("assert|testing")
_DATA = (bool, int, float, complex, str, bytes, type(None))


def may_assert(item: Any, framework: str | None) -> bool:
    """False only where it is certain: no assert, no raise, and no call of an unknown function.

    The functions of NumPy and of the case's framework are known: they assert only if named so.
    """
    function = inspect.unwrap(item.function)
    if not inspect.isfunction(function) or function.__closure__:
        return True
    for name in inspect.signature(function).parameters:
        if name not in _OUR_FIXTURES and not _is_inert(item.funcargs.get(name, callable)):
            return True
    for step in instructions(function.__code__):
        name = str(step.argval)
        if step.opname in ("RAISE_VARARGS", "IMPORT_NAME") or _ASSERTING_NAME.search(name):
            return True
        if step.opname.startswith("LOAD") and re.search(r"\bself\b", name):
            return True
        if step.opname == "LOAD_GLOBAL":
            is_builtin = name not in function.__globals__ and hasattr(builtins, name)
            value = function.__globals__.get(name, callable)
            is_framework = (
                isinstance(value, ModuleType) and value.__name__.split(".")[0] == framework
            )
            if not (is_builtin or is_framework or _is_inert(value)):
                return True
    return False


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def _is_inert(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_inert, value))
    if isinstance(value, ModuleType):
        return value.__name__ in ("numpy", "math")
    return isinstance(value, _DATA) or hasattr(value, "__array_interface__")
