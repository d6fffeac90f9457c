"""The `check_*` switches of a check: which routes they ask for, and which cannot be had."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pytest_opverify.backends.paddle import tensors
from pytest_opverify.checks.failure import exhibits_of, failure
from pytest_opverify.core.errors import UsageError, WrongPlaceError, describe, unknown
from pytest_opverify.legacy.call import Call
from pytest_opverify.legacy.ledger import NoKernel, OpTestRun, lack_in
from pytest_opverify.legacy.python_api import ByFunction, Decomposition, Signature, signature_of
from pytest_opverify.legacy.routes import STATIC, BySlots, Route

__tracebackhide__ = True

_BY_POSITION = ("check_dygraph", "check_prim", "check_prim_pir")
_RENAMED = {"check_eager": "check_dygraph", "check_new_ir": "check_pir"}
_BEYOND_US = {
    "check_cinn": "this harness does not compile with CINN",
    "check_auto_parallel": "this harness starts no distributed run",
}
_KNOWN = (
    *(*_BY_POSITION, *_RENAMED, *_BEYOND_US),
    *("check_pir", "check_pir_onednn", "check_symbol_infer", "only_check_prim"),
    *("inplace_atol", "numeric_place", "parallel"),
)


class Switches:
    def __init__(
        self, test: Any, call: Call, by_position: Sequence[Any], by_name: Mapping[str, Any]
    ) -> None:
        for name in (name for name in by_name if name not in _KNOWN):
            raise TypeError(
                unknown("keyword", name, _KNOWN, "The check's own are in its signature.")
            )
        self._test, self._call = test, call
        self._given = {**dict(zip(_BY_POSITION, by_position, strict=False)), **by_name}
        for old, new in _RENAMED.items():
            if self._given.get(old):
                self._given[new] = True

    def _is_on(self, name: str, default: bool = False) -> bool:
        return bool(self._given.get(name, default))

    @functools.cached_property
    def witness(self) -> Route:
        """The quickest route, on which the CPU serves as a reference."""
        if self._call.operator is not None:
            return BySlots(self._call.operator)
        return self._function("python_api")

    def routes(self, entry: OpTestRun) -> list[Route]:
        """Those whose results are held to the test's expected values."""
        for name, why in _BEYOND_US.items():
            if self._is_on(name):
                entry.unhonoured.add(f"{name}: {why}")
        if self._is_on("only_check_prim"):
            return []
        return [route for route in self._routes(entry) if route.mode in entry.modes]

    def _routes(self, entry: OpTestRun) -> Iterator[Route]:
        test, operator = self._test, self._call.operator
        if operator is not None:
            yield BySlots(operator)
            yield BySlots(operator, "program", STATIC)
        if self._is_on("check_pir_onednn"):
            if operator is None or entry.place.kind != "cpu":
                entry.unhonoured.add("check_pir_onednn: it needs the CPU and an OpProto")
            else:
                yield BySlots(operator, "translated program", STATIC, is_translated=True)
        has_api = getattr(test, "python_api", None) is not None
        is_usual = has_api and test._calls_its_api()
        is_due = operator is None or self._is_on("check_dygraph", is_usual)
        if is_due and self._can_call("check_dygraph", "python_api", entry):
            yield self._function("python_api")
        if self._is_on("check_pir") and self._can_call("check_pir", "python_api", entry):
            infers = self._is_on("check_symbol_infer")
            knows = infers and not self._call.has_sizes
            yield self._function(
                "python_api", name="PIR", mode=STATIC, infers_symbols=infers, knows_shapes=knows
            )

    def decompositions(self, entry: OpTestRun, of_gradient: bool) -> Iterator[ByFunction]:
        """Each is held to the same function in dygraph, as it is before decomposition."""
        test = self._test

        def allows(what: str) -> bool:
            return bool(getattr(test, f"enable_{what}", True))

        for switch in filter(self._is_on, ("check_prim", "check_prim_pir")):
            if not self._can_call(switch, "public_python_api", entry):
                continue
            # A "prim" operator is a primitive itself, and only its gradient is made of others.
            is_composite = getattr(test, "prim_op_type", None) == "comp"
            halves = Decomposition(
                is_composite and allows("fw_comp"), of_gradient and allows("rev_comp")
            )
            if not (halves.forward or halves.backward):
                continue
            plain = self._function("public_python_api", decomposition=halves, is_public=True)
            is_old = switch == "check_prim"
            found = []
            if allows("check_static_comp") or allows("check_jit_comp"):
                name = "prim program" if is_old else "prim PIR"
                found.append(dataclasses.replace(plain, name=name, mode=STATIC, is_old_ir=is_old))
            if is_old and not is_composite and allows("check_eager_comp"):
                found.append(dataclasses.replace(plain, name="prim dygraph"))
            yield from (route for route in found if route.mode in entry.modes)

    def _can_call(self, switch: str, attribute: str, entry: OpTestRun) -> bool:
        if getattr(self._test, attribute, None) is None:
            why = f"the test has no {attribute}"
        elif self._signature is None:
            why = "Paddle has no signature for the kernel, by which to call the function"
        elif self._call.inputs.lods and switch != "check_dygraph":
            why = "a static function takes no LoD"
        else:
            return True
        entry.unhonoured.add(f"{switch}: {why}")
        return False

    @functools.cached_property
    def _signature(self) -> Signature | None:
        return signature_of(self._call)

    def _function(self, attribute: str, **options: Any) -> ByFunction:
        assert self._signature is not None
        outputs = getattr(self._test, "python_out_sig", self._signature.outputs)
        signature = dataclasses.replace(self._signature, outputs=outputs)
        return ByFunction(getattr(self._test, attribute), signature, **options)


@contextlib.contextmanager
def taking(route: Route, entry: OpTestRun) -> Iterator[None]:
    """Puts the route on record, and in the message of what goes wrong on it."""
    try:
        with tensors.misdeclarations() as faults:
            yield
        # Only here does the old harness hold a program to its shapes.
        if faults and isinstance(route, ByFunction) and route.knows_shapes:
            raise faults[0]
    except (NoKernel, WrongPlaceError, UsageError):
        raise
    except Exception as error:
        if isinstance(route, ByFunction) and route.is_old_ir and _ONLY_IN_PIR in str(error):
            entry.unhonoured.add(
                "check_prim: in this Paddle the function has no form in the old IR"
            )
            return
        if isinstance(error, AttributeError) and _NATIVE_MODULE.match(str(error)):
            entry.overlook(f"python_api calls a function that this Paddle lacks.\n{error}")
            return
        # A test may expect Paddle's own error, which the first route raises as it is.
        if (isinstance(route, BySlots) and route.mode == entry.modes[0]) or lack_in(
            error, entry.case, entry.place
        ):
            raise
        text = str(error) if isinstance(error, AssertionError) else describe(error)
        text = text.removeprefix(f"{entry.case.title}: ")
        heading = f"{entry.case.title}, on the route {_LONG_NAMES.get(route.name, route.name)!r}"
        raise failure(f"{heading}: {text}", *exhibits_of(error)) from error
    entry.routes.add(route.name)
    for fault in faults[:1]:
        entry.overlook(f"a static program declares another shape or dtype than it gives.\n{fault}")


_NATIVE_MODULE = re.compile(r"module 'paddle\.(base\.libpaddle|_C_ops|_legacy_C_ops)")
_ONLY_IN_PIR = "Value, but got Variable"
_LONG_NAMES = {"dygraph": "python_api in dygraph", "PIR": "python_api in PIR"}
