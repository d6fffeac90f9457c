import pytest

CPU32 = ("--op-place=cpu", "--op-dtype=float32")


@pytest.mark.parametrize("marker", ["op_case", "op_case()", "pytest.mark.op_case"])
def test_bare_marker_expands_over_every_place(project, marker):
    run = project.write(f"@{marker}\ndef test_a(): pass").run()
    assert run.outcomes == {
        f"test_a[numpy-{place}-{dtype}]": "passed" if place == "cpu" else "skipped"
        for place in ("cpu", "gpu", "xpu")
        for dtype in ("float32", "float64")
    }


@pytest.mark.parametrize(
    "kernel",
    [
        "twice",
        "test_like",
        "lambda x: 2 * x",
        "functools.partial(np.multiply, 2)",
        "Twice()",
        "Twice().__call__",
        "TwiceClass",
        "decorated",
        "local()",
        "takes_cls",
        "lambda cls: 2 * cls",
    ],
)
def test_a_lone_callable_is_the_kernel_and_the_test_survives(project, kernel):
    project.write(
        f"""
        import functools

        def twice(x): return 2 * x
        def takes_cls(cls): return 2 * cls
        def test_like(x): return 2 * x
        test_like.__test__ = False

        @functools.wraps(twice)
        def decorated(x): return twice(x)

        def local():
            def kernel(x): return 2 * x
            return kernel

        class Twice:
            def __call__(self, x): return 2 * x

        class TwiceClass:
            def __new__(cls, x): return 2 * x

        @op_case({kernel})
        def test_a(op, gen):
            x = gen(3)
            op.check(x, expect=x + x)

        @op_case({kernel})
        class TestB:
            def test_b(self, op, gen):
                x = gen(3)
                op.check(x, expect=x)
        """
    )
    assert project.run(*CPU32).outcomes == {
        "test_a[numpy-cpu-float32]": "passed",
        "TestB::test_b[numpy-cpu-float32]": "failed",
    }


def test_bare_marker_does_not_depend_on_a_tests_name(project):
    project.ini("python_functions = verify_*\npython_classes = Verify*").write(
        """
        @op_case
        def verify_a(dtype): assert False

        @op_case
        class VerifyB:
            def verify_b(self, dtype): assert False

        class VerifyC:
            @op_case
            def verify_method(self): assert False

            @staticmethod
            @op_case
            def verify_static(place): assert False

            @classmethod
            @op_case
            def verify_class(cls): assert False
        """
    )
    run = project.run(*CPU32)
    assert len(run.having("failed")) == 5
    assert all(name.endswith("[numpy-cpu-float32]") for name in run.ids)


@pytest.mark.parametrize(
    "mark", ["op_case(twice)", "[op_case(twice)]", "op_case(twice, dtypes='fp32')"]
)
def test_pytestmark(project, mark):
    project.write(
        f"""
        def twice(x): return 2 * x
        pytestmark = {mark}

        def test_a(op):
            op.check(np.ones(2), expect=[2, 2])
        """
    )
    assert project.run(*CPU32).outcomes == {"test_a[numpy-cpu-float32]": "passed"}


@pytest.mark.parametrize("mark", ["op_case", "[op_case]", "op_case()"])
def test_bare_pytestmark(project, mark):
    run = project.write(f"pytestmark = {mark}\ndef test_a(place): pass").run(*CPU32)
    assert run.outcomes == {"test_a[numpy-cpu-float32]": "passed"}


def test_inner_markers_override_outer_ones_by_keyword(project):
    project.write(
        """
        pytestmark = op_case(places="cpu", dtypes="int8", ref=np.negative)

        @op_case(np.negative, dtypes="int16")
        class TestA:
            def test_inherits(self, op, gen): op.check(gen(3))

            @op_case(np.positive, dtypes="int32")
            def test_overrides(self, op, gen): op.check(gen(3))
        """
    )
    assert project.run().outcomes == {
        "TestA::test_inherits[numpy-cpu-int16]": "passed",
        "TestA::test_overrides[numpy-cpu-int32]": "failed",
    }


def test_stacked_markers_add_up(project):
    project.write(
        """
        pytestmark = op_case(places="cpu")

        @op_case(np.sin, ref=np.sin, dtypes="float32")
        @op_case(np.cos, ref=np.sin, dtypes="float32")
        def test_two(op, gen): op.check(gen(3))

        @op_case(lambda x: x + 0.01, ref=lambda x: x, dtypes="float32")
        @op_case(dtypes=["float16", "float32"], atol=0.1)
        def test_one(op, gen): op.check(gen(3))

        @op_case(dtypes=["int8", "int16"])
        @op_case(dtypes=["int16", "int32"])
        def test_overlap(): pass

        @op_case(lambda x: x, ref=lambda x: x, dtypes="int8")
        @op_case(lambda x: -x, ref=lambda x: x, dtypes="int8")
        def test_alike(op, gen): op.check(gen(3))
        """
    )
    assert project.run().outcomes == {
        "test_two[numpy-cpu-float32-sin]": "passed",
        "test_two[numpy-cpu-float32-cos]": "failed",
        "test_one[numpy-cpu-float32]": "failed",
        "test_one[numpy-cpu-float16]": "passed",
        "test_one[numpy-cpu-float32-marker2]": "passed",
        "test_overlap[numpy-cpu-int8]": "passed",
        "test_overlap[numpy-cpu-int16]": "passed",
        "test_overlap[numpy-cpu-int32]": "passed",
        "test_alike[numpy-cpu-int8-alike1]": "passed",
        "test_alike[numpy-cpu-int8-alike2]": "failed",
    }
    assert project.run("--op-name=cos").ids == ["test_two[numpy-cpu-float32-cos]"]


