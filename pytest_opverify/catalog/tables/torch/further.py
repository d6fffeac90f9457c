"""The operators beyond the basic ones in torch. An update returns the tensors that it was given."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_opverify.catalog.operators import linalg, optimizers
from pytest_opverify.catalog.spelling import (
    Difference,
    Function,
    Spelling,
    having,
    in_order,
    renamed,
)


def _optimizer(name: str, slots: str, has_powers: bool = False, **fixed: Any) -> Function:
    """One step of torch's own optimizer, whose state is put into `slots`."""

    def update(param: Any, grad: Any, *state: Any, step: int = 1, **attrs: Any) -> Any:
        import torch

        rows = (
            list(zip(param, grad, *state, strict=True))
            if isinstance(param, list)
            else [(param, grad, *state)]
        )
        optimizer = getattr(torch.optim, name)([row[0] for row in rows], **attrs, **fixed)
        for own, own.grad, *kept in rows:
            count = torch.tensor(step - 1.0, device=own.device if "fused" in fixed else "cpu")
            optimizer.state[own].update(zip(slots.split(), kept, strict=True), step=count)
        if name == "NAdam":
            momenta = optimizers.nadam_momenta(attrs["betas"][0], attrs["momentum_decay"], step - 1)
            optimizer.state[param]["mu_product"] = torch.tensor(
                math.prod(momenta), dtype=param.dtype
            )
        optimizer.step()
        if has_powers:
            return param, *state, param.new_tensor(attrs["betas"]) ** (count.item() + 1)
        return param, *state

    return update


def _rmsprop(
    param: Any,
    grad: Any,
    square: Any,
    velocity: Any,
    lr: float,
    alpha: float,
    eps: float,
    momentum: float,
) -> Any:
    square = alpha * square + (1 - alpha) * grad * grad
    velocity = momentum * velocity + grad / (np.sqrt(square) + eps)
    return param - lr * velocity, square, velocity


def _unscale(f: Function, grads: Sequence[Any], scale: float) -> Any:
    found = grads[0].new_zeros(1).float()
    f(grads, found, found + 1 / scale)
    return [grad.masked_fill(found > 0, 0) for grad in grads], found > 0


def _typed(name: str) -> Spelling:
    return Spelling(name, lambda f, x, *args: f(*args, dtype=x.dtype, device=x.device))


def _recurrent(name: str, state_of: Function) -> Spelling:
    return Spelling(
        name,
        lambda f, x, state, weights: f(
            x, state_of(state), weights, True, 1, 0.0, True, False, False
        ),
    )


def _ctc_loss(f: Function, x: Any, labels: Any) -> Any:
    lengths = ([length] * len(labels) for length in (len(x), labels.shape[1]))
    return f(x.log_softmax(-1), labels, *lengths, reduction="none")


def _interpolation(mode: str) -> Spelling:
    return Spelling(
        "interpolate",
        lambda f, x, size, aligned: f(x, size, mode=mode, align_corners=aligned or None),
    )


_MOMENTS = "exp_avg exp_avg_sq"
_HALVES = ("float16", "bfloat16")
_VALUES = in_order(result=0)

