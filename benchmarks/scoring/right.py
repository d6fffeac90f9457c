"""Kernels that are model-labelled as right: the frameworks' own, and other orders of summing."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
import paddle
import torch
from kernels import Kernel, in_float32, in_lanes, one_by_one, real_kernels, rows

from scoring import operators

F, P = torch.nn.functional, paddle.nn.functional

TORCH = {
    "linear": F.linear,
    "outer": torch.outer,
    "column_sum": lambda x: x.sum(0),
    "prod": lambda x: x.prod(-1),
    "std": lambda x: x.std(-1),
    "mse": F.mse_loss,
    "normalize": lambda x: F.normalize(x, dim=-1, eps=1e-4),
    "batch_norm": lambda x, gain, bias: torch.batch_norm(
        x, gain, bias, None, None, True, 0, 1e-3, False
    ),
    "softmin": lambda x: F.softmin(x, 0),
    "cross_entropy": lambda x, target: F.cross_entropy(x, target, reduction="none"),
    "logcumsumexp": lambda x: x.logcumsumexp(-1),
    "avg_pool": lambda x: F.avg_pool1d(x[:, None], 3, 1)[:, 0],
    "max_pool": lambda x: F.max_pool1d(x[:, None], 3, 1)[:, 0],
    "sort": lambda x: x.sort().values,
    "tril": torch.tril,
    "elu": F.elu,
    "mish": F.mish,
    "log_sigmoid": F.logsigmoid,
    "hardswish": F.hardswish,
    "erf": torch.erf,
    "sinh": torch.sinh,
    "cos": torch.cos,
    "log2": torch.log2,
    "ceil": torch.ceil,
    "sign": torch.sign,
    "divide": torch.div,
    "maximum": torch.maximum,
    "logaddexp": torch.logaddexp,
    "moving_average": lambda m, g: m.mul_(0.875).addcmul_(g, g, value=0.125),
}
JAX = {
    "linear": lambda x, w, b: x @ w.T + b,
    "outer": jnp.outer,
    "column_sum": lambda x: x.sum(0),
    "prod": lambda x: x.prod(-1),
    "std": lambda x: x.std(-1, ddof=1),
    "mse": lambda x, y: jnp.mean((x - y) ** 2),
    "softmin": lambda x: jax.nn.softmax(-x, 0),
    "cross_entropy": lambda x, target: -(target * jax.nn.log_softmax(x)).sum(-1),
    "sort": jnp.sort,
    "tril": jnp.tril,
    "elu": jax.nn.elu,
    "mish": jax.nn.mish,
    "log_sigmoid": jax.nn.log_sigmoid,
    "hardswish": jax.nn.hard_swish,
    "erf": jax.lax.erf,
    "sinh": jnp.sinh,
    "cos": jnp.cos,
    "log2": jnp.log2,
    "ceil": jnp.ceil,
    "sign": jnp.sign,
    "divide": jnp.divide,
    "maximum": jnp.maximum,
    "logaddexp": jnp.logaddexp,
}
PADDLE = {
    "linear": lambda x, w, b: P.linear(x, w.T, b),
    "outer": paddle.outer,
    "column_sum": lambda x: x.sum(0),
    "prod": lambda x: x.prod(-1),
    "std": lambda x: x.std(-1),
    "mse": P.mse_loss,
    "normalize": lambda x: P.normalize(x, axis=-1, epsilon=1e-4),
    "softmin": lambda x: P.softmax(-x, 0),
    "logcumsumexp": lambda x: paddle.logcumsumexp(x, -1),
    "avg_pool": lambda x: P.avg_pool1d(x[:, None], 3, 1)[:, 0],
    "sort": paddle.sort,
    "tril": paddle.tril,
    "elu": P.elu,
    "mish": P.mish,
    "log_sigmoid": P.log_sigmoid,
    "hardswish": P.hardswish,
    "erf": paddle.erf,
    "sinh": paddle.sinh,
    "cos": paddle.cos,
    "log2": paddle.log2,
    "ceil": paddle.ceil,
    "divide": paddle.divide,
    "maximum": paddle.maximum,
}


def serial_std(x: np.ndarray) -> np.ndarray:
    centered = x - rows(one_by_one(x) / x.shape[-1])
    return np.sqrt(one_by_one(centered * centered) / (x.shape[-1] - 1))


def serial_softmin(x: np.ndarray) -> np.ndarray:
    exponentials = np.exp(x.min(0) - x)
    return exponentials / one_by_one(exponentials.T)


ORDERS = [
    ("linear", "one by one", lambda x, w, b: one_by_one(x[:, None] * w) + b),
    ("linear", "in 16 lanes", lambda x, w, b: in_lanes(x[:, None] * w, 16) + b),
    ("column_sum", "one by one", lambda x: one_by_one(x.T)),
    ("column_sum", "backwards in 4 lanes", lambda x: in_lanes(x[::-1].T, 4)),
    ("prod", "backwards", lambda x: x[..., ::-1].prod(-1)),
    ("std", "one by one", serial_std),
    ("mse", "one by one", lambda x, y: one_by_one(((x - y) ** 2).reshape(-1)) / x.size),
    ("mse", "in 128 lanes", lambda x, y: in_lanes(((x - y) ** 2).reshape(-1), 128) / x.size),
    (
        "normalize",
        "in 32 lanes",
        lambda x: x * rows(1 / np.maximum(np.sqrt(in_lanes(x * x, 32)), 1e-4)),
    ),
    ("batch_norm", "NumPy", operators.batch_norm),
    ("softmin", "one by one", serial_softmin),
    ("divide", "by the reciprocal, in float64", lambda x, y: x * (1 / y.astype("float64"))),
]

RIGHT = [
    *real_kernels("torch", TORCH),
    *real_kernels("jax", JAX),
    *real_kernels("paddle", PADDLE),
    *(Kernel(operator, name, in_float32(function)) for operator, name, function in ORDERS),
]
