"""Decides which wrappers can be converted so that the file runs the same tests."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import libcst as cst
from libcst.helpers import get_full_name_for_node
from libcst.metadata import QualifiedNameSource

from pytest_opverify.legacy.migrate.borrowing import EVERYTHING
from pytest_opverify.legacy.migrate.loops import (
    DTYPES,
    Registration,
    op_literal,
    read_registration,
    registered,
)
from pytest_opverify.legacy.migrate.tree import HELPERS, Obstacle, Tree, statements
from pytest_opverify.legacy.migrate.wrappers import Contents, find_wrappers, mixins, read_contents


@dataclass(frozen=True)
class Conversion:
    wrapper: cst.ClassDef
    contents: Contents
    registrations: tuple[Registration, ...]
    references: tuple[cst.Attribute, ...]  # each `Wrapper.Inner`
    op: cst.SimpleString
    dtypes: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    conversions: tuple[Conversion, ...]
    left: Mapping[cst.CSTNode, Obstacle]
    mixins: Mapping[cst.ClassDef, bool]


def make_plan(tree: Tree, borrowed: Mapping[str, Path]) -> Plan:
    calls, unmarked = registered(tree), mixins(tree)
    conversions, left = [], dict(_imported_wrappers(tree, calls))
    for wrapper in find_wrappers(tree, calls):
        try:
            conversions.append(_read(tree, wrapper, calls))
            _check_names(tree, wrapper, borrowed)
            _check_mixins(tree, conversions[-1].contents, unmarked)
        except Obstacle as obstacle:
            left[wrapper] = obstacle
    # A wrapper that stays can force the one whose classes it derives from to stay too.
    while True:
        conversions = [found for found in conversions if found.wrapper not in left]
        blocked = {
            conversion.wrapper: fault
            for conversion in conversions
            for reference in reversed(conversion.references)
            if (fault := _reference_fault(tree, reference, conversion, conversions, unmarked))
        }
        if not blocked:
            return Plan(tuple(conversions), left, unmarked)
        left.update(blocked.items())


def generated_names(wrapper: cst.ClassDef) -> set[str]:
    """Those that `create_test_class` may put into the module."""
    classes = (node for node in statements(wrapper.body) if isinstance(node, cst.ClassDef))
    return {f"{node.name.value}_{dtype}" for node in classes for dtype in DTYPES}


def _imported_wrappers(
    tree: Tree, wrappers: Iterable[cst.BaseExpression]
) -> Iterable[tuple[cst.CSTNode, Obstacle]]:
    for node in wrappers:
        if any(name.source is QualifiedNameSource.IMPORT for name in tree.qualified(node)):
            yield node, Obstacle(node, "it is defined in another file. Define it in this one.")


def _read(
    tree: Tree, wrapper: cst.ClassDef, calls: Mapping[cst.BaseExpression, cst.Call]
) -> Conversion:
    contents = read_contents(tree, wrapper)
    inner = {node.name.value for node in contents.classes}
    if not inner:
        raise Obstacle(wrapper, "it holds no classes. Remove it.")
    registrations, references = [], []
    for use in tree.uses(wrapper.name.value, wrapper):
        parent = tree.parent(use)
        if tree.bindings(use) != [wrapper]:
            raise Obstacle(use, "its name may mean something else here. Give it a name of its own.")
        if use in calls:
            registrations.append(read_registration(tree, calls[use]))
        elif isinstance(parent, cst.Attribute) and parent.attr.value in inner:
            references.append(parent)
        elif not _in_constructor(tree, use, wrapper):
            raise Obstacle(
                use,
                "it is used here, other than in create_test_class. Remove this use, or refer to "
                "its inner classes instead.",
            )
    if not registrations:
        raise Obstacle(
            wrapper, "this file never passes it to create_test_class. Add the loop, or remove it."
        )
    op, dtypes = _coverage(wrapper, contents, registrations)
    return Conversion(wrapper, contents, tuple(registrations), tuple(references), op, dtypes)


def _in_constructor(tree: Tree, use: cst.Name, wrapper: cst.ClassDef) -> bool:
    """As in `super(Wrapper, self).__init__()`, which goes with the wrapper."""
    functions = (node for node in tree.lineage(use) if isinstance(node, cst.FunctionDef))
    return any(tree.parent(function) is wrapper.body for function in functions)


def _coverage(
    wrapper: cst.ClassDef, contents: Contents, registrations: list[Registration]
) -> tuple[cst.SimpleString, tuple[str, ...]]:
    """Registering a dtype twice makes its classes once, so several calls add up."""
    if len({found.op and found.op.raw_value for found in registrations}) > 1:
        raise Obstacle(
            registrations[-1].call,
            "it is registered again, with dtypes from another source. Use one loop for it.",
        )
    op = registrations[0].op or op_literal(contents.op_name)
    if op is None:
        raise Obstacle(wrapper, "its op_name is not a plain string. Set it to the operator's name.")
    return op, tuple(dict.fromkeys(name for found in registrations for name in found.dtypes))


def _check_names(tree: Tree, wrapper: cst.ClassDef, borrowed: Mapping[str, Path]) -> None:
    """The wrapper's name and those of the classes made from it go, so nothing may need them."""
    generated = generated_names(wrapper)
    going = generated | {wrapper.name.value}
    for name in sorted((going | {EVERYTHING}) & borrowed.keys()):
        raise Obstacle(
            wrapper,
            f"{borrowed[name]} imports {name} from this file. Move what they share to a class "
            "outside the wrapper, and import that by name.",
        )
    mentions: list[cst.CSTNode] = [
        *(node for name in generated for node in (*tree.used[name], *tree.bound[name])),
        *(text for text in tree.all(cst.SimpleString) if text.raw_value.partition(".")[0] in going),
    ]
    if mentions:
        raise Obstacle(
            min(mentions, key=tree.line),
            "this line names it, or a class that create_test_class makes from it, and that name "
            "would be gone. Remove the use.",
        )
    for use in tree.used["globals"]:
        access = tree.parent(tree.parent(use))
        if not isinstance(access, cst.Arg) and not isinstance(
            tree.parent(access), cst.AssignTarget
        ):
            raise Obstacle(use, "this line may look its classes up in globals(). Remove the use.")
    for statement, module in tree.star_imports.items():
        if not HELPERS.fullmatch(module):
            raise Obstacle(
                statement, "its classes could collide with what `*` imports. Import by name."
            )


