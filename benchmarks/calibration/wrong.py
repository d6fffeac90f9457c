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
    rows,
    with_digits,
)
from scipy import special

from calibration import operators as ref

WRONG = WrongKernels()
add, add_raw = WRONG.add, WRONG.add_raw


def narrow_softmax(x: Any) -> Any:
    exponentials = np.exp(f32(x) - f32(x).max(-1, keepdims=True))
    return (exponentials / rows(f32(one_by_one(exponentials.astype(x.dtype))))).astype(x.dtype)


def one_pass_variance(x: Any) -> Any:
    return (x * x).mean(-1) - x.mean(-1) ** 2


def tanh_gelu(x: Any) -> Any:
    return 0.5 * x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x**3)))


def narrow_softmin(x: Any) -> Any:
    exponentials = np.exp(f32(x).min(0) - f32(x))
    return (exponentials / f32(one_by_one(exponentials.astype(x.dtype).T))).astype(x.dtype)


def one_pass_batch_norm(x: Any, gain: Any, bias: Any) -> Any:
    return (x - x.mean(0)) / np.sqrt((x * x).mean(0) - x.mean(0) ** 2 + 1e-3) * gain + bias


def average_into(m: Any, g: Any, keep: float = 0.875) -> Any:
    m[...] = keep * f32(m) + 0.125 * f32(g) ** 2
    return m


def average_squaring_in_place(m: Any, g: Any) -> Any:
    average_into(m, g)
    g *= g
    return m


add("sum", "drops the last element", lambda x: x[..., :-1].sum(-1))
add("sum", "drops the tail of 64", lambda x: body(x, 64).sum(-1))
add_raw("sum", "half accumulator", one_by_one, HALVES)
add_raw("positive_sum", "half accumulator", one_by_one, HALVES)
add("positive_sum", "one block of 1024", lambda x: x[..., :1024].sum(-1))
add("matmul", "TF32", lambda a, b: with_digits(a, 11) @ with_digits(b, 11), SINGLE)
add("matmul", "drops the last term", lambda a, b: a[:, :-1] @ b[:-1])
add_raw("matmul", "half accumulator", lambda a, b: one_by_one(a[:, None] * b.T), HALVES)
add("softmax", "no maximum", lambda x: np.exp(x) / rows(np.exp(x).sum(-1)))
add("softmax", "pads with 0", lambda x: ref.softmax(padded(x, 1024))[..., : x.shape[-1]])
add("softmax", "10% too small", lambda x: 0.9 * ref.softmax(x))
add_raw("softmax", "half accumulator", narrow_softmax, HALVES)
add(
    "layer_norm",
    "unbiased",
    lambda x: (x - rows(x.mean(-1))) / rows(np.sqrt(x.var(-1, ddof=1) + 1e-5)),
)
add("layer_norm", "eps outside", lambda x: (x - rows(x.mean(-1))) / rows(x.std(-1) + 1e-5))
add(
    "layer_norm",
    "one pass",
    lambda x: (x - rows(x.mean(-1))) / rows(np.sqrt(one_pass_variance(x) + 1e-5)),
    SINGLE,
)
add("gelu", "tanh form", tanh_gelu, SINGLE)
add("gelu", "sigmoid form", lambda x: x * special.expit(1.702 * x))
add_raw(
    "relu", "one step up", lambda x: np.where(x > 0, np.nextafter(x, x + x), np.maximum(x, x - x))
)
add("relu", "drops NaN", lambda x: np.fmax(x, 0))
add("exp", "through float16", lambda x: np.exp(x.astype("float16")), SINGLE)
add("exp", "clamps at 30", lambda x: np.exp(np.minimum(x, 30)), ("float32", "bfloat16"))
add("floor_product", "truncates", lambda x, y: np.trunc(x * y))
add("floor_product", "ceil minus one", lambda x, y: np.ceil(x * y) - 1)

