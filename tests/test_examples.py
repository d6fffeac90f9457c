"""The examples pass on the real operators, and fail on wrong ones."""

import importlib.util
import shutil

import pytest


@pytest.fixture
def examples(project, root):
    shutil.copytree(root / "examples", project.pytester.path, dirs_exist_ok=True)
    # Triton is imported once per process, before or after its interpreter is chosen.
    return project.ini("addopts = --ignore-glob=*/test_triton.py")


@pytest.fixture
def cpu_only(paddle):
    if paddle.is_compiled_with_cuda() or paddle.is_compiled_with_xpu():
        pytest.skip("needs a CPU build of Paddle")


def test_without_frameworks_the_numpy_cases_run_and_the_rest_say_why(examples):
    run = examples.without_frameworks().spawn()
    assert run.code == 0
    assert "softmax numpy cpu verified float16 float32 float64" in run.summary
    assert any(line.endswith("not run (paddle is not installed)") for line in run.summary)


@pytest.mark.usefixtures("cpu_only")
def test_they_pass_on_the_cpu_and_say_why_not_elsewhere(examples):
    run = examples.run("--op-backend=paddle")
    assert run.code == 0
    assert all(" cpu verified " in line for line in run.summary[1:-3]), run.summary
    assert run.summary[-3].startswith("gpu:") and "no CUDA support" in run.summary[-3]
    assert run.summary[-2].startswith("xpu:") and "no XPU support" in run.summary[-2]


@pytest.mark.usefixtures("paddle", "torch", "jax")
def test_one_function_is_verified_on_every_framework(examples):
    run = examples.run("test_every_backend.py::test_tanh", "--op-place=cpu")
    assert run.rows == {
        f"tanh {backend} cpu": "verified float32 float64"
        for backend in ("numpy", "paddle", "torch", "jax")
    }


@pytest.mark.usefixtures("paddle", "torch", "jax", "onnxruntime")
def test_no_framework_fails_a_right_kernel_when_warnings_are_errors(examples):
    run = examples.spawn("test_every_backend.py", "--op-place=cpu", "--op-dtype=float32", "-Werror")
    assert (run.code, run.summary[-1]) == (0, "cases: 16 verified"), run.text


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_the_opencl_backend_keeps_the_contract_and_catches_a_wrong_kernel(examples, monkeypatch):
    pytest.importorskip("pyopencl")
    monkeypatch.chdir("opencl")
    run = examples.spawn(".", "--op-place=opencl")
    if "there is no OpenCL driver" in run.text:
        pytest.skip("an OpenCL driver is not installed")
    assert run.rows["axpy pyopencl opencl"].startswith("verified int32 int64 ")
    assert run.header == run.devices and run.header[0].startswith("opencl is ")
    contract = examples.spawn("--pyargs", "pytest_opverify.contract", "--op-backend=pyopencl")
    assert contract.code == 0 and len(contract.having("passed")) > 40, contract.text

    edit(examples.pytester.path / "opencl/test_axpy.py", "+ y[i]", "+ y[i / 2 * 2]")
    wrong = examples.spawn(".", "-k", "1000")
    assert set(wrong.outcomes.values()) == {"failed"} and "differs in" in wrong.text


C_FAULTS = {
    "tail": ("i < columns; i++) total", "i < columns / 8 * 8; i++) total"),
    "gradient": ("(dy[i] - mean)", "dy[i]"),
    "overflow": ("expf(x[i] - largest)", "expf(x[i])"),
}


@pytest.mark.skipif(not shutil.which("cc"), reason="a C compiler (cc) is not installed")
@pytest.mark.parametrize("fault", [None, *C_FAULTS])
def test_the_ctypes_example_catches_a_wrong_kernel(examples, fault):
    if fault:
        edit(examples.path / "rows.c", *C_FAULTS[fault])
    run = examples.run("test_ctypes.py")
    assert run.rows == {"row_softmax numpy cpu": f"{'FAILED' if fault else 'verified'} float32"}
    assert ("E       AssertionError: row_softmax on" in run.text) == bool(fault)


