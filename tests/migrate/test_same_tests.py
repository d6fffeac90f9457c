"""A migrated file has the tests that it had before.

Most cases run the file against a model of the harness, which is quick, and can be any XPU version.
"""

import subprocess
import sys
import textwrap
import types
import unittest
from pathlib import Path

import pytest

import pytest_opverify
from pytest_opverify import optest
from pytest_opverify.__main__ import main
from pytest_opverify.legacy.supplied.migrated import add_subclasses
from pytest_opverify.migrate.imports import NAMES

SUPPORTED = {"relu": ["float32", "float16", "int8"], "exp": ["float32", "bool"]}
HEAD = """\
import unittest
from get_test_cover_info import XPUOpTestWrapper, create_test_class, get_xpu_op_support_types
from op_test_xpu import XPUOpTest
from machine import version

OLD = [1]

class Wrap(XPUOpTestWrapper):
    op_name = 'relu'

    class TestA(XPUOpTest): ...

    class TestB(TestA): ...

"""
CHILD = """
class Child(XPUOpTestWrapper):
    op_name = 'exp'

    class TestC(Wrap.TestA): ...

for t in get_xpu_op_support_types('exp'):
    create_test_class(globals(), Child, t)
"""
TYPES = "types = get_xpu_op_support_types('relu')\n"


def test_the_list_of_names_is_that_of_optest():
    assert sorted(NAMES) == sorted(optest.__all__)


@pytest.fixture
def running(monkeypatch):
    """Gives the class and dtype of each test that the files would run on an XPU version."""

    def running(paths, version):
        found = set()

        def create(_, wrapper, dtype, grad=True, ignore_device_version=(), test_device_version=()):
            allowed = test_device_version or [version]
            if version in allowed and version not in ignore_device_version:
                found.update((name, dtype) for name in vars(wrapper) if name.startswith("Test"))

        def op_case(op, **options):
            def mark(cls):
                cls.op, cls.marker = op, getattr(cls, "marker", {}) | options
                return cls

            return mark

        harness = types.SimpleNamespace(
            XPUOpTest=type("XPUOpTest", (unittest.TestCase,), {}),
            XPUOpTestWrapper=object,
            create_test_class=create,
            get_xpu_op_support_types=lambda op: list(SUPPORTED[op]),
            xpu_version=lambda: version,
            version=lambda: version,
        )
        for name in ("get_test_cover_info", "op_test_xpu", "machine", "pytest_opverify.optest"):
            monkeypatch.setitem(sys.modules, name, harness)
        monkeypatch.setattr(pytest_opverify, "op_case", op_case)
        for path in paths:
            monkeypatch.setitem(sys.modules, path.stem, module := types.ModuleType(path.stem))
            exec(path.read_text(), vars(module))
            for name, cls in vars(module).items():
                if hasattr(cls, "marker") and not getattr(cls, "__unittest_skip__", False):
                    found.update((name, t) for t in cls.marker.get("dtypes", SUPPORTED[cls.op]))
        return found

    return running


LOOPS = [
    TYPES + "for t in types:\n  CALL, ignore_device_version=OLD)",
    TYPES + "for t in types:\n  CALL, test_device_version=[2, 3], ignore_device_version=(3,))",
    TYPES + "only = []\nfor t in types:\n  CALL, True, [], only)",
    TYPES + "only = [v for v in OLD]\nfor t in types:\n  CALL, test_device_version=only)",
    TYPES + "for t in types:\n  CALL)\n  CALL, ignore_device_version=OLD)",
    TYPES + "for t in types:\n  if t in ['int8']: continue\n  if not t.endswith('6'): CALL)",
    TYPES + "for t in types:\n  CALL)\n  if t == 'int8':\n    continue",
    TYPES + "for t in types:\n  if t == 'int8' and version() < 3:\n    continue\n  CALL)",
    TYPES + "for t in types:\n  if t == 'int8': pass\n  elif version() > 1: CALL)",
    TYPES + "for t in types:\n  if t == 'int8': CALL, True, OLD)\n  else: CALL)",
    TYPES + "types = [t for t in types if t != 'int8']\nfor t in types[1:] + ['bool']:\n  CALL)",
    TYPES + "types.remove('int8')\nfor t in types:\n  CALL)",
    TYPES + "if 'bool' in types:\n  types.remove('bool')\nfor t in types:\n  CALL)",
    TYPES + "for t in types:\n  if t not in get_xpu_op_support_types('exp'):\n    CALL)",
    "if version() == 2:\n  " + TYPES + "  for t in types:\n    CALL)",
    "xpu_version = version()\nif xpu_version > 1:\n  for t in ['int8']: CALL, True, [3])",
    TYPES + "if version() > 2:\n  for t in types: CALL)\nelse:\n  for t in ['bool']: CALL)",
    "for t in ['int8'] if version() > 2 else ['bool']:\n  CALL)",
    "t = 'int8'\nif version() != 1:\n  CALL)",
]


