"""A parsed file, and what its names mean."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

import libcst as cst
from libcst import metadata
from libcst.helpers import get_full_name_for_node

from pytest_opverify.legacy.migrate.files import FileFault

Node = TypeVar("Node", bound=cst.CSTNode)

# Paddle's helper module, under any package.
HELPERS = re.compile(r"(?:.*\.)?get_test_cover_info(?:\.(\w+))?")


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

    def helper(self, node: cst.CSTNode) -> str | None:
        """Which name of Paddle's helper module an expression means, however it was imported."""
        if not isinstance(node, (cst.Name, cst.Attribute)):
            return None
        names = [found.name for found in self.qualified(node)]
        if not names and isinstance(node, cst.Name):
            names = [f"{module}.{node.value}" for module in self.star_imports.values()]
        meanings = {match[1] if (match := HELPERS.fullmatch(name)) else None for name in names}
        return meanings.pop() if len(meanings) == 1 else None

    def in_function(self, node: cst.CSTNode) -> bool:
        return any(isinstance(n, (cst.FunctionDef, cst.Lambda)) for n in self.lineage(node))

    def bindings(self, use: cst.Name) -> list[cst.CSTNode]:
        """The module-level bindings whose value a name can have at this use."""
        if use not in self.used[use.value]:
            return []
        bound, lineage = self.bound[use.value], list(self.lineage(use))
        at, later = self.order(use), self.in_function(use)
        loop = lineage[-1]
        if (
            isinstance(loop, cst.For)
            and loop.target in bound
            and loop.body in lineage
            and not later
        ):
            return [node for node in bound if self.order(node) == at]
        certain = [self.order(node) for node in bound if self._always_binds(node)]
        since = max((order for order in certain if order < at), default=0)
        return [
            node
            for node in bound
            if (since <= self.order(node) and (later or self.order(node) <= at))
            or (isinstance(node, cst.Name) and self.in_function(node))
        ]

    def uses(self, name: str, binding: cst.CSTNode) -> list[cst.Name]:
        return [use for use in self.used[name] if binding in self.bindings(use)]

    def assignment(self, binding: cst.CSTNode) -> cst.Assign | cst.AnnAssign | None:
        """The statement, where it is a plain `name = value` at module level."""
        statement = self.parent(binding)
        if isinstance(statement, cst.AssignTarget):
            statement = self.parent(statement)
        match statement:
            case cst.Assign(targets=[_]) | cst.AnnAssign(value=cst.BaseExpression()):
                return statement if self.stands_alone(statement) else None
        return None

    def _always_binds(self, binding: cst.CSTNode) -> bool:
        is_definition = isinstance(binding, (cst.ClassDef, cst.FunctionDef))
        return binding in self._order if is_definition else self.assignment(binding) is not None


def statements(block: cst.CSTNode) -> list[cst.CSTNode]:
    """Those of a block or line, whether it is indented or on its header's line."""
    if isinstance(block, (cst.BaseSuite, cst.SimpleStatementLine)):
        return [statement for part in block.body for statement in statements(part)]
    return [block]


def arguments(call: cst.Call, *parameters: str) -> dict[str, cst.BaseExpression]:
    """By the parameter's name. Unpacked and surplus ones go under "*"."""
    names = iter(parameters)
    return {
        "*" if arg.star else arg.keyword.value if arg.keyword else next(names, "*"): arg.value
        for arg in call.args
    }
