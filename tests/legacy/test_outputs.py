"""`check_output`: the old verdicts, and what the old harness overlooked."""

import pytest

CHECKED = "def test_it(self): self.check_output_with_place(paddle.CPUPlace(), {})"


def one_class(body, options=""):
    lines = ["class TestIt(Square):", *body.strip().splitlines(), CHECKED.format(options)]
    return "\n    ".join(line.strip() for line in lines)


@pytest.mark.parametrize(
    ("body", "options", "outcome"),
    [
        ("", "", "passed"),
        ("error = 1e-4", "", "failed"),
        ("error = 1e-4", "atol=2e-4", "passed"),
        ("error = 1e-4", "rtol=1e-3", "passed"),
        ("error = 1e-6", "atol=0, rtol=0", "passed"),
        ("dtype, error = np.float64, 1e-4", "atol=1e-3", "failed"),
        ("error = np.nan", "", "failed"),
        ("def adjust(self): self.outputs['Out'] = self.outputs['Out'][:1]", "", "failed"),
        ("def adjust(self): self.outputs['Out'] = self.outputs['Out'].ravel()", "", "failed"),
        ("error = 1", "no_check_set=['Out']", "skipped"),
        ("", "check_dygraph=False, check_pir=True", "passed"),
        ("", "tolerance=1", "failed"),
    ],
)
def test_the_old_verdict(old, body, options, outcome):
    assert old(one_class(body, options)).run().outcomes == {"TestIt::test_it": outcome}


def test_a_failure_says_where_and_how_to_rerun(old):
    project = old(one_class("error = 1")).ini("")
    run = project.run("--op-legacy")
    assert "square on paddle cpu, float32: Out differs in 100 of 100 elements" in run.text
    assert run.rows == {"square paddle cpu": "FAILED float32"}
    command = next(line for line in run.text.splitlines() if line.startswith("pytest -p"))
    assert project.shell(command).outcomes == {"TestIt::test_it": "failed"}


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        (
            "self.outputs['Out'] = self.x.astype(float) ** 2",
            "It has float32, expected float64",
        ),
        ("self.attrs = {'axes': 1}", "no attribute 'axes'"),
        ("self.inputs['Y'] = self.x", "no input slot 'Y'"),
        ("self.outputs['Ou'] = self.x", "Did you mean 'Out'?"),
        ("self.x[:] = self.outputs['Out'][:] = 0", "a result of all zeros would have passed"),
        (
            "self.op_type = 'mean'; self.outputs['Out'] = self.x.mean().reshape(1)",
            "Out has another shape than its expected value",
        ),
        (
            "self.op_type = 'assign'; self.inputs['X'] = x = self.x.astype('float16'); "
            "self.outputs['Out'] = x + 1",
            "agrees only with the operator in float32",
        ),
    ],
)
def test_what_was_overlooked_warns_and_fails_under_strict(old, body, phrase):
    project = old(one_class(f"def adjust(self): {body}"))
    run = project.run()
    run.assert_green(1)
    assert "WeakTestWarning" in run.text and phrase in run.text
    assert any(line.startswith(("proves nothing: ", "overlooked: ")) for line in run.summary)
    strict = project.run("--op-strict")
    assert strict.having("failed") and phrase in strict.text


def test_the_rerun_of_a_later_test_gets_the_same_data(old):
    project = old("""
        class TestIt(Square):
            error, _check, _read = 1, None, None
            def test_a(self): assert self.x.size
            def test_b(self): self.check_output()
    """)
    first = project.run().text.splitlines()
    command = next(line for line in first if line.startswith("pytest -p"))
    again = project.shell(command).text.splitlines()
    tables = [[line for line in lines if line.startswith("E  ")] for lines in (first, again)]
    assert tables[0] == tables[1] and len(tables[0]) > 5


def test_a_sound_test_passes_under_strict(old):
    old(one_class("def adjust(self): self.attrs = {'use_xpu': True, 'op_role': 0}")).run(
        "--op-strict"
    ).assert_green(1)


