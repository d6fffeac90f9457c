"""Cases under Hypothesis and pytest-rerunfailures."""

import re

import pytest

HYPOTHESIS = ("-p", "_hypothesis_pytestplugin")
RETRIES = ("-p", "pytest_rerunfailures", "--reruns=2", "--op-report=r.json")
XDIST = ("-p", "xdist.plugin", "-n1")
GIVEN = """
from hypothesis import given, settings, strategies as st

pytestmark = op_case(ref=np.exp, dtypes="float32, float64", places="cpu")
"""


def test_a_right_kernel_passes_under_given_with_its_defaults(project):
    project.write(
        GIVEN
        + """
import time

seen = set()

@op_case(np.exp)
class TestIt:
    @given(n=st.integers(1, 50))
    def test_it(self, op, gen, n):
        time.sleep(0 if seen else 0.5)  # As a first call that compiles.
        x, y = gen(n), gen(n)
        assert (x != y).all()
        seen.add(x[0])
        op.check(x)

def test_each_example_had_its_own_data(gen): assert len(seen) > 40
"""
    )
    run = project.spawn(*HYPOTHESIS)
    assert run.code == 0 and run.rows["exp numpy cpu"] == "verified float32 float64", run.text


def test_a_failure_is_replayed_and_shrunk(project):
    project.write(
        GIVEN
        + """
@op_case(lambda x: np.exp(x) * (x < 0.999), dtypes="float32")
@settings(derandomize=True)
@given(n=st.integers(1, 200))
def test_by_value(op, gen, n): op.check(gen(n))

@op_case(lambda x: np.exp(x) + (len(x) > 37), dtypes="float32")
@given(n=st.integers(1, 200))
def test_by_length(op, gen, n): op.check(gen(n))
"""
    )
    first, again = (project.spawn(*HYPOTHESIS) for _ in range(2))
    assert len(first.having("failed")) == 2 and "Flaky" not in first.text + again.text
    lengths = [re.findall(r"^E +n=(\d+)", run.text, re.M) for run in (first, again)]
    assert lengths[0] == lengths[1] and lengths[0][1] == "38"


@pytest.mark.parametrize("draw", ["gen.normal(n)", "gen.rng.normal(size=n)"])
def test_normal_data_and_the_generator_are_replayed_too(project, draw):
    project.write(
        GIVEN
        + f"""
@op_case(lambda x: np.exp(x) * (x < 3), dtypes="float32")
@settings(derandomize=True)
@given(n=st.integers(1, 200))
def test_it(op, gen, n): op.check({draw})
"""
    )
    run = project.spawn(*HYPOTHESIS)
    assert len(run.having("failed")) == 1 and "Flaky" not in run.text


def test_a_scope_that_examples_would_share_still_fails_the_health_check(project):
    project.write(GIVEN + "@given(st.none())\ndef test_it(scope, _): pass")
    assert "FailedHealthCheck" in project.spawn(*HYPOTHESIS).text


FLAKY = """
import os, pathlib

def first_time():
    marker = pathlib.Path("marker")
    return not marker.exists() and not marker.touch()

@op_case(lambda x: {}, ref=np.exp, dtypes="float32", places="cpu")
def test_it(op, gen): op.check(gen(20))
"""


@pytest.mark.parametrize("workers", [(), XDIST], ids=["alone", "xdist"])
def test_a_failure_that_was_retried_stays_in_the_summary_and_the_report(project, workers):
    run = project.write(FLAKY.format("np.exp(x) + first_time()")).spawn(*RETRIES, *workers)
    assert "1 rerun" in run.text and run.rows == {"it numpy cpu": "FAILED float32"}
    (case,) = project.report()["cases"]
    assert case["outcome"] == "failed" and "output differs in 20 of 20" in case["message"]
    assert "run again" in case["reason"] and f"failed before a retry: {case['id']}" in run.text


def test_so_does_a_crash(project):
    project.write(FLAKY.format("os._exit(3) if first_time() else np.exp(x)"))
    run = project.spawn(*RETRIES, *XDIST)
    assert "cases: 0 verified, 1 crashed" in run.summary
    assert project.outcomes() == ["crashed"]


def test_and_a_failure_of_an_op_test(project, paddle):
    project.write(
        """
        import itertools
        from op_test import OpTest

        errors = itertools.chain([1], itertools.repeat(0))

        class TestIt(OpTest):
            def test_it(self):
                x = np.random.uniform(-1, 1, 100).astype("float32")
                self.op_type, self.inputs = "abs", {"X": x}
                self.outputs = {"Out": abs(x) + next(errors)}
                self.check_output()
        """
    )
    run = project.spawn(*RETRIES, "--op-legacy")
    assert "1 rerun" in run.text and project.outcomes() == ["failed"]


def test_a_kernel_that_fails_every_attempt_is_one_failure(project):
    run = project.write(FLAKY.format("x")).spawn(*RETRIES)
    assert run.code == 1 and "cases: 0 verified, 1 failed" in run.summary
