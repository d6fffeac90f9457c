"""Where a case runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.errors import WrongPlaceError, type_name
from pytest_opverify.core.evidence import Evidence
from pytest_opverify.core.trees import map_leaves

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

    def _read(self, tensor: Any) -> Array:
        if self._backend.is_tensor(tensor):
            array = self._backend.to_numpy(tensor, self)
            self._evidence.saw(array)
            return array
        if isinstance(tensor, (np.ndarray, np.generic)):
            self._refuse_host_result()
            return np.array(tensor)
        raise TypeError(
            f"place.numpy takes a tensor of the {self.backend} backend, not a {type_name(tensor)}."
        )

    def _refuse_host_result(self) -> None:
        if self.kind != "cpu":
            raise WrongPlaceError(
                f"the result is a NumPy array on the host, not a {self.backend} tensor on {self}, "
                f"so nothing shows that {self} computed it. Return the tensor itself."
            )
