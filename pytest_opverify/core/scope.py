"""Named tensors and tensor arrays on a place."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pytest_opverify.core.backend import Place, Store, new_store_on
from pytest_opverify.core.current import current
from pytest_opverify.core.dtypes import Array, DType
from pytest_opverify.core.errors import type_name, unknown

__tracebackhide__ = True


class Scope:
    """The `scope` fixture. Item access takes and gives copies, as NumPy arrays.

    A child scope sees the variables of its ancestors, and its own hide theirs.
    """

    def __init__(
        self, place: Place, store: Store | None = None, parent: Scope | None = None
    ) -> None:
        self.place = place
        self.parent = parent
        self._store = new_store_on(place) if store is None else store
        self._children: list[Scope] = []
        self._dtypes: dict[str, set[DType]] = {}
        """For each variable, those of the data that went into it."""
        self._results: set[str] = set()
        """The variables that the operator under test has written, and the test has not since."""

    def __repr__(self) -> str:
        return f"<scope on {self.place.backend} {self.place}: {', '.join(self) or 'empty'}>"

    @property
    def native(self) -> Any:
        """The framework's own scope, or a dict of its tensors where it has none."""
        return self._store.native

    def child(self) -> Scope:
        self._children.append(Scope(self.place, self._store.child(), self))
        return self._children[-1]

    def tensor_array(self, name: str, items: Sequence[Any] | None = None) -> TensorArray:
        """Create the tensor array `name`, empty or from a list of arrays."""
        if items is not None and not isinstance(items, (list, tuple, TensorArray)):
            raise TypeError(
                f"the tensor array {name!r} starts from a list of arrays, "
                f"not from a {type_name(items)}."
            )
        # Converted first, so that a bad item leaves the scope as it was.
        arrays = [
            self._checked(item, f"item {position} of the tensor array {name!r}")
            for position, item in enumerate(items or ())
        ]
        self._store.set_array(_checked_name(name), list(map(self._store.pack, arrays)))
        self._note(name, arrays)
        return TensorArray(self, name)

    def __setitem__(self, name: str, value: Any) -> None:
        hint = " For a tensor array, call scope.tensor_array(name, items)."
        array = self._checked(value, f"the variable {name!r}", hint)
        # A framework's tensor may be more than its values, and its store may know how to keep that.
        keep = self.place._backend.is_tensor(value) and getattr(self._store, "pack_tensor", None)
        self._store.set(
            _checked_name(name), keep(value, array) if keep else self._store.pack(array)
        )
        self._note(name, [array])

    def __getitem__(self, name: str) -> Any:
        """The variable as a NumPy array, or as a live `TensorArray`."""
        owner = self._owner(name)
        if owner is None:
            raise KeyError(str(unknown("variable", name, self)))
        if owner._store.is_array(name):
            return TensorArray(owner, name)
        return owner._unpack(owner._store.get(name), name)

    def __delitem__(self, name: str) -> None:
        if name not in self._store.names():
            raise KeyError(str(unknown("variable of this scope", name, self._store.names())))
        self._store.erase(name)

    def __contains__(self, name: object) -> bool:
        return self._owner(name) is not None

    def __iter__(self) -> Iterator[str]:
        """The names of the variables in sight."""
        return iter(sorted({*self._store.names(), *(self.parent or ())}))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __bool__(self) -> bool:
        return True

    def _owner(self, name: object) -> Scope | None:
        if name in self._store.names():
            return self
        return self.parent._owner(name) if self.parent else None

    def _home(self, name: str) -> Scope:
        """Where an operator reads or writes the variable: where it is, else here."""
        return self._owner(name) or self

    def store_of(self, name: str) -> Store:
        """For a backend's slot operators: where the variable is, or else would be made."""
        return self._home(name)._store

    def write(self, name: str, value: Any) -> None:
        """Store an operator's result: an array, or a list of them as a tensor array."""
        if isinstance(value, (list, tuple)):
            self._home(name).tensor_array(name, value)
        else:
            self._home(name)[name] = np.asarray(value)

    def _checked(self, value: Any, what: str, hint: str = "") -> Array:
        if not isinstance(value, (np.ndarray, np.generic)):
            if not self.place._backend.is_tensor(value):
                raise TypeError(
                    f"{what} must be a NumPy array or a {self.place.backend} tensor, "
                    f"not a {type_name(value)}.{hint}"
                )
            value = self.place.numpy(value)
        array = np.asarray(value)
        if array.dtype.kind in "OSU":
            raise TypeError(f"{what} must hold numbers, not {array.dtype.name}.")
        return array

    def _note(self, name: str, arrays: Sequence[Array]) -> None:
        """These have gone into the variable, which so holds no result any more."""
        self._dtypes[name] = {array.dtype for array in arrays}
        self._results.discard(name)
        if run := current():
            for array in arrays:
                run.sent(array)

    def _note_call(self, inputs: Iterable[str], outputs: Iterable[str]) -> None:
        """The operator under test has computed these outputs from these inputs."""
        dtypes = {dtype for name in inputs for dtype in self._home(name)._dtypes.get(name, ())}
        for name in outputs:
            self._home(name)._dtypes[name] = dtypes
            self._home(name)._results.add(name)

    def _unpack(self, tensor: Any, name: str, item: str = "") -> Array:
        array = self._store.unpack(tensor, name + item)
        if run := current():
            run.read(array, name + item)
            if name in self._results:
                run.computed(array, self._dtypes[name])
        return array

    def _clear(self) -> None:
        for child in self._children:
            child._clear()
        for name in self._store.names():
            self._store.erase(name)


class TensorArray(Sequence[Array]):
    """A list of tensors in a scope. Changes go straight to the scope's variable."""

    def __init__(self, scope: Scope, name: str) -> None:
        self.name = name
        self._scope = scope

    def __repr__(self) -> str:
        return f"<tensor array {self.name!r}>"

    def append(self, value: Any) -> None:
        self._tensors.append(self._pack(value))

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = self._position(index)
        return self._scope._unpack(self._tensors[position], self.name, f"[{position}]")

    def __setitem__(self, index: int, value: Any) -> None:
        self._tensors[self._position(index)] = self._pack(value)

    @property
    def _tensors(self) -> Any:
        # Looked up each time: a framework's handle dangles once the variable is replaced.
        store = self._scope._store
        if self.name not in store.names() or not store.is_array(self.name):
            raise KeyError(f"the tensor array {self.name!r} has been deleted or replaced.")
        return store.get(self.name)

    def _pack(self, value: Any) -> Any:
        array = self._scope._checked(value, f"an item of the tensor array {self.name!r}")
        self._scope._note(self.name, [array])
        return self._scope._store.pack(array)

    def _position(self, index: int) -> int:
        size = len(self)
        if not -size <= operator.index(index) < size:
            raise IndexError(f"the tensor array {self.name!r} has {size} items, so no [{index}].")
        return operator.index(index) % size


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise TypeError(f"a variable's name is a non-empty string, not {name!r}.")
    return name
