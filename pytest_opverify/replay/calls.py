"""One distinct call of a program, and its line in a recording. docs/replay.md has the format."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pytest_opverify.core.backend import Place
from pytest_opverify.core.dtypes import DType, is_inexact, parse_dtype, real_part, spelled
from pytest_opverify.core.names import GRADIENT_SUFFIX
from pytest_opverify.core.recording import Recipe, Word
from pytest_opverify.core.trees import leaves
from pytest_opverify.replay.tensors import Tensor
from pytest_opverify.report.document import Misshapen, Stamp, read_as

STAMP = Stamp("recording", 1, "pytest_opverify.record")

# Python's operators, by the names of their kernels.
_SYMBOLS = {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "truediv": "divide"},
    **{"floordiv": "floor_divide", "mod": "remainder", "eq": "equal", "ne": "not_equal"},
    **{"lt": "less_than", "le": "less_equal", "gt": "greater_than", "ge": "greater_equal"},
    **{word: word for word in ("add", "pow", "matmul")},
}
_SCALING = ("add", "subtract", "multiply", "divide")
_MOST_AXES = 32
_DEFAULTS = vars(Tensor)


@dataclass(frozen=True)
class Call:
    backend: str
    name: str
    """The framework's own."""
    args: tuple[Any, ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)
    results: tuple[Tensor, ...] = ()
    count: int = 1
    line: int = 0
    key: str = ""
    """It tells the call from the operator's others, in every recording that has it."""
    problem: str = ""
    """Why it cannot be made again."""
    samples: Callable[[DType, Place, int], Iterable[Recipe]] | None = None
    """For a corpus that brings its own arguments, for a dtype and a seed."""

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in leaves((self.args, self.attrs)) if isinstance(leaf, Tensor)]

    @property
    def is_gradient(self) -> bool:
        return any(tensor.gradient for tensor in self.tensors)

    @functools.cached_property
    def plain_name(self) -> str:
        """Without its module, its namespace and its overload."""
        if "::" in self.name:
            return self.name.removeprefix("aten::").partition(".")[0]
        if self.samples:
            return self.name.removeprefix("nn.functional.").replace("linalg.", "").partition(".")[0]
        name = self.name.rpartition(".")[2]
        if symbol := re.fullmatch(r"__(\w+)__", name):
            name = _SYMBOLS.get(symbol[1]) or _SYMBOLS.get(symbol[1][1:], symbol[1])
            is_by_number = len(self.tensors) == 1 and symbol[1] not in ("rdiv", "rtruediv")
            return "scale" if name in _SCALING and is_by_number else name
        return name

    @property
    def operator(self) -> str:
        if self.is_gradient:
            return self.plain_name.removesuffix("_") + GRADIENT_SUFFIX
        return self.name if self.samples else self.plain_name

    @property
    def dtype(self) -> DType:
        """The narrowest floating one, since that sets the tolerance. Else the first."""
        # One that the kernel has left alone is empty, and in float32.
        results = [result for result in self.results if result.size] or self.results[:1]
        found = [tensor.dtype for tensor in (*self.tensors, *results)]
        found += [x for x in leaves((self.args, self.attrs)) if isinstance(x, np.dtype)]
        if floating := [dtype for dtype in found if is_inexact(dtype)]:
            return min(floating, key=lambda d: (d.itemsize == 1, real_part(d).itemsize))
        is_counting = re.search("arange|randint|randperm|indices", self.name) and not any(
            type(leaf) is float for leaf in leaves((self.args, self.attrs))
        )
        return found[0] if found else np.dtype("int64" if is_counting else "float32")


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:10]


def is_written_out(number: float) -> bool:
    """Whether a person may have written it, unlike an optimizer's step size, new at each step."""
    return float(f"{number:.6g}") == number


