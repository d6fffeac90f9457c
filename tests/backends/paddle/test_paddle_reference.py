"""References and layers that are written in Paddle."""

import ml_dtypes
import numpy as np
import pytest

from pytest_opverify.backends.paddle import PaddleBackend
from pytest_opverify.core.backend import Place

X = np.random.default_rng(0).uniform(0.5, 2, (4, 6))
in_each_mode = pytest.mark.parametrize("mode", PaddleBackend.modes)


@pytest.fixture(scope="module")
def backend(paddle):
    backend = PaddleBackend()
    backend.load()
    return backend


@pytest.fixture
def cpu(backend):
    return Place("paddle", "cpu", 0, backend.device("cpu", 0), backend)


@pytest.fixture
def cube(paddle):
    """Its backward is wrong, which shows whose rule is used."""

    class Cube(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(context, incoming):
            return 5 * context.saved_tensor()[0] ** 2 * incoming

    return Cube.apply


@pytest.mark.parametrize(
    ("reference", "factor"),
    [
        (lambda paddle, x: x.astype("float32").astype(np.float16).cast(paddle.bfloat16), 1),
        (lambda paddle, x: paddle.cast(x=x, dtype="float16").to("cpu", "float32"), 1),
        (lambda paddle, x: x.astype("complex64").real(), 1),
        (lambda paddle, x: x[None].sum(0, "float32"), 1),
        (lambda paddle, x: x @ paddle.diag(paddle.full([6], 0.1, "float32")), 0.1),
        (lambda paddle, x: x @ paddle.diag(paddle.to_tensor([0.1] * 6)), 0.1),
        (lambda paddle, x: x @ paddle.to_tensor(np.eye(6, dtype="float32")), 1),
        (lambda paddle, x: x @ paddle.nn.functional.one_hot(paddle.arange(6), 6), 1),
        (lambda paddle, x: x * paddle.nn.functional.softmax(x * 0, dtype="float32"), 1 / 6),
        (
            lambda paddle, x: x * (paddle.arange(6) / 7 + 0.1 * paddle.arange(6)),
            np.arange(6) * (1 / 7 + 0.1),
        ),
        (lambda paddle, x: x.astype("float32").scale_(2) + x, 3),
        (lambda paddle, x: paddle.jit.to_static(lambda x: x.astype("float32"))(x), 1),
    ],
)
def test_no_dtype_inside_narrows_a_result_or_a_gradient(paddle, backend, cpu, reference, factor):
    def forward(x):
        return [reference(paddle, x)]

    def both(x, incoming):
        return [*forward(x), *backend.differentiate(forward, [x], [incoming], cpu)]

    found, is_shown = backend.run_reference(both, [X, X + 1], None)
    np.testing.assert_allclose(found, [X * factor, (X + 1) * factor], rtol=1e-14)
    assert not is_shown


def test_casts_that_are_named_for_their_dtype(paddle, backend):
    if not hasattr(paddle.Tensor, "half"):
        pytest.skip("this Paddle has none")
    found, _ = backend.run_reference(lambda x: x.float().half().bfloat16(), [X], None)
    np.testing.assert_array_equal(found, X)


def test_quantisation_limits_and_other_leaves_are_meant(paddle, backend):
    def reference(x):
        rounded = [x.astype(dtype).astype("float32") for dtype in ("float8_e4m3fn", "int8")]
        return {"rounded": rounded, "more": (None, paddle.finfo(paddle.float16).max)}

    found, _ = backend.run_reference(reference, [X], None)
    truths = [X.astype(dtype).astype(float) for dtype in (ml_dtypes.float8_e4m3fn, "int8")]
    np.testing.assert_array_equal(found["rounded"], truths)
    assert found["more"] == (None, 65504)


@in_each_mode
def test_a_reference_that_raises_leaves_paddle_as_it_was(paddle, backend, cpu, mode):
    def state():
        names = [dict(vars(owner)) for owner in (paddle, paddle.Tensor, paddle.nn.functional)]
        program = paddle.static.default_main_program()
        return names, program, paddle.get_default_dtype(), paddle.in_dynamic_mode()

    with backend.activate(cpu, mode):
        before = state()
        with pytest.raises(ZeroDivisionError):
            backend.run_reference(lambda x: x.sum().item() / 0, [X], None)
        assert state() == before


def second_gradients(backend, cpu, function):
    def backward(x, incoming):
        return backend.differentiate(lambda x: [function(x)], [x], [incoming], cpu)

    return lambda x, g, h: backend.differentiate(backward, [x, g], [h], cpu)


@in_each_mode
def test_second_gradients(paddle, backend, cpu, mode):
    found = backend.call(
        second_gradients(backend, cpu, paddle.sin), (X, X + 1, X + 2), {}, cpu, mode
    )
    np.testing.assert_allclose(found, [-np.sin(X) * (X + 1) * (X + 2), np.cos(X) * (X + 2)])
    found = backend.call(
        second_gradients(backend, cpu, paddle.zeros_like), (X, X, X), {}, cpu, mode
    )
    assert found == [None, None]


def test_second_gradients_follow_the_references_own_rules(backend, cpu, cube):
    second = second_gradients(backend, cpu, lambda x: cube(x.astype("float16")))
    found, _ = backend.run_reference(second, [X, X + 1, X + 2], None)
    np.testing.assert_allclose(found, [10 * X * (X + 1) * (X + 2), 5 * X**2 * (X + 2)], rtol=1e-14)


@in_each_mode
def test_outputs_without_a_gradient(paddle, backend, cpu, mode):
    seen = []

    def forward(x):
        outputs = [x * 2, x.detach() * 3]
        seen.extend(map(backend.carries_gradient, outputs))
        return outputs

    found = backend.call(
        lambda x, g: backend.differentiate(forward, [x], [g, g], cpu), (X, X), {}, cpu, mode
    )
    np.testing.assert_array_equal(found, [2 * X])
    assert seen == [True, False]


@in_each_mode
def test_backward_steps(paddle, backend, cpu, mode):
    def forward(x):
        first, second = paddle.split(x.astype("float32").reshape([6, 4]), 2)
        y = paddle.nn.functional.layer_norm(paddle.concat([first.exp(), second.detach().sin()]), 4)
        return [y[1:].T, x.detach().cos()]

    steps = backend.call(lambda x: backend.backward_steps(forward, [x]), (X,), {}, cpu, mode)
    assert steps == {"exp", "layernorm"}


def test_a_users_backward_is_a_marked_step(paddle, backend, cube):
    x = paddle.ones([3])
    assert backend.backward_steps(lambda x: [cube(x).tanh()], [x]) == {"*Cube", "tanh"}
    assert x.stop_gradient


@pytest.fixture
def layer(paddle):
    layer = paddle.nn.Sequential(paddle.nn.Linear(6, 6), paddle.nn.Linear(6, 6, bias_attr=False))
    layer[1].weight = layer[0].weight
    layer[0].bias.trainable = False
    layer[0].register_buffer("shift", paddle.ones([6]))
    layer[0].register_forward_post_hook(lambda layer, _, y: y + layer.shift)
    return layer


@in_each_mode
def test_a_layer_runs_with_other_tensors_and_stays_as_it_was(backend, cpu, layer, mode):
    def run(x, weight, bias, shift):
        def forward(weight):
            given = {"0.weight": weight, "0.bias": bias, "0.shift": shift}
            return [backend.call_module(layer, given, (x,), {})]

        return [*forward(weight), *backend.differentiate(forward, [weight], [x], cpu)]

    with backend.activate(cpu, mode):
        before = backend.module_state(layer)
    assert list(before.arrays) == ["0.weight", "0.bias", "0.shift"]
    assert (before.parameters, before.trainable) == (["0.weight", "0.bias"], ["0.weight"])
    weight = X.T @ X
    output, gradient = backend.call(run, (X, weight, X[0], X[1]), {}, cpu, mode)
    hidden = X @ weight + X[0] + X[1]
    np.testing.assert_allclose(output, hidden @ weight)
    np.testing.assert_allclose(gradient, hidden.T @ X + X.T @ X @ weight.T)
    np.testing.assert_equal(backend.module_state(layer).arrays, before.arrays)
    assert layer[0].weight.grad is None and backend.module_state(run) is None


def test_running_statistics_are_buffers(paddle, backend):
    norm = paddle.nn.BatchNorm1D(6)
    state = backend.module_state(norm)
    assert state.parameters == state.trainable == ["weight", "bias"]

    def run(x, *tensors):
        return backend.call_module(norm, dict(zip(state.arrays, tensors, strict=True)), (x,), {})

    found, _ = backend.run_reference(run, [X, *np.float64(list(state.arrays.values()))], None)
    np.testing.assert_allclose(found, (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5), rtol=1e-9)
    np.testing.assert_equal(backend.module_state(norm).arrays, state.arrays)
