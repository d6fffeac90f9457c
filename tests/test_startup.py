import importlib.metadata
import itertools

import pytest

CASE = """
@op_case(np.negative, ref=lambda x: -x, dtypes="float32", places="cpu")
def test_a(op, gen):
    op.check(gen(3))
"""
WAYS = [
    ways for n in (1, 2, 3) for ways in itertools.combinations(("flag", "entry", "conftest"), n)
]


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
@pytest.mark.parametrize("ways", WAYS, ids="+".join)
def test_loads_by_any_mix_of_ways(project, monkeypatch, ways, workers):
    load = ["-p", "pytest_opverify"] if "flag" in ways else []
    if "entry" in ways:
        if not importlib.metadata.entry_points(group="pytest11", name="pytest_opverify"):
            pytest.skip("this is a bare checkout, which has no entry point")
        monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    else:
        load += ["-p", "xdist.plugin"]
    if "conftest" in ways:
        project.conftest("import pytest_opverify\npytest_plugins = ['pytest_opverify']")
    run = project.write(CASE).spawn(
        workers, "--strict-markers", "-Werror::pytest.PytestAssertRewriteWarning", load=load
    )
    assert run.code == 0, run.text
    assert run.summary[-1] == "cases: 1 verified"
    assert run.text.count("operator verification") == 1


def test_loads_from_a_test_module(project):
    run = project.write(CASE + "pytest_plugins = ['pytest_opverify']").spawn(load=())
    assert run.summary[-1] == "cases: 1 verified"


@pytest.mark.parametrize("ini", ["", "op_place = cpu\nop_backend = paddle"])
def test_a_project_without_the_marker_imports_no_array_library(project, ini):
    project.ini(ini).pytester.makepyfile(
        """
        import sys
        from pytest_opverify import op_case

        def test_plain():
            assert not {"numpy", "ml_dtypes", "paddle", "torch", "jax"} & set(sys.modules)
        """
    )
    run = project.spawn()
    run.assert_green(1)
    assert run.summary == []


@pytest.mark.parametrize(
    "flag",
    ["backend=numpy", "place=cpu", "dtype=float32", "name=negative", "mode=eager"],
)
def test_no_framework_is_imported_for_cases_that_a_flag_leaves_out(project, flag):
    project.write(
        CASE
        + """
@op_case("add", backends="paddle", places="xpu", dtypes="int64", modes="static")
def test_b(op):
    raise AssertionError

def test_imports():
    import sys
    assert "paddle" not in sys.modules
"""
    )
    project.spawn(f"--op-{flag}").assert_green(2)


def test_assert_close_works_outside_pytest(project):
    result = project.pytester.runpython_c(
        "from pytest_opverify import assert_close; assert_close(1.0, 1.0); assert_close(1, 2)"
    )
    assert result.errlines[-3].startswith("AssertionError: output differs in 1 of 1 elements")


@pytest.mark.parametrize("required", [False, True])
def test_our_ci_refuses_a_skip_for_a_missing_framework(project, monkeypatch, root, required):
    if required:
        monkeypatch.setenv("OPVERIFY_REQUIRE_FRAMEWORKS", "1")
    project.conftest(
        (root / "conftest.py").read_text() + "import sys; sys.modules['paddle'] = None"
    )
    project.write("pytest.importorskip('paddle')", name="test_module")
    project.write(
        """
        @op_case(backends="paddle", places="cpu", dtypes="float32")
        def test_case(): pass

        @op_case(places="xpu", dtypes="float32")
        def test_absent_place(): pass
        """
    )
    run = project.spawn("--continue-on-collection-errors")
    assert ("1 skipped, 2 errors" if required else "3 skipped") in run.text


def test_a_project_without_the_marker_is_left_alone(project):
    """Even a native `exit(0)`, which fails a run that has cases, is none of our business."""
    project.pytester.makepyfile("import ctypes\ndef test_plain(): ctypes.CDLL(None).exit(0)")
    assert project.spawn().code == 0


@pytest.mark.parametrize("first", ["function", "class", "unittest"])
def test_the_first_marked_test_may_come_late_and_in_any_form(project, first):
    marker = '@op_case(np.negative, ref=lambda x: -x, dtypes="float32", places="cpu")'
    forms = {
        "function": CASE,
        "class": f"{marker}\nclass TestIt:\n    def test_a(self, op, gen): op.check(gen(3))\n",
        "unittest": f"import unittest\n{marker}\nclass TestIt(unittest.TestCase):\n"
        "    def test_a(self): assert_close(self.place.tensor(np.ones(1, 'f4')), [1])\n",
    }
    project.write("def test_plain(): pass", name="test_a")
    project.write(forms[first], name="test_b").write("".join(forms.values()), name="test_c")
    run = project.run()
    assert (run.code, run.summary[-1]) == (0, "cases: 3 verified"), run.text
    assert run.text.count(" PASSED") == 4


@pytest.mark.parametrize("module", ["op_test", "op_test_xpu", "something_else"])
def test_a_missing_harness_points_to_the_flag(project, module):
    run = project.write(f"import {module}").run()
    assert ("Pass --op-legacy" in run.text) == (module != "something_else")


def test_the_rerun_command_keeps_a_lifted_time_limit(project):
    project.ini("op_timeout = 100").write(CASE.replace("-x", "x"))
    assert "--op-timeout=0 --op-seed=0" in project.run("--op-timeout=0").text
