"""Which module an import of the old harness gives."""

import sys

import pytest

USES = """
    import op_test
    def test_it(): print("\\nfrom", getattr(op_test, "OWNER", "us"))
"""


def test_every_spelling_is_supplied(old):
    run = old("""
        import eager_op_test, op_test, op_test_util, op_test_xpu, testsuite, utils
        import legacy_test.op_test, tests.eager_op_test, tests.op_test_xpu, tests.utils
        from get_test_cover_info import XPUOpTestWrapper, create_test_class
        from op import Operator
        from tests import op_test as spelled
        from tests.get_test_cover_info import get_xpu_op_support_types
        from tests.op import Operator as Same
        from xpu.get_test_cover_info import type_dict_str_to_numpy

        def test_it():
            assert spelled.OpTest is eager_op_test.OpTest is op_test.OpTest
            assert issubclass(op_test_xpu.XPUOpTest, OpTest) and Operator is Same
    """).run()
    run.assert_green(1)
    assert run.header[0].startswith("eager_op_test, get_test_cover_info, legacy_test.op_test, op,")
    assert run.header[0].endswith(": supplied by --op-legacy")


def test_without_the_flag_nothing_is_supplied_or_patched(project, paddle):
    project.write("""
        import importlib.util, sys
        import paddle

        def test_it():
            assert importlib.util.find_spec("op_test") is None and not hasattr(paddle, "fluid")
            assert paddle.XPUPlace is paddle.base.libpaddle.XPUPlace
            assert not any(name.startswith("pytest_opverify.legacy") for name in sys.modules)
    """).spawn().assert_green(1)


def test_a_run_leaves_paddle_as_it_was(old, paddle):
    before = (dict(vars(paddle)), dict(vars(paddle.base.core)), list(sys.meta_path))
    old("""
        from paddle.fluid import core
        paddle.enable_static()
        def test_it(): pass
    """).run().assert_green(1)
    assert all(vars(paddle)[name] is value for name, value in before[0].items())
    assert (vars(paddle.base.core), sys.meta_path) == before[1:]
    assert paddle.in_dynamic_mode() and paddle.framework.use_pir_api()
    assert not hasattr(paddle, "fluid")
    assert not {"op_test", "paddle.fluid", "paddle.fluid.core"} & sys.modules.keys()


@pytest.mark.parametrize("workers", [(), ("-p", "xdist.plugin", "-n1")], ids=["alone", "xdist"])
def test_our_harness_wins_and_the_header_says_so(project, paddle, workers):
    project.write(USES, "a/test_a").write(USES, "b/test_b").write("1 / 0", "b/op_test")
    run = project.spawn("--op-legacy", "-rP", *workers)
    assert run.code == 0
    assert [line for line in run.text.splitlines() if line[:5] == "from "] == ["from us"] * 2
    assert run.header == [
        "op_test: supplied by --op-legacy",
        f"op_test: supplied by --op-legacy, in place of {project.path / 'b' / 'op_test.py'}",
    ]


OWN = """
    import unittest
    OWNER = "the project"
    def convert_float_to_uint16(x): return "theirs"
    class OpTest(unittest.TestCase):
        def check_output(self): pass
        def doubled(self, x): return 2 * x
"""


def test_what_we_lack_comes_from_the_projects_module(old):
    project = old("""
        from op_test import *

        class TestIt(Square):
            def test_it(self):
                assert (OWNER, self.doubled(2)) == ("the project", 4)
                assert convert_float_to_uint16(1.0) == 0x3F80 and not hasattr(self, "tripled")
                self.check_output()
    """)
    run = project.write(OWN, "op_test").run()
    run.assert_green(1)
    assert run.rows == {"square paddle cpu": "verified float32"}


def test_a_name_from_a_projects_module_that_does_not_load(project, paddle):
    project.write("import prim_op_test; mine = 1", "op_test").write("from op_test import mine")
    assert "op_test.py raised ModuleNotFoundError" in project.run("--op-legacy").text


def test_a_kept_module_stays_the_projects(project, paddle):
    project.write(USES).write(OWN, "op_test").ini("op_legacy_keep = op_test, op_test_xpu")
    run = project.run("--op-legacy", "-s")
    assert "from the project" in run.text and "op_test: the project's own" in run.header[0]
    project.ini("op_legacy_keep = optest").run("--op-legacy").assert_refused("mean 'op_test'")


