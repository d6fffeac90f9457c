"""The embedded default: NumPy on the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pytest_opverify.backends.lookup import find_function, function_names
from pytest_opverify.backends.protocol import Backend
from pytest_opverify.core.dtypes import NUMPY_NAMES, Array
from pytest_opverify.core.errors import PlaceUnavailable
from pytest_opverify.core.place import Place


class NumpyBackend(Backend):
    name = "numpy"
    package = "numpy"

    def device(self, kind: str, index: int) -> str:
        if kind != "cpu":
            raise PlaceUnavailable("NumPy runs on the CPU only")
        if index:
            raise PlaceUnavailable("the only CPU device is cpu:0")
        return "cpu"

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, (np.ndarray, np.generic))

    def to_tensor(self, array: Array, place: Place) -> Array:
        return np.array(array)

    def to_numpy(self, tensor: Any, place: Place) -> Array:
        return np.array(tensor)

    def operator(self, name: str) -> Callable[..., Any] | None:
        return find_function(_namespaces(), name.removeprefix("numpy.").removeprefix("np."))

    def operator_names(self) -> Iterable[str]:
        return function_names(_namespaces())

    def place_dtypes(self, place: Place) -> Iterable[object]:
        # No ml_dtypes types unless a case names them: many functions turn them into float32.
        return NUMPY_NAMES

    def operator_dtypes(
        self, op: str | Callable[..., Any], place: Place
    ) -> Iterable[object] | None:
        function = self.operator(op) if isinstance(op, str) else op
        if not isinstance(function, np.ufunc):
            return None
        first_inputs = {np.dtype(loop[0]).name for loop in function.types}
        return [name for name in NUMPY_NAMES if name in first_inputs] or None

    def activate(self, place: Place, mode: str) -> contextlib.AbstractContextManager[object]:
        # Undoes a case's np.seterr.
        return np.errstate(**np.geterr())


def _namespaces() -> tuple[object, ...]:
    return (np, np.linalg, np.fft)
