"""How far an element of a correct gradient may lie from the true one."""

from __future__ import annotations

import numpy as np

from pytest_opverify.checks.precision import Precision, has_wide_range, limits_of
from pytest_opverify.core.dtypes import Array, DType

# Differences in float64 are good to about this.
_FINEST = 2.0**-30


def element_bounds(
    values: Array, floor: Array | float, dtype: DType, precision: Precision, sum_error: float
) -> Array:
    """Relative to `floor` for small values, since most backward formulas subtract like terms."""
    relative = max(precision.gradient_noise * precision.roundoff, _FINEST) + sum_error
    limits = limits_of(dtype)
    sizes = np.abs(values)
    # A type of eight bits adds its own rounding to that of the computation.
    stored = sizes * float(limits.eps) / 2 if dtype.itemsize == 1 else 0
    underflow = float(
        limits.smallest_normal if has_wide_range(dtype) else 4 * limits.smallest_subnormal
    )
    return np.asarray(relative * np.maximum(sizes, floor) + stored + underflow)
