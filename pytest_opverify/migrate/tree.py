"""Reads a parsed file: what its names mean, its wrapper classes, and `create_test_class` calls."""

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


_SETTINGS = ("op_name", "use_dynamic_create_class")
_NO_TEST_CASES = ("builtins.", "abc.", "enum.", "typing.")


@dataclass(frozen=True)
class Contents:
    classes: tuple[cst.ClassDef, ...]
    docstrings: tuple[cst.SimpleString, ...]
    op_name: cst.BaseExpression | None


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
    for statement in _members(wrapper):
        match statement:
            case cst.ClassDef() if tree.parent(statement) is wrapper.body:
                classes.append(statement)
            case cst.Expr(value=cst.SimpleString() as docstring):
                docstrings.append(docstring)
            case cst.Assign(targets=[target]) if name := _setting(tree, target.target):
                settings[name] = statement.value
            case _ if not _does_nothing(statement):
                others.append(statement)
    dynamic = settings.get("use_dynamic_create_class", cst.Name("False"))
    if not dynamic.deep_equals(cst.Name("False")):
        raise Obstacle(
            dynamic,
            "it makes classes in dynamic_create_class(). Write them out as inner classes, and "
            "remove that method and use_dynamic_create_class.",
        )
    if others:
        raise Obstacle(
            others[0],
            "it holds more than classes, op_name and use_dynamic_create_class. Move this "
            "statement out of the wrapper, or remove it.",
        )
    return Contents(tuple(classes), tuple(docstrings), settings.get("op_name"))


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
                f"it inherits from {tree.module.code_for_node(base.value)}. Derive it from "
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


# The names that Paddle's helper accepts.
DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
)
_VERSION_FILTERS = ("ignore_device_version", "test_device_version")
_PARAMETERS = ("func_globals", "test_class", "test_type", "test_grad", *_VERSION_FILTERS)
_READERS = ("len", "print", "list", "tuple", "set", "sorted")
_PLAIN_LIST = "Loop over get_xpu_op_support_types('name') itself, or over a list of dtype names."


@dataclass(frozen=True)
class Registration:
    """One call. It has either the operator whose dtypes it takes, or the dtypes themselves."""

    call: cst.Call
    op: cst.SimpleString | None
    dtypes: tuple[str, ...]
    loop: cst.For | None = None
    variable: cst.Name | None = None


def registered(tree: Tree) -> dict[cst.BaseExpression, cst.Call]:
    """Each call of `create_test_class`, by the expression that names its wrapper."""
    calls = filter(lambda call: _creates_classes(tree, call), tree.all(cst.Call))
    return {arguments(call, *_PARAMETERS).get("test_class", call): call for call in calls}


def _creates_classes(tree: Tree, node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Call) and tree.helper(node.func) == "create_test_class"


def read_registration(tree: Tree, call: cst.Call) -> Registration:
    dtype = _read_arguments(call)
    statement = tree.parent(call)
    *_, loop = tree.lineage(call)
    if isinstance(statement, cst.Expr) and tree.stands_alone(statement):
        return Registration(call, None, (_dtype(dtype),))
    if not isinstance(loop, cst.For):
        raise Obstacle(
            call,
            "it is registered under a condition, in a function or among other statements. Move "
            "the call to module level, and put any condition in a skip on the classes.",
        )
    _check_loop(tree, loop, call, dtype)
    variable, dtypes = _follow(tree, loop.iter)
    if variable is not None:
        _check_unchanged(tree, variable, loop)
    if isinstance(dtypes, (cst.List, cst.Tuple, cst.Set)) and dtypes.elements:
        names = tuple(_dtype(element.value) for element in dtypes.elements)
        return Registration(call, None, names, loop, variable)
    return Registration(call, _supported_op(tree, dtypes), (), loop, variable)


