"""Replayed calls as cases: each gets the check that suits it, and the flags work."""

import importlib.util
import sys

import pytest

from pytest_opverify import record


@pytest.fixture
def models(root):
    spec = importlib.util.spec_from_file_location("models", root / "benchmarks/models.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def torch_toy(project, torch_library, monkeypatch):
    monkeypatch.setenv("TOY_LIBRARY", str(torch_library))
    return lambda source="": project.conftest(
        "import torch\nfrom torch_toy import elementwise, host, kernel, np\n" + source
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("torch_transformer", (16, 6)),
        ("torch_convnet", (4, 32)),
        ("torch_decode", (16, 3)),
        ("paddle_transformer", (16, 6)),
    ],
)
def test_a_real_model_is_verified_on_the_cpu(files, models, request, name, sizes):
    request.getfixturevalue(name.partition("_")[0])
    step = models.MODELS[name](*sizes)
    with record("a.jsonl"):
        step()
    # Each random call takes seconds, and has a test of its own.
    run = files.replay("-k", "not bernoulli and not dropout[")
    assert run.code == 0 and len(run.cases) > 50, run.text
    assert {case["outcome"] for case in run.cases} == {"verified"}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_convolutional_step_of_paddle_with_its_gradients(files, paddle):
    nn = paddle.nn
    model = nn.Sequential(nn.Conv2D(2, 4, 3), nn.BatchNorm2D(4), nn.ReLU(), nn.MaxPool2D(2))
    optimizer = paddle.optimizer.Momentum(parameters=model.parameters())
    x = paddle.randn([2, 2, 8, 8])
    with record("a.jsonl"):
        model(x).mean().backward()
        optimizer.step()
    run = files.replay("--op-coverage")
    assert {case["outcome"] for case in run.cases} == {"verified"}
    kernels = {kernel for case in run.cases for kernel in case.get("kernels", ())}
    assert {"conv2d", "conv2d_grad", "batch_norm_grad", "pool2d_grad", "momentum"} <= kernels


def test_a_right_gradient_of_a_device_is_verified(files, paddle, toy):
    x = paddle.randn([4, 8])
    x.stop_gradient = False
    with record("a.jsonl"):
        paddle.square(x).backward()
    files.replay(place="toy", spawn=True).assert_green(2)


def test_the_inputs_of_paddles_calls_keep_their_structure(files, paddle):
    functional, x = paddle.nn.functional, paddle.randn([2, 3, 6, 6])
    scores, target = paddle.randn([5, 7]), paddle.rand([5, 7])
    x.stop_gradient = scores.stop_gradient = target.stop_gradient = False
    labels, counts = paddle.to_tensor([1, 6, 6, 0, 3]), paddle.to_tensor([1, 2], "int32")
    boxes = paddle.to_tensor([[0, 1, 4, 5], [2, 2, 3, 5], [1, 0, 5, 2]], "float32")
    with record("a.jsonl"):
        paddle.unique(labels), paddle.unique(scores), x[::-1].exp(), scores.T.contiguous()
        for result in (
            functional.cross_entropy(scores, labels, label_smoothing=0.1),
            paddle.vision.ops.roi_align(x, boxes, counts, 2, aligned=False),
            functional.max_unpool2d(*functional.max_pool2d(x, 2, return_mask=True), 2),
            functional.kl_div(scores, target),
        ):
            result.backward()
        paddle.grad(scores.tanh(), scores, create_graph=True)
    run = files.replay()
    verified = {name for name, own in run.by_operator.items() if own == {"verified"}}
    names = (
        "cross_entropy_with_softmax_grad roi_align_grad unpool_grad kldiv_loss_grad exp contiguous"
    )
    assert run.code == 0 and verified >= set(names.split()), run.text
    assert "whose kernels are unseen" in run.reasons["second gradients"]


def test_exactly_the_wrong_kernel_of_a_torch_device_fails(files, torch, torch_toy):
    torch_toy()
    x, image = torch.randn(4, 8), torch.randn(1, 1, 4, 4)
    with record("a.jsonl"):
        for _ in range(7):
            (x.relu() + x).abs().tanh()
        image.relu(), torch.conv2d(image, image)
    run = files.replay(place="toy", spawn=True)
    assert run.code == 1
    assert {name for name, own in run.by_operator.items() if "failed" in own} == {"relu"}
    assert "46.6% of 30 calls verified (2 of 6 distinct calls)" in run.text
    for line in (
        "wrong: relu (8 calls)",
        "missing: convolution (1 call)",
        "falls back: tanh (7 calls)",
    ):
        assert line in run.summary
    rerun = next(case["rerun"] for case in run.cases if case["outcome"] == "failed")
    assert list(files.project.shell(rerun).outcomes.values()) == ["failed"]


