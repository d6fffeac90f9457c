import pytest


def dtypes_of(run):
    return [name.rpartition("-")[2].rstrip("]") for name in run.ids]


@pytest.mark.parametrize(
    ("arguments", "dtypes"),
    [
        ("np.exp", "float16 float32 float64 complex64 complex128"),
        ("'exp', backends='numpy', dtypes='floating'", "float16 float32 float64"),
        ("'np.linalg.norm', backends='numpy'", "float32 float64"),
        ("lambda x: x", "float32 float64"),
        ("dtypes=['complex', 'bool']", "complex64 complex128 bool"),
        ("dtypes='integer'", "int8 int16 int32 int64 uint8 uint16 uint32 uint64"),
        ("dtypes=np.floating", "float16 float32 float64"),
        ("dtypes='bf16, half, float16'", "bfloat16 float16"),
        ("dtypes={'int8', 'float32', 'bool'}", "bool float32 int8"),
        ("dtypes=(np.float32, np.dtype('int8'), bool)", "float32 int8 bool"),
        ("dtypes=(name for name in ['int8', 'bool'])", "int8 bool"),
        ("np.exp, dtypes='int8'", "int8"),
    ],
)
def test_dtypes(project, arguments, dtypes):
    project.write(
        f"""
        @op_case({arguments})
        class TestBoth:
            def test_a(self): pass
            def test_b(self): pass
        """
    )
    assert dtypes_of(project.run("--op-place=cpu")) == 2 * dtypes.split()


def test_places_can_be_narrowed(project):
    project.conftest(acme=True).write(
        """
        @op_case(backends="acme", places="NPU, cuda:1", dtypes="int8")
        def test_a(place): assert place.index == (place.kind == "gpu")
        """
    )
    assert project.run().having("passed") == ["test_a[acme-npu-int8]", "test_a[acme-gpu:1-int8]"]
    assert project.run("--op-place=gpu").ids == ["test_a[acme-gpu:1-int8]"]
    assert project.run("--op-place=gpu:0").ids == []


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("dtypes=[]", "its list of dtypes is empty"),
        ("places=()", "its list of places is empty"),
        ("backends=[]", "its list of backends is empty"),
        ("modes=''", "its list of modes is empty"),
        ("{}", "its list of backends is empty"),
        ("modes='static'", "numpy has only these modes: eager"),
        ("np.exp, dtypes='integer', places='cpu'", "numpy has none of its dtypes on cpu (it has"),
    ],
)
def test_a_case_that_expands_to_nothing_is_reported(project, arguments, reason):
    run = project.write(f"@op_case({arguments})\ndef test_a(): pass").run()
    assert list(run.outcomes.values()) == ["skipped"]
    assert f"expands to nothing ({reason}" in run.summary[0]


def test_a_name_expands_over_the_backends_that_have_it(project):
    project.conftest(acme=True).write(
        """
        pytestmark = op_case(places="cpu", dtypes="int8")

        @op_case("twice")
        def test_open(): pass

        @op_case("twice", backends=["numpy", "acme"])
        def test_named(): pass
        """
    )
    run = project.run("--op-backend=numpy,acme", "--op-allow-missing")
    assert run.outcomes == {
        "test_open[acme-cpu-int8]": "passed",
        "test_named[numpy-nothing]": "skipped",
        "test_named[acme-cpu-int8]": "passed",
    }
    assert "twice: expands to nothing (numpy has no operator 'twice')" in run.summary


def test_a_backend_that_is_not_installed_skips_and_says_so(project):
    project.without_frameworks().write(
        """
        @op_case("where_index", backends="paddle", dtypes="bool")
        def test_named(op): assert False

        @op_case("add", dtypes="bool", places="cpu")
        def test_open(): pass

        @op_case(backends="paddle", dtypes="integer", places="cpu")
        def test_group(): assert False
        """
    )
    run = project.spawn()
    assert (run.code, run.having("passed")) == (0, ["test_open[numpy-cpu-bool]"])
    assert len(run.having("skipped")) == 4
    assert "paddle: 4 cases not run (paddle is not installed)" in run.summary
    assert project.spawn("--op-backend=paddle").code == 1
    assert "paddle: paddle is not installed" in project.spawn("--op-list").text


def test_an_unknown_name_points_to_the_backends_that_were_not_asked(project):
    run = project.without_frameworks().write("@op_case('where_index')\ndef test_a(): pass").spawn()
    run.assert_refused(
        "unknown operator 'where_index'", "not installed or not selected (paddle, torch,"
    )


@pytest.mark.parametrize(
    ("package", "error"),
    [
        ("raise OSError('libcuda.so.1: no such file')", "OSError: libcuda.so.1: no such file"),
        ("import a_missing_dependency", "No module named 'a_missing_dependency'"),
        ("__version__ = '2.6.2'", "Paddle 3 is needed"),
    ],
)
def test_a_framework_that_fails_to_import_is_reported_with_its_error(project, package, error):
    project.pytester.makepyfile(**{"paddle/__init__": package})
    project.write(
        """
        @op_case("add", ref=np.add, dtypes="int8", places="cpu")
        def test_a(op, gen): op.check(gen(2), gen(2))
        """
    )
    run = project.spawn("--op-backend=numpy,paddle")
    assert run.outcomes == {
        "test_a[numpy-cpu-int8]": "passed",
        "test_a[paddle-cpu-int8]": "skipped",
    }
    assert run.code == 1
    assert sum(error in line for line in run.summary) == 1
    assert error in project.spawn("--op-list", "--op-backend=paddle").text


def test_a_name_of_numpys_is_no_error_on_a_chosen_backend_that_lacks_it(project):
    project.conftest(acme=True).write(
        """
        @op_case("add", places="cpu", dtypes="int8")
        def test_add(): pass

        @op_case("twice", places="cpu", dtypes="int8")
        def test_twice(): pass
        """
    )
    assert project.run("--op-backend=acme").outcomes == {"test_twice[acme-cpu-int8]": "passed"}


def test_all_backends_are_the_installed_ones_that_have_the_mode(project):
    project.without_frameworks("Acme.modes = ('eager', 'static')", acme=True).write(
        """
        pytestmark = op_case(lambda x: x, backends="all", places="cpu", dtypes="int8")

        def test_a(): pass

        @op_case(modes="static")
        def test_b(): pass
        """
    )
    assert project.spawn().ids == [
        "test_a[numpy-cpu-int8]",
        "test_a[acme-cpu-int8]",
        "test_b[acme-cpu-int8-static]",
    ]


def test_the_own_kind_of_a_backend_that_is_not_installed_skips(project):
    project.conftest(
        "Acme.package = 'acme_runtime'; Acme.extra_kinds = lambda _: ['qpu']", acme=True
    )
    run = project.write("@op_case(backends='acme', places='qpu')\ndef test_a(): pass").run()
    assert "acme: 2 cases not run (acme_runtime is not installed)" in run.summary
