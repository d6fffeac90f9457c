"""`@op_case` on a `unittest.TestCase`."""

import pytest

DOUBLING = """
    import unittest

    @op_case(dtypes=["float32", "int32"])
    class Doubling(unittest.TestCase):
        def setUp(self):
            self.x = self.place.tensor(np.arange(3).astype(self.in_type))

        def test_sum(self):
            assert_close(self.x + self.x, np.array([0, 2, 4], self.dtype))

        def test_name(self):
            self.assertEqual(self.in_type_str, self.x.dtype.name)
"""


def test_a_class_expands_over_places_and_dtypes(project):
    run = project.write(DOUBLING).run()
    assert run.having("passed") == [
        f"Doubling::test_{name}[numpy-cpu-{dtype}]"
        for dtype in ("float32", "int32")
        for name in ("name", "sum")
    ]
    assert len(run.having("skipped")) == 8
    assert run.rows["sum numpy cpu"] == "verified int32 float32"
    assert run.rows["name numpy cpu"] == "unchecked int32 float32"


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        (["--op-place=cpu", "--op-dtype=int32"], 2),
        (["--op-name=sum"], 2),
        (["test_it.py::Doubling"], 4),
        (["test_it.py::Doubling::test_sum"], 2),
        (["test_it.py::Doubling::test_sum[numpy-cpu-int32]"], 1),
        (["-k", "int32", "-m", "op_case"], 2),
        (["--op-redirect=xpu=cpu", "--op-place=xpu"], 4),
    ],
)
def test_its_cases_can_be_selected(project, arguments, count):
    project.write(DOUBLING).run(*arguments).assert_green(count)


def test_it_runs_on_workers(project):
    run = project.write(DOUBLING).spawn("-p", "xdist.plugin", "-n2", "--dist=loadscope")
    assert run.code == 0
    assert run.summary[-1] == "cases: 2 verified, 2 unchecked, 8 not run"


def test_class_set_up_runs_once_for_each_case_that_runs(project):
    run = project.write("""
        import unittest

        events = []

        @op_case(dtypes=["float32", "int32"])
        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                events.append(f"{cls.place.kind} {cls.dtype}")
                cls.made_for = cls.dtype

            @classmethod
            def tearDownClass(cls):
                events.append("end")

            def test_a(self): assert self.made_for == self.dtype
            def test_b(self): self.test_a()

        def test_events():
            assert events == ["cpu float32", "end", "cpu int32", "end"]
    """).run()
    run.assert_green(5)


def test_a_subclass_inherits_the_marker_and_can_narrow_it(project):
    run = project.write("""
        import unittest

        @op_case(places="cpu", dtypes=["float32", "int32"])
        class Base(unittest.TestCase):
            def test_a(self): pass

        class Same(Base): pass

        @op_case(dtypes="int8")
        class Narrow(Base): pass
    """).run()
    assert run.ids == [
        *(f"{c}::test_a[numpy-cpu-{d}]" for c in ("Base", "Same") for d in ("float32", "int32")),
        "Narrow::test_a[numpy-cpu-int8]",
    ]


def test_a_marker_on_one_method_leaves_the_others_alone(project):
    run = project.write("""
        import unittest

        class Case(unittest.TestCase):
            @op_case(places="cpu", dtypes="int8")
            def test_marked(self): assert self.dtype == np.int8

            def test_plain(self): assert not hasattr(self, "dtype")
    """).run()
    assert run.having("passed") == ["Case::test_marked[numpy-cpu-int8]", "Case::test_plain"]


def test_the_fixtures_reach_it_and_a_wrong_kernel_fails(project):
    project.write("""
        import unittest

        pytestmark = op_case(lambda x: x * 2 + (x.dtype == np.int32), ref=lambda x: x * 2,
                             places="cpu", dtypes=["float32", "int32"])

        class Case(unittest.TestCase):
            @pytest.fixture(autouse=True)
            def fixtures(self, op, gen):
                self.op, self.gen = op, gen

            def test_a(self):
                self.op.check(self.gen(5))
    """)
    run = project.run()
    assert run.rows == {"a numpy cpu": "FAILED int32; verified float32"}
    assert project.run("--lf").ids == ["Case::test_a[numpy-cpu-int32]"]
    command = next(line for line in run.text.splitlines() if line.startswith("pytest -p"))
    assert project.shell(command).outcomes == {"Case::test_a[numpy-cpu-int32]": "failed"}


def test_unittests_own_outcomes_hold(project):
    run = project.write("""
        import unittest

        @op_case(places="cpu", dtypes="int8")
        class Case(unittest.IsolatedAsyncioTestCase):
            @unittest.skip("later")
            def test_skipped(self): raise SystemError

            @unittest.expectedFailure
            def test_known(self): self.fail()

            async def test_async(self): self.assertEqual(self.dtype, np.int16)

        @op_case(places="cpu", dtypes="int8")
        @unittest.skip("all of it")
        class Skipped(unittest.TestCase):
            def test_a(self): raise SystemError
    """).run()
    assert list(run.outcomes.values()) == ["failed", "xfail", "skipped", "skipped"]


def test_a_failed_subtest_is_not_verified(project):
    run = project.write("""
        import unittest

        @op_case(places="cpu", dtypes="int8")
        class Case(unittest.TestCase):
            def test_a(self):
                for value in (2, 1):
                    with self.subTest(value):
                        assert_close(self.place.tensor(np.int8(1)), np.int8(value))
    """).run()
    assert (run.code, run.rows) == (1, {"a numpy cpu": "FAILED int8"})


def test_a_bad_marker_is_refused(project):
    project.write("""
        import unittest

        @op_case(dtype="int8")
        class Case(unittest.TestCase):
            def test_a(self): pass
    """).run().assert_refused("Case::test_a", "Did you mean 'dtypes'")


def test_on_paddle_the_place_is_also_paddles_own(project, paddle):
    project.write("""
        import unittest
        import paddle

        @op_case(backends="paddle", places="cpu", dtypes="bfloat16")
        class Case(unittest.TestCase):
            def test_a(self):
                assert self.in_type is np.uint16 and self.dtype.name == "bfloat16"
                assert isinstance(self.place, paddle.CPUPlace) and self.place.kind == "cpu"
                x = paddle.to_tensor(np.array([0x3F80], self.in_type), place=self.place)
                assert_close(x, np.ones(1, self.dtype))
    """).run().assert_green(1)
