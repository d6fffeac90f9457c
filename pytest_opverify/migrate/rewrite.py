"""Rewrites the text of one file according to its plan.

It edits line by line, so that every line that is not touched keeps its bytes.
"""

from __future__ import annotations

import inspect
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import libcst as cst

from pytest_opverify.migrate.files import FileFault, parse
from pytest_opverify.migrate.imports import HARNESS, OPTEST, WIDTH, rewrite_imports
from pytest_opverify.migrate.loops import clauses, op_literal, removal
from pytest_opverify.migrate.plan import (
    Conversion,
    Plan,
    Renaming,
    implies_its_dtypes,
    make_plan,
    rename_classes,
    unused,
)
from pytest_opverify.migrate.tree import Tree, statements

_ORIGINS = {"op_case": "pytest_opverify", "xpu_version": OPTEST, "add_subclasses": OPTEST}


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
    # libcst takes about a second for a long file, so it gets only those that may have a wrapper.
    has_wrapper = "create_test_class" in text or "XPUOpTestWrapper" in text
    result = _convert(text, borrowed) if has_wrapper else Result(text)
    try:
        new, left = rewrite_imports(result.text, borrowed, is_new=result.converted > 0)
        parse(new)
    except FileFault as fault:
        raise FileFault(f"it stays as it is, since the result would be broken ({fault})") from None
    notes = list(result.notes)
    for name in left:
        lines = enumerate(io.StringIO(text, newline=""), 1)
        pattern = re.compile(rf"(from|import)\b.*\b{name.partition('.')[0]}\b")
        line = next((number for number, code in lines if pattern.search(code)), 1)
        notes.append(Note(line, f"it still imports {name}, for what {OPTEST} does not have."))
    return Result(new, result.converted, result.left, tuple(sorted(notes)))


def _convert(text: str, borrowed: Mapping[str, Path]) -> Result:
    try:
        draft = Draft(text)
    except RecursionError:
        raise FileFault("libcst cannot parse it: an expression is too long or deep.") from None
    plan = make_plan(draft.tree, borrowed)
    renamed = rename_classes(draft.tree, plan)
    if plan.conversions:
        _remove_calls(draft, plan, borrowed)
        writer = _Writer(draft, plan, renamed)
        for conversion in plan.conversions:
            writer.convert(conversion)
        writer.add_imports()
        text = draft.render()
    return Result(text, len(plan.conversions), len(plan.left), _notes(draft.tree, plan, renamed))


def _notes(tree: Tree, plan: Plan, renamed: Mapping[cst.ClassDef, Renaming]) -> tuple[Note, ...]:
    notes = [
        Note(tree.line(node.name), f"{node.name.value} becomes {new.name}, {new.why}.")
        for node, new in renamed.items()
    ]
    for node, obstacle in plan.left.items():
        name = tree.code(node.name if isinstance(node, cst.ClassDef) else node)
        notes.append(Note(tree.line(obstacle.node), f"{name} is left as it is: {obstacle}"))
    return tuple(notes)