def _read_arguments(call: cst.Call) -> cst.BaseExpression:
    """Gives the dtype's argument."""
    given = arguments(call, *_PARAMETERS)
    for name in _VERSION_FILTERS:
        match given.get(name):
            case None | cst.List(elements=[]) | cst.Tuple(elements=[]):
                continue
        raise Obstacle(
            call, f"{name} limits it to some XPU versions. Replace that by a skip on the classes."
        )
    match given.get("func_globals"):
        case cst.Call(func=cst.Name(value="globals"), args=[]):
            if "test_type" in given and given.keys() <= set(_PARAMETERS):
                return given["test_type"]
    raise Obstacle(
        call, "its call has other arguments. Write create_test_class(globals(), wrapper, dtype)."
    )


def _check_loop(tree: Tree, loop: cst.For, call: cst.Call, dtype: cst.BaseExpression) -> None:
    body = statements(loop.body)
    calls = [s.value for s in body if isinstance(s, cst.Expr) and _creates_classes(tree, s.value)]
    shares_a_line = len({tree.line(statement) for statement in body}) < len(body)
    if call not in calls or len(calls) < len(body) or shares_a_line or loop.orelse:
        raise Obstacle(
            loop,
            "its loop does more than call create_test_class. Leave only the calls in it, one to "
            "a line, and put any condition in a skip on the classes.",
        )
    if not (isinstance(dtype, cst.Name) and dtype.deep_equals(loop.target)):
        raise Obstacle(call, "its dtype is not the loop's variable. Pass the variable itself.")
    for use in tree.uses(dtype.value, loop.target):
        if loop not in tree.lineage(use):
            raise Obstacle(
                use,
                f"{use.value}, the variable of its loop, is used outside the loop. In a test, "
                "use self.in_type_str.",
            )


def _follow(tree: Tree, value: cst.BaseExpression) -> tuple[cst.Name | None, cst.BaseExpression]:
    """From a variable to its one binding and value. Anything else is its own value."""
    if isinstance(value, cst.Name):
        match tree.bindings(value):
            case [cst.Name() as binding] if statement := tree.assignment(binding):
                return binding, statement.value or value
    return None, value


def _check_unchanged(tree: Tree, variable: cst.Name, loop: cst.For) -> None:
    for use in tree.uses(variable.value, variable):
        *_, statement = tree.lineage(use)
        # A test's methods run only after the whole module has.
        in_method = isinstance(statement, cst.ClassDef) and tree.in_function(use)
        if tree.order(use) < tree.order(loop) and not in_method and not _only_reads(tree, use):
            raise Obstacle(use, f"{use.value} may be changed before its loop. {_PLAIN_LIST}")


def _only_reads(tree: Tree, use: cst.Name) -> bool:
    parent = tree.parent(use)
    match tree.parent(parent):
        case cst.Call(func=cst.Name(value=function)) if isinstance(parent, cst.Arg):
            return function in _READERS
    return isinstance(
        parent,
        (cst.For, cst.CompFor, cst.ComparisonTarget, cst.If, cst.Assert, cst.BinaryOperation),
    )


def _supported_op(tree: Tree, dtypes: cst.BaseExpression) -> cst.SimpleString:
    if isinstance(dtypes, cst.Call) and tree.helper(dtypes.func) == "get_xpu_op_support_types":
        given = arguments(dtypes, "op_name", "dev_id")
        device = given.pop("dev_id", cst.Integer("0"))
        if given.keys() == {"op_name"} and device.deep_equals(cst.Integer("0")):
            _, op = _follow(tree, given["op_name"])
            if name := op_literal(op):
                return name
    raise Obstacle(dtypes, f"its dtypes are filtered or computed. {_PLAIN_LIST}")


def op_literal(node: cst.CSTNode | None) -> cst.SimpleString | None:
    if isinstance(node, cst.SimpleString) and re.fullmatch(r"[\w.:-]+", node.raw_value):
        return node
    return None


def _dtype(node: cst.BaseExpression) -> str:
    if isinstance(node, cst.SimpleString) and node.raw_value in DTYPES:
        return node.raw_value
    raise Obstacle(node, "a dtype is not given by its name. Write it out, as in 'float32'.")
