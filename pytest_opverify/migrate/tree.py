"""Reads a parsed file: what its names mean, and what its wrapper classes hold."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import libcst as cst
from libcst import metadata
from libcst.helpers import get_full_name_for_node

from pytest_opverify.migrate.files import FileFault
from pytest_opverify.migrate.imports import HARNESS

Node = TypeVar("Node", bound=cst.CSTNode)

HELPERS = re.compile(rf"{HARNESS}(?:\.(\w+))?")


class Obstacle(Exception):
    """Why a wrapper stays as it is, with the way out."""

    def __init__(self, node: cst.CSTNode, reason: str) -> None:
        super().__init__(reason)
        self.node = node


class Tree:
    def __init__(self, lines: Sequence[str]) -> None:
        try:
            self.module = cst.parse_module("".join(f"{line}\n" for line in lines))
        except cst.ParserSyntaxError as error:
            raise FileFault("libcst cannot parse it. Format it first.", error.raw_line) from None
        self._printed = self.module.code.split("\n")[:-1]
        if len(self._printed) != len(lines):
            raise FileFault("libcst does not keep its lines. Format it first.")
        wrapper = metadata.MetadataWrapper(self.module, unsafe_skip_copy=True)
        self._ranges = wrapper.resolve(metadata.PositionProvider)
        self._parents = wrapper.resolve(metadata.ParentNodeProvider)
        self._scopes = wrapper.resolve(metadata.ScopeProvider)
        self._order = {statement: i for i, statement in enumerate(self.module.body)}
        self._kinds: dict[type, list[cst.CSTNode]] = defaultdict(list)
        for node in self._parents:
            self._kinds[type(node)].append(node)
        self.star_imports = {
            node: get_full_name_for_node(node.module or "") or ""
            for node in self.all(cst.ImportFrom)
            if isinstance(node.names, cst.ImportStar)
        }
        self.bound: dict[str, list[cst.CSTNode]] = defaultdict(list)
        self.used: dict[str, list[cst.Name]] = defaultdict(list)
        self._index_globals()

    def _index_globals(self) -> None:
        top = self.scope(self.module)
        for assignment in top.assignments:
            if isinstance(assignment, metadata.Assignment):
                node = assignment.node
                self.bound[assignment.name].append(node)
                if isinstance(node, cst.Name) and isinstance(self.parent(node), cst.AugAssign):
                    self.used[node.value].append(node)
        for scope in filter(None, set(self._scopes.values())):
            for access in scope.accesses:
                name: cst.CSTNode = access.node
                while isinstance(name, cst.Attribute):
                    name = name.value
                scopes = {found.scope for found in access.referents}
                if isinstance(name, cst.Name) and (not scopes or scopes & {top, top.parent}):
                    self.used[name.value].append(name)
        for uses in self.used.values():
            uses.sort(key=self.line)

    def all(self, kind: type[Node]) -> list[Node]:
        """In the order of the file."""
        return sorted((n for n in self._kinds[kind] if isinstance(n, kind)), key=self.line)

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents[node]

    def lineage(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """The node and those around it, up to its statement at module level."""
        while node is not self.module:
            yield node
            node = self._parents[node]

    def order(self, node: cst.CSTNode) -> int:
        """Which of the module's statements holds the node."""
        *_, statement = self.lineage(node)
        return self._order[statement]  # type: ignore[index]

    def stands_alone(self, statement: cst.CSTNode) -> bool:
        """Whether a simple statement is at module level, and shares no line with another."""
        line = self.parent(statement)
        return line in self._order and len(statements(line)) == 1

    def line(self, node: cst.CSTNode) -> int:
        """The first, which is a decorator's if there is one."""
        return self._ranges[(getattr(node, "decorators", None) or [node])[0]].start.line

    def last_line(self, node: cst.CSTNode) -> int:
        return self._ranges[node].end.line

    def columns(self, node: cst.CSTNode) -> tuple[int, int]:
        """Counted back from the line's end, since libcst drops a form feed at its start."""
        span = self._ranges[node]
        width = len(self._printed[span.start.line - 1])
        return width - span.start.column, width - span.end.column

    def scope(self, node: cst.CSTNode) -> metadata.Scope:
        return next(filter(None, map(self._scopes.get, (*self.lineage(node), self.module))))

    def qualified(self, node: cst.CSTNode) -> set[metadata.QualifiedName]:
        return set(self.scope(node).get_qualified_names_for(node))

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def spelling(self, name: str) -> str:
        """What to call a name that we import, where the file may use it for something else."""
        top = self.scope(self.module)
        ours = rf"({HARNESS}\.|pytest_opverify\.)?{name}"
        is_free = name not in {node.name.value for node in self.all(cst.ClassDef)} and all(
            found.source is metadata.QualifiedNameSource.IMPORT and re.fullmatch(ours, found.name)
            for found in top.get_qualified_names_for(name)
        )
        return name if is_free else f"opverify_{name.removeprefix('op_')}"

    def helper(self, node: cst.CSTNode | None) -> str | None:
        """Which name of Paddle's harness an expression means, however it was imported."""
        if not isinstance(node, (cst.Name, cst.Attribute)):
            return None
        names = [found.name for found in self.qualified(node)]
        if not names and isinstance(node, cst.Name):
            names = [f"{module}.{node.value}" for module in self.star_imports.values()]
        meanings = {match[1] if (match := HELPERS.fullmatch(name)) else None for name in names}
        return meanings.pop() if len(meanings) == 1 else None

    def within(self, node: cst.CSTNode, *kinds: type) -> bool:
        return any(isinstance(outer, kinds) for outer in self.lineage(node))

    def in_function(self, node: cst.CSTNode) -> bool:
        return self.within(node, cst.FunctionDef, cst.Lambda)

    def bindings(self, use: cst.Name) -> list[cst.CSTNode]:
        """The module-level bindings whose value a name can have at this use."""
        if use not in self.used[use.value]:
            return []
        bound, lineage = self.bound[use.value], [*self.lineage(use), self.module]
        later, loops = self.in_function(use), [n for n in lineage if isinstance(n, cst.For)]
        earlier = [node for node in bound if self._precedes(node, use)]
        since = max((self.line(n) for n in earlier if self._block(n) in lineage), default=0)
        return [
            node
            for node in bound
            if (since <= self.line(node) and (later or node in earlier))
            or any(loop.body in lineage and loop.body in self.lineage(node) for loop in loops)
            or (isinstance(node, cst.Name) and self.in_function(node))
        ]

    def _precedes(self, binding: cst.CSTNode, use: cst.Name) -> bool:
        whole = self.assignment(binding) or binding
        if whole in self.lineage(use):
            return self.in_function(use)
        return self.line(binding) <= self.line(use)

    def _block(self, binding: cst.CSTNode) -> cst.CSTNode | None:
        """The block for the rest of which the binding surely holds."""
        parent = self.parent(binding)
        if statement := self.assignment(binding):
            return self.parent(self.parent(statement))
        if isinstance(binding, (cst.ClassDef, cst.FunctionDef)):
            return parent
        return parent.body if isinstance(parent, cst.For) else None

    def uses(self, name: str, binding: cst.CSTNode) -> list[cst.Name]:
        return [use for use in self.used[name] if binding in self.bindings(use)]

    def assignment(self, binding: cst.CSTNode) -> cst.Assign | cst.AnnAssign | None:
        """The statement, where it is a plain `name = value` on a line of its own."""
        statement = self.parent(binding)
        if isinstance(statement, cst.AssignTarget):
            statement = self.parent(statement)
        match statement:
            case cst.Assign(targets=[_]) | cst.AnnAssign(value=cst.BaseExpression()):
                line = self.parent(statement)
                if isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1:
                    return statement
        return None


