"""`op.check_random` catches each wrong sampler, and passes the right ones."""

import itertools
import re
import sys

import ml_dtypes
import numpy as np
import pytest

from pytest_opverify import op_case
from pytest_opverify.checks.distribution import Draws, Series, judge
from pytest_opverify.core.errors import ReferenceFault, UsageError

pytest.importorskip("scipy")

pytestmark = op_case(backends="numpy", places="cpu", dtypes="float32")

random, normal, randint = np.random.random, np.random.standard_normal, np.random.randint
SHAPE = (8, 50)


def dropout(x, u=None, p=0.25):
    return (x * ((random(x.shape) if u is None else u) >= p) / 0.75).astype(x.dtype)


def with_column(values, column, value):
    values[..., column] = value
    return values


def stream(step, period):
    """Uniform numbers from a generator whose position moves by `step` with each call."""
    values, calls = np.random.default_rng(1).random(period), itertools.count()
    return lambda x: values[(next(calls) * step + np.arange(x.size)) % period].reshape(x.shape)


def pick(weights):
    return (weights.cumsum(-1) < random((len(weights), 1)) * weights.sum(-1)[:, None]).sum(-1)


def top_k(x, k=10, heat=1.0):
    return pick(np.exp(3 * x / heat) * (x >= np.sort(x)[:, [-k]]))


def swaps(partner, size=32):
    order = list(range(size))
    for i, u in enumerate(random(size).tolist()):
        j = partner(i, u, size)
        order[i], order[j] = order[j], order[i]
    return np.array(order)


def to_bfloat16(x, noise=1.0):
    step = 2.0 ** (np.floor(np.log2(abs(x))) - 7)
    u = 0.5 + noise * (random(x.shape) - 0.5)
    return (np.floor(x / step + u) * step).astype(ml_dtypes.bfloat16)


def as_input(sampler):
    return lambda x: sampler(x).astype(x.dtype)


def smoothed(x):
    z = normal(x.size + 1)
    return ((z[1:] + 0.1 * z[:-1]) / 1.01**0.5).reshape(x.shape)


uniform, gauss = as_input(lambda x: random(x.shape)), as_input(lambda x: normal(x.shape))
shifted, periodic = stream(100, 2**20), stream(400, 2**16)
# The kernel, its reference, and what the message says.
WRONG = {
    "rate": (lambda x: dropout(x, p=0.27), dropout, r"elements of abs\(output\) are below"),
    "unscaled": (lambda x: dropout(x) * 0.75, dropout, "output"),
    "scale": (lambda x: gauss(x) * 1.03, gauss, "elements of"),
    "element": (
        lambda x: with_column(uniform(x).ravel(), 157, 0.5).reshape(x.shape),
        uniform,
        r"output\[3, 7\] is",
    ),
    "row-tail": (lambda x: dropout(x, with_column(random(x.shape), 49, 1)), dropout, r", 49\]"),
    "range": (lambda x: randint(0, 999, x.shape), lambda x: randint(0, 1000, x.shape), "below 999"),
    "tails": (lambda x: gauss(x).clip(-3, 3), gauss, r"below 3\.|above -3\."),
    "nan": (lambda x: np.where(random(x.shape) < 1e-3, np.nan, gauss(x)), gauss, "NaN"),
    "top-k": (lambda x: top_k(x, 11), top_k, "never gives"),
    "temperature": (lambda x: top_k(x, 50, 1.4), lambda x: top_k(x, 50), "output"),
    "rows": (lambda x: dropout(x, random(50)), dropout, "both high or both low"),
    "neighbours": (as_input(smoothed), gauss, r"output\[0, 0\] and output\[0, 1\]"),
    "frozen": (
        lambda x: dropout(x, np.random.default_rng(0).random(x.shape)),
        dropout,
        "same values in each",
    ),
    "offset": (lambda x: dropout(x, shifted(x)), dropout, "of the next call"),
    "period": (lambda x: dropout(x, periodic(x)), dropout, "comes again"),
    "shuffle": (
        lambda x: swaps(lambda i, u, n: int(u * n)),
        lambda x: np.random.permutation(32),
        "output",
    ),
    "mask": (
        lambda x: (dropout(x), random(x.shape) >= 0.25),
        lambda x: (dropout(x, u := random(x.shape)), u >= 0.25),
        r"output\[0\].* and .*output\[1\]",
    ),
    "complex": (
        lambda x: gauss(x) * np.complex64(1 + 1j),
        lambda x: gauss(x) + 1j * gauss(x),
        r"\.real.*\.imag",
    ),
    "shape": (lambda x: uniform(x).T, uniform, r"has shape \(50, 8\), expected \(8, 50\)"),
    "dtype": (lambda x: random(x.shape), uniform, "has dtype float64, expected float32"),
    "later-shape": (lambda x: uniform(x)[: 8 - (random() < 0.01)], uniform, "shape"),
    "input": (lambda x: np.multiply(dropout(x), 1, out=x), dropout, "changed argument 0"),
}
RIGHT = {
    "shuffle": (lambda x: swaps(lambda i, u, n: i + int(u * (n - i))), WRONG["shuffle"][1]),
    "whole-rows": (lambda x: dropout(x, random((8, 1))),) * 2,
    "two-outputs": (lambda x: (z := gauss(x[0]) + 1j * gauss(x[0]), z.real > 0),) * 2,
    "scalar": (lambda x: np.float32(random()), lambda x: random()),
    "specials": (lambda x: np.log(randint(-1, 3, x.shape).astype(x.dtype)),) * 2,
}


def each(table, field):
    return pytest.mark.parametrize(
        field, [pytest.param(row, id=name) for name, row in table.items()]
    )


def call(x, kernel):
    return kernel(x)


