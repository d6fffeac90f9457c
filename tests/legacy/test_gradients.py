"""`check_grad`, on Paddle's CPU kernels and on a device whose kernel can be made wrong."""

import pytest

RIGHT = """
    def rand(*shape): return np.random.uniform(0.5, 1, shape).astype("float32")

    class TestIt(OpTest):
        def case(self, op_type, inputs, outputs=("Out",), **attrs):
            self.op_type, self.inputs, self.attrs = op_type, inputs, attrs
            self.outputs = outputs if isinstance(outputs, dict) else dict.fromkeys(outputs, rand(1))

        def test_softmax_whose_mean_is_flat(self):
            self.case("softmax", {"X": rand(20, 30)})
            self.check_grad(["X"], "Out")

        def test_two_inputs(self):
            self.case("matmul_v2", {"X": rand(5, 7), "Y": rand(7, 3)})
            self.check_grad({"X", "Y"}, ["Out"])
            self.check_grad("Y", "Out", no_grad_set=set("X"))

        def test_lists(self):
            self.case("split", {"X": rand(6)}, {"Out": [("a", rand(3)), ("b", rand(3))]}, num=2)
            self.check_grad(["X"], ["a", "b"])
            self.check_grad(["X"], "b")
            self.case("concat", {"X": [("a", rand(2)), ("b", rand(3))]})
            self.check_grad(["b"], "Out")

        def test_unlisted_outputs_and_indices(self):
            self.case("layer_norm", {"X": rand(4, 9), "Scale": rand(9), "Bias": rand(9)}, ["Y"])
            self.check_grad(["X", "Scale"], "Y")
            self.case("gather", {"X": rand(5, 2), "Index": np.array([1, 1, 4])})
            self.check_grad(["X"], "Out")

        def test_an_input_that_is_always_float32(self):
            inputs = {"X": rand(1, 1, 3, 3), "Scale": np.float32([2])}
            self.case("nearest_interp_v2", inputs, interp_method="nearest", align_corners=False)
            self.check_grad(["X"], "Out")

        def test_no_run_in_float64(self):
            self.case("cast", {"X": rand(9)}, in_dtype=np.float32, out_dtype=np.float32)
            self.check_grad(["X"], "Out")

        def test_other_dtypes(self):
            x = rand(9)
            for x in (x.astype("float64"), x * (1 + 2j), convert_float_to_uint16(x)):
                self.case("scale", {"X": x}, scale=1.5)
                self.check_grad(["X"], "Out")

        def test_stated(self):
            x, incoming = rand(9), rand(9)
            self.case("square", {"X": x})
            self.check_grad(["X"], "Out", user_defined_grads=[2 * x / 9])
            self.check_grad(["X"], "Out", user_defined_grads=[2 * x * incoming],
                            user_defined_grad_outputs=[incoming])
"""


@pytest.mark.parametrize("mode", ["eager", "static"])
def test_right_gradients_pass_even_under_strict(old, mode):
    run = old(RIGHT).run("--op-strict", f"--op-mode={mode}")
    run.assert_green(8)
    assert all(row.startswith("verified") for row in run.rows.values())
    assert all(("static" in heading) == (mode == "static") for heading in run.rows)


def test_a_convention_at_a_tie_keeps_its_old_verdict(old, paddle):
    if paddle.__version__.startswith("3.0"):
        pytest.skip("its gradient of clip is zero at a bound")
    run = old("""
        class TestIt(Square):
            shape = (30, 30)
            def test_it(self):
                self.op_type, self.attrs, self.x[0] = "clip", {"min": 0.75, "max": 0.75}, 0.75
                self.check_grad(["X"], "Out")
    """).run()
    run.assert_green(1)
    assert run.rows == {"clip paddle cpu": "unchecked float32"} and "WeakTestWarning" in run.text


def test_data_that_differences_cannot_judge(old):
    run = old("""
        from op_test_xpu import XPUOpTest

        class TestNaN(Square):
            def check(self, op_type, outputs=("Out",), **attrs):
                self.x[::3, 1], self.x[4, 4] = np.nan, np.inf
                self.op_type, self.attrs = op_type, attrs
                self.outputs = dict.fromkeys(outputs, self.x)
                self.check_grad(["X"], "Out")

            def test_square(self): self.check("square")
            def test_sort(self): self.check("argsort", ("Out", "Indices"))

            def test_wrong(self):
                self.python_api = lambda x: 1.5 * x * x
                self.check("square")

        class TestNaNOnXPU(XPUOpTest, TestNaN):
            test_wrong = None

        class TestOneTriangle(Square):
            def test_it(self):
                self.op_type, self.attrs = "eigvalsh", {"UPLO": "L"}
                self.inputs = {"X": self.x.astype("float64")}
                self.outputs = {"Eigenvalues": self.x[0], "Eigenvectors": self.x}
                self.check_grad(["X"], "Eigenvalues", max_relative_error=0.01)
    """).run("--op-redirect=xpu=cpu")
    assert run.having("failed") == ["TestNaN::test_wrong"], run.text
    assert len(run.having("passed")) == 5


def test_stated_gradients_that_are_wrong(old):
    run = old("""
        class TestSmall(Square):
            def test_it(self): self.check_grad(["X"], "Out", user_defined_grads=[self.x / 100])

        class TestLarge(TestSmall):
            shape = (100, 100)
            def test_it(self): self.check_grad(["X"], "Out", user_defined_grads=[self.x / 10_000])
    """).run()
    assert run.outcomes == {"TestSmall::test_it": "failed", "TestLarge::test_it": "passed"}
    assert "the gradient is far from user_defined_grads" in run.text


