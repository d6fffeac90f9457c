import pytest

ONE = 'op_case(dtypes="float32", places="cpu")'
OWN_FIXTURES = """
import pytest

@pytest.fixture(params=["int8", "int16"])
def dtype(request): return request.param

@pytest.fixture
def place(): return "Paris"

@pytest.fixture
def scope(): return "global"
"""


@pytest.mark.parametrize("where", ["conftest", "earlier plugin", "later plugin"])
def test_a_projects_own_fixtures_keep_working_in_unmarked_tests(project, where):
    project.conftest(OWN_FIXTURES, name="conftest" if where == "conftest" else "own")
    project.write(
        """
        def test_a(dtype, place, scope):
            assert (dtype[:3], place, scope) == ("int", "Paris", "global")
        """
    )
    load = {
        "conftest": "-p pytest_opverify",
        "earlier plugin": "-p own -p pytest_opverify",
        "later plugin": "-p pytest_opverify -p own",
    }
    project.spawn(load=load[where].split()).assert_green(2)


@pytest.mark.parametrize("name", ["dtype", "place", "scope"])
def test_a_projects_own_fixture_cannot_make_the_id_lie(project, name):
    run = project.conftest(OWN_FIXTURES).write(f"@{ONE}\ndef test_a({name}): pass").run()
    assert set(run.outcomes.values()) == {"error"}
    assert f"own fixture or parameter `{name}` gives the test" in run.text


def test_nor_can_one_that_is_requested_at_run_time(project):
    project.conftest(OWN_FIXTURES)
    run = project.write(f"@{ONE}\ndef test_a(request): request.getfixturevalue('place')").run()
    assert set(run.outcomes.values()) == {"failed"}
    assert "`place` gives the test 'Paris'" in run.text


def test_a_parameter_called_dtype_must_agree_with_the_id(project):
    project.write(
        f"""
        @{ONE}
        @pytest.mark.parametrize("dtype", ["float32", "float64"])
        def test_a(dtype): pass
        """
    )
    assert list(project.run().outcomes.values()) == ["passed", "error"]


def test_our_other_fixtures_ignore_a_projects_own(project):
    project.conftest(OWN_FIXTURES).write(
        """
        @op_case(np.negative, ref=np.negative, dtypes="float32", places="cpu")
        def test_a(op, gen):
            assert (gen(2).dtype, gen.dtype, op.place.kind) == ("float32", "float32", "cpu")
            op.check(gen(2))
        """
    )
    assert project.run().summary[-1] == "cases: 1 verified"


def test_a_fixture_may_build_on_ours(project):
    project.write(
        f"""
        @pytest.fixture
        def scope(scope, gen):
            scope["weights"] = gen(3)
            return scope.child()

        @pytest.fixture
        def dtype(dtype): return dtype.name

        @{ONE}
        def test_a(scope, dtype): assert scope["weights"].dtype.name == dtype
        """
    )
    project.run().assert_green(1)


def test_misused_fixtures_say_what_is_missing(project):
    run = project.write(f"def test_a(place): pass\n@{ONE}\ndef test_b(op): pass").run()
    assert list(run.outcomes.values()) == ["error", "error"]
    assert "the `place` fixture works only in a test marked with @op_case" in run.text
    assert "the `op` fixture needs an operator" in run.text


def test_place(project):
    project.conftest(acme=True).write(
        """
        @op_case(backends="acme", places="gpu:1", dtypes="bfloat16")
        def test_a(place, dtype):
            assert (place.backend, place.kind, place.index) == ("acme", "gpu", 1)
            assert isinstance(dtype, np.dtype) and dtype.name == "bfloat16"
            x = np.arange(3).astype(dtype)
            tensor = place.tensor(x)
            assert tensor.kind == "gpu"
            assert_close(place.numpy({"a": [tensor]}), {"a": [x]})
            assert_close(tensor, x)
            with pytest.raises(AssertionError, match="NumPy array on the host"):
                place.numpy(x)
            with pytest.raises(TypeError, match="tensor of the acme backend"):
                place.numpy("x")
            tensor.kind = "cpu"
            with pytest.raises(AssertionError, match="on another place"):
                assert_close(tensor, x)
        """
    )
    project.run().assert_green(1)


def test_data_is_the_same_on_every_place_worker_and_order(project):
    project.conftest(acme=True).write(
        """
        @op_case(backends=["numpy", "acme"], dtypes="float64")
        @pytest.mark.parametrize("n", [1, 2])
        def test_a(gen, n):
            with open("seen", "a") as file:
                print(n, gen(2).tolist(), gen(2).tolist(), file=file)
        """
    )

    def seen(run, *args):
        assert run(*args).code == 0
        path = project.pytester.path / "seen"
        lines = set(path.read_text().splitlines())
        path.unlink()
        return lines

    first = seen(project.run)
    assert len({line[2:] for line in first}) == len(first) == 2
    assert seen(project.spawn, "-p", "xdist.plugin", "-n2") == first
    assert seen(project.run, "--op-place=xpu", "--op-redirect=xpu=cpu", "--rootdir=..") == first
    assert seen(project.run, "-k", "npu and 2") < first
    assert not seen(project.run, "--op-seed=1") & first


def test_a_case_leaks_no_numpy_error_setting(project):
    project.write(
        f"""
        @{ONE}
        def test_a(): np.seterr(divide="raise")

        def test_b(): assert np.geterr()["divide"] == "warn"
        """
    )
    project.run().assert_green(2)


LOGGING_BACKEND = """
import contextlib

@contextlib.contextmanager
def activate(self, place, mode):
    is_case = not place.is_inside_check  # The device is also tried out, before and after.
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


def test_the_output_of_a_backend_is_captured(project):
    project.conftest(LOGGING_BACKEND, acme=True)
    run = project.write(f"{MARKER}\ndef test_it(op, gen): op.check(gen(3))").spawn()
    run.assert_green(1)
    assert "step:" not in run.text
