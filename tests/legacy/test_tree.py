"""A checkout that is laid out as Paddle's runs from its root, as its CI would run each file."""

import pytest

IS_STATIC = """
import unittest
import paddle
AT_IMPORT = paddle.in_dynamic_mode()

class TestIt(unittest.TestCase):
    def test_it(self): assert (AT_IMPORT, paddle.in_dynamic_mode()) == {}
"""
MAIN = "\nif __name__ == '__main__':\n    {}\n    unittest.main()"


def test_a_file_starts_in_the_mode_that_its_ci_or_its_main_block_chooses(project, paddle):
    project.write("STATIC_MODE_TESTING_LIST = ['test_listed']", "tools/static_mode_white_list")
    project.write(IS_STATIC.format((False, False)), "test/test_listed")
    static = IS_STATIC.format((True, False)) + MAIN.format("paddle.enable_static()")
    project.write(static, "test/test_main")
    project.write(IS_STATIC.format((True, True)) + MAIN.format("pass"), "test/test_plain")
    assert "= 3 passed" in project.run("--op-legacy").text


def test_a_file_finds_the_modules_that_it_finds_from_its_own_folder(project, paddle):
    for name in ("__init__", "op_test", "neighbour"):
        project.write("", f"test/legacy_test/{name}")
    project.write("", "test/white_list/names").write("", "test/rnn/far")
    imports = """
        import sys
        sys.path.append("../rnn")
        import far, neighbour
        def test_it(): from white_list import names
    """
    project.write(imports, "test/legacy_test/test_a").write(imports, "test/xpu/test_b")
    assert "= 2 passed" in project.run("--op-legacy").text


def test_a_file_that_cannot_run_here_stops_no_other(old):
    old("paddle.CUDAPlace(0)", "test_gpu"), old("import not_installed", "test_missing")
    old("raise SystemExit('two cards are needed')", "test_cards"), old("exit()", "test_quits")
    run = old("class TestIt(Square):\n    def test_it(self): self.check_output()").run("-rsE")
    assert run.code == 1 and "1 passed, 2 skipped, 2 errors" in run.text
    for reason in ("no CUDA support", "'not_installed'", "two cards are needed"):
        assert reason in run.text


def test_a_crash_in_a_redirected_folder_stops_no_other_file(project):
    project.write("import os\ndef test_it(): os.abort()", "xpu/test_a")
    project.write("def test_it(): pass", "xpu/test_b")
    run = project.spawn("-p", "xdist.plugin", "--op-legacy", "--op-redirect=xpu=cpu", "xpu")
    assert "1 failed, 1 passed" in run.text


TABLE = """
  static XPUOpMap s_xpu3_kernels{
      {"abs_grad", XPUKernelSet({phi::DataType::FLOAT64})},
      {"abs",
       XPUKernelSet({phi::DataType::FLOAT32,
                     phi::DataType::INT64})},
      {"reshape2", XPUKernelSet({FLOAT32, BOOL})},
  };
"""
TYPES = """
    from get_test_cover_info import get_xpu_op_support_types as types
    import paddle
    assert paddle.base.core.get_xpu_device_count() == 1
    def test_it(): print("\\ntypes", sorted(types("abs")), sorted(types("reshape2")))
"""


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        (None, "['float32', 'int64'] ['float32']"),
        ("xpu_test_op_type_white_list = ['abs_int64']", "['float32'] ['bool', 'float32']"),
        ("xpu_test_device_type_white_list = ['xpu3_float32']", "['int64'] []"),
    ],
)
def test_xpu_dtypes_follow_the_source_and_the_white_lists(project, paddle, own, expected):
    table = project.path / "paddle/phi/backends/xpu/xpu3_op_list.cc"
    table.parent.mkdir(parents=True)
    table.write_text(TABLE)
    if own:
        project.write(own, "test/xpu/get_test_cover_info")
    run = project.write(TYPES, "test/xpu/test_it").run("--op-legacy", "--op-redirect=xpu=cpu", "-s")
    assert f"types {expected}" in run.text
