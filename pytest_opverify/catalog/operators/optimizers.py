"""One step of each optimizer, and the scaling of gradients around it.

An optimizer takes a parameter, its gradient and its state, and updates all but the gradient in
place. `step` counts from 1. The hyperparameters are exact in float32, and large enough to show.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pytest_opverify.catalog.declaration import (
    Call,
    Operator,
    X,
    fixed,
    plain,
    sized,
)
from pytest_opverify.core.dtypes import Array

Pair = tuple[float, float]
# Its square is finite in float32. A step after an overflow is skipped, and has no meaning.
_LARGEST = 1e18


def _momentum(
    param: Array,
    grad: Array,
    velocity: Array,
    lr: float,
    momentum: float,
    nesterov: bool,
    weight_decay: float,
) -> Any:
    grad = grad + weight_decay * param
    velocity = momentum * velocity + grad
    return param - lr * (grad + momentum * velocity if nesterov else velocity), velocity


def _blend(old: Array, new: Array, kept: float) -> Any:
    return kept * old + (1 - kept) * new


def _moments(grad: Array, mean: Array, square: Array, betas: Pair) -> Any:
    return _blend(mean, grad, betas[0]), _blend(square, grad * grad, betas[1])


def _adam(
    param: Array,
    grad: Array,
    mean: Array,
    square: Array,
    *,
    lr: float,
    step: int,
    betas: Pair,
    eps: float,
    weight_decay: float = 0,
    is_layerwise: bool = False,
) -> Any:
    """The last result holds the powers of `betas` for the next step."""
    mean, square = _moments(grad, mean, square, betas)
    update = mean / (1 - betas[0] ** step) / (np.sqrt(square / (1 - betas[1] ** step)) + eps)
    if is_layerwise:
        update = update + weight_decay * param
        norms = np.linalg.norm(param), np.linalg.norm(update)
        param = param - lr * (norms[0] / norms[1] if all(norms) else 1) * update
    else:
        param = param * (1 - lr * weight_decay) - lr * update
    return param, mean, square, np.power(betas, step + 1)


def _adamax(
    param: Array,
    grad: Array,
    mean: Array,
    peak: Array,
    lr: float,
    step: int,
    betas: Pair,
    eps: float,
) -> Any:
    mean, peak = _blend(mean, grad, betas[0]), np.maximum(betas[1] * peak, np.abs(grad) + eps)
    return param - lr / (1 - betas[0] ** step) * (mean / peak), mean, peak


def nadam_momenta(beta: float, decay: float, steps: int) -> list[float]:
    return [beta * (1 - 0.96 ** (step * decay) / 2) for step in range(1, steps + 1)]


def _nadam(
    param: Array,
    grad: Array,
    mean: Array,
    square: Array,
    lr: float,
    step: int,
    betas: Pair,
    eps: float,
    momentum_decay: float,
) -> Any:
    mean, square = _moments(grad, mean, square, betas)
    *past, ahead = nadam_momenta(betas[0], momentum_decay, step + 1)
    product = float(np.prod(past))
    update = ahead * mean / (1 - product * ahead) + (1 - past[-1]) * grad / (1 - product)
    return param - lr * update / (np.sqrt(square / (1 - betas[1] ** step)) + eps), mean, square


def _radam(
    param: Array,
    grad: Array,
    mean: Array,
    square: Array,
    lr: float,
    step: int,
    betas: Pair,
    eps: float,
) -> Any:
    mean, square = _moments(grad, mean, square, betas)
    update, power, limit = mean / (1 - betas[0] ** step), betas[1] ** step, 2 / (1 - betas[1]) - 1
    if (length := limit - 2 * step * power / (1 - power)) > 5:
        ratio = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        update = update * (ratio * (1 - power)) ** 0.5 / (np.sqrt(square) + eps)
    return param - lr * update, mean, square


def _adagrad(param: Array, grad: Array, square: Array, lr: float, eps: float) -> Any:
    square = square + grad * grad
    return param - lr * grad / (np.sqrt(square) + eps), square


def _adadelta(
    param: Array, grad: Array, square: Array, moved: Array, lr: float, rho: float, eps: float
) -> Any:
    square = _blend(square, grad * grad, rho)
    update = np.sqrt(moved + eps) / np.sqrt(square + eps) * grad
    return param - lr * update, square, _blend(moved, update * update, rho)


def _rmsprop(
    param: Array,
    grad: Array,
    square: Array,
    velocity: Array,
    lr: float,
    alpha: float,
    eps: float,
    momentum: float,
) -> Any:
    square = _blend(square, grad * grad, alpha)
    velocity = momentum * velocity + lr * grad / np.sqrt(square + eps)
    return param - velocity, square, velocity


def _rprop(
    param: Array, grad: Array, last: Array, rate: Array, etas: Pair, step_sizes: Pair
) -> Any:
    trend = grad * last
    rate = np.clip(
        rate * np.where(trend > 0, etas[1], np.where(trend < 0, etas[0], 1)), *step_sizes
    )
    grad = np.where(trend < 0, 0, grad)
    return param - np.sign(grad) * rate, grad, rate


def _asgd(param: Array, grad: Array, total: Array, last: Array, lr: float, batches: int) -> Any:
    """It averages the last gradient of each batch. torch's ASGD is another algorithm."""
    total = total - last + grad
    return param - lr / batches * total, total, grad.copy()


