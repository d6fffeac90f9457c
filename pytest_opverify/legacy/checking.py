"""The steps that the checks of an `OpTest` share.

They are no methods, since the old tests are free to define a `_check` or a `_read` of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from paddle.base import core

from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.dtypes import DType
from pytest_opverify.core.errors import UsageError, unknown
from pytest_opverify.legacy import describing
from pytest_opverify.legacy.call import Call
from pytest_opverify.legacy.gradients import Request
from pytest_opverify.legacy.ledger import Entry, current_ledger

__tracebackhide__ = True

T = TypeVar("T")

# They choose among Paddle's ways to reach a kernel, or tune the checks of those ways.
_ROUTES = (
    *("check_dygraph", "check_eager", "check_pir", "check_new_ir", "check_pir_onednn"),
    *("check_prim", "check_prim_pir", "only_check_prim", "check_cinn", "check_auto_parallel"),
    *("check_symbol_infer", "inplace_atol", "numeric_place", "parallel"),
)


@dataclass(frozen=True)
class Subject:
    """What a test's attributes say at the time of one check."""

    call: Call
    dtype: DType
    names: list[str]
    """Those of the operator: today's, the test's, and its kernel's."""

    def check(self, place: Any, check: Callable[[Entry], T]) -> T | None:
        ledger = current_ledger()

        def noting(entry: Entry) -> T:
            for problem in self.call.overlooked:
                entry.overlook(problem)
            if ledger.declared is not None and ledger.declared.dtype != self.dtype:
                entry.overlook(
                    f"its data has another dtype than its id says.\nIt has {self.dtype}, not "
                    f"{ledger.declared.dtype}. Make the data with self.in_type."
                )
            return self._on_record(check, entry)

        return ledger.check(place, self.names, self.dtype, noting)

    def compute(self, place: Any, run: Callable[[Entry], T]) -> T:
        return current_ledger().compute(
            place, self.names, self.dtype, lambda entry: self._on_record(run, entry)
        )

    def _on_record(self, run: Callable[[Entry], T], entry: Entry) -> T:
        entry.last_call = Arguments((), {**self.call.inputs.values, **self.call.attrs})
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


def subject_of(test: Any, routes: Collection[str] = ()) -> Subject:
    """`routes` are the keywords of a check that it has no use for."""
    for name in (name for name in routes if name not in _ROUTES):
        raise TypeError(unknown("keyword", name, _ROUTES, "The check's own are in its signature."))
    call = describing.call_of(test)
    name = call.operator.name
    names = [name, test.op_type, core._get_phi_kernel_name(name)]
    return Subject(call, describing.dtype_of(test, call), names)


def places_of(test: Any) -> list[Any]:
    places, ledger = list(test._get_places()), current_ledger()
    if not places:
        ledger.idle = ledger.idle or "nothing was compared: _get_places() gives no place"
    return places
