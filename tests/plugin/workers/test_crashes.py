"""A crash or a hang costs one case."""

import subprocess
import sys
import xml.etree.ElementTree as ET

import pytest

from pytest_opverify import load_failure

WAYS = """
import ctypes, os, signal

WAYS = {
    "fine": lambda: None,
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "exit3": lambda: os._exit(3),
    "exit0": lambda: os._exit(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang": lambda: ctypes.PyDLL(None).pause(),  # It keeps the GIL.
}

def kernel(x, way):
    os.write(2, f"last words of {way}\\n".encode())
    WAYS[way]()
    return -x

pytestmark = op_case(kernel, ref=lambda x, way: -x, places="cpu", dtypes="float32")
"""
CASE = "test_it.py::test_it[numpy-cpu-float32-{}]"
XDIST = ("-p", "xdist.plugin", "--op-report=r.json")


def suite(ways):
    return f"""{WAYS}
@pytest.mark.parametrize("n", range({len(ways)}))
def test_it(op, gen, n): op.check(gen(4), {ways!r}[n])
"""


def test_a_thousand_cases_of_which_fifty_crash_and_five_hang(project):
    crashes = ["segfault", "abort", "exit3", "exit0", "kill"]
    ways = ["fine"] * 1000
    ways[3::20], ways[7::200] = crashes * 10, ["hang"] * 5
    project.write(suite(ways))
    run = project.spawn(*XDIST, "-n2", "--op-timeout=5", "--junitxml=j.xml", "--op-report=r.html")

    outcomes = {"fine": "verified", "hang": "timed out", **dict.fromkeys(crashes, "crashed")}
    expected = {CASE.format(n): outcomes[way] for n, way in enumerate(ways)}
    report = project.report()
    assert {case["id"]: case["outcome"] for case in report["cases"]} == expected
    assert report["totals"] == {"verified": 945, "crashed": 50, "timed out": 5}
    assert (report["runs"][0]["state"], report["runs"][0]["errors"]) == ("finished", [])
    assert run.summary[1:5] == [
        "kernel numpy cpu CRASHED float32(50/1000)",
        "kernel numpy cpu TIMED OUT float32(5/1000)",
        "kernel numpy cpu verified float32(945/1000)",
        "cases: 945 verified, 50 crashed, 5 timed out",
    ]
    assert run.code == 1 and "55 failed, 945 passed" in run.text
    lost = {test for test, outcome in expected.items() if outcome != "verified"}
    assert all(f"\nFAILED {test}" in run.text for test in lost)
    junit = list(ET.parse("j.xml").iter("testcase"))
    failed = {f"test_it.py::{c.get('name')}" for c in junit if c.find("failure") is not None}
    assert (len(junit), failed) == (1000, lost)


def test_each_death_is_named_with_its_cause_its_output_and_a_command(project):
    causes = {
        "segfault": "crashed: Segmentation fault (signal 11)",
        "abort": "crashed: Aborted (signal 6)",
        "exit0": "crashed: the process exited with status 0",
        "kill": "crashed: Killed (signal 9), as when memory runs out",
        "hang": "timed out after 4 s",
    }
    run = project.write(suite([*causes, "fine"])).spawn(*XDIST, "-n1", "--op-timeout=4")
    *dead, last = project.report()["cases"]
    for case, (way, cause) in zip(dead, causes.items(), strict=True):
        assert case["message"].startswith(f"kernel on numpy cpu, float32: {cause}\n")
        assert f"last words of {way}" in case["message"]
        assert ("in kernel" in case["message"]) == (way in ("segfault", "abort", "hang"))
        assert cause in run.text and f"last words of {way}" in run.text
    assert last["outcome"] == "verified"
    again = project.shell(dead[0]["rerun"] + " -p xdist.plugin -n1")
    assert again.summary[-1] == "cases: 0 verified, 1 crashed"


