"""What a correct kernel of each dtype is assumed to do. `benchmarks/calibrate.py` tries these."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from pytest_opverify.core.dtypes import Array, DType, is_inexact, real_part, widened


@dataclass(frozen=True)
class Precision:
    digits: int
    """Binary digits of the intermediate results."""
    least_exponent: int
    """Below this power of two they are subnormal."""
    result_steps: float
    """The error of the last operation, in steps of `digits`."""
    inner: float
    """How far a trial moves an operand that does not fit, in roundoffs."""
    gradient_noise: float
    """The error of a gradient that is known only from differences, in roundoffs."""

    @property
    def is_half(self) -> bool:
        return self.digits < 24

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-self.digits

    def sum_error(self, terms: float) -> float:
        """The relative error of a sum whose roundings go either way."""
        return 1.5 * math.sqrt(max(terms - 1, 0)) * min(self.roundoff, 2.0**-24)


# A composite rounds after each step, and may take three where the reference takes one.
HALF = Precision(11, -14, result_steps=1.5, inner=2, gradient_noise=8)
# OpenCL, the loosest of the standards, allows 16 steps for pow and erf, and 4 for exp and sin.
SINGLE = Precision(24, -126, result_steps=16, inner=12, gradient_noise=64)


def precision_of(dtypes: Iterable[DType], reduced: bool = False) -> Precision:
    """For a kernel that touches all of `dtypes`: the coarsest one decides."""
    digits = min((digits_of(dtype) for dtype in dtypes if is_inexact(dtype)), default=53)
    if digits > SINGLE.digits:
        # The reference is no more exact than the kernel, so its last nine digits count for nothing.
        return dataclasses.replace(SINGLE, digits=44, least_exponent=-1022)
    if digits == SINGLE.digits:
        # TF32 has 11 digits, and some hardware cuts the others off instead of rounding.
        return dataclasses.replace(HALF, digits=10, least_exponent=-126) if reduced else SINGLE
    # No hardware computes in eight bits; it only stores in them.
    least = HALF.least_exponent if digits == HALF.digits else -126
    return dataclasses.replace(HALF, digits=max(digits, 8) - reduced, least_exponent=least)


def digits_of(dtype: DType) -> int:
    return int(limits_of(dtype).nmant) + 1


@functools.cache
def limits_of(dtype: DType) -> ml_dtypes.finfo:
    return ml_dtypes.finfo(real_part(dtype))


def has_wide_range(dtype: DType) -> bool:
    """That of float32 or more, in which subnormal numbers are too small to matter to most."""
    return bool(limits_of(dtype).maxexp >= 128)


def step_at(values: Array, digits: int, least_exponent: int) -> Array:
    sizes = np.abs(values).astype(np.float64, copy=False)
    exponents = np.where(sizes > 0, np.frexp(sizes)[1] - 1, least_exponent)
    return np.asarray(np.ldexp(1.0, np.maximum(exponents, least_exponent) + 1 - digits))


def power_below(values: Array) -> Array:
    """The largest power of two within each magnitude. Zero for a subnormal float64."""
    bits = values.astype(np.float64, copy=False).view(np.uint64)
    return (bits & np.uint64(0x7FF << 52)).view(np.float64)


def sample_of(array: Array) -> Array:
    """Flat, with some thousands of evenly spaced elements."""
    # An odd stride keeps clear of the powers of two that shapes are made of.
    stride = array.size // 8192 | 1
    return array.reshape(-1) if stride == 1 else np.asarray(array.flat[::stride])


def typical(array: Array) -> float:
    """The upper quartile of the finite magnitudes that are not zero; zero if there are none."""
    values = sample_of(array)
    sizes = np.abs(values.astype(widened(values.dtype), copy=False)).astype(np.float64, copy=False)
    sizes = sizes[(sizes > 0) & (sizes < np.inf)]
    rank = 3 * sizes.size // 4
    return float(np.partition(sizes, rank)[rank]) if sizes.size else 0.0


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