def _check_mixins(tree: Tree, contents: Contents, unmarked: Mapping[cst.ClassDef, bool]) -> None:
    """One that nothing derives from may be meant as a test, which only pytest would run."""
    bases = {
        (get_full_name_for_node(base.value) or "").rpartition(".")[2]
        for node in tree.all(cst.ClassDef)
        for base in node.bases
    }
    for node in filter(unmarked.get, contents.classes):
        if node.name.value.startswith("Test") and node.name.value not in bases:
            raise Obstacle(
                node, f"{node.name.value} has tests but is no test case. Derive it from XPUOpTest."
            )


def _reference_fault(
    tree: Tree,
    reference: cst.Attribute,
    owner: Conversion,
    conversions: list[Conversion],
    unmarked: Mapping[cst.ClassDef, bool],
) -> Obstacle | None:
    """A subclass inherits the marker, so it must get one of its own that overrides all of it."""
    name, parent = reference.attr.value, tree.parent(reference)
    if tree.line(reference) != tree.last_line(reference):
        return Obstacle(reference, f"the reference to {name} spans lines. Put it on one.")
    match parent, tree.parent(parent):
        case cst.Attribute(), _:
            return None
        case cst.Arg(), cst.Call(func=cst.Name(value="super" | "isinstance" | "issubclass")):
            return None
        case cst.Arg(), cst.ClassDef() as subclass:
            if all(node in unmarked for node in owner.contents.classes if node.name.value == name):
                return None
            for other in conversions:
                if subclass in other.contents.classes and (other.dtypes or not owner.dtypes):
                    return None
    return Obstacle(
        reference,
        f"a class derived from {name} here would inherit its marker, and run for other dtypes. "
        "Move what they share to a class outside the wrapper.",
    )
