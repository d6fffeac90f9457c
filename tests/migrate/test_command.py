"""`python -m pytest_opverify migrate`: files, encodings, the diff and the exit status."""

import io
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import tokenize
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_opverify.__main__ import main

BEFORE = """\
from get_test_cover_info import XPUOpTestWrapper, create_test_class, get_xpu_op_support_types
from op_test_xpu import XPUOpTest


class Wrap(XPUOpTestWrapper):
    def __init__(self):
        self.op_name = 'relu'

    class TestA(XPUOpTest):
        size = 1


types = get_xpu_op_support_types('relu')
for t in types:
    create_test_class(globals(), Wrap, t)

done = True
"""
AFTER = """\
from pytest_opverify import op_case
from pytest_opverify.optest import XPUOpTest


@op_case('relu', backends='paddle', places='xpu')
class TestA(XPUOpTest):
    size = 1


done = True
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def migrate(capfdbinary):
    def migrate(*args):
        code = main(["migrate", *map(str, args)])
        out, err = capfdbinary.readouterr()
        return code, out, err.decode()

    return migrate


@pytest.fixture
def spawn(root):
    def spawn(*args, stdout=subprocess.PIPE, **environment):
        environment = os.environ | {"PYTHONPATH": str(root)} | environment
        command = [sys.executable, *args]
        return subprocess.run(command, env=environment, stdout=stdout, stderr=subprocess.PIPE)

    return spawn


def put(name="test_a.py", data=BEFORE):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def test_it_writes_only_when_asked_and_only_once(migrate):
    path = put()
    code, diff, err = migrate(path)
    assert (code, path.read_text()) == (0, BEFORE)
    assert diff.startswith(b"--- a/test_a.py\n+++ b/test_a.py\n@@ ")
    assert (
        err == "Would convert 1 wrapper and change 1 of 1 file. Add --write to change the files.\n"
    )
    written = "test_a.py: written\nConverted 1 wrapper and changed 1 of 1 file.\n"
    assert migrate("--write", path) == (0, b"", written)
    assert (path.read_text(), os.listdir()) == (AFTER, ["test_a.py"])
    assert migrate("--write", path) == (0, b"", "Converted 0 wrappers and changed 0 of 1 file.\n")


def test_a_wrapper_that_is_left_is_named_by_line_and_is_no_error(migrate):
    code, diff, err = migrate(put(data=BEFORE.replace("class Wrap", "@odd\nclass Wrap")))
    assert code == 0 and b"+from pytest_opverify.optest import (" in diff
    assert err.startswith("test_a.py:5: Wrap is left as it is: it has a decorator. Move")
    assert "; 1 wrapper left." in err


def test_folders_are_searched_but_not_hidden_ones_or_environments(migrate):
    found = [put("a/test_a.py"), put("a/b/other.py")]
    others = [put(".git/a.py"), put("env/lib/a.py"), put("a/a.txt"), put("a/.#a.py")]
    put("env/pyvenv.cfg", "")
    assert "2 wrappers and changed 2 of 2 files" in migrate("--write", ".", found[0])[2]
    assert [path.read_text() for path in found + others] == [AFTER] * 2 + [BEFORE] * 4


def test_a_link_stays_one_and_its_target_keeps_its_mode(migrate):
    target, link = put("real/test_a.py"), Path("link.py")
    target.chmod(0o750)
    link.symlink_to(target)
    assert migrate(link, target)[1].count(b"+++ b/real/test_a.py\n") == 1
    code, _, err = migrate("--write", link, target)
    assert (code, err.count(": written\n")) == (0, 1)
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == (AFTER, 0o750)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (BEFORE + "def (:\n", "bad.py:18: error: cannot parse it: "),
        (BEFORE + "return\n", "bad.py:18: error: cannot parse it: "),
        (BEFORE + "\0", "error: cannot parse it: "),
        (BEFORE.encode() + b"# \xe9\n", "bad.py: error: cannot decode it: "),
        (BEFORE.encode("utf-16"), "bad.py: error: cannot decode it: "),
        ("# coding: nonesuch\n" + BEFORE, "bad.py: error: cannot decode it: "),
        ("from op_test_xpu import (  # coding: latin-1\nOpTest)", "become its coding line"),
    ],
    ids=["syntax", "return", "null", "not-utf-8", "utf-16", "unknown-coding", "late-coding"],
)
def test_a_bad_file_is_reported_and_the_others_are_done(migrate, data, message):
    bad, good = put("bad.py", data), put()
    original = bad.read_bytes()
    code, _, err = migrate("--write", bad, good)
    assert (code, bad.read_bytes(), good.read_text()) == (1, original, AFTER)
    assert message in err


def test_missing_and_read_only_files(migrate):
    locked, good = put("locked.py"), put()
    locked.chmod(0o444)
    code, _, err = migrate("--write", "missing.py", locked, good)
    assert (code, locked.read_text(), good.read_text()) == (1, BEFORE, AFTER)
    assert err.splitlines() == [
        "missing.py: error: cannot read it: No such file or directory.",
        "locked.py: error: cannot write it: it is read-only.",
        "test_a.py: written",
        "Converted 1 wrapper and changed 1 of 2 files; 2 errors.",
    ]


def test_a_failed_write_leaves_the_file_and_nothing_else(migrate, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    path = put()
    code, _, err = migrate("--write", path)
    assert (code, path.read_text(), os.listdir()) == (1, BEFORE, ["test_a.py"])
    assert "cannot write it: No space left on device." in err


@pytest.mark.parametrize(
    ("other", "name"),
    [
        ("from test_a import Wrap as Base", "Wrap"),
        ("from xpu.test_a import TestA_float32", "TestA_float32"),
        ("from .test_a import *", "*"),
        ("from test_a import Wrap\nclass TestB(Wrap.TestA): ...", "Wrap"),
        ("import xpu.test_a\nxpu.test_a.Wrap", "Wrap"),
        ("from . import test_a as a\nclass B(a.Wrap.TestA): ...", "Wrap"),
    ],
)
def test_a_wrapper_that_another_file_imports_is_left(migrate, other, name):
    path = put()
    put("test_b.py", other)
    _, _, err = migrate("--write", ".")
    assert f"test_a.py:5: Wrap is left as it is: test_b.py imports {name} from this file" in err
    assert path.read_text().endswith(BEFORE.partition("\n\n")[2])


def test_only_folders_of_xpu_tests_change_and_the_harness_does_not(migrate):
    plain = "from op_test import OpTest\n"
    paths = [put(name, plain) for name in ("xpu/test_b.py", "xpu/op_test_xpu.py", "cpu/test_c.py")]
    put("xpu/test_a.py")
    migrate("--write", ".")
    moved = "from pytest_opverify.optest import OpTest\n"
    assert [path.read_text() for path in paths] == [moved, plain, plain]


def test_a_variable_that_another_file_imports_stays(migrate):
    path = put()
    put("test_b.py", "from test_a import types")
    migrate("--write", ".")
    assert "@op_case" in path.read_text()
    assert "\ntypes = get_xpu_op_support_types('relu')\n" in path.read_text()


@pytest.mark.parametrize("tool", ["git apply", "patch --binary -p1"])
def test_the_diff_applies(migrate, tool):
    if not shutil.which(tool.split()[0]):
        pytest.skip(f"{tool} is not installed")
    styles = {
        "plain.py": str.encode,
        "a folder/naïve name.py": str.encode,
        "crlf.py": lambda text: text.replace("\n", "\r\n").encode(),
        "cr.py": lambda text: text.replace("\n", "\r").encode(),
        "bom.py": lambda text: text.encode("utf-8-sig"),
        "gbk.py": lambda text: f"# coding: gbk\n{text}# 测试\n".encode("gbk"),
        "unended.py": lambda text: text.rstrip().encode(),
    }
    for name, style in styles.items():
        put(name, style(BEFORE))
    subprocess.run(tool.split(), input=migrate(Path.cwd())[1], check=True, capture_output=True)
    for name, style in styles.items():
        assert Path(name).read_bytes() == style(AFTER), name


@pytest.mark.parametrize("args", [[], ["migrate"], ["migrate", "--force", "a.py"], ["other"]])
def test_bad_usage(args):
    with pytest.raises(SystemExit, match="2"):
        main(args)


def test_an_ascii_pipe_gets_the_diff_and_nothing_is_run_or_imported(spawn):
    put("naïve.py", "raise SystemExit(7)  # é\n" + BEFORE)
    put("paddle.py", "raise SystemExit(8)")
    done = spawn("-m", "pytest_opverify", "migrate", ".", "é.py", PYTHONIOENCODING="ascii")
    assert done.returncode == 1
    assert "# é\n".encode() in done.stdout
    assert done.stderr.startswith(b"\\xe9.py: error: cannot read it")


@pytest.mark.parametrize(
    ("flags", "text"), [([], BEFORE), (["--write"], AFTER)], ids=["diff", "write"]
)
def test_a_closed_pipe_is_no_error(spawn, flags, text):
    paths = [put(), put("test_b.py")]
    reader, writer = os.pipe()
    os.close(reader)
    done = spawn("-m", "pytest_opverify", "migrate", *flags, ".", stdout=writer)
    os.close(writer)
    assert (done.returncode, [path.read_text() for path in paths]) == (0, [text] * 2)


def test_a_terminal_gets_text_that_it_can_show(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(terminal, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stdout", terminal)
    main(["migrate", str(put(data=f"# coding: gbk\n# 测\n{BEFORE}".encode("gbk")))])
    assert b"# \\u6d4b\n" in terminal.buffer.getvalue()


def test_without_libcst(spawn, root):
    hide = "import runpy, sys; sys.modules['libcst'] = None; "
    done = spawn(
        "-c", hide + "runpy.run_module('pytest_opverify', None, '__main__')", "migrate", "."
    )
    assert done.returncode == 1
    for text in (done.stderr, (root / "docs/migrating.md").read_bytes()):
        assert b'pip install "pytest-opverify[migrate]"' in text
    assert b"Traceback" not in done.stderr


LINES = BEFORE.splitlines()
LETTERS = {"utf-8": "é测\u2028", "utf-8-sig": "é测", "latin-1": "é\x85", "gbk": "测"}


@given(
    encoding=st.sampled_from(list(LETTERS)),
    ends=st.lists(st.sampled_from(["\n", "\r\n", "\r"]), min_size=1, max_size=5),
    indent=st.sampled_from(["    ", "  ", "\t"]),
    trailing=st.sets(st.integers(0, len(LINES) - 1)),
    above=st.dictionaries(st.integers(0, len(LINES) - 1), st.integers(0, 3)),
    ended=st.booleans(),
)
def test_comments_line_ends_and_encoding_survive(encoding, ends, indent, trailing, above, ended):
    lines = [] if encoding.startswith("utf") else [f"# coding: {encoding}"]
    for number, line in enumerate(LINES):
        if number in above:
            lines.append(f"{indent * above[number]}# above {number} {LETTERS[encoding]}.")
        comment = f"  # on {number} {LETTERS[encoding]}." * (number in trailing)
        lines.append(line.replace("    ", indent) + comment)
    text = "".join(line + end for line, end in zip(lines, itertools.cycle(ends)))
    before = (text if ended else text.rstrip()).encode(encoding)
    with tempfile.TemporaryDirectory() as folder:
        path = put(Path(folder, "test_a.py"), before)
        assert main(["migrate", "--write", str(path)]) == 0
        after = path.read_bytes()
        assert main(["migrate", "--write", str(path)]) == 0
        assert path.read_bytes() == after

    def tokens(data, encoding, wanted):
        found = tokenize.generate_tokens(io.StringIO(data.decode(encoding), newline=None).readline)
        return [token.string for token in found if token.type == wanted]

    def kept(data):
        starts = (b"size", b"class TestA", b"done", b"# above")
        lines = (line.lstrip() for line in data.removeprefix(b"\xef\xbb\xbf").splitlines(True))
        return [line for line in lines if line.startswith(starts)]

    assert tokens(after, encoding, tokenize.COMMENT) == tokens(before, encoding, tokenize.COMMENT)
    assert tokens(after, encoding, tokenize.NAME) == tokens(AFTER.encode(), "ascii", tokenize.NAME)
    assert kept(after) == kept(before)
    assert after.startswith(b"\xef\xbb\xbf") == (encoding == "utf-8-sig")
