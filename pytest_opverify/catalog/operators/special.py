"""Special functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytest_opverify.catalog.declaration import binary, unary
from pytest_opverify.catalog.operators.scipy_special import special
from pytest_opverify.core.dtypes import Array

_POSITIVE = {"low": 0.5, "high": 4}
# Below zero, the integral that defines them diverges.
_GAMMA: dict[str, Any] = {"domain": {0: (0, None), 1: (0, None)}, "no_grad": (0,)}


def _gammaln(x: Array) -> Array:
    """SciPy overflows at subnormal numbers, and departs from C at minus infinity."""
    finite = np.where(np.abs(x) < 1e-300, -np.log(np.abs(x)), special.gammaln(x))
    return np.where(np.isinf(x), np.inf, finite)


def _bessel(x: Array, scaled: Array) -> Array:
    """SciPy's `i0` and `i1` overflow before their results do, and are NaN at infinity."""
    half = np.exp(np.abs(x) / 2)
    return np.where(np.isinf(x), np.copysign(np.inf, scaled), scaled * half * half)


OPERATORS = [
    unary("erf", special.erf),
    unary("erfinv", special.erfinv, low=-0.9, high=0.9),
    unary("gammaln", _gammaln, low=0.2, high=6, aliases="lgamma"),
    unary("digamma", special.digamma, low=0.2, high=6, aliases="psi"),
    binary("gammainc", special.gammainc, x=_POSITIVE, y=_POSITIVE, **_GAMMA),
    binary("gammaincc", special.gammaincc, x=_POSITIVE, y=_POSITIVE, **_GAMMA),
    unary("expit", special.expit, aliases="sigmoid"),
    unary("logit", special.logit, low=0.1, high=0.9),
    unary("i0", lambda x: _bessel(x, special.i0e(x))),
    unary("i0e", special.i0e),
    unary("i1", lambda x: _bessel(x, special.i1e(x))),
    unary("i1e", special.i1e),
    unary("sinc", np.sinc),
]
