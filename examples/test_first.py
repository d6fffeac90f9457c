"""A first kernel, with nothing but NumPy installed."""

import numpy as np
import pytest

from pytest_opverify import op_case


def softmax(x, axis):
    """The kernel under test. `x` is an array of NumPy, CuPy or dpnp, in the case's dtype."""
    exponentials = np.e ** (x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def softmax_reference(x, axis):
    """The definition: it gets the same values, as float64."""
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@op_case(softmax, ref=softmax_reference, dtypes="floating")
@pytest.mark.parametrize("axis", [0, -1])
def test_softmax(op, gen, axis):
    op.check(gen((4, 100)), axis=axis)