@pytest.mark.parametrize(
    ("source", "owner"), [("OWNER = 'them'", "them"), ("../Paddle/utils.py", "us")]
)
def test_a_projects_helper_module_stays_its_own_if_it_works(project, paddle, source, owner):
    project.write(USES.replace("op_test", "utils")).write(source, "utils")
    run = project.run("--op-legacy", "-s")
    assert f"from {owner}" in run.text
    assert ("SyntaxError" in run.header[0]) == (owner == "us")


def test_optest_needs_no_flag_and_replaces_nothing(project, paddle):
    project.write(OWN, "op_test").write("""
        import op_test, paddle
        from pytest_opverify.optest import XPUOpTest
        paddle.enable_static()

        class TestIt(XPUOpTest):
            def test_it(self):
                assert op_test.OWNER and not hasattr(paddle, "fluid")
                self.op_type, x = "abs", np.float32([-1, 2])
                self.inputs, self.outputs = {"X": x}, {"Out": abs(x)}
                self.check_output_with_place(paddle.XPUPlace(0))
                assert not paddle.in_dynamic_mode()
    """)
    project.write("import paddle\ndef test_it(): assert paddle.in_dynamic_mode()", "test_later")
    run = project.run("--op-redirect=xpu=cpu", "--op-name=abs")
    assert (run.code, run.rows) == (0, {"abs paddle xpu on cpu": "redirected float32"}), run.text
    absent = project.run("--op-place=xpu", "test_it.py")
    assert absent.code == 1 and "no XPU support" in absent.text


def test_an_import_that_then_fails_names_the_first_error(project, paddle):
    project.write("1 / 0", "utils").write("from utils import mine")
    assert "ZeroDivisionError" in project.run("--op-legacy", "--verbosity=-1").text


def test_pytests_importlib_mode(project, paddle):
    project.write(USES, "tests/test_a").write("from tests.op import Operator", "tests/test_b")
    project.spawn("--op-legacy", "--import-mode=importlib").assert_green(1)


def test_an_own_tests_package_keeps_its_other_modules(project, paddle):
    project.write("", "tests/__init__").write("VALUE = 3", "tests/data").write(
        """
        from tests.data import VALUE
        from tests.op_test import OpTest
        def test_it(): assert VALUE == 3
        """,
        "tests/test_it",
    )
    (project.pytester.path / "tests/op_test.py").symlink_to("../Paddle/op_test.py")
    project.spawn("--op-legacy").assert_green(1)


def test_a_file_of_tests_named_op_test_is_still_collected(project):
    project.write("def test_it(): pass", "op_test").run("--op-legacy").assert_green(1)


def test_a_conftest_can_import_and_patch_the_harness(old):
    project = old("def test_it(): assert OpTest.patched")
    project.conftest("from op_test import OpTest; OpTest.patched = True").spawn().assert_green(1)


def test_the_flag_imports_no_framework_by_itself(project):
    project.write("""
        import sys
        def test_it(): assert "paddle" not in sys.modules
    """).spawn("--op-legacy").assert_green(1)


def test_without_paddle_the_file_skips_and_says_so(project):
    project.without_frameworks().write("from op_test import OpTest")
    run = project.write("def test_it(): pass", "test_other").spawn("--op-legacy")
    assert "paddle: 1 case not run (paddle is not installed)" in run.summary


def test_old_names_work(old):
    run = old("""
        import paddle.fluid.core as core
        from op_test import paddle_static_guard
        from paddle import fluid
        from paddle.fluid import Program, program_guard
        from paddle.fluid.op import Operator

        class TestNonzero(OpTest):
            def test_it(self):
                self.op_type = "where"
                self.inputs = {"Condition": np.array([0, 1, 1], bool)}
                self.outputs = {"Out": np.array([[1], [2]], "int64")}
                self.check_output()

        class TestTodaysWhere(OpTest):
            def test_it(self):
                self.op_type = "where"
                self.inputs = {"Condition": np.array([True]), "X": np.ones(1), "Y": np.zeros(1)}
                self.outputs = {"Out": np.ones(1)}
                self.check_output()

        class TestValues(OpTest):
            def test_it(self):
                self.op_type = "assign_value"
                dtype = fluid.framework.convert_np_dtype_to_dtype_(np.int32)
                self.attrs = {"shape": (2,), "dtype": dtype, "int32_values": [7, 8]}
                self.outputs = {"Out": np.array([7, 8], "int32")}
                self.check_output()

        def test_old_programs():
            assert core is paddle.base.core
            with paddle_static_guard(), program_guard(Program()):
                assert isinstance(paddle.ones([1]), fluid.framework.Variable)
    """).run("-Werror::pytest_opverify.WeakTestWarning")
    run.assert_green(4)
    assert list(run.rows) == [f"{o} paddle cpu" for o in ("assign_value", "where", "where_index")]
