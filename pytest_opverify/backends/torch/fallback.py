"""Sees torch's dispatcher hand an operator to the CPU, in the record of its profiler.

XPU, MPS and most out-of-tree devices do so with one warning per process, or with none.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_opverify.backends.host import environment
from pytest_opverify.backends.torch import registry
from pytest_opverify.core.backend import Place, Watch

__tracebackhide__ = True

# torch's own `cpu_fallback` moves the arguments with this operator, and nothing else calls it.
_MOVE = "aten::_to_cpu"
_COMPOSITE_KEYS = (
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)


class Watcher:
    def __init__(self) -> None:
        self._profile: Any = None
        self._events: list[Any] = []
        """Those of the profile that ended last."""
        # What each open watch has seen, the innermost last.
        self._found: list[list[str]] = []
        self._thread: threading.Thread | None = None

    def sees_this_thread(self, place: Place) -> bool:
        """The profiler records only the thread that began it, and a second one would crash."""
        if self._thread in (None, threading.current_thread()):
            return True
        place.add_doubt("a fallback in another thread than the test's would go unseen")
        return False

    def traced(
        self, function: Callable[..., Any], place: Place, is_compiled: bool
    ) -> Callable[..., Any]:
        """`function`, which now also tells the place which kernels its first call has run."""
        found: list[set[str]] = [set()] if is_compiled else []  # The compiler writes its own.

        def run(*args: Any, **kwargs: Any) -> Any:
            is_free = self._thread is None and not torch.autograd._profiler_enabled()
            is_main = threading.current_thread() is threading.main_thread()
            if found or not (is_main and (is_free or self._thread is threading.main_thread())):
                place.report_kernels(found[0] if found else (), registry.HELPERS)
                return function(*args, **kwargs)
            try:
                with Watch(self.watch(place, traces=True)):
                    return function(*args, **kwargs)
            finally:
                found.append(registry.kernels_in(self._events, place.native))
                place.report_kernels(found[0], registry.HELPERS)

        return run

    @contextlib.contextmanager
    def watch(self, place: Place, traces: bool = False) -> Iterator[None]:
        # CUDA has no fallback, and its users have profilers of their own.
        if (place.kind == "gpu" and not traces) or not self.sees_this_thread(place):
            yield
            return
        self._stop(place)
        if torch.autograd._profiler_enabled():
            place.add_doubt("another profiler is running, so a fallback would go unseen")
            yield
            return
        self._found.append([])
        self._thread = threading.current_thread()
        self._start()
        try:
            yield
        finally:
            # One profiler runs at a time, so an outer watch pauses for an inner one.
            self._stop(place)
            names = dict.fromkeys(self._found.pop())
            if self._found:
                self._start()
            else:
                self._thread = None
        if names:
            place.report_fallback(f"{', '.join(names)} ran on the CPU")

    def _start(self) -> None:
        options = {}
        with contextlib.suppress(TypeError):  # Older releases record no overloads.
            config = torch._C._profiler._ExperimentalConfig(capture_overload_names=True)
            options = {"experimental_config": config}
        self._profile = torch.autograd.profiler.profile(**options)
        # Otherwise it logs every start and stop.
        with environment({"KINETO_LOG_LEVEL": "6"}):
            self._profile.__enter__()

    def _stop(self, place: Place) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        if not torch.autograd._profiler_enabled():
            place.add_doubt("the test's profiler ended ours, so a fallback would go unseen")
            return
        profile.__exit__(None, None, None)
        key, self._events = (
            torch._C._dispatch_key_for_device(place.native.type),
            profile.function_events,
        )
        if place.kind not in ("cpu", "gpu"):
            self._found[-1] += [event.name for event in self._events if _fell_back(event, key)]


def _fell_back(event: Any, key: str) -> bool:
    children = event.cpu_children
    if any(child.name == _MOVE for child in children):
        return True
    # A fallback written by hand calls the same operator again, on other tensors.
    name = _full_name(event)
    return any(_full_name(child) == name for child in children) and _lacks_kernel(name, key)


def _full_name(event: Any) -> str | None:
    overload = getattr(event, "overload_name", None)
    return None if overload is None else ".".join(filter(None, (event.name, overload)))


def _lacks_kernel(name: str | None, key: str) -> bool:
    if name is None or "::" not in name or not torch._C._dispatch_has_kernel(name):
        return False
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return not any(has_kernel(name, candidate) for candidate in (key, *_COMPOSITE_KEYS))