class _Writer:
    """Puts what is in a wrapper at module level, with the code that stands for its loop."""

    def __init__(self, draft: Draft, plan: Plan, renamed: Mapping[cst.ClassDef, Renaming]) -> None:
        self._draft, self._tree, self._plan, self._renamed = draft, draft.tree, plan, renamed
        self._taken = {node.value for node in self._tree.all(cst.Name)}
        self._indent, self._quote = self._tree.module.default_indent, "'"
        self._written = ""

    def convert(self, conversion: Conversion) -> None:
        draft, tree, contents = self._draft, self._tree, conversion.contents
        self._quote = conversion.op.quote[0]
        marked = [node for node in contents.classes if node not in self._plan.mixins]
        marker, skip = self._marker(conversion, marked), self._skip(conversion)
        _unwrap(draft, conversion)
        names = _rename(draft, conversion, self._renamed)
        for node in marked:
            # A skip is inherited.
            earlier = {other.name.value for other in marked[: marked.index(node)]}
            is_root = not any(tree.code(base.value) in earlier for base in node.bases)
            for call in filter(None, (marker, skip if is_root else None)):
                draft.insert(tree.line(node), *self._call(f"@{call[0]}", *call[1:]))
        if table := contents.table:
            name = self._new_name(conversion, "classes")
            draft.replace(table.name, name)
            draft.replace(table.params.params[0].name, "")
            if contents.uses_table:
                inherits = _derives_only_from(tree, table, marked)
                calls = [] if inherits else filter(None, (marker, skip))
                more = (f"{call[0]}({', '.join(call[1:])})" for call in calls)
                lines = self._call(
                    tree.spelling("add_subclasses"), "globals()", f"*{name}()", *more
                )
                # Where the loop was, since the function may need what is defined up to there.
                *_, loop = tree.lineage(conversion.registrations[-1].call)
                draft.append(loop, "", "", *lines)
        if conversion.lent:
            users = ", ".join(sorted({path.name for path in conversion.lent.values()}))
            lines = [f"{self._indent}{name} = {names.get(name, name)}" for name in conversion.lent]
            header = f"class {conversion.wrapper.name.value}:"
            draft.append(conversion.wrapper, "", "", f"# For {users}.", header, *lines)

    def _marker(self, conversion: Conversion, marked: list[cst.ClassDef]) -> list[str]:
        """The function and its arguments. Computed dtypes get a variable."""
        tree, coverage = self._tree, conversion.coverage
        op = repr(conversion.op.raw_value)
        marker = [tree.spelling("op_case"), op, "backends='paddle'", "places='xpu'"]
        implied = marked and all(implies_its_dtypes(tree, self._plan, node) for node in marked)
        if coverage.is_all_of_op and implied:
            return marker
        if coverage.is_literal:
            return [*marker, f"dtypes={coverage.dtypes}"]
        name = self._new_name(conversion, "dtypes")
        lines = [f"{name} = {coverage.dtypes}"]
        if len(lines[0]) > WIDTH and (parts := clauses(coverage.dtypes)):
            lines = [f"{name} = [", *(self._indent + part for part in parts), "]"]
        guards = (guard for found in conversion.registrations for guard in found.guards)
        comments = [comment for guard in guards for comment in self._draft.take_comments(guard)]
        above = self._draft.comments_above(conversion.wrapper)
        self._draft.insert(above, *comments, *self._styled(lines), "", "")
        return [*marker, f"dtypes={name}"]

    def _skip(self, conversion: Conversion) -> list[str]:
        skip = conversion.coverage.skip
        reason = "not for this XPU version" if "version" in skip.lower() else "not for this setup"
        return [f"{self._tree.spelling('unittest')}.skipIf", skip, repr(reason)] if skip else []

    def _new_name(self, conversion: Conversion, kind: str) -> str:
        name = unused(re.sub(r"\W", "_", f"{conversion.op.raw_value}_{kind}"), self._taken)
        self._taken.add(name)
        return name

    def _call(self, function: str, *arguments: str) -> list[str]:
        joined = ", ".join(arguments)
        if len(f"{function}({joined})") <= WIDTH:
            return self._styled([f"{function}({joined})"])
        parts = [joined] if len(joined) + 4 <= WIDTH else [f"{each}," for each in arguments]
        return self._styled([f"{function}(", *(self._indent + part for part in parts), ")"])

    def _styled(self, lines: list[str]) -> list[str]:
        """With the file's quotes, where swapping them cannot change a string."""
        self._written += " ".join(["", *lines])
        return [line if '"' in line else line.replace("'", self._quote) for line in lines]

    def add_imports(self) -> None:
        """Above the first import of the harness, into which `rewrite_imports` merges them."""
        tree, first = self._tree, self._tree.line(self._plan.conversions[0].wrapper)
        nodes = (*tree.all(cst.Import), *tree.all(cst.ImportFrom))
        earlier = [node for node in nodes if tree.stands_alone(node) and tree.line(node) < first]
        lines = []
        for name in ("unittest", *_ORIGINS):
            own = tree.spelling(name)
            if re.search(rf"\b{own}[.(]", self._written) and not {*tree.bound[own]} & {*earlier}:
                origin = f"from {_ORIGINS[name]} " if name in _ORIGINS else ""
                line = f"{origin}import {name}"
                lines.append(line if own == name else f"{line} as {own}")
        harness = [tree.line(n) for n in earlier if re.search(rf"\b{HARNESS}\b", tree.code(n))]
        if harness:
            self._draft.insert(min(harness), *lines)
        elif lines:
            above = self._draft.comments_above(self._plan.conversions[0].wrapper)
            self._draft.insert(above, *lines, "", "", first=True)


