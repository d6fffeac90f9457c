"""Turns a file's imports of Paddle's harness into imports of `pytest_opverify.optest`."""

from __future__ import annotations

import ast
import builtins
import io
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from pytest_opverify.migrate.files import EVERYTHING, dotted, parse

OPTEST = "pytest_opverify.optest"
NAMES = frozenset(
    """
    OpTest OpTestMeta OpTestTool Operator XPUOpTest XPUOpTestWrapper _set_use_system_allocator
    add_subclasses check_out_dtype check_run_big_shape_test convert_float_to_uint16
    convert_uint16_to_float copy_bits_from_float_to_uint16 create_test_class get_device
    get_device_place get_devices get_numeric_gradient get_places get_version_str
    get_xpu_op_support_types is_custom_device is_empty_grad_op_type paddle_static_guard
    randomize_probability skip_check_grad_ci skip_check_inplace_ci static_guard
    type_dict_paddle_to_numpy type_dict_paddle_to_str type_dict_str_to_numpy type_dict_str_to_paddle
    xpu_version
    """.split()  # noqa: SIM905
)
"""`optest.__all__`, which this layer may not import. A test keeps the two equal."""
XPU_MODULES = ("op_test_xpu", "get_test_cover_info")
MODULES = ("op_test", *XPU_MODULES)
HARNESS = rf"(?:(?:.*\.)?(?:{'|'.join(MODULES)})|{re.escape(OPTEST)})"
"""A pattern for the modules, under any package."""
# Any project may have modules of these names, so only what Paddle's have is taken from them.
_STRAYS = r"(tests\.|legacy_test\.|xpu\.)?(op\.Operator|utils\.static_guard)"
_REPLACED = ("XPUOpTestWrapper", "create_test_class", "get_xpu_op_support_types")
WIDTH = 80
"""Paddle's."""


@dataclass
class _Statement:
    """An import, and what takes its place."""

    node: ast.Import | ast.ImportFrom
    stays: list[ast.alias] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    comment: str = ""


def rewrite_imports(text: str, borrowed: Collection[str], is_new: bool) -> tuple[str, list[str]]:
    """Also gives what the file still imports from the XPU harness.

    Imports that are all from `optest` already are tidied only if the text `is_new`.
    """
    file = _File(text, borrowed)
    found = [
        file.read(node) for node in file.nodes if isinstance(node, (ast.Import, ast.ImportFrom))
    ]
    left = [
        name
        for each in found
        for name in (_full_name(each.node, alias) for alias in each.stays)
        if set(name.split(".")[-2:]) & set(XPU_MODULES)
    ]
    found = [each for each in found if each.names or each.stays != each.node.names]
    if not is_new and all(getattr(each.node, "module", "") == OPTEST for each in found):
        return text, left
    top = [each for each in found if each.node in file.module.body and file.is_alone(each.node)]
    for later in top[1:]:
        moving = {name for name in later.names if name.rpartition(" ")[2] not in file.own_names}
        top[0].names, later.names = top[0].names | moving, later.names - moving
    if found and not any(each.names for each in found):
        found[0].names = {"xpu_version"}
        found[0].comment = "  # noqa: F401 (starts the harness)"
    for each in found:
        file.replace(each)
    return file.render(), left


def _full_name(node: ast.Import | ast.ImportFrom, alias: ast.alias) -> str:
    return ".".join(filter(None, (getattr(node, "module", None), alias.name)))


