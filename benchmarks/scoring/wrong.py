"""Kernels that are model-labelled as wrong, each with one fault of a kind that gets reported."""

from __future__ import annotations

from typing import Any

import numpy as np
from kernels import (
    HALVES,
    SINGLE,
    WIDE,
    WrongKernels,
    as_stored,
    body,
    f32,
    in_body,
    one_by_one,
    padded,
    with_digits,
)
from scipy import special

from scoring import operators as ref

WRONG = WrongKernels()
add, add_raw = WRONG.add, WRONG.add_raw


def normed(x: Any, variance: Any) -> Any:
    return (x - x.mean((1, 2), keepdims=True)) / np.sqrt(variance[:, None, None] + 1e-4)


def narrow_softmax(x: Any) -> Any:
    exponentials = np.exp(f32(x) - f32(x).max(1, keepdims=True))
    total = f32(one_by_one(exponentials.astype(x.dtype).swapaxes(1, 2)))
    return (exponentials / total[:, None]).astype(x.dtype)


def padded_softmax(x: Any) -> Any:
    return special.softmax(padded(x.swapaxes(1, 2), 512), axis=2).swapaxes(1, 2)[:, : x.shape[1]]


def decay(w: Any, g: Any, rate: float = 0.25) -> Any:
    w[...] = f32(w) - rate * (f32(g) + 0.5 * f32(w))
    return w


def decay_through_the_gradient(w: Any, g: Any) -> Any:
    g[...] = f32(g) + 0.5 * f32(w)
    w[...] = f32(w) - 0.25 * f32(g)
    return w


