"""The selection flags, absent places and redirects, for tests that name their own place."""

import pytest

ON_NPU = """
    class TestNPU(Square):
        def adjust(self): self.place = paddle.CustomPlace("npu", 0)
        def test_it(self): self.check_output_with_place(self.place)

    class TestDouble(TestNPU):
        dtype = np.float64

    class TestAnywhere(Square):
        def adjust(self):
            self.op_type, self.inputs["Y"] = "elementwise_mul", self.x
        def test_it(self): self.check_output()
"""


def passed(run):
    return [name.removeprefix("Test").removesuffix("::test_it") for name in run.having("passed")]


def test_an_absent_place_skips_with_the_reason(old):
    run = old(ON_NPU).run()
    assert (run.code, passed(run)) == (0, ["Anywhere"])
    reason = "npu: 2 cases not run (paddle: Paddle has loaded no device plugin for npu)"
    assert reason in run.summary


def test_asking_for_an_absent_place_fails_the_run(old):
    project = old(ON_NPU)
    run = project.run("--op-place=npu")
    assert (run.code, passed(run)) == (1, [])
    assert project.run("--op-place=npu", "--op-allow-missing").code == 0


@pytest.mark.parametrize("workers", [(), ("-p", "xdist.plugin", "-n1")], ids=["alone", "xdist"])
def test_a_redirect_runs_them_and_is_not_verified(old, workers):
    run = old(ON_NPU).spawn("--op-redirect=npu=cpu", *workers)
    assert run.code == 0
    assert run.rows == {
        "elementwise_mul paddle cpu": "verified float32",
        "square paddle npu on cpu": "redirected float32 float64",
    }


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--op-place=cpu", ["Anywhere"]),
        ("--op-place=npu", ["NPU", "Double", "Anywhere"]),
        ("--op-dtype=float64", ["Double"]),
        ("--op-dtype=floating", ["NPU", "Double", "Anywhere"]),
        ("--op-name=square", ["NPU", "Double"]),
        ("--op-name=elementwise_mul", ["Anywhere"]),
        ("--op-name=multiply", ["Anywhere"]),
        ("--op-backend=paddle", ["NPU", "Double", "Anywhere"]),
    ],
)
def test_the_flags_select(old, flag, expected):
    run = old(ON_NPU).run("--op-redirect=npu=cpu", flag, "-rs")
    assert (run.code, passed(run)) == (0, sorted(expected))
    assert len(expected) == 3 or f"left out by {flag}" in run.text
    assert "skipped" not in run.summary[-1]


def test_a_test_without_a_check_is_left_out_of_another_selections_summary(old):
    project = old(ON_NPU + "\n    class TestIdle(Square):\n        def test_it(self): pass")
    assert "square paddle cpu" in project.run().rows
    assert list(project.run("--op-name=multiply").rows) == ["elementwise_mul paddle cpu"]


@pytest.mark.parametrize("flag", ["--op-name=sqare", "--op-backend=numpy"])
def test_a_selection_that_runs_nothing_is_not_green(old, flag):
    run = old(ON_NPU).run("--op-redirect=npu=cpu", flag)
    assert (run.code, passed(run)) == (1, [])
    assert any(line.startswith(f"ERROR: {flag}") for line in run.summary)


def test_a_test_of_several_places_has_a_result_for_each(old):
    run = old(ON_NPU).run("-k", "Anywhere", "--op-place=cpu,gpu,xpu", "--op-redirect=xpu=cpu")
    assert list(run.rows.values()) == ["verified float32", "redirected float32"]
    assert (run.code, passed(run)) == (1, [])
    assert run.summary[-3] == "cases: 1 verified, 1 redirected, 1 not run"


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("xpu", "place = paddle.XPUPlace(0)"),
        ("xpu", "from paddle.fluid.core import XPUPlace; place = XPUPlace(0)"),
        ("gpu", "place = paddle.base.CUDAPlace(0)"),
        ("npu", "place = paddle.set_device('npu:0')"),
        ("npu", "place = paddle.base.core.CustomPlace('npu', 0)"),
    ],
)
def test_a_place_made_on_import(old, kind, line):
    project = old(f"""
        {line}
        class TestIt(Square):
            def test_it(self):
                assert paddle.to_tensor([1], place=place).place.is_cpu_place()
                self.check_output_with_place(place)
    """)
    absent = project.run()
    assert absent.ids == [] and absent.summary[0].startswith(f"{kind}: 1 case not run")
    redirected = project.run(f"--op-redirect={kind}=cpu")
    assert redirected.rows == {f"square paddle {kind} on cpu": "redirected float32"}


def test_questions_about_the_build_follow_the_redirect(old):
    project = old("""
        import paddle_custom_device

        def test_it():
            assert paddle.is_compiled_with_xpu() and paddle.is_compiled_with_custom_device("npu")
            assert paddle.base.core.get_all_custom_device_type() == ["npu"]
            assert paddle_custom_device.npu.version()["cann"]
            assert paddle.device.get_device() == "cpu" and not paddle.is_compiled_with_cuda()
    """)
    project.run("--op-redirect=xpu=cpu,npu=cpu").assert_green(1)
    assert project.run().having("failed")


def test_a_loop_of_the_tests_own_never_gets_another_place_for_an_absent_one(old):
    project = old("""
        class TestIt(OpTest):
            def test_it(self):
                for place in self._get_places():
                    assert paddle.to_tensor([1], place=place).item() == 1
    """)
    project.run().assert_green(1)
    assert project.run("--op-place=xpu").outcomes == {"TestIt::test_it": "skipped"}


def test_a_test_that_probes_for_a_device_still_can(old):
    old("""
        def test_it():
            with pytest.raises(ValueError):
                paddle.XPUPlace(0)
    """).run().assert_green(1)


def test_a_real_device_runs_as_itself(old, toy):
    project = old(ON_NPU.replace('"npu", 0', '"toy", 1'))
    run = project.spawn("-k", "not Anywhere")
    assert run.rows == {"square paddle toy:1": "verified float32 float64"}
    assert run.devices[0].startswith("toy:1 is ")
