"""Each optional ability that a backend has keeps its protocol. One that it lacks is skipped.

A backend's own scopes are tested in `test_scopes.py`, like any others.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import pytest

from pytest_opverify import Gen, Op, Place, assert_close, op_case
from pytest_opverify.backends import (
    SupportsFallbackWatch,
    SupportsGradients,
    SupportsKernelRegistry,
    SupportsSeeding,
)
from pytest_opverify.contract.test_places import assert_usable
from pytest_opverify.core.dtypes import parse_dtype
from pytest_opverify.core.names import ANY_DTYPE, listed

pytestmark = op_case(backends="all")

# Looking up every operator of a framework takes seconds, and a mistake shows in the first few.
_OPERATORS_TRIED = 100


def backend_with(ability: type, place: Place) -> Any:
    if not isinstance(place._backend, ability):
        pytest.skip(f"{place.backend} does not implement {ability.__name__}")
    return place._backend


def reorder(first: Any, second: Any, unused: Any) -> list[Any]:
    """It needs no operator, and still has a gradient to route, one to sum and one that is zero."""
    return [second, first, first]


# A device may have no kernel for the sum.
@op_case(reorder, ref=reorder, allow_fallback=True)
def test_gradients(op: Op, gen: Gen) -> None:
    backend_with(SupportsGradients, op.place)
    op.check_grad(gen((2, 3)), gen((2, 3)), gen(4))


def test_fallback_watch(place: Place, gen: Gen) -> None:
    backend = backend_with(SupportsFallbackWatch, place)
    if place.kind == "cpu":
        pytest.skip("nothing falls back on the CPU")
    # Copies are no fallback, watches nest, and an error inside one is not swallowed.
    with backend.watch_fallback(place):
        with pytest.raises(ZeroDivisionError), backend.watch_fallback(place):
            assert_usable(place, gen)
            raise ZeroDivisionError
        assert_usable(place, gen)


def test_kernel_registry(place: Place, gen: Gen) -> None:
    backend = backend_with(SupportsKernelRegistry, place)
    kernels = {
        name: set(map(parse_dtype, listed(dtypes)))
        for name, dtypes in backend.registered_kernels(place).items()
        if dtypes is not None and listed(dtypes) != [ANY_DTYPE]
    }
    assert all(isinstance(name, str) for name in kernels)
    assert backend.kernel_name(reorder) == "", "a user's function is no kernel of the registry"
    for operator in itertools.islice(backend.operator_names(), _OPERATORS_TRIED):
        name, declared = backend.kernel_name(operator), backend.operator_dtypes(operator, place)
        assert isinstance(name, str)
        if name in kernels and declared is not None:
            # The framework may add some of its own to those of a device's plugin.
            assert set(map(parse_dtype, listed(declared))) >= kernels[name], operator
    assert_usable(place, gen)


# A device may have no kernel for random numbers, which is no fault of its seed.
@op_case(allow_fallback=True)
def test_seeding(place: Place, gen: Gen) -> None:
    backend = backend_with(SupportsSeeding, place)

    def drawn(seed: int) -> Any:
        backend.seed_generator(seed, place)
        return place.numpy(backend.random_tensor(32, place))

    first, other, again = drawn(1), drawn(2**32 - 1), drawn(1)
    assert_close(again, first, atol=0)
    assert not np.array_equal(first, other), "two seeds give the same values"
    assert_usable(place, gen)
