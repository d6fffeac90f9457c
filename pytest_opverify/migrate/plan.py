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
from pytest_opverify.migrate.loops import (
    Coverage,
    Registration,
    coverage,
    op_literal,
    read_registration,
    registered,
)
from pytest_opverify.migrate.tree import (
    HELPERS,
    Contents,
    Obstacle,
    Tree,
    find_wrappers,
    mixins,
    read_contents,
    statements,
)

# The names that Paddle's helper accepts.
_DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
)


@dataclass(frozen=True)
class Conversion:
    wrapper: cst.ClassDef
    contents: Contents
    registrations: tuple[Registration, ...]
    references: tuple[cst.Attribute, ...]
    """Each `Wrapper.Inner`, and each `self.Inner` and `self.op_name` in `dynamic_create_class`."""
    op: cst.SimpleString
    coverage: Coverage
    lent: Mapping[str, Path]
    """The inner classes that other files derive from, each with such a file."""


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
            conversions.append(_read(tree, wrapper, calls, borrowed))
            _check_names(tree, conversions[-1], borrowed)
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
    return {f"{node.name.value}_{dtype}" for node in classes for dtype in _DTYPES}


def _imported_wrappers(
    tree: Tree, wrappers: Iterable[cst.BaseExpression]
) -> Iterable[tuple[cst.CSTNode, Obstacle]]:
    for node in wrappers:
        if any(name.source is QualifiedNameSource.IMPORT for name in tree.qualified(node)):
            yield node, Obstacle(node, "it is defined in another file. Define it in this one.")


def _read(
    tree: Tree,
    wrapper: cst.ClassDef,
    calls: Mapping[cst.BaseExpression, cst.Call],
    borrowed: Mapping[str, Path],
) -> Conversion:
    contents = read_contents(tree, wrapper)
    inner = {node.name.value for node in contents.classes}
    if not (inner or contents.uses_table):
        raise Obstacle(wrapper, "it holds no classes. Remove it.")
    registrations, references = [], []
    for use in tree.uses(wrapper.name.value, wrapper):
        parent = tree.parent(use)
        if tree.bindings(use) != [wrapper]:
            raise Obstacle(use, "its name may mean something else here. Give it a name of its own.")
        if use in calls:
            registrations.append(read_registration(tree, calls[use], wrapper))
        elif isinstance(parent, cst.Attribute) and parent.attr.value in inner:
            references.append(parent)
        elif not _in_constructor(tree, use, wrapper, contents):
            raise Obstacle(
                use,
                "it is used here, other than in create_test_class. Remove this use, or refer to "
                "its inner classes instead.",
            )
    if not registrations:
        raise Obstacle(
            wrapper, "this file never passes it to create_test_class. Add the loop, or remove it."
        )
    op = next(filter(None, (found.op for found in registrations)), op_literal(contents.op_name))
    if op is None:
        raise Obstacle(wrapper, "its op_name is not a plain string. Set it to the operator's name.")
    taken = {name: borrowed.get(f"{wrapper.name.value}.{name}") for name in sorted(inner)}
    lent = {name: path for name, path in taken.items() if path}
    # A class that derives from one of these would inherit a skip, and could not undo it.
    is_base = bool(lent) or any(wrapper not in tree.lineage(node) for node in references)
    references += _uses_of_self(tree, contents, inner)
    covered = coverage(registrations, may_skip=not is_base)
    return Conversion(wrapper, contents, tuple(registrations), tuple(references), op, covered, lent)


def _in_constructor(tree: Tree, use: cst.Name, wrapper: cst.ClassDef, contents: Contents) -> bool:
    """As in `super(Wrapper, self).__init__()`, which goes with the wrapper."""
    functions = (node for node in tree.lineage(use) if isinstance(node, cst.FunctionDef))
    return any(tree.parent(f) is wrapper.body and f is not contents.table for f in functions)


def _uses_of_self(tree: Tree, contents: Contents, inner: set[str]) -> Iterator[cst.Attribute]:
    if (table := contents.table) is None:
        return
    known = inner | ({"op_name"} if op_literal(contents.op_name) else set())
    if tree.code(table.params) != "self":
        raise Obstacle(table, "dynamic_create_class has other parameters. Leave only self.")
    for binding in tree.scope(table.params.params[0])["self"]:
        for access in binding.references:
            parent = tree.parent(access.node)
            if not (isinstance(parent, cst.Attribute) and parent.attr.value in known):
                raise Obstacle(
                    parent, "dynamic_create_class needs the wrapper here. Use only its classes."
                )
            yield parent


def _check_names(tree: Tree, conversion: Conversion, borrowed: Mapping[str, Path]) -> None:
    """The wrapper's name and those of the classes made from it go, so nothing may need them."""
    wrapper, own = conversion.wrapper, conversion.wrapper.name.value
    generated = generated_names(wrapper)
    going = generated | {own}
    # Where other files only derive from its classes, the name stays, as a holder of those.
    is_held = conversion.lent and not own.startswith("Test")
    needed = {f"{own}.{EVERYTHING}" if is_held else own, EVERYTHING, *generated}
    for name in sorted(needed & borrowed.keys()):
        raise Obstacle(
            wrapper,
            f"{borrowed[name]} imports {name.partition('.')[0]} from this file. Move what they "
            "share to a class outside the wrapper, and import that by name.",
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
    if owner.contents.table in list(tree.lineage(reference)):
        return None
    match parent, tree.parent(parent):
        case cst.Attribute(), _:
            return None
        case cst.Arg(), cst.Call(func=cst.Name(value="super" | "isinstance" | "issubclass")):
            return None
        case cst.Arg(), cst.ClassDef() as subclass:
            if all(node in unmarked for node in owner.contents.classes if node.name.value == name):
                return None
            if any(subclass in other.contents.classes for other in conversions):
                return None
    return Obstacle(
        reference,
        f"a class derived from {name} here would inherit its marker, and run for other dtypes. "
        "Move what they share to a class outside the wrapper.",
    )


def implies_its_dtypes(tree: Tree, plan: Plan, node: cst.ClassDef) -> bool:
    """An `XPUOpTest` does, unless it has a base class from elsewhere, which may name others."""
    earlier = {
        other.name.value: other
        for other in tree.all(cst.ClassDef)
        if tree.line(other) < tree.line(node)
        and tree.parent(other) in (tree.module, tree.parent(node))
    }
    return all(
        parent in plan.mixins or implies_its_dtypes(tree, plan, parent)
        if (parent := earlier.get(tree.code(base.value)))
        else tree.helper(base.value) == "XPUOpTest"
        for base in node.bases
    )


@dataclass(frozen=True)
class Renaming:
    name: str
    why: str


def rename_classes(tree: Tree, plan: Plan) -> dict[cst.ClassDef, Renaming]:
    """Classes of one name in one wrapper share the new name: the last still hides the others."""
    wrappers = [conversion.wrapper for conversion in plan.conversions]
    # The name of a converted wrapper is free, for Paddle often repeats it inside.
    taken = {name for name, nodes in tree.bound.items() if set(nodes) - set(wrappers)}
    taken |= {found.wrapper.name.value for found in plan.conversions if found.lent}
    taken |= {name for name, uses in tree.used.items() if not all(map(tree.bindings, uses))}
    for wrapper in plan.left:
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
            renaming = Renaming(unused(stem, taken | spelled), why)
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


def unused(stem: str, taken: Container[str]) -> str:
    numbered = (f"{stem}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem], numbered) if name not in taken)
