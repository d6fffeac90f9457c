"""Reads an `OpTest`'s operator, dtype and place from its attributes, and starts its checks.

These are no methods, since the old tests are free to define a `_check` or a `_read` of their own.
"""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pytest
from paddle.base import core

from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.backend import Place
from pytest_opverify.core.case import Case
from pytest_opverify.core.dtypes import DType, is_half, is_inexact, parse_dtype
from pytest_opverify.core.errors import UsageError, unknown
from pytest_opverify.core.names import PlaceName
from pytest_opverify.legacy.call import Call, read_call
from pytest_opverify.legacy.gradients import Request
from pytest_opverify.legacy.ledger import OpTestRun, current_ledger
from pytest_opverify.legacy.places import name_of
from pytest_opverify.legacy.python_api import decomposing
from pytest_opverify.legacy.routes import Route
from pytest_opverify.legacy.suite import BACKEND, current_suite
from pytest_opverify.legacy.switches import Switches, taking

__tracebackhide__ = True


Streams = tuple[Any, Any]


def random_streams() -> Streams:
    return np.random.get_state(), random.getstate()


def set_random_streams(streams: Streams) -> None:
    np.random.set_state(streams[0])
    random.setstate(streams[1])


# The dtype of a test is the first of these that an input has.
_LEADING = (
    *("complex128", "complex64", "float64", "float32", "float16", "bfloat16"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)


def call_of(test: Any, inputs: Any = None, outputs: Any = None) -> Call:
    if not hasattr(test, "op_type"):
        raise UsageError("the test names no operator. Set self.op_type in setUp.")
    return read_call(
        test.op_type,
        getattr(test, "inputs", {}) if inputs is None else inputs,
        getattr(test, "outputs", {}) if outputs is None else outputs,
        getattr(test, "attrs", None) or {},
        has_api=getattr(test, "python_api", None) is not None,
    )


def own_dtype(test: Any) -> str:
    """The name of `self.dtype`, if that is a dtype."""
    if getattr(test, "dtype", None) is None:
        return ""
    with contextlib.suppress(UsageError):
        name = parse_dtype(test.dtype).name
        return "bfloat16" if name == "uint16" else name
    return ""


def dtype_of(test: Any, call: Call) -> DType:
    inputs, outputs = (
        {array.dtype.name for array in side.values.values()} for side in (call.inputs, call.outputs)
    )
    own = [own_dtype(test), getattr(test, "in_type_str", "")]
    found = [name for name in own if name in inputs]
    # A half type's tolerance holds even where the inputs are wider.
    found += [name for name in own if name in outputs and is_half(parse_dtype(name))]
    found += [name for name in _LEADING if name in inputs and is_inexact(parse_dtype(name))]
    found += [name for name in own if name in outputs]
    found += [name for side in (inputs, outputs) for name in _LEADING if name in side]
    return parse_dtype([*found, "float32"][0])


def case_so_far(test: Any) -> Case:
    """For the summary, where a test has not got to its first check. `test` may be a class."""
    name = PlaceName("xpu" if getattr(test, "use_xpu", False) else "cpu")
    with contextlib.suppress(AttributeError, UsageError):
        name = name_of(test.place)
    case = current_suite().case_at(name)
    operator, dtype = getattr(test, "op_type", None), own_dtype(test)
    return Case(
        operator if isinstance(operator, str) else getattr(test, "__name__", type(test).__name__),
        BACKEND,
        case.place_name,
        case.redirect,
        parse_dtype(dtype) if dtype else None,
    )


def is_known(name: str) -> bool:
    return current_suite().installation.kernel(name) is not None


def marker_name(name: str) -> str:
    """`op_case` looks in the Python API first, where `sum` is another operator than `op_type`'s."""
    registry = current_suite().registry
    is_taken = registry.function(name) is not None and registry.registered(name) is not None
    return f"registry.{name}" if is_taken and core._get_phi_kernel_name(name) != name else name


def completed(cls: Any, options: dict[str, Any]) -> dict[str, Any]:
    """A marker's options, with the backend and the operator that the class implies."""
    name, known = options.get("op"), current_suite().operators
    if name is None:
        name = known[cls] = known[cls] if cls in known else _operator_of(cls)
    op = marker_name(name) if isinstance(name, str) else name
    return {"backends": BACKEND, **options, "op": op}


def _operator_of(cls: Any) -> str | None:
    """A class names it in `setUp`, so that has to run once."""
    test, streams, cpu = cls(), random_streams(), current_suite().case_at(PlaceName("cpu")).place
    assert cpu is not None
    vars(test).update(cpu._backend.unittest_attributes(cpu, parse_dtype("float32")))
    # What goes wrong here will go wrong again in the test, and is reported there.
    with contextlib.suppress(Exception, pytest.skip.Exception, pytest.fail.Exception):
        test.setUp()
        test.tearDown()
    test.doCleanups()
    set_random_streams(streams)
    name = getattr(test, "op_type", getattr(test, "type", None))
    return name if isinstance(name, str) and is_known(name) else None


T = TypeVar("T")


@dataclass(frozen=True)
class CheckSetup:
    """What a test's attributes say at the time of one check."""

    call: Call
    switches: Switches
    dtype: DType
    names: list[str]
    """Those of the operator: today's, the test's, and its kernel's."""

    def check(self, place: Any, check: Callable[[OpTestRun], T]) -> T | None:
        ledger = current_ledger()

        def noting(entry: OpTestRun) -> T:
            for problem in self.call.overlooked:
                entry.overlook(problem)
            if ledger.declared is not None and ledger.declared.dtype != self.dtype:
                entry.overlook(
                    f"its data has another dtype than its id says.\nIt has {self.dtype}, not "
                    f"{ledger.declared.dtype}. Make the data with self.in_type."
                )
            found = self._on_record(check, entry)
            if not (entry.routes or entry.gap):
                entry.gap = ("uncompared", "nothing was compared: the switches leave no route")
            return found

        return ledger.check(place, self.names, self.dtype, noting)

    def compute(self, place: Any, run: Callable[[Route, Place], T]) -> T:
        """On one route, for a result that the test judges by itself."""

        def on_a_route(entry: OpTestRun) -> T:
            route = [*self.switches.routes(entry), self.switches.witness][0]
            with taking(route, entry):
                return run(route, entry.place)

        return current_ledger().compute(
            place, self.names, self.dtype, functools.partial(self._on_record, on_a_route)
        )

    def _on_record(self, run: Callable[[OpTestRun], T], entry: OpTestRun) -> T:
        entry.last_call = Arguments((), {**self.call.inputs.values, **self.call.attrs})
        entry.last_slots = self.call.layout() if entry.keeps_calls else None
        with decomposing(False, False, False):  # An earlier test may have left it on.
            return run(entry)

    def outputs(self, left_out: Collection[str] | None = None) -> list[str]:
        skipped = self.call.outputs.named(left_out or ())
        return [name for name in self.call.outputs.values if name not in skipped]

    def request(
        self,
        inputs: Collection[str],
        outputs: Collection[str],
        no_grad: Collection[str] | None,
        incoming: Any,
    ) -> Request:
        call = self.call
        for names in (names for names in (inputs, outputs) if not isinstance(names, Iterable)):
            raise UsageError(
                f"{call.name}: check_grad takes the names of inputs and then of outputs, not "
                f"{names!r}. Only check_grad_with_place takes a place before them."
            )
        request = Request(
            call,
            self.switches.witness,
            self.switches.witness,
            call.inputs.named(inputs),
            call.outputs.named(outputs),
            call.inputs.named(no_grad or ()),
            incoming if incoming is None or isinstance(incoming, (list, tuple)) else [incoming],
        )
        for side, names, known in (
            ("input", request.inputs, call.inputs.values),
            ("output", request.outputs, call.outputs.values),
        ):
            for name in (name for name in names if name not in known):
                raise UsageError(f"{call.name}: check_grad: {unknown(side, name, known)}")
        return request


def subject_of(test: Any, /, *by_position: Any, **by_name: Any) -> CheckSetup:
    """The other arguments are the check's switches."""
    call = call_of(test)
    names = [call.name, test.op_type, core._get_phi_kernel_name(call.name)]
    return CheckSetup(call, Switches(test, call, by_position, by_name), dtype_of(test, call), names)


def places_of(test: Any) -> list[Any]:
    places, ledger = list(test._get_places()), current_ledger()
    if not places:
        ledger.idle = ledger.idle or "nothing was compared: _get_places() gives no place"
    return places
