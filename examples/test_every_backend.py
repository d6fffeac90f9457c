"""One test function for every framework."""

import numpy as np

from pytest_opverify import op_case

MATMUL = dict.fromkeys(["numpy", "paddle", "torch", "jax"], "matmul") | {"onnxruntime": "MatMul"}


@op_case("tanh", ref=np.tanh, dtypes="float32, float64")
def test_tanh(op, gen):
    """By name, on each installed backend that has it."""
    op.check(gen((3, 50)))


@op_case(MATMUL, ref=np.matmul, dtypes="float32")
def test_matmul(op, gen):
    """With a spelling for each backend. TF32 is off, so this holds on a GPU too."""
    op.check(gen((64, 64)), gen((64, 64)))


@op_case(
    lambda x, y: x * y - x,
    ref=lambda x, y: x * (y - 1),
    backends="numpy, paddle, torch, jax",
    modes="all",
    dtypes="float32",
)
def test_expression(op, gen):
    """A function of your own gets each framework's tensors, also traced and compiled."""
    op.check(gen(100), gen(100))