def _derives_only_from(tree: Tree, table: cst.FunctionDef, marked: list[cst.ClassDef]) -> bool:
    """Whether the base class that `dynamic_create_class` returns surely has the marker."""
    code, names = tree.code(table), {f"self.{node.name.value}" for node in marked}
    for returned in re.findall(r"\breturn\b[ (]*([\w.]*)", code):
        values = re.findall(rf"\b{re.escape(returned)} *= *(.*)", code) or [returned]
        if not names.issuperset(values):
            return False
    return True


def _unwrap(draft: Draft, conversion: Conversion) -> None:
    tree, wrapper, contents = draft.tree, conversion.wrapper, conversion.contents
    kept = sorted(filter(None, (*contents.classes, contents.table)), key=tree.line)
    indent = getattr(wrapper.body, "indent", None) or tree.module.default_indent
    draft.dedent(draft.lines(wrapper), indent)
    draft.remove(range(tree.line(wrapper), tree.line(kept[0])))
    for statement in statements(wrapper.body):
        if statement not in kept:
            draft.remove(draft.lines(statement))
    for docstring in contents.docstrings:
        lines = inspect.cleandoc(docstring.raw_value).strip().splitlines()
        draft.insert(tree.line(docstring), *(f"# {line}".rstrip() for line in lines))
    # Classes stand one blank line apart in a class, and two in a module.
    for node in kept[1:]:
        above = range(tree.line(node) - len(node.leading_lines), tree.line(node))
        blank = [number for number in above if not draft.text(number).strip()]
        if blank and blank[0] + 1 not in blank:
            draft.insert(blank[0], "")


def _rename(
    draft: Draft, conversion: Conversion, renamed: Mapping[cst.ClassDef, Renaming]
) -> dict[str, str]:
    """Gives the new name for each old one."""
    tree, classes = draft.tree, conversion.contents.classes
    names = {node.name.value: renamed[node].name for node in classes if node in renamed}
    for node in filter(renamed.__contains__, classes):
        draft.replace(node.name, renamed[node].name)
    for scope in {tree.scope(node) for node in classes}:
        for access in scope.accesses:
            is_inner = any(found.scope is scope for found in access.referents)
            if is_inner and isinstance(access.node, cst.Name) and access.node.value in names:
                draft.replace(access.node, names[access.node.value])
    for reference in conversion.references:
        new = names.get(reference.attr.value, reference.attr.value)
        if new == "op_name" and (op := op_literal(conversion.contents.op_name)):
            # Inside an f-string it needs the other quotes.
            outer = [n.end for n in tree.lineage(reference) if isinstance(n, cst.FormattedString)]
            new = f'"{op.raw_value}"' if "'" in outer else repr(op.raw_value) if outer else op.value
        draft.replace(reference, new)
    return names


