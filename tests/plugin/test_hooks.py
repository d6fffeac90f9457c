import pytest

ACME_TEST = "@op_case(backends='acme', dtypes='int8', places='npu')\ndef test_a(): pass"


def test_a_backend_belongs_to_its_conftests_directory(project):
    project.conftest(acme=True, name="a/conftest").write(ACME_TEST, name="a/test_a")
    project.run("--op-place=npu", "--op-backend=acme").assert_green(1)
    project.write(ACME_TEST, name="b/test_b")
    project.run().assert_refused("b/test_b.py::test_a: op_case: unknown backend 'acme'")


def test_the_dtypes_hook_replaces_the_backends_answer(project):
    project.conftest(
        """
        def pytest_opverify_dtypes(op, place):
            if op == "twice":
                return {"gpu": ["fp16", np.int8], "npu": []}.get(place.kind)
        """,
        acme=True,
    )
    project.write(
        """
        pytestmark = op_case("twice", ref=lambda x: 2 * x, backends="acme")

        def test_a(op, gen): op.check(gen(3))

        @op_case(dtypes="float32", places="gpu")
        def test_undeclared(op, gen): op.check(gen(3))
        """
    )
    run = project.run("--op-place=cpu,gpu,npu")
    assert run.outcomes == {
        "test_a[acme-cpu-float32]": "passed",
        "test_a[acme-cpu-float64]": "passed",
        "test_a[acme-gpu-int8]": "passed",
        "test_a[acme-gpu-float16]": "passed",
        "test_a[acme-npu-nothing]": "skipped",
        "test_undeclared[acme-gpu-float32]": "failed",
    }
    assert "acme declares no float32 kernel on gpu" in run.text
    assert "--op-place=npu: no case ran there (acme has none of its dtypes on npu" in run.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def pytest_opverify_backends(): 1 / 0", "conftest.py raised ZeroDivisionError"),
        ("def pytest_opverify_backends(): return [Acme]", "Return instances of a subclass"),
        ("def pytest_opverify_backends(): return [Backend()]", "abstract"),
        ("Acme.name = 'numpy'", "two backends are named 'numpy': NumpyBackend and Acme"),
        ("Acme.name = 'a-b'", "Acme needs a `name`"),
        ("Acme.extra_kinds = lambda self: 1 / 0", "'acme' for its extra_kinds raised Zero"),
        ("Acme.usual_dtypes = ['float17']", "'acme' for its dtypes raised"),
    ],
)
def test_a_faulty_backend_plugin_is_named(project, source, message):
    project.conftest(source, acme=True).write(ACME_TEST).run().assert_refused(message)


def test_a_backends_first_mode_is_its_default(project):
    project.conftest("Acme.modes = ('graph', 'eager')", acme=True).write(ACME_TEST)
    assert project.run().outcomes == {"test_a[acme-npu-int8-graph]": "passed"}


def test_a_driver_error_makes_the_place_absent(project):
    project.conftest("Acme.device = lambda *_: {}['driver']", acme=True).write(ACME_TEST)
    assert "looking for the device raised KeyError: 'driver'" in project.run().summary[0]