add("mean", "divides by n - 1", lambda x: x.sum(-1) / (x.shape[-1] - 1))
add("mean", "divides by the padded length", lambda x: padded(x, 32).mean(-1))
add_raw(
    "mean", "half accumulator", lambda x: (f32(one_by_one(x)) / x.shape[-1]).astype(x.dtype), HALVES
)
add("cumsum", "exclusive", lambda x: x.cumsum(-1) - x)
add(
    "cumsum",
    "no carry past 1024",
    lambda x: np.concatenate([x[:, :1024].cumsum(-1), x[:, 1024:].cumsum(-1)], -1),
)
add_raw("cumsum", "half accumulator", lambda x: x.cumsum(-1, x.dtype), HALVES)
add("dot", "drops the tail of 8", lambda x, y: body(x * y, 8).sum(-1))
add("dot", "TF32", lambda x, y: (with_digits(x, 11) * with_digits(y, 11)).sum(-1), SINGLE)
add_raw("dot", "half accumulator", lambda x, y: one_by_one(x * y), HALVES)
add_raw("dot", "ignores strides", lambda x, y: (f32(x) * f32(as_stored(y))).sum(-1).astype(x.dtype))
add("variance", "unbiased", lambda x: x.var(-1, ddof=1))
add("variance", "one pass", one_pass_variance, SINGLE)
add("norm", "adds an epsilon", lambda x: np.sqrt((x * x).sum(-1) + 1e-6))
add_raw("norm", "half accumulator", lambda x: np.sqrt(one_by_one(x * x)), HALVES)
add("logsumexp", "no maximum", lambda x: np.log(np.exp(x).sum(-1)))
add(
    "logsumexp",
    "maximum starts at 0",
    lambda x: np.log(np.exp(x - rows(x.max(-1, initial=0))).sum(-1)) + x.max(-1, initial=0),
)
add("log_softmax", "log of softmax", lambda x: np.log(ref.softmax(x)))
add("log_softmax", "clips at -64", lambda x: ref.log_softmax(np.maximum(x - rows(x.max(-1)), -64)))
add("rms_norm", "eps 1e-5", lambda x, g: x / rows(np.sqrt((x * x).mean(-1) + 1e-5)) * g)
add("rms_norm", "subtracts the mean", lambda x, g: x / rows(np.sqrt(x.var(-1) + 1e-6)) * g)
add("attention", "no scale", lambda q, k, v: ref.softmax(q @ k.T) @ v)
add(
    "attention",
    "unmasked padding",
    lambda q, k, v: ref.attention(q, padded(k.T, 16).T, padded(v.T, 16).T),
)
add(
    "attention",
    "bfloat16 weights",
    lambda q, k, v: with_digits(ref.softmax(q @ k.T / q.shape[1] ** 0.5), 8) @ v,
    ("float32", "float16"),
)
add("conv1d", "flipped kernel", lambda x, w: ref.conv1d(x, w[..., ::-1]))
add("conv1d", "at most 32 channels", lambda x, w: ref.conv1d(x[:32], w[:, :32]))
add("max", "starts at 0", lambda x: x.max(-1, initial=0))
add("max", "drops NaN", lambda x: np.fmax.reduce(x, -1))
add("max", "through bfloat16", lambda x: with_digits(x.max(-1), 8), ("float32", "float16"))
add_raw("transpose", "ignores strides", lambda x: as_stored(x).T)
add_raw(
    "transpose",
    "loses the last bit",
    lambda x: (x.view(f"u{x.itemsize}") >> 1 << 1).view(x.dtype).T,
)
add("sigmoid", "exp(x) / (1 + exp(x))", lambda x: np.exp(x) / (1 + np.exp(x)))
add("sigmoid", "table of 256", lambda x: special.expit(np.round(x * 16) / 16))
add("silu", "hard form", lambda x: x * np.clip(x / 6 + 0.5, 0, 1))
add("tanh", "overflows", lambda x: np.expm1(2 * x) / (np.expm1(2 * x) + 2))
add("tanh", "clamps at 3", lambda x: np.tanh(np.clip(x, -3, 3)), ("float32", "float16"))
add("softplus", "overflows", lambda x: np.log1p(np.exp(x)))
add("softplus", "threshold of 2", lambda x: np.where(x > 2, x, np.logaddexp(x, 0)))
add("expm1", "exp(x) - 1", lambda x: np.exp(x) - 1, ("float32", "bfloat16"))
add("log1p", "log(1 + x)", lambda x: np.log(1 + x), ("float32", "bfloat16"))
add("rsqrt", "12-bit estimate", lambda x: with_digits(1 / np.sqrt(x), 12), SINGLE)
add(
    "rsqrt",
    "NaN for inf in the body",
    lambda x: in_body(x, lambda v: np.sqrt(v) / v, lambda v: 1 / np.sqrt(v)),
)
add("round", "half away from zero", lambda x: np.trunc(x + np.copysign(0.5, x)))
add("round", "through int32", lambda x: np.round(x).astype("int32"))
add("clip", "drops NaN", lambda x: np.fmin(np.fmax(x, -1), 2))
add("clip", "by arithmetic", lambda x: (abs(x + 1) - abs(x - 2) + 1) / 2)
add("hypot", "overflows", lambda x, y: np.sqrt(x * x + y * y), ("float32", "bfloat16"))
add("atan2", "ignores negative zero", lambda y, x: np.arctan2(y + 0, x))
add("atan2", "atan of the quotient", lambda y, x: np.arctan(y / x))
add(
    "multiply",
    "flushes subnormals",
    lambda x, y: np.where(abs(x * y) < 2.0**-126, 0, x * y),
    ("float32", "bfloat16"),
)
add("multiply", "tail of zeros", lambda x, y: in_body(x * y, np.positive, np.zeros_like))
add_raw("multiply", "overwrites its input", lambda x, y: np.multiply(x, y, out=x))
add("squared_error", "halved", lambda x, y: ((x - y) / 1024) ** 2 / 2)
add("squared_error", "sign error", lambda x, y: ((x + y) / 1024) ** 2)
add_raw(
    "axpy",
    "updates a contiguous copy",
    lambda x, y: np.add(y, x / np.array(2, x.dtype), out=np.asarray(y, order="C")),
)

