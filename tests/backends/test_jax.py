"""The jax backend. Tests that are cases run on each of this machine's places."""

import functools

import numpy as np
import pytest

from pytest_opverify import assert_close, op_case
from pytest_opverify.backends.jax import JaxBackend

jax = pytest.importorskip("jax")
on_jax = functools.partial(op_case, backends="jax", dtypes="float32", modes="all")


@on_jax("add", ref=np.add, dtypes="float64", atol=0, places="cpu, gpu")
def test_float64_is_real(op):
    op.check(np.array([1.0]), np.array([2.0**-40]))


@on_jax("negative", ref=np.negative, dtypes="int64")
def test_int64_is_real(op):
    op.check(np.array([2**53 + 1]))


@on_jax("sigmoid")
@on_jax("nn.sigmoid")
@on_jax("expit")
@on_jax("lax.logistic")
@on_jax("jax.scipy.special.expit")
def test_operators_by_name(op, gen):
    x = gen(5)
    op.check(x, expect=1 / (1 + np.exp(-x.astype(float))))


@on_jax("concatenate", ref=np.concatenate, dtypes="bfloat16, int8")
def test_lists_and_static_attributes(op, gen):
    op.check([gen((2, 3)), gen((2, 1))], axis=1)


@on_jax("arange", ref=np.arange)
def test_a_factory_makes_its_array_on_the_place(op, dtype):
    op.check(5, dtype=dtype)


@on_jax("clip")
def test_by_slots(op, scope, gen):
    scope["x"] = gen(9)
    op.run(scope, {"arr": "x"}, {"Out": "y"}, {"min": 0})
    assert_close(scope["y"], np.maximum(scope["x"], 0))


@on_jax(lambda x: x + isinstance(x, jax.core.Tracer), modes="compiled")
def test_compiled_means_compiled(op, gen):
    x = gen(3)
    with jax.disable_jit():
        op.check(x, expect=x + 1)


def test_a_jitted_function_belongs_to_jax_and_a_wrong_one_fails(project):
    project.write(
        """
        import jax

        @op_case(jax.jit(lambda x: -x.astype("float32").astype(x.dtype)), ref=np.negative)
        def test_rounds(op, gen): op.check(gen(9))
        """
    )
    assert project.run("--op-place=cpu").outcomes == {
        "test_rounds[jax-cpu-float32]": "passed",
        "test_rounds[jax-cpu-float64]": "failed",
    }


def test_settings_are_restored(project):
    project.write(
        """
        import jax

        BEFORE = dict(jax.config.values)
        on_cpu = op_case(backends="jax", places="cpu", dtypes="float32")

        @on_cpu
        def test_off():
            assert jax.config.jax_default_matmul_precision == "highest"
            jax.config.update("jax_debug_nans", True)
            jax.config.update("jax_enable_x64", True)

        @op_case(backends="jax", places="cpu", dtypes="float32", allow_tf32=True)
        def test_on():
            assert jax.config.jax_default_matmul_precision == "tensorfloat32"

        def test_restored():
            assert jax.numpy.ones(1).dtype == "float32"
            assert {name: jax.config.values[name] for name in BEFORE} == BEFORE
        """
    )
    project.run().assert_green(3)


@on_jax("argsort", ref=lambda x: np.argsort(x, kind="stable"))
def test_indices_may_be_int32(op, gen):
    x = gen(20)
    op.check(x)
    assert_close(op(x), np.argsort(x, kind="stable"))


@on_jax(jax.jit(lambda x: x * x, donate_argnums=0), ref=np.square)
def test_a_kernel_may_donate_its_input(op, gen):
    op.check_grad(gen((4, 8)))