@pytest.mark.parametrize(
    ("variable", "wrong"), [("TOY_SQUARE", "square"), ("TOY_SQUARE_GRAD", "square_grad")]
)
def test_exactly_the_wrong_kernel_of_a_paddle_device_fails(
    files, paddle, toy, monkeypatch, variable, wrong
):
    x = paddle.randn([4, 8])
    x.stop_gradient = False
    with record("a.jsonl"):
        for _ in range(5):
            paddle.square(x + x).backward()
    monkeypatch.setenv(variable, "1.001")
    run = files.replay("--op-save-failures=saved", place="toy", spawn=True)
    assert reproduced(files, wrong) == 1
    assert {name for name, own in run.by_operator.items() if "failed" in own} == {wrong}
    assert f"wrong: {wrong} (5 calls)" in run.summary and run.by_operator["add"] == {"verified"}
    assert "falls back: add_grad (5 calls)" in run.summary
    assert [case["kernels"] for case in run.cases if case["operator"] == "add"] == [["add"]]


WRONG = """
aten = torch.ops.aten

def on_host(name, change=lambda result, *args: result):
    def run(*args, **kwargs):
        own = [host(x) if isinstance(x, torch.Tensor) else x for x in args]
        packet = name.partition(".")[0]
        result = change(getattr(aten, packet)(*own, **kwargs), *own)
        return args[0] if packet.endswith("_") else result.to(args[0].device)
    kernel(name)(run)
"""
FAULTS = {
    "mul_.Tensor": "lambda result, *args: result.add_(1e-3)",
    "bernoulli_.float": "lambda result, *args: result.bernoulli_(0.6)",
    "eq.Tensor": "lambda result, *args: result & False",
    "isnan": "lambda result, *args: result & False",
    "exp": "lambda result, x: x.as_strided(x.shape, result.contiguous().stride()).exp()",
    "cos": "lambda result, x: (x.zero_(), result)[1]",
    "sin": "lambda result, x: result.double()",
    "cumsum": "lambda result, *args: result + 1",
    "any": "lambda result, x: x.flatten()[:-1].any()",
    "argmax": "lambda result, x: x.flatten()[:-1].argmax()",
    "nan_to_num": "lambda result, x: x.clone()",
    "embedding_dense_backward": "lambda _, *a: aten.embedding_dense_backward(*a[:3], -1, False)",
    "index_add": "lambda result, x, _, i, y: x.index_put([i], x[i] + y)",
}


@pytest.mark.parametrize("is_wrong", [False, True])
def test_each_kind_of_operator_gets_a_check_that_can_fail(files, torch, torch_toy, is_wrong):
    lines = (f"on_host({name!r}, {fault if is_wrong else ''})\n" for name, fault in FAULTS.items())
    empty = f"lambda x, **_: torch.empty(x.shape[{int(is_wrong)}:], device=x.device)"
    torch_toy(WRONG + "".join(lines) + f"kernel('empty_like')({empty})")
    x, y, counts = torch.randn(8, 9), torch.randn(8, 9), torch.arange(40)
    turned, mask, ids = x.T, x > 0, torch.tensor([5, 5, 900, 3, 70, 400, 2, 8])
    table = torch.randn(1000, 9)
    with record("a.jsonl"):
        x == y, x.isnan(), turned.exp(), x.cos(), x.sin(), counts.cumsum(0)
        mask.any(), x.argmax(), x.nan_to_num(), table.index_add(0, ids, x)
        torch.ops.aten.embedding_dense_backward(x, ids, 1000, 0, False)
        x.mul_(y), torch.empty_like(x), y.bernoulli_(0.5)
    run = files.replay(place="toy", spawn=True)
    assert len(run.cases) == 14
    assert {case["outcome"] for case in run.cases} == {"failed" if is_wrong else "verified"}, (
        run.text
    )


def test_a_backward_gets_what_its_forward_would_have_saved(files, torch, torch_toy):
    """This kernel is right, and finds the maxima again by itself."""
    torch_toy("""
@kernel("max_pool2d_with_indices_backward")
def backward(gradient, x, *rest):
    indices = torch.ops.aten.max_pool2d_with_indices(host(x), *rest[:-1])[1]
    op = torch.ops.aten.max_pool2d_with_indices_backward
    return op(host(gradient), host(x), *rest[:-1], indices).to(x.device)
""")
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    with record("a.jsonl"):
        torch.nn.functional.max_pool2d(x, 2).sum().backward()
    name = "--op-name=max_pool2d_with_indices_backward"
    files.replay(name, place="toy", spawn=True).assert_green(1)


