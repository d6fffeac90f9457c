"""Tries each constant of the automatic tolerance at other values, on the calibration operators."""

from __future__ import annotations

import argparse
import dataclasses
from unittest import mock

from check import RULES, failures
from kernels import HALVES, SINGLE, Kernel
from parts import CALIBRATION, RIGHT, WRONG

from pytest_opverify.checks.tolerance import precision

CONSTANTS = ("result_steps", "inner")


def only_in(kernels: list[Kernel], dtypes: tuple[str, ...]) -> list[Kernel]:
    cut = (dataclasses.replace(k, dtypes=tuple(set(k.dtypes) & set(dtypes))) for k in kernels)
    return [kernel for kernel in cut if kernel.dtypes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--precision", choices=["HALF", "SINGLE"], default="HALF")
    options = parser.parse_args()
    name, seeds = options.precision, options.seeds
    chosen, dtypes = getattr(precision, name), HALVES if name == "HALF" else SINGLE
    trials = {"as chosen": {}} | {
        f"{key} / 2": {key: getattr(chosen, key) / 2} for key in CONSTANTS
    }
    for factor in (0.5, 2):
        trials[f"all * {factor}"] = {key: getattr(chosen, key) * factor for key in CONSTANTS}
    for title, changes in trials.items():
        with mock.patch.object(precision, name, dataclasses.replace(chosen, **changes)):
            right = failures(only_in(RIGHT, dtypes), CALIBRATION, seeds)
            wrong = failures(only_in(WRONG, dtypes), CALIBRATION, seeds // 3)
        alarms = {str(run.kernel) for run in right if run.result[RULES[0]]}
        misses = sum(seeds // 3 - run.result[RULES[0]] for run in wrong)
        count = sum(run.result[RULES[0]] for run in right)
        print(
            f"{title}: {misses} misses, {count} false alarms", *sorted(alarms), sep="; ", flush=True
        )


if __name__ == "__main__":
    main()
