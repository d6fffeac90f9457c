"""Files are data: damaged, foreign and hostile ones get a message, and the rest still runs."""

import codecs
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pytest_opverify.replay import calls, inputs, sources, tensors


def test_a_damaged_line_is_named_and_the_others_run(files, torch, tensor):
    cut = '{"count": 1, "backend": "torch", "op": "aten::cos", "args": [{"sha'
    files.write(
        ("aten::exp", tensor(5)), "[]", ("aten::abs", tensor(-1)), ("aten::sin", tensor(5)), cut
    )
    run = files.replay()
    run.assert_green(2)
    assert {k: v for k, v in run.by_operator.items() if "line" in k} == {
        f"line {number}": {"skipped"} for number in (3, 4, 6)
    }
    assert "cut off or damaged" in run.reasons["line 6"] and "40% of 5 calls verified" in run.text


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "it is empty"),
        (b"\x89PNG\r\n\xff\xfe", "it is no pytest-opverify recording"),
        (
            b'{"format": "pytest-opverify report", "version": 2}',
            "it is no pytest-opverify recording",
        ),
        (b'{"format": "pytest-opverify recording", "version": 2}', "Upgrade pytest-opverify"),
        (b'{"format": "pytest-opverify recording", "version": 1}', "it has no calls"),
    ],
)
def test_a_file_that_cannot_be_read_fails_and_the_others_run(files, torch, tensor, data, problem):
    files.write(("aten::exp", tensor(5)))
    (files.project.path / "b.jsonl").write_bytes(data)
    run = files.replay("--op-replay=b.jsonl")
    assert (run.code, run.having("failed"), run.by_operator) == (1, ["read"], {"exp": {"verified"}})
    assert problem in run.text and "Traceback" not in run.text


def test_a_recording_of_which_nothing_runs_fails_the_run(files, torch, tensor):
    files.write(("aten::not_yet", tensor(5)))
    run = files.project.run("--op-replay=a.jsonl")
    assert run.code == 1 and "a.jsonl: no call was judged" in run.text
    assert files.project.run("--op-replay=a.jsonl", "--op-allow-missing").code == 0


def test_a_path_that_is_no_file_is_refused(project):
    for path in ("missing.jsonl", ".", ""):
        project.run(f"--op-replay={path}").assert_refused("is no file")


def test_a_file_beyond_the_limit_is_refused_unread(files):
    with (files.project.path / "a.jsonl").open("wb") as file:
        file.truncate(sources.LARGEST + 1)
    assert "larger than 256 MB" in files.replay().text


