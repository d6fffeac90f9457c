"""Finds the names that the given files import from each other, which must stay."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

EVERYTHING = "*"


def imported_names(module: ast.Module) -> set[tuple[str, str]]:
    """Pairs of a module, by the last part of its name, and a name that is taken from it."""
    taken, modules = set(), {}
    nodes = list(ast.walk(module))
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                modules[alias.asname or alias.name] = alias.name.rpartition(".")[2]
                if isinstance(node, ast.ImportFrom) and node.module:
                    taken.add((node.module.rpartition(".")[2], alias.name))
    for node in nodes:
        if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)) in modules:
            taken.add((modules[owner], node.attr))
    return taken


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def borrowed_names(imports: Mapping[Path, set[tuple[str, str]]]) -> dict[Path, dict[str, Path]]:
    """For each file, its names that others import, each with one file that does."""
    by_module: dict[str, dict[str, Path]] = defaultdict(dict)
    for path, taken in imports.items():
        for module, name in taken:
            by_module[module].setdefault(name, path)
    # Which file a module's name means depends on sys.path, so any file of that name may be it.
    return {path: by_module[path.stem] | by_module[path.resolve().stem] for path in imports}
