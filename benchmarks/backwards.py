"""More gradients for the gate, model-labelled: right ones on NumPy, and wrong ones on torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gradient import FLAT, spoiled
from kernels import Kernel, f32, one_by_one
from scoring.right import TORCH, serial_softmax


def softmax_backward(grad: Any, x: Any) -> Any:
    y = serial_softmax(x)
    return y * (grad - one_by_one((grad * y).swapaxes(1, 2))[:, None])


_NUMPY_BACKWARDS: dict[str, Callable[..., Any]] = {
    "bmm": lambda grad, a, b: (grad @ b.swapaxes(1, 2), a.swapaxes(1, 2) @ grad),
    "matvec": lambda grad, a, x: (np.outer(grad, x), one_by_one(a.T * grad)),
    "total": lambda grad, x: np.full(x.shape, grad),
    "column_mean": lambda grad, x: np.broadcast_to(grad / len(x), x.shape),
    "l1_norm": lambda grad, x: grad[:, None] * np.sign(x),
    "softmax_3d": softmax_backward,
    "cube": lambda grad, x: 3 * x * x * grad,
}


def _in_float32(backward: Callable[..., Any]) -> Callable[..., Any]:
    def rounded(grad: Any, *arrays: Any) -> Any:
        result = backward(f32(grad), *map(f32, arrays))
        if isinstance(result, tuple):
            return tuple(gradient.astype(grad.dtype) for gradient in result)
        return result.astype(grad.dtype)

    return rounded


# NumPy does not differentiate, so its right kernels of these operators are given a backward.
NUMPY_BACKWARDS = {name: _in_float32(backward) for name, backward in _NUMPY_BACKWARDS.items()}

# About 120 roundoffs in float32, and 12 in the half types. That is near what the check allows, so
# some are caught and some are not, and a change of the tolerance either way shows.
_SLIGHTLY = {torch.float32: 7e-6, torch.float16: 0.006, torch.bfloat16: 0.05}


def slightly_too_large(gradient: Any) -> Any:
    return (gradient.double() * (1 + _SLIGHTLY[gradient.dtype])).to(gradient.dtype)


def without_the_last(gradient: Any) -> Any:
    flat = gradient.flatten().clone()
    flat[-1] = 0
    return flat.view_as(gradient)


def without_the_tail(gradient: Any) -> Any:
    result = gradient.clone()
    if result.ndim:
        result[..., result.shape[-1] // 8 * 8 :] = 0
    return result


def softmax_with_a_constant_sum(x: Any) -> Any:
    exponentials = x.float().exp()
    return (exponentials / exponentials.sum(1, keepdim=True).detach()).to(x.dtype)


def norm_with_a_constant_mean(x: Any) -> Any:
    centered = x.float() - x.float().mean((1, 2), keepdim=True).detach()
    return (centered * (centered.square().mean((1, 2), keepdim=True) + 1e-4).rsqrt()).to(x.dtype)


def cosine_with_constant_lengths(x: Any, y: Any) -> Any:
    lengths = x.float().norm(dim=-1) * y.float().norm(dim=-1)
    return ((x.float() * y.float()).sum(-1) / lengths.detach()).to(x.dtype)


def swiglu_with_a_constant_sigmoid(gate: Any, x: Any) -> Any:
    return (gate.float() * gate.float().sigmoid().detach() * x.float()).to(x.dtype)


_LOST_TERMS = {
    "softmax_3d": softmax_with_a_constant_sum,
    "instance_norm": norm_with_a_constant_mean,
    "cosine": cosine_with_constant_lengths,
    "swiglu": swiglu_with_a_constant_sigmoid,
}
# Their gradients are zero in many elements, so one that lacks its last may well be right.
_SPARSE = ("min", "cummax", "relu6")


def _spoiled_kernels(name: str, spoil: Callable[[Any], Any], *left_out: str) -> list[Kernel]:
    # `decay` overwrites the input whose gradient would be spoiled.
    operators = [operator for operator in TORCH if operator not in (*FLAT, "decay", *left_out)]
    return [Kernel(o, name, spoiled(TORCH[o], spoil), "torch") for o in operators]


# Their results are right, so only a wrong gradient can fail them.
WRONG_GRADIENTS = [
    *_spoiled_kernels("gradient slightly too large", slightly_too_large),
    *_spoiled_kernels("gradient lacks its last element", without_the_last, *_SPARSE),
    *(Kernel(o, "gradient lacks a term", function, "torch") for o, function in _LOST_TERMS.items()),
]
# Their gradients are right on the example too, so it takes `op.explore` to catch them.
WRONG_AT_EDGES = [
    Kernel("atan", "gradient lacks the tail of 8", spoiled(torch.atan, without_the_tail), "torch"),
]
