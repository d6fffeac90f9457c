"""The basic operators in Paddle's Python API."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytest_opverify.catalog.spelling import (
    Difference,
    Function,
    Spelling,
    having,
    keeps_dtype,
    linear_softplus,
    renamed,
    signed_total,
)


def _fmod(remainder: Function, x: Any, y: Any) -> Any:
    """Paddle has no `fmod`. It is the remainder by a divisor of the dividend's sign."""
    import paddle

    is_alike = (x < 0) == (y < 0)
    if x.is_floating_point():
        return remainder(x, paddle.where(is_alike, y, -y))
    rest = remainder(x, y)  # The least integer has no negative.
    return paddle.where(is_alike | (rest == 0), rest, rest - y)


def _unique(*extras: str) -> Spelling:
    return Spelling("unique", having(**{f"return_{extra}": True for extra in extras}))


def _loss(name: str, kernel: str, **fixed: Any) -> Spelling:
    return Spelling(name, having(reduction="none", **fixed), kernel=kernel)


def _statistics(x: Any) -> Any:
    import paddle

    return paddle.ones([x.shape[1]], x.dtype)


def _batch_norm(f: Function, x: Any, weight: Any, bias: Any, eps: float) -> Any:
    return f(
        x,
        _statistics(x),
        _statistics(x),
        weight,
        bias,
        training=True,
        epsilon=eps,
        data_format="NCL",
    )


_POOL = renamed(size="kernel_size")