def test_lists_sequences_scalars_and_bfloat16(old):
    run = old("""
        class TestAll(OpTest):
            def test_split(self):
                x = np.arange(1.0, 7)
                self.op_type, self.inputs = "split", {"X": x}
                self.attrs = {"num": 2, "axis": np.int64(0), "sections": None}
                self.outputs = {"Out": [("a", x[:3]), ("b", x[3:])]}
                self.check_output()
                self.outputs["Out"][1] = ("b", x[:3])
                self.check_output(no_check_set=["b"])
                self.assertRaisesRegex(AssertionError, "b differs", self.check_output)

            def test_lod(self):
                x = np.arange(1.0, 6).reshape(5, 1)
                self.op_type, self.attrs = "scale", {"scale": 2}
                self.inputs, self.outputs = {"X": (x, [[2, 3]])}, {"Out": (2 * x, [[2, 3]])}
                self.check_output()
                self.outputs = {"Out": (2 * x, [[3, 2]])}
                self.assertRaisesRegex(AssertionError, "sequence lengths", self.check_output)

            def test_bits(self):
                x = np.float32([1.5, -3.1])
                self.op_type, self.dtype = "assign", np.uint16
                self.inputs = {"X": convert_float_to_uint16(x)}
                self.outputs = {"Out": self.inputs["X"]}
                self.check_output()
                self.outputs = {"Out": x}
                self.check_output()
                assert self.is_bfloat16_op()
                assert self.inputs["X"].tolist() == [0x3FC0, 0xC046]
                assert convert_uint16_to_float(self.inputs["X"]).tolist() == [1.5, -3.09375]
    """).run("--op-strict")
    run.assert_green(3)
    assert run.rows["assign paddle cpu"] == "verified bfloat16"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("def test_it(self): pass", "the test made no check"),
        (
            "def test_it(self):\n        if paddle.is_compiled_with_xpu(): self.check_output()",
            "the test made no check",
        ),
        (
            "def _get_places(self): return []\n    def test_it(self): self.check_output()",
            "_get_places() gives no place",
        ),
        ("dtype = np.float16\n    def test_it(self): self.check_output()", "only on a GPU"),
        ("dtype = np.int8\n    def test_it(self): self.check_output()", "no int8 kernel on cpu"),
        (
            "def test_it(self): self.op_type = 'isnan_v2'; self.check_grad(['X'], 'Out')",
            "no gradient operator for isnan_v2",
        ),
    ],
)
def test_each_silent_pass_is_a_skip_with_its_reason(old, body, reason):
    run = old(f"class TestIt(Square):\n    {body}").run()
    assert run.outcomes == {"TestIt::test_it": "skipped"}
    assert any(reason in line for line in run.summary), run.text


def test_a_method_with_assertions_of_its_own_passes(old):
    old("""
        def require(value): assert value

        class TestIt(Square):
            def test_assert(self): assert self.x.size
            def test_numpy(self): np.testing.assert_equal(1, 1)
            def test_method(self): self.judge()
            def test_function(self): require(1) if self.x.size else self.check_output()
            def judge(self): self.assertTrue(1) if self.x.size else self.check_output()
    """).run().assert_green(4)


def test_a_check_after_a_missing_kernel_can_still_fail(old):
    run = old("""
        class TestIt(Square):
            error = 1
            def test_it(self):
                for self.dtype in (np.int8, np.float32):
                    self.setUp()
                    self.check_output()
    """).run()
    assert run.rows == {"square paddle cpu": "FAILED float32; no kernel int8"}


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ("self.op_type = 'sqare'", "Did you mean 'square'"),
        ("del self.op_type", "Set self.op_type in setUp"),
        ("self.inputs = {}", "self.inputs lacks 'X'"),
        ("self.inputs = [self.x]", "self.inputs is a dict"),
        ("raise KeyError('mine')", "mine"),
    ],
)
def test_a_broken_test_fails_with_the_cause_and_is_in_the_summary(old, body, phrase):
    run = old(one_class(f"def adjust(self): {body}")).run()
    assert phrase in run.text and list(run.rows.values()) == ["FAILED float32"]


def test_the_data_is_that_of_the_old_seed_unless_another_is_given(old):
    project = old("""
        class TestIt(OpTest):
            def test_it(self):
                import random
                assert np.random.rand() == np.random.RandomState(123).rand()
                assert random.random() == random.Random(124).random()
    """)
    project.run().assert_green(1)
    assert project.run("--op-seed=1").having("failed")


def test_a_checker_of_the_tests_own_runs_and_is_not_verified(old):
    run = old("""
        class TestIt(Square):
            def test_right(self):
                self.check_output_customized(lambda outs: self.assertEqual(outs[0].shape, (10, 10)))
                (out,) = self.calc_output(paddle.CPUPlace())
                np.testing.assert_allclose(np.array(out), self.x**2)

            def test_wrong(self): self.check_output_customized(lambda outs: self.fail())
    """).run()
    assert run.rows == {"square paddle cpu": "FAILED float32(1/2); unchecked float32(1/2)"}


