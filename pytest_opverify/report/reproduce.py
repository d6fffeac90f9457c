"""The `reproduce` command: a saved failure as a script that needs only its framework."""

from __future__ import annotations

import argparse
import base64
import importlib.resources
import io
import os
import re
import string
import textwrap
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from pytest_opverify.backends.host import script_of
from pytest_opverify.checks.compare import Pair, distance, pair_up
from pytest_opverify.checks.tolerance.precision import limits_of, typical
from pytest_opverify.checks.unwritten import HINT
from pytest_opverify.core.arguments import Arguments
from pytest_opverify.core.arrays import rounded, view_of
from pytest_opverify.core.dtypes import NUMPY_NAMES, Array, is_inexact, parse_dtype, widened
from pytest_opverify.core.errors import UsageError, describe
from pytest_opverify.core.files import write_output
from pytest_opverify.core.names import RAISED, parse_place
from pytest_opverify.core.trees import leaves
from pytest_opverify.report.failures import STAMP, Failure, load_failure
from pytest_opverify.report.sources import literal

_WORST = 5
_REPEATS = 8
# A script has no error model. It allows a value this many steps, and as many of a typical one.
_STEPS, _HALF_STEPS = 32, 4
_DTYPE = re.compile(
    r"(?:torch|paddle|<DataType)\.(bool|(?:u?int|b?float|complex)\d+\w*)(?:: \d+>)?", re.I
)
_SHOWN = ("values", "shape", "dtype", "gradient")


def run(options: argparse.Namespace) -> int:
    path = Path(os.path.expanduser(options.file))
    failure = load_failure(path)
    try:
        with np.errstate(all="ignore"):
            text = script_for(failure)
    except (UsageError, TypeError, ValueError, LookupError, AttributeError) as error:
        raise STAMP.damaged(path, describe(error)) from None
    write_output(text.encode(errors="backslashreplace"))
    return 0


@dataclass(frozen=True)
class _Dtype:
    """A framework's own, of which a saved failure has only the text."""

    name: str


