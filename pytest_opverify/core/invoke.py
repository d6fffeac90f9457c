"""Runs one case's kernel on a place, and sees what became of its inputs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import View, poison, view_of
from pytest_opverify.core.backend import Offsets, Place
from pytest_opverify.core.case import Case
from pytest_opverify.core.current import current
from pytest_opverify.core.dtypes import Array, DType, parse_dtype
from pytest_opverify.core.errors import Unsupported, UsageError, WrongPlaceError, type_name
from pytest_opverify.core.memory import filled
from pytest_opverify.core.names import COMPILED
from pytest_opverify.core.run import CaseRun, dtypes_in
from pytest_opverify.core.slots import slot_call
from pytest_opverify.core.trees import leaves, with_leaves

__tracebackhide__ = True


T = TypeVar("T")

# Enough to see a thread at work in any one part of an array, in a few microseconds.
_GLIMPSED = 256
# For the threads that a call has left behind. Those of a pool never end, so it must be short.
_PATIENCE = 0.05


@dataclass(frozen=True)
class Observation:
    result: Any
    after: list[Array]
    """Each input array as the call left it."""
    overrun: list[int] = field(default_factory=list)
    """The views outside which the call wrote."""
    glimpses: Sequence[tuple[Array, bytes]] = ()
    """The call's tensors in host memory, each with some of its bytes as the call returned."""

    def require_finished(self) -> None:
        """A race may go unseen, but a tensor that has changed since then proves one."""
        if any(_glimpse(array) != earlier for array, earlier in self.glimpses):
            raise AssertionError(
                "a tensor changed after the operator had returned, so a caller would read it too "
                "early: another thread was still writing to it. Wait for that thread in the "
                "operator. If that is the caller's duty, test a function that does both."
            )


