"""Modules of torch and layers of Paddle, as the kernel and as the reference."""

import pytest

LAYERS = """
import numpy as np, pytest
from pytest_opverify import op_case
import {name} as fw
Base = getattr(fw.nn, "Layer" if fw.__name__ == "paddle" else "Module")
pytestmark = op_case(dtypes="float32", places="cpu")

def parameter(values):
    if fw.__name__ == "torch":
        return fw.nn.Parameter(fw.tensor(values, dtype=fw.float32))
    start = fw.nn.initializer.Assign(np.float32(values))
    return fw.create_parameter([len(values)], "float32", default_initializer=start)

def frozen(module):
    module.weight.stop_gradient = True
    if fw.__name__ == "torch":
        module.weight.requires_grad_(False)
    return module

def evaluating(module):
    module.eval()
    return module

class Affine(Base):
    def __init__(self, fault="", weight=[1] * 5):
        super().__init__()
        self.weight, self.bias = parameter(weight), parameter([0] * len(weight))
        self.fault, self.calls = fault, 0

    def forward(self, x):
        self.calls += 1
        weight = dict(unused=1, detached=self.weight.detach()).get(self.fault, self.weight)
        y = x * weight + (0 if self.fault == "no bias" else self.bias)
        return fw.clip(y, -100, 100) if self.fault == "large" else y

BatchNorm = getattr(fw.nn, "BatchNorm1D" if fw.__name__ == "paddle" else "BatchNorm1d")
RAMP = np.arange(2, 7)

def fails(message):
    return pytest.raises(AssertionError, match=message)
"""


@pytest.fixture(params=["torch", "paddle"])
def run(request, project):
    request.getfixturevalue(request.param)

    def run(source, *args):
        project.pytester.makepyfile(layers=LAYERS.format(name=request.param))
        return project.write("\n        from layers import *" + source).run(*args)

    return run


def assert_verified(run, passed, caught=0):
    """`caught` of the cases expect a failure, and so verify nothing."""
    run.assert_green(passed)
    assert f"cases: {passed - caught} verified" in run.text, run.text


def test_both_get_the_same_parameters_off_their_zeros_and_ones(run):
    source = """
        @op_case(Affine(), ref=Affine(weight=RAMP), dtypes="float32, float64")
        @op_case(fw.nn.Linear(5, 3), ref=fw.nn.Linear(5, 3))
        @op_case(fw.nn.LayerNorm(5), ref=fw.nn.LayerNorm(5))
        def test_right(op, gen):
            op.check_grad(gen((4, 5)))

        @op_case(Affine("unused"), ref=Affine())
        @op_case(Affine("no bias"), ref=Affine())
        def test_wrong(op, gen):
            with fails("output differs"):
                op.check(gen((4, 5)))
    """
    assert_verified(run(source), 6, caught=2)


def test_the_gradients_of_parameters(run):
    source = """
        @op_case(Affine("detached", RAMP), ref=Affine())
        @op_case(Affine("detached", RAMP), ref=lambda x: x * RAMP)
        @op_case(Affine("detached", RAMP))
        def test_wrong(op, gen):
            op.check_grad(gen((4, 5)), no_grad="self.weight")
            with fails("the gradient of .*self.weight.* is wrong"):
                op.check_grad(gen((4, 5)))

        @op_case(Affine(weight=RAMP), ref=Affine())
        @op_case(Affine(weight=RAMP), ref=lambda x: x * RAMP)
        @op_case(Affine(weight=RAMP))
        def test_right(op, gen):
            op.check_grad(gen((4, 5)))
            op.check_grad(gen((4, 5)), no_grad=0)

        @op_case(frozen(Affine("detached")), ref=Affine())
        @op_case(Affine(), ref=frozen(Affine()))
        def test_frozen(op, gen):
            op.check_grad(gen((4, 5)))
    """
    assert_verified(run(source), 8, caught=3)


def test_a_function_against_a_module(run):
    source = """
        def kernel(x):
            return x * fw.arange(2, 7, dtype=x.dtype)

        @op_case(kernel, ref=Affine(weight=RAMP), backends=fw.__name__)
        def test_it(op, gen):
            op.check_grad(gen((4, 5)))
            with fails("output differs"):
                op.using(ref=Affine()).check(gen((4, 5)))

        @op_case(lambda x: x * np.float32(RAMP), ref=Affine(weight=RAMP), backends="numpy")
        def test_of_another_framework(op, gen):
            op.check(gen((4, 5)))
    """
    assert_verified(run(source), 2, caught=1)