add("bmm", "one matrix for the whole batch", lambda a, b: a @ b[:1])
add("bmm", "drops the tail of 8", lambda a, b: body(a, 8) @ b[:, : a.shape[2] // 8 * 8])
add("bmm", "TF32", lambda a, b: with_digits(a, 11) @ with_digits(b, 11), SINGLE)
add_raw(
    "bmm",
    "half accumulator",
    lambda a, b: one_by_one(a[:, :, None] * b.swapaxes(1, 2)[:, None]),
    HALVES,
)
add("matvec", "drops the tail of 16", lambda a, x: body(a, 16) @ body(x, 16))
add_raw("matvec", "half accumulator", lambda a, x: one_by_one(a * x), HALVES)
add_raw("matvec", "ignores strides", lambda a, x: (f32(a) @ f32(as_stored(x))).astype(a.dtype))
add("total", "counts the first twice", lambda x: x.sum() + x.reshape(-1)[:1].sum())
add("total", "skips NaN", np.nansum)
add_raw("total", "half accumulator", lambda x: one_by_one(x.reshape(-1)), HALVES)
add("column_mean", "divides by n + 1", lambda x: x.sum(0) / (len(x) + 1))
add("column_mean", "at most 256 rows", lambda x: x[:256].mean(0))
add_raw(
    "column_mean",
    "half accumulator",
    lambda x: (f32(one_by_one(x.T)) / len(x)).astype(x.dtype),
    HALVES,
)
add(
    "l1_norm",
    "no abs in the tail",
    lambda x: abs(body(x, 16)).sum(-1) + x[:, x.shape[1] // 16 * 16 :].sum(-1),
)
add("l1_norm", "bfloat16 inputs", lambda x: abs(with_digits(x, 8)).sum(-1), ("float32", "float16"))
add(
    "cosine",
    "one epsilon for both",
    lambda x, y: (x * y).sum(-1) / np.maximum(np.sqrt((x * x).sum(-1) * (y * y).sum(-1)), 1e-3),
)
add(
    "cosine", "one length squared", lambda x, y: (x * y).sum(-1) / np.maximum((x * x).sum(-1), 1e-6)
)
add("instance_norm", "unbiased", lambda x: normed(x, x.var((1, 2), ddof=1)))
add(
    "instance_norm",
    "one pass",
    lambda x: normed(x, (x * x).mean((1, 2)) - x.mean((1, 2)) ** 2),
    SINGLE,
)
add("instance_norm", "no epsilon", lambda x: normed(x, x.var((1, 2)) - 1e-4))
add("softmax_3d", "pads with 0", padded_softmax)
add(
    "softmax_3d",
    "one maximum for all",
    lambda x: np.exp(x - x.max()) / np.exp(x - x.max()).sum(1, keepdims=True),
)
add_raw("softmax_3d", "half accumulator", narrow_softmax, HALVES)
add(
    "huber", "no offset", lambda x, y: np.where(abs(x - y) < 1, (x - y) ** 2 / 2, abs(x - y)).mean()
)
add("huber", "nothing at exactly 1", lambda x, y: ref.huber(np.where(abs(x - y) == 1, y, x), y))
add("cumprod", "through logs", lambda x: np.exp(np.log(x).cumsum(-1)))
add(
    "cumprod",
    "restarts after 64",
    lambda x: np.concatenate([x[:, :64].cumprod(-1), x[:, 64:].cumprod(-1)], -1),
)
add("diff", "wrong sign", lambda x: -np.diff(x))
add_raw("diff", "ignores strides", lambda x: np.diff(f32(as_stored(x))).astype(x.dtype))
add("min", "starts at 1e4", lambda x: x.min(0, initial=1e4))
add("min", "drops NaN", lambda x: np.fmin.reduce(x, 0))
add(
    "cummax",
    "starts at the least positive number",
    lambda x: np.maximum.accumulate(np.maximum(x, 1.2e-38), axis=-1),
)
add(
    "cummax", "through float16", lambda x: np.maximum.accumulate(x.astype("float16"), axis=-1), WIDE
)
add("flip", "off by one", lambda x: np.roll(x[..., ::-1], 1, -1))
add(
    "flip",
    "by a permutation matrix",
    lambda x: x @ np.eye(x.shape[-1], dtype="float32")[::-1] if x.shape[-1] < 300 else x[..., ::-1],
)
add("leaky_relu", "slope in bfloat16", lambda x: np.maximum(x, np.float32(0.010009766) * x), SINGLE)
add("leaky_relu", "slope 0.02", lambda x: np.maximum(x, 0.02 * x))
add("relu6", "as a difference", lambda x: np.maximum(x, 0) - np.maximum(x - 6, 0))
add("relu6", "in fixed point", lambda x: np.round(np.clip(x, 0, 6) * 4096) / 4096)
add(
    "softsign",
    "no abs in the tail",
    lambda x: in_body(x, lambda v: v / (1 + abs(v)), lambda v: v / (1 + v)),
)
add("swiglu", "swapped", lambda gate, x: x * special.expit(x) * gate)
add("swiglu", "exp(x) / (1 + exp(x))", lambda gate, x: gate * np.exp(gate) / (1 + np.exp(gate)) * x)
add(
    "rotate",
    "angle in bfloat16",
    lambda x, y, angle: ref.rotate(x, y, with_digits(angle, 8)),
    ("float32", "float16"),
)
add("rotate", "the other way", lambda x, y, angle: ref.rotate(x, y, -angle))
add("asinh", "cancels below zero", lambda x: np.log(x + np.sqrt(x * x + 1)), WIDE)
add(
    "atan",
    "rational form",
    lambda x: np.sign(x) * np.pi / 2 * (0.596 * abs(x) + x * x) / (1 + 1.192 * abs(x) + x * x),
    ("float32", "float16"),
)
add("exp2", "linear between powers", lambda x: np.exp2(np.floor(x)) * (1 + x - np.floor(x)))
add("log", "log of the magnitude", lambda x: np.log(abs(x)))
add("log", "flushes subnormals", lambda x: np.log(np.where(abs(x) < 2.0**-126, 0, x)), WIDE)
add("cube", "exp of a log", lambda x: np.exp(3 * np.log(x)))
add("trunc", "floor", np.floor)
add("trunc", "through int32", lambda x: x.astype("int32"))
add("copysign", "ignores negative zero", lambda x, y: np.where(y < 0, -abs(x), abs(x)))
add("subtract", "saturates", lambda x, y: np.clip(x - y, -65504, 65504))
add_raw("subtract", "negates its input", lambda x, y: x + np.negative(y, out=y))
add_raw("decay", "rate 0.26", lambda w, g: decay(w, g, 0.26))
add_raw("decay", "writes to the gradient", decay_through_the_gradient)
add_raw("decay", "updates a contiguous copy", lambda w, g: decay(np.asarray(w, order="C"), g))
