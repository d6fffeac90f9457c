"""No run loses a user's file, or tells in a report what is the user's own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_opverify import load_failure
from pytest_opverify.__main__ import main

STORED = Path(__file__).parent / "stored" / "report-1.json"
SUITE = """
import os

@op_case(lambda x: x * x + ("WRONG" in os.environ), ref=np.square, dtypes="float32", places="cpu")
def test_square(op, gen): op.check(gen(20))
"""


@pytest.fixture
def suite(project):
    return project.write(SUITE)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("package.json", '{"name": "mine"}'),
        ("notes.json", '{"about": {"format": "pytest-opverify report"}}'),
        ("index.html", "<!DOCTYPE html><title>mine</title>"),
    ],
)
def test_a_file_that_is_no_report_is_never_overwritten(suite, capsys, name, text):
    Path(name).write_text(text)
    suite.run(f"--op-report={name}").assert_refused(name, "is no report of ours")
    assert main(["report", str(STORED), "-o", name]) == 2
    assert "is no report of ours" in capsys.readouterr().err and Path(name).read_text() == text


def test_nor_is_one_that_appears_during_the_run(project):
    project.write(SUITE + "def test_z(): os.remove('r.json'); open('r.json', 'w').write('mine')")
    Path("r.json").touch()
    run = project.run("--op-report=r.json")
    assert run.code == 1 and Path("r.json").read_text() == "mine"


def test_our_own_reports_are_replaced_and_leave_nothing_behind(suite, monkeypatch):
    flags = ("--op-report=out/r.json", "--op-report=out/r.html")
    suite.run(*flags)
    monkeypatch.setenv("WRONG", "1")
    suite.run(*flags)
    assert (
        suite.outcomes("out/r.json") == ["failed"] and "differs" in Path("out/r.html").read_text()
    )
    assert sorted(os.listdir("out")) == ["r.html", "r.json"]


def test_the_baseline_is_not_overwritten_under_any_name(suite):
    suite.run("--op-report=old.json", "--op-report=new.json")
    Path("link.json").symlink_to("old.json")
    before = Path("old.json").read_bytes()
    for name in ("old.json", "./old.json", "link.json"):
        assert main(["report", str(STORED), "--since=old.json", "-o", name]) == 2
    assert Path("old.json").read_bytes() == before


@pytest.mark.parametrize("flags", [["--collect-only"], ["-k", "typo"], ["--help"], ["--op-list"]])
def test_a_run_without_cases_keeps_the_report(suite, flags):
    suite.run("--op-report=r.json")
    before = Path("r.json").read_bytes()
    suite.run("--op-report=r.json", *flags)
    assert Path("r.json").read_bytes() == before and not Path("r.json.previous").exists()


@pytest.mark.parametrize(
    ("conftest", "flags"),
    [
        ("import no_such_sdk", []),
        ("import os; os._exit(9)", []),
        ("def pytest_collection(): 1 / 0", []),
        ("", ["--op-place=nowhere"]),
        ("", ["no_such_file.py"]),
        ("", ["--no-such-flag"]),
    ],
)
def test_a_run_that_dies_early_leaves_no_report_that_passes_for_its_own(suite, conftest, flags):
    suite.run("--op-report=r.json", "--op-report=yesterday.json")
    suite.conftest(conftest)
    for _ in range(2):
        assert suite.spawn("--op-report=r.json", *flags).code != 0
        assert main(["report", "r.json", "--since=yesterday.json"]) == 1
        assert Path("r.json.previous").read_bytes() == Path("yesterday.json").read_bytes()


def test_the_failures_of_each_seed_are_kept(suite, monkeypatch):
    monkeypatch.setenv("WRONG", "1")
    for seed in (0, 1, 1):
        suite.run("--op-save-failures=saved", f"--op-seed={seed}")
    assert sorted(load_failure(path).seed for path in Path("saved").iterdir()) == [0, 1]


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_what_we_write_has_no_value_of_another_option_and_no_absolute_path(project, workers):
    options = "def pytest_addoption(parser): parser.addoption('--key'); parser.addoption('--token')"
    project.conftest(options).write(
        """
        import os
        from os.path import abspath, dirname

        @op_case(lambda x, text: open(text), dtypes="float32", places="cpu")
        @pytest.mark.parametrize("kind", ["key", "token", "near", "far"])
        def test_it(op, gen, request, kind):
            paths = {"near": abspath("data/x.bin"), "far": dirname(os.getcwd()) + "/a b/y.bin"}
            op.check(gen(3), paths.get(kind) or request.config.getoption(kind))
        """
    ).ini("addopts = --token=DUMMY456")
    project.spawn(
        *(str(project.path / "test_it.py"), "--key", "DUMMY123", "-p", "xdist.plugin", workers),
        *(f"--op-report={project.path}/r.json", "--op-report=r.html"),
        *("--op-expect=known.toml", "--op-expect-write", "--op-save-failures=saved"),
    )
    texts = [Path(name).read_text() for name in ("r.json", "r.html", "known.toml")]
    texts.append(str([(f.message, f.rerun) for f in map(load_failure, Path("saved").iterdir())]))
    assert "'data/x.bin'" in texts[0] and "'***'" in texts[0]
    for text in texts:
        assert ".../y.bin" in text
        for own in ("DUMMY", str(project.path.parent)):
            assert own not in text


def command(path, limits=":", **options):
    script = f'{limits}; "$0" -m pytest_opverify report "$1"'
    words = ["sh", "-c", script, sys.executable, path]
    return subprocess.run(words, stderr=subprocess.PIPE, text=True, check=False, **options)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and Linux's limits")
class TestScarcity:
    def test_a_full_disk_is_one_line(self):
        with open("/dev/full", "w") as full:
            done = command(STORED, stdout=full)
        message = "error: cannot write the output: No space left on device.\n"
        assert (done.returncode, done.stderr) == (2, message)

    def test_a_memory_cap_refuses_only_what_does_not_fit(self, tmp_path, monkeypatch):
        cap = "ulimit -v 400000"
        monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
        small = command(STORED, cap, stdout=subprocess.PIPE)
        assert small.returncode == 0 and "cases: " in small.stdout
        (tmp_path / "r.json").write_text("[" + "[]," * 10_000_000 + "[]]")
        large = command(tmp_path / "r.json", cap)
        assert large.returncode == 2 and large.stderr.count("\n") == 1 and "memory" in large.stderr
