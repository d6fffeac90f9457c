"""Imports run one way. docs/development.md states these rules."""

import ast
import graphlib
from pathlib import Path
from typing import NamedTuple

import pytest

PACKAGE = Path(__file__).parent.parent / "pytest_opverify"

# A part may import those of the rows above its own.
LAYERS = [
    ("core", "_compat"),
    ("checks", "backends"),
    ("assertion", "op", "report", "hookspecs", "migrate"),
    ("plugin",),
    ("known_failures", "legacy", "replay"),
    ("startup",),
    ("__init__",),
    ("catalog", "contract", "optest"),
    ("__main__",),
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
FRAMEWORKS = {
    "paddle": "paddle",
    "torch": "torch",
    "jax": "jax",
    "onnx": "onnxruntime",
    "onnxruntime": "onnxruntime",
    "cupy": "numpy",
    "dpnp": "numpy",
}


class Import(NamedTuple):
    module: str
    target: str
    kind: str
    is_ours: bool


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


TREES = {name_of(path): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}


def imports_in(module, node, kind="top"):
    if isinstance(node, ast.Import):
        yield from (to(module, alias.name, kind) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, f"{module} has a relative import"
        yield from (to(module, f"{node.module}.{alias.name}", kind) for alias in node.names)
    for child in ast.iter_child_nodes(node):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            yield from imports_in(module, child, "types" if child in node.body else kind)
        else:
            is_function = isinstance(node, ast.FunctionDef) and kind == "top"
            yield from imports_in(module, child, "lazy" if is_function else kind)


def to(module, dotted, kind):
    package, _, name = dotted.partition(".")
    if package != PACKAGE.name:
        return Import(module, package, kind, False)
    while name and name not in TREES:
        name = name.rpartition(".")[0]
    return Import(module, name or "__init__", kind, True)


IMPORTS = {found for module, tree in TREES.items() for found in imports_in(module, tree)}


def part(module):
    return module.partition(".")[0]


def test_each_part_imports_only_lower_ones():
    assert {part(module) for module in TREES} == set(LEVEL)
    upward = {
        (module, target, kind)
        for module, target, kind, is_ours in IMPORTS
        if is_ours and part(module) != part(target) and LEVEL[part(target)] >= LEVEL[part(module)]
    }
    assert upward == set()


def test_no_imports_form_a_circle():
    """Those inside functions and those for type checking count too."""
    assert {found.kind for found in IMPORTS} == {"top", "lazy", "types"}
    graph = {module: set() for module in TREES}
    for module, target, _, is_ours in IMPORTS:
        if is_ours and target != module:
            graph[module].add(target)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def private_attributes(tree):
    """Those that it reads from other objects than `self`, also through `getattr`."""
    for node in ast.walk(tree):
        name = ""
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            name = node.attr
        elif isinstance(node, ast.keyword):
            name = node.arg or ""
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            name = str(getattr(node.args[1], "value", ""))
        if name.startswith("_") and not name.startswith("__"):
            yield name


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield node.attr


def test_private_names_of_pytest_and_xdist_have_one_file_each():
    assert {found.module for found in IMPORTS if found.target == "_pytest"} == {"_compat"}
    ours = {name for tree in TREES.values() for name in defined_in(tree)}
    documented = {"_exit", "_getframe"}  # of `os` and `sys`
    users = {
        module
        for module, tree in TREES.items()
        if part(module) in ("plugin", "known_failures", "startup", "contract", "_compat")
        and set(private_attributes(tree)) - ours - documented
    }
    assert users == {"_compat", "plugin.workers.xdist"}


def test_the_built_in_backends_use_nothing_that_a_vendors_cannot(root):
    manual = (root / "docs/backends.md").read_text("utf-8")
    classes = {n.name: n for n in TREES["core.backend"].body if isinstance(n, ast.ClassDef)}
    for member in classes["Backend"].body[1:]:
        for name in [member.name] if isinstance(member, ast.FunctionDef) else defined_in(member):
            assert not name.startswith("_") and f"`{name}" in manual, name
    hidden = {*defined_in(classes["Place"]), *defined_in(TREES["core.scope"])}
    built_in = tuple(f"backends.{name}" for name in FRAMEWORKS.values())
    for module in (module for module in TREES if module.startswith(built_in)):
        assert not hidden.intersection(private_attributes(TREES[module])), module
        assert not {i.target for i in IMPORTS if i.module == module} & {"core.run", "core.current"}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_only_its_backend_imports_a_framework(framework):
    backend = FRAMEWORKS[framework]
    allowed = (
        f"backends.{backend}",
        f"catalog.tables.{backend}",
        *["legacy"] * (backend == "paddle"),
        *["replay.opinfo"] * (backend == "torch"),
    )
    users = {i.module for i in IMPORTS if not i.is_ours and i.target == framework}
    assert {module for module in users if not module.startswith(allowed)} == set()


def test_the_lower_parts_do_not_know_pytest():
    users = {i.module for i in IMPORTS if i.target in ("pytest", "_pytest", "pluggy", "xdist")}
    lower = {module for module in users if LEVEL[part(module)] < LEVEL["plugin"]}
    assert lower == {"hookspecs", "_compat"}


def test_only_the_backends_tell_backends_apart_by_name():
    names = set(FRAMEWORKS.values()) - {"numpy"}
    found = {
        f"{module}:{node.lineno}"
        for module, tree in TREES.items()
        if part(module) not in ("backends", "legacy")
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare)
        for leaf in ast.walk(node)
        if isinstance(leaf, ast.Constant) and leaf.value in names
    }
    assert found == set()


def test_one_function_gives_a_case_its_verdict():
    """Elsewhere the word is only compared with, or names the state of a kernel in the coverage."""

    def callers(is_sought):
        return {
            f"{module}:{function.name}"
            for module, tree in TREES.items()
            for function in ast.walk(tree)
            if isinstance(function, ast.FunctionDef) and any(map(is_sought, ast.walk(function)))
        }

    def is_the_word(node):
        if isinstance(node, ast.IfExp):
            return is_the_word(node.body) or is_the_word(node.orelse)
        if isinstance(node, ast.Tuple):
            return any(map(is_the_word, node.elts))
        return isinstance(node, ast.Constant) and node.value == "verified"

    def hands_on_the_word(node):
        if isinstance(node, ast.Call):
            return any(map(is_the_word, [*node.args, *(k.value for k in node.keywords)]))
        return isinstance(node, (ast.Assign, ast.Return)) and is_the_word(node.value)

    found = {name for name in callers(hands_on_the_word) if not name.startswith("report.")}
    assert found == {"core.run:outcome"}
