"""JAX's API. It has no layers or losses, so those are put together as its libraries do."""

from __future__ import annotations

import inspect
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from pytest_opverify.catalog.spelling import Difference, Function, Spelling, having, keeps_dtype

_STATIC = ("axis", "causal", "eps", "groups", "padding", "size", "stride")


def _program(function: Function, adapt: Function | None = None) -> Spelling:
    """Compiled whole, as in a model. Step by step, each step of each shape is a compilation."""
    static = [name for name in inspect.signature(function).parameters if name in _STATIC]
    return Spelling(jax.jit(function, static_argnames=static), adapt)


def _trimmed(function: Function, count: Function) -> Spelling:
    """One program for each shape, whose results have room for every element of the input."""

    def adapt(f: Function, x: Any) -> Any:
        found, length = f(x), count(np.asarray(x))

        def trim(part: Any, name: str = "") -> Any:
            kept = np.asarray(part)[: None if name == "inverse_indices" else length]
            return jax.device_put(kept, part.sharding)

        if isinstance(found, tuple):
            return tuple(map(trim, found, getattr(found, "_fields", [""] * len(found))))
        return trim(found)

    return _program(lambda x: function(x, size=x.size), adapt)


def _single(x: Any) -> Any:
    """Statistics are taken in float32 at least."""
    return x.astype(jnp.promote_types(x.dtype, "float32"))


def _standardized(x: Any, axis: int | tuple[int, ...], eps: float) -> Any:
    return jax.nn.standardize(_single(x), axis, epsilon=eps, algorithm="stable")


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    return (x * weight[:, None] + bias[:, None]).astype(weight.dtype)


def _rms_norm(x: Any, weight: Any, eps: float) -> Any:
    squares = jnp.mean(jnp.square(_single(x)), -1, keepdims=True)
    return (x * lax.rsqrt(squares + eps) * weight).astype(x.dtype)


def _batch_norm_inference(x: Any, mean: Any, var: Any, weight: Any, bias: Any, eps: float) -> Any:
    scale = lax.rsqrt(_single(var) + eps)
    return _affine((_single(x) - mean[:, None]) * scale[:, None], weight, bias)


