"""`OpTestMeta`, the first harness: a class sets `type`, `inputs`, `attrs` and `outputs`."""

from __future__ import annotations

from typing import Any

from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.tolerance import Tolerance
from pytest_opverify.legacy.checking import places_of, subject_of
from pytest_opverify.legacy.outputs import OutputCheck
from pytest_opverify.legacy.supplied.op_test_class import OpTest

__tracebackhide__ = True

# That of `numpy.allclose`.
_TOLERANCE = Tolerance(1e-5, 1e-8)


class OpTestMeta(type):
    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        OpTestMeta._add_test(cls)

    @staticmethod
    def _add_test(owner: Any) -> None:
        owner.test_all = test_all
        owner._complete_op_case = OpTest.__dict__["_complete_op_case"]


def test_all(self: Any) -> None:
    test = OpTest()
    test.op_type = self.type
    vars(test).update((name, getattr(self, name, {})) for name in ("inputs", "outputs", "attrs"))
    subject = subject_of(test)
    call = subject.call
    for slot in call.operator.outputs:
        if slot.required and slot.name not in call.outputs.binding:
            raise UsageError(
                f"{self.type}: self.outputs lacks the expected value of {slot.name!r}."
            )
    check = OutputCheck(call, subject.outputs(), lambda *_: _TOLERANCE, broadcasts=True)
    for place in places_of(test):
        subject.check(place, check)
