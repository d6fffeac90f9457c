"""Each route to the kernel runs, is named in the summary, and fails when it alone is wrong."""

import textwrap

import pytest

CHECKS = """
class Checks(Square):
    switches = {"check_pir": True}
    def adjust(self): self.python_api = self.public_python_api = type(self).api
    def test_output(self): self.check_output(**self.switches)
    def test_gradient(self): self.check_grad(["X"], "Out", **self.switches)

Checks.__test__ = False
"""


@pytest.fixture
def checks(old):

    return lambda source: old(CHECKS + textwrap.dedent(source))


def routes(project):
    return {tuple(case.get("routes", ())) for case in project.report()["cases"]}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {"scope", "program", "dygraph", "PIR"}),
        (["--op-mode=eager"], {"scope", "dygraph"}),
        (["--op-mode=static"], {"program", "PIR"}),
    ],
)
def test_a_right_api_is_verified_on_the_routes_of_the_chosen_modes(checks, flags, expected):
    project = checks("class TestIt(Checks): api = paddle.square")
    run = project.run("--op-strict", "--op-report=r.json", *flags)
    run.assert_green(2)
    assert project.outcomes() == ["verified"] * 2
    assert all(set(names) - {"symbolic shapes"} == expected for names in routes(project))
    (line,) = (line for line in run.summary if line.startswith("OpTest cases by route"))
    assert all(f"{name} 2" in line for name in expected)


@pytest.mark.parametrize(("route", "is_eager"), [("dygraph", True), ("PIR", False)])
def test_an_api_that_is_wrong_on_one_route_fails_and_names_it(checks, route, is_eager):
    run = checks(f"""
        def when(wrong):
            return lambda x: wrong(x) if paddle.in_dynamic_mode() == {is_eager} else x * x

        class TestScaled(Checks): api = when(lambda x: 1.02 * x * x)
        class TestLarge(TestScaled): shape = (100, 100)
        class TestRaises(Checks): api = when(lambda x: 1 / 0)
        class TestNothing(Checks): api = when(lambda x: None)
        class TestShape(Checks): api = when(lambda x: (x * x)[:5])
        class TestDetached(Checks): api = when(lambda x: x * x.detach())
    """).run()
    assert run.having("passed") == ["TestDetached::test_output"], run.text
    assert run.text.count(f"on the route 'python_api in {route}'") >= 11


def test_slots_reach_the_parameters_in_the_kernels_order(old):
    old("""
        def rand(*shape): return np.random.uniform(0.5, 1, shape)

        class TestIt(OpTest):
            def check(self, op_type, api, inputs, outputs, wanted, written, **attrs):
                self.op_type, self.python_api = op_type, api
                self.inputs, self.outputs, self.attrs = inputs, outputs, attrs
                self.check_output(check_pir=True, check_symbol_infer=False)
                self.check_grad(wanted, written, check_pir=True)

            def test_attributes(self):
                x, y = rand(3, 4), rand(5, 4)
                self.check("matmul_v2", paddle.matmul, {"Y": y, "X": x}, {"Out": x @ y.T},
                           ["Y"], "Out", trans_y=True)

            def test_lists(self):
                a, b = rand(2, 3), rand(4, 3)
                self.check("concat", paddle.concat, {"X": [("a", a), ("b", b)]},
                           {"Out": np.concatenate([a, b])}, ["b"], "Out", axis=0)
                self.check("unbind", paddle.unbind, {"X": a}, {"Out": [("p", a[0]), ("q", a[1])]},
                           ["X"], ["p", "q"], axis=0)

            def test_fewer_outputs(self):
                x, self.python_out_sig = rand(2, 3), ["Out"]
                self.check("transpose2", paddle.transpose, {"X": x}, {"Out": x.T}, ["X"], "Out",
                           axis=[1, 0])

            def test_a_shape_that_only_the_data_tells(self):
                x = rand(4, 5)
                self.check("masked_select", paddle.masked_select, {"X": x, "Mask": x > 0.7},
                           {"Y": x[x > 0.7]}, ["X"], "Y")

            def test_no_op_proto(self):
                x, y = rand(9), rand(9) - 0.75
                self.check("mean_all", paddle._C_ops.mean_all, {"X": x}, {"Out": x.mean()},
                           ["X"], "Out")
                self.check("mine", lambda x, y, scale=1: scale * x * y * y, {"Y": y, "X": x},
                           {"Out": 3 * x * y * y}, ["X", "Y"], "Out", scale=3)
    """).run("--op-strict").assert_green(5)


def test_an_operator_without_an_op_proto_can_fail(checks):
    run = checks("""
        class TestIt(Checks):
            api = lambda x: x * x.detach() + 1
            def adjust(self): self.op_type = "mine"; super().adjust()

        class TestNoApi(TestIt): api = None
    """).run()
    assert len(run.having("failed")) == 4 and "Set self.python_api" in run.text


def test_the_coverage_counts_a_kernel_without_an_op_proto_only_if_it_ran(checks):
    project = checks("""
        class TestIt(Checks):
            api = paddle._C_ops.mean_all
            def adjust(self):
                self.op_type, self.outputs = "mean_all", {"Out": self.x.mean()}
                super().adjust()

        class TestAnother(TestIt): api = lambda x: paddle.mean(x)
    """)
    project.run("--op-report=r.json").assert_green(4)
    kernels = [case["kernels"] for case in project.report()["cases"]]
    assert kernels == [["mean_grad"], ["mean"], ["mean_all_grad"], ["mean_all"]]


