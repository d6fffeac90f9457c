"""What `record` writes, and what it leaves alone."""

import gc
import os
import sys
import tracemalloc

import numpy as np
import pytest

from pytest_opverify import record
from pytest_opverify.replay import recorder


def small_step(torch):
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 8), nn.ReLU())
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(4, 8)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
        return model[0].weight.detach().clone()

    return step


def counts(lines):
    found = {}
    for line in lines:
        found[line["op"]] = found.get(line["op"], 0) + line["count"]
    return found


def test_forward_backward_and_optimizer_are_counted_and_the_results_stay(files, torch):
    plain = small_step(torch)
    expected = [plain() for _ in range(3)][-1]
    step = small_step(torch)
    with record("a.jsonl"):
        actual = [step() for _ in range(3)][-1]
    assert torch.equal(actual, expected)
    found = counts(files.lines())
    names = ("relu", "threshold_backward", "addcdiv_", "bernoulli_.float")
    assert [found[f"aten::{name}"] for name in names] == [6, 6, 12, 3]
    assert "aten::detach" not in found


def test_a_call_has_its_shapes_strides_dtypes_and_attributes(files, torch):
    x, y = torch.rand(5, 3, dtype=torch.bfloat16).T, torch.rand(3, 5) + 2
    with record("a.jsonl"):
        torch.add(x, y, alpha=2), torch.add(x, y, alpha=3), torch.add(x, y, alpha=3)
    first, second = files.lines()
    assert (first["count"], first["attrs"], second["count"]) == (1, {"alpha": 2}, 2)
    assert first["args"][0] | {"range": 0} == {
        "shape": [3, 5], "dtype": "bfloat16", "strides": [1, 3], "range": 0,
    }  # fmt: skip
    assert first["args"][1] == {"shape": [3, 5], "dtype": "float32", "range": [2, 4]}
    assert first["results"] == [{"shape": [3, 5], "dtype": "float32"}]


def test_neither_the_file_nor_the_memory_grows_with_the_steps(files, torch):
    """Adam's step size is new at each step, and so is the slice of the data."""
    step, data, sizes = small_step(torch), torch.zeros(1000), []
    with record("a.jsonl"):
        tracemalloc.start()
        for number in range(120):
            step(), data[number : number + 2], data[:4] * (number / 100), data.roll(number)
            if number in (39, 119):
                gc.collect(), sys._clear_type_cache()  # That cache keeps the names of attributes.
                sizes.append((os.path.getsize("a.jsonl"), tracemalloc.get_traced_memory()[0]))
        tracemalloc.stop()
    assert sizes[0][0] == sizes[1][0] and sizes[1][1] - sizes[0][1] < 20_000
    assert counts(files.lines())["aten::slice.Tensor"] == 240


