"""Paddle on a real device plugin, built from `tests/devices/paddle_toy.cc`."""

import re

import pytest

ON_TOY = """
import paddle

pytestmark = op_case(backends="paddle", places="toy", modes="all")
"""


def in_both_modes(rows):
    return {
        f"{operator} paddle{mode} toy": result
        for operator, result in rows.items()
        for mode in ("", " static")
    }


def test_its_kernels_run_in_the_registrys_dtypes_and_a_wrong_one_fails(toy):
    toy.write(
        """
        pytestmark = op_case(backends="paddle", modes="all")

        @op_case("add", ref=np.add)
        @op_case("elementwise_add", ref=np.add)
        def test_add(op, gen): op.check(gen(9), gen(9))

        @op_case("abs")
        def test_against_the_cpu(op, gen): op.check(gen(9))

        @op_case("relu", ref=lambda x: np.maximum(x, 0))
        def test_wrong(op, gen): op.check(gen(31, high=0))

        @op_case("exp")
        def test_missing(op): pass

        @op_case("sign", ref=np.sign, modes="eager")
        def test_waits_for_the_device(op, gen): op.check(gen(9))
        """
    )
    run = toy.spawn("-k", "toy")
    assert run.rows == {
        "sign paddle toy": "verified float32",
        **in_both_modes(
            {
                "add": "verified int64 float32",
                "elementwise_add": "verified int64 float32",
                "abs": "verified int32 float32",
                "relu": "FAILED float32",
            }
        ),
    }
    assert "relu on paddle toy, float32, static: output differs in 7 of 31" in run.text
    assert any(line.startswith("exp: expands to nothing") for line in run.summary)


FALLBACKS = (
    ON_TOY
    + """
@op_case("exp", ref=np.exp, dtypes="float32")
def test_named(op, gen): op.check(gen(5))

@op_case(lambda x: paddle.abs(paddle.tanh(x)), ref=lambda x: abs(np.tanh(x)), dtypes="float32")
def test_composite(op, gen): op.check(gen(5))

@op_case(lambda x: x + paddle.ones([5]), ref=lambda x: x + 1, dtypes="float32")
def test_factory(op, gen): op.check(gen(5))

@op_case("add", ref=np.add, dtypes="float32")
@op_case("elementwise_add", ref=np.add, dtypes="float32")
def test_other_dtype(op, gen):
    op.check(gen(5), gen(5))
    op.check(gen(5, dtype="int32"), gen(5, dtype="int32"))

@op_case(dtypes="float32")
def test_by_hand(place, gen):
    x = gen(5)
    assert_close(paddle.sin(place.tensor(x)), np.sin(x))

@op_case(lambda x: paddle.abs(x).reshape([paddle.shape(x)[1], -1]), dtypes="float32",
         ref=lambda x: abs(x).reshape(3, 2))
def test_sizes_on_the_cpu(op, gen):
    print("the test's own output")
    op.check(gen((2, 3)))

@op_case("shape", ref=lambda x: np.int64(x.shape), dtypes="float32")
@op_case("registry.shape", ref=lambda x: np.int32(x.shape), dtypes="float32")
def test_a_result_that_belongs_on_the_cpu(op, gen): op.check(gen((2, 3)))

@op_case(dtypes="float32")
def test_on_the_device_by_hand(place, gen):
    x = gen(5)
    assert_close(paddle.abs(place.tensor(x)), abs(x))
"""
)
FALLING = ("exp", "composite", "factory", "add", "elementwise_add", "by_hand")
STAYING = dict.fromkeys(
    ("sizes_on_the_cpu", "on_the_device_by_hand", "shape", "registry.shape"), "verified float32"
)


@pytest.mark.parametrize("capture", ["fd", "no"])
def test_a_missing_kernel_is_caught_in_both_modes(toy, capture):
    run = toy.write(FALLBACKS).spawn(f"--capture={capture}", "-rP")
    assert run.rows == in_both_modes(dict.fromkeys(FALLING, "FAILED float32") | STAYING)
    for message in (
        "composite on paddle toy, float32 fell back: tanh has no kernel on toy",
        "composite on paddle toy, float32, static fell back: tanh, abs ran on the CPU",
        "factory on paddle toy, float32, static fell back: full ran on the CPU",
        "elementwise_add on paddle toy, float32 fell back: elementwise_add ran on the CPU",
        "by_hand on paddle toy, float32 fell back: sin has no kernel on toy",
    ):
        assert message in run.text
    assert run.text.count("the test's own output\n") == 2
    assert "kernel_key:" not in run.text and "contextlib.py" not in run.text


def test_an_allowed_fallback_is_named_and_not_verified(toy):
    run = toy.write(FALLBACKS).spawn("-o", "op_allow_fallback=true")
    assert run.code == 0
    by_hand = {"by_hand paddle toy", "on_the_device_by_hand paddle toy"}
    expected = in_both_modes(dict.fromkeys(FALLING, "fell back float32") | STAYING)
    if "tells of one only in a call" in run.text:  # Paddle before 3.3
        expected |= dict.fromkeys(by_hand, "unchecked float32")
    assert run.rows == expected
    assert "fell back: 1 case (tanh, abs ran on the CPU)" in run.summary


