"""`--op-expect-write` and `--op-expect-prune`."""

from pathlib import Path

import pytest

SUITE = """
import os

def negative(x):
    return -x + (x.dtype.name in os.environ["WRONG"].split())

@op_case(negative, ref=np.negative, places="cpu", dtypes=["int8", "int16", "float32"])
def test_a(op, gen): op.check(gen(3))

@op_case(np.abs, ref=np.abs, places="cpu, xpu", dtypes="int8")
def test_b(op, gen): op.check(gen(3))
"""
EXPECT, WRITE, PRUNE = "--op-expect=known.toml", "--op-expect-write", "--op-expect-prune"
FILE = Path("known.toml")


@pytest.fixture
def wrong_in(project, monkeypatch):
    project.write(SUITE)
    return lambda dtypes: monkeypatch.setenv("WRONG", dtypes)


def test_from_failure_to_entry_to_fix(project, wrong_in):
    wrong_in("int8 int16")
    run = project.run(EXPECT, WRITE)
    assert run.code == 1 and run.summary[-1].startswith("added 1 entry to ")
    written = FILE.read_text()
    assert written.startswith(
        'version = 1\n\n[[xfail]]\nid = [\n    "test_it.py::test_a[numpy-cpu-int16]",\n'
        '    "test_it.py::test_a[numpy-cpu-int8]",\n]\nbackend = "numpy"\noperator = "negative"\n'
        'place = "cpu"\nerror = "values"\nreason = "output differs in 3 of 3 elements'
    )
    assert project.run(EXPECT, WRITE, PRUNE).code == 0
    assert FILE.read_text() == written

    wrong_in("int8 float32")
    assert project.run(EXPECT, PRUNE).having("failed") == ["test_a[numpy-cpu-float32]"]
    assert FILE.read_text() == written.replace('    "test_it.py::test_a[numpy-cpu-int16]",\n', "")

    wrong_in("")
    assert project.run(EXPECT, PRUNE).summary[-1].endswith("; removed")
    assert FILE.read_text().strip() == "version = 1"


COMMENTED = """\
# Our failures.

# Fixed by now.
[[xfail]]
operator = "absolute"  # Since driver 3.
place = "cpu"
reason = "a # is no comment here"

# Still wrong.
[[XFAIL]]
Operator   = 'negative'
dtype = [
    "int8",  # Overflows.
    "int16",  # Rounds.
]
reason = "off by one"
# The end.
"""


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_comments_spelling_and_encoding_stay(project, wrong_in, encoding, end):
    FILE.write_bytes(COMMENTED.replace("\n", end).encode(encoding))
    wrong_in("int8 float32")
    project.run(EXPECT, WRITE, PRUNE)
    text = FILE.read_bytes().decode(encoding)
    assert text.encode(encoding) == FILE.read_bytes() and text.count("\n") == text.count(end)
    for comment in ("Our failures", "Fixed by now", "Since driver 3", "Still wrong", "Overflows"):
        assert f"# {comment}." in text
    assert "# Rounds." in text and "# The end." in text
    assert f"[[XFAIL]]{end}Operator   = 'negative'" in text
    assert "absolute" not in text and '"int16"' not in text and "no comment" not in text
    run = project.run(EXPECT)
    assert (run.code, len(run.having("xfail"))) == (0, 2)
    assert "known failure" not in "".join(run.summary)


@pytest.mark.parametrize(
    ("selectors", "flags"),
    [
        ('operator = "negative"', ["-k", "float32"]),
        ('operator = "negative"', ["--op-dtype=float32"]),
        ('operator = "negative"', ["test_it.py::test_b"]),
        ('operator = "negative"', ["--op-name=absolute"]),
        ('operator = "negative"', ["--deselect=test_it.py::test_a[numpy-cpu-int8]"]),
        ('operator = "negative"', []),
        ('place = "xpu"', []),
        ('place = "npu"', []),
        ('backend = "paddle"', []),
        ('operator = "absolute"', []),
    ],
)
def test_what_the_run_could_not_judge_is_kept(project, wrong_in, selectors, flags):
    text = f'[[xfail]]\n{selectors}\nreason = "why"\n'
    FILE.write_text(text)
    wrong_in("int8")
    project.run(EXPECT, PRUNE, *flags)
    assert FILE.read_text() == text


