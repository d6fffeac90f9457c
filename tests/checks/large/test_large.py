"""A large elementwise result takes a shortcut, which must change no verdict."""

import re
import tracemalloc

import numpy as np
import pytest

from pytest_opverify import op_case

# So that the ordinary comparison, with its hundred calls of the reference, stays quick.
LARGE = 40_000
SIZE = LARGE + 1001


@pytest.fixture(autouse=True)
def smaller_threshold(monkeypatch):
    monkeypatch.setattr("pytest_opverify.checks.forward.LARGE", LARGE)


def case(kernel, ref, dtypes="float32"):
    return op_case(kernel, ref=ref, dtypes=dtypes, places="cpu")


def gelu(x):
    return x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x))) / 2


REFERENCES = {
    "exact": lambda x, y: x + y,
    "inexact": lambda x, y: np.exp(x) * np.cos(y),
    "cancelling": lambda x, y: gelu(x) + 0 * y,
    "ill-conditioned": lambda x, y: np.sin(300 * x * y),
    "moving": lambda x, y: np.where(x > 0, x, y),
    "jumping": lambda x, y: np.floor(1000 * x * y),
    "half NaN": lambda x, y: np.sqrt(x) / y,
}


def steps_off(result, where, steps):
    result.view(f"u{result.itemsize}")[where] += steps


FAULTS = {
    "none": lambda result: None,
    "one step in one": lambda result: steps_off(result, -1, 1),
    "one step in all": lambda result: steps_off(result, np.isfinite(result), 1),
    "200 steps in one": lambda result: steps_off(result, np.nanargmax(result[LARGE:]) + LARGE, 200),
    "40 steps late": lambda result: steps_off(result[LARGE:], np.isfinite(result[LARGE:]), 40),
    "a NaN": lambda result: result.put(np.flatnonzero(np.isfinite(result))[-1], np.nan),
    "an infinity": lambda result: result.put(-1, np.inf),
}


def kernel(x, y, formula, fault, opaque):
    wide = [a.astype("float32") if a.itemsize < 4 else a for a in (x, y)]
    with np.errstate(all="ignore"):
        result = REFERENCES[formula](*wide).astype(x.dtype)
    FAULTS[fault](result)
    return result


def reference(x, y, formula, fault, opaque):
    if opaque:
        len(x)  # No reference that asks this is taken for elementwise.
    with np.errstate(all="ignore"):
        return REFERENCES[formula](x, y)


def verdict(op, *args, **attrs):
    try:
        op.check(*args, **attrs)
    except AssertionError as error:
        # The last column is the bound, which random trials have a part in.
        return re.sub(r"(?m)^(  .*) +\S+$", r"\1", str(error).rpartition("\ncall: ")[0])
    return "passes"


@case(kernel, ref=reference, dtypes="float16, float32, float64")
@pytest.mark.parametrize("formula", REFERENCES)
def test_right_kernels_pass(op, gen, formula):
    op.check(gen(SIZE, -4, 4), gen(SIZE, 0.5, 2), formula, "none", opaque=False)


@case(kernel, ref=reference)
@pytest.mark.parametrize("formula", ["exact", "inexact", "cancelling", "moving"])
def test_the_verdict_and_its_text_are_those_of_the_ordinary_comparison(op, gen, formula):
    arrays = gen(SIZE, -4, 4), gen(SIZE, 0.5, 1)
    found, ordinary = (
        {fault: verdict(op, *arrays, formula, fault, opaque) for fault in FAULTS}
        for opaque in (False, True)
    )
    # Random trials decide about the elements that lie near their bound.
    assert found.pop("40 steps late")[:40] == ordinary.pop("40 steps late")[:40]
    assert found == ordinary
    assert (found["one step in one"] == found["one step in all"] == "passes") == (
        formula != "moving"
    )
    assert all("differs" in found[fault] for fault in ("200 steps in one", "a NaN", "an infinity"))


def off_in_some(x, percent):
    result = x * 3
    steps_off(result, np.arange(x.size) % 100 < percent, 1)
    return result


@case(off_in_some, ref=lambda x, percent: x * 3, dtypes="float16")
def test_in_a_half_type_the_errors_still_count_together(op, gen):
    x = gen(SIZE, 0.7, 0.8)
    op.check(x, 1)
    assert "too many errors" in verdict(op, x, 48)


@case(lambda x, y: x * y, ref=lambda x, y: x * y)
def test_no_whole_reference_is_held(op, gen):
    x, y = gen((2000, 1000)), gen(1000)
    tracemalloc.start()
    try:
        op.check(x, y)
        # The kernel's input and its result. In float64, each would take twice as much.
        assert tracemalloc.get_traced_memory()[1] < 2.5 * x.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(),
        lambda x: x - np.mean(x),
        lambda x: np.add.accumulate(x * 0) + x,
        lambda x: x + np.arange(SIZE, dtype="float32"),
        lambda x: np.asarray(x) + 1,
        lambda x: x[::-1],
    ],
)
@case(lambda x, f: f(x), ref=lambda x, f: f(x))
def test_any_other_reference_gets_whole_arrays(op, gen, function):
    shapes = set()

    def watched(x):
        result = function(x)
        shapes.add(getattr(x, "shape", "a stand-in"))
        return result

    op.check(gen(SIZE), watched)
    assert shapes == {(SIZE,)}


@case(lambda x, y: np.broadcast_to(-x, y.shape).copy(), ref=lambda x, y: -x)
def test_nothing_is_broadcast(op, gen):
    assert "has shape (2, " in verdict(op, gen(SIZE), gen((2, SIZE)))


@case(lambda x: -x.astype(float), ref=lambda x: -x)
def test_the_dtype_counts(op, gen):
    assert "has dtype float64" in verdict(op, gen(SIZE))


def spoils_its_input(x):
    result = -x
    x[-1] = 0
    return result


@case(spoils_its_input, ref=lambda x: -x)
def test_the_inputs_are_still_checked(op, gen):
    assert "changed argument 0" in verdict(op, gen(SIZE))


@case(lambda x: np.where(abs(x) < 1e-37, 0, x * 0.25), ref=lambda x: x * 0.25)
def test_a_subnormal_input_anywhere_forbids_flushing(op, gen):
    x = gen(SIZE)
    x[-1] = 2e-38
    op.check(x)
    x[0] = 1e-45
    assert "differs in 1 of" in verdict(op, x)


def test_zeros_alone_prove_nothing(project):
    run = project.write(
        f"""
        @op_case(lambda x: x * 0, ref=lambda x: x * 0, places="cpu", dtypes="float32")
        def test_it(op, gen):
            op.check(gen({SIZE}))
        """
    ).run("--op-strict")
    assert run.code == 1 and "a result of all zeros would have passed" in run.text
