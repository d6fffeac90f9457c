"""Runs Python functions on Paddle tensors, eagerly or as a static program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from pytest_opverify.backends.paddle import state, tensors
from pytest_opverify.backends.paddle.devices import check_result
from pytest_opverify.backends.paddle.fallback import (
    FLAG,
    UNHEARD,
    Watcher,
    refused_kernel,
    report_missing,
)
from pytest_opverify.backends.paddle.graph import Graph, is_symbol
from pytest_opverify.core.dtypes import Array, is_dtype
from pytest_opverify.core.errors import UsageError, WrongPlaceError
from pytest_opverify.core.names import EAGER
from pytest_opverify.core.place import Place
from pytest_opverify.core.run import current_run
from pytest_opverify.core.trees import leaves, map_leaves
from pytest_opverify.core.watch import Watch

__tracebackhide__ = True

_STRIDES = "FLAGS_use_stride_kernel"


class Runtime:
    def __init__(self) -> None:
        # The program of the static case that is running; `place.tensor` adds to it.
        self._graph: Graph | None = None
        # A static tensor does not keep its program alive, and printing it afterwards, as pytest
        # does for a failure, crashes the process. So a case's programs last until the next case.
        self._programs: list[Any] = []
        self.watcher = Watcher()

    @contextlib.contextmanager
    def activate(self, place: Place, mode: str) -> Iterator[None]:
        if self._graph is None:
            self._programs.clear()
        with state.isolated(place), self._entered(place, mode):
            if place.kind != "cpu":
                paddle.set_flags({FLAG: current_run().case.allow_fallback})
                if mode == EAGER:
                    self.watcher.doubt_unless_heard(place)
            yield

    @contextlib.contextmanager
    def _entered(self, place: Place, mode: str) -> Iterator[None]:
        outer = self._graph
        with state.switched_to(place, mode):
            self._graph = None if mode == EAGER else Graph(place)
            self._programs += self._graph.programs if self._graph else ()
            try:
                with self._graph.building() if self._graph else contextlib.nullcontext():
                    yield
            finally:
                self._graph = outer

    def is_tensor(self, value: object) -> bool:
        return is_symbol(value) or isinstance(value, (paddle.Tensor, core.DenseTensor))

    def to_tensor(self, array: Array, place: Place) -> Any:
        self._require_own_mode()
        return self._graph.feed(array) if self._graph else tensors.to_eager(array, place.native)

    def to_numpy(self, tensor: Any, place: Place) -> Array:
        if is_symbol(tensor):
            self._require_own_mode()
            if self._graph is None:
                raise UsageError("an eager case cannot read a static tensor. Use modes='static'.")
            return self._fetch(self._graph, [tensor], place)[0]
        if (found := tensors.place_of(tensor)) is not None:
            check_result(place, found)
        return tensors.to_array(tensor)

    def view(
        self, tensor: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> Any:
        if is_symbol(tensor) or not paddle.get_flags(_STRIDES)[_STRIDES]:
            return None
        return paddle.as_strided(tensor, list(shape), list(strides), offset * tensor.element_size())

    def _fetch(self, graph: Graph, symbols: list[Any], place: Place) -> list[Array]:
        if place.kind == "cpu" or not symbols:
            return graph.fetch(symbols)
        with Watch(self.watcher.watch(place, expect_program=True)):
            return graph.fetch(symbols)

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        place: Place,
        mode: str,
    ) -> Any:
        def send(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                return self.to_tensor(leaf, place)
            return tensors.data_type(leaf) if is_dtype(leaf) else leaf

        # Each static call is a program of its own, so values of the case's program are fed to it.
        arguments = map_leaves(
            (args, kwargs), lambda leaf: self.to_numpy(leaf, place) if is_symbol(leaf) else leaf
        )

        def attempt(fallback: bool) -> Any:
            # Entered anew, in case the test or one of its fixtures has switched mode or device.
            with self._entered(place, mode), state.flags_set({FLAG: fallback}):
                args, kwargs = map_leaves(arguments, send)
                return self._read(function(*args, **kwargs), place)

        current_run().doubts.discard(UNHEARD)
        # Forbidden at first even where it is allowed, since only the refusal is sure to be seen.
        try:
            return attempt(fallback=place.kind == "cpu")
        except RuntimeError as error:
            if (kernel := refused_kernel(error)) is None:
                raise
        report_missing(place, kernel)
        return attempt(fallback=True)

    def _read(self, result: Any, place: Place) -> Any:
        if self._graph is None:
            return map_leaves(
                result, lambda leaf: self.to_numpy(leaf, place) if self.is_tensor(leaf) else leaf
            )
        symbols = [leaf for leaf in leaves(result) if is_symbol(leaf)]
        for leaf in leaves(result):
            if not is_symbol(leaf) and (self.is_tensor(leaf) or isinstance(leaf, np.ndarray)):
                raise WrongPlaceError(
                    "the case is static, but the operator computed its result outside the program."
                )
        fetched = iter(self._fetch(self._graph, symbols, place))
        return map_leaves(result, lambda leaf: next(fetched) if is_symbol(leaf) else leaf)

    def _require_own_mode(self) -> None:
        if paddle.in_dynamic_mode() != (self._graph is None):
            raise UsageError(
                "the test has switched Paddle out of the mode that its id names. Choose the mode "
                "with op_case(modes=...), not with enable_static or disable_static."
            )
