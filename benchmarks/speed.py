"""Measures each kind of work beside its peers, and prints the table with its targets."""

from __future__ import annotations

import argparse

from speeds import checking, comparing, fleet, suites, verdict
from speeds.rows import HEADING

GROUPS = {
    "compare": comparing.rows,
    "cases": suites.case_rows,
    "growth": suites.growth_rows,
    "check": checking.rows,
    "verdict": verdict.rows,
    "start": suites.start_rows,
    "fleet": fleet.rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--scale", type=float, default=1, help="a share of the full sizes")
    options = parser.parse_args()
    print(HEADING)
    for group in options.only:
        for row in GROUPS[group](options.scale):
            print(row, flush=True)


if __name__ == "__main__":
    main()
