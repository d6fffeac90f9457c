"""Finds the wrapper classes of a file, and reads what each one holds."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import libcst as cst

from pytest_opverify.legacy.migrate.tree import Obstacle, Tree, statements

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
