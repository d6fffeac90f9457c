"""References that are written in JAX: their truth, and what the error model is shown of them."""

import functools

import ml_dtypes
import numpy as np
import pytest

from pytest_opverify.backends.jax import JaxBackend
from pytest_opverify.core.errors import ReferenceFault

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

X = np.random.default_rng(0).uniform(0.5, 2, (4, 6))
WHERE = np.array([0, 0, 3, 0])


@pytest.fixture(scope="module")
def backend():
    backend = JaxBackend()
    backend.load()
    return backend


class Recorder:
    def __init__(self, wide=()):
        self.wide, self.steps, self.casts = wide, [], []

    def apply(self, operation, function, operands):
        assert all(x.dtype in (np.float64, np.complex128) for x in operands)
        self.steps.append(operation)
        return function(list(operands))

    def cast(self, values, dtype):
        self.casts.append(dtype)
        return values


def rms_norm(x, dtype):
    h = x.astype(dtype)
    return (h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-3)).astype(x.dtype)


def attention(x, dtype):
    scores = jnp.einsum("qd,kd->qk", x, x, preferred_element_type=dtype) * 0.3
    weights = jax.nn.softmax(jnp.where(jnp.tri(4, dtype=bool), scores, -jnp.inf))
    return weights.astype(x.dtype) @ x


def recurrence(x, dtype):
    def step(state, row):
        state = jnp.tanh(0.9 * state + row)
        return state, state

    return lax.scan(step, jnp.zeros(6, dtype), x, reverse=True)[1]


def pooled_convolution(x, dtype):
    image = x.astype(dtype)[None, None]
    y = lax.conv(image, image[..., :2, :3], (1, 1), "SAME")
    return lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")


def branches(x, dtype):
    return lax.cond(x[0, 0] > 0, jax.checkpoint(jnp.sin), jnp.cos, x.astype(dtype))


@pytest.mark.parametrize(
    "reference",
    [
        rms_norm,
        attention,
        recurrence,
        pooled_convolution,
        branches,
        lambda x, dtype: jnp.zeros((5, 6), dtype).at[WHERE].add(x.astype(dtype)).at[1].set(2.0),
        lambda x, dtype: jnp.linalg.solve(x[:, :4].astype(dtype), x[:, 4:].astype(dtype)),
        lambda x, dtype: abs(jnp.fft.rfft(x.astype(dtype))),
        lambda x, dtype: jnp.sort(jax.nn.softplus(x.astype(dtype))).cumsum(1)[WHERE],
        lambda x, dtype: lax.top_k(jnp.copysign(x.astype(dtype), 1 - x), 2)[0],
    ],
)
def test_no_dtype_inside_narrows_a_result_or_a_gradient(backend, reference):
    def both(x, dtype):
        def forward(x):
            return [reference(x, dtype)]

        out = forward(x)[0]
        return [out, *backend.differentiate(forward, [x], [jnp.cos(out).astype(x.dtype)], None)]

    with backend.in_full_width():
        truths = jax.jit(both, static_argnums=1)(X, jnp.float64)
    for rounding in (None, Recorder()):
        found, is_shown = backend.run_reference(lambda x: both(x, jnp.float32), [X], rounding)
        assert is_shown
        for array, truth in zip(found, truths, strict=True):
            np.testing.assert_allclose(array, truth, rtol=1e-10, atol=1e-13)


def test_constants_half_types_and_other_leaves(backend):
    table = jnp.full(6, 1.5, jnp.bfloat16)

    def reference(x, where):
        y = x.astype(jnp.bfloat16) * table * 0.1 + jnp.zeros(6, jnp.bfloat16)
        return {"y": y[where], "more": (None, 3, "text", where + 1)}

    recorder = Recorder()
    found, _ = backend.run_reference(reference, [X, WHERE], recorder)
    np.testing.assert_array_equal(found["y"], (X * 1.5 * 0.1)[WHERE])
    assert found["more"][:3] == (None, 3, "text") and found["more"][3].dtype == np.int64
    assert recorder.casts == [ml_dtypes.bfloat16]


def test_quantisation_is_meant(backend):
    recorder = Recorder()
    found, _ = backend.run_reference(
        lambda x: x.astype(jnp.float8_e4m3fn).astype(x.dtype) / 3, [X], recorder
    )
    np.testing.assert_array_equal(found, X.astype(ml_dtypes.float8_e4m3fn).astype(float) / 3)
    assert [step.kind for step in recorder.steps] == ["jump", "arithmetic"]


def test_bits_are_those_of_32_bit_code(backend):
    def exponent(x):
        return lax.bitcast_convert_type(x, jnp.int32) >> 23

    found, _ = backend.run_reference(exponent, [X], None)
    np.testing.assert_array_equal(found, X.astype("float32").view("int32") >> 23)


def test_loops_of_differing_lengths_and_random_keys(backend):
    def reference(x):
        doubled = jax.vmap(lambda r: lax.while_loop(lambda r: r[0] < 9, lambda r: 2 * r, r))(x)
        keys = jax.random.split(jax.random.key(0), 4)
        return doubled * lax.map(lambda key: jax.random.bernoulli(key, 0.5, (6,)), keys)

    with backend.in_full_width():
        truth = reference(jnp.asarray(X))
    np.testing.assert_array_equal(backend.run_reference(reference, [X], Recorder())[0], truth)


