"""A kernel in C and its hand-written gradient, with no framework: see rows.c."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from pytest_opverify import op_case

if not shutil.which("cc"):
    pytest.skip("a C compiler (cc) is not installed", allow_module_level=True)

with tempfile.TemporaryDirectory() as folder:
    source, built = Path(__file__).with_name("rows.c"), f"{folder}/librows.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", built, "-lm"], check=True)
    library = ctypes.CDLL(built)

SIZE, FLOATS = ctypes.c_size_t, np.ctypeslib.ndpointer(np.float32, flags="C")
library.row_softmax.argtypes = [SIZE, SIZE, FLOATS, FLOATS]
library.row_softmax_grad.argtypes = [SIZE, SIZE, FLOATS, FLOATS, FLOATS]
library.row_softmax.restype = library.row_softmax_grad.restype = None


def dense(array):
    """The checks also send transposed, sliced and broadcast views."""
    return np.require(array, requirements="C")


def row_softmax(x):
    y = np.empty(x.shape, x.dtype)
    library.row_softmax(*x.shape, dense(x), y)
    return y


def row_softmax_grad(grad, x):
    dx = np.empty(x.shape, x.dtype)
    library.row_softmax_grad(*x.shape, row_softmax(x), dense(grad), dx)
    return dx


def reference(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


# C's `float`, in host memory.
@op_case(row_softmax, ref=reference, dtypes="float32", places="cpu")
def test_row_softmax(op, gen):
    op.check(gen((4, 1000)))
    op.check_grad(gen((3, 11)), backward=row_softmax_grad)
    op.explore(gen((4, 64)))