@pytest.mark.parametrize("has_x64", [False, True])
def test_x64_is_the_projects_unless_the_dtype_needs_it(project, monkeypatch, has_x64):
    monkeypatch.setenv("JAX_ENABLE_X64", str(has_x64))
    project.write(
        """
        from concurrent.futures import ThreadPoolExecutor
        import jax.numpy as jnp

        def chirp(x): return x * (jnp.arange(len(x)) ** 2).astype(x.dtype)

        pytestmark = op_case(backends="jax", places="cpu", dtypes="float32, float64")

        @op_case(chirp, ref=lambda x: x * np.arange(len(x)) ** 2)
        def test_chirp(op, gen): op.check(gen(50001))

        @op_case("tanh", ref=jnp.tanh)
        def test_thread_and_a_reference_in_jax(op, gen):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(op.check_grad, gen(20)).result()

        @op_case(lambda x, n: x + (n > 0), ref=lambda x, n: x + (n > 0), dtypes="float32")
        def test_index(op, gen): op.check(gen(20), np.array([2**32]))
        """
    )
    run = project.spawn()
    failed = ["test_chirp[jax-cpu-float32]", "test_index[jax-cpu-float32]"] * (not has_x64)
    assert (run.having("failed"), len(run.having("passed"))) == (failed, 5 - len(failed))
    assert ("JAX would cut these int64 values to 32 bits" in run.text) != has_x64


def test_several_devices(project, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=2")
    project.write(
        """
        import jax

        pytestmark = op_case(backends="jax", dtypes="float32", ref=np.negative)

        @op_case("negative", modes="all")
        def test_there(op, gen, place):
            assert jax.numpy.ones(1).devices() == {jax.devices("cpu")[1]}
            op.check(gen(3))

        @op_case(lambda x: jax.device_put(-x, jax.devices("cpu")[0]))
        def test_elsewhere(op, gen): op.check(gen(3))
        """
    )
    run = project.spawn("--op-place=cpu:1,cpu:2")
    assert run.having("failed") == ["test_elsewhere[jax-cpu:1-float32]"]
    assert len(run.having("passed")) == 2
    assert "fell back: a result lies on" in run.text
    assert "JAX finds 2 cpu devices, so there is no cpu:2" in run.text


def test_a_driver_that_cannot_start_is_one_line_and_numpy_runs(project, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")
    project.write("@op_case('add', backends='numpy, jax', dtypes='int8')\ndef test_a(): pass")
    run = project.spawn("--op-place=cpu")
    assert (run.code, run.having("passed")) == (1, ["test_a[numpy-cpu-int8]"])
    assert sum("Unable to initialize backend 'tpu'" in line for line in run.summary) == 1


def test_compiled_programs_are_dropped_once_there_are_many(project, monkeypatch):
    monkeypatch.setattr("pytest_opverify.backends.jax.runtime._MOST_COMPILED", 5)
    monkeypatch.setattr("pytest_opverify.backends.jax.runtime._compiled", 0)
    project.write(
        """
        import jax

        TRACES = []
        kernel = jax.jit(lambda x: TRACES.append(x.shape) or -x)

        @op_case(kernel, ref=np.negative, places="cpu", dtypes="float32")
        @pytest.mark.parametrize("sizes, traces", [([1], 1), (range(1, 8), 7), ([1], 8)])
        def test_it(op, gen, sizes, traces):
            for size in sizes:
                op.check(gen(size))
            assert len(TRACES) == traces
        """
    )
    project.run().assert_green(3)


@on_jax(modes="eager")
def test_a_place_flushes_if_its_arithmetic_does(place):
    backend = JaxBackend()
    backend.load()
    halved = place.numpy(place.tensor(np.float32([2.0**-126])) / 2)
    assert backend.flushes_on(place) == (halved[0] == 0)


@pytest.mark.parametrize(
    ("name", "value", "found"),
    [("OTHER", "", "false"), ("XLA_PYTHON_CLIENT_MEM_FRACTION", ".2", None)],
)
def test_a_worker_preallocates_only_if_the_user_says_so(project, monkeypatch, name, value, found):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    monkeypatch.setenv("PYTEST_XDIST_WORKER", "gw0")
    monkeypatch.setenv(name, value)
    project.write(
        f"""
        import os

        AT_IMPORT = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE")

        def test_it(): assert AT_IMPORT == {found!r}
        """
    )
    project.spawn().assert_green(1)
