"""Kernels that are model-labelled as right: the frameworks' own, and other orders of summing."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
import paddle
import torch
from kernels import SINGLE, Kernel, in_float32, in_lanes, one_by_one, real_kernels, rows

from calibration import operators

F, P = torch.nn.functional, paddle.nn.functional

TORCH = {
    "sum": lambda x: x.sum(-1),
    "positive_sum": lambda x: x.sum(-1),
    "matmul": torch.matmul,
    "softmax": lambda x: torch.softmax(x, -1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "gelu": F.gelu,
    "relu": torch.relu,
    "exp": torch.exp,
    "floor_product": lambda x, y: torch.floor(x * y),
    "mean": lambda x: x.mean(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "dot": torch.linalg.vecdot,
    "variance": lambda x: x.var(-1, correction=0),
    "norm": lambda x: torch.linalg.vector_norm(x, dim=-1),
    "logsumexp": lambda x: torch.logsumexp(x, -1),
    "log_softmax": lambda x: torch.log_softmax(x, -1),
    "rms_norm": lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-6),
    "attention": F.scaled_dot_product_attention,
    "conv1d": F.conv1d,
    "max": lambda x: x.amax(-1),
    "transpose": lambda x: x.T.contiguous(),
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "tanh": torch.tanh,
    "softplus": F.softplus,
    "expm1": torch.expm1,
    "log1p": torch.log1p,
    "rsqrt": torch.rsqrt,
    "round": torch.round,
    "clip": lambda x: x.clamp(-1, 2),
    "hypot": torch.hypot,
    "atan2": torch.atan2,
    "multiply": torch.mul,
    "squared_error": lambda x, y: ((x - y) / 1024) ** 2,
    "axpy": lambda x, y: y.add_(x, alpha=0.5),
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
    "sum": lambda x: x.sum(-1),
    "positive_sum": lambda x: x.sum(-1),
    "matmul": jnp.matmul,
    "softmax": jax.nn.softmax,
    "layer_norm": lambda x: (
        (x - x.mean(-1)[..., None]) * jax.lax.rsqrt(x.var(-1) + 1e-5)[..., None]
    ),
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "relu": jax.nn.relu,
    "exp": jnp.exp,
    "floor_product": lambda x, y: jnp.floor(x * y),
    "mean": lambda x: x.mean(-1),
    "dot": jnp.vecdot,
    "variance": lambda x: x.var(-1),
    "norm": lambda x: jnp.linalg.norm(x, axis=-1),
    "logsumexp": lambda x: jax.nn.logsumexp(x, -1),
    "log_softmax": jax.nn.log_softmax,
    "attention": lambda q, k, v: jax.nn.softmax(q @ k.T / q.shape[-1] ** 0.5) @ v,
    "conv1d": lambda x, w: jax.lax.conv(x[None], w, (1,), "VALID")[0],
    "max": lambda x: x.max(-1),
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
    "softplus": jax.nn.softplus,
    "expm1": jnp.expm1,
    "log1p": jnp.log1p,
    "rsqrt": jax.lax.rsqrt,
    "round": jnp.round,
    "clip": lambda x: jnp.clip(x, -1, 2),
    "hypot": jnp.hypot,
    "atan2": jnp.arctan2,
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
    "sum": lambda x: x.sum(-1),
    "positive_sum": lambda x: x.sum(-1),
    "matmul": paddle.matmul,
    "softmax": P.softmax,
    "layer_norm": lambda x: P.layer_norm(x, x.shape[-1:]),
    "gelu": P.gelu,
    "relu": P.relu,
    "exp": paddle.exp,
    "mean": lambda x: x.mean(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "dot": paddle.dot,
    "variance": lambda x: x.var(-1, unbiased=False),
    "logsumexp": lambda x: paddle.logsumexp(x, -1),
    "conv1d": lambda x, w: P.conv1d(x[None], w)[0],
    "max": lambda x: x.max(-1),
    "transpose": lambda x: x.T.contiguous(),
    "sigmoid": P.sigmoid,
    "silu": P.silu,
    "tanh": paddle.tanh,
    "softplus": P.softplus,
    "expm1": paddle.expm1,
    "log1p": paddle.log1p,
    "round": paddle.round,
    "clip": lambda x: x.clip(-1, 2),
    "atan2": paddle.atan2,
    "multiply": paddle.multiply,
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


def online_softmax(x: np.ndarray) -> np.ndarray:
    """In tiles, with a running maximum, as flash attention does."""
    peak = np.full((*x.shape[:-1], 1), np.finfo("float32").min)
    total = np.zeros_like(peak)
    for start in range(0, x.shape[-1], 512):
        tile = x[..., start : start + 512]
        new = np.maximum(peak, tile.max(-1, keepdims=True))
        total = total * np.exp(peak - new) + np.exp(tile - new).sum(-1, keepdims=True)
        peak = new
    return np.exp(x - peak) / total


def serial_softmax(x: np.ndarray) -> np.ndarray:
    exponentials = np.exp2((x - x.max(-1, keepdims=True)) * np.float32(np.log2(np.e)))
    return exponentials * (1 / one_by_one(exponentials))[..., None]


def serial_variance(x: np.ndarray) -> np.ndarray:
    centered = x - (one_by_one(x) / x.shape[-1])[..., None]
    return one_by_one(centered * centered) / x.shape[-1]


def flash_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    """The weights are rounded to the inputs' dtype before the second product."""
    scores = q.astype("float32") @ k.astype("float32").T / np.float32(q.shape[-1] ** 0.5)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    total = weights.astype(v.dtype).astype("float32") @ v.astype("float32")
    return (total / weights.sum(-1, keepdims=True)).astype(v.dtype)


