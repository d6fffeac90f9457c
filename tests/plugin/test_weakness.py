"""Tests that prove nothing fail, and each result tells how much of its bound it used."""

import pytest

WEAK = """
pytestmark = op_case(places="cpu", dtypes="float32")

@op_case(np.equal, ref=np.equal)
def test_zeros(op, gen): op.check(gen(16), gen(16))

@op_case(np.isfinite, ref=np.isfinite)
def test_true(op, gen): op.check(gen(16))

@op_case(np.arccosh, ref=np.arccosh)
def test_nan(op, gen): op.check(gen(16))

@op_case(np.exp, ref=np.exp)
def test_infinity(op, gen): op.check(gen(16, 100, 200))

@op_case(np.floor, ref=np.floor)
def test_zero_gradient(op, gen): op.check_grad(gen(16), backward=lambda grad, x: 0 * grad)

@op_case(np.sin, ref=np.sin, atol=1)
def test_loose(op, gen): op.check(gen(9))

@op_case
def test_loose_by_hand(place): assert_close(place.tensor(np.ones(2, "float32")), [1, 1], rtol=1)

@op_case(np.cos)
def test_idle(op): pass
"""
SOUND = """
pytestmark = op_case(places="cpu", dtypes="float32")

@op_case(np.equal, ref=np.equal)
def test_one_telling_check(op, gen):
    x = gen(16)
    op.check(x, gen(16))
    op.check(x, x)

@op_case(np.sin, ref=np.sin, atol=0.01)
def test_zeros_by_choice_and_nothing_at_all(op):
    op.check(np.zeros(3))
    op.check(np.zeros(0))

@op_case(np.sin, ref=np.sin)
def test_small_values(op, gen):
    op.check(gen(9, 0, 1e-20))
    op.explore(gen(9))

@op_case(np.cos)
def test_an_expected_error(op):
    with pytest.raises(TypeError):
        op()
"""
MESSAGES = (
    "equal on numpy cpu, float32: a result of all zeros would have passed",
    "isfinite on numpy cpu, float32: a result of all true would have passed",
    "arccosh on numpy cpu, float32: a result of all NaN would have passed",
    "exp on numpy cpu, float32: a result of all infinity would have passed",
    "floor on numpy cpu, float32: a gradient of all zeros would have passed",
    "sin on numpy cpu, float32: the stated tolerance (rtol=0, atol=1) is as large as the values",
    "loose_by_hand on numpy cpu, float32: the stated tolerance (rtol=1, atol=0)",
    "cos on numpy cpu, float32: the test asks for `op` and never runs it",
)


ACCEPT = "ignore::pytest_opverify.WeakTestWarning"


@pytest.mark.parametrize("flags", [[], ["-p", "xdist.plugin", "-n1"], [f"-W{ACCEPT}"]])
def test_each_kind_fails_with_its_cause_whatever_the_run_filters(project, flags):
    run = project.write(WEAK).write(SOUND, "test_sound").spawn(*flags, "-rf")
    assert run.text.count("\nFAILED test_it.py") == len(MESSAGES) and ", 4 passed" in run.text
    assert all(message in run.text for message in MESSAGES)
    assert f"filterwarnings('{ACCEPT}')" in run.text


@pytest.mark.parametrize("flags", [[], ["--op-strict"]])
def test_the_mark_accepts_it_and_verifies_only_a_constant(project, flags):
    marks = f"pytestmark = [pytestmark, pytest.mark.filterwarnings('{ACCEPT}')]"
    run = project.write(WEAK + marks).run(*flags)
    run.assert_green(len(MESSAGES))
    unchecked = {row.split()[0] for row, result in run.rows.items() if "verified" not in result}
    assert unchecked == {"sin", "loose_by_hand", "cos"}


@pytest.mark.parametrize(
    ("ini", "flags", "code"),
    [
        ("", [], 0),
        ("", ["--op-strict"], 1),
        ("op_strict = true", [], 1),
        ("filterwarnings = error::pytest_opverify.WeakTestWarning", [], 1),
    ],
)
def test_a_constant_of_few_elements_may_be_chance(project, ini, flags, code):
    run = project.ini(ini).write(WEAK.replace("16", "15")).run(*flags, "-k", "test_zeros")
    assert run.code == code and MESSAGES[0] in run.text
    assert ("--op-strict --op-seed" in run.text) == bool(flags)
    if not code:
        assert run.rows == {"equal numpy cpu": "unchecked float32"}
        assert "proves nothing: equal (a result of all zeros would have passed)" in run.summary
        assert "test_it.py:7: WeakTestWarning" in run.text


RECORDER = """
def pytest_runtest_logreport(report):
    if report.when == "call":
        print(f"\\nshare={report.opverify_results[0]['share']:.2f}")
"""


def test_a_result_records_the_share_of_its_bound(project):
    project.conftest(RECORDER).write(
        """
        pytestmark = op_case(places="cpu", dtypes="float32")

        @op_case(lambda x: x * np.float32(1 + 2**-21), ref=lambda x: x * (1 + 2**-40))
        def test_four_steps(op): op.check(np.array([1.0]))

        @op_case(lambda x: x + 0.25, ref=lambda x: x, atol=0.5)
        def test_stated(op): op.check(np.array([2.0]))

        @op_case(np.negative, ref=np.negative)
        def test_exact(op, gen): op.check(gen(3))
        """
    )
    run = project.run("-s")
    assert [line for line in run.text.splitlines() if line.startswith("share=")] == [
        "share=0.25",
        "share=0.50",
        "share=0.00",
    ]
    assert "tolerance: at most 50% of a bound was used (stated on numpy cpu, float32)" in run.text


HOOKED = """
@op_case(lambda x: x + x.dtype.type(0.01), ref=lambda x: x, places="cpu", dtypes="floating")
def test_shift(op): op.check(np.ones(3))

@op_case(lambda x: x + 0.01, ref=lambda x: x, places="cpu", dtypes="float32", atol=1e-3)
def test_stated(op): op.check(np.ones(3))
"""


def test_a_hook_sets_bounds_by_place_and_dtype_unless_the_marker_does(project):
    project.write(HOOKED).conftest(
        """
        def pytest_opverify_tolerance(op, place, dtype):
            assert callable(op)
            if place.kind == "cpu" and dtype != "float64":
                return {"atol": 0.02} if dtype == "float32" else {"rtol": 0.005}
        """
    )
    run = project.run()
    assert run.having("passed") == ["test_shift[numpy-cpu-float32]"]
    assert all(rule in run.text for rule in ("rtol=0.005, atol=0", "atol=0.001", "exactly"))


@pytest.mark.parametrize(
    ("answer", "message"),
    [("0.1", "a dict with the keys"), ("{'tol': 1}", "a dict"), ("{'atol': -1}", "not negative")],
)
def test_a_bad_answer_names_the_hook(project, answer, message):
    run = project.write(HOOKED).conftest(f"def pytest_opverify_tolerance(): return {answer}").run()
    assert f"pytest_opverify_tolerance returned {answer}" in run.text and message in run.text
    assert not run.having("passed")
