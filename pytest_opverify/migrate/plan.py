"""Decides which wrappers can be converted so that the file runs the same tests, and their names."""

from __future__ import annotations

import itertools
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import libcst as cst
from libcst.helpers import get_full_name_for_node
from libcst.metadata import Assignment, QualifiedNameSource

from pytest_opverify.migrate.files import EVERYTHING
from pytest_opverify.migrate.tree import (
    DTYPES,
    HELPERS,
    Contents,
    Obstacle,
    Registration,
    Tree,
    find_wrappers,
    mixins,
    op_literal,
    read_contents,
    read_registration,
    registered,
    statements,
)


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


MARKER = "pytest_opverify.op_case"


@dataclass(frozen=True)
class Renaming:
    name: str
    why: str


def rename_classes(tree: Tree, plan: Plan) -> dict[cst.ClassDef, Renaming]:
    """Classes of one name in one wrapper share the new name: the last still hides the others."""
    wrappers = [conversion.wrapper for conversion in plan.conversions]
    # The name of a converted wrapper is free, for Paddle often repeats it inside.
    taken = {name for name, nodes in tree.bound.items() if set(nodes) - set(wrappers)}
    taken |= {name for name, uses in tree.used.items() if not all(map(tree.bindings, uses))}
    for wrapper in (*wrappers, *plan.left):
        taken |= generated_names(wrapper) if isinstance(wrapper, cst.ClassDef) else set()
    spelled = {node.value for node in tree.all(cst.Name)}
    renamed: dict[cst.ClassDef, Renaming] = {}
    for conversion in plan.conversions:
        classes = conversion.contents.classes
        for name in dict.fromkeys(node.name.value for node in classes):
            alike = [node for node in classes if node.name.value == name]
            if name.startswith("Test") and plan.mixins.get(alike[-1]):
                stem, why = f"_{name}", "since pytest would collect this mixin as a test"
            elif name in taken or any(_shadows(tree, plan, conversion, name)):
                stem = f"{name}_" + re.sub(r"\W", "_", conversion.op.raw_value)
                why = "since its name is taken outside the wrapper"
            else:
                taken.add(name)
                continue
            renaming = Renaming(_unused(stem, taken | spelled), why)
            taken.add(renaming.name)
            renamed |= dict.fromkeys(alike, renaming)
    return renamed


def _shadows(tree: Tree, plan: Plan, conversion: Conversion, name: str) -> Iterator[bool]:
    """Whether a local name would capture the `Inner` that replaces a `Wrapper.Inner`."""
    moving = {
        node for other in plan.conversions for node in (other.wrapper, *other.contents.classes)
    }
    for reference in conversion.references:
        if reference.attr.value == name:
            for found in tree.scope(reference)[name]:
                yield isinstance(found, Assignment) and found.node not in moving


def marker_name(tree: Tree, plan: Plan) -> tuple[str, bool]:
    """What to call `op_case`, and whether the file already imports it in time."""
    inner = {node.name.value for found in plan.conversions for node in found.contents.classes}
    first = tree.order(plan.conversions[0].wrapper)
    top = tree.scope(tree.module)

    def means_marker(name: str) -> bool:
        return name not in inner and {q.name for q in top.get_qualified_names_for(name)} == {MARKER}

    for name, nodes in sorted(tree.bound.items()):
        if means_marker(name) and any(
            tree.order(n) < first and tree.stands_alone(n) for n in nodes
        ):
            return name, True
    if means_marker("op_case") or not (tree.bound["op_case"] or "op_case" in inner):
        return "op_case", False
    return _unused("opverify_case", {node.value for node in tree.all(cst.Name)}), False


def _unused(stem: str, taken: Container[str]) -> str:
    numbered = (f"{stem}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem], numbered) if name not in taken)
