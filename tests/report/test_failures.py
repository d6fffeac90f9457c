"""`--op-save-failures` and `load_failure`."""

import io
import json
import re
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from pytest_opverify import load_failure
from pytest_opverify.report import failures

STORED = Path(__file__).parent / "stored" / "failure-1.npz"
SAVE = "--op-save-failures=saved"


def saved():
    return [load_failure(path) for path in sorted(Path("saved").iterdir())]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "complex64", "int8"])
def test_inputs_and_outputs_come_back_bit_for_bit(project, dtype):
    run = project.write(
        f"""
        @op_case(lambda x, by: x.copy(), ref=lambda x, by: x + by, places="cpu", dtypes="{dtype}")
        def test_it(op, dtype): op.check(np.arange(6).reshape(2, 3).astype(dtype), by=40)
        """
    ).run(SAVE, "--op-seed=3", "--op-report=r.json")
    (failure,) = saved()
    x = np.arange(6).reshape(2, 3)
    for array in (*failure.args, failure.actual):
        assert array.dtype.name == dtype and array.tobytes() == x.astype(array.dtype).tobytes()
    assert np.array_equal(failure.expected, x + 40) and failure.attrs == {"by": 40}
    assert (failure.dtype, failure.seed, failure.unsaved) == (dtype, 3, ())
    (case,) = project.report()["cases"]
    assert (failure.id, failure.message, failure.rerun) == (
        case["id"],
        case["message"],
        case["rerun"],
    )
    assert "saved 1 failure in" in run.text
    with np.load(Path("saved", *case["saved"]), allow_pickle=False) as archive:
        assert not any(archive[name].dtype.hasobject for name in archive)


def test_a_frameworks_failure_loads_and_replays_where_there_is_none(project, torch):
    project.write(
        """
        import torch

        @op_case(torch.floor, ref=np.ceil, places="cpu", dtypes="bfloat16")
        def test_it(op, gen, place): op.check(place.tensor(gen(8)))
        """
    ).run(SAVE)
    project.without_frameworks().write(
        """
        import glob
        from pytest_opverify import load_failure

        @op_case(np.floor, places="cpu", dtypes="bfloat16")
        def test_it(op):
            failure = load_failure(*glob.glob("saved/*"))
            op.check(*failure.args, **failure.attrs, expect=failure.actual)
        """
    )
    assert project.spawn().summary[-1] == "cases: 1 verified"


def test_arguments_keep_their_types_and_what_needs_pickle_is_named(project):
    values = (
        "[np.ones(2, 'f'), (np.int8(3), None)], {1: 2j, 'k': float('inf')}, slice(1, None), ..., "
        "range(3), np.dtype('int16'), 'é', 2**70"
    )
    project.write(
        f"""
        def refusing(*args, **attrs): raise RuntimeError("no")

        @op_case(refusing, places="cpu", dtypes="float32")
        def test_it(op): op({values}, function=len)
        """
    ).run(SAVE)
    (failure,) = saved()
    assert repr(failure.args) == repr(eval(values))
    assert failure.unsaved == (failure.attrs["function"],) == ("<built-in function len>",)
    assert failure.actual is None and failure.message.startswith("RuntimeError: no")


def test_a_wrong_gradient(project):
    project.write(
        """
        @op_case(np.square, ref=np.square, places="cpu", dtypes="float64")
        def test_it(op, gen): op.check_grad(gen(5), backward=lambda grad, x: 3 * x * grad)
        """
    ).run(SAVE)
    (failure,) = saved()
    product = failure.args[0] * np.ravel(failure.grad_output)
    assert np.allclose(failure.actual, 3 * product) and np.allclose(failure.expected, 2 * product)


def test_explore_saves_the_shrunk_sample_of_each_family(project):
    project.write(
        """
        def flawed(x): return np.nan_to_num(x, posinf=np.inf, neginf=-np.inf)

        @op_case(flawed, ref=lambda x: +x, places="cpu", dtypes="float32")
        def test_it(op, gen): op.explore(gen((8, 8)), only="nan")
        """
    ).run(SAVE)
    (failure,) = saved()
    assert failure.family == "nan" and failure.args[0].size == 1
    assert np.isnan(failure.expected).all() and not failure.actual.any()


