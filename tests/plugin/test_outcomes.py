"""The table of outcomes in docs/running.md. Unless a test says otherwise, its kernel is wrong."""

import os
import random
import textwrap

import pytest

ON_CPU = """
import asyncio, contextlib, threading, unittest
from concurrent.futures import ThreadPoolExecutor

def long_is_wrong(x):
    return np.exp(x) + (x.size > 50)

pytestmark = op_case(long_is_wrong, ref=np.exp, places="cpu", dtypes="float32")
"""


def outcomes(project, source, *flags):
    """By the test's name, and the run."""
    run = project.write(ON_CPU + textwrap.dedent(source)).run("--op-report=r.json", *flags)
    cases = project.report()["cases"]
    return {c["id"].split("::test_")[-1].partition("[")[0]: c["outcome"] for c in cases}, run


def test_a_disagreement_that_a_thread_or_task_swallows_fails(project):
    found, run = outcomes(
        project,
        """
        def test_pool(op, gen):
            with ThreadPoolExecutor(2) as pool:
                pool.map(op.check, [gen(10), gen(100)])

        def test_thread(op, gen):
            x = gen(100)
            thread = threading.Thread(target=assert_close, args=(op(x), np.exp(x)))
            thread.start()
            thread.join()

        def test_task(op, gen):
            async def check(size): op.check(gen(size))
            async def both(): await asyncio.gather(check(10), check(100), return_exceptions=True)
            asyncio.run(both())

        def test_before_a_skip(op, gen):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(op.check, gen(100))
            pytest.skip()

        def test_error_of_the_kernel(op, gen):
            op.check(gen(10))
            with ThreadPoolExecutor(1) as pool:
                pool.submit(op.check, None)
        """,
    )
    assert len(found) == 5 and set(found.values()) == {"failed"}
    assert "the test never saw it: long_is_wrong on numpy cpu, float32: output differs" in run.text


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_so_does_one_in_a_forked_process_or_a_fixtures_teardown(project):
    project.write(
        ON_CPU
        + """
import multiprocessing

@pytest.mark.parametrize("size", [10, 100])
def test_fork(op, gen, size):
    op.check(gen(10))
    child = multiprocessing.get_context("fork").Process(target=op.check, args=(gen(size),))
    child.start()
    child.join()

@pytest.fixture(params=[10, 100])
def afterwards(op, gen, request):
    yield
    with ThreadPoolExecutor(1) as pool:
        pool.submit(op.check, gen(request.param))

def test_teardown(op, gen, afterwards): op.check(gen(10))
"""
    )
    run = project.spawn("--op-report=r.json")
    assert project.outcomes() == ["failed", "verified"] * 2  # By id, the size 100 comes first.
    assert "never saw it: long_is" in run.text and "had returned: long_is" in run.text


def test_a_check_that_outlives_its_test_is_no_pass(project):
    found, run = outcomes(
        project,
        """
        began, go = threading.Event(), threading.Event()

        @op_case(lambda x: (began.set(), go.wait(60), np.exp(x))[-1])
        def test_running(op, gen, request):
            thread = threading.Thread(target=op.check, args=(gen(10),))
            request.addfinalizer(lambda: (go.set(), thread.join()))
            thread.start()
            began.wait(60)

        kept = []

        def test_keeps(op, gen):
            op.check(gen(10))
            kept.append(op)

        def test_late(gen): kept[0].check(gen(10))
        """,
    )
    assert found == {"running": "failed", "keeps": "verified", "late": "failed"}
    assert "a check was still running" in run.text and "the case has ended" in run.text


def test_a_disagreement_that_the_test_catches_is_unchecked(project):
    found, run = outcomes(
        project,
        """
        def test_check(op, gen):
            for size in (100, 10):
                try:
                    op.check(gen(size))
                except Exception:
                    pass

        def test_raises(op, gen):
            op.check(gen(10))
            with pytest.raises(Exception):
                op.check(gen(100))

        def test_future(op, gen):
            op.check(gen(10))
            with ThreadPoolExecutor(1) as pool, contextlib.suppress(AssertionError):
                pool.submit(op.check, gen(100)).result()

        def test_by_hand(op, gen):
            op.check(gen(10))
            with contextlib.suppress(AssertionError):
                assert_close(op(gen(10)), gen(10))

        def test_explore(op, gen):
            with contextlib.suppress(AssertionError):
                op.explore(gen(10))

        def test_gradient(op, gen):
            with contextlib.suppress(AssertionError):
                op.check_grad(gen(10), backward=lambda grad, x: grad / 2)
        """,
    )
    assert run.code == 0 and len(found) == 6 and set(found.values()) == {"unchecked"}
    reasons = [case["reason"] for case in project.report()["cases"]]
    assert all(r.startswith("a check disagreed, and the test caught the error") for r in reasons)


