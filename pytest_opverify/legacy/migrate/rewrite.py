"""Rewrites the text of one file according to its plan."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import libcst as cst

from pytest_opverify.legacy.migrate.draft import Draft
from pytest_opverify.legacy.migrate.files import FileFault, parse
from pytest_opverify.legacy.migrate.imports import add_marker_import, remove_helper_imports
from pytest_opverify.legacy.migrate.naming import Renaming, marker_name, rename_classes
from pytest_opverify.legacy.migrate.plan import Conversion, Plan, make_plan
from pytest_opverify.legacy.migrate.tree import Tree, statements


@dataclass(frozen=True, order=True)
class Note:
    line: int
    text: str


@dataclass(frozen=True)
class Result:
    text: str
    converted: int = 0
    left: int = 0
    notes: tuple[Note, ...] = ()


def migrate(text: str, borrowed: Mapping[str, Path]) -> Result:
    """`borrowed` has the names that other files import from this one, each with such a file."""
    # libcst takes about a second for a long file, and most files have nothing for us.
    if "get_test_cover_info" not in text:
        return Result(text)
    try:
        draft = Draft(text)
    except RecursionError:
        raise FileFault("libcst cannot parse it: an expression is too long or deep.") from None
    plan = make_plan(draft.tree, borrowed)
    renamed = rename_classes(draft.tree, plan)
    if plan.conversions:
        text = _apply(draft, plan, renamed, borrowed)
    return Result(text, len(plan.conversions), len(plan.left), _notes(draft.tree, plan, renamed))


def _notes(tree: Tree, plan: Plan, renamed: Mapping[cst.ClassDef, Renaming]) -> tuple[Note, ...]:
    notes = [
        Note(tree.line(node.name), f"{node.name.value} becomes {new.name}, {new.why}.")
        for node, new in renamed.items()
    ]
    for node, obstacle in plan.left.items():
        name = tree.module.code_for_node(node.name if isinstance(node, cst.ClassDef) else node)
        notes.append(Note(tree.line(obstacle.node), f"{name} is left as it is: {obstacle}"))
    return tuple(sorted(notes))


def _apply(
    draft: Draft, plan: Plan, renamed: Mapping[cst.ClassDef, Renaming], borrowed: Mapping[str, Path]
) -> str:
    marker, imported = marker_name(draft.tree, plan)
    marked = [
        (node, conversion)
        for conversion in plan.conversions
        for node in conversion.contents.classes
        if node not in plan.mixins
    ]
    if marked and not imported:
        add_marker_import(draft, marker, plan.conversions[0].wrapper)
    for conversion in plan.conversions:
        _unwrap(draft, conversion)
        _rename(draft, conversion, renamed)
    for node, conversion in marked:
        draft.insert(draft.tree.line(node), _marker(marker, conversion))
    _remove_loops(draft, plan)
    _remove_unused(draft, plan, borrowed)
    text = draft.render()
    try:
        parse(text)
    except FileFault as fault:
        raise FileFault(f"it stays as it is, since the result would be broken ({fault})") from None
    return text


def _marker(name: str, conversion: Conversion) -> str:
    arguments = f"'{conversion.op.raw_value}', backends='paddle', places='xpu'"
    if conversion.dtypes:
        arguments += f", dtypes={list(conversion.dtypes)}"
    return f"@{name}({arguments})".replace("'", conversion.op.quote[0])


def _unwrap(draft: Draft, conversion: Conversion) -> None:
    tree, wrapper, classes = draft.tree, conversion.wrapper, conversion.contents.classes
    indent = getattr(wrapper.body, "indent", None) or tree.module.default_indent
    draft.dedent(draft.lines(wrapper), indent)
    draft.remove(range(tree.line(wrapper), tree.line(classes[0])))
    for statement in statements(wrapper.body):
        if statement not in classes:
            draft.remove(draft.lines(statement))
    for docstring in conversion.contents.docstrings:
        lines = inspect.cleandoc(docstring.raw_value).strip().splitlines()
        draft.insert(tree.line(docstring), *(f"# {line}".rstrip() for line in lines))
    # Classes stand one blank line apart in a class, and two in a module.
    for node in classes[1:]:
        above = range(tree.line(node) - len(node.leading_lines), tree.line(node))
        blank = [number for number in above if not draft.text(number).strip()]
        if blank and blank[0] + 1 not in blank:
            draft.insert(blank[0], "")


def _rename(draft: Draft, conversion: Conversion, renamed: Mapping[cst.ClassDef, Renaming]) -> None:
    classes = conversion.contents.classes
    names = {node.name.value: renamed[node].name for node in classes if node in renamed}
    for node in filter(renamed.__contains__, classes):
        draft.replace(node.name, renamed[node].name)
    scope = draft.tree.scope(classes[0])
    for access in scope.accesses:
        is_inner = any(found.scope is scope for found in access.referents)
        if is_inner and isinstance(access.node, cst.Name) and access.node.value in names:
            draft.replace(access.node, names[access.node.value])
    for reference in conversion.references:
        draft.replace(reference, names.get(reference.attr.value, reference.attr.value))


def _remove_loops(draft: Draft, plan: Plan) -> None:
    registrations = [found for each in plan.conversions for found in each.registrations]
    for found in registrations:
        draft.remove(draft.lines(draft.tree.parent(found.call)), in_block=True)
    for loop in {found.loop for found in registrations if found.loop}:
        if all(map(draft.is_removed, statements(loop.body))):
            draft.remove(draft.lines(loop))


def _remove_unused(draft: Draft, plan: Plan, borrowed: Mapping[str, Path]) -> None:
    tree = draft.tree
    # A string may be an entry of `__all__`.
    named = {text.raw_value for text in tree.all(cst.SimpleString)} | borrowed.keys()

    def is_needed(name: str, uses: list[cst.Name]) -> bool:
        return name in named or not all(map(draft.is_removed, uses))

    variables = {found.variable for each in plan.conversions for found in each.registrations}
    for variable in filter(None, variables):
        statement = tree.assignment(variable)
        if statement and not is_needed(variable.value, tree.uses(variable.value, variable)):
            draft.remove(draft.lines(statement))
    remove_helper_imports(draft, lambda name: is_needed(name, tree.used[name]))