SPELLINGS = {
    "sgd": _optimizer("SGD", ""),
    "momentum": _optimizer("SGD", "momentum_buffer"),
    "adam": _optimizer("Adam", _MOMENTS, has_powers=True),
    "adamw": _optimizer("AdamW", _MOMENTS, has_powers=True),
    "adamax": _optimizer("Adamax", "exp_avg exp_inf"),
    "nadam": _optimizer("NAdam", _MOMENTS),
    "radam": _optimizer("RAdam", _MOMENTS),
    "adagrad": _optimizer("Adagrad", "sum"),
    "adadelta": _optimizer("Adadelta", "square_avg acc_delta"),
    "rmsprop": Spelling(
        _optimizer("RMSprop", "square_avg momentum_buffer"),
        differs=Difference(
            "eps is outside the root, and lr outside the velocity", "help(torch.optim.RMSprop)",
            ref=_rmsprop,
        ),
    ),
    "rprop": _optimizer("Rprop", "prev step_size"),
    "merged_momentum": _optimizer("SGD", "momentum_buffer", foreach=True),
    "merged_adam": _optimizer("Adam", _MOMENTS, foreach=True),
    "fused_adamw": _optimizer("AdamW", _MOMENTS, fused=True),
    "check_finite_and_unscale": Spelling("_amp_foreach_non_finite_check_and_unscale_", _unscale),
    "update_loss_scaling": Spelling(
        "_amp_update_scale_",
        lambda f, scale, good, found, *more: (f(scale, good, found.float(), *more), good),
        lacks="float64",
    ),
    "l1_norm": Spelling("linalg.vector_norm", in_order(1)),
    "quantize_per_channel_linear": Spelling(
        "fake_quantize_per_channel_affine",
        lambda f, x, step: (f(x, step, (step * 0).int(), 0, -128, 127) / step[:, None]).round(),
        lacks=(*_HALVES, "float64"),
    ),
    "index_sample": Spelling("take_along_dim", in_order(1)),
    "thresholded_relu": Spelling("threshold", in_order(1, 0)),
    "lstm_layer": _recurrent("lstm", tuple),
    "gru_layer": _recurrent("gru", lambda state: state[0]),
    "ctc_loss": Spelling("ctc_loss", _ctc_loss, lacks=_HALVES),
    "unfold": Spelling("unfold", renamed(size="kernel_size")),
    "fold": Spelling("fold", lambda f, x, shape, size, stride: f(x, shape, size, stride=stride)),
    "conv_transpose3d": Spelling("conv_transpose3d", lambda f, x, w, stride: f(x, w, None, stride)),
    "depthwise_conv_transpose2d": Spelling(
        "conv_transpose2d", lambda f, x, w, stride: f(x, w, stride=stride, groups=len(w))
    ),
    "max_pool3d": Spelling("max_pool3d", in_order()),
    "avg_pool3d": Spelling("avg_pool3d", in_order(), lacks=_HALVES),
    **{name: Spelling(name, lacks=_HALVES) for name in ("binomial", "local_response_norm")},
    **{f"max_pool{n}d_with_index": f"max_pool{n}d_with_indices" for n in (2, 3)},
    **{f"max_unpool{n}d": Spelling(f"max_unpool{n}d", in_order(2)) for n in (2, 3)},
    "adaptive_mean_pool2d": "adaptive_avg_pool2d",
    **{
        f"interpolate_{mode}": _interpolation(mode)
        for mode in ("nearest", "linear", "bilinear", "bicubic", "trilinear")
    },
    "grid_sample": Spelling("grid_sample", lambda f, x, grid, *more: f(x, grid, "bilinear", *more)),
    **{
        f"pad_{mode}": Spelling("pad", in_order(mode))
        for mode in ("reflect", "replicate", "circular")
    },
    "cholesky_solve": Spelling("cholesky_solve", lambda f, b, low: f(b, low.tril())),
    "matrix_rank_relative": Spelling("linalg.matrix_rank", lambda f, x, rtol: f(x, rtol=rtol)),
    "interpolate_antialias": Spelling(
        "interpolate", having(mode="bilinear", antialias=True), lacks=_HALVES
    ),
    "solve": "linalg.solve",
    "solve_triangular": Spelling("linalg.solve_triangular", having(upper=True)),
    "least_squares": Spelling("linalg.lstsq", _VALUES),
    "lu_solve": "linalg.lu_solve",
    "cholesky": "linalg.cholesky",
    "matrix_rank": "linalg.matrix_rank",
    **{
        f"{name}_form": Spelling(f"linalg.{name}", getattr(linalg, f"{name}_form"))
        for name in ("qr", "svd", "eigh", "eig", "eigvals")
    },
    "cross": "linalg.cross",
    "renorm_rows": Spelling("renorm", lambda f, x, most: f(x, 2, 0, most)),
    "stft": Spelling(
        "stft",
        lambda f, x, window, hop: f(
            x, len(window), hop, window=window, center=False, return_complex=True
        ),
    ),
    "frame": Spelling("Tensor.unfold", lambda f, x, length, hop: f(x, -1, length, hop).mT),
    "as_complex": Spelling("view_as_complex", lambda f, x: f(x.contiguous().clone())),
    "as_real": "view_as_real",
    "uniform_like": Spelling("rand_like", lambda f, x, low, high: low + (high - low) * f(x)),
    "normal_like": Spelling(
        "normal", lambda f, x, *more: f(*more, x.shape, dtype=x.dtype, device=x.device)
    ),
    "truncated_normal_like": Spelling(
        "nn.init.trunc_normal_", lambda f, x, *more: f(x.clone(), *more)
    ),
    "randperm_like": Spelling("randperm", lambda f, x: f(len(x), dtype=x.dtype, device=x.device)),
    **{f"fill_{name}": f"Tensor.{name}_" for name in ("uniform", "normal", "exponential")},
    "standard_gamma": Spelling("_standard_gamma", lacks=_HALVES),
    "dirichlet": Spelling("_sample_dirichlet", lacks=_HALVES),
    "rrelu": Spelling("rrelu", having(training=True), lacks="float16"),
    **{
        f"{name}_as": _typed(name)
        for name in (
            "arange", "linspace", "logspace", "eye", "full", "tril_indices", "triu_indices",
        )
    },
    "fill": "Tensor.fill_",
    "fill_diagonal": "Tensor.fill_diagonal_",
    "cast_from": Spelling("Tensor.to", lambda f, other, x: f(x, other.dtype)),
    "cast_to_int32": "Tensor.int",
    "flatten": Spelling("flatten", in_order(1)),
    "split": Spelling("chunk", in_order(1)),
    "split_sizes": Spelling("split", in_order(1)),
    **{
        name: Spelling("aten::slice", lambda f, x, *ends: f(x, 1, *ends))
        for name in ("slice_columns", "stride_columns")
    },
    "sliding_windows": Spelling("Tensor.unfold", lambda f, x, *more: f(x, 1, *more)),
    "expand_as": "Tensor.expand_as",
    "sum_as": Spelling("Tensor.sum_to_size", lambda f, x, y: f(x, y.shape)),
    "repeat_each": Spelling("repeat_interleave", in_order(0)),
    "gather_rows": Spelling("aten::index", lambda f, x, index: f(x, [index])),
    "scatter_rows": Spelling("index_copy", lambda f, x, index, values: f(x, 0, index, values)),
    "scatter_nd_add": Spelling(
        "index_put", lambda f, x, index, values: f(x, tuple(index.T), values, True)
    ),
    "set_columns": Spelling("slice_scatter", in_order(1, 1, None, 2)),
    "cummin": Spelling("cummin", _VALUES),
    "reduce_max": Spelling("max", _VALUES),
    "reduce_min": Spelling("min", _VALUES),
    "mean_all": "mean",
    "kth_value": Spelling("kthvalue", _VALUES),
    "most_frequent": Spelling("mode", _VALUES),
    "nanmedian": Spelling("nanmedian", _VALUES),
    "histogram_counts": Spelling("histc", lambda f, *args: f(*args).long()),
    "unique_consecutive": Spelling(
        "unique_consecutive", having(return_inverse=True, return_counts=True)
    ),
    "trunc_divide": Spelling("div", having(rounding_mode="trunc")),
    "view_as_rows": Spelling("flatten", in_order(0, 1)),
    "array_equal": "equal",
    "segment_reduce": Spelling(
        "segment_reduce", lambda f, x, groups, reduce: f(x, reduce, lengths=groups.bincount())
    ),
}  # fmt: skip