def test_a_kernel_of_one_device_is_replayed_as_the_function_behind_it(files, torch, tensor):
    x, channels, heads = tensor(4, 3, 5), tensor(3, range=[0.5, 1]), tensor(1, 2, 6, 8)
    half, row, mean = tensor(4, 5, dtype="float16"), tensor(5, dtype="float16"), tensor(4, 1)
    files.write(
        ("aten::cudnn_batch_norm", x, *[channels] * 4, True, 0.1, 1e-5),
        ("aten::cudnn_batch_norm_backward", x, x, *[channels] * 5, 1e-5, tensor(0, dtype="uint8")),
        ("aten::_scaled_dot_product_efficient_attention", *[heads] * 3, None, True, 0.0, True),
        ("aten::_scaled_dot_product_flash_attention", *[heads] * 3),
        ("aten::_softmax", half, -1, True),
        ("aten::_pack_padded_sequence", x, tensor(3, dtype="int64", range=[1, 4]), False),
        # A GPU saves the mean in float32, which the CPU would refuse.
        ("aten::native_layer_norm_backward", half, half, [5], mean, mean, row, row, [True] * 3),
    )
    files.replay().assert_green(7)


def test_on_the_cpu_a_kernel_is_not_its_own_reference(files, torch):
    x, counts = torch.rand(30, dtype=torch.float64), torch.arange(30)
    with record("a.jsonl"):
        x.exp(), counts * 3, counts << 2, counts & 6, torch.arange(7), torch.randperm(9)
    run = files.replay()
    assert run.by_operator == {
        **{name: {"uncompared"} for name in ("exp", "__lshift__", "randperm")},
        **{name: {"verified"} for name in ("mul", "bitwise_and", "arange")},
    }


def test_constant_empty_and_ambiguous_results(files, torch):
    x, nothing, zero = torch.rand(6, 6), torch.rand(0, 3), torch.tensor([0])
    with record("a.jsonl"):
        torch.zeros_like(x), nothing.exp(), x.mul_(1), (x > 5).any(), torch.linalg.svd(x)
        x.topk(2, sorted=False), x.sum().item(), zero.expand(1), zero.item()
    run = files.replay()
    open_ones = {name for name, own in run.by_operator.items() if own != {"verified"}}
    assert run.code == 0 and open_ones == {"_linalg_svd", "topk"}
    assert "more than one right result" in run.reasons["topk"]


@pytest.fixture
def recorded(files, torch):
    def write(name="a.jsonl", seed=0):
        torch.manual_seed(seed)
        x = torch.randn(4, 8) * (seed + 1)
        half = x.bfloat16()
        with record(name):
            for _ in range(seed + 1):
                x.exp(), x.add_(x.sin(), alpha=1 / (seed + 3)), half.exp()

    write()
    return write


def test_ids_are_the_same_for_another_recording_and_from_another_folder(files, recorded):
    ids = files.replay().ids
    recorded("deep/a.jsonl", seed=4)
    assert files.replay(name="deep/a.jsonl").ids == ids
    assert {case["id"].partition("::")[0] for case in files.project.report()["cases"]} == {
        "a.jsonl"
    }
    both = files.replay("--op-replay=deep/a.jsonl")
    assert {case["recording"] for case in both.cases} == {
        "deep/a.jsonl", f"{files.project.path.name}/a.jsonl",
    }  # fmt: skip
    assert (
        files.replay(f"a.jsonl::{ids[1]}").ids == files.replay(name="a.jsonl::sin").ids == ids[1:2]
    )
    assert "has no test cos" in files.replay(name="a.jsonl::cos").text


def test_the_flags_select_and_the_projects_tests_run_only_if_named(files, recorded):
    files.project.write("def test_own(): pass")
    assert len(files.replay().ids) == 4 and len(files.replay("test_it.py").ids) == 5
    assert files.replay("--op-name=add").by_operator.keys() == {"add_"}
    run = files.replay("--op-dtype=bfloat16")
    assert "25% of 4 calls verified" in run.text and "not run: 3 calls" in run.summary
    assert files.replay("--op-repeat=2", "--op-seed=5").code == 0
    assert files.replay("--op-backend=numpy").code != 0
    first = files.replay().cases[0]["id"]
    (files.project.path / ".pytest_cache/v/cache/lastfailed").write_text(f'{{"{first}": true}}')
    assert [case["id"] for case in files.replay("--lf").cases] == [first]
    assert files.replay(place="gpu").code == 1
    run = files.replay("--op-redirect=gpu=cpu", place="gpu")
    assert {case["outcome"] for case in run.cases} == {"redirected"}
    files.project.run("--op-replay=a.jsonl", "--op-name=cos").assert_refused("unknown operator")


