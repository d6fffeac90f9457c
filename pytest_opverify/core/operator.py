"""The operator under test, bound to one case."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pytest_opverify.checks.reference import check_outputs, reference_arguments
from pytest_opverify.core.case import Case, Kernel
from pytest_opverify.core.data import Gen
from pytest_opverify.core.dtypes import Array, in_precision_of, rounded
from pytest_opverify.core.errors import UsageError, WrongPlaceError, type_name
from pytest_opverify.core.evidence import Evidence
from pytest_opverify.core.function_slots import run_function
from pytest_opverify.core.place import Place
from pytest_opverify.core.scope import Scope
from pytest_opverify.core.slots import call_slots, parse_binding, run_slots
from pytest_opverify.core.trees import leaves, map_arrays

__tracebackhide__ = True

Slots = Mapping[str, str | Sequence[str] | None]


class Op:
    """The `op` fixture."""

    def __init__(
        self, case: Case, kernel: Kernel, place: Place, gen: Gen, to_host: Callable[[Any], Any]
    ) -> None:
        self.place = place
        self.dtype = gen.dtype
        self._case = case
        self._kernel = kernel
        self._gen = gen
        self._to_host = to_host
        self._evidence = place._evidence

    def __repr__(self) -> str:
        return f"<op {self._case.title}>"

    def __call__(self, /, *args: Any, **attrs: Any) -> Any:
        """Run the operator on the place: NumPy arrays in, NumPy arrays out."""
        return self._run_here(*map_arrays((args, attrs), self._round))

    def check(self, /, *args: Any, expect: Any = None, **attrs: Any) -> None:
        """Run the operator and compare with `expect`, else the case's `ref`, else the CPU."""
        args, attrs = map_arrays((args, attrs), self._round)
        # Read before the run, since a kernel may overwrite a tensor that the test passed in.
        host_args, host_attrs = self._to_host((args, attrs))
        actual = self._run_here(args, attrs)

        oracle = self._case.oracle
        if expect is not None:
            expected = expect
        elif oracle.ref is not None:
            ref_args, ref_attrs = reference_arguments((host_args, host_attrs))
            with self.place._unwatched():
                expected = oracle.ref(*ref_args, **ref_attrs)
        elif self.place.kind != "cpu":
            with self.place._unwatched():
                expected = self._run_on_cpu(host_args, host_attrs)
        else:
            self._evidence.gap = (
                "nothing to compare with: the case ran on the CPU, and has neither "
                "op_case(ref=...) nor op.check(expect=...)"
            )
            return
        self._evidence.comparisons += check_outputs(
            actual, self._to_host(expected), self._case, self._output_name()
        )

    def run(
        self,
        scope: Scope,
        inputs: Slots | None = None,
        outputs: Slots | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """Run the operator on variables of `scope`, and leave its outputs there."""
        if not isinstance(scope, Scope):
            raise UsageError(
                f"op.run takes the `scope` fixture or a child of it, not a {type_name(scope)}."
            )
        if attrs is not None and not isinstance(attrs, Mapping):
            raise UsageError(f"op.run: attrs is a dict from name to value, not {attrs!r}.")
        arguments = (parse_binding("input", inputs), parse_binding("output", outputs), attrs or {})
        self._check_declared()
        with self.place._watched():
            if self._kernel.slots is not None:
                run_slots(self._kernel.slots, scope, self._case.mode, *arguments)
            else:
                function, bound = self._kernel.function, self._bound(self.place)
                assert function is not None
                run_function(self._case.operator, function, bound, self._call, scope, *arguments)
        self._evidence.calls += 1

    def _round(self, array: Array) -> Array:
        if array.dtype in self._gen._chosen:
            return array
        return rounded(array, in_precision_of(array.dtype, self.dtype))

    def _run_here(self, args: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        self._check_declared()
        with self.place._watched():
            result = self._run_on(self.place, args, attrs)
        self._evidence.calls += 1
        self._evidence.saw((args, attrs, result))
        return result

    def _run_on_cpu(self, args: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        backend = self.place._backend
        try:
            cpu = dataclasses.replace(
                self.place, kind="cpu", index=0, native=backend.device("cpu", 0),
                allow_tf32=False, _allow_fallback=False, _evidence=Evidence(),
            )  # fmt: skip
            with backend.activate(cpu, self._case.mode):
                return self._run_on(cpu, args, attrs)
        except Exception as error:
            raise UsageError(
                f"{self._case.title}: without `ref` or `expect` the result is compared with the "
                f"same backend's CPU, which could not run it ({error}). Give the case a `ref`."
            ) from error

    def _run_on(self, place: Place, args: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        if self._kernel.function is not None:
            return self._call(self._bound(place), args, attrs, place)
        assert self._kernel.slots is not None
        return call_slots(self._kernel.slots, place, self._case.mode, args, attrs)

    def _bound(self, place: Place) -> Callable[..., Any]:
        assert self._kernel.function is not None
        return place._backend._bind(self._kernel.function, place, self._case.mode)

    def _call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        attrs: dict[str, Any],
        place: Place | None = None,
    ) -> Any:
        place = place or self.place

        def on_place(*args: Any, **attrs: Any) -> Any:
            result = function(*args, **attrs)
            for leaf in leaves(result):
                _check_origin(leaf, place)
            return result

        return place._backend.call(on_place, args, attrs, place, self._case.mode)

    def _check_declared(self) -> None:
        place = self.place
        if self._case.undeclared and place.kind != "cpu" and not place._backend._sees_fallback:
            place.report_fallback(f"{place.backend} declares no {self.dtype} kernel on {place}")

    def _output_name(self) -> str:
        if self._kernel.function is None and self._kernel.slots is not None:
            names = [slot.name for slot in self._kernel.slots.outputs if slot.required]
            if len(names) == 1:
                return names[0]
        return "output"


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
