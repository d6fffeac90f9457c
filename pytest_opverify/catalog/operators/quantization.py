"""Quantization to eight bits. The levels are held in the floating dtype, as in training.

A peak is the magnitude that the highest level stands for. Gradients are estimates, and not checked.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pytest_opverify.catalog.declaration import (
    Call,
    Operator,
    X,
    sized,
)
from pytest_opverify.core.dtypes import Array

_TOP = 127


def _levels(x: Array, peak: Array) -> Any:
    """A half is rounded away from zero."""
    scaled = np.clip(x, -peak, peak) / peak * _TOP
    return np.sign(scaled) * np.floor(np.abs(scaled) + 0.5)


def _by_peak(x: Array, axis: int | None, restores: bool) -> Any:
    peak = np.abs(x).max(axis, keepdims=True)
    return _levels(x, peak) * (peak / _TOP if restores else 1), peak.ravel()


def _by_average(x: Array, total: Array, count: Array, rate: float, restores: bool) -> Any:
    total, count = rate * total + np.abs(x).max(), rate * count + 1
    peak = total / count
    return _levels(x, peak) * (peak / _TOP if restores else 1), peak, total, count


def _quantizer(
    name: str, ref: Callable[..., Any], *more: Any, x: dict[str, Any] | None = None, **bound: Any
) -> Operator:
    return sized(
        name,
        functools.partial(ref, **bound),
        lambda n: Call(X(3, n + 8, **x or {}), *more),
        smooth=False,
    )


def _restored(levels: Array, peak: Array) -> Any:
    return levels * peak[:, None] / _TOP


_WHOLE = {"low": -_TOP, "high": _TOP, "then": lambda x: np.round(x.astype(float))}
_STEPS = X(3, low=0.005, high=0.02)
_AVERAGE = (X(1, low=0.5, high=1), X(1, low=1, high=2), 0.875)

QUANTIZATION = [
    _quantizer(
        "quantize_per_channel_linear",
        lambda x, step: np.clip(np.rint(x / step[:, None]), -_TOP - 1, _TOP),
        _STEPS,
    ),
    _quantizer(
        "dequantize_per_channel_linear", lambda x, step: x * step[:, None], _STEPS, x=_WHOLE
    ),
    _quantizer("fake_quantize_abs_max", _by_peak, axis=None, restores=False),
    _quantizer("fake_quantize_dequantize_abs_max", _by_peak, axis=None, restores=True),
    _quantizer("fake_channel_wise_quantize_abs_max", _by_peak, axis=1, restores=False),
    _quantizer("fake_channel_wise_quantize_dequantize_abs_max", _by_peak, axis=1, restores=True),
    _quantizer("fake_quantize_moving_average_abs_max", _by_average, *_AVERAGE, restores=False),
    _quantizer(
        "fake_quantize_dequantize_moving_average_abs_max", _by_average, *_AVERAGE, restores=True
    ),
    _quantizer("fake_dequantize_max_abs", _restored, X(1, low=0.5), x=_WHOLE),
    _quantizer("fake_channel_wise_dequantize_max_abs", _restored, X(3, low=0.5), x=_WHOLE),
]