def test_without_a_compiler_the_ctypes_example_says_so(examples, monkeypatch):
    monkeypatch.setenv("PATH", str(examples.path))
    assert "a C compiler (cc) is not installed" in examples.run("test_ctypes.py", "-rs").text


@pytest.mark.usefixtures("torch")
def test_the_triton_example_catches_a_wrong_mask(examples):
    if not importlib.util.find_spec("triton"):
        pytest.skip("triton is not installed")
    edit(examples.pytester.path / "test_triton.py", 'other=-float("inf")', "other=0.0")
    run = examples.spawn("test_triton.py", "--op-dtype=float32")
    outcomes = {name.rpartition("-")[2]: outcome for name, outcome in run.outcomes.items()}
    assert outcomes == {"1]": "passed", "128]": "passed", "1000]": "failed"}, run.text


@pytest.mark.usefixtures("cpu_only")
def test_xpu_without_the_hardware(examples):
    absent = examples.run("--op-backend=paddle", "--op-place=xpu")
    assert absent.code == 1
    assert "this Paddle build has no XPU support" in absent.summary[-3]
    assert "test_meshgrid[paddle-xpu-float32-sizes0]" in absent.having("skipped")

    redirected = examples.run("--op-backend=paddle", "--op-place=xpu", "--op-redirect=xpu=cpu")
    redirected.assert_green(len(absent.ids))
    assert redirected.summary[-1].startswith("cases: 0 verified")


@pytest.mark.usefixtures("paddle")
@pytest.mark.parametrize("seed", range(1, 4))
def test_they_pass_with_other_seeds(examples, seed):
    # In a new process, since Triton's interpreter must be chosen before anything imports Triton.
    assert examples.spawn("--op-place=cpu", "--op-mode=eager,static", f"--op-seed={seed}").code == 0


# Each fault is one that the old style of test lets through, or a close relative.
API_FAULTS = {
    "test_add.py::test_add": ("add", "lambda x, y: real(x, y)[..., :1]"),
    "test_meshgrid.py": ("meshgrid", "lambda *xs: [y.flip(0) for y in real(*xs)]"),
    "test_assign_value.py::test_assign": ("assign", "paddle.zeros_like"),
}
SLOT_FAULTS = {
    "test_add.py::test_add_by_slots": "scope[out] = scope['x']",
    "test_assign_value.py::test_assign_value": "scope[out] = np.zeros_like(scope[out])",
    "test_tensor_array.py::test_concatenate": "scope[out] = np.concatenate(scope['steps'][::-1])",
    "test_where_index.py::test_where_index": "scope[out] = scope[out][::-1]",
    "test_where_index.py::test_all_false": "scope[out] = scope[out].reshape(0)",
}


def assert_all_fail(examples, test):
    run = examples.run(test, "--op-place=cpu", "--op-backend=paddle")
    assert set(run.outcomes.values()) == {"failed"}, run.text
    assert run.text.count("E       AssertionError: ") == len(run.ids), run.text


@pytest.mark.parametrize("test", API_FAULTS)
def test_a_wrong_api_kernel_fails(paddle, examples, monkeypatch, test):
    name, source = API_FAULTS[test]
    monkeypatch.setattr(
        paddle, name, eval(source, {"real": getattr(paddle, name), "paddle": paddle})
    )
    assert_all_fail(examples, test)


@pytest.mark.usefixtures("paddle")
@pytest.mark.parametrize("test", SLOT_FAULTS)
def test_a_wrong_registry_kernel_fails(examples, test):
    examples.conftest(
        f"""
        import numpy as np
        import pytest
        from pytest_opverify.backends.paddle.operator import RegistryOperator

        real = RegistryOperator.run

        def wrong(self, scope, mode, inputs, outputs, attrs):
            real(self, scope, mode, inputs, outputs, attrs)
            out = outputs["Out"]
            {SLOT_FAULTS[test]}

        @pytest.fixture(autouse=True)
        def fault(monkeypatch):
            monkeypatch.setattr(RegistryOperator, "run", wrong)
        """
    )
    assert_all_fail(examples, test)
