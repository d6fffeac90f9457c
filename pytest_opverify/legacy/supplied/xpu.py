"""`op_test_xpu` and `get_test_cover_info`.

`create_test_class` makes classes that are marked with `op_case`.
"""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
import sys
import unittest
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import paddle

from pytest_opverify.backends.paddle import tensors
from pytest_opverify.core.case import Case, Obstacle
from pytest_opverify.core.dtypes import NUMPY_NAMES, Array, parse_dtype
from pytest_opverify.core.names import PlaceName
from pytest_opverify.core.oracle import Oracle
from pytest_opverify.legacy import checking, tree
from pytest_opverify.legacy.ledger import current_ledger, open_ledger
from pytest_opverify.legacy.places import xpu_version
from pytest_opverify.legacy.suite import BACKEND, current_suite
from pytest_opverify.legacy.supplied.op_test_class import OpTest
from pytest_opverify.plugin.expansion import BackendCases, Spec
from pytest_opverify.plugin.marker import op_case
from pytest_opverify.plugin.options import Filter

__tracebackhide__ = True


__all__ = [
    *("OpTest", "XPUOpTest", "XPUOpTestWrapper", "check_run_big_shape_test", "create_test_class"),
    *("get_version_str", "get_xpu_op_support_types", "is_empty_grad_op_type", "xpu_version"),
    *("type_dict_paddle_to_numpy", "type_dict_paddle_to_str"),
    *("type_dict_str_to_numpy", "type_dict_str_to_paddle"),
]

type_dict_str_to_numpy: dict[str, Any] = {
    **{name: np.dtype(name).type for name in NUMPY_NAMES if not re.match("uint[136]", name)},
    "bfloat16": np.uint16,
}
type_dict_str_to_paddle = {name: tensors.var_type(name) for name in type_dict_str_to_numpy}
type_dict_paddle_to_str = {
    spelled(name): name
    for name in type_dict_str_to_numpy
    for spelled in (tensors.var_type, tensors.data_type)
}
type_dict_paddle_to_numpy = {
    dtype: type_dict_str_to_numpy[name] for dtype, name in type_dict_paddle_to_str.items()
}


class XPUOpTestWrapper:
    op_name: str


def get_version_str(xpu_version: Any) -> str:
    return str(xpu_version.name).lower()


_LEFT_OUT = {
    "DEVICE_TYPE": "xpu1_float64",
    "OP_TYPE": """
        c_embedding_float32 c_sync_calc_stream_float32 c_sync_comm_stream_float32 grad_add_float32
        lamb_float16 lars_momentum_float32 reshape2_bool reshape2_grad_bool
    """,
}
"""The defaults of Paddle's `get_test_cover_info`, for a project that has none of its own."""


def _white_list_of(op_name: str, dtype: str) -> str:
    """The list or the environment variable that leaves the operator out in this dtype, if any."""
    device = get_version_str(xpu_version())
    entries = {
        "OP": op_name,
        "TYPE": dtype,
        "OP_TYPE": f"{op_name}_{dtype}",
        "DEVICE_TYPE": f"{device}_{dtype}",
        "DEVICE_OP": f"{device}_{op_name}",
        "DEVICE_OP_TYPE": f"{device}_{op_name}_{dtype}",
    }
    own = [path for path in current_suite().replaced if path.stem == "get_test_cover_info"]
    for kind, entry in entries.items():
        variable = f"XPU_TEST_{kind}_WHITE_LIST"
        if entry in os.environ.get(variable, "").replace(",", " ").split():
            return variable
        listed = tree.lists_in(own[-1]).get(variable.lower()) if own else None
        if entry in (_LEFT_OUT.get(kind, "").split() if listed is None else listed):
            return variable.lower()
    return ""


def _dtypes(op_name: str, index: int = 0) -> list[str]:
    """Those that `op_case` would expand to. The CPU answers for an absent XPU."""
    suite = current_suite()
    if not checking.is_known(op_name):
        return _of_gradient(op_name)
    place = PlaceName("xpu", index or None)
    spec = Spec(checking.marker_name(op_name), "", Oracle(), None, (place,), None, None, None, None)
    everything = dict.fromkeys(("places", "dtypes", "modes"), Filter[Any](""))
    selection = dataclasses.replace(suite.selection, **everything)  # type: ignore[arg-type]
    cases = BackendCases(
        spec, selection, suite.installation, suite.hooks.pytest_opverify_dtypes
    ).cases()
    names = (case.dtype.name for case in cases if case.dtype is not None)
    # A test was written for the XPU's dtypes, and its data often suits no other.
    own = suite.case_at(place)
    has_xpu = own.place is not None and own.place.kind == "xpu"
    listed = tree.xpu_dtypes(suite.file, op_name) if suite.file and not has_xpu else None
    wanted = type_dict_str_to_numpy if listed is None else listed
    return [name for name in names if name in wanted]


