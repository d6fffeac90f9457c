"""A first kernel, with nothing but NumPy installed."""

import numpy as np

from pytest_opverify import op_case


def softmax(x):  # your kernel
    exponentials = np.e ** (x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


@op_case(softmax, ref=lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), dtypes="floating")
def test_softmax(op, gen):
    op.check(gen((4, 100)))  # the reference gets the same values, as NumPy float64
