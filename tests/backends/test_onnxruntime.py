"""The onnxruntime backend. Tests that are cases run on each of this machine's places."""

import functools

import numpy as np
import pytest

from pytest_opverify import assert_close, op_case

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
on_onnx = functools.partial(op_case, backends="onnxruntime", dtypes="float32", places="cpu")
needs_table = pytest.mark.skipif("OPENVINO" in onnxruntime.get_device(), reason="it has no table")


@op_case("Add", ref=np.add, backends="onnxruntime")
def test_each_dtype_of_the_kernel_table(op, gen):
    op.check(gen((2, 3)), gen(3))


@on_onnx("Add", ref=np.add)
def test_0d_and_empty_inputs(op, gen):
    op.check(gen(()), gen((0, 2)))


@on_onnx("Transpose", dtypes="all", ref=lambda x, perm: x.transpose(perm))
def test_a_list_attribute(op, gen):
    op.check(gen((2, 3, 4)), perm=np.array([1, 2, 0]))


@on_onnx("LeakyRelu", ref=lambda x, alpha: np.where(x < 0, alpha * x, x))
def test_an_integer_serves_for_a_float_attribute(op, gen):
    op.check(gen(9), alpha=2)


@on_onnx("Cast", ref=lambda x, to: x.astype(to), out_dtype="int32")
def test_a_dtype_attribute(op, gen):
    op.check(gen(9, -9, 9), to=np.int32)


@on_onnx("ConstantOfShape", ref=lambda shape, value: np.full(shape, value[0]))
def test_a_tensor_attribute(op, gen):
    op.check(np.array([2, 3]), value=gen(1))


@on_onnx("Clip")
def test_an_optional_input_left_out(op, gen):
    x, top = gen(9), np.array(0.25)
    op.check(x, None, top, expect=np.minimum(x, 0.25))
    op.check(x, max=top, expect=np.minimum(x, 0.25))


@on_onnx("Reshape", ref=np.reshape)
def test_a_list_of_numbers_as_an_input(op, gen):
    op.check(gen((4, 4)), [2, 8])
    with pytest.raises(ValueError, match=r"the input 'shape' is int64, so not \[2.5\]"):
        op(gen(4), [2.5])


@on_onnx("Clip", ref=np.clip, dtypes="float64, int8")
def test_a_number_takes_the_dtype_of_its_family(op, gen):
    op.check(gen(9, -9, 9), 0, 2)


@on_onnx("Sum", ref=lambda *xs: sum(xs))
def test_variadic_inputs(op, gen):
    op.check(gen(3), gen(3), gen(3))


@on_onnx("TopK", ref=lambda x, k: (np.sort(x)[::-1][:2], np.argsort(-x)[:2]))
def test_several_outputs(op, gen):
    op.check(gen(9), np.array([2]))


@on_onnx("Split")
def test_variadic_outputs_by_slots_in_place(op, scope, gen):
    scope["x"] = x = gen(6)
    op.run(scope, {"input": "x"}, {"outputs": ["x", "rest"]}, {"num_outputs": 2})
    assert_close([scope["x"], scope["rest"]], [x[:3], x[3:]])


def layer_norm(x, scale):
    mean, inverse = x.mean(-1, keepdims=True), 1 / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return (x - mean) * inverse * scale, mean, inverse


@on_onnx("LayerNormalization", ref=layer_norm)
def test_optional_outputs_follow_the_expected_values(op, gen):
    x, scale = gen((3, 8)), gen(8)
    y, mean, inverse = layer_norm(x.astype("float64"), scale)
    op.check(x, scale)
    for expect in (y, y.tolist(), (y,), [y, mean], (y, None, inverse), {"Mean": mean, "Y": y}):
        op.check(x, scale, expect=expect)
    assert op(x, scale).shape == x.shape


@on_onnx("RNN", ref=lambda x, w, r, hidden_size: (None, np.tanh(x @ w[0].T)))
def test_an_operator_whose_outputs_are_all_optional(op, gen):
    op.check(gen((1, 2, 3)), gen((1, 4, 3)), gen((1, 4, 4)), hidden_size=4)


