"""Chooses the module-level names of the moved classes and of the marker."""

from __future__ import annotations

import itertools
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass

import libcst as cst
from libcst.metadata import Assignment

from pytest_opverify.legacy.migrate.plan import Conversion, Plan, generated_names
from pytest_opverify.legacy.migrate.tree import Tree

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
