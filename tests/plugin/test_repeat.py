"""`--op-repeat`."""

from pathlib import Path

import pytest

SUITE = """
import itertools

CALLS, DATA, ENDS = itertools.count(), [], []

@pytest.fixture(scope="module", autouse=True)
def shared():
    yield
    with open("ends", "a") as file:
        file.write(f"after {len(ENDS)} of {len(set(DATA))} different")

@pytest.fixture
def own():
    yield
    ENDS.append(1)

def case(test):
    return op_case(lambda x, off: x + off, ref=lambda x, off: x, places="cpu", dtypes="int8")(test)

@case
def test_a_right(op, gen, own):
    DATA.append((x := gen(20)).tobytes())
    op.check(x, 0)

@case
def test_b_flaky(op, gen): op.check(gen(20), next(CALLS) % 4 == 1)

@case
def test_c_wrong(op, gen): op.check(gen(20), 1)

@case
def test_d_skipped(op): pytest.skip("not today")
"""


@pytest.mark.parametrize("flags", [[], ["-p", "xdist.plugin", "-n1"]])
def test_a_case_that_passes_and_fails_is_flaky_and_fails(project, flags):
    run = project.write(SUITE).spawn("--op-repeat=8", "--op-seed=10", "--op-report=r.json", *flags)
    assert run.code == 1 and "2 failed, 1 passed, 1 skipped" in run.text
    assert project.outcomes() == ["verified", "flaky", "failed", "skipped"]
    cases = project.report()["cases"]
    assert [case.get("tries") for case in cases] == [[[0, 0, 8]], [[0, 2, 8]], [[0, 8, 8]], None]
    assert cases[1]["reason"] == "it failed 2 of 8 times, at the seeds 11, 15"
    assert cases[1]["rerun"].endswith("--op-repeat=8 --op-seed=11")
    assert Path("ends").read_text() == "after 8 of 8 different"


def test_it_is_written_as_a_flaky_entry_which_no_pass_makes_stale(project, command):
    flags = ("--op-expect=k.toml", "-k", "flaky")
    project.write(SUITE).run(*flags, "--op-repeat=4", "--op-expect-write")
    assert "flaky = true" in (text := Path("k.toml").read_text())
    run = project.run(*flags, "--op-repeat=4", "--op-report=new.json")
    assert run.code == 0 and project.outcomes("new.json") == ["xfailed"]
    run = project.run(*flags, "--op-expect-prune", "--op-report=old.json")
    assert project.outcomes("old.json") == ["verified"] and "known failure" not in run.text
    assert Path("k.toml").read_text() == text
    assert command("report", "new.json", "--since=old.json")[0] == 0


def test_unittest_classes_repeat_and_other_tests_do_not(project):
    project.write(
        """
        import unittest
        RUNS = []

        @op_case(places="cpu", dtypes="int8")
        class TestIt(unittest.TestCase):
            def test_it(self):
                RUNS.append("case")
                assert_close(self.place.numpy(self.place.tensor(np.int8([1]))), [len(RUNS) % 3])

        def test_plain():
            RUNS.append("plain")
            assert RUNS == ["case"] * 3 + ["plain"]
        """
    ).run("--op-repeat=3", "--op-report=r.json")
    report = project.report()
    assert report["cases"][0]["tries"] == [[0, 2, 3]] and not report["runs"][0]["errors"]


@pytest.mark.parametrize("count", ["0", "-1", "x", "9" * 30])
def test_a_bad_count_is_refused(project, count):
    project.run(f"--op-repeat={count}").assert_refused("write a whole number from 1")


def test_each_repeat_has_a_new_instance_and_a_skip_ends_no_other(project):
    project.write(
        """
        @op_case(lambda x, off: x + off, ref=lambda x, off: x, places="cpu", dtypes="int8")
        class TestIt:
            def test_a(self, op, gen):
                op.check(gen(9), hasattr(self, "was_used"))
                self.was_used = True

            def test_b(self, op, gen, pytestconfig, seen=[]):
                seen.append(1)
                if len(seen) == 1:
                    pytest.skip()
                op.check(gen(9), len(seen) == 3)
        """
    ).run("--op-repeat=3", "--op-report=r.json")
    assert project.outcomes() == ["verified", "flaky"]


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="needs pytest 9")
def test_a_failed_subtest_counts(project):
    project.write(
        """
        @op_case(abs, ref=np.negative, places="cpu", dtypes="int8")
        def test_it(op, gen, subtests):
            with subtests.test():
                op.check(gen(30))
        """
    ).run("--op-repeat=2", "--op-report=r.json")
    (case,) = project.report()["cases"]
    assert (case["outcome"], case["tries"]) == ("failed", [[0, 2, 2]])
