"""The command line of `python -m pytest_opverify report`."""

from __future__ import annotations

import argparse
import gc
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pytest_opverify.core.errors import UsageError, argument_type, printable
from pytest_opverify.core.files import write_output
from pytest_opverify.core.names import parse_percent
from pytest_opverify.report import changes, coverage, terminal
from pytest_opverify.report.document import read_report
from pytest_opverify.report.merging import merge
from pytest_opverify.report.output import check_target, write_report
from pytest_opverify.report.record import Report
from pytest_opverify.report.terminal import Line
from pytest_opverify.report.verdict import flaws, missing_shards

_WORSE, REFUSED = 1, 2


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="merge, render and compare the JSON reports of runs",
        description="Merge the JSON reports of several machines or shards, and print their "
        "summary, or what changed since an earlier run.",
    )
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="a report from --op-report=FILE.json")
    add(
        "-o",
        "--output",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="write the merged report as .json or .html, the support table as .md or .csv, or "
        "JUnit XML as .xml; repeatable",
    )
    add(
        "--since",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="list what changed since this report, and exit with 1 if anything got worse; "
        "repeatable, for a run that had several",
    )
    add(
        "--next-baseline",
        type=Path,
        metavar="FILE",
        help="write the merged report there as .json, unless a shard, a card or the end of a run "
        "is missing; it may be the file of --since",
    )
    add("--coverage", action="store_true", help="list the kernels that are not verified")
    add(
        "--fail-under",
        type=argument_type(parse_percent),
        metavar="PERCENT",
        help="exit with 1 if the kernel coverage of a place is lower",
    )
    add("-v", "--verbose", action="store_true", help="list every change")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    # Results form no cycles, and searching a million of them for some takes a tenth of the time.
    gc.disable()
    try:
        return _run(options)
    finally:
        gc.enable()


def _run(options: argparse.Namespace) -> int:
    outputs = [Path(os.path.expanduser(path)) for path in options.output]
    report = _merged(options.files)
    earlier = _merged(options.since) if options.since else None
    baseline = Path(os.path.expanduser(options.next_baseline or "none.json"))
    if baseline.suffix.lower() != ".json":
        raise UsageError(
            f"--next-baseline: only a JSON report can be one, so end {baseline} in .json."
        )
    for path in outputs:
        check_target(path)
        if path.exists() and any(path.samefile(os.path.expanduser(old)) for old in options.since):
            raise UsageError(
                f"{path} is the baseline of --since, so it is not overwritten. Write to another "
                "file, or name it with --next-baseline."
            )
    found = None if earlier is None else changes.compare(earlier, report)
    problems = write_report(report, outputs, found) if outputs else []
    lines = list(map(Line, flaws(report)))
    if found is None:
        lines += map(Line, () if options.next_baseline else missing_shards(report))
        lines += terminal.render(report.results) or [Line("no case ran")]
    else:
        lines += changes.render(found, options.verbose)
    shortfalls = list(found.gaps) if found else []
    if options.next_baseline:
        gaps = list(found.gaps if found else changes.gaps_of(report, report))
        shortfalls = shortfalls or gaps
        if gaps:
            lines.append(Line(f"{baseline} is not written, since this report is incomplete"))
        else:
            problems += write_report(report, [baseline])
    if options.coverage or options.fail_under is not None:
        coverages = coverage.measure(report)
        lines += [Line(""), Line("kernel coverage:"), *coverage.render(coverages, options.coverage)]
        if options.fail_under is not None:
            shortfalls += coverage.shortfalls(coverages, options.fail_under)
    _show(lines)
    for problem in (*shortfalls, *problems):
        print(f"error: {problem}", file=sys.stderr)
    is_worse = shortfalls or (found and found.is_worse)
    return REFUSED if problems else _WORSE if is_worse else 0


def _merged(paths: Iterable[Path]) -> Report:
    return merge(read_report(Path(os.path.expanduser(path))) for path in paths)


def _show(lines: Iterable[Line]) -> None:
    # A report may come from anywhere, so no field of it is trusted with the terminal.
    text = "".join(f"{printable(line.text)}\n" for line in lines)
    write_output(text.encode(sys.stdout.encoding, "backslashreplace"))
