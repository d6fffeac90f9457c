"""`--op-expect`: which cases an entry matches, and what becomes of them."""

import textwrap
from pathlib import Path

import pytest

WRONG = """
pytestmark = op_case(backends="acme", places="gpu, npu", dtypes=["float32", "int8"])

@op_case("skewed", ref=lambda x: x)
def test_a(op, gen): op.check(gen(3))

class TestB:
    @op_case("twice", ref=lambda x: x + 100, places="npu")
    def test_b(self, op, gen): op.check(gen(3))
"""
A = [f"test_a[acme-{place}-{dtype}]" for place in ("gpu", "npu") for dtype in ("float32", "int8")]
B = [f"TestB::test_b[acme-npu-{dtype}]" for dtype in ("float32", "int8")]

EXPLORED = """
import os

def flawed(x):
    if x.size == 0 and "CRASH" in os.environ:
        raise SystemExit("it ran the empty family")
    return np.nan_to_num(-x, nan=0, posinf=np.inf, neginf=-np.inf)

@op_case(flawed, ref=np.negative, places="cpu", dtypes="float32")
def test_it(op, gen): op.explore(gen((3, 4)))
"""


def known(text, name="known.toml"):
    Path(name).write_text(textwrap.dedent(text))
    return f"--op-expect={name}"


def entry(selectors, action="xfail"):
    return f'[[{action}]]\n{selectors}\nreason = "why"\n'


@pytest.fixture
def wrong(project):
    return project.conftest(acme=True).write(WRONG)


@pytest.mark.parametrize(
    ("selectors", "matched"),
    [
        ('backend = "acme"', A + B),
        ('backend = "numpy"', []),
        ('operator = "SKEWED"', A),
        ('operator = ["skewed", "twice"]\nplace = "npu"', A[2:] + B),
        ('place = "gpu:0"', A[:2]),
        ('place = "gpu:1"', []),
        ('dtype = "fp32"\noperator = "twice"', B[:1]),
        ('dtype = "integer"', [A[1], A[3], B[1]]),
        ('mode = "eager"', A + B),
        ('mode = "static"', []),
        ('id = "test_it.py::test_a[acme-gpu-int8]"', [A[1]]),
        ('id = "test_a"', A),
        ('id = "TestB"', B),
        ('id = "test_it.py"', A + B),
        ('id = "test_a[*-int8]"', [A[1], A[3]]),
        ('id = "test_"', []),
        ('id = "test_a[acme-?pu-int8]"', []),
    ],
)
def test_what_an_entry_matches(wrong, selectors, matched):
    run = wrong.run(known(entry(selectors)))
    assert sorted(run.having("xfail")) == sorted(matched)
    assert sorted(run.having("failed")) == sorted({*A, *B} - {*matched})
    assert ("known failure known.toml:1: matches nothing (why)" in run.summary) == (not matched)


def test_a_known_failure_is_never_verified_and_its_command_shows_it(wrong):
    known(entry('backend = "acme"'))
    run = wrong.ini("op_expect = known.toml").run("--op-report=r.json")
    assert (run.code, run.summary[-2]) == (0, "cases: 0 verified, 6 xfailed")
    case = wrong.report()["cases"][0]
    assert case["reason"] == "why" and "differs" in case["message"]
    assert list(wrong.shell(case["rerun"]).outcomes.values()) == ["failed"]
    assert len(wrong.run("--runxfail").having("failed")) == 6


def test_a_skipped_case_is_not_even_set_up(project):
    project.write(
        """
        @pytest.fixture
        def fatal(): raise SystemExit

        @op_case(np.abs, places="cpu", dtypes="int8")
        def test_it(op, fatal): pass
        """
    )
    run = project.run(known(entry('operator = "absolute"', "skip")), "-rs")
    assert (run.code, run.rows) == (0, {"absolute numpy cpu": "skipped int8"})
    assert "known failure: why" in run.text


def test_a_faulty_reference_is_not_excused(project):
    project.write(
        """
        @op_case(np.abs, ref=lambda x: 1 / 0, places="cpu", dtypes="int8")
        def test_it(op, gen): op.check(gen(3))
        """
    )
    run = project.run(known(entry('id = "test_it"')))
    assert (run.code, run.rows) == (1, {"absolute numpy cpu": "bad reference int8"})


