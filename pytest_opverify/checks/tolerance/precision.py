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
    accumulator: float
    """The epsilon of the type in which sums are kept."""
    result_steps: float
    """The error of the last operation, in steps of `digits`."""
    inner_steps: float
    """The error of each earlier operation."""
    input_noise: float
    """The change to the inputs that another order of operations amounts to, in roundoffs."""
    floor: float
    """Roundoffs at the size of typical values, which `1 + erf(x)` loses however small it is."""
    gradient_noise: float
    """The error of a gradient, in roundoffs of its own and its neighbours' size."""
    mean_share: float = 1
    """The root mean square of the shares of their bounds that an output's elements may use."""
    sum_growth: float = 0.75
    """A sum of n terms, taken one by one, is off by at most this times sqrt(n) epsilons."""

    def sum_error(self, terms: float) -> float:
        """The relative error of a sum whose roundings go either way."""
        return self.sum_growth * math.sqrt(max(terms - 1, 0)) * self.accumulator

    def drift(self, terms: float) -> float:
        """The relative error of a sum whose roundings all go the same way."""
        return terms * self.accumulator / 4

    def noise(self, sum_error: float) -> float:
        """The relative change to the inputs that the kernel's roundings may amount to."""
        return self.input_noise * self.roundoff + sum_error

    def floor_at(self, output_size: float, input_size: float) -> float:
        """The error that any element may have, given the typical sizes."""
        return self.floor * self.roundoff * min(output_size, input_size or output_size)

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-self.digits

    def step(self, values: Array, least_exponent: int = -1022) -> Array:
        """The distance between neighbouring numbers at each of `values`."""
        return step_at(values, self.digits, least_exponent)


# A composite rounds after each step, and may take three where the reference takes one.
HALF = Precision(
    11,
    2.0**-23,
    result_steps=1.5,
    inner_steps=0.75,
    input_noise=2,
    floor=1,
    gradient_noise=8,
    mean_share=0.35,
)
# OpenCL, the loosest of the standards, allows 16 steps for pow and erf, and 4 for exp and sin.
SINGLE = Precision(
    24, 2.0**-23, result_steps=16, inner_steps=4, input_noise=8, floor=32, gradient_noise=64
)
# The reference is no more exact than the kernel here, so its last nine digits count for nothing.
DOUBLE = dataclasses.replace(SINGLE, digits=44, accumulator=2.0**-43)

_BFLOAT16_DIGITS = 8
# TF32 has 11 digits, and some hardware cuts the others off instead of rounding.
_TF32_DIGITS = 10


def precision_of(dtypes: Iterable[DType], reduced: bool = False) -> Precision:
    """For a kernel that touches all of `dtypes`: the coarsest one decides."""
    digits = min((digits_of(dtype) for dtype in dtypes if is_inexact(dtype)), default=53)
    if digits > SINGLE.digits:
        return DOUBLE
    if digits == SINGLE.digits:
        return dataclasses.replace(HALF, digits=_TF32_DIGITS) if reduced else SINGLE
    # No hardware computes in eight bits; it only stores in them.
    return dataclasses.replace(HALF, digits=max(digits, _BFLOAT16_DIGITS) - reduced)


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
