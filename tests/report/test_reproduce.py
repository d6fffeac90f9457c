"""A failure as its developer gets it: the call, its strides, a script, and the debugger."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from pytest_opverify import load_failure
from pytest_opverify.__main__ import main

STORED = Path(__file__).parent / "stored"
# Runs a script where importing any of these fails.
ALONE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["pytest", "_pytest", "pluggy", "pytest_opverify"]))
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""
BUG = "import os\ndef bug(): return int(os.environ.get('BUG', 0))\n"
# The script has names of its own, and a test may change a constant.
BUG += "MODE = []\ndef main(x): return -x + bug() * len(MODE)\n"


@pytest.fixture
def reproduce(capfd):
    def reproduce(path):
        capfd.readouterr()
        assert main(["reproduce", str(path)]) == 0
        Path("script.py").write_text(capfd.readouterr().out, encoding="utf-8")
        return Path("script.py").read_text(encoding="utf-8")

    return reproduce


def status(**environment):
    words, environment = [sys.executable, "-B", "-c", ALONE, "script.py"], os.environ | environment
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    return done.returncode, (done.stdout + done.stderr).strip()


@pytest.fixture
def failures(project, monkeypatch):
    def failures(source, *flags):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("BUG", "1")
            project.write(BUG + textwrap.dedent(source))
            run = project.run(
                "--op-place=cpu", "--op-save-failures=saved", "--op-report=r.json", *flags
            )
        assert run.code == 1, run.text
        return sorted(Path("saved").iterdir())

    return failures


def test_the_script_fails_without_pytest_and_passes_once_the_kernel_is_mended(project, reproduce):
    kernel = "import numpy as np\ndef rows(x, scale): return x[:, :{}].sum(-1) * np.float32(scale)"
    Path("lib").mkdir()
    Path("lib/kernels.py").write_text(kernel.format(296))
    project.ini("pythonpath = lib").write(
        """
        from kernels import rows

        @op_case(rows, ref=lambda x, scale: x.sum(-1) * scale, places="cpu", dtypes="float32")
        def test_rows(op, gen): op.check(gen((50, 300)), scale=0.5)
        """
    )
    run = project.spawn("--op-save-failures=saved")
    assert "call: rows(float32 (50, 300) strides (300, 1), scale=0.5)" in run.text
    assert "pytest" not in reproduce(*Path("saved").iterdir())
    code, text = status()
    assert code == 1 and "output 0 differs in 50 of 50 elements" in text
    Path("lib/kernels.py").write_text(kernel.format(""))
    assert status() == (0, "PASSED")


NUMPY = {
    "strides": (
        "lambda x: np.ravel(x, 'K').reshape(x.shape) if bug() else x.copy(), ref=np.copy",
        "op.explore(gen((3, 5)), only='transposed')",
    ),
    "raises": (
        "lambda x: x[0] + x if bug() else x + x[:1], ref=lambda x: x + x[:1]",
        "op.explore(gen(5), only='empty')",
    ),
    "names": ("lambda x: main(x), ref=np.negative", "MODE.append(bug()); op.check(gen(5))"),
    "scalar": (
        "lambda x, s: x + bug() * isinstance(s, np.float32), ref=lambda x, s: x",
        "op.check(gen(5), np.float32(2))",
    ),
    "file": ("lambda x: x + bug() * os.path.isfile(__file__), ref=lambda x: x", "op.check(gen(5))"),
    "shape": ("lambda x: x[bug():], ref=lambda x: x", "op.check(gen(5))"),
    "dtype": (
        "lambda x: x.astype('f8' if bug() else x.dtype), ref=lambda x: x",
        "op.check(gen(5))",
    ),
    "changes": (
        "lambda x: np.negative(x, out=x if bug() else None), ref=np.negative",
        "op.check(gen(5))",
    ),
    "buffer": (
        "lambda x, out: np.copyto(out, x + bug()), ref=lambda x: x",
        "op.check(gen(5), out=gen(5))",
    ),
    "subtle": (
        "lambda x: np.exp(x) * np.float32(1 + 3e-6 * bug()), ref=np.exp",
        "op.check(gen(99))",
    ),
    "stated": (
        "lambda x: x + np.float32(0.01 + bug()), ref=lambda x: x, atol=0.02",
        "op.check(gen(99, low=3, high=9))",
    ),
    "nested": (
        "lambda xs: {'b': xs[0] + bug(), 'a': xs[1].argmax()}, "
        "ref=lambda xs: {'a': xs[1].argmax(), 'b': xs[0]}",
        "op.check([gen(5), gen(7)])",
    ),
    "backward": (
        "np.multiply, ref=np.multiply",
        "op.check_grad(gen(5), gen(5), backward=lambda g, x, y: (g * y, g * x * (1 + bug())))",
    ),
}


@pytest.mark.parametrize("kind", NUMPY)
def test_each_kind_of_failure(failures, reproduce, kind):
    marker, body = NUMPY[kind]
    (path,) = failures(f"@op_case({marker}, dtypes='float32')\ndef test_it(op, gen): {body}")
    reproduce(path)
    assert status(BUG="1")[0] == 1
    assert status() == (0, "PASSED")


FRAMEWORKS = {
    "torch": """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(context, g):
                return g * context.saved_tensors[0] * (2 + bug() * (not g.is_contiguous()))

        kernel = Square.apply
        """,
    "paddle": "def kernel(x): return x * (x.detach() if bug() else x)",
    "jax": "def kernel(x): return x * (jax.lax.stop_gradient(x) if bug() else x)",
}


@pytest.mark.parametrize("backend", FRAMEWORKS)
def test_a_wrong_gradient_in_each_framework(failures, reproduce, request, backend):
    request.getfixturevalue(backend)
    dtype = "float32" if backend == "paddle" else "bfloat16"
    (path,) = failures(
        f"import {backend}\n{textwrap.dedent(FRAMEWORKS[backend])}\n"
        f"@op_case(kernel, ref=np.square, backends={backend!r}, dtypes={dtype!r})\n"
        "def test_it(op, gen): op.check_grad(gen((3, 5)))"
    )
    reproduce(path)
    code, text = status(BUG="1")
    assert code == 1 and "the gradient of input 0 differs" in text, text
    assert status()[0] == 0


@pytest.mark.usefixtures("torch")
def test_the_strides_of_the_tests_own_tensor_are_named_saved_and_used_again(project, failures):
    (path,) = failures(
        """
        import glob, pytest_opverify

        kernel = lambda x: x + (x.stride() == (2, 12))

        @op_case(kernel, ref=lambda x: x, backends="torch", dtypes="float32")
        @pytest.mark.parametrize("path", [None, *glob.glob("saved/*")], ids=bool)
        def test_it(op, gen, place, path):
            if path:
                op.check(*pytest_opverify.load_failure(path).args)
            else:
                op.check(place.tensor(gen((4, 12)))[:, 1::2].T)
        """
    )
    (array,) = load_failure(path).args
    assert (array.shape, array.strides) == ((6, 4), (8, 48))
    line = "call: it(float32 (6, 4) strides (2, 12) offset 1)"
    project.run("--op-place=cpu", "--op-report=r.json")
    assert [case["message"].splitlines()[-1] for case in project.report()["cases"]] == [line] * 2


def test_the_error_of_a_kernel_names_its_call_too(project, failures):
    failures(
        """
        class Secret:
            def __repr__(self): return "hunter2"

        @op_case(lambda x, **attrs: 1 / 0, ref=lambda x, **attrs: x, dtypes="int8")
        def test_it(op, gen): op.check([gen(2)], axis=(0, 1), key=Secret())
        """
    )
    assert project.report()["cases"][0]["message"].splitlines() == [
        "ZeroDivisionError: division by zero",
        "call: it([int8 (2,) strides (1,)], axis=(0, 1), key=<Secret>)",
    ]


def test_a_script_that_cannot_show_the_failure_does_not_pass(failures, reproduce):
    paths = failures(
        """
        def cached(x, memory={}):
            return memory.setdefault((x.ctypes.data, x.shape), -x)

        @op_case(cached, ref=np.negative, dtypes="float32")
        def test_a(op, gen): op.explore(gen(9), only="state")

        @op_case(dtypes="float32")
        def test_b(place, gen): assert_close(place.numpy(place.tensor(gen(9))), gen(9))
        """
    )
    for path in paths:
        reproduce(path)
        assert status()[0] in (1, 2)
    code, text = status()
    assert code == 2 and "Cannot call the operator" in text


def test_names_and_messages_stay_text(project, failures, reproduce):
    text = "\"\"\"'''\\\n\r\x0c\u2028$data\nopen('hacked', 'w') #"
    (path,) = failures(
        f"""
        def kernel(x, **attrs):
            if bug(): raise ValueError(attrs[{text!r}])
            return x
        kernel.__name__ = {text!r}

        @op_case(kernel, ref=lambda x, **attrs: x, dtypes="int8")
        @pytest.mark.parametrize("text", [{text!r}])
        def test_it(op, gen, text): op.check(gen(3), **{{text: text}})
        """
    )
    reproduce(path)
    assert (status(BUG="1")[0], status()[0]) == (1, 0) and not Path("hacked").exists()


def test_a_file_of_the_first_release_gives_a_script_too(project, failures, reproduce):
    reproduce(STORED / "failure-1.npz")
    code, text = status()
    assert code == 2 and "another function may be meant" in text
    (path,) = failures(
        "@op_case(np.sin, ref=np.tanh, dtypes='float32')\ndef test_it(op, gen): op.check(gen(9))"
    )
    members = dict(np.load(path))
    index = json.loads(members["failure"].item())
    del index["script"]
    np.savez(path, **members | {"failure": np.array(json.dumps(index).encode())})
    reproduce(path)
    assert status()[0] == 1


@pytest.mark.parametrize("wrong", ["x + 1", "x.astype('f8')"])
def test_a_half_mended_kernel_still_fails(failures, reproduce, wrong):
    first = "1 / 0" if wrong == "x + 1" else "x + 1"
    (path,) = failures(
        f"""
        @op_case(lambda x: {first} if bug() == 1 else {wrong} if bug() else x, ref=np.copy)
        def test_it(op, gen): op.check(gen(9))
        """,
        "--op-dtype=float32",
    )
    reproduce(path)
    assert [status(BUG=bug)[0] for bug in "120"] == [1, 1, 0]


@pytest.mark.parametrize(
    ("backend", "marker", "attrs"),
    [
        ("paddle", "modes='static', dtypes='float32'", "dtype=paddle.float32"),
        ("torch", "dtypes='bfloat16'", "dtype=torch.bfloat16"),
    ],
)
def test_modes_and_dtypes_of_a_framework(failures, reproduce, request, backend, marker, attrs):
    request.getfixturevalue(backend)
    (path,) = failures(
        f"""
        import {backend}, ml_dtypes

        def kernel(x, dtype):
            return x + {backend}.ones([9], dtype=dtype) * bug() * bool(ml_dtypes)

        @op_case(kernel, ref=lambda x, dtype: x, backends={backend!r}, {marker})
        def test_it(op, gen): op.check(gen(9), {attrs})
        """
    )
    reproduce(path)
    assert (status(BUG="1")[0], status()[0]) == (1, 0)


@pytest.mark.usefixtures("onnxruntime")
def test_an_operator_of_onnx(failures, reproduce):
    (path,) = failures(
        """
        @op_case("ReduceMax", ref=lambda x, axes, keepdims: x.min(1), backends="onnxruntime")
        def test_it(op, gen): op.check(gen((3, 9)), [1], keepdims=0)
        """,
        "--op-dtype=float32",
    )
    script = reproduce(path)
    assert status()[0] == 1
    Path("script.py").write_text(script.replace("'name': 'ReduceMax'", "'name': 'ReduceMin'"))
    assert status() == (0, "PASSED")


def test_an_op_test_on_a_vendors_device(toy, reproduce, monkeypatch):
    monkeypatch.setenv("TOY_SQUARE", "1.5")
    toy.write(
        """
        import paddle
        from pytest_opverify.optest import OpTest

        class TestSquare(OpTest):
            def test_it(self):
                self.op_type, x = "square", np.random.rand(3, 9).astype("float32")
                self.inputs, self.outputs = {"X": x}, {"Out": x * x}
                self.check_output_with_place(paddle.CustomPlace("toy", 1))
        """
    ).spawn("--op-save-failures=saved")
    reproduce(*Path("saved").iterdir())
    code, text = status()
    assert code == 1 and "output 0 differs in 27 of 27 elements" in text, text
    assert status(TOY_SQUARE="1")[0] == 0


def test_no_secret_and_no_private_path_is_saved(failures, reproduce, monkeypatch, tmp_path_factory):
    private = tmp_path_factory.mktemp("private")
    monkeypatch.setenv("ACME_TOKEN", "hunter2-hunter2")
    monkeypatch.setenv("SDK", str(private / "lib.so"))
    paths = failures(
        """
        import functools

        def launch(x, key): return x + bug()
        def closing(key): return lambda x: launch(x, key)

        @op_case(closing(os.environ["ACME_TOKEN"]), ref=np.copy, dtypes="int8")
        @op_case(functools.partial(launch, key=os.environ["SDK"]), ref=np.copy, dtypes="int8")
        def test_a(op, gen): op.check(gen(9))

        @op_case(launch, ref=lambda x, key: x, dtypes="int8")
        @pytest.mark.parametrize("name", ["ACME_TOKEN", "SDK"])
        def test_b(op, gen, name): op.check(gen(9), key=os.environ[name])
        """
    )
    assert len(paths) == 4
    for path in paths:
        text = path.read_bytes().decode("latin-1") + reproduce(path) + Path("r.json").read_text()
        assert "hunter2" not in text and private.name not in text and status(BUG="1")[0] == 2


def test_a_stored_file_with_strides_and_source_opens_whole(project, reproduce):
    (array,) = load_failure(STORED / "failure-1-script.npz").args
    assert array.flags.f_contiguous and not array.flags.c_contiguous
    reproduce(STORED / "failure-1-script.npz")
    assert (status(BUG="1")[0], status()) == (1, (0, "PASSED"))


def test_a_foreign_file_is_refused(project, command):
    Path("f.npz").write_text("no archive")
    code, (line,) = command("reproduce", "f.npz")
    assert code == 2 and "it is no pytest-opverify failure" in line


def test_the_debugger_stops_where_the_inputs_are(project):
    project.write(
        """
        @op_case(lambda x, n: x + n, ref=lambda x, n: x, places="cpu", dtypes="int8")
        def test_it(op): op.check(np.int8([7, 8]), n=2)
        """
    )
    asked = "p inputs[0].tolist(), attrs, actual.tolist(), expected.tolist()\nc\n"
    words = [sys.executable, "-m", "pytest", "-ppytest_opverify", "--pdb"]
    text = subprocess.run(words, input=asked, capture_output=True, text=True).stdout
    assert "([7, 8], {'n': 2}, [9, 10], [7, 8])" in text, text