def statements(block: cst.CSTNode) -> list[cst.CSTNode]:
    """Those of a block or line, whether it is indented or on its header's line."""
    if isinstance(block, (cst.BaseSuite, cst.SimpleStatementLine)):
        return [statement for part in block.body for statement in statements(part)]
    return [block]


_SETTINGS = ("op_name", "use_dynamic_create_class")
_NO_TEST_CASES = ("builtins.", "abc.", "enum.", "typing.")


@dataclass(frozen=True)
class Contents:
    classes: tuple[cst.ClassDef, ...]
    docstrings: tuple[cst.SimpleString, ...]
    op_name: cst.BaseExpression | None
    table: cst.FunctionDef | None
    """`dynamic_create_class`."""
    uses_table: bool


def find_wrappers(tree: Tree, registered: Collection[cst.BaseExpression]) -> list[cst.ClassDef]:
    def meanings(node: cst.BaseExpression) -> list[cst.CSTNode]:
        return tree.bindings(node) if isinstance(node, cst.Name) else []

    passed = {binding for node in registered for binding in meanings(node)}
    found: list[cst.ClassDef] = []
    for node in tree.all(cst.ClassDef):
        if node in passed or any(
            tree.helper(base.value) == "XPUOpTestWrapper" or set(meanings(base.value)) & set(found)
            for base in node.bases
        ):
            found.append(node)
    return found