def test_an_entry_for_a_deleted_test_goes_unless_a_file_was_not_collected(project, wrong_in):
    FILE.write_text('[[skip]]\nid = "test_gone"\nreason = "why"\n')
    wrong_in("")
    project.write("import not_installed", "test_other")
    run = project.run(EXPECT, PRUNE, "--continue-on-collection-errors")
    assert run.summary[-1].endswith("kept, as test_other.py was not collected")
    Path("test_other.py").unlink()
    project.run(EXPECT, PRUNE)
    assert not FILE.read_text().strip()


def test_a_crasher_is_written_as_a_skip(project):
    project.write("import os\n@op_case(places='cpu', dtypes='int8')\ndef test_a(): os.abort()")
    project.spawn("-p", "xdist.plugin", "-n1", EXPECT, WRITE)
    assert "[[skip]]" in FILE.read_text() and "crashed: Aborted" in FILE.read_text()
    assert project.spawn(EXPECT).rows == {"a numpy cpu": "skipped int8"}


def test_a_failure_of_explore_is_written_by_family(project):
    project.write(
        """
        @op_case(lambda x: np.nan_to_num(x), ref=lambda x: +x, places="cpu", dtypes="float32")
        def test_a(op, gen): op.explore(gen(4), only=["nan", "sizes"])
        """
    )
    project.run(EXPECT, WRITE)
    assert 'family = ["nan"]' in FILE.read_text()
    assert project.run(EXPECT).code == 0


def test_any_id_and_message_can_be_written_and_matches_only_itself(project):
    source = r"""
        @op_case(places="cpu", dtypes="int8")
        @pytest.mark.parametrize("text", {})
        def test_a(text): raise ValueError(text + "\x1b[0m\0\ud800")
        """
    texts = ["a*", 'q"uote', "back\\slash", "\\*", "]]", "# no", "line\nbreak", "é", "a::b", " "]
    project.write(source.format(texts)).run(EXPECT, WRITE)
    run = project.write(source.format([*texts, "ab", "\\b"])).run(EXPECT)
    assert f"cases: 0 verified, 2 failed, {len(texts)} xfailed" in run.summary


def test_editing_is_refused_before_the_run(project, wrong_in):
    project.run(WRITE).assert_refused("--op-expect-write needs a file")
    FILE.touch(0o444)
    project.run(EXPECT, PRUNE).assert_refused("known.toml: it is read-only")


@pytest.mark.parametrize("entry", ['id = "test_npu.py::test_x"', 'id = "test_x"', 'operator = "x"'])
@pytest.mark.parametrize("hidden_by", ["conftest", "condition", "nothing"])
def test_an_entry_whose_test_was_not_collected_here_is_kept(project, entry, hidden_by):
    suite = "@op_case(np.abs, ref=np.abs, places='cpu')\ndef test_b(op, gen): op.check(gen(3))"
    project.ini("").write(suite)
    if hidden_by == "conftest":
        project.conftest("collect_ignore = ['test_npu.py']").write("def test_x(): 0", "test_npu")
    elif hidden_by == "condition":
        project.write("if not 'sdk':\n    def test_x(): pass", "test_npu")
    FILE.write_text(f'[[skip]]\n{entry}\nreason = "ticket"\n')
    run = project.run(EXPECT, PRUNE)
    is_kept = hidden_by != "nothing"
    assert ("ticket" in FILE.read_text(), "was not collected here" in run.text) == (is_kept,) * 2


def test_runs_that_end_together_all_get_their_entries_in(project, background):
    project.write(
        """
        import glob, time

        @op_case(lambda x: x, ref=np.exp, dtypes="float32", places="cpu")
        @pytest.mark.parametrize("shard", ["left", "middle", "right"])
        def test_it(op, gen, shard):
            open(f"{shard}.ready", "w").close()
            while len(glob.glob("*.ready")) < 3:
                time.sleep(0.001)
            op.check(gen(20))
        """
    )
    FILE.write_text("".join(f'[[xfail]]\nid = "test_x{i}"\nreason = "r"\n' for i in range(300)))
    command = ("-m", "pytest", "-p", "pytest_opverify", EXPECT, WRITE, "--op-timeout=100", "-k")
    runs = [background(*command, shard) for shard in ("left", "middle", "right")]
    assert [run.wait() for run in runs] == [1, 1, 1]
    assert FILE.read_text().count("test_it.py") == 3 and FILE.read_text().count("test_x") == 300
