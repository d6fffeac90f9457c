"""Reads for which dtypes, and under which conditions, a file calls `create_test_class`.

The loops and conditions are never evaluated or interpreted. They are gathered as code: what a call
loops over, and each test that must hold for it to be reached. That code then moves up to the
wrapper's place, so a variable that is assigned further down is replaced by its value.
"""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import libcst as cst

from pytest_opverify.migrate.tree import Obstacle, Tree, statements

_PARAMETERS = (
    *("func_globals", "test_class", "test_type", "test_grad"),
    *("ignore_device_version", "test_device_version"),
)
_READERS = ("len", "print", "list", "tuple", "set", "sorted")
_OPPOSITES = [(ast.Eq, ast.NotEq), (ast.In, ast.NotIn), (ast.Is, ast.IsNot)]
_OPPOSITE = {one: other for pair in _OPPOSITES for one, other in (pair, pair[::-1])}


@dataclass(frozen=True)
class Registration:
    """One call."""

    call: cst.Call
    source: str
    """The code of the list that its dtypes come from."""
    variable: str
    filters: tuple[str, ...]
    """Tests of `variable`."""
    conditions: tuple[str, ...]
    """Tests that are the same for every dtype."""
    guards: tuple[cst.If, ...]
    followed: tuple[cst.Name, ...]
    """The variables whose values were taken."""
    op: cst.SimpleString | None
    """The operator whose supported dtypes `source` starts from."""
    is_all_of_op: bool


def registered(tree: Tree) -> dict[cst.BaseExpression, cst.Call]:
    """Each call of `create_test_class`, by the expression that names its wrapper."""
    calls = (call for call in tree.all(cst.Call) if tree.helper(call.func) == "create_test_class")
    return {_arguments(call, *_PARAMETERS).get("test_class", call): call for call in calls}


def _arguments(call: cst.Call, *parameters: str) -> dict[str, cst.BaseExpression]:
    """By the parameter's name. Unpacked and surplus ones go under "*"."""
    names = iter(parameters)
    return {
        "*" if arg.star else arg.keyword.value if arg.keyword else next(names, "*"): arg.value
        for arg in call.args
    }


def read_registration(tree: Tree, call: cst.Call, wrapper: cst.ClassDef) -> Registration:
    given = _arguments(call, *_PARAMETERS)
    namespace = tree.code(given.get("func_globals", call))
    if namespace != "globals()" or "test_type" not in given or given.keys() - set(_PARAMETERS):
        raise Obstacle(
            call,
            "its call has other arguments. Write create_test_class(globals(), wrapper, dtype).",
        )
    loop = _loop_of(tree, call, given["test_type"])
    mover = _Mover(tree, wrapper, loop)
    dtypes = loop.iter if loop else given["test_type"]
    source = tidy(mover.code(dtypes) if loop else f"[{mover.code(dtypes)}]")
    # The call that a plain loop follows is the outermost, and so the last one to be left.
    op, whole = mover.supported[-1] if mover.supported else (None, None)
    guards = dict(_guards(tree, call))
    tests = [
        tidy(mover.code(guard.test)) if holds else negated(mover.code(guard.test))
        for guard, holds in guards.items()
    ]
    version = f"{tree.spelling('xpu_version')}()"
    for name, relation in (("ignore_device_version", "not in"), ("test_device_version", "in")):
        versions = tidy(mover.code(given[name])) if name in given else "[]"
        if versions not in ("[]", "()"):
            # An empty `test_device_version` means every version.
            unless = "" if relation != "in" or _listed(versions) else f"not ({versions}) or "
            tests.append(tidy(f"{unless}{version} {relation} ({versions})"))
    variable = tree.code(loop.target) if loop else "dtype"
    filters = tuple(test for test in tests if loop and re.search(rf"\b{variable}\b", test))
    conditions = tuple(test for test in tests if test not in filters)
    followed, is_all = tuple(mover.followed), source == whole
    return Registration(
        call, source, variable, filters, conditions, tuple(guards), followed, op, is_all
    )