def _each(ref: Callable[..., Any], results: int) -> Callable[..., Any]:
    """The same step on lists of arrays."""

    def merged(*lists: Sequence[Array], **attrs: Any) -> Any:
        steps = [ref(*arrays, **attrs)[:results] for arrays in zip(*lists, strict=True)]
        return tuple(map(list, zip(*steps, strict=True)))

    return merged


def _optimizer(
    name: str,
    ref: Callable[..., Any],
    state: str,
    *settings: dict[str, Any],
    is_merged: bool = False,
) -> Operator:
    """`state` has a sign for each of its arrays: `+` for one that is never negative."""
    lows = [0.1 if sign == "+" else -1 for sign in f"--{state}"]
    arrays = [
        [X(3, 37, low=low), X(5, low=low)] if is_merged else X(3, 37, low=low) for low in lows
    ]
    return plain(
        name,
        _each(ref, len(state) + 1) if is_merged else ref,
        *(Call(*arrays, **attrs) for attrs in settings),
        # In a half type, frameworks update a float32 copy.
        dtypes="float32 float64",
        domain={i: (0 if low > 0 else -_LARGEST, _LARGEST) for i, low in enumerate(lows)},
        in_place=(0, *range(2, len(lows))),
        smooth=False,
    )


_RATE = {"lr": 0.125}
_ADAPTIVE = {**_RATE, "eps": 2.0**-7}
_ADAM = {**_ADAPTIVE, "step": 3, "betas": (0.875, 0.9375)}
_ADAMW = {**_ADAM, "weight_decay": 0.25}
_MOMENTUM = [
    {**_RATE, "momentum": 0.875, "nesterov": nesterov, "weight_decay": decay}
    for nesterov, decay in ((False, 0.25), (True, 0.0))
]

OPTIMIZERS = [
    _optimizer("sgd", lambda param, grad, lr: (param - lr * grad,), "", _RATE),
    _optimizer("momentum", _momentum, "-", *_MOMENTUM),
    _optimizer("adam", _adam, "-+", _ADAM, {**_ADAM, "step": 1}),
    _optimizer("adamw", _adam, "-+", _ADAMW),
    _optimizer("adamax", _adamax, "-+", _ADAM),
    _optimizer("nadam", _nadam, "-+", {**_ADAM, "momentum_decay": 0.25}),
    _optimizer("radam", _radam, "-+", {**_ADAM, "step": 20}, _ADAM),
    _optimizer("lamb", functools.partial(_adam, is_layerwise=True), "-+", _ADAMW),
    _optimizer("adagrad", _adagrad, "+", _ADAPTIVE),
    _optimizer("adadelta", _adadelta, "++", {**_ADAPTIVE, "rho": 0.875}),
    _optimizer("rmsprop", _rmsprop, "+-", {**_ADAPTIVE, "alpha": 0.875, "momentum": 0.5}),
    _optimizer("rprop", _rprop, "-+", {"etas": (0.5, 1.25), "step_sizes": (0.125, 1.0)}),
    _optimizer("merged_momentum", _momentum, "-", *_MOMENTUM, is_merged=True),
    _optimizer("merged_adam", _adam, "-+", _ADAM, is_merged=True),
    _optimizer("fused_adamw", _adam, "-+", _ADAMW, is_merged=True),
    _optimizer("asgd", _asgd, "--", {**_RATE, "batches": 4}),
]


def _unscale(grads: Sequence[Array], scale: float) -> Any:
    """After an overflow the step is skipped, so the gradients are then compared as zeros."""
    found = np.array([not all(np.isfinite(grad).all() for grad in grads)])
    return [np.where(found, 0, grad / scale) for grad in grads], found


def _update_scale(
    scale: Array, good: Array, found: Array, growth: float, backoff: float, interval: int
) -> Any:
    """`good` counts the steps since the last change."""
    is_due = good + 1 == interval
    return scale * np.where(found, backoff, np.where(is_due, growth, 1)), np.where(
        found | is_due, 0, good + 1
    )


def _overflowed(x: Array) -> Array:
    return np.append(x[1:], np.inf)


SCALING = [
    sized(
        "check_finite_and_unscale", _unscale, lambda n: Call([X(3, n), X(7)], 1024.0),
        Call([X(3, 5), X(37, then=_overflowed)], 1024.0), dtypes="float32 float64", in_place=(0,),
        smooth=False,
    ),
    fixed(
        "update_loss_scaling", _update_scale,
        *(
            Call(X(1, low=8), np.array([good], np.int32), np.array([found]), 2.0, 0.5, 3)
            for good in (1, 2)
            for found in (False, True)
        ),
        dtypes="float32 float64", in_place=(0, 1), smooth=False,
    ),
    sized(
        "clip_by_norm", lambda x, most: x * most / np.maximum(np.linalg.norm(x), most),
        lambda n: Call(X(7, n), 0.5), Call(X(3, 5), 9.0), smooth=False,
    ),
    plain("squared_l2_norm", lambda x: (x * x).sum().reshape(1), Call(X(3, 37))),
    plain("l1_norm", lambda x: np.abs(x).sum(), Call(X(3, 37))),
    plain("add_n", lambda arrays: np.stack(arrays).sum(0), Call([X(3, 37)] * 3)),
]  # fmt: skip
