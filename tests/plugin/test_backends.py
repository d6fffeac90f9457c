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


FAULTS = [
    ("def pytest_opverify_backends(): 1 / 0", "conftest.py raised ZeroDivisionError"),
    ("def pytest_opverify_backends(): return [Acme]", "Return instances of a subclass"),
    ("class Acme(Acme): to_numpy = Backend.to_numpy", "abstract method"),
    ("Acme.name = 'a-b'", "Acme needs a `name`"),
    ("Acme.modes = 'eager'", "Acme needs `modes` to be a tuple"),
    ("Acme.load = lambda self: 1 / 0", "acme is installed but failed to load: Zero"),
    ("Acme.extra_kinds = lambda self: 1 / 0", "'acme' for its extra_kinds raised Zero"),
    ("Acme.operator = lambda *_: 1 / 0", "'acme' for its operator raised Zero"),
    ("Acme.device_name = lambda *_: 1 / 0", "but using it raised ZeroDivisionError"),
    ("Acme.usual_dtypes = ['float17']", "'acme' for its dtypes raised"),
]
BESIDE_NUMPY = """
@op_case({"acme": "twice", "numpy": lambda x: x + x}, ref=lambda x: 2 * x, dtypes="int8",
         places="cpu, npu")
def test_a(op, gen): op.check(gen(3))
"""


@pytest.mark.parametrize(("source", "message"), FAULTS)
def test_a_faulty_backend_plugin_is_named_once_and_the_others_run(project, source, message):
    project.conftest(source, acme=True).write(BESIDE_NUMPY)
    run = project.run()
    assert (run.code, run.having("passed")) == (1, ["test_a[numpy-cpu-int8]"]), run.text
    assert sum(message in line for line in run.summary) == 1, run.text
    assert "Traceback" not in run.text
    project.run("--op-allow-missing").assert_green(1)
    project.run("--op-backend=numpy").assert_green(1)
    assert project.run("--op-backend=acme").code == 1


def test_a_failed_plugin_fails_a_run_that_does_not_name_its_backend(project):
    project.conftest(FAULTS[0][0]).write(
        "@op_case(places='cpu', dtypes='int8')\ndef test_a(): pass"
    )
    for run in (project.run(), project.spawn("-p", "xdist.plugin", "-n2")):
        assert (run.code, run.text.count(FAULTS[0][1])) == (1, 1), run.text
    assert FAULTS[0][1] in project.run("--op-list", "--op-backend=numpy").text


def test_a_plugins_sound_backend_survives_its_faulty_one(project):
    project.conftest("def pytest_opverify_backends(): return [3, Acme()]", acme=True)
    run = project.write(ACME_TEST).run()
    assert (run.code, run.having("passed")) == (1, ["test_a[acme-npu-int8]"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Acme.name = 'numpy'", "two backends are named 'numpy': NumpyBackend and Acme"),
        ("def pytest_opverify_backends(): return [Acme(), Acme()]", "are named 'acme'"),
        ("Acme.name = 'torch'", "two backends are named 'torch': TorchBackend and Acme"),
    ],
)
def test_two_backends_with_one_name_are_an_error(project, source, message):
    project.conftest(source, acme=True).write(ACME_TEST).run().assert_refused(message)


def test_a_backends_first_mode_is_its_default(project):
    project.conftest("Acme.modes = ('graph', 'eager')", acme=True).write(ACME_TEST)
    assert project.run().outcomes == {"test_a[acme-npu-int8-graph]": "passed"}


def test_a_driver_error_makes_the_place_absent(project):
    project.conftest("Acme.device = lambda *_: {}['driver']", acme=True).write(ACME_TEST)
    assert "looking for the device raised KeyError: 'driver'" in project.run().summary[0]
