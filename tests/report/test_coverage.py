"""Kernel coverage: only a check that really ran and agreed counts."""

import pytest

REGISTRY = """
Acme.operator_names = lambda self: ["twice", "skewed", "idle"]
Acme.operator_dtypes = lambda self, op, place: ["float32", "int8"] if op != "idle" else ["int8"]
"""
TWICE = """
@op_case("twice", ref=lambda x: 2 * x, backends="acme", places="npu")
def test_twice(op, gen, dtype):
    {}
"""


def standings(project, place):
    """The pairs that are verified or failing."""
    (found,) = (own for own in project.report()["coverage"] if own["place"] == place)
    return {
        f"{kernel} {dtype}": standing
        for kernel, dtypes in found["kernels"].items()
        for dtype, standing in dtypes.items()
        if standing != "never"
    }


@pytest.fixture
def acme(project):
    return project.conftest(REGISTRY, acme=True)


def test_the_terminal_lists_what_fails_and_what_never_ran(acme):
    acme.write(
        TWICE.format("op.check(gen(3))")
        + """
@op_case("skewed", ref=lambda x: x, backends="acme", places="npu", dtypes="int8")
def test_skewed(op, gen): op.check(gen(3))
"""
    )
    section = acme.run("--op-coverage").text.partition("= kernel coverage")[2].partition("\n=")[0]
    assert [" ".join(line.split()) for line in section.splitlines()[1:] if line] == [
        "backend place forward gradient both",
        "acme npu 2/5 (40%) - 2/5 (40%)",
        "failing on acme npu:",
        "skewed int8",
        "never verified on acme npu:",
        "idle int8",
        "skewed float32",
    ]


@pytest.mark.parametrize(
    "body",
    [
        "pass",
        "op(gen(3))",
        "op.check(gen(3)); pytest.skip()",
        "assert_close(gen(3) * 0, gen(3) * 0)",
        "op.check(np.ones(3, 'int16'), expect=np.full(3, 2, 'int16'))",
    ],
)
def test_a_case_that_verifies_nothing_covers_nothing(acme, body):
    acme.write(TWICE.format(body)).run("--op-report=r.json")
    assert "verified" not in standings(acme, "npu").values()


def test_a_redirected_case_covers_nothing(acme):
    acme.write(TWICE.format("op.check(gen(3))"))
    run = acme.run("--op-redirect=npu=cpu", "--op-coverage-fail-under=1")
    assert run.code == 1 and "no case ran on a place that declares its kernels" in run.text


def test_one_failure_outweighs_the_passes(acme):
    body = "op.check(gen(3), expect=np.full(3, 99) if n and dtype == 'int8' else None)"
    source = TWICE.format(body).replace(
        "def test_twice(", "@pytest.mark.parametrize('n', [0, 1])\ndef test_twice(n, "
    )
    acme.write(source).run("--op-report=r.json")
    assert standings(acme, "npu") == {"twice float32": "verified", "twice int8": "failing"}


def test_fail_under(acme):
    acme.write(TWICE.format("op.check(gen(3))"))
    assert acme.run("--op-coverage-fail-under=40").code == 0
    run = acme.run("--op-coverage-fail-under=40.1%", "--op-allow-missing")
    assert run.code == 1
    assert "ERROR: kernel coverage of acme npu is 40%, under 40.1%." in run.summary
    for value in ("101", "most", "nan"):
        acme.run(f"--op-coverage-fail-under={value}").assert_refused("0 to 100")


def test_a_backend_of_ones_own_lists_gradients_and_the_hook_declares_dtypes(project):
    project.conftest(
        """
        Acme.operator_names = lambda self: ["twice", "twice_grad", "skewed"]

        def pytest_opverify_dtypes(op):
            return {"twice": ["float32", "int8"], "twice_grad": "fp32"}.get(op)
        """,
        acme=True,
    )
    body = "op.check_grad(gen(3), backward=lambda grad, x: type(x)(2 * grad.data, x.kind))"
    project.write(TWICE.format(body)).run("--op-dtype=float32", "--op-report=r.json")
    assert project.report()["coverage"][0]["kernels"] == {
        "twice": {"int8": "never", "float32": "verified"},
        "twice_grad": {"float32": "verified"},
    }


