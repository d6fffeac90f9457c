"""The torch backend. Tests that are cases run on each of this machine's places."""

import functools

import ml_dtypes
import numpy as np
import pytest

from pytest_opverify import assert_close, op_case

torch = pytest.importorskip("torch")
on_torch = functools.partial(op_case, backends="torch", dtypes="float32")


@torch.library.custom_op("opverify_test::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor


scaled.register_fake(lambda x, factor: torch.empty_like(x))


@on_torch("opverify_test::scaled", ref=np.multiply, modes="all")
@on_torch("opverify_test.scaled", ref=np.multiply)
@on_torch("torch.ops.opverify_test.scaled.default", ref=np.multiply)
@on_torch("aten::mul.Scalar", ref=np.multiply)
@on_torch("torch.mul", ref=np.multiply)
def test_operators_by_name(op, gen):
    op.check(gen(5), np.float32(3))


@on_torch("softmax", dtypes="floating", ref=lambda x, dim: np.exp(x) / np.exp(x).sum(dim))
def test_attributes_and_half_precision(op, gen):
    op.check(gen(9), dim=0)


@on_torch("sort", ref=lambda x: (np.sort(x), np.argsort(x)))
def test_several_outputs(op, gen):
    op.check(gen(9))


@on_torch("arange", ref=np.arange, dtypes="float32, int64")
def test_a_factory_makes_its_tensor_on_the_place(op, dtype):
    op.check(5, dtype=dtype)


@op_case(
    backends="torch", dtypes=["float8_e4m3fn", "uint16", ml_dtypes.bfloat16], places="cpu, gpu"
)
def test_dtypes_that_numpys_bridge_lacks(place, gen, dtype):
    for x in (gen(()), gen((0, 2)), gen((2, 3)).T):
        assert str(place.tensor(x).dtype) == f"torch.{dtype}"
        assert_close(place.tensor(x), x, atol=0)


@on_torch("add")
def test_by_slots_with_a_stale_buffer(op, scope, gen):
    scope["x"], scope["y"], scope["sum"] = gen(3), gen(3), gen(0)
    op.run(scope, {"input": "x", "other": "y"}, {"out": "sum"}, {"alpha": 2})
    assert_close(scope["sum"], scope["x"] + 2 * scope["y"])


def tells_its_mode(x):
    return x + float(torch.compiler.is_compiling())


@on_torch(tells_its_mode, modes="compiled")
def test_compiled_means_compiled(op, gen):
    x = gen(3)
    op.check(x, expect=x + 1)


@on_torch(lambda x, n: x, modes="compiled", ref=lambda x, n: x, places="cpu")
def test_any_number_of_calls_compile(op, gen):
    for n in range(2, 12):
        op.check(gen(n), n)


def test_a_callable_of_torch_belongs_to_torch(project):
    project.write(
        """
        import torch

        class Mine(torch.nn.Module):
            def forward(self, x): return x.neg()

        @op_case(torch.neg)
        @op_case(torch.Tensor.negative)
        @op_case(torch.ops.aten.neg.default)
        @op_case(Mine())
        def test_a(op, gen):
            x = gen(3)
            op.check(x, expect=-x)
        """
    )
    run = project.run("--op-place=cpu", "--op-dtype=float32")
    run.assert_green(4)
    assert all("[torch-cpu" in name for name in run.ids)


def test_a_misspelt_custom_operator_gets_near_matches(project):
    project.write("@op_case('opverify_test::scalde', backends='torch')\ndef test_a(): pass")
    project.run().assert_refused("Did you mean 'opverify_test::scaled'")


def test_op_name_selects_a_custom_operator_by_its_own_name(project):
    project.write("@op_case('opverify_test::scaled', backends='torch')\ndef test_a(): pass")
    project.run("--op-name=scaled", "--op-place=cpu").assert_green(2)


def test_a_compiled_case_that_ran_eagerly_is_not_green(project):
    project.write(
        """
        import torch

        pytestmark = op_case(backends="torch", modes="compiled", places="cpu", dtypes="float32",
                             ref=np.negative)

        @op_case(torch.compiler.disable(lambda x: -x))
        def test_graph_break(op, gen): op.check(gen(3))

        @op_case(lambda x: -x)
        def test_switched_off(op, gen):
            with torch.compiler.set_stance("force_eager"):
                op.check(gen(3))

        def test_by_hand(place, gen):
            x = gen(3)
            assert_close(-place.tensor(x), -x)
        """
    )
    run = project.run()
    assert run.rows == {
        "graph_break torch compiled cpu": "FAILED float32",
        "switched_off torch compiled cpu": "FAILED float32",
        "by_hand torch compiled cpu": "unchecked float32",
    }
    assert "torch.compile ran the operator eagerly" in run.text


SETTINGS = """
import sys
import torch

def settings():
    found = [
        torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(), torch.empty(0).device, sys.float_info.min / 2,
        torch.backends.cudnn.benchmark, torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"), torch.backends.cuda.flash_sdp_enabled(),
        torch.is_anomaly_enabled(), torch.backends.mha.get_fastpath_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory, torch.backends.mkldnn.enabled,
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
    ]
    for read in (
        torch.get_float32_matmul_precision,
        lambda: torch.backends.cudnn.allow_tf32,
        lambda: torch.backends.cuda.matmul.fp32_precision,
        lambda: torch.backends.cudnn.conv.fp32_precision,
        lambda: torch.backends.mkldnn.matmul.fp32_precision,
    ):
        try:
            found.append(read())
        except (RuntimeError, AttributeError) as error:
            found.append(type(error))
    return found

def followers():
    # What each switch reads as when the global one changes.
    if not hasattr(torch.backends, "fp32_precision"):
        return []
    found, before = [], torch.backends.fp32_precision
    for value in ("ieee", "tf32", before):
        torch.backends.fp32_precision = value
        parts = (torch.backends.cudnn.conv, torch.backends.cuda.matmul, torch.backends.mkldnn.conv)
        found += [part.fp32_precision for part in parts]
    return found

BEFORE, FOLLOWERS = settings(), followers()
on_cpu = op_case(backends="torch", places="cpu", dtypes="float32")

@on_cpu
def test_off():
    assert torch.get_float32_matmul_precision() == "highest"
    assert not torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction

@op_case(backends="torch", places="cpu", dtypes="float32", allow_tf32=True)
def test_on():
    assert torch.backends.cuda.matmul.allow_tf32

@on_cpu
def test_changes_everything():
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_grad_enabled(False)
    torch.set_num_threads(torch.get_num_threads() + 1)
    torch.use_deterministic_algorithms(True)
    torch.set_flush_denormal(True)
    torch.set_float32_matmul_precision("medium")
    torch.backends.cudnn.benchmark = True
    torch.set_autocast_enabled("cpu", True)
    torch.set_autocast_dtype("cpu", torch.float16)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.set_anomaly_enabled(True)
    torch.backends.mha.set_fastpath_enabled(False)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.backends.mkldnn.enabled = False

def test_restored():
    assert settings() == BEFORE
    assert followers() == FOLLOWERS

@on_cpu
def test_changes_cudnn():
    torch.backends.cudnn.allow_tf32 = False

def test_cudnn_restored():
    assert settings() == BEFORE

def test_a_gpu_has_cudnn_set_too():
    from pytest_opverify.backends.torch.settings import set_for

    with set_for(torch.device("cuda"), allow_tf32=False):
        assert not torch.backends.cudnn.allow_tf32
    assert settings() == BEFORE
"""


@pytest.mark.parametrize(
    "users",
    [
        "pass",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.fp32_precision='tf32'",
    ],
)
def test_precision_is_set_and_every_setting_restored(project, users):
    project.conftest(f"import torch; {users}").write(SETTINGS).spawn().assert_green(7)


TRITON_DOT = """
import os
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def square(data):
    tile = data + 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)[None, :]
    tl.store(tile, tl.dot(tl.load(tile), tl.load(tile)))

def state():
    source = triton.compiler.ASTSource(square, {"data": "*fp32"})
    code = triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["ttir"]  # Needs no GPU.
    return "inputPrecision = tf32" in code, os.environ.get("TRITON_F32_DEFAULT")

BEFORE = state()
on_cpu = dict(backends="torch", places="cpu", dtypes="float32")

@op_case(**on_cpu)
def test_off(): assert state() == (False, "ieee")

@op_case(**on_cpu, allow_tf32=True)
def test_on(): assert state() == (True, None)

@op_case(**on_cpu)
def test_off_again(): assert state() == (False, "ieee")

def test_restored(): assert state() == BEFORE
"""


@pytest.mark.parametrize("users", ["", "triton.knobs.language.fp32_default = 'ieee'"])
def test_tritons_dot_is_compiled_in_the_precision_of_the_case(project, monkeypatch, users):
    pytest.importorskip("triton", minversion="3.5")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(project.path / "cache"))
    project.conftest(f"import triton; {users}").write(TRITON_DOT).spawn().assert_green(4)