def test_operator_runs_on_a_scope_of_the_tests_own(old):
    run = old("""
        from op import Operator

        def test_it():
            scope, cpu = paddle.base.core.Scope(), paddle.CPUPlace()
            scope.var("x").get_tensor().set(np.float32([1, 2]), cpu)
            out = scope.var("y").get_tensor()
            op = Operator("scale", X="x", ScaleTensor="@EMPTY@", Out="y", scale=3, bais=1)
            op.run(scope, cpu)
            assert np.array(out).tolist() == [3, 6] and op.type() == "scale"
            scope.var("x").get_tensor().set(np.float64([1]), cpu)
            Operator("scale", X="x", Out="y").run(scope, cpu)
            assert Operator.get_op_inputs("sum") == [("X", True)] and "sum" in Operator.types()
            assert Operator.get_op_output_names("scale") == ["Out"]
            assert "bias" in Operator.get_op_attr_names("scale")
    """).run()
    run.assert_green(1)
    assert "Did you mean 'bias'" in run.text
    assert run.rows == {"scale paddle cpu": "unchecked float32 float64"}


META = """
    from op_test_util import OpTestMeta

    class TestIt(unittest.TestCase{keyword}):
        {attribute}
        def setUp(self):
            self.type, self.attrs = "scale", {{"scale": 2.0}}
            self.inputs = {{"X": np.full((2, 3), 4, "float32")}}
            self.outputs = {outputs}
"""


@pytest.mark.parametrize(
    "spelling",
    [
        {"keyword": ", metaclass=OpTestMeta", "attribute": ""},
        {"keyword": "", "attribute": "__metaclass__ = OpTestMeta"},
    ],
    ids=["python3", "python2"],
)
@pytest.mark.parametrize(
    ("outputs", "outcome", "phrase"),
    [
        ("{'Out': 2 * self.inputs['X']}", "passed", "verified"),
        ("{'Out': 3 * self.inputs['X']}", "failed", "Out differs"),
        ("{'Out': np.float32([8])}", "passed", "another shape"),
        ("{}", "failed", "lacks the expected value of 'Out'"),
    ],
)
def test_the_metaclass(old, spelling, outputs, outcome, phrase):
    run = old(META.format(outputs=outputs, **spelling)).run()
    assert run.outcomes == {"TestIt::test_all": outcome} and phrase in run.text


def test_the_other_helpers(old):
    old("""
        from op_test import *
        from testsuite import create_op

        @skip_check_grad_ci(reason="none is needed")
        class TestIt(Square):
            @OpTestTool.skip_if(True, "not today")
            def test_skipped(self): self.fail()

            @OpTestTool.skip_if_not_cpu()
            def test_it(self):
                assert self.no_need_check_grad and get_devices() == ["cpu"] == [get_device()]
                assert not is_custom_device() and isinstance(get_places()[0], paddle.CPUPlace)
                assert _set_use_system_allocator(True) is False and _set_use_system_allocator()
                np.testing.assert_allclose(randomize_probability(3, 4).sum(1), 1, rtol=1e-6)
                check_out_dtype(paddle.abs, [([2],)], ["float32", "int64"])
                with self.assertRaisesRegex(ValueError, "gives bool"):
                    check_out_dtype(paddle.isnan, [([2],)], ["float32"])

                scope = paddle.base.core.Scope()
                op = create_op(scope, "square", self.inputs, self.outputs, {})
                place = get_device_place()
                found = get_numeric_gradient(place, scope, op, self.inputs, "X", ["Out"])
                np.testing.assert_allclose(found, 2 * self.x / 100, rtol=1e-3)
    """).run().assert_green(1)


def test_integers_are_exact_unless_the_test_states_a_whole_step(old):
    run = old("""
        class TestIt(Square):
            dtype, error = np.int64, 1

            def adjust(self):
                x = np.full(200, 10**7)
                self.op_type, self.inputs = "elementwise_add", {"X": x, "Y": x}
                self.outputs = {"Out": 2 * x + 1}

            def test_default(self): self.check_output()
            def test_relative(self): self.check_output(rtol=0.01)
            def test_step(self): self.check_output(atol=1)
    """).run()
    assert list(run.outcomes.values()) == ["failed", "failed", "passed"]
    assert "unchecked int64(1/3)" in run.rows["elementwise_add paddle cpu"]