@op_case(call)
@each(WRONG, "row")
def test_a_wrong_sampler_is_caught(op, gen, row):
    kernel, ref, message = row
    with pytest.raises(AssertionError, match=message):
        op.using(ref=lambda x, kernel: ref(x)).check_random(gen(SHAPE), kernel=kernel)


@op_case(call)
@each(RIGHT, "row")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_right_sampler_passes(op, gen, row):
    op.using(ref=lambda x, kernel: row[1](x)).check_random(gen(SHAPE), kernel=row[0])


@op_case(call)
def test_a_large_output_is_sampled_where_it_repeats_or_ends(op, gen):
    op, x = op.using(ref=lambda x, kernel: dropout(x)), gen((50, 1000))
    with pytest.raises(AssertionError, match="both high or both low"):
        op.check_random(x, kernel=lambda x: dropout(x, np.resize(random(2**15), x.shape)))
    with pytest.raises(AssertionError, match=r", 999\]"):
        op.check_random(x, kernel=lambda x: with_column(dropout(x), 999, 0))


@op_case(call, dtypes="bfloat16")
def test_rounding_is_allowed_for_unless_it_is_what_is_random(op, gen):
    def coarse(x):
        return (randint(0, 256, x.shape) / 256).astype(x.dtype)

    op.using(ref=lambda x, kernel: uniform(x)).check_random(gen(4096), kernel=coarse)
    op, x = op.using(ref=lambda x, kernel: to_bfloat16(x)), gen(SHAPE, dtype="float32")
    op.check_random(x, kernel=to_bfloat16)
    with pytest.raises(AssertionError, match="draws differ"):
        op.check_random(x, kernel=lambda x: to_bfloat16(x, noise=0.9))


@op_case(
    "nn.functional.dropout",
    ref=lambda x, p: x * (random(x.shape) >= p) / (1 - p),
    backends=["torch", "paddle"],
    dtypes="float64",
)
def test_the_dropout_of_the_frameworks(op, gen):
    op.check_random(gen(SHAPE), p=0.1)


@op_case("RandomUniform", ref=lambda shape: random(shape), backends="onnxruntime")
def test_each_session_of_onnx_runtime_draws_anew(op):
    op.check_random(shape=[2048])


@op_case(uniform)
def test_what_is_no_fault_of_the_kernel(op, gen, monkeypatch):
    with pytest.raises(ReferenceFault, match="raised ZeroDivisionError"):
        op.using(ref=lambda x: uniform(x) if random() < 0.99 else 1 / 0).check_random(gen(9))
    monkeypatch.setitem(sys.modules, "scipy.stats", None)
    with pytest.raises(UsageError, match=r"pytest-opverify\[random\]"):
        op.using(ref=uniform).check_random(gen(9))


def test_false_alarms_stay_below_the_nominal_level():
    rng, level, alarms = np.random.default_rng(0), 0.2, 0
    samplers = (
        lambda: rng.random((200, 2)),
        lambda: 1.0 * (rng.random((200, 1)) < [0.1, 0.3, 0.5]),
        lambda: rng.random((200, 3)).argsort().astype(float),
    )
    for sampler in samplers * 50:
        a, b, pilot = sampler(), sampler(), np.sort(sampler(), 0)
        alarms += bool(judge([Series("x", str, pilot, Draws(a, a), Draws(b, b))], level)[0])
    assert alarms <= level * 150


def test_only_a_check_that_could_have_failed_verifies(project):
    run = project.write(
        """
        pytestmark = op_case(backends="numpy", places="cpu", dtypes="float32")
        def noise(x, p=0.5): return x + (np.random.random(x.shape) < p)

        @op_case(noise, ref=noise)
        @pytest.mark.parametrize("size, p", [(2048, 0.5), (2048, 0), (2048, 4e-5), (0, 0.5)])
        def test_noise(op, gen, size, p): op.check_random(gen(size), p=p)

        @op_case(noise, ref=noise, atol=5)
        def test_loose(op, gen): op.check_random(gen(2048))

        @op_case(noise)
        def test_no_ref(op, gen): op.check_random(gen(2048))
        """
    ).run()
    assert " ".join(run.outcomes.values()) == "passed failed passed passed failed failed"
    assert re.search(r"\b1 verified.* 2 unchecked", run.summary[-1]), run.text
    for text in ("nothing random was checked", "as large as the values", "another sampler"):
        assert text in run.text


def test_without_a_ref_a_device_is_compared_with_the_cpu(project):
    run = (
        project.conftest(acme=True)
        .write(
            """
            def noise(x, skew):
                p = 0.5 + skew * (x.kind != "cpu")
                return type(x)(x.data + (np.random.random(x.data.shape) < p), x.kind)

            @op_case(noise, backends="acme", places=["cpu", "npu"], dtypes="float32")
            @pytest.mark.parametrize("skew", [0, 0.05])
            def test_noise(op, gen, skew): op.check_random(gen(2048), skew=skew)
            """
        )
        .run()
    )
    assert sorted(run.outcomes.values()) == ["failed", "passed", "skipped", "skipped"], run.text


@pytest.mark.usefixtures("torch")
def test_the_seed_repeats_a_verdict_whose_reference_is_in_another_framework(project):
    project.write(
        """
        import torch

        @op_case(lambda x: x + np.float32(np.random.random(x.shape)) / 2, backends="numpy",
                 ref=lambda x: x + torch.rand_like(x), ref_backend="torch", dtypes="float32")
        def test_noise(op, gen): op.check_random(gen(2048))
        """
    )
    first, again, other = (
        re.findall(r"^E .* of the reference's$", project.run(f"--op-seed={seed}").text, re.M)
        for seed in (1, 1, 2)
    )
    assert first and first == again != other
