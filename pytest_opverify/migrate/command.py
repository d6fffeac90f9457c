"""The command line of `python -m pytest_opverify migrate`."""

from __future__ import annotations

import argparse
import importlib.util
import re
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_opverify.core.errors import counted
from pytest_opverify.core.files import write_output
from pytest_opverify.migrate import files
from pytest_opverify.migrate.files import FileFault, Source, borrowed_names, imported_names
from pytest_opverify.migrate.imports import MODULES, OPTEST, XPU_MODULES


def run(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("libcst") is None:
        _say('migrate needs libcst. Install it with: pip install "pytest-opverify[migrate]"')
        return 1
    totals: Counter[str] = Counter()

    def fail(path: Path, fault: FileFault) -> None:
        _say(f"{path}{f':{fault.line}' if fault.line else ''}: error: {fault}")
        totals["failed"] += 1

    sources, imports = [], {}
    for path in files.find(options.paths, fail):
        try:
            source = files.read(path)
            imports[path] = imported_names(files.parse(source.text))
            sources.append(source)
        except FileFault as fault:
            fail(path, fault)
    borrowed = borrowed_names(imports)
    for source in _xpu_tests(sources):
        try:
            totals.update(_migrate(source, borrowed.get(source.path, {}), options.write))
        except FileFault as fault:
            fail(source.path, fault)
    _say(_total(totals, len(sources), options.write))
    return 1 if totals["failed"] else 0


def _xpu_tests(sources: list[Source]) -> list[Source]:
    """The files of each folder in which one uses the XPU harness, without the harness itself."""
    tests = [source for source in sources if source.path.stem not in MODULES]
    uses = re.compile(rf"\b({'|'.join((*XPU_MODULES, OPTEST))})\b")
    folders = {source.path.resolve().parent for source in tests if uses.search(source.text)}
    return [source for source in tests if source.path.resolve().parent in folders]


def add_command(commands: Any) -> None:
    migrate = commands.add_parser(
        "migrate",
        help="turn Paddle's create_test_class loops into marked classes",
        description="Turn Paddle's wrapper classes and create_test_class loops into classes "
        "marked with @op_case, and import the harness from pytest_opverify.optest. Prints a "
        "diff, and names what it leaves as it is.",
    )
    migrate.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a file, or a folder to search for *.py"
    )
    migrate.add_argument(
        "--write", action="store_true", help="change the files, and name them in place of the diff"
    )
    migrate.set_defaults(run=run)


def _migrate(source: Source, borrowed: Mapping[str, Path], write: bool) -> dict[str, int]:
    # It imports libcst, which is an optional extra.
    from pytest_opverify.migrate.rewrite import migrate

    result = migrate(source.text, borrowed)
    for note in result.notes:
        _say(f"{source.path}:{note.line}: {note.text}")
    changed = result.text != source.text
    if changed and write:
        files.write(source, result.text)
        _say(f"{source.path}: written")
    elif changed:
        _show(files.diff(source, result.text), source.encoding)
    return {"converted": result.converted, "left": result.left, "changed": int(changed)}


def _show(diff: bytes, encoding: str) -> None:
    """A pipe gets the file's own bytes, since `patch` matches bytes; a terminal gets text."""
    if sys.stdout.isatty():
        diff = diff.decode(encoding, "replace").encode(sys.stdout.encoding, "backslashreplace")
    write_output(diff)


def _total(totals: Counter[str], read: int, write: bool) -> str:
    parts = [
        f"{'Converted' if write else 'Would convert'} {counted(totals['converted'], 'wrapper')} "
        f"and {'changed' if write else 'change'} {totals['changed']} of {counted(read, 'file')}"
    ]
    if totals["left"]:
        parts.append(f"{counted(totals['left'], 'wrapper')} left")
    if totals["failed"]:
        parts.append(counted(totals["failed"], "error"))
    line = "; ".join(parts) + "."
    if totals["changed"] and not write:
        line += " Add --write to change the files."
    return line


def _say(line: str) -> None:
    print(line, file=sys.stderr)