def test_a_death_in_a_fixture_belongs_to_its_case(project):
    project.write(
        WAYS
        + """
@pytest.fixture
def fragile(n):
    WAYS[["abort", "fine", "hang", "fine", "fine"][n]]()
    yield
    WAYS[["fine", "abort", "fine", "hang", "fine"][n]]()

@pytest.mark.parametrize("n", range(5))
def test_it(op, gen, fragile, n): op.check(gen(4), "fine")
"""
    )
    project.spawn(*XDIST, "-n1", "--op-timeout=4")
    assert project.outcomes() == ["crashed", "crashed", "timed out", "timed out", "verified"]


@pytest.mark.parametrize("dist", ["loadfile", "loadscope", "loadgroup", "worksteal"])
def test_every_way_of_distributing(project, dist):
    project.write(suite(["fine", "abort", "abort", "fine", "fine", "exit3"]))
    run = project.spawn(*XDIST, "-n2", f"--dist={dist}")
    assert project.outcomes() == ["verified", *["crashed"] * 2, *["verified"] * 2, "crashed"]
    assert "3 failed, 3 passed" in run.text


def test_each_worker_runs_all_cases_and_outlives_its_crashes(project):
    project.write(suite(["abort", "fine", "abort", "fine", "fine", "abort"]))
    run = project.spawn(*XDIST, "-n2", "--dist=each")
    assert project.report()["totals"] == {"crashed": 6, "verified": 6}
    assert "6 failed, 6 passed" in run.text


def test_a_stated_restart_limit_holds_and_the_rest_is_not_run(project):
    project.write(suite(["fine", "abort", "fine", "fine"]))
    run = project.spawn(*XDIST, "-n1", "--max-worker-restart=0")
    assert project.outcomes() == ["verified", "crashed", "not run", "not run"]
    assert "2 cases not run (the run ended early)" in run.summary
    assert project.report()["runs"][0]["state"] == "interrupted"


def test_a_forked_helper_that_lives_on_does_not_hold_up_the_run(project):
    project.write(
        """
        import os, time

        @op_case(places="cpu", dtypes="int8")
        def test_it():
            if os.fork():
                os.abort()
            for _ in range(1200):
                time.sleep(0.1)
                if os.path.exists("over"):
                    os._exit(0)
            open("outwaited", "w")
            os._exit(0)
        """
    ).spawn(*XDIST, "-n1")
    (project.path / "over").touch()
    assert project.outcomes() == ["crashed"] and not (project.path / "outwaited").exists()


def test_a_crash_is_no_expected_failure(project):
    project.write(
        suite(["abort", "fine"]).replace("def test_it", "@pytest.mark.xfail\ndef test_it")
    )
    assert project.spawn(*XDIST, "-n1").code == 1
    assert project.outcomes() == ["crashed", "verified"]


def test_a_plain_test_has_no_time_limit_and_its_crash_is_not_a_cases(project):
    project.write(
        """
        import os, time

        @op_case(np.abs, ref=np.abs, places="cpu", dtypes="int8")
        def test_a(op, gen): op.check(gen(2))

        def test_slow(): time.sleep(5)
        def test_plain(): os.abort()
        """
    )
    run = project.spawn(*XDIST, "-n1", "--op-timeout=4")
    assert "1 failed, 2 passed" in run.text
    assert project.outcomes() == ["verified"]
    assert project.report()["runs"][0]["errors"] == [
        "test_it.py::test_plain failed, and is no case"
    ]


def test_a_crash_during_collection_ends_the_run(project):
    run = project.write("import os; os.abort()").spawn(*XDIST, "-n1")
    assert run.code != 0 and "maximum crashed workers reached" in run.text


def test_an_old_optest_that_crashes_is_named_by_operator(project, paddle):
    project.write(
        """
        import os, paddle
        from op_test import OpTest

        class TestA(OpTest):
            def setUp(self):
                self.op_type = "square"
                self.inputs, self.outputs = {"X": np.ones(3)}, {"Out": np.ones(3)}

            def test_a(self):
                self.check_output_with_place(paddle.CPUPlace())
                os.abort()

            def test_b(self): self.check_output_with_place(paddle.CPUPlace())
        """
    )
    run = project.spawn(*XDIST, "-n1", "--op-legacy")
    assert run.summary[1:3] == [
        "square paddle cpu CRASHED float64(1/2)",
        "square paddle cpu verified float64(1/2)",
    ]


