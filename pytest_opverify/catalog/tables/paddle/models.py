"""Optimizers, quantization and layers in Paddle. An update returns the tensors that it got."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_opverify.catalog.operators import optimizers
from pytest_opverify.catalog.spelling import (
    Difference,
    Function,
    Spelling,
    having,
    in_order,
    renamed,
)
from pytest_opverify.catalog.tables.paddle.calls import like, raw, tensor


def _updating(name: str, arguments: Function, **options: Any) -> Spelling:
    """`arguments` turns the catalog's into the kernel's."""

    def adapt(f: Function, param: Any, grad: Any, *state: Any, **attrs: Any) -> Any:
        f(*arguments(param, grad, *state, **attrs))
        return param, *state

    return raw(name, adapt, **options)


def _with_powers(name: str, arguments: Function) -> Spelling:
    """For a kernel that also advances the powers of the betas."""

    def adapt(
        f: Function,
        p: Any,
        g: Any,
        m: Any,
        v: Any,
        lr: float,
        step: int,
        betas: Any,
        eps: float,
        weight_decay: float = 0,
    ) -> Any:
        import paddle

        powers = [like(p, beta**step) for beta in betas]
        f(p, g, like(p, lr), m, v, *arguments(powers, *betas, eps, weight_decay))
        return p, m, v, paddle.concat(powers)

    return raw(name, adapt)


def _each(params: Sequence[Any], value: float) -> list[Any]:
    return [like(param, value) for param in params]


def _nadam(
    p: Any,
    g: Any,
    m: Any,
    v: Any,
    lr: float,
    step: int,
    betas: Any,
    eps: float,
    momentum_decay: float,
) -> Any:
    product = math.prod(optimizers.nadam_momenta(betas[0], momentum_decay, step - 1))
    past = (
        like(p, x).tile([p.size]).reshape(p.shape)
        for x in (0.96 ** (step - 1), betas[1] ** (step - 1), product)
    )
    return p, g, like(p, lr), *past, m, v, None, *betas, eps, momentum_decay, False


def _radam(p: Any, g: Any, m: Any, v: Any, lr: float, step: int, betas: Any, eps: float) -> Any:
    first, second = (beta ** (step - 1) for beta in betas)
    past = (
        like(p, x).tile([p.size]).reshape(p.shape)
        for x in (first, second, (step - 1) * second / (1 - second))
    )
    return p, g, like(p, lr), *past, m, v, None, *betas, eps, False


def _adamax(
    param: Any, grad: Any, mean: Any, peak: Any, lr: float, step: int, betas: Any, eps: float
) -> Any:
    mean, peak = (
        betas[0] * mean + (1 - betas[0]) * grad,
        np.maximum(betas[1] * peak + eps, abs(grad)),
    )
    return param - lr / (1 - betas[0] ** step) * (mean / peak), mean, peak


def _unscale(f: Function, grads: Sequence[Any], scale: float) -> Any:
    found = f(grads, like(grads[0], scale))[1]
    return [grad.masked_fill(found, 0) for grad in grads], found


def _update_scale(
    f: Function, scale: Any, good: Any, found: Any, growth: float, backoff: float, interval: int
) -> Any:
    f(
        [like(scale, 1)],
        found,
        scale,
        good,
        tensor([0], "int32"),
        interval,
        1,
        growth,
        backoff,
        False,
    )
    return scale, good


def _linear_quantizer(name: str) -> Spelling:
    """It has no eager function. Its scale is that of the highest level."""
    return Spelling(f"registry.{name}", lambda f, x, step: f(x, step * 127, step * 0, quant_axis=0))


def _averaging(f: Function, x: Any, total: Any, count: Any, rate: float) -> Any:
    levels, peak, count, total = f(x, like(x, 1), total.clone(), count.clone(), rate, 8, False, 1)
    return levels, peak, total, count


def _rotary(f: Function, x: Any, sin: Any, cos: Any, interleaved: bool) -> Any:
    sin, cos = (a.repeat_interleave(2, 1) if interleaved else a.tile([1, 2]) for a in (sin, cos))
    return f(x, sin=sin, cos=cos, use_neox_rotary_style=interleaved)[0]


def _residual_norm(name: str, kernel: str) -> Spelling:
    return Spelling(
        f"incubate.nn.functional.{name}",
        lambda f, x, residual, w, b, eps: f(x, w, b, eps, begin_norm_axis=1, residual=residual)[:2],
        kernel=kernel,
    )


def _recurrent(mode: str) -> Spelling:
    def adapt(f: Function, x: Any, state: Any, weights: Any) -> Any:
        sizes = (x.shape[2], state[0].shape[2], 1)
        out, _, last = f(
            x, state, weights, None, tensor([0], "uint8"), 0.0, False, *sizes, mode, 0, False
        )
        return out, *last

    return raw("rnn", adapt)


def _lengths(batch: int, *lengths: int, dtype: str = "int64") -> list[Any]:
    return [tensor([length] * batch, dtype) for length in lengths]


def _interpolation(mode: str) -> Spelling:
    def adapt(f: Function, x: Any, size: Any, align_corners: bool) -> Any:
        layout = "NC" + "DHW"[-len(size) :]
        return f(x, list(size), mode=mode, align_corners=align_corners, data_format=layout)

    return Spelling("interpolate", adapt, kernel=f"{mode}_interp")


def _with_index(f: Function, x: Any, size: int) -> Any:
    values, index = f(x, size, return_mask=True)
    return values, index.astype("int64")


def _padding(mode: str) -> Spelling:
    return raw(
        "pad3d",
        lambda f, x, widths: f(x.unsqueeze(2), [*widths, 0, 0], mode, 0.0, "NCDHW").squeeze(2),
    )


def _regions(name: str, adapt: Function) -> Spelling:
    return Spelling(
        f"vision.ops.{name}",
        lambda f, x, boxes, *more: adapt(f, x, boxes, tensor([boxes.shape[0]], "int32"), *more),
    )


_QUANTIZERS: dict[str, Function] = {
    "fake_quantize_abs_max": in_order(8, 1),
    "fake_quantize_dequantize_abs_max": in_order(8, 1),
    "fake_channel_wise_quantize_abs_max": in_order(8, 1, 0, False),
    "fake_channel_wise_quantize_dequantize_abs_max": in_order(8, 1, 0),
    "fake_quantize_moving_average_abs_max": _averaging,
    "fake_quantize_dequantize_moving_average_abs_max": _averaging,
    "fake_dequantize_max_abs": in_order(127.0),
    "fake_channel_wise_dequantize_max_abs": lambda f, x, peak: f(x, [peak], [8], 0, 1),
}
# Not lazy, no master copy, its own powers, and not AMSGrad.
_PLAIN_ADAM = (False, 1000, False, False, False)

SPELLINGS = {
    "sgd": _updating("sgd_", lambda p, g, lr: (p, like(p, lr), g, None, False)),
    "momentum": _updating(
        "momentum_",
        lambda p, g, v, lr, momentum, nesterov, weight_decay: (
            p, g, v, like(p, lr), None, momentum, nesterov, "l2_decay", weight_decay, False, 1.0,
        ),
    ),
    "adam": _with_powers(
        "adam_",
        lambda powers, b1, b2, eps, decay: (None, *powers, None, None, b1, b2, eps, *_PLAIN_ADAM),
    ),
    "adamw": _with_powers(
        "adamw_",
        lambda powers, b1, b2, eps, decay: (
            None, *powers, None, None, b1, b2, eps, 1.0, decay, True, *_PLAIN_ADAM,
        ),
    ),
    "lamb": _with_powers(
        "lamb_",
        lambda powers, b1, b2, eps, decay: (*powers, None, None, decay, b1, b2, eps, False, False),
    ),
    "adamax": _updating(
        "adamax_",
        lambda p, g, m, peak, lr, step, betas, eps: (
            p, g, like(p, lr), m, peak, like(p, betas[0] ** step), None, *betas, eps, False,
        ),
        differs=Difference(
            "eps is added to the old peak", "help(paddle.optimizer.Adamax)", ref=_adamax
        ),
    ),
    "nadam": _updating("nadam_", _nadam),
    "radam": _updating("radam_", _radam),
    "adagrad": _updating(
        "adagrad_", lambda p, g, v, lr, eps: (p, g, v, like(p, lr), None, eps, False)
    ),
    "adadelta": _updating(
        "adadelta_", lambda *a, lr, rho, eps: (*a, like(a[0], lr), None, rho, eps, False)
    ),
    "rmsprop": _updating(
        "rmsprop_",
        lambda p, g, square, v, lr, alpha, eps, momentum: (
            p, square, g, v, like(p, lr), None, None, eps, alpha, momentum, False, False,
        ),
    ),
    "rprop": _updating(
        "rprop_",
        lambda *a, etas, step_sizes: (*a, None, like(a[0], *step_sizes), like(a[0], *etas), False),
    ),
    "asgd": _updating(
        "asgd_",
        lambda p, g, d, y, lr, batches: (p, g, like(p, lr), d, y, like(p, batches), None, False),
    ),
    "merged_momentum": _updating(
        "merged_momentum_",
        lambda p, g, v, lr, momentum, nesterov, weight_decay: (
            p, g, v, _each(p, lr), None, momentum, nesterov, ["l2_decay"] * len(p),
            [weight_decay] * len(p), False, 1.0,
        ),
        eager_only=True,
    ),
    "merged_adam": _updating(
        "merged_adam_",
        lambda p, g, m, v, lr, step, betas, eps: (
            p, g, _each(p, lr), m, v, None, *(_each(p, b**step) for b in betas), None, *betas, eps,
            False, False, False,
        ),
    ),
    "fused_adamw": _updating(
        "fused_adam_",
        lambda p, g, m, v, lr, step, betas, eps, weight_decay: (
            p, g, like(p[0], lr), m, v, None, *(_each(p, b**step) for b in betas), None, None,
            *betas, eps, 4096, weight_decay, True, False, False, False,
        ),
        eager_only=True,
    ),
    "check_finite_and_unscale": raw("check_finite_and_unscale_", _unscale),
    "update_loss_scaling": raw("update_loss_scaling_", _update_scale),
    **{
        name: raw(name)
        for name in (
            "clip_by_norm", "squared_l2_norm", "l1_norm", "add_position_encoding", "hinge_loss",
        )
    },
    "quantize_per_channel_linear": _linear_quantizer("quantize_linear"),
    "dequantize_per_channel_linear": _linear_quantizer("dequantize_linear"),
    **{name: raw(name, adapt) for name, adapt in _QUANTIZERS.items()},
    "rotary_embedding": Spelling(
        "incubate.nn.functional.fused_rotary_position_embedding", _rotary,
        kernel="fused_rotary_position_embedding",
    ),
    "residual_layer_norm": _residual_norm("fused_layer_norm", "fused_bias_residual_layernorm"),
    "residual_rms_norm": _residual_norm("fused_rms_norm", "fused_rms_norm_quant"),
    "add_n": "registry.sum",
    "masked_softmax": raw("fused_softmax_mask"),
    "causal_softmax": raw("fused_softmax_mask_upper_triangle"),
    "linear_relu": Spelling("registry.fc", having(activation_type="relu")),
    "affine_channel": raw("affine_channel", in_order("NCHW")),
    "l2_normalize": raw("norm", in_order(False, result=0)),
    "spectral_normalize": raw("spectral_norm", in_order(0, 1, 0.0)),
    "softmax_with_cross_entropy": raw(
        "cross_entropy_with_softmax", in_order(True, True, True, -100, -1)
    ),
    # The backend finds no dtypes under the kernel's own name, `hard_shrink`.
    "hardshrink": Spelling("hardshrink", kernel="softshrink"),
    "tanhshrink": Spelling("tanhshrink", kernel="tanh_shrink"),
    "unit_swish": "swish",
    "scaled_tanh": Spelling("stanh", in_order()),
    "polygamma": Spelling("polygamma", lambda f, order, x: f(x, order)),
    "label_smooth": Spelling("label_smooth", renamed(share="epsilon")),
    "lstm_layer": _recurrent("LSTM"),
    "gru_layer": _recurrent("GRU"),
    "ctc_loss": raw(
        "warpctc",
        lambda f, x, labels: f(
            x, labels, *_lengths(x.shape[1], x.shape[0], labels.shape[1]), 0, False
        )[:, 0],
    ),
    "rnnt_loss": raw(
        "warprnnt",
        lambda f, x, labels: f(
            x, labels, *_lengths(*x.shape[:2], labels.shape[1], dtype="int32"), 0, 0.0
        ),
    ),
    "viterbi_decode": Spelling(
        "text.viterbi_decode", lambda f, x, moves: f(x, moves, *_lengths(*x.shape[:2]), False)
    ),
    "edit_distance": raw(
        "edit_distance", lambda f, _, x, y: f(x, y, *_lengths(*x.shape, y.shape[1]), False)[1]
    ),
    "ctc_decode": raw(
        "ctc_align", lambda f, x: f(x, tensor([[x.shape[1]]] * x.shape[0], x.dtype), 0, True, 0)[0]
    ),
    "sequence_mask": Spelling("sequence_mask", kernel="sequence_mask_scalar"),
    "unfold": Spelling("nn.functional.unfold", in_order()),
    "fold": Spelling("fold", lambda f, x, shape, size, stride: f(x, list(shape), size, stride)),
    "conv_transpose3d": Spelling("conv3d_transpose", lambda f, x, w, stride: f(x, w, None, stride)),
    "depthwise_conv_transpose2d": Spelling(
        "conv2d_transpose", lambda f, x, w, stride: f(x, w, stride=stride, groups=x.shape[1]),
        kernel="depthwise_conv2d_transpose",
    ),
    "max_pool3d": Spelling("max_pool3d", in_order(), kernel="pool3d"),
    "avg_pool3d": Spelling("avg_pool3d", in_order(False, False), kernel="pool3d"),
    **{
        f"max_pool{n}d_with_index": Spelling(
            f"max_pool{n}d", _with_index, kernel=f"max_pool{n}d_with_index"
        )
        for n in (2, 3)
    },
    **{
        f"max_unpool{n}d": Spelling(
            f"max_unpool{n}d", lambda f, x, index: f(x, index.astype("int32"), 2), kernel=kernel
        )
        for n, kernel in ((2, "unpool"), (3, "unpool3d"))
    },
    "local_response_norm": Spelling(
        "registry.lrn",
        lambda f, x, size, alpha, beta, k: f(x, n=size, alpha=alpha / size, beta=beta, k=k)[0],
    ),
    "adaptive_mean_pool2d": Spelling("adaptive_avg_pool2d", kernel="pool2d"),
    **{
        f"interpolate_{mode}": _interpolation(mode)
        for mode in ("nearest", "linear", "bilinear", "bicubic", "trilinear")
    },
    "interpolate_antialias": Spelling(
        "interpolate", lambda f, x, size: f(x, list(size), mode="bilinear", antialias=True),
        kernel="interp_antialias",
    ),
    "grid_sample": Spelling("grid_sample", lambda f, x, grid, *more: f(x, grid, "bilinear", *more)),
    **{f"pad_{mode}": _padding(mode) for mode in ("reflect", "replicate", "circular")},
    "roi_align": _regions(
        "roi_align",
        lambda f, x, boxes, count, size, samples: f(x, boxes, count, size, 1.0, samples),
    ),
    "roi_pool": _regions("roi_pool", in_order()),
    "psroi_pool": _regions("psroi_pool", in_order()),
    "yolo_box": Spelling(
        "vision.ops.yolo_box",
        lambda f, x, sizes, anchors, classes, stride: f(
            x, sizes, list(anchors), classes, 0.0, stride, False
        ),
    ),
    "nms": "vision.ops.nms",
    "deformable_conv2d": Spelling(
        "vision.ops.deform_conv2d", lambda f, x, offsets, w, gains: f(x, offsets, w, mask=gains),
        kernel="deformable_conv",
    ),
    "encode_boxes": Spelling(
        "vision.ops.box_coder", lambda f, priors, boxes: f(priors, [1.0] * 4, boxes)
    ),
}  # fmt: skip