def identity(value: Any) -> Any:
    """What two recorded calls must share to be one."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype.name, value.strides, value.gradient
    if isinstance(value, (list, tuple)):
        return [*map(identity, value)]
    if isinstance(value, slice):
        return ["slice", value.start, value.stop, value.step]
    return "computed" if type(value) is float and not is_written_out(value) else str(value)


def to_fields(call: Call) -> dict[str, Any]:
    """All but the count."""
    fields = {
        "backend": call.backend,
        "op": call.name,
        "args": _encoded(list(call.args)),
        "attrs": {name: _encoded(value) for name, value in call.attrs.items()},
        "results": _encoded(list(call.results)),
        "problem": call.problem,
    }
    return {name: value for name, value in fields.items() if value}


def _encoded(value: Any) -> Any:
    if isinstance(value, Tensor):
        fields = vars(value) | {"dtype": spelled(value.dtype), "marker": _encoded(value.marker)}
        return {k: v for k, v in fields.items() if v != _DEFAULTS.get(k, NotImplemented)}
    if isinstance(value, list):
        return [*map(_encoded, value)]
    if isinstance(value, tuple):
        return {"tuple": _encoded(list(value))}
    if isinstance(value, slice):
        return {"slice": [value.start, value.stop, value.step]}
    if isinstance(value, complex):
        return {"complex": _encoded([value.real, value.imag])}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, Word) or value is ...:
        return {"word": "..." if value is ... else value.text}
    return value


@dataclass(frozen=True)
class _Line:
    backend: str
    op: str
    count: int
    problem: str = ""


@dataclass(frozen=True)
class _Form:
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] = ()
    offset: int = 0
    range: tuple[float, ...] = ()
    sorted: bool = False
    distinct: tuple[int, ...] = ()
    shares: int | None = None
    total: int | None = None
    gradient: bool = False


def from_line(text: str) -> Call:
    """Raises `ValueError` with what is wrong."""
    try:
        fields = json.loads(text)
        head = read_as(_Line, fields, "it")
        args, results = (tuple(_decoded(list(fields.get(k, ())))) for k in ("args", "results"))
        attrs = {name: _decoded(value) for name, value in fields.get("attrs", {}).items()}
    except (TypeError, AttributeError, RecursionError, OverflowError):
        raise ValueError("its arguments are not as a recording writes them") from None
    if head.count < 1 or not all(isinstance(result, Tensor) for result in results):
        raise ValueError("its count or its results make no sense")
    key = key_of(head.op, identity([args, *sorted(attrs.items())]), [r.dtype.name for r in results])
    return Call(head.backend, head.op, args, attrs, results, head.count, 0, key, head.problem)


_TAGS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "slice": lambda parts: slice(*parts),
    "complex": lambda parts: complex(*parts),
    "float": float,
    "dtype": parse_dtype,
    "word": lambda text: ... if text == "..." else Word(str(text)),
}


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_decoded, value)]
    if not isinstance(value, dict):
        return value
    if "shape" in value:
        form, marker = read_as(_Form, value, "a tensor"), _decoded(value.get("marker"))
        fields: dict[str, Any] = vars(form) | {"dtype": parse_dtype(form.dtype)}
        return checked(Tensor(**fields, marker=None if marker is None else marker + 0))
    if len(value) != 1 or not value.keys() <= _TAGS.keys():
        raise Misshapen(f"has the unknown keys {list(value)[:4]}", "an argument")
    ((tag, inner),) = value.items()
    return _TAGS[tag](_decoded(inner))


def checked(tensor: Tensor) -> Tensor:
    rank = len(tensor.shape)
    if (
        rank > _MOST_AXES
        or not all(
            0 <= n < 2**63 for n in (*tensor.shape, *map(abs, tensor.strides), tensor.offset)
        )
        or len(tensor.strides) not in (0, rank)
        or len(tensor.range) not in (0, 2)
        or list(tensor.range) != sorted(tensor.range)
        or list(tensor.distinct) != [axis for axis in range(rank) if axis in tensor.distinct]
        or tensor.shares not in (None, *range(rank))
    ):
        raise Misshapen("has an impossible shape, strides or range", "a tensor")
    return dataclasses.replace(tensor, sorted=tensor.sorted and rank > 0)
