"""`create_test_class`, `@op_case` on an `OpTest`, and the migration from one to the other."""

import re
import subprocess
import sys

import pytest

IMPORTS = """
from get_test_cover_info import XPUOpTestWrapper, create_test_class, get_xpu_op_support_types
from op_test_xpu import XPUOpTest
"""
WRAPPER = """
class Wrap(XPUOpTestWrapper):
    def __init__(self):
        self.op_name = "{op}"
        self.use_dynamic_create_class = False

    class TestSum(XPUOpTest):
        count = 2

        def setUp(self):
            self.op_type, self.dtype, self.place = "sum", self.in_type, paddle.XPUPlace(0)
            x = np.arange(1, 5, dtype="float32")
            data = convert_float_to_uint16 if self.in_type_str == "bfloat16" else self.in_type
            self.inputs = {{"X": [(f"x{{i}}", data(x)) for i in range(self.count)]}}
            self.outputs = {{"Out": data(x * self.count)}}

        def test_output(self):
            self.check_output()

        def test_gradient(self):
            self.check_grad_with_place(self.place, ["x0"], "Out")

    class TestThree(TestSum):
        count = 3


for name in get_xpu_op_support_types("{op}"):
    create_test_class(globals(), Wrap, name{more})
"""
ON_CPU = "--op-redirect=xpu=cpu"


@pytest.fixture
def wrapped(old):
    def write(op="sum", more="", after=""):
        return old(IMPORTS + WRAPPER.format(op=op, more=more) + after)

    return write


def test_it_makes_a_class_for_each_dtype_of_the_registrys_operator(wrapped):
    run = wrapped().run(ON_CPU)
    assert run.code == 0
    assert run.outcomes["TestThree_int32::test_output[paddle-xpu_on_cpu-int32]"] == "passed"
    # The API's `sum` is another operator, and has bool.
    assert not any("bool" in name for name in run.ids)
    assert re.match(r"redirected .*bfloat16 .*float32", run.rows["sum paddle xpu on cpu"])


def test_without_an_xpu_each_case_skips(wrapped):
    run = wrapped().run()
    assert set(run.outcomes.values()) == {"skipped"}
    assert run.summary[0].startswith(f"xpu: {len(run.ids)} cases not run")


@pytest.mark.parametrize(
    ("flags", "count"),
    [(["--op-dtype=float32"], 4), (["--op-dtype=float32", "--op-name=sum"], 4)],
)
def test_the_flags_deselect(wrapped, flags, count):
    run = wrapped().run(ON_CPU, "--op-place=xpu", *flags)
    assert (run.code, list(run.outcomes.values())) == (0, ["passed"] * count)
    assert wrapped().run(ON_CPU, "--op-place=cpu").ids == []


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("TYPE", "int8,float32"),
        ("OP_TYPE", "sum_float32"),
        ("DEVICE_OP_TYPE", "xpu3_sum_float32"),
    ],
)
def test_a_white_list_leaves_a_dtype_out(wrapped, monkeypatch, variable, value):
    monkeypatch.setenv(f"XPU_TEST_{variable}_WHITE_LIST", value)
    run = wrapped().run(ON_CPU, "--op-dtype=float32,float64")
    assert {name.rpartition("-")[2] for name in run.ids} == {"float64]"}


@pytest.mark.parametrize(
    ("op", "variable", "why"),
    [("only_on_xpu", "", "it has none"), ("sum", "OP", "all are on XPU_TEST_OP_WHITE_LIST")],
)
def test_an_empty_support_list_is_a_skip(wrapped, monkeypatch, op, variable, why):
    monkeypatch.setenv(f"XPU_TEST_{variable}_WHITE_LIST", "sum")
    run = wrapped(op).run(ON_CPU)
    assert list(run.outcomes.values()) == ["skipped"]
    assert run.summary[0].startswith(f"{op}: expands to nothing") and why in run.summary[0]


@pytest.mark.parametrize(
    ("more", "outcome"),
    [
        ("ignore_device_version=[V.XPU1]", "passed"),
        ("ignore_device_version=[V.XPU3]", "skipped"),
        ("test_device_version=[V.XPU2, V.XPU3]", "passed"),
        ("test_device_version=[V.XPU2]", "skipped"),
    ],
)
def test_version_filters_take_another_place_for_the_newest_xpu(wrapped, more, outcome):
    project = wrapped(more=", " + more.replace("V.", "paddle.base.core.XPUVersion."))
    assert list(project.run(ON_CPU, "--op-dtype=float32").outcomes.values()) == [outcome] * 4


def test_dynamic_classes(wrapped):
    project = wrapped(
        after="""
class Dynamic(XPUOpTestWrapper):
    op_name, use_dynamic_create_class = "sum", True

    def dynamic_create_class(self):
        return Wrap.TestSum, [[f"Of{n}", {"count": 5}] for n in (5, [2])]

create_test_class(globals(), Dynamic, "int64")
assert (Of5_int64.count, Of5_int64.in_type, Of5_int64.in_type_str) == (5, np.int64, "int64")
"""
    )
    run = project.run(ON_CPU, "test_it.py::Of5_int64::test_output", "test_it.py::Of(2)_int64")
    assert len(run.ids) == 3 and len(run.having("passed")) == 2


def test_a_class_whose_name_a_later_one_takes_is_a_skip(wrapped):
    run = wrapped(
        after="""
class Later(XPUOpTestWrapper):
    op_name = "sum"
    class TestThree(Wrap.TestSum): pass

create_test_class(globals(), Later, "int64")
"""
    ).run(ON_CPU, "-k", "Three_int64 and output", "-rs")
    assert sorted(run.outcomes.values()) == ["passed", "skipped"]
    assert "a later TestThree_int64 has taken this class's name" in run.text


