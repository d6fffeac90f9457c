"""Rewrites the text of one file according to its plan.

It edits line by line, so that every line that is not touched keeps its bytes.
"""

from __future__ import annotations

import inspect
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import libcst as cst
from libcst.helpers import get_full_name_for_node

from pytest_opverify.migrate.files import FileFault, parse
from pytest_opverify.migrate.plan import (
    Conversion,
    Plan,
    Renaming,
    make_plan,
    marker_name,
    rename_classes,
)
from pytest_opverify.migrate.tree import HELPERS, Tree, statements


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


class Draft:
    """Lines are numbered from 1, as in the original, whatever has been edited."""

    def __init__(self, text: str) -> None:
        lines = io.StringIO(text, newline="").readlines()
        self._texts = {number: line.rstrip("\r\n") for number, line in enumerate(lines, 1)}
        self._ends = {n: line[len(self._texts[n]) :] for n, line in enumerate(lines, 1)}
        self.tree = Tree(list(self._texts.values()))
        self._comments = {self.tree.line(node): node for node in self.tree.all(cst.Comment)}
        self._in_strings = {
            number + 1
            for kind in (cst.SimpleString, cst.FormattedStringText)
            for node in self.tree.all(kind)
            for number in range(self.tree.line(node), self.tree.last_line(node))
        }
        self._inserted: dict[int, list[str]] = defaultdict(list)
        self._removed: dict[int, str | None] = {}
        self._replaced: dict[int, list[tuple[int, int, str]]] = defaultdict(list)
        self._dedented: dict[int, str] = {}

    def text(self, number: int) -> str:
        return self._texts.get(number, "")

    def lines(self, node: cst.CSTNode) -> range:
        """A node's lines, with the comments that end its block."""
        first, last = self.tree.line(node), self.tree.last_line(node)
        for number in range(last + 1, len(self._texts) + 1):
            comment = self._comments.get(number)
            if comment is not None and node in self.tree.lineage(comment):
                last = number
            elif self.text(number).strip():
                break
        return range(first, last + 1)

    def is_removed(self, node: cst.CSTNode) -> bool:
        return self.tree.line(node) in self._removed

    def insert(self, before: int, *lines: str) -> None:
        self._inserted[before] += lines

    def remove(self, lines: range, *, in_block: bool = False) -> None:
        """Their comments stay: at the margin, or indented where the block around them stays."""
        for number in lines:
            text, comment = self._texts[number], self._comments.get(number)
            indent = text[: len(text) - len(text.lstrip())] if in_block else ""
            self._removed[number] = None if comment is None else indent + comment.value

    def rewrite(self, statement: cst.CSTNode, new: cst.CSTNode) -> None:
        """Replaces a statement by a whole line. Comments that this lacks stay, below it."""
        lines = self.tree.module.code_for_node(new).split("\n")[:-1]
        self.insert(self.tree.line(statement), *lines)
        self.remove(self.lines(statement))
        for number in self.lines(statement):
            comment = self._comments.get(number)
            if comment is not None and any(line.endswith(comment.value) for line in lines):
                self._removed[number] = None

    def replace(self, node: cst.Name | cst.Attribute, new: str) -> None:
        number, (start, end) = self.tree.line(node), self.tree.columns(node)
        text = self._texts[number]
        start, end = len(text) - start, len(text) - end
        if text[start:end] != self.tree.module.code_for_node(node.with_changes(lpar=(), rpar=())):
            raise FileFault("libcst does not keep this line's spacing. Format it first.", number)
        self._replaced[number].append((start, end, new))

    def dedent(self, lines: range, indent: str) -> None:
        self._dedented |= {number: indent for number in lines if number not in self._in_strings}

    def render(self) -> str:
        """Where removed lines leave two gaps side by side, the wider one stays."""
        groups = [list(group) for _, group in itertools.groupby(self._lines(), key=_is_gap)]
        for group in groups:
            if None in group:
                gaps = [list(gap) for kept, gap in itertools.groupby(group, key=bool) if kept]
                at_edge = group is groups[0] or group is groups[-1]
                widest = max([[], *gaps], key=len)
                group[:] = [] if at_edge else widest
        return "".join(line or "" for group in groups for line in group)

    def _lines(self) -> Iterator[str | None]:
        """None stands for a removed line."""
        for number, text in self._texts.items():
            end = self._ends[number]
            yield from (line + (end or self._ends[1]) for line in self._inserted[number])
            if number in self._removed:
                comment = self._removed[number]
                yield comment and comment + end
                continue
            for start, stop, new in sorted(self._replaced[number], reverse=True):
                text = text[:start] + new + text[stop:]
            if number in self._dedented:
                # Python counts the indentation from the last form feed.
                text = re.sub(rf"^(\s*\f|){re.escape(self._dedented[number])}", r"\1", text)
            yield text + end


def _is_gap(line: str | None) -> bool:
    return line is None or not line.strip(" \t\r\n")


Import = cst.Import | cst.ImportFrom


def add_marker_import(draft: Draft, name: str, first_wrapper: cst.ClassDef) -> None:
    """At the end of the group of imports that has Paddle's helpers, which is where it sorts."""
    tree = draft.tree
    earlier = [node for node in _imports(tree) if tree.order(node) < tree.order(first_wrapper)]
    line = "from pytest_opverify import op_case" + (f" as {name}" if name != "op_case" else "")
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
