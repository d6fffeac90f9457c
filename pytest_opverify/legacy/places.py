"""Makes the places that a test names by itself obey `--op-redirect`, and skip where absent."""

from __future__ import annotations

import enum
import functools
import sys
import unittest
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any

import paddle
import pytest
from paddle.base import core

from pytest_opverify.backends.paddle.devices import native_with
from pytest_opverify.core.backend import Place
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.names import STANDARD_KINDS, PlaceName, parse_place
from pytest_opverify.legacy.suite import SUITES, Suite, current_suite
from pytest_opverify.plugin.options import SELECTION

__tracebackhide__ = True

_KINDS = {"XPUPlace": "xpu", "CUDAPlace": "gpu", "CustomPlace": None}
# Paddle itself, and our backend for it, must go on seeing the machine as it is.
_INSIDERS = ("paddle.", "pytest_opverify.backends.")


class XPUVersion(enum.IntEnum):
    XPU1, XPU2, XPU3 = range(3)


def name_of(place: Any) -> PlaceName:
    """The place that the test asked for, given the one that it got."""
    if isinstance(place, Place):
        return PlaceName(place.kind, place.index)
    if isinstance(place, str):
        return parse_place(place)
    if isinstance(getattr(place, "asked", None), PlaceName):
        return place.asked  # type: ignore[no-any-return]
    try:
        general = core.Place()
        general.set_place(place)
    except TypeError:
        raise UsageError(f"{place!r} is not a place, such as paddle.CPUPlace().") from None
    if general.is_custom_place():
        return PlaceName(general.custom_device_type().lower(), general.custom_device_id())
    if general.is_gpu_place():
        return PlaceName("gpu", general.gpu_device_id())
    if general.is_xpu_place():
        return PlaceName("xpu", general.xpu_device_id())
    return PlaceName("cpu", 0)


def native_for(name: PlaceName) -> Any:
    """A Paddle place that remembers `name`. Skips the test or the file where there is none."""
    suite = current_suite()
    case = suite.case_at(name)
    if (case.obstacle or case.redirect) and not suite.is_selected(name):
        raise unittest.SkipTest(f"left out by {suite.selection.places}")
    if case.obstacle or case.place is None:
        suite.skip(case)
    extras = SimpleNamespace(asked=name, get_device_id=lambda: name.index or 0)
    return native_with(case.place.native, extras)


def xpu_version(index: int = 0) -> Any:
    """That of the device. Without one, or where another place stands in, the newest."""
    case = current_suite().case_at(PlaceName("xpu", index))
    if case.place is None or case.place.kind != "xpu":
        return core.XPUVersion.XPU3
    return core.get_xpu_device_version.__wrapped__(case.place.index)


def patch_places(patch: pytest.MonkeyPatch) -> None:
    def replace(name: str, make: Callable[[Any], Any]) -> None:
        modules = [m for key, m in list(sys.modules.items()) if f"{key}.".startswith("paddle.")]
        made: dict[int, Any] = {}
        for module in modules:
            real = getattr(module, "__dict__", {}).get(name)
            if callable(real) and module is not paddle.base.libpaddle:
                patch.setattr(module, name, made.setdefault(id(real), make(real)))

    for name, kind in _KINDS.items():
        replace(name, functools.partial(_constructor, kind=kind))
    for name, answer in _ANSWERS.items():
        replace(name, functools.partial(_for_tests, answer=answer))
    if not hasattr(core, "XPUVersion"):
        patch.setattr(core, "XPUVersion", XPUVersion, raising=False)
        newest = _for_tests(lambda index=0: XPUVersion.XPU3, _ANSWERS["get_xpu_device_version"])
        patch.setattr(core, "get_xpu_device_version", newest, raising=False)
        # One card at most, so that a test for several skips itself.
        count = _for_tests(lambda: 0, lambda suite, real: int("xpu" in _redirected(suite)))
        patch.setattr(core, "get_xpu_device_count", count, raising=False)


def _asking_suite(caller: FrameType) -> Suite | None:
    suite = SUITES[-1] if SUITES else None
    is_insider = f"{caller.f_globals.get('__name__')}.".startswith(_INSIDERS)
    return None if is_insider or suite is None or SELECTION not in suite.config.stash else suite


def _constructor(real: Any, kind: str | None) -> Any:
    class StandsIn(type):
        def __call__(cls, *args: Any) -> Any:
            suite = _asking_suite(sys._getframe(1))
            whole: Any = (kind, *args) if kind else args
            if suite is None or list(map(type, whole)) != [str, int] or whole[1] < 0:
                return real(*args)
            name = PlaceName(whole[0].lower(), whole[1])
            case = suite.case_at(name)
            return native_for(name) if case.obstacle or case.redirect else real(*args)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, real)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

    return StandsIn(real.__name__, (), {})


def _for_tests(real: Callable[..., Any], answer: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def patched(*args: Any, **kwargs: Any) -> Any:
        suite = _asking_suite(sys._getframe(1))
        return real(*args, **kwargs) if suite is None else answer(suite, real, *args, **kwargs)

    return patched


def _redirected(suite: Suite) -> list[str]:
    return [name.kind for name in suite.selection.redirects]


def _set_device(suite: Suite, real: Callable[..., Any], device: Any) -> Any:
    try:
        name = parse_place(device)
    except UsageError:
        return real(device)
    case = suite.case_at(name)
    is_known = suite.installation.has_kind(name.kind)
    if name.kind == "cpu" or not (case.redirect or (case.obstacle and is_known)):
        return real(device)
    native = native_for(name)
    real(str(case.place))
    return native


def _custom_types(suite: Suite, real: Callable[..., Any]) -> list[str]:
    added = (kind for kind in _redirected(suite) if kind not in STANDARD_KINDS)
    return list(dict.fromkeys([*(real() or ()), *added]))


# A test that asks these first would do nothing under a redirect.
_ANSWERS: dict[str, Callable[..., Any]] = {
    "set_device": _set_device,
    "is_compiled_with_xpu": lambda suite, real: real() or "xpu" in _redirected(suite),
    "is_compiled_with_cuda": lambda suite, real: real() or "gpu" in _redirected(suite),
    "is_compiled_with_custom_device": lambda suite, real, device_type: (
        real(device_type) or device_type in _redirected(suite)
    ),
    "get_all_custom_device_type": _custom_types,
    "get_xpu_device_version": lambda suite, real, index=0: xpu_version(index),
}
