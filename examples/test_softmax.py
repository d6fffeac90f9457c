"""A torch operator with a backward of its own: values, gradient and edge cases."""

import numpy as np
import pytest

from pytest_opverify import op_case

torch = pytest.importorskip("torch")


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(context, x, dim):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        y = (wide - wide.amax(dim, keepdim=True)).exp()
        y = (y / y.sum(dim, keepdim=True)).to(x.dtype)
        context.save_for_backward(y)
        context.dim = dim
        return y

    @staticmethod
    def backward(context, grad):
        (y,) = context.saved_tensors
        return y * (grad - (grad * y).sum(context.dim, keepdim=True)), None


def my_softmax(x, dim):
    return Softmax.apply(x, dim)


def softmax_reference(x, dim):
    exponentials = np.exp(x - x.max(dim, keepdims=True))
    return exponentials / exponentials.sum(dim, keepdims=True)


@op_case(my_softmax, ref=softmax_reference, backends="torch", dtypes="floating")
def test_softmax(op, gen):
    op.check(gen((8, 50_000)), dim=-1)
    op.check_grad(gen((3, 11)), dim=-1)
    op.explore(gen((4, 64)), dim=-1)