add("linear", "drops the tail of 16", lambda x, w, b: body(x, 16) @ body(w, 16).T + b)
add(
    "linear", "adds the bias for each split", lambda x, w, b: x @ w.T + b * (1 + x.shape[1] // 1024)
)
add("linear", "TF32", lambda x, w, b: with_digits(x, 11) @ with_digits(w, 11).T + b, SINGLE)
add_raw("linear", "half accumulator", lambda x, w, b: one_by_one(x[:, None] * w) + b, HALVES)
add_raw(
    "linear",
    "ignores strides",
    lambda x, w, b: (f32(x) @ f32(as_stored(w)).T + f32(b)).astype(x.dtype),
)
add("outer", "drops NaN", lambda x, y: np.nan_to_num(np.outer(x, y), posinf=np.inf, neginf=-np.inf))
add("outer", "at most 1024 columns", lambda x, y: np.outer(x, y * (np.arange(y.size) < 1024)))
add_raw("column_sum", "half accumulator", lambda x: one_by_one(x.T), HALVES)
add("column_sum", "drops the first row", lambda x: x[1:].sum(0))
add("prod", "exp of a sum of logs", lambda x: np.exp(np.log(x).sum(-1)))
add("prod", "pads with 0", lambda x: padded(x, 8).prod(-1))
add("std", "biased", lambda x: x.std(-1))
add(
    "std",
    "one pass",
    lambda x: np.sqrt(((x * x).sum(-1) - x.sum(-1) ** 2 / x.shape[-1]) / (x.shape[-1] - 1)),
    SINGLE,
)
add("mse", "divides by the rows", lambda x, y: ((x - y) ** 2).sum() / len(x))
add(
    "mse",
    "expands the square",
    lambda x, y: (x * x).mean() - 2 * (x * y).mean() + (y * y).mean(),
    SINGLE,
)
add_raw(
    "mse",
    "half accumulator",
    lambda x, y: (f32(one_by_one(((x - y) * (x - y)).reshape(-1))) / x.size).astype(x.dtype),
    HALVES,
)
add("normalize", "no epsilon", lambda x: x / rows(np.sqrt((x * x).sum(-1))))
add("normalize", "epsilon under the root", lambda x: x / rows(np.sqrt((x * x).sum(-1) + 1e-4)))
add(
    "batch_norm",
    "unbiased",
    lambda x, g, b: (x - x.mean(0)) / np.sqrt(x.var(0, ddof=1) + 1e-3) * g + b,
)
add("batch_norm", "eps 1e-5", lambda x, g, b: (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * g + b)
add("batch_norm", "one pass", one_pass_batch_norm, SINGLE)
add("softmin", "no minimum", lambda x: np.exp(-x) / np.exp(-x).sum(0))
add(
    "softmin",
    "sums whole blocks only",
    lambda x: np.exp(x.min(0) - x) / body(np.exp(x.min(0) - x).T, min(len(x), 4096) or 1).sum(-1),
)
add_raw("softmin", "half accumulator", narrow_softmin, HALVES)
add(
    "cross_entropy",
    "log of softmax",
    lambda x, t: -(t * np.log(special.softmax(x, axis=-1))).sum(-1),
)
add(
    "cross_entropy",
    "epsilon in the log",
    lambda x, t: -(t * np.log(special.softmax(x, axis=-1) + 1e-7)).sum(-1),
)
add(
    "logcumsumexp",
    "one maximum for all",
    lambda x: np.log(np.exp(x - rows(x.max(-1))).cumsum(-1)) + rows(x.max(-1)),
)
add("avg_pool", "window shifted by one", lambda x: ref.windows(np.roll(x, 1, -1), 3).mean(-1))
add("avg_pool", "times 0.333", lambda x: ref.windows(x, 3).sum(-1) * np.float32(0.333), SINGLE)
add("max_pool", "starts at 0", lambda x: ref.windows(x, 3).max(-1, initial=0))
add("max_pool", "starts at -65504", lambda x: ref.windows(x, 3).max(-1, initial=-65504), WIDE)
add("sort", "by the bits", lambda x: np.sort(x.view("int32")).view("float32"))
add(
    "sort",
    "each 256 apart",
    lambda x: np.concatenate([np.sort(x[:, :256]), np.sort(x[:, 256:])], -1),
)
add("tril", "multiplies by a mask", lambda x: x * np.tri(*x.shape, dtype="float32"))
add("tril", "loses the diagonal", lambda x: np.tril(x, -1))
add("elu", "blends both branches", lambda x: (x > 0) * x + (x <= 0) * (np.exp(x) - 1))
add("mish", "overflows", lambda x: x * ((1 + np.exp(x)) ** 2 - 1) / ((1 + np.exp(x)) ** 2 + 1))
add("log_sigmoid", "log of sigmoid", lambda x: np.log(special.expit(x)))
add("log_sigmoid", "threshold of 3", lambda x: np.where(x < -3, x, special.log_expit(x)))
add("hardswish", "slope 0.2", lambda x: x * np.clip(0.2 * x + 0.5, 0, 1))
add("erf", "tanh form", lambda x: np.tanh(1.1283792 * x + 0.1027 * x**3), SINGLE)
add("erf", "even", lambda x: special.erf(abs(x)))
add("sinh", "difference of exponentials", lambda x: (np.exp(x) - np.exp(-x)) / 2, WIDE)
add("cos", "no range reduction", lambda x: np.cos(np.clip(x, -2 * np.pi, 2 * np.pi)))
add("cos", "through float16", lambda x: np.cos(x.astype("float16")), SINGLE)
add("log2", "adds an epsilon", lambda x: np.log2(x + 1e-12), WIDE)
add("log2", "ln 2 to three digits", lambda x: np.log(x) / 0.693, SINGLE)
add("ceil", "floor plus one", lambda x: np.floor(x) + 1)
add("ceil", "through int32", lambda x: np.ceil(x).astype("int32"))
add("sign", "1 at zero", lambda x: np.where(np.isnan(x), x, np.where(x < 0, -1, 1)))
add("sign", "divides by the magnitude", lambda x: x / (abs(x) + 1e-6))
add("divide", "12-bit reciprocal", lambda x, y: x * with_digits(1 / y, 12), SINGLE)
add(
    "divide",
    "NaN for inf in the body",
    lambda x, y: in_body(x / y, lambda v: v + (v - v), np.positive),
)
add("maximum", "drops NaN", np.fmax)
add("maximum", "by arithmetic", lambda x, y: (x + y + abs(x - y)) / 2)
add("logaddexp", "overflows", lambda x, y: np.log(np.exp(x) + np.exp(y)))
add(
    "logaddexp",
    "NaN for equal infinities",
    lambda x, y: np.maximum(x, y) + np.log1p(np.exp(-abs(x - y))),
)
add_raw(
    "moving_average", "keeps 0.87", lambda m, g: average_into(m, g, 0.87), ("float32", "float16")
)
add_raw("moving_average", "squares its input in place", average_squaring_in_place)
add_raw(
    "moving_average",
    "updates a contiguous copy",
    lambda m, g: average_into(np.asarray(m, order="C"), g),
)
