"""Adds the marker's import, and removes those of Paddle's helpers that nothing uses any more."""

from __future__ import annotations

from collections.abc import Callable

import libcst as cst
from libcst.helpers import get_full_name_for_node

from pytest_opverify.legacy.migrate.draft import Draft
from pytest_opverify.legacy.migrate.tree import HELPERS, Tree

Import = cst.Import | cst.ImportFrom


def add_marker_import(draft: Draft, name: str, first_wrapper: cst.ClassDef) -> None:
    """At the end of the group of imports that has Paddle's helpers, which is where it sorts."""
    tree = draft.tree
    earlier = [node for node in _imports(tree) if tree.order(node) < tree.order(first_wrapper)]
    line = "from pytest_opverify import op_case" + f" as {name}" * (name != "op_case")
    if not earlier:
        draft.insert(tree.line(first_wrapper), line, "", "")
        return
    end = tree.last_line(next(filter(_helper_aliases, earlier), earlier[-1]))
    for node in earlier:
        between = (draft.text(number).lstrip() for number in range(end + 1, tree.line(node)))
        if tree.line(node) > end and all(text.startswith("#") for text in between):
            end = tree.last_line(node)
    draft.insert(end + 1, line)


def remove_helper_imports(draft: Draft, is_needed: Callable[[str], bool]) -> None:
    for node in _imports(draft.tree):
        unused = [alias for alias in _helper_aliases(node) if not is_needed(_bound_name(alias))]
        kept = [alias for alias in _aliases(node) if alias not in unused]
        if not unused:
            continue
        if not kept:
            draft.remove(draft.lines(node))
        elif all(_has_own_line(draft, alias) for alias in unused) and getattr(node, "lpar", None):
            for alias in unused:
                draft.remove(draft.lines(alias.name), in_block=True)
        else:
            kept[-1] = kept[-1].with_changes(comma=_aliases(node)[-1].comma)
            line = draft.tree.parent(node)
            new = line.with_changes(body=[node.with_changes(names=kept)], leading_lines=())
            draft.rewrite(node, new)


def _imports(tree: Tree) -> list[Import]:
    nodes: list[Import] = [*tree.all(cst.Import), *tree.all(cst.ImportFrom)]
    return sorted(filter(tree.stands_alone, nodes), key=tree.line)


def _aliases(node: Import) -> list[cst.ImportAlias]:
    return [] if isinstance(node.names, cst.ImportStar) else list(node.names)


def _helper_aliases(node: Import) -> list[cst.ImportAlias]:
    module = get_full_name_for_node(getattr(node, "module", None) or "")
    return [a for a in _aliases(node) if HELPERS.fullmatch(f"{module}.{a.evaluated_name}")]


def _bound_name(alias: cst.ImportAlias) -> str:
    return alias.evaluated_alias or alias.evaluated_name.partition(".")[0]


def _has_own_line(draft: Draft, alias: cst.ImportAlias) -> bool:
    code = draft.text(draft.tree.line(alias.name)).partition("#")[0].strip()
    rename = f" as {alias.evaluated_alias}" if alias.asname else ""
    return code == f"{alias.evaluated_name}{rename},"
