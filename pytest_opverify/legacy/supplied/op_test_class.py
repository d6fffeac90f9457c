"""`OpTest`: its methods read the test's attributes, and hand them to the checks."""

from __future__ import annotations

import functools
import random
import unittest
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import numpy as np
from paddle.base import core

from pytest_opverify.checks.tolerance import Tolerance
from pytest_opverify.checks.verdict import require_agreement
from pytest_opverify.core.case import Case
from pytest_opverify.core.dtypes import Array, DType
from pytest_opverify.core.errors import UsageError, unknown
from pytest_opverify.core.names import PlaceName
from pytest_opverify.legacy import describing
from pytest_opverify.legacy.call import Call, as_array, as_paddle_holds
from pytest_opverify.legacy.gradients import GradientCheck, Request
from pytest_opverify.legacy.ledger import Entry, current_ledger
from pytest_opverify.legacy.outputs import OutputCheck
from pytest_opverify.legacy.streams import random_streams, set_random_streams
from pytest_opverify.legacy.suite import current_suite
from pytest_opverify.legacy.thresholds import GradientRule, output_tolerance

__tracebackhide__ = True

# They choose among Paddle's ways to reach a kernel, or tune checks of those ways.
_ROUTES = (
    *("check_dygraph", "check_eager", "check_pir", "check_new_ir", "check_pir_onednn"),
    *("check_prim", "check_prim_pir", "only_check_prim", "check_cinn", "check_auto_parallel"),
    *("check_symbol_infer", "inplace_atol", "numeric_place", "parallel", "atol"),
)


