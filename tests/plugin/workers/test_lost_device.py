"""A device that one case leaves unusable, as after an illegal address on a GPU."""

import pytest

STICKY = """
lost = []
to_numpy = Acme.to_numpy

def failing(self, tensor, place):
    if place.kind in lost:
        raise RuntimeError("an illegal memory access was encountered")
    return to_numpy(self, tensor, place)

Acme.to_numpy = failing
"""

SUITE = """
import conftest

@op_case("twice", ref=lambda x: 2 * x, backends="acme", places="npu", dtypes="float32")
@pytest.mark.parametrize("n", range(5))
def test_a(op, gen, n):
    if n == 1:
        conftest.lost.append("npu")
    op.check(gen(3))
    if n == 3:
        conftest.lost.append("npu")

@op_case("twice", ref=lambda x: 2 * x, backends="acme", places="gpu", dtypes="float32")
def test_b(op, gen): op.check(gen(3))
"""


@pytest.fixture
def sticky(project):
    return project.conftest(STICKY, acme=True).write(SUITE)


def test_under_xdist_a_new_process_runs_the_other_cases(sticky):
    run = sticky.spawn("-p", "xdist.plugin", "-n1", "--op-report=r.json")
    assert sticky.outcomes() == ["verified", "failed", "verified", "failed", "verified", "verified"]
    for case in sticky.report()["cases"][1:4:2]:
        assert "the case left npu unusable: RuntimeError: an illegal memory" in case["message"]
    assert run.code == 1


def test_without_xdist_the_other_cases_of_that_device_do_not_run(sticky):
    run = sticky.spawn("--op-report=r.json")
    assert sticky.outcomes() == ["verified", "failed", "broken", "broken", "broken", "verified"]
    assert "test_a[acme-npu-float32-1] left npu unusable. With -n1" in run.text


def test_an_ordinary_failure_keeps_its_worker(project):
    project.conftest(acme=True).write(
        """
        @op_case("skewed", ref=lambda x: x, backends="acme", places="npu", dtypes="float32")
        @pytest.mark.parametrize("n", range(2))
        def test_a(op, gen, n): op.check(gen(3))
        """
    )
    run = project.spawn("-p", "xdist.plugin", "-n1")
    assert "2 failed" in run.text and "node down" not in run.text