def test_right_kernels_are_verified_from_threads_and_tasks_and_beside_refusals(project):
    found, _ = outcomes(
        project,
        """
        def test_threads(op, gen):
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(op.check, [gen(size) for size in range(10, 50)]))

        def test_by_hand(op, gen):
            x = gen(10)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(assert_close, op(x), np.exp(x)).result()

        def short_only(x):
            assert x.size < 50
            return np.exp(x)

        @op_case(short_only)
        def test_refusal(op, gen):
            op.check(gen(10))
            with pytest.raises(AssertionError):
                op.check(gen(100))

        class Async(unittest.IsolatedAsyncioTestCase):
            async def test_async(self):
                x = self.place.tensor(np.ones(10, self.dtype))
                assert_close(np.exp(x), np.full(10, np.e, self.dtype))
        """,
    )
    assert found == dict.fromkeys(("threads", "by_hand", "refusal", "async"), "verified")


COMPARISONS = {
    "assert_close(y, e)": "verified",
    "assert_close(e, y)": "verified",
    "assert_close(y[1:, ::2], e[1:, ::2])": "verified",
    "assert_close(y.T, e.T)": "verified",
    "assert_close(y.copy(), e)": "verified",
    "x = gen((300, 300)).T; assert_close(op(x).flatten(), long_is_wrong(x).ravel())": "verified",
    "assert_close(y.astype(float), e.astype(float), rtol=1e-6)": "verified",
    "assert_close({'y': [y]}, {'y': [e]})": "verified",
    "assert_close(1, 1)": "unchecked",
    "assert_close(e, e.copy())": "verified",  # The kernel's result has these very values.
    "assert_close(x, x.copy())": "unchecked",
    "assert_close(y.shape, (4, 10))": "unchecked",
    "assert_close(y * 0, e * 0)": "unchecked",
    "assert_close(y, y)": "unchecked",
    "assert_close(y[:], y)": "unchecked",
    "assert_close(y, op(x))": "unchecked",
    "op.check(x, expect=y)": "unchecked",
    "y[...] = x; assert_close(y, x)": "unchecked",
    "assert_close(y[:0], e[:0])": "unchecked",
    "assert np.allclose(y, e)": "unchecked",
    "op.check(gen((0, 5)))": "unchecked",
    "op.check(gen((0, 5)), expect=np.zeros((0, 5)))": "verified",
    "op.check(gen(10, dtype='float64'), expect=None)": "failed",  # Its output is no float32.
    "np.allclose(y, e)": "failed",
}


def test_only_a_comparison_of_the_kernels_result_counts(project):
    """The kernel is right here."""
    tests = [
        f"def test_{number}(op, gen):\n    x = gen((4, 10)); y, e = op(x), np.exp(x)\n    {line}\n"
        for number, line in enumerate(COMPARISONS)
    ]
    found, _ = outcomes(project, "".join(tests))
    assert {line: found[str(number)] for number, line in enumerate(COMPARISONS)} == COMPARISONS


def test_a_wrong_kernel_is_not_verified_by_a_check_of_something_else(project):
    found, run = outcomes(
        project,
        """
        @op_case(lambda x: 7 * x if x.dtype == "float16" else np.exp(x), dtypes="float16",
                 out_dtype="float32")
        def test_warm_up(op, gen):
            op(gen(3))
            op.check(gen(10, dtype="float32"))

        @op_case(lambda x, out: None, ref=lambda x, out: None)
        def test_unwritten(op, gen): op.check(gen(10), out=gen(10))

        @op_case(lambda x: x)
        def test_input(op, gen):
            x = gen(10)
            before = x.copy()
            op(x)
            assert_close(x, before)

        @op_case(lambda x: np.append(np.exp(x[:-1]), x[-1]))
        def test_two_references(op, gen):
            x = gen(10_000)
            op(x)
            assert_close(np.exp(x), np.exp(x))
        """,
    )
    assert found == dict.fromkeys(("warm_up", "unwritten", "input", "two_references"), "unchecked")
    assert "the calls that were checked had no float16 data" in run.text


