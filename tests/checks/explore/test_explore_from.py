"""`op.explore_from`: inputs that the test builds from their sizes."""

import numpy as np
import pytest

from pytest_opverify import op_case

pytestmark = op_case(places="cpu", dtypes="float32")
CALLS = []


def packed(gen, tokens=20, heads=3, width=64, causal=True):
    cuts = np.sort(gen.rng.integers(0, tokens + 1, 2))
    x = gen.normal((tokens, heads, width))
    return {"x": x, "offsets": np.int32([0, *cuts, tokens]), "causal": causal}


def running_sums(x, offsets, causal):
    parts = np.split(x, offsets[1:-1])
    return np.concatenate([p.cumsum(0) if causal else p * 0 + p.sum(0) for p in parts])


def right(x, offsets, causal):
    assert offsets[-1] == len(x) and x.flags.c_contiguous and np.isfinite(x).all()
    CALLS.append((*x.shape, causal))
    return running_sums(x, offsets, causal)


def wrong_if(is_wrong):
    def kernel(x, offsets, causal):
        return running_sums(x, offsets, causal) * (2 if is_wrong(x, offsets, causal) else 1)

    return op_case(kernel, ref=running_sums)


@op_case(right, ref=running_sums)
def test_lengths_are_explored_and_choices_are_kept(op):
    CALLS.clear()
    op.explore_from(packed, width=[32, 64, 128], causal=[True, False])
    tokens, heads, widths, flags = map(set, zip(*CALLS, strict=True))
    assert (widths, flags) == ({32, 64, 128}, {True, False})
    assert {1, 31, 32, 33, 1025} <= tokens & heads and 0 not in tokens | heads
    assert {call[2:] for call in CALLS} == {(w, f) for w in widths for f in flags}
    assert any(not a % 16 and not b % 16 for a, b, *_ in CALLS)


@op_case(right, ref=running_sums)
def test_a_range_or_one_value_limits_a_length(op):
    CALLS.clear()
    op.explore_from(packed, tokens=range(8, 200, 8), heads=2, width=4)
    tokens, heads, _, flags = map(set, zip(*CALLS, strict=True))
    assert {8, 64, 192} <= tokens <= set(range(8, 200, 8)) and (heads, flags) == ({2}, {True})


@wrong_if(lambda x, offsets, causal: len(x) > 100 and x.shape[2] == 128 and not causal)
def test_a_failure_shrinks_to_parameters(op, failing):
    found = failing(op.explore_from, packed, width=[32, 128], causal=[True, False])
    call = "op.explore_from(packed, tokens=101, heads=1, width=128, causal=False)\n"
    assert found.reproduces(packed=packed).snippets == [call]


@wrong_if(lambda x, offsets, causal: len(x) > 4 and offsets[1] == offsets[2] > 0)
@pytest.mark.parametrize("draw", range(3))
def test_a_failure_that_needs_one_draw_reproduces_too(op, failing, draw):
    failing(op.explore_from, packed, heads=range(1, 40), tokens=range(5, 9)).reproduces(
        packed=packed
    )


@wrong_if(lambda x, offsets, causal: not x.flags.c_contiguous)
def test_layouts_are_tried_when_wide(op, failing):
    op.explore_from(packed, tokens=5, heads=2, width=3)
    found = failing(op.using(explore="wide").explore_from, packed, tokens=5, heads=2, width=3)
    assert "transposed" in found.reproduces(packed=packed).families


def rows(gen, count=3, length=8):
    return (gen((count, length)),)


@op_case(np.sin, ref=np.sin)
def test_gradients_are_checked_at_other_sizes(op, failing):
    def backward(grad, x):
        return grad * np.cos(x) * (np.arange(x.shape[1]) < 64)

    found = failing(op.explore_from, rows, backward=backward)
    assert found.snippets == ["op.explore_from(rows, count=1, length=65, backward=backward)\n"]
    op.explore_from(rows, backward=backward, skip="gradients")


def at_least_two(gen, n=5):
    return (gen(n)[gen.rng.choice(n, 2, replace=False)],)


@op_case(np.max, ref=lambda x: x.reshape(-1, 2).max())
@pytest.mark.parametrize(
    ("build", "choices", "message"),
    [
        (at_least_two, {}, r"at_least_two\(n=1\) raised ValueError.*fault of the test.*n=range"),
        (lambda gen, n=4: (gen(n),), {}, r"\(n=1\) made arguments at which the reference raised"),
        (lambda gen, n=3: (gen(n),), {}, r"\(n=3\) made arguments.*no verdict on the kernel"),
        (packed, {"widht": [2]}, "no parameter 'widht'.*: tokens, heads, width, causal"),
        (packed, {"width": []}, "width lists no value"),
        (lambda gen, n: (gen(n),), {}, "'n' of build has no default"),
        (lambda gen: None, {}, "returns a tuple of arguments, or a dict"),
        (lambda: (), {}, "takes a function of `gen`"),
        (np.ones(3), {}, "takes a function of `gen`"),
    ],
)
def test_a_fault_of_the_builder_is_not_the_kernels(op, build, choices, message):
    with pytest.raises(Exception, match=message) as error:
        op.explore_from(build, **choices)
    assert not isinstance(error.value, AssertionError)


def test_a_builder_that_grows_fast_is_stopped(project):
    project.write(
        """
        def cube(gen, n=3):
            assert n < 400, "it would not fit"
            return (np.broadcast_to(gen(n), (n, n, n)),)

        @op_case(np.negative, ref=np.negative, dtypes="float32")
        def test_it(op): op.explore_from(cube)
        """
    )
    run = project.run("--op-place=cpu")
    run.assert_green(1)
    assert " too large" in run.text and run.summary[-1] == "cases: 1 verified"