def serial_std(x: np.ndarray) -> np.ndarray:
    centered = x - rows(one_by_one(x) / x.shape[-1])
    return np.sqrt(one_by_one(centered * centered) / (x.shape[-1] - 1))


def serial_softmin(x: np.ndarray) -> np.ndarray:
    exponentials = np.exp(x.min(0) - x)
    return exponentials / one_by_one(exponentials.T)


ORDERS = [
    ("sum", "one by one", one_by_one),
    ("sum", "backwards", lambda x: one_by_one(x[..., ::-1])),
    ("sum", "in 32 lanes", lambda x: in_lanes(x, 32)),
    ("positive_sum", "one by one", one_by_one),
    ("positive_sum", "in 8 lanes", lambda x: in_lanes(x, 8)),
    ("matmul", "one by one", lambda a, b: one_by_one(a[:, None] * b.T)),
    ("matmul", "split in 4", lambda a, b: in_lanes(a[:, None] * b.T, 4)),
    ("softmax", "online", online_softmax),
    ("softmax", "exp2, one by one", serial_softmax),
    ("exp", "exp2", lambda x: np.exp2(x * np.float32(np.log2(np.e)))),
    ("mean", "one by one", lambda x: one_by_one(x) / x.shape[-1]),
    ("mean", "scaled first", lambda x: in_lanes(x * np.float32(1 / x.shape[-1]), 16)),
    ("cumsum", "one by one", lambda x: x.cumsum(-1)),
    ("dot", "one by one", lambda x, y: one_by_one(x * y)),
    ("dot", "in 256 lanes", lambda x, y: in_lanes(x * y, 256)),
    ("variance", "two passes, one by one", serial_variance),
    ("norm", "one by one", lambda x: np.sqrt(one_by_one(x * x))),
    (
        "rms_norm",
        "in 32 lanes",
        lambda x, g: x * g / np.sqrt(in_lanes(x * x, 32) / g.size + 1e-6)[:, None],
    ),
    ("log_softmax", "NumPy", operators.log_softmax),
    ("sigmoid", "1 / (1 + exp(-x))", lambda x: 1 / (1 + np.exp(-x))),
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
    # In the half types it keeps its sums in that type.
    Kernel("cumsum", "jax", lambda x: jnp.cumsum(x, -1), "jax", SINGLE),
    *real_kernels("paddle", PADDLE),
    *(Kernel(operator, name, in_float32(function)) for operator, name, function in ORDERS),
    Kernel("attention", "flash", flash_attention),
]
