"""NumPy's names, which also stand for those of CuPy and dpnp."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytest_opverify.catalog.spelling import Difference, Function, Spelling, having


def _unique(*extras: str) -> Spelling:
    wanted = {f"return_{extra}": True for extra in extras}
    return Spelling("unique", having(equal_nan=False, **wanted))


def _put_along_axis(put: Function, x: Any, index: Any, values: Any, axis: int) -> Any:
    result = x.copy()
    put(result, index, values, axis)
    return result


def _summed_in_half(x: Any, axis: int) -> Any:
    totals = np.moveaxis(x, axis, 0).copy()
    for position in range(1, len(totals)):
        totals[position] = (totals[position - 1] + totals[position]).astype(np.float16)
    return np.moveaxis(totals, 0, axis)


_HALF_SCAN = Difference(
    "each partial sum is rounded to float16",
    "`dtype` in help(numpy.cumsum)",
    ref=_summed_in_half,
    rtol=0,
    atol=0,
    dtypes="float16",
)
_HALF_SUM = Difference(
    "across memory, each partial sum is rounded to float16",
    "the notes in help(numpy.sum)",
    skip="transposed, stride-0",
    dtypes="float16",
)

SPELLINGS = {
    **{name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "atan2": "arctan2",
    "pow": "power",
    "pow_scalar": "power",
    "round": "rint",
    "bitwise_invert": "invert",
    "bitwise_left_shift": "left_shift",
    "bitwise_right_shift": "right_shift",
    "clip": Spelling("clip", lambda f, x, min, max: f(x, min, max)),
    **{name: Spelling(name, differs=_HALF_SUM) for name in ("sum", "nansum", "nanmean", "einsum")},
    "cumsum": Spelling("cumsum", differs=_HALF_SCAN),
    "vector_norm": "linalg.norm",
    "argsort": Spelling("argsort", having(kind="stable")),
    "unique_values": _unique(),
    "unique_counts": _unique("counts"),
    "unique_inverse": _unique("inverse"),
    "unique_all": _unique("index", "inverse", "counts"),
    "broadcast_to": Spelling("broadcast_to", lambda f, x, copies: f(x, (copies, *x.shape[:-1], 5))),
    "concat": "concatenate",
    "reshape": Spelling("reshape", lambda f, x, shape: f(x, shape)),
    "permute_dims": "transpose",
    "put_along_axis": Spelling("put_along_axis", _put_along_axis),
    "bmm": "matmul",
    "assign": "copy",
    **{name: name for name in ("heaviside", "angle", "bincount", "diag")},
    **{name: f"fft.{name}" for name in ("fft", "ifft", "fft2", "rfft", "rfft2", "irfft")},
    **{name: f"linalg.{name}" for name in ("cholesky", "det", "inv", "solve", "pinv", "eigvalsh")},
    "meshgrid": Spelling("meshgrid", having(indexing="ij")),
}
