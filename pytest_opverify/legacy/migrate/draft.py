"""Edits a file line by line, so that every line that is not touched keeps its bytes."""

from __future__ import annotations

import io
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

import libcst as cst

from pytest_opverify.legacy.migrate.files import FileFault
from pytest_opverify.legacy.migrate.tree import Tree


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
            indent = text[: len(text) - len(text.lstrip())] * in_block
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
