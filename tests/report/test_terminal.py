SUITE = """
pytestmark = op_case(dtypes=["float32", "int8"])

@op_case(np.negative, ref=lambda x: -x)
@pytest.mark.parametrize("n", [1, 2])
def test_right(op, gen, n): op.check(gen(n))

@op_case(np.absolute, ref=np.abs)
@pytest.mark.parametrize("wrong", [False, True])
def test_mixed(op, gen, dtype, wrong):
    op.check(gen(3), expect=np.full(3, -1) if wrong and dtype == "int8" else None)

@op_case("twice", backends="acme", ref=lambda x: x, places="gpu, xpu", dtypes="int8")
@pytest.mark.xfail(reason="known")
def test_known(op, gen): op.check(gen(3))

@pytest.fixture
def bad_teardown():
    yield
    raise RuntimeError

@op_case(np.square, ref=np.square, places="cpu", dtypes="int8")
def test_teardown(op, gen, bad_teardown): op.check(gen(3))

@op_case(places="cpu", dtypes="int8")
def test_by_hand(): pass
"""

SUMMARY = [
    "operator backend place result dtypes",
    "absolute numpy cpu FAILED int8(1/2)",
    "absolute numpy cpu verified int8(1/2) float32",
    "by_hand numpy cpu unchecked int8",
    "negative numpy cpu verified int8 float32",
    "square numpy cpu FAILED int8",
    "twice acme gpu xfailed int8",
    "gpu: 8 cases not run (numpy: CuPy is not installed)",
    "xpu: 9 cases not run (acme: no such card; numpy: dpnp is not installed)",
    "unchecked: 1 case passed without op.check or assert_close on the place's data in the case's "
    "dtype",
    "cases: 7 verified, 2 failed, 1 unchecked, 1 xfailed, 17 not run",
]


def test_the_summary_is_the_same_with_and_without_xdist(project):
    project.conftest(acme=True).write(SUITE)
    assert project.run().summary == SUMMARY
    assert project.spawn("-p", "xdist.plugin", "-n2").summary == SUMMARY


def test_a_missing_place_fails_the_run_under_xdist(project):
    project.write("@op_case\ndef test_a(): pass")
    run = project.spawn("-p", "xdist.plugin", "-n2", "--op-place=cpu,xpu")
    assert run.code == 1
    assert "ERROR: --op-place=xpu: no case ran there (dpnp is not installed)." in run.summary


def test_an_interrupted_case_is_not_verified(project):
    project.write(
        """
        @op_case(np.abs, ref=np.abs, places="cpu", dtypes="int8")
        def test_a(op, gen):
            op.check(gen(2))
            pytest.exit("stop")
        """
    )
    assert project.run().summary[-1] == "cases: 0 verified, 1 unfinished"


def test_a_selection_that_matches_no_case_says_so(project):
    project.write("@op_case\ndef test_a(): pass\ndef test_plain(): pass")
    assert project.run("--op-dtype=int8").summary[0] == "no case ran for --op-dtype=int8"
