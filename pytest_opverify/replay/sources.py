"""Reads the calls of a recording, or of a file of PaddleAPITest. Nothing in either is run."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import json
import math
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pytest_opverify.core.dtypes import NUMPY_NAMES, parse_dtype
from pytest_opverify.core.errors import UsageError
from pytest_opverify.core.files import MEGABYTE, read_file
from pytest_opverify.replay.calls import STAMP, Call, checked, from_line, key_of
from pytest_opverify.replay.tensors import Tensor

LARGEST = 256 * MEGABYTE
_LONGEST_LINE = 4 * MEGABYTE
_TRACED = re.compile(r"paddle\.[\w.]+\(")
_NAME = re.compile(r"[\w.: ]{1,200}", re.ASCII)


def read_calls(path: Path) -> list[Call]:
    """Each distinct one, in the order of their lines. One that is damaged has a `problem`."""
    data = read_file(path, LARGEST)
    texts = re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data), "replace"))
    numbered = enumerate((text.strip().lstrip("\ufeff") for text in texts), start=1)
    lines = [(number, text) for number, text in numbered if text and not text.startswith("#")]
    if not lines:
        raise UsageError(f"{path}: it is empty. Name a file that {STAMP.source} wrote.")
    if any(_TRACED.match(text) for _, text in lines[:100]):
        return _distinct(lines, from_trace, "paddle")
    try:
        head = json.loads(lines[0][1])
    except (ValueError, RecursionError):
        head = None
    if not isinstance(head, dict):
        raise UsageError(f"{STAMP.foreign(path)} A file of PaddleAPITest's calls will do too.")
    STAMP.check(path, head)
    # Recordings that were joined have a head each.
    heads = {text for _, text in lines if text.startswith('{"format"')} | {lines[0][1]}
    for text in heads:
        with contextlib.suppress(json.JSONDecodeError, RecursionError):
            STAMP.check(path, json.loads(text))
    lines = [line for line in lines if line[1] not in heads]
    if not lines:
        raise UsageError(f"{path}: it has no calls. Run the model inside {STAMP.source}.")
    versions = head.get("versions")
    return _distinct(lines, from_line, next(iter(versions), "") if type(versions) is dict else "")


def _distinct(
    lines: Iterable[tuple[int, str]], parse: Callable[[str], Call], backend: str
) -> list[Call]:
    calls: dict[tuple[str, str], Call] = {}
    for number, text in lines:
        try:
            if len(text) > _LONGEST_LINE:
                raise ValueError(f"it is longer than {_LONGEST_LINE // MEGABYTE} MB")
            call = parse(text)
            if not _NAME.fullmatch(call.name):
                raise ValueError("it names no operator")
            backend = call.backend
        except ValueError as error:
            detail = str(error.msg if isinstance(error, json.JSONDecodeError) else error)[:200]
            problem = f"the line is cut off or damaged ({detail})"
            call = Call(backend, "", key=f"line{number}", problem=problem)
        first = calls.get((call.backend, call.key))
        calls[call.backend, call.key] = (
            dataclasses.replace(first, count=first.count + call.count)
            if first
            else dataclasses.replace(call, line=number)
        )
    return list(calls.values())


def from_trace(text: str) -> Call:
    """A line such as `paddle.sum(Tensor([2, 3],"float32"), axis=list[0,], )`."""
    if not (start := _TRACED.match(text)):
        raise ValueError("it is no call of a paddle function")
    name, key = start[0][:-1], key_of("".join(text.split()))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # This only builds a tree, in which `_value` then looks for literals.
            tree: Any = ast.parse(
                f"f({text[start.end() :].replace('list[', '[')}", mode="eval"
            ).body
        if not (isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name)):
            raise ValueError("it is more than one call")
        args = tuple(map(_value, tree.args))
        attrs = {word.arg or "": _value(word.value) for word in tree.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        detail = error.msg if isinstance(error, SyntaxError) else str(error)[:200]
        return Call("paddle", name, key=key, problem=f"its line cannot be read ({detail})")
    return Call("paddle", name, args, attrs, key=key)


def _tensor(shape: Any, dtype: Any) -> Tensor:
    if not (isinstance(shape, list) and all(type(n) is int for n in shape)):
        raise ValueError("a shape is no list of whole numbers")
    return checked(Tensor(tuple(shape), parse_dtype(dtype)))


_MAKERS: dict[str, Callable[..., Any]] = {
    "Tensor": _tensor,
    "tuple": lambda *items: items,
    "slice": slice,
    "complex": complex,
}
_CONSTANTS = {"Ellipsis": ..., "inf": math.inf, "nan": math.nan}
_DTYPES = (*NUMPY_NAMES, "bfloat16")
_PYTHON_TYPES = {"float": "float64", "int": "int64", "complex": "complex128"}


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Constant) and not isinstance(node.value, bytes):
        return parse_dtype(node.value) if node.value in _DTYPES else node.value
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_value(node.operand)
    if isinstance(node, ast.List):
        return [*map(_value, node.elts)]
    if (word := _word(node)) in _CONSTANTS:
        return _CONSTANTS[word]
    maker = _word(node.func) if isinstance(node, ast.Call) and not node.keywords else ""
    items: list[ast.expr] = getattr(node, "args", [])
    if maker in _MAKERS:
        return _MAKERS[maker](*map(_value, items))
    if maker in ("Dtype", "VarType", "type") and len(items) == 1:
        return parse_dtype(_PYTHON_TYPES.get(word := _word(items[0]), word))
    raise ValueError(f"{ast.unparse(node)[:60]} is no tensor and no literal")


def _word(node: ast.expr) -> str:
    """The last part of a dotted name."""
    return node.id if isinstance(node, ast.Name) else str(getattr(node, "attr", ""))
