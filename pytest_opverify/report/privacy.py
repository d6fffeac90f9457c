"""Keeps a user's paths, and the values of other plugins' options, out of files that get shared.

They turn up in any text: an exception's message, a stack, a test's parameters.
"""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from pytest_opverify.report.record import Result

HIDDEN = "***"
Share = Callable[[str], tuple[str, bool]]
"""As `Privacy.usable`."""

# A path begins a word, and may follow a flag such as -I, or "file://".
_START = r"(?:file://|(?<![\w.~/\\)\]}>*+-])|(?<=[\s'\"]-[A-Za-z]))"
_ANY_PATH = re.compile(rf"{_START}(?P<path>(?:/|[A-Za-z]:\\)[^\s'\"`:;,()<>\[\]|]+)")
_QUOTED_PATH = re.compile(r"""(?<=['"])(?P<path>/[^'"\n:]+)(?=['"])""")
_LIBRARY = re.compile(r".*/(?:site-packages|dist-packages|lib/python3[\d.t]*)/(.+)")
# These are the same on every machine, and say which device is meant.
_THE_SYSTEMS = ("dev", "proc", "sys")
# A shorter value is no secret, and would match words and numbers all over a message.
_SHORTEST_SECRET = 6
_TEXTS = ("id", "operator", "reason", "message", "rerun")


class Privacy:
    def __init__(self, start: Path, root: Path, values: Iterable[str]) -> None:
        """Paths in the project become relative to `start`. `values` are the options' own."""
        folders = {root: os.path.relpath(root, start) if start.is_relative_to(root) else "."}
        folders[start] = "."
        folders |= {folder.resolve(): short for folder, short in folders.items()}
        self._folders = [
            (re.compile(rf"{_START}{re.escape(str(folder))}(?:[/\\]|(?![\w.-]))"), short)
            for folder, short in sorted(folders.items(), key=lambda item: -len(str(item[0])))
            if folder.parent != folder
        ]
        secrets = {value for value in values if len(value) >= _SHORTEST_SECRET}
        self._secrets = sorted(secrets, key=len, reverse=True)

    def text(self, text: str, public: str = "") -> str:
        """A value that is part of `public`, such as a dtype's name, stays."""
        if "/" in text or "\\" in text:
            for pattern, short in self._folders:
                text = pattern.sub(lambda found, to=short: _from(to, found[0]), text)  # type: ignore[misc]
            text = _ANY_PATH.sub(_shortened, _QUOTED_PATH.sub(_shortened, text))
        for secret in self._secrets:
            if secret in text and secret not in public:
                text = text.replace(secret, HIDDEN)
        return text

    def usable(self, text: str, public: str = "") -> tuple[str, bool]:
        """The text as it may be shared, and whether that still means the same in the project."""
        shared = self.text(text, public)
        return shared, all(shared.count(mark) == text.count(mark) for mark in (HIDDEN, ".../"))

    def result(self, result: Result) -> Result:
        fields = vars(result)
        public = " ".join(result.key)  # A test that is named after a value must keep its name.
        changes = {name: self.text(fields[name], public) for name in _TEXTS if fields[name]}
        is_same = all(fields[name] == text for name, text in changes.items())
        return result if is_same else dataclasses.replace(result, **changes)  # type: ignore[arg-type]


def _from(short: str, found: str) -> str:
    """What takes the place of a folder's path, which may end in a separator."""
    if found[-1] not in "/\\":
        return short
    return "" if short == "." else short + found[-1]


def _shortened(found: re.Match[str]) -> str:
    """Other text looks like a path too, such as the name of an ONNX node."""
    path = Path(found["path"])
    top = path.parts[1:2]
    if not top or top[0] in _THE_SYSTEMS or not os.path.isdir(os.path.join(path.anchor, *top)):
        return found[0]
    in_library = _LIBRARY.fullmatch(path.as_posix())
    # The name of a home folder is its user's.
    name = "~" if str(path) == os.path.expanduser("~") else path.name
    return f".../{in_library[1] if in_library else name}"