def test_a_vendors_registry_on_paddle_forward_and_gradient(toy, monkeypatch):
    toy.write(
        """
        pytestmark = op_case(backends="paddle", places="toy")

        @op_case("square", ref=np.square, dtypes="float32")
        def test_both(op, gen): op.check_grad(gen(9))

        @op_case("square", ref=np.square, dtypes="float64")
        def test_forward(op, gen): op.check(gen(9))

        @op_case("elementwise_add", ref=np.add, dtypes="int64", modes="static")
        def test_old_name(op, gen): op.check(gen(9), gen(9))

        @op_case("relu", ref=lambda x: np.maximum(x, 0))
        def test_wrong(op, gen): op.check(gen(31, high=0))

        @op_case("abs", ref=np.abs, dtypes="float64", allow_fallback=True)
        def test_falls_back(op, gen): op.check(gen(9))
        """
    )
    expected = {
        **dict.fromkeys(["square float32", "square float64", "add int64"], "verified"),
        "relu float32": "failing",
    }
    toy.spawn("--op-report=r.json")
    assert standings(toy, "toy") == {**expected, "square_grad float32": "verified"}
    (found,) = toy.report()["coverage"]
    assert found["gradient"]["verified"] == 1
    assert found["kernels"]["square_grad"]["float64"] == "never" and "exp" not in found["kernels"]
    monkeypatch.setenv("TOY_SQUARE_GRAD", "1.5")
    toy.spawn("--op-report=r.json")
    del expected["square float32"]  # Only a case that ends as verified gives credit.
    assert standings(toy, "toy") == {**expected, "square_grad float32": "failing"}


@pytest.mark.parametrize("mode", ["eager", "static"])
def test_paddle_is_credited_for_the_kernel_that_really_ran(project, paddle, mode):
    project.write(
        f"""
        pytestmark = op_case(backends="paddle", places="cpu", modes="{mode}")

        @op_case("pow", ref=np.power, dtypes="float32")
        def test_tensor(op, gen): op.check(gen(5, low=1, high=2), gen(5))

        @op_case("pow", ref=np.power, dtypes="float64")
        def test_scalar(op, gen): op.check(gen(5, low=1, high=2), 2.5)
        """
    ).run("--op-report=r.json")
    assert list(standings(project, "cpu")) == ["elementwise_pow float32", "pow float64"]


def test_old_optests_count(project, paddle):
    project.write(
        """
        import paddle
        from op_test import OpTest

        class TestMean(OpTest):
            def setUp(self):
                self.op_type, x = "reduce_mean", np.random.rand(100)
                self.inputs, self.outputs = {"X": x}, {"Out": x.mean()}
            def test_output(self): self.check_output()
            def test_grad(self): self.check_grad(["X"], "Out")

        class TestWrongGradient(OpTest):
            def setUp(self):
                self.op_type, x = "exp", np.random.rand(100)
                self.inputs, self.outputs = {"X": x}, {"Out": np.exp(x)}
            def test_grad(self): self.check_grad(["X"], "Out", user_defined_grads=[np.ones(100)])
        """
    ).run("--op-legacy", "--op-place=cpu", "--op-report=r.json")
    assert standings(project, "cpu") == {
        "exp_grad float64": "failing",
        "mean float64": "verified",
        "mean_grad float64": "verified",
    }


def test_onnx_runtime_and_numpy_have_registries_and_jax_says_that_it_has_none(
    project, onnxruntime, jax
):
    project.write(
        """
        names = {"onnxruntime": "Abs", "numpy": "abs", "jax": "abs"}

        @op_case(names, ref=np.abs, places="cpu", dtypes="float32")
        def test_it(op, gen): op.check(gen(5))
        """
    )
    run = project.run("--op-coverage", "--op-report=r.json")
    assert "jax cpu declares no kernels" in run.text
    _, numpy, onnx = project.report()["coverage"]
    assert (
        numpy["kernels"]["absolute"]["float32"] == onnx["kernels"]["Abs"]["float32"] == "verified"
    )
    assert numpy["forward"]["verified"] == onnx["forward"]["verified"] == 1


def test_torch_counts_the_kernels_of_its_dispatcher_that_really_ran(project, torch):
    project.write(
        """
        import torch

        def case(op, ref):
            return op_case(op, ref=ref, backends="torch", places="cpu", dtypes="float32")

        @case("softmax", lambda x, dim: np.exp(x) / np.exp(x).sum(dim, keepdims=True))
        def test_softmax(op, gen): op.check_grad(gen((3, 9)), dim=1)

        @case(torch.relu, lambda x: np.maximum(x, 0))
        def test_relu(op, gen): op.check_grad(gen(30))

        @case(torch.ops.aten.sin.default, np.cos)
        def test_wrong(op, gen): op.check(gen(30))

        @case(torch.neg, torch.neg)
        def test_neg(op, gen): op.check(gen(30))

        @case(lambda x: x.cos(), np.cos)
        def test_own(op, gen): op.check(gen(30))

        @case("logsumexp", lambda x, dim: np.log(np.exp(x).sum(dim)))
        def test_several(op, gen): op.check(gen((3, 9)), dim=1)
        """
    ).run("--op-report=r.json")
    (coverage,) = project.report()["coverage"]
    standings = {name: own["any"] for name, own in coverage["kernels"].items()}
    assert {name: word for name, word in standings.items() if word != "never"} == {
        **dict.fromkeys(["_softmax", "_softmax_grad", "neg", "relu", "relu_grad"], "verified"),
        "sin": "failing",
    }
    assert coverage["forward"]["declared"] > 300 and "empty" not in standings
