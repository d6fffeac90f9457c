"""The recorded verdicts: their file, and how those of a run compare with them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

CHECKS = ("check", "check_grad", "explore")
DTYPES = ("float32", "float16", "bfloat16")
RIGHT, WRONG = "right", "wrong"

_COLUMNS = [(check, dtype) for check in CHECKS for dtype in DTYPES]
_HEADER = """\
# The verdicts that CI requires. `python benchmarks/verdicts.py --update` writes this file.
#
# 3/5 means that the check gave the correct verdict on 3 of 5 inputs: it passed a right kernel,
# or it failed a wrong one. A dash means that this is not run.
#
# op.check          op.check_grad       op.explore
# f32   f16  bf16     f32   f16  bf16     f32   f16  bf16
"""
_ROW = re.compile(rf" *((?:(?:\d+/\d+|-) +){{{len(_COLUMNS)}}})({RIGHT}|{WRONG}) +(\w+): (.+)")


class Key(NamedTuple):
    operator: str
    label: str
    """`RIGHT` or `WRONG`."""
    kernel: str
    check: str
    dtype: str

    def __str__(self) -> str:
        return f"op.{self.check}, {self.dtype}, {self.label} kernel {self.operator}: {self.kernel}"


@dataclass(frozen=True)
class Score:
    correct: int
    inputs: int
    fault: str = ""
    """A false alarm, or why the case has no verdict. No baseline excuses it."""
    defect: str = ""
    """The framework's known defect that showed. To fail a kernel for it is a correct verdict."""

    def __str__(self) -> str:
        return f"{self.correct}/{self.inputs}"


Scores = Mapping[Key, Score]


@dataclass(frozen=True)
class Changes:
    """A line for each case that differs from the baseline."""

    faults: list[str] = field(default_factory=list)
    worse: list[str] = field(default_factory=list)
    unlike: list[str] = field(default_factory=list)
    """The cases that cannot be compared: they are new, gone, or have other inputs."""
    better: list[str] = field(default_factory=list)

    @property
    def fails(self) -> bool:
        return bool(self.faults or self.worse or self.unlike)


def compare(recorded: Scores, found: Scores) -> Changes:
    changes = Changes()
    for key in sorted({*recorded, *found}):
        old, new = recorded.get(key), found.get(key)
        if new is None:
            changes.unlike.append(f"{key}: in the baseline, but it did not run")
        elif new.fault:
            changes.faults.append(f"{key}: {new.fault}")
        elif key.label == RIGHT and new.correct < new.inputs:
            changes.faults.append(f"{key}: passed only {new}")
        elif old is None:
            changes.unlike.append(f"{key}: not in the baseline")
        elif new.inputs != old.inputs:
            changes.unlike.append(f"{key}: ran on {new.inputs} inputs, and before on {old.inputs}")
        elif new.correct != old.correct:
            lines = changes.worse if new.correct < old.correct else changes.better
            lines.append(f"{key}: caught {new}, and before {old}")
    return changes


def parse(text: str) -> dict[Key, Score]:
    scores = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not line or line.startswith("#"):
            continue
        if not (row := _ROW.fullmatch(line)):
            raise ValueError(f"line {number} of the baseline is not a row of verdicts: {line}")
        cells, label, operator, kernel = row.groups()
        for column, cell in zip(_COLUMNS, cells.split(), strict=True):
            if cell != "-":
                scores[Key(operator, label, kernel, *column)] = Score(*map(int, cell.split("/")))
    return scores


def render(scores: Scores) -> str:
    """A row for each kernel. Its name comes last, so that a long one moves no other row."""
    rows = []
    for operator, label, kernel in sorted({key[:3] for key in scores}):
        groups = (
            " ".join(
                f"{scores.get(Key(operator, label, kernel, check, dtype), '-')!s:>5}"
                for dtype in DTYPES
            )
            for check in CHECKS
        )
        rows.append("   ".join([*groups, f"{label}  {operator}: {kernel}\n"]))
    return _HEADER + "".join(rows)