def test_a_file_as_an_editor_saves_it_reads_alike_and_two_can_be_joined(files, tensor):
    files.write(("aten::exp", tensor(5)), ("aten::sin", tensor(5)))
    path = files.project.path / "a.jsonl"
    clean, data = [(c.key, c.count) for c in sources.read_calls(path)], path.read_bytes()
    path.write_bytes(codecs.BOM_UTF8 + data.replace(b"\n", b" \r\n\r\n"))
    assert [(call.key, call.count) for call in sources.read_calls(path)] == clean
    path.write_bytes(data.decode().encode("utf-16"))
    assert [(call.key, call.count) for call in sources.read_calls(path)] == clean
    path.write_bytes(data + data.replace(b'"version": 1', b'"version": 2'))
    with pytest.raises(ValueError, match="Upgrade"):
        sources.read_calls(path)
    path.write_bytes(data + data.replace(b"2.13.0", b"2.12.0"))
    assert [(call.key, call.count // 2) for call in sources.read_calls(path)] == clean


def test_only_harmless_operators_of_torch_are_called(files, torch, tensor):
    files.project.conftest("""
        import pathlib, torch
        library = torch.library.Library("replayed", "FRAGMENT")
        library.define("save(Tensor x, str path) -> Tensor")
        library.define("twice(Tensor x) -> Tensor")
        library.impl("save", lambda x, path: pathlib.Path(path).touch() or x + 1, "CPU")
        library.impl("twice", lambda x: x * 2, "CPU")
        def pytest_unconfigure():
            library._destroy()
    """)
    files.write(
        ("aten::from_file", "made", True, 4),
        ("replayed::save", tensor(3), "made"),
        ("aten::save", tensor(3), "made"),
        ("_c10d_functional::all_reduce", tensor(3), "sum", "group"),
        ("os.system", "touch made"),
        ("aten::add.__class__", tensor(3)),
        ("aten::not_yet", tensor(3)),
        ("replayed::twice", tensor(30)),
    )
    run = files.replay()
    run.assert_green(1)
    assert not (files.project.path / "made").exists()
    assert run.by_operator["replayed::twice"] == {"verified"}
    for name in ("from_file", "replayed::save"):
        assert "may reach a file or another process" in run.reasons[name]
    assert "has no operator aten::not_yet" in run.reasons["not_yet"]


def test_a_call_too_large_for_the_memory_is_named(files, torch, tensor):
    huge = [10**6, 10**6]
    files.write(
        ("aten::exp", tensor(*huge)),
        ("aten::ones", huge),
        ("aten::expand", tensor(1, 1), huge),
        ("aten::sin", tensor(5)),
    )
    run = files.replay()
    run.assert_green(1)
    assert all("too large" in run.reasons[name] for name in ("exp", "ones", "expand"))


def test_no_code_beside_a_recording_is_run(files, torch, tensor):
    (folder := files.project.path / "theirs").mkdir()
    (folder / "conftest.py").write_text("raise SystemExit(7)")
    files.write(("aten::exp", tensor(5)), name="theirs/a.jsonl")
    files.replay(name="theirs/a.jsonl").assert_green(1)


def test_the_stored_recording_still_replays(files, root, torch, paddle):
    shutil.copy(root / "tests/report/stored/recording-1.jsonl", "a.jsonl")
    run = files.replay()
    run.assert_green(12)
    assert sum(case["calls"] for case in run.cases) == sum(x["count"] for x in files.lines())
    # Known failures name a call by its id.
    ids = {"_softmax[torch-cpu-float32-6d66711dd9]", "getitem_grad[paddle-cpu-float32-8f9f94cee8]"}
    assert ids <= set(run.ids)


TRACES = """\
paddle.matmul(Tensor([4, 8],"float32"), Tensor([8, 3],"float32"), transpose_y=False, )
paddle.matmul(Tensor([4, 8],"float32"), Tensor([8, 3],"float32"), transpose_y=False, )
paddle.Tensor.__add__(Tensor([4, 8],"float32"), 1e-05, )
paddle.Tensor.__getitem__(Tensor([4, 8],"float32"), tuple(Ellipsis,slice(None,-1,None),), )
paddle.Tensor.astype(Tensor([4, 8],"float32"), Dtype(bfloat16), )
paddle.Tensor.erfinv(x=Tensor([4, 8],"float32"), )
paddle.acosh(Tensor([4, 8],"float32"), )
paddle.clip(x=Tensor([3, 9],"float32"), min=None, max=5, )
paddle.concat(list[Tensor([2],"int64"),Tensor([30],"int64"),], axis=0, )
paddle.full(list[3,9,], -math.inf, dtype=type(numpy.float32), )
paddle.gather(Tensor([5, 8],"float32"), Tensor([40],"int64"), )
paddle.linalg.cholesky(Tensor([5, 5],"float32"), )
paddle.nn.functional.embedding(Tensor([2, 9],"int64"), weight=Tensor([50, 8],"float32"), )
paddle.sum(Tensor([0, 3],"float32"), list[], )
"""


def test_traces_replay_as_they_are(files, paddle):
    (files.project.path / "api.txt").write_text(TRACES)
    run = files.replay(name="api.txt")
    run.assert_green(13)
    assert "100% of 14 calls verified (13 of 13 distinct calls)" in run.text
    assert {"scale", "getitem", "cholesky"} <= run.by_operator.keys()


def test_rounded_positions_are_no_fault_of_an_interpolation(files, paddle):
    start = 'paddle.nn.functional.interpolate(Tensor([4, 4, 10, 10],"float32"), mode="bicubic", '
    (files.project.path / "api.txt").write_text(
        "\n".join(f"{start}size=list[{n},13,], )" for n in range(11, 31))
    )
    files.replay(name="api.txt").assert_green(20)


def test_in_static_mode_an_eager_call_has_no_verdict(files, paddle):
    (files.project.path / "api.txt").write_text(TRACES + 'paddle.abs_(Tensor([9],"float32"), )')
    run = files.replay("--op-mode=static", name="api.txt")
    assert run.code == 0 and run.by_operator["matmul"] == {"verified"}
    assert "only an eager program" in run.reasons["abs_"]


def test_a_trace_is_never_evaluated_and_names_only_operators(files, paddle):
    x = 'Tensor([3],"float32")'
    lines = {
        'paddle.abs(open("made", "w"), )': "is no tensor and no literal",
        f'paddle.exp({x}); open("made", "w")': "cannot be read",
        f'paddle.cos({x})(open("made", "w"))': "more than one call",
        f'paddle.save({x}, "made", )': "may reach a file",
        'paddle.vision.ops.read_file("api.txt", )': "may reach a file",
        'paddle.hub.list("made", )': "not among Paddle's operators",
        'paddle.framework.io.os.system("touch made", )': "not among Paddle's operators",
        f"paddle.Tensor.__reduce_ex__({x}, 2, )": "not among Paddle's operators",
        f"paddle.distributed.send({x}, )": "not among Paddle's operators",
        "paddle.nn.functional.sdpa.init_config()": "not among Paddle's operators",
        f"paddle.not_yet({x}, )": "has no operator",
        f"paddle.tan({x}": "cannot be read",
        f"paddle.tanh({'list[' * 5000}": "cannot be read",
        f'paddle.vision.ops.roi_pool({x}, {x}, Tensor([2],"int32"), 2, )': "its integers",
    }
    (files.project.path / "api.txt").write_text("\n".join([*lines, f"paddle.sin({x}, )"]))
    run = files.replay(name="api.txt")
    run.assert_green(1)
    assert not (files.project.path / "made").exists()
    for line, problem in lines.items():
        name = line.partition("(")[0].rpartition(".")[2].strip("_")
        assert problem in run.reasons[name], line


def test_paddles_kernels_for_files_and_peers_are_refused(files, paddle, tensor):
    names = ("read_file", "check_numerics", "all_reduce", "barrier", "c_split", "run_program")
    files.write(*((f"_C_ops.{name}", tensor(3)) for name in names), backend="paddle")
    run = files.replay()
    assert run.code == 1 and all("may reach a file" in run.reasons[name] for name in names)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["float32", "inf"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from([*calls._TAGS, *vars(tensors.Tensor((), None))]), inner)
    ),
    max_leaves=8,
)


