"""A case gets its fixtures on a short way, but only where nobody can tell."""

import pytest

LOGGING_BACKEND = """
import contextlib
from pytest_opverify.core.current import of_the_test

@contextlib.contextmanager
def activate(self, place, mode):
    is_case = bool(of_the_test())  # The device is also tried out, before and after.
    print("\\nstep: activate" * is_case)
    yield
    print("\\nstep: deactivate" * is_case)

Acme.activate = activate

import pytest

@pytest.fixture
def mine():
    print("\\nstep: mine")
    yield
    print("\\nstep: mine ends")

@pytest.fixture
def built_on_ours(gen):
    return gen
"""
MARKER = '@op_case("twice", ref=lambda x: 2 * x, backends="acme", places="npu", dtypes="float32")'


@pytest.mark.parametrize(
    ("parameters", "steps"),
    [
        ("op, gen, mine", "activate, mine, mine ends, deactivate"),
        ("mine, op, gen", "mine, activate, deactivate, mine ends"),
    ],
)
def test_fixtures_keep_their_order(project, parameters, steps):
    project.conftest(LOGGING_BACKEND, acme=True)
    run = project.write(f"{MARKER}\ndef test_it({parameters}): op.check(gen(3))").run("-s")
    run_steps = [line[6:] for line in run.text.splitlines() if line.startswith("step: ")]
    assert (run.summary[-1], ", ".join(run_steps)) == ("cases: 1 verified", steps)


def test_every_way_to_a_fixture_gives_the_same_object(project):
    project.conftest(LOGGING_BACKEND, acme=True).write(
        f"""
        {MARKER}
        @pytest.mark.parametrize("n", [3, None])
        def test_it(built_on_ours, op, gen, n, request):
            assert gen is built_on_ours is request.getfixturevalue("gen")
            assert op is request.getfixturevalue("op") and n is request.getfixturevalue("n")
            assert request.node.name.endswith(f"-{{n}}]")
            op.check(gen(3))
        """
    ).run().assert_green(2)


def test_an_indirect_parameter_goes_through_its_fixture(project):
    project.conftest(acme=True).write(
        f"""
        @pytest.fixture
        def n(request): return request.param + 1

        {MARKER}
        @pytest.mark.parametrize("n", [3], indirect=True)
        def test_it(n, op, gen):
            assert n == 4
            op.check(gen(n))
        """
    ).run().assert_green(1)


def test_whoever_watches_the_set_up_sees_our_fixtures(project):
    project.conftest(acme=True).write(f"{MARKER}\ndef test_it(op, gen): op.check(gen(3))")
    assert "SETUP    F gen" in project.run("--setup-show").text
    watcher = "def pytest_fixture_setup(fixturedef): print('\\nsaw', fixturedef.argname)"
    assert "saw op" in project.conftest(watcher, acme=True).run("-s").text


def test_the_output_of_a_backend_is_captured(project):
    project.conftest(LOGGING_BACKEND, acme=True)
    run = project.write(f"{MARKER}\ndef test_it(op, gen): op.check(gen(3))").spawn()
    run.assert_green(1)
    assert "step:" not in run.text