def test_a_full_recording_counts_what_it_drops(files, torch, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_CALLS", 3)
    with record("a.jsonl"):
        for size in range(1, 11):
            torch.ones(size)
    assert counts(files.lines()) == {"aten::ones": 3, "further calls": 7}
    assert "30% of 10 calls verified" in files.replay().text


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_no_value_of_the_users_is_in_the_file(project, request, framework):
    library = request.getfixturevalue(framework)
    make = library.tensor if framework == "torch" else library.to_tensor
    with record("a.jsonl"):
        table = make(np.full((50_000, 1), 7654.25, "float32"))
        table[make([31_337])], make([1234.5]) * make(4321.5), make([27_183, 31_416]) + 1
        table[[27_183, 31_416]], table[np.array([31_337])], library.sum(make([0.8125, 0.84375]))
    text = (project.path / "a.jsonl").read_text()
    assert text.count("\n") > 4
    for secret in ("7654", "31337", "1234", "4321", "27183", "31416", "8125", "84375"):
        assert secret not in text


def test_the_properties_that_valid_inputs_need(files, torch):
    mask = torch.full((9, 9), -torch.inf).triu(1)
    labels, offsets = torch.tensor([3, -100, 0, 2]), torch.tensor([0, 2, 2, 37])
    x, order, repeats = torch.rand(37), torch.tensor([4, 30, 1]), torch.tensor([2, 0, 5])
    scores = torch.rand(4, 5)
    with record("a.jsonl"):
        mask.neg(), torch.nn.functional.nll_loss(scores, labels)
        torch.searchsorted(offsets, x), x[order], torch.repeat_interleave(repeats, output_size=7)
    args = {line["op"].removeprefix("aten::"): line["args"] for line in files.lines()}
    assert args["neg"][0]["marker"] == {"float": "-inf"}
    assert [args["nll_loss_forward"][1][key] for key in ("marker", "range")] == [-100, [0, 3]]
    assert [args["searchsorted.Tensor"][0][key] for key in ("sorted", "range")] == [True, [0, 37]]
    assert args["index.Tensor"][1][0]["distinct"] == [0]
    assert args["repeat_interleave.Tensor"][0]["total"] == 7


def test_a_killed_program_leaves_a_readable_file(files, torch):
    script = files.project.pytester.makepyfile("""
        import os, torch, pytest_opverify
        with pytest_opverify.record("a.jsonl"):
            x = torch.linspace(-1, 1, 30)
            for _ in range(100):
                x.tanh()
            if not os.fork():  # As a data loader's worker.
                x.cos()
                os._exit(0)
            os.wait()
            x.sin()
            os.kill(os.getpid(), 9)
    """)
    assert files.project.pytester.run(sys.executable, script).ret == -9
    assert counts(files.lines()) == {"aten::linspace": 1, "aten::tanh": 64, "aten::sin": 1}
    files.replay().assert_green(3)


def test_an_error_of_the_program_passes_and_its_call_is_not_recorded(files, torch):
    x = torch.ones(3)
    with pytest.raises(RuntimeError, match="size of tensor"), record("a.jsonl"):
        for _ in range(3):
            x.exp()
        x + x[:2]
    assert counts(files.lines()) == {"aten::exp": 3, "aten::slice.Tensor": 1}


def test_only_an_earlier_recording_is_replaced(project, torch):
    (project.path / "model.py").write_text("precious")
    for path, problem in (("model.py", "is no recording"), (".", "folder")):
        with pytest.raises(ValueError, match=problem), record(path):
            pass
    assert (project.path / "model.py").read_text() == "precious"
    with record("new/a.jsonl"):
        torch.ones(3)
    with pytest.warns(UserWarning, match="no operator was called"), record("new/a.jsonl"):
        pass
    assert (project.path / "new/a.jsonl").read_text().count("\n") == 1


def test_without_a_framework_it_says_so(project, monkeypatch):
    for name in ("torch", "paddle"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ValueError, match="Import torch or paddle first"), record("a.jsonl"):
        pass


def test_what_no_file_can_hold_is_named(files, torch):
    sparse, dense = torch.eye(3).to_sparse(), torch.rand(3, 3)
    with record("a.jsonl"):
        sparse @ dense, dense.exp()
    run = files.replay()
    assert run.by_operator == {"mm": {"skipped"}, "exp": {"verified"}}
    assert "a tensor is sparse" in run.text and "50% of 2 calls verified" in run.text


def test_compiled_code_runs_compiled_and_is_named_as_unseen(files, torch):
    script = files.project.pytester.makepyfile("""
        import torch, pytest_opverify
        seen = []
        def backend(graph, inputs):
            return lambda *args: seen.append(1) or graph(*args)
        function, x = torch.compile(lambda x: x.sin() + 1, backend=backend), torch.ones(3)
        with pytest_opverify.record("a.jsonl"):
            function(x)
        with torch.compiler.set_stance("force_eager"), pytest_opverify.record("b.jsonl"):
            function(x)
        assert seen == [1]
        torch.compiler.reset()
        with pytest_opverify.record("c.jsonl"):
            x.cos()
    """)
    assert files.project.pytester.run(sys.executable, script).ret == 0
    assert "force_eager" in files.lines()[-1]["problem"]
    assert counts(files.lines("b.jsonl")) == {"aten::sin": 1, "aten::add.Tensor": 1}
    assert counts(files.lines("c.jsonl")) == {"aten::cos": 1}


def test_paddle_is_watched_only_inside_and_a_gradient_only_if_it_is_taken(files, paddle):
    def step():
        paddle.seed(0)
        layer = paddle.nn.Linear(4, 4)
        optimizer, x = paddle.optimizer.SGD(parameters=layer.parameters()), paddle.ones([2, 4])
        for _ in range(3):
            y = layer(x)
            paddle.cos(y)
            paddle.tanh(y * y)[0].sum().backward()
            optimizer.step()
        return layer.weight.numpy()

    before = paddle._C_ops.tanh, vars(paddle.Tensor)["__mul__"], paddle.tensor.cos
    with record("a.jsonl"):
        actual = step()
    assert before == (paddle._C_ops.tanh, vars(paddle.Tensor)["__mul__"], paddle.tensor.cos)
    assert np.array_equal(actual, step())
    gradients = [line for line in files.lines() if "'gradient'" in str(line)]
    names = ("_C_ops.tanh", "paddle.Tensor.__mul__", "paddle.Tensor.__getitem__")
    assert [counts(gradients)[name] for name in names] == [3, 3, 3]
    assert "_C_ops.cos" not in counts(gradients)
    assert [counts(files.lines())[f"_C_ops.{name}"] for name in ("cos", "sgd_")] == [3, 6]


def test_under_auto_cast_a_call_has_the_dtype_that_its_kernel_got(files, toy):
    script = toy.pytester.makepyfile("""
        import paddle, pytest_opverify
        x = paddle.to_tensor([1.0, 2.0], place="toy")
        with pytest_opverify.record("a.jsonl"):
            with paddle.amp.auto_cast(custom_white_list=["tile"]):
                paddle.tile(x, [2]).astype("float32")
            paddle.tile(x, [2])
    """)
    assert toy.pytester.run(sys.executable, script).ret == 0
    found = [(line["op"], line["args"][0]["dtype"]) for line in files.lines()]
    assert found == [
        ("_C_ops.tile", "float16"), ("_C_ops.cast", "float16"), ("_C_ops.tile", "float32"),
    ]  # fmt: skip