def _group_norm(x: Any, weight: Any, bias: Any, groups: int, eps: float) -> Any:
    grouped = x.reshape(len(x), groups, x.shape[1] // groups, x.shape[2])
    return _affine(_standardized(grouped, (2, 3), eps).reshape(x.shape), weight, bias)


def _huber_loss(x: Any, target: Any) -> Any:
    size = jnp.abs(x - target)
    inner = jnp.minimum(size, 1)
    return inner * (size - inner / 2)


def _binary_cross_entropy(x: Any, target: Any) -> Any:
    return -jax.scipy.special.xlogy(target, x) - jax.scipy.special.xlog1py(1 - target, -x)


def _nll_loss(x: Any, target: Any) -> Any:
    return -jnp.take_along_axis(x, target[:, None], 1)[:, 0]


def _conv(
    f: Function, x: Any, weight: Any,
    stride: int = 1, padding: int = 0, dilation: int = 1, groups: int = 1,
) -> Any:  # fmt: skip
    rank = x.ndim - 2
    edges, dilations = [(padding, padding)] * rank, [dilation] * rank
    return f(x, weight, [stride] * rank, edges, None, dilations, feature_group_count=groups)


def _conv_transpose2d(f: Function, x: Any, weight: Any, stride: int) -> Any:
    edges, layout = [(n - 1, n - 1) for n in weight.shape[2:]], ("NCHW", "OIHW", "NCHW")
    return f(x, weight, (stride, stride), edges, dimension_numbers=layout, transpose_kernel=True)


def _pool(x: Any, start: float, step: Function, size: int, stride: int, padding: int) -> Any:
    rank = x.ndim - 2
    window, strides = ((1, 1, *[length] * rank) for length in (size, stride))
    edges = [(0, 0)] * 2 + [(padding, padding)] * rank
    return lax.reduce_window(x, start, step, window, strides, edges)


def _max_pool(x: Any, size: int, stride: int, padding: int) -> Any:
    return _pool(x, -jnp.inf, lax.max, size, stride, padding)


def _avg_pool2d(x: Any, size: int, stride: int, padding: int) -> Any:
    return (_pool(_single(x), 0.0, lax.add, size, stride, padding) / size**2).astype(x.dtype)


def _scatter_add(x: Any, index: Any, values: Any, axis: int) -> Any:
    grid = list(jnp.indices(index.shape, sparse=True))
    grid[axis] = index
    return x.at[tuple(grid)].add(values)


EVERYWHERE = Difference(
    "subnormal numbers are flushed to zero",
    '"JAX - The Sharp Bits", under "Miscellaneous divergences from NumPy"',
    skip="subnormals",
    # It computes float16 in float32, where those values are normal.
    dtypes=["bfloat16", "float32", "float64", "complex"],
)

SPELLINGS = {
    "pow_scalar": "power",
    "cumsum": Spelling("cumsum", differs=keeps_dtype("help(jax.numpy.cumsum)")),
    "cumprod": Spelling("cumprod", differs=keeps_dtype("help(jax.numpy.cumprod)")),
    "searchsorted": Spelling(
        "searchsorted",
        differs=Difference(
            "the indices are int32", "the source of jax.numpy.searchsorted", out_dtype="int32"
        ),
    ),
    **{
        name: _program(getattr(jax.scipy.special, name))
        for name in ("gammainc", "gammaincc", "i1", "i1e", "i0e", "digamma", "logit", "erfinv")
    },
    "logsumexp": _program(lambda x, axis: jax.nn.logsumexp(x, axis)),
    "vector_norm": _program(lambda x, axis: jnp.linalg.vector_norm(x, axis=axis)),
    "cummax": _program(lax.cummax),
    "logcumsumexp": _program(lax.cumlogsumexp),
    "nonzero": _trimmed(jnp.nonzero, np.count_nonzero),
    "argwhere": _trimmed(jnp.argwhere, np.count_nonzero),
    "extract": _program(
        jnp.extract, lambda f, mask, x: f(mask, x, size=int(np.count_nonzero(np.asarray(mask))))
    ),
    **{
        name: _trimmed(getattr(jnp, name), lambda x: len(set(x.tolist())))
        for name in ("unique_values", "unique_counts", "unique_inverse", "unique_all")
    },
    "isin": _program(lambda x, members: jnp.isin(x, members)),
    "take": _program(lambda x, index, axis: jnp.take(x, index, axis)),
    "top_k": Spelling("lax.top_k", lambda f, x, k: f(x, k)[0]),
    "broadcast_to": Spelling("broadcast_to", lambda f, x, copies: f(x, (copies, *x.shape[:-1], 5))),
    "permute_dims": "transpose",
    "gather_nd": _program(lambda x, index: x[index[:, 0], index[:, 1]]),
    "put_along_axis": Spelling("put_along_axis", having(inplace=False)),
    "scatter_add": _program(_scatter_add),
    "index_add": _program(lambda x, index, values: x.at[index].add(values)),
    "embedding": Spelling("take", lambda f, index, table: f(table, index, 0)),
    "vecdot": _program(lambda x, y: jnp.vecdot(x, y)),
    "bmm": "lax.batch_matmul",
    "linear": _program(lambda x, weight, bias: x @ weight + bias),
    "prelu": "leaky_relu",
    "gelu": _program(lambda x: jax.nn.gelu(x, approximate=False)),
    "gelu_tanh": _program(lambda x: jax.nn.gelu(x, approximate=True)),
    "softsign": "soft_sign",
    "hardsigmoid": "hard_sigmoid",
    "hardswish": "hard_swish",
    "hardtanh": "hard_tanh",
    "softmax": _program(jax.nn.softmax),
    "attention": _program(
        lambda q, k, v, causal: jax.nn.dot_product_attention(q, k, v, is_causal=causal)
    ),
    "layer_norm": _program(
        lambda x, w, b, eps: (_standardized(x, -1, eps) * w + b).astype(x.dtype)
    ),
    "rms_norm": _program(_rms_norm),
    "batch_norm": _program(lambda x, w, b, eps: _affine(_standardized(x, (0, 2), eps), w, b)),
    "batch_norm_inference": _program(_batch_norm_inference),
    "instance_norm": _program(lambda x, w, b, eps: _affine(_standardized(x, 2, eps), w, b)),
    "group_norm": _program(_group_norm),
    "mse_loss": _program(lambda x, target: jnp.square(x - target)),
    "l1_loss": _program(lambda x, target: jnp.abs(x - target)),
    "huber_loss": _program(_huber_loss),
    "kl_div": _program(lambda x, target: jax.scipy.special.xlogy(target, target) - target * x),
    "binary_cross_entropy": _program(_binary_cross_entropy),
    "binary_cross_entropy_with_logits": _program(
        lambda x, target: (1 - target) * x - jax.nn.log_sigmoid(x)
    ),
    "nll_loss": _program(_nll_loss),
    "cross_entropy": _program(lambda x, target: _nll_loss(jax.nn.log_softmax(x), target)),
    **{f"conv{rank}d": Spelling("lax.conv_general_dilated", _conv) for rank in (1, 2, 3)},
    "conv_transpose2d": Spelling("lax.conv_transpose", _conv_transpose2d),
    "max_pool1d": _program(_max_pool),
    "max_pool2d": _program(_max_pool),
    "avg_pool2d": _program(_avg_pool2d),
    "global_avg_pool2d": Spelling("mean", having(axis=(2, 3), keepdims=True)),
    "assign": "copy",
    "assign_value": Spelling("array", lambda f, x: f(x.tolist(), x.dtype).reshape(x.shape)),
    "meshgrid": _program(lambda x, y: jnp.meshgrid(x, y, indexing="ij")),
    "tensor_array_to_tensor": "concatenate",
}