def test_an_entry_for_a_device_does_not_hide_its_stand_in(wrong):
    run = wrong.run(known(entry('place = "npu"')), "--op-place=npu", "--op-redirect=npu=gpu")
    assert len(run.having("failed")) == 4


def test_several_files_add_up(wrong):
    flags = known(entry('id = "test_a"'), "a.toml"), known(entry('id = "test_b"', "skip"), "b.toml")
    assert wrong.run(*flags).summary[-1] == "cases: 0 verified, 4 xfailed, 2 skipped"


def test_a_known_family_hides_no_other(project):
    project.write(EXPLORED).run("--op-report=r.json")
    families = project.report()["cases"][0]["failed_families"]
    assert "nan" in families
    run = project.run(known(entry(f"family = {families}")))
    assert (run.code, run.rows) == (0, {"flawed numpy cpu": "xfailed float32"})
    project.write(EXPLORED.replace("np.nan_to_num(-x,", "np.nan_to_num(-x[..., :99],"))
    run = project.run("--op-expect=known.toml")
    assert run.rows == {"flawed numpy cpu": "FAILED float32"}
    assert "Known failures, and not counted: nan" in run.text


def test_a_skipped_family_never_runs(project, monkeypatch):
    monkeypatch.setenv("CRASH", "1")
    project.write(EXPLORED.replace("nan=0", "nan=np.nan"))
    assert "it ran the empty family" in project.run().text
    run = project.run(known(entry('family = "empty"', "skip")))
    assert run.rows == {"flawed numpy cpu": "verified float32"}


def test_an_entry_that_passes_is_reported_and_its_case_is_verified(project):
    project.write(EXPLORED.replace("nan=0", "nan=np.nan"))
    run = project.run(known(entry('family = "nan"') + entry('operator = "flawed"')))
    assert (run.code, run.rows) == (0, {"flawed numpy cpu": "verified float32"})
    assert run.summary[-2:] == [f"known failure known.toml:{n}: now passes (why)" for n in (1, 4)]


def test_old_optests_are_matched_by_operator_and_id(project, paddle):
    project.write(
        """
        import paddle
        from op_test import OpTest

        class TestA(OpTest):
            op = "square"
            def setUp(self):
                self.op_type = self.op
                self.inputs, self.outputs = {"X": np.ones(3)}, {"Out": np.full(3, 7.0)}
            def test_it(self): self.check_output_with_place(paddle.CPUPlace())

        class TestB(TestA):
            op = "exp"

        class TestC(TestA):
            def setUp(self): raise SystemExit

        class TestD(TestA):
            op = "abs"
        """
    )
    skips = entry('operator = "exp"', "skip") + entry('id = "TestC"', "skip")
    run = project.run("--op-legacy", known(entry('operator = "square"') + skips))
    assert list(run.outcomes.values()) == ["xfail", "skipped", "skipped", "failed"]
    assert run.summary[-1] == "cases: 0 verified, 1 failed, 1 xfailed, 2 skipped"


CLEAN = '# Ünïcode\n[[xfail]]\noperator = "skewed"\nplace = "npu"\nreason = "why"\n'


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.upper().encode(),
        CLEAN.replace("why", "." * 500).replace("Ünïcode", "a." * 500).encode(),
        CLEAN.replace('"why"', "'''\n[[skip]]\n # not a comment\n[[xfail]]'''").encode(),
        CLEAN.title().strip().encode(),
        CLEAN.replace('"npu"', "' npu '").replace("[[xfail]]", "  [[ xfail ]] # [[skip]]").encode(),
    ],
)
def test_an_untidy_file_reads_like_a_clean_one(wrong, data):
    Path("known.toml").write_bytes(data)
    assert sorted(wrong.run("--op-expect=known.toml").having("xfail")) == A[2:]


