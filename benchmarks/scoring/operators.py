"""A reference and two example calls for each operator."""

from __future__ import annotations

from typing import Any

import numpy as np
from kernels import Operator, by_row, elementwise
from scipy import special


def cosine(x: Any, y: Any) -> Any:
    lengths = [np.maximum(np.sqrt((v * v).sum(-1)), 1e-3) for v in (x, y)]
    return (x * y).sum(-1) / (lengths[0] * lengths[1])


def instance_norm(x: Any) -> Any:
    centered = x - x.mean((1, 2), keepdims=True)
    return centered / np.sqrt((centered**2).mean((1, 2), keepdims=True) + 1e-4)


def huber(x: Any, y: Any) -> Any:
    distance = abs(x - y)
    return np.where(distance < 1, distance * distance / 2, distance - 0.5).mean()


def rotate(x: Any, y: Any, angle: Any) -> Any:
    return x * np.cos(angle) - y * np.sin(angle)


OPERATORS = {
    "bmm": Operator(np.matmul, ((2, 8, 1024), (2, 1024, 8)), ((2, 3, 16), (2, 16, 5))),
    "matvec": Operator(np.dot, ((64, 3000), (3000,)), ((5, 32), (32,)), span=(0, 1)),
    "total": Operator(np.sum, ((300, 200),), ((4, 64),)),
    "column_mean": by_row(lambda x: x.mean(0), (300, 64), span=(0, 1)),
    "l1_norm": by_row(lambda x: abs(x).sum(-1), (32, 1000)),
    "cosine": Operator(cosine, ((32, 512),) * 2, ((4, 64),) * 2),
    "instance_norm": Operator(instance_norm, ((8, 14, 14),), ((3, 5, 16),)),
    "softmax_3d": Operator(lambda x: special.softmax(x, axis=1), ((2, 20_000, 3),), ((2, 16, 5),)),
    "huber": Operator(huber, ((40, 500),) * 2, ((4, 64),) * 2, span=(-2, 2)),
    "cumprod": by_row(lambda x: x.cumprod(-1), (32, 12), span=(0.75, 1.25)),
    "diff": by_row(np.diff, (8, 500)),
    "min": by_row(lambda x: x.min(0), (100, 64)),
    "cummax": by_row(lambda x: np.maximum.accumulate(x, axis=-1), (16, 300)),
    "flip": by_row(lambda x: x[..., ::-1], (16, 300)),
    "leaky_relu": elementwise(lambda x: np.maximum(x, 0.01 * x)),
    "relu6": elementwise(lambda x: np.minimum(np.maximum(x, 0), 6), span=(-4, 8)),
    "softsign": elementwise(lambda x: x / (1 + abs(x))),
    "swiglu": elementwise(lambda gate, x: gate / (1 + np.exp(-gate)) * x, 2),
    "rotate": elementwise(rotate, 3),
    "asinh": elementwise(np.arcsinh),
    "atan": elementwise(np.arctan),
    "exp2": elementwise(np.exp2),
    "log": elementwise(np.log, span=(0.01, 4)),
    "cube": elementwise(lambda x: x**3),
    "trunc": elementwise(np.trunc),
    "copysign": elementwise(np.copysign, 2),
    "subtract": elementwise(np.subtract, 2),
    "decay": elementwise(
        lambda w, g: w - 0.25 * (g + 0.5 * w), 2, span=(-0.01, 0.01), options={"inplace": 0}
    ),
}
