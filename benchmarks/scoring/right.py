"""Kernels that are model-labelled as right: the frameworks' own, and other orders of summing."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
import paddle
import torch
from kernels import Kernel, in_float32, in_lanes, one_by_one, real_kernels

from scoring import operators

F, P = torch.nn.functional, paddle.nn.functional

TORCH = {
    "bmm": torch.bmm,
    "matvec": torch.mv,
    "total": torch.sum,
    "column_mean": lambda x: x.mean(0),
    "l1_norm": lambda x: torch.linalg.vector_norm(x, 1, -1),
    "cosine": lambda x, y: F.cosine_similarity(x, y, -1, 1e-3),
    "instance_norm": lambda x: F.layer_norm(x, x.shape[1:], eps=1e-4),
    "softmax_3d": lambda x: x.softmax(1),
    "huber": F.huber_loss,
    "cumprod": lambda x: x.cumprod(-1),
    "diff": torch.diff,
    "min": lambda x: x.amin(0),
    "cummax": lambda x: x.cummax(-1).values,
    "flip": lambda x: x.flip(-1),
    "leaky_relu": F.leaky_relu,
    "relu6": F.relu6,
    "softsign": F.softsign,
    "swiglu": lambda gate, x: F.silu(gate) * x,
    "rotate": lambda x, y, angle: x * angle.cos() - y * angle.sin(),
    "asinh": torch.asinh,
    "atan": torch.atan,
    "exp2": torch.exp2,
    "log": torch.log,
    "cube": lambda x: x**3,
    "trunc": torch.trunc,
    "copysign": torch.copysign,
    "subtract": torch.sub,
    "decay": lambda w, g: w.sub_(g.add(w, alpha=0.5), alpha=0.25),
}
JAX = {
    "bmm": jnp.matmul,
    "matvec": jnp.dot,
    "total": jnp.sum,
    "column_mean": lambda x: x.mean(0),
    "l1_norm": lambda x: jnp.abs(x).sum(-1),
    "softmax_3d": lambda x: jax.nn.softmax(x, 1),
    "diff": jnp.diff,
    "min": lambda x: x.min(0),
    "cummax": lambda x: jax.lax.cummax(x, x.ndim - 1),
    "flip": lambda x: jnp.flip(x, -1),
    "leaky_relu": jax.nn.leaky_relu,
    "relu6": jax.nn.relu6,
    "softsign": jax.nn.soft_sign,
    "swiglu": lambda gate, x: jax.nn.silu(gate) * x,
    "rotate": lambda x, y, angle: x * jnp.cos(angle) - y * jnp.sin(angle),
    "asinh": jnp.arcsinh,
    "atan": jnp.arctan,
    "exp2": jnp.exp2,
    "log": jnp.log,
    "cube": lambda x: x**3,
    "trunc": jnp.trunc,
    "copysign": jnp.copysign,
}
PADDLE = {
    "bmm": paddle.bmm,
    "matvec": paddle.mv,
    "total": paddle.sum,
    "column_mean": lambda x: x.mean(0),
    "l1_norm": lambda x: x.abs().sum(-1),
    "instance_norm": lambda x: P.layer_norm(x, x.shape[1:], epsilon=1e-4),
    "huber": P.smooth_l1_loss,
    "diff": paddle.diff,
    "min": lambda x: x.min(0),
    "flip": lambda x: x.flip(-1),
    "leaky_relu": P.leaky_relu,
    "softsign": P.softsign,
    "rotate": lambda x, y, angle: x * angle.cos() - y * angle.sin(),
    "asinh": paddle.asinh,
    "atan": paddle.atan,
    "log": paddle.log,
    "cube": lambda x: x**3,
    "trunc": paddle.trunc,
    "subtract": paddle.subtract,
}


def serial_softmax(x: np.ndarray) -> np.ndarray:
    exponentials = np.exp(x - x.max(1, keepdims=True, initial=-np.inf))
    return exponentials / one_by_one(exponentials.swapaxes(1, 2))[:, None]


ORDERS = [
    ("bmm", "one by one", lambda a, b: one_by_one(a[:, :, None] * b.swapaxes(1, 2)[:, None])),
    ("matvec", "one by one", lambda a, x: one_by_one(a * x)),
    ("matvec", "in 32 lanes", lambda a, x: in_lanes(a * x, 32)),
    ("total", "one by one", lambda x: one_by_one(x.reshape(-1))),
    ("total", "backwards in 256 lanes", lambda x: in_lanes(x.reshape(-1)[::-1], 256)),
    ("column_mean", "one by one", lambda x: one_by_one(x.T) / len(x)),
    ("l1_norm", "one by one", lambda x: one_by_one(abs(x))),
    ("l1_norm", "in 4 lanes", lambda x: in_lanes(abs(x), 4)),
    ("cosine", "NumPy", operators.cosine),
    ("instance_norm", "NumPy", operators.instance_norm),
    ("softmax_3d", "one by one", serial_softmax),
    ("cube", "two products", lambda x: x * x * x),
]

RIGHT = [
    *real_kernels("torch", TORCH),
    *real_kernels("jax", JAX),
    *real_kernels("paddle", PADDLE),
    *(Kernel(operator, name, in_float32(function)) for operator, name, function in ORDERS),
]