@on_onnx("Split", ref=lambda x, num_outputs: np.split(x, num_outputs))
@pytest.mark.parametrize("count", [1, 3])
def test_variadic_outputs_follow_the_reference(op, gen, count):
    op.check(gen(6), num_outputs=count)
    op.explore(gen((6, 2)), num_outputs=count, budget=30)
    with pytest.raises(ValueError, match=r"not fixed.*op\.run.*op\.check with `expect`"):
        op(gen(6), num_outputs=count)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda y: (y,) * 4, "4 outputs are expected, but its output slots are Y, Mean"),
        (lambda y: (None, y), "missing the required output slot 'Y'"),
        (lambda y: (None, None), "no output is expected"),
        (lambda y: {"Y": y, "mean": y}, "unknown output slot 'mean'"),
    ],
)
@on_onnx("LayerNormalization")
def test_expected_outputs_that_the_operator_cannot_have(op, gen, form, message):
    with pytest.raises(ValueError, match=message):
        op.check(gen((3, 4)), gen(4), expect=form(gen((3, 4))))


def test_a_wrong_optional_output_fails_under_its_name(project):
    run = project.write(
        """
        pytestmark = op_case("Dropout", ref=lambda x: (x, x > 0), dtypes="float32")

        def test_check(op, gen): op.check(gen(20))

        def test_explore(op, gen): op.explore(gen(20))
        """
    ).run("--op-backend=onnxruntime", "--op-place=cpu")
    assert len(run.having("failed")) == 2 and "output.mask differs" in run.text, run.text


@on_onnx("ConcatFromSequence", ref=lambda xs, axis: np.concatenate(xs, axis))
def test_a_sequence_input(op, gen):
    op.check([gen(2), gen(3)], axis=0)


@on_onnx("SequenceConstruct", ref=lambda *xs: list(xs))
def test_a_sequence_output(op, gen):
    op.check(gen(2), gen(3))


@on_onnx("ReduceMax-13", ref=lambda x, axes: x.max(axes[0], keepdims=True))
def test_an_older_opset(op, gen):
    op.check(gen((2, 3)), axes=[1])


@on_onnx("com.microsoft.QuickGelu", ref=lambda x: x / (1 + np.exp(-1.702 * x)))
@on_onnx("com.microsoft::QuickGelu", ref=lambda x: x / (1 + np.exp(-1.702 * x)))
@on_onnx("HardSwish", ref=lambda x: x * np.clip(x / 6 + 0.5, 0, 1))
def test_other_domains_and_functions(op, gen):
    op.check(gen(9))


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"axes": 1}, "unknown attribute 'axes'. Did you mean 'axis'"),
        ({"axis": 0.5}, "'axis' is of ONNX's type INT, which cannot hold 0.5"),
    ],
)
@on_onnx("Softmax")
def test_bad_attributes(op, gen, attrs, message):
    with pytest.raises(ValueError, match=message):
        op(gen(3), **attrs)


@needs_table
def test_dtypes_come_from_the_kernel_table(project):
    project.write(
        "@op_case('Sqrt')\n@op_case('Where')\n@op_case('Not')\ndef test_a(): pass",
    )
    run = project.run("--op-backend=onnxruntime", "--op-place=cpu")
    assert run.rows["Sqrt onnxruntime cpu"] == "unchecked float32 float64"
    assert run.rows["Not onnxruntime cpu"] == "unchecked bool"
    assert "int64" in run.rows["Where onnxruntime cpu"]


def test_a_provider_that_lags_runs_its_own_newest_version(project, monkeypatch, onnxruntime):
    from pytest_opverify.backends.onnxruntime import registry

    def row(name, provider, first, last=2**31 - 1):
        types = {"T": ["tensor(float)", "tensor(double)"]}
        return registry.KernelRow("", name, f"{provider}ExecutionProvider", first, last, types)

    # Here the CPU's is the one that lags. ReduceSum-13 has another input than ReduceSum-11.
    table = [row("Relu", "CPU", 13, 13), row("Relu", "Other", 14)]
    table += [row("AveragePool", "CPU", 11), row("AveragePool", "Other", 19)]
    table += [row("ReduceSum", "CPU", 11, 12), row("ReduceSum", "Other", 13)]
    monkeypatch.setattr(registry, "read_kernel_table", lambda: table)
    assert set(registry.Registry().table("CPUExecutionProvider")) == {"Relu", "AveragePool"}
    project.write(
        """
        @op_case("Relu", ref=lambda x: np.maximum(x, 0))
        @op_case("Relu-14")
        def test_a(op, gen): op.check(gen(9))

        @op_case("AveragePool", dtypes="float32")
        def test_b(op, gen): op(gen((1, 1, 4)), kernel_shape=[2], dilations=[2])
        """
    )
    run = project.run("--op-backend=onnxruntime", "--op-place=cpu")
    assert run.rows["Relu onnxruntime cpu"] == "verified float32 float64"
    assert "Relu-14: expands to nothing" in run.text
    assert "AveragePool-11, the newest on CPUExecutionProvider: unknown attribute" in run.text


