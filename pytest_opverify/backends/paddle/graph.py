"""Static mode: a program under construction, with the arrays that feed it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import paddle
from paddle.base import core

from pytest_opverify.backends.paddle import tensors
from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.place import Place

__tracebackhide__ = True


def is_symbol(value: object) -> bool:
    """Whether `value` stands for a tensor in a program."""
    # Paddle makes its eager Tensor pass for a Variable too.
    symbols = (paddle.pir.Value, paddle.base.framework.Variable)
    return issubclass(type(value), symbols)


class Graph:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._main = paddle.static.Program()
        self._startup = paddle.static.Program()
        self.programs = (self._main, self._startup)
        self._feed: dict[str, Array] = {}

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        with paddle.static.program_guard(self._main, self._startup):
            yield

    def feed(self, array: Array) -> Any:
        name = f"opverify_input_{len(self._feed)}"
        is_pir = paddle.framework.in_pir_mode()
        dtype = (tensors.data_type if is_pir else tensors.var_type)(array.dtype)
        with self.building():
            symbol = paddle.static.data(name, list(array.shape), dtype)
        self._feed[name] = array.copy()
        return symbol

    def fetch(self, symbols: Sequence[Any]) -> list[Array]:
        """Run the program, and read `symbols`."""
        if not symbols:
            return []
        for symbol in symbols:
            self._check(symbol)
        native = self._place.native
        executor, scope = paddle.static.Executor(native), core.Scope()
        try:
            if self._startup.global_block().ops:
                executor.run(self._startup, scope=scope)
            feed = {name: tensors.to_dense(array, native) for name, array in self._feed.items()}
            fetched = executor.run(
                self._main, feed=feed, fetch_list=list(symbols), scope=scope, return_numpy=False
            )
            return [tensors.to_array(dense) for dense in fetched]
        finally:
            # Paddle keeps every scope until the process ends, so give the memory back.
            scope.erase(scope.local_var_names())

    def _check(self, symbol: Any) -> None:
        if not isinstance(symbol, paddle.pir.Value):
            return
        if symbol.is_dense_tensor_array_type():
            raise UsageError(
                "Paddle cannot fetch a tensor array in static mode. "
                "Return its items, read with paddle.tensor.array_read."
            )
        if symbol.block.program != self._main:
            raise UsageError(
                "this static tensor belongs to a program of the test's own. Run that program "
                "with an Executor, or build on place.tensor without a program_guard."
            )
