"""The JSON report, JUnit XML and the results hook."""

import importlib.metadata
import os
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest

from pytest_opverify.core import files
from pytest_opverify.core.backend import cpu_name

SUITE = """
@op_case(np.exp, ref=np.exp, dtypes="float32", places="cpu, xpu")
def test_right(op, gen): op.check(gen(50))

@op_case("skewed", backends="acme", ref=lambda x: x, places="npu", dtypes="int8")
def test_wrong(op, gen): op.check(gen((2, 3)))
"""


@pytest.fixture
def suite(project):
    return project.conftest(acme=True).write(SUITE)


def test_what_it_holds(suite):
    run = suite.run("--op-report=new/folder/R.JSON", "--op-seed=7")
    report = suite.report("new/folder/R.JSON")
    assert (report["format"], report["version"]) == ("pytest-opverify report", 2)
    (about,) = report["runs"]
    assert (about["state"], about["seed"], about["exit_status"]) == ("finished", 7, run.code)
    assert about["versions"]["numpy"] == importlib.metadata.version("numpy")
    assert report["totals"] == {"failed": 1, "verified": 1, "absent": 1}
    right, absent, wrong = report["cases"]
    assert 0 < right.pop("share") < 1 and right.pop("seconds") > 0
    assert 0 < right.pop("scaled_ulp") <= right.pop("ulp") < 4
    device = report["devices"][right.pop("device")]
    assert (device["place"], device["version"]) == ("cpu", about["versions"]["numpy"])
    assert right == {
        "id": "test_it.py::test_right[numpy-cpu-float32]",
        "run": 0,
        "operator": "exp",
        "backend": "numpy",
        "place": "cpu",
        "dtype": "float32",
        "mode": "eager",
        "outcome": "verified",
        "ran": True,
        "kernels": ["exp"],
        "aspects": {"forward": "supported"},
    }
    assert (absent["ran"], absent["reason"]) == (False, "dpnp is not installed")
    assert wrong["message"].startswith("skewed on acme npu, int8: output differs in 6 of 6")
    assert suite.shell(wrong["rerun"]).outcomes == {"test_wrong[acme-npu-int8]": "failed"}


def test_the_manual_names_every_key(suite, root):
    suite.run("--op-report=r.json")
    report, manual = suite.report(), (root / "docs/reports.md").read_text()
    from pytest_opverify.report.record import Picture, Result

    keys = {*report, *report["runs"][0], *report["devices"][0], *report["coverage"][0]}
    keys |= {*Result.__annotations__, *Picture.__annotations__}
    assert [key for key in keys if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("shape", "where", "rows"),
    [
        ((3, 4), "1, 2", ["0000", "0090", "0000"]),
        ((2, 2, 3), "..., -1", ["009"] * 4),
        ((), "...", ["9"]),
        ((128_000,), "-1", ["0" * 127 + "1"]),
        ((128_000,), "1:", ["8" + "9" * 127]),
        ((64, 2), "-2:", ["00"] * 31 + ["99"]),
    ],
)
def test_the_picture_shows_where_the_errors_lie(project, shape, where, rows):
    project.write(
        f"""
        def flawed(x):
            out = np.array(x + x)
            out[{where}] += 100
            return out

        @op_case(flawed, ref=lambda x: x + x, places="cpu", dtypes=["float32", "int32"])
        def test_it(op, gen): op.check(gen({shape}))
        """
    ).run("--op-report=r.json")
    for case in project.report()["cases"]:
        (picture,) = case["pictures"]
        assert (picture["shape"], picture["rows"]) == (list(shape), rows)


def test_a_file_that_is_not_collected_is_an_error_of_the_run(suite):
    suite.write("import not_installed", "test_other").run("--op-report=r.json")
    (about,) = suite.report()["runs"]
    assert about["errors"] == ["test_other.py could not be collected"]
    assert about["state"] == "interrupted" and "verified" not in suite.outcomes()


@pytest.mark.parametrize(
    ("path", "phrase"),
    [
        ("r.txt", "End the name in .json, .html, .md"),
        ("test_it.py/r.json", "cannot write"),
        ("folder.json", "it is a folder"),
        ("kept.json", "it is read-only"),
        ("x" * 300 + ".json", "cannot write"),
    ],
)
def test_a_bad_path_is_refused_before_the_run(suite, path, phrase):
    Path("folder.json").mkdir()
    Path("kept.json").touch(0o444)
    run = suite.run(f"--op-report={path}")
    run.assert_refused("--op-report: ", phrase)
    assert not run.outcomes


def test_a_path_that_is_lost_during_the_run_costs_only_that_file(project):
    project.write(
        """
        import pathlib, shutil

        @op_case(np.abs, ref=np.abs, places="cpu", dtypes="int8")
        def test_it(op, gen):
            op.check(gen(3))
            pathlib.Path("out").rename("moved")
            pathlib.Path("out").touch()
        """
    )
    run = project.run("--op-report=out/r.html", "--op-report=r.json")
    assert run.code == 1 and "ERROR: cannot write" in run.text
    assert project.outcomes() == ["verified"]


def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "r.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        files.replace_file(tmp_path / "r.json", b"new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("r.json", "old")]


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_junit_properties(suite, workers):
    suite.spawn("-p", "xdist.plugin", workers, "--junitxml=j.xml")
    found = [
        [(p.get("name"), p.get("value")) for p in case.iter("property")]
        for case in ET.parse("j.xml").iter("testcase")
    ]
    names = ("operator", "backend", "place", "dtype", "mode", "outcome", "device")
    assert found == [
        list(zip(names, values.split(maxsplit=6), strict=False))
        for values in (
            f"exp numpy cpu float32 eager verified {cpu_name()}",
            "exp numpy xpu float32 eager absent",
            "skewed acme npu int8 eager failed acme/npu/0",
        )
    ]


def test_the_hook_gets_what_the_file_holds(suite):
    hook = """
    import json

    def pytest_opverify_results(report):
        with open("hook.json", "x") as file:
            json.dump(report, file)
    """
    suite.conftest(hook, acme=True).spawn("-p", "xdist.plugin", "-n1", "--op-report=r.json")
    assert suite.report("hook.json") == suite.report()
