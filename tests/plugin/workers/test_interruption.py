"""A run that ends early keeps what it had."""

import os
import signal
from pathlib import Path

import pytest

SUITE = """
import os, pathlib, time

@op_case(np.abs, ref=np.abs, places="cpu", dtypes="int8")
@pytest.mark.parametrize("n", range(5))
def test_it(op, gen, n):
    op.check(gen(3))
    if n == 2:
        {}
"""
WAIT = "pathlib.Path('waiting').touch(); time.sleep(600)"
KEPT = ["verified", "verified", "unfinished", "not run", "not run"]
PYTEST = ("-m", "pytest", "-p", "pytest_opverify", "-p", "xdist.plugin", "--op-report=r.json")


def state(project):
    return Path("r.json").exists() and project.report()["runs"][0]["state"]


@pytest.mark.parametrize(
    ("workers", "number", "end"),
    [
        ("-n0", signal.SIGINT, "interrupted"),
        ("-n0", signal.SIGTERM, "killed"),
        ("-n0", signal.SIGKILL, "killed"),
        ("-n1", signal.SIGINT, "interrupted"),
        ("-n1", signal.SIGTERM, "interrupted"),
        ("-n1", signal.SIGKILL, "killed"),
    ],
)
def test_a_signal(project, background, wait_for, workers, number, end):
    project.write(SUITE.format(WAIT))
    process = background(*PYTEST, workers)
    wait_for(Path("waiting").exists)
    # This is also what is left if the writer is killed along with the run.
    wait_for(lambda: state(project) == "running" and project.outcomes() == KEPT)
    os.killpg(process.pid, number)
    assert process.wait(120) != 0
    assert wait_for(lambda: state(project) != "running" and state(project)) == end
    assert project.outcomes() == KEPT
    if end == "interrupted":
        assert "cases: 2 verified, 1 unfinished, 2 not run" in Path("output0.txt").read_text()


@pytest.mark.parametrize("death", ["os.abort()", "time.sleep(600)"])
def test_without_xdist_a_death_ends_the_run_but_not_the_report(project, wait_for, death):
    run = project.write(SUITE.format(death)).spawn("--op-report=r.json", "--op-timeout=4")
    assert run.code != 0 and "in test_it" in run.text
    wait_for(lambda: state(project) == "killed")
    assert project.outcomes() == KEPT


def test_stopping_at_the_first_failure(project):
    run = project.write(SUITE.format("assert False")).run("-x", "--op-report=r.json")
    assert project.outcomes() == ["verified", "verified", "failed", "not run", "not run"]
    assert run.summary[-2] == "cases: 2 verified, 1 failed, 2 not run"
    assert state(project) == "interrupted"


def test_an_interrupted_worker_has_not_crashed(project):
    project.write(SUITE.format("raise KeyboardInterrupt")).spawn(*PYTEST[4:], "-n1")
    assert (state(project), project.outcomes()) == ("interrupted", KEPT)


def test_an_early_exit_with_status_zero_is_not_green(project):
    run = project.write(SUITE.format("pytest.exit('enough', 0)")).run()
    assert run.code == 1
    assert "ERROR: the run ended without a result for 3 cases." in run.summary