def test_a_mapping_gives_each_backend_its_operator(project):
    project.conftest(acme=True).write(
        """
        @op_case({"NumPy": lambda x: x + x, "acme": "twice"}, ref=lambda x: 2 * x)
        def test_a(op, gen): op.check(gen(3))
        """
    )
    assert project.run(*CPU32, "--op-name=twice").outcomes == {
        "test_a[numpy-cpu-float32]": "passed",
        "test_a[acme-cpu-float32]": "passed",
    }


def test_composes_with_other_marks(project):
    project.write(
        """
        @pytest.fixture(params=["f"])
        def own(request): return request.param

        @pytest.mark.parametrize("a", [1, pytest.param(2, marks=pytest.mark.xfail(strict=True))])
        @op_case
        @pytest.mark.parametrize("b", ["x"])
        def test_params(own, a, b): assert a == 1

        @pytest.mark.skipif(True, reason="not today")
        @op_case
        def test_skipped(): assert False

        def test_plain(): pass
        """
    )
    assert project.run(*CPU32).outcomes == {
        "test_params[numpy-cpu-float32-f-x-1]": "passed",
        "test_params[numpy-cpu-float32-f-x-2]": "xfail",
        "test_skipped[numpy-cpu-float32]": "skipped",
        "test_plain": "passed",
    }
    assert project.run("-m", "not op_case").ids == ["test_plain"]
    assert len(project.run("-m", "op_case").ids) == 18
    assert project.run("-k", "skipped and xpu and float64").ids == [
        "test_skipped[numpy-xpu-float64]"
    ]


def test_last_failed_reruns_just_the_failed_case(project):
    project.write("@op_case\ndef test_a(dtype): assert dtype == np.float32").run()
    assert project.run("--lf").outcomes == {"test_a[numpy-cpu-float64]": "failed"}


def test_a_mark_that_cannot_expand_does_not_pass(project):
    source = "@pytest.mark.parametrize('x', [pytest.param(1, marks=op_case())])\ndef test_a(x): ..."
    run = project.write(source).run()
    assert list(run.outcomes.values()) == ["error"]
    assert "was not expanded" in run.text


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ("dtype='float32'", ["unknown keyword 'dtype'", "Did you mean 'dtypes'", "out_dtype"]),
        ("dtypes='flaot32'", ["unknown dtype 'flaot32'", "'float32'", "bfloat16", "floating"]),
        ("dtypes='float'", ["differs between frameworks"]),
        ("dtypes=[None]", ["unknown dtype None"]),
        ("dtypes=str", ["unknown dtype"]),
        ("places='qpu'", ["unknown place 'qpu'", "cpu, gpu, xpu"]),
        ("allow_fallback='yes'", ["allow_fallback is True or False, not 'yes'"]),
        ("allow_tf32=1", ["allow_tf32 is True or False"]),
        ("places='gpu:-1'", ["is not a place"]),
        ("places=0", ["is not a place"]),
        ("backends='padle'", ["unknown backend 'padle'", "Did you mean 'paddle'"]),
        ("backends=np", ["is not a name"]),
        ("modes='lazy'", ["unknown mode 'lazy'", "eager, static"]),
        ("'meshgird', backends='numpy'", ["unknown operator 'meshgird'", "mean 'meshgrid'"]),
        ("{'numpy': 'pi'}", ["unknown operator 'pi'"]),
        ("{'nope': 'add'}", ["unknown backend 'nope'"]),
        ("{'numpy': 'add'}, backends='paddle'", ["the operator dict does not"]),
        ("3", ["the operator is a name, a callable"]),
        ("['add', 'subtract']", ["the operator is a name, a callable"]),
        ("np.add, ref=3", ["ref is a function"]),
        ("np.add, rtol=-1", ["rtol must be finite and not negative"]),
        ("np.add, atol=float('nan')", ["atol must be finite"]),
        ("np.add, atol='1e-3'", ["atol is a number"]),
        ("np.add, out_dtype='floating'", ["unknown dtype 'floating'"]),
    ],
)
def test_bad_arguments_give_one_collection_error(project, arguments, phrases):
    run = project.write(f"@op_case({arguments})\ndef test_a(): pass").run()
    run.assert_refused("test_it.py::test_a: op_case: ", "1 error", *phrases)