COMPILED_BY_THE_USER = """
import threading
import torch

def faulty(graph, examples):
    is_wrong = any(getattr(x, "shape", None) == (12,) for x in examples)
    return lambda *args: [y * 1.5 if is_wrong else y for y in graph(*args)]

kernel = torch.compile(lambda x: x.tanh(), backend=faulty, dynamic=False)
marker = op_case(kernel, ref=np.tanh, backends="torch", places="cpu", dtypes="float32")

def test_uses_up_the_limit():
    for n in range(20, 30):
        kernel(torch.ones(n))

@marker
def test_late_shape(op, gen):
    for n in range(2, 13):
        op.check(gen(n))

@marker
def test_in_a_thread(op, gen):
    thread = threading.Thread(target=lambda: [op.check(gen(n)) for n in range(2, 13)])
    thread.start()
    thread.join()

@marker
def test_changes_the_compiler(op, gen):
    op.check(gen(3))
    torch._dynamo.config.suppress_errors = True
    torch.compiler.set_stance("force_eager")

def test_restored():
    assert not torch._dynamo.config.suppress_errors and torch._dynamo.config.cache_size_limit == 8
    assert torch.compile(lambda: torch.compiler.is_compiling(), backend="eager")()
"""


def test_a_kernel_that_the_user_compiles_stays_compiled(project):
    run = project.write(COMPILED_BY_THE_USER).spawn()
    assert list(run.outcomes.values()) == ["passed", "failed", "failed", "passed", "passed"]
    assert run.text.count("output differs in 12 of 12") >= 2 and "torch.__trace" not in run.text
