"""Every use of a private name of pytest. Each cites the line of pytest 9.2 that forces it."""

from __future__ import annotations

from typing import Any

import pytest
from _pytest.fixtures import getfixturemarker
from _pytest.runner import runtestprotocol

# `pytest.Class` cannot collect a `unittest.TestCase`. The node that can is not exported
# (_pytest/unittest.py:79).
from _pytest.unittest import UnitTestCase as UnitTestCase


def empty_mark(name: str) -> pytest.Mark:
    """`pytest.mark.NAME` warns until the mark is registered, and a `Mark` made without this
    keyword warns too (_pytest/deprecated.py:174).
    """
    return pytest.Mark(name, (), {}, _ispytest=True)


def fixtures_in(holder: object) -> set[str]:
    """Those of a module or a class. No public call recognises one (_pytest/fixtures.py:190)."""
    if getattr(holder, "__name__", "").startswith("_pytest."):
        return set()
    markers = {key: getfixturemarker(value) for key, value in vars(holder).items()}
    return {marker.name or key for key, marker in markers.items() if marker}


def request_of(item: Any) -> pytest.FixtureRequest:
    """Only it knows the fixtures that a test asks for as it runs (_pytest/python.py:1756)."""
    return item._request  # type: ignore[no-any-return]


def lacks_a_fixture(item: Any) -> bool:
    """pytest itself tells only at set-up, as an error (_pytest/python.py:1744)."""
    info = item._fixtureinfo
    return any(name not in info.name2fixturedefs and name != "request" for name in info.argnames)


def skip_at_test(reason: str) -> BaseException:
    """`pytest.skip` would name our line as the skip's place (_pytest/reports.py:445)."""
    return pytest.skip.Exception(reason, _use_item_location=True)


def unittest_has_ended(item: pytest.Item) -> bool:
    """A `TestCase` that fails or skips raises nothing through hooks (_pytest/unittest.py:295)."""
    return bool(getattr(item, "_excinfo", None))


def reparse_id(item: Any) -> None:
    """Ids are compared by their parts, and `--lf` parses the stored ones. A name with brackets
    that pytest did not parametrize stays one part (_pytest/nodes.py:218), and would never match.
    """
    if hasattr(item, "_id"):
        item._id = item._id.parse(item.nodeid)


def run_unreported(item: pytest.Item, following: Any) -> list[pytest.TestReport]:
    """Set-up, call and teardown. No public call runs a test twice (_pytest/runner.py:123)."""
    return runtestprotocol(item, log=False, nextitem=following)


def forget_instance(item: Any) -> None:
    """A test that runs again would get the same object of its class (_pytest/python.py:1766)."""
    if getattr(item, "cls", None) is not None:
        vars(item).pop("_instance", None)
        item._obj = None


def tear_down_until(item: pytest.Item, following: pytest.Item | None) -> None:
    """Ends the fixtures that the next test does not share (_pytest/runner.py:196)."""
    item.session._setupstate.teardown_exact(following)


def capture_descriptor(config: pytest.Config, stream: str) -> int:
    """That of the file into which "out" or "err" is captured (_pytest/capture.py:492).

    Raises AttributeError, OSError or ValueError where there is no such file.
    """
    manager: Any = config.pluginmanager.get_plugin("capturemanager")
    return int(getattr(manager._global_capturing, stream).tmpfile.fileno())


def stop_capturing(config: pytest.Config) -> str:
    """What was captured so far. `CaptureManager` is not exported (_pytest/capture.py:735)."""
    manager: Any = config.pluginmanager.get_plugin("capturemanager")
    if manager is None or not manager.is_globally_capturing():
        return ""
    manager.suspend_fixture()
    manager.suspend_global_capture()
    return "".join(manager.read_global_capture())