def test_the_xpus_tolerances(old):
    run = old(
        IMPORTS
        + """
class TestSingle(XPUOpTest, Square):
    error = 5e-4
    def test_it(self): self.check_output()

class TestFar(TestSingle): error = 5e-3
class TestDouble(TestSingle): dtype = np.float64
"""
    ).run(ON_CPU)
    assert (len(run.having("failed")), run.having("passed")) == (2, ["TestSingle::test_it"])


def cases_of(run):
    return sorted((re.sub(r"_[a-z0-9]+::", "::", i), o) for i, o in run.outcomes.items())


def migrate(path):
    pytest.importorskip("libcst")
    command = [sys.executable, "-m", "pytest_opverify", "migrate", "--write", path]
    subprocess.run(command, check=True, capture_output=True)


@pytest.mark.parametrize("flags", [[], [ON_CPU]], ids=["absent", "redirected"])
def test_a_migrated_file_runs_the_same_cases(wrapped, flags):
    project = wrapped()
    before = project.run(*flags)
    migrate(path := project.pytester.path / "test_it.py")
    assert "create_test_class" not in path.read_text()
    after = project.run(*flags)
    assert (cases_of(after), after.summary) == (cases_of(before), before.summary)
    assert len(before.ids) > 20


def test_a_migrated_file_obeys_the_white_lists(wrapped, monkeypatch):
    project = wrapped()
    migrate(project.pytester.path / "test_it.py")
    monkeypatch.setenv("XPU_TEST_OP_TYPE_WHITE_LIST", "sum_float32")
    run = project.run(ON_CPU, "--op-dtype=float32,float64")
    assert {name.rpartition("-")[2] for name in run.ids} == {"float64]"}


def test_a_migrated_file_skips_an_operator_that_this_build_lacks(wrapped):
    project = wrapped("only_on_xpu")
    migrate(project.pytester.path / "test_it.py")
    run = project.run(ON_CPU)
    assert set(run.outcomes.values()) == {"skipped"}
    assert run.summary[0].startswith("only_on_xpu: expands to nothing")


MARKED = """
    @op_case{}
    class TestIt(OpTest):
        def setUp(self):
            self.op_type = "abs"
            self.inputs = {{"X": np.array([-2, 3]).astype({})}}
            self.outputs = {{"Out": abs(self.inputs["X"]) + {}}}

        def test_it(self): self.{}
"""


@pytest.mark.parametrize("marker", ["", "('abs')"])
@pytest.mark.parametrize("check", ["check_output()", "check_output_with_place(self.place)"])
def test_a_marked_op_test_expands_over_paddles_kernels(old, marker, check):
    run = old(MARKED.format(marker, "self.dtype", 0, check)).run(ON_CPU)
    assert run.code == 0 and all("[paddle-" in name for name in run.ids)
    assert re.fullmatch(r"verified .*int32 .*float64.*", run.rows["abs paddle cpu"])
    assert run.rows["abs paddle xpu on cpu"] == run.rows["abs paddle cpu"].replace(
        "verified", "redirected"
    )


def test_a_marked_op_test_goes_by_its_op_type(old):
    project = old(MARKED.format("(dtypes='floating')", "self.dtype", 0, "check_output()"))
    assert "float64" in project.run("--op-name=abs").rows["abs paddle cpu"]


def test_a_marked_op_test_is_held_to_its_id(old):
    marker = "(places='xpu', dtypes='float64')"
    elsewhere = MARKED.format(marker, "self.dtype", 0, "check_output_with_place(paddle.CPUPlace())")
    run = old(elsewhere).run(ON_CPU, "-rs")
    assert run.having("skipped") and "its id says xpu, but it checks only cpu" in run.text
    run = old(MARKED.format(marker, "'float32'", 0, "check_output()")).run(ON_CPU)
    assert run.rows == {"abs paddle xpu on cpu": "unchecked float32"}
    assert "It has float32, not float64" in run.text


def test_a_markers_tolerance_and_modes_apply(old):
    marker = "(places='cpu', dtypes='float32', modes='all', atol=0.5)"
    run = old(MARKED.format(marker, "self.dtype", 0.25, "check_output()")).run()
    assert list(run.rows) == ["abs paddle cpu", "abs paddle static cpu"]
    run.assert_green(2)


@pytest.fixture
def samples(project, paddle, root):
    """Files of Paddle's own tests, which are not ours to keep in this repository."""
    folder = root.parent / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the samples are not beside this checkout")
    for name in ("assign_value", "meshgrid_xpu", "tensor_array", "where_index"):
        copy = project.pytester.path / f"test_{name}.py"
        copy.write_bytes((folder / f"{name}.txt").read_bytes())
    return project


def test_paddles_own_files_pass_unchanged(samples):
    run = samples.spawn("--op-legacy", ON_CPU)
    assert (run.code, set(run.outcomes.values())) == (0, {"passed"}), run.text
    assert len(run.ids) >= 23 and len(run.rows) == 3


def test_paddles_own_file_runs_the_same_when_migrated(samples):
    before = samples.run("--op-legacy", ON_CPU, "test_meshgrid_xpu.py")
    migrate(path := samples.pytester.path / "test_meshgrid_xpu.py")
    assert "create_test_class" not in path.read_text()
    after = samples.run("--op-legacy", ON_CPU, "test_meshgrid_xpu.py")
    assert (cases_of(after), after.summary) == (cases_of(before), before.summary)
    after.assert_green(len(before.ids))
