"""NumPy arrays to Paddle tensors and back, bit for bit, alone or in a `core.Scope`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from pytest_opverify.backends.paddle.devices import check_result
from pytest_opverify.core.arrays import plain_copy, rounded
from pytest_opverify.core.backend import Place
from pytest_opverify.core.dtypes import Array, DType, is_inexact, parse_dtype, widened
from pytest_opverify.core.errors import Unwritten, UsageError

__tracebackhide__ = True


# Paddle's NumPy bridge refuses these or misreads them (any uint16 array as bfloat16), so they
# cross it as the integers given here, and are converted on the CPU.
_CARRIERS = {
    **dict.fromkeys(("uint16", "uint32", "uint64"), "int64"),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), "int8"),
}


class Misdeclared(AssertionError):
    """A static program declares another shape or dtype than its kernel gives."""


_EXCUSED: ContextVar[list[Misdeclared] | None] = ContextVar("opverify_excused", default=None)


def check_declared(name: str, shape: Sequence[int] | None, dtype: object, array: Array) -> None:
    """Hold what a program declares for `name` against its value. None is no declaration."""
    fits = shape is None or (
        len(shape) == array.ndim
        and all(n in (-1, real) for n, real in zip(shape, array.shape, strict=True))
    )
    if not fits:
        declared, real = f"the shape {list(shape or ())}", str(list(array.shape))
    elif dtype is not None and dtype_name(dtype) != array.dtype.name:
        declared, real = f"the dtype {dtype_name(dtype)}", array.dtype.name
    else:
        return
    fault = Misdeclared(
        f"the static program declares {declared} for {name}, but the kernel gives {real}. "
        "The operators after it are built on that declaration, which comes from its InferMeta."
    )
    if (excused := _EXCUSED.get()) is None:
        raise fault
    excused.append(fault)


@contextlib.contextmanager
def misdeclarations() -> Iterator[list[Misdeclared]]:
    """Gathers them, so that the values can still be read."""
    found: list[Misdeclared] = []
    token = _EXCUSED.set(found)
    try:
        yield found
    finally:
        _EXCUSED.reset(token)


def dtype_name(dtype: object) -> str:
    """Also of one that NumPy lacks."""
    try:
        return str(parse_dtype(dtype).name)
    except UsageError:
        return str(dtype)


def data_type(dtype: object) -> Any:
    """What the Python API calls `dtype`."""
    name = parse_dtype(dtype).name
    if not hasattr(core.DataType, name.upper()):
        raise UsageError(f"Paddle has no dtype {name}. Leave it out of the case's dtypes.")
    return getattr(core.DataType, name.upper())


def var_type(dtype: object) -> Any:
    """What the operator registry calls `dtype`."""
    return paddle.pir.core.datatype_to_vartype[data_type(dtype)]


def to_dense(array: Array, native: Any) -> Any:
    """A copy of `array` on the Paddle place `native`, as a scope holds it."""
    data_type(array.dtype)
    array = plain_copy(array)
    name = array.dtype.name
    dense = core.DenseTensor()
    if name in _CARRIERS:
        carrier = array.view("int8") if array.itemsize == 1 else array.astype("int64")
        return moved(_convert(to_dense(carrier, core.CPUPlace()), array.dtype), native)
    dense.set(array.view("uint16") if name == "bfloat16" else array, native)
    return dense


def to_eager(array: Array, native: Any) -> Any:
    # Not paddle.to_tensor, which makes a one-element array on a GPU by running `full`.
    return paddle.Tensor(to_dense(array, native), place=native)


def strides_of(tensor: Any) -> tuple[tuple[int, ...], int] | None:
    if not (isinstance(tensor, paddle.Tensor) and tensor.is_dense()) or tensor.is_contiguous():
        return None
    return tuple(tensor.strides), int(tensor.offset) // int(tensor.element_size())


def to_array(tensor: Any) -> Array:
    """A copy of an eager tensor, a DenseTensor or, as a dense array, a SelectedRows."""
    if isinstance(tensor, core.SelectedRows):
        return _spread(to_array(tensor.get_tensor()), tensor.rows(), tensor.height())
    if isinstance(tensor, paddle.Tensor):
        # Named, since `get_tensor` does not keep its owner alive.
        owner = tensor.to_dense() if tensor.is_sparse() else tensor
        return to_array(
            owner.get_selected_rows() if owner.is_selected_rows() else owner.get_tensor()
        )
    if not holds_data(tensor):
        raise AssertionError("the tensor holds no data: nothing has written to it.")
    dtype = parse_dtype(tensor._dtype())
    if tensor._numel() == 0:
        return np.empty(tensor.shape(), dtype)
    if dtype.name in _CARRIERS:
        on_host = moved(tensor, core.CPUPlace())
        carrier = np.array(_convert(on_host, np.dtype(_CARRIERS[dtype.name])))
        return carrier.view(dtype) if dtype.itemsize == 1 else carrier.astype(dtype)
    return np.array(tensor).view(dtype)


def _spread(values: Array, rows: list[int], height: int) -> Array:
    """A row that is listed several times is the sum of its values."""
    if values.shape[:1] != (len(rows),) or not all(0 <= row < height for row in rows):
        raise AssertionError(
            f"a SelectedRows of height {height} has values of shape {values.shape} for the rows "
            f"{rows}. It needs one for each row, and each row below its height."
        )
    dtype = widened(values.dtype) if is_inexact(values.dtype) else values.dtype
    dense = np.zeros((height, *values.shape[1:]), dtype)
    np.add.at(dense, np.array(rows, int), values.astype(dtype))
    return rounded(dense, values.dtype)


def values_of(tensor: Any) -> Any:
    """The DenseTensor inside a SelectedRows. Anything else as it is."""
    return tensor.get_tensor() if isinstance(tensor, core.SelectedRows) else tensor


def lod_of(tensor: Any) -> list[list[int]]:
    """The offsets of its sequences, for each level."""
    if isinstance(tensor, paddle.Tensor) and tensor.is_dense():
        return lod_of(tensor.get_tensor())
    return list(tensor.lod()) if isinstance(tensor, core.DenseTensor) else []


def set_lod(tensor: Any, lod: Sequence[Sequence[int]]) -> None:
    (tensor.get_tensor() if isinstance(tensor, paddle.Tensor) else tensor).set_lod(lod)


def read(tensor: Any, place: Place) -> Array:
    """Like `to_array`, for a tensor that should lie on `place`."""
    if isinstance(tensor, paddle.Tensor) and (type(tensor) is not paddle.Tensor or vars(tensor)):
        # Its memory, as other kernels see it. An overridden method could compute as it is read.
        tensor = paddle.Tensor.detach(tensor)
    if (found := place_of(tensor)) is not None:
        check_result(place, found)
    return to_array(tensor)


def place_of(tensor: Any) -> Any:
    """Where an eager tensor or a DenseTensor has its values; None if it has none."""
    if isinstance(tensor, paddle.Tensor):
        return tensor.place if tensor._is_initialized() and 0 not in tensor.shape else None
    tensor = values_of(tensor)
    return tensor._place() if tensor._is_initialized() and tensor._numel() else None


def holds_data(dense: Any) -> bool:
    """False for a tensor that was never written, which otherwise looks like an empty one."""
    # A kernel may give an empty result its shape without allocating; a new tensor's is [0].
    dense = values_of(dense)
    shape = list(dense.shape())
    return bool(dense._is_initialized()) or (0 in shape and shape != [0])


def shared(dense: Any) -> Any:
    """Another handle on the same memory, which outlives the variable that `dense` belongs to."""
    handle = core.DenseTensor()
    share(dense, handle)
    return handle


def share(source: Any, target: Any) -> None:
    """With its LoD, also one that `set_lod` would refuse, as `gru` saves for its backward."""
    target._share_data_nocheck_with(source)


def _convert(dense: Any, dtype: DType) -> Any:
    """A CPU tensor in another dtype: the same bits for one-byte types, else the same values."""
    flat = shared(dense)
    flat._set_dims([dense._numel()])
    with paddle.base.dygraph.guard(core.CPUPlace()):
        tensor, target = paddle.Tensor(flat, place=core.CPUPlace()), data_type(dtype)
        by_bits = dtype.itemsize == 1 and dense._numel() > 0
        converted = tensor.view(target) if by_bits else paddle.cast(tensor, target)
        result = shared(converted.get_tensor())
    result._set_dims(dense.shape())
    return result


def moved(dense: Any, native: Any) -> Any:
    if dense._numel() == 0:
        return dense  # There is nothing to move, and `_copy` would lose the shape.
    place = core.Place()
    place.set_place(native)
    return dense._copy(place)


class PaddleStore:
    """Keeps a scope's variables in a real `core.Scope`."""

    def __init__(self, place: Place, native: Any = None) -> None:
        self.native = core.Scope() if native is None else native
        self._place = place

    def child(self) -> PaddleStore:
        return PaddleStore(self._place, self.native.new_scope())

    def names(self) -> list[str]:
        return list(self.native.local_var_names())

    def is_array(self, name: str) -> bool:
        return not isinstance(self.get(name), (core.DenseTensor, core.SelectedRows))

    def get(self, name: str) -> Any:
        # Python cannot ask a variable for its type; asking for the wrong one raises.
        variable = self.native.find_var(name)
        for getter in (variable.get_tensor, variable.get_selected_rows):
            with contextlib.suppress(ValueError):
                return getter()
        return variable.get_dense_tensor_array()

    def set(self, name: str, tensor: Any) -> None:
        if name in self.names() and type(self.get(name)) is not type(tensor):
            self.erase(name)
        variable = self.native.var(name)
        # Not `set` on the old tensor, whose memory a view in another variable may share.
        if isinstance(tensor, core.SelectedRows):
            own = variable.get_selected_rows()
            own.set_height(tensor.height())
            own.set_rows(tensor.rows())
            share(tensor.get_tensor(), own.get_tensor())
        else:
            share(tensor, variable.get_tensor())

    def set_array(self, name: str, tensors: list[Any]) -> None:
        self.erase(name)
        items = self.native.var(name).get_dense_tensor_array()
        for tensor in tensors:
            items.append(tensor)

    def erase(self, name: str) -> None:
        self.native.erase([name])

    def pack(self, array: Array) -> Any:
        return to_dense(array, self._place.native)

    def pack_tensor(self, tensor: Any, array: Array) -> Any:
        if isinstance(tensor, core.SelectedRows):
            rows = core.SelectedRows(tensor.rows(), tensor.height())
            share(self.pack(to_array(tensor.get_tensor())), rows.get_tensor())
            return rows
        dense = self.pack(array)
        if lod := lod_of(tensor):
            dense.set_lod(lod)
        return dense

    def unpack(self, tensor: Any, name: str) -> Array:
        if not holds_data(tensor):
            raise Unwritten(f"the variable {name!r} holds no data: nothing has written to it.")
        return read(tensor, self._place)
