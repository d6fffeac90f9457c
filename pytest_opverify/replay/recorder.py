"""`record`: writes the distinct operator calls of a running program to a file.

A call's values are looked at once, when it is first made, and its line is written at once. After
that only its count changes, which has a fixed width and is overwritten in place. So neither the
file nor the memory grows with the number of steps, and a crash leaves a readable file.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import json
import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pytest_opverify.backends.paddle import PaddleBackend
from pytest_opverify.backends.torch import TorchBackend
from pytest_opverify.core.arrays import packed_strides
from pytest_opverify.core.backend import Backend
from pytest_opverify.core.dtypes import DType, is_inexact, parse_dtype
from pytest_opverify.core.errors import Unsupported, UsageError, describe
from pytest_opverify.core.recording import Observer, SupportsRecording
from pytest_opverify.core.trees import leaves, map_leaves
from pytest_opverify.replay.calls import STAMP, Call, is_written_out, to_fields
from pytest_opverify.replay.tensors import Tensor, described

MOST_CALLS = 100_000
# Calls that differ only in their numbers, as the slices of a data set do.
MOST_VARIANTS = 16
# An offset matters only for alignment.
_ALIGNMENT = 64
_COUNT = b'{"count": %-15d'
_BUILT_IN = (bool, int, float, complex, str, type(None), type(...))


@contextlib.contextmanager
def record(path: str | os.PathLike[str], backend: Backend | None = None) -> Iterator[None]:
    """Write each distinct operator call inside the block to `path`, for `--op-replay`.

    Args:
        path: A new file, or an earlier recording to replace.
        backend: A backend of your own. By default torch and Paddle are watched, if imported.
    """
    backends: list[Any] = [backend] if backend else [TorchBackend(), PaddleBackend()]
    backends = [own for own in backends if backend or sys.modules.get(own.package)]
    if not backends:
        raise UsageError("record: no framework is imported. Import torch or paddle first.")
    if not isinstance(backends[0], SupportsRecording):
        raise UsageError(f"record: {backend!r} is no backend with SupportsRecording.")
    versions = {
        b.name: str(getattr(sys.modules.get(b.package), "__version__", "")) for b in backends
    }
    with _opened(Path(path).expanduser()) as file, contextlib.ExitStack() as watches:
        file.write(json.dumps(STAMP.fields | {"versions": versions}).encode() + b"\n")
        journal = _Journal(file)
        watches.callback(journal.close)
        for own in backends:
            observer = own.observer()
            recorder = _Recorder(own.name, observer, journal)
            watches.callback(recorder.end)
            watches.enter_context(observer.watching(recorder.run))
        yield
    if journal.error:
        raise UsageError(f"record: {path} is incomplete: {journal.error.strerror}.")
    if not journal.lines:
        warnings.warn(f"record: no operator was called, so {path} has no calls.", stacklevel=3)


def _opened(path: Path) -> BinaryIO:
    target = path.resolve()
    try:
        if target.exists():
            if not target.is_file():
                raise OSError(errno.EINVAL, "it is a folder or a device")
            with target.open("r+b") as old:
                start = old.read(200)
            if start and STAMP.fields["format"].encode() not in start:
                raise OSError(errno.EEXIST, "it exists, and is no recording")
            target.unlink(missing_ok=True)  # Another process may still be writing to it.
        target.parent.mkdir(parents=True, exist_ok=True)
        return target.open("wb", buffering=0)
    except OSError as error:
        problem = f"cannot write {path}: {error.strerror}"
        raise UsageError(f"record: {problem}. Choose another path.") from None


@dataclass
class _Line:
    call: Call | None
    """Until it is written."""
    count: int = 0
    position: int = 0
    gradient: _Line | None = None


class _Journal:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._end, self._process = file, file.tell(), os.getpid()
        self._lock = threading.RLock()
        self.lines: list[_Line] = []
        self.error: OSError | None = None

    def count(self, line: _Line) -> None:
        line.count += 1
        if not line.count & (line.count - 1):  # After a crash, a count is at least half the truth.
            self._write(line)

    def _write(self, line: _Line) -> None:
        # A forked process, such as a data loader's, inherits the watch and the file's position.
        if os.getpid() != self._process:
            return
        with self._lock:
            if self._file.closed or self.error:
                return
            text = _COUNT % line.count
            if line.call is not None:
                text += b", " + json.dumps(to_fields(line.call)).encode()[1:] + b"\n"
                line.call, line.position, self._end = None, self._end, self._end + len(text)
                self.lines.append(line)
            try:
                self._file.seek(line.position)
                while text:
                    text = text[self._file.write(text) :]
            except OSError as error:  # The program goes on, and learns of it at the end.
                self.error = error

    def close(self) -> None:
        for line in self.lines:
            self._write(line)


class _Recorder:
    def __init__(self, backend: str, observer: Observer, journal: _Journal) -> None:
        self._backend, self._observer, self._journal = backend, observer, journal
        self._tensor, self._form = observer.tensor, observer.form
        self._known: dict[Hashable, dict[Hashable, _Line]] = {}
        self._size = 0
        problem = f"the recording was full after {MOST_CALLS:,} distinct calls"
        self._overflow = _Line(Call(backend, "further calls", problem=problem))

    def run(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        attrs: dict[str, Any],
        casts: int = 0,
    ) -> Any:
        numbers: list[Any] = []
        values = (*args, *attrs.values()) if attrs else args
        key = (name, casts, *attrs, *[self._key(value, numbers) for value in values])
        if args and isinstance(args[0], (list, tuple)):  # It may be the shape of a new tensor.
            key += tuple([item for item in args[0] if type(item) is int])
        variants = self._known.get(key)
        line = variants and variants.get(variant := tuple(numbers))
        if not line and variants and len(variants) >= MOST_VARIANTS:
            line = next(reversed(variants.values()))
        if line or self._size >= MOST_CALLS:
            line, result = line or self._overflow, function(*args, **attrs)
        else:
            call = self._call(name, args, attrs)  # Now, since it may write to its arguments.
            result = function(*args, **attrs)
            line, variant = self._line(call, result, casts), tuple(numbers)
            self._known.setdefault(key, {})[variant] = line
            self._size += 1
        self._journal.count(line)
        if line.gradient is not None:
            self._observer.on_backward(
                result, functools.partial(self._journal.count, line.gradient)
            )
        return result

    def end(self) -> None:
        if unseen := self._observer.unseen():
            self._journal.count(_Line(Call(self._backend, unseen[0], problem=unseen[1])))

    def _key(self, value: Any, numbers: list[Any]) -> Any:
        """Without its numbers, which go to `numbers`."""
        if isinstance(value, self._tensor):
            return self._form(value)
        kind = type(value)
        if kind is float or kind is complex:
            value = value if kind is float and is_written_out(value) else kind
        elif isinstance(value, (list, tuple)):
            return tuple([self._key(item, numbers) for item in value])
        elif kind is slice:
            return kind, self._key((value.start, value.stop, value.step), numbers)
        elif kind is np.ndarray:
            return value.shape, value.dtype
        elif isinstance(value, np.generic):
            return self._key(value.item(), numbers)
        elif kind is not int:
            return value if kind in _BUILT_IN else self._constant(value)
        numbers.append(value)
        return kind

    def _constant(self, value: Any) -> Any:
        try:
            return value.item() if isinstance(value, np.generic) else self._observer.constant(value)
        except Exception:
            return type(value)

    def _call(self, name: str, args: tuple[Any, ...], attrs: dict[str, Any]) -> Call:
        try:
            given = map_leaves((args, attrs), self._plain)
            originals = leaves((args, attrs))
            lengths = [n for x in leaves(given) for n in (x.shape if type(x) is Tensor else [x])]
            shown, supply = {n for n in lengths if type(n) is int}, iter(originals)
            args, attrs = map_leaves(given, lambda x: self._described(x, next(supply), shown))
        except Exception as error:  # Nothing of ours may end the program.
            problem = str(error) if isinstance(error, Unsupported) else describe(error)
            return Call(self._backend, name, problem=problem)
        return Call(self._backend, name, args, attrs)

    def _plain(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return Tensor(value.shape, parse_dtype(value.dtype))
        if isinstance(value, slice):
            parts = (value.start, value.stop, value.step)
            return slice(*(part if part is None else int(part) for part in parts))
        if not isinstance(value, self._tensor):
            found = value if type(value) in _BUILT_IN else self._constant(value)
            if isinstance(found, type):
                raise Unsupported(f"an argument is a {found.__name__}, which no recording holds")
            return found
        if (form := self._form(value)) is None:
            raise Unsupported("a tensor is sparse, quantized, nested or without memory")
        shape, strides = tuple(form[0]), tuple(form[2])
        pairs = zip(shape, strides, packed_strides(shape), strict=True)
        is_packed = 0 in shape or all(n == 1 or own == usual for n, own, usual in pairs)
        return Tensor(shape, _dtype(form[1]), () if is_packed else strides, gradient=form[3])

    def _described(self, leaf: Any, original: Any, shown: set[int]) -> Any:
        if not (isinstance(leaf, Tensor) and leaf.size):
            return leaf
        is_array = isinstance(original, np.ndarray)
        values, offset = (original, 0) if is_array else self._observer.values(original)
        leaf = dataclasses.replace(leaf, offset=offset % _ALIGNMENT) if offset else leaf
        return described(leaf, values, shown)

    def _line(self, call: Call, result: Any, casts: int) -> _Line:
        results: list[Tensor] = []
        for leaf in leaves(result):
            if isinstance(leaf, self._tensor) and (form := self._form(leaf)):
                with contextlib.suppress(UsageError):
                    results.append(Tensor(tuple(form[0]), _dtype(form[1])))
        dtype = next((result.dtype for result in results if is_inexact(result.dtype)), None)
        cast = {id(t) for t in call.tensors[:casts] if dtype is not None and is_inexact(t.dtype)}
        is_gradient = call.is_gradient

        call = dataclasses.replace(call, results=tuple(results))
        if not (cast or is_gradient):
            return _Line(call)

        def variant(is_gradient: bool) -> Call:
            def convert(leaf: Any) -> Any:
                if not isinstance(leaf, Tensor):
                    return leaf
                own: Any = dtype if id(leaf) in cast else leaf.dtype
                return dataclasses.replace(leaf, dtype=own, gradient=leaf.gradient and is_gradient)

            args, attrs = map_leaves((call.args, call.attrs), convert)
            return dataclasses.replace(call, args=args, attrs=attrs)

        return _Line(variant(False), gradient=_Line(variant(True)) if is_gradient else None)


@functools.cache
def _dtype(dtype: object) -> DType:
    return parse_dtype(dtype)