def _loop_of(tree: Tree, call: cst.Call, dtype: cst.BaseExpression) -> cst.For | None:
    statement, line, *outer = list(tree.lineage(call))[1:]
    loops = [node for node in outer if isinstance(node, cst.For)]
    if not (
        isinstance(statement, cst.Expr)
        and len(statements(line)) == 1
        and all(isinstance(node, (cst.For, cst.If, cst.Else, cst.BaseSuite)) for node in outer)
        and len(loops) < 2
        and not any(loop.orelse for loop in loops)
    ):
        raise Obstacle(
            call,
            "its call is in more than one loop and conditions. Give the call a line of its own, "
            "outside any function, try or second loop.",
        )
    for loop in loops:
        if not isinstance(dtype, cst.Name) or tree.bindings(dtype) != [loop.target]:
            raise Obstacle(call, "its dtype is not the loop's variable. Pass the variable itself.")
        for jump in (*tree.all(cst.Break), *tree.all(cst.Continue)):
            around = tree.lineage(jump)
            if loop in around and not any(map(_skips(loop).__contains__, tree.lineage(jump))):
                raise Obstacle(jump, "its loop jumps here. Use only `if ...: continue` in it.")
        for use in tree.uses(dtype.value, loop.target):
            if loop not in tree.lineage(use):
                raise Obstacle(
                    use,
                    f"{use.value}, the variable of its loop, is used outside the loop. In a test, "
                    "use self.in_type_str.",
                )
    return loops[0] if loops else None


def _skips(loop: cst.For) -> list[cst.If]:
    """Each `if ...: continue` of the loop."""
    return [
        node
        for node in statements(loop.body)
        if isinstance(node, cst.If)
        and not node.orelse
        and [type(statement) for statement in statements(node.body)] == [cst.Continue]
    ]


def _guards(tree: Tree, call: cst.Call) -> Iterator[tuple[cst.If, bool]]:
    """From the outside in, each with the value that its test must have."""
    lineage = list(tree.lineage(call))
    for node in reversed(lineage):
        if isinstance(node, cst.If):
            yield node, node.body in lineage
        elif isinstance(node, cst.For):
            yield from ((skip, False) for skip in _skips(node) if tree.line(skip) < tree.line(call))


class _Mover(cst.CSTTransformer):
    """Gives code that has, at the wrapper's place, the value that an expression has at its own."""

    def __init__(self, tree: Tree, wrapper: cst.ClassDef, loop: cst.For | None) -> None:
        self.tree, self.start, self.loop = tree, tree.line(wrapper), loop
        self.followed: list[cst.Name] = []
        self.supported: list[tuple[cst.SimpleString, str]] = []
        """The operator and the code of each `get_xpu_op_support_types` for the first device."""

    def code(self, node: cst.BaseExpression) -> str:
        moved = node.visit(self)
        assert isinstance(moved, cst.CSTNode)
        return self.tree.code(moved)

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        given = _arguments(updated_node, "op_name", "dev_id")
        if (
            self.tree.helper(original_node.func) == "get_xpu_op_support_types"
            and self.tree.code(given.get("dev_id", cst.Integer("0"))) == "0"
            and (op := op_literal(given.get("op_name")))
        ):
            self.supported.append((op, tidy(self.tree.code(updated_node))))
        return updated_node

    def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.BaseExpression:
        tree, use = self.tree, original_node
        bindings = tree.bindings(use)
        if self.loop and bindings == [self.loop.target]:
            return use
        if len(bindings) == 1 and isinstance(binding := bindings[0], cst.Name):
            value = getattr(tree.assignment(binding), "value", None)
            is_plain = op_literal(value) or tree.helper(getattr(value, "func", None))
            is_late = tree.line(binding) >= self.start
            changes = [removal(tree, other) for other in self._changes(use, tree.line(binding))]
            if value and (is_plain or is_late) and all(changes):
                self.followed.append(binding)
                code = self.code(value)
                if dropped := [name for _, name in filter(None, changes)]:
                    code = f"[dtype for dtype in ({code}) if dtype not in {dropped}]"
                return cst.parse_expression(f"({code})")
        if any(isinstance(binding, cst.Name) for binding in bindings):
            for change in self._changes(use, self.start):
                raise Obstacle(
                    change, f"{use.value} may be changed here. Compute it above the wrapper."
                )
        for binding in bindings:
            if tree.line(binding) >= self.start:
                raise Obstacle(
                    binding, f"its call needs {use.value}, which is set here. Move this above it."
                )
        return use

    def _changes(self, use: cst.Name, since: int) -> list[cst.Name]:
        tree = self.tree
        until = tree.last_line(self.loop if self.loop in list(tree.lineage(use)) else use)
        return [
            other
            for other in tree.used[use.value]
            if since < tree.line(other) <= until
            and other is not use
            and not _only_reads(tree, other)
            # A test's methods run only after the whole module has.
            and not (tree.in_function(other) and tree.within(other, cst.ClassDef))
        ]


