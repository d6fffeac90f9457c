"""Runs and differentiates Python functions on Paddle tensors, eagerly or as a static program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from pytest_opverify.backends.paddle import state, tensors
from pytest_opverify.backends.paddle.fallback import (
    FLAG,
    UNHEARD,
    Watcher,
    host_result_calls,
    refused_kernel,
    report_missing,
)
from pytest_opverify.core.backend import Place, Watch
from pytest_opverify.core.dtypes import Array, is_dtype
from pytest_opverify.core.errors import UsageError, WrongPlaceError
from pytest_opverify.core.names import EAGER
from pytest_opverify.core.trees import leaves, map_leaves

__tracebackhide__ = True


def is_symbol(value: object) -> bool:
    """Whether `value` stands for a tensor in a program."""
    # Paddle makes its eager Tensor pass for a Variable too.
    symbols = (paddle.pir.Value, paddle.base.framework.Variable)
    return issubclass(type(value), symbols)


class Graph:
    """Static mode: a program under construction, with the arrays that feed it."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._main = paddle.static.Program()
        self._startup = paddle.static.Program()
        self.programs = (self._main, self._startup)
        self._feed: dict[str, Array] = {}
        self._lods: dict[str, Sequence[Sequence[int]]] = {}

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

    def set_lod(self, symbol: Any, lod: Sequence[Sequence[int]]) -> None:
        """For a symbol that `feed` has made."""
        self._lods[symbol.name] = lod
        # A program cannot know how many rows the sequences have, or how many there are.
        shape = [-1, *symbol.shape[1:]]
        if isinstance(symbol, paddle.pir.Value):
            symbol.set_type(paddle.pir.create_shaped_type(symbol.type(), shape))
        else:
            symbol.desc.set_shape(shape)
            symbol.desc.set_lod_level(len(lod))

    def fetch(self, symbols: Sequence[Any]) -> list[Array]:
        """Run the program, read `symbols`, and hold each to what the program declares for it."""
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
            for name, lod in self._lods.items():
                feed[name].set_lod(lod)
            fetched = executor.run(
                self._main, feed=feed, fetch_list=list(symbols), scope=scope, return_numpy=False
            )
            arrays = [tensors.to_array(dense) for dense in fetched]
        finally:
            # Paddle keeps every scope until the process ends, so give the memory back.
            scope.erase(scope.local_var_names())
        knows_shapes = not self._has_tensor_array()
        for symbol, array in zip(symbols, arrays, strict=True):
            shape = symbol.shape if knows_shapes else None
            tensors.check_declared(_origin(symbol), shape, symbol.dtype, array)
        return arrays

    def _has_tensor_array(self) -> bool:
        """Its items may differ in rank, so what a program declares for one is a guess."""
        if isinstance(self._main, paddle.pir.Program):
            results = (value for op in self._main.global_block().ops for value in op.results())
            return any(v.initialized() and v.is_dense_tensor_array_type() for v in results)
        kind = core.VarDesc.VarType.DENSE_TENSOR_ARRAY
        return any(variable.type == kind for variable in self._main.list_vars())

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


def _origin(symbol: Any) -> str:
    if isinstance(symbol, paddle.pir.Value):
        return f"a result of {symbol.get_defining_op().name()}"
    return f"the variable {symbol.name!r}"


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
                paddle.set_flags({FLAG: place.allow_fallback})
                if mode == EAGER:
                    self.watcher.doubt_unless_heard(place)
            yield

    @contextlib.contextmanager
    def in_float64(self, cpu: Place) -> Iterator[None]:
        """For a reference. It runs too often to save every flag, as `activate` does."""
        dtype = paddle.get_default_dtype()
        paddle.set_default_dtype("float64")
        try:
            with self._entered(cpu, EAGER), paddle.set_grad_enabled(paddle.is_grad_enabled()):
                yield
        finally:
            paddle.set_default_dtype(dtype)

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
        kinds = (paddle.Tensor, core.DenseTensor, core.SelectedRows)
        return is_symbol(value) or isinstance(value, kinds)

    def set_lod(self, tensor: Any, lod: Sequence[Sequence[int]]) -> None:
        (self._graph.set_lod if self._graph and is_symbol(tensor) else tensors.set_lod)(tensor, lod)

    def to_tensor(self, array: Array, place: Place) -> Any:
        self._require_own_mode()
        return self._graph.feed(array) if self._graph else tensors.to_eager(array, place.native)

    def to_numpy(self, tensor: Any, place: Place) -> Array:
        if is_symbol(tensor):
            self._require_own_mode()
            if self._graph is None:
                raise UsageError("an eager case cannot read a static tensor. Use modes='static'.")
            return self._fetch(self._graph, [tensor], place)[0]
        return tensors.read(tensor, place)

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
                if place.kind == "cpu" or mode != EAGER:
                    return self._read(function(*args, **kwargs), place)
                return self._read(_with_sizes_read(function, args, kwargs), place)

        place.remove_doubt(UNHEARD)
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


# The most axes that a tensor of Paddle has.
_LONGEST_SHAPE = 9


def _with_sizes_read(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """An eager result, with what a kernel such as `shape` has put on the host as arrays."""

    def read(leaf: Any) -> Any:
        if not (isinstance(leaf, paddle.Tensor) and leaf.place.is_cpu_place()):
            return leaf
        is_size = leaf.dtype in (paddle.int32, paddle.int64, paddle.bool) and leaf.ndim <= 1
        return tensors.to_array(leaf) if is_size and leaf.size <= _LONGEST_SHAPE else leaf

    with state.flags_set({state.COUNTING: 1}):
        before = host_result_calls()
        result = function(*args, **kwargs)
        return result if host_result_calls() == before else map_leaves(result, read)


_IS_NESTED = ContextVar("opverify_paddle_differentiates", default=False)


def differentiate(
    forward: Callable[..., list[Any]], inputs: list[Any], incoming: list[Any]
) -> list[Any]:
    """Paddle's automatic gradients of a Python function, in either mode. `forward` may call it."""
    for tensor in inputs:
        tensor.stop_gradient = False
    is_nested, token = _IS_NESTED.get(), _IS_NESTED.set(True)
    with paddle.set_grad_enabled(True), contextlib.ExitStack() as undo:
        undo.callback(_IS_NESTED.reset, token)
        outputs: list[Any] = []
        seeds: list[Any] = []
        for out, seed in zip(forward(*inputs), incoming, strict=True):
            if out is not None and not out.stop_gradient:
                # Paddle gives no gradient to an input that is also an output, and refuses a repeat.
                is_seen = any(out is other for other in (*inputs, *outputs))
                outputs.append(paddle.assign(out) if is_seen else out)
                seeds.append(seed)
        if not outputs:
            return [None] * len(inputs)
        if is_symbol(inputs[0]):
            return list(paddle.static.gradients(outputs, inputs, seeds))
        pairs = zip(outputs, seeds, strict=True)
        outputs = [out if seed.is_contiguous() else _handing_on(seed)(out) for out, seed in pairs]
        return list(paddle.grad(outputs, inputs, seeds, create_graph=is_nested, allow_unused=True))


def _handing_on(seed: Any) -> Any:
    """A last step whose gradient is `seed` itself. `paddle.grad` would make a contiguous copy."""

    class HandOn(paddle.autograd.PyLayer):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, output: Any) -> Any:
            return seed.detach()  # Any tensor of that shape will do, but for `output` itself.

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            return seed

    return HandOn.apply
