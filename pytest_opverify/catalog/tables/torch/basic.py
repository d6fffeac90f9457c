"""torch's API, whose built-in functions take NumPy's `axis` for their `dim`."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytest_opverify.catalog.spelling import (
    Difference,
    Function,
    Spelling,
    having,
    linear_softplus,
    renamed,
    signed_total,
)


def _lower_median(x: Any, axis: int) -> Any:
    return np.quantile(x, 0.5, axis, method="lower")


def _bounded_cross_entropy(x: Any, target: Any) -> Any:
    if x.shape != target.shape:
        raise ValueError("each element needs a target")
    return (target - 1) * np.maximum(np.log1p(-x), -100) - target * np.maximum(np.log(x), -100)


def _unique_all(unique: Function, x: Any) -> Any:
    """torch does not return the first index of each value."""
    import torch

    values, inverse, counts = unique(x, return_inverse=True, return_counts=True)
    order = torch.argsort(inverse, stable=True)
    return values, order[counts.cumsum(0) - counts], inverse, counts


def _attention(f: Function, query: Any, key: Any, value: Any, causal: bool) -> Any:
    heads_first = (x.transpose(1, 2) for x in (query, key, value))
    return f(*heads_first, is_causal=causal).transpose(1, 2)


def _assign_value(tensor: Function, x: Any) -> Any:
    return tensor(x.tolist(), dtype=x.dtype, device=x.device).reshape(x.shape)


def _loss(name: str) -> Spelling:
    return Spelling(name, having(reduction="none"))


_DIM, _POOL = renamed(axis="dim"), renamed(size="kernel_size")
_PROMOTED = signed_total("the note in help(torch.sum)")
_LOSSES = (
    *("mse_loss", "l1_loss", "huber_loss", "kl_div", "nll_loss", "cross_entropy"),
    "binary_cross_entropy_with_logits",
)

SPELLINGS = {
    "pow_scalar": "pow",
    "conj": "conj_physical",
    "bitwise_invert": "bitwise_not",
    "equal": "eq",
    **{name: Spelling(name, differs=_PROMOTED) for name in ("sum", "cumsum", "cumprod")},
    "prod": Spelling(
        "prod", lambda f, x, axis: f(x) if axis is None else f(x, axis), differs=_PROMOTED
    ),
    "max": "amax",
    "min": "amin",
    "var": Spelling("var", having(correction=0)),
    "std": Spelling("std", having(correction=0)),
    "logsumexp": Spelling("logsumexp", lambda f, x, axis: f(x, (0, 1) if axis is None else axis)),
    "median": Spelling(
        "median",
        lambda f, x, axis: f(x, axis).values,
        differs=Difference(
            "of two middle values it is the lower", "help(torch.median)", ref=_lower_median
        ),
    ),
    "cummax": Spelling("cummax", lambda f, x, axis: f(x, axis).values),
    "nonzero": Spelling("nonzero", having(as_tuple=True)),
    "sort": Spelling("sort", lambda f, x, axis: f(x, axis).values),
    "argsort": Spelling("argsort", having(stable=True)),
    "top_k": Spelling("topk", lambda f, x, k: f(x, k).values),
    "unique_values": "unique",
    "unique_counts": Spelling("unique", having(return_counts=True)),
    "unique_inverse": Spelling("unique", having(return_inverse=True)),
    "unique_all": Spelling("unique", _unique_all),
    "broadcast_arrays": "broadcast_tensors",
    "broadcast_to": Spelling("broadcast_to", lambda f, x, copies: f(x, (copies, *x.shape[:-1], 5))),
    "unstack": "unbind",
    "expand_dims": "unsqueeze",
    "flip": Spelling("flip", lambda f, x, axis: f(x, [axis])),
    "roll": Spelling("roll", renamed(shift="shifts", axis="dims")),
    "permute_dims": Spelling("permute", renamed(axes="dims")),
    "repeat": "repeat_interleave",
    "tile": Spelling("tile", renamed(reps="dims")),
    "tril": Spelling("tril", renamed(k="diagonal")),
    "triu": Spelling("triu", renamed(k="diagonal")),
    "pad": Spelling("pad", lambda f, x, pad_width: f(x, (*pad_width[1], *pad_width[0]))),
    "take": Spelling("index_select", lambda f, x, index, axis: f(x, axis, index)),
    "take_along_axis": Spelling("gather", lambda f, x, index, axis: f(x, axis, index)),
    "gather_nd": Spelling("aten::index", lambda f, x, index: f(x, list(index.T))),
    "put_along_axis": Spelling("scatter", lambda f, x, i, values, axis: f(x, axis, i, values)),
    "scatter_add": Spelling("scatter_add", lambda f, x, i, values, axis: f(x, axis, i, values)),
    "index_add": Spelling("index_add", lambda f, x, index, values: f(x, 0, index, values)),
    "extract": Spelling("masked_select", lambda f, condition, x: f(x, condition)),
    "tensordot": Spelling("tensordot", renamed(axes="dims")),
    "linear": Spelling("linear", lambda f, x, weight, bias: f(x, weight.T, bias)),
    "gelu_tanh": Spelling("gelu", having(approximate="tanh")),
    "softplus": Spelling("softplus", differs=linear_softplus("help(torch.nn.functional.softplus)")),
    "log_sigmoid": "logsigmoid",
    "softmax": Spelling("softmax", _DIM),
    "log_softmax": Spelling("log_softmax", _DIM),
    "attention": Spelling("scaled_dot_product_attention", _attention),
    "layer_norm": Spelling("layer_norm", lambda f, x, w, b, eps: f(x, x.shape[-1:], w, b, eps)),
    "rms_norm": Spelling("rms_norm", lambda f, x, w, eps: f(x, x.shape[-1:], w, eps)),
    "batch_norm": Spelling(
        "batch_norm", lambda f, x, w, b, eps: f(x, None, None, w, b, training=True, eps=eps)
    ),
    "batch_norm_inference": "batch_norm",
    "instance_norm": Spelling(
        "instance_norm", lambda f, x, w, b, eps: f(x, weight=w, bias=b, eps=eps)
    ),
    "group_norm": Spelling("group_norm", lambda f, x, w, b, groups, eps: f(x, groups, w, b, eps)),
    **{name: _loss(name) for name in _LOSSES},
    "binary_cross_entropy": Spelling(
        "binary_cross_entropy",
        having(reduction="none"),
        differs=Difference(
            "its logarithms stop at -100", "help(torch.nn.BCELoss)", ref=_bounded_cross_entropy
        ),
    ),
    "max_pool1d": Spelling("max_pool1d", _POOL),
    "max_pool2d": Spelling("max_pool2d", _POOL),
    "avg_pool2d": Spelling("avg_pool2d", _POOL),
    "global_avg_pool2d": Spelling("adaptive_avg_pool2d", having(output_size=1)),
    "assign": "clone",
    "assign_value": Spelling("tensor", _assign_value),
    "meshgrid": Spelling("meshgrid", having(indexing="ij")),
    "tensor_array_to_tensor": "cat",
}