def test_slots_and_assert_close(project):
    project.write(
        """
        @op_case(lambda X: X + 1, places="cpu", dtypes="int8")
        def test_it(op, scope):
            scope["x"] = np.zeros(2, "int8")
            op.run(scope, inputs={"X": "x"}, outputs={"Out": "y"})
            assert_close(scope["y"], np.full(2, 5, "int8"))
        """
    ).run(SAVE)
    (failure,) = saved()
    found = (failure.attrs["X"], failure.actual, failure.expected)
    assert [array.tolist() for array in found] == [[0, 0], [1, 1], [5, 5]]


def test_an_old_optest(project, paddle):
    project.write(
        """
        from op_test import OpTest

        class TestIt(OpTest):
            def test_it(self):
                self.op_type, self.attrs = "scale", {"scale": 2.0}
                self.inputs, self.outputs = {"X": np.ones(1)}, {"Out": np.full(1, 3.0)}
                self.check_output()
        """
    ).run(SAVE, "--op-legacy", "--op-place=cpu")
    (failure,) = saved()
    assert failure.attrs == {"X": 1, "scale": 2}
    assert (failure.actual, failure.expected) == ({"Out": 2}, {"Out": 3})


def test_any_id_makes_a_plain_file_name_and_a_command_that_works(project):
    texts = ["../up", "a b", "a;b", "$(touch x)", "'", "x" * 400]
    project.write(
        f"""
        @op_case(np.abs, ref=np.negative, places="cpu", dtypes="int8")
        @pytest.mark.parametrize("text", {texts})
        def test_it(op, text): op.check(np.ones(2, "int8"))
        """
    ).run(SAVE)
    names = [path.name for path in Path("saved").iterdir()]
    assert len(names) == len(texts) and all(re.fullmatch(r"\w[\w-]{,120}\.npz", n) for n in names)
    for failure in saved():
        assert "cases: 0 verified, 1 failed" in project.shell(failure.rerun).summary
    assert not Path("x").exists()


def test_a_bad_folder_is_refused_and_a_huge_failure_is_named(project, monkeypatch):
    project.write(
        """
        @op_case(np.abs, ref=np.negative, places="cpu", dtypes="int8")
        def test_it(op): op.check(np.ones(2**20, "int8"))
        """
    )
    project.run("--op-save-failures=test_it.py").assert_refused("--op-save-failures: cannot write")
    monkeypatch.setattr(failures, "LARGEST", 2**20)
    assert "was not saved: " in project.run(SAVE).text and not saved()


def test_a_stored_failure_of_version_1_opens_whole():
    failure = load_failure(STORED)
    assert failure.args[0].dtype == failure.actual.dtype == ml_dtypes.bfloat16
    assert failure.args[0].tolist() == [[1.5, -2], [0.25, 3]] and failure.attrs == {"axes": (1, 0)}
    assert failure.actual.tolist() == [[1.5, -2], [0.25, 3]]
    assert failure.expected.tolist() == [[1.5, 0.25], [-2, 3]]
    assert (failure.operator, failure.place, failure.seed) == ("transpose", "cpu", 0)


def archive(**changes):
    with np.load(STORED) as stored:
        arrays = dict(stored)
    index = json.loads(arrays["failure"].item()) | changes.pop("index", {})
    file = io.BytesIO()
    np.savez(file, **arrays | {"failure": np.array(json.dumps(index).encode())} | changes)
    return file.getvalue()


class Trap:
    def __reduce__(self):
        return sys.exit, ("it was unpickled",)


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (lambda: archive()[:-50], "cut off or damaged"),
        (lambda: b"", "cut off or damaged"),
        (lambda: b"text", "no pytest-opverify failure"),
        (lambda: archive(index={"format": "other"}), "no pytest-opverify failure"),
        (lambda: archive(index={"version": 2}), "Upgrade pytest-opverify"),
        (lambda: archive(args_0=np.array([Trap()])), "cut off or damaged"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, data, phrase):
    (tmp_path / "f.npz").write_bytes(data())
    with pytest.raises(ValueError, match=rf"f\.npz: .*{phrase}"):
        load_failure(tmp_path / "f.npz")


def test_the_size_limit_holds_for_the_unpacked_data(tmp_path, monkeypatch):
    monkeypatch.setattr(failures, "LARGEST", 2**20)
    with zipfile.ZipFile(tmp_path / "f.npz", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("failure.npy", bytes(2**21))
    with pytest.raises(ValueError, match="more than 1 MB"):
        load_failure(tmp_path / "f.npz")