class _File:
    def __init__(self, text: str, borrowed: Collection[str]) -> None:
        self.module = parse(text)
        self.nodes = list(ast.walk(self.module))
        self._text, self._lines = text, io.StringIO(text, newline="").readlines()
        self._starts = [0, *itertools.accumulate(map(len, self._lines))]
        self._edits: list[tuple[int, int, str]] = []
        self._used = {node.id for node in self.nodes if isinstance(node, ast.Name)}
        # A string may be an entry of `__all__`.
        strings = {node.value for node in self.nodes if isinstance(node, ast.Constant)}
        self._exported = {*strings, *borrowed, *(NAMES if EVERYTHING in borrowed else ())}
        aliases = (node for node in self.nodes if isinstance(node, ast.alias))
        self._imported = {alias.asname or alias.name for alias in aliases}
        self.own_names = set(self._own_names())

    def _own_names(self) -> Iterator[str]:
        """Those that anything but the harness binds, in any scope."""
        for node in self.nodes:
            match node:
                case ast.Import() | ast.ImportFrom():
                    for alias in node.names:
                        name = _full_name(node, alias)
                        if not re.fullmatch(rf"{HARNESS}(\.[\w*]+)?|{_STRAYS}", name):
                            yield alias.asname or alias.name.partition(".")[0]
                case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                    yield name
                case ast.FunctionDef() | ast.ClassDef() | ast.ExceptHandler() if node.name:
                    yield node.name

    def read(self, node: ast.Import | ast.ImportFrom) -> _Statement:
        new = _Statement(node)
        for alias in node.names:
            full, bound = _full_name(node, alias), alias.asname or alias.name
            if re.fullmatch(rf"{HARNESS}\.\w+|{_STRAYS}", full) and alias.name in NAMES:
                if alias.name not in _REPLACED or bound in self._used or bound in self._exported:
                    new.names.add(ast.unparse(alias))
                continue
            if full.startswith(OPTEST):
                stays = True
            elif re.fullmatch(rf"{HARNESS}\.\*", full):
                known = {*self.own_names, *self._imported, *vars(builtins), "__file__"}
                unbound = self._used - known
                new.names |= unbound & NAMES
                stays = bool(unbound - NAMES) or EVERYTHING in self._exported
            elif re.fullmatch(HARNESS, full):
                uses = [n for n in self.nodes if isinstance(n, ast.expr) and dotted(n) == bound]
                for use in self.nodes:
                    if isinstance(use, ast.Attribute) and use.value in uses and use.attr in NAMES:
                        own = f"opverify_{use.attr}" if use.attr in self.own_names else use.attr
                        self._edits.append((*self._span(use), own))
                        new.names.add(own if own == use.attr else f"{use.attr} as {own}")
                        uses.remove(use.value)
                stays = bool(uses) or bound in self._exported
            else:
                stays = True
            new.stays += [alias] if stays else []
        return new

    def _span(self, node: ast.stmt | ast.expr) -> tuple[int, int]:
        def offset(number: int, column: int | None) -> int:
            # `ast` counts the bytes of UTF-8.
            return self._starts[number - 1] + len(
                self._lines[number - 1].encode()[:column].decode()
            )

        last = node.end_lineno or node.lineno
        return offset(node.lineno, node.col_offset), offset(last, node.end_col_offset)

    def _around(self, node: ast.stmt) -> tuple[str, str]:
        """The rest of its first line, and of its last."""
        start, end = self._span(node)
        first, last = self._starts[node.lineno - 1], self._starts[node.end_lineno or node.lineno]
        return self._text[first:start], self._text[end:last]

    def is_alone(self, node: ast.stmt) -> bool:
        before, after = self._around(node)
        return not (before + after.partition("#")[0]).strip()

    def replace(self, new: _Statement) -> None:
        node, (start, end) = new.node, self._span(new.node)
        old = "import"
        if isinstance(node, ast.ImportFrom):
            old = f"from {'.' * node.level}{node.module or ''} import"
        imports = [
            (old, [ast.unparse(alias) for alias in new.stays]),
            (f"from {OPTEST} import", sorted(new.names)),
        ]
        imports = [(head, names) for head, names in imports if names]
        if not self.is_alone(node):
            code = "; ".join(f"{head} {', '.join(names)}" for head, names in imports)
            self._edits.append((start, end, code or "pass"))
            return
        indent, after = self._around(node)
        lines = re.findall(r"#[^\r\n]*", self._text[start:end])
        for head, names in imports:
            line = f"{head} {', '.join(names)}"
            fits = len(indent + line) <= WIDTH or head == "import"
            lines += [line] if fits else [f"{head} (", *(f"    {name}," for name in names), ")"]
        if not imports and node not in self.module.body:
            lines.append("pass")
        newline = after[len(after.rstrip("\r\n")) :]
        if (comment := new.comment + after.removesuffix(newline)).strip():
            lines = [*lines[:-1], lines[-1] + comment] if imports else [*lines, comment.lstrip()]
        between = newline or self._lines[0][len(self._lines[0].rstrip("\r\n")) :] or "\n"
        code = between.join(indent + line for line in lines) + (newline if lines else "")
        self._edits.append((start - len(indent), end + len(after), code))

    def render(self) -> str:
        text = self._text
        for start, end, new in sorted(self._edits, reverse=True):
            text = text[:start] + new + text[end:]
        return text
