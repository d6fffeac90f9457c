"""`python -m pytest_opverify`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from pytest_opverify.catalog import command as catalog
from pytest_opverify.core.errors import UsageError
from pytest_opverify.migrate import command as migrate
from pytest_opverify.report import command as report


def _reproduce(options: argparse.Namespace) -> int:
    from pytest_opverify.report import reproduce  # It brings in NumPy.

    return reproduce.run(options)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m pytest_opverify")
    commands = parser.add_subparsers(dest="command", required=True)
    report.add_command(commands)
    reproduce = commands.add_parser(
        "reproduce",
        help="print a script that shows a saved failure without pytest",
        description="Print a Python script that makes the call of a saved failure, and fails "
        "while the kernel is wrong. It needs only the framework and NumPy.",
    )
    reproduce.add_argument("file", metavar="FILE", help="an .npz file from --op-save-failures")
    reproduce.set_defaults(run=_reproduce)
    migrate.add_command(commands)
    catalog.add_command(commands)
    options = parser.parse_args(argv)
    try:
        return int(options.run(options))
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
    except MemoryError:
        print("error: there is not enough memory for these files.", file=sys.stderr)
    return report.REFUSED


if __name__ == "__main__":
    sys.exit(main())
