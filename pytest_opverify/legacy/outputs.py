"""`check_output`: the old harness's tolerances and verdict, and what it overlooks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_opverify.checks.accuracy import measure
from pytest_opverify.checks.compare import Finding, FormMismatch, Pair, compare
from pytest_opverify.checks.failure import explain, require_agreement
from pytest_opverify.checks.tolerance.precision import limits_of
from pytest_opverify.core.arrays import same_bits
from pytest_opverify.core.dtypes import Array, DType, is_half, is_inexact, widened
from pytest_opverify.core.evidence import Match, constant_in
from pytest_opverify.core.tolerance import Tolerance
from pytest_opverify.legacy.call import BFLOAT16, Call, as_paddle_holds
from pytest_opverify.legacy.ledger import OpTestRun
from pytest_opverify.legacy.routes import Output, results
from pytest_opverify.legacy.switches import Switches, taking

__tracebackhide__ = True


# The least that OpTest allows, whatever the test asks for.
_LEAST = {"bfloat16": Tolerance(1e-2, 1e-2), "float16": Tolerance(1e-3, 1e-3)}
_LEAST_RTOL = 1e-5
_BFLOAT16_BITS_ATOL = 0.03

# In float64 OpTest overrides the test's tolerance, except for the operators of its white lists.
_DOUBLE_RATE, _DOUBLE_STEP = 1e-7, 1e-5
_ROUGH_OUTPUTS = ("adam", "bilinear_interp", "bilinear_interp_v2", "layer_norm", "matmul_v2")
_ROUGH_GRADIENTS = """
    affine_channel bilateral_slice bilinear_interp bilinear_interp_v2 bilinear_tensor_product
    cholesky_solve conv2d conv3d cross_entropy cudnn_lstm cumprod depthwise_conv2d_transpose dropout
    fractional_max_pool2d fractional_max_pool3d grid_sampler group_norm gru gru_unit index_select
    inverse kldiv_loss layer_norm lgamma lp_pool2d lstm lstmp matmul_v2 matrix_power
    max_pool2d_with_index max_pool3d_with_index norm pool3d qr reduce_prod rnn roi_align selu
    sigmoid_cross_entropy_with_logits soft_relu softmax softmax_with_cross_entropy solve
    sparse_attention spp svd svdvals take_along_axis teacher_student_sigmoid_loss unpool yolov3_loss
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


