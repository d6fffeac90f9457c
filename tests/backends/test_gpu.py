"""What only a real NVIDIA GPU shows: TF32, side streams and the card's name."""

import shutil
import subprocess
import textwrap

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")


@pytest.fixture(scope="module")
def card():
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    name, capability = subprocess.check_output(query, text=True).splitlines()[0].split(", ")
    return name, float(capability)


def run_on_gpu(project, backend, source, *args):
    project.write(
        f"pytestmark = op_case(backends={backend!r}, dtypes='float32')\n{textwrap.dedent(source)}"
    )
    if f"{backend} has no gpu here" in project.spawn("--op-place=gpu", "--setup-plan", "-rs").text:
        pytest.skip(f"{backend} has no gpu here")
    return project.spawn("--op-place=gpu", *args)


@pytest.fixture(params=["numpy", "torch", "jax"])
def backend(request):
    pytest.importorskip("cupy" if request.param == "numpy" else request.param)
    return request.param


def test_tf32_is_off_unless_the_case_asks(real_project, backend, card, monkeypatch):
    if card[1] < 8:
        pytest.skip("this GPU has no TF32")
    monkeypatch.setenv("CUPY_TF32", "1")
    if backend == "torch":
        real_project.conftest("import torch; torch.set_float32_matmul_precision('high')")
    run = run_on_gpu(
        real_project,
        backend,
        """
        @op_case("matmul", ref=np.matmul, atol=1e-4, modes="all", allow_tf32=True)
        def test_on(op, gen): op.check(gen((256, 256)), gen((256, 256)))

        @op_case("matmul", ref=np.matmul, atol=1e-4, modes="all")
        def test_off(op, gen): op.check(gen((256, 256)), gen((256, 256)))
        """,
    )
    assert {(name.partition("[")[0], outcome) for name, outcome in run.outcomes.items()} == {
        ("test_on", "failed"),
        ("test_off", "passed"),
    }, run.text
    assert "differs in" in run.text
    assert run.header == run.devices and run.header[0].startswith(f"gpu is {card[0]}")


def test_no_tolerance_is_needed_with_tf32_or_without(real_project, backend):
    source = """
        @op_case("matmul", ref=np.matmul, dtypes="float32, float16")
        @op_case(allow_tf32=True)
        def test_long(op, gen): op.check(gen((64, 4096)), gen((4096, 64)))

        @op_case("tanh", ref=np.tanh)
        def test_edges(op, gen): op.explore(gen((4, 64)), skip="subnormals")
        """
    run_on_gpu(real_project, backend, source).assert_green(4)


def test_torch_convolves_in_float32(real_project, torch):
    source = """
        @op_case("conv2d", atol=2e-4)
        def test_against_the_cpu(op, gen): op.check(gen((8, 64, 32, 32)), gen((64, 64, 3, 3)))
        """
    run_on_gpu(real_project, "torch", source).assert_green(1)


TO_THE_HOST = {
    "numpy": "lambda x: -x.get()",
    "torch": "lambda x: -x.cpu()",
    "jax": "lambda x: -jax.device_put(x, jax.devices('cpu')[0])",
}


def test_a_result_on_the_cpu_fails_or_says_fell_back(real_project, backend):
    source = f"""
        import {backend}

        @op_case({TO_THE_HOST[backend]}, ref=np.negative)
        def test_strict(op, gen): op.check(gen(9))

        @op_case({TO_THE_HOST[backend]}, ref=np.negative, allow_fallback=True)
        def test_allowed(op, gen): op.check(gen(9))
        """
    run = run_on_gpu(real_project, backend, source, "--op-place=gpu:99")
    assert run.rows == {
        f"strict {backend} gpu": "FAILED float32",
        f"allowed {backend} gpu": "fell back float32",
    }
    assert "so there is no gpu:99" in run.text


SIDE_STREAMS = {
    "torch": """
        import torch

        def late(x, joins):
            out = torch.zeros_like(x)
            torch.neg(x, out=torch.empty_like(x))  # Loading a kernel would wait for the device.
            torch.cuda.synchronize()
            with torch.cuda.stream(side := torch.cuda.Stream()):
                torch.cuda._sleep(10**9)
                torch.neg(x, out=out)
            if joins:
                torch.cuda.current_stream().wait_stream(side)
            return out
        """,
    "numpy": """
        import cupy

        slow = cupy.ElementwiseKernel(
            "T x", "T y", "long long t = clock64(); while (clock64() - t < 1e9); y = -x", "slow"
        )

        def late(x, joins):
            out = cupy.zeros_like(x)
            cupy.cuda.Device().synchronize()
            late.stream = cupy.cuda.Stream(non_blocking=True)
            with late.stream:
                slow(x, out)
            if joins:
                cupy.cuda.get_current_stream().wait_event(late.stream.record())
            return out
        """,
}


@pytest.mark.parametrize("backend", SIDE_STREAMS, indirect=True)
def test_a_kernel_must_join_its_side_stream(real_project, backend):
    test = """
        @op_case(late, ref=lambda x, joins: -x)
        @pytest.mark.parametrize("joins", [True, False])
        def test_a(op, gen, joins): op.check(gen(9), joins)
        """
    run = run_on_gpu(real_project, backend, SIDE_STREAMS[backend] + test)
    assert list(run.outcomes.values()) == ["passed", "failed"], run.text
    assert "another stream was still writing to it" in run.text


def test_hand_written_cupy_kernels(real_project):
    pytest.importorskip("cupy")
    source = """
        import cupy

        right = cupy.ElementwiseKernel("T x, T y", "T z", "z = x * y", "right")
        wrong = cupy.ElementwiseKernel("T x, T y", "T z", "z = i < 992 ? x * y : x", "wrong")

        @op_case(right, ref=np.multiply, dtypes="float16, int64")
        @op_case(wrong, ref=np.multiply, dtypes="float16, int64")
        def test_a(op, gen): op.check(gen(1000), gen(1000))
        """
    run = run_on_gpu(real_project, "numpy", source, "--op-place=cpu")
    assert run.rows == {
        "right numpy gpu": "verified int64 float16",
        "wrong numpy gpu": "FAILED int64 float16",
    }
    assert "it is a CuPy function, which runs on gpu and not on cpu" in run.text


@pytest.mark.usefixtures("onnxruntime")
def test_the_driver_names_the_card_for_onnx_runtime(card):
    from pytest_opverify.backends.onnxruntime.providers import nvidia_gpus

    assert card[0] in nvidia_gpus()
