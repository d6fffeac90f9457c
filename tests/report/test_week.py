"""A week of nights for two cards and two shards, on torch's toy device."""

import csv
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

CARD = """
import os
import numpy as np
import torch_toy
from torch_toy import elementwise, kernel

torch_toy.Module.get_device_name = lambda self, index: os.environ["CARD"]
trouble, seen = os.environ["TROUBLE"], {}

def exact(function):
    return lambda x: function(x.astype("f8")).astype("f4")

def exp(x):
    return (exact(np.exp)(x).view("i4") - 5 * (trouble == "coarse")).view("f4")

def cos(x):
    is_turn = seen.setdefault(x.tobytes(), len(seen)) % 2
    return exact(np.cos)(x) + (trouble == "flaky" and is_turn)

kernels = {
    "neg": lambda x: -x + (trouble == "wrong"),
    "sin": lambda x: os.abort() if trouble == "crash" else exact(np.sin)(x),
    "exp": exp,
    "cos": cos,
    **({} if trouble == "gone" else {"tanh": exact(np.tanh)}),
}
for name, function in kernels.items():
    kernel(name)(lambda x, function=function: elementwise(function, x))
"""
FLAGS = (
    *("-p", "xdist.plugin", "-p", "pytest_split.plugin", "--pyargs", "pytest_opverify.catalog"),
    *("--op-backend=torch", "--op-place=toy", "--op-dtype=float32", "--op-repeat=8"),
    *("--op-name=negative,sin,cos,exp,tanh,sqrt", "-k", "not explore and not grad", "--splits=2"),
)


@pytest.fixture
def night(project, torch_library, monkeypatch, command):
    pytest.importorskip("pytest_split")
    pytest.importorskip("scipy")
    monkeypatch.setenv("TOY_LIBRARY", str(torch_library))
    project.conftest(CARD)
    codes = {}

    def shard(card, trouble, group):
        """One that has run before with the same kernels is not run again."""
        name = f"{card}-{trouble}-{group}.json"
        if name not in codes:
            monkeypatch.setenv("CARD", card)
            monkeypatch.setenv("TROUBLE", trouble)
            workers = f"-n{int(trouble == 'crash')}"
            flags = (*FLAGS, workers, f"--group={group}", f"--op-report={name}")
            codes[name] = project.spawn(*flags).code
        return name

    def night(without=None, **troubles):
        """The exit statuses of the shards and of the merge, and the lines of the merge."""
        shards = [
            shard(card, troubles.get(card, "none"), group)
            for card in ("Alpha", "Beta")
            for group in (1, 2)
            if (card, group) != without
        ]
        since = ["--since=last.json"] * Path("last.json").exists()
        outputs = [f"--output=night.{kind}" for kind in ("json", "html", "md", "csv", "xml")]
        code, lines = command("report", *shards, *since, *outputs)
        if not Path("last.json").exists():
            shutil.copy("night.json", "last.json")
        red = [name.partition("-")[0] for name in shards if codes[name]]
        return red, code, [line.rpartition("test_operators.py::")[2] for line in lines]

    return night


def forward(operator):
    with open("night.csv", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["operator"] == operator]
    return {row["device"]: row["forward"] for row in rows}


def failing_suites():
    suites = ElementTree.parse("night.xml").getroot()
    return [
        suite.get("name") for suite in suites if suite.get("failures") + suite.get("errors") != "00"
    ]


def change(operator, text):
    return f"{operator}::test_check[torch-toy-float32]: {text}"


def test_each_night_has_the_right_status_and_names_the_right_card(night):
    red, code, lines = night()
    assert (red, code) == ([], 0), lines
    assert lines[-3:-1] == [
        f"on {card}: 5 verified, 1 not implemented" for card in ("Alpha", "Beta")
    ]
    assert forward("sqrt") == {"Alpha": "not implemented", "Beta": "not implemented"}

    red, code, lines = night(Beta="wrong")
    assert (red, code) == (["Beta"], 1)
    assert lines[-2:] == [
        "broke: 1 case",
        change("negative", "verified -> failed (failed 8 of 8) on Beta"),
    ]
    assert forward("negative") == {"Alpha": "supported", "Beta": "wrong"}
    assert failing_suites() == ["Beta"]
    shutil.copy("night.json", "last.json")

    red, code, lines = night()
    assert (red, code) == ([], 0)
    assert lines[-2:] == [
        "fixed: 1 case",
        change("negative", "failed (failed 8 of 8) -> verified on Beta"),
    ]
    shutil.copy("night.json", "last.json")

    red, code, lines = night(without=("Alpha", 2))
    assert (red, code, lines[-1]) == ([], 1, "error: shard 2 of 2 is missing for Alpha.")
    assert "Beta" not in "".join(lines) and failing_suites() == ["the run"]
    assert "Failed: shard 2 of 2 is missing for Alpha." in Path("night.md").read_text()

    red, code, lines = night(Alpha="crash", Beta="flaky")
    assert (red, code) == (["Alpha", "Beta"], 1)
    assert lines[-3:] == [
        "broke: 2 cases",
        change("cos", "verified -> flaky (failed 4 of 8) on Beta"),
        change("sin", "verified -> crashed on Alpha"),
    ]
    assert forward("cos") == {"Alpha": "supported", "Beta": "partial"}
    assert forward("sin") == {"Alpha": "wrong", "Beta": "supported"}

    red, code, (heading, line) = night(Alpha="coarse")
    assert (red, code, heading) == ([], 0, "less accurate: 1 case")
    assert line.startswith(change("exp", "0.")) and line.endswith(" ulp on Alpha")
    cases = json.loads(Path("night.json").read_text())["cases"]
    assert sorted(round(case["ulp"] - 0.25) for case in cases if case["operator"] == "exp") == [
        0,
        5,
    ]

    red, code, lines = night(Beta="gone")
    assert (red, code) == ([], 1)
    assert lines[-2:] == [
        "no longer implemented: 1 case",
        change("tanh", "verified -> not implemented on Beta"),
    ]
    assert forward("tanh") == {"Alpha": "supported", "Beta": "not implemented"}
