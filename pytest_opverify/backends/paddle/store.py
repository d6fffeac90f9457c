"""Keeps a scope's variables in a real `core.Scope`."""

from __future__ import annotations

from typing import Any

from paddle.base import core

from pytest_opverify.backends.paddle import tensors
from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.errors import Unwritten
from pytest_opverify.core.place import Place

__tracebackhide__ = True


class PaddleStore:
    def __init__(self, place: Place, native: Any = None) -> None:
        self.native = core.Scope() if native is None else native
        self._place = place

    def child(self) -> PaddleStore:
        return PaddleStore(self._place, self.native.new_scope())

    def names(self) -> list[str]:
        return list(self.native.local_var_names())

    def is_array(self, name: str) -> bool:
        # Python cannot ask a variable for its type; asking for the wrong one raises.
        variable = self.native.find_var(name)
        try:
            variable.get_tensor()
        except ValueError:
            variable.get_dense_tensor_array()
            return True
        return False

    def get(self, name: str) -> Any:
        variable = self.native.find_var(name)
        return variable.get_dense_tensor_array() if self.is_array(name) else variable.get_tensor()

    def set(self, name: str, tensor: Any) -> None:
        if name in self.names() and self.is_array(name):
            self.erase(name)
        # Not `set` on the old tensor, whose memory a view in another variable may share.
        tensors.share(tensor, self.native.var(name).get_tensor())

    def set_array(self, name: str, tensors: list[Any]) -> None:
        self.erase(name)
        items = self.native.var(name).get_dense_tensor_array()
        for tensor in tensors:
            items.append(tensor)

    def erase(self, name: str) -> None:
        self.native.erase([name])

    def pack(self, array: Array) -> Any:
        return tensors.to_dense(array, self._place.native)

    def unpack(self, tensor: Any, name: str) -> Array:
        if not tensors.holds_data(tensor):
            raise Unwritten(f"the variable {name!r} holds no data: nothing has written to it.")
        return self._place._backend.to_numpy(tensor, self._place)