class _Data:
    """The arrays of the script, and the source that makes tensors of them."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}

    def stored(self, array: Array) -> str:
        # Every type that NumPy lacks is narrower than float32.
        is_plain = array.dtype.name in NUMPY_NAMES or array.dtype.kind in "SU"
        name = f"a{len(self.arrays)}"
        self.arrays[name] = array if is_plain else array.astype(np.float32)
        return f"data[{name!r}]"

    def source(self, value: Any) -> str:
        if isinstance(value, np.ndarray):
            view = view_of(value)
            if view is None:
                return f"given({self.stored(value)}, {value.dtype.name!r})"
            form = f"{view.shape}, {view.strides}, {view.offset}"
            return f"given({self.stored(view.buffer)}, {value.dtype.name!r}, {form})"
        if isinstance(value, np.generic):
            return f"scalar({literal(value.item(), self.source)}, {value.dtype.name!r})"
        if isinstance(value, (np.dtype, _Dtype)):
            return f"dtype({value.name!r})"
        if isinstance(value, SimpleNamespace):
            return f"types.SimpleNamespace(**{literal(vars(value), self.source)})"
        raise TypeError(f"it holds a {type(value).__name__}")


def script_for(failure: Failure) -> str:
    facts, data = failure._script, _Data()
    call = Arguments(failure.args, failure.attrs)
    place, wanted = parse_place(failure.place or "cpu"), _wanted(failure, call)
    device = facts.get("device") or script_of(failure.backend)
    source, lack = facts.get("source") or _by_name(failure), facts.get("lack", "")
    dtypes = {t: _Dtype(m[1].lower()) for t in failure.unsaved if (m := _DTYPE.fullmatch(t))}
    call = call.mapped(lambda x: dtypes.get(x, x) if type(x) is str else x)
    if unsaved := [text for text in failure.unsaved if text not in dtypes]:
        lack = f"these arguments could not be saved: {', '.join(unsaved)}"
    elif not device:
        lack = f"the backend {failure.backend} does not tell how a script reaches its device"
    elif not (failure.args or failure.attrs or source):
        lack = "the test made its call by itself"
    slots, is_old = facts.get("slots"), "variables" in facts.get("slots", ())
    if slots and wanted:
        lack = "a script cannot take the gradient of an operator of the registry"
    elif is_old and isinstance(failure.expected, dict) and slots:
        slots = slots | {"results": list(failure.expected)}
        if not {*slots["results"]} <= {*leaves(slots["outputs"])}:
            lack = "a script cannot take the gradient of an OpTest"
    elif is_old and slots:
        slots = slots | {"results": leaves(slots["outputs"])}
    kinds = facts.get("kinds", ())
    is_shown = all(kind in _SHOWN or kind.startswith(RAISED) for kind in kinds)
    is_shown |= "operator changed" in failure.message
    setting = facts.get("setting") or ("" if is_shown else "what only the plugin watches for")
    if HINT in failure.message:
        setting = setting or "memory that holds something other than the right result"
    setting = setting and f"the failure needs {setting}"
    if is_old and not isinstance(failure.expected, dict):
        setting = "an OpTest has other routes, and its expected values were not saved"
    if not facts:
        setting = "an old file tells only the operator's name, so another function may be meant"
    values = {
        "KIND": facts.get("kind", place.kind),
        "INDEX": facts.get("index", place.index or 0),
        "MODE": facts.get("mode", failure.mode),
        "SLOTS": slots,
        "DTYPE": failure.dtype,
        "LACK": lack,
        "SETTING": setting,
        "RUNS": _REPEATS if failure.family == "repeats" else 1,
        "IN_PLACE": facts.get("in_place"),
        "WANTED": wanted,
        "RAISED": [kind.removeprefix(RAISED) for kind in kinds if kind.startswith(RAISED)],
        "DTYPES": []
        if wanted or is_old
        else [a.dtype.name for a in leaves(failure.actual) if _is_array(a)],
        "ARE_DTYPES_RIGHT": "dtype" not in kinds,
    }
    # The file of a test may be ours, and the script is to name nothing of ours.
    about = [failure.id.partition("::")[2], f"{failure.device}, seed {failure.seed}", ""]
    lines = (line for text in (*about, failure.message) for line in text.splitlines() or [""])
    fields = {
        "about": "\n".join(f"# {_as_comment(line)}".rstrip() for line in lines),
        "source": source or "OPERATOR = ADAPT = BACKWARD = None",
        "values": "\n".join(
            f"    {name} = {literal(v, data.source)}" for name, v in values.items()
        ),
        "device": textwrap.indent(device, "    ").rstrip(),
        "args": literal(call.args, data.source),
        "attrs": literal(call.attrs, data.source),
        "incoming": literal(failure.grad_output, data.source),
        "checks": "".join(
            f"\n        ({position}, {data.stored(expected)}, {data.stored(allowed)}),"
            for position, expected, allowed in _checks(failure, call, wanted)
        ),
    }
    file = io.BytesIO()
    np.savez_compressed(file, **data.arrays)  # type: ignore[arg-type]
    template = (importlib.resources.files(__package__) / "script.txt").read_text(encoding="utf-8")
    return string.Template(template).substitute(
        fields, data=base64.encodebytes(file.getvalue()).decode()
    )


def _is_array(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic))


def _as_comment(line: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def _by_name(failure: Failure) -> str:
    """An old file has only the operator's name, which may be one of its framework."""
    homes = {"numpy": "numpy", "jax": "jax.numpy", "torch": "torch", "paddle": "paddle"}
    if failure._script or failure.backend not in homes:
        return ""
    home, name = homes[failure.backend], failure.operator
    places = f"[getattr(getattr({home}, 'nn', None), 'functional', None), {home}]"
    found = f"next(filter(None, (getattr(home, {name!a}, None) for home in {places})), None)"
    return f"import {home}\n\nOPERATOR = {found}\nADAPT = BACKWARD = None"