@pytest.mark.parametrize(
    ("text", "line", "phrase"),
    [
        (entry('id = "a"') + entry('opertor = "a"'), 5, "Did you mean 'operator'"),
        (entry('id = "a"') + entry('id = "a"', "xfial"), 4, "Did you mean 'xfail'?"),
        (entry('id = "a"') + entry("operator = add"), 5, "not valid TOML"),
        (entry('dtype = "flaot32"'), 2, "Did you mean 'float32'"),
        (entry('family = "emty"'), 2, "Did you mean 'empty'?"),
        (entry('place = "gpu:x"'), 2, "gpu:x"),
        (entry("operator = 3"), 2, "takes text in quotes"),
        (entry("operator = []"), 2, "takes text in quotes"),
        (entry('id = "a"\nID = "b"'), 3, "twice"),
        (entry(""), 1, "would match every case"),
        ('\n[[skip]]\nid = "a"\n', 2, "has no reason"),
        ('[xfail]\nid = "a"\nreason = "why"', 1, "Begin each entry with a line [[xfail]]"),
        ('id = "a"', 1, "outside an entry"),
        ('[[xfail]]\nreason = """\nidd = 1\n[[skip]]\n"""\nidd = "a"', 6, "Did you mean 'id'?"),
        ('[[xfail]]\ndtype = "int8" # d = 1\nd = 1\ndd = 2', 3, "unknown key 'd'"),
        ("[[xfail]]\nreason = '''\n" + "[[\n" * 5000 + "'''", 1, "too many lines"),
        ("version = 2\n[[flaky]]", 1, "Upgrade pytest-opverify"),
    ],
)
def test_a_fault_is_named_by_file_and_line(wrong, text, line, phrase):
    wrong.run(known(text)).assert_refused(f"known.toml:{line}: ", phrase)


def test_a_file_that_cannot_be_read_is_refused(wrong):
    wrong.run("--op-expect=none.toml").assert_refused("none.toml: cannot read it")
    wrong.run("--op-expect=").assert_refused("no path is given")
    Path("latin.toml").write_bytes(b"\n# caf\xe9 au lait")
    wrong.run("--op-expect=latin.toml").assert_refused("latin.toml:2: this is not UTF-8")
    with Path("large.toml").open("wb") as file:
        file.truncate(17 * 2**20)
    wrong.run("--op-expect=large.toml").assert_refused("larger than 16 MB")


def test_a_stored_file_of_version_1_opens_whole(wrong, root):
    run = wrong.run(f"--op-expect={root}/tests/report/stored/known-1.toml")
    assert run.having("xfail") == [A[1], A[3]]
    assert run.summary[-1].endswith("known-1.toml:8: matches nothing (crashes)")


def test_an_entry_excuses_the_kernel_and_not_the_test(project):
    project.write(
        """
        pytestmark = op_case(lambda x: x.reshape(5), ref=np.exp, dtypes="float32", places="cpu")

        @pytest.fixture
        def data(): open("missing.npy")

        def test_kernel(op, gen): op.check(gen(20))
        def test_typo(op, gen): op.check(gen(sise))
        def test_fixture(op, data): op.check(data)
        def test_no_check(op, gen): op(gen(5))
        """
    )
    known = project.path / "known.toml"
    known.write_text('[[xfail]]\nid = "test_it.py"\nreason = "r"\n')
    run = project.run("--op-expect=known.toml")
    assert list(run.outcomes.values()) == ["xfail", "failed", "error", "failed"]
    known.unlink()
    project.run("--op-expect=known.toml", "--op-expect-write")
    assert known.read_text().count("test_it.py::") == known.read_text().count("test_kernel") == 1


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("\nversion = " + "1" * 5000, "known.toml:2: this number is too long"),
        ("\nversion = 0x" + "f" * 5000, "known.toml:2: the file has version a number of thousands"),
        ("[[xfail]]\n" + "a." * 20_000 + "a = 1", "known.toml:2: this key has too many dots"),
        ("[" + "'a'." * 20_000 + "a]", "known.toml:1: this key has too many dots"),
        ("a = " + "[" * 20_000, "known.toml:1: this is not valid TOML"),
        ("[[xfail]]\n" + "k" * 100_000 + " = 1", "known.toml:2: unknown key"),
    ],
    ids=["integer", "hex", "key", "table", "nesting", "name"],
)
def test_a_monstrous_file_is_refused_in_one_short_line(project, text, phrase):
    (project.path / "known.toml").write_text(text)
    run = project.run("--op-expect=known.toml")
    run.assert_refused(phrase)
    assert run.code == pytest.ExitCode.USAGE_ERROR and len(run.text) < 1000
