"""Reads a call of `create_test_class`: for which operator or dtypes it makes its classes."""

from __future__ import annotations

import re
from dataclasses import dataclass

import libcst as cst

from pytest_opverify.legacy.migrate.tree import Obstacle, Tree, arguments, statements

# The names that Paddle's helper accepts.
DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
)
_VERSION_FILTERS = ("ignore_device_version", "test_device_version")
_PARAMETERS = ("func_globals", "test_class", "test_type", "test_grad", *_VERSION_FILTERS)
_READERS = ("len", "print", "list", "tuple", "set", "sorted")
_PLAIN_LIST = "Loop over get_xpu_op_support_types('name') itself, or over a list of dtype names."


@dataclass(frozen=True)
class Registration:
    """One call. It has either the operator whose dtypes it takes, or the dtypes themselves."""

    call: cst.Call
    op: cst.SimpleString | None
    dtypes: tuple[str, ...]
    loop: cst.For | None = None
    variable: cst.Name | None = None


def registered(tree: Tree) -> dict[cst.BaseExpression, cst.Call]:
    """Each call of `create_test_class`, by the expression that names its wrapper."""
    calls = filter(lambda call: _creates_classes(tree, call), tree.all(cst.Call))
    return {arguments(call, *_PARAMETERS).get("test_class", call): call for call in calls}


def _creates_classes(tree: Tree, node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Call) and tree.helper(node.func) == "create_test_class"


def read_registration(tree: Tree, call: cst.Call) -> Registration:
    dtype = _read_arguments(call)
    statement = tree.parent(call)
    *_, loop = tree.lineage(call)
    if isinstance(statement, cst.Expr) and tree.stands_alone(statement):
        return Registration(call, None, (_dtype(dtype),))
    if not isinstance(loop, cst.For):
        raise Obstacle(
            call,
            "it is registered under a condition, in a function or among other statements. Move "
            "the call to module level, and put any condition in a skip on the classes.",
        )
    _check_loop(tree, loop, call, dtype)
    variable, dtypes = _follow(tree, loop.iter)
    if variable is not None:
        _check_unchanged(tree, variable, loop)
    if isinstance(dtypes, (cst.List, cst.Tuple, cst.Set)) and dtypes.elements:
        names = tuple(_dtype(element.value) for element in dtypes.elements)
        return Registration(call, None, names, loop, variable)
    return Registration(call, _supported_op(tree, dtypes), (), loop, variable)


def _read_arguments(call: cst.Call) -> cst.BaseExpression:
    """Gives the dtype's argument."""
    given = arguments(call, *_PARAMETERS)
    for name in _VERSION_FILTERS:
        match given.get(name):
            case None | cst.List(elements=[]) | cst.Tuple(elements=[]):
                continue
        raise Obstacle(
            call, f"{name} limits it to some XPU versions. Replace that by a skip on the classes."
        )
    match given.get("func_globals"):
        case cst.Call(func=cst.Name(value="globals"), args=[]):
            if "test_type" in given and given.keys() <= set(_PARAMETERS):
                return given["test_type"]
    raise Obstacle(
        call, "its call has other arguments. Write create_test_class(globals(), wrapper, dtype)."
    )


def _check_loop(tree: Tree, loop: cst.For, call: cst.Call, dtype: cst.BaseExpression) -> None:
    body = statements(loop.body)
    calls = [s.value for s in body if isinstance(s, cst.Expr) and _creates_classes(tree, s.value)]
    shares_a_line = len({tree.line(statement) for statement in body}) < len(body)
    if call not in calls or len(calls) < len(body) or shares_a_line or loop.orelse:
        raise Obstacle(
            loop,
            "its loop does more than call create_test_class. Leave only the calls in it, one to "
            "a line, and put any condition in a skip on the classes.",
        )
    if not (isinstance(dtype, cst.Name) and dtype.deep_equals(loop.target)):
        raise Obstacle(call, "its dtype is not the loop's variable. Pass the variable itself.")
    for use in tree.uses(dtype.value, loop.target):
        if loop not in tree.lineage(use):
            raise Obstacle(
                use,
                f"{use.value}, the variable of its loop, is used outside the loop. In a test, "
                "use self.in_type_str.",
            )


def _follow(tree: Tree, value: cst.BaseExpression) -> tuple[cst.Name | None, cst.BaseExpression]:
    """From a variable to its one binding and value. Anything else is its own value."""
    if isinstance(value, cst.Name):
        match tree.bindings(value):
            case [cst.Name() as binding] if statement := tree.assignment(binding):
                return binding, statement.value or value
    return None, value


def _check_unchanged(tree: Tree, variable: cst.Name, loop: cst.For) -> None:
    for use in tree.uses(variable.value, variable):
        *_, statement = tree.lineage(use)
        # A test's methods run only after the whole module has.
        in_method = isinstance(statement, cst.ClassDef) and tree.in_function(use)
        if tree.order(use) < tree.order(loop) and not in_method and not _only_reads(tree, use):
            raise Obstacle(use, f"{use.value} may be changed before its loop. {_PLAIN_LIST}")


def _only_reads(tree: Tree, use: cst.Name) -> bool:
    parent = tree.parent(use)
    match tree.parent(parent):
        case cst.Call(func=cst.Name(value=function)) if isinstance(parent, cst.Arg):
            return function in _READERS
    return isinstance(
        parent,
        (cst.For, cst.CompFor, cst.ComparisonTarget, cst.If, cst.Assert, cst.BinaryOperation),
    )


def _supported_op(tree: Tree, dtypes: cst.BaseExpression) -> cst.SimpleString:
    if isinstance(dtypes, cst.Call) and tree.helper(dtypes.func) == "get_xpu_op_support_types":
        given = arguments(dtypes, "op_name", "dev_id")
        device = given.pop("dev_id", cst.Integer("0"))
        if given.keys() == {"op_name"} and device.deep_equals(cst.Integer("0")):
            _, op = _follow(tree, given["op_name"])
            if name := op_literal(op):
                return name
    raise Obstacle(dtypes, f"its dtypes are filtered or computed. {_PLAIN_LIST}")


def op_literal(node: cst.CSTNode | None) -> cst.SimpleString | None:
    if isinstance(node, cst.SimpleString) and re.fullmatch(r"[\w.:-]+", node.raw_value):
        return node
    return None


def _dtype(node: cst.BaseExpression) -> str:
    if isinstance(node, cst.SimpleString) and node.raw_value in DTYPES:
        return node.raw_value
    raise Obstacle(node, "a dtype is not given by its name. Write it out, as in 'float32'.")
