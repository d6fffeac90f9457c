"""A reference and two example calls for each operator."""

from __future__ import annotations

from typing import Any

import numpy as np
from kernels import Operator, by_row, elementwise
from scipy import special


def softmax(x: Any) -> Any:
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def log_softmax(x: Any) -> Any:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def layer_norm(x: Any) -> Any:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def rms_norm(x: Any, gain: Any) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain


def attention(q: Any, k: Any, v: Any) -> Any:
    return softmax(q @ k.T / q.shape[-1] ** 0.5) @ v


def conv1d(x: Any, w: Any) -> Any:
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[-1], axis=-1)
    return np.einsum("ctk,ock->ot", windows, w)


def normalize(x: Any) -> Any:
    return x / np.maximum(np.sqrt((x * x).sum(-1, keepdims=True)), 1e-4)


def batch_norm(x: Any, gain: Any, bias: Any) -> Any:
    return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3) * gain + bias


def cross_entropy(logits: Any, target: Any) -> Any:
    return -(target * special.log_softmax(logits, axis=-1)).sum(-1)


def windows(x: Any, width: int) -> Any:
    return np.lib.stride_tricks.sliding_window_view(x, width, axis=-1)


OPERATORS = {
    "sum": by_row(lambda x: x.sum(-1), (4, 20_000)),
    "positive_sum": by_row(lambda x: x.sum(-1), (4, 20_000), span=(0, 1)),
    "matmul": Operator(np.matmul, ((8, 4096), (4096, 8)), ((4, 32), (32, 6))),
    "softmax": by_row(softmax, (2, 50_000), span=(-4, 4)),
    "layer_norm": by_row(layer_norm, (8, 768)),
    "gelu": elementwise(lambda x: 0.5 * x * (1 + special.erf(x / 2**0.5))),
    "relu": elementwise(lambda x: np.maximum(x, 0)),
    "exp": elementwise(np.exp),
    "floor_product": elementwise(lambda x, y: np.floor(x * y), 2),
    "mean": by_row(lambda x: x.mean(-1), (8, 8192), span=(0, 1)),
    "cumsum": by_row(lambda x: x.cumsum(-1), (2, 4096)),
    "dot": Operator(lambda x, y: (x * y).sum(-1), ((4, 8192),) * 2, ((4, 64),) * 2),
    "variance": by_row(lambda x: x.var(-1), (16, 512)),
    "norm": by_row(lambda x: np.linalg.norm(x, axis=-1), (8, 4096)),
    "logsumexp": by_row(lambda x: special.logsumexp(x, axis=-1), (8, 4096), span=(-4, 4)),
    "log_softmax": by_row(log_softmax, (4, 1000), span=(-4, 4)),
    "rms_norm": Operator(rms_norm, ((8, 1024), (1024,)), ((4, 64), (64,))),
    "attention": Operator(attention, ((16, 64), (512, 64), (512, 32)), ((4, 8), (6, 8), (6, 5))),
    "conv1d": Operator(conv1d, ((64, 70), (8, 64, 7)), ((2, 32), (4, 2, 3))),
    "max": by_row(lambda x: x.max(-1), (64, 100)),
    "transpose": by_row(lambda x: x.T, (64, 100)),
    "sigmoid": elementwise(special.expit),
    "silu": elementwise(lambda x: x * special.expit(x)),
    "tanh": elementwise(np.tanh),
    "softplus": elementwise(lambda x: np.logaddexp(x, 0)),
    "expm1": elementwise(np.expm1),
    "log1p": elementwise(np.log1p, span=(-0.5, 4)),
    "rsqrt": elementwise(lambda x: 1 / np.sqrt(x), span=(0.01, 4)),
    "round": elementwise(np.round),
    "clip": elementwise(lambda x: np.clip(x, -1, 2)),
    "hypot": elementwise(np.hypot, 2),
    "atan2": elementwise(np.arctan2, 2),
    "multiply": elementwise(np.multiply, 2),
    "squared_error": elementwise(lambda x, y: ((x - y) / 1024) ** 2, 2),
    "axpy": elementwise(lambda x, y: y + 0.5 * x, 2, options={"inplace": 1}),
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