def test_no_verdict_fails_where_the_author_can_mend_that_and_else_skips(project):
    found, run = outcomes(
        project,
        """
        pytestmark = op_case(places="cpu", dtypes="float32")
        wrong = lambda grad, x: -grad

        @op_case(np.exp)
        def test_no_ref(op, gen): op.check(gen(10))

        @op_case(np.exp, ref=lambda x: np.exp(x.astype(np.float32)))
        def test_narrow_gradient(op, gen): op.check_grad(gen(10), backward=wrong)

        @op_case(lambda x: np.float32(np.float16(np.exp(x))), ref=lambda x: np.float16(np.exp(x)))
        def test_narrow(op, gen): op.check(gen(10))

        @op_case(np.exp, ref=np.exp)
        def test_no_backward(op, gen): op.check_grad(gen(10))

        @op_case(np.exp, ref=np.exp)
        def test_no_check(op, gen): op(gen(10))

        @op_case(np.exp, places="cpu, gpu")
        def test_for_the_device(op, gen): op.check(gen(10))

        @op_case(np.negative, ref=np.negative, dtypes="int32")
        def test_integers(op, gen): op.check_grad(gen(10), backward=wrong)
        """,
        "-k",
        "cpu",
    )
    assert found == {
        **dict.fromkeys(("no_ref", "narrow_gradient", "narrow", "no_backward"), "failed"),
        "no_check": "failed",
        "for_the_device": "uncompared",
        "integers": "uncompared",
    }
    for way_out in ("op_case(ref=...)", "compute in float64", "backward=", "Call op.check"):
        assert way_out in run.text


def test_a_gradient_without_a_reference_verifies_the_gradient_alone(project):
    project.conftest(
        """
        Acme.operator_names = lambda self: ["twice", "twice_grad"]
        Acme.operator_dtypes = lambda self, op, place: ["float32"]
        """,
        acme=True,
    ).write(
        """
        @op_case("twice", backends="acme", places="npu")
        def test_it(op, gen):
            op.check_grad(gen(20), backward=lambda grad, x: type(x)(2 * grad.data, x.kind))
        """
    )
    run = project.run("--op-coverage", "--op-report=r.json")
    assert run.code == 0 and "(gradient only)" in run.rows["twice acme npu"]
    assert project.report()["coverage"][0]["kernels"]["twice"] == {"float32": "never"}


STEPS = {
    "call": "op(gen(20))",
    "agree": "op.check(gen(20))",
    "agree by hand": "x = gen(20); assert_close(op(x), 2 * x)",
    "agree in a thread": "in_a_thread(lambda: op.check(gen(20)))",
    "unrelated": "assert_close(1, 1)",
    "empty": "op.check(gen(0))",
    "constant": "op.check(0 * gen(20))",
    "refusal": "caught(lambda: op.check(gen(20), fault='refuse'))",
    "disagree": "op.check(gen(20), fault='wrong')",
    "caught": "caught(lambda: op.check(gen(20), fault='wrong'))",
    "lost": "in_a_thread(lambda: op.check(gen(20), fault='wrong'))",
    "fallback": "op.check(gen(20), fault='fallback')",
    "caught fallback": "caught(lambda: op.check(gen(20), fault='fallback'))",
}
HELPERS = """
import contextlib
from concurrent.futures import ThreadPoolExecutor

def caught(step):
    with contextlib.suppress(Exception):
        step()

def in_a_thread(step):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(step)
"""
NATIVE = """
def twice(x, fault=""):
    if fault == "refuse":
        raise ValueError("not this size")
    return 2 * x.data if fault == "fallback" else type(x)(2 * x.data + bool(fault), x.kind)

pytestmark = op_case(twice, ref=lambda x, fault="": 2 * x, backends="acme", places="npu",
                     dtypes="float32")
"""


