"""Writes the Python source by which a script reaches an operator without pytest or us.

What can be imported without them is imported, so the script meets a mended kernel. What lives in a
test file or in the catalog is copied, with all that it refers to.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import keyword
import linecache
import math
import symtable
import sys
import textwrap
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from pytest_opverify.checks.failure import Exhibit
from pytest_opverify.core.errors import UsageError, printable, type_name
from pytest_opverify.core.names import COMPILED
from pytest_opverify.core.references import SupportsModules
from pytest_opverify.core.run import CaseRun
from pytest_opverify.core.slots import layout_of
from pytest_opverify.report.privacy import Share

_OF_TESTS = ("pytest", "_pytest", "pytest_opverify", "hypothesis", "conftest", "__main__")
_RESERVED = ("OPERATOR", "ADAPT", "BACKWARD", "_reproduce", "_DATA")
_MOST_ITEMS = 1000
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


class Unwritable(Exception):
    pass


def access_to(run: CaseRun, exhibit: Exhibit, start: Path, share: Share) -> dict[str, Any]:
    """For a saved failure. `start` is the folder in which the run began."""
    kernel, place, backward = run.case.kernel, run.place, exhibit.backward
    if place is None:
        return {"lack": "the test has no place"}
    found: dict[str, Any] = {
        "device": place._backend.script(place),
        "kind": place.kind,
        "index": place.index,
    }
    backend, function, adapt = place._backend, kernel and kernel.function, kernel and kernel.adapt
    if run.last_slots is not None:
        function, found["slots"] = None, run.last_slots
    elif function is None and kernel and kernel.slots and run.has_op and not run.used_a_scope:
        try:
            found["slots"] = layout_of(kernel.slots, place, None if adapt else exhibit.outputs()[1])
        except UsageError as error:
            return found | {"lack": str(error)}
    elif function is None or run.used_a_scope:
        return found | {"lack": "the test does not call it as a function"}
    if isinstance(backend, SupportsModules) and backend.module_state(function):
        return found | {"lack": "it is a module, whose parameters are among the attributes"}
    parts = (function, adapt, backward)
    # Each call of a case is saved beforehand.
    if _WRITTEN.get(run, [None])[0] != parts:
        _WRITTEN[run] = parts, _source(*parts, Writer(start, share))
    return found | _WRITTEN[run][1]


_WRITTEN: weakref.WeakKeyDictionary[CaseRun, tuple[Any, dict[str, str]]] = (
    weakref.WeakKeyDictionary()
)


def _source(function: Any, adapt: Any, backward: Any, writer: Writer) -> dict[str, str]:
    try:
        names = {"OPERATOR": function, "ADAPT": adapt, "BACKWARD": backward}
        last = [f"{name} = {writer.expression(value)}" for name, value in names.items()]
    except (Unwritable, OSError, SyntaxError, RecursionError) as error:
        return {"lack": printable(str(error))}
    mode = {"mode": COMPILED} if writer.has_unwrapped else {}
    return {"source": "\n".join([*writer.head(), "", *writer.lines, *last]), **mode}


@functools.cache
def _is_free(name: str) -> bool:
    """Whether a module can be imported where there is no pytest."""
    module = sys.modules.get(name)
    if module is None or name.partition(".")[0] in _OF_TESTS or not _is_dotted(name):
        return False
    if name.rpartition(".")[2] in _OF_TESTS or "@py_builtins" in getattr(module, "__dict__", ()):
        return False  # The second is left by pytest's rewriting of assertions.
    return not any(
        _home(value).partition(".")[0] in _OF_TESTS[:4] for value in [*vars(module).values()]
    )


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() and not keyword.iskeyword(part) for part in name.split("."))


def _home(value: Any) -> str:
    # Not `isinstance`, which would wake a lazy proxy.
    if issubclass(type(value), ModuleType):
        return str(vars(value).get("__name__"))
    is_named = type(value) is FunctionType or issubclass(type(value), type)
    return str((value if is_named else type(value)).__module__)


def literal(value: Any, other: Callable[[Any], str], text: Callable[[str], str] = str) -> str:
    """Data as source. `other` writes whatever is no plain data."""
    inner = functools.partial(literal, other=other, text=text)
    if value is None or value is ... or type(value) in (bool, int, bytes, range):
        return ascii(value)
    if type(value) is str:
        return ascii(text(value))
    if type(value) is float:
        return repr(value) if math.isfinite(value) else f"float('{value}')"
    if type(value) is complex:
        return f"complex({inner(value.real)}, {inner(value.imag)})"
    if type(value) is slice:
        return f"slice({', '.join(map(inner, (value.start, value.stop, value.step)))})"
    if type(value) is dict:
        return f"{{{', '.join(f'{inner(key)}: {inner(item)}' for key, item in value.items())}}}"
    if type(value) in (list, tuple):
        items = ", ".join(map(inner, value))
        return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
    return other(value)


class Writer:
    def __init__(self, start: Path, share: Share) -> None:
        self._start, self._share = start, share
        self._imports: set[str] = set()
        self._bound: dict[str, Any] = {name: object() for name in _RESERVED}
        self._copied: set[tuple[str, int]] = set()
        self.lines: list[str] = []
        self.has_unwrapped = False
        """It has written a function in place of its compiled form."""

    def head(self) -> Iterator[str]:
        """The folders of the project that hold its imports, and those."""
        folders = set()
        for top in {name.partition(".")[0] for name in self._imports}:
            file = Path(getattr(sys.modules[top], "__file__", None) or "/")
            folder = file.parents[1] if file.stem == "__init__" else file.parent
            if folder.is_relative_to(self._start) and not folder.name.endswith("-packages"):
                folders.add(folder.relative_to(self._start).as_posix())
        yield from [f"sys.path[:0] = {sorted(folders)!a}"] if folders else ()
        yield from (f"import {name}" for name in sorted(self._imports))

    def expression(self, value: Any) -> str:
        return literal(value, self._object, self._text)

    def _text(self, text: str) -> str:
        shared, is_usable = self._share(text)
        if not is_usable:
            raise Unwritable(f"its code uses a private path or a secret ({shared})")
        return shared

    def _imported(self, name: str) -> str:
        top = name.partition(".")[0]
        self._claim(top, sys.modules[top])
        self._imports.add(name)
        return name

    def _claim(self, name: str, value: Any) -> bool:
        """Whether the name is new to the script."""
        is_new = name not in self._bound
        if self._bound.setdefault(name, value) is not value:
            raise Unwritable(f"its code uses the name {name!r} for two things")
        return is_new

    def _object(self, value: Any) -> str:
        if isinstance(value, ModuleType) and _is_free(value.__name__):
            return self._imported(value.__name__)
        if isinstance(value, functools.partial):
            parts = [
                *map(self.expression, (value.func, *value.args)),
                f"**{self.expression(value.keywords)}",
            ]
            return f"{self._imported('functools')}.partial({', '.join(parts)})"
        if isinstance(value, Path):
            return f"{self._imported('pathlib')}.Path({self.expression(str(value))})"
        is_data = isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc"
        if is_data and value.size <= _MOST_ITEMS:
            items = self.expression(value.tolist())
            array = f"{self._imported('numpy')}.array({items}, {value.dtype.name!r})"
            return array + "[()]" * isinstance(value, np.generic)
        if isinstance(value, np.dtype) and value.kind in "biufc":
            return f"{self._imported('numpy')}.dtype({value.name!r})"
        if found := self._by_import(value):
            return found
        owner = getattr(value, "__self__", None)
        if owner is not None and not isinstance(owner, ModuleType):
            return f"{self.expression(owner)}.{value.__name__}"
        for module, name in _holders(value):
            if _is_free(module):
                return f"{self._imported(module)}.{name}"
        for module, name in _holders(value):
            if getattr(value, "__name__", name) != "<lambda>" and self._copy(
                name, vars(sys.modules[module])
            ):
                return name
        if isinstance(value, FunctionType):
            return self._function(value)
        if hasattr(value, "lower") and hasattr(value, "__wrapped__"):  # What `jax.jit` returns.
            self.has_unwrapped = True
            return self.expression(value.__wrapped__)
        raise Unwritable(f"its code uses a {type_name(value)}, which cannot be written as source")

    def _by_import(self, value: Any) -> str:
        """By the shortest path that its own names give."""
        module, name = (str(getattr(value, key, "")) for key in ("__module__", "__name__"))
        parts = module.replace("._ops.", ".ops.").split(".")
        name = (
            getattr(value, "__qualname__", name)
            if isinstance(value, (type, FunctionType))
            else name
        )
        for end in range(1, len(parts) + 1):
            path = [*parts[:end], *name.split(".")]
            found = functools.reduce(
                lambda x, key: getattr(x, key, None), path[1:], sys.modules.get(path[0])
            )
            home = next(
                (m for n in range(end, 0, -1) if (m := ".".join(parts[:n])) in sys.modules), ""
            )
            if found is value and _is_dotted(".".join(path)) and _is_free(home):
                self._imported(home)
                return ".".join(path)
        return ""

    def _need(self, source: str, namespace: dict[str, Any]) -> None:
        """Binds the global names that the source uses."""
        for name in sorted(_globals_in(symtable.symtable(source, "", "exec"))):
            if name not in namespace or name.startswith("__"):
                if not (hasattr(builtins, name) or name in self._bound):
                    raise Unwritable(f"its code uses {name!r}, which is not defined beside it")
                continue
            value = namespace[name]
            if name in self._bound and not self._claim(name, value):
                continue
            is_own = isinstance(value, ModuleType) or (callable(value) and self._by_import(value))
            if is_own or not self._copy(name, namespace):
                text = (not is_own and self._as_imported(name, namespace)) or self.expression(value)
                self._claim(name, value)
                self.lines += [f"{name} = {text}"] * (text != name)

    def _as_imported(self, name: str, namespace: dict[str, Any]) -> str:
        """For a name that the file imports from a module which the script can import too."""
        for node in _tree(str(namespace.get("__file__"))).body:
            if (
                isinstance(node, ast.ImportFrom)
                and not node.level
                and _is_free(home := str(node.module))
            ):
                for alias in (one for one in node.names if name == (one.asname or one.name)):
                    return f"{self._imported(home)}.{alias.name}"
        return ""

    def _source_of(self, node: ast.AST, namespace: dict[str, Any], bare: bool = False) -> str:
        """With the path of its file for `__file__`, since it is to stand in another."""
        for inner in ast.walk(node):
            if isinstance(inner, ast.Name) and inner.id == "__file__":
                path = self._text(namespace["__file__"])
                inner.id = f"{self._imported('os')}.path.abspath({path!a})"
        return _unparsed(node, bare)

    def _copy(self, name: str, namespace: dict[str, Any]) -> bool:
        """The statements of a file that make a name, and those that add to what it names."""
        file = str(namespace.get("__file__"))
        statements = [
            s for s in _tree(file).body if not isinstance(s, (ast.Import, ast.ImportFrom))
        ]
        making = [s for s in statements if name in _names_made(s)]
        # A constant is written as it is now, since a fixture may have changed it.
        if all(map(_is_constant, making)):
            return False
        if self._claim(name, namespace[name]):
            for statement in (s for s in statements if s in making or name in _names_extended(s)):
                if (file, statement.lineno) not in self._copied:
                    self._copied.add((file, statement.lineno))
                    for made in _names_made(statement) & namespace.keys():
                        self._claim(made, namespace[made])
                    self._need(source := self._source_of(statement, namespace), namespace)
                    self.lines += [source, ""]
        return True

    def _function(self, function: FunctionType) -> str:
        """A lambda, or a function inside another, in a factory that takes what it closes over."""
        node, code = _node_of(function), function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        given = {name: self.expression(cell.cell_contents) for name, cell in cells}
        body = self._source_of(node, function.__globals__, bare=True)
        if not given and isinstance(node, ast.Lambda):
            self._need(body, function.__globals__)
            return f"({body})"
        body = (
            f"return {body}" if isinstance(node, ast.Lambda) else f"{body}\nreturn {code.co_name}"
        )
        source = f"({', '.join(given)}):\n{textwrap.indent(body, '    ')}"
        self._need(f"def _{source}", function.__globals__)
        name = f"_make{len(self.lines)}"
        self.lines += [f"def {name}{source}", ""]
        return f"{name}({', '.join(given.values())})"


def _holders(value: Any) -> list[tuple[str, str]]:
    """The modules and names under which it stands, the most public first."""
    found = [
        (name, key)
        for name, module in [*sys.modules.items()]
        if issubclass(type(module), ModuleType)
        for key, held in [*vars(module).items()]
        if held is value and _is_dotted(str(key))
    ]
    return sorted(found, key=lambda path: (".".join(path).count("._"), path[0].count("."), path))


def _tree(file: str) -> ast.Module:
    linecache.checkcache(file)
    return ast.parse("".join(linecache.getlines(file)))


def _node_of(function: FunctionType) -> ast.Lambda | ast.FunctionDef:
    code = function.__code__
    found = [
        node
        for node in ast.walk(_tree(code.co_filename))
        if isinstance(node, (ast.Lambda, ast.FunctionDef))
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
        == code.co_firstlineno
    ]
    # Of several on a line, the innermost that holds all of its instructions.
    spots = [
        (p[0], p[2]) for p in getattr(code, "co_positions", list)() if p[2] is not None and p[3]
    ]
    if found[1:] and spots:
        found = [
            node
            for node in found
            if (node.lineno, node.col_offset) < min(spots)
            and max(spots) < (node.end_lineno or 0, node.end_col_offset or 0)
        ][-1:]
    if len(found) != 1:
        raise Unwritable(f"the source of {function.__qualname__} was not found")
    return found[0]


def _unparsed(node: ast.AST, bare: bool = False) -> str:
    """A plain function loses its annotations, which may name types of ours."""
    if isinstance(node, ast.FunctionDef) and (bare or not node.decorator_list):
        node.decorator_list, node.returns = [], None
        for inner in ast.walk(node):
            if isinstance(inner, ast.arg):
                inner.annotation = None
            elif isinstance(inner, ast.FunctionDef):
                inner.returns = None
    return ast.unparse(node)


def _globals_in(table: symtable.SymbolTable) -> set[str]:
    own = {s.get_name() for s in table.get_symbols() if s.is_referenced() and s.is_global()}
    return own.union(*map(_globals_in, table.get_children()))


def _is_constant(statement: ast.stmt) -> bool:
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value:
            ast.literal_eval(statement.value)
            return True
    return False


def _names_made(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    table = symtable.symtable(ast.unparse(statement), "", "exec")
    return {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned()}


def _names_extended(statement: ast.stmt) -> Iterator[str]:
    """As in `library.f.argtypes = ...`, `op.register_autograd(...)` and `@op.register_fake`."""
    heads: list[Any] = [
        *getattr(statement, "decorator_list", ()),
        *getattr(statement, "targets", ()),
    ]
    for head in [*heads, *([statement.value] if isinstance(statement, ast.Expr) else [])]:
        is_member = False
        while isinstance(head, (ast.Call, ast.Attribute, ast.Subscript)):
            is_member |= not isinstance(head, ast.Call)
            head = head.func if isinstance(head, ast.Call) else head.value
        if is_member and isinstance(head, ast.Name):
            yield head.id
