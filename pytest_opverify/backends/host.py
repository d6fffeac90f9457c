"""What backends need from the host: its environment, finished results, and native code's output."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.resources
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from pytest_opverify.core.arrays import same_bits
from pytest_opverify.core.dtypes import Array
from pytest_opverify.core.errors import PlaceUnavailable, counted
from pytest_opverify.core.trees import leaves

Read = TypeVar("Read", Array, list[Array])


@contextlib.contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables for a while. None removes one."""
    before = {name: os.environ.get(name) for name in values}

    def put(state: Mapping[str, str | None]) -> None:
        for name, value in state.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    put(values)
    try:
        yield
    finally:
        put(before)


NOT_COMPILED = "only a call through `op` is compiled, and there was none"


def read_joined(read: Callable[[], Read], wait_for_device: Callable[[], object]) -> Read:
    """Read tensors as their caller would, and require that no other stream was still writing.

    `read` copies them to the host after the work of the current stream. A race may go unseen, but
    two reads that differ prove one.
    """
    __tracebackhide__ = True
    first = read()
    wait_for_device()
    if not all(map(same_bits, leaves(first), leaves(read()))):
        raise AssertionError(
            "a tensor changed after the current stream had finished, so a caller would read it too "
            "early: another stream was still writing to it. Make the current stream wait for that "
            "one before the operator returns. If that is the caller's duty, test a function that "
            "does both."
        )
    return first


def check_index(framework: str, kind: str, index: int, count: int) -> None:
    if count == 0:
        raise PlaceUnavailable(f"{framework} finds no {kind} device")
    if index >= count:
        devices = counted(count, f"{kind} device")
        raise PlaceUnavailable(f"{framework} finds {devices}, so there is no {kind}:{index}")


@dataclass
class Tap:
    text: str = ""
    """Set when the tap closes."""


def file_prefix(pid: int | None) -> str:
    """How the temporary files begin in which that process holds output back."""
    return f"opverify-output-{pid}-"


@contextlib.contextmanager
def tapped(descriptor: int, hide: re.Pattern[str]) -> Iterator[Tap]:
    """Collect the output, and afterwards pass on all of it that `hide` does not match."""
    tap = Tap()
    _flush()
    # Named, so that what a kernel wrote can still be reported if it crashes the process.
    with (
        tempfile.NamedTemporaryFile(prefix=file_prefix(os.getpid())) as file,
        open(os.dup(descriptor), "wb") as original,
    ):
        os.dup2(file.fileno(), descriptor)
        try:
            with _python_bypass(descriptor, original.fileno()):
                yield tap
        finally:
            _flush()
            os.dup2(original.fileno(), descriptor)
            file.seek(0)
            tap.text = file.read().decode(errors="surrogateescape")
            original.write(hide.sub("", tap.text).encode(errors="surrogateescape"))


@contextlib.contextmanager
def _python_bypass(descriptor: int, original: int) -> Iterator[None]:
    """Under `pytest -s`, keep `print` and a debugger's prompt on the terminal."""
    stream, terminal, redirect = (
        (sys.stdout, sys.__stdout__, contextlib.redirect_stdout)
        if descriptor == 1
        else (sys.stderr, sys.__stderr__, contextlib.redirect_stderr)
    )
    if stream is not terminal or stream is None:
        yield
        return
    with (
        open(original, "w", 1, stream.encoding, stream.errors, closefd=False) as bypass,
        redirect(bypass),
    ):
        yield


def _flush() -> None:
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        stream.flush()
    if sys.platform != "win32":
        ctypes.CDLL(None).fflush(None)


def script_of(backend: str) -> str:
    """That of a built-in backend, for `Backend.script`. It needs no framework."""
    folders = importlib.resources.files(__package__).iterdir()
    own = (folder / "script.txt" for folder in folders if folder.name == backend)
    return "".join(file.read_text(encoding="utf-8") for file in own if file.is_file())
