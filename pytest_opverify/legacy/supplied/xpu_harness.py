"""`op_test_xpu`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.names import PlaceName
from pytest_opverify.legacy import describing
from pytest_opverify.legacy.ledger import current_ledger
from pytest_opverify.legacy.suite import current_suite
from pytest_opverify.legacy.supplied.op_test_class import OpTest
from pytest_opverify.legacy.supplied.xpu_classes import supported_dtypes

__all__ = ["OpTest", "XPUOpTest"]
__tracebackhide__ = True


class XPUOpTest(OpTest):
    use_xpu = True
    use_mkldnn = False
    epsilon_xpu2xpu = 1e-8
    _compares_with_the_cpu = True
    _bound_for_halves = 0.1

    def check_output(self, atol: float = 1e-3, *args: Any, **options: Any) -> None:
        super().check_output(atol, *args, **options)

    def check_output_with_place(
        self, place: Any, atol: float = 1e-3, rtol: float = 1e-5, *args: Any, **options: Any
    ) -> tuple[list[Any], list[str]] | None:
        return super().check_output_with_place(place, atol, rtol, *args, **options)

    def get_grad_with_place(
        self,
        place: Any,
        inputs_to_check: Collection[str],
        output_names: Collection[str],
        no_grad_set: Collection[str] | None = None,
        *unused: Any,
        user_defined_grad_outputs: Any = None,
        **options: Any,
    ) -> list[Array]:
        return self._get_gradient(
            inputs_to_check, place, output_names, no_grad_set, user_defined_grad_outputs
        )

    def _get_places(self) -> list[Any]:
        if current_ledger().declared is not None:
            return super()._get_places()
        asked = [name for name in current_suite().selection.places.values if name.kind == "xpu"]
        return current_ledger().present(asked or [PlaceName("xpu")])

    @classmethod
    def _complete_op_case(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = super()._complete_op_case({"places": "xpu"} | options)
        name = options.get("op")
        if not isinstance(name, str) or options["places"] != "xpu":
            return options
        # As under `create_test_class`. An operator of the XPU alone is missing from other builds.
        if "dtypes" not in options or not describing.is_known(name):
            return options | {"dtypes": supported_dtypes(name.removeprefix("registry."))}
        return options