@pytest.mark.parametrize("child", ["", CHILD], ids=["alone", "with-a-subclass"])
@pytest.mark.parametrize("loop", LOOPS)
def test_loops_and_conditions(tmp_path, running, loop, child):
    path = tmp_path / "first.py"
    loop = loop.replace("CALL", "create_test_class(globals(), Wrap, t")
    path.write_text(f"{HEAD}{loop}\n{child}")
    before = [running([path], version) for version in (1, 2, 3)]
    assert main(["migrate", "--write", str(path)]) == 0
    text = path.read_text()
    assert "create_test_class" not in text and "\ntypes" not in text
    assert [running([path], version) for version in (1, 2, 3)] == before
    assert any(before)
    assert (main(["migrate", "--write", str(path)]), path.read_text()) == (0, text)


@pytest.mark.parametrize("locked", [0, 1])
def test_files_that_share_classes_run_alike_whichever_could_be_written(tmp_path, running, locked):
    paths = [tmp_path / "first.py", tmp_path / "second.py"]
    paths[0].write_text(HEAD + "create_test_class(globals(), Wrap, 'int8', True, OLD)\n")
    paths[1].write_text(HEAD.partition("OLD")[0] + "from first import Wrap\n" + CHILD)
    expected = {("TestC", "float32"), ("TestC", "bool")}
    expected = [expected, expected | {("TestA", "int8"), ("TestB", "int8")}]
    for mode, code, count in ((0o444, 1, 1), (0o644, 0, 2)):
        paths[locked].chmod(mode)
        assert main(["migrate", "--write", str(tmp_path)]) == code
        assert sum("create_test_class" not in path.read_text() for path in paths) == count
        assert [running(paths, version) for version in (1, 2)] == expected


def test_each_dtype_gets_its_own_copy_of_a_table():
    shape, module = [2, 3], {"Taken": None}
    add_subclasses(module, object, [["A", {"shape": shape}], ["Taken", {"shape": shape}]])
    first, same, other = (
        type("Case", (module[name],), {"in_type_str": dtype})
        for name, dtype in [("A", "int8"), ("Taken_", "int8"), ("A", "bool")]
    )
    first.shape[0] = 1
    assert (same.shape, other.shape, module["Taken"]) == ([1, 3], [2, 3], None)


REAL = """\
    import numpy as np
    import paddle
    from get_test_cover_info import XPUOpTestWrapper, create_test_class, get_xpu_op_support_types
    from op_test_xpu import XPUOpTest
    from paddle.base import core

    class Abs(XPUOpTest):
        shape, error = [2], 0

        def setUp(self):
            self.op_type = "abs"
            x = -np.ones(self.shape, self.in_type)
            self.inputs, self.outputs = {"X": x}, {"Out": self.error - x}

        def test_it(self):
            self.check_output_with_place(paddle.XPUPlace(0))

    class Table(XPUOpTestWrapper):
        def __init__(self):
            self.op_name = "abs"
            self.use_dynamic_create_class = True

        def dynamic_create_class(self):
            rows = [[f"Shape{shape}", {"shape": shape}] for shape in ([3], [3], [2, 2])]
            return BASE, [*rows, ["Wrong", {"error": 1}]]

        class TestPlain(Abs): ...

    class Old(XPUOpTestWrapper):
        op_name = "abs"

        class TestOld(Abs): ...

    for t in get_xpu_op_support_types("abs"):
        if t != "float32":
            continue
        create_test_class(globals(), Table, t)
        create_test_class(globals(), Old, t, test_device_version=[core.XPUVersion.XPU2])
    del Abs
"""


@pytest.mark.parametrize("base", ["self.TestPlain", "Abs"])
def test_it_runs_on_paddle_without_the_flag_or_the_old_modules(tmp_path, monkeypatch, root, base):
    pytest.importorskip("paddle")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(root))
    Path("test_abs.py").write_text(textwrap.dedent(REAL).replace("BASE", base))
    assert main(["migrate", "--write", "."]) == 0
    command = [sys.executable, "-m", "pytest", "-v", "--op-place=xpu", "--op-redirect=xpu=cpu"]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    suffix = "::test_it[paddle-xpu_on_cpu-float32]"
    ends = [
        line.partition("::")[2].split(suffix) for line in lines if line.startswith("test_abs.py::")
    ]
    assert {name: end.split()[0] for name, end in ends} == {
        "TestPlain": "PASSED",
        "Shape(3)": "PASSED",
        "Shape(2, 2)": "PASSED",
        "Wrong": "FAILED",
        "TestOld": "SKIPPED",
    }