def _of_gradient(op_name: str) -> list[str]:
    """A gradient operator has kernels, but is no operator that a test could name."""
    suite = current_suite()
    place = suite.case_at(PlaceName("xpu")).place or suite.case_at(PlaceName("cpu")).place
    kernel = paddle.base.core._get_phi_kernel_name(op_name)
    found = suite.registry.dtypes(kernel, place) if place and op_name.endswith("_grad") else None
    return [name for name in found or () if name in type_dict_str_to_numpy]


def supported_dtypes(op_name: str, index: int = 0) -> list[str]:
    return [dtype for dtype in _dtypes(op_name, index) if not _white_list_of(op_name, dtype)]


def get_xpu_op_support_types(op_name: str, dev_id: int = 0) -> list[str]:
    dtypes = supported_dtypes(op_name, dev_id)
    if not dtypes and open_ledger() is None:
        # A loop over it would make no test, and leave no trace.
        every = _dtypes(op_name, dev_id)
        why = f"all are on {_white_list_of(op_name, every[0])}" if every else "it has none"
        reason = f"get_xpu_op_support_types({op_name!r}) gives no dtype: {why}"
        _leave_skip(sys._getframe(1).f_globals, op_name, reason)
    return dtypes


def _leave_skip(namespace: dict[str, Any], op_name: str, reason: str) -> None:
    case = Case(op_name, BACKEND, "xpu", obstacle=Obstacle("empty", reason))
    suite = current_suite()
    name = "TestNoDtype_" + re.sub(r"\W", "_", op_name)
    members = {"test_it": lambda self: suite.skip(case), "__module__": namespace.get("__name__")}
    namespace[name] = type(name, (unittest.TestCase,), members)


def is_empty_grad_op_type(xpu_version: Any, op: str, test_type: str) -> bool:
    return test_type not in _of_gradient(f"{op}_grad")


def create_test_class(
    func_globals: dict[str, Any],
    test_class: Callable[[], Any],
    test_type: str,
    test_grad: bool = True,
    ignore_device_version: Collection[Any] = (),
    test_device_version: Collection[Any] = (),
) -> None:
    wrapper = test_class()
    inner = inspect.getmembers(wrapper, inspect.isclass)
    made: list[tuple[str, type, dict[str, Any]]] = [
        (name, base, {}) for name, base in inner if name != "__class__"
    ]
    if getattr(wrapper, "use_dynamic_create_class", False):
        base, dynamic = wrapper.dynamic_create_class()
        made += [(name, base, members) for name, members, *_ in dynamic]
    version = xpu_version()
    is_other = test_device_version and version not in test_device_version
    name = wrapper.op_name
    marker = op_case(
        checking.marker_name(name) if checking.is_known(name) else None,
        backends=BACKEND,
        places="xpu",
        dtypes=parse_dtype(test_type),
    )
    for inner_name, base, members in made:
        shared = {
            "__module__": func_globals.get("__name__", base.__module__),
            "in_type": type_dict_str_to_numpy[test_type],
            "in_type_str": test_type,
            "op_type_need_check_grad": True,
        }
        # pytest cannot select a class that has brackets in its name, as one made from a shape has.
        inner_name = inner_name.replace("[", "(").replace("]", ")")
        cls = type(f"{inner_name}_{test_type}", (base,), {**members, **shared})
        if version in ignore_device_version or is_other:
            cls = unittest.skip(f"the test is not for {version.name}")(cls)
        _keep_earlier(func_globals, cls)
        func_globals[cls.__name__] = marker(cls) if issubclass(cls, unittest.TestCase) else cls


def _keep_earlier(namespace: dict[str, Any], cls: type) -> None:
    """Two wrappers with inner classes of one name: the first one's tests have never run."""
    earlier: Any = namespace.get(cls.__name__)
    if hasattr(earlier, "op_type_need_check_grad") and earlier.__bases__ != cls.__bases__:
        name = f"{cls.__name__}_of_{earlier.__bases__[0].__qualname__.partition('.')[0]}"
        reason = f"a later {cls.__name__} has taken this class's name. Rename one of the two"
        namespace[name] = unittest.skip(reason)(
            type(name, (earlier,), {"__module__": cls.__module__})
        )


def check_run_big_shape_test() -> Callable[[Any], Any]:
    is_on = os.environ.get("FLAGS_xpu_big_shape_test") == "true"  # noqa: SIM112
    return unittest.skipUnless(is_on, "large shapes need FLAGS_xpu_big_shape_test=true")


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

    def _calls_its_api(self) -> bool:
        return False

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
        if "dtypes" not in options or not checking.is_known(name):
            return options | {"dtypes": supported_dtypes(name.removeprefix("registry."))}
        return options