def test_workers_known_failures_and_saved_failures(files, torch, torch_toy):
    torch_toy("import os\nkernel('neg')(lambda x: os.abort())")
    x = torch.randn(4, 8)
    with record("a.jsonl"):
        x.neg(), x.relu(), x.abs()
    flags = ("-p", "xdist", "--op-expect=known.toml")
    run = files.replay(
        *flags, "--op-expect-write", "--op-save-failures=saved", place="toy", spawn=True
    )
    assert run.by_operator == {"neg": {"crashed"}, "relu": {"failed"}, "abs": {"verified"}}
    run = files.replay(*flags, place="toy", spawn=True)
    assert run.code == 0 and "wrong (known): neg (1 call), relu (1 call)" in run.summary
    assert reproduced(files, "relu") == 1


def reproduced(files, operator):
    """The exit status of the script for a saved failure."""
    run = files.project.pytester.run
    (saved,) = (files.project.path / "saved").glob(f"{operator}-*.npz")
    script = run(sys.executable, "-m", "pytest_opverify", "reproduce", saved).stdout.str()
    assert "pytest_opverify" not in script
    (files.project.path / "script.py").write_text(script)
    shown = run(sys.executable, "script.py")
    return shown.ret if "Traceback" not in shown.stderr.str() else None


def test_pruning_keeps_the_entries_of_what_did_not_run(files, recorded):
    files.project.write(
        "@op_case(np.exp, ref=np.exp, places='cpu')\ndef test_own(op): op.check(1.)"
    )
    ids = ("a.jsonl::cos[*]", "opinfo::sin[*]", "pytest_opverify/catalog/test_operators.py::exp::*")
    entries = "".join(f'[[xfail]]\nid = "{test}"\nreason = "r"\n' for test in ids)
    (known := files.project.path / "known.toml").write_text(entries)
    flags = ("--op-expect=known.toml", "--op-expect-prune")
    files.project.run(*flags)
    assert known.read_text() == entries
    known.write_text(entries := entries + '[[xfail]]\noperator = "tan"\nreason = "r"\n')
    files.project.ini("testpaths = .").run("--op-replay=a.jsonl", *flags).assert_green(4)
    assert known.read_text() == entries


def test_torchs_own_samples(files, torch, torch_toy):
    pytest.importorskip("expecttest")
    torch_toy()
    names = "--op-name=abs,nn.functional.relu,sort,zeros,uniform,empty_like,isnan"
    names += ",shifted_chebyshev_polynomial_v"
    run = files.replay(names, name="opinfo", place="cpu,toy", spawn=True)
    found = {(case["operator"], case["place"]): case["outcome"] for case in run.cases}
    assert {outcome for (_, place), outcome in found.items() if place == "cpu"} == {"verified"}
    assert (found["abs", "toy"], found["nn.functional.relu", "toy"]) == ("verified", "failed")
    assert found["sort", "toy"] == "not implemented"
    assert "opinfo::abs[torch-cpu-float32]" in [case["id"] for case in run.cases]


RECORDING_ACME = """
import contextlib
from pytest_opverify.backends import Recipe, SupportsRecording, SupportsReferences, Unsupported

class Watch:
    tensor, run = Box, None
    form = staticmethod(lambda x: (x.data.shape, x.data.dtype, (1,), False))
    values = staticmethod(lambda x: (x.data, 0))
    unseen = staticmethod(lambda: None)

    def watching(self, run):
        Watch.run = staticmethod(run)
        return contextlib.nullcontext()

class Recording(Acme, SupportsRecording, SupportsReferences):
    observer = Watch
    backward_steps = None

    def rebuild(self, name, args, attrs, place):
        if not self.operator(name):
            raise Unsupported("acme has no such operator")
        return Recipe(self.operator(name), args, attrs)

    def run_reference(self, function, arrays, rounding):
        result = function(*(Box(array, "cpu") for array in arrays))
        return pytest_opverify.core.trees.map_leaves(result, lambda x: x.data), False

    def seed_generator(self, seed, place):
        self.rng = np.random.default_rng(seed)

    def random_tensor(self, size, place):
        return Box(self.rng.random(size), place.kind)

def pytest_opverify_backends():
    return [Recording()]

import pytest_opverify
with pytest_opverify.record("a.jsonl", backend=Recording()):
    for name in ("twice", "skewed", "skewed"):
        Watch.run(name, Acme().operator(name), (Box(np.float32([1, 3, 2]), "cpu"),), {})
"""


def test_a_backend_of_ones_own_records_and_replays(files):
    files.project.conftest(RECORDING_ACME, acme=True)
    run = files.replay(place="npu")
    assert run.by_operator == {"twice": {"verified"}, "skewed": {"failed"}}
    assert "wrong: skewed (2 calls)" in run.summary