def test_the_api_runs_on_a_device_and_a_fallback_is_no_pass(checks, toy):
    run = checks("""
        class TestIt(Checks): api = paddle.square
        class TestFallsBack(Checks): api = lambda x: paddle.pow(paddle.sqrt(x), 4)
    """).spawn("--op-place=toy", "--op-strict")
    assert run.having("passed") == ["TestIt::test_gradient", "TestIt::test_output"], run.text
    assert len(run.having("skipped")) == 2 and "PIR 2" in run.text


def test_threads_may_check_at_once(checks):
    checks("""
        from concurrent.futures import ThreadPoolExecutor

        class TestIt(Checks):
            api, test_output, test_gradient = paddle.square, None, None

            def test_it(self):
                work = [Checks.test_output, Checks.test_gradient] * 2
                list(ThreadPoolExecutor(4).map(lambda check: check(self), work))
                assert paddle.in_dynamic_mode() and paddle.framework.use_pir_api()
                assert paddle.ones([1]).item() == 1
    """).spawn("--op-strict").assert_green(1)


def test_a_wrong_declaration_fails_unless_the_test_has_turned_that_check_off(checks):
    run = checks("""
        def declaring(x, scale=1):
            y = x * x * scale
            if not paddle.in_dynamic_mode():
                y.set_type(paddle.pir.create_shaped_type(y.type(), [7, 7]))
            return y

        class TestIt(Checks): api, test_gradient = declaring, None
        class TestOff(TestIt): switches = {"check_pir": True, "check_symbol_infer": False}
        class TestOffAndWrong(TestOff):
            api = lambda x: declaring(x, 1 if paddle.in_dynamic_mode() else 2)
    """).run()
    assert run.having("passed") == ["TestOff::test_output"]
    assert "declares the shape [7, 7]" in run.text and "1 unchecked" in run.summary[-1]


def test_prim_decomposes_and_is_held_to_the_kernel(checks):
    project = checks("""
        F = paddle.nn.functional

        class TestComposite(Checks):
            api, prim_op_type = F.softmax, "comp"
            switches = {"check_prim": True, "check_prim_pir": True}

            def adjust(self):
                self.op_type, e = "softmax", np.exp(self.x)
                self.outputs = {"Out": e / e.sum(-1, keepdims=True)}
                super().adjust()

        class TestPrimitive(TestComposite):
            api, prim_op_type = (lambda x: paddle.transpose(x, [1, 0])), "prim"

            def adjust(self):
                self.op_type, self.attrs = "transpose2", {"axis": [1, 0]}
                self.outputs, self.python_out_sig = {"Out": self.x.T}, ["Out"]
                Checks.adjust(self)

        class TestWrong(TestComposite):
            def adjust(self):
                super().adjust()
                is_on = paddle.base.core._is_fwd_prim_enabled
                self.public_python_api = lambda x: F.softmax(x) * (1.01 if is_on() else 1)

        class TestWhole(TestPrimitive): prim_op_type, test_gradient = "comp", None

        def test_nothing_stays_on(): assert not paddle.base.core._is_bwd_prim_enabled()
    """)
    run = project.run("--op-report=r.json")
    assert {name.partition("::")[0] for name in run.having("failed")} == {"TestWrong", "TestWhole"}
    assert len(run.having("failed")) == 3 and "Paddle has decomposed none of" in run.text
    assert "softmax (check_prim: in this Paddle the function has no form" in run.text
    assert {"prim PIR", "prim program", "prim dygraph"} <= set().union(*routes(project))


def test_a_switch_that_cannot_be_honoured_is_reported(checks):
    run = checks("""
        class TestIt(Checks):
            api = None
            switches = {"check_pir": True, "check_cinn": True, "check_pir_onednn": True}
    """).run()
    run.assert_green(2)
    assert [line for line in run.summary if line.startswith("not honoured")] == [
        "not honoured: square (check_cinn: this harness does not compile with CINN)",
        "not honoured: square (check_pir: the test has no python_api)",
    ]
    assert "translated program 2" in run.text


def test_what_this_build_lacks_is_no_failure_and_not_verified(checks):
    run = checks("""
        class TestRemoved(Checks): api = lambda x: paddle._C_ops.final_state_square(x)

        class TestNoOpProto(Checks):
            def adjust(self): self.op_type = "mean_all"
    """).run("-rs")
    assert (len(run.having("passed")), len(run.having("skipped"))) == (2, 2)
    assert run.rows == {"square paddle cpu": "unchecked float32"}
    assert "a function that this Paddle lacks" in run.text and "no OpProto" in run.text


def test_sequences_and_sparse_gradients(old):
    old("""
        class TestIt(OpTest):
            def test_lod(self):
                x, lod = self.get_sequence_instance_size_0_input()
                assert self.lod_has_single_zero(lod[0]) and not self.check_pir_onednn
                x, lod = self.get_sequence_batch_size_1_input(lod=[[3]], shape=[3, 2])
                self.op_type, self.attrs = "sequence_pool", {"pooltype": "SUM"}
                self.inputs, self.outputs = {"X": (x, lod)}, {"Out": x.sum(0, keepdims=True)}
                self.check_output()
                self.check_grad(["X"], "Out")

            def test_selected_rows(self):
                table, ids = np.random.rand(6, 3), np.array([4, 1, 4])
                self.op_type, self.attrs = "lookup_table_v2", {"is_sparse": True}
                self.inputs, self.outputs = {"W": table, "Ids": ids}, {"Out": table[ids]}
                self.check_output()
                self.check_grad(["W"], "Out", no_grad_set={"Ids"})
    """).run("--op-strict").assert_green(2)
