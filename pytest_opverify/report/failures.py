"""A failure's data as an .npz file, and back."""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pytest_opverify.checks.exhibit import Exhibit
from pytest_opverify.core.errors import UsageError, describe
from pytest_opverify.core.files import MEGABYTE
from pytest_opverify.report.packing import Packer, unpack
from pytest_opverify.report.record import Result
from pytest_opverify.report.stamp import Stamp

STAMP = Stamp("failure", 1, "--op-save-failures=DIR")
LARGEST = 1024 * MEGABYTE

_INDEX = "failure"
_FROM_RESULT = ("id", "operator", "backend", "place", "dtype", "mode", "message", "rerun")
_VALUES = ("args", "attrs", "expected", "actual", "grad_output")
_LONGEST_STEM = 100


@dataclass(frozen=True)
class Failure:
    """What `load_failure` returns."""

    id: str
    operator: str
    backend: str
    place: str
    dtype: str
    mode: str
    message: str
    rerun: str
    device: str
    seed: int
    family: str
    """That of `op.explore`, for one of its samples."""
    args: tuple[Any, ...]
    attrs: dict[str, Any]
    expected: Any
    actual: Any
    """None where the operator raised."""
    grad_output: Any
    """For a wrong gradient, the incoming ones. `expected` and `actual` are then gradients."""
    unsaved: tuple[str, ...]
    """The arguments that only pickle could store. Their `repr` stands in for them."""


def file_name(result: Result, family: str | None, seed: int) -> str:
    """Safe in any shell and file system. The digest tells ids, seeds and devices apart."""
    words = f"{result.id.partition('::')[2]}-{family or ''}"
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", words)[:_LONGEST_STEM].strip("-") or "case"
    digest = hashlib.sha256(
        json.dumps([*result.key, family, seed, result.model]).encode()
    ).hexdigest()[:10]
    return f"{stem}-{digest}.npz"


def pack_failure(result: Result, exhibit: Exhibit, seed: int) -> bytes:
    packer, call = Packer(), exhibit.arguments
    actual, expected = exhibit.outputs()
    inputs = (call.args, call.attrs) if call else ((), {})
    values = zip(_VALUES, (*inputs, expected, actual, exhibit.grad_output), strict=True)
    index = {
        **STAMP.fields,
        **{name: getattr(result, name) for name in _FROM_RESULT},
        "device": "{1} ({2} {3})".format(*result.device) if result.device else "",
        "seed": seed,
        "family": exhibit.family or "",
        **{name: packer.pack(value, name) for name, value in values},
        "unsaved": packer.lost,
    }
    arrays: dict[str, Any] = {_INDEX: np.array(json.dumps(index).encode()), **packer.arrays}
    # With room for the header of each.
    if sum(array.nbytes + 1024 for array in arrays.values()) > LARGEST:
        raise UsageError(f"its arrays are larger than {LARGEST // MEGABYTE} MB, which is the limit")
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def load_failure(path: str | os.PathLike[str]) -> Failure:
    """Read a file that `--op-save-failures` wrote. It needs no framework, and runs no code.

    To try the same call here: `op.check(*failure.args, **failure.attrs)`.

    Raises:
        ValueError: The file is unreadable, damaged, too large, foreign or of a newer version.
    """
    path = Path(path)
    try:
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"{path}: cannot read it: {error.strerror}.") from None
    with file:
        if not b"PK\3\4".startswith(file.read(4)):
            raise STAMP.foreign(path)
        try:
            with zipfile.ZipFile(file) as archive:
                return _read(path, archive)
        except UsageError:
            raise
        except Exception as error:
            raise STAMP.damaged(path, describe(error)) from None


def _read(path: Path, archive: zipfile.ZipFile) -> Failure:
    if sum(member.file_size for member in archive.infolist()) > LARGEST:
        raise UsageError(
            f"{path}: it holds more than {LARGEST // MEGABYTE} MB, which is the limit."
        )
    if f"{_INDEX}.npy" not in archive.namelist():
        raise STAMP.foreign(path)

    def load(name: str) -> Any:
        with archive.open(f"{name}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    index = json.loads(load(_INDEX).item())
    STAMP.check(path, index)
    return Failure(
        **{name: index[name] for name in (*_FROM_RESULT, "device", "seed", "family")},
        **{name: unpack(index[name], load) for name in _VALUES},
        unsaved=tuple(index["unsaved"]),
    )
