"""Finds, reads and writes source files, and the names that they import from each other."""

from __future__ import annotations

import ast
import contextlib
import difflib
import io
import os
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_opverify.core.files import replace_file

_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


class FileFault(Exception):
    """A file cannot be read, parsed or written. The other files are still done."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class Source:
    path: Path
    data: bytes
    text: str
    encoding: str


def find(paths: Iterable[Path], fail: Callable[[Path, FileFault], None]) -> list[Path]:
    """Each file once, however many of the paths and links lead to it."""
    found: dict[str, Path] = {}
    for path in paths:
        for file in _search(path, fail) if os.path.isdir(path) else [path]:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _search(top: Path, fail: Callable[[Path, FileFault], None]) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        fail(Path(error.filename), FileFault(f"cannot read it: {error.strerror}."))

    for folder, folders, names in os.walk(top, onerror=unreadable):
        folders[:] = sorted(name for name in folders if not _is_foreign(Path(folder, name)))
        # Editors leave hidden files such as `.#test_add.py`, which are not Python.
        yield from (Path(folder, n) for n in sorted(names) if n.endswith(".py") and n[0] != ".")


def _is_foreign(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / mark) for mark in _ENVIRONMENT_MARKS)
    return is_environment or folder.name.startswith(".")


def read(path: Path) -> Source:
    try:
        data = path.read_bytes()
        encoding = _encoding(data)
        return Source(path, data, data.decode(encoding), encoding)
    except OSError as error:
        raise FileFault(f"cannot read it: {error.strerror}.") from None
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise FileFault(
            f"cannot decode it: {error}. Save it as UTF-8, or name its encoding in a coding line."
        ) from None


def _encoding(data: bytes) -> str:
    return tokenize.detect_encoding(iter(data.splitlines(keepends=True)).__next__)[0]


def parse(text: str) -> ast.Module:
    """Compiles too, without running, since the parser alone lets some faults pass."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(text, "<source>", "exec", dont_inherit=True)
            return ast.parse(text)
    except SyntaxError as error:
        raise FileFault(f"cannot parse it: {error.msg}.", error.lineno) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise FileFault(f"cannot parse it: {error}.") from None


def diff(source: Source, text: str) -> bytes:
    """A patch for `git apply` or `patch -p1` in the current folder."""
    target = source.path.resolve()
    base = Path.cwd() if target.is_relative_to(Path.cwd()) else target.anchor
    name = os.fsencode(target.relative_to(base).as_posix())
    # Only a tab tells `patch` where a name with spaces ends.
    name += b"\t" if b" " in name else b""
    old, new = (io.BytesIO(data).readlines() for data in (source.data, _encode(source, text)))
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name)
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
        for line in lines
    )


def write(source: Source, text: str) -> None:
    """Replaces the file, or a link's target, in one step."""
    data, target = _encode(source, text), source.path.resolve()
    try:
        if target.read_bytes() != source.data:
            raise FileFault("it changed while it was being migrated. Run the command again.")
        replace_file(target, data)
    except OSError as error:
        raise FileFault(f"cannot write it: {error.strerror}.") from None


def _encode(source: Source, text: str) -> bytes:
    if source.text.encode(source.encoding) != source.data:
        raise FileFault(f"{source.encoding} would not give its bytes back. Save it as UTF-8.")
    data = text.encode(source.encoding)
    with contextlib.suppress(SyntaxError):
        if _encoding(data) == source.encoding:
            return data
    raise FileFault("a comment would move up and become its coding line. Reword that comment.")


EVERYTHING = "*"


def imported_names(module: ast.Module) -> set[tuple[str, str]]:
    """Pairs of a module, by the last part of its name, and a name that is taken from it.

    A name also comes as `Name.Inner` where that is the base of a class that sets its own dtypes,
    and as `Name.*` where it is used in any other way.
    """
    taken, modules, origins = set(), {}, {}
    nodes = list(ast.walk(module))
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                modules[alias.asname or alias.name] = alias.name.rpartition(".")[2]
                if isinstance(node, ast.ImportFrom) and node.module:
                    taken.add((node.module.rpartition(".")[2], alias.name))
                    origins[alias.asname or alias.name] = node.module.rpartition(".")[2], alias.name
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    nested = {inner for node in classes for inner in node.body}
    bases = {
        base.value: base.attr
        for node in classes
        if node in nested or any("dtypes=" in ast.unparse(each) for each in node.decorator_list)
        for base in node.bases
        if isinstance(base, ast.Attribute)
    }
    for node in nodes:
        if isinstance(node, ast.Attribute) and (owner := dotted(node.value)) in modules:
            taken |= {(modules[owner], node.attr), (modules[owner], f"{node.attr}.{EVERYTHING}")}
        elif isinstance(node, ast.Name) and node.id in origins:
            origin, name = origins[node.id]
            taken.add((origin, f"{name}.{bases.get(node, EVERYTHING)}"))
    return taken


def dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def borrowed_names(imports: Mapping[Path, set[tuple[str, str]]]) -> dict[Path, dict[str, Path]]:
    """For each file, its names that others import, each with one file that does."""
    by_module: dict[str, dict[str, Path]] = defaultdict(dict)
    for path, taken in imports.items():
        for module, name in taken:
            by_module[module].setdefault(name, path)
    # Which file a module's name means depends on sys.path, so any file of that name may be it.
    return {path: by_module[path.stem] | by_module[path.resolve().stem] for path in imports}
