"""Layers that are one kernel for several steps, and the less common activations and losses."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from pytest_opverify.catalog.declaration import (
    EPS,
    FINITE,
    Call,
    X,
    binary,
    fixed,
    plain,
    sized,
    special,
    unary,
)
from pytest_opverify.core.dtypes import Array


def _rotary(x: Array, sin: Array, cos: Array, interleaved: bool) -> Any:
    """On (batch, length, heads, width), with an angle for each position and pair."""
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else np.split(x, 2, -1)
    sin, cos = sin[:, None], cos[:, None]
    turned = first * cos - second * sin, second * cos + first * sin
    return np.stack(turned, -1 if interleaved else -2).reshape(x.shape)


def _add_positions(x: Array, alpha: float, beta: float) -> Any:
    half = x.shape[2] // 2
    angles = np.arange(x.shape[1])[:, None] / 10000 ** (np.arange(half) / (half - 1))
    return alpha * x + beta * np.concatenate([np.sin(angles), np.cos(angles)], -1)


def _residual_norm(
    x: Array, residual: Array, weight: Array, bias: Array, eps: float, centres: bool
) -> Any:
    total = x + residual
    kept = total - total.mean(-1, keepdims=True) if centres else total
    return kept / np.sqrt((kept * kept).mean(-1, keepdims=True) + eps) * weight + bias, total


def _causal_softmax(x: Array) -> Any:
    return special.softmax(np.where(np.tri(x.shape[-1], dtype=bool), x, -np.inf), -1)


def _normalize(x: Array, axis: int, eps: float) -> Any:
    return x / np.sqrt((x * x).sum(axis, keepdims=True) + eps)


def _spectral_norm(weight: Array, left: Array, right: Array) -> Any:
    """After one power iteration."""
    right = _normalize(left @ weight, 0, 0)
    return weight / np.linalg.norm(weight @ right)


def _soft_cross_entropy(x: Array, target: Array) -> Any:
    logs = special.log_softmax(x, -1)
    return np.exp(logs), -(target * logs).sum(-1, keepdims=True)


def _rotated(length: int, interleaved: bool) -> Call:
    return Call(X(2, length, 3, 8), X(length, 4), X(length, 4), interleaved)


def _with_residual(width: int) -> Call:
    return Call(X(4, width + 8), X(4, width + 8), X(width + 8), X(width + 8), EPS)


_SHARES = X(5, 13, low=0.1, then=lambda x: x / x.astype(float).sum(-1, keepdims=True))
_LABELS = X(37, 1, then=lambda x: x > 0)

FUSED = [
    sized(
        "rotary_embedding", _rotary, lambda n: _rotated(n, False), _rotated(7, True),
        no_grad=(1, 2), aliases="rope",
    ),
    sized("add_position_encoding", _add_positions, lambda n: Call(X(2, n, 8), 0.5, 2.0)),
    sized(
        "residual_layer_norm", functools.partial(_residual_norm, centres=True), _with_residual,
        smooth=False,
    ),
    sized(
        "residual_rms_norm", functools.partial(_residual_norm, centres=False), _with_residual,
        smooth=False,
    ),
    # Kernels for devices want rows of a multiple of 32.
    sized(
        "masked_softmax", lambda x, bias: special.softmax(x + bias, -1),
        lambda n: Call(X(2, 3, 8, 32 * n), X(2, 1, 8, 32 * n, low=-9)), no_grad=(1,), longest=33,
    ),
    sized(
        "causal_softmax", _causal_softmax, lambda n: Call(X(1, 2, 32 * n, 32 * n)), smooth=False,
        longest=8,
    ),
    plain(
        "linear_relu", lambda x, weight, bias: np.maximum(x @ weight + bias, 0),
        Call(X(5, 9), X(9, 7), X(7)), smooth=False, aliases="fc",
    ),
    plain(
        "swiglu", lambda x, y: x * special.expit(x) * y, Call(X(3, 37, low=-3, high=3), X(3, 37))
    ),
    plain(
        "affine_channel", lambda x, scale, bias: x * scale[:, None, None] + bias[:, None, None],
        Call(X(2, 4, 6, 9), X(4), X(4)),
    ),
    plain(
        "l2_normalize", _normalize, Call(X(4, 13), axis=1, eps=EPS), Call(X(4, 13), axis=0, eps=EPS)
    ),
    sized(
        "spectral_normalize", _spectral_norm, lambda n: Call(X(4, n, low=0.1), X(4, low=0.1), X(n)),
        smooth=False,
    ),
    fixed(
        "softmax_with_cross_entropy", _soft_cross_entropy, Call(X(5, 13, low=-3, high=3), _SHARES),
        smooth=False,
    ),
]  # fmt: skip


def _unless_small(x: Array, large: Array) -> Any:
    return np.where(np.abs(x) <= 0.5, 0, large)


def _log_loss(x: Array, label: Array, eps: float) -> Any:
    return -label * np.log(x + eps) - (1 - label) * np.log(1 - x + eps)


GATES = [
    unary("hardshrink", lambda x: _unless_small(x, x)),
    unary("softshrink", lambda x: _unless_small(x, x - np.copysign(0.5, x))),
    unary("unit_swish", lambda x: x * special.expit(x)),
    unary("tanhshrink", lambda x: x - np.tanh(x)),
    unary("thresholded_relu", lambda x: np.where(x <= 1, 0, x)),
    plain(
        "scaled_tanh", lambda x, a, b: b * np.tanh(a * x), Call(X(3, 37), a=0.625, b=1.75),
        aliases="stanh",
    ),
    sized(
        "maxout", lambda x, groups: x.reshape(2, -1, groups, *x.shape[2:]).max(2),
        lambda n: Call(X(2, 6, 3, n), 2),
    ),
    binary("heaviside", np.heaviside, smooth=False),
    plain(
        "lerp", lambda x, y, weight: x + weight * (y - x), Call(X(3, 37), X(3, 37), X(3, 37)),
        Call(X(3, 1, 5), X(4, 5), X(5)), domain=dict.fromkeys(range(3), FINITE), no_grad=(2,),
    ),
    sized(
        "polygamma", lambda order, x: special.polygamma(order, x),
        lambda n: Call(1, X(7, n, low=0.2, high=6)), Call(3, X(37, low=0.2, high=6)),
    ),
    plain(
        "label_smooth", lambda x, share: (1 - share) * x + share / x.shape[-1],
        Call(_SHARES, share=0.125),
    ),
    fixed("log_loss", _log_loss, Call(X(37, 1, low=0.1, high=0.9), _LABELS, EPS), no_grad=(1,)),
    fixed(
        "hinge_loss", lambda x, label: np.maximum(1 - x * (2 * label - 1), 0),
        Call(X(37, 1, low=-3, high=3), _LABELS), no_grad=(1,),
    ),
]  # fmt: skip