def test_a_fallback_before_the_plugin_listens_does_not_hide_later_ones(toy):
    toy.conftest("import paddle; paddle.exp(paddle.to_tensor([1.0, 2.0]))")
    run = toy.write(FALLBACKS).spawn("-o", "op_allow_fallback=true", "--op-mode=eager")
    assert run.rows["composite paddle toy"] == "fell back float32"
    assert run.rows["sizes_on_the_cpu paddle toy"] == "verified float32"
    assert run.rows["by_hand paddle toy"] in ("fell back float32", "unchecked float32")


def test_a_release_that_cannot_turn_its_log_on_is_heard_by_the_environment(toy, monkeypatch):
    monkeypatch.setenv("GLOG_vmodule", "kernel_fact*=3")
    toy.conftest("import paddle; vars(paddle.base.core).pop('set_vlog_level', None)")
    toy.write(
        FALLBACKS
        + """
@op_case(lambda x: (paddle.shape(x), x.cpu()), ref=lambda x: (np.int64([2]), x), dtypes="float32")
def test_moved(op, gen): op.check(gen(2))
"""
    )
    run = toy.spawn("-o", "op_allow_fallback=true", "--op-mode=eager", "-k", "by_hand or moved")
    assert run.rows == {
        "by_hand paddle toy": "fell back float32",
        "on_the_device_by_hand paddle toy": "verified float32",
        "moved paddle toy": "fell back float32",
    }, run.text
    assert run.code == 0


ON_EACH = (
    ON_TOY
    + """
@op_case("abs", ref=np.abs, dtypes="float32", places="toy, cpu")
def test_abs(op, gen, place, scope):
    op.check(gen(5))
    scope["x"] = gen(2)
    assert scope.native.find_var("x").get_tensor()._place()._equals(place.native)
"""
)


def test_workers_spread_over_its_devices(toy, paddle):
    run = toy.write(ON_EACH).spawn("-p", "xdist.plugin", "-n2", "--dist=each", "--op-place=toy")
    assert run.summary[-1] == "cases: 4 verified", run.text
    names = ["the custom device toy:0", "the custom device toy:1"]
    if hasattr(paddle.base.core, "get_device_properties"):
        names = ["Toy Mk 1", "Toy Mk 2"]
    found = [line.split(" (")[0] for line in run.devices]
    assert found == [f"toy is {names[0]}", f"toy:1 is {names[1]}"]


def test_a_broken_device_and_one_out_of_range_get_one_line_each(toy, monkeypatch):
    monkeypatch.setenv("TOY_BROKEN_DEVICE", "1")
    run = toy.write(ON_EACH).spawn("--op-place=cpu,toy:0,toy:1,toy:2")
    assert (run.code, run.summary[-4]) == (1, "cases: 4 verified, 4 not run"), run.text
    assert "toy:2: 2 cases not run (paddle: Paddle finds 2 toy devices, so" in run.text
    assert "paddle: 2 cases not run (paddle finds toy:1, but using it raised" in run.text


def test_it_keeps_the_contract(toy):
    run = toy.spawn(
        "--pyargs", "pytest_opverify.contract", "--op-backend=paddle", "--op-place=toy:1"
    )
    assert run.code == 0, run.text
    assert all("view_on_the_device" in name for name in run.having("skipped"))
    assert run.rows["fallback_watch paddle toy:1"] == "verified float32"
    assert run.rows["round_trip paddle toy:1"] == "verified int64 float32"


def test_a_fallback_inside_to_static_is_caught(toy):
    source = """
def tanh(x): return x + paddle.tanh(x)
def absolute(x): return paddle.abs(x)

@op_case(paddle.jit.to_static(tanh, full_graph=True), ref=lambda x: x + np.tanh(x))
@op_case(paddle.jit.to_static(absolute, full_graph=True), ref=np.abs)
def test_a(op, gen): op.check(gen(5))
"""
    run = toy.write(ON_TOY + source).spawn("--op-mode=eager", "--op-dtype=float32")
    assert sorted(run.rows.values()) == ["FAILED float32", "verified float32"], run.text
    assert "fell back: tanh ran on the CPU" in run.text and "kernel_key:" not in run.text


def test_exploring_on_the_device_and_a_missing_gradient_kernel(toy):
    toy.write(
        ON_TOY
        + """
@op_case("abs", ref=np.abs, dtypes="float32")
def test_explore(op, gen): op.explore(gen((2, 3)), skip="empty", budget=20)

@op_case("abs", ref=np.abs, dtypes="float32")
@op_case("registry.abs", ref=np.abs, dtypes="float32")
def test_gradient(op, gen): op.check_grad(gen(5))
"""
    )
    run = toy.spawn()
    assert "dropped, as paddle on toy has no strided views" in run.text
    assert all("explore" in name for name in run.having("passed")), run.text
    assert (len(run.having("passed")), len(run.having("failed"))) == (2, 4), run.text
    assert len(re.findall(r"^E .*fell back: .*abs_grad", run.text, re.M)) == 4


def test_a_fallback_in_another_thread_is_seen(toy):
    toy.write(
        """
        from concurrent.futures import ThreadPoolExecutor

        @op_case("abs", ref=np.abs)
        @op_case("exp", ref=np.exp)
        def test_it(op, gen):
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(op.check, [gen(20) for _ in range(12)]))

        pytestmark = op_case(backends="paddle", places="toy", dtypes="float32")
        """
    )
    for flags, result in (((), "FAILED"), (("-oop_allow_fallback=true",), "fell back")):
        run = toy.spawn(*flags)
        due = {"abs paddle toy": "verified float32", "exp paddle toy": f"{result} float32"}
        assert run.rows == due, run.text