@given(JSON, JSON)
def test_any_line_is_a_call_or_is_refused(first, second):
    line = {"count": 1, "backend": "torch", "op": "x", "args": [first], "attrs": second}
    try:
        call = calls.from_line(json.dumps(line))
    except ValueError as error:
        assert str(error)
    else:
        assert call.dtype.name and len(call.key) == 10


@given(
    arrays.arrays(
        st.sampled_from(["int64", "int8", "uint8", "float32", "float16", "bool"]),
        arrays.array_shapes(min_dims=0, max_dims=3, max_side=6),
    ),
    st.sets(st.integers(-100, 40)),
)
def test_new_values_keep_to_the_old_ones_properties(old, shown):
    described = tensors.described(tensors.Tensor(old.shape, old.dtype), old, shown)
    line = json.dumps({"count": 1} | calls.to_fields(calls.Call("torch", "x", (described,))))
    call = calls.from_line(line)
    assert call.args == (described,)
    if not described.range and old.dtype != bool:
        return
    (new,) = inputs.arguments_of(call, np.random.default_rng(0), inputs.Style()).args
    assert (new.shape, new.dtype) == (old.shape, old.dtype)
    if old.dtype.kind in "iu":
        assert min(old.min(), 1) <= new.min() and new.max() <= max(old.max(), 0)
        assert described.total in (None, new.sum())
        assert len(described.distinct) < max(old.ndim, 1) or np.unique(new).size == new.size
    elif old.dtype.kind == "f" and np.isfinite(old).all():
        assert np.isfinite(new).all() and (old.min() < 0 or new.min() >= 0)
        assert abs(old).max() > 1 or abs(new).max() <= 1
    if described.sorted:
        assert (new[..., 1:] >= new[..., :-1]).all()
