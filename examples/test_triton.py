"""A Triton kernel: on the GPU, or without one on the CPU under Triton's interpreter."""

import os

import numpy as np
import pytest

from pytest_opverify import op_case

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def softmax_kernel(source, target, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(source + offsets, mask=inside, other=-float("inf")).to(tl.float32)
    exponentials = tl.exp(row - tl.max(row, axis=0))
    tl.store(target + offsets, exponentials / tl.sum(exponentials, axis=0), mask=inside)


def triton_softmax(x):
    out = torch.empty_like(x)
    rows, width = x.shape
    softmax_kernel[(rows,)](x, out, width, BLOCK=triton.next_power_of_2(width))
    return out


# The interpreter computes on the host whatever the tensors' device, so its cases must say `cpu`.
# Its bfloat16 is wrong.
@op_case(
    triton_softmax,
    ref=lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    backends="torch",
    places="cpu" if INTERPRETED else "gpu",
    dtypes="float16, float32" if INTERPRETED else "float16, bfloat16, float32",
)
@pytest.mark.parametrize("width", [1, 128, 1000])
def test_softmax(op, gen, width):
    op.check(gen((4, width)))