@dataclass(frozen=True)
class OutputCheck:
    call: Call
    switches: Switches
    names: Sequence[str]
    tolerance: Callable[[Array, Array], Tolerance]
    """For an output and its expected value."""
    broadcasts: bool = False

    def __call__(self, entry: OpTestRun) -> dict[str, Output]:
        """What the first route gave."""
        first: dict[str, Output] = {}
        for route in self.switches.routes(entry) if self.names else ():
            with taking(route, entry):
                found = route.run(self.call, entry.place, self.names)
                for name, output in found.items():
                    if not _is_same(output, first.get(name)):
                        self._check(name, output, entry)
            if not found:
                entry.routes.discard(route.name)
                entry.unhonoured.add("python_api: python_out_sig names none of the outputs")
            first = first or found
        if not self.names:
            entry.gap = ("uncompared", "nothing was compared: self.outputs has no output to check")
        return first

    def _check(self, name: str, output: Output, entry: OpTestRun) -> None:
        outputs = self.call.outputs
        if output.array is None and not outputs.values[name].size:
            entry.overlook(f"the operator has not written its output {name!r}.")
            return
        actual, lod = output.written(self.call, name), output.lod
        findings, overlooked = self._compare(name, actual, outputs.values[name], entry)
        has_half = self.call.halves or is_half(actual.dtype)
        if has_half and explain(findings):
            findings = self._against_float32(name, actual, findings, entry)
        if lod is not None and lod != (due := outputs.lods.get(name, lod)):
            findings.append(FormMismatch(name, f"has the sequence lengths {lod}, expected {due}"))
        entry.agreed(require_agreement(findings, entry.case.title))
        measure(entry, actual, outputs.values[name])
        for problem in overlooked:
            entry.overlook(problem)

    def _compare(
        self, name: str, actual: Array, expected: Array, entry: OpTestRun
    ) -> tuple[list[Finding], list[str]]:
        """Also what is amiss, should the old rules find nothing."""
        stated = entry.case.oracle.tolerance
        tolerance = stated if isinstance(stated, Tolerance) else self.tolerance(actual, expected)
        overlooked = []
        if actual.shape != expected.shape and self._lines_up(actual, expected):
            shapes = f"It has {actual.shape}, expected {expected.shape}."
            overlooked.append(f"{name} has another shape than its expected value.\n{shapes}")
            if actual.size == expected.size:
                expected = expected.reshape(actual.shape)
            actual, expected = np.broadcast_arrays(actual, expected)
        # NumPy has no bfloat16, so the harness takes a wider expected value for one.
        is_bfloat16 = actual.dtype == BFLOAT16 and expected.dtype.kind == "f"
        if actual.dtype != expected.dtype and not is_bfloat16:
            dtypes = f"It has {actual.dtype}, expected {expected.dtype}."
            overlooked.append(f"{name} has another dtype than its expected value.\n{dtypes}")
        if is_inexact(actual.dtype):
            is_alike = actual.dtype == expected.dtype
            pair = Pair(name, actual, expected) if is_alike else wide_pair(name, actual, expected)
            return list(compare(pair, tolerance)), overlooked
        expected = as_paddle_holds(expected)
        findings = _as_integers(name, actual, expected)
        # The old harness gives integers both tolerances. Only `atol` can be meant.
        if explain(findings):
            loosely = list(compare(wide_pair(name, actual, expected), Tolerance(0, tolerance.atol)))
            if not explain(loosely):
                problem = f"{name} holds integers that are only close.\n{explain(findings)}"
                return loosely, [*overlooked, problem]
        return findings, overlooked

    def _lines_up(self, actual: Array, expected: Array) -> bool:
        """A scalar once had the shape (1,), and `allclose` does not tell empty arrays apart."""
        if actual.size == expected.size <= 1:
            return True
        with contextlib.suppress(ValueError):
            return self.broadcasts and 0 not in np.broadcast_shapes(actual.shape, expected.shape)
        return False

    def _against_float32(
        self, name: str, actual: Array, findings: list[Finding], entry: OpTestRun
    ) -> list[Finding]:
        """OpTest holds a half type to the operator in float32, and never reads `self.outputs`."""
        try:
            with entry.place._unwatched():
                wide, cpu = self.call.in_float32(), entry.place._cpu()
                (single,) = results(self.switches.witness, wide, cpu, [name])
        except (RuntimeError, ValueError):
            return findings
        second, _ = self._compare(name, actual, single, entry)
        if explain(second):
            return findings
        entry.overlook(
            f"{name} differs from its expected value, and agrees only with the operator in "
            f"float32 on the CPU. Correct self.outputs.\n{explain(findings)}"
        )
        if entry.place.kind == "cpu" and not self.call.halves:
            entry.gap = ("uncompared", f"{name} agrees with nothing but a second run")
        elif entry.place.kind == "cpu":
            entry.doubts.add("the operator agrees only with itself in float32")
        return second


def _is_same(output: Output, judged: Output | None) -> bool:
    if judged is None or judged.array is None or output.array is None:
        return False
    return same_bits(output.array, judged.array) and output.lod in (None, judged.lod)


def _as_integers(name: str, actual: Array, expected: Array) -> list[Finding]:
    """Exactly, or as exactly as a floating dtype of the expected values holds them."""
    if is_inexact(expected.dtype):
        steps = Tolerance(float(limits_of(expected.dtype).eps), 0)
        return list(compare(wide_pair(name, actual, expected), steps))
    fitted = expected.astype(actual.dtype)
    is_same = fitted.tolist() == expected.tolist() if actual.dtype != expected.dtype else True
    pair = Pair(name, actual, fitted) if is_same else wide_pair(name, actual, expected)
    return list(compare(pair, Tolerance(0, 0)))