class Invoker:
    """The one way to call the kernel under test, so that every call is counted and watched."""

    def __init__(
        self,
        run: CaseRun,
        mode: str,
        case: Case | None = None,
        offsets: Mapping[int, Offsets] | None = None,
    ) -> None:
        """`case` is the run's, or one that is derived from it.

        In each call, the arrays at the indices of `offsets` become tensors of such sequences.
        """
        case = case or run.case
        assert case.kernel is not None
        self.run, self.case, self.kernel = run, case, case.kernel
        self.place, self.mode, self.offsets = run.place, mode, offsets or {}

    @property
    def is_eager(self) -> bool:
        return self.mode == self.place._backend.modes[0]

    @property
    def compiles_each_shape(self) -> bool:
        return self.mode == COMPILED or self.place._backend.compiles_each_shape

    def bound(self, function: Callable[..., Any] | None = None) -> Callable[..., Any]:
        """The kernel as it runs on tensors. In a compiled mode it keeps what it has compiled."""
        adapt = None if function else self.kernel.adapt
        function = function or self.kernel.function
        assert function is not None
        bound = self.place._backend.bind_function(function, self.place, self.mode)
        return functools.partial(adapt, bound) if adapt else bound

    def counted(self, call: Callable[..., T], *arguments: Any, by_slots: bool = False) -> T:
        """Make one call of the kernel under test, watching for a fallback."""
        place, run = self.place, self.run
        run.attempts += 1
        if (
            self.case.undeclared
            and place.kind != "cpu"
            and not place._backend.reports_every_fallback
        ):
            what = f"{place.backend} declares no {self.case.dtype} kernel on {place}"
            place.report_fallback(what)
        if run.kernels.is_on and current() is run:  # Aside, nobody would say what really ran.
            run.kernels.calling(self.case.kernel_name(by_slots))
        with place._watched():
            result = call(*arguments)
        run.calls += 1
        return result

    def dtypes_of(self, arguments: Arguments) -> set[DType]:
        """Of the arrays, and of the tensors that the test has made itself."""
        values = leaves((arguments.args, arguments.attrs))
        found = dtypes_in(values)
        for tensor in () if arguments.is_plain else filter(self.place._backend.is_tensor, values):
            with contextlib.suppress(AttributeError, UsageError):  # A vendor's may not tell.
                found.add(parse_dtype(tensor.dtype))
        return found

    def saved_views(self, arguments: Arguments) -> dict[int, View]:
        """The arrays of a saved failure keep their strides, where the place has such views."""
        found = {i: view for i, array in enumerate(arguments.arrays) if (view := view_of(array))}
        if not (found and self.is_eager and self.kernel.function):
            return {}
        backend, place = self.place._backend, self.place
        made = (
            backend.view(backend.to_tensor(v.buffer, place), v.shape, v.strides, v.offset, place)
            for v in found.values()
        )
        return {} if any(view is None for view in made) else found

    def invoke(self, arguments: Arguments) -> Any:
        if (views := self.saved_views(arguments)) or self.offsets:
            return self.observe(arguments, views=views).result
        if self.kernel.function is None:
            result = self.counted(self._run_slots, arguments)
        else:
            result = self.counted(self.call, self.bound(), arguments.args, arguments.attrs)
        self.run.dtypes |= self.dtypes_of(arguments) | dtypes_in(result)
        return result

    def observe(
        self,
        arguments: Arguments,
        function: Callable[..., Any] | None = None,
        views: Mapping[int, View] | None = None,
        stale: Sequence[Array] = (),
        copies: bool = True,
        expected: Any = None,
        fill: int | None = None,
    ) -> Observation:
        """Run `function` on tensors, by default the kernel.

        The arrays in `views` become views on the device. Memory of the sizes of `stale` is
        poisoned and freed just before, for the kernel to get when it allocates. Without
        `copies`, the result may share its memory with the kernel's. With `fill`, new memory on the
        host holds that byte.
        """
        is_fillable = self.place.kind == "cpu" and not self.place._backend.has_immutable_tensors
        memory = functools.partial(
            filled, fill if is_fillable else None, [*arguments.arrays, *stale]
        )
        for index, offsets in self.offsets.items():
            if index in (views or ()) or arguments.arrays[index].shape[:1] != (offsets[-1][-1],):
                raise Unsupported("a tensor of sequences keeps its rows and its layout")
        if function is not None or self.kernel.function is not None:
            call = (arguments, function or self.bound(), views or {}, stale, copies, memory)
            seen = self.counted(self._observe, *call)
            seen.require_finished()
        elif views:
            raise Unsupported("an operator that runs by slots takes no views")
        else:
            with memory():
                seen = self.counted(self._observe_slots, arguments, expected)
        self.run.dtypes |= self.dtypes_of(arguments) | dtypes_in(seen.result)
        return seen

    def _observe(
        self,
        arguments: Arguments,
        function: Callable[..., Any],
        views: Mapping[int, View],
        stale: Sequence[Array],
        copies: bool,
        memory: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> Observation:
        backend = self.place._backend
        sent = arguments
        shared: dict[str, Any] = {}
        for index, view in views.items():
            sent = sent.replacing(index, view.buffer)

        def watched(*args: Any, **attrs: Any) -> Any:
            values = leaves((args, attrs))
            tensors = [values[position] for position in arguments.positions]
            for index, offsets in self.offsets.items():
                backend.set_offsets(tensors[index], offsets)
            for index, view in views.items():
                made = backend.view(
                    tensors[index], view.shape, view.strides, view.offset, self.place
                )
                if made is None:
                    raise Unsupported(f"{self._where} has no strided views")
                values[arguments.positions[index]] = made
            if views:
                args, attrs = with_leaves((args, attrs), values)
            # All at once: an allocator would give one freed block to the next of its size.
            blocks = [
                backend.to_tensor(poison(array.shape, array.dtype), self.place)
                for array in (stale if self.is_eager else ())
            ]
            del blocks
            threads = threading.enumerate()
            with memory():
                result = function(*args, **attrs)
            if backend.has_immutable_tensors:
                return result, []
            # These tensors are ours alone, so where they can be read in place they need no copy.
            in_place = [backend.shared_array(tensor, self.place) for tensor in tensors]
            outputs = filter(backend.is_tensor, leaves(result))
            visible = [*(backend.shared_array(tensor, self.place) for tensor in outputs), *in_place]
            shared["glimpses"] = [(a, _glimpse(a)) for a in visible if a is not None]
            if shared["glimpses"]:
                _wait_for_threads(but=threads)
            if any(array is None for array in in_place):
                return result, tensors
            shared["inputs"] = in_place
            if not copies and backend.is_tensor(result):
                shared["result"] = backend.shared_array(result, self.place)
            return result if shared.get("result") is None else None, []

        # In another mode, `function` may only build a program, which runs after it has returned.
        with contextlib.nullcontext() if self.is_eager else memory():
            result, after = self.call(watched, sent.args, sent.attrs)
        result = shared.get("result") if result is None else result
        after = list(after or shared.get("inputs") or sent.arrays)
        overrun = [index for index in views if not views[index].is_intact_outside(after[index])]
        for index, view in views.items():
            after[index] = view.within(after[index])
        return Observation(result, after, overrun, shared.get("glimpses", ()))

    @property
    def _where(self) -> str:
        place = self.place
        mode = "" if self.is_eager else f" in {self.mode} mode"
        return place.backend + ("" if place.kind == "cpu" else f" on {place.kind}") + mode

    def _run_slots(self, arguments: Arguments) -> Any:
        assert self.kernel.slots is not None
        if self.kernel.adapt is not None:
            return self._observe_slots(arguments).result
        with slot_call(self.kernel.slots, self.place, self.mode, arguments, None, {}) as call:
            return call.run()

    def _observe_slots(self, arguments: Arguments, expected: Any = None) -> Observation:
        slots, adapt = self.kernel.slots, self.kernel.adapt
        assert slots is not None
        # An object for each array, by which it is found again among those that `adapt` passes on.
        own = arguments.with_arrays(array.view() for array in arguments.arrays)
        after = {id(array): array for array in own.arrays}

        def run(*args: Any, **attrs: Any) -> Any:
            given = Arguments(args, attrs)
            wanted, offsets = (None, {}) if adapt else (expected, self.offsets)
            with slot_call(slots, self.place, self.mode, given, wanted, offsets) as call:
                result = call.run()
                for array, now in zip(given.arrays, call.inputs_now(), strict=True):
                    if id(array) in after:
                        after[id(array)] = now
            return result

        result = (functools.partial(adapt, run) if adapt else run)(*own.args, **own.attrs)
        return Observation(result, list(after.values()))

    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], attrs: dict[str, Any]
    ) -> Any:
        def on_place(*args: Any, **attrs: Any) -> Any:
            result = function(*args, **attrs)
            for leaf in leaves(result):
                _check_origin(leaf, self.place)
            return result

        return self.place._backend.call(on_place, args, attrs, self.place, self.mode)

    def on_cpu(self, mode: str) -> Callable[..., Any]:
        """The same operator on the same backend's CPU, from arrays to arrays. It proves nothing."""

        def run(*args: Any, **attrs: Any) -> Any:
            backend, cpu = self.place._backend, self.place._cpu()
            spare = CaseRun(dataclasses.replace(self.case, allow_fallback=False), cpu)
            arguments = Arguments(args, attrs)
            with spare.in_force(), backend.activate(cpu, mode):
                seen = Invoker(spare, mode, offsets=self.offsets).observe(arguments)
            # As a reference would, so that what it writes in place shows.
            for array, after in zip(arguments.arrays, seen.after, strict=True):
                if array.shape == after.shape:
                    array[...] = after
            return seen.result

        return run


def _glimpse(array: Array) -> bytes:
    # An odd step, so that it does not keep to one column.
    return (array.flat[:: -(array.size // _GLIMPSED | 1)] if array.ndim else array).tobytes()


def _wait_for_threads(but: Sequence[threading.Thread]) -> None:
    """Gives those that a call has started the time to show that they were not done."""
    end = time.monotonic() + _PATIENCE
    for thread in threading.enumerate():
        if thread not in but:
            # One that native code has started cannot be joined.
            with contextlib.suppress(RuntimeError, AssertionError):
                thread.join(max(end - time.monotonic(), 0))


def _check_origin(result: Any, place: Place) -> None:
    """Refuse a result that something other than the case's backend and place made."""
    if place._backend.is_tensor(result):
        return
    if isinstance(result, (np.ndarray, np.generic)):
        place._report_host_result()
    elif hasattr(result, "__array__") or hasattr(result, "__dlpack__"):
        raise WrongPlaceError(
            f"the operator returned a {type_name(result)}, but the case runs on the "
            f"{place.backend} backend. Name the right one with op_case(backends=...), "
            f"or return a {place.backend} tensor."
        )