@pytest.mark.parametrize(
    ("reference", "steps"),
    [
        (lambda x: -abs(jnp.sort(x.T.reshape(-1))[WHERE]).max(), []),
        (lambda x: (x + 1) - x, [("arithmetic", 1), ("addition", 1)]),
        (lambda x: jnp.exp(x).argmax(), [("function", 1), ("jump", 1)]),
        (lambda x: x.cumsum(0).sum(), [("sum", 4), ("sum", 24)]),
        (lambda x: x.at[WHERE].add(x), [("sum", 4)]),
        (lambda x: x @ x.T, [("product", 6)]),
        (lambda x: jnp.convolve(x[0], x[1, :3]), [("product", 3)]),
        (lambda x: jnp.fft.fft(lax.digamma(x)), [("opaque", 1), ("opaque", 0)]),
    ],
)
def test_what_the_error_model_is_shown(backend, reference, steps):
    recorder = Recorder()
    backend.run_reference(reference, [X], recorder)
    assert [(step.kind, step.terms) for step in recorder.steps] == steps


def test_positions_and_wide_inputs_are_wide(backend):
    recorder = Recorder(wide=[1])
    backend.run_reference(lambda x, y, n: jnp.sin(n / 3 * y) * x, [X, X, WHERE[:1]], recorder)
    assert [step.is_wide for step in recorder.steps] == [True, True, True, False]


def test_python_control_flow_runs_unseen(backend):
    found, is_shown = backend.run_reference(lambda x: x / 3 if x[0, 0] > 0 else x, [X], Recorder())
    np.testing.assert_allclose(found, X / 3, rtol=1e-15)
    assert not is_shown


def test_offsets_and_masks_may_be_read_in_python(backend):
    def reference(x, offsets, mask):
        return x[offsets[0] : int(offsets[1] + 1)].astype(jnp.float32)[:, mask] / 3

    for start in (0, 1):
        arrays = [X, np.array([start, 2]), X[0] > 1]
        found, is_shown = backend.run_reference(reference, arrays, Recorder())
        np.testing.assert_array_equal(found, X[start:3, X[0] > 1] / 3)
        assert is_shown


def test_only_trials_reuse_a_trace(backend):
    traces = []

    def reference(x):
        traces.append(x.shape)
        return x * len(traces)

    for rounding in (None, Recorder(), Recorder(), None):
        found, _ = backend.run_reference(reference, [X], rounding)
    np.testing.assert_array_equal(found, 2 * X)


def through_a_callback(x, dtype):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, dtype), x.astype(dtype))


def through_pallas(x, dtype):
    from jax.experimental import pallas

    def kernel(source, target):
        target[...] = jnp.sin(source[...].astype(dtype)).astype(x.dtype)

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


@pytest.mark.parametrize("reference", [through_a_callback, through_pallas])
def test_code_that_cannot_be_entered_must_be_wide(backend, reference):
    found, _ = backend.run_reference(lambda x: reference(x, x.dtype), [X], Recorder())
    np.testing.assert_allclose(found, np.sin(X), rtol=1e-15)
    with pytest.raises(
        ReferenceFault, match=r"cannot run in float64: its p\w+ computes in float32"
    ):
        backend.run_reference(lambda x: reference(x, jnp.float32), [X], None)


@jax.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (cube(x), x), lambda x, g: (5 * x**2 * g,))


def test_second_gradients_follow_the_references_own_rules(backend):
    def forward(x):
        return [(cube(x) + lax.stop_gradient(x)).astype(jnp.bfloat16)]

    def backward(x, g):
        return backend.differentiate(forward, [x], [g], None)

    def second(x, g, h):
        return backend.differentiate(backward, [x, g], [h], None)

    found, _ = backend.run_reference(second, [X, X + 1, X + 2], None)
    np.testing.assert_allclose(found, [10 * X * (X + 1) * (X + 2), 5 * X**2 * (X + 2)], rtol=1e-14)


def test_backward_steps(backend):
    def steps(function):
        return backend.backward_steps(lambda x: [function(x)], [jnp.ones(3)])

    own = jax.custom_jvp(jnp.sin)
    own.defjvp(lambda xs, ts: (own(*xs), ts[0]))
    assert steps(lambda x: jax.nn.relu(jnp.exp(x.astype("float16"))[None])) == {"exp", "relu"}
    assert steps(jax.jit(cube)) == steps(functools.partial(lax.map, cube)) != steps(own)
    assert [name[:5] for name in (*steps(cube), *steps(own))] == ["*cube", "*sin "]


@pytest.mark.parametrize("wrap", [jax.jit, lambda kernel: kernel])
def test_a_backward_that_ignores_an_output_has_not_marked_it(backend, wrap):
    pair = jax.custom_vjp(lambda x: (2 * x, 3 * x))
    pair.defvjp(lambda x: (pair(x), None), lambda _, incoming: (2 * incoming[0],))
    seen = []

    def forward(x):
        outputs = wrap(lambda x: [*pair(x), lax.stop_gradient(x) * 2])(x)
        seen.extend(map(backend.carries_gradient, outputs))
        return outputs

    backend.differentiate(forward, [jnp.ones(3)], [jnp.ones(3)] * 3, None)
    assert seen == [True, True, False]