def _remove_calls(draft: Draft, plan: Plan, borrowed: Mapping[str, Path]) -> None:
    """With the loops, conditions and variables that served only them."""
    tree = draft.tree
    registrations = [found for each in plan.conversions for found in each.registrations]
    gone: set[cst.CSTNode] = {tree.parent(found.call) for found in registrations}
    variables = {variable for found in registrations for variable in found.followed}
    # A string may be an entry of `__all__`.
    named = {text.raw_value for text in tree.all(cst.SimpleString)} | borrowed.keys()

    def is_gone(node: cst.CSTNode) -> bool:
        return not gone.isdisjoint(tree.lineage(node))

    def is_idle(node: cst.CSTNode) -> bool:
        if isinstance(node, (cst.For, cst.If)):
            return all(is_idle(part) for block in _blocks(node) for part in statements(block))
        return node in gone or isinstance(node, (cst.Pass, cst.Continue))

    count = 0
    while count < (count := len(gone)):
        outer = {around for node in gone for around in tree.lineage(node)}
        # An `elif` can go only with its `if`.
        gone |= {n for n in outer if is_idle(n) and not isinstance(tree.parent(n), cst.If)}
        for variable in variables:
            uses = [use for use in tree.uses(variable.value, variable) if not is_gone(use)]
            changes = [removal(tree, use) for use in uses]
            if all(changes) and variable.value not in named:
                gone.update(statement for statement, _ in filter(None, changes))
                gone.update(filter(None, [tree.assignment(variable)]))
    for node in gone:
        if not is_gone(tree.parent(node)):
            draft.remove(draft.lines(node), in_block=True)
    compounds: list[cst.For | cst.If] = [*tree.all(cst.For), *tree.all(cst.If)]
    for node in compounds:
        for block in () if is_gone(node) else _blocks(node):
            if gone.issuperset(parts := statements(block)):
                draft.empty(parts[0])


def _blocks(node: cst.For | cst.If) -> Iterable[cst.BaseSuite]:
    yield node.body
    if node.orelse:
        yield from _blocks(node.orelse) if isinstance(node.orelse, cst.If) else [node.orelse.body]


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
        self._appended: dict[int, list[str]] = defaultdict(list)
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

    def comments_above(self, node: cst.CSTNode) -> int:
        """The first line of the comments that touch a node from above, or else its own."""
        number = self.tree.line(node)
        while number - 1 in self._comments and self.text(number - 1).lstrip().startswith("#"):
            number -= 1
        return number

    def insert(self, before: int, *lines: str, first: bool = False) -> None:
        at = 0 if first else len(self._inserted[before])
        self._inserted[before][at:at] = lines

    def append(self, after: cst.CSTNode, *lines: str) -> None:
        self._appended[self.lines(after)[-1]] += lines

    def remove(self, lines: range, *, in_block: bool = False) -> None:
        """Their comments stay: at the margin, or as far in as the block around them."""
        indent = re.split(r"\S", self._texts[lines[0]])[0] if in_block else ""
        for number in lines:
            comment = self._comments.get(number)
            self._removed[number] = None if comment is None else indent + comment.value

    def empty(self, statement: cst.CSTNode) -> None:
        """Puts `pass` for the first statement of a block that has lost them all."""
        number = self.tree.line(statement)
        text = self._texts[number]
        self._inserted[number] = [text[: len(text) - self.tree.columns(statement)[0]] + "pass"]

    def take_comments(self, node: cst.CSTNode) -> Iterator[str]:
        """Those that a removed statement would leave behind."""
        for number in range(self.comments_above(node), self.lines(node).stop):
            if comment := self._removed.get(number):
                self._removed[number] = None
                yield comment.lstrip()

    def replace(self, node: cst.Name | cst.Attribute, new: str) -> None:
        number, (start, end) = self.tree.line(node), self.tree.columns(node)
        text = self._texts[number]
        start, end = len(text) - start, len(text) - end
        if text[start:end] != self.tree.code(node.with_changes(lpar=(), rpar=())):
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
            newline = end or self._ends[1]
            yield from (line + newline for line in self._inserted[number])
            for start, stop, new in sorted(self._replaced[number], reverse=True):
                text = text[:start] + new + text[stop:]
            if number in self._dedented:
                # Python counts the indentation from the last form feed.
                text = re.sub(rf"^(\s*\f|){re.escape(self._dedented[number])}", r"\1", text)
            kept = self._removed.get(number, text)
            yield None if kept is None else kept + (newline if self._appended[number] else end)
            yield from (line + newline for line in self._appended[number])


def _is_gap(line: str | None) -> bool:
    return line is None or not line.strip(" \t\r\n")
