"""Names the call that a check makes: in its failure, and beforehand in case the process dies."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import reprlib
from collections.abc import Callable, Mapping
from enum import Enum
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from pytest_opverify.checks.failure import Exhibit, exhibits_of
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import packed_strides, strided, view_of
from pytest_opverify.core.backend import Place
from pytest_opverify.core.dtypes import spelled
from pytest_opverify.core.errors import UsageError, printable
from pytest_opverify.core.evidence import is_disagreement
from pytest_opverify.core.run import CaseRun
from pytest_opverify.core.trees import is_record, leaves, members_of

__tracebackhide__ = True

Layout = tuple[tuple[int, ...], int]
"""Strides and an offset, in elements."""

_MOST_ITEMS, _DEEPEST = 12, 3
_PLAIN = (
    int,
    float,
    complex,
    str,
    bytes,
    slice,
    range,
    Enum,
    type,
    np.dtype,
    NoneType,
    EllipsisType,
)
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80


def describe_call(run: CaseRun, call: Arguments) -> str:
    """As in `call: add(float32 (3, 5) strides (5, 1), alpha=2)`."""
    parts = [_describe(value, run.place) for value in call.args]
    parts += [f"{name}={_describe(value, run.place)}" for name, value in call.attrs.items()]
    return f"call: {printable(run.case.operator)}({', '.join(parts)})"


def _describe(value: Any, place: Place, depth: int = 0) -> str:
    """Another's object is named by its class: its `repr` may be slow, or hold a secret."""
    if isinstance(value, np.generic):
        return f"{value.dtype} {value}"
    if isinstance(value, np.ndarray) or place._backend.is_tensor(value):
        with contextlib.suppress(Exception):  # A vendor's tensor may not tell.
            shape = tuple(value.shape)
            strides, offset = _layout(value, place) or (packed_strides(shape), 0)
            text = f"{_name_of(value.dtype)} {shape}"
            return text + f" strides {strides}" * bool(shape) + f" offset {offset}" * bool(offset)
    elif isinstance(value, _PLAIN) or type(value).__name__ in ("dtype", "device", "DataType"):
        with contextlib.suppress(Exception):  # Python refuses to spell a very long integer.
            return printable(_SHORT.repr(value))
    elif depth < _DEEPEST:
        members = members_of(value) if is_record(value) else value
        if isinstance(members, (Mapping, list, tuple)):
            return _describe_all(members, place, depth + 1)
    return f"<{type(value).__name__}>"


def _describe_all(members: Any, place: Place, depth: int) -> str:
    first = list(itertools.islice(members, _MOST_ITEMS))
    items = [_describe(item, place, depth) for item in first]
    if isinstance(members, Mapping):
        items = [
            f"{text}: {_describe(members[k], place, depth)}"
            for text, k in zip(items, first, strict=True)
        ]
    text = ", ".join(
        items + [f"and {len(members) - len(items)} more"] * (len(members) > len(items))
    )
    if isinstance(members, tuple):
        return f"({text}{',' * (len(items) == 1)})"
    return f"[{text}]" if isinstance(members, list) else f"{{{text}}}"


def _name_of(dtype: Any) -> str:
    return spelled(dtype) if isinstance(dtype, np.dtype) else str(dtype).rpartition(".")[2]


def _layout(value: Any, place: Place) -> Layout | None:
    if isinstance(value, np.ndarray) and (view := view_of(value)):
        return view.strides, view.offset
    is_array = isinstance(value, np.ndarray) or place._backend.is_tensor(value)
    return place._backend.strides_of(value, place) if is_array else None


@dataclasses.dataclass
class Naming:
    """Around one call that the test has written. It may hold the test's own tensors."""

    run: CaseRun
    call: Exhibit
    to_host: Callable[[Arguments], Arguments]

    def __enter__(self) -> None:
        given = self.call.arguments
        assert given is not None
        saved = self.call
        if self.run.keeps_calls:
            # Now, since the kernel may overwrite a tensor of the test's.
            self.run.last_call = self._with_strides(self.to_host(given))
            saved = dataclasses.replace(saved, arguments=self.run.last_call)
        self._trail = self.run.trail(self.run, saved)
        self._trail.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._trail.__exit__(None, None, None)
        given = self.call.arguments
        if not isinstance(error, Exception) or isinstance(error, UsageError) or given is None:
            return
        if any(exhibit.setting is not None for exhibit in exhibits_of(error)):
            return  # The samples of `op.explore` have named themselves.
        for exhibit in exhibits_of(error):
            if exhibit.arguments is not None and self.run.keeps_calls:
                exhibit.arguments = self._with_strides(exhibit.arguments)
        dataclasses.replace(self.call, arguments=None).__exit__(kind, error, traceback)
        _add_line(error, describe_call(self.run, given))

    def _with_strides(self, host: Arguments) -> Arguments:
        given = self.call.arguments
        assert given is not None
        sources = iter(leaves((given.args, given.attrs)))

        def laid_out(leaf: Any) -> Any:
            source: Any = next(sources, None)
            is_filled = isinstance(leaf, np.ndarray) and leaf.size
            layout = _layout(source, self.run.place) if is_filled else None
            return strided(leaf, *layout) if layout and leaf.shape == tuple(source.shape) else leaf

        return host.mapped(laid_out)


def _add_line(error: Exception, line: str) -> None:
    """Another's error gets a note, since its class may read its own arguments."""
    if is_disagreement(error) and len(error.args) == 1:
        error.args = (f"{error.args[0]}\n{line}",)
    else:
        with contextlib.suppress(AttributeError):
            vars(error).setdefault("__notes__", []).append(line)


def frame_for_debugger(error: BaseException) -> None:
    """Ends the traceback of a disagreement there. A kernel's own error ends in the kernel."""
    exhibit, last = next(iter(exhibits_of(error)), None), error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if exhibit and last and is_disagreement(error):
        call = exhibit.arguments or Arguments((), {})
        try:
            failed_call(call.args, call.attrs, *exhibit.outputs(), exhibit.grad_output)
        except AssertionError as stop:
            last.tb_next = stop.__traceback__ and stop.__traceback__.tb_next


def failed_call(inputs: Any, attrs: Any, actual: Any, expected: Any, grad_output: Any) -> None:
    raise AssertionError("look at inputs, attrs, actual, expected and grad_output")
