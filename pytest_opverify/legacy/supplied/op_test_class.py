"""`OpTest`: its methods read the test's attributes, and hand them to the checks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import random
import re
import unittest
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from paddle.base import core

from pytest_opverify.backends.paddle.devices import native_with
from pytest_opverify.checks.failure import require_agreement
from pytest_opverify.core.arrays import same_bits
from pytest_opverify.core.case import Case
from pytest_opverify.core.dtypes import Array, DType, is_half, is_inexact
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.names import PlaceName
from pytest_opverify.core.run import current_run
from pytest_opverify.core.tolerance import Tolerance
from pytest_opverify.legacy import checking, prim
from pytest_opverify.legacy.call import as_array, as_paddle_holds
from pytest_opverify.legacy.checking import (
    places_of,
    random_streams,
    set_random_streams,
    subject_of,
)
from pytest_opverify.legacy.gradients import GradientCheck, Request, on_every_route
from pytest_opverify.legacy.ledger import OpTestRun, current_ledger
from pytest_opverify.legacy.outputs import GradientRule, OutputCheck, output_tolerance
from pytest_opverify.legacy.python_api import ByFunction
from pytest_opverify.legacy.routes import Output
from pytest_opverify.legacy.suite import SUITES, current_suite
from pytest_opverify.legacy.switches import taking
from pytest_opverify.plugin.runtest import instructions

__tracebackhide__ = True


class OpTest(unittest.TestCase):
    op_type: Any
    dtype: Any = None
    inputs: Any
    outputs: Any
    attrs: Any
    output_dtype: Any
    call_once = is_calc_ref = check_prim = check_prim_pir = check_pir_onednn = False
    input_shape_is_large = True
    _compares_with_the_cpu: ClassVar[bool] = False
    _bound_for_halves: ClassVar[float | None] = None
    """If set, it replaces the test's `atol` and `max_relative_error` in the half types."""
    _shares_its_data_stream = True
    """A test's data depends on the tests of its class that ran before."""

    def __getattr__(self, name: str) -> Any:
        """A member that we lack comes from the project's own class, if that has it."""
        for own in SUITES[-1].replaced.values() if SUITES else ():
            for owner in {cls.__name__ for cls in type(self).__mro__} if own.defines(name) else ():
                if (member := vars(vars(own.module).get(owner, object)).get(name)) is not None:
                    return member.__get__(self, type(self))
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @classmethod
    def setUpClass(cls) -> None:
        cls.outputs = dict(getattr(cls, "outputs", {}))
        # With the usual seed, a test gets the data with which its tolerances were tuned.
        cls.addClassCleanup(set_random_streams, random_streams())
        seed = current_suite().selection.seed
        np.random.seed((123 + seed) % 2**32)
        random.seed(124 + seed)
        core.default_cpu_generator().manual_seed(seed)

    def check_output(
        self, atol: float = 1e-5, rtol: float = 1e-5, *args: Any, **options: Any
    ) -> None:
        for place in places_of(self):
            self.check_output_with_place(place, atol, rtol, *args, **options)

    def check_output_with_place(
        self,
        place: Any,
        atol: float = 0,
        rtol: float = 0,
        no_check_set: Collection[str] | None = None,
        equal_nan: bool = False,
        *by_position: Any,
        **switches: Any,
    ) -> tuple[list[Any], list[str]] | None:
        subject = subject_of(self, *by_position, **{"check_symbol_infer": True, **switches})
        names, dtype = subject.outputs(no_check_set), subject.dtype
        stated = Tolerance(rtol, _bound(self, atol, dtype))
        tolerance = functools.partial(output_tolerance, subject.names[0], dtype, stated=stated)

        def check(entry: OpTestRun) -> dict[str, Output]:
            found = OutputCheck(subject.call, subject.switches, names, tolerance)(entry)
            for route in subject.switches.decompositions(entry, of_gradient=False):
                prim.check_outputs(subject.call, route, prim.tolerance(self, dtype, "fw"), entry)
            return found

        found = subject.check(place, check)
        return None if found is None else ([out.as_tensor() for out in found.values()], names)

    def check_output_customized(
        self, checker: Callable[[list[Array]], object], custom_place: Any = None, **routes: Any
    ) -> None:
        for place in [*places_of(self), *filter(None, [custom_place])]:
            self.check_output_with_place_customized(checker, place, **routes)

    def check_output_with_place_customized(
        self, checker: Callable[[list[Array]], object], place: Any, **routes: Any
    ) -> None:
        subject = subject_of(self, **{"check_dygraph": False, **routes})

        def check(entry: OpTestRun) -> None:
            seen: list[Array] = []
            routes = subject.switches.routes(entry)
            # One of the registry's, since each run of a statistical checker may fail by chance.
            for route in [*routes[:1], *(r for r in routes[1:] if isinstance(r, ByFunction))]:
                with taking(route, entry):
                    found = route.run(subject.call, entry.place, subject.outputs())
                    arrays = [np.array(output.as_tensor()) for output in found.values()]
                    arrays.sort(key=lambda array: len(array) if array.ndim else 0)
                    if len(arrays) != len(seen) or not all(map(same_bits, arrays, seen)):
                        seen = [array.copy() for array in arrays]
                        checker(arrays)
            entry.doubts.add("the test's own checker judges the result")

        subject.check(place, check)

    def calc_output(self, place: Any) -> list[Any]:
        return self._calc_output(place)[0]

    def _calc_output(
        self, place: Any, parallel: bool = False, no_check_set: Collection[str] | None = None
    ) -> tuple[list[Any], list[str]]:
        subject = subject_of(self)
        names = subject.outputs(no_check_set)
        found = subject.compute(place, lambda route, on: route.run(subject.call, on, names))
        return [output.as_tensor() for output in found.values()], names

    def check_grad(self, *args: Any, **options: Any) -> None:
        for place in places_of(self):
            self.check_grad_with_place(place, *args, **options)

    def check_grad_with_place(
        self,
        place: Any,
        inputs_to_check: Collection[str],
        output_names: Collection[str],
        no_grad_set: Collection[str] | None = None,
        numeric_grad_delta: float = 0.005,
        in_place: bool = False,
        max_relative_error: float = 0.005,
        user_defined_grads: Sequence[Any] | None = None,
        user_defined_grad_outputs: Any = None,
        *by_position: Any,
        atol: float = 1e-5,
        **switches: Any,
    ) -> None:
        subject = subject_of(self, *by_position, **switches)
        incoming = user_defined_grad_outputs
        request = subject.request(inputs_to_check, output_names, no_grad_set, incoming)
        rate = _bound(self, max_relative_error, subject.dtype)
        rule = GradientRule(subject.dtype, rate, numeric_grad_delta, atol)
        stated = () if user_defined_grads is None else user_defined_grads

        def check(entry: OpTestRun) -> None:
            if not request.inputs:
                entry.gap = ("uncompared", "nothing was compared: inputs_to_check is empty")
                return
            values = [request.call.inputs.values[name] for name in request.inputs]
            has_slope = all(is_inexact(array.dtype) for array in values)
            if not (has_slope or len(stated) or entry.place.kind != "cpu"):
                entry.gap = (
                    "uncompared",
                    "the gradient cannot be checked: an input is not floating",
                )
                return

            def judge(request: Request) -> GradientCheck:
                gradients = GradientCheck(request, rule, entry)
                if len(stated) and not self._compares_with_the_cpu:
                    gradients.against_stated(stated)
                else:
                    gradients.against_differences(self._compares_with_the_cpu)
                return gradients

            if request.call.operator is None and entry.kernels.is_on:
                with taking(request.route, entry):
                    request.results(entry.place)  # Only a forward tells which kernel it is.
            with entry.kernels.differentiating():
                on_every_route(request, subject.switches.routes(entry), entry, judge)
                for route in subject.switches.decompositions(entry, of_gradient=True):
                    tolerance = prim.tolerance(self, subject.dtype, "rev")
                    prim.check_gradients(request.by(route), tolerance, rate, entry)

        subject.check(place, check)

    def _get_gradient(
        self,
        input_to_check: Collection[str],
        place: Any,
        output_names: Collection[str],
        no_grad_set: Collection[str] | None,
        user_defined_grad_outputs: Any = None,
        **routes: Any,
    ) -> list[Array]:
        subject = subject_of(self, **routes)
        request = subject.request(
            input_to_check, output_names, no_grad_set, user_defined_grad_outputs
        )
        found = subject.compute(place, lambda route, on: request.by(route).own_gradients(on))
        return [as_paddle_holds(array) for array in found]

    def _assert_is_close(
        self,
        numeric_grads: Sequence[Any],
        analytic_grads: Sequence[Any],
        names: Collection[str],
        max_relative_error: float,
        msg_prefix: str,
        atol: float = 1e-5,
    ) -> None:
        rule = GradientRule(subject_of(self).dtype, max_relative_error, atol=atol)
        findings = [
            found
            for name, expected, actual in zip(names, numeric_grads, analytic_grads, strict=False)
            for found in rule.compare(
                f"the gradient of {name}", as_array(actual), as_array(expected)
            )
        ]
        with current_run().checking():
            matches = require_agreement(findings, msg_prefix)
        current_ledger().compared(matches)

    def _get_places(self) -> list[Any]:
        """The case's, else those of `--op-place`, else the CPU and a GPU that has the operator."""
        suite, ledger = current_suite(), current_ledger()
        if ledger.declared is not None:
            own = ledger.declared.place
            return [native_with(own.native, own)] if own else []
        if suite.selection.places:
            return ledger.present(suite.selection.places.values)
        gpu, is_float16 = suite.case_at(PlaceName("gpu")), self.is_float16_op()
        has_gpu = not (gpu.obstacle or getattr(self, "_cpu_only", False))
        # A test may ask for places before it has an operator or data.
        with contextlib.suppress(UsageError):
            subject = subject_of(self)
            is_float16 = subject.dtype == np.float16
            has_gpu = has_gpu and bool(gpu.redirect or core.op_support_gpu(subject.names[0]))
        if is_float16 and not has_gpu:
            ledger.idle = "OpTest checks float16 only on a GPU. Pass --op-place=cpu to try the CPU"
        return ledger.present(
            map(PlaceName, ([] if is_float16 else ["cpu"]) + (["gpu"] if has_gpu else []))
        )

    def infer_dtype_from_inputs_outputs(self, inputs: Any, outputs: Any) -> None:
        call = checking.call_of(self, inputs, outputs)
        dtype = checking.dtype_of(self, call)
        self.dtype = as_paddle_holds(np.empty(0, dtype)).dtype
        written = checking.dtype_of(None, dataclasses.replace(call, inputs=call.outputs))
        self.output_dtype = as_paddle_holds(np.empty(0, written)).dtype

    def _check_grad_helper(self) -> None:
        self.infer_dtype_from_inputs_outputs(self.inputs, self.outputs)

    def is_float16_op(self) -> bool:
        return checking.own_dtype(self) == "float16"

    def is_bfloat16_op(self) -> bool:
        return checking.own_dtype(self) == "bfloat16"

    def is_xpu_op(self) -> bool:
        return _is_set(self, "use_xpu")

    def is_mkldnn_op(self) -> bool:
        return _is_set(self, "use_mkldnn") or _is_set(self, "use_onednn")

    is_onednn_op = is_mkldnn_op

    def _calls_its_api(self) -> bool:
        """Unless a check says otherwise."""
        is_onednn_bfloat16 = self.is_mkldnn_op() and self.is_bfloat16_op()
        return not (is_onednn_bfloat16 or getattr(self, "use_custom_device", False))

    def is_compared_with_fp32(self) -> bool:
        return self.is_float16_op() or self.is_bfloat16_op()

    def is_fp16_compared_with_fp32(self) -> bool:
        return self.is_float16_op()

    def is_bf16_compared_with_fp32(self) -> bool:
        return self.is_bfloat16_op()

    def try_call_once(self, data_type: Any) -> None:
        if not self.call_once:
            self.call_once, self.dtype = True, data_type

    def get_sequence_batch_size_1_input(self, lod: Any = None, shape: Any = None) -> Any:
        return _sequences(lod or [[13]], shape or [13, 23])

    def get_sequence_instance_size_0_input(self, lod: Any = None, shape: Any = None) -> Any:
        return _sequences(lod or [[0, 0, 4, 0, 3, 0, 0, 5, 0, 0]], shape or [12, 10])

    def lod_has_single_zero(self, lod: Sequence[int]) -> bool:
        return "101" in "".join(str(int(length != 0)) for length in lod)

    def lod_has_continuous_zero(self, lod: Sequence[int]) -> bool:
        return "1001" in "".join(str(int(length != 0)) for length in lod)

    @staticmethod
    def _numpy_to_lod_tensor(np_value: Any, lod: Any, place: Any) -> Any:
        tensor = core.DenseTensor()
        tensor.set(np_value, place)
        tensor.set_recursive_sequence_lengths(lod or [])
        return tensor

    @staticmethod
    def np_dtype_to_base_dtype(input: Any) -> Any:
        return input

    np_dtype_to_fluid_dtype = np_value_to_base_value = np_value_to_fluid_value = (
        np_dtype_to_base_dtype
    )

    @classmethod
    def _complete_op_case(cls, options: dict[str, Any]) -> dict[str, Any]:
        return checking.completed(cls, options)

    @classmethod
    def _relies_on_its_checks(cls, item: Any) -> bool:
        return relies_on_harness(item.obj, cls)

    def _case_so_far(self) -> Case:
        return checking.case_so_far(self)

    @classmethod
    def _case_before_run(cls) -> Case:
        return checking.case_so_far(cls)


