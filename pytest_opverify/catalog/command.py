"""The command line of `python -m pytest_opverify catalog`."""

from __future__ import annotations

import argparse
import importlib
import os
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_opverify.core.errors import UsageError, describe, unknown
from pytest_opverify.core.files import write_output

_EXPECTATIONS = Path(__file__).parent / "expectations"


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "catalog",
        help="list the catalog's operators, or find a framework's known defects",
        description="List the operators of `pytest --pyargs pytest_opverify.catalog` by family, "
        "with the other names that --op-name takes.",
    )
    parser.add_argument(
        "--expectations",
        metavar="BACKEND",
        help="print instead the path of the known defects of the installed version, "
        "for --op-expect",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    if options.expectations is None:
        write_output("".join(f"{line}\n" for line in _listing()).encode())
    else:
        write_output(os.fsencode(f"{_expectations_of(options.expectations)}\n"))
    return 0


def _listing() -> Iterator[str]:
    from pytest_opverify.catalog.operators import FAMILIES, OPERATORS

    for family, operators in FAMILIES.items():
        names = ("/".join([operator.name, *operator.aliases.split()]) for operator in operators)
        yield f"{family}:"
        yield textwrap.indent(textwrap.fill(" ".join(names), 96), "  ")
    yield f"{len(OPERATORS)} operators"


def _expectations_of(backend: str) -> Path:
    files = sorted(_EXPECTATIONS.glob("*.toml"))
    own = [path for path in files if path.name.startswith(f"{backend}-")]
    if not own:
        raise unknown("backend", backend, (path.name.partition("-")[0] for path in files))
    try:
        version = importlib.import_module(backend).__version__
    except Exception as error:
        raise UsageError(f"{backend} cannot be imported ({describe(error)}).") from None
    path = _EXPECTATIONS / f"{backend}-{'.'.join(version.split('.')[:2])}.toml"
    if path not in own:
        raise UsageError(
            f"no defects are recorded for {backend} {version}. Start from a copy of another "
            f"version's, and update it with --op-expect-write: {', '.join(map(str, own))}"
        )
    return path
