"""A place is the device that it says, and one case does not spoil it for the next."""

from __future__ import annotations

import dataclasses

import pytest

from pytest_opverify import Gen, Place, PlaceUnavailable, assert_close, op_case
from pytest_opverify.core.run import CaseRun, current_run

pytestmark = op_case(backends="all")


def assert_usable(place: Place, gen: Gen) -> None:
    sent = gen(3)
    assert_close(place.numpy(place.tensor(sent)), sent, atol=0)


def test_index_out_of_range(place: Place, gen: Gen) -> None:
    backend = place._backend
    for index in range(backend.device_count(place.kind)):
        backend.device(place.kind, index)
    with pytest.raises(PlaceUnavailable, match=r"\w"):
        backend.device(place.kind, 10_000)
    assert_usable(place, gen)


def test_is_tensor(place: Place, gen: Gen) -> None:
    tensor = place.tensor(gen(3))
    assert place._backend.is_tensor(tensor)
    assert not any(map(place._backend.is_tensor, (None, 1, 1.5, "text", [tensor], gen.dtype)))
    assert_usable(place, gen)


def test_cpu_tensor_is_refused(place: Place, gen: Gen) -> None:
    backend = place._backend
    if place.kind == "cpu" or current_run().doubts:
        pytest.skip("the place keeps its tensors on the CPU")
    try:
        native = backend.device("cpu", 0)
    except PlaceUnavailable:
        pytest.skip("the backend has no CPU place")
    cpu = Place(place.backend, "cpu", 0, native, backend)
    strict = CaseRun(dataclasses.replace(current_run().case, allow_fallback=False))
    tensor = cpu.tensor(gen(3))
    # The backend may raise an error of its own.
    with strict.in_force(), pytest.raises(Exception):  # noqa: B017
        place.numpy(tensor)
    assert_usable(place, gen)


def test_usable_after_a_failure(place: Place, gen: Gen) -> None:
    sent = gen(3)
    earlier = place.tensor(sent)
    for mode in place._backend.modes:
        other = CaseRun(current_run().case)
        with (
            other.in_force(),
            pytest.raises(ZeroDivisionError),
            place._backend.activate(place, mode),
        ):
            place.tensor(gen(3))
            raise ZeroDivisionError
    assert_close(place.numpy(earlier), sent, atol=0)
    assert_usable(place, gen)
