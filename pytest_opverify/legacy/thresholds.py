"""The tolerances of Paddle's OpTest, with which the old tests were tuned."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pytest_opverify.checks.compare import Finding, compare
from pytest_opverify.checks.pairing import Pair
from pytest_opverify.core.agreement import Match, constant_in
from pytest_opverify.core.dtypes import Array, DType, widened
from pytest_opverify.core.tolerance import Tolerance

# The least that OpTest allows, whatever the test asks for.
_LEAST = {"bfloat16": Tolerance(1e-2, 1e-2), "float16": Tolerance(1e-3, 1e-3)}
_LEAST_RTOL = 1e-5
_BFLOAT16_BITS_ATOL = 0.03

# In float64 OpTest overrides the test's tolerance, except for the operators of its white lists.
_DOUBLE_RATE, _DOUBLE_STEP = 1e-7, 1e-5
_ROUGH_OUTPUTS = ("adam", "bilinear_interp", "bilinear_interp_v2", "matmul_v2")
_ROUGH_GRADIENTS = """
    affine_channel bilateral_slice bilinear_interp bilinear_interp_v2 bilinear_tensor_product
    cholesky_solve conv2d conv3d cross_entropy cudnn_lstm depthwise_conv2d_transpose dropout
    grid_sampler group_norm gru gru_unit index_select inverse kldiv_loss lgamma lstm lstmp
    matmul_v2 matrix_power max_pool2d_with_index max_pool3d_with_index norm pool3d qr reduce_prod
    rnn roi_align selu sigmoid_cross_entropy_with_logits soft_relu softmax
    softmax_with_cross_entropy solve sparse_attention spp svd take_along_axis
    teacher_student_sigmoid_loss unpool yolov3_loss
"""


def wide_pair(name: str, actual: Array, expected: Array) -> Pair:
    """As plain numbers, which is all that the old harness compares."""
    wide = np.result_type(widened(actual.dtype), widened(expected.dtype), np.float64)
    is_scalar = actual.size == expected.size == 1
    expected = expected.reshape(actual.shape) if is_scalar else expected
    return Pair(name, actual.astype(wide), expected.astype(wide))


def output_tolerance(
    operator: str, dtype: DType, actual: Array, expected: Array, stated: Tolerance
) -> Tolerance:
    """`dtype` is that of the test as a whole."""
    none = Tolerance(_LEAST_RTOL, 0)
    is_exact = dtype == np.float64 and operator not in _ROUGH_OUTPUTS
    least = (_LEAST.get(own.name, none).atol for own in (dtype, actual.dtype))
    atol = max(0 if is_exact else stated.atol, *least)
    if actual.dtype.name == expected.dtype.name == "bfloat16":
        atol = max(atol, _BFLOAT16_BITS_ATOL)
    return Tolerance(max(stated.rtol, _LEAST.get(actual.dtype.name, none).rtol), atol)


@dataclass(frozen=True)
class GradientRule:
    """How far a gradient may be off: by `rate` times its size, or else by a fixed amount."""

    dtype: DType
    rate: float
    step: float = 0.005
    atol: float = 1e-5
    is_fine: bool = False

    def for_operator(self, operator: str) -> GradientRule:
        if self.dtype == np.float64 and operator not in _ROUGH_GRADIENTS.split():
            return GradientRule(self.dtype, _DOUBLE_RATE, _DOUBLE_STEP, is_fine=True)
        least = _LEAST.get(self.dtype.name, Tolerance(0, 0))
        rate, atol = max(self.rate, least.rtol), max(self.atol, least.atol)
        return GradientRule(self.dtype, rate, self.step, atol)

    def _bounds(self, sizes: Array) -> Array:
        if self.dtype.name == "bfloat16":
            return np.asarray(self.atol + self.rate * sizes)
        if self.is_fine:
            steps = [sizes < 1e-10, sizes <= 1e-8, sizes <= 1e-6]
            return np.asarray(self.rate * np.select(steps, [1e-3, sizes * 1e4, sizes * 1e2], sizes))
        return np.asarray(self.rate * np.where(sizes < 1e-3, 1, sizes))

    def compare(self, name: str, actual: Array, expected: Array) -> list[Finding]:
        is_single = actual.dtype == expected.dtype == np.float32
        pair = wide_pair(name, actual, expected)
        actual, expected = pair.actual, pair.expected
        if actual.shape != expected.shape:
            return list(compare(pair, None))
        sizes = np.abs(expected)
        bounds = self._bounds(sizes)
        with np.errstate(all="ignore"):
            # What is left after this is off by more than `rate` too.
            excused = np.where(np.abs(actual - expected) <= bounds, expected, actual)
        if is_single:  # For a message in the dtype's own digits.
            excused, expected = excused.astype(np.float32), expected.astype(np.float32)
        findings = compare(Pair(name, excused, expected), Tolerance(self.rate, 0))
        constant = constant_in(actual, bool((sizes <= bounds).all()))
        return [Match(0, f.size, constant) if isinstance(f, Match) else f for f in findings]
