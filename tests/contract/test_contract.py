"""Every built-in backend keeps the contract, and the contract catches a backend that does not."""

import pytest

CONTRACT = ("--pyargs", "pytest_opverify.contract")


ABILITIES = {
    "numpy": {"kernel_registry", "seeding"},
    "paddle": {"reorder", "kernel_registry", "seeding"},
    "torch": {"reorder", "seeding"},
    "jax": {"reorder"},
    "onnxruntime": {"kernel_registry"},
}


@pytest.mark.parametrize("backend", ABILITIES)
def test_built_in_backend(real_project, request, backend):
    if backend != "numpy":
        request.getfixturevalue(backend)
    run = real_project.run(*CONTRACT, f"--op-backend={backend}")
    assert run.code == 0, run.text
    assert run.rows[f"round_trip {backend} cpu"].startswith("verified bool int8 ")
    assert "unchecked" not in run.summary[-1]
    verified = {row.split()[0] for row, result in run.rows.items() if result.startswith("verified")}
    assert verified >= ABILITIES[backend]


def test_a_conftests_backend_is_tested_with_one_command(project):
    run = project.conftest(acme=True).run(*CONTRACT, "--op-backend=acme", "--op-place=npu")
    rows = run.rows
    assert rows.pop("view_on_the_device acme npu") == "skipped float32 float64"
    for ability in ("reorder", "fallback_watch", "kernel_registry", "seeding"):
        assert rows.pop(f"{ability} acme npu") == "skipped float32 float64"
    assert set(rows.values()) == {"verified float32 float64"}
    assert len(rows) == 13


def sending(expression):
    return f"Acme.to_tensor = lambda self, x, place: Box({expression}, place.kind)"


FLAWS = {
    "round_trip": sending("np.ascontiguousarray(x).copy()"),  # makes 0-d into 1-d
    "extreme_values": sending("x + 0"),  # loses the sign of zero
    "strided_view": sending("x.ravel('K').reshape(x.shape).copy()"),
    "view_on_the_device": "Acme.view = lambda self, t, shape, *_: "
    "Box(t.data[:12].reshape(shape), t.kind)",
    "both_ways_are_copies": sending("x"),
    "cpu_tensor_is_refused": "Acme.to_numpy = lambda self, tensor, place: tensor.data.copy()",
    "index_out_of_range": "Acme.device = lambda self, kind, index: kind",
    "is_tensor": "Acme.is_tensor = lambda self, value: isinstance(value, (Box, float))",
    "usable_after_a_failure": "import contextlib\n"
    "Acme.activate = lambda *_: contextlib.suppress(ZeroDivisionError)",
    # It overwrites a gradient where it should add to it.
    "reorder": """
def differentiate(self, forward, inputs, incoming, place):
    found = dict(zip(forward(*inputs), incoming))
    return [found.get(tensor) for tensor in inputs]
Acme.differentiate = differentiate
""",
    "fallback_watch": "import contextlib\n"
    "Acme.watch_fallback = lambda *_: contextlib.suppress(ZeroDivisionError)",
    "kernel_registry": "Acme.registered_kernels = lambda *_: {'twice': ['float16']}\n"
    "Acme.kernel_name = lambda self, op: op if isinstance(op, str) else ''\n"
    "Acme.operator_dtypes = lambda *_: ['float32']",
    "seeding": "Acme.seed_generator = lambda *_: None\n"
    "Acme.random_tensor = lambda self, size, place: Box(np.random.random(size), place.kind)",
}


@pytest.mark.parametrize("test", FLAWS)
def test_a_flaw_is_caught(project, test):
    project.conftest(FLAWS[test], acme=True)
    run = project.run(*CONTRACT, "--op-backend=acme", "--op-place=npu", "--op-dtype=float32")
    assert "FAILED float32" in run.rows[f"{test} acme npu"]