def sequences(steps, count):
    """Each step alone, and then random ones, in which those that end a test are rarer."""
    rng = random.Random(0)
    weights = [1 if step in ("disagree", "lost") else 3 for step in steps]
    drawn = [rng.choices([*steps], weights, k=rng.randint(2, 5)) for _ in range(count)]
    return [[step] for step in steps] + drawn


def by_the_table(steps, allows_fallback):
    done = set(steps)
    agreed = done & {"agree", "agree by hand", "agree in a thread"}
    fell_back = done & {"fallback", "caught fallback"}
    if done & {"disagree", "lost"} or ("fallback" in done and not allows_fallback):
        return "failed"
    is_told_apart = agreed or (fell_back and allows_fallback)
    if done == {"call"} or ("constant" in done and not is_told_apart):
        return "failed"
    if "caught" in done:
        return "unchecked"
    return "fell back" if fell_back else "verified" if agreed else "unchecked"


def ends(project, drawn):
    found = {int(c["id"].split("test_")[-1][:3]): c["outcome"] for c in project.report()["cases"]}
    return [(steps, found[number]) for number, steps in enumerate(drawn)]


@pytest.mark.parametrize("allows_fallback", [False, True])
def test_any_sequence_of_steps_ends_as_the_table_says(project, allows_fallback):
    drawn = sequences(STEPS, 200)
    tests = [
        f"def test_{number:03}(op, gen): {'; '.join(map(STEPS.get, steps))}\n"
        for number, steps in enumerate(drawn)
    ]
    project.conftest(acme=True).ini(f"op_allow_fallback = {allows_fallback}")
    run = project.write(HELPERS + NATIVE + "".join(tests)).run("--op-report=r.json", "--tb=line")
    due = [(steps, by_the_table(steps, allows_fallback)) for steps in drawn]
    assert ends(project, drawn) == due
    assert {end for _, end in due} == {"verified", "unchecked", "fell back", "failed"}
    assert [end == "failed" for end in run.outcomes.values()] == [e == "failed" for _, e in due]


OLD_STEPS = {
    "call": "self.use().calc_output(TOY)",
    "agree": "self.check()",
    "agree in a thread": "in_a_thread(self.check)",
    "unrelated": "assert_close(1, 1)",
    "sloppy": "self.check(misspelt=1)",
    "disagree": "self.check(error=1)",
    "caught": "caught(lambda: self.check(error=1))",
    "lost": "in_a_thread(lambda: self.check(error=1))",
    "fallback": "self.check(gradient=True)",
}
OLD = """
import paddle
from op_test import OpTest

TOY = paddle.CustomPlace("toy", 0)

class TestIt(OpTest):
    def use(self, error=0, **attrs):
        x = np.random.uniform(-1, 1, 100).astype("float32")
        self.op_type, self.attrs = "abs", attrs
        self.inputs, self.outputs = {"X": x}, {"Out": abs(x) + error}
        return self

    def check(self, gradient=False, **changes):
        if gradient:  # The device lacks that kernel, so Paddle would take the CPU's.
            self.use().check_grad_with_place(TOY, ["X"], "Out")
        else:
            self.use(**changes).check_output_with_place(TOY)

"""


def by_the_table_for_old_tests(steps):
    done = set(steps)
    if done & {"disagree", "lost"}:
        return "failed"
    if "caught" in done:
        return "unchecked"
    if "fallback" in done:
        return "no kernel"
    return (
        "verified"
        if done & {"agree", "agree in a thread"} and "sloppy" not in done
        else "unchecked"
    )


def test_so_does_any_sequence_in_an_op_test(toy):
    drawn = [steps for steps in sequences(OLD_STEPS, 150) if set(steps) != {"unrelated"}]
    tests = [
        f"    def test_{number:03}(self): {'; '.join(map(OLD_STEPS.get, steps))}\n"
        for number, steps in enumerate(drawn)
    ]
    toy.write(HELPERS + OLD + "".join(tests)).spawn("--op-legacy", "--op-report=r.json")
    assert ends(toy, drawn) == [(steps, by_the_table_for_old_tests(steps)) for steps in drawn]
