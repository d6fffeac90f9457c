"""Where a case runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from pytest_opverify.core.current import current
from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.errors import WrongPlaceError, type_name
from pytest_opverify.core.trees import map_leaves
from pytest_opverify.core.watch import Watch

if TYPE_CHECKING:
    from pytest_opverify.backends.protocol import Backend

__tracebackhide__ = True


@dataclass(frozen=True)
class Place:
    """One device of one backend. Under `--op-redirect` it is the device really in use.

    It is a value. What happens on it is told to the run of the case that is going on.
    """

    backend: str
    kind: str
    index: int
    native: Any = field(compare=False)
    """The framework's own device object."""
    _backend: Backend = field(compare=False, repr=False)
    allow_tf32: bool = field(compare=False, repr=False, default=False)
    """Whether the case asks for TF32 and other reduced precision."""

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.index else self.kind

    def tensor(self, array: Any) -> Any:
        """A copy of `array` on this place, in the same dtype."""
        array = np.asarray(array)
        if run := current():
            run.sent(array)
        return self._backend.to_tensor(array, self)

    def numpy(self, tensor: Any) -> Any:
        """A tensor on this place as a NumPy array; lists, tuples and dicts keep their form."""
        return map_leaves(tensor, self._read)

    def report_fallback(self, what: str) -> None:
        """For backends: `what` happened on another device. Raises unless the case allows that."""
        run = current()
        if run is None:
            raise WrongPlaceError(f"{self.backend} fell back: {what}.")
        run.fell_back(what)

    def _cpu(self) -> Place:
        """That of the same backend, for references."""
        return Place(self.backend, "cpu", 0, self._backend.device("cpu", 0), self._backend)

    def _watched(self) -> contextlib.AbstractContextManager[object]:
        """Reports the fallbacks that happen inside it."""
        if self.kind == "cpu":
            return contextlib.nullcontext()
        return Watch(self._backend._watch(self))

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        """For work that belongs on the CPU: an inner watch that keeps its findings to itself."""
        run = current()
        if self.kind == "cpu" or run is None:
            yield
            return
        with run.aside(), self._watched():
            yield

    def _report_stray(self, found: object) -> None:
        self.report_fallback(f"a result lies on {found}, not on {self}")

    def _read(self, tensor: Any, copies: bool = True) -> Array:
        """Without `copies`, the array may share the tensor's memory."""
        if self._backend.is_tensor(tensor):
            shared = None if copies else self._backend._shared_array(tensor, self)
            array = self._backend.to_numpy(tensor, self) if shared is None else shared
            if run := current():
                run.read(array, is_shown=copies)
            return array
        if isinstance(tensor, (np.ndarray, np.generic)):
            self._report_host_result()
            return np.array(tensor)
        raise TypeError(
            f"place.numpy takes a tensor of the {self.backend} backend, not a {type_name(tensor)}."
        )

    def _report_host_result(self) -> None:
        if self.kind != "cpu":
            self.report_fallback(
                f"a result is a NumPy array on the host, not a {self.backend} tensor on {self}"
            )
