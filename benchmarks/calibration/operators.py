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
}
