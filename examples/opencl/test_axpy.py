"""A hand-written OpenCL kernel, on the backend in conftest.py."""

import numpy as np
import pytest

from pytest_opverify import op_case

SOURCE = """
#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif
kernel void axpy(int a, global const T *x, global const T *y, global T *out) {
    size_t i = get_global_id(0);
    out[i] = a * x[i] + y[i];
}
"""
C_TYPES = {"i4": "int", "i8": "long", "f2": "half", "f4": "float", "f8": "double"}


def axpy(x, y, a):
    import pyopencl as cl

    program = cl.Program(x.context, SOURCE).build(f"-DT={C_TYPES[x.dtype.str[1:]]}")
    out = cl.array.empty_like(x)
    program.axpy(x.queue, (x.size,), None, np.int32(a), x.data, y.data, out.data)
    return out


@op_case(axpy, ref=lambda x, y, a: a * x + y, backends="pyopencl", places="opencl", dtypes="all")
@pytest.mark.parametrize("size", [1, 1000])
def test_axpy(op, gen, size):
    op.check(gen(size), gen(size), a=2)
