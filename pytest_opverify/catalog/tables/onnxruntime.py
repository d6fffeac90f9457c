"""ONNX's operators, each a model of one node. An `adapt` gets NumPy arrays here."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytest_opverify.catalog.spelling import (
    Difference,
    Function,
    Spelling,
    having,
    keeps_dtype,
    renamed,
)


def _reduce(f: Function, x: Any, axis: int | None) -> Any:
    return f(x, None if axis is None else [axis], keepdims=0)


def _total(name: str, adapt: Function | None = None) -> Spelling:
    return Spelling(name, adapt, differs=keeps_dtype(f"ONNX's schema of {name}"))


def _conv(
    f: Function, x: Any, weight: Any,
    stride: int = 1, padding: int = 0, dilation: int = 1, groups: int = 1,
) -> Any:  # fmt: skip
    rank = x.ndim - 2
    sizes = {"strides": [stride] * rank, "pads": [padding] * 2 * rank}
    return f(x, weight, **sizes, dilations=[dilation] * rank, group=groups)


def _pool(name: str, **fixed: int) -> Spelling:
    def adapt(f: Function, x: Any, size: int, stride: int, padding: int) -> Any:
        rank = x.ndim - 2
        sizes = {"strides": [stride] * rank, "pads": [padding] * 2 * rank}
        return f(x, kernel_shape=[size] * rank, **sizes, **fixed)

    return Spelling(name, adapt)


def _attention(f: Function, query: Any, key: Any, value: Any, causal: bool) -> Any:
    heads_first = (x.swapaxes(1, 2) for x in (query, key, value))
    return f(*heads_first, is_causal=int(causal)).swapaxes(1, 2)


_EPSILON = renamed(eps="epsilon")
# Their kernels are registered for these, and refuse to add them.
_HALF = ("float16", "bfloat16")
_CAPITALIZED = (
    *("abs", "sign", "reciprocal", "sqrt", "add", "pow", "ceil", "floor", "round", "exp", "log"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "equal", "less", "greater", "erf", "where", "concat", "relu", "elu", "selu"),
    *("celu", "gelu", "mish", "softplus", "softsign", "softmax"),
)

SPELLINGS = {
    **{name: name.capitalize() for name in _CAPITALIZED},
    "negative": "Neg",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "remainder": Spelling("Mod"),
    "fmod": Spelling("Mod", having(fmod=1)),
    "pow_scalar": Spelling("Pow", lambda f, x, exponent: f(x, np.array(exponent, x.dtype))),
    "maximum": "Max",
    "minimum": "Min",
    "clip": "Clip",
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor",
    "bitwise_invert": "BitwiseNot",
    "bitwise_left_shift": Spelling("BitShift", having(direction="LEFT")),
    "bitwise_right_shift": Spelling("BitShift", having(direction="RIGHT")),
    "less_equal": "LessOrEqual",
    "greater_equal": "GreaterOrEqual",
    "isinf": "IsInf",
    "isnan": "IsNaN",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_xor": "Xor",
    "logical_not": "Not",
    "all": Spelling("ReduceMin", _reduce),
    "any": Spelling("ReduceMax", _reduce),
    "expit": "Sigmoid",
    "sum": _total("ReduceSum", _reduce),
    "prod": _total("ReduceProd", _reduce),
    "mean": Spelling("ReduceMean", _reduce),
    "max": Spelling("ReduceMax", _reduce),
    "min": Spelling("ReduceMin", _reduce),
    "logsumexp": Spelling("ReduceLogSumExp", _reduce),
    "vector_norm": Spelling("ReduceL2", _reduce),
    "cumsum": _total("CumSum"),
    "cumprod": _total("CumProd"),
    "argmax": Spelling("ArgMax", having(keepdims=0)),
    "argmin": Spelling("ArgMin", having(keepdims=0)),
    "nonzero": Spelling("NonZero", lambda f, x: tuple(f(x))),
    "top_k": Spelling("TopK", lambda f, x, k: f(x, [k])[0]),
    "unique_values": Spelling(
        "Unique",
        differs=Difference(
            "all NaNs count as one value",
            "Unique in onnx.reference",
            ref=np.unique,
            dtypes="floating",
        ),
    ),
    "broadcast_to": Spelling("Expand", lambda f, x, copies: f(x, [copies, *x.shape[:-1], 5])),
    "expand_dims": Spelling("Unsqueeze", lambda f, x, axis: f(x, [axis])),
    "squeeze": Spelling("Squeeze", lambda f, x, axis: f(x, [axis])),
    "reshape": "Reshape",
    "flip": Spelling("Slice", lambda f, x, axis: f(x, *np.array([[-1], [-(2**62)], [axis], [-1]]))),
    "permute_dims": Spelling("Transpose", renamed(axes="perm")),
    "tile": Spelling("Tile", renamed(reps="repeats")),
    "tril": Spelling("Trilu", having(upper=0)),
    "triu": "Trilu",
    "pad": Spelling("Pad", lambda f, x, pad_width: f(x, np.transpose(pad_width).ravel())),
    "take": "Gather",
    "take_along_axis": "GatherElements",
    "gather_nd": "GatherND",
    "put_along_axis": "ScatterElements",
    "scatter_add": Spelling("ScatterElements", having(reduction="add"), lacks=_HALF),
    "index_add": Spelling(
        "ScatterND",
        lambda f, x, index, values: f(x, index[:, None], values, reduction="add"),
        lacks=_HALF,
    ),
    "extract": Spelling("Compress", lambda f, condition, x: f(x, condition.ravel())),
    "embedding": Spelling("Gather", lambda f, index, table: f(table, index)),
    "matmul": "MatMul",
    "bmm": "MatMul",
    "einsum": Spelling("Einsum", lambda f, subscripts, x, y: f(x, y, equation=subscripts)),
    "linear": "Gemm",
    "leaky_relu": "LeakyRelu",
    "prelu": "PRelu",
    "gelu_tanh": Spelling("Gelu", having(approximate="tanh")),
    "hardsigmoid": Spelling("HardSigmoid", having(alpha=1 / 6)),
    "hardswish": "HardSwish",
    "log_softmax": "LogSoftmax",
    "attention": Spelling("Attention", _attention),
    "layer_norm": Spelling("LayerNormalization", _EPSILON),
    "rms_norm": Spelling("RMSNormalization", _EPSILON),
    "batch_norm_inference": Spelling(
        "BatchNormalization", lambda f, x, mean, var, w, b, eps: f(x, w, b, mean, var, epsilon=eps)
    ),
    "instance_norm": Spelling("InstanceNormalization", _EPSILON),
    "group_norm": Spelling("GroupNormalization", renamed(groups="num_groups", eps="epsilon")),
    "nll_loss": Spelling("NegativeLogLikelihoodLoss", having(reduction="none")),
    "cross_entropy": Spelling("SoftmaxCrossEntropyLoss", having(reduction="none")),
    **{f"conv{rank}d": Spelling("Conv", _conv) for rank in (1, 2, 3)},
    "conv_transpose2d": Spelling(
        "ConvTranspose", lambda f, x, weight, stride: f(x, weight, strides=[stride] * 2)
    ),
    "max_pool1d": _pool("MaxPool"),
    "max_pool2d": _pool("MaxPool"),
    "avg_pool2d": _pool("AveragePool", count_include_pad=1),
    "global_avg_pool2d": "GlobalAveragePool",
    "rotary_embedding": Spelling(
        "RotaryEmbedding",
        lambda f, x, sin, cos, interleaved: f(
            x.swapaxes(1, 2),
            *(np.stack([a] * len(x)) for a in (cos, sin)),
            interleaved=int(interleaved),
        ).swapaxes(1, 2),
    ),
    "assign": "Identity",
    "argwhere": Spelling("NonZero", lambda f, x: f(x).T),
    "tensor_array_to_tensor": "ConcatFromSequence",
}
