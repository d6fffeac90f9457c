"""Where a case runs."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.errors import WrongPlaceError, type_name
from pytest_opverify.core.evidence import Evidence
from pytest_opverify.core.trees import map_leaves
from pytest_opverify.core.watch import Watch

if TYPE_CHECKING:
    from pytest_opverify.backends.protocol import Backend

__tracebackhide__ = True


@dataclass(frozen=True)
class Place:
    """One device of one backend. Under `--op-redirect` it is the device really in use."""

    backend: str
    kind: str
    index: int
    native: Any = field(compare=False)
    """The framework's own device object."""
    _backend: Backend = field(compare=False, repr=False)
    _evidence: Evidence = field(compare=False, repr=False, default_factory=Evidence)
    allow_tf32: bool = field(compare=False, repr=False, default=False)
    """Whether the running case asks for TF32 and other reduced precision."""
    _allow_fallback: bool = field(compare=False, repr=False, default=False)
    _title: str = field(compare=False, repr=False, default="")

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.index else self.kind

    def tensor(self, array: Any) -> Any:
        """A copy of `array` on this place, in the same dtype."""
        array = np.asarray(array)
        self._evidence.saw(array)
        return self._backend.to_tensor(array, self)

    def numpy(self, tensor: Any) -> Any:
        """A tensor on this place as a NumPy array; lists, tuples and dicts keep their form."""
        return map_leaves(tensor, self._read)

    def report_fallback(self, what: str) -> None:
        """For backends: `what` happened on another device. Raises unless the case allows that."""
        if what not in self._evidence.fallbacks:
            self._evidence.fallbacks.append(what)
        if not self._allow_fallback:
            raise WrongPlaceError(
                f"{self._title or self.backend} fell back: {what}. To accept that, unverified, "
                "set op_case(allow_fallback=True) or the ini key op_allow_fallback."
            )

    def _watched(self) -> contextlib.AbstractContextManager[object]:
        """Reports the fallbacks that happen inside it."""
        if self.kind == "cpu":
            return contextlib.nullcontext()
        return Watch(self._backend._watch(self))

    def _unwatched(self) -> contextlib.AbstractContextManager[object]:
        """For work that belongs on the CPU: an inner watch that keeps its findings to itself."""
        if self.kind == "cpu":
            return contextlib.nullcontext()
        return replace(self, _allow_fallback=True, _evidence=Evidence())._watched()

    def _report_stray(self, found: object) -> None:
        self.report_fallback(f"a result lies on {found}, not on {self}")

    def _look_at(self, tensor: Any) -> Array:
        """Like `numpy` for one tensor, but the array may share its memory."""
        array = self._backend._shared_array(tensor, self)
        if array is None:
            return self._read(tensor)
        self._evidence.saw(array)
        return array

    def _read(self, tensor: Any) -> Array:
        if self._backend.is_tensor(tensor):
            array = self._backend.to_numpy(tensor, self)
            self._evidence.saw(array)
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