@pytest.mark.parametrize("value", ["soon", "-1", "nan"])
def test_a_bad_time_limit_is_refused(project, value):
    project.write("").run(f"--op-timeout={value}").assert_refused("a number of seconds")
    project.ini(f"op_timeout = {value}").run().assert_refused("op_timeout: write a number")


def test_a_new_worker_takes_the_device_of_the_one_it_replaces(project):
    project.conftest("Acme.device_count = lambda self, kind: 2", acme=True).write(
        """
        import os

        @op_case("twice", ref=lambda x: 2 * x, backends="acme", places="npu", dtypes="int8")
        @pytest.mark.parametrize("n", range(2))
        def test_it(op, gen, n, worker_id):
            if worker_id == "gw1":
                os.abort()
            op.check(gen(3))
        """
    ).spawn(*XDIST, "-n2", "--dist=each")
    report = project.report()
    assert [(report["devices"][c["device"]]["place"], c["outcome"]) for c in report["cases"]] == [
        ("npu", "verified"),
        ("npu:1", "crashed"),
        ("npu", "verified"),
        ("npu:1", "verified"),
    ]


@pytest.mark.parametrize("flags", [(), ("-p", "xdist.plugin", "-n1")], ids=["alone", "xdist"])
def test_a_crash_names_its_sample(project, flags):
    project.write(
        """
        import os

        def kernel(x):
            return os.abort() if x.size == 1025 else -x

        @op_case(kernel, ref=lambda x: -x, places="cpu", dtypes="float32")
        def test_it(op, gen):
            op.explore(gen(64))
        """
    )
    text = project.spawn(*flags, "--op-save-failures=saved").text
    assert "of the family blocks\ncall: kernel(float32 (1025,) strides (1,))" in text
    (path,) = (project.path / "saved").iterdir()
    failure = load_failure(path)
    assert (failure.family, failure.args[0].shape) == ("blocks", (1025,))


def test_a_known_crash_costs_only_its_family(project):
    project.write(
        """
        import os

        @op_case(lambda x: -x if x.size else os.abort(), ref=np.negative, dtypes="int8")
        def test_it(op, gen): op.explore(gen(64))
        """
    )
    flags = ("--op-place=cpu", "--op-expect=k.toml", "--op-report=r.json")
    assert project.spawn("-p", "xdist.plugin", "-n1", *flags, "--op-expect-write").code == 1
    assert 'family = ["empty"]\nerror = "crash"' in (project.path / "k.toml").read_text()
    project.spawn(*flags).assert_green(1)
    (case,) = project.report()["cases"]
    assert "blocks" in case["families"] and case["aspects"]["edge cases"] == "partial"


@pytest.mark.parametrize(
    ("death", "cause"),
    [
        ("ctypes.string_at(0)", "crashed, or was killed"),
        ("os._exit(0)", "crashed, or was killed"),
        ("time.sleep(99)", "timed out after 3 s"),
    ],
)
def test_without_xdist_the_end_still_names_its_case(project, death, cause):
    project.write(
        f"""
        import ctypes, os, time

        @op_case(lambda x, n: {death} if n else x, ref=lambda x, n: x, places="cpu", dtypes="int8")
        @pytest.mark.parametrize("n", [0, 1])
        def test_it(op, gen, n): op.check(gen((2, 9)), n=n)
        """
    )
    words = [sys.executable, "-m", "pytest", "-q", "-ppytest_opverify", "--op-timeout=3"]
    assert (
        f"ERROR: it on numpy cpu, int8: {cause}\ntest: test_it.py::test_it[numpy-cpu-int8-1]\n"
        "call: it(int8 (2, 9) strides (9, 1), n=1)\n"
    ) in subprocess.run(words, capture_output=True, text=True).stderr
    assert not subprocess.run([*words, "-k", "not -1"], capture_output=True).stderr