def test_a_build_that_crashes_on_its_kernel_table_still_runs(project, monkeypatch):
    monkeypatch.setattr(
        "pytest_opverify.backends.onnxruntime.registry._SCRIPT", "import os; os._exit(139)"
    )
    project.write(
        """
        @op_case("Relu", ref=lambda x: np.maximum(x, 0))
        @op_case("Not", ref=np.logical_not)
        def test_a(op, gen): op.check(gen(9))
        """
    )
    assert project.run("--op-backend=onnxruntime", "--op-place=cpu").rows == {
        "Not onnxruntime cpu": "verified bool",
        "Relu onnxruntime cpu": "verified float32",
    }


def save_model(path):
    model = onnx.parser.parse_model(
        """
        <ir_version: 8, opset_import: ["" : 17]>
        dense (int64[N] rows, float[4, 3] x) => (float[N, 3] y) <float scale = {2.0}> {
            picked = Gather(x, rows)
            y = Mul(picked, scale)
        }
        """
    )
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)


def test_a_model_file_beside_the_test(project):
    save_model(project.pytester.path / "sub/my dense.onnx")
    project.write(
        """
        from pathlib import Path

        @op_case("my dense.onnx", ref=lambda rows, x: 2 * x[rows])
        def test_right(op, gen): op.check(np.array([3, 0]), x=gen((4, 3)))

        @op_case(Path(__file__).with_name("my dense.onnx"), ref=lambda rows, x: x[rows])
        def test_wrong(op, gen): op.check(np.array([3, 0]), gen((4, 3)))
        """,
        name="sub/test_it",
    )
    assert project.run("--op-place=cpu").outcomes == {
        "test_right[onnxruntime-cpu-float32]": "passed",
        "test_wrong[onnxruntime-cpu-float32]": "failed",
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "there is no model file"), (b"", "no graph"), (b"version 1\n", "is not an ONNX model")],
)
def test_a_bad_model_file(project, content, message):
    if content is not None:
        (project.pytester.path / "m.onnx").write_bytes(content)
    project.write("@op_case('m.onnx')\ndef test_a(): pass").run().assert_refused(message, "m.onnx")


def test_a_provider_that_leaves_a_node_to_the_cpu(project):
    if "AzureExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs the Azure provider, a real one that has no kernels")
    save_model(project.pytester.path / "dense.onnx")
    project.write(
        """
        pytestmark = op_case(backends="onnxruntime", places="azure", dtypes="float32")

        @op_case("Relu", ref=lambda x: np.maximum(x, 0))
        def test_operator(op, gen): op.check(gen(3))

        @op_case("dense.onnx")
        def test_model(op, gen): op.check(np.array([1]), gen((4, 3)))

        @op_case(lambda x: x, ref=lambda x: x)
        def test_own_function(op, gen): op.check(gen(3))
        """
    )
    run = project.run()
    assert len(run.having("failed")) == 2
    assert "Relu on onnxruntime azure, float32 fell back: Relu ran on the CPU" in run.text
    if hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info"):
        assert "fell back: Gather, Mul ran on the CPU" in run.text
    assert project.run("-o", "op_allow_fallback=1").rows == {
        "Relu onnxruntime azure": "fell back float32",
        "dense onnxruntime azure": "fell back float32",
        "own_function onnxruntime azure": "unchecked float32",
    }


def test_an_absent_provider_is_not_replaced_by_the_cpu(project):
    if "QNNExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("needs a build without QNN")
    run = project.write("@op_case('Relu')\ndef test_a(op): pass").run("--op-place=qnn")
    assert (run.code, set(run.outcomes.values())) == (1, {"skipped"})
    assert "this ONNX Runtime build has no qnn provider" in run.text