def test_running_statistics(run):
    source = """
        @op_case(BatchNorm(5), ref=BatchNorm(5))
        @op_case(evaluating(BatchNorm(5)), ref=evaluating(BatchNorm(5)))
        def test_right(op, gen):
            op.check_grad(gen((6, 5)))

        @op_case(evaluating(BatchNorm(5)), ref=BatchNorm(5))
        def test_wrong(op, gen):
            with fails("output differs"):
                op.check(gen((6, 5)))
    """
    assert_verified(run(source), 3, caught=1)


def test_no_parameters_and_no_floating_input(run):
    source = """
        @op_case(fw.nn.Tanh(), ref=fw.nn.Tanh())
        @op_case(fw.nn.Tanh(), ref=np.tanh)
        def test_no_parameters(op, gen):
            op.check_grad(gen(9))
            with fails("output differs"):
                op.using(ref=fw.nn.Sigmoid()).check(gen(9))

        @op_case(fw.nn.Embedding(6, 3), ref=fw.nn.Embedding(6, 3))
        @op_case(fw.nn.Embedding(6, 3))
        def test_embedding(op):
            op.check_grad(np.array([0, 2, 2, 5]))

        @op_case(fw.nn.Embedding(6, 3), ref=fw.nn.Embedding(6, 3))
        def test_exploring_ids(op):
            op.explore(np.array([0, 2, 2, 5]), budget=10)
    """
    assert_verified(run(source), 5, caught=2)


def test_calling_and_exploring(run):
    source = """
        @op_case(Affine(weight=RAMP), dtypes="float32, float64")
        def test_call(op, gen):
            x = gen((4, 5))
            assert_close(op(x), x * RAMP.astype(x.dtype))

        @op_case(Affine(), ref=Affine())
        @op_case(Affine(weight=RAMP), ref=lambda x: x * RAMP)
        def test_right(op, gen):
            op.explore(gen((4, 5)), budget=12)

        @op_case(Affine("large"), ref=Affine())
        def test_wrong(op, gen):
            with fails("samples failed"):
                op.explore(gen((4, 5)), only="large")

        @op_case(Affine("detached"), ref=Affine())
        @op_case(Affine("detached", RAMP), ref=lambda x: x * RAMP)
        def test_wrong_gradient(op, gen):
            with fails("the gradient of .*self.weight.* is wrong"):
                op.explore(gen((4, 5)), only="gradients")
    """
    assert_verified(run(source), 7, caught=3)


def test_the_user_s_modules_are_left_as_they_were(run):
    source = """
        @op_case(kernel := fw.nn.Sequential(Affine(), BatchNorm(5)), dtypes="float64")
        def test_it(op, gen):
            ref = fw.nn.Sequential(Affine(), BatchNorm(5))

            def snapshot():
                states = (m.state_dict() for m in (kernel, ref))
                return [(t.dtype, t.tolist()) for state in states for t in state.values()]

            before = snapshot()
            op.using(ref=ref).check_grad(gen((6, 5)))
            assert snapshot() == before
            assert all(p.grad is None for m in (kernel, ref) for p in m.parameters())
            assert kernel[0].calls == ref[0].calls == 0
    """
    assert_verified(run(source), 1)


def test_parameters_that_do_not_match(run):
    found = run("""
        @op_case(Affine(), ref=Affine(weight=[1] * 4))
        def test_it(op, gen):
            op.check(gen((4, 5)))
    """)
    assert list(found.rows.values()) == ["bad reference float32"], found.text
    assert "Only the operator has: bias (5,), weight (5,)" in found.text
    assert "no verdict on the kernel" in found.text


def test_a_layer_in_a_static_program(project, paddle):
    project.write("""
        import paddle

        @op_case(paddle.nn.Linear(5, 3), ref=paddle.nn.Linear(5, 3))
        @op_case(paddle.nn.BatchNorm1D(5), ref=paddle.nn.BatchNorm1D(5))
        def test_it(op, gen):
            op.check_grad(gen((4, 5)))
            op(gen((4, 5)))

        pytestmark = op_case(modes="static", dtypes="float32", places="cpu")
    """)
    assert_verified(project.run(), 2)


def test_a_module_that_cannot_be_copied(run):
    found = run("""
        import threading

        (kernel := Affine()).lock = threading.Lock()

        @op_case(kernel)
        def test_it(op, gen):
            op.check_grad(gen((4, 5)))
    """)
    assert found.code == 1
    assert "checks work on a copy of a module, and copy.deepcopy raised" in found.text