def test_a_rate_that_lets_zeros_pass_and_a_comparison_with_itself(old):
    run = old("""
        class TestIt(Square):
            def test_loose(self): self.check_grad(["X"], "Out", max_relative_error=2.5)

            def test_by_hand(self):
                places = (paddle.CPUPlace(), paddle.XPUPlace(0))
                both = [self._get_gradient(["X"], place, "Out", None) for place in places]
                self._assert_is_close(*both, ["X"], 0.005, "between places")
    """).run("--op-redirect=xpu=cpu")
    run.assert_green(2)
    assert "max_relative_error=2.5 is so large that zeros could pass" in run.text
    assert "unchecked: 1 case (both gradients came from the same kernel)" in run.summary


def test_a_name_that_is_no_variable_is_refused(old):
    run = old("class TestIt(Square):\n    def test_it(self): self.check_grad(['X'], 'out')").run()
    assert "unknown output 'out'. Did you mean 'Out'?" in run.text
    source = "class TestIt(Square):\n    def test_it(self): self.check_grad(paddle.CPUPlace(), 'X')"
    assert "Only check_grad_with_place takes a place" in old(source).run().text


def test_the_reference_runs_a_few_times_and_not_twice_for_each_element(old):
    old("""
        from pytest_opverify.backends.paddle.operator import RegistryOperator

        class TestIt(Square):
            shape = (100, 100)

            @pytest.fixture(autouse=True)
            def count(self, monkeypatch):
                runs = self.runs = []
                prepared = RegistryOperator.prepared

                class Counting:
                    def __init__(self, *args): self.native = prepared(*args)
                    def run(self, *args): runs.append(self.native.run(*args))

                monkeypatch.setattr(RegistryOperator, "prepared", lambda *args: Counting(*args))

            def test_it(self):
                self.check_grad(["X"], "Out")
                assert 0 < len(self.runs) < 40
    """).run().assert_green(1)


ON_TOY = """
    class TestIt(Square):
        @pytest.fixture(autouse=True)
        def environment(self, monkeypatch):
            self.spoil = lambda by, part="_GRAD": monkeypatch.setenv(f"TOY_SQUARE{part}", by)
            self.toy = paddle.CustomPlace("npu", 0)

        def check(self, size=100, dtype=np.float32, **options):
            self.shape, self.dtype = (size,), dtype
            self.setUp()
            self.check_grad_with_place(self.toy, ["X"], "Out", **options)

        def test_right(self): self.check(); self.check_output_with_place(self.toy)
        def test_output(self): self.spoil("1.001", ""); self.check_output_with_place(self.toy)
        def test_one_percent(self): self.spoil("1.01"); self.check()
        def test_allowed(self): self.spoil("1.01"); self.check(max_relative_error=0.02)
        def test_float64(self): self.spoil("1.0001"); self.check(dtype=np.float64)
        def test_large_zero(self): self.spoil("0"); self.check(10_000)
        def test_large_tenth(self): self.spoil("1.1"); self.check(10_000)
        def test_large_one_element(self): self.spoil("-1", "_GRAD_MIDDLE"); self.check(10_000)
        def test_large_nan(self): self.spoil("nan", "_GRAD_MIDDLE"); self.check(10_000)
        def test_slightly(self): self.spoil("1.02"); self.check(3000)

        def test_huge_right(self): self._compares_with_the_cpu = True; self.check(140_000)
        def test_huge_tenth(self): self.spoil("1.1"); self.test_huge_right()

        def test_large_stated(self):
            self.spoil("0")
            self.inputs["X"] = x = np.full(10_000, 0.7, "float32")
            self.check_grad_with_place(self.toy, ["X"], "Out", user_defined_grads=[2 * x / x.size])

        def test_by_hand(self):
            self.spoil("1.5")
            places = (paddle.CPUPlace(), self.toy)
            both = [self._get_gradient(["X"], place, "Out", None) for place in places]
            self._assert_is_close(*both, ["X"], 0.005, "between places")

        def test_no_kernel(self): self.op_type = "exp"; self.check_output_with_place(self.toy)

        def test_no_gradient(self):
            self.op_type = "abs"
            self.check_grad_with_place(self.toy, "X", "Out")
"""


def test_wrong_kernels_on_a_device_fail_and_missing_ones_skip(old, toy):
    run = old(ON_TOY).spawn("--op-redirect=npu=toy", "--op-place=npu")
    names = {
        outcome: {name.removeprefix("TestIt::test_") for name in run.having(outcome)}
        for outcome in ("passed", "skipped", "failed")
    }
    assert names == {
        "passed": {"right", "allowed", "huge_right"},
        "skipped": {"no_kernel", "no_gradient"},
        "failed": {
            *("output", "one_percent", "float64", "by_hand", "large_stated", "slightly"),
            *("large_zero", "large_tenth", "large_one_element", "large_nan", "huge_tenth"),
        },
    }, run.text
    assert run.text.count("the gradient of argument 'X' is wrong in") >= 7
    assert "WeakTestWarning" not in run.text
    assert run.rows["exp paddle npu on toy"] == "no kernel float32"