def removal(tree: Tree, use: cst.Name) -> tuple[cst.CSTNode, str] | None:
    """The statement and the dtype, where a use is part of `types.remove("int8")`."""
    *_, statement = tree.lineage(use)
    if not tree.within(use, cst.ClassDef, cst.FunctionDef):
        code = ast.unparse(ast.parse(tree.code(statement)))
        pattern = rf"(?:if '(\w+)' in {use.value}:\s+)?{use.value}\.remove\('(\w+)'\)"
        if (found := re.fullmatch(pattern, code)) and found[1] in (None, found[2]):
            return statement, found[2]
    return None


def _only_reads(tree: Tree, use: cst.Name) -> bool:
    parent = tree.parent(use)
    match tree.parent(parent):
        case cst.Call(func=function) if isinstance(parent, cst.Arg):
            return tree.code(function) in _READERS or bool(tree.helper(function))
    readers = (cst.For, cst.CompFor, cst.If, cst.Assert, cst.Comparison, cst.ComparisonTarget)
    return isinstance(parent, (*readers, cst.BinaryOperation, cst.UnaryOperation))


def op_literal(node: cst.CSTNode | None) -> cst.SimpleString | None:
    if isinstance(node, cst.SimpleString) and re.fullmatch(r"[\w.:-]+", node.raw_value):
        return node
    return None


@dataclass(frozen=True)
class Coverage:
    """What all the calls for one wrapper add up to."""

    dtypes: str
    is_literal: bool
    is_all_of_op: bool
    skip: str
    """The condition under which no class is made, if there is one."""


def coverage(registrations: Sequence[Registration], may_skip: bool) -> Coverage:
    """Without `may_skip`, or where the calls differ in them, the conditions empty the dtypes."""
    kept: list[Registration] = []
    for found in sorted(registrations, key=lambda each: len(each.filters + each.conditions)):
        tests = {*found.filters, *found.conditions}
        if not any(k.source == found.source and {*k.filters, *k.conditions} <= tests for k in kept):
            kept.append(found)
    if not may_skip or len({found.conditions for found in kept}) > 1:
        kept = [
            dataclasses.replace(found, filters=found.conditions + found.filters, conditions=())
            for found in kept
        ]
    lists = [
        f"[{each.variable} for {each.variable} in ({each.source}) if {_all(each.filters)}]"
        if each.filters
        else each.source
        for each in kept
    ]
    items = dict.fromkeys(item for code in lists for item in _listed(code) or [f"*({code})"])
    is_literal = all(re.fullmatch(r"'\w+'", item) for item in items)
    return Coverage(
        tidy(f"[{', '.join(items)}]" if is_literal or len(lists) > 1 else lists[0]),
        is_literal,
        len(kept) == 1 and kept[0].is_all_of_op and not kept[0].filters,
        negated(_all(kept[0].conditions)) if kept[0].conditions else "",
    )


def _all(tests: Sequence[str]) -> str:
    return " and ".join(f"({test})" for test in tests)


def _parsed(code: str) -> ast.expr:
    return ast.parse(f"({code}\n)", mode="eval").body


def _listed(code: str) -> list[str]:
    return [ast.unparse(item) for item in getattr(_parsed(code), "elts", ())]


def clauses(code: str) -> list[str]:
    """Those of a list comprehension, each of which may stand on a line."""
    match _parsed(code):
        case ast.ListComp(elt=item, generators=[each]):
            loop = ast.comprehension(each.target, each.iter, [], 0)
            tests = (ast.unparse(ast.BoolOp(ast.And(), [test])) for test in each.ifs)
            return [ast.unparse(item), ast.unparse(loop).strip(), *(f"if {t}" for t in tests)]
    return []


def tidy(code: str) -> str:
    """On one line, and without needless brackets."""
    return ast.unparse(_parsed(code))


def negated(code: str) -> str:
    match node := _parsed(code):
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return ast.unparse(operand)
        case ast.Compare(left=left, ops=[op], comparators=right) if type(op) in _OPPOSITE:
            return ast.unparse(ast.Compare(left, [_OPPOSITE[type(op)]()], right))
    return ast.unparse(ast.UnaryOp(ast.Not(), node))