def _wanted(failure: Failure, call: Arguments) -> list[int]:
    """The inputs whose gradients are to be taken. None where the forward has failed."""
    if failure.grad_output is None and failure.expected is not None:
        return []
    return list(failure._script.get("wanted") or call.floating * (failure.grad_output is not None))


def _checks(failure: Failure, call: Arguments, wanted: list[int]) -> list[tuple[int, Array, Array]]:
    """For each output or gradient: its position, its expected values, and the error allowed."""
    actual, expected, records = failure.actual, failure.expected, failure._script.get("wrong", [])
    if expected is None:
        return []
    pairs = list(pair_up(expected if actual is None else actual, expected, ""))
    if not all(isinstance(pair, Pair) for pair in pairs):
        actual, pairs = None, list(pair_up(expected, expected, ""))
    outputs = [leaf for leaf in leaves(actual) if leaf is not None]
    found = []
    for number, pair in enumerate(pair for pair in pairs if isinstance(pair, Pair)):
        record = records[number] if len(records) == len(pairs) else None
        position = next((i for i, leaf in enumerate(outputs) if leaf is pair.actual), number)
        if wanted and isinstance(actual, np.ndarray):
            text = record["name"] if record else failure.message
            named = (i for i, index in enumerate(wanted) if _names(text, call.name(index)))
            position = next(named, 0)
        is_known = actual is not None and pair.actual.shape == pair.expected.shape
        dtype = pair.actual.dtype if is_known else _usual_dtype(failure, pair.expected)
        allowed = _allowed(pair if is_known else None, pair.expected, dtype, record)
        if wanted:  # NaN stands for what the check did not compute.
            allowed[pair.expected != pair.expected] = np.inf
        found.append(
            (
                position,
                rounded(pair.expected, dtype) if is_inexact(dtype) else pair.expected,
                allowed,
            )
        )
    return found


def _names(text: str, argument: str) -> bool:
    return re.search(rf"gradient of {re.escape(argument)}(?!\d)", text) is not None


def _usual_dtype(failure: Failure, expected: Array) -> Any:
    own = parse_dtype(failure.dtype)
    is_alike = is_inexact(own) and expected.dtype == widened(own)
    return own if is_alike else expected.dtype


def _allowed(
    pair: Pair | None, expected: Array, dtype: Any, record: dict[str, Any] | None
) -> Array:
    """Wide enough for a right kernel, and too narrow for the worst values that were saved."""
    if not is_inexact(dtype):
        allowed = np.zeros(expected.size)
        if pair and record:  # Others may differ where equal values come in another order.
            is_right = ~np.unpackbits(record["mask"], count=expected.size).astype(bool)
            allowed[is_right & (pair.actual != expected).reshape(-1)] = np.inf
        return allowed.reshape(expected.shape)
    sizes = np.nan_to_num(np.abs(expected.astype(widened(expected.dtype))).reshape(-1), posinf=0)
    info = limits_of(dtype)
    steps = float(info.eps) * (_STEPS if info.bits > 16 else _HALF_STEPS)
    stated = record["atol"] + record["rtol"] * sizes if record else 0 * sizes
    allowed = np.fmax(steps * (sizes + typical(expected)) + float(info.smallest_normal), stated)
    if pair is not None:
        errors = distance(pair.actual, rounded(expected, dtype)).reshape(-1)
        is_wrong = errors > allowed
        if record:
            is_wrong = np.unpackbits(record["mask"], count=errors.size).astype(bool)
        allowed = np.where(is_wrong, allowed, np.fmax(allowed, 4 * errors))
        worst = np.argsort(np.where(is_wrong, -errors / allowed, 0), kind="stable")[:_WORST]
        worst = worst[is_wrong[worst]]
        least = np.where(stated < errors, stated, 0)[worst]
        allowed[worst] = np.fmin(allowed[worst], np.fmax(errors[worst] / 2, least))
    return np.asarray(allowed.reshape(expected.shape))
