"""Where a scope keeps its variables."""

from __future__ import annotations

from typing import Any, Protocol

from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.place import Place

__tracebackhide__ = True


class Store(Protocol):
    """The variables of one scope, without its ancestors', in the framework's own form."""

    @property
    def native(self) -> Any: ...

    def child(self) -> Store: ...

    def names(self) -> list[str]: ...

    def is_array(self, name: str) -> bool: ...

    def get(self, name: str) -> Any:
        """The tensor, or for a tensor array a live list of tensors."""

    def set(self, name: str, tensor: Any) -> None: ...

    def set_array(self, name: str, tensors: list[Any]) -> None: ...

    def erase(self, name: str) -> None: ...

    def pack(self, array: Array) -> Any:
        """A copy of `array` on the place, in the form that `set` takes."""

    def unpack(self, tensor: Any, name: str) -> Array: ...


class DictStore:
    """The store of a framework that has no scopes of its own."""

    def __init__(self, place: Place) -> None:
        self.native: dict[str, Any] = {}
        self._place = place

    def child(self) -> Store:
        return DictStore(self._place)

    def names(self) -> list[str]:
        return list(self.native)

    def is_array(self, name: str) -> bool:
        return isinstance(self.native[name], list)

    def get(self, name: str) -> Any:
        return self.native[name]

    def set(self, name: str, tensor: Any) -> None:
        self.native[name] = tensor

    def set_array(self, name: str, tensors: list[Any]) -> None:
        self.native[name] = tensors

    def erase(self, name: str) -> None:
        del self.native[name]

    def pack(self, array: Array) -> Any:
        return self._place._backend.to_tensor(array, self._place)

    def unpack(self, tensor: Any, name: str) -> Array:
        return self._place._backend.to_numpy(tensor, self._place)
