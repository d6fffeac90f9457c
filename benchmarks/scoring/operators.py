"""A reference and two example calls for each operator."""

from __future__ import annotations

from typing import Any

import numpy as np
from kernels import Operator, by_row, elementwise
from scipy import special


def normalize(x: Any) -> Any:
    return x / np.maximum(np.sqrt((x * x).sum(-1, keepdims=True)), 1e-4)


def batch_norm(x: Any, gain: Any, bias: Any) -> Any:
    return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3) * gain + bias


def cross_entropy(logits: Any, target: Any) -> Any:
    return -(target * special.log_softmax(logits, axis=-1)).sum(-1)


def windows(x: Any, width: int) -> Any:
    return np.lib.stride_tricks.sliding_window_view(x, width, axis=-1)


OPERATORS = {
    "linear": Operator(
        lambda x, w, b: x @ w.T + b, ((8, 2048), (16, 2048), (16,)), ((4, 32), (6, 32), (6,))
    ),
    "outer": Operator(np.outer, ((64,), (100,)), ((6,), (32,))),
    "column_sum": by_row(lambda x: x.sum(0), (5000, 8), span=(0, 1)),
    "prod": by_row(lambda x: x.prod(-1), (16, 16), span=(0.5, 1.5)),
    "std": by_row(lambda x: x.std(-1, ddof=1), (32, 200)),
    "mse": Operator(lambda x, y: ((x - y) ** 2).mean(), ((50, 1000),) * 2, ((4, 64),) * 2),
    "normalize": by_row(normalize, (8, 4000)),
    "batch_norm": Operator(batch_norm, ((256, 32), (32,), (32,)), ((16, 24), (24,), (24,))),
    "softmin": by_row(lambda x: special.softmax(-x, axis=0), (30_000, 2)),
    "cross_entropy": Operator(cross_entropy, ((16, 1000),) * 2, ((4, 64),) * 2, span=(0, 1)),
    "logcumsumexp": by_row(lambda x: np.logaddexp.accumulate(x, axis=-1), (4, 1000)),
    "avg_pool": by_row(lambda x: windows(x, 3).mean(-1), (8, 500)),
    "max_pool": by_row(lambda x: windows(x, 3).max(-1), (8, 500)),
    "sort": by_row(np.sort, (8, 500)),
    "tril": by_row(np.tril, (60, 70)),
    "elu": elementwise(lambda x: np.where(x > 0, x, np.exp(np.minimum(x, 0)) - 1)),
    "mish": elementwise(lambda x: x * np.tanh(np.logaddexp(x, 0))),
    "log_sigmoid": elementwise(special.log_expit),
    "hardswish": elementwise(lambda x: x * np.clip(x + 3, 0, 6) / 6),
    "erf": elementwise(special.erf),
    "sinh": elementwise(np.sinh),
    "cos": elementwise(np.cos),
    "log2": elementwise(np.log2, span=(0.01, 4)),
    "ceil": elementwise(np.ceil),
    "sign": elementwise(np.sign),
    "divide": elementwise(np.divide, 2, span=(0.25, 4)),
    "maximum": elementwise(np.maximum, 2),
    "logaddexp": elementwise(np.logaddexp, 2),
    "moving_average": elementwise(
        lambda m, g: 0.875 * m + 0.125 * g * g, 2, span=(0, 0.01), options={"inplace": 0}
    ),
}