def _sequences(lod: list[list[int]], shape: Sequence[int]) -> tuple[Array, list[list[int]]]:
    if sum(lod[0]) != shape[0]:
        raise UsageError(f"the lengths {lod[0]} do not add up to the {shape[0]} rows of the shape.")
    return np.random.uniform(0.1, 1, shape).astype("float32"), lod


def _is_set(test: OpTest, name: str) -> bool:
    attrs = getattr(test, "attrs", None) or {}
    return bool(getattr(test, name, False) or attrs.get(name))


def _bound(test: OpTest, stated: float, dtype: DType) -> float:
    return test._bound_for_halves if test._bound_for_halves and is_half(dtype) else stated


_ASSERTING = re.compile("assert|testing|raises|^fail$", re.IGNORECASE)
_LOOKUPS = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_OURS = "pytest_opverify."


def relies_on_harness(method: Any, owner: type) -> bool:
    """If so, and it made no check, it has done nothing: its body is `pass`, or an `if` failed."""
    mentions_a_check = calls = False
    waiting, seen = [getattr(method, "__func__", method)], set()
    while waiting:
        function = waiting.pop()
        if function in seen:
            continue
        seen.add(function)
        if (function.__module__ or "").startswith(_OURS):
            mentions_a_check |= function.__name__.startswith(("check_", "test_"))
            continue
        steps = list(instructions(function.__code__))
        names = {step.argval for step in steps if step.opname in _LOOKUPS}
        raises = any(step.opname == "RAISE_VARARGS" for step in steps)
        if raises or any(map(_ASSERTING.search, names)):
            return False
        calls |= any(step.opname.startswith("CALL") for step in steps)
        waiting += _functions(function, names, owner)
    return mentions_a_check or not calls


def _functions(function: Any, names: set[str], owner: type) -> Iterator[Any]:
    """The methods, globals and enclosed functions that `function` may call."""
    found = [vars(base).get(name) for base in owner.__mro__ for name in names]
    found += [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is empty.
            found.append(cell.cell_contents)
    functions = (getattr(value, "__func__", value) for value in found)
    return filter(inspect.isfunction, functions)