class OpTest(unittest.TestCase):
    op_type: Any
    dtype: Any = None
    inputs: Any
    outputs: Any
    attrs: Any
    _compares_with_the_cpu: ClassVar[bool] = False

    @classmethod
    def setUpClass(cls) -> None:
        cls.outputs = dict(getattr(cls, "outputs", {}))
        # With the usual seed, a test gets the data with which its tolerances were tuned.
        cls.addClassCleanup(set_random_streams, random_streams())
        seed = current_suite().selection.seed
        np.random.seed((123 + seed) % 2**32)
        random.seed(124 + seed)

    def check_output(
        self, atol: float = 1e-5, rtol: float = 1e-5, *args: Any, **options: Any
    ) -> None:
        for place in self._places_to_check():
            self.check_output_with_place(place, atol, rtol, *args, **options)

    def check_output_with_place(
        self,
        place: Any,
        atol: float = 0,
        rtol: float = 0,
        no_check_set: Collection[str] | None = None,
        equal_nan: bool = False,
        *switches: Any,
        **routes: Any,
    ) -> tuple[list[Any], list[str]] | None:
        call, dtype = self._read(routes)
        names = _checked_outputs(call, no_check_set)
        stated = Tolerance(rtol, self._at_least(atol, dtype))
        tolerance = functools.partial(output_tolerance, call.operator.name, dtype, stated=stated)
        found = self._check(place, call, dtype, OutputCheck(call, names, tolerance))
        return None if found is None else (found, names)

    def check_output_customized(
        self, checker: Callable[[list[Array]], object], custom_place: Any = None, **routes: Any
    ) -> None:
        for place in [*self._places_to_check(), *filter(None, [custom_place])]:
            self.check_output_with_place_customized(checker, place, **routes)

    def check_output_with_place_customized(
        self, checker: Callable[[list[Array]], object], place: Any, **routes: Any
    ) -> None:
        call, dtype = self._read(routes)

        def check(entry: Entry) -> None:
            found = call.run(entry.place, entry.case.mode, list(call.outputs.values))
            arrays = [np.array(tensor) for tensor in found.values()]
            checker(sorted(arrays, key=lambda array: len(array) if array.ndim else 0))
            entry.evidence.doubts.add("the test's own checker judges the result")

        self._check(place, call, dtype, check)

    def calc_output(self, place: Any) -> list[Any]:
        return self._calc_output(place)[0]

    def _calc_output(
        self, place: Any, parallel: bool = False, no_check_set: Collection[str] | None = None
    ) -> tuple[list[Any], list[str]]:
        call, dtype = self._read({})
        names = _checked_outputs(call, no_check_set)
        found = current_ledger().compute(
            place, self._names(call), dtype, lambda e: call.run(e.place, e.case.mode, names)
        )
        return list(found.values()), names

    def check_grad(self, *args: Any, **options: Any) -> None:
        for place in self._places_to_check():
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
        *switches: Any,
        atol: float = 1e-5,
        **routes: Any,
    ) -> None:
        call, dtype = self._read(routes)
        request = _request(
            call, inputs_to_check, output_names, no_grad_set, user_defined_grad_outputs
        )
        rule = GradientRule(
            dtype, self._at_least(max_relative_error, dtype), numeric_grad_delta, atol
        )

        def check(entry: Entry) -> None:
            if not request.inputs:
                entry.gap = ("uncompared", "nothing was compared: inputs_to_check is empty")
            elif (
                self._compares_with_the_cpu
                or user_defined_grads is None
                or not len(user_defined_grads)
            ):
                GradientCheck(request, rule, entry).against_differences(self._compares_with_the_cpu)
            else:
                GradientCheck(request, rule, entry).against_stated(user_defined_grads)

        self._check(place, call, dtype, check)

    def _get_gradient(
        self,
        input_to_check: Collection[str],
        place: Any,
        output_names: Collection[str],
        no_grad_set: Collection[str] | None,
        user_defined_grad_outputs: Any = None,
        **routes: Any,
    ) -> list[Array]:
        call, dtype = self._read(routes)
        request = _request(
            call, input_to_check, output_names, no_grad_set, user_defined_grad_outputs
        )
        found = current_ledger().compute(
            place, self._names(call), dtype, lambda e: request.own_gradients(e.place, e.case.mode)
        )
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
        rule = GradientRule(self._read({})[1], max_relative_error, atol=atol)
        findings = [
            found
            for name, expected, actual in zip(names, numeric_grads, analytic_grads, strict=False)
            for found in rule.compare(
                f"the gradient of {name}", as_array(actual), as_array(expected)
            )
        ]
        current_ledger().compared(require_agreement(findings, msg_prefix))

    def _get_places(self) -> list[Any]:
        """The case's, else those of `--op-place`, else the CPU and a GPU that has the operator."""
        suite, ledger = current_suite(), current_ledger()
        if ledger.declared is not None:
            return [ledger.declared.place]
        if suite.selection.places:
            return [describing.stand_in_for(name) for name in suite.selection.places.values]
        call, dtype = self._read({})
        gpu = suite.case_at(PlaceName("gpu"))
        has_gpu = not (gpu.obstacle or getattr(self, "_cpu_only", False))
        has_gpu = has_gpu and bool(gpu.redirect or core.op_support_gpu(call.operator.name))
        if dtype == np.float16 and not has_gpu:
            ledger.idle = "OpTest checks float16 only on a GPU. Pass --op-place=cpu to try the CPU"
        kinds = ["cpu"] * (dtype != np.float16) + ["gpu"] * has_gpu
        return [describing.stand_in_for(PlaceName(kind)) for kind in kinds]

    def _places_to_check(self) -> list[Any]:
        places, ledger = list(self._get_places()), current_ledger()
        if not places:
            ledger.idle = ledger.idle or "nothing was compared: _get_places() gives no place"
        return places

    def _read(self, routes: dict[str, Any]) -> tuple[Call, DType]:
        for name in routes.keys() - _ROUTES:
            raise TypeError(
                unknown("keyword", name, _ROUTES, "The check's own are in its signature.")
            )
        call = describing.call_of(self)
        return call, describing.dtype_of(self, call)

    def _names(self, call: Call) -> list[str]:
        return [call.operator.name, self.op_type, core._get_phi_kernel_name(call.operator.name)]

    def _at_least(self, bound: float, dtype: DType) -> float:
        return bound

    def _check(self, place: Any, call: Call, dtype: DType, check: Callable[[Entry], Any]) -> Any:
        ledger = current_ledger()

        def noting(entry: Entry) -> Any:
            for problem in call.overlooked:
                entry.overlook(problem)
            if ledger.declared is not None and ledger.declared.dtype != dtype:
                entry.overlook(f"its id says {ledger.declared.dtype}, but its data is {dtype}. "
                               "Make the data with self.in_type.")  # fmt: skip
            return check(entry)

        return ledger.check(place, self._names(call), dtype, noting)

    def infer_dtype_from_inputs_outputs(self, inputs: Any, outputs: Any) -> None:
        dtype = describing.dtype_of(self, describing.call_of(self, inputs, outputs))
        self.dtype = as_paddle_holds(np.empty(0, dtype)).dtype

    def _check_grad_helper(self) -> None:
        self.infer_dtype_from_inputs_outputs(self.inputs, self.outputs)

    def is_float16_op(self) -> bool:
        return describing.own_dtype(self) == "float16"

    def is_bfloat16_op(self) -> bool:
        return describing.own_dtype(self) == "bfloat16"

    def is_xpu_op(self) -> bool:
        return self._is_set("use_xpu")

    def is_mkldnn_op(self) -> bool:
        return self._is_set("use_mkldnn") or self._is_set("use_onednn")

    is_onednn_op = is_mkldnn_op

    def _is_set(self, name: str) -> bool:
        return bool(getattr(self, name, False) or getattr(self, "attrs", {}).get(name))

    @staticmethod
    def np_dtype_to_base_dtype(input: Any) -> Any:
        return input

    np_dtype_to_fluid_dtype = np_value_to_base_value = np_value_to_fluid_value = (
        np_dtype_to_base_dtype
    )

    @classmethod
    def _complete_op_case(cls, options: dict[str, Any]) -> dict[str, Any]:
        return describing.completed(cls, options)

    def _case_so_far(self) -> Case:
        return describing.case_so_far(self)


def _checked_outputs(call: Call, no_check_set: Collection[str] | None) -> list[str]:
    left_out = call.outputs.named(no_check_set or ())
    return [name for name in call.outputs.values if name not in left_out]


def _request(
    call: Call,
    inputs: Collection[str],
    outputs: Collection[str],
    no_grad: Collection[str] | None,
    incoming: Any,
) -> Request:
    request = Request(
        call,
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
            raise UsageError(f"{call.operator.name}: check_grad: {unknown(side, name, known)}")
    return request
