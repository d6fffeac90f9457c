"""Reads files of a bounded size, and replaces files in one step."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pytest_opverify.core.errors import UsageError

MEGABYTE = 2**20


def read_file(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe has no size to ask for.
            size = os.fstat(file.fileno()).st_size
            data = bytearray()
            # In pieces, since asking for the limit at once would take that much memory.
            while max(size, len(data)) <= most and (piece := file.read(MEGABYTE)):
                data += piece
    except OSError as error:
        raise UsageError(f"{path}: cannot read it: {error.strerror}.") from None
    if max(size, len(data)) > most:
        raise UsageError(f"{path}: it is larger than {most // MEGABYTE} MB, which is the limit.")
    return bytes(data)


def replace_file(path: Path, data: bytes) -> None:
    """Replace the file, or a link's target. A reader sees all of the old one or of the new."""
    target = _writable_target(path)
    with tempfile.TemporaryDirectory(prefix=".opverify-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            copy_access(target, draft)
        os.replace(draft, target)


def copy_access(source: Path, target: Path) -> None:
    """The permissions, and the owner where we may."""
    status = source.stat()
    with contextlib.suppress(OSError, AttributeError):
        os.chown(target, status.st_uid, status.st_gid)
    shutil.copymode(source, target)


def require_writable(path: Path) -> None:
    """Make the file's folder, and raise unless `replace_file` could write there."""
    try:
        target = _writable_target(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".opverify-", dir=target.parent) as folder:
            Path(folder, target.name).touch()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}. Choose another path.") from None


def write_output(data: bytes) -> None:
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python would try again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # `| head` must not stop a command halfway.
            raise UsageError(f"cannot write the output: {error.strerror}.") from None


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes that lock it from changing the file, which is made if need be."""
    if sys.platform == "win32":  # There an open file cannot be replaced.
        yield
        return
    import fcntl

    while True:
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # The holder before us may have put another file in its place.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield
                return


def _writable_target(path: Path) -> Path:
    target = Path(os.path.realpath(path))
    with contextlib.suppress(FileNotFoundError):
        mode = target.stat().st_mode
        if not target.is_file():
            raise OSError(errno.EINVAL, "it is a folder or a device")
        # Renaming over a read-only file would succeed.
        if not (mode & 0o222 and os.access(target, os.W_OK)):
            raise OSError(errno.EACCES, "it is read-only")
    return target
