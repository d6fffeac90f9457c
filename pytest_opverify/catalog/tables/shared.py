"""Differences that several frameworks have."""

from __future__ import annotations

import numpy as np

from pytest_opverify.catalog.spelling import Difference
from pytest_opverify.core.dtypes import Array

_NARROW_INTEGERS = "int8 int16 int32 uint8 uint16 uint32"


def keeps_dtype(source: str, dtypes: str = _NARROW_INTEGERS) -> list[Difference]:
    """For a sum or a product, which NumPy takes in 64 bits."""
    what = "an integer total has its input's dtype"
    return [Difference(what, source, out_dtype=name, dtypes=name) for name in dtypes.split()]


def signed_total(source: str) -> Difference:
    return Difference("the total of uint8 is int64", source, out_dtype="int64", dtypes="uint8")


def linear_softplus(source: str) -> Difference:
    def ref(x: Array) -> Array:
        return np.where(x > 20, x, np.logaddexp(x, 0))

    # No narrower type shows it.
    return Difference("above 20 it is its input", source, ref=ref, dtypes="float64")
