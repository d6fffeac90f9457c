"""What is kept of a failure: its data as an .npz file, and a picture of its wrong elements.

Nested values are split into JSON and plain arrays, so that loading a file needs no pickle.
"""

from __future__ import annotations

import hashlib
import io
import json
import math
import os
import re
import zipfile
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from pytest_opverify.checks.compare import Finding, ValueMismatch
from pytest_opverify.checks.failure import Exhibit
from pytest_opverify.core.arguments import arrays_in
from pytest_opverify.core.arrays import laid_out, strided, view_of
from pytest_opverify.core.dtypes import Array, DType, is_dtype, parse_dtype
from pytest_opverify.core.errors import UsageError, describe, encodable
from pytest_opverify.core.files import MEGABYTE
from pytest_opverify.core.trees import is_record, members_of
from pytest_opverify.report.document import Stamp
from pytest_opverify.report.privacy import Share
from pytest_opverify.report.record import Picture, Result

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
    _script: dict[str, Any] = field(default_factory=dict, repr=False)
    """What `reproduce` needs besides. A file from before release 0.13 has none of it."""


def file_name(result: Result, family: str | None, seed: int) -> str:
    """Safe in any shell and file system. The digest tells ids, seeds and devices apart."""
    words = f"{result.id.partition('::')[2]}-{family or ''}"
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", words)[:_LONGEST_STEM].strip("-") or "case"
    digest = hashlib.sha256(
        json.dumps([*result.key, family, seed, result.model]).encode()
    ).hexdigest()[:10]
    return f"{stem}-{digest}.npz"


def pack_failure(
    result: Result, exhibit: Exhibit, seed: int, access: Mapping[str, Any], share: Share
) -> bytes:
    packer, call = Packer(share), exhibit.arguments
    actual, expected = exhibit.outputs()
    inputs = (call.args, call.attrs) if call else ((), {})
    incoming = exhibit.grad_output and [
        laid_out(a, exhibit.layout or "") for a in exhibit.grad_output
    ]
    values = zip(_VALUES, (*inputs, expected, actual, incoming), strict=True)
    script = {
        **access,
        "kinds": list(exhibit.kinds or (kind for _, kind in result.faults)),
        "setting": exhibit.setting or "",
        "in_place": None if exhibit.in_place is None else sorted(exhibit.in_place),
        "wanted": exhibit.wanted and list(exhibit.wanted),
        "wrong": [_wrong_in(found) for found in exhibit.findings or ()],
    }
    index = {
        **STAMP.fields,
        **{name: getattr(result, name) for name in _FROM_RESULT},
        "device": "{1} ({2} {3})".format(*result.device) if result.device else "",
        "seed": seed,
        "family": exhibit.family or "",
        **{name: packer.pack(value, name) for name, value in values},
        "script": packer.pack(script, "script"),
        "unsaved": packer.lost,
    }
    arrays: dict[str, Any] = {_INDEX: np.array(json.dumps(index).encode()), **packer.arrays}
    # With room for the header of each.
    if sum(array.nbytes + 1024 for array in arrays.values()) > LARGEST:
        raise UsageError(f"its arrays are larger than {LARGEST // MEGABYTE} MB, which is the limit")
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def _wrong_in(found: Finding) -> dict[str, Any] | None:
    """The wrong elements of one output, and what the check would have allowed them."""
    if not isinstance(found, ValueMismatch):
        return None
    mask = np.zeros(found.pair.actual.size, bool)
    for positions in found.positions():
        mask[positions] = True
    rtol, atol = (found.tolerance.rtol, found.tolerance.atol) if found.tolerance else (0, 0)
    atol = max(atol, *(2 * (element.bound or 0) for element in found.worst), 0)
    return {
        "name": found.pair.name,
        "mask": np.packbits(mask),
        "rtol": float(rtol),
        "atol": float(atol),
    }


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
        try:
            with zipfile.ZipFile(file) as archive:
                return _read(path, archive)
        except UsageError:
            raise
        except zipfile.BadZipFile as error:
            raise STAMP.unreadable(path, error) from None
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

    total = 0

    def with_gaps(array: Array, strides: list[int], offset: int) -> Array:
        nonlocal total
        array = strided(array, strides, offset)
        total += view.buffer.nbytes if (view := view_of(array)) else 0
        if total > 4 * LARGEST:
            raise UsageError(f"{path}: the gaps between its values are too large to lay out.")
        return array

    index = json.loads(load(_INDEX).item())
    STAMP.check(path, index)
    return Failure(
        **{name: index[name] for name in (*_FROM_RESULT, "device", "seed", "family")},
        **{name: unpack(index[name], load, with_gaps) for name in _VALUES},
        unsaved=tuple(index["unsaved"]),
        _script=dict(unpack(index.get("script"), load) or {}),
    )


_CLASS = "__class__"
"""The key that marks a dict as the members of a dataclass."""


