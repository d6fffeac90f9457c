"""What Paddle's source says of an XPU. None is at hand, so small tables stand in for its build."""

import enum
import os

import numpy as np
import pytest

from pytest_opverify.backends.paddle import PaddleBackend
from pytest_opverify.core.backend import Place

XPUVersion = enum.IntEnum("XPUVersion", "XPU1 XPU2 XPU3", start=0)
BOTH = ["float16", "float32"]


def keys(layout="Undefined(AnyLayout)", dtypes=BOTH):
    return [f"(XPU, {layout}, {dtype})" for dtype in dtypes]


KERNELS = {
    **dict.fromkeys(["add", "add_grad", "sum_grad", "relu", "exp", "contiguous"], keys()),
    "as_strided": keys("STRIDED"),
    "transpose": keys() + keys("STRIDED", [*BOTH, "int8"]),
}
# As the support lists do, this mixes the operators' old names with the kernels' new ones.
SUPPORT = {
    "elementwise_add": "FP32 FP16",
    "elementwise_add_grad": "FP32 FP16",
    "reduce_sum_grad": "FP32 FP64",
    "relu": "FP32 RAW",
    "transpose2": "FP32",
}


@pytest.fixture
def xpu(paddle, monkeypatch):
    """Makes a place. The device with index 0 is an XPU3, and that with index 1 an XPU2."""
    core, backend = paddle.base.core, PaddleBackend()
    backend.load()

    def op_list(version):
        most = None if version == XPUVersion.XPU3 else 1
        return {
            name: [getattr(core.VarDesc.VarType, dtype) for dtype in dtypes.split()[:most]]
            for name, dtypes in SUPPORT.items()
        }

    for name, value in {
        "XPUVersion": XPUVersion,
        "is_compiled_with_xpu": lambda: True,
        "get_xpu_device_version": lambda index: XPUVersion(2 - index),
        "get_xpu_device_op_list": op_list,
        "_get_registered_phi_kernels": lambda kind: KERNELS,
    }.items():
        monkeypatch.setattr(core, name, value, raising=False)
    return lambda index=0, tf32=False: Place("paddle", "xpu", index, None, backend, tf32)


def test_a_kernel_has_the_dtypes_that_are_compiled_and_listed(xpu):
    backend = xpu()._backend
    assert backend.registered_kernels(xpu()) == {
        **dict.fromkeys(("add", "add_grad", "contiguous", "as_strided"), BOTH),
        **{name: ["float32"] for name in ("sum_grad", "relu", "transpose")},
        "exp": [],
    }
    for name in ("add_grad", "elementwise_add_grad"):
        assert [backend.registry.dtypes(name, xpu(i)) for i in (0, 1)] == [BOTH, ["float32"]]


def test_views_need_no_entry_in_the_support_list(paddle, xpu):
    def view(dtype):
        flat = paddle.to_tensor(np.arange(4).astype(dtype), place="cpu")
        return xpu()._backend.view(flat, (2,), (2,), 0, xpu())

    assert view("float32").tolist() == [0, 2]
    assert view("int32") is None


THEIRS = {"FC_INT16", "FC_FLOAT16", "CONV_TF32", "CONV_INT16"}
FULL = {"FC_FLOAT", "FC_LOCAL_INT16"}


@pytest.mark.parametrize(
    ("dtype", "index", "tf32", "expected"),
    [
        ("float32", 0, False, FULL),
        ("float32", 0, True, {"FC_TF32"}),
        ("float32", 1, True, FULL),
        ("float16", 0, False, THEIRS),
    ],
)
def test_precision(xpu, monkeypatch, dtype, index, tf32, expected):
    from pytest_opverify.backends.paddle import state
    from pytest_opverify.core.case import Case
    from pytest_opverify.core.run import CaseRun

    def chosen():
        names = [name.partition("XPU_PADDLE_")[2] for name in os.environ]
        return {name for name in names if name.startswith(("FC_", "CONV_"))}

    for name in THEIRS:
        monkeypatch.setenv(f"XPU_PADDLE_{name}", "1")
    place, before = xpu(index, tf32), chosen()
    with CaseRun(Case("matmul", dtype=np.dtype(dtype), place=place)).in_force():
        with state.isolated(place):
            assert chosen() == expected
        assert chosen() == before
