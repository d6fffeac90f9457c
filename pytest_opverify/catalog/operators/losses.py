"""Losses, without a reduction, which would hide a wrong element. Targets get no gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pytest_opverify.catalog.declaration import Call, Operator, Range, X, indices
from pytest_opverify.catalog.operators.scipy_special import special
from pytest_opverify.core.dtypes import Array

_SCORES, _PROBABILITIES = X(3, 37, low=-3, high=3), X(3, 37, low=0.1, high=0.9)
_CLASSES = [Call(X(5, 13, low=-3, high=3), indices(5, below=13))]


def _pointwise(
    name: str,
    ref: Callable[..., Any],
    x: X = _SCORES,
    target: X = _SCORES,
    domain: dict[int, Range] | None = None,
) -> Operator:
    def strict(x: Array, target: Array) -> Any:
        if x.shape != target.shape:
            raise ValueError("each element needs a target")
        return ref(x, target)

    return Operator(name, strict, [Call(x, target)], domain=domain, no_grad=(1,))


def _nll_loss(x: Array, target: Array) -> Array:
    if target.shape != x.shape[:1]:
        raise ValueError("each row needs a target")
    return np.asarray(-x[np.arange(len(x)), target])


def _cross_entropy(x: Array, target: Array) -> Array:
    return _nll_loss(special.log_softmax(x, 1), target)


def _binary_cross_entropy(x: Array, target: Array) -> Array:
    return np.asarray(-special.xlogy(target, x) - special.xlog1py(1 - target, -x))


def _with_logits(x: Array, target: Array) -> Array:
    return np.asarray((1 - target) * x - special.log_expit(x))


OPERATORS = [
    _pointwise("mse_loss", lambda x, target: (x - target) ** 2),
    _pointwise("l1_loss", lambda x, target: np.abs(x - target)),
    _pointwise("huber_loss", lambda x, target: special.huber(1, x - target)),
    _pointwise(
        "kl_div",
        lambda x, target: special.xlogy(target, target) - target * x,
        X(3, 37, low=-3, high=0),
        _PROBABILITIES,
        {1: (0, 1)},
    ),
    _pointwise(
        "binary_cross_entropy",
        _binary_cross_entropy,
        _PROBABILITIES,
        _PROBABILITIES,
        {0: (0, 1), 1: (0, 1)},
    ),
    _pointwise(
        "binary_cross_entropy_with_logits", _with_logits, _SCORES, _PROBABILITIES, {1: (0, 1)}
    ),
    Operator("nll_loss", _nll_loss, _CLASSES),
    Operator("cross_entropy", _cross_entropy, _CLASSES),
]