def read_contents(tree: Tree, wrapper: cst.ClassDef) -> Contents:
    _check_header(tree, wrapper)
    classes, docstrings, settings, others = [], [], {}, []
    table = None
    for statement in _members(wrapper):
        match statement:
            case cst.ClassDef() if tree.parent(statement) is wrapper.body:
                classes.append(statement)
            case cst.FunctionDef(name=cst.Name(value="dynamic_create_class"), decorators=[]) if (
                not table and tree.parent(statement) is wrapper.body
            ):
                table = statement
            case cst.Expr(value=cst.SimpleString() as docstring):
                docstrings.append(docstring)
            case cst.Assign(targets=[target]) if name := _setting(tree, target.target):
                settings[name] = statement.value
            case _ if not _does_nothing(statement):
                others.append(statement)
    if others:
        raise Obstacle(
            others[0],
            "it holds more than classes, its two settings and dynamic_create_class. Move this "
            "statement out of the wrapper, or remove it.",
        )
    switch = settings.get("use_dynamic_create_class", cst.Name("False"))
    is_on = tree.code(switch) != "False"
    if is_on and not (table and tree.code(switch) == "True"):
        raise Obstacle(
            switch, "use_dynamic_create_class must be False, or True with dynamic_create_class."
        )
    return Contents(tuple(classes), tuple(docstrings), settings.get("op_name"), table, is_on)


def _check_header(tree: Tree, wrapper: cst.ClassDef) -> None:
    if tree.parent(wrapper) is not tree.module:
        raise Obstacle(wrapper, "it is not defined at module level. Move it there.")
    if wrapper.decorators:
        raise Obstacle(wrapper, "it has a decorator. Move that to the inner classes, or remove it.")
    for base in (*wrapper.bases, *wrapper.keywords):
        is_object = base.value.deep_equals(cst.Name("object"))
        if not is_object and tree.helper(base.value) != "XPUOpTestWrapper":
            raise Obstacle(
                base,
                f"it inherits from {tree.code(base.value)}. Derive it from "
                "XPUOpTestWrapper alone, with a subclass of each inner class that it inherited.",
            )


def _members(wrapper: cst.ClassDef) -> Iterator[cst.CSTNode]:
    """The wrapper's statements, and then those of `__init__`, whose settings win."""
    body = statements(wrapper.body)
    constructors = [
        node
        for node in body
        if isinstance(node, cst.FunctionDef)
        and node.name.value == "__init__"
        and not node.decorators
    ][-1:]
    yield from (node for node in body if node not in constructors)
    for constructor in constructors:
        yield from statements(constructor.body)


def _setting(tree: Tree, target: cst.BaseExpression) -> str | None:
    match target:
        case cst.Attribute(value=cst.Name(value="self"), attr=cst.Name(value=name)):
            return name if name in _SETTINGS else None
        case cst.Name(value=name) if name in _SETTINGS and not tree.in_function(target):
            # An inner class's decorator could read it.
            return None if tree.scope(target).accesses[name] else name
    return None


def _does_nothing(statement: cst.CSTNode) -> bool:
    match statement:
        case cst.Expr(value=cst.Call(func=cst.Attribute(value=cst.Call(func=function), attr=name))):
            return function.deep_equals(cst.Name("super")) and name.value == "__init__"
        case cst.Pass() | cst.Expr(value=cst.Ellipsis()):
            return True
    return False


def mixins(tree: Tree) -> dict[cst.ClassDef, bool]:
    """The classes that are surely no test cases, and whether each has test methods."""
    found: dict[cst.ClassDef, bool] = {}
    by_name: dict[str, cst.ClassDef] = {}
    for node in tree.all(cst.ClassDef):
        names = [
            name
            for base in node.bases
            for name in [known.name for known in tree.qualified(base.value)] or ["?"]
            if not name.startswith(_NO_TEST_CASES)
        ]
        if all(by_name.get(name) in found for name in names):
            methods = [
                m.name.value for m in statements(node.body) if isinstance(m, cst.FunctionDef)
            ]
            inherits_tests = any(found[by_name[name]] for name in names)
            found[node] = inherits_tests or any(name.startswith("test") for name in methods)
        by_name |= {known.name: node for known in tree.qualified(node)}
    return found