SPELLINGS = {
    "negative": Spelling("neg", kernel="scale"),
    "positive": Spelling("positive", kernel="scale"),
    "fmod": Spelling("remainder", _fmod),
    "pow": Spelling("pow", kernel="elementwise_pow"),
    "pow_scalar": "pow",
    "hypot": Spelling("hypot", kernel="sqrt"),
    "gcd": Spelling("gcd", kernel="remainder"),
    "lcm": Spelling("lcm", kernel="remainder"),
    "logaddexp": Spelling("logaddexp", kernel="abs exp log1p maximum"),
    "bitwise_invert": "bitwise_not",
    "less": "less_than",
    "greater": "greater_than",
    "signbit": Spelling("signbit", kernel="copysign sign"),
    "gammainc": Spelling("gammainc", kernel="gammaincc"),
    "expit": "sigmoid",
    "sinc": Spelling("sinc", kernel="sin"),
    "sum": Spelling("sum", differs=keeps_dtype("help(paddle.sum)", "int8 int16 uint8")),
    "prod": Spelling("prod", differs=keeps_dtype("help(paddle.prod)", "int32")),
    "cumsum": Spelling("cumsum", differs=signed_total("the source of paddle.cumsum")),
    "var": Spelling("var", having(unbiased=False), kernel="mean"),
    "std": Spelling("std", having(unbiased=False), kernel="mean"),
    "max": "amax",
    "min": "amin",
    "nansum": Spelling("nansum", kernel="mean"),
    "nanmean": Spelling("nanmean", kernel="mean"),
    "vector_norm": Spelling("linalg.vector_norm", kernel="p_norm"),
    "cumprod": Spelling(
        "cumprod", renamed(axis="dim"), differs=keeps_dtype("help(paddle.cumprod)", "int32")
    ),
    "cummax": Spelling("cummax", lambda f, x, axis: f(x, axis)[0]),
    "diff": Spelling("diff", kernel="subtract"),
    "nonzero": Spelling("nonzero", having(as_tuple=True)),
    "count_nonzero": Spelling("count_nonzero", kernel="nonzero"),
    "argsort": Spelling("argsort", having(stable=True)),
    "sort": Spelling("sort", kernel="argsort"),
    "top_k": Spelling("topk", lambda f, x, k: f(x, k)[0]),
    "unique_values": _unique(),
    "unique_counts": _unique("counts"),
    "unique_inverse": _unique("inverse"),
    "unique_all": _unique("index", "inverse", "counts"),
    "isin": Spelling("isin", kernel="unique"),
    "broadcast_arrays": Spelling("broadcast_tensors", lambda f, x, y: f([x, y])),
    "broadcast_to": Spelling("expand", lambda f, x, copies: f(x, [copies, *x.shape[:-1], 5])),
    "expand_dims": "unsqueeze",
    "roll": Spelling("roll", renamed(shift="shifts")),
    "moveaxis": Spelling("moveaxis", kernel="transpose"),
    "permute_dims": Spelling("transpose", lambda f, x, axes: f(x, list(axes))),
    "repeat": "repeat_interleave",
    "tile": Spelling("tile", lambda f, x, reps: f(x, reps)),
    "tril": Spelling("tril", renamed(k="diagonal")),
    "triu": Spelling("triu", renamed(k="diagonal")),
    "pad": Spelling("pad", lambda f, x, pad_width: f(x, [*pad_width[0], *pad_width[1]])),
    "take": Spelling("index_select", lambda f, x, index, axis: f(x, index, axis)),
    "take_along_axis": Spelling("take_along_axis", having(broadcast=False)),
    "put_along_axis": Spelling("put_along_axis", having(broadcast=False)),
    "scatter_add": Spelling("put_along_axis", having(reduce="add", broadcast=False)),
    "index_add": Spelling("index_add", lambda f, x, index, values: f(x, index, 0, values)),
    "extract": Spelling("masked_select", lambda f, condition, x: f(x, condition)),
    "tensordot": Spelling("tensordot", kernel="matmul"),
    "vecdot": Spelling("vecdot", kernel="dot"),
    "outer": Spelling("outer", kernel="matmul"),
    "linear": Spelling("linear", kernel="matmul"),
    "prelu": Spelling("prelu", having(data_format="NC")),
    "gelu_tanh": Spelling("gelu", having(approximate=True)),
    "softplus": Spelling("softplus", differs=linear_softplus("help(paddle.nn.Softplus)")),
    "hardsigmoid": Spelling(
        "hardsigmoid",
        differs=Difference(
            "its slope is 0.1666667",
            "help(paddle.nn.functional.hardsigmoid)",
            ref=lambda x: np.clip(0.1666667 * x + 0.5, 0, 1),
            dtypes="float64",
        ),
    ),
    "log_sigmoid": Spelling("log_sigmoid", kernel="logsigmoid"),
    "glu": Spelling("glu", kernel="sigmoid"),
    "attention": Spelling(
        "scaled_dot_product_attention", renamed(causal="is_causal"), kernel="softmax"
    ),
    "layer_norm": Spelling("layer_norm", lambda f, x, w, b, eps: f(x, x.shape[-1:], w, b, eps)),
    "rms_norm": Spelling(
        "rms_norm", lambda f, x, w, eps: f(x, x.shape[-1:], w, eps)[0], kernel="rms_norm"
    ),
    "batch_norm": Spelling("batch_norm", _batch_norm),
    "batch_norm_inference": Spelling(
        "batch_norm", lambda f, *args, eps: f(*args, epsilon=eps, data_format="NCL")
    ),
    "instance_norm": Spelling(
        "instance_norm", lambda f, x, w, b, eps: f(x, weight=w, bias=b, eps=eps)
    ),
    "group_norm": Spelling(
        "group_norm", lambda f, x, w, b, groups, eps: f(x, groups, eps, w, b, "NCL")
    ),
    "mse_loss": _loss("mse_loss", "square"),
    "l1_loss": _loss("l1_loss", "abs"),
    "huber_loss": _loss("smooth_l1_loss", "huber_loss"),
    "kl_div": _loss("kl_div", "kldiv_loss"),
    "binary_cross_entropy": _loss("binary_cross_entropy", "bce_loss"),
    "binary_cross_entropy_with_logits": _loss(
        "binary_cross_entropy_with_logits", "sigmoid_cross_entropy_with_logits"
    ),
    "nll_loss": _loss("nll_loss", "nll_loss"),
    "cross_entropy": _loss("cross_entropy", "cross_entropy_with_softmax"),
    "conv1d": Spelling("conv1d", kernel="conv2d"),
    "conv_transpose2d": "conv2d_transpose",
    "max_pool1d": Spelling("max_pool1d", _POOL, kernel="pool2d"),
    "max_pool2d": Spelling("max_pool2d", _POOL, kernel="pool2d"),
    "avg_pool2d": Spelling(
        "avg_pool2d",
        lambda f, x, size, stride, padding: f(x, size, stride, padding, exclusive=False),
        kernel="pool2d",
    ),
    "global_avg_pool2d": Spelling("adaptive_avg_pool2d", having(output_size=1), kernel="pool2d"),
    "assign_value": Spelling(
        "registry.assign_value", lambda f, x: f(shape=x.shape, dtype=x.dtype, values=x)
    ),
    "argwhere": "where_index",
    "tensor_array_to_tensor": Spelling(
        "registry.tensor_array_to_tensor",
        lambda f, arrays, axis: f(arrays, axis=axis)[0],
        kernel="array_to_tensor",
    ),
}
