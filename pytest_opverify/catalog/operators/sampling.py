"""Random operators. Each reference is another sampler of the same distribution."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pytest_opverify.catalog.declaration import (
    Call,
    Operator,
    X,
    special,
)
from pytest_opverify.core.dtypes import Array


def _sampler(
    name: str, ref: Callable[..., Any], *calls: Call, out: Any = None, **options: Any
) -> Operator:
    """The result has the dtype of the first argument, unless `out` names another."""

    def typed(first: Array, *args: Any) -> Any:
        return np.asarray(ref(first, *args)).astype(out or first.dtype)

    return Operator(name, typed, list(calls), random=True, **options)


def _truncated(like: Array, mean: float, std: float, low: float, high: float) -> Any:
    ends = special.ndtr((np.array([low, high]) - mean) / std)
    return mean + std * special.ndtri(np.random.uniform(ends[0], ends[1], like.shape))


def _multinomial(weights: Array, count: int, replacement: bool) -> Any:
    """A race of exponential clocks, which is run anew for each draw with replacement."""
    times = np.random.exponential(size=(count if replacement else 1, *weights.shape)) / weights
    return times.argmin(-1).T if replacement else times[0].argsort()[:, :count]


def _dirichlet(alpha: Array) -> Any:
    draws = np.random.standard_gamma(alpha)
    return draws / draws.sum(-1, keepdims=True)


def _uniform(like: Array, low: float, high: float) -> Any:
    return np.random.uniform(low, high, like.shape)


def _normal(like: Array, mean: float, std: float) -> Any:
    return np.random.normal(mean, std, like.shape)


def _gumbel_softmax(x: Array, temperature: float) -> Any:
    return special.softmax((x + np.random.gumbel(size=x.shape)) / temperature, -1)


_SHAPE = (16, 67)
_LIKE, _CHANCES = X(*_SHAPE), X(*_SHAPE, low=0.05, high=0.95)
_WEIGHTS = X(4, 9, low=0.1)

# Those named `_like` take a shape, a dtype and a device from their first argument.
RANDOM = [
    _sampler("uniform_like", _uniform, Call(_LIKE, -1.0, 3.0), aliases="uniform"),
    _sampler("normal_like", _normal, Call(_LIKE, 1.0, 2.0), aliases="gaussian"),
    _sampler("truncated_normal_like", _truncated, Call(_LIKE, 1.0, 2.0, -2.0, 3.0)),
    _sampler(
        "randint_like", lambda like, low, high: np.random.randint(low, high, like.shape),
        Call(_LIKE, -3, 9), dtypes="int32 int64", aliases="randint",
    ),
    _sampler(
        "randperm_like", lambda like: np.random.permutation(len(like)), Call(X(300)),
        dtypes="int32 int64", aliases="randperm",
    ),
    _sampler("fill_uniform", _uniform, Call(_LIKE, -1.0, 3.0), in_place=(0,)),
    _sampler("fill_normal", _normal, Call(_LIKE, 1.0, 2.0), in_place=(0,)),
    _sampler(
        "fill_exponential", lambda x, rate: np.random.exponential(1 / rate, x.shape),
        Call(_LIKE, 2.0), in_place=(0,),
    ),
    _sampler("bernoulli", lambda p: np.random.random(p.shape) < p, Call(_CHANCES)),
    _sampler(
        "binomial", lambda count, p: np.random.binomial(count.astype(int), p),
        Call(X(*_SHAPE, low=1, high=60, then=lambda x: x // 1), _CHANCES),
    ),
    _sampler("poisson", np.random.poisson, Call(X(*_SHAPE, low=0.1, high=30))),
    _sampler("standard_gamma", np.random.standard_gamma, Call(X(*_SHAPE, low=0.5, high=5))),
    _sampler("dirichlet", _dirichlet, Call(X(200, 5, low=0.5, high=5))),
    _sampler(
        "multinomial", _multinomial, Call(_WEIGHTS, 200, True), Call(_WEIGHTS, 4, False),
        out=np.int64,
    ),
    _sampler("gumbel_softmax", _gumbel_softmax, Call(X(200, 5), 2.0)),
    _sampler(
        "rrelu", lambda x, low, high: np.where(x < 0, x * _uniform(x, low, high), x),
        Call(_LIKE, 0.125, 0.375),
    ),
    _sampler(
        "dropout", lambda x, p: x * (np.random.random(x.shape) >= p) / (1 - p), Call(_LIKE, 0.25)
    ),
]  # fmt: skip
