"""The numpy backend. Tests that are cases run on CuPy and dpnp too, where those have a device."""

import dataclasses
import functools
import importlib.util

import numpy as np
import pytest

from pytest_opverify import assert_close, op_case

on_numpy = functools.partial(op_case, backends="numpy", dtypes="float32")
LIBRARIES = {"cpu": "numpy", "gpu": "cupy", "xpu": "dpnp"}


@on_numpy("linalg.norm", ref=np.linalg.norm)
@on_numpy(np.exp, ref=np.exp)
@on_numpy(functools.partial(np.cumsum, axis=1), ref=lambda x: x.cumsum(1))
def test_a_function_of_numpy_stands_for_its_namesake(op, gen):
    op.check(gen((3, 4)))


@on_numpy("arange", ref=np.arange)
def test_a_factory_makes_its_array_on_the_place(op, dtype):
    op.check(5, dtype=dtype)


@on_numpy("add")
def test_by_slots_into_a_buffer(op, scope, gen, place):
    scope["x"], scope["sum"] = gen(3), gen(3)
    assert type(scope.native["x"]).__module__.startswith(LIBRARIES[place.kind])
    op.run(scope, {"x1": "x", "x2": "x"}, {"out": "sum"})
    assert_close(scope["sum"], 2 * scope["x"])


@on_numpy(dtypes="float32, float64, complex64, complex128", places="cpu")
def test_only_cupy_flushes_subnormals_and_not_in_double_precision(place, dtype):
    places = [dataclasses.replace(place, kind=kind) for kind in LIBRARIES]
    flushing = [other.kind for other in places if place._backend.flushes_on(other)]
    assert flushing == (["gpu"] if dtype.name in ("float32", "complex64") else [])


def test_a_library_that_fails_to_import_costs_only_its_place(real_project):
    real_project.pytester.makepyfile(cupy="raise ImportError('libcudart.so.13: no such file')")
    run = real_project.write("@op_case(dtypes='int8')\ndef test_a(): pass").spawn()
    assert run.outcomes["test_a[numpy-cpu-int8]"] == "passed"
    assert "CuPy failed to import: ImportError: libcudart.so.13" in run.text


@pytest.fixture
def sycl(real_project, pytestconfig):
    """A project and the flags that give it an xpu, where this run has one."""
    name = pytestconfig.getoption("op_sycl_device")
    if not (name and importlib.util.find_spec("dpnp")):
        pytest.skip("needs dpnp and --op-sycl-device")
    return real_project, ("--op-backend=numpy", "--op-place=xpu", f"--op-sycl-device={name}")


def test_dpnp_end_to_end(sycl):
    project, flags = sycl
    project.write(
        """
        import dpnp

        pytestmark = op_case(dtypes="float32")

        @op_case(dpnp.sin, ref=np.sin)
        def test_right(op, gen): op.check(gen(9))

        @op_case(lambda x: x * 1.01, ref=lambda x: x)
        def test_wrong(op, gen): op.check(gen(9))

        @op_case(lambda x: np.sin(x.asnumpy()), ref=np.sin)
        def test_host(op, gen): op.check(gen(9))

        @op_case(lambda x: dpnp.random.uniform(x, x), ref=lambda x: x)
        def test_own_fallback(op, gen): op.check(gen(9))

        @op_case("datetime_as_string", backends="numpy")
        def test_lacking(op): pass
        """
    )
    run = project.spawn(*flags)
    assert run.having("passed") == ["test_right[numpy-xpu-float32]"], run.text
    assert "fell back: a result is a NumPy array on the host" in run.text
    assert "fell back: dpnp runs uniform with NumPy" in run.text
    assert "datetime_as_string: expands to nothing (dpnp has no datetime_as_string)" in run.summary
    assert run.header == run.devices and " as SYCL " in run.header[0]
    assert f" {flags[-1]} " in run.text, "the rerun command names the device"
    allowed = project.spawn(*flags, "-o", "op_allow_fallback=true")
    assert allowed.rows["host numpy xpu"] == "fell back float32"


def test_dpnp_takes_no_cpu_unasked_and_lists_the_devices(sycl):
    project, flags = sycl
    project.write("@op_case(dtypes='int8')\ndef test_a(): pass")
    assert "SYCL opencl:cpu" not in project.spawn("--op-place=xpu").text
    run = project.spawn(*flags, "--op-sycl-device=opencl:cpu:9")
    assert run.code == 1 and "no SYCL device matches 'opencl:cpu:9'. Present: " in run.text
