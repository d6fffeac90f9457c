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
def test_a_directorys_own_module_wins_and_the_header_says_so(project, paddle, workers):
    project.write(USES, "a/test_a").write(USES, "b/test_b").write("OWNER = 'b'", "b/op_test")
    run = project.spawn("--op-legacy", "-rP", *workers)
    assert run.code == 0
    assert [line for line in run.text.splitlines() if line[:5] == "from "] == ["from us", "from b"]
    assert run.header == [
        "op_test: supplied by --op-legacy",
        f"op_test: the project's own, {project.pytester.path / 'b' / 'op_test.py'}",
    ]


@pytest.mark.parametrize(
    ("source", "error"),
    [("import prim_op_test", "ModuleNotFoundError"), ("../Paddle/op_test.py", "SyntaxError")],
)
def test_an_own_module_that_does_not_work_gives_way(project, paddle, source, error):
    run = project.write(USES).write(source, "op_test").run("--op-legacy", "-s")
    assert (run.code, "from us" in run.text) == (0, True)
    assert "op_test: supplied by --op-legacy, since" in run.header[0] and error in run.header[0]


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