class Packer:
    """Splits nested values into JSON and plain arrays."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self.arrays: dict[str, Array] = {}
        self.lost: list[str] = []
        """The values of which only the text is kept."""

    def pack(self, value: Any, name: str) -> Any:
        """Arrays are numbered after `name`. Whatever JSON lacks becomes {kind: content}."""
        if isinstance(value, (np.ndarray, np.generic)):
            return self._array(value, name)
        if type(value) is str and name in ("args", "attrs"):
            text, is_usable = self._share(value)
            self.lost += [] if is_usable else [text]
            return text
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if type(value) is complex:
            return {"complex": self.pack([value.real, value.imag], name)}
        if isinstance(value, (list, deque)):
            return [self.pack(item, name) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self.pack(list(value), name)}
        if isinstance(value, Mapping):
            return {"dict": self.pack(list(map(list, value.items())), name)}
        if is_record(value) and arrays_in(value):
            return self.pack({_CLASS: type(value).__name__, **members_of(value)}, name)
        if isinstance(value, (slice, range)):
            return {type(value).__name__: self.pack([value.start, value.stop, value.step], name)}
        if value is ...:
            return {"ellipsis": None}
        if is_dtype(value) and not np.dtype(value).hasobject:
            return {"dtype": _name_of(np.dtype(value))}
        return self._as_text(value)

    def _array(self, value: Any, name: str) -> Any:
        array = np.asarray(value)
        if array.dtype.hasobject:
            return self._as_text(value)
        key = f"{name}_{sum(key.rpartition('_')[0] == name for key in self.arrays)}"
        entry: dict[str, Any] = {"name": key}
        if view := view_of(array):
            entry |= {"strides": list(view.strides), "offset": view.offset}
        if _is_foreign(array.dtype):
            # NumPy's format cannot name bfloat16 and its like, so their bits are stored.
            entry["dtype"] = array.dtype.name
            array = array.view(f"u{array.dtype.itemsize}")
        self.arrays[key] = array
        return {"array" if isinstance(value, np.ndarray) else "scalar": entry}

    def _as_text(self, value: Any) -> Any:
        self.lost.append(encodable(self._share(repr(value))[0]))
        return self.lost[-1]


def _is_foreign(dtype: DType) -> bool:
    return dtype.type.__module__.partition(".")[0] == "ml_dtypes"


def _name_of(dtype: DType) -> str:
    return dtype.name if _is_foreign(dtype) else dtype.str


def unpack(
    packed: Any, load: Callable[[str], Array], lay_out: Callable[..., Array] = strided
) -> Any:
    if isinstance(packed, list):
        return [unpack(item, load, lay_out) for item in packed]
    if not isinstance(packed, dict):
        return packed
    ((kind, content),) = packed.items()
    if kind in ("array", "scalar"):
        array = load(content["name"])
        array = array.view(parse_dtype(content["dtype"])) if "dtype" in content else array
        if "strides" in content:
            return lay_out(array, content["strides"], content["offset"])
        return array if kind == "array" else array[()]
    return _MAKERS[kind](unpack(content, load, lay_out))


def _dict_or_record(items: list[list[Any]]) -> Any:
    members = dict(items)
    return members if members.pop(_CLASS, None) is None else SimpleNamespace(**members)


_MAKERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": lambda parts: complex(*parts),
    "tuple": tuple,
    "dict": _dict_or_record,
    "slice": lambda parts: slice(*parts),
    "range": lambda parts: range(*parts),
    "ellipsis": lambda _: ...,
    "dtype": lambda name: parse_dtype(name) if name[0].isalpha() else np.dtype(name),
}


_MOST_ROWS, _MOST_COLUMNS = 32, 128
_ALL_WRONG = 9


def picture_of(found: ValueMismatch, family: str | None) -> Picture:
    """The last axis runs across, and all others run down together."""
    shape = found.pair.actual.shape
    height, width = math.prod(shape[:-1]), math.prod(shape[-1:])
    rows, columns = min(height, _MOST_ROWS), min(width, _MOST_COLUMNS)
    wrong = np.zeros(rows * columns, np.int64)
    for positions in found.positions():
        down, across = np.divmod(positions.astype(np.int64), width)
        cells = down * rows // height * columns + across * columns // width
        wrong += np.bincount(cells, minlength=wrong.size)
    sizes = np.outer(_block_lengths(height, rows), _block_lengths(width, columns))
    grid = wrong.reshape(rows, columns)
    # One wrong element shows, however large its block, and so does one right element.
    digits = np.where(grid == sizes, _ALL_WRONG, -(-(_ALL_WRONG - 1) * grid // sizes))
    return Picture(
        output=found.pair.name,
        family=family or "",
        shape=tuple(map(int, shape)),
        wrong=int(found.count),
        complete=found.is_complete,
        rows=tuple("".join(map(str, row)) for row in digits.tolist()),
    )


def _block_lengths(length: int, blocks: int) -> Array:
    return np.diff(-(-np.arange(blocks + 1) * length // blocks))
